"""NumPy inference for an ensemble of small recurrent networks.

In each network, a dense layer and a forward LSTM give the causal logits. With a look-ahead, a second LSTM runs
backward from the newest time step to the one that is predicted.
"""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.context.clock import TIME_STEPS_PER_SECOND
from surgseg.context.transforms import FloatArray

QUANTILE_LEVELS = np.linspace(0.02, 0.98, 7)
_MAX_RANK = 1.6
"""Ranks that are uniform between minus this and this have a standard deviation near 1."""
_TIME_CONSTANTS = (0.4, 1.5, 15.0)
"""Of the exponential moving averages, in seconds."""
INPUTS_PER_FEATURE = 1 + len(_TIME_CONSTANTS)
_NOVELTY_WINDOW_STEPS = 2 * TIME_STEPS_PER_SECOND

LayerWeights = NDArray[np.float16] | FloatArray
"""An affine layer of each network (networks, inputs + 1, outputs). The last row is the bias."""


class EnsembleWeights(NamedTuple):
    """The stacked weights of the networks. The field names are keys of the model file.

    The outputs of an LSTM layer are its gates in torch's order: input, forget, cell, output.

    Attributes:
        quantiles: Each feature's `QUANTILE_LEVELS` in the training data (networks, 7, features).
        dense: The input layer.
        forward_input: The forward LSTM's input weights.
        forward_memory: The forward LSTM's recurrent weights.
        backward_input: The backward LSTM's weights on the embedding: the forward LSTM's output, then the dense layer's.
        backward_memory: The backward LSTM's recurrent weights.
        live: The causal head, from the embedding to a logit for each code of each output in turn.
        ahead: The look-ahead head, on the embedding followed by the backward LSTM's output.
        whitening: Gives the dense layer's output a mean square of 1 on the training data, and far more out of
            distribution.
    """

    quantiles: FloatArray
    dense: LayerWeights
    forward_input: LayerWeights
    forward_memory: LayerWeights
    backward_input: LayerWeights
    backward_memory: LayerWeights
    live: LayerWeights
    ahead: LayerWeights
    whitening: LayerWeights

    @classmethod
    def concatenate(cls, ensembles: Sequence[EnsembleWeights]) -> EnsembleWeights:
        """Combine ensembles.

        Args:
            ensembles: Ensembles with equal layer sizes.

        Returns:
            One ensemble of all their networks.
        """
        return cls._make(np.concatenate(arrays) for arrays in zip(*ensembles, strict=True))

    def to_float32(self) -> EnsembleWeights:
        """Convert the weights from their storage type for inference.

        Returns:
            The weights in float32.
        """
        return EnsembleWeights._make(array.astype(np.float32, copy=False) for array in self)


class InputEncoder:
    """Causally encodes each feature as its rank in the training data, and that rank's change on three time scales.

    Args:
        quantiles: Each feature's `QUANTILE_LEVELS` in the training data (7, ..., features).
    """

    def __init__(self, quantiles: FloatArray) -> None:
        self._bin_starts = quantiles[:-1]
        self._inverse_bin_widths = 1 / (np.diff(quantiles, axis=0) + np.float32(1e-6))
        self._decays = np.exp(-1 / (TIME_STEPS_PER_SECOND * np.array(_TIME_CONSTANTS))).tolist()
        self._means: list[FloatArray | float] = [0.0] * len(_TIME_CONSTANTS)
        self._step_count = 0

    def step(self, values: FloatArray) -> FloatArray:
        """Encode the next time step.

        Args:
            values: Features (..., features). A missing feature gets the rank 0.

        Returns:
            The network's inputs (..., 4 * features).
        """
        bin_fractions = (values - self._bin_starts) * self._inverse_bin_widths
        bin_positions = bin_fractions.clip(0, 1, out=bin_fractions).sum(axis=0)
        ranks = np.where(np.isnan(values), 0, bin_positions * (2 * _MAX_RANK / len(bin_fractions)) - _MAX_RANK)
        self._step_count += 1
        inputs, faster_mean = [ranks], ranks
        for index, decay in enumerate(self._decays):
            rate = (1 - decay) / (1 - decay**self._step_count)  # bias correction for the first time steps
            mean = self._means[index] = (1 - rate) * self._means[index] + rate * ranks
            inputs.append(faster_mean - mean)
            faster_mean = mean
        return np.concatenate(inputs, axis=-1)


class _PendingStep(NamedTuple):
    embedding: FloatArray
    backward_gate_inputs: FloatArray
    novelty: float


class _LSTMState(NamedTuple):
    hidden: FloatArray
    """(networks, views, width), as is `cell`."""
    cell: FloatArray


class EnsembleRunner:
    """Runs an ensemble over one video, on several augmented views at once.

    Args:
        weights: The ensemble, in float32.
    """

    def __init__(self, weights: EnsembleWeights) -> None:
        self._weights = weights
        self._encoder = InputEncoder(weights.quantiles.swapaxes(0, 1)[:, :, None])
        self._state = _create_zero_state(weights.forward_memory)
        self._pending: deque[_PendingStep] = deque()
        self._novelties: deque[float] = deque(maxlen=_NOVELTY_WINDOW_STEPS)

    def observe(self, views: FloatArray) -> None:
        """Append a time step.

        Args:
            views: Its features (views, features).
        """
        weights = self._weights
        dense = np.maximum(_apply_affine(self._encoder.step(views), weights.dense), 0)
        self._state = _step_lstm(_apply_affine(dense, weights.forward_input), weights.forward_memory, self._state)
        embedding = np.concatenate([self._state.hidden, dense], axis=2)
        self._novelties.append(float(np.log(np.square(_apply_affine(dense, weights.whitening)).mean() + 1e-6)))
        novelty = sum(self._novelties) / len(self._novelties)
        self._pending.append(_PendingStep(embedding, _apply_affine(embedding, weights.backward_input), novelty))

    def predict_next(self, look_ahead_steps: int) -> tuple[FloatArray, float]:
        """Predict the oldest pending time step.

        Args:
            look_ahead_steps: The number of later time steps to use.

        Returns:
            The networks' mean logits (views, codes), and the novelty: the log of the squared Mahalanobis distance
            from the training data, averaged over two seconds.
        """
        weights = self._weights
        window = list(islice(self._pending, look_ahead_steps + 1))
        embedding, _, novelty = self._pending.popleft()
        if look_ahead_steps == 0:
            return _apply_affine(embedding, weights.live).mean(axis=0), novelty
        state = _create_zero_state(weights.backward_memory)
        for step in reversed(window):
            state = _step_lstm(step.backward_gate_inputs, weights.backward_memory, state)
        logits = _apply_affine(np.concatenate([embedding, state.hidden], axis=2), weights.ahead)
        return logits.mean(axis=0), novelty


def _apply_affine(inputs: FloatArray, layer: LayerWeights) -> FloatArray:
    return np.asarray(inputs @ layer[:, :-1] + layer[:, -1:])


def _create_zero_state(recurrent_layer: LayerWeights) -> _LSTMState:
    network_count, row_count, _ = recurrent_layer.shape
    zeros = np.zeros((network_count, 1, row_count - 1), np.float32)
    return _LSTMState(zeros, zeros)


def _step_lstm(gate_inputs: FloatArray, recurrent_layer: LayerWeights, state: _LSTMState) -> _LSTMState:
    preactivations = gate_inputs + _apply_affine(state.hidden, recurrent_layer)
    width = state.cell.shape[-1]
    gates = 0.5 + 0.5 * np.tanh(preactivations / 2)  # the sigmoid; unlike exp, tanh cannot overflow
    input_gate, forget_gate, output_gate = gates[..., :width], gates[..., width : 2 * width], gates[..., 3 * width :]
    cell = forget_gate * state.cell + input_gate * np.tanh(preactivations[..., 2 * width : 3 * width])
    return _LSTMState(output_gate * np.tanh(cell), cell)
