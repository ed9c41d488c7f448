"""Copy-paste augmentation: compositing objects of another frame, or random shapes, onto a sample."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, Mask
from surgseg.transforms.augmentation import MaskStack
from surgseg.transforms.geometric import RandomMotion

SHAPE_MOTION = RandomMotion(rotation=4, log_scale=0, shift=7)


def paste_region(
    image: RGB, masks: MaskStack, source_image: RGB, source_masks: MaskStack, region: Mask, feather: bool = False
) -> None:
    """Copy a region of a source frame, with its labels, in place. It occludes the objects beneath it.

    Args:
        image: The destination frame, (H, W, 3).
        masks: The destination masks, (N, H, W).
        source_image: The source frame, (H, W, 3).
        source_masks: The source masks, broadcastable to (N, H, W).
        region: The pixels to copy, (H, W).
        feather: Whether to blend the image over three pixels at the region's boundary.
    """
    if feather:
        opacity = cv2.blur(region.astype(np.float32), (3, 3))
        image[:] = cv2.blendLinear(image, source_image, 1 - opacity, opacity)
    else:
        cv2.copyTo(source_image, region.view(np.uint8), image)
    np.copyto(masks, source_masks, where=region)


def paste_moving_shape(images: list[RGB], masks: list[MaskStack], rng: np.random.Generator) -> None:
    """Paste a textured random polygon that drifts across a clip, in place.

    Args:
        images: The frames, each (H, W, 3).
        masks: Their masks, each (N, H, W). The last of the N receives the polygon.
        rng: The random generator.
    """
    height, width = images[0].shape[:2]
    vertex_count = rng.integers(4, 10)
    angles = np.sort(rng.uniform(0, 2 * np.pi, vertex_count))
    polygon = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.5, 1, (vertex_count, 1))
    polygon *= rng.uniform(0.05, 0.5, 2) * min(height, width)
    polygon = polygon @ cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
    grain = cv2.resize(rng.normal(0, rng.uniform(2, 30), (rng.integers(3, 40),) * 2), (width, height))
    texture = (rng.uniform(20, 230) + rng.normal(0, 30, 3) + grain[..., None]).clip(0, 255).astype(np.uint8)
    center = rng.uniform(0.2, 0.8, 2) * (width, height)
    one_hot = np.eye(len(masks[0]), dtype=np.uint8)[-1, :, None, None]
    for image, stack in zip(images, masks, strict=True):
        motion = SHAPE_MOTION.sample_matrix((0, 0), rng)
        polygon, center = polygon @ motion[:2, :2], center + motion[:2, 2]
        region = cv2.fillPoly(np.zeros((height, width), np.uint8), [(polygon + center).astype(np.int32)], (1,)) > 0
        paste_region(image, stack, np.roll(texture, center[::-1].astype(int), (0, 1)), one_hot, region)


def add_drop_shadow(image: RGB, region: Mask, offset: NDArray[Any], darkness: float) -> RGB:
    """Darken an image under a shifted, blurred copy of a region.

    Args:
        image: The frame, (H, W, 3).
        region: The object that casts the shadow, (H, W).
        offset: The shadow's shift in x and y, in pixels.
        darkness: The fraction of the light that the shadow removes.

    Returns:
        A new array, (H, W, 3).
    """
    translation = np.column_stack([np.eye(2), offset])
    shadow = cv2.warpAffine(region * np.uint8(255 * darkness), translation, region.shape[::-1])
    light = cv2.cvtColor(255 - cv2.blur(shadow, (9, 9)), cv2.COLOR_GRAY2RGB)
    return np.asarray(cv2.multiply(image, light, scale=1 / 255))
