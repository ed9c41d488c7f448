"""Calibrates a trained model on its training data, without training."""

from collections.abc import Iterable
from contextlib import nullcontext

from surgseg.data import SegmentationDataModule
from surgseg.models import SegmentationModel
from surgseg.models.batch import Batch
from surgseg.models.calibration import CalibrationSampleBuffer
from surgseg.models.masks import AmbiguousMaskCheck
from surgseg.utils.lightning import pl


def derive(model: SegmentationModel, data: pl.LightningDataModule | Iterable[Batch], samples: int = 1000) -> None:
    """Calibrate a model in place: measure its int8 ranges, out-of-distribution statistics and references.

    `Trainer.fit` does this when it ends. Call it after a training loop of your own, or for weights from elsewhere.

    Args:
        model: The model. Its network is not changed.
        data: The DataModule or the loader that it was trained on.
        samples: The approximate maximum number of samples to read, within one epoch.

    Raises:
        ValueError: If the loader is empty.
    """
    buffer, mask_check = CalibrationSampleBuffer(), AmbiguousMaskCheck()
    for batch in _create_train_loader(model, data) if isinstance(data, pl.LightningDataModule) else data:
        buffer.add(model.read_batch(batch, mask_check))
        if buffer.sample_count >= samples:
            break
    if not buffer.sample_count:
        raise ValueError("data yields no batch; pass the data that the model was trained on.")
    mask_check.raise_if_ambiguous()
    model.calibrate(buffer)


def _create_train_loader(model: SegmentationModel, data: pl.LightningDataModule) -> Iterable[Batch]:
    with data.use_sample_format(model.sample_format) if isinstance(data, SegmentationDataModule) else nullcontext():
        data.prepare_data()
        data.setup("fit")
        return data.train_dataloader()
