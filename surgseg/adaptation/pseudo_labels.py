"""Combines propagated prompts and the student's temporally consistent predictions into training labels."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from surgseg.adaptation.budget import TimeBudget, sort_coarse_to_fine
from surgseg.adaptation.frame_sampling import CachedFrame
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks, resize_array
from surgseg.models import SegmentationModel
from surgseg.models.optimization import has_bfloat16
from surgseg.transforms.geometric import resize_mask
from surgseg.utils.optical_flow import compute_backward_flow, warp_array

CANDIDATE_THRESHOLD, CONFIDENT_THRESHOLD = 0.1, 0.95
MIN_SUPPORT_FRACTION = 0.002
"""A region is a false positive if it has less than this fraction of the confident pixels of the class's best region."""
MAX_GAP_WIDTH = 0.065
"""Holes and notches up to this width, in frame heights, may be false negatives."""


class TemporalPrediction(NamedTuple):
    """A model's probabilities for one frame, each (classes, h, w) at its input size.

    Attributes:
        current: Those of the frame itself.
        previous: Those of its `previous_image`, warped to the frame along the optical flow.
    """

    current: NDArray[np.float32]
    previous: NDArray[np.float32]

    def compute_uncertainty(self) -> float:
        """Return the unconfident or inconsistent fraction, from 0 to 1, of the most uncertain class's area."""
        intersection = np.minimum(self.current, self.previous) ** 2
        union = np.maximum(self.current, self.previous)
        smoothing = 0.001 * self.current[0].size
        return float(((union - intersection).sum((1, 2)) / (union.sum((1, 2)) + smoothing)).max())


def predict_frames(
    model: SegmentationModel, frames: Sequence[CachedFrame], budget: TimeBudget, time_fraction: float
) -> Iterator[tuple[CachedFrame, TemporalPrediction]]:
    """Predict all frames or, if time is short, an evenly spaced sample.

    Args:
        model: The student.
        frames: The frames.
        budget: The job's time budget.
        time_fraction: This stage's share of the remaining time.

    Yields:
        Each frame with its prediction, in coarse-to-fine order.
    """
    with budget.start_stage("Labelling", time_fraction) as stage:
        for frame in stage.iterate_until_deadline(sort_coarse_to_fine(frames)):
            yield frame, _predict_frame(model, frame)


def make_prompt_labels(frame: CachedFrame, classes: Sequence[str]) -> ClassMasks:
    """Create the labels of a prompted frame.

    Args:
        frame: A frame with at least one prompt.
        classes: The student's classes.

    Returns:
        A mask per class. A class without a prompt is absent from the prompted objects, and unlabelled elsewhere.
    """
    return _add_missing_classes({name: mask.view(np.uint8) for name, mask in frame.prompts.items()}, classes)


def make_initial_labels(classes: Sequence[str], flow_masks: ClassMasks, tracker_masks: ClassMasks) -> ClassMasks:
    """Create an unprompted frame's labels before the student has been trained.

    Args:
        classes: The student's classes.
        flow_masks: Prompts warped by optical flow. They take precedence wherever they are not `IGNORE_INDEX`.
        tracker_masks: The tracker's masks, of at least one class.

    Returns:
        A mask of 0, 1 and `IGNORE_INDEX` per class, at the size of `tracker_masks`.
    """
    return _override_labels(_add_missing_classes(tracker_masks, classes), flow_masks)


def make_student_labels(
    prediction: TemporalPrediction, classes: Sequence[str], flow_masks: ClassMasks, tracker_masks: ClassMasks
) -> ClassMasks:
    """Create an unprompted frame's labels from the student's own prediction.

    Args:
        prediction: The student's prediction.
        classes: The student's classes, in channel order.
        flow_masks: Prompts warped by optical flow. They take precedence wherever they are not `IGNORE_INDEX`.
        tracker_masks: The tracker's masks. Pixels on which it and the student disagree are ignored.

    Returns:
        A mask of 0, 1 and `IGNORE_INDEX` per class, at the size of `prediction`.
    """
    labels = {}
    for name, current, previous in zip(classes, prediction.current, prediction.previous, strict=True):
        mask = _select_confident_regions(current, previous)
        if name in tracker_masks:
            mask[mask != resize_mask(tracker_masks[name], mask.shape)] = IGNORE_INDEX
        labels[name] = mask
    return _override_labels(_suppress_overlaps(labels, tracker_masks), flow_masks)


def _predict_frame(model: SegmentationModel, frame: CachedFrame) -> TemporalPrediction:
    image = model.frame_scale.apply(frame.image)
    previous_image = image if frame.previous_image is None else resize_array(frame.previous_image, image.shape[:2])
    batch = torch.from_numpy(np.stack([image, previous_image])).permute(0, 3, 1, 2).to(model.device)
    with model.eval_mode(), torch.autocast(model.device.type, torch.bfloat16, enabled=has_bfloat16(model.device)):
        current, previous = model.probabilities(batch).float().cpu().numpy()
    coordinates = compute_backward_flow(previous_image, image)
    return TemporalPrediction(current, np.stack([warp_array(channel, coordinates) for channel in previous]))


def _select_confident_regions(current: NDArray[np.float32], previous: NDArray[np.float32]) -> NDArray[np.uint8]:
    # Each connected candidate region is judged by its number of pixels that are confident in both frames.
    regions, region_count = ndimage.label(current > CANDIDATE_THRESHOLD, np.ones((3, 3)))
    support = np.bincount(regions[np.minimum(current, previous) > CONFIDENT_THRESHOLD], minlength=region_count + 1)
    is_kept = support >= MIN_SUPPORT_FRACTION * support.max()  # All regions, if no pixel is confident.
    is_candidate = is_kept[regions] & (regions > 0)
    is_positive = (support > 0)[regions] & is_candidate & (current > 0.5)
    kernel_size = 2 * round(MAX_GAP_WIDTH * len(current) / 2) + 1
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    is_enclosed = cv2.morphologyEx(is_positive.view(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
    return np.select([is_positive, is_candidate | is_enclosed], [1, IGNORE_INDEX]).astype(np.uint8)


def _add_missing_classes(labels: ClassMasks, classes: Sequence[str]) -> ClassMasks:
    unlabelled = np.full_like(next(iter(labels.values())), IGNORE_INDEX)
    return _suppress_overlaps({name: labels.get(name, unlabelled) for name in classes}, labels)


def _suppress_overlaps(labels: ClassMasks, trusted_classes: Collection[str]) -> ClassMasks:
    # The other classes are absent from the trusted ones. Otherwise a thread would spread over the graspers.
    is_occupied = np.any([labels[name] == 1 for name in trusted_classes], axis=0)
    return {name: mask if name in trusted_classes else np.where(is_occupied, 0, mask) for name, mask in labels.items()}


def _override_labels(labels: ClassMasks, overrides: ClassMasks) -> ClassMasks:
    resized = {name: resize_mask(mask, labels[name].shape) for name, mask in overrides.items()}
    return labels | {name: np.where(mask == IGNORE_INDEX, labels[name], mask) for name, mask in resized.items()}
