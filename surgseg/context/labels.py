"""State and gesture labels in memory, and writers of their JIGSAWS text formats."""

from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.context.tasks import UNKNOWN, Context, Task

Labels = NDArray[np.int64]
"""(rows, 1 + states): a frame number, then each state's code. A row applies until the next."""
Codes = NDArray[np.int64]
"""(frames, states): the codes without frame numbers."""
CodeSeries = NDArray[np.int64]
"""(frames,): the codes of one state, or of the gesture."""

GESTURES = {
    "G1": "reaching for the needle with the right hand",
    "G2": "positioning the needle",
    "G3": "pushing the needle through",
    "G4": "passing the needle from left to right",
    "G5": "moving to the centre with the needle",
    "G6": "pulling the thread with the left hand",
    "G7": "pulling the thread with the right hand",
    "G8": "orienting the needle",
    "G9": "tightening the thread with the right hand's help",
    "G10": "loosening more thread",
    "G11": "dropping the thread and moving to the end points",
    "G12": "reaching for the thread with the left hand",
    "G13": "making a loop around the right hand",
    "G14": "reaching for the thread with the right hand",
    "G15": "pulling the thread with both hands",
}
"""The description of each JIGSAWS gesture, for a right-handed surgeon."""


class GestureSpan(NamedTuple):
    """One occurrence of a gesture.

    Attributes:
        first: The number of its first frame, counted from 1.
        last: The number of its last frame, inclusive.
        gesture: Its name, such as `G3`.
    """

    first: int
    last: int
    gesture: str


def validate_labels(labels: Labels, task: Task) -> None:
    """Check that labels belong to a task.

    Args:
        labels: The labels (rows, 1 + states).
        task: The task.

    Raises:
        ValueError: If the number of states differs, or a code is not one of its state's.
    """
    if labels.shape[1] != 1 + len(task.states):
        raise ValueError(f"The labels have {labels.shape[1] - 1} states, but {task.name} has {len(task.states)}.")
    for (state, codes), column in zip(task.states.items(), labels[:, 1:].T, strict=True):
        if invalid_codes := set(column.tolist()) - set(codes) - {UNKNOWN}:
            raise ValueError(f"The labels give {state} the code {min(invalid_codes)}; its codes are {dict(codes)}.")


def forward_fill_codes(labels: Labels, frames: NDArray[np.int64]) -> Codes:
    """Look up the codes at some frames, extending the last row indefinitely.

    Args:
        labels: The labels (rows, 1 + states).
        frames: Frame numbers (frames,).

    Returns:
        The codes (frames, states), with -1 before the first row.
    """
    rows = np.searchsorted(labels[:, 0], frames, side="right") - 1
    return np.where(rows[:, None] >= 0, labels[rows, 1:], UNKNOWN)


def get_labelled_codes(labels: Labels, frames: NDArray[np.int64]) -> Codes:
    """Look up the codes at some frames, within the labelled range.

    Args:
        labels: The labels (rows, 1 + states).
        frames: Frame numbers (frames,).

    Returns:
        The codes (frames, states), with -1 before the first row and after the last.
    """
    return np.where(frames[:, None] <= labels[-1, 0], forward_fill_codes(labels, frames), UNKNOWN)


def restrict_labels(labels: Labels, frames: NDArray[np.int64], is_valid: NDArray[np.bool_]) -> Labels:
    """Mark some frames as unlabelled.

    Args:
        labels: The labels (rows, 1 + states).
        frames: Increasing frame numbers (frames,).
        is_valid: Whether the labels apply from each of `frames` until the next (frames,).

    Returns:
        Labels of the same range, with -1 where they do not apply.
    """
    rows = np.union1d(labels[:, 0], frames[(labels[0, 0] <= frames) & (frames <= labels[-1, 0])])
    is_invalid = forward_fill_codes(np.column_stack([frames, is_valid]), rows) == 0
    return np.column_stack([rows, np.where(is_invalid, UNKNOWN, forward_fill_codes(labels, rows))])


def restrict_gestures(
    spans: Iterable[GestureSpan], frames: NDArray[np.int64], is_valid: NDArray[np.bool_]
) -> list[GestureSpan]:
    """Remove some frames from gestures.

    Args:
        spans: The gestures, in order.
        frames: Increasing frame numbers (frames,).
        is_valid: Whether the gestures apply from each of `frames` until the next (frames,).

    Returns:
        The parts of the gestures that apply.
    """
    parts = []
    for first, last, gesture in spans:
        rows = restrict_labels(np.array([[first, 0], [last + 1, UNKNOWN]]), frames, is_valid)
        changes = rows[np.diff(rows[:, 1], prepend=UNKNOWN) != 0, 0].tolist()
        parts += [GestureSpan(start, stop - 1, gesture) for start, stop in batched(changes, 2, strict=True)]
    return parts


def format_label_row(frame: int, codes: Iterable[int]) -> str:
    """Format one row of a label file.

    Args:
        frame: The frame number.
        codes: Each state's code.

    Returns:
        `frame S1 S2 S3 S4 S5` and a newline.
    """
    return " ".join(str(number) for number in (frame, *codes)) + "\n"


def write_labels(path: str | Path, labels: Iterable[Sequence[int]]) -> None:
    """Write state labels in the authors' text format.

    Args:
        path: The file to write.
        labels: Rows of a frame number followed by each state's code.
    """
    Path(path).write_text("".join(format_label_row(row[0], row[1:]) for row in labels), encoding="utf-8")


def format_gesture(code: int) -> str:
    """Convert a gesture's code to its name.

    Args:
        code: A code such as 3.

    Returns:
        A name such as `G3`.
    """
    return f"G{code}"


def get_gesture_name(context: Context | None) -> str | None:
    """Get the gesture of a context.

    Args:
        context: A frame's context, if it has one.

    Returns:
        A name such as `G3`, or `None` if the gesture is unknown.
    """
    return format_gesture(context.gesture_reading.code) if context and context.gesture_reading else None


def get_gesture_codes(spans: Iterable[GestureSpan], frames: NDArray[np.int64]) -> CodeSeries:
    """Look up the gesture at some frames.

    Args:
        spans: The gestures of one trial.
        frames: Frame numbers (frames,).

    Returns:
        The codes (frames,): 3 for `G3`, and -1 outside the spans.
    """
    codes = np.full(len(frames), UNKNOWN)
    for first, last, gesture in spans:
        codes[(first <= frames) & (frames <= last)] = int(gesture[1:])
    return codes


def write_gestures(path: str | Path, spans: Iterable[GestureSpan]) -> None:
    """Write gestures as a JIGSAWS transcription, in rows of `first last G3`.

    Args:
        path: The file to write.
        spans: The gestures, in order.
    """
    Path(path).write_text("".join(f"{first} {last} {gesture}\n" for first, last, gesture in spans), encoding="utf-8")
