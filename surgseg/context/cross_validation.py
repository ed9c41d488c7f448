"""Trains a network per fold and one on all trials, and calibrates their ensemble on the held-out predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from surgseg.context.clock import LOOK_AHEAD, TIME_STEPS_PER_SECOND
from surgseg.context.decoding import Calibration, ClassDistribution, SequenceClassifier, StatePrediction
from surgseg.context.explanations import FactTable, fit_support, list_facts
from surgseg.context.labels import Codes
from surgseg.context.model import NetworkPredictor, OutputHead
from surgseg.context.network import EnsembleWeights
from surgseg.context.tasks import UNKNOWN, Task
from surgseg.context.training import ClipSampler, LabelledSequence, create_views, train_network
from surgseg.context.transforms import AugmentationRange, FeatureSpace

_TIME_STEPS_PER_UPDATE, _MIN_UPDATES, _MAX_UPDATES = 14, 30, 2000
"""The number of optimizer updates is proportional to the training data's length, within these bounds."""
_LOOK_AHEAD_STEPS = round(LOOK_AHEAD * TIME_STEPS_PER_SECOND)
_OOD_AUGMENTATION = AugmentationRange(zoom=(0.3, 3.5), speed=(1.5, 5), max_rotation=np.pi / 2, max_shift=0)
"""Far beyond the training augmentation, to simulate out-of-distribution input."""
_OOD_COPY_COUNT = 2
_NOVELTY_QUANTILE = 0.9
"""The novelty penalty starts at this quantile of the undistorted time steps."""
_CALIBRATION_PRIOR = np.array([1.0, 0.0, -1.0])
_PRIOR_WEIGHT = 5.0
"""With few errors to learn from, the slope, the offset and the novelty slope stay near the prior."""

PredictionsAndTargets = tuple[Sequence[StatePrediction], NDArray[np.int64]]
"""One output's predictions, and its true class indices (steps,), with -1 for unlabelled."""


class FitResult(NamedTuple):
    """A fitted predictor and its held-out predictions.

    Attributes:
        predictor: The calibrated ensemble.
        causal_codes: Each trial's held-out predictions (steps, outputs) without a look-ahead.
        look_ahead_codes: The same with the default look-ahead.
    """

    predictor: NetworkPredictor
    causal_codes: list[Codes]
    look_ahead_codes: list[Codes]


class _HeldOutTrial(NamedTuple):
    values: NDArray[np.float64]
    """(steps, features)."""
    targets: NDArray[np.int64]
    """(steps, outputs): the true class indices, or -1."""
    weights: EnsembleWeights
    """A network that was not trained on the trial."""


def fit_predictor(
    task: Task,
    feature_names: Sequence[str],
    features: Sequence[NDArray[np.float64]],
    targets: Sequence[Codes],
    folds: NDArray[np.intp],
) -> FitResult:
    """Train and calibrate an ensemble.

    Args:
        task: The task.
        feature_names: The features, in column order.
        features: Each trial's features (steps, features).
        targets: Each trial's codes (steps, outputs), with -1 for unlabelled.
        folds: The fold in which each trial is held out (trials,).

    Returns:
        The predictor and the held-out predictions.
    """
    space = FeatureSpace(feature_names)
    trial_views = [create_views(task, space, *trial) for trial in zip(features, targets, strict=True)]
    all_values = np.vstack([view.values for views in trial_views for view in views])
    all_codes = np.vstack([view.targets for views in trial_views for view in views])
    classes = [_count_classes(column) for column in all_codes.T]

    networks = {}
    for seed, fold in enumerate([*np.unique(folds).tolist(), None]):
        training_views = [views for views, trial_fold in zip(trial_views, folds, strict=True) if trial_fold != fold]
        networks[fold] = _train_fold(task, space, training_views, classes, seed)
    float32_networks = {fold: weights.to_float32() for fold, weights in networks.items()}
    trials = [
        _HeldOutTrial(values, _encode_targets(codes, classes), float32_networks[fold])
        for values, codes, fold in zip(features, targets, folds.tolist(), strict=True)
    ]
    causal, causal_codes = _evaluate_held_out(task, space, trials, classes, look_ahead_steps=0)
    look_ahead, look_ahead_codes = _evaluate_held_out(task, space, trials, classes, _LOOK_AHEAD_STEPS)

    facts = list_facts(task)
    fact_table = FactTable.from_facts(facts, space.names)
    is_true = fact_table.evaluate(all_values)
    supports = [
        fit_support(task, state, facts, is_true, all_codes[:, index]) for index, state in enumerate(task.states)
    ]
    supports += [np.empty(0)] * (len(classes) - len(supports))  # the gesture has no explanation
    heads = [OutputHead(*parts) for parts in zip(classes, causal, look_ahead, supports, strict=True)]
    predictor = NetworkPredictor(EnsembleWeights.concatenate(list(networks.values())), heads, fact_table)
    return FitResult(predictor, causal_codes, look_ahead_codes)


def fit_calibration(clean: PredictionsAndTargets, distorted: PredictionsAndTargets) -> Calibration:
    """Fit the confidence calibration of one output.

    Args:
        clean: Held-out predictions, which determine the slope and the offset.
        distorted: Held-out predictions on distorted copies, which determine the novelty penalty.

    Returns:
        A calibration that never falls with the probability and never rises with the novelty.
    """
    threshold = float(np.quantile([prediction.novelty for prediction in clean[0]], _NOVELTY_QUANTILE))
    weights = _fit_logistic_regression(clean, threshold, _CALIBRATION_PRIOR, free_indices=[0, 1])
    slope, offset, novelty_slope = _fit_logistic_regression(distorted, threshold, weights, free_indices=[2]).tolist()
    return Calibration(max(slope, 0), offset, min(novelty_slope, 0), threshold)


def _count_classes(codes: NDArray[np.int64]) -> ClassDistribution:
    unique_codes, counts = np.unique(codes[codes != UNKNOWN], return_counts=True)
    return ClassDistribution(unique_codes, counts / counts.sum())


def _encode_targets(codes: Codes, classes: Sequence[ClassDistribution]) -> NDArray[np.int64]:
    indices = [np.searchsorted(output.codes, column) for output, column in zip(classes, codes.T, strict=True)]
    return np.where(codes == UNKNOWN, UNKNOWN, np.column_stack(indices))


def _decode_predictions(predictions: list[list[StatePrediction]], classes: Sequence[ClassDistribution]) -> Codes:
    indices = np.array([[prediction.class_index for prediction in step] for step in predictions])
    return np.column_stack([output.codes[column] for output, column in zip(classes, indices.T, strict=True)])


def _train_fold(
    task: Task,
    space: FeatureSpace,
    trial_views: Sequence[list[LabelledSequence]],
    classes: Sequence[ClassDistribution],
    seed: int,
) -> EnsembleWeights:
    sequences = [
        LabelledSequence(view.values, _encode_targets(view.targets, classes)) for views in trial_views for view in views
    ]
    step_count = sum(len(views[0].values) for views in trial_views)
    update_count = int(np.clip(step_count // _TIME_STEPS_PER_UPDATE, _MIN_UPDATES, _MAX_UPDATES))
    class_counts = [len(output.codes) for output in classes]
    return train_network(ClipSampler(task, space, sequences), class_counts, update_count, seed)


def _evaluate_held_out(
    task: Task,
    space: FeatureSpace,
    trials: Sequence[_HeldOutTrial],
    classes: Sequence[ClassDistribution],
    look_ahead_steps: int,
) -> tuple[list[Calibration], list[Codes]]:
    # Returns each output's calibration and each trial's predicted codes.
    def predict_trial(trial: _HeldOutTrial) -> list[list[StatePrediction]]:
        classifier = SequenceClassifier(task, space.names, trial.weights, classes)
        for row in trial.values:
            classifier.observe(row)
        remaining_counts = reversed(range(len(trial.values)))
        return [classifier.predict_next(min(look_ahead_steps, remaining)) for remaining in remaining_counts]

    rng = np.random.default_rng(0)
    distorted_trials = [_distort_trial(trial, space, rng) for trial in trials for _ in range(_OOD_COPY_COUNT)]
    predictions = [predict_trial(trial) for trial in trials]
    distorted_predictions = [predict_trial(trial) for trial in distorted_trials]
    calibrations = [
        fit_calibration(
            clean=_collect_predictions_and_targets(trials, predictions, index),
            distorted=_collect_predictions_and_targets(distorted_trials, distorted_predictions, index),
        )
        for index in range(len(classes))
    ]
    return calibrations, [_decode_predictions(trial_predictions, classes) for trial_predictions in predictions]


def _distort_trial(trial: _HeldOutTrial, space: FeatureSpace, rng: np.random.Generator) -> _HeldOutTrial:
    transform = _OOD_AUGMENTATION.sample(1, rng)
    rows = np.arange(0, len(trial.values) - 0.5, transform.speed.item()).astype(int)
    (values,) = space.augment(trial.values[None, rows].astype(np.float32), transform)
    return _HeldOutTrial(values, trial.targets[rows], trial.weights)


def _collect_predictions_and_targets(
    trials: Sequence[_HeldOutTrial], predictions: Sequence[list[list[StatePrediction]]], output_index: int
) -> PredictionsAndTargets:
    targets = np.concatenate([trial.targets[:, output_index] for trial in trials])
    return [step[output_index] for trial_predictions in predictions for step in trial_predictions], targets


def _fit_logistic_regression(
    samples: PredictionsAndTargets, novelty_threshold: float, prior: NDArray[np.float64], free_indices: list[int]
) -> NDArray[np.float64]:
    # Regresses correctness on (log-odds, 1, excess novelty). Only the weights at `free_indices` depart from `prior`.
    predictions, targets = samples
    inputs = np.array([(item.log_odds, 1, max(item.novelty - novelty_threshold, 0)) for item in predictions])
    signs = np.where(np.array([prediction.class_index for prediction in predictions]) == targets, 1, -1)
    inputs = (inputs * signs[:, None])[targets != UNKNOWN]

    def compute_loss(delta: NDArray[np.float64]) -> float:
        margins = inputs @ prior + inputs[:, free_indices] @ delta
        return float(np.logaddexp(0, -margins).sum() + _PRIOR_WEIGHT * delta @ delta) / max(len(inputs), 1)

    weights = prior.copy()
    weights[free_indices] += minimize(compute_loss, np.zeros(len(free_indices))).x
    return weights
