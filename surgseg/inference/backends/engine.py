"""The interface between predictors and backends. It does not import torch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, FrameScale
from surgseg.ood import FloatArray, OODScorer, create_scorer

if TYPE_CHECKING:
    from surgseg.models import SegmentationModel

Array = Any
"""An engine's native array: a NumPy array, or a tensor on the model's device. Every engine accepts NumPy arrays."""
StageName = Literal[
    "scores", "descriptor", "encode", "interframe_prior", "segment", "memorize", "object_scores", "probabilities"
]
"""The name of a stateless part of a model. `surgseg.inference.backends.torch_engine` defines each."""
_ARRAY_FIELDS = ("ood_statistics", "references")


class MemorySpec(NamedTuple):
    """The attributes of the same names of a `VideoModel`."""

    mask_stride: int
    memory_every: int
    memory_frames: int
    has_prior: bool
    classes_need_prior: bool


@dataclass(frozen=True)
class ModelSpec:
    """The metadata that inference needs in addition to a model's graphs, as plain values and arrays.

    Attributes:
        architecture: The name under which the model's class is saved.
        classes: The class names, in channel order.
        exclusive: Whether a pixel belongs to at most one class.
        scale: The rule that resizes a frame to the working size.
        ood_statistics: A serialized feature bank, or color histograms; see `surgseg.ood.create_scorer`.
        memory: The settings of a memory network, or `None` for an image model.
        references: `keys` (1, tokens, C) and `values` (1, tokens, classes, C), if the model has references.
        averages_mirror: Whether the scores are already averaged over a frame and its horizontal flip.
    """

    architecture: str
    classes: list[str] = field(default_factory=list)
    exclusive: bool = False
    scale: FrameScale = field(default_factory=FrameScale)
    ood_statistics: dict[str, FloatArray] = field(default_factory=dict)
    memory: MemorySpec | None = None
    references: dict[str, FloatArray] = field(default_factory=dict)
    averages_mirror: bool = False

    @classmethod
    def from_model(cls, model: SegmentationModel) -> Self:
        """Read the metadata of a model.

        Args:
            model: An image model or a memory network.

        Returns:
            Its specification.
        """
        from surgseg.models import VideoModel
        from surgseg.models.introspection import get_architecture_name

        memory, references = None, {}
        if isinstance(model, VideoModel):
            memory = MemorySpec(*(getattr(model, name) for name in MemorySpec._fields))
            if model.references.filled:
                keys, values = model.references.keys, model.references.values.transpose(0, 1)
                references = {"keys": keys[None].float().cpu().numpy(), "values": values[None].float().cpu().numpy()}
        return cls(
            architecture=get_architecture_name(type(model)),
            classes=model.classes,
            exclusive=model.exclusive,
            scale=model.frame_scale,
            ood_statistics=model.scenes.get_arrays(),
            memory=memory,
            references=references,
            averages_mirror=model.averages_mirror,
        )

    def save(self, path: Path) -> None:
        """Write the specification.

        Args:
            path: The `.npz` file to write.
        """
        settings = {name: value for name, value in vars(self).items() if name not in _ARRAY_FIELDS}
        arrays = {f"{name}/{key}": array for name in _ARRAY_FIELDS for key, array in getattr(self, name).items()}
        np.savez(path, settings=json.dumps(settings), **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a specification.

        Args:
            path: A file written by `save`.

        Returns:
            The specification.
        """
        with np.load(path) as archive:
            fields = json.loads(str(archive["settings"]))
            for entry in archive.files:
                name, _, key = entry.partition("/")
                if name in _ARRAY_FIELDS:
                    fields.setdefault(name, {})[key] = archive[entry]
        fields["scale"] = FrameScale(*fields["scale"])
        fields["memory"] = MemorySpec(*fields["memory"]) if fields["memory"] else None
        return cls(**fields)


class LoadedModel:
    """The properties of the model behind a predictor.

    Args:
        spec: The model's metadata.
        fingerprint: A hash that identifies its settings and weights.
        allows_threads: Whether a frame may be encoded in one thread while the previous one is finished in another.
    """

    def __init__(self, spec: ModelSpec, fingerprint: str, allows_threads: bool = True) -> None:
        self.spec, self.fingerprint, self.allows_threads = spec, fingerprint, allows_threads

    def create_ood_scorer(self) -> OODScorer | None:
        """Create the scorer for an `OODDetector`.

        Returns:
            The scorer, or `None` if the model has no OOD statistics.
        """
        return None


class Engine(LoadedModel, ABC):
    """A private copy of a model that runs stage by stage. It has no per-video state, so concurrent runs share it."""

    reuses_keyframe_features = False
    """Whether frames that need only a memory network's prior may reuse a keyframe's deep features."""

    @abstractmethod
    def run(self, stage: StageName, *inputs: Array) -> Sequence[Array]:
        """Run one stage of the model.

        Args:
            stage: The stage's name.
            *inputs: The arguments of the stage's `forward`.

        Returns:
            The stage's outputs.
        """

    @abstractmethod
    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        """Concatenate arrays on the engine's device.

        Args:
            arrays: Native or NumPy arrays.
            axis: The axis to concatenate along.

        Returns:
            A native array.
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[np.float32]:
        """Convert an array to NumPy.

        Args:
            array: A native or NumPy array.

        Returns:
            Its values as float32.
        """

    @override
    def create_ood_scorer(self) -> OODScorer | None:
        return create_scorer(self.spec.ood_statistics, self._compute_descriptor, self.spec.scale)

    def _compute_descriptor(self, thumbnail: RGB) -> FloatArray:
        (descriptors,) = self.run("descriptor", thumbnail[None])
        return self.to_numpy(descriptors)[0]
