"""The base DataModule, which turns splits into data sets and loaders."""

import gc
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, override

from torch.utils.data import DataLoader, Sampler

from surgseg.data.datasets import (
    EvaluationDataset,
    EvaluationSampler,
    FrameDataset,
    PredictionDataset,
    Sample,
    TrainingDataset,
    TrainingSampler,
)
from surgseg.data.model_labels import read_model_labels
from surgseg.data.sequences import LabelledSequence, Splits, mix_sequences
from surgseg.metrics.base import AveragingMode
from surgseg.models import SegmentationModel
from surgseg.models.batch import SampleFormat
from surgseg.transforms.augmentation import CROP_ONLY, Augmentation, Transform
from surgseg.utils.lightning import pl

WORKER_START_METHOD = "fork" if sys.platform == "linux" else None
"""With Python's default, each worker would import torch again and rerun a script that has no main guard."""


def resolve_directory(path: str | Path) -> Path:
    """Expand `~` and environment variables in the path of a data directory.

    Args:
        path: The path.

    Returns:
        The expanded path.

    Raises:
        FileNotFoundError: If it is not a directory.
    """
    directory = Path(os.path.expandvars(path)).expanduser()
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory; pass the directory that contains the data.")
    return directory


def _freeze_inherited_objects(worker_id: int) -> None:
    """Keep a forked worker from finalizing its parent's garbage.

    Freeing an inherited FFmpeg codec deadlocks, as it waits for threads that exist only in the parent.
    """
    gc.freeze()


class SegmentationDataModule(pl.LightningDataModule, ABC):
    """Base class of the DataModules. A subclass implements `read`.

    The classes, scale and clip length of the samples come from the Trainer's model, or from `use_sample_format`.

    Args:
        root: The data set's directory. `~` and environment variables are expanded.
        batch_size: Training samples per step and device. Evaluation takes one whole frame per step.
        crop_size: Height and width of training crops, in multiples of 32, after scaling to the model's `short_side`.
            By default the whole frame, up to 384 pixels a side.
        augmentation: The augmentation settings for training samples.
        samples_per_epoch: Number of samples to draw per epoch. By default every frame is drawn once.
        max_gap: Maximum distance between a clip's frames, in labelled frames. It is reached midway through training.
        model_labels: A directory of pseudo-labels from `surgseg label`, to add to the training split. Requires
            `samples_per_epoch`.
        model_label_share: Fraction of the samples that are drawn from `model_labels`.
        num_workers: Number of loader processes.
        transform: An albumentations transform for the training frames, without `Normalize`. It is applied before
            scaling and cropping, and replaces the default `augmentation`.
    """

    protocol: ClassVar[AveragingMode] = "jigsaws"
    """How metrics are averaged; see `surgseg.metrics.IoU`."""
    groups_are_tasks: ClassVar[bool] = False
    default_augmentation: ClassVar[Augmentation] = Augmentation()
    training_dataset_class: ClassVar[type[TrainingDataset]] = TrainingDataset

    def __init__(
        self,
        root: str | Path,
        batch_size: int = 4,
        crop_size: tuple[int, int] | None = None,
        augmentation: Augmentation | None = None,
        samples_per_epoch: int | None = None,
        max_gap: int = 2,
        model_labels: str | Path | None = None,
        model_label_share: float = 0.5,
        num_workers: int = 0,
        transform: Transform | None = None,
    ) -> None:
        super().__init__()
        self.root = resolve_directory(root)
        if crop_size and any(side % 32 or side < 32 for side in crop_size):
            raise ValueError(f"crop_size must be two multiples of 32, such as (256, 320); got {crop_size}.")
        if not isinstance(transform, Transform | None):
            raise TypeError(f"transform must be an albumentations transform, such as A.Compose; got {transform!r}.")
        if model_labels and not (samples_per_epoch and 0 < model_label_share < 1):
            raise ValueError(
                "model_labels needs samples_per_epoch, and a model_label_share between 0 and 1; "
                f"got {samples_per_epoch=} and {model_label_share=}."
            )
        self.batch_size, self.crop_size, self.num_workers = batch_size, crop_size, num_workers
        self.transform = transform
        self.augmentation = augmentation or (self.default_augmentation if transform is None else CROP_ONLY)
        self.samples_per_epoch, self.max_gap = samples_per_epoch, max_gap
        self.model_labels, self.model_label_share = model_labels, model_label_share
        self._explicit_format: SampleFormat | None = None
        self._resumed_epoch = 0

    @abstractmethod
    def read(self) -> Splits:
        """Find, validate and split the data.

        Returns:
            The class names and the sequences of each split.
        """

    @cached_property
    def splits(self) -> Splits:
        """The cached result of `read`."""
        return self.read()

    @cached_property
    def training_sequences(self) -> list[LabelledSequence]:
        """The training split and any additional training data, such as pseudo-labels."""
        return self._read_training_sequences()

    @property
    def classes(self) -> list[str]:
        """The data set's class names."""
        return self.splits.classes

    @property
    def model_classes(self) -> list[str] | None:
        """The class names of the model that is being trained or evaluated, or `None` without a model."""
        sample_format = self._get_model_format()
        return sample_format.classes if sample_format else None

    @classmethod
    def get_model_options(cls, init_args: Mapping[str, Any]) -> dict[str, Any]:
        """Get the model arguments that the data determine, which are the defaults of a recipe's model.

        Args:
            init_args: The DataModule's constructor arguments.

        Returns:
            Arguments such as `classes` and `exclusive`. The base class determines none.
        """
        return {}

    def is_training_video(self, name: str) -> bool:
        """Check that additional labels of a video do not leak into the validation or test split.

        Args:
            name: The video's name, without its suffix.

        Returns:
            Whether the video may be trained on.
        """
        return all(name != sequence.name for sequence in (*self.splits.val, *self.splits.test))

    def validate_training_args(self, init_args: Mapping[str, Any]) -> None:
        """Raise `ValueError` if a model has been trained on the evaluation frames. The base class accepts any model.

        Args:
            init_args: The constructor arguments of the DataModule that the model was trained with.
        """

    @contextmanager
    def use_sample_format(self, sample_format: SampleFormat) -> Iterator[None]:
        """Build data sets and loaders for a model without a Trainer. They remain valid after the block.

        Args:
            sample_format: The model's `sample_format`.

        Yields:
            Nothing. Inside the block an attached Trainer is ignored, so loaders are not sharded.
        """
        previous = self._explicit_format, self.trainer
        self._explicit_format, self.trainer = sample_format, None
        try:
            yield
        finally:
            self._explicit_format, self.trainer = previous

    def get_sample_format(self) -> SampleFormat:
        """Return the format of the samples.

        Returns:
            The model's format. Without a model: single frames at their original size, with all classes.

        Raises:
            ValueError: If the model has a class that the data set lacks.
        """
        sample_format = self._get_model_format() or SampleFormat(self.classes)
        if unknown := [name for name in sample_format.classes if name not in self.classes]:
            raise ValueError(
                f"The model's classes {unknown} are not in {self.root}; create the model with classes={self.classes}."
            )
        return sample_format

    @property
    def train_dataset(self) -> TrainingDataset:
        """Augmented crops of `training_sequences`."""
        return self.training_dataset_class(
            self.training_sequences,
            self.get_sample_format(),
            self.augmentation,
            transform=self.transform,
            crop_size=self.crop_size,
            max_gap=self.max_gap,
            groups_are_tasks=self.groups_are_tasks,
        )

    @property
    def val_dataset(self) -> EvaluationDataset:
        """The whole frames of the validation split."""
        return EvaluationDataset(self.splits.val, self.get_sample_format(), self.protocol)

    @property
    def test_dataset(self) -> EvaluationDataset:
        """The whole frames of the test split."""
        return EvaluationDataset(self.splits.test, self.get_sample_format(), self.protocol)

    @override
    def train_dataloader(self) -> DataLoader[Sample]:
        dataset = self.train_dataset
        epoch_count = max(1, self.trainer.max_epochs or 1) if self.trainer else 1
        sampler = TrainingSampler(dataset, self.samples_per_epoch, epoch_count, *self._get_world_size_and_rank())
        sampler.set_epoch(self._resumed_epoch)
        return self._build_loader(dataset, sampler, self.batch_size)

    @override
    def val_dataloader(self) -> DataLoader[Sample] | list[DataLoader[Sample]]:
        return self._build_evaluation_loader(self.val_dataset) if self.splits.val else []

    @override
    def test_dataloader(self) -> DataLoader[Sample]:
        if not self.splits.test:
            raise ValueError(f"{self.root} has no labelled test frames; add a test split, or run validation instead.")
        return self._build_evaluation_loader(self.test_dataset)

    @override
    def predict_dataloader(self) -> DataLoader[Sample]:
        """Build a loader of single frames at their original size.

        Returns:
            A loader over the first non-empty split of test, validation and training.
        """
        sequences = self.splits.test or self.splits.val or self.splits.train
        return self._build_loader(PredictionDataset(sequences, SampleFormat(self.classes)), sampler=None, batch_size=1)

    @override
    def state_dict(self) -> dict[str, Any]:
        # Lightning starts a resumed run's workers before it calls the sampler's set_epoch, so the epoch is saved here.
        if self.trainer is None:
            return {}
        return {"epoch": self.trainer.fit_loop.epoch_progress.state_dict()["current"]["processed"]}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_epoch = state_dict["epoch"]

    @override
    def teardown(self, stage: str) -> None:
        self._resumed_epoch = 0

    def _read_training_sequences(self) -> list[LabelledSequence]:
        if not self.splits.train:
            raise ValueError(f"{self.root} has no labelled frames left to train on; hold out fewer.")
        if not self.model_labels:
            return self.splits.train
        pseudo_labelled = read_model_labels(resolve_directory(self.model_labels), self.classes, self.is_training_video)
        return mix_sequences(self.splits.train, pseudo_labelled, self.model_label_share)

    def _get_model_format(self) -> SampleFormat | None:
        model = self.trainer.lightning_module if self.trainer else None
        return model.sample_format if isinstance(model, SegmentationModel) else self._explicit_format

    def _get_world_size_and_rank(self) -> tuple[int, int]:
        return (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)

    def _build_evaluation_loader(self, dataset: EvaluationDataset) -> DataLoader[Sample]:
        return self._build_loader(dataset, EvaluationSampler(dataset, *self._get_world_size_and_rank()), batch_size=1)

    def _build_loader(self, dataset: FrameDataset, sampler: Sampler[Any] | None, batch_size: int) -> DataLoader[Sample]:
        if self.num_workers:
            gc.collect()  # a worker may run the collector before it reaches _freeze_inherited_objects
        return DataLoader(
            dataset,
            batch_size=batch_size,
            sampler=sampler,
            num_workers=self.num_workers,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            worker_init_fn=_freeze_inherited_objects,
            persistent_workers=self.num_workers > 0,
            multiprocessing_context=WORKER_START_METHOD if self.num_workers else None,
        )
