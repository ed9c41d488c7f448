"""The command `score`, which compares any tool's masks with ground truth."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from surgseg.cli import options
from surgseg.cli.output import print_line

if TYPE_CHECKING:
    from surgseg.annotations.legend import ClassCodes, Code, PixelValue
    from surgseg.evaluation import MaskScores

_MEAN_TITLES = {
    "iou": "IoU (challenge)",
    "iou_isinet": "IoU (strict, ISINet)",
    "iou_jigsaws": "IoU (per class, JIGSAWS)",
    "iou_mciou": "mcIoU",
    "dice": "Dice",
    "boundary_f": "Boundary F",
    "j_and_f": "J&F",
    "nsd": "NSD",
    "hd95": "HD95 (pixels)",
    "false_positive_rate": "False-positive rate",
}


def add_commands(subcommands: options.Subcommands) -> None:
    """Add this module's command.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    parser = subcommands.add("score", _score_masks, "Score any tool's masks against ground truth", ["--out"])
    parser.add_argument(
        "predictions", type=Path, help="a directory of label images or of classes, a data set, a result or a COCO file"
    )
    parser.add_argument("targets", type=Path, help="the ground truth, in any of the same layouts")
    for option, description in {
        "--classes": "the classes, in the order of the values 1, 2, ...; or each with its values, as shaft=85 or "
        "instrument=1+2 or jaws=#00ff00",
        "--prediction-classes": "the same, for predictions that encode the classes differently",
    }.items():
        parser.add_argument(option, nargs="+", action="extend", metavar="NAME[=VALUE]", help=description)
    parser.add_argument("--ignore", type=_parse_code, metavar="VALUE", help="the value of unlabelled pixels")
    parser.add_argument("--masks", metavar="NAME", help="the targets' mask directory, if it is not masks")
    parser.add_argument("--images", metavar="NAME", help="the targets' image directory, if it is not images")
    parser.add_argument(
        "--unannotated", choices=("skip", "background"), help="how to treat a listed target without annotations"
    )
    parser.add_argument("--nsd-tolerance", type=float, metavar="PIXELS", help="by default 13 at 960x540")
    parser.add_argument("--seed", type=int, default=0, help="the seed for resampling videos (0)")


def _parse_code(text: str) -> Code:
    values: list[PixelValue] = [int(value) if value.isdecimal() else value for value in text.split("+")]
    if not all(isinstance(value, int) or str(value).startswith("#") for value in values):
        raise ArgumentTypeError(f"expected a pixel value such as 85 or #00ff00, or several as 1+2; got {text!r}")
    return values[0] if len(values) == 1 else {"any_of": values}


def _parse_classes(arguments: list[str] | None, option: str) -> ClassCodes | None:
    if arguments is None:
        return None
    entries = [entry.strip() for argument in arguments for entry in argument.split(",") if entry.strip()]
    if not any("=" in entry for entry in entries):
        return entries
    pairs = [entry.rpartition("=") for entry in entries]
    if len({name for name, _, _ in pairs} - {""}) < len(pairs):
        raise ValueError(f"{option} needs distinct names, all with a value or all without; got {' '.join(entries)}.")
    try:
        return {name: _parse_code(value) for name, _, value in pairs}
    except ArgumentTypeError as error:
        raise ValueError(f"In {option}, {error}.") from error


def _score_masks(arguments: Namespace) -> None:
    classes = _parse_classes(arguments.classes, "--classes")
    prediction_classes = _parse_classes(arguments.prediction_classes, "--prediction-classes")
    with options.suspend_garbage_collection():
        from surgseg.evaluation import score_masks

    scores = score_masks(
        arguments.predictions,
        arguments.targets,
        arguments.out,
        classes=classes,
        ignore=arguments.ignore,
        prediction_classes=prediction_classes,
        masks=arguments.masks,
        images=arguments.images,
        unannotated=arguments.unannotated,
        nsd_tolerance=arguments.nsd_tolerance,
        seed=arguments.seed,
    )
    _print_scores(scores, arguments.out)


def _print_scores(scores: MaskScores, directory: Path) -> None:
    from surgseg.evaluation.matching import format_examples

    summary = scores.summary
    videos = "1 video" if summary["video_count"] == 1 else f"{summary['video_count']} videos"
    print_line(f"{directory}: {summary['frame_count']} frames in {videos}; classes: {', '.join(summary['classes'])}")
    for name, title in _MEAN_TITLES.items():
        mean, interval = summary["means"][name], summary["intervals"][name]
        line = f"  {title:25} {'not measured' if mean is None else format(mean, '.3f')}"
        print_line(f"{line}  ({interval[0]:.3f} to {interval[1]:.3f})" if interval else line)
    if names := scores.unmatched_predictions:
        print_line(f"{len(names)} predictions have no ground truth and were not scored: {format_examples(names)}")
