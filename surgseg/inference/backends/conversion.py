"""Conversion of a model's stage to an OpenVINO graph, with post-training int8 quantization."""

import hashlib
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from surgseg.inference.backends.engine import StageName
from surgseg.inference.backends.openvino_runtime import fake_quantize, import_openvino
from surgseg.inference.backends.torch_engine import STAGES
from surgseg.models import SegmentationModel
from surgseg.models.calibration import get_quantizable_convolutions


def convert_stage(
    model: SegmentationModel,
    stage: StageName,
    inputs: Sequence[NDArray[np.generic]],
    shapes: Sequence[Sequence[int]],
    weight_bits: int | None,
) -> Any:
    """Convert a stage through `torch.export`.

    Args:
        model: The model, on the CPU and in eval mode.
        stage: The stage's name.
        inputs: Example inputs.
        shapes: The graph's input shapes, in which -1 is a dynamic axis.
        weight_bits: The bit width of the calibrated convolutions' weights, or `None` for no quantization.

    Returns:
        An `openvino.Model`.
    """
    openvino = import_openvino()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # `openvino.convert_model` takes the same steps, but importing it sends telemetry.
        from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

        program = torch.export.export(STAGES[stage](model), tuple(map(torch.tensor, inputs)), strict=False)
        frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
        decoder = TorchFXPythonDecoder.from_exported_program(program)  # The frontend holds no reference to it.
        graph = frontend.convert(frontend.load(decoder))
    graph.reshape({index: list(shape) for index, shape in enumerate(shapes)})
    if weight_bits:
        _quantize_convolutions(graph, model, weight_bits)
    return graph


def hash_stage(model: SegmentationModel, stage: StageName, inputs: Sequence[NDArray[np.generic]]) -> str:
    """Hash the computation that `convert_stage` would capture, at the cost of one eager forward pass.

    The hash covers every torch operator that runs, its arguments and its weights. It therefore changes with any
    hook, overridden method or modified attribute that changes the graph.

    Args:
        model: The model, on the CPU and in eval mode.
        stage: The stage's name.
        inputs: Example inputs. Their values do not enter the hash.

    Returns:
        A SHA-256 hex digest.
    """
    module, tensors = STAGES[stage](model), tuple(map(torch.tensor, inputs))
    hasher = _OperatorHasher(tensors)
    with torch.no_grad(), hasher:
        outputs = module(*tensors)
    hasher.update(outputs)
    return hasher.digest.hexdigest()


class _OperatorHasher(TorchFunctionMode):
    """Hashes a dataflow graph. Inputs and activations enter by their index in the trace, constants by their values."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._tensor_count = 0
        self._indices: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._register_tensors(inputs)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.update((resolve_name(func) or getattr(func, "__qualname__", func), args, kwargs))
        outputs = func(*args, **(kwargs or {}))
        self._register_tensors(outputs)
        return outputs

    def update(self, value: Any) -> None:
        if isinstance(value, Tensor):
            reference, index = self._indices.get(id(value), (None, 0))
            if reference and reference() is value:  # The id of a freed tensor can be reused.
                self.update(f"tensor {index}")
            else:
                self.update((value.dtype, value.shape, value.detach().contiguous().flatten().view(torch.uint8).numpy()))
        elif isinstance(value, np.ndarray):
            self.update((value.dtype, value.shape))
            self.digest.update(np.ascontiguousarray(value))
        elif isinstance(value, list | tuple | dict):
            self.update(f"{len(value)} items")
            for item in value.items() if isinstance(value, dict) else value:
                self.update(item)
        else:
            self.digest.update(f"{value!r};".encode())

    def _register_tensors(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._tensor_count += 1
            self._indices[id(value)] = weakref.ref(value), self._tensor_count
        elif isinstance(value, list | tuple):
            for item in value:
                self._register_tensors(item)


def _quantize_convolutions(graph: Any, model: SegmentationModel, weight_bits: int) -> None:
    """Quantize the inputs and weights of the calibrated convolutions, which are matched to nodes by their weights."""
    calibrated = zip(get_quantizable_convolutions(model.net), model.calibration.ranges.tolist(), strict=False)
    ranges = {conv.weight.detach().numpy().tobytes(): (low, high) for conv, (low, high) in calibrated if high > low}
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "Convolution":
            continue
        activations, weights = node.input_values()
        if weights.get_node().get_type_name() != "Constant":
            continue
        values = weights.get_node().get_data()
        if (activation_range := ranges.get(values.tobytes())) is not None:
            node.input(0).replace_source_output(_quantize_activations(activations, *activation_range))
            # With fewer than 8 bits, the weights occupy only the center of the int8 range.
            limits = np.abs(values).max((1, 2, 3), keepdims=True).clip(1e-12) * 127 / (2 ** (weight_bits - 1) - 1)
            node.input(1).replace_source_output(fake_quantize(weights, -limits, limits, 255))


def _quantize_activations(activations: Any, low: float, high: float) -> Any:
    # uint8 for non-negative activations, otherwise symmetric int8, so that zero is represented exactly.
    if low >= 0:
        return fake_quantize(activations, 0, high, 256)
    limit = max(-low, high)
    return fake_quantize(activations, -limit * 128 / 127, limit, 256)
