"""Fitting a context model to labelled trials. SciPy and torch are imported only when a fit starts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surgseg.context.clock import StepClock
from surgseg.context.features.sequence import FeatureExtractor
from surgseg.context.geometry import masks_to_shapes
from surgseg.context.labels import Codes, GestureSpan, Labels, forward_fill_codes, get_gesture_codes, validate_labels
from surgseg.context.metrics import score_contacts, score_context, score_gestures
from surgseg.context.model import ContextModel
from surgseg.context.tasks import UNKNOWN, Task, get_task


class MeasuredTrial(NamedTuple):
    """A trial's features at each time step, and its labels.

    Attributes:
        names: The feature names.
        frames: The frame number at each time step (steps,).
        values: The features (steps, features).
        labels: The state labels (rows, 1 + states).
        group: The cross-validation group, or empty if the trial is its own group.
        gestures: The gesture labels.
    """

    names: list[str]
    frames: NDArray[np.int64]
    values: NDArray[np.float64]
    labels: Labels
    group: str
    gestures: Sequence[GestureSpan] = ()


def measure_trial(
    task: str | Task,
    masks: Iterable[tuple[int, Mapping[str, ArrayLike]]],
    labels: Labels,
    group: str = "",
    fps: float = 30,
    gestures: Sequence[GestureSpan] = (),
    times: Mapping[int, float] | None = None,
) -> MeasuredTrial:
    """Extract the features of one trial for `fit_context`.

    Args:
        task: A built-in task's name, or a custom `Task`.
        masks: Pairs of a frame number, counted from 1, and that frame's masks (H, W). Six frames per second suffice.
        labels: As returned by `read_labels`.
        group: Trials of one group, such as one surgeon's, are held out together. By default a trial is its own group.
        fps: The frame rate of the frame numbers.
        gestures: As returned by `read_gestures`, for a model that also predicts gestures.
        times: Each frame's timestamp in seconds, by its number. It replaces `fps`, for a variable frame rate.

    Returns:
        The features and labels.

    Raises:
        ValueError: If the labels do not match the task, or have no frames in common with the masks.
    """
    task = get_task(task)
    validate_labels(labels, task)
    clock, extractor = StepClock(), FeatureExtractor()
    frames, rows = [], []
    for frame, frame_masks in masks:
        step_count = clock.advance_to(times[frame] if times else (frame - 1) / fps)
        if step_count == 0:
            continue
        shapes = masks_to_shapes(frame_masks, task.objects)
        for _ in range(step_count):
            frames.append(frame)
            rows.append(extractor.step(shapes))
    if not frames or frames[0] > labels[-1, 0] or frames[-1] < labels[0, 0]:
        raise ValueError("The masks and the labels have no frames in common; check that they are of one trial.")
    values = np.array([list(row.values()) for row in rows])
    return MeasuredTrial(list(rows[0]), np.array(frames), values, labels, group, gestures)


def fit_context(task: str | Task, trials: Sequence[MeasuredTrial], max_folds: int = 8) -> ContextModel:
    """Fit a context model. Leave-one-group-out cross-validation calibrates its confidences and gives its `scores`.

    Args:
        task: A built-in task's name, or a custom `Task`.
        trials: From `measure_trial`, of two or more groups.
        max_folds: With more groups than this, several are held out together.

    Returns:
        An ensemble of the networks of all folds and one network trained on all trials.

    Raises:
        ValueError: If there are fewer than two groups or folds, or a state or the gestures label no time step.
    """
    task = get_task(task)
    folds = _assign_folds(trials, max_folds)
    targets = _collect_targets(task, trials)
    from surgseg.context.cross_validation import fit_predictor  # imports SciPy and torch, which inference does not need

    feature_names = trials[0].names
    result = fit_predictor(task, feature_names, [trial.values for trial in trials], targets, folds)
    scores = {
        f"{prefix}/{name}": score
        for prefix, codes in (("held_out", result.look_ahead_codes), ("held_out/live", result.causal_codes))
        for name, score in _score_predictions(task, trials, codes).items()
    }
    return ContextModel(task, feature_names, scores, result.predictor)


def _assign_folds(trials: Sequence[MeasuredTrial], max_folds: int) -> NDArray[np.intp]:
    groups = [trial.group or f"#{index}" for index, trial in enumerate(trials)]
    if len(set(groups)) < 2:
        raise ValueError(f"Cross-validation needs at least two trials of different groups; got {len(set(groups))}.")
    if max_folds < 2:
        raise ValueError(f"max_folds must be 2 or more; got {max_folds}.")
    _, group_indices = np.unique(groups, return_inverse=True)
    return group_indices % max_folds


def _collect_targets(task: Task, trials: Sequence[MeasuredTrial]) -> list[Codes]:
    # Returns each trial's codes (steps, outputs). The last output is the gesture, if any trial has gestures.
    states, gestures = [], []
    for trial in trials:
        # A prediction applies until the next time step, so its target is the label at the middle of that interval.
        frames_per_step = int(np.median(np.diff(trial.frames, append=trial.frames[-1])))
        target_frames = trial.frames + frames_per_step // 2
        codes = forward_fill_codes(trial.labels, target_frames)
        codes[trial.frames > trial.labels[-1, 0]] = UNKNOWN
        states.append(codes)
        gestures.append(get_gesture_codes(trial.gestures, target_frames))
    for state, column in zip(task.states, np.vstack(states).T, strict=True):
        if (column == UNKNOWN).all():
            raise ValueError(f"No frame with masks has a label for {state}; label it or remove it from the task.")
    if not any(trial.gestures for trial in trials):
        return states
    if (np.concatenate(gestures) == UNKNOWN).all():
        raise ValueError("The masks and the gestures have no frames in common; check that they are of the same trials.")
    return [np.column_stack(pair) for pair in zip(states, gestures, strict=True)]


def _score_predictions(task: Task, trials: Sequence[MeasuredTrial], predictions: Sequence[Codes]) -> dict[str, float]:
    # Scores that the labels do not define are omitted.
    state_pairs, gesture_pairs = [], []
    for trial, codes in zip(trials, predictions, strict=True):
        rows = np.column_stack([trial.frames, codes])
        state_pairs.append((rows[:, : 1 + len(task.states)], trial.labels))
        if trial.gestures:
            frames = np.arange(trial.frames[0], trial.frames[-1] + 1)
            gesture_pairs.append((forward_fill_codes(rows, frames)[:, -1], get_gesture_codes(trial.gestures, frames)))
    state_scores = score_context(state_pairs)
    scores = {"paper": state_scores.paper, "macro": state_scores.macro, "contact_f1": score_contacts(state_pairs, task)}
    scores |= {f"gesture_{name}": score for name, score in score_gestures(gesture_pairs)._asdict().items()}
    return {name: score for name, score in scores.items() if not np.isnan(score)}
