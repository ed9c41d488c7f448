"""Torch data sets over labelled frames, and their samplers. `surgseg.models.batch` describes a sample's keys."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from surgseg.data.sequences import LabelledFrame, LabelledSequence
from surgseg.media.arrays import FULL_FRAME_BOX, IGNORE_INDEX, RGB, ClassMasks, Size
from surgseg.metrics.base import AveragingMode
from surgseg.models.batch import PROMPTED_FRACTION, SampleFormat
from surgseg.ood import create_thumbnail
from surgseg.transforms.augmentation import Augmentation, MaskStack, Transform, apply_transform, sample_seed
from surgseg.transforms.copy_paste import paste_moving_shape, paste_region
from surgseg.transforms.geometric import AffineCrop, map_masks, resize_mask
from surgseg.transforms.photometric import augment_appearance

Sample = dict[str, Any]
MAX_DEFAULT_CROP_SIDE = 384


class SampleRequest(NamedTuple):
    """The key of one training sample. `seed` determines all its randomness, whichever worker loads it."""

    frame_index: int
    seed: int
    progress: float = 0.0
    """Fraction of the training run that has elapsed."""


class CroppedClip(NamedTuple):
    """A training sample before photometric augmentation. A single frame is a clip of length 1."""

    images: list[RGB]
    masks: list[MaskStack]
    window: tuple[float, ...]
    source_image: RGB
    """The uncropped frame."""


class FrameDataset(Dataset[Sample]):
    """Base class of the data sets, which index the frames of all sequences in order.

    Args:
        sequences: The labelled sequences.
        sample_format: The classes, scale and clip length that the model requires.
    """

    def __init__(self, sequences: list[LabelledSequence], sample_format: SampleFormat) -> None:
        self.format = sample_format
        self.frame_indices = [(sequence, index) for sequence in sequences for index in range(len(sequence.frames))]

    def __len__(self) -> int:
        return len(self.frame_indices)

    def _get_frame(self, index: int) -> LabelledFrame:
        sequence, position = self.frame_indices[index]
        return sequence.frames[position]

    def _read_frame(self, frame: LabelledFrame) -> tuple[RGB, ClassMasks]:
        image, masks = frame.image(), frame.masks()
        for mask in masks.values():
            if mask.shape != image.shape[:2]:
                raise ValueError(f"{frame.name} is {image.shape[:2]} but its mask is {mask.shape}; resize one of them.")
        return image, masks

    def _load_frame(self, frame: LabelledFrame) -> tuple[RGB, MaskStack]:
        """Return the image and a mask for each of the model's classes, at their original size."""
        image, masks = self._read_frame(frame)
        empty = np.zeros(image.shape[:2], np.uint8)
        return image, np.stack([masks.get(name, empty) for name in self.format.classes])


class PredictionDataset(FrameDataset):
    """Each frame's `name` and its `image` (3, H, W), at the original size."""

    def __getitem__(self, index: int) -> Sample:
        frame = self._get_frame(index)
        return {"image": torch.tensor(frame.image()).permute(2, 0, 1), "name": frame.name}


class EvaluationDataset(FrameDataset):
    """Whole frames, with masks at their original size. For a video model, each frame is preceded by its lead-in.

    The index `None` gives an unlabelled frame, which pads the last step of a distributed run.

    Args:
        sequences: The labelled sequences.
        sample_format: The classes, scale and clip length that the model requires.
        protocol: How the model is to average its metrics.
    """

    def __init__(self, sequences: list[LabelledSequence], sample_format: SampleFormat, protocol: AveragingMode) -> None:
        super().__init__(sequences, sample_format)
        self.protocol = protocol

    def __getitem__(self, index: int | None) -> Sample:
        sequence, position = self.frame_indices[index or 0]
        frame = sequence.frames[position]
        image, labelled = self._load_frame(frame)
        unlabelled = np.full_like(labelled, IGNORE_INDEX)
        images, masks = [image], [unlabelled if index is None else labelled]
        if self.format.clip_length > 1 and frame.lead_in:
            images, masks = [frame.lead_in(), *images], [unlabelled, *masks]
        images = [self.format.scale.apply(image) for image in images]
        return _build_sample(images, masks, FULL_FRAME_BOX) | {"group": sequence.group, "protocol": self.protocol}


class TrainingDataset(FrameDataset):
    """Augmented crops, as single frames or as clips in temporal order.

    The index is a `SampleRequest` or an integer. An integer takes its seed from torch's global random generator.

    Args:
        sequences: The labelled sequences.
        sample_format: The classes, scale and clip length that the model requires.
        augmentation: The augmentation settings.
        transform: An albumentations transform, which is applied before scaling and cropping.
        crop_size: Height and width of a crop. By default the first frame's, up to `MAX_DEFAULT_CROP_SIDE`.
        max_gap: Maximum distance between a clip's frames, in labelled frames.
        groups_are_tasks: Whether a sequence's `group` is reported as the sample's `task`.
    """

    def __init__(
        self,
        sequences: list[LabelledSequence],
        sample_format: SampleFormat,
        augmentation: Augmentation,
        transform: Transform | None = None,
        crop_size: Size | None = None,
        max_gap: int = 1,
        groups_are_tasks: bool = False,
    ) -> None:
        super().__init__(sequences, sample_format)
        self.augmentation, self.transform = augmentation, transform
        self.max_gap, self.groups_are_tasks = max_gap, groups_are_tasks
        self.crop_size = crop_size or self._get_default_crop_size()

    def __getitem__(self, index: int | SampleRequest) -> Sample:
        request = index if isinstance(index, SampleRequest) else SampleRequest(index, int(torch.randint(2**62, ())))
        rng = np.random.default_rng(request.seed)
        sequence, _ = self.frame_indices[request.frame_index]
        clip = self._sample_image(request, rng) if self.format.clip_length == 1 else self._sample_clip(request, rng)
        images = augment_appearance(clip.images, clip.masks, self.augmentation, rng)
        return _build_sample(images, clip.masks, clip.window) | {
            "sequence": sequence.name,
            "task": sequence.group if self.groups_are_tasks else "",
            "thumbnail": torch.from_numpy(create_thumbnail(clip.source_image)),
        }

    def _sample_image(self, request: SampleRequest, rng: np.random.Generator) -> CroppedClip:
        sample = self._crop_frame(request.frame_index, rng)
        if rng.random() < self.augmentation.copy_paste:
            source = self._crop_frame(int(rng.integers(len(self))), rng)
            foreground = (source.masks[0] == 1).any(0)
            paste_region(sample.images[0], sample.masks[0], source.images[0], source.masks[0], foreground)
        return sample

    def _crop_frame(self, index: int, rng: np.random.Generator) -> CroppedClip:
        source_image, masks = self._load_frame(self._get_frame(index))
        image, masks = self._transform_and_scale(source_image, masks, sample_seed(rng))
        crop = AffineCrop.sample(masks, self.crop_size, self.augmentation, rng)
        images, cropped_masks = [crop.warp_image(image)], [crop.warp_masks(masks, self.format.classes)]
        return CroppedClip(images, cropped_masks, crop.window, source_image)

    def _sample_clip(self, request: SampleRequest, rng: np.random.Generator) -> CroppedClip:
        """Return a clip that ends in the requested frame. A prompted clip may start at an earlier labelled frame."""
        sequence, position = self.frame_indices[request.frame_index]
        is_prompted = self.format.needs_prompt or rng.random() < PROMPTED_FRACTION
        load_lead_in = None if is_prompted else sequence.frames[position].lead_in
        source_image, source_masks = self._load_frame(sequence.frames[position])
        frames = [(source_image, source_masks)]
        for _ in range(self.format.clip_length - 1):
            gap = int(rng.integers(self._get_max_gap(request.progress) + 1)) if is_prompted else 0
            position = max(0, position - gap)
            frames.insert(0, self._load_frame(sequence.frames[position]) if gap else frames[0])
        if load_lead_in:
            frames[0] = (load_lead_in(), source_masks)
        seed = sample_seed(rng)
        frames = [self._transform_and_scale(*frame, seed) for frame in frames]

        last_crop = AffineCrop.sample(frames[-1][1], self.crop_size, self.augmentation, rng)
        crops = [*(last_crop.apply_jitter(rng) for _ in frames[1:]), last_crop]
        if load_lead_in:
            crops[0] = last_crop  # the lead-in already has real motion
        images = [crop.warp_image(image) for crop, (image, _) in zip(crops, frames, strict=True)]
        masks = [crop.warp_masks(stack, self.format.classes) for crop, (_, stack) in zip(crops, frames, strict=True)]
        if self.augmentation.pasted_shapes:
            masks = [np.pad(stack, ((0, 1), (0, 0), (0, 0))) for stack in masks]
            if is_prompted and rng.random() < self.augmentation.pasted_shapes:
                paste_moving_shape(images, masks, rng)
        if not is_prompted:
            masks[0][:] = IGNORE_INDEX
        return CroppedClip(images, masks, last_crop.window, source_image)

    def _get_max_gap(self, progress: float) -> int:
        """Return the largest gap between a clip's labelled frames. In STCN's curriculum it grows, then shrinks."""
        return round(np.interp(progress, (0, 0.4, 0.8, 0.9), (1, self.max_gap, self.max_gap, 1)))

    def _transform_and_scale(self, image: RGB, masks: MaskStack, seed: int) -> tuple[RGB, MaskStack]:
        if self.transform is not None:
            image, masks = apply_transform(self.transform, image, masks, seed)
        image = self.format.scale.apply(image)
        if masks.shape[1:] != image.shape[:2]:
            masks = map_masks(lambda mask: resize_mask(mask, image.shape), masks, image.shape[:2])
        return image, masks

    def _get_default_crop_size(self) -> Size:
        image, _ = self._transform_and_scale(*self._load_frame(self._get_frame(0)), seed=0)
        height, width = (min(32 * math.ceil(side / 32), MAX_DEFAULT_CROP_SIDE) for side in image.shape[:2])
        return height, width


def _build_sample(images: list[RGB], masks: list[MaskStack], window: tuple[float, ...]) -> Sample:
    return {
        "image": torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
        "masks": torch.from_numpy(np.stack(masks)),
        "window": torch.tensor([window] * len(images), dtype=torch.float32),
    }


class TrainingSampler(DistributedSampler[SampleRequest]):
    """Sample requests that differ between epochs, are reproducible under a seed, and are sharded across ranks.

    Args:
        dataset: The training data set.
        samples_per_epoch: Number of frames to draw, by the sequences' weights. `None` draws every frame once.
        epoch_count: Length of the run, which determines each request's `progress`.
        world_size: Number of processes.
        rank: Index of this process.
    """

    def __init__(
        self, dataset: TrainingDataset, samples_per_epoch: int | None, epoch_count: int, world_size: int, rank: int
    ) -> None:
        super().__init__(dataset, world_size, rank, seed=torch.initial_seed())
        weights = np.array([sequence.weight for sequence, _ in dataset.frame_indices])
        self.probabilities = weights / weights.sum()
        self.samples_per_epoch, self.epoch_count = samples_per_epoch, epoch_count
        self.num_samples = math.ceil((samples_per_epoch or len(weights)) / world_size)

    @override
    def __iter__(self) -> Iterator[SampleRequest]:
        rng = np.random.default_rng([self.seed, self.epoch])
        sample_count, frame_count = self.num_samples * self.num_replicas, len(self.probabilities)
        if self.samples_per_epoch:
            indices = rng.choice(frame_count, sample_count, p=self.probabilities)
        else:
            indices = np.resize(rng.permutation(frame_count), sample_count)
        progress = self.epoch / self.epoch_count
        requests = [SampleRequest(int(index), int(rng.integers(2**63)), progress) for index in indices]
        return iter(requests[self.rank :: self.num_replicas])


class EvaluationSampler(DistributedSampler[int | None]):
    """Every frame exactly once across all ranks, padded with `None`. `DistributedSampler` would repeat frames."""

    @override
    def __iter__(self) -> Iterator[int | None]:
        frame_count = len(self.dataset)  # type: ignore[arg-type]
        indices = range(self.rank, self.total_size, self.num_replicas)
        return (index if index < frame_count else None for index in indices)
