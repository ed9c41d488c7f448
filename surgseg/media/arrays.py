"""Validation, conversion and resizing of images and masks in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

RGB = NDArray[np.uint8]
"""An image of shape (H, W, 3)."""
Mask = NDArray[np.bool_]
"""A binary mask of shape (H, W)."""
ClassMasks = dict[str, NDArray[np.uint8]]
"""Training masks of shape (H, W) by class name, with values 0, 1 and `IGNORE_INDEX`. A missing class is absent."""
Size = tuple[int, int]
"""Height and width."""

IGNORE_INDEX = 255
"""In a training mask, the value of an unlabelled pixel."""
ANY_CLASS = 254
"""In all channels of a training mask, the value of a foreground pixel whose class is unknown."""
FULL_FRAME_BOX = (-1.0, -1.0, 1.0, 1.0)
"""The left, top, right and bottom of a frame, in the normalized coordinates that locate a crop in it."""
MAX_SIDE = 8192
MAX_ASPECT_RATIO = 4
"""A more elongated frame is resized to this aspect ratio, which bounds a model's memory use."""
RANGE_TOLERANCE = 1e-3
"""The rounding error by which a float image may exceed the range 0 to 1."""


def as_rgb(image: Any, bgr: bool = False) -> RGB:
    """Convert an image to a contiguous, writable RGB array.

    Args:
        image: A Pillow image, or an array or tensor of shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels,
            of uint8 or of floats from 0 to 1. An alpha channel is dropped.
        bgr: The channels are in OpenCV's order.

    Returns:
        A uint8 array of shape (H, W, 3), which may share memory with `image`.

    Raises:
        ValueError: The shape, dtype or value range is unsupported or ambiguous.
    """
    array = _convert_pillow_image(image) if isinstance(image, Image.Image) else _as_numpy(image)
    if array.ndim == 2:
        array = array[..., None]
    channel_axes = [axis for axis in (0, 2) if array.ndim == 3 and array.shape[axis] in (1, 3, 4)]
    if len(channel_axes) != 1 or array.size == 0:
        raise ValueError(f"Expected one image, (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels: {array.shape}.")
    array = np.moveaxis(array, channel_axes[0], 2)
    check_size(array.shape[:2], "The image")
    if array.dtype.kind == "f" and array.min() >= -RANGE_TOLERANCE and array.max() <= 1 + RANGE_TOLERANCE:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8:
        raise ValueError(
            f"Expected uint8, or floats from 0 to 1; got {array.dtype} from {array.min()} to {array.max()}. "
            "Pass the image as uint8, without normalizing it."
        )
    array = array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3]
    return np.require(array[..., ::-1] if bgr else array, requirements=["C", "W"])


def _convert_pillow_image(image: Image.Image) -> NDArray[Any]:
    # Pillow's conversion to RGB clips the integer and float modes instead of scaling them.
    if image.mode.startswith("I"):
        return convert_to_uint8(np.asarray(image))
    return np.asarray(image if image.mode == "F" else image.convert("RGB"))


def infer_bit_depth(pixels: NDArray[np.integer]) -> int:
    """Infer the number of significant bits of 16-bit pixels. Cameras store 10-, 12- and 14-bit data unscaled.

    Args:
        pixels: Integers of any shape.

    Returns:
        The smallest of 8, 10, 12, 14 and 16 that holds the maximum, or 16 for 8-bit data scaled to the full range.

    Raises:
        ValueError: A value is outside the range of uint16.
    """
    minimum, maximum = int(pixels.min()), int(pixels.max())
    if minimum < 0 or maximum >= 2**16:
        raise ValueError(f"Expected a bit depth of at most 16, unsigned; got values from {minimum} to {maximum}.")
    if maximum > 0 and maximum % 257 == 0 and not (pixels % 257).any():
        return 16
    return next(depth for depth in (8, 10, 12, 14, 16) if maximum < 2**depth)


def convert_to_uint8(pixels: NDArray[np.integer], min_bit_depth: int = 8) -> RGB:
    """Scale the significant bits of a 16-bit image to 8 bits.

    Args:
        pixels: An image of shape (H, W) or (H, W, 3).
        min_bit_depth: A lower bound on the bit depth, such as that of other frames of the same video.

    Returns:
        A uint8 array of shape (H, W, 3).
    """
    bit_depth = max(min_bit_depth, infer_bit_depth(pixels))
    image = cv2.convertScaleAbs(pixels.astype(np.uint16, copy=False), alpha=255 / (2**bit_depth - 1))
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image, np.uint8)


def as_mask(mask: Any, size: Size, name: str) -> Mask:
    """Convert a binary mask to a boolean array.

    Args:
        mask: An array or tensor with at most one non-zero value.
        size: The expected height and width.
        name: The object's name, for error messages.

    Returns:
        A boolean array of shape `size`.

    Raises:
        ValueError: The shape differs from `size`, or `mask` is a label map.
    """
    array = _as_numpy(mask)
    if array.shape != size:
        raise ValueError(f"The mask of {name!r} has shape {array.shape}, but the frame is {size}.")
    if array.dtype != bool and len(np.unique(array[array != 0])) > 1:
        raise ValueError(f"The mask of {name!r} has several non-zero values; pass one boolean mask per object.")
    return array != 0


def _as_numpy(array: Any) -> NDArray[Any]:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def check_size(size: tuple[int, ...], name: str) -> None:
    """Check an image size against `MAX_SIDE`.

    Args:
        size: The height and width.
        name: The image's name, for the error message.

    Raises:
        ValueError: A side exceeds the limit.
    """
    if max(size) > MAX_SIDE:
        raise ValueError(f"{name} is {size[1]}x{size[0]}; resize it to at most {MAX_SIDE} pixels a side.")


class FrameScale(NamedTuple):
    """The rule that maps a frame's size to a model's input size.

    Attributes:
        short_side: The shorter side is resized to this, and both sides are rounded to multiples of 32. `None` keeps
            the size.
        multiple: Without `short_side`, both sides are rounded to multiples of this.
    """

    short_side: int | None = None
    multiple: int = 1

    def compute_input_size(self, size: Sequence[int]) -> Size:
        """Compute the model's input size. The mapping is idempotent.

        Args:
            size: The frame's height and width. Further elements are ignored.

        Returns:
            The input height and width.
        """
        height, width = size[:2]
        if self.short_side is None:
            return _round_to_multiple(height, self.multiple), _round_to_multiple(width, self.multiple)
        max_side = _round_to_multiple(MAX_ASPECT_RATIO * self.short_side, 32)
        is_resized = min(height, width) == _round_to_multiple(self.short_side, 32) and height % 32 == width % 32 == 0
        factor = 1 if is_resized else self.short_side / min(height, width)
        height, width = (min(_round_to_multiple(factor * side, 32), max_side) for side in (height, width))
        return height, width

    def apply(self, image: RGB) -> RGB:
        """Resize an image to the model's input size.

        Args:
            image: An image of shape (H, W, 3).

        Returns:
            The resized image, or `image` itself if it has that size.
        """
        return resize_array(image, self.compute_input_size(image.shape))


def _round_to_multiple(length: float, multiple: int) -> int:
    return max(1, round(length / multiple)) * multiple


def resize_array(image: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize bilinearly. Large reductions halve the image repeatedly first, which is a fast antialiasing filter.

    Args:
        image: An array of shape (H, W) or (H, W, C).
        size: The output height and width.

    Returns:
        The resized array, or `image` itself if it has that size.
    """
    while image.shape[0] >= 2 * size[0] and image.shape[1] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    return image if image.shape[:2] == size else cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def convert_scores_to_masks(scores: NDArray[np.float32], size: Size) -> list[Mask]:
    """Resize score maps and threshold them at zero.

    Args:
        scores: Maps of shape (N, h, w) that are positive in the foreground.
        size: The output height and width.

    Returns:
        N masks of shape `size`.
    """
    return [resize_array(np.ascontiguousarray(score_map), size) > 0 for score_map in scores]


def compute_intersection_and_union(first: Mask, second: Mask) -> NDArray[np.int64]:
    """Count the pixels in the intersection and in the union of masks.

    Args:
        first: Masks of shape (..., H, W).
        second: Masks that broadcast with `first`.

    Returns:
        The intersection and union areas, of shape (2, ...).
    """
    return np.stack([(first & second).sum((-2, -1)), (first | second).sum((-2, -1))])
