"""ONNX export."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from surgseg.inference.backends.engine import ModelSpec, StageName
from surgseg.inference.backends.torch_engine import STAGES
from surgseg.media.arrays import Size
from surgseg.models import SegmentationModel, VideoModel
from surgseg.models.introspection import unwrap_compiled
from surgseg.utils.files import write_atomically

OPSET_VERSION = 18
DYNAMIC_AXES = {"memory_keys": [1], "memory_values": [1, 2], "class_ids": [1], "logits": [1]}
"""A graph accepts one frame size, but any number of objects and of memory tokens."""


def export(model: SegmentationModel, folder: str | Path, size: Size = (480, 640)) -> list[Path]:
    """Export a model to ONNX.

    An image model is written as `scores.onnx`. A memory network is written as `encode.onnx`, `segment.onnx` and
    `memorize.onnx`, plus `references.npz` if it has references. `model.json` holds the classes and the input size.

    Args:
        model: The model.
        folder: The output directory, which must be new or empty.
        size: The height and width of the frames to segment.

    Returns:
        The paths of the written files.

    Raises:
        FileExistsError: If `folder` is a file or a non-empty directory.
    """
    output_directory = Path(folder)
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise FileExistsError(f"{output_directory} is not empty; export to a new directory.")
    model = unwrap_compiled(model).copy_for_inference().cpu()
    height, width = model.frame_scale.compute_input_size(size)
    frame = torch.zeros(1, height, width, 3, dtype=torch.uint8)
    metadata = {"classes": model.classes, "height": height, "width": width, "exclusive": model.exclusive}
    with write_atomically(output_directory) as staging_directory, torch.no_grad():
        staging_directory.mkdir()
        if isinstance(model, VideoModel):
            _export_memory_network(model, frame, staging_directory)
            metadata |= {"memory_every": model.memory_every, "memory_frames": model.memory_frames}
        else:
            _export_stage(model, "scores", (frame,), staging_directory)
        (staging_directory / "model.json").write_text(json.dumps(metadata, indent=2), encoding="utf-8")
    return sorted(output_directory.iterdir())


def _export_memory_network(model: VideoModel, frame: Tensor, directory: Path) -> None:
    class_ids = torch.zeros(1, 3, dtype=torch.long)  # torch.export specializes an axis whose example has length 1.
    keys, values = (tensor.contiguous() for tensor in model.references.get_memory(class_ids))
    key, _, *features = _export_stage(model, "encode", (frame,), directory)
    (logits,) = _export_stage(model, "segment", (key, keys, values, class_ids, *features), directory)
    _export_stage(model, "memorize", (logits, *features), directory)
    if references := ModelSpec.from_model(model).references:
        np.savez(directory / "references.npz", memory_keys=references["keys"], memory_values=references["values"])


def _export_stage(
    model: SegmentationModel, name: StageName, inputs: tuple[Tensor, ...], directory: Path
) -> tuple[Tensor, ...]:
    """Return the stage's outputs for `inputs`, after writing its graph."""
    stage = STAGES[name](model).eval()
    outputs = stage(*inputs)
    input_names = _append_feature_names(stage.input_names, len(inputs))
    dynamic_shapes = torch.export.ShapesCollection()
    for input_name, tensor in zip(input_names, inputs, strict=True):
        dynamic_shapes[tensor] = dict.fromkeys(DYNAMIC_AXES.get(input_name, []), torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.export.export(stage, inputs, dynamic_shapes=dynamic_shapes, strict=False),
            f=directory / f"{name}.onnx",
            input_names=input_names,
            output_names=_append_feature_names(stage.output_names, len(outputs)),
            opset_version=OPSET_VERSION,
            external_data=False,
            verbose=False,
        )
    return outputs


def _append_feature_names(names: Sequence[str], tensor_count: int) -> list[str]:
    return [*names, *(f"feature{index}" for index in range(tensor_count - len(names)))]
