"""Training data for class-agnostic video object segmentation: clips that train a memory network to track any prompt.

A clip is a moving crop of one or more labelled frames. Pasted objects, some of which are look-alikes from the same
frame, move across it, occlude it, disappear and return. Its masks are the model's classes, followed by `OBJECT_COUNT`
objects without a class.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from surgseg.data.datasets import CroppedClip, SampleRequest, TrainingDataset
from surgseg.data.folder import FolderDataModule
from surgseg.data.jigsaws import JIGSAWSDataModule
from surgseg.data.sequences import LabelledFrame, LabelledSequence, Splits, add_ignored_classes, mix_sequences
from surgseg.media.arrays import RGB, ClassMasks, Mask
from surgseg.transforms.augmentation import MaskStack
from surgseg.transforms.copy_paste import add_drop_shadow, paste_region
from surgseg.transforms.geometric import AffineCrop, apply_elastic_deformation, resize_mask
from surgseg.transforms.photometric import apply_color_gain
from surgseg.transforms.regions import sample_blob, sample_color_region, sample_connected_component

OTHER_MASKS_FRACTION = 0.35
JIGSAWS_FRACTION = 0.2
OBJECT_COUNT = 3
MIN_PROMPT_PIXELS = 40
REAL_MOTION_PROBABILITY = 0.5
"""Probability that a clip's jumps also advance to other labelled frames."""
FIRST_JUMP_PROBABILITY, LATER_JUMP_PROBABILITY = 0.6, 0.2
"""Probability that a step has large motion. The first step represents all the time since the prompt."""
JUMP_STRENGTH = 10
PASTE_COUNT_PROBABILITIES = (0.35, 0.4, 0.25)
"""Probabilities of zero, one and two pasted objects in a clip."""
LOOK_ALIKE_PROBABILITY = 0.3
"""Probability that a pasted object is copied from the clip's own first frame."""
BLOB_PROBABILITY = 0.25
"""Probability that a pasted object is a random blob instead of a labelled object."""
DROPOUT_PROBABILITY = 0.15
"""Probability that a pasted object is missing from a frame after the first."""
DISTRACTOR_PROBABILITY = 0.25
"""Probability that a pasted object is not a tracking target."""
MERGE_PROBABILITY = 0.2
"""Probability that a pasted target joins an existing object instead of replacing it."""
SHADOW_PROBABILITY = 0.4


class _SourceFrame(NamedTuple):
    """A labelled frame at the model's scale."""

    image: RGB
    class_masks: MaskStack
    all_masks: ClassMasks
    """All labelled objects, whether model classes or not, at their original size."""

    def get_mask(self, name: str) -> NDArray[np.uint8]:
        if name not in self.all_masks:
            return np.zeros(self.image.shape[:2], np.uint8)
        return resize_mask(self.all_masks[name], self.image.shape)

    def shuffle_visible_names(self, rng: Generator) -> list[str]:
        return rng.permutation([name for name, mask in self.all_masks.items() if (mask[::4, ::4] == 1).any()]).tolist()


class TrackingDataset(TrainingDataset):
    """Synthetic tracking clips that start at the requested frame. The arguments are those of `TrainingDataset`."""

    @override
    def _sample_clip(self, request: SampleRequest, rng: Generator) -> CroppedClip:
        sequence, start = self.frame_indices[request.frame_index]
        step_count = self.format.clip_length - 1
        jumps = rng.random(step_count) < [FIRST_JUMP_PROBABILITY, *[LATER_JUMP_PROBABILITY] * (step_count - 1)]
        positions = self._sample_positions(sequence, start, jumps & (rng.random() < REAL_MOTION_PROBABILITY), rng)
        sources = {position: self._load_source(sequence.frames[position]) for position in set(positions)}
        first = sources[start]
        paste_count = rng.choice(len(PASTE_COUNT_PROBABILITIES), p=PASTE_COUNT_PROBABILITIES)

        is_static = len(sources) == 1
        objects = {start: _sample_objects(first, rng)} if is_static else _sample_labelled_objects(sources, first, rng)
        crops = self._sample_trajectory(objects[start][:1], jumps, rng)
        images, masks = [], []
        for crop, position in zip(crops, positions, strict=True):
            class_masks = crop.warp_masks(sources[position].class_masks, self.format.classes)
            images.append(crop.warp_image(sources[position].image))
            masks.append(np.concatenate([class_masks, crop.warp_masks(objects[position])]))
        for index in range(paste_count):
            is_look_alike = rng.random() < LOOK_ALIKE_PROBABILITY
            source = first if is_look_alike else self._load_source(self._get_frame(int(rng.integers(len(self)))))
            self._paste_object(source, images, masks, OBJECT_COUNT - 1 - index, jumps, rng)
        for index in (np.flatnonzero(jumps) + 1).tolist():
            images[index:], masks[index:] = _apply_elastic_and_color_jitter(images[index:], masks[index:], rng)
        self._clear_unprompted_objects(masks)
        return CroppedClip(images, masks, crops[0].window, first.image)

    def _sample_positions(
        self, sequence: LabelledSequence, start: int, advances: NDArray[np.bool_], rng: Generator
    ) -> list[int]:
        """Return each frame's index in `sequence`. It changes only at the steps that `advances` marks."""
        gaps = rng.choice([-1, 1], len(advances))
        gaps[0] *= rng.integers(1, self.max_gap + 1)
        return (start + np.cumsum([0, *gaps * advances])).clip(0, len(sequence.frames) - 1).tolist()

    def _load_source(self, frame: LabelledFrame) -> _SourceFrame:
        image, masks = self._read_frame(frame)
        source = _SourceFrame(self.format.scale.apply(image), np.zeros(0, np.uint8), masks)
        return source._replace(class_masks=np.stack([source.get_mask(name) for name in self.format.classes]))

    def _sample_trajectory(
        self, focus_masks: MaskStack, jumps: NDArray[np.bool_], rng: Generator, **overrides: Any
    ) -> list[AffineCrop]:
        """Return a crop for each frame. Small steps accumulate, whereas each jump starts from the first crop."""
        crops = [AffineCrop.sample(focus_masks, self.crop_size, replace(self.augmentation, **overrides), rng)]
        speed = rng.lognormal(0, 0.8)
        for is_jump in jumps:
            origin, strength = (crops[0], JUMP_STRENGTH * rng.random()) if is_jump else (crops[-1], speed)
            crops.append(origin.apply_jitter(rng, strength))
        return crops

    def _paste_object(
        self,
        source: _SourceFrame,
        images: list[RGB],
        masks: list[MaskStack],
        object_index: int,
        jumps: NDArray[np.bool_],
        rng: Generator,
    ) -> None:
        """Move a region of `source` across the clip, in place. Unless it is a distractor, it gets `object_index`."""
        source_region = _sample_paste_region(source, rng).view(np.uint8)[None]
        has_shadow = rng.random() < SHADOW_PROBABILITY
        shadow_offset, shadow_darkness = rng.normal(0, 25, 2), rng.uniform(0.3, 0.85)
        is_target = rng.random() >= DISTRACTOR_PROBABILITY
        if is_target and rng.random() >= MERGE_PROBABILITY:
            for stack in masks:
                stack[len(self.format.classes) + object_index] = 0
        object_masks = np.zeros((OBJECT_COUNT, *self.crop_size), np.uint8)
        object_masks[object_index] = is_target
        jumps = jumps | (rng.random() < LATER_JUMP_PROBABILITY)
        for index, crop in enumerate(self._sample_trajectory(source_region, jumps, rng, focus=1, rotation=180)):
            if index and rng.random() < DROPOUT_PROBABILITY:
                continue
            region = crop.warp_masks(source_region)[0].view(bool)
            if has_shadow:
                images[index] = add_drop_shadow(images[index], region, shadow_offset, shadow_darkness)
            source_masks = np.concatenate([crop.warp_masks(source.class_masks, self.format.classes), object_masks])
            paste_region(images[index], masks[index], crop.warp_image(source.image), source_masks, region, feather=True)

    def _clear_unprompted_objects(self, masks: list[MaskStack]) -> None:
        """Remove, in place, the objects that are too small in the first frame to be tracked."""
        for index in range(len(self.format.classes), len(masks[0])):
            if np.count_nonzero(masks[0][index] == 1) < MIN_PROMPT_PIXELS:
                for stack in masks:
                    stack[index] = 0


class TrackingDataModule(FolderDataModule):
    """A directory's frames as clips with occlusion, look-alikes and large motion.

    The classes of the directory's `masks` are the model's. All other labels only add objects to track.

    Args:
        root: The data set's directory.
        other_masks: Further mask directories in `root`, each with the class names of its values 1, 2, ...
        jigsaws: A JIGSAWS directory, whose labelled training trials add real motion.
        **kwargs: Arguments of `FolderDataModule`, except `transform`.
    """

    training_dataset_class = TrackingDataset

    def __init__(
        self,
        root: str | Path,
        other_masks: dict[str, list[str]] | None = None,
        jigsaws: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        if self.transform is not None:
            raise ValueError("TrackingDataModule takes no transform, as it composes its own clips; set augmentation.")
        self.other_masks, self.jigsaws = other_masks or {}, jigsaws

    @override
    def _read_training_sequences(self) -> list[LabelledSequence]:
        sequences = super()._read_training_sequences()
        if self.other_masks:
            sources = [self.read_mask_directory(masks, names) for masks, names in self.other_masks.items()]
            sequences = mix_sequences(sequences, self._select_extra_sequences(sources), OTHER_MASKS_FRACTION)
        if self.jigsaws:
            sources = [JIGSAWSDataModule(self.jigsaws, val=[]).splits]
            sequences = mix_sequences(sequences, self._select_extra_sequences(sources), JIGSAWS_FRACTION)
        return sequences

    def _select_extra_sequences(self, sources: list[Splits]) -> list[LabelledSequence]:
        """Return the sources' training sequences. Model classes that a source lacks are unlabelled in them."""
        return [
            add_ignored_classes(sequence, [name for name in self.classes if name not in splits.classes])
            for splits in sources
            for sequence in splits.train
            if self.is_training_video(sequence.name)
        ]


def _sample_labelled_objects(
    sources: dict[int, _SourceFrame], first: _SourceFrame, rng: Generator
) -> dict[int, MaskStack]:
    """Return objects for a clip of different frames, between which only the labels give a correspondence."""
    names = [*first.shuffle_visible_names(rng), *[""] * OBJECT_COUNT][:OBJECT_COUNT]
    return {position: np.stack([source.get_mask(name) for name in names]) for position, source in sources.items()}


def _sample_objects(source: _SourceFrame, rng: Generator) -> MaskStack:
    """Return a mix of unlabelled regions, connected components of labelled objects, and whole labelled objects."""
    names, masks = source.shuffle_visible_names(rng), []
    for choice in rng.random(OBJECT_COUNT):
        if not names or choice < 0.35:
            masks.append(sample_color_region(source.image, rng).view(np.uint8))
        elif choice < 0.7:
            masks.append(sample_connected_component(source.get_mask(names.pop()) == 1, rng).view(np.uint8))
        else:
            masks.append(source.get_mask(names.pop()))
    return np.stack(masks)


def _sample_paste_region(source: _SourceFrame, rng: Generator) -> Mask:
    names = source.shuffle_visible_names(rng)
    if not names or rng.random() < BLOB_PROBABILITY:
        return sample_blob(source.image.shape[:2], rng)
    return sample_connected_component(source.get_mask(names[0]) == 1, rng)


def _apply_elastic_and_color_jitter(
    images: list[RGB], masks: list[MaskStack], rng: Generator
) -> tuple[list[RGB], list[MaskStack]]:
    amplitude = rng.uniform(0, 0.12) * min(images[0].shape[:2])
    gains = rng.lognormal(0, 0.15) * rng.lognormal(0, 0.04, 3)
    images, masks = apply_elastic_deformation(images, masks, amplitude, rng)
    return [apply_color_gain(image, gains) for image in images], masks
