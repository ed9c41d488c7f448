"""Conversion of logits to temporally stable state predictions with calibrated confidences."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.context.network import EnsembleRunner, EnsembleWeights
from surgseg.context.tasks import Task
from surgseg.context.transforms import (
    FeatureSpace,
    FloatArray,
    HorizontalFlip,
    RunningCentering,
    get_flipped_output_order,
    is_viewpoint_invariant,
)

_MIN_DURATION_STEPS = 2
"""A value lasts at least a third of a second, the shortest duration in the JIGSAWS labels."""


class ClassDistribution(NamedTuple):
    """The codes that one output takes in the training labels. The field names are keys of the model file.

    Attributes:
        codes: The codes (classes,) in ascending order. A class index is an index into this array.
        frequency: The fraction of the labelled time steps that have each code (classes,).
    """

    codes: NDArray[np.int64]
    frequency: NDArray[np.float64]


class StatePrediction(NamedTuple):
    """The prediction for one output at one time step.

    Attributes:
        class_index: An index into the output's codes.
        probability: The uncalibrated probability of that class.
        novelty: The out-of-distribution score of the time step.
    """

    class_index: int
    probability: float
    novelty: float

    @property
    def log_odds(self) -> float:
        """The smoothed logit of `probability`."""
        return math.log((self.probability + 1e-4) / (1 - self.probability + 1e-4))


class Calibration(NamedTuple):
    """Platt scaling with a linear penalty on novelty above `novelty_threshold`. The field order is stored."""

    slope: float = 1.0
    offset: float = 0.0
    novelty_slope: float = 0.0
    novelty_threshold: float = 0.0

    def compute_confidence(self, prediction: StatePrediction) -> float:
        """Calibrate a prediction.

        Args:
            prediction: A prediction for the output that this calibration was fitted to.

        Returns:
            The probability that it is correct.
        """
        excess_novelty = max(prediction.novelty - self.novelty_threshold, 0)
        log_odds = self.slope * prediction.log_odds + self.offset + self.novelty_slope * excess_novelty
        return 0.5 + 0.5 * math.tanh(log_odds / 2)


class HysteresisDecoder:
    """Decodes the logits of one output in one video, with hysteresis and a minimum duration.

    Args:
        frequency: The frequency of each class in the training labels (classes,).
        prior_exponent: Each probability is divided by its class frequency to this power, so that rare classes are
            predicted too.
        switch_ratio: Another class must score this many times as much as the current one to replace it.
        next_hop: If given (classes, classes), a change from class i to class j goes to `next_hop[i, j]` instead.
    """

    def __init__(
        self,
        frequency: NDArray[np.float64],
        prior_exponent: float,
        switch_ratio: float,
        next_hop: NDArray[np.int64] | None = None,
    ) -> None:
        self._next_hop = next_hop
        self._class_weights = frequency**-prior_exponent
        self._switch_ratio = switch_ratio
        self._class_index = 0
        self._duration = 0

    def step(self, logits: FloatArray) -> tuple[int, float]:
        """Decode the next time step.

        Args:
            logits: The output's logits (classes,).

        Returns:
            The selected class index and its probability.
        """
        odds = np.exp(logits - logits.max())
        probabilities = odds / odds.sum()
        scores = probabilities * self._class_weights
        best = int(scores.argmax())
        if self._duration == 0:
            self._class_index = best
        elif self._duration >= _MIN_DURATION_STEPS and scores[best] > self._switch_ratio * scores[self._class_index]:
            self._class_index = best if self._next_hop is None else int(self._next_hop[self._class_index, best])
            self._duration = 0
        self._duration += 1
        return self._class_index, float(probabilities[self._class_index])


class SequenceClassifier:
    """Predicts every output from the features of one video, for inference and cross-validation alike.

    For a viewpoint-invariant task, the logits of the scene and of its mirror image are averaged.

    Args:
        task: The task.
        feature_names: The features, in column order.
        weights: The ensemble, in float32.
        classes: The classes of each output: the task's states, then the gesture if there is one.
    """

    def __init__(
        self, task: Task, feature_names: Sequence[str], weights: EnsembleWeights, classes: Sequence[ClassDistribution]
    ) -> None:
        self._runner = EnsembleRunner(weights)
        self._decoders = [
            HysteresisDecoder(output.frequency, prior_exponent=0.2, switch_ratio=1.3)
            if index < len(task.states)
            else HysteresisDecoder(output.frequency, prior_exponent=0.0, switch_ratio=1.5)
            for index, output in enumerate(classes)
        ]
        boundaries = accumulate((len(output.codes) for output in classes), initial=0)
        self._slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self._centering = None
        self._last_view_slices = self._slices
        if is_viewpoint_invariant(task):
            space = FeatureSpace(feature_names)
            self._centering, self._flip = RunningCentering(space), HorizontalFlip(space)
            self._last_view_slices = [self._slices[index] for index in get_flipped_output_order(len(classes))]

    def observe(self, values: NDArray[np.float64]) -> None:
        """Append a time step.

        Args:
            values: Its features (features,).
        """
        views: list[FloatArray] = [values]
        if self._centering:
            centred = self._centering.step(values)
            views = [centred, self._flip.apply(centred)]
        self._runner.observe(np.array(views, np.float32))

    def predict_next(self, look_ahead_steps: int) -> list[StatePrediction]:
        """Predict the oldest pending time step.

        Args:
            look_ahead_steps: The number of later time steps to use.

        Returns:
            A prediction for each output.
        """
        logits, novelty = self._runner.predict_next(look_ahead_steps)
        return [
            StatePrediction(*decoder.step((logits[0, first] + logits[-1, last]) / 2), novelty)
            for decoder, first, last in zip(self._decoders, self._slices, self._last_view_slices, strict=True)
        ]
