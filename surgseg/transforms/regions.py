"""Random fields and random image regions. Tracking unlabelled regions teaches a memory network to be class-agnostic."""

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, Mask, Size

DOWNSCALE_FACTOR = 4
"""Regions are computed at a resolution that is this many times lower."""


def generate_smooth_noise(size: Size, cell_count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Generate a smooth random field by upsampling uniform noise.

    Args:
        size: Height and width.
        cell_count: Number of noise cells along each side.
        rng: The random generator.

    Returns:
        An array (H, W) with values from about 0 to 1.
    """
    noise = rng.random((cell_count, cell_count), np.float32)
    return np.asarray(cv2.resize(noise, size[::-1], interpolation=cv2.INTER_CUBIC))


def sample_connected_component(mask: Mask, rng: np.random.Generator) -> Mask:
    """Sample one connected component, with a probability proportional to its area.

    Args:
        mask: A boolean mask, (H, W).
        rng: The random generator.

    Returns:
        The component (H, W), or `mask` itself if it is too small to sample from.
    """
    _, components = cv2.connectedComponents(mask.view(np.uint8))
    subsampled = components[::DOWNSCALE_FACTOR, ::DOWNSCALE_FACTOR]
    labels = subsampled[subsampled > 0]
    return components == rng.choice(labels) if labels.size else mask


def sample_color_region(image: RGB, rng: np.random.Generator) -> Mask:
    """Sample a region of nearly uniform colour around a random point, such as an organ or a piece of fat.

    Args:
        image: The frame, (H, W, 3).
        rng: The random generator.

    Returns:
        A boolean mask, (H, W).
    """
    height, width = (side // DOWNSCALE_FACTOR for side in image.shape[:2])
    downscaled = cv2.GaussianBlur(cv2.resize(image, (width, height)), (0, 0), 1)
    colors = cv2.cvtColor(downscaled, cv2.COLOR_RGB2LAB) * np.array([0.4, 1, 1], np.float32)
    row, column = rng.integers((height, width))
    rows, columns = np.ogrid[:height, :width]
    spatial_distance = np.hypot(rows - row, columns - column) / (width * rng.uniform(0.3, 1.5))
    color_distance = np.linalg.norm(colors - colors[row, column], axis=2) / rng.uniform(8, 25)
    similar = cv2.medianBlur((color_distance + spatial_distance < 1).view(np.uint8), 5)
    return _upscale_mask(sample_connected_component(similar > 0, rng), image.shape[:2])


def sample_blob(size: Size, rng: np.random.Generator) -> Mask:
    """Sample a smooth random shape.

    Args:
        size: Height and width.
        rng: The random generator.

    Returns:
        A boolean mask, (H, W).
    """
    downscaled_size = size[0] // DOWNSCALE_FACTOR, size[1] // DOWNSCALE_FACTOR
    field = generate_smooth_noise(downscaled_size, int(rng.integers(4, 10)), rng)
    return _upscale_mask(sample_connected_component(field > rng.uniform(0.65, 0.8), rng), size)


def _upscale_mask(mask: Mask, size: Size) -> Mask:
    return cv2.resize(cv2.blur(mask * np.uint8(255), (3, 3)), size[::-1]) > 127
