"""Region overlap metrics: IoU and Dice, and the collection of them that a validation or test run reports."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, distributed
from torchmetrics import MeanMetric

from surgseg.media.arrays import IGNORE_INDEX
from surgseg.metrics.base import AveragingMode, MaskMetric

_ALL_FRAMES = ""


class Overlap(MaskMetric):
    """A `MaskMetric` whose score depends only on the areas of two masks and of their intersection."""

    @abstractmethod
    def score(self, intersection: Tensor, total: Tensor) -> Tensor:
        """Compute the score of each pair of masks.

        Args:
            intersection: The area of their intersection, (B, classes).
            total: The sum of their areas, (B, classes), at least 1.

        Returns:
            The scores, (B, classes).
        """

    @override
    def _compute_scores(self, predicted: Tensor, target: Tensor, total_area: Tensor) -> Tensor:
        intersection = (predicted & target).count_nonzero((2, 3))
        return self.score(intersection.cpu().double(), total_area.cpu().clamp(min=1))  # not every device has float64


class IoU(Overlap):
    """Intersection over union (the Jaccard index). The arguments are those of `MaskMetric`."""

    @override
    def score(self, intersection: Tensor, total: Tensor) -> Tensor:
        return intersection / (total - intersection)


class Dice(Overlap):
    """Twice the intersection over the sum of the areas. The arguments are those of `MaskMetric`."""

    @override
    def score(self, intersection: Tensor, total: Tensor) -> Tensor:
        return 2 * intersection / total


class SegmentationMetrics:
    """The loss, IoU and Dice: overall, per class, and per group of frames (a task or a test sequence).

    Unlike in a `torchmetrics.MetricCollection`, the groups are discovered during the run and may differ between ranks.

    Args:
        classes: The class names, without the background.
        protocol: How IoU and Dice are averaged.
        device: The device of the batches.
    """

    def __init__(self, classes: Sequence[str], protocol: AveragingMode, device: torch.device) -> None:
        self.classes, self.protocol, self.device = classes, protocol, device
        self._loss = MeanMetric().to(device)
        self._group_metrics: dict[str, tuple[IoU, Dice]] = {}

    def update(self, masks: Tensor, target: Tensor, loss: Tensor, groups: Sequence[str] = ()) -> None:
        """Accumulate a batch.

        Args:
            masks: The predicted boolean masks, (B, classes, H, W).
            target: The ground truth of 0, 1 and `IGNORE`, (B, classes, H, W).
            loss: The batch's mean loss.
            groups: The group name of each frame, if known.
        """
        labelled_frame_count = (target != IGNORE_INDEX).flatten(1).any(1).sum()
        self._loss.update(loss, weight=labelled_frame_count)
        for metric in self._get_metrics(_ALL_FRAMES):
            metric.update(masks, target)
        for group in set(groups) - {_ALL_FRAMES}:
            indices = [index for index, name in enumerate(groups) if name == group]
            for metric in self._get_metrics(group):
                metric.update(masks[indices], target[indices])

    def compute(self) -> dict[str, float]:
        """Compute the metrics over all ranks. Every rank must call this.

        Returns:
            The values by name: `loss`, `iou`, `dice`, `iou/<class>`, `<group>/iou` and so on.
        """
        values = {"loss": float(self._loss.compute())}
        for group in self._gather_groups():
            iou, dice = self._get_metrics(group)
            prefix = f"{group}/" if group else ""
            if per_class := iou.per_class():
                values |= {f"{prefix}iou": float(iou.compute()), f"{prefix}dice": float(dice.compute())}
            if len(self.classes) > 1:
                values |= {f"{prefix}iou/{name}": value for name, value in per_class.items()}
        return values

    def _get_metrics(self, group: str) -> tuple[IoU, Dice]:
        if group not in self._group_metrics:
            iou, dice = IoU(self.classes, self.protocol, IGNORE_INDEX), Dice(self.classes, self.protocol, IGNORE_INDEX)
            self._group_metrics[group] = iou.to(self.device), dice.to(self.device)
        return self._group_metrics[group]

    def _gather_groups(self) -> list[str]:
        """Return the groups of all ranks, which must all synchronize the same metrics in the same order."""
        gathered = [list(self._group_metrics)]
        if distributed.is_available() and distributed.is_initialized():
            gathered *= distributed.get_world_size()
            distributed.all_gather_object(gathered, list(self._group_metrics))
        return sorted({group for groups in gathered for group in groups})
