"""Knowledge distillation: a teacher completes each training batch's labels."""

from functools import cached_property, reduce
from pathlib import Path
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from surgseg.media.arrays import ANY_CLASS, IGNORE_INDEX
from surgseg.models import ImageModel, SegmentationModel
from surgseg.models.batch import Batch, is_native_batch
from surgseg.registry import load_trained
from surgseg.utils.lightning import pl


class Distillation(pl.Callback):
    """Lets a larger model pseudo-label, in each augmented crop, what the ground truth leaves open.

    That is the unlabelled pixels, and the class of those that a binary mask marks only as foreground. It needs the
    batches of one of our DataModules. The student inherits the teacher's terms of use.

    Args:
        teacher: A trained model with all of the student's classes, as `create_model` takes it.
        class_unions: For each class that the teacher lacks, its classes that make it up, as in
            `{"head": ["wrist", "claspers"]}`.
    """

    def __init__(self, teacher: str | Path, class_unions: dict[str, list[str]] | None = None) -> None:
        self._teacher_name, self._class_unions = teacher, class_unions or {}

    @cached_property
    def teacher(self) -> SegmentationModel:
        """The teacher. It is loaded on first use, so that a recipe's result can be evaluated without it."""
        return load_trained(self._teacher_name)

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not isinstance(pl_module, SegmentationModel):
            raise TypeError(f"Distillation trains a surgseg model; got {type(pl_module).__name__}.")
        classes = self.teacher.classes
        unions = [self._class_unions.get(name, [name]) for name in pl_module.classes]
        if missing := [name for union in unions for name in union if name not in classes]:
            raise ValueError(f"The teacher's classes are {classes}, without {missing}; name those in class_unions.")
        self._channels = [[classes.index(name) for name in union] for union in unions]
        self.teacher.to(pl_module.device)
        pl_module.inherit_terms(self.teacher.terms)

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if not is_native_batch(batch):
            raise ValueError("Distillation needs the batches of a surgseg DataModule; train on one of those.")
        with trainer.precision_plugin.forward_context():
            channels = self.teacher.predict(batch["image"]).unbind(2)
        scores = torch.stack(
            [reduce(torch.maximum, (channels[index] for index in union)) for union in self._channels], 2
        )
        masks = batch["masks"][:, :, : len(self._channels)]
        if isinstance(pl_module, ImageModel) and pl_module.class_groups:
            masks.copy_(pl_module.class_groups.complete_masks(masks.flatten(0, 1), scores.flatten(0, 1)).view_as(masks))
        else:
            masks.copy_(complete_masks(masks, scores))


def complete_masks(masks: Tensor, scores: Tensor) -> Tensor:
    """Replace `ANY_CLASS` and `IGNORE_INDEX` by a teacher's prediction.

    Args:
        masks: Training masks (..., classes, H, W).
        scores: The teacher's scores, in the same shape.

    Returns:
        Masks of 0 and 1.
    """
    best_class = F.one_hot(scores.argmax(-3), scores.shape[-3]).movedim(-1, -3).to(masks.dtype)
    masks = torch.where(masks == ANY_CLASS, best_class, masks)
    return torch.where(masks == IGNORE_INDEX, scores > 0, masks)
