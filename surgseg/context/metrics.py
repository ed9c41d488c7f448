"""Metrics of predicted states, hold events and gestures. A metric that the labels do not define is NaN."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from surgseg.context.labels import Codes, CodeSeries, Labels, forward_fill_codes, validate_labels
from surgseg.context.tasks import NOTHING, TASKS, UNKNOWN, Task

_MIN_SEGMENT_IOU = 0.1


class ContextScores(NamedTuple):
    """Frame-wise scores of the states.

    Attributes:
        paper: The micro-averaged Jaccard index of each state, averaged over trials and then over states.
        macro: With the trials pooled, the mean IoU of the codes that occur in a state's labels, averaged over states.
        states: `paper` for each state.
    """

    paper: float
    macro: float
    states: tuple[float, ...]


class HoldScores(NamedTuple):
    """Event-wise scores of grasps and releases.

    Attributes:
        f1: The F1 score of the matched events.
        median_delay: In seconds; negative if the predicted event comes first.
    """

    f1: float
    median_delay: float


class GestureScores(NamedTuple):
    """The usual JIGSAWS gesture metrics, each from 0 to 1 and averaged over trials.

    Attributes:
        accuracy: The fraction of correct frames.
        edit: One minus the Levenshtein distance between the two gesture sequences, divided by the longer length.
        f1_at_10: The segmental F1 score. Segments match if they have the same gesture and an IoU of at least 0.1.
    """

    accuracy: float
    edit: float
    f1_at_10: float


class _HoldEvent(NamedTuple):
    frame: int
    kind: str
    object_code: int


class _Segment(NamedTuple):
    code: int
    start: int
    stop: int


def score_context(trials: Iterable[tuple[Labels, Labels]]) -> ContextScores:
    """Score predicted states frame by frame.

    Only frames that both sequences span count, and of those only the ones whose label is not -1. A prediction of -1 is
    an error.

    Args:
        trials: For each trial, the predicted and the true labels (rows, 1 + states).

    Returns:
        The scores. A score for which no frame counts is NaN.

    Raises:
        ValueError: If `trials` is empty, or a pair differs in its number of states.
    """
    aligned = [_align_labels(predicted, target) for predicted, target in trials]
    if not aligned:
        raise ValueError("trials is empty; pass pairs of predicted and true labels.")
    state_count = aligned[0][1].shape[1]
    micro_scores, macro_scores = [], []
    for index in range(state_count):
        pairs = [_drop_unlabelled(predicted[:, index], target[:, index]) for predicted, target in aligned]
        micro_scores.append(_compute_nanmean(_compute_micro_jaccard(*pair) for pair in pairs))
        pooled_predicted, pooled_target = np.concatenate(pairs, axis=1)
        macro_scores.append(_compute_macro_iou(pooled_predicted, pooled_target))
    return ContextScores(_compute_nanmean(micro_scores), _compute_nanmean(macro_scores), tuple(micro_scores))


def score_holds(
    trials: Iterable[tuple[Labels, Labels]], fps: float = 30, tolerance: float = 1.0, task: Task | None = None
) -> HoldScores:
    """Score grasps and releases, matched one to one by hand and object, nearest first.

    Args:
        trials: For each trial, the predicted and the true labels. Frames count as in `score_context`.
        fps: The frame rate of the frame numbers.
        tolerance: The seconds by which a match may be early or late.
        task: A custom task, whose `hold_states` are scored. By default the labels have the five JIGSAWS states.

    Returns:
        The F1 score and the median delay.
    """
    delays: list[int] = []
    event_count = 0
    for predicted_labels, target_labels in trials:
        predicted, target = _align_labels(predicted_labels, target_labels)
        for index in _get_hold_columns(task, target_labels):
            is_labelled = target[:, index] != UNKNOWN
            predicted_events = _find_hold_events(np.where(is_labelled, predicted[:, index], UNKNOWN))
            target_events = _find_hold_events(target[:, index])
            event_count += len(predicted_events) + len(target_events)
            delays += _match_events(predicted_events, target_events, max_delay=tolerance * fps)
    return HoldScores(
        f1=2 * len(delays) / event_count if event_count else math.nan,
        median_delay=float(np.median(delays)) / fps if delays else math.nan,
    )


def score_contacts(trials: Iterable[tuple[Labels, Labels]], task: Task) -> float:
    """Score the frames in which a hand has contact. A true positive must also name the right object.

    Args:
        trials: For each trial, the predicted and the true labels. Frames count as in `score_context`.
        task: The task, whose states named `*_contact` are scored.

    Returns:
        The F1 score, pooled over hands and trials.
    """
    columns = [index for index, state in enumerate(task.states) if state.endswith("_contact")]
    true_positives = predicted_count = target_count = 0
    for predicted_labels, target_labels in trials:
        predicted, target = _align_labels(predicted_labels, target_labels)
        predicted, target = _drop_unlabelled(predicted[:, columns].ravel(), target[:, columns].ravel())
        true_positives += int(np.sum((predicted == target) & (target > NOTHING)))
        predicted_count += int(np.sum(predicted > NOTHING))
        target_count += int(np.sum(target > NOTHING))
    return 2 * true_positives / (predicted_count + target_count) if target_count else math.nan


def score_gestures(trials: Iterable[tuple[CodeSeries, CodeSeries]]) -> GestureScores:
    """Score predicted gestures. Unlabelled frames do not count, and a prediction of -1 is an error.

    Args:
        trials: For each trial, the predicted and the true gesture codes (frames,).

    Returns:
        The scores, averaged over the trials that have labels.
    """
    scores = []
    for pair in trials:
        predicted, target = _drop_unlabelled(*pair)
        if len(target):
            segments = _find_segments(predicted), _find_segments(target)
            accuracy = np.mean(predicted == target)
            scores.append((accuracy, _compute_edit_score(*segments), _compute_segmental_f1(*segments)))
    return GestureScores(*np.mean(scores, axis=0).tolist()) if scores else GestureScores(math.nan, math.nan, math.nan)


def _align_labels(predicted: Labels, target: Labels) -> tuple[Codes, Codes]:
    # Returns the codes at every frame that both span. The last prediction lasts for the median prediction interval.
    if predicted.shape[1] != target.shape[1]:
        raise ValueError(f"The prediction has {predicted.shape[1] - 1} states, but the labels {target.shape[1] - 1}.")
    intervals = np.diff(np.unique(predicted[:, 0])).tolist()
    frames_per_prediction = int(np.median(intervals)) if intervals else 1
    start = max(predicted[0, 0], target[0, 0])
    stop = min(predicted[-1, 0] + frames_per_prediction, target[-1, 0] + 1)
    frames = np.arange(start, stop)
    return forward_fill_codes(predicted, frames), forward_fill_codes(target, frames)


def _drop_unlabelled(predicted: CodeSeries, target: CodeSeries) -> tuple[CodeSeries, CodeSeries]:
    is_labelled = target != UNKNOWN
    return predicted[is_labelled], target[is_labelled]


def _compute_micro_jaccard(predicted: CodeSeries, target: CodeSeries) -> float:
    if len(target) == 0:
        return math.nan
    accuracy = float(np.mean(predicted == target))
    return accuracy / (2 - accuracy)  # each wrong frame is one false positive and one false negative


def _compute_macro_iou(predicted: CodeSeries, target: CodeSeries) -> float:
    ious = []
    for code in np.unique(target):
        is_predicted, is_target = predicted == code, target == code
        ious.append(np.sum(is_predicted & is_target) / np.sum(is_predicted | is_target))
    return _compute_nanmean(ious)


def _compute_nanmean(values: Iterable[float]) -> float:
    # Unlike np.nanmean, this does not warn if every value is NaN.
    defined_values = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined_values)) if defined_values else math.nan


def _get_hold_columns(task: Task | None, labels: Labels) -> list[int]:
    if task is None:
        task = TASKS["suturing"]  # all three built-in tasks have the same hand states
        if labels.shape[1] != 1 + len(task.states):
            raise ValueError("The labels do not have the five JIGSAWS states; pass their task as task=.")
    else:
        validate_labels(labels, task)
    if not task.hold_states:
        raise ValueError(f"The task {task.name!r} has no hold state to score; name such a state like left_hold.")
    return [list(task.states).index(state) for state in task.hold_states]


def _find_hold_events(codes: CodeSeries) -> list[_HoldEvent]:
    events = []
    for frame in (1 + np.flatnonzero(np.diff(codes))).tolist():
        old_code, new_code = int(codes[frame - 1]), int(codes[frame])
        if UNKNOWN in (old_code, new_code):
            continue
        if old_code != NOTHING:
            events.append(_HoldEvent(frame, "release", old_code))
        if new_code != NOTHING:
            events.append(_HoldEvent(frame, "grasp", new_code))
    return events


def _match_events(predictions: list[_HoldEvent], targets: list[_HoldEvent], max_delay: float) -> list[int]:
    # Returns, for each match, the frames from the true event to the predicted one.
    candidates = [
        (predicted, target)
        for predicted in predictions
        for target in targets
        if (predicted.kind, predicted.object_code) == (target.kind, target.object_code)
        and abs(predicted.frame - target.frame) <= max_delay
    ]
    candidates.sort(key=lambda pair: abs(pair[0].frame - pair[1].frame))
    unmatched_predictions, unmatched_targets = set(predictions), set(targets)
    delays = []
    for predicted, target in candidates:
        if predicted in unmatched_predictions and target in unmatched_targets:
            unmatched_predictions.remove(predicted)
            unmatched_targets.remove(target)
            delays.append(predicted.frame - target.frame)
    return delays


def _find_segments(codes: CodeSeries) -> list[_Segment]:
    boundaries = [0, *(1 + np.flatnonzero(np.diff(codes))).tolist(), len(codes)]
    return [_Segment(int(codes[start]), start, stop) for start, stop in pairwise(boundaries)]


def _compute_edit_score(predictions: Sequence[_Segment], targets: Sequence[_Segment]) -> float:
    distances = list(range(len(targets) + 1))
    for row, predicted in enumerate(predictions, 1):
        previous, distances = distances, [row]
        for column, target in enumerate(targets):
            substitution = previous[column] + (predicted.code != target.code)
            distances.append(min(substitution, previous[column + 1] + 1, distances[-1] + 1))
    return 1 - distances[-1] / max(len(predictions), len(targets))


def _compute_segmental_f1(predictions: Sequence[_Segment], targets: Sequence[_Segment]) -> float:
    # Each prediction is assigned to the target with the highest IoU. A target counts as one true positive at most.
    matched_indices = set()
    for predicted in predictions:
        ious = [_compute_segment_iou(predicted, target) if predicted.code == target.code else 0 for target in targets]
        if max(ious) >= _MIN_SEGMENT_IOU:
            matched_indices.add(int(np.argmax(ious)))
    return 2 * len(matched_indices) / (len(predictions) + len(targets))


def _compute_segment_iou(first: _Segment, second: _Segment) -> float:
    intersection = min(first.stop, second.stop) - max(first.start, second.start)  # negative if they are disjoint
    return intersection / (max(first.stop, second.stop) - min(first.start, second.start))
