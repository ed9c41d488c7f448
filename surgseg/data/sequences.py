"""The output of every data set reader: sequences of labelled frames that load lazily."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from surgseg.media.arrays import ANY_CLASS, IGNORE_INDEX, RGB, ClassMasks

_MaskLoader = Callable[[], ClassMasks]


@dataclass(frozen=True)
class LabelledFrame:
    """A frame and its masks. The loaders must be picklable to reach workers that are not forked.

    Args:
        name: Identifies the frame in error messages.
        image: Loads the uint8 RGB image, (H, W, 3).
        masks: Loads a uint8 mask (H, W) of 0, 1 and `IGNORE` for each class name. An omitted class is absent.
        lead_in: Loads an unlabelled frame from shortly before, if the source is a video.
    """

    name: str
    image: Callable[[], RGB]
    masks: _MaskLoader
    lead_in: Callable[[], RGB] | None = None


@dataclass(frozen=True)
class LabelledSequence:
    """The labelled frames of one video or directory.

    Args:
        name: Name of the video or directory.
        frames: The frames, in temporal order.
        group: Name under which the sequence's metrics are also reported.
        weight: Relative sampling weight of each frame. It applies only with `samples_per_epoch`.
    """

    name: str
    frames: list[LabelledFrame]
    group: str = ""
    weight: float = 1.0


@dataclass(frozen=True)
class Splits:
    """A data set's class names and its training, validation and test sequences."""

    classes: list[str]
    train: list[LabelledSequence]
    val: list[LabelledSequence] = field(default_factory=list)
    test: list[LabelledSequence] = field(default_factory=list)


def mix_sequences(
    primary: list[LabelledSequence], extra: list[LabelledSequence], extra_fraction: float
) -> list[LabelledSequence]:
    """Concatenate two lists of sequences, and reweight the second.

    Args:
        primary: Sequences that keep their weights.
        extra: Sequences whose frames all get one weight.
        extra_fraction: Fraction of the samples to draw from `extra`.

    Returns:
        `primary`, followed by the reweighted `extra`.
    """
    primary_weight = sum(sequence.weight * len(sequence.frames) for sequence in primary)
    extra_frame_count = sum(len(sequence.frames) for sequence in extra)
    weight = primary_weight * extra_fraction / (1 - extra_fraction) / extra_frame_count
    return [*primary, *(replace(sequence, weight=weight) for sequence in extra)]


def ignore_empty_masks(sequence: LabelledSequence, classes: Sequence[str]) -> LabelledSequence:
    """Treat an empty mask as unlabelled instead of absent.

    Args:
        sequence: The sequence, whose frames have a mask for each of `classes`.
        classes: The classes to which this applies.

    Returns:
        A copy of `sequence`.
    """
    return _wrap_mask_loaders(sequence, partial(_load_ignoring_empty, classes=classes))


def relabel_as_any_class(sequence: LabelledSequence, classes: Sequence[str]) -> LabelledSequence:
    """Turn binary masks into masks that mark the foreground as `ANY_CLASS`.

    Args:
        sequence: A sequence with one mask per frame.
        classes: The classes to which the foreground may belong.

    Returns:
        A copy of `sequence` with a mask for each of `classes`.
    """
    return _wrap_mask_loaders(sequence, partial(_load_as_any_class, classes=classes))


def add_ignored_classes(sequence: LabelledSequence, classes: Sequence[str]) -> LabelledSequence:
    """Add classes that are unlabelled, instead of absent, in every frame.

    Args:
        sequence: The sequence.
        classes: The classes to add.

    Returns:
        A copy of `sequence`.
    """
    return _wrap_mask_loaders(sequence, partial(_load_with_ignored_classes, classes=classes))


def _wrap_mask_loaders(sequence: LabelledSequence, wrapper: Callable[[_MaskLoader], ClassMasks]) -> LabelledSequence:
    return replace(sequence, frames=[replace(frame, masks=partial(wrapper, frame.masks)) for frame in sequence.frames])


def _load_ignoring_empty(load_masks: _MaskLoader, classes: Sequence[str]) -> ClassMasks:
    masks = load_masks()
    return masks | {name: np.full_like(masks[name], IGNORE_INDEX) for name in classes if not masks[name].any()}


def _load_as_any_class(load_masks: _MaskLoader, classes: Sequence[str]) -> ClassMasks:
    return {name: np.where(mask == 1, np.uint8(ANY_CLASS), mask) for mask in load_masks().values() for name in classes}


def _load_with_ignored_classes(load_masks: _MaskLoader, classes: Sequence[str]) -> ClassMasks:
    masks = load_masks()
    return masks | {name: np.full_like(mask, IGNORE_INDEX) for mask in list(masks.values())[:1] for name in classes}
