"""Segmentation and context inference for robotic surgery video.

Names are imported on first use, so that `surgseg.context` and `surgseg --help` need no torch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surgseg.adaptation import adapt
    from surgseg.evaluation import score_masks
    from surgseg.inference.pipeline import Pipeline
    from surgseg.inference.prompts import Box, Point, read_prompts
    from surgseg.inference.results import read_results
    from surgseg.inference.sam.tracker import SamTracker
    from surgseg.inference.segmenter import Segmenter
    from surgseg.inference.tracker import Tracker
    from surgseg.registry import create_model, list_models, list_pretrained

__version__ = "0.4.0.dev0"
__all__ = [
    "Box",
    "Pipeline",
    "Point",
    "SamTracker",
    "Segmenter",
    "Tracker",
    "adapt",
    "create_model",
    "list_models",
    "list_pretrained",
    "read_prompts",
    "read_results",
    "score_masks",
]

_PACKAGE = Path(__file__).parent
ZOO = _PACKAGE / "zoo" if (_PACKAGE / "zoo").is_dir() else _PACKAGE.parent / "zoo"  # in a wheel, or in a clone

DEFAULT_MODEL = "stcn_lite.jigsaws"
"""The default model when a task is given."""
PROMPT_MODEL = "stcn_lite.endoscopy"
"""The default model when prompts are given without a task."""
SCENE_MODELS: tuple[str, ...] = ("stcn_lite.jigsaws", "deeplabv3plus.instruments")
"""The candidates otherwise: the first for which the video is in distribution, or else the last. None downloads."""

_SUBPACKAGES = (
    *("adaptation", "annotations", "context", "data", "evaluation", "inference", "media"),
    *("metrics", "models", "nets", "ood", "training", "transforms"),
)
_EXPORT_MODULES = {
    "Box": "inference.prompts",
    "Pipeline": "inference.pipeline",
    "Point": "inference.prompts",
    "SamTracker": "inference.sam.tracker",
    "Segmenter": "inference.segmenter",
    "Tracker": "inference.tracker",
    "adapt": "adaptation",
    "create_model": "registry",
    "list_models": "registry",
    "list_pretrained": "registry",
    "read_prompts": "inference.prompts",
    "read_results": "inference.results",
    "score_masks": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"surgseg.{name}")
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"surgseg.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module 'surgseg' has no attribute {name!r}")
