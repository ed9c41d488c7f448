"""A model's stateless stages as torch modules, and the engine that runs them eagerly.

The same stages are converted to OpenVINO and exported to ONNX. A `frame` is uint8 RGB (1, H, W, 3) at the model's
working size. `MemoryNet` documents the other tensors.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surgseg.inference.backends.engine import Array, Engine, ModelSpec, StageName
from surgseg.models import SegmentationModel
from surgseg.nets.layers import warp
from surgseg.nets.memory_net import aggregate_logits, flatten_tokens
from surgseg.ood.fit import pool_descriptors

type Tensors = tuple[Tensor, ...]


class Stage(nn.Module):
    """A stateless part of a model.

    Args:
        model: The model whose layers the stage runs.

    Attributes:
        input_names: The ONNX names of the leading inputs. Any further inputs are the frame's shared features.
        output_names: The same for the outputs.
    """

    input_names: ClassVar[tuple[str, ...]] = ()
    output_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class _ScoresStage(Stage):
    """Maps a frame to scores (1, classes, H, W), which are positive where a class is."""

    input_names, output_names = ("frame",), ("scores",)

    @override
    def forward(self, frame: Tensor) -> Tensors:
        return (self.model(frame.permute(0, 3, 1, 2)),)


class _DescriptorStage(Stage):
    """Maps a thumbnail (1, 96, 128, 3) to its descriptor (1, D) for OOD detection."""

    @override
    def forward(self, thumbnail: Tensor) -> Tensors:
        return (pool_descriptors(self.model.extract_features(self.model.normalize(thumbnail.permute(0, 3, 1, 2)))),)


class _EncodeStage(Stage):
    """Maps a frame to its key, as a feature map and as tokens, and to the features that all objects share."""

    input_names, output_names = ("frame",), ("key", "tokens")

    @override
    def forward(self, frame: Tensor) -> Tensors:
        key, features = self.model.encode(frame.permute(0, 3, 1, 2))
        return key, flatten_tokens(key), *features


class _InterframePriorStage(Stage):
    """Maps a frame, a keyframe's deep features and the sampling grid between the two to single-frame logits."""

    @override
    def forward(self, frame: Tensor, deep_features: Tensor, grid: Tensor) -> Tensors:
        image = self.model.normalize(frame.permute(0, 3, 1, 2))
        return (self.model.net.compute_interframe_prior(image, warp(deep_features, grid)),)


class _SegmentStage(Stage):
    """Maps a frame's key and features, and a memory, to the logits of the objects in that memory."""

    input_names, output_names = ("key", "memory_keys", "memory_values", "class_ids"), ("logits",)

    @override
    def forward(self, key: Tensor, keys: Tensor, values: Tensor, class_ids: Tensor, *features: Tensor) -> Tensors:
        return (self.model.net.segment(key, features, keys, values, class_ids),)


class _MemorizeStage(Stage):
    """Maps a frame's object logits and features to the memory values to store."""

    input_names, output_names = ("logits",), ("values",)

    @override
    def forward(self, logits: Tensor, *features: Tensor) -> Tensors:
        return (self.model.net.memorize(features, logits, self.model.exclusive),)


class _ObjectScoresStage(Stage):
    """Maps object logits to scores, which are positive where an object is."""

    @override
    def forward(self, logits: Tensor) -> Tensors:
        return (self.model.compute_scores(self.model.to_class_logits(logits)),)


class _ProbabilitiesStage(Stage):
    """Maps object logits to soft masks."""

    @override
    def forward(self, logits: Tensor) -> Tensors:
        return (aggregate_logits(logits, self.model.exclusive),)


STAGES: dict[StageName, type[Stage]] = {
    "scores": _ScoresStage,
    "descriptor": _DescriptorStage,
    "encode": _EncodeStage,
    "interframe_prior": _InterframePriorStage,
    "segment": _SegmentStage,
    "memorize": _MemorizeStage,
    "object_scores": _ObjectScoresStage,
    "probabilities": _ProbabilitiesStage,
}


class TorchEngine(Engine):
    """Runs a model's stages in torch, on the model's device.

    Args:
        model: A private copy of the model, in eval mode.
        mixed_precision: Whether to run under `torch.autocast`.
    """

    def __init__(self, model: SegmentationModel, mixed_precision: bool = False) -> None:
        # Torch aborts when two threads use the MPS device.
        super().__init__(
            ModelSpec.from_model(model), model.compute_fingerprint(), allows_threads=model.device.type != "mps"
        )
        self.model, self.mixed_precision = model, mixed_precision
        self._stages = {name: stage_class(model) for name, stage_class in STAGES.items()}

    @override
    def run(self, stage: StageName, *inputs: Array) -> Sequence[Tensor]:
        precision = torch.autocast(self.model.device.type) if self.mixed_precision else nullcontext()
        with torch.no_grad(), precision:
            return self._stages[stage](*map(self._to_tensor, inputs))

    @override
    def concatenate(self, arrays: Sequence[Array], axis: int) -> Tensor:
        return torch.cat([self._to_tensor(array) for array in arrays], axis)

    @override
    def to_numpy(self, array: Array) -> NDArray[np.float32]:
        return torch.as_tensor(array).float().cpu().numpy()

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.model.device)
