"""Segmentation losses.

Logits of the targets' shape are independent binary logits. Logits with one more channel are softmax logits, with the
background first.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CROSS_ENTROPY_WEIGHT = 3
"""Weight of the cross-entropy relative to a Dice term."""
MISS_WEIGHT = 0.2


def any_class_loss(logits: Tensor, weights: Tensor) -> Tensor:
    """Compute the cross-entropy at pixels that are known only to be foreground.

    Args:
        logits: Softmax logits, (B, 1 + classes, H, W).
        weights: 1 at those pixels and 0 elsewhere, (B, 1, H, W).

    Returns:
        The scalar loss.
    """
    log_probability = logits[:, 1:].logsumexp(1, keepdim=True) - logits.logsumexp(1, keepdim=True)
    return -CROSS_ENTROPY_WEIGHT * (log_probability * weights).mean()


def log_jaccard_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Compute `H - log J`, the loss of the nested U paper: cross-entropy H, and soft Jaccard J averaged over classes.

    Args:
        logits: Binary logits (B, classes, H, W), or softmax logits (B, 1 + classes, H, W).
        targets: Values from 0 to 1, (B, classes, H, W).
        weights: Pixel weights of the shape of `targets`; 0 ignores a pixel.

    Returns:
        The scalar loss.
    """
    jaccard = _compute_soft_jaccard(logits, targets, weights, smoothing=1)
    return _compute_cross_entropy(logits, targets, weights).mean() - jaccard.mean().log()


def dice_loss(logits: Tensor, targets: Tensor, weights: Tensor, miss_weight: float = MISS_WEIGHT) -> Tensor:
    """Compute cross-entropy plus one minus the batch's Dice, which weighs a thin class as much as a large one.

    Args:
        logits: Binary logits (B, classes, H, W), or softmax logits (B, 1 + classes, H, W).
        targets: Values from 0 to 1, (B, classes, H, W).
        weights: Pixel weights of the shape of `targets`; 0 ignores a pixel.
        miss_weight: Weight of the mean cross-entropy over each class's own pixels. This term keeps a gradient when a
            small class is missed entirely, where that of Dice vanishes.

    Returns:
        The scalar loss.
    """
    cross_entropy = _compute_cross_entropy(logits, targets, weights)
    jaccard = _compute_soft_jaccard(logits, targets, weights, smoothing=20)
    dice = 2 * jaccard / (1 + jaccard)
    miss_loss = (cross_entropy * targets).sum((0, 2, 3)) / ((targets * weights).sum((0, 2, 3)) + 50)
    return CROSS_ENTROPY_WEIGHT * cross_entropy.mean() + 1 - dice.mean() + miss_weight * miss_loss.mean()


def object_dice_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Compute cross-entropy plus a per-sample Dice loss, in which small objects and false positives count.

    Args:
        logits: Binary logits (B, classes, H, W), or softmax logits (B, 1 + classes, H, W).
        targets: Values from 0 to 1, (B, classes, H, W).
        weights: Pixel weights of the shape of `targets`; 0 ignores a pixel.

    Returns:
        The scalar loss.
    """
    total, difference = _compute_soft_areas(logits, targets, weights)
    object_counts = ((targets * weights).amax((2, 3)) > 0).sum(0)
    errors = (difference / (total + 40)).sum(0) / (object_counts + 1)
    return CROSS_ENTROPY_WEIGHT * _compute_cross_entropy(logits, targets, weights).mean() + 1.5 * errors.mean()


def bootstrapped_loss(logits: Tensor, targets: Tensor, weights: Tensor, progress: float) -> Tensor:
    """Compute STCN's bootstrapped cross-entropy, the mean over the hardest pixels.

    Args:
        logits: Binary logits (B, classes, H, W), or softmax logits (B, 1 + classes, H, W).
        targets: Values from 0 to 1, (B, classes, H, W).
        weights: Pixel weights of the shape of `targets`; 0 ignores a pixel.
        progress: Fraction of the run that has elapsed. From 0.13 to 0.47, the fraction of pixels falls from 1 to 0.15.

    Returns:
        The scalar loss.
    """
    ramp = min(max((progress - 0.13) / (0.47 - 0.13), 0), 1)
    losses = _compute_cross_entropy(logits, targets, weights).flatten(2)
    return losses.topk(max(1, round(losses.shape[2] * (1 - 0.85 * ramp))), sorted=False).values.mean()


def _compute_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy: (B, classes, H, W) for binary logits, (B, 1, H, W) for softmax logits."""
    if logits.shape == targets.shape:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weights
    foreground = targets.sum(1, keepdim=True)
    distribution = torch.cat([(1 - foreground).clamp(min=0), targets / foreground.clamp(min=1)], 1)
    return F.cross_entropy(logits, distribution, reduction="none")[:, None] * weights.amin(1, keepdim=True)


def _compute_soft_jaccard(logits: Tensor, targets: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """Return each class's Jaccard index over the batch, in a form that is 1 when soft targets are matched exactly."""
    total, difference = (areas.sum(0) for areas in _compute_soft_areas(logits, targets, weights))
    return (total - difference + smoothing) / (total + difference + smoothing)


def _compute_soft_areas(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed area of prediction and target, and the area of their difference, each (B, classes)."""
    probabilities = logits.sigmoid() if logits.shape == targets.shape else logits.softmax(1)[:, 1:]
    return ((probabilities + targets) * weights).sum((2, 3)), ((probabilities - targets).abs() * weights).sum((2, 3))
