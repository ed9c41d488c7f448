"""Validates batches of images, and converts them to a network's input size and normalization."""

from collections.abc import Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from surgseg.media.arrays import RANGE_TOLERANCE, FrameScale, as_rgb

IMAGENET_MEAN_STD = torch.tensor([*IMAGENET_DEFAULT_MEAN, *IMAGENET_DEFAULT_STD], device="cpu")
_NORMALIZED_LIMIT = 4.0
"""ImageNet-normalized images lie within 2.7 of zero; this leaves room for added noise."""
_MAX_OVERSHOOT = 0.3


class Normalization(nn.Module):
    """Normalizes RGB pixels from 0 to 255 with a mean and a standard deviation, by default ImageNet's.

    Other values are stored under the state-dict key `mean_std`, so weights without that key keep ImageNet's.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pixel_mean", torch.empty(3, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.empty(3, 1, 1), persistent=False)
        self.set_statistics(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.register_state_dict_post_hook(_save_statistics)
        self.register_load_state_dict_pre_hook(_load_statistics)

    def set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Set the statistics.

        Args:
            mean: The mean of each channel, for pixels from 0 to 1.
            std: The standard deviation of each channel, likewise.
        """
        self.mean_std = (*mean, *std)
        self.is_imagenet = torch.equal(
            torch.tensor(self.mean_std, dtype=torch.float32, device="cpu"), IMAGENET_MEAN_STD
        )
        self.pixel_mean.copy_(255 * torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.pixel_std.copy_(255 * torch.tensor(std, dtype=torch.float32)[:, None, None])

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        normalized = ((pixels - self.pixel_mean) / self.pixel_std).to(self.pixel_mean.dtype)
        return normalized.contiguous(memory_format=torch.channels_last)


def _save_statistics(module: Normalization, state: dict[str, Tensor], prefix: str, _: object) -> None:
    if not module.is_imagenet:
        state[f"{prefix}mean_std"] = torch.tensor(module.mean_std, dtype=torch.float32)


def _load_statistics(module: Normalization, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (mean_std := state.pop(f"{prefix}mean_std", None)) is not None:
        module.set_statistics(mean_std[:3].tolist(), mean_std[3:].tolist())


def to_pixels(images: Tensor, normalized: bool = False) -> Tensor:
    """Validate images and convert them to RGB values from 0 to 255.

    The range of floats is not checked while compiling, exporting or tracing, as a graph cannot branch on values.

    Args:
        images: Frames or clips, RGB or grayscale, with the channels first or last: uint8, or floats from 0 to 1.
        normalized: Whether floats are instead normalized with ImageNet's mean and standard deviation.

    Returns:
        Pixels (B, 3, H, W) or (B, T, 3, H, W).

    Raises:
        ValueError: If the shape, dtype or range is none of those.
    """
    images = _to_channels_first(images)
    if images.dtype == torch.uint8:
        return images
    if not images.is_floating_point():
        raise ValueError(f"Images must be uint8, or floats from 0 to 1; got {images.dtype}. Convert them to uint8.")
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        _check_range(images.min().item(), images.max().item(), normalized)
    if normalized:
        mean, std = 255 * IMAGENET_MEAN_STD.to(images.device).reshape(2, 3, 1, 1)
        return images.float() * std + mean
    return images.float() * 255


def to_input_batch(image: Any, scale: FrameScale, device: torch.device) -> Tensor:
    """Convert one image to a batch at the input size.

    Args:
        image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
        scale: The model's `frame_scale`.
        device: The model's device.

    Returns:
        uint8 pixels (1, 3, H, W).
    """
    return torch.from_numpy(scale.apply(as_rgb(image))).to(device).permute(2, 0, 1)[None]


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize bilinearly, with antialiasing.

    Args:
        images: Images or score maps (..., C, H, W).
        size: The output height and width.

    Returns:
        Float maps (..., C, *size), or `images` itself if it has that size.
    """
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    is_downsampling = bool(size[0] < images.shape[-2] or size[1] < images.shape[-1])
    resized = F.interpolate(images.flatten(0, -4).float(), tuple(size), mode="bilinear", antialias=is_downsampling)
    return resized.reshape(*images.shape[:-2], *size)


def _to_channels_first(images: Tensor) -> Tensor:
    if not isinstance(images, Tensor):
        raise TypeError(f"Images must be one tensor, not a {type(images).__name__}; for a single image, use segment.")
    if images.ndim in (4, 5) and images.shape[-3] not in (1, 3) and images.shape[-1] in (1, 3):
        images = images.movedim(-1, -3)
    if images.ndim not in (4, 5) or images.shape[-3] not in (1, 3):
        raise ValueError(f"Images must be (B, 3, H, W), or clips (B, T, 3, H, W); got {tuple(images.shape)}.")
    return images if images.shape[-3] == 3 else images.repeat_interleave(3, dim=-3)


def _check_range(low: float, high: float, normalized: bool) -> None:
    actual = f"got floats from {low:.3g} to {high:.3g}"
    in_unit_range = low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE
    in_normalized_range = low >= -_NORMALIZED_LIMIT and high <= _NORMALIZED_LIMIT
    if normalized and (in_unit_range or not in_normalized_range):
        raise ValueError(
            f"This model has normalized=True, so it takes uint8 or ImageNet-normalized floats; {actual}. "
            "Normalize them, or create the model with normalized=False."
        )
    if not normalized and not in_unit_range:
        remedy = "Divide them by 255."
        if in_normalized_range:
            remedy = "Remove the normalization or, if it is ImageNet's, create the model with normalized=True."
        if low > -_MAX_OVERSHOOT and high < 1 + _MAX_OVERSHOOT:
            remedy = "Clamp them, as bicubic resizing and added noise overshoot."
        raise ValueError(f"Images must be uint8, or floats from 0 to 1; {actual}. {remedy}")
