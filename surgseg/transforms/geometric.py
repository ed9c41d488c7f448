"""Geometric augmentations: random crops, synthetic motion and elastic deformation. All points are (x, y)."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from surgseg.media.arrays import IGNORE_INDEX, RGB, Size
from surgseg.transforms.augmentation import Augmentation, MaskStack
from surgseg.transforms.regions import generate_smooth_noise

CLIP_SHIFT_FRACTION = 0.015
"""Standard deviation of the translation in `synthesize_clips`, as a fraction of each image side."""


class RandomMotion(NamedTuple):
    """Standard deviations of the synthetic motion between two consecutive frames."""

    rotation: float = 2.0
    """In degrees."""
    log_scale: float = 0.02
    shift: ArrayLike = 5.0
    """In pixels: one value, or one for x and one for y."""

    def sample_matrix(self, center: Sequence[float], rng: np.random.Generator, strength: float = 1.0) -> NDArray[Any]:
        """Sample a similarity transform.

        Args:
            center: The centre of rotation and scaling.
            rng: The random generator.
            strength: Multiplier of all standard deviations.

        Returns:
            A homogeneous (3, 3) matrix in pixel coordinates.
        """
        angle, scale = rng.normal(0, self.rotation * strength), rng.lognormal(0, self.log_scale * strength)
        matrix = np.vstack([cv2.getRotationMatrix2D(tuple(center), angle, scale), [0, 0, 1]])
        matrix[:2, 2] += rng.normal(0, np.multiply(self.shift, strength), 2)
        return matrix


@dataclass(frozen=True)
class AffineCrop:
    """A scaled, rotated and optionally flipped window of a frame."""

    matrix: NDArray[Any]
    """The (2, 3) map from frame pixels to crop pixels."""
    size: Size
    window: tuple[float, ...]
    """Left, top, right and bottom, in a frame that spans -1 to 1."""
    is_flipped: bool
    """Whether the crop is flipped horizontally."""
    border_mode: int = cv2.BORDER_CONSTANT

    @classmethod
    def sample(cls, masks: MaskStack, size: Size, augmentation: Augmentation, rng: np.random.Generator) -> Self:
        """Sample a random crop.

        Args:
            masks: The frame's masks (classes, H, W), which give its size and the objects to focus on.
            size: Height and width of the crop.
            augmentation: The ranges and probabilities to sample from.
            rng: The random generator.

        Returns:
            The crop.
        """
        _, height, width = masks.shape
        frame_size, crop_size = np.array([width, height]), np.array([size[1], size[0]])
        zoom = (1 + augmentation.zoom) ** rng.uniform(-1, 1)
        half_extent = crop_size / 2 / zoom
        center = rng.uniform(0, frame_size)
        if rng.random() < augmentation.focus and (point := _sample_foreground_point(masks, rng)) is not None:
            center = point + rng.uniform(-0.7, 0.7, 2) * half_extent
        margin = np.minimum(half_extent, frame_size / 2)
        center = center.clip(margin, frame_size - margin).round()
        flips = np.where(rng.random(2) < (augmentation.horizontal_flip, augmentation.vertical_flip), -1, 1)
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-1, 1) * augmentation.rotation, zoom)[:, :2]
        linear = flips[:, None] * rotation
        matrix = np.column_stack([linear, crop_size // 2 - linear @ center])
        # The offset models cameras that are aimed differently.
        window_center = flips * (2 * center / frame_size - 1) + rng.uniform(-0.1, 0.1, 2)
        window = (*(window_center - crop_size / frame_size), *(window_center + crop_size / frame_size))
        replicate = augmentation.extend_edges and rng.random() < augmentation.extend_edges
        return cls(matrix, size, window, bool(flips[0] < 0), cv2.BORDER_REPLICATE if replicate else cv2.BORDER_CONSTANT)

    def apply_jitter(self, rng: np.random.Generator, strength: float = 1.0) -> Self:
        """Move the crop randomly, which turns a single image into the next frame of a clip.

        Args:
            rng: The random generator.
            strength: Multiplier of the standard deviations of `RandomMotion`.

        Returns:
            The moved crop. Its `window` is unchanged.
        """
        motion = RandomMotion().sample_matrix((self.size[1] / 2, self.size[0] / 2), rng, strength)
        return replace(self, matrix=motion[:2] @ np.vstack([self.matrix, [0, 0, 1]]))

    def warp_image(self, image: RGB) -> RGB:
        """Crop an image with bilinear interpolation.

        Args:
            image: The frame, (H, W, 3).

        Returns:
            A new array, (*size, 3).
        """
        return self._warp(image, cv2.INTER_LINEAR)

    def warp_masks(self, masks: MaskStack, classes: Sequence[str] = ()) -> MaskStack:
        """Crop masks with nearest-neighbour interpolation.

        Args:
            masks: The frame's masks, (N, H, W).
            classes: Class names of the masks, if they have any. A horizontal flip swaps left and right classes.

        Returns:
            A new array, (N, *size).
        """
        order = get_flipped_class_order(tuple(classes)) if classes and self.is_flipped else range(len(masks))
        return map_masks(
            partial(self._warp, interpolation=cv2.INTER_NEAREST), [masks[index] for index in order], self.size
        )

    def _warp(self, array: NDArray[np.uint8], interpolation: int) -> NDArray[np.uint8]:
        size = self.size[::-1]
        return np.asarray(cv2.warpAffine(array, self.matrix, size, flags=interpolation, borderMode=self.border_mode))


def map_masks(
    transform: Callable[[NDArray[np.uint8]], NDArray[np.uint8]],
    masks: Sequence[NDArray[np.uint8]] | MaskStack,
    size: Size,
) -> MaskStack:
    """Apply a geometric transform to each mask. Empty masks, which are the majority with many classes, are skipped.

    Args:
        transform: Maps a mask (H, W) to one of `size`.
        masks: N masks (H, W).
        size: The height and width of the result.

    Returns:
        A new array, (N, *size).
    """
    result = np.zeros((len(masks), *size), np.uint8)
    for index, mask in enumerate(masks):
        if cv2.hasNonZero(mask):
            result[index] = transform(mask)
    return result


def _sample_foreground_point(masks: MaskStack, rng: np.random.Generator) -> NDArray[np.int64] | None:
    """Return a random pixel of a random class that is present, or `None` if there is none."""
    present = [mask for mask in masks[:, ::2, ::2] == 1 if mask.any()]
    if not present:
        return None
    mask = present[rng.integers(len(present))]
    row, column = divmod(rng.choice(np.flatnonzero(mask)), mask.shape[1])
    return 2 * np.array([column, row])


@cache
def get_flipped_class_order(classes: tuple[str, ...]) -> list[int]:
    """Return the permutation of the classes under a horizontal flip.

    Args:
        classes: Class names. Two names that differ only in "left" and "right" are swapped.

    Returns:
        For each class, the index of the class that it becomes.
    """
    names = [name.lower() for name in classes]
    swapped = [re.sub(r"left|right", lambda side: "right" if side[0] == "left" else "left", name) for name in names]
    return [names.index(other) if other != names[i] and other in names else i for i, other in enumerate(swapped)]


def crop_randomly(image: RGB, rng: np.random.Generator, min_fraction: float, max_fraction: float) -> RGB:
    """Take a random axis-aligned crop.

    Args:
        image: The frame, (H, W, 3).
        rng: The random generator.
        min_fraction: Minimum length of each crop side, as a fraction of the image side.
        max_fraction: The corresponding maximum.

    Returns:
        A view of `image`.
    """
    size = np.array(image.shape[:2])
    height, width = (size * rng.uniform(min_fraction, max_fraction, 2)).astype(int)
    top, left = rng.integers(size - (height, width) + 1)
    return image[top : top + height, left : left + width]


def resize_mask(mask: NDArray[np.uint8], size: Sequence[int]) -> NDArray[np.uint8]:
    """Resize a mask with nearest-neighbour interpolation, which preserves `IGNORE`.

    Args:
        mask: The mask, (H, W).
        size: The new height and width. Further entries, as in an image's shape, are ignored.

    Returns:
        A new array of that size.
    """
    return np.asarray(cv2.resize(mask, (size[1], size[0]), interpolation=cv2.INTER_NEAREST_EXACT))


def apply_elastic_deformation(
    images: list[RGB], masks: list[MaskStack], amplitude: float, rng: np.random.Generator
) -> tuple[list[RGB], list[MaskStack]]:
    """Apply one smooth random deformation to all frames of a clip.

    Args:
        images: The frames, each (H, W, 3).
        masks: Their masks, each (N, H, W).
        amplitude: Approximate peak-to-peak displacement in pixels.
        rng: The random generator.

    Returns:
        The deformed images and masks.
    """
    height, width = size = images[0].shape[:2]
    dx, dy = ((generate_smooth_noise(size, 5, rng) - 0.5) * np.float32(amplitude) for _ in range(2))
    xs, ys = np.arange(width, dtype=np.float32) + dx, np.arange(height, dtype=np.float32)[:, None] + dy
    return (
        [np.asarray(cv2.remap(image, xs, ys, cv2.INTER_LINEAR), np.uint8) for image in images],
        [np.stack([cv2.remap(mask, xs, ys, cv2.INTER_NEAREST) for mask in stack]) for stack in masks],
    )


def synthesize_clips(
    images: Tensor, masks: Tensor, clip_length: int, prompted_fraction: float
) -> tuple[Tensor, Tensor]:
    """Turn a batch of images into clips on its own device, by prepending randomly moved copies.

    The motion follows torch's global random generator.

    Args:
        images: The last frame of each clip, (B, 3, H, W).
        masks: Its uint8 masks, (B, N, h, w).
        clip_length: Frames per clip, T.
        prompted_fraction: Fraction of clips whose first frame is a prompt. In the others it is all `IGNORE`.

    Returns:
        Float frames (B, T, 3, H, W) and uint8 masks (B, T, N, h, w).
    """
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    size = np.array([images.shape[-1], images.shape[-2]])
    motion, to_pixels = RandomMotion(shift=CLIP_SHIFT_FRACTION * size), np.diag([*size / 2, 1])
    clip_images, clip_masks = [images.float()], [masks]
    for _ in range(clip_length - 1):
        matrices = np.stack([motion.sample_matrix((0, 0), rng) for _ in range(len(images))])
        normalized = np.linalg.inv(to_pixels) @ matrices @ to_pixels
        theta = torch.tensor(normalized[:, :2], dtype=torch.float32, device=images.device)
        clip_images.insert(0, _warp_batch(clip_images[0], theta, "bilinear"))
        clip_masks.insert(0, _warp_batch(clip_masks[0].float(), theta, "nearest").byte())
    is_unprompted = torch.rand(len(images), device=images.device) >= prompted_fraction
    clip_masks[0] = clip_masks[0].masked_fill(is_unprompted[:, None, None, None], IGNORE_INDEX)
    return torch.stack(clip_images, 1), torch.stack(clip_masks, 1)


def _warp_batch(images: Tensor, theta: Tensor, mode: str) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):  # half precision cannot address every pixel
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, mode, align_corners=False)
