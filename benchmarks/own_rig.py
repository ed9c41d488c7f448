"""Runs the manual's workflow from a few labelled frames to context, on Knot Tying as a stand-in for a new rig.

    python benchmarks/own_rig.py DATA OUT [--frames N] [--minutes N] [--scored TRIAL]

It adapts a model to one trial, fits a context model to its masks of four, and evaluates that and the rules on another.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import numpy as np

import surgseg
from surgseg import cli
from surgseg.annotations.prompts import Prompts
from surgseg.context import TASKS
from surgseg.data.jigsaws import JIGSAWSDirectory, read_true_masks
from surgseg.media.video import Video
from surgseg.trials import Trial
from surgseg.utils.files import list_directories

TRAINING_TRIALS = [Trial.parse(f"Knot_Tying_{name}") for name in ("S03_T02", "S02_T01", "S06_T01", "S09_T01")]


def select_prompts(dataset: JIGSAWSDirectory, trial: Trial, frame_count: int) -> Prompts:
    """Select the ground-truth masks of evenly spaced labelled frames."""
    label_files = dataset.list_label_files(trial)
    size = next(iter(Video(dataset.get_video_path(trial)))).image.shape[:2]
    prompts = {}
    for numbers in np.array_split(list(label_files), frame_count):
        number = int(numbers[len(numbers) // 2])
        masks = read_true_masks(label_files[number], size)
        prompts[number] = {name: masks[name] for name in TASKS[trial.task].objects if name in masks}
    return prompts


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scored", default="Knot_Tying_S05_T03")
    parser.add_argument("--frames", type=int, default=6)
    parser.add_argument("--minutes", type=float, default=5.0)
    arguments = parser.parse_args()

    dataset, trial = JIGSAWSDirectory(arguments.data / "jigsaws"), TRAINING_TRIALS[0]
    model, results, context_model = (arguments.out / name for name in ("model", "trials", "context.npz"))
    prompts = select_prompts(dataset, trial, arguments.frames)
    adaptation = surgseg.adapt(dataset.get_video_path(trial), prompts, out=model, minutes=arguments.minutes)
    print(*adaptation.notes, sep="\n")

    videos = [str(dataset.get_video_path(trial)) for trial in TRAINING_TRIALS]
    cli.main(["run", *videos, f"--model={model}", "--masks", "--every=5", "--no-overlay", f"--out={results}"])
    labels = dataset.get_context_labels_path(trial).parent
    fit_options = [f"--task={trial.task}", f"--labels={labels}", f"--out={context_model}"]
    cli.main(["fit-context", *map(str, list_directories(results)), *fit_options])
    for method in ("rules", context_model):
        print(f"With {method}:")
        cli.main(
            ["evaluate", str(dataset.root), f"--split={arguments.scored}", f"--model={model}", f"--context={method}"]
        )


if __name__ == "__main__":
    main()
