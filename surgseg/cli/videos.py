"""The commands `demo`, `run` and `study`. They validate what they can before torch loads."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from surgseg import PROMPT_MODEL
from surgseg.cli import options
from surgseg.cli.output import print_error, print_line, print_summary

if TYPE_CHECKING:
    import torch

    from surgseg.context import Task
    from surgseg.inference.jobs.videos import VideoRunner
    from surgseg.inference.results import Result

DEMO_SOURCE = "synthetic scene"


def add_commands(subcommands: options.Subcommands) -> None:
    """Add this module's commands.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    parser = subcommands.add("demo", _run_demo, "Run the pipeline on a synthetic clip; needs no data and no network")
    parser.add_argument(
        "--out", type=Path, default=Path("demo"), help="the output directory; an earlier demo there is replaced"
    )

    parser = subcommands.add(
        "run",
        _run_videos,
        "Segment videos and infer their context",
        ["--backend", "--coco", "--no-scene-check", *options.CONTEXT_OPTIONS],
    )
    parser.add_argument("videos", nargs="+", help="files, directories of frames, URLs or a camera index")
    parser.add_argument(
        "--model",
        help=f"{options.MODEL_HELP}, or sam2.1 with prompts; by default the zoo's model for the task, prompts or scene",
    )
    parser.add_argument("--task", help=f"{options.TASK_HELP}; without one there is no context")
    parser.add_argument("--masks", action="store_true", help="also write every frame's masks")
    parser.add_argument("--no-overlay", dest="overlay", action="store_false", help="write no overlay.mp4")
    parser.add_argument(
        "--fps", type=options.parse_positive_number, default=30.0, help="the frame rate of a directory of frames (30)"
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="process only every n-th frame")
    parser.add_argument("--devices", type=int, default=1, help="shard the videos over this many GPUs or CPU processes")
    parser.add_argument("--nodes", type=int, default=1, help="and over this many machines")
    options.add_prompt_options(parser)

    parser = subcommands.add(
        "study", _compare_results, "Compare the results in a directory: write trials.csv and index.html"
    )
    parser.add_argument("directory", type=Path, help="has a result in each subdirectory")


def _run_demo(arguments: Namespace) -> None:
    from surgseg.inference.pipeline import Pipeline
    from surgseg.inference.results import read_summary, save_results
    from surgseg.inference.results.directory import OutputDirectory

    previous = read_summary(arguments.out)
    if previous and previous.get("source") != DEMO_SOURCE:
        raise FileExistsError(f"{arguments.out} holds another result; choose another directory with --out.")
    OutputDirectory(arguments.out, overwrite=True).validate()
    with options.suspend_garbage_collection():
        from surgseg.data.synthetic import write_clip

    print_line("The demo's clip is synthetic: a drawn stitch, of a kind that the model has seen in training.")
    pipeline = Pipeline("suturing")
    provenance = {"source": DEMO_SOURCE, "settings": pipeline.settings}
    with TemporaryDirectory() as directory:
        clip = Path(directory) / "clip.mp4"
        labels = write_clip(clip)
        results = _show_progress(pipeline.run(clip), len(labels))
        summary = save_results(results, arguments.out, overwrite=True, labels=labels, about=provenance)
    print_summary(summary, arguments.out)


def _run_videos(arguments: Namespace) -> int:
    from surgseg.inference.jobs.masks import load_task

    task = load_task(arguments.task) if arguments.task else None
    if len(arguments.videos) == arguments.devices == arguments.nodes == 1:
        _run_single_video(arguments, task)
        return 0
    return _run_batch(arguments, task)


def _run_single_video(arguments: Namespace, task: Task | None) -> None:
    from surgseg.inference.results.directory import OutputDirectory
    from surgseg.inference.results.metadata import get_frame_rate
    from surgseg.media.live import is_camera
    from surgseg.media.video import Video
    from surgseg.utils.urls import is_url

    (source,) = arguments.videos
    video = None if is_camera(source) or is_url(source) else Video(source, arguments.fps)
    keypoints = options.load_keypoints(arguments)
    labels = options.load_labels(arguments, task, get_frame_rate(video) if video else None)
    inputs = [*options.list_input_files(arguments), *arguments.prompts, *([video.path] if video else [])]
    OutputDirectory(arguments.out, arguments.overwrite, inputs).validate()
    prompts = options.load_prompts(arguments, source)
    runner = _create_runner(arguments, task, device=None)
    summary = runner.run(source, arguments.out, keypoints=keypoints, labels=labels, inputs=inputs, prompts=prompts)
    print_summary(summary, arguments.out)


def _run_batch(arguments: Namespace, task: Task | None) -> int:
    from surgseg.inference.jobs.videos import ProcessGroup, assign_output_directories
    from surgseg.inference.results import write_study
    from surgseg.media.live import is_camera
    from surgseg.utils.files import check_writable

    has_per_video_options = arguments.jaws or arguments.marks or arguments.labels or options.has_prompts(arguments)
    if has_per_video_options or any(map(is_camera, arguments.videos)):
        raise ValueError("Prompts, --jaws, --marks, --labels and cameras require exactly one video on one device.")
    check_writable(arguments.out)
    directories = assign_output_directories(arguments.videos, arguments.out)
    inputs = [*options.list_input_files(arguments), *arguments.videos]
    failure_count = 0
    with ProcessGroup(arguments.devices, arguments.nodes, arguments.backend) as group:
        runner = _create_runner(arguments, task, group.device)
        for directory, outcome in runner.run_batch(dict(group.get_shard(list(directories.items()))), inputs):
            if isinstance(outcome, Exception):
                print_error(outcome, arguments.traceback)
                failure_count += 1
            else:
                print_summary(outcome, directory)
        failure_count = group.reduce_sum(failure_count)
    if not group.is_local_rank_zero:
        return 0  # Lightning kills the first process if one of its children exits with an error
    _print_study(*write_study(arguments.out))
    return int(failure_count > 0)


def _compare_results(arguments: Namespace) -> None:
    from surgseg.inference.results import write_study

    _print_study(*write_study(arguments.directory))


def _print_study(table_path: Path, index_path: Path) -> None:
    print_line(f"{index_path} compares the trials, and {table_path} has a row for each")


def _create_runner(arguments: Namespace, task: Task | None, device: torch.device | None) -> VideoRunner:
    from surgseg.inference.jobs.videos import VideoRunner
    from surgseg.inference.pipeline import Pipeline

    is_tracking_only = options.has_prompts(arguments) and task is None
    with options.suspend_garbage_collection():  # Pipeline imports torch unless the model's graphs are cached
        pipeline = Pipeline(
            task,
            model=arguments.model or (PROMPT_MODEL if is_tracking_only else None),
            context=arguments.context,
            every=arguments.every,
            check_scene=arguments.check_scene,
            backend=arguments.backend,
            device=device,
            look_ahead=arguments.look_ahead,
        )
    return VideoRunner(
        pipeline,
        masks=arguments.masks or is_tracking_only,
        coco=arguments.coco,
        overlay=arguments.overlay,
        overwrite=arguments.overwrite,
        fps=arguments.fps,
        progress=_show_progress,
    )


def _show_progress(results: Iterable[Result], total: int | None) -> Iterator[Result]:
    from tqdm import tqdm

    with tqdm(results, total=total, unit="frame", leave=False, disable=None) as bar:
        for count, result in enumerate(bar, 1):
            # Gaps in a live source's frame numbers are frames that the pipeline was too slow for.
            if total is None and result.frame > count:
                bar.set_postfix(skipped=result.frame - count, refresh=False)
            yield result
