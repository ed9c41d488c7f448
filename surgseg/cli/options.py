"""The options that several commands share, and the loaders of the files that they name."""

import atexit
import gc
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surgseg import DEFAULT_MODEL

if TYPE_CHECKING:
    from surgseg.annotations.prompts import Prompts
    from surgseg.context import KeypointTrack, Task
    from surgseg.context.label_tables import FrameRate
    from surgseg.context.labels import Labels

TASK_HELP = "suturing, needle_passing or knot_tying"
MODEL_HELP = "a zoo name, a saved directory, a checkpoint or hf-hub:owner/name"
CONTEXT_OPTIONS = ("--out", "--context", "--look-ahead", "--overwrite", "--labels", "--jaws", "--marks")
_BOX_SYNTAX = "NAME=X0,Y0,X1,Y1[@FRAME]"
_POINT_SYNTAX = "NAME=X,Y[@FRAME]"


def parse_positive_number(text: str) -> float:
    """Parse an option's value.

    Args:
        text: The value.

    Returns:
        A positive, finite number.

    Raises:
        ArgumentTypeError: If `text` is anything else.
    """
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ArgumentTypeError(f"expected a positive number; got {text!r}")
    return number


def _parse_frame_size(text: str) -> tuple[int, int]:
    if len(sides := text.lower().split("x")) != 2:
        raise ArgumentTypeError(f"expected WxH, such as 640x480; got {text!r}")
    width, height = (int(parse_positive_number(side)) for side in sides)
    return height, width


_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--model": {"default": DEFAULT_MODEL, "help": MODEL_HELP},
    "--context": {"default": "fitted", "help": "fitted (the default), rules, or a file from fit-context"},
    "--look-ahead": {
        "type": float,
        "metavar": "SECONDS",
        "default": 2.0,
        "help": "how far a recording's context looks ahead (2); 0 is causal, as for live video",
    },
    "--backend": {"default": "auto", "choices": ("auto", "openvino", "torch"), "help": "torch is plain float32"},
    "--out": {"type": Path, "required": True, "help": "the output path"},
    "--overwrite": {"action": "store_true", "help": "replace an existing result, unless it has been edited"},
    "--coco": {"action": "store_true", "help": "also write the frames and one COCO file, for CVAT"},
    "--labels": {"type": Path, "help": "ground-truth context, for the report to compare with"},
    "--jaws": {"type": Path, "help": "a VIA file of jaw ends, for the rules"},
    "--marks": {"type": Path, "help": "a VIA file of tissue marks, for the rules"},
    "--size": {"type": _parse_frame_size, "default": (480, 640), "metavar": "WxH", "help": "by default 640x480"},
    "--no-scene-check": {
        "dest": "check_scene",
        "action": "store_false",
        "help": "treat out-of-distribution frames like any others",
    },
}


class Subcommands:
    """Adds subcommands to a parser.

    Args:
        parser: The top-level parser.
    """

    def __init__(self, parser: ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        self,
        name: str,
        handler: Callable[[Namespace], int | None] | None,
        description: str,
        shared_options: Sequence[str] = (),
    ) -> ArgumentParser:
        """Add a subcommand.

        Args:
            name: The command's name.
            handler: Runs the command and returns its exit status, where `None` means 0. `None` for a command that
                another parser handles.
            description: One line for `--help`.
            shared_options: The shared options to add, such as `--out`.

        Returns:
            The command's parser.
        """
        parser = self._subparsers.add_parser(name, help=description, description=description)
        parser.set_defaults(handler=handler)
        for option in shared_options:
            parser.add_argument(option, **_SHARED_OPTIONS[option])
        return parser


def add_prompt_options(parser: ArgumentParser) -> None:
    """Add `--prompts`, `--box`, `--point` and `--negative-point`.

    Args:
        parser: A command's parser.
    """
    group = parser.add_argument_group(
        "prompts", "In pixels of the full frame, and by default in frame 1. Boxes and points need surgseg[sam]."
    )
    group.add_argument(
        "--prompts",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a directory with <object>/frame_0001.png, a COCO file, or one or a directory of indexed PNGs or "
        "LabelMe files",
    )
    for option, syntax, negative, description in (
        ("--box", _BOX_SYNTAX, False, "a tight box around an object; boxes of one name are united"),
        ("--point", _POINT_SYNTAX, False, "a point on an object"),
        ("--negative-point", _POINT_SYNTAX, True, "a point that is not on it"),
    ):
        parse = partial(_parse_shape, syntax=syntax, negative=negative)
        group.add_argument(
            option, type=parse, action="append", default=[], dest="shapes", metavar=syntax, help=description
        )


def _parse_shape(text: str, syntax: str, negative: bool) -> dict[int, dict[str, Any]]:
    from surgseg.inference.prompts import Box, Point

    name, _, position = text.rpartition("=")
    coordinates_text, has_frame, frame_text = position.partition("@")
    syntax_error = ArgumentTypeError(f"{text!r} is not {syntax}, with frames counted from 1")
    try:
        coordinates = [float(number) for number in coordinates_text.strip(" ()[]").split(",")]
        frame = int(frame_text) if has_frame else 1
    except ValueError as error:
        raise syntax_error from error
    if not name.strip() or frame < 1 or len(coordinates) != (4 if syntax == _BOX_SYNTAX else 2):
        raise syntax_error
    try:
        shape = Box(*coordinates) if syntax == _BOX_SYNTAX else Point(coordinates[0], coordinates[1], negative)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from error
    return {frame: {name.strip(): shape}}


def has_prompts(arguments: Namespace) -> bool:
    """Check for prompt options.

    Args:
        arguments: The parsed command line.

    Returns:
        Whether any was given.
    """
    return bool(arguments.prompts or arguments.shapes)


def load_prompts(arguments: Namespace, source: str | Path | None = None) -> Prompts:
    """Read and merge the prompts of all prompt options.

    Args:
        arguments: The parsed command line.
        source: The video to validate the prompt files against. A live source or a URL is not opened.

    Returns:
        The prompts by frame number.
    """
    from surgseg.annotations.prompts import merge_prompts
    from surgseg.inference.prompts import read_prompts
    from surgseg.media.video import Video

    video = Video(source) if arguments.prompts and source and Path(source).exists() else None
    file_prompts = read_prompts(arguments.prompts, video) if arguments.prompts else {}
    return merge_prompts(file_prompts, *arguments.shapes)


def load_keypoints(arguments: Namespace) -> KeypointTrack | None:
    """Read the files of `--jaws` and `--marks`.

    Args:
        arguments: The parsed command line.

    Returns:
        The keypoints, or `None` if neither option was given.

    Raises:
        ValueError: If the context is not inferred by the rules.
    """
    from surgseg.context import KeypointTrack

    if not (arguments.jaws or arguments.marks):
        return None
    if arguments.context != "rules" or not arguments.task:
        raise ValueError("--jaws and --marks require --context rules and a --task.")
    return KeypointTrack.read(arguments.jaws, arguments.marks)


def load_labels(arguments: Namespace, task: Task | None, fps: FrameRate | None) -> Labels | None:
    """Read the file of `--labels`.

    Args:
        arguments: The parsed command line.
        task: The task of the labels.
        fps: The video's frame rate, if known. A table of timestamps requires it.

    Returns:
        The labels, or `None` if the option was not given.

    Raises:
        ValueError: If there are labels and no task.
    """
    from surgseg.context import read_labels

    if not arguments.labels:
        return None
    if task is None:
        raise ValueError("--labels requires a --task.")
    return read_labels(arguments.labels, task, fps)


def list_input_files(arguments: Namespace) -> list[Path]:
    """List the files that the context options name, which a result must not replace.

    Args:
        arguments: The parsed command line.

    Returns:
        The existing files.
    """
    values = [arguments.labels, arguments.jaws, arguments.marks, arguments.task, arguments.context]
    return [Path(value) for value in values if value and Path(value).is_file()]


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Speed up a block that imports torch, by keeping the collector off its million long-lived objects.

    Yields:
        Nothing. The objects that exist after the block are frozen.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # otherwise Triton reports its objects as leaked
        gc.enable()
