"""Evaluates predictions against the labels of JIGSAWS trials, aggregated per task."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from surgseg.context import Task, score_context, score_gestures, score_holds
from surgseg.context.labels import CodeSeries, GestureSpan, Labels, get_gesture_codes
from surgseg.context.metrics import score_contacts
from surgseg.context.tasks import HANDS, UNKNOWN
from surgseg.media.arrays import Mask
from surgseg.metrics import IoU

BOOTSTRAP_SAMPLE_COUNT = 2000
BOOTSTRAP_BLOCK_LENGTH = 5
"""Neighbouring labelled frames are correlated, so they are resampled in blocks of this length."""
MAX_FRAMES_PAST_VIDEO = 10
"""JIGSAWS has a row of labels every ten frames, and the last may lie past the video's end."""

Masks = Mapping[str, Mask]


class Prediction(NamedTuple):
    """The predicted context of one trial.

    Args:
        states: A row per frame: its number, then the state codes.
        gestures: The gesture segments.
    """

    states: Labels
    gestures: Sequence[GestureSpan]


class TaskScores:
    """Accumulates the mask, context and gesture metrics of one task's trials.

    Args:
        task: The task, whose objects are the classes to evaluate.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        # Both hold a (predicted, target) pair per trial, by score name prefix.
        self._contexts: dict[str, list[tuple[Labels, Labels]]] = defaultdict(list)
        self._gestures: dict[str, list[tuple[CodeSeries, CodeSeries]]] = defaultdict(list)
        self._iou = IoU(task.objects)
        self._frame_ious: dict[str, list[float]] = defaultdict(list)
        self._is_swapped: list[bool] = []
        self._flicker_pixel_count = 0
        self._mask_pixel_count = 0
        self._recent_frames: deque[tuple[int, Masks]] = deque(maxlen=3)

    def update_masks(self, predicted: Masks, targets: Masks) -> None:
        """Evaluate one labelled frame. A class that a mapping omits is absent.

        Args:
            predicted: A boolean mask (H, W) per class.
            targets: The ground truth, in the same form.
        """
        empty_mask = np.zeros_like(next(iter({**predicted, **targets}.values())))
        predicted = {name: predicted.get(name, empty_mask) for name in self.task.objects}
        targets = {name: targets.get(name, empty_mask) for name in self.task.objects}
        predicted_batch, target_batch = _stack_masks(predicted), _stack_masks(targets).byte()

        self._iou.update(predicted_batch, target_batch)
        frame_iou = IoU(self.task.objects)
        frame_iou.update(predicted_batch, target_batch)
        for name, iou in frame_iou.per_class().items():
            self._frame_ious[name].append(iou)
        self._is_swapped.append(_are_graspers_swapped(predicted, targets))

    def update_flicker(self, frame_number: int, masks: Masks) -> None:
        """Count the pixels that differ from both the previous and the next frame.

        Args:
            frame_number: Only runs of three consecutive numbers are counted.
            masks: A predicted boolean mask (H, W) per class.
        """
        self._recent_frames.append((frame_number, masks))
        if [number for number, _ in self._recent_frames] != [frame_number - 2, frame_number - 1, frame_number]:
            return
        (_, before), (_, middle), (_, after) = self._recent_frames
        for name in masks:
            is_flicker = (middle[name] != before[name]) & (middle[name] != after[name])
            self._flicker_pixel_count += int(np.count_nonzero(is_flicker))
            self._mask_pixel_count += int(np.count_nonzero(middle[name]))

    def update_context(self, predicted: Labels, target: Labels, prefix: str = "") -> None:
        """Add one trial's states.

        Args:
            predicted: A row per frame: its number, then the state codes.
            target: The ground truth, in the same form.
            prefix: Prepended to the names of the resulting scores.
        """
        self._contexts[prefix].append((_pad_complete_trial(predicted, target), target))

    def update_gestures(self, prediction: Prediction, target: Sequence[GestureSpan], prefix: str = "") -> None:
        """Add one trial's gestures, from the prediction's first frame to its last.

        Args:
            prediction: The trial's prediction.
            target: The ground-truth gesture segments.
            prefix: Prepended to the names of the resulting scores.
        """
        frames = np.arange(prediction.states[0, 0], prediction.states[-1, 0] + 1)
        self._gestures[prefix].append(
            (get_gesture_codes(prediction.gestures, frames), get_gesture_codes(target, frames))
        )

    def compute(self) -> dict[str, float]:
        """Compute all scores.

        Returns:
            The scores by name. One that could not be measured is NaN.
        """
        scores = self._compute_mask_scores()
        for prefix, trials in self._contexts.items():
            for name, score in self._compute_context_scores(trials).items():
                if not (prefix and name.startswith("all-zero")):
                    scores[prefix + name] = score
        for prefix, pairs in self._gestures.items():
            if any((predicted != UNKNOWN).any() for predicted, _ in pairs):
                scores |= {f"{prefix}gestures/{name}": score for name, score in score_gestures(pairs)._asdict().items()}
        return scores

    def _compute_mask_scores(self) -> dict[str, float]:
        scores = {}
        if ious := self._iou.per_class():
            scores["iou"] = float(self._iou.compute())
            for name, iou in ious.items():
                scores[f"iou/{name}"] = iou
                scores[f"iou/{name}/low"], scores[f"iou/{name}/high"] = _bootstrap_interval(self._frame_ious[name])
            for name, rate in self._iou.false_positive_rate().items():
                scores[f"false-positives/{name}"] = rate
            scores["swapped"] = float(np.mean(self._is_swapped))
        if self._mask_pixel_count:
            scores["flicker"] = self._flicker_pixel_count / self._mask_pixel_count
        return scores

    def _compute_context_scores(self, trials: Sequence[tuple[Labels, Labels]]) -> dict[str, float]:
        scores = score_context(trials)
        baseline = score_context((_zero_states(predicted), target) for predicted, target in trials)
        holds = score_holds(trials, task=self.task)
        return {
            "paper": scores.paper,
            "macro": scores.macro,
            "all-zero/paper": baseline.paper,
            "all-zero/macro": baseline.macro,
            "contacts/f1": score_contacts(trials, self.task),
            "holds/f1": holds.f1,
            "holds/delay": holds.median_delay,
        }


def format_scores(scores_by_task: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    """Format scores as aligned text.

    Args:
        scores_by_task: For each task, the result of `TaskScores.compute`.

    Yields:
        A line per task and score, with its confidence interval if it has one.
    """
    for task, scores in scores_by_task.items():
        for name, value in scores.items():
            if name.endswith(("/low", "/high")):
                continue
            text = "not measured" if math.isnan(value) else f"{value:.3f}"
            line = f"{task:15} {name:28} {text}"
            if f"{name}/low" in scores:
                line += f"  ({scores[f'{name}/low']:.3f} to {scores[f'{name}/high']:.3f})"
            yield line


def _stack_masks(masks: Masks) -> torch.Tensor:
    """Return a batch (1, classes, H, W)."""
    return torch.from_numpy(np.stack(list(masks.values())))[None]


def _are_graspers_swapped(predicted: Masks, targets: Masks) -> bool:
    left, right = HANDS.values()
    swapped_overlap = (predicted[left] & targets[right]) | (predicted[right] & targets[left])
    correct_overlap = (predicted[left] & targets[left]) | (predicted[right] & targets[right])
    return bool(swapped_overlap.sum() > correct_overlap.sum())


def _pad_complete_trial(predicted: Labels, target: Labels) -> Labels:
    # A complete trial is evaluated over its labels' span, which starts at frame 0 with all states 0.
    frames_past_video = target[-1, 0] - predicted[-1, 0]
    if predicted[0, 0] != 1 or frames_past_video > MAX_FRAMES_PAST_VIDEO:
        return predicted
    rows = [np.zeros_like(predicted[0]), predicted]
    if frames_past_video > 0:
        rows.append(np.append(target[-1, 0], predicted[-1, 1:]))
    return np.vstack(rows)


def _zero_states(predicted: Labels) -> Labels:
    zeros = predicted.copy()
    zeros[:, 1:] = 0
    return zeros


def _bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean, by a moving-block bootstrap."""
    block_count = math.ceil(len(values) / BOOTSTRAP_BLOCK_LENGTH)
    starts = np.random.default_rng(0).integers(len(values), size=(BOOTSTRAP_SAMPLE_COUNT, block_count, 1))
    samples = np.take(values, starts + np.arange(BOOTSTRAP_BLOCK_LENGTH), mode="wrap")
    low, high = np.percentile(samples.mean(axis=(1, 2)), (2.5, 97.5))
    return float(low), float(high)
