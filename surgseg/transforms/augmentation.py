"""What a user configures: the augmentation settings, or an albumentations transform."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, as_rgb

MaskStack = NDArray[np.uint8]
"""The masks of one frame, (classes, H, W), with the values 0, 1 and `IGNORE`."""


@dataclass(frozen=True)
class Augmentation:
    """Augmentation settings for training samples. All frames of a clip share the same random parameters.

    Args:
        zoom: Maximum relative change of scale, in either direction.
        rotation: Maximum rotation in degrees, in either direction.
        horizontal_flip: Probability of a horizontal flip, which also swaps classes whose names differ only in "left"
            and "right".
        vertical_flip: Probability of a vertical flip.
        focus: Fraction of crops that are centred near an object. Each class is sampled equally often.
        photometric: Whether to jitter brightness, colour, sharpness and compression.
        hue: Maximum hue shift in degrees.
        copy_paste: Fraction of single-frame samples onto which the objects of another frame are pasted.
        pasted_shapes: Fraction of prompted clips that get a random moving shape as an additional object to track.
        endoscope: Multiplier of the probabilities of smoke, blood, glare, shadow, blur, a colour cast, dark objects,
            on-screen text, console panels and a circular border. With 1, most samples get at least one of them.
        grey: Fraction of samples that are converted to greyscale.
        extend_edges: Fraction of crops that are padded by edge replication instead of black.
    """

    zoom: float = 0.2
    rotation: float = 10.0
    horizontal_flip: float = 0.5
    vertical_flip: float = 0.0
    focus: float = 0.5
    photometric: bool = True
    hue: float = 10.0
    copy_paste: float = 0.0
    pasted_shapes: float = 0.0
    endoscope: float = 0.0
    grey: float = 0.0
    extend_edges: float = 0.0


CROP_ONLY = Augmentation(zoom=0, rotation=0, horizontal_flip=0, photometric=False)


@runtime_checkable
class Transform(Protocol):
    """An albumentations `Compose`, or a single albumentations transform."""

    def __call__(self, *args: Any, **data: Any) -> Any:
        """Transform the named targets, such as `image` and `masks`."""

    def set_random_seed(self, seed: int | None) -> None:
        """Reseed the transform's random generator.

        Args:
            seed: The new seed.
        """


def apply_transform(transform: Transform, image: RGB, masks: MaskStack, seed: int) -> tuple[RGB, MaskStack]:
    """Apply an albumentations transform to a frame and its masks.

    Args:
        transform: The transform, without `Normalize`.
        image: The frame, (H, W, 3).
        masks: Its masks, (classes, H, W).
        seed: Seed of the transform. Frames with the same seed, such as those of a clip, get the same parameters.

    Returns:
        The transformed image (h, w, 3) and masks (classes, h, w).

    Raises:
        ValueError: If `transform` normalizes the image.
    """
    transform.set_random_seed(seed)  # its own generator would repeat in every worker and epoch
    output = transform(image=np.array(image), masks=masks)
    try:
        image = as_rgb(output["image"])
    except ValueError as error:
        raise ValueError(f"transform must not include Normalize, as the model normalizes its input. {error}") from error
    return image, np.stack([np.asarray(mask, np.uint8) for mask in output["masks"]])


def sample_seed(rng: np.random.Generator) -> int:
    """Sample a seed for an albumentations transform.

    Args:
        rng: The sample's random generator.

    Returns:
        A non-negative 31-bit integer.
    """
    return int(rng.integers(2**31))
