"""Photometric augmentations, including endoscopic artefacts. All frames of a clip share the same random parameters."""

import os
import string
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from surgseg.media.arrays import RGB, Size
from surgseg.transforms.augmentation import Augmentation, MaskStack, sample_seed
from surgseg.transforms.regions import generate_smooth_noise

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""Weights of red, green and blue in ITU-R BT.601."""
BORDER_PROBABILITY = 0.15
DARK_OBJECT_PROBABILITY = 0.12
PANEL_PROBABILITY = 0.12

_Effect = Callable[[RGB], Any]


def augment_appearance(
    images: list[RGB], masks: list[MaskStack], augmentation: Augmentation, rng: np.random.Generator
) -> list[RGB]:
    """Apply the photometric augmentations that `augmentation` enables.

    Args:
        images: The frames of a clip, each (H, W, 3). They are not modified.
        masks: Their masks, each (N, H, W). Pixels that a circular border or a panel hides are set to 0 in place.
        augmentation: The settings.
        rng: The random generator.

    Returns:
        The augmented frames.
    """
    if augmentation.endoscope:
        images = _add_endoscope_effects(images, masks, augmentation.endoscope, rng)
    if augmentation.photometric:
        transform = _build_color_jitter(augmentation.hue)
        transform.set_random_seed(sample_seed(rng))  # its own generator would repeat in every worker and epoch
        images = list(transform(images=np.stack(images))["images"])
    if augmentation.grey and rng.random() < augmentation.grey:
        images = _simulate_grayscale_camera(images, rng)
    return images


def apply_color_gain(image: RGB, gains: ArrayLike) -> RGB:
    """Multiply each channel by a gain, with saturation.

    Args:
        image: The frame, (H, W, 3).
        gains: The factors for red, green and blue.

    Returns:
        A new array, (H, W, 3).
    """
    return np.asarray(cv2.transform(image, np.diag(gains)), np.uint8)


def convert_to_grayscale(image: RGB, weights: ArrayLike = LUMA_WEIGHTS) -> RGB:
    """Replace each channel by a weighted sum of all three.

    Args:
        image: The frame, (H, W, 3).
        weights: The weights of red, green and blue.

    Returns:
        A new array (H, W, 3) with equal channels.
    """
    return np.asarray(cv2.transform(image, np.tile(weights, (3, 1))), np.uint8)


def _simulate_grayscale_camera(images: list[RGB], rng: np.random.Generator) -> list[RGB]:
    """Return greyscale images with random channel weights and histogram equalization, as cameras differ in both."""
    weights = rng.dirichlet((3, 5, 2))
    images = [convert_to_grayscale(image, weights) for image in images]
    counts = np.bincount(images[0][::4, ::4, 0].ravel(), minlength=256)
    equalized, strength = 255 * (counts.cumsum() - counts) / counts.sum(), max(0, rng.uniform(-0.6, 1))
    lookup_table = (strength * equalized + (1 - strength) * np.arange(256)).astype(np.uint8)
    return [np.asarray(cv2.LUT(image, lookup_table)) for image in images]


@cache
def _build_color_jitter(hue: float) -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise the import makes a network request
    import albumentations as A

    return A.Compose(
        [
            A.RandomBrightnessContrast(brightness_limit=(-0.04, 0.08), contrast_limit=0.3, p=0.8),
            A.RandomGamma((75, 130), p=0.3),
            A.RGBShift(14, 14, 14, p=0.3),
            A.HueSaturationValue(hue / 2, 25, 0, p=0.2),
            A.MotionBlur((3, 5), allow_shifted=False, p=0.05),
            A.Downscale((0.5, 0.6), {"downscale": cv2.INTER_AREA, "upscale": cv2.INTER_LINEAR}, p=0.12),
            A.ImageCompression(quality_range=(30, 80), p=0.15),
        ]
    )


def _add_endoscope_effects(
    images: list[RGB], masks: list[MaskStack], rate: float, rng: np.random.Generator
) -> list[RGB]:
    """Return the images after each effect, at its probability times `rate`. A border clears `masks` in place."""
    size = images[0].shape[:2]
    if rng.random() < rate * DARK_OBJECT_PROBABILITY:
        images = _darken_objects(images, masks, rng)
    for sample_effect, probability in _ENDOSCOPE_EFFECTS:
        if rng.random() < rate * probability:
            images = list(map(sample_effect(size, rng), images))
    if rng.random() < rate * BORDER_PROBABILITY:
        visible = _sample_field_of_view(size, rng)
        images = [np.asarray(cv2.copyTo(image, visible)) for image in images]
        for stack in masks:
            stack *= visible
    if rng.random() < rate * PANEL_PROBABILITY:
        panels, covered = _sample_panels(size, rng)
        images = [np.asarray(cv2.copyTo(panels, covered, image.copy())) for image in images]
        for stack in masks:
            stack *= 1 - covered
    return images


def _darken_objects(images: list[RGB], masks: list[MaskStack], rng: np.random.Generator) -> list[RGB]:
    # Imitates the matt black shafts of laparoscopic tools, and instruments outside the light cone.
    opacity = rng.uniform(0.4, 0.9) * (0.6 + 0.5 * generate_smooth_noise(images[0].shape[:2], 3, rng))
    regions = (cv2.blur((stack == 1).any(0).astype(np.float32), (3, 3)) for stack in masks)
    return [
        _make_multiply_blend((0, 0, 0), opacity * region)(image) for image, region in zip(images, regions, strict=True)
    ]


def _sample_panels(size: Size, rng: np.random.Generator) -> tuple[RGB, NDArray[np.uint8]]:
    # A row of a console's captioned, opaque panels along the top or bottom edge, and the pixels that they cover.
    height, width = size
    panels, covered = np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8)
    color = (rng.uniform(10, 110) + rng.normal(0, 10, 3)).clip(0, 255)
    margin, panel_width = int(rng.integers(height // 20 + 1)), max(2, round(rng.uniform(0.12, 0.45) * width))
    for left in range(
        int(rng.integers(width // 2)) * (rng.random() < 0.4), width, panel_width + int(rng.integers(1, 8))
    ):
        if rng.random() < 0.75:
            panel_height = max(2, round(rng.uniform(0.05, 0.18) * height))
            region = np.s_[height - margin - panel_height : height - margin, left : left + panel_width]
            panel = np.full_like(panels[region], color)
            font_scale = rng.uniform(0.2, 0.45) * height / 256
            cv2.putText(
                panel,
                _sample_string(rng),
                (3, panel_height // 2),
                cv2.FONT_HERSHEY_SIMPLEX,
                font_scale,
                rng.uniform(170, 255, 3).tolist(),
            )
            panels[region], covered[region] = panel, 1
    if rng.random() < 0.3:
        return panels[::-1].copy(), covered[::-1].copy()
    return panels, covered


def _sample_string(rng: np.random.Generator) -> str:
    return "".join(rng.choice(list(string.ascii_letters + string.digits + " :" * 6), rng.integers(4, 24)))


def _make_alpha_blend(color: Any, opacity: NDArray[Any]) -> _Effect:
    opacity = opacity.clip(0, 1).astype(np.float32)
    layer = np.tile(np.array(color, np.uint8), (*opacity.shape, 1))
    return lambda image: cv2.blendLinear(image, layer, 1 - opacity, opacity)


def _make_multiply_blend(color: Any, opacity: NDArray[Any]) -> _Effect:
    """Return a tint that, unlike an alpha blend, preserves the texture."""
    gain = _make_alpha_blend(color, opacity)(np.full((*opacity.shape, 3), 255, np.uint8))
    return lambda image: cv2.multiply(image, gain, scale=1 / 255)


def _sample_blood(size: Size, rng: np.random.Generator) -> _Effect:
    stains = 0.7 * generate_smooth_noise(size, 6, rng) + 0.3 * generate_smooth_noise(size, 24, rng)
    return _make_multiply_blend(rng.uniform((140, 20, 20), (230, 80, 70)), (stains - rng.uniform(0.55, 0.75)) * 10)


def _sample_shadow(size: Size, rng: np.random.Generator) -> _Effect:
    return _make_multiply_blend((0, 0, 0), generate_smooth_noise(size, 3, rng) * rng.uniform(0.4, 0.85))


def _sample_glare(size: Size, rng: np.random.Generator) -> _Effect:
    spots = generate_smooth_noise(size, int(rng.integers(12, 60)), rng) * generate_smooth_noise(size, 4, rng)
    return _make_alpha_blend((255, 255, 255), (spots - rng.uniform(0.65, 0.85)) * 8)


def _sample_smoke(size: Size, rng: np.random.Generator) -> _Effect:
    color = rng.uniform(130, 230) + rng.uniform(-10, 10, 3)
    return _make_alpha_blend(color, generate_smooth_noise(size, 4, rng) * rng.uniform(0.2, 0.7))


def _sample_blur(size: Size, rng: np.random.Generator) -> _Effect:
    sigma_x, sigma_y = rng.uniform(0.5, 3, 2)
    return lambda image: cv2.GaussianBlur(image, (0, 0), sigmaX=sigma_x, sigmaY=sigma_y)


def _sample_color_cast(size: Size, rng: np.random.Generator) -> _Effect:
    return partial(apply_color_gain, gains=rng.lognormal(0, 0.18, 3))


def _sample_text(size: Size, rng: np.random.Generator) -> _Effect:
    text = _sample_string(rng)
    x, y = rng.integers(0, size[::-1]).tolist()
    font_scale, color = rng.uniform(0.3, 0.9), rng.uniform(140, 255, 3).tolist()
    return lambda image: cv2.putText(image.copy(), text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, font_scale, color)


def _sample_field_of_view(size: Size, rng: np.random.Generator) -> NDArray[np.uint8]:
    height, width = size
    x, y = (rng.uniform(0.35, 0.65, 2) * (width, height)).astype(int).tolist()
    radius = round(rng.uniform(0.42, 0.65) * max(size))
    return np.asarray(cv2.circle(np.zeros(size, np.uint8), (x, y), radius, (1,), cv2.FILLED))


_ENDOSCOPE_EFFECTS = (
    (_sample_blood, 0.15),
    (_sample_shadow, 0.25),
    (_sample_glare, 0.15),
    (_sample_smoke, 0.15),
    (_sample_blur, 0.15),
    (_sample_color_cast, 0.25),
    (_sample_text, 0.1),
)
"""Pairs of an effect sampler and its probability."""
