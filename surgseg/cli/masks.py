"""The commands `context` and `fit-context`, which read stored masks. They import no torch."""

from argparse import Namespace
from pathlib import Path

from surgseg.cli import options
from surgseg.cli.output import print_line, print_scores, print_summary


def add_commands(subcommands: options.Subcommands) -> None:
    """Add this module's commands.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    task_help = f"{options.TASK_HELP}, or a task file"
    fps_help = "the frame rate of the masks; by default a result's own timestamps, or else 30"
    parser = subcommands.add(
        "context",
        _infer_context,
        "Infer context from any segmenter's masks",
        [*options.CONTEXT_OPTIONS, "--no-scene-check"],
    )
    parser.add_argument("masks", type=Path, help="a result, a directory with <class>/frame_0001.png, or a COCO file")
    parser.add_argument("--task", required=True, help=task_help)
    parser.add_argument("--fps", type=options.parse_positive_number, help=fps_help)
    parser.add_argument(
        "--result",
        type=Path,
        help="the result that the masks were exported from, for its timestamps, crop and out-of-distribution frames",
    )

    parser = subcommands.add(
        "fit-context", _fit_context, "Fit a context model to masks and labels", ["--out", "--no-scene-check"]
    )
    parser.add_argument("--fps", type=options.parse_positive_number, help=fps_help)
    parser.add_argument("trials", type=Path, nargs="+", help="a result or a mask directory for each trial")
    parser.add_argument("--task", required=True, help=task_help)
    parser.add_argument("--labels", type=Path, required=True, help="the directory with <trial>.txt for each")
    parser.add_argument("--gestures", type=Path, help="the directory with each trial's gestures, to learn those too")
    parser.add_argument(
        "--group", help="a regular expression; trials in which it captures the same text are held out together"
    )


def _infer_context(arguments: Namespace) -> None:
    from surgseg.context import ContextInferencer
    from surgseg.inference.jobs.masks import StoredRun, load_task
    from surgseg.inference.results import save_results
    from surgseg.inference.results.directory import OutputDirectory

    inferencer = ContextInferencer(load_task(arguments.task), arguments.context)
    keypoints = options.load_keypoints(arguments)
    inputs = [arguments.masks, *options.list_input_files(arguments), *filter(None, [arguments.result])]
    OutputDirectory(arguments.out, arguments.overwrite, inputs).validate()
    run = StoredRun(arguments.masks, inferencer.task, arguments.fps, arguments.result, arguments.check_scene)
    summary = save_results(
        run.infer_context(inferencer, keypoints, arguments.look_ahead),
        arguments.out,
        overwrite=arguments.overwrite,
        labels=options.load_labels(arguments, inferencer.task, run.frame_rate),
        about=run.describe({"context": arguments.context, "look_ahead": arguments.look_ahead}),
        inputs=inputs,
    )
    print_summary(summary, arguments.out)
    if "unfamiliar" in summary:
        print_line("The run marked those frames. If you have corrected their masks, pass --no-scene-check.")


def _fit_context(arguments: Namespace) -> None:
    from surgseg.inference.jobs.masks import fit_context_model, load_task
    from surgseg.utils.files import check_writable

    if arguments.out.exists():
        raise FileExistsError(f"{arguments.out} exists; name a new file, such as my_context.npz.")
    check_writable(arguments.out.parent)
    model = fit_context_model(
        load_task(arguments.task),
        arguments.trials,
        arguments.labels,
        group_pattern=arguments.group,
        fps=arguments.fps,
        gestures_directory=arguments.gestures,
        check_scene=arguments.check_scene,
    )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    model.save(arguments.out)
    print_scores(arguments.out, model.scores)
