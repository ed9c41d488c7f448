"""SAM 2.1 tiny on single images: loading, preprocessing, and segmentation from boxes and points."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from surgseg.annotations.prompts import Box, Point
from surgseg.inference.backends import get_default_device
from surgseg.inference.sam import SAM_INPUT_SIZES
from surgseg.media.arrays import RGB, Mask, resize_array

REPOSITORY = "facebook/sam2.1-hiera-tiny"
REVISION = "de431c4043854a71d8101e17995dfe596bf101a5"
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WHOLE_OBJECT_INDEX = -1
"""Of SAM's three candidate masks for a prompt, the last tends to be the whole instrument, and the others its parts."""
BOX_CORNER_LABELS = [2, 3]
"""The prompt encoder's labels for the two corners of a box. A point has the label 1, or 0 if it is negative."""


@cache
def load_sam(input_size: int, device: str) -> Any:
    """Load SAM. The first call on a machine downloads 156 MB.

    Args:
        input_size: The side of the square input, in pixels.
        device: The device to run on.

    Returns:
        A `Sam2VideoModel` in eval mode.

    Raises:
        ImportError: If the `sam` extra is not installed.
    """
    try:
        from transformers import Sam2VideoConfig, Sam2VideoModel
    except ImportError as error:
        raise ImportError(
            "Boxes, points and the model sam2.1 require SAM: pip install 'surgseg[sam]'. Mask prompts do not."
        ) from error
    # from_pretrained would print warnings and progress bars at every start, and by default download executable kernels.
    settings = json.loads(_download_file("config.json").read_bytes())
    del settings["memory_attention_rope_theta"]  # It is deprecated, and equals the default.
    config = Sam2VideoConfig.from_dict(settings)
    set_input_size(config, input_size)
    model = Sam2VideoModel(config)
    model.load_state_dict(load_file(_download_file("model.safetensors")))
    return model.to(device).eval().requires_grad_(False)


def load_shape_models() -> list[Any]:
    """Load the ensemble that segments boxes and points.

    Returns:
        SAM at each input size. The small size keeps an object in one piece, and the large one refines its boundary.
    """
    return [load_sam(input_size, get_default_device()) for input_size in SAM_INPUT_SIZES.values()]


def set_input_size(config: Any, input_size: int) -> None:
    """Set every field of a configuration that depends on the input size.

    Args:
        config: A `Sam2VideoConfig`, which is modified in place.
        input_size: The side of the square input, in pixels.
    """
    config.image_size = config.prompt_encoder_config.image_size = input_size
    config.memory_attention_rope_feat_sizes = [input_size // 16] * 2
    config.vision_config.backbone_feature_sizes = [[input_size // stride] * 2 for stride in (4, 8, 16)]


def preprocess_image(image: RGB, model: Any) -> Tensor:
    """Resize an image to SAM's square input, and normalize it.

    Args:
        image: An RGB image (H, W, 3).
        model: The `Sam2VideoModel`.

    Returns:
        The input (1, 3, size, size), on the model's device.
    """
    resized = torch.from_numpy(resize_array(image, (model.image_size, model.image_size)) / 255)
    normalized = (resized - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    return normalized.permute(2, 0, 1)[None].to(model.device, model.dtype)


@torch.inference_mode()
def segment_shapes(shapes: Mapping[str, Sequence[Box | Point]], image: RGB) -> dict[str, Mask]:
    """Convert boxes and points to masks.

    Args:
        shapes: The boxes and points of each object, in the pixels of `image`.
        image: An RGB image (H, W, 3).

    Returns:
        The boolean mask (H, W) of each object.
    """
    embeddings = [_ImageEmbedding(model, image) for model in load_shape_models()]
    return {name: _segment_object(embeddings, object_shapes) for name, object_shapes in shapes.items()}


class _ImageEmbedding:
    """One model's embedding of an image. Computing it takes seconds on a CPU; decoding a prompt is fast."""

    def __init__(self, model: Any, image: RGB) -> None:
        self._model, self.image_size = model, image.shape[:2]
        *self._fine_features, self._coarse_features = model.get_image_embeddings(preprocess_image(image, model))

    def decode_logits(self, box: Box | None, points: Sequence[Point]) -> NDArray[np.float32]:
        """Return the logits (H, W) for one prompt, at the image's size."""
        model = self._model
        coordinates = [(box.left, box.top), (box.right, box.bottom)] if box else []
        coordinates += [(point.x, point.y) for point in points]
        labels = (BOX_CORNER_LABELS if box else []) + [int(not point.negative) for point in points]
        input_points = torch.tensor(coordinates) * model.image_size / torch.tensor(self.image_size[::-1])
        sparse_embeddings, dense_embeddings = model.get_prompt_embeddings(
            input_points[None, None].to(model.device, model.dtype), torch.tensor([[labels]], device=model.device)
        )
        logits, *_ = model.mask_decoder(
            image_embeddings=self._coarse_features,
            image_positional_embeddings=model.get_image_wide_positional_embeddings(),
            sparse_prompt_embeddings=sparse_embeddings,
            dense_prompt_embeddings=dense_embeddings,
            multimask_output=True,
            high_resolution_features=self._fine_features,
        )
        return resize_array(logits[0, 0, WHOLE_OBJECT_INDEX].float().cpu().numpy(), self.image_size)


def _segment_object(embeddings: Sequence[_ImageEmbedding], shapes: Sequence[Box | Point]) -> Mask:
    """Return the union of the masks of each box with its points, all other points together, and each missed point."""

    def decode_mask(box: Box | None, points: Sequence[Point]) -> Mask:
        return np.mean([embedding.decode_logits(box, points) for embedding in embeddings], axis=0) > 0

    boxes = [shape for shape in shapes if isinstance(shape, Box)]
    points = [shape for shape in shapes if isinstance(shape, Point)]
    negative_points = [point for point in points if point.negative]
    unboxed_points = [point for point in points if not point.negative and not any(box.contains(point) for box in boxes)]
    height, width = embeddings[0].image_size
    mask = np.zeros((height, width), bool)
    for box in boxes:
        window = np.s_[int(box.top) : int(np.ceil(box.bottom)), int(box.left) : int(np.ceil(box.right))]
        mask[window] |= decode_mask(box, [point for point in points if box.contains(point)])[window]
    if unboxed_points:
        mask |= decode_mask(None, unboxed_points + negative_points)
    for point in unboxed_points:
        if len(unboxed_points) > 1 and not mask[min(int(point.y), height - 1), min(int(point.x), width - 1)]:
            mask |= decode_mask(None, [point, *negative_points])
    return mask


def _download_file(file_name: str) -> Path:
    try:
        return Path(hf_hub_download(REPOSITORY, file_name, revision=REVISION))
    except OSError as error:
        raise OSError(
            f"Cannot download SAM from huggingface.co/{REPOSITORY} ({error}). Go online once, or use mask prompts."
        ) from error
