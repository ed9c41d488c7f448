"""Measures IoU and latency on new_scenes from frame 1's prompts: the tracker, its ablations, SAM and adapted models.

    python benchmarks/prompted_objects.py DATA --out RESULTS [--split test] [--adapted MODELS --adapt-seconds 300]

Each method's masks are saved in RESULTS/<method>/<clip>/masks. SAM's masks and times are reused if they exist.
Times include decoding. SAM processes only the labelled frames, and the other methods every frame.
"""

import json
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from labelled_video import Clip, compute_component_boxes, compute_iou, compute_mean_iou, load_scene_clips

import surgseg
from surgseg.annotations.prompts import Prompts
from surgseg.inference.model_selection import ModelSource
from surgseg.inference.prompts import resolve_prompts
from surgseg.inference.sam import SAM_INPUT_SIZES
from surgseg.media.mask_folder import MaskFolder, write_masks
from surgseg.models import SegmentationModel

WARM_UP_FRAME_COUNT = 30
ADAPTED_METHOD = "Adapted"


class Measurement(NamedTuple):
    """One method's result on one clip. The times are per frame."""

    iou: float
    cpu_seconds: float = np.nan
    wall_seconds: float = np.nan


def measure_model(
    clip: Clip,
    model: ModelSource,
    output_directory: Path,
    prompts: Prompts | None = None,
    only_labelled_frames: bool = False,
    merge_classes: bool = False,
) -> Measurement:
    """Run a model on a clip. With `merge_classes`, every object's mask is the union of all predicted classes."""
    pipeline = surgseg.Pipeline(model=model, check_scene=False)  # The scenes are out of distribution by design.
    if not only_labelled_frames:  # The first run compiles the graphs.
        list(pipeline.run(clip.video.select(lambda number: number <= WARM_UP_FRAME_COUNT), prompts=prompts))
    frames = clip.video.select(clip.targets.__contains__) if only_labelled_frames else clip.video
    masks, frame_count = {}, 0
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for result in pipeline.run(frames, prompts=prompts):
        frame_count += 1
        if result.frame in clip.targets:
            masks[result.frame] = dict(result.masks)
            if merge_classes:
                masks[result.frame] = dict.fromkeys(clip.objects, np.any(list(result.masks.values()), axis=0))
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    for number, frame_masks in masks.items():
        write_masks(output_directory / clip.name / "masks", number, frame_masks)
    return Measurement(compute_mean_iou(clip, masks), cpu_seconds / frame_count, wall_seconds / frame_count)


def measure_sam(clip: Clip, name: str, output_directory: Path) -> Measurement:
    times_path = output_directory / clip.name / "seconds.json"
    if times_path.exists():
        print(f"{name} on {clip.name}: from an earlier run")
        masks = dict(iter(MaskFolder(times_path.parent, clip.objects)))
        return Measurement(compute_mean_iou(clip, masks), *json.loads(times_path.read_text()))
    measurement = measure_model(clip, name, output_directory, {1: clip.targets[1]}, only_labelled_frames=True)
    times_path.write_text(json.dumps([measurement.cpu_seconds, measurement.wall_seconds]))
    return measurement


def measure_methods(clip: Clip, model: SegmentationModel, arguments: Namespace) -> Iterator[tuple[str, Measurement]]:
    output, first_masks = arguments.out, clip.targets[1]
    prompts = {1: first_masks}
    static_iou = compute_mean_iou(clip, dict.fromkeys(clip.targets, first_masks))
    yield "The first mask, left where it is", Measurement(static_iou)
    yield "No memory: the prior", measure_model(clip, surgseg.Segmenter(model), output / "prior", merge_classes=True)
    for count in arguments.memory_frames:
        tracker = surgseg.Tracker(model, start="prompts", memory_frames=count)
        yield f"`memory_frames={count}`", measure_model(clip, tracker, output / f"memory-{count}", prompts)
    tracker = surgseg.Tracker(model, start="prompts")
    yield "The tracker", measure_model(clip, tracker, output / "tracker", prompts)
    if arguments.boxes:
        boxes = {name: compute_component_boxes(mask) for name, mask in first_masks.items()}
        box_prompts = resolve_prompts({1: boxes}, clip.video)
        prompt_ious = [compute_iou(box_prompts[1][name], first_masks[name]) for name in clip.objects]
        yield "Frame 1 itself, from boxes", Measurement(float(np.mean(prompt_ious)))
        yield "The tracker, from boxes", measure_model(clip, tracker, output / "boxes", box_prompts)
    for name in arguments.sam:
        yield name, measure_sam(clip, name, output / name)
    if arguments.adapted:
        yield ADAPTED_METHOD, measure_model(clip, arguments.adapted / clip.name, output / "adapted")


def print_table(clips: list[Clip], measurements: dict[str, list[Measurement]]) -> None:
    clip_names = " | ".join(clip.name for clip in clips)
    print(f"| | {clip_names} | Mean IoU | CPU ms a frame | Frames a second, slowest clip |")
    print("|---" * (len(clips) + 4) + "|")
    for method, row in measurements.items():
        ious, cpu_seconds, wall_seconds = np.transpose(row)
        cells = [f"{iou:.3f}" for iou in (*ious, ious.mean())]
        cpu_ms, fps = 1000 * cpu_seconds.mean(), 1 / wall_seconds.max()
        cells += ["", ""] if np.isnan(cpu_ms) else [f"{cpu_ms:.1f}", f"{fps:.1f}"]
        print(f"| {method} | {' | '.join(cells)} |")


def print_break_even(
    clips: list[Clip], measurements: dict[str, list[Measurement]], sam_name: str, adapt_seconds: list[float]
) -> None:
    """Print the frame count at which adapting and running the model costs as much CPU time as running SAM."""
    costs = np.broadcast_to(adapt_seconds, len(clips))
    for clip, sam, adapted, cost in zip(
        clips, measurements[sam_name], measurements[ADAPTED_METHOD], costs, strict=True
    ):
        frame_count = cost / (sam.cpu_seconds - adapted.cpu_seconds)
        print(
            f"{clip.name}: adapting breaks even with {sam_name} after {frame_count:.0f} frames,",
            f"{frame_count / 30:.1f} s at 30 a second",
        )


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="val")
    parser.add_argument("--model", default=surgseg.PROMPT_MODEL)
    parser.add_argument("--memory-frames", type=int, nargs="*", default=[0, 1], help="0 keeps only the prompt")
    parser.add_argument("--sam", nargs="*", default=["sam2.1"], choices=list(SAM_INPUT_SIZES))
    parser.add_argument("--boxes", action="store_true", help="also prompt with a box per component of the first masks")
    parser.add_argument("--adapted", type=Path, help="a directory with a model for each clip, named after it")
    parser.add_argument("--adapt-seconds", type=float, nargs="+", help="CPU time to adapt: one, or one for each clip")
    arguments = parser.parse_args()

    clips, model = load_scene_clips(arguments.data, arguments.split), surgseg.create_model(arguments.model)
    measurements = defaultdict(list)
    for clip in clips:
        for method, measurement in measure_methods(clip, model, arguments):
            measurements[method].append(measurement)
    print_table(clips, measurements)
    if arguments.adapted and arguments.adapt_seconds:
        for sam_name in arguments.sam:
            print_break_even(clips, measurements, sam_name, arguments.adapt_seconds)


if __name__ == "__main__":
    main()
