"""The engine that runs a model's stages in OpenVINO.

A graph is cached under a hash of the computation that it performs, so a modified model never shares a graph with the
original. Computing that hash requires torch. For a saved model, an index maps its files to the same hashes, so
that a later start does not import torch.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from inspect import isfunction
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np
from numpy.typing import NDArray

from surgseg.inference.backends.engine import Array, Engine, ModelSpec, StageName
from surgseg.inference.backends.graph_cache import load_entry, store_entry
from surgseg.inference.backends.openvino_runtime import CompiledGraph, detect_int8_weight_bits, read_graph, write_graph
from surgseg.registry import load_trained
from surgseg.utils.files import compute_checksum
from surgseg.zoo import CARD_FILE, Card

if TYPE_CHECKING:
    from surgseg.models import SegmentationModel

type _Shapes = tuple[tuple[int, ...], ...]

_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("surgseg", "torch", "torchvision", "torchmetrics", "timm", "segmentation_models_pytorch", "huggingface_hub"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "typing_extensions"),
    "transformers",  # It adds a method to `nn.Module` when SAM is created.
}
_SPEC_FILE, _HASH_FILE = "spec.npz", "hash.txt"
_TRACING_LOCK = Lock()  # `torch.export` is not thread-safe, and temporarily replaces the model's parameters.


class OpenVINOEngine(Engine):
    """Converts a stage at its first use, and again for each new frame size or object count.

    Args:
        spec: The model's metadata.
        fingerprint: The hash of its settings and weights.
        load_model: Returns a private copy of the model. It is called at most once, at the first cache miss.
        approximate: Whether to use int8, if the model is calibrated, and to reuse keyframe features.
        source_hash: The hash of the files from which the model is loaded, or `None` for a model in memory.
    """

    def __init__(
        self,
        spec: ModelSpec,
        fingerprint: str,
        load_model: Callable[[], SegmentationModel],
        approximate: bool,
        source_hash: str | None = None,
    ) -> None:
        super().__init__(spec, fingerprint)
        self.reuses_keyframe_features = approximate
        self._load_model, self._source_hash = load_model, source_hash
        self._weight_bits = detect_int8_weight_bits() if approximate else None
        self._graphs: dict[tuple[StageName, _Shapes], CompiledGraph] = {}

    @classmethod
    def from_model(cls, model: SegmentationModel, approximate: bool) -> Self:
        """Create an engine for a model in memory.

        Args:
            model: A private copy of the model, on the CPU and in eval mode.
            approximate: Whether to use int8 and to reuse keyframe features.

        Returns:
            The engine.
        """
        model = model.float()
        return cls(ModelSpec.from_model(model), model.compute_fingerprint(), lambda: model, approximate)

    @classmethod
    def from_path(cls, path: Path, approximate: bool) -> OpenVINOEngine:
        """Create an engine for a saved model, which is loaded only on a cache miss.

        Args:
            path: A model directory or a checkpoint.
            approximate: Whether to use int8 and to reuse keyframe features.

        Returns:
            The engine.
        """
        source_hash = _hash_model_files(path)

        def read_engine(directory: Path) -> OpenVINOEngine:
            spec, fingerprint = ModelSpec.load(directory / _SPEC_FILE), _read_hash(directory)
            return cls(spec, fingerprint, partial(_reload_model, path, fingerprint), approximate, source_hash)

        if engine := load_entry("graph_index", source_hash, read_engine):
            return engine
        engine = cls.from_model(load_trained(path).copy_for_inference(), approximate)
        if not _has_custom_code(engine.model) and _hash_model_files(path) == source_hash:
            engine._source_hash = source_hash
            store_entry("graph_index", source_hash, engine._write_metadata)
        return engine

    @cached_property
    def model(self) -> SegmentationModel:
        """The engine's private copy of the model. Accessing it imports torch."""
        return self._load_model()

    @override
    def run(self, stage: StageName, *inputs: Array) -> Sequence[NDArray[np.float32]]:
        shapes = tuple(array.shape for array in inputs)
        if stage == "segment":  # One graph serves a memory of any token count.
            key, keys, values, *others = shapes
            shapes = (key, (1, -1, *keys[2:]), (1, -1, *values[2:]), *others)
        if (stage, shapes) not in self._graphs:
            self._graphs[stage, shapes] = CompiledGraph(self._load_or_convert_graph(stage, inputs, shapes))
        return self._graphs[stage, shapes].run(inputs)

    @override
    def concatenate(self, arrays: Sequence[Array], axis: int) -> NDArray[np.float32]:
        return np.concatenate(arrays, axis)

    @override
    def to_numpy(self, array: Array) -> NDArray[np.float32]:
        return array

    def _load_or_convert_graph(self, stage: StageName, inputs: Sequence[Array], shapes: _Shapes) -> Any:
        weight_bits = None if stage == "descriptor" else self._weight_bits  # The feature bank is in floating point.
        signature = (self.fingerprint, stage, shapes, weight_bits)  # The fingerprint covers the int8 ranges.
        index_key = (self._source_hash, signature)
        stage_hash = load_entry("graph_index", index_key, _read_hash) if self._source_hash else None
        if stage_hash and (graph := load_entry("graphs", (stage_hash, signature), read_graph)):
            return graph
        with _TRACING_LOCK:
            from surgseg.inference.backends.conversion import convert_stage, hash_stage

            stage_hash = hash_stage(self.model, stage, inputs)
            if (graph := load_entry("graphs", (stage_hash, signature), read_graph)) is None:
                graph = convert_stage(self.model, stage, inputs, shapes, weight_bits)
                store_entry("graphs", (stage_hash, signature), partial(write_graph, graph))
                # A deserialized graph rounds differently, so the first run also uses the stored one.
                graph = load_entry("graphs", (stage_hash, signature), read_graph) or graph
        if self._source_hash and not _has_custom_code(self.model):
            store_entry("graph_index", index_key, partial(_write_hash, stage_hash))
        return graph

    def _write_metadata(self, directory: Path) -> None:
        self.spec.save(directory / _SPEC_FILE)
        _write_hash(self.fingerprint, directory)


def _read_hash(directory: Path) -> str:
    return (directory / _HASH_FILE).read_text(encoding="ascii")


def _write_hash(digest: str, directory: Path) -> None:
    (directory / _HASH_FILE).write_text(digest, encoding="ascii")


def _has_custom_code(model: SegmentationModel) -> bool:
    # A user's subclass, or a method patched onto a library class, can change while the model's files do not.
    classes = {base for module in model.modules() for base in type(module).__mro__}
    methods = (member for cls in classes for member in vars(cls).values() if isfunction(member))
    module_names = {cls.__module__ for cls in classes} | {method.__globals__.get("__name__", "") for method in methods}
    return any(name.partition(".")[0] not in _LIBRARY_PACKAGES for name in module_names)


def _hash_model_files(path: Path) -> str:
    if path.is_dir():
        Card.read(path).verify_weights(path)  # The card holds the weights' checksum.
        return compute_checksum(path / CARD_FILE)
    return compute_checksum(path)


def _reload_model(path: Path, fingerprint: str) -> SegmentationModel:
    model = load_trained(path).copy_for_inference().float()
    if model.compute_fingerprint() != fingerprint:
        raise ValueError(f"The model in {path} has changed since this run began; start the run again.")
    return model
