"""Dense optical flow, and warping by it."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

SourceCoordinates = NDArray[np.float32]
"""A backward flow field in absolute coordinates, (H, W, 2): each target pixel's x and y in the source image."""


def make_pixel_grid(size: tuple[int, ...]) -> SourceCoordinates:
    """Create the identity flow field.

    Args:
        size: An array shape that starts with the height and the width.

    Returns:
        Each pixel's own x and y, (H, W, 2).
    """
    height, width = size[:2]
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))


def compute_backward_flow(
    source: NDArray[np.uint8], target: NDArray[np.uint8], estimator: cv2.DISOpticalFlow | None = None
) -> SourceCoordinates:
    """Locate each pixel of `target` in `source`.

    Args:
        source: An RGB (H, W, 3) or grayscale (H, W) image.
        target: An image of the same shape.
        estimator: A configured DIS estimator. By default a new one with OpenCV's `FAST` preset.

    Returns:
        The coordinates (H, W, 2) with which `warp_array` aligns `source` with `target`.
    """
    if target.ndim == 3:
        source, target = (np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8) for image in (source, target))
    dis: Any = estimator or cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    return make_pixel_grid(target.shape) + dis.calc(target, source, None)


def warp_array(array: NDArray[Any], coordinates: SourceCoordinates) -> NDArray[Any]:
    """Sample an array bilinearly, replicating its border.

    Args:
        array: Values at the source image's pixels, (H, W) or (H, W, C).
        coordinates: The result of `compute_backward_flow`.

    Returns:
        The values at the target image's pixels, with the dtype of `array`.
    """
    return cv2.remap(array, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
