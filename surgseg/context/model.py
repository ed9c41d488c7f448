"""A fitted context model, its `.npz` file, and the estimators that run it."""

import hashlib
import json
import zipfile
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from surgseg import ZOO
from surgseg.compat.context_model import ForestPredictor, ForestRunner
from surgseg.context.decoding import Calibration, ClassDistribution, HysteresisDecoder, SequenceClassifier
from surgseg.context.estimator import CausalEstimator, Observation, StateEstimator
from surgseg.context.explanations import FactTable
from surgseg.context.features.frame import Features
from surgseg.context.features.sequence import FeatureExtractor
from surgseg.context.labels import GESTURES, format_gesture
from surgseg.context.network import EnsembleWeights
from surgseg.context.tasks import Context, Reading, Task
from surgseg.utils.files import write_atomically
from surgseg.zoo import verify_context_model

Arrays = dict[str, NDArray[Any]]
"""The entries of a model file."""


class OutputHead(NamedTuple):
    """The parameters that decode one output, which is a state or the gesture.

    Attributes:
        classes: The output's codes and their frequencies.
        causal_calibration: The calibration without a look-ahead.
        look_ahead_calibration: The calibration with a look-ahead.
        support: Each fact's support for each class (classes, facts). Empty for the gesture.
    """

    classes: ClassDistribution
    causal_calibration: Calibration
    look_ahead_calibration: Calibration
    support: NDArray[np.float64]


@dataclass(frozen=True)
class NetworkPredictor:
    """The parameters of a model of format 3.

    Args:
        weights: The ensemble, in its storage type.
        heads: The task's states in order, then the gesture if the training trials had gestures.
        facts: The facts that explanations can state.
    """

    format_version: ClassVar = 3

    weights: EnsembleWeights
    heads: list[OutputHead]
    facts: FactTable

    @cached_property
    def float32_weights(self) -> EnsembleWeights:
        """The weights for inference, which all estimators of the model share."""
        return self.weights.to_float32()

    def to_arrays(self) -> Arrays:
        """Serialize the parameters.

        Returns:
            The entries of the model file, except `about`.
        """
        arrays = _pack_fields("networks", self.weights) | _pack_fields("facts", self.facts)
        for index, head in enumerate(self.heads):
            arrays |= _pack_fields(index, head.classes)
            arrays[f"{index}.calibration"] = np.array([head.causal_calibration, head.look_ahead_calibration])
            arrays[f"{index}.support"] = head.support
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, state_count: int) -> Self:
        """Deserialize the parameters.

        Args:
            arrays: The entries of the model file.
            state_count: The number of states of the model's task.

        Returns:
            The predictor.
        """
        has_gestures = f"{state_count}.codes" in arrays
        heads = []
        for index in range(state_count + has_gestures):
            causal, look_ahead = map(Calibration._make, arrays[f"{index}.calibration"].tolist())
            classes = _unpack_fields(index, ClassDistribution, arrays)
            heads.append(OutputHead(classes, causal, look_ahead, arrays[f"{index}.support"]))
        weights = _unpack_fields("networks", EnsembleWeights, arrays)
        return cls(weights, heads, _unpack_fields("facts", FactTable, arrays))


@dataclass(frozen=True)
class ContextModel:
    """A context model, as returned by `fit_context`. It is stored as one `.npz` file of plain arrays.

    Attributes:
        task: The task that it was fitted for.
        measurements: The names of its input features.
        scores: The cross-validation scores from fitting.
        predictor: Its parameters.
    """

    task: Task
    measurements: list[str]
    scores: dict[str, float]
    predictor: NetworkPredictor | ForestPredictor

    @classmethod
    def pretrained(cls, task: Task) -> Self:
        """Load the zoo's model for a task, after verifying the SHA-256 on its card.

        Args:
            task: One of the built-in tasks.

        Returns:
            The model.

        Raises:
            ValueError: If the zoo has no model for the task, or the checksum differs.
        """
        directory = ZOO / "context" / task.name
        if not directory.is_dir():
            raise ValueError(f"The zoo has no context model for the task {task.name!r}; fit one with fit_context.")
        return cls.load(verify_context_model(directory))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a model file of format 1, 2 or 3.

        Args:
            path: The `.npz` file.

        Returns:
            The model.

        Raises:
            ValueError: If the file is corrupt, holds a pickle, or has a newer format.
        """
        try:
            with Path(path).open("rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))
            return cls._from_arrays(arrays)
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not an intact context model ({error}).") from error

    def save(self, path: str | Path) -> None:
        """Write the model atomically, creating parent directories as needed.

        Args:
            path: The `.npz` file to create.

        Raises:
            FileExistsError: If `path` exists.
        """
        if Path(path).exists():
            raise FileExistsError(f"{path} exists; name a new file, such as my_context.npz.")
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **self._to_arrays())  # type: ignore[arg-type]

    def fingerprint(self) -> str:
        """Hash the task and every array.

        Returns:
            A hexadecimal SHA-256, which saving and loading preserve.
        """
        digest = hashlib.sha256()
        for name, array in self._to_arrays().items():
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()

    def start(self) -> StateEstimator:
        """Create an estimator for one video.

        Returns:
            An estimator in its initial state.
        """
        if isinstance(self.predictor, ForestPredictor):
            return _ForestEstimator(self.task, self.measurements, self.predictor)
        return _NetworkEstimator(self.task, self.measurements, self.predictor)

    def _to_arrays(self) -> Arrays:
        metadata = {
            "format_version": self.predictor.format_version,
            "task": asdict(self.task),
            "measurements": self.measurements,
            "scores": self.scores,
        }
        return {"about": np.array(json.dumps(metadata))} | self.predictor.to_arrays()

    @classmethod
    def _from_arrays(cls, arrays: Arrays) -> Self:
        metadata = json.loads(str(arrays.pop("about")))
        version = metadata["format_version"]
        if version not in (1, 2, 3):
            raise ValueError(f"its format version is {version}, so upgrade surgseg")
        task, feature_names = Task.from_dict(metadata["task"]), metadata["measurements"]
        predictor: NetworkPredictor | ForestPredictor
        if version == NetworkPredictor.format_version:
            predictor = NetworkPredictor.from_arrays(arrays, len(task.states))
        else:
            predictor = ForestPredictor(arrays, len(task.states), len(feature_names))
        return cls(task, feature_names, metadata["scores"], predictor)


class _NetworkEstimator(StateEstimator):
    """Runs a model of format 3."""

    def __init__(self, task: Task, feature_names: Sequence[str], predictor: NetworkPredictor) -> None:
        self._task, self._feature_names, self._predictor = task, feature_names, predictor
        self._extractor = FeatureExtractor()
        classes = [head.classes for head in predictor.heads]
        self._classifier = SequenceClassifier(task, feature_names, predictor.float32_weights, classes)
        self._pending: deque[tuple[Features, NDArray[np.bool_]]] = deque()

    @override
    def observe(self, observation: Observation) -> None:
        features = self._extractor.step(observation.shapes)
        values = np.array([features[name] for name in self._feature_names])
        self._classifier.observe(values)
        self._pending.append((features, self._predictor.facts.evaluate(values)))

    @override
    def estimate_next(self, look_ahead_steps: int) -> Context:
        features, is_fact_true = self._pending.popleft()
        states = list(self._task.states)
        readings, gesture = {}, None
        for index, prediction in enumerate(self._classifier.predict_next(look_ahead_steps)):
            head = self._predictor.heads[index]
            code = int(head.classes.codes[prediction.class_index])
            calibration = head.look_ahead_calibration if look_ahead_steps else head.causal_calibration
            confidence = calibration.compute_confidence(prediction)
            if index < len(states):
                support = head.support[prediction.class_index] * is_fact_true
                reason = self._predictor.facts.explain(support, features, self._feature_names)
                readings[states[index]] = Reading(code, reason, confidence)
            else:
                gesture = Reading(code, GESTURES.get(format_gesture(code), ""), confidence)
        return Context(self._task, readings, features, gesture_reading=gesture)


class _ForestEstimator(CausalEstimator):
    """Runs a model of format 1 or 2."""

    def __init__(self, task: Task, feature_names: Sequence[str], predictor: ForestPredictor) -> None:
        super().__init__()
        self._task, self._feature_names, self._heads = task, feature_names, predictor.heads
        self._extractor = FeatureExtractor()
        self._runner = ForestRunner(predictor, feature_names)
        self._decoders = [
            HysteresisDecoder(head.frequency, prior_exponent=0.45, switch_ratio=2, next_hop=head.next_hop)
            for head in predictor.heads
        ]

    @override
    def step(self, observation: Observation) -> Context:
        features = self._extractor.step(observation.shapes)
        logits = self._runner.step(np.array([features[name] for name in self._feature_names]))
        readings = {}
        for index, (state, head) in enumerate(zip(self._task.states, self._heads, strict=True)):
            class_index, probability = self._decoders[index].step(logits[index])
            confidence = float(np.interp(probability, *head.calibration))
            readings[state] = Reading(
                int(head.codes[class_index]), self._runner.explain(index, class_index), confidence
            )
        return Context(self._task, readings, features)


def _pack_fields(prefix: int | str, fields: NamedTuple) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in fields._asdict().items()}


def _unpack_fields[Fields: NamedTuple](prefix: int | str, tuple_type: type[Fields], arrays: Arrays) -> Fields:
    return tuple_type._make(arrays[f"{prefix}.{name}"] for name in tuple_type._fields)
