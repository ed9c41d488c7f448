"""The base class of the mask metrics: input validation, and the averaging protocols of the surgical benchmarks."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, get_args, override

import torch
from torch import Tensor
from torchmetrics import Metric

from surgseg.media.arrays import IGNORE_INDEX

AveragingMode = Literal["jigsaws", "challenge", "isinet", "mciou"]
FALSE_POSITIVE_PIXELS = 50


class MaskMetric(Metric):
    """A score per frame and class, averaged according to a protocol.

    | Protocol    | A class counts in a frame if it is in | Averaged over        |
    |-------------|---------------------------------------|----------------------|
    | `jigsaws`   | the target                            | frames, then classes |
    | `mciou`     | the target or the prediction          | frames, then classes |
    | `challenge` | the target                            | classes, then frames |
    | `isinet`    | the target or the prediction          | classes, then frames |

    A class or frame that never counts is excluded from the mean. The mean of no scores is NaN.

    Args:
        classes: The class names, without the background.
        protocol: The averaging protocol; see the table.
        ignore_index: Target value of the pixels to exclude, or `None`. With `"auto"` it is 255, and computing a result
            raises `ValueError` if 255 was the only non-zero target value, as it may then be the foreground.
        **kwargs: Arguments of `torchmetrics.Metric`.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    class_sums: Tensor
    class_counts: Tensor
    frame_sum: Tensor
    frame_count: Tensor
    ignored_pixel_count: Tensor
    foreground_pixel_count: Tensor
    absent_counts: Tensor
    false_positive_counts: Tensor

    # Sums are fixed-point integers, so the result is bit-identical for any batch size and number of devices.
    _FIXED_POINT_SCALE: ClassVar[int] = 2**32

    def __init__(
        self,
        classes: Sequence[str],
        protocol: AveragingMode = "jigsaws",
        ignore_index: int | Literal["auto"] | None = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if protocol not in get_args(AveragingMode):
            raise ValueError(f"Unknown protocol {protocol!r}; choose from {', '.join(get_args(AveragingMode))}.")
        self.classes, self.protocol = list(classes), protocol
        self.ignore_index = IGNORE_INDEX if ignore_index == "auto" else ignore_index
        self._is_ignore_index_explicit = ignore_index != "auto"
        for name in ("class_sums", "class_counts", "absent_counts", "false_positive_counts"):
            self.add_state(name, torch.zeros(len(classes), dtype=torch.long), "sum")
        for name in ("frame_sum", "frame_count", "ignored_pixel_count", "foreground_pixel_count"):
            self.add_state(name, torch.tensor(0), "sum")

    @abstractmethod
    def _compute_scores(self, predicted: Tensor, target: Tensor, total_area: Tensor) -> Tensor:
        """Return finite float64 CPU scores (B, classes) of boolean masks (B, classes, H, W) and their summed areas."""

    @override
    def update(self, preds: Tensor, target: Tensor) -> None:
        """Accumulate a batch.

        Args:
            preds: Boolean or integer masks (B, classes, H, W) of 0 and 1, or label maps (B, H, W) with background 0.
            target: The ground truth, in the same form and shape. It may also contain `ignore_index`.

        Raises:
            ValueError: If the shapes differ, `preds` is floating point, or a value is out of range.
        """
        if preds.shape != target.shape or preds.is_floating_point():
            raise ValueError(
                f"Expected boolean or integer preds of the target's shape {tuple(target.shape)}, "
                f"got {preds.dtype} of shape {tuple(preds.shape)}."
            )
        if target.is_floating_point() and target.frac().any():
            raise ValueError("Expected integer values in target, got fractions; apply a threshold to it.")
        valid = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        predicted, target = self._convert_to_masks(preds * valid), self._convert_to_masks(target * valid)
        # All tensors below are (B, classes).
        predicted_area, target_area = predicted.count_nonzero((2, 3)), target.count_nonzero((2, 3))
        total_area = predicted_area + target_area
        is_counted = target_area > 0 if self.protocol in ("jigsaws", "challenge") else total_area > 0
        scores = self._compute_scores(predicted, target, total_area)
        scores = (scores * self._FIXED_POINT_SCALE).long().to(target.device) * is_counted

        self.class_sums += scores.sum(0)
        self.class_counts += is_counted.sum(0)
        frame_means = scores.sum(1) // is_counted.sum(1).clamp(min=1)
        self.frame_sum += frame_means.sum()
        self.frame_count += is_counted.any(1).sum()

        self.ignored_pixel_count += valid.numel() - valid.count_nonzero()
        self.foreground_pixel_count += target_area.sum()
        is_labelled = valid.flatten(-2).any(-1).reshape(len(valid), -1)
        is_absent = (target_area == 0) & is_labelled
        self.absent_counts += is_absent.sum(0)
        self.false_positive_counts += (is_absent & (predicted_area > FALSE_POSITIVE_PIXELS)).sum(0)

    @override
    def compute(self) -> Tensor:
        """Compute the protocol's mean.

        Returns:
            A scalar, which is NaN if no class counted in any frame.
        """
        self._check_target_encoding()
        if self.protocol in ("challenge", "isinet"):
            return self.frame_sum / self.frame_count / self._FIXED_POINT_SCALE
        return (self.class_sums / self.class_counts / self._FIXED_POINT_SCALE).nanmean()

    def per_class(self) -> dict[str, float]:
        """Compute each class's mean over the frames in which it counts.

        Returns:
            The means by class name, without the classes that never counted.
        """
        with self.sync_context():
            return self._average_by_class(self.class_sums / self._FIXED_POINT_SCALE, self.class_counts)

    def false_positive_rate(self) -> dict[str, float]:
        """Compute, among the labelled frames without a class, the fraction with over 50 predicted pixels of it.

        Returns:
            The fractions by class name, without the classes that were in every frame.
        """
        with self.sync_context():
            return self._average_by_class(self.false_positive_counts, self.absent_counts)

    def _check_target_encoding(self) -> None:
        # One batch cannot decide this: a frame with ignored pixels and no object also has only the values 0 and 255.
        if not self._is_ignore_index_explicit and self.ignored_pixel_count and not self.foreground_pixel_count:
            raise ValueError(
                "The only non-zero value in target is 255, which marks ignored pixels by default. For masks of 0 and "
                "255, pass `preds > 0` and `target > 0`; if those pixels are unlabelled, pass ignore_index=255."
            )

    def _average_by_class(self, sums: Tensor, counts: Tensor) -> dict[str, float]:
        self._check_target_encoding()
        rows = zip(self.classes, sums, counts, strict=True)
        return {name: float(total / count) for name, total, count in rows if count}

    def _convert_to_masks(self, labels: Tensor) -> Tensor:
        class_count = len(self.classes)
        if labels.ndim == 3 and 0 <= labels.min() <= labels.max() <= class_count:
            return labels[:, None] == torch.arange(1, class_count + 1, device=labels.device)[:, None, None]
        if labels.ndim == 4 and labels.shape[1] == class_count and 0 <= labels.min() <= labels.max() <= 1:
            return labels.bool()
        raise ValueError(
            f"Expected masks (B, {class_count}, H, W) of 0 and 1, or label maps (B, H, W) of 0 to {class_count}; "
            f"got shape {tuple(labels.shape)} with values from {int(labels.min())} to {int(labels.max())}."
        )
