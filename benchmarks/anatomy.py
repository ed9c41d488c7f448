"""Runs the manual's fine-tuning example on six anatomy classes, from three initializations.

python benchmarks/anatomy.py DATA [START ...] [--frames N] [--epochs N] [--precision bf16-mixed]
"""

import logging
import time
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import override

import pytorch_lightning as pl
from starts import create_imagenet_baseline

import surgseg
from surgseg.data import FolderDataModule
from surgseg.data.sequences import Splits

CLASSES = ["plate", "triangle", "artery", "duct", "gallbladder", "instrument"]
START_MODELS = ["dinov2.instruments", "deeplabv3plus.instruments", "imagenet"]


class AnatomyDataModule(FolderDataModule):
    """The anatomy masks, with at most `max_frames` evenly spaced training frames."""

    def __init__(self, root: Path, max_frames: int | None) -> None:
        super().__init__(root, masks="anatomy", val=0, crop_size=(192, 256))
        self.max_frames = max_frames

    @override
    def read(self) -> Splits:
        splits = super().read()
        if self.max_frames is None:
            return splits
        frames = [frame for sequence in splits.train for frame in sequence.frames]
        subset = frames[:: max(1, len(frames) // self.max_frames)][: self.max_frames]
        return replace(splits, train=[replace(splits.train[0], frames=subset)])


def evaluate_start_model(start: str, arguments: Namespace) -> None:
    pl.seed_everything(0, verbose=False)
    name = "deeplabv3plus.instruments" if start == "imagenet" else start
    model = surgseg.create_model(name, classes=CLASSES, short_side=224)
    if start == "imagenet":
        model = create_imagenet_baseline(model)
    data = AnatomyDataModule(arguments.data / "endoscopy", arguments.frames)
    trainer = pl.Trainer(
        max_epochs=arguments.epochs,
        precision=arguments.precision,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    cpu_start = time.process_time()
    trainer.fit(model, data)
    cpu_seconds = time.process_time() - cpu_start
    (scores,) = trainer.test(model, data, verbose=False)
    class_ious = ", ".join(f"{name} {scores[f'test/iou/{name}']:.2f}" for name in CLASSES)
    device = trainer.strategy.root_device
    print(f"{start}: IoU {scores['test/iou']:.3f} ({class_ious}) in {cpu_seconds:.0f} CPU s on {device}", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("starts", nargs="*", default=START_MODELS)
    parser.add_argument("--frames", type=int)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--precision", default="32-true")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for start in arguments.starts:
        evaluate_start_model(start, arguments)


if __name__ == "__main__":
    main()
