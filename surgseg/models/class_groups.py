"""Groups of mutually exclusive classes that partition a parent class, such as the parts or types of an instrument."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgseg.media.arrays import IGNORE_INDEX
from surgseg.models.masks import resize_masks
from surgseg.nets.layers import compute_margins

ClassGroupNames = Mapping[str, Sequence[Sequence[str]]]
"""The groups of each parent class, as in `{"instrument": [["shaft", "wrist", "claspers"]]}`."""

GROUP_LOSS_WEIGHT = 0.5
_LOSS_STRIDE = 2
_SMOOTHING_PIXELS = 50
_IMPOSSIBLE_LOGIT = -1e4


class _Group(NamedTuple):
    parent: slice
    members: slice


class ClassGroups:
    """The logits of a group are a softmax, conditional on its parent. Any other class has an independent sigmoid.

    A group's labels may be partial: at a pixel of the parent, every member whose mask is not 0 is a candidate.

    Args:
        classes: All class names, in channel order.
        names: The groups. The members of a group must be consecutive in `classes`.

    Raises:
        ValueError: If a group is not consecutive in `classes`, overlaps another, or has no independent parent.
    """

    def __init__(self, classes: Sequence[str], names: ClassGroupNames) -> None:
        classes, members = list(classes), list_members(names)
        self._groups: list[_Group] = []
        for parent, groups in names.items():
            if parent not in classes or parent in members or len(set(members)) < len(members):
                raise ValueError(
                    f"class_groups must map classes to disjoint lists of other classes; got {names} for {classes=}."
                )
            for group in groups:
                start = classes.index(group[0]) if group and group[0] in classes else 0
                if len(group) < 2 or classes[start : start + len(group)] != list(group):
                    raise ValueError(f"A class group must be two or more consecutive names of {classes=}; got {group}.")
                parent_index = classes.index(parent)
                self._groups.append(_Group(slice(parent_index, parent_index + 1), slice(start, start + len(group))))
        self._independent = [slice(index, index + 1) for index, name in enumerate(classes) if name not in members]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def select_independent(self, maps: Tensor) -> Tensor:
        """Select the classes that are in no group.

        Args:
            maps: Logits or masks (B, classes, H, W).

        Returns:
            Their channels, (B, independent classes, H, W).
        """
        return torch.cat([maps[:, channel] for channel in self._independent], 1)

    def compute_scores(self, logits: Tensor) -> Tensor:
        """Convert logits to scores, so that exactly one member of each group is positive inside its parent.

        Args:
            logits: (B, classes, H, W).

        Returns:
            Scores of the same shape.
        """
        margins = (
            compute_margins(F.pad(logits[:, group.members], (0, 0, 0, 0, 1, 0), value=_IMPOSSIBLE_LOGIT))
            for group in self._groups
        )
        return self._merge(
            logits, [x.minimum(logits[:, group.parent]) for x, group in zip(margins, self._groups, strict=True)]
        )

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Convert logits to probabilities, so that those of a group add up to its parent's.

        Args:
            logits: (B, classes, H, W).

        Returns:
            Probabilities of the same shape.
        """
        independent = logits.sigmoid()
        joint = [independent[:, group.parent] * logits[:, group.members].softmax(1) for group in self._groups]
        return self._merge(independent, joint)

    def fill_parents(self, masks: Tensor) -> Tensor:
        """Add each member's pixels to its parent. A label map cannot hold both, as it has one class per pixel.

        Args:
            masks: (..., classes, H, W), with the values 0, 1 and `IGNORE_INDEX`.

        Returns:
            New masks of the same shape.
        """
        masks = masks.clone()
        for parent, members in self._groups:
            masks[..., parent, :, :].masked_fill_((masks[..., members, :, :] == 1).any(-3, keepdim=True), 1)
        return masks

    def compute_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Compute the groups' partial-label cross-entropy and Dice loss, inside their parents.

        Where the parent is unlabelled, as in a frame that has only boxes, its prediction stands in.

        Args:
            logits: (B, classes, h, w).
            masks: (B, classes, H, W), with the values 0, 1 and `IGNORE_INDEX`.

        Returns:
            The sum over the groups, as a scalar.
        """
        grid = (..., slice(None, None, _LOSS_STRIDE), slice(None, None, _LOSS_STRIDE))
        logits, masks = logits[grid].float(), resize_masks(masks, logits.shape[-2:])[grid]
        losses = []
        for parent, members in self._groups:
            inside = torch.where(masks[:, parent] == IGNORE_INDEX, logits[:, parent] > 0, masks[:, parent] == 1)
            losses.append(_compute_partial_label_loss(logits[:, members], masks[:, members] != 0, inside))
        return GROUP_LOSS_WEIGHT * torch.stack(losses).sum()

    def complete_masks(self, masks: Tensor, scores: Tensor) -> Tensor:
        """Resolve partial labels with a teacher's scores.

        Args:
            masks: (B, classes, H, W), with the values 0, 1 and `IGNORE_INDEX`.
            scores: The teacher's, of the same shape.

        Returns:
            Masks of 0 and 1. Inside its parent, a group has the candidate with the highest score.
        """
        masks = self.fill_parents(masks)
        independent = torch.where(masks == IGNORE_INDEX, scores > 0, masks)
        resolved = []
        for parent, members in self._groups:
            candidates = masks[:, members] != 0
            best = scores[:, members].masked_fill(~candidates, _IMPOSSIBLE_LOGIT).argmax(1, keepdim=True)
            resolved.append(torch.zeros_like(masks[:, members]).scatter(1, best, independent[:, parent]) * candidates)
        return self._merge(independent, resolved)

    def _merge(self, maps: Tensor, group_maps: Sequence[Tensor]) -> Tensor:
        by_start = {channel.start: maps[:, channel] for channel in self._independent}
        by_start |= {group.members.start: x for group, x in zip(self._groups, group_maps, strict=True)}
        return torch.cat([by_start[start] for start in sorted(by_start)], 1)


def list_members(names: ClassGroupNames) -> list[str]:
    """List the classes that are in a group.

    Args:
        names: The groups.

    Returns:
        The members of all groups, without the parents.
    """
    return [name for groups in names.values() for group in groups for name in group]


def mask_regrouped_classes(classes: Sequence[str], saved: ClassGroupNames, new: ClassGroupNames) -> list[str | None]:
    """Mask the classes that join or leave the groups. A member's logit is conditional, so its weights do not transfer.

    Args:
        classes: The classes of the saved model.
        saved: Its groups.
        new: The groups of the model that is loaded from it.

    Returns:
        `classes`, with `None` in place of each such class.
    """
    regrouped = set(list_members(saved)) ^ set(list_members(new))
    return [None if name in regrouped else name for name in classes]


def select_complete_groups(names: ClassGroupNames, classes: Sequence[str]) -> ClassGroupNames:
    """Select the groups that a model with other classes can keep.

    Args:
        names: The groups.
        classes: The other classes.

    Returns:
        The groups whose parent and members are all in `classes`.
    """
    selected = {
        parent: [group for group in groups if {parent, *group} <= set(classes)] for parent, groups in names.items()
    }
    return {parent: groups for parent, groups in selected.items() if groups}


def _compute_partial_label_loss(logits: Tensor, candidates: Tensor, inside: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(1)
    candidate_count = candidates.sum(1, keepdim=True)
    is_informative = inside & (candidate_count > 0) & (candidate_count < candidates.shape[1])
    entropy = -log_probabilities.masked_fill(~candidates, _IMPOSSIBLE_LOGIT).logsumexp(1, keepdim=True)
    mean_entropy = (entropy * is_informative).sum() / (is_informative.sum() + _SMOOTHING_PIXELS)

    is_exact = inside & (candidate_count == 1)
    probabilities, targets = log_probabilities.exp() * is_exact, candidates & is_exact
    areas = targets.sum((0, 2, 3))
    errors = (probabilities - targets.float()).abs().sum((0, 2, 3))
    dice_losses = errors / (probabilities.sum((0, 2, 3)) + areas + _SMOOTHING_PIXELS)
    return mean_entropy + dice_losses.sum() / (areas > 0).sum().clamp(min=1)
