"""Measures the time and memory of Trainer steps, on any accelerator.

python benchmarks/training_step.py MODEL [DIRECTORY]
"""

import resource
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, override

import pytorch_lightning as pl
from pytorch_lightning.profilers import SimpleProfiler

import surgseg
from surgseg.data import FolderDataModule, SegmentationDataModule
from surgseg.data.sequences import Splits
from surgseg.data.synthetic import make_synthetic_sequence

DATA_OPTIONS: dict[str, Any] = {"batch_size": 2, "crop_size": (256, 256)}


class SyntheticDataModule(SegmentationDataModule):
    @override
    def read(self) -> Splits:
        return Splits(["needle"], train=[make_synthetic_sequence()])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="?", help="images and masks; by default the synthetic scene")
    arguments = parser.parse_args()

    data: SegmentationDataModule
    if arguments.data:
        data = FolderDataModule(arguments.data, val=0, **DATA_OPTIONS)
    else:
        data = SyntheticDataModule(".", **DATA_OPTIONS)
    model, profiler = surgseg.create_model(arguments.model, classes=data.classes), SimpleProfiler()
    trainer = pl.Trainer(max_steps=3, devices=1, profiler=profiler, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    step_seconds = profiler.recorded_durations["run_training_batch"][-1]
    loading_seconds = profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"][-1]
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(
        f"\n{arguments.model} on {trainer.strategy.root_device}: {step_seconds:.2f} s a step,",
        f"and {loading_seconds / step_seconds:.1%} of that for loading; peak {peak_gigabytes:.1f} GB",
    )


if __name__ == "__main__":
    main()
