"""Engines, which run a model's stages in torch or, on a CPU, in OpenVINO.

| `backend`  | On a CPU                                                     | On a GPU               |
|------------|--------------------------------------------------------------|------------------------|
| `auto`     | OpenVINO with int8 quantization and keyframe feature reuse   | torch, mixed precision |
| `openvino` | OpenVINO in float32, or bfloat16 where the CPU supports it   |                        |
| `torch`    | torch in float32                                             | torch in float32       |

A saved model whose graphs are in the graph cache starts without importing torch.
"""

from surgseg.inference.backends.engine import Array, Engine, LoadedModel, ModelSpec
from surgseg.inference.backends.factory import Backend, create_engine, get_default_device, load_engine

__all__ = [
    "Array",
    "Backend",
    "Engine",
    "LoadedModel",
    "ModelSpec",
    "create_engine",
    "get_default_device",
    "load_engine",
]
