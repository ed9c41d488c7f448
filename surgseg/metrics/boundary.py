"""Boundary metrics: the boundary F-measure and J&F of DAVIS, the normalized surface distance (NSD) and HD95.

Each is a function of two boolean arrays, and a torchmetrics class that averages it. Distances are in pixels.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion
from scipy.spatial import KDTree
from torch import Tensor

from surgseg.media.arrays import Mask
from surgseg.metrics.base import AveragingMode, MaskMetric

BOUNDARY_F_TOLERANCE_FRACTION = 0.008
"""The tolerance of DAVIS, as a fraction of the image diagonal."""
NSD_TOLERANCE_FRACTION = 13 / math.hypot(960, 540)
"""The tolerance of ROBUST-MIS, 13 pixels at 960x540, as a fraction of the image diagonal."""


def compute_boundary_f(prediction: Mask, target: Mask, tolerance: float | None = None) -> float:
    """Compute the boundary F-measure: the harmonic mean of the precision and recall of the contour pixels.

    Args:
        prediction: The predicted boolean mask, (H, W).
        target: The true boolean mask, (H, W).
        tolerance: Maximum distance between matching pixels. By default 0.8% of the diagonal, rounded up.

    Returns:
        A score from 0 to 1. It is 1 if neither mask has a contour, and 0 if only one has.
    """
    _validate_masks(prediction, target, tolerance)
    if tolerance is None:
        tolerance = math.ceil(BOUNDARY_F_TOLERANCE_FRACTION * math.hypot(*target.shape))
    contours = _find_transitions(prediction), _find_transitions(target)
    if not all(map(len, contours)):
        return float(not any(map(len, contours)))
    precision, recall = (float(np.mean(distances <= tolerance)) for distances in _compute_distances(*contours))
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def compute_j_and_f(prediction: Mask, target: Mask, tolerance: float | None = None) -> float:
    """Compute J&F, the mean of the IoU and the boundary F-measure.

    Args:
        prediction: The predicted boolean mask, (H, W).
        target: The true boolean mask, (H, W).
        tolerance: As in `compute_boundary_f`.

    Returns:
        A score from 0 to 1. It is 1 if both masks are empty.
    """
    boundary_f = compute_boundary_f(prediction, target, tolerance)
    union = np.count_nonzero(prediction | target)
    iou = np.count_nonzero(prediction & target) / union if union else 1
    return float(iou + boundary_f) / 2


def compute_nsd(prediction: Mask, target: Mask, tolerance: float | None = None) -> float:
    """Compute the normalized surface distance: the fraction of both contours that is within a tolerance of the other.

    Args:
        prediction: The predicted boolean mask, (H, W).
        target: The true boolean mask, (H, W).
        tolerance: Maximum distance between matching pixels. By default 13 at 960x540, scaled with the diagonal.

    Returns:
        A score from 0 to 1. It is 1 if both masks are empty, and 0 if only one is.
    """
    return compute_nsd_and_hd95(prediction, target, tolerance)[0]


def compute_hd95(prediction: Mask, target: Mask) -> float:
    """Compute the 95% Hausdorff distance: the larger of the 95th percentiles of the two directed contour distances.

    Args:
        prediction: The predicted boolean mask, (H, W).
        target: The true boolean mask, (H, W).

    Returns:
        The distance. It is 0 if both masks are empty. If only one is, it is the image diagonal, so that a missed
        object is worse than any prediction and a mean stays finite.
    """
    return compute_nsd_and_hd95(prediction, target)[1]


def compute_nsd_and_hd95(prediction: Mask, target: Mask, tolerance: float | None = None) -> tuple[float, float]:
    """Compute NSD and HD95 at the cost of one, as they use the same contour distances.

    Args:
        prediction: The predicted boolean mask, (H, W).
        target: The true boolean mask, (H, W).
        tolerance: As in `compute_nsd`.

    Returns:
        The results of `compute_nsd` and `compute_hd95`.
    """
    _validate_masks(prediction, target, tolerance)
    diagonal = math.hypot(*target.shape)
    if tolerance is None:
        tolerance = NSD_TOLERANCE_FRACTION * diagonal
    if not (prediction.any() and target.any()):
        return (1.0, 0.0) if prediction.any() == target.any() else (0.0, diagonal)
    directed_distances = _compute_distances(_find_edge_pixels(prediction), _find_edge_pixels(target))
    nsd = float(np.mean(np.concatenate(directed_distances) <= tolerance))
    return nsd, max(float(np.percentile(distances, 95)) for distances in directed_distances)


def _validate_masks(prediction: Mask, target: Mask, tolerance: float | None = None) -> None:
    if prediction.shape != target.shape or target.ndim != 2 or prediction.dtype != bool or target.dtype != bool:
        raise ValueError(
            "Expected prediction and target to be boolean arrays of one shape (H, W); "
            f"got {prediction.dtype} {prediction.shape} and {target.dtype} {target.shape}."
        )
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be a non-negative number of pixels; got {tolerance}.")


def _find_edge_pixels(mask: Mask) -> NDArray[np.intp]:
    """Return the foreground pixels (N, 2) that have the background or the image border as a 4-neighbour."""
    return np.argwhere(mask & ~binary_erosion(mask))


def _find_transitions(mask: Mask) -> NDArray[np.intp]:
    """Return the contour (N, 2) that DAVIS uses: pixels that differ from their right, lower or diagonal neighbour."""
    padded = np.pad(mask, (0, 1), mode="edge")
    return np.argwhere((mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:]))


def _compute_distances(first: NDArray[np.intp], second: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distance from each point of `first` to the nearest of `second`, and the reverse."""
    return KDTree(second).query(first)[0], KDTree(first).query(second)[0]


class _BoundaryMetric(MaskMetric):
    @abstractmethod
    def _compute_score(self, prediction: Mask, target: Mask) -> float: ...

    @override
    def _compute_scores(self, predicted: Tensor, target: Tensor, total_area: Tensor) -> Tensor:
        predicted_masks, target_masks = predicted.cpu().numpy(), target.cpu().numpy()
        scores = torch.zeros(total_area.shape, dtype=torch.float64, device="cpu")
        for index in map(tuple, total_area.nonzero().tolist()):
            scores[index] = self._compute_score(predicted_masks[index], target_masks[index])
        return scores


class _ToleranceMetric(_BoundaryMetric):
    def __init__(
        self,
        classes: Sequence[str],
        protocol: AveragingMode = "jigsaws",
        *,
        tolerance: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(classes, protocol, **kwargs)
        self.tolerance = tolerance


class BoundaryF(_ToleranceMetric):
    """The mean of `compute_boundary_f`. It takes that function's `tolerance` and the arguments of `MaskMetric`."""

    @override
    def _compute_score(self, prediction: Mask, target: Mask) -> float:
        return compute_boundary_f(prediction, target, self.tolerance)


class JAndF(_ToleranceMetric):
    """The mean of `compute_j_and_f`. It takes that function's `tolerance` and the arguments of `MaskMetric`."""

    @override
    def _compute_score(self, prediction: Mask, target: Mask) -> float:
        return compute_j_and_f(prediction, target, self.tolerance)


class NSD(_ToleranceMetric):
    """The mean of `compute_nsd`. It takes that function's `tolerance` and the arguments of `MaskMetric`."""

    @override
    def _compute_score(self, prediction: Mask, target: Mask) -> float:
        return compute_nsd(prediction, target, self.tolerance)


class HD95(_BoundaryMetric):
    """The mean of `compute_hd95`, in pixels. It takes the arguments of `MaskMetric`."""

    higher_is_better = False
    _FIXED_POINT_SCALE = 2**20  # leaves 43 bits for a sum of distances

    @override
    def _compute_score(self, prediction: Mask, target: Mask) -> float:
        return compute_hd95(prediction, target)
