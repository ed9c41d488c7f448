"""Creates a model by name: from an architecture, the zoo, a directory, a checkpoint or the Hugging Face Hub.

Importing this module does not import torch.
"""

from fnmatch import fnmatch
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from surgseg.zoo import list_pretrained, locate_model

if TYPE_CHECKING:
    from surgseg.models import SegmentationModel

__all__ = ["ARCHITECTURES", "create_model", "list_models", "list_pretrained", "load_trained"]

ARCHITECTURES = {
    "deeplabv3plus": "surgseg.models.baselines:DeepLabV3Plus",
    "dinov2": "surgseg.models.dinov2:DINOv2",
    "linknet": "surgseg.models.baselines:LinkNet",
    "nested_unet": "surgseg.models.nested_unet:NestedUNet",
    "nested_unet_lite": "surgseg.models.nested_unet:NestedUNetLite",
    "stcn": "surgseg.models.stcn:STCN",
    "stcn_lite": "surgseg.models.stcn_lite:STCNLite",
    "ternausnet": "surgseg.models.baselines:TernausNet",
    "unet": "surgseg.models.baselines:UNet",
}


def list_models(pattern: str = "*") -> list[str]:
    """List the architectures.

    Args:
        pattern: A shell-style wildcard.

    Returns:
        The sorted names that match.
    """
    return sorted(name for name in ARCHITECTURES if fnmatch(name, pattern))


def create_model(name: str | Path, **options: Any) -> SegmentationModel:
    """Build a model, or load a trained one. No source can run code.

    Args:
        name: An architecture (untrained), a zoo name, a `save_pretrained` directory, a Lightning checkpoint,
            or `hf-hub:owner/repository[@revision]`.
        **options: Arguments of the model's class, which replace the saved ones. Other `classes` give a new head,
            in which a class that keeps its name keeps its weights.

    Returns:
        The model. A trained one is in eval mode.

    Raises:
        FileNotFoundError: If `name` is none of those.
    """
    if isinstance(name, str) and name in ARCHITECTURES:
        return _resolve_class(name)(**options)
    try:
        return load_trained(name, **options)
    except FileNotFoundError as error:
        if Path(name).exists():
            raise
        raise FileNotFoundError(f"{error} Architectures to train: {', '.join(list_models())}.") from None


def load_trained(name: str | Path, **options: Any) -> SegmentationModel:
    """Load a trained model.

    Args:
        name: As for `create_model`, but not an architecture, whose weights would be random.
        **options: Arguments of the model's class, which replace the saved ones.

    Returns:
        The model, in eval mode.
    """
    from surgseg.models.serialization import read_saved_model

    saved = read_saved_model(locate_model(name))
    return _resolve_class(saved.architecture).from_saved(saved, **options)


def _resolve_class(architecture: str) -> type[SegmentationModel]:
    # A registered class, or a user's subclass that is already imported, or else the base in `base/Name`.
    if architecture in ARCHITECTURES:
        return resolve_name(ARCHITECTURES[architecture])

    from surgseg.models import SegmentationModel
    from surgseg.models.introspection import get_architecture_name

    base_name, _, class_name = architecture.rpartition("/")
    base = _resolve_class(base_name) if base_name else SegmentationModel
    for subclass in reversed(_list_subclasses(base)):  # The latest definition wins, as when a notebook cell reruns.
        if get_architecture_name(subclass) == class_name:
            return subclass
    if base_name:
        return base
    raise ValueError(
        f"Unknown architecture {architecture!r}. If it is your own class, import it first; "
        f"or else choose from {', '.join(list_models())}."
    )


def _list_subclasses(base: type[SegmentationModel]) -> list[type[SegmentationModel]]:
    return [subclass for child in base.__subclasses__() for subclass in (child, *_list_subclasses(child))]
