"""Creation of the engine for a model, a backend and a device."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from surgseg.inference.backends.engine import Engine
from surgseg.inference.backends.openvino_engine import OpenVINOEngine
from surgseg.registry import load_trained
from surgseg.zoo import locate_model

if TYPE_CHECKING:
    import torch

    from surgseg.models import SegmentationModel

Backend = Literal["auto", "openvino", "torch"]
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/dev/kfd", "/dev/dxg")
"""The device files through which torch accesses a GPU on Linux: NVIDIA, Jetson, AMD and WSL."""


def create_engine(model: SegmentationModel | Engine, backend: Backend) -> Engine:
    """Create an engine for a model in memory.

    Args:
        model: The model, which is copied. An engine is returned unchanged.
        backend: `auto`, `openvino` or `torch`.

    Returns:
        An engine on the model's device.

    Raises:
        TypeError: If `model` is not a `SegmentationModel`.
        ValueError: If `backend` is unknown, or does not support the model's device.
    """
    if isinstance(model, Engine):
        return model
    from surgseg.inference.backends.torch_engine import TorchEngine
    from surgseg.models import SegmentationModel
    from surgseg.models.introspection import unwrap_compiled

    _validate_backend(backend)
    if not isinstance(model := unwrap_compiled(model), SegmentationModel):
        raise TypeError(f"model must be a SegmentationModel, as create_model returns; got {model!r}.")
    device_type = model.device.type
    if backend == "openvino" and device_type != "cpu":
        raise ValueError(f"backend='openvino' requires a model on the CPU; got {model.device}. Use backend='auto'.")
    if backend == "torch" or device_type != "cpu":
        return TorchEngine(model.copy_for_inference(), mixed_precision=backend == "auto" and device_type == "cuda")
    return OpenVINOEngine.from_model(model.copy_for_inference(), approximate=backend == "auto")


def load_engine(name: str | Path, backend: Backend, device: str | torch.device | None = None) -> Engine:
    """Create an engine for a saved model.

    Args:
        name: Any name or path that `create_model` loads as a trained model.
        backend: `auto`, `openvino` or `torch`.
        device: The device to run on. By default a GPU if one is available.

    Returns:
        The engine.
    """
    _validate_backend(backend)
    device = device or get_default_device(backend)
    if str(device) == "cpu" and backend != "torch":
        return OpenVINOEngine.from_path(locate_model(name), approximate=backend == "auto")
    return create_engine(load_trained(name).to(device), backend)


def get_default_device(backend: Backend = "auto") -> str:
    """Select the default device. Torch is imported only if the machine may have a CUDA GPU.

    Args:
        backend: The backend that will use the device.

    Returns:
        `cuda` if a CUDA GPU is available and `backend` supports it, otherwise `cpu`.
    """
    if backend == "openvino" or sys.platform == "darwin":
        return "cpu"
    if sys.platform == "linux" and not any(Path(path).exists() for path in GPU_DEVICE_FILES):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _validate_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"Unknown backend {backend!r}; choose from {', '.join(get_args(Backend))}.")
