"""Adapts a model to each clip of new_scenes from frame 1, and evaluates it on the other labelled frames.

    python benchmarks/adaptation.py DATA OUT [--split val] [--prompts masks boxes] [--correct] [--minutes N]

The model is saved in OUT/<prompts>/models/<clip>, and its masks in OUT/<prompts>/results/<clip>/masks.
"""

import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import numpy as np
from labelled_video import (
    Clip,
    MasksByFrame,
    compute_component_boxes,
    compute_mean_iou,
    compute_object_ious,
    load_scene_clips,
)

import surgseg
from surgseg.media.mask_folder import write_masks


def predict_labelled_frames(model: Path, clip: Clip, results_directory: Path) -> MasksByFrame:
    masks = {}
    for result in surgseg.Pipeline(model=model).run(clip.video):
        if result.frame in clip.targets:
            masks[result.frame] = result.masks
            write_masks(results_directory / clip.name / "masks", result.frame, result.masks)
    return masks


def evaluate_clip(clip: Clip, prompt_type: str, output_directory: Path, correct: bool, minutes: float) -> float:
    prompts = {
        name: compute_component_boxes(mask) if prompt_type == "boxes" else mask
        for name, mask in clip.targets[1].items()
    }
    model = output_directory / "models" / clip.name
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    adaptation = surgseg.adapt(clip.video.path, {1: prompts}, out=model, minutes=minutes)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    masks = predict_labelled_frames(model, clip, output_directory / "results")
    mean_iou = compute_mean_iou(clip, masks)
    object_ious = ", ".join(f"{name} {iou:.3f}" for name, iou in compute_object_ious(clip, masks).items())
    print(
        f"{clip.name}, from {prompt_type}: IoU {mean_iou:.3f} ({object_ious});",
        f"{wall_seconds:.0f} s, {cpu_seconds:.0f} CPU s, {adaptation.steps} steps",
    )
    if correct:
        numbers = {min(clip.targets, key=lambda number: abs(number - draft)) for _, draft in adaptation.doubtful}
        corrections = {number: clip.targets[number] for number in numbers}
        surgseg.adapt(clip.video.path, corrections, out=model, minutes=minutes)
        corrected_masks = predict_labelled_frames(model, clip, output_directory / "corrected")
        before, after = (compute_mean_iou(clip, predicted, [1, *numbers]) for predicted in (masks, corrected_masks))
        print(f"  With {len(numbers)} frames corrected, on the others: {before:.3f} before, {after:.3f} after")
    return mean_iou


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--prompts", nargs="+", default=["masks", "boxes"], choices=["masks", "boxes"])
    parser.add_argument("--correct", action="store_true", help="add a round with the labels nearest to each draft")
    parser.add_argument("--minutes", type=float, default=5.0, help="increase on a busy machine for the same models")
    arguments = parser.parse_args()
    for prompt_type in arguments.prompts:
        directory = arguments.out / prompt_type
        directory.mkdir(parents=True)  # In an existing one, adapt would reuse the earlier prompts.
        clips = load_scene_clips(arguments.data, arguments.split)
        ious = [evaluate_clip(clip, prompt_type, directory, arguments.correct, arguments.minutes) for clip in clips]
        print(f"Mean from {prompt_type}: {np.mean(ious):.3f}")


if __name__ == "__main__":
    main()
