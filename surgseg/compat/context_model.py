"""Context models of format 1 (a forest per state) and format 2 (the mean of those forests and a GRU)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.compat.context_layers import Float32Array, Forest, GRURunner, GRUWeights, MergedForests

_TIME_STEPS_PER_SECOND = 6
"""The rate at which all models of these formats were fitted."""
_TIME_CONSTANTS = (0.4, 1.5, 5.0, 30.0)
"""Of the exponential moving averages, in seconds."""
_FOREST_INPUT_SUFFIXES = (
    "",
    " (mean of 0.4 s)",
    " (mean of 1.5 s)",
    " (change in 0.4 s)",
    " (change in 1.5 s)",
    " (change in 5 s)",
    " (against its mean of 30 s)",
    " (movement a tick)",
)
"""Each feature gives the forests one input per suffix. Explanations quote these names."""
_GRU_INPUT_SUFFIXES = ("", " (change in 0.4 s)", " (change in 1.5 s)")
_GRU_QUANTILE_COUNT = 9
_MAX_INPUTS_PER_REASON = 3


class ForestHead(NamedTuple):
    """The parameters that decode one state. The field names are keys of the model file.

    Attributes:
        codes: The state's codes in the training labels (classes,), in ascending order.
        frequency: The fraction of the labelled time steps that have each code (classes,).
        next_hop: At [i, j], the next class on the shortest path of observed transitions from class i to class j, or
            i if there is no path (classes, classes).
        calibration: Predicted probabilities, and the held-out accuracy at each (2, points).
    """

    codes: NDArray[np.int64]
    frequency: NDArray[np.float64]
    next_hop: NDArray[np.int64]
    calibration: NDArray[np.float64]


class ForestPredictor:
    """The parameters of a model of format 1 or 2. Format 1 is converted to format 2.

    Args:
        arrays: The entries of the model file, except `about`.
        state_count: The number of states of the model's task.
        feature_count: The number of input features.

    Attributes:
        heads: The decoding parameters of each state.
        forests: The forests of all states.
        gru: The GRU's weights.
    """

    format_version = 2

    def __init__(self, arrays: Mapping[str, NDArray[Any]], state_count: int, feature_count: int) -> None:
        if not any(name.startswith("network.") for name in arrays):
            arrays = _convert_format_1(arrays, state_count, feature_count)
        self._arrays = arrays

        def read_fields(prefix: int | str, fields: Sequence[str]) -> list[NDArray[Any]]:
            return [arrays[f"{prefix}.{field}"] for field in fields]

        self.heads = [ForestHead(*read_fields(index, ForestHead._fields)) for index in range(state_count)]
        forests = [Forest(*read_fields(index, Forest._fields)) for index in range(state_count)]
        self.forests = MergedForests(forests, input_count=len(_FOREST_INPUT_SUFFIXES) * feature_count)
        self.gru = GRUWeights(*read_fields("network", GRUWeights._fields))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Serialize the parameters in format 2.

        Returns:
            The entries of the model file, except `about`.
        """
        return dict(self._arrays)


class ForestRunner:
    """Runs a model of format 1 or 2 causally over one video.

    Args:
        predictor: The model's parameters.
        feature_names: The model's features, in column order.
    """

    def __init__(self, predictor: ForestPredictor, feature_names: Sequence[str]) -> None:
        feature_count = len(feature_names)
        self._forests = predictor.forests
        self._gru = GRURunner(predictor.gru, [len(head.codes) for head in predictor.heads])
        self._input_names = [name + suffix for suffix in _FOREST_INPUT_SUFFIXES for name in feature_names]
        is_gru_input = [suffix in _GRU_INPUT_SUFFIXES for suffix in _FOREST_INPUT_SUFFIXES]
        self._gru_columns = np.flatnonzero(np.repeat(is_gru_input, feature_count))
        self._value_means = _MovingAverages(feature_count, _TIME_CONSTANTS)
        self._last_values = np.full(feature_count, np.nan)
        self._mean_change = np.zeros(feature_count)
        self._bin_starts = predictor.gru.quantiles[:-1]
        self._bin_widths = np.diff(predictor.gru.quantiles, axis=0) + 1e-6
        self._rank_means = _MovingAverages(feature_count, _TIME_CONSTANTS[:2])

    def step(self, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """Advance by one time step.

        Args:
            values: Its features (features,).

        Returns:
            The logits (classes,) of each state.
        """
        self._inputs = self._encode_forest_inputs(values)
        self._paths = self._forests.find_paths(self._inputs)
        gru_logits = self._gru.step(self._encode_gru_inputs(values))
        return [
            (self._forests.compute_logits(paths) + logits) / 2
            for paths, logits in zip(self._paths, gru_logits, strict=True)
        ]

    def explain(self, state_index: int, class_index: int) -> str:
        """List the inputs that contributed most to a class at the last time step.

        Args:
            state_index: The state.
            class_index: An index into that state's codes.

        Returns:
            Up to three input names with their values.
        """
        attributions = self._forests.compute_attributions(self._paths[state_index], class_index)
        attributions[self._gru_columns] += self._gru.compute_attributions(state_index, class_index)
        top_indices = np.argpartition(-attributions, range(_MAX_INPUTS_PER_REASON))[:_MAX_INPUTS_PER_REASON]
        clauses = []
        for index in top_indices[attributions[top_indices] > 0]:
            name, value = self._input_names[index], self._inputs[index]
            clauses.append(f"{name} is not seen" if math.isnan(value) else f"{name} = {value:.1f}")
        return "; ".join(clauses) or "nothing speaks against it"

    def _encode_forest_inputs(self, values: NDArray[np.float64]) -> Float32Array:
        short, medium, long, longest = self._value_means.step(values)
        change = np.abs(values - self._last_values)
        self._mean_change += self._value_means.rates[0] * _replace_nan(change - self._mean_change)
        self._last_values = np.where(np.isnan(values), self._last_values, values)
        differences = [values - short, short - medium, medium - long, short - longest]
        return np.concatenate([values, short, medium, *differences, self._mean_change], dtype=np.float32)

    def _encode_gru_inputs(self, values: NDArray[np.float64]) -> Float32Array:
        bin_positions = ((values - self._bin_starts) / self._bin_widths).clip(0, 1).sum(axis=0)
        ranks = _replace_nan(0.4 * bin_positions - 1.6)  # from -1.6 to 1.6
        short, medium = self._rank_means.step(ranks)
        return np.concatenate([ranks, ranks - short, short - medium], dtype=np.float32)


class _MovingAverages:
    """Exponential moving averages (time constants, features). They skip NaN, so they persist during an occlusion."""

    def __init__(self, feature_count: int, time_constants: Sequence[float]) -> None:
        self.rates = 1 - np.exp(-1 / (_TIME_STEPS_PER_SECOND * np.array(time_constants)))[:, None]
        self._means = np.full((len(time_constants), feature_count), np.nan)

    def step(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        updated = self._means + self.rates * _replace_nan(values - self._means)
        self._means = np.where(np.isnan(self._means), values, updated)
        return self._means


def _replace_nan(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(np.isnan(values), 0, values)  # several times as fast as np.nan_to_num on short arrays


def _convert_format_1(
    arrays: Mapping[str, NDArray[Any]], state_count: int, feature_count: int
) -> dict[str, NDArray[Any]]:
    # The mean of the doubled forest logits and those of an all-zero GRU is exactly the original logits.
    doubled_values = {f"{index}.value": 2 * arrays[f"{index}.value"] for index in range(state_count)}
    class_count = sum(len(arrays[f"{index}.codes"]) for index in range(state_count))
    shapes = {
        "quantiles": (_GRU_QUANTILE_COUNT, feature_count),
        "dense": (1, len(_GRU_INPUT_SUFFIXES) * feature_count + 1),
        "from_dense": (3, 2),
        "from_memory": (3, 2),
        "logits": (class_count, 3),
    }
    zero_gru = {f"network.{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return {**arrays, **doubled_values, **zero_gru}
