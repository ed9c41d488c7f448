"""Converts a user's masks to one binary mask per class, and those to the targets of a user's loss."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from surgseg.media.arrays import IGNORE_INDEX
from surgseg.models.preprocessing import resize_images

Loss = Callable[[Tensor, Tensor], Tensor]

_MAX_LOG_ASPECT_DIFFERENCE = 0.1
"""Masks may differ from their images in size, but hardly in aspect ratio."""
_SATURATED_LOGIT = 20.0
"""An unlabelled pixel becomes a background pixel with this constant logit, so that no loss has a gradient there."""


def to_binary_masks(
    masks: Tensor, image_shape: Sequence[int], classes: Sequence[str], ignore_index: int | None = None
) -> Tensor:
    """Validate a batch's masks and convert them to one binary mask per class.

    Args:
        masks: Label maps (0 is the background, 1 the first class), or a mask of 0 and 1 per class.
        image_shape: The shape (..., 3, H, W) of the batch's images.
        classes: The class names.
        ignore_index: The value of unlabelled pixels. By default 255.

    Returns:
        uint8 masks (..., classes, h, w) of 0, 1 and `IGNORE_INDEX`.

    Raises:
        ValueError: If the masks' shape does not fit the images, or a value is neither a class nor `ignore_index`.
    """
    masks = _move_channel_axis(masks, tuple(image_shape), classes)
    (height, width), (image_height, image_width) = masks.shape[-2:], image_shape[-2:]
    if abs(math.log(width * image_height / (height * image_width))) > _MAX_LOG_ASPECT_DIFFERENCE:
        raise ValueError(f"The masks are {height}x{width}, the images {image_height}x{image_width}; resize both alike.")
    if not masks.is_floating_point() and masks.dtype != torch.uint8:
        masks = masks.long()
    is_label_map = masks.shape[-3] == 1
    max_label = len(classes) if is_label_map else 1
    ignored_value = IGNORE_INDEX if ignore_index is None else ignore_index
    values = set(masks.flatten().unique_consecutive().unique().tolist())
    if invalid_values := values - {ignored_value, *range(max_label + 1)}:
        raise ValueError(_describe_invalid_value(min(invalid_values), classes, max_label))
    is_ignored = masks == ignored_value if ignored_value in values else torch.zeros_like(masks, dtype=torch.bool)
    if is_label_map:
        masks = masks == torch.arange(1, len(classes) + 1, device=masks.device)[:, None, None]
    return masks.to(torch.uint8).masked_fill(is_ignored, IGNORE_INDEX)


def _move_channel_axis(masks: Tensor, image_shape: tuple[int, ...], classes: Sequence[str]) -> Tensor:
    batch_shape, channel_counts = image_shape[:-3], (1, len(classes))
    if masks.shape[: len(batch_shape)] == batch_shape:
        if masks.ndim == len(batch_shape) + 2:
            return masks.unsqueeze(-3)
        if masks.ndim == len(batch_shape) + 3 and masks.shape[-3] in channel_counts:
            return masks
        if masks.ndim == len(batch_shape) + 3 and masks.shape[-1] in channel_counts:
            return masks.movedim(-1, -3)
    leading = ", ".join(map(str, batch_shape))
    raise ValueError(
        f"Masks for images {image_shape} must be label maps ({leading}, H, W), or a binary mask for each of "
        f"{list(classes)} and none for the background, ({leading}, {len(classes)}, H, W); got {tuple(masks.shape)}."
    )


def _describe_invalid_value(value: float, classes: Sequence[str], max_label: int) -> str:
    problem = f"The masks have the value {value:g}, but {list(classes)} take integers from 0 to {max_label}."
    if not float(value).is_integer():
        return f"{problem} Do not divide masks by 255, as ToTensor does, and resize them by nearest neighbor."
    return (
        f"{problem} If it marks an object, renumber it (mask > 0 for one class); "
        f"if it marks unlabelled pixels, create the model with ignore_index={value:g}."
    )


class AmbiguousMaskCheck:
    """Detects a data set whose masks hold 255 and no class, where 255 may mean the object or unlabelled pixels.

    The verdict is on all batches together, so it does not depend on their order.
    """

    def __init__(self) -> None:
        self.has_class = self.has_ignored_pixels = False

    def update(self, masks: Tensor) -> None:
        """Add a batch.

        Args:
            masks: Masks as from `to_binary_masks`.
        """
        if not self.has_class:
            self.has_class = bool((masks == 1).any())
            self.has_ignored_pixels |= bool((masks == IGNORE_INDEX).any())

    def raise_if_ambiguous(self) -> None:
        """Judge the batches so far.

        Raises:
            ValueError: If they hold 255 and no class.
        """
        if self.has_ignored_pixels and not self.has_class:
            raise ValueError(
                "The masks have the value 255 and no class. If 255 marks the object, pass mask > 0; "
                "if it marks unlabelled pixels, create the model with ignore_index=255."
            )


def resize_masks(masks: Tensor, size: Sequence[int]) -> Tensor:
    """Resize masks by nearest neighbor.

    Args:
        masks: uint8 masks (..., N, H, W).
        size: The output height and width.

    Returns:
        uint8 masks (..., N, *size).
    """
    if tuple(masks.shape[-2:]) == tuple(size):
        return masks
    resized = F.interpolate(masks.flatten(0, -4).float(), tuple(size), mode="nearest-exact")
    return resized.byte().reshape(*masks.shape[:-2], *size)


def compute_coverage(masks: Tensor, size: Sequence[int]) -> Tensor:
    """Compute the fraction of each cell of a grid that masks cover.

    Args:
        masks: Boolean masks (B, N, H, W).
        size: The grid's height and width.

    Returns:
        Fractions (B, N, *size).
    """
    factor = max(1, round(masks.shape[-1] / size[-1]))
    # Adaptive pooling would do this in one step, but Apple's MPS lacks it for sizes that do not divide.
    aligned = resize_masks(masks.byte(), (factor * size[0], factor * size[1]))
    return F.avg_pool2d(aligned.float(), factor)


def apply_custom_loss(loss: Loss, logits: Tensor, masks: Tensor, exclusive: bool) -> Tensor:
    """Call a user's loss, such as one of segmentation-models-pytorch's, with the target that it expects.

    Args:
        loss: Called as `loss(logits, target)`.
        logits: Logits (B, N, h, w), or (B, 1 + N, h, w) if `exclusive`.
        masks: Masks (B, N, H, W) of 0 and 1. Any other value is unlabelled and gets no gradient.
        exclusive: Whether the target is a label map (B, H, W) instead of float masks (B, N, H, W).

    Returns:
        The value of `loss`.
    """
    _check_loss_mode(loss, exclusive)
    masks = resize_masks(masks, logits.shape[-2:]) if masks.shape[-1] > 2 * logits.shape[-1] else masks
    logits = resize_images(logits.float(), masks.shape[-2:])
    is_unlabelled, is_object = masks > 1, masks == 1
    background_logits = torch.full_like(logits, -_SATURATED_LOGIT)
    if exclusive:
        is_unlabelled = is_unlabelled.any(1, keepdim=True)
        background_logits[:, 0] = _SATURATED_LOGIT
        labels = torch.arange(1, masks.shape[1] + 1, device=masks.device)[:, None, None]
        target = (labels * (is_object & ~is_unlabelled)).amax(1)
    else:
        target = is_object.float()
    return loss(torch.where(is_unlabelled, background_logits, logits).contiguous(), target.contiguous())


def _check_loss_mode(loss: Loss, exclusive: bool) -> None:
    mode, name = getattr(loss, "mode", None), type(loss).__name__
    if not exclusive and (mode == "multiclass" or "CrossEntropy" in name):
        raise ValueError(f"{name} is a multiclass loss; create the model with exclusive=True.")
    if exclusive and (mode in ("binary", "multilabel") or "BCE" in name):
        raise ValueError(f"{name} is a binary or multilabel loss; create the model with exclusive=False.")
