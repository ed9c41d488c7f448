"""Access to the OpenVINO runtime: import without telemetry, graph compilation and CPU capability detection."""

import os
import platform
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_CONVERTER_MODULE = "openvino.tools.ovc"
_GRAPH_FILE = "graph.xml"


@cache
def import_openvino() -> Any:
    """Import OpenVINO without its converter, whose import sends telemetry.

    The converter still loads if the user's own code accesses `openvino.convert_model`.

    Returns:
        The `openvino` module.
    """
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
        try:
            with warnings.catch_warnings():
                vars(import_module("openvino"))["__getattr__"] = _load_converter
        finally:
            del sys.modules[_CONVERTER_MODULE]
    return import_module("openvino")


def read_graph(directory: Path) -> Any:
    """Read a graph.

    Args:
        directory: A directory written by `write_graph`.

    Returns:
        An `openvino.Model`.
    """
    return _get_core().read_model(directory / _GRAPH_FILE)


def write_graph(graph: Any, directory: Path) -> None:
    """Write a graph without reducing the precision of its weights.

    Args:
        graph: An `openvino.Model`.
        directory: An existing directory.
    """
    import_openvino().save_model(graph, directory / _GRAPH_FILE, compress_to_fp16=False)


class CompiledGraph:
    """A graph compiled for the CPU. It is thread-safe: each concurrent call has its own inference request.

    Args:
        graph: An `openvino.Model`.
    """

    def __init__(self, graph: Any) -> None:
        config = {"INFERENCE_NUM_THREADS": _get_thread_limit(), "ENABLE_CPU_PINNING": False}
        compile_model = _get_core().compile_model
        try:
            self._model = compile_model(graph, "CPU", config | {"INFERENCE_PRECISION_HINT": _detect_float_precision()})
        except RuntimeError:  # Some layers, such as timm's padded pooling, have no bfloat16 kernel.
            self._model = compile_model(graph, "CPU", config | {"INFERENCE_PRECISION_HINT": "f32"})
        self._idle_requests: list[Any] = []

    def run(self, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[np.float32]]:
        """Run the graph.

        Args:
            inputs: One array for each input of the graph.

        Returns:
            The outputs, which the caller owns.
        """
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._model.create_infer_request()
        outputs = request.infer(list(inputs), share_inputs=True).to_tuple()
        self._idle_requests.append(request)
        return outputs


def fake_quantize(node: Any, low: ArrayLike, high: ArrayLike, levels: int) -> Any:
    """Append a FakeQuantize operation, which the compiler lowers to integer arithmetic.

    Args:
        node: The output of a graph node.
        low: The lower bound of the quantization range, per tensor or per channel.
        high: The upper bound.
        levels: The number of quantization levels.

    Returns:
        The output of the new node.
    """
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    return import_openvino().opset13.fake_quantize(node, low, high, low, high, levels).output(0)


@cache
def detect_int8_weight_bits() -> int | None:
    """Detect the weight bit width at which int8 convolutions do not saturate.

    It runs a convolution of maximal values, so the result holds for the kernels that OpenVINO actually selects.

    Returns:
        8 on x86 with VNNI, 7 on x86 without it, and `None` on other architectures.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    openvino, ones = import_openvino(), np.ones((1, 16, 4, 4), np.float32)
    parameter = openvino.opset13.parameter(ones.shape, np.float32)
    (sums,) = CompiledGraph(openvino.Model([_sum_channels(parameter, int8=True)], [parameter])).run([ones])
    return 8 if np.allclose(sums, 16, rtol=0.05) else 7


def _load_converter(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER_MODULE).convert_model


@cache
def _get_core() -> Any:
    return import_openvino().Core()


@cache
def _detect_float_precision() -> str:
    """Return bf16 where it works, otherwise f32. On ARM OpenVINO's default is f16, in which aggregation overflows."""
    openvino = import_openvino()
    if _get_core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.bf16:
        return "f32"
    parameter = openvino.opset13.parameter((1, 16, 4, 4), np.float32)
    pooled = openvino.opset13.avg_pool(_sum_channels(parameter), [2, 2], [0, 0], [0, 0], [2, 2], exclude_pad=True)
    try:
        _get_core().compile_model(openvino.Model([pooled], [parameter]), "CPU")
    except RuntimeError:  # ONEDNN_MAX_CPU_ISA has disabled the kernels, which OpenVINO does not detect.
        return "f32"
    return "bf16"


def _sum_channels(node: Any, int8: bool = False) -> Any:
    # A 1x1 convolution of (1, 16, H, W) whose weights are all 1.
    opset = import_openvino().opset13
    weights = opset.constant(np.ones((16, 16, 1, 1), np.float32))
    if int8:
        node, weights = fake_quantize(node, 0, 1, 256), fake_quantize(weights, -1, 1, 255)
    return opset.convolution(node, weights, [1, 1], [0, 0], [0, 0], [1, 1])


def _get_thread_limit() -> int:
    """Return torch's thread limit, which follows `OMP_NUM_THREADS`. 0 means one thread per core."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or 0)
