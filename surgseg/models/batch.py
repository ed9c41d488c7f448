"""The batch, which is the only interface between a model and its data.

A user's loader yields `(image, mask)` or a dictionary with those keys, in any form that `to_pixels` and
`to_binary_masks` accept. Such images count as full frames. Our DataModules yield a *native* batch, a dictionary that
needs no conversion:

| Key         | Shape           | Content                                                                            |
|-------------|-----------------|------------------------------------------------------------------------------------|
| `image`     | (B, T, 3, H, W) | uint8 RGB at the model's scale. T is 1 for single frames                           |
| `masks`     | (B, T, N, h, w) | 0, 1 or `IGNORE_INDEX`. Channels past the last class are objects without a class   |
| `window`    | (B, T, 4)       | Left, top, right and bottom of the crop, in a frame that spans -1 to 1             |
| `group`     | B names         | In evaluation: the task or sequence under which the frame is also scored           |
| `protocol`  | B names         | In evaluation: the metrics' averaging mode                                         |
| `thumbnail` | (B, 96, 128, 3) | In training: the full frame, without augmentation                                  |
| `sequence`  | B names         | In training: the frame's video                                                     |
| `task`      | B names         | In training: the frame's task, or ""                                               |
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from surgseg.media.arrays import FULL_FRAME_BOX, IGNORE_INDEX, FrameScale
from surgseg.metrics.base import AveragingMode
from surgseg.models.masks import to_binary_masks
from surgseg.models.preprocessing import resize_images, to_pixels

Batch = Tensor | Sequence[Any] | Mapping[str, Any]
PROMPTED_FRACTION = 0.4
"""The fraction of training clips that begin with a prompt, for a model that can also start without one."""

_IMAGE_KEYS = ("image", "images", "img", "pixel_values")
_MASK_KEYS = ("mask", "masks", "label", "labels", "target")


class SampleFormat(NamedTuple):
    """What a model requires of a DataModule's samples.

    Attributes:
        classes: The class names, in the model's channel order.
        scale: How frames are resized.
        clip_length: The number of frames in a training clip.
        needs_prompt: Whether each training clip must begin with a labelled frame.
    """

    classes: list[str]
    scale: FrameScale = FrameScale()
    clip_length: int = 1
    needs_prompt: bool = False


class ClipBatch(NamedTuple):
    """A batch as `shared_step` takes it. The fields are a native batch's entries; `pixels` are from 0 to 255."""

    pixels: Tensor
    masks: Tensor
    window: Tensor
    groups: Sequence[str] = ()
    protocol: AveragingMode = "jigsaws"
    thumbnails: Tensor | None = None
    sequences: Sequence[str] = ()
    tasks: Sequence[str] = ()

    @classmethod
    def from_unlabelled(cls, frames: Tensor, class_count: int) -> ClipBatch:
        """Wrap full frames that have no masks.

        Args:
            frames: Pixels (B, 3, H, W).
            class_count: The number of mask channels.

        Returns:
            Clips of one frame, in which every pixel is unlabelled.
        """
        pixels = frames[:, None]
        masks = torch.tensor(IGNORE_INDEX, dtype=torch.uint8, device=frames.device)
        masks = masks.expand(len(frames), 1, class_count, *frames.shape[-2:])
        return cls(pixels, masks, create_full_frame_window(pixels))

    @property
    def length(self) -> int:
        """The number of frames in each clip."""
        return self.pixels.shape[1]

    def select_last_frames(self) -> ClipBatch:
        """Return the batch with each clip reduced to its last frame."""
        return self._replace(pixels=self.pixels[:, -1:], masks=self.masks[:, -1:], window=self.window[:, -1:])


def is_native_batch(batch: Batch) -> TypeGuard[Mapping[str, Any]]:
    """Tell whether a batch comes from one of our DataModules.

    Args:
        batch: Any loader's batch.

    Returns:
        True for the dictionary that the module's docstring describes.
    """
    return isinstance(batch, Mapping) and "window" in batch


def to_clip_batch(
    batch: Batch, classes: Sequence[str], scale: FrameScale, normalized: bool, ignore_index: int | None
) -> ClipBatch:
    """Validate a batch and convert it.

    Args:
        batch: Any loader's batch.
        classes: The model's class names.
        scale: How a user's images are resized.
        normalized: Whether float images are ImageNet-normalized.
        ignore_index: The value of unlabelled pixels in a user's masks. By default 255.

    Returns:
        The clips.
    """
    if is_native_batch(batch):
        return ClipBatch(
            pixels=to_pixels(batch["image"], normalized),
            masks=batch["masks"],
            window=batch["window"],
            groups=batch.get("group", ()),
            protocol=batch.get("protocol", ["jigsaws"])[0],
            thumbnails=batch.get("thumbnail"),
            sequences=batch.get("sequence", ()),
            tasks=batch.get("task", ()),
        )
    pixels = to_pixels(get_images(batch), normalized)
    masks = to_binary_masks(_get_entry(batch, _MASK_KEYS, index=1), pixels.shape, classes, ignore_index)
    if pixels.ndim == 4:
        pixels, masks = pixels[:, None], masks[:, None]
    pixels = resize_images(pixels, scale.compute_input_size(pixels.shape[-2:]))
    return ClipBatch(pixels, masks, create_full_frame_window(pixels))


def get_images(batch: Batch) -> Tensor:
    """Find the images of a batch.

    Args:
        batch: Any loader's batch, or the images themselves.

    Returns:
        The images, unconverted.
    """
    return batch if isinstance(batch, Tensor) else _get_entry(batch, _IMAGE_KEYS, index=0)


def create_full_frame_window(pixels: Tensor) -> Tensor:
    """Create the crop window of uncropped frames.

    Args:
        pixels: Frames (..., 3, H, W).

    Returns:
        Windows (..., 4).
    """
    return torch.tensor(FULL_FRAME_BOX, device=pixels.device).expand(*pixels.shape[:-3], -1)


def _get_entry(batch: Batch, keys: Sequence[str], index: int) -> Tensor:
    if isinstance(batch, Mapping):
        entry = next((batch[key] for key in keys if key in batch), None)
    else:
        entry = batch[index] if isinstance(batch, Sequence) and index < len(batch) else None
    if not isinstance(entry, Tensor):
        actual = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(
            "A batch must be (image, mask) or {'image': ..., 'mask': ...}, each one tensor; "
            f"got {actual}, with no tensor for the {keys[0]}."
        )
    return entry
