"""The commands `label` and `adapt`, which make pseudo-labels and train on them."""

from argparse import SUPPRESS, Namespace
from pathlib import Path
from time import monotonic

from surgseg.cli import options
from surgseg.cli.output import print_error, print_line


def add_commands(subcommands: options.Subcommands) -> None:
    """Add this module's commands.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    parser = subcommands.add(
        "label", _label_videos, "Let a model label videos, to train another on", ["--out", "--coco", "--no-scene-check"]
    )
    parser.add_argument("videos", nargs="+", help="files or directories of frames")
    parser.add_argument(
        "--model", help=f"{options.MODEL_HELP}, or sam2.1 with prompts; by default the model that run selects"
    )
    parser.add_argument("--task", help=f"label only the objects of {options.TASK_HELP}")
    parser.add_argument("--every", type=int, default=45, metavar="N", help="label every n-th frame (45)")
    options.add_prompt_options(parser)

    parser = subcommands.add("adapt", _adapt_model, "Fit a real-time model to your own scene, from a few prompts")
    parser.add_argument(
        "videos", nargs="+", help="files or directories of frames; --box and --point apply to the first"
    )
    parser.add_argument("--out", type=Path, required=True, help="the model's directory; a model there is improved")
    parser.add_argument("--minutes", type=options.parse_positive_number, default=5.0, help="the time budget (5)")
    # SUPPRESS leaves the defaults to the library.
    parser.add_argument("--steps", type=int, default=SUPPRESS, help="the number of training steps, time permitting")
    parser.add_argument(
        "--model",
        default=SUPPRESS,
        help="the initial weights; by default those of the previous round, or deeplabv3plus.instruments",
    )
    parser.add_argument("--tracker", default=SUPPRESS, help="a memory network, or sam2.1, that labels the frames first")
    parser.add_argument(
        "--no-tracker",
        dest="tracker",
        action="store_const",
        const=None,
        default=SUPPRESS,
        help="learn from the prompts alone",
    )
    options.add_prompt_options(parser)


def _label_videos(arguments: Namespace) -> int:
    from surgseg.inference.jobs.masks import load_task
    from surgseg.inference.jobs.videos import assign_output_directories
    from surgseg.utils.files import check_writable

    objects = load_task(arguments.task).objects if arguments.task else None
    check_writable(arguments.out)
    if options.has_prompts(arguments) and len(arguments.videos) > 1:
        raise ValueError(f"--prompts, --box and --point require exactly one video; got {len(arguments.videos)}.")
    prompts = options.load_prompts(arguments, arguments.videos[0])
    directories = assign_output_directories(arguments.videos, arguments.out)
    with options.suspend_garbage_collection():
        from surgseg.inference.labelling import Labeller

        labeller = Labeller(
            arguments.model, objects, every=arguments.every, coco=arguments.coco, check_scene=arguments.check_scene
        )
    failure_count = 0
    for video, directory in directories.items():
        try:
            frame_count = labeller.resume(video, directory, prompts)
        except Exception as error:
            print_error(error, arguments.traceback)
            failure_count += 1
        else:
            outcome = "labelled before" if frame_count is None else f"{frame_count} model-labelled frames"
            print_line(f"{directory}: {outcome}")
    return int(failure_count > 0)


def _adapt_model(arguments: Namespace) -> None:
    start_time = monotonic()
    from surgseg import adaptation
    from surgseg.annotations.prompts import merge_prompts

    remaining_minutes = arguments.minutes - (monotonic() - start_time) / 60
    if remaining_minutes <= 0:
        raise TimeoutError(f"Timeout: --minutes={arguments.minutes:g} elapsed during startup.")
    overrides = {name: value for name, value in vars(arguments).items() if name in ("steps", "model", "tracker")}
    result = adaptation.adapt(
        arguments.videos,
        merge_prompts(*arguments.shapes),
        prompt_files=arguments.prompts,
        out=arguments.out,
        minutes=remaining_minutes,
        **overrides,
    )

    frames = f"{result.prompted_frames} prompted and {result.model_labelled_frames} model-labelled frames"
    seconds = monotonic() - start_time
    print_line(f"{result.model}: finds {', '.join(result.prompt_iou)}; fitted to {frames} in {seconds:.0f} seconds")
    print_line(f"Look at {result.contact_sheet}")
    for video in dict.fromkeys(video for video, _ in result.doubtful):
        numbers = ", ".join(str(number) for name, number in result.doubtful if name == video)
        print_line(f"To improve it, correct frames {numbers} in {result.to_correct / video} and run this again")
    for note in result.notes:
        print_line(note)
