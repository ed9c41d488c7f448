"""Computes every metric of each frame and class, and aggregates them per class, per video and overall."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, get_args, override

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surgseg.evaluation.matching import FramePair, format_examples
from surgseg.evaluation.sources import Frame
from surgseg.inference.results.tables import Table, build_table
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks, Mask, Size
from surgseg.media.images import read_image_header
from surgseg.metrics import boundary
from surgseg.metrics.base import FALSE_POSITIVE_PIXELS, AveragingMode, MaskMetric

METRICS = ("iou", "dice", "boundary_f", "j_and_f", "nsd", "hd95")
PROTOCOLS: tuple[AveragingMode, ...] = get_args(AveragingMode)
RESAMPLE_COUNT = 2000

_FRAME_PROTOCOLS = ("challenge", "isinet")
_FALSE_POSITIVE_RATE = "false_positive_rate"
_MAX_THREAD_COUNT = 4
_RECORD = np.dtype(
    [("target_area", np.int64), ("predicted_area", np.int64), *((name, float) for name in (*METRICS, "false_positive"))]
)
"""The scores of one class in one frame. A score is NaN if it is undefined there."""

Records = NDArray[np.void]
"""An array (frames, classes) of `_RECORD`."""


class MissingPredictionError(FileNotFoundError):
    """A frame has no prediction of some class."""


class SizeMismatchError(ValueError):
    """A prediction differs from its target in size."""


class PairReader(NamedTuple):
    """Reads the masks of frame pairs.

    Attributes:
        classes: The classes to read.
        predictions_have_class_files: Whether a class that a prediction omits is a missing file.
        targets_have_class_files: Whether that is excused if the target has no file for the class either.
    """

    classes: Sequence[str]
    predictions_have_class_files: bool
    targets_have_class_files: bool

    def read_masks(self, pair: FramePair) -> tuple[dict[str, Mask], dict[str, Mask], set[str]]:
        """Read one pair. Unlabelled target pixels are background on both sides.

        Args:
            pair: The frames.

        Returns:
            The predicted and the true boolean (H, W) mask of each class, and the classes without a labelled pixel.

        Raises:
            MissingPredictionError: If a class has no prediction.
            SizeMismatchError: If the masks differ in size.
        """
        predicted_masks, target_masks = pair.prediction.read_masks(), pair.target.read_masks()
        sizes = _get_sizes(pair.prediction, predicted_masks), _get_sizes(pair.target, target_masks)
        if len(sizes[0] | sizes[1]) > 1:
            actual, expected = (" and ".join(f"{width}x{height}" for height, width in sorted(side)) for side in sizes)
            raise SizeMismatchError(f"{pair.prediction.path} ({actual}, expected {expected})")
        empty_mask = np.zeros(min(sizes[1]), np.uint8)
        predictions, targets, unlabelled_classes = {}, {}, set()
        for name in self.classes:
            prediction, target = predicted_masks.get(name, empty_mask), target_masks.get(name, empty_mask)
            is_labelled = target != IGNORE_INDEX
            if not is_labelled.any():
                unlabelled_classes.add(name)
            elif prediction.min() == IGNORE_INDEX or (
                name not in predicted_masks
                and self.predictions_have_class_files
                and (name in target_masks or not self.targets_have_class_files)
            ):
                raise MissingPredictionError(f"{pair.name} ({name})")
            predictions[name], targets[name] = (prediction == 1) & is_labelled, target == 1
        return predictions, targets, unlabelled_classes


def score_frames(pairs: Sequence[FramePair], reader: PairReader, nsd_tolerance: float | None) -> Records:
    """Score each class in each frame. Only a few frames are in memory at a time.

    Args:
        pairs: The frames.
        reader: Reads their masks.
        nsd_tolerance: The tolerance of NSD in pixels, or `None` for its default.

    Returns:
        The scores.

    Raises:
        FileNotFoundError: If a frame has no prediction of some class.
        ValueError: If a prediction differs from its target in size.
    """
    records = np.empty((len(pairs), len(reader.classes)), _RECORD)
    errors: dict[type[Exception], list[str]] = defaultdict(list)

    def score_pair(index: int) -> None:
        try:
            predictions, targets, unlabelled_classes = reader.read_masks(pairs[index])
        except (MissingPredictionError, SizeMismatchError) as error:
            errors[type(error)].append(str(error))
            return
        if not errors:  # after an error, the other frames are only validated
            records[index] = [
                _score_class(predictions[name], targets[name], name not in unlabelled_classes, nsd_tolerance)
                for name in reader.classes
            ]

    thread_count = min(_MAX_THREAD_COUNT, os.process_cpu_count() or 1)
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(score_pair, range(len(pairs)), buffersize=2 * thread_count))
    if names := sorted(errors[MissingPredictionError]):
        raise FileNotFoundError(
            f"{len(names)} of {len(pairs)} frames have no prediction of a class: {format_examples(names)}; "
            "add each mask, even if it is empty."
        )
    if names := sorted(errors[SizeMismatchError]):
        raise ValueError(
            f"{len(names)} of {len(pairs)} predictions differ from their targets in size: {format_examples(names)}; "
            "save each at its target's size."
        )
    return records


def rank_frames(records: Records, count: int) -> list[tuple[int, float]]:
    """Find the frames of the lowest strict IoU. Of frames without a target, only false positives are ranked.

    Args:
        records: The scores.
        count: The maximum number of frames.

    Returns:
        The index and the IoU of each, starting with the worst. Larger masks come first in a tie.
    """
    is_ranked = (records["target_area"] > 0).any(axis=1) | (records["false_positive"] == 1).any(axis=1)
    indices = np.flatnonzero(is_ranked)
    ious = np.nanmean(records["iou"][indices], axis=1)
    areas = (records["target_area"] + records["predicted_area"]).sum(axis=1)[indices]
    return [(int(indices[rank]), float(ious[rank])) for rank in np.lexsort((-areas, ious))[:count]]


def build_frame_table(records: Records, pairs: Sequence[FramePair], classes: Sequence[str]) -> Table:
    """Tabulate the scores.

    Args:
        records: The scores.
        pairs: The frames of its rows.
        classes: The classes of its columns.

    Returns:
        One row per frame and class.
    """
    return {
        "video": [pair.video for pair in pairs for _ in classes],
        "frame": [pair.name for pair in pairs for _ in classes],
        "class": list(classes) * len(pairs),
        **{name: records[name].ravel().tolist() for name in _RECORD.names or ()},
    }


class _Totals(NamedTuple):
    """The sums and counts of a score per video: (videos, classes), or (videos, 1) for a mean over frames."""

    sums: NDArray[np.float64]
    counts: NDArray[np.float64]

    def compute_class_means(self, weights: NDArray[Any]) -> NDArray[np.float64]:
        """Return (samples, classes) for `weights` (samples, videos), the multiplicity of each video in each sample."""
        return _divide(weights @ self.sums, weights @ self.counts)


class Aggregator:
    """Averages the scores by each protocol, with 95% intervals by a percentile bootstrap over videos.

    A mean is named after its metric, followed by the protocol unless that is the default, as in `iou_isinet`.

    Args:
        records: The scores.
        videos: The video of each of its rows.
        classes: The class of each of its columns.
        seed: The seed of the bootstrap.
    """

    def __init__(self, records: Records, videos: Sequence[str], classes: Sequence[str], seed: int) -> None:
        self._classes = classes
        self._target_counts = np.count_nonzero(records["target_area"], axis=0)
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, video in enumerate(videos):
            self._indices[video].append(index)
        video_records = [records[indices] for indices in self._indices.values()]
        self._totals = {
            metric if protocol == "challenge" else f"{metric}_{protocol}": _sum_scores(video_records, metric, protocol)
            for metric in METRICS
            for protocol in sorted(PROTOCOLS)
        }
        flags = [video["false_positive"] for video in video_records]
        self._totals[_FALSE_POSITIVE_RATE] = _Totals(
            np.array([np.nansum(video, axis=0) for video in flags]),
            np.array([np.isfinite(video).sum(axis=0) for video in flags], float),
        )
        video_count = len(video_records)
        resamples = np.random.default_rng(seed).multinomial(
            video_count, [1 / video_count] * video_count, RESAMPLE_COUNT
        )
        # The first sample is the data itself.
        self._weights = np.vstack([np.ones(video_count), resamples])

    def summarize(self) -> dict[str, Any]:
        """Compute the overall means.

        Returns:
            `means` and `intervals`, each by name. What is undefined is `None`.
        """
        means, intervals = {}, {}
        for name, totals in self._totals.items():
            samples = _average_classes(totals.compute_class_means(self._weights))
            means[name] = None if math.isnan(samples[0]) else float(samples[0])
            intervals[name] = _compute_interval(samples, totals.counts.sum(axis=1))
        return {"means": means, "intervals": intervals}

    def build_video_table(self) -> Table:
        """Compute every mean within each video.

        Returns:
            One row per video.
        """
        means = {name: _average_classes(_divide(*totals)).tolist() for name, totals in self._totals.items()}
        return {"video": list(self._indices), "frame_count": list(map(len, self._indices.values())), **means}

    def build_class_table(self) -> Table:
        """Compute each class's means. Without a suffix, they are over the frames whose target has the class.

        Returns:
            One row per class.
        """
        rows: list[dict[str, Any]] = [
            {"class": name, "frame_count": int(count)}
            for name, count in zip(self._classes, self._target_counts, strict=True)
        ]
        for name in (*(f"{metric}_jigsaws" for metric in METRICS), _FALSE_POSITIVE_RATE, "iou_mciou"):
            column, totals = name.removesuffix("_jigsaws"), self._totals[name]
            class_samples = totals.compute_class_means(self._weights).T
            for row, samples, counts in zip(rows, class_samples, totals.counts.T, strict=True):
                low, high = _compute_interval(samples, counts) or (None, None)
                row |= {column: float(samples[0]), f"{column}_low": low, f"{column}_high": high}
        return build_table(rows)


class _PrecomputedMetric(MaskMetric):
    """Applies a protocol of `MaskMetric` to known scores, through one-pixel masks that state which classes occur."""

    _FIXED_POINT_SCALE = 2**28  # leaves 35 bits for the sum of a video's distances

    def sum_scores(self, records: Records, metric: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the sums and the counts of the protocol's first average."""
        self.reset()
        self._scores = torch.from_numpy(np.nan_to_num(records[metric]))
        areas = records["predicted_area"], records["target_area"]
        self.update(*(torch.from_numpy(area > 0)[..., None, None].byte() for area in areas))
        if self.protocol in _FRAME_PROTOCOLS:
            return np.array([int(self.frame_sum) / self._FIXED_POINT_SCALE]), np.array([int(self.frame_count)])
        return self.class_sums.numpy() / self._FIXED_POINT_SCALE, np.array(self.class_counts.tolist())

    @override
    def _compute_scores(self, predicted: Tensor, target: Tensor, total_area: Tensor) -> Tensor:
        return self._scores


def _sum_scores(video_records: Sequence[Records], metric: str, protocol: AveragingMode) -> _Totals:
    accumulator = _PrecomputedMetric([""] * video_records[0].shape[1], protocol, ignore_index=None)
    sums, counts = zip(*(accumulator.sum_scores(records, metric) for records in video_records), strict=True)
    return _Totals(np.array(sums), np.array(counts, float))


def _divide(sums: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.float64]:
    return np.divide(sums, counts, out=np.full(sums.shape, math.nan), where=counts > 0)


def _average_classes(means: NDArray[np.float64]) -> NDArray[np.float64]:
    return _divide(np.nansum(means, axis=1), np.isfinite(means).sum(axis=1))


def _compute_interval(samples: NDArray[np.float64], video_counts: NDArray[np.float64]) -> list[float] | None:
    """Return `None` unless the score counts in several videos. Resamples in which it counts in none are excluded."""
    if np.count_nonzero(video_counts) < 2:
        return None
    return [float(bound) for bound in np.nanpercentile(samples[1:], (2.5, 97.5))]


def _get_sizes(frame: Frame, masks: ClassMasks) -> set[Size]:
    if not masks and frame.image_path:
        return {read_image_header(frame.image_path).upright_size}
    if not masks and frame.size:
        return {frame.size}
    return {(mask.shape[0], mask.shape[1]) for mask in masks.values()}


def _score_class(prediction: Mask, target: Mask, is_labelled: bool, nsd_tolerance: float | None) -> tuple[float, ...]:
    """Return the fields of `_RECORD`."""
    target_area, predicted_area = int(np.count_nonzero(target)), int(np.count_nonzero(prediction))
    false_positive = float(predicted_area > FALSE_POSITIVE_PIXELS) if is_labelled and not target_area else math.nan
    if not target_area and not predicted_area:
        return 0, 0, *[math.nan] * len(METRICS), false_positive
    diagonal = math.hypot(*target.shape)
    if nsd_tolerance is None:
        nsd_tolerance = boundary.NSD_TOLERANCE_FRACTION * diagonal
    if target_area and predicted_area:  # otherwise HD95 is the diagonal of the full frame
        left, top, width, height = cv2.boundingRect((prediction | target).view(np.uint8))
        box = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
        prediction, target = prediction[box], target[box]
    intersection = np.count_nonzero(prediction & target)
    iou = intersection / (target_area + predicted_area - intersection)
    dice = 2 * intersection / (target_area + predicted_area)
    tolerance = math.ceil(boundary.BOUNDARY_F_TOLERANCE_FRACTION * diagonal)
    boundary_f = boundary.compute_boundary_f(prediction, target, tolerance)
    nsd, hd95 = boundary.compute_nsd_and_hd95(prediction, target, nsd_tolerance)
    return target_area, predicted_area, iou, dice, boundary_f, (iou + boundary_f) / 2, nsd, hd95, false_positive
