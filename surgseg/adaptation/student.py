"""Creates the model to be adapted: the start model's weights, with a class for each prompted object."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from surgseg.adaptation.frame_sampling import MAX_SHORT_SIDE, CachedFrame
from surgseg.media.arrays import Mask
from surgseg.metrics.losses import dice_loss
from surgseg.models import SegmentationModel, STCNLite, VideoModel
from surgseg.models.serialization import init_rare_rows, transfer_class_rows
from surgseg.registry import load_trained

TRAINING_SETTINGS = {"exclusive": False, "freeze_encoder": False, "freeze_norms": True}
MIN_COVERAGE = 0.2
"""An object's head is initialized from the trained class that covers most of its prompt, if at least this fraction."""
MIN_THICKNESS = 4
"""The input size is raised until the thinnest object is this many pixels wide."""


def load_start_model(name: str | Path) -> SegmentationModel:
    """Load the model whose weights initialize the student.

    Args:
        name: A trained model, as `create_model` takes it.

    Returns:
        The model.

    Raises:
        ValueError: If it is a memory network that cannot segment a frame without its memory.
    """
    model = load_trained(name)
    if isinstance(model, VideoModel) and not isinstance(model, STCNLite):
        raise ValueError(f"model must be an image model or an stcn_lite; {name} segments nothing without its memory.")
    return model


def create_student(start_model: SegmentationModel, prompted_frames: Sequence[CachedFrame]) -> SegmentationModel:
    """Create the student by transfer learning.

    Args:
        start_model: Provides the weights and the terms of use. It is not modified.
        prompted_frames: The frames whose prompts define the classes.

    Returns:
        A model of the same architecture, with a class per prompted object in order of appearance.

    Raises:
        ValueError: If all prompts of an object are empty.
    """
    examples: dict[str, tuple[CachedFrame, Mask]] = {}
    for frame in prompted_frames:
        for name, mask in frame.prompts.items():
            if mask.any():
                examples.setdefault(name, (frame, mask))
    if empty_objects := [name for frame in prompted_frames for name in frame.prompts if name not in examples]:
        raise ValueError(f"Every mask of {empty_objects[0]!r} is empty; prompt it in a frame that shows it.")

    short_side = _select_short_side(start_model, [mask for _, mask in examples.values()])
    settings = {**start_model.config, **TRAINING_SETTINGS, "classes": list(examples), "short_side": short_side}
    student = _copy_network(start_model, settings)
    student.inherit_terms(start_model.terms)
    student.loss = _compute_loss

    source_classes = [_find_source_class(start_model, name, *example) for name, example in examples.items()]
    start_state, student_state = start_model.state_dict(), student.state_dict()
    for key in student.get_class_tensor_keys():
        if key.startswith("net."):
            rows = init_rare_rows(student_state[key])
            student_state[key].copy_(transfer_class_rows(start_state[key], start_model.classes, rows, source_classes))
    return student


def _copy_network(start_model: SegmentationModel, settings: dict[str, Any]) -> SegmentationModel:
    if not isinstance(start_model, STCNLite):
        return type(start_model).from_saved(start_model.to_saved(), **settings)
    # The memory was trained on features that adaptation changes. A new light memory leaves the prior unchanged.
    settings = settings | {"memory": "light", "clip_length": 1}
    student = type(start_model)(**settings)
    student.net.encoder.load_state_dict(start_model.net.encoder.state_dict())
    student.normalization.load_state_dict(start_model.normalization.state_dict())
    return student


def _compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # Replaces each architecture's own loss.
    return dice_loss(logits, targets, torch.ones_like(targets))


def _find_source_class(start_model: SegmentationModel, name: str, frame: CachedFrame, mask: Mask) -> str:
    """Return the trained class that initializes an object, or an empty string if none is similar."""
    if name in start_model.classes:
        return name
    predicted = start_model.segment(cv2.resize(frame.image, mask.shape[::-1]))
    coverages = {class_name: float(predicted[class_name][mask].mean()) for class_name in start_model.classes}
    best_class = max(coverages, key=coverages.__getitem__)
    return best_class if coverages[best_class] >= MIN_COVERAGE else ""


def _select_short_side(start_model: SegmentationModel, masks: Sequence[Mask]) -> int:
    required_side = max(MIN_THICKNESS * min(mask.shape) / _measure_thickness(mask) for mask in masks)
    return min(max(32 * round(required_side / 32), start_model.short_side or MAX_SHORT_SIDE), MAX_SHORT_SIDE)


def _measure_thickness(mask: Mask) -> float:
    """Return the mean width in pixels. A band's pixels lie on average a quarter of its width from its edge."""
    distances = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)
    return 4 * (float(distances[distances > 0].mean()) - 0.5)
