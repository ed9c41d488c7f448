"""Reads a result or a study into column-oriented tables."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from surgseg.inference.results import tables
from surgseg.inference.results.directory import list_artifacts
from surgseg.inference.results.measures import build_trial_table
from surgseg.inference.results.study import check_has_trials, read_failures, read_summaries
from surgseg.inference.results.summary import (
    CONTEXT_FILE,
    EVENTS_FILE,
    GESTURES_FILE,
    OBJECTS_FILE,
    Summary,
    read_summary,
)
from surgseg.inference.results.tables import Table
from surgseg.media.arrays import Mask
from surgseg.media.coco import ANNOTATION_FILE, CocoMasks, read_coco
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, MaskFolder


@dataclass(frozen=True, slots=True)
class StoredMask:
    """A cell of `Results.masks`. The pixels stay on disk, because the masks of a study do not fit in memory."""

    masks: MaskFolder | CocoMasks = field(repr=False)
    frame: int
    name: str

    def read(self) -> Mask:
        """Return the mask as a boolean (H, W) array."""
        return self.masks[self.frame][self.name]


class Results:
    """The tables of one or more trials.

    Each table is a dictionary of columns, as `pandas.DataFrame` takes it, and is read on first access. Its first
    column is `trial`, the name of the result directory.

    Args:
        folders: The result directory of each trial.
        summaries: The content of each trial's `summary.json`.
        failures: The error message of each trial whose last run failed.
    """

    def __init__(
        self, folders: dict[str, Path], summaries: dict[str, Summary], failures: dict[str, str] | None = None
    ) -> None:
        self.folders, self.summaries, self.failures = folders, summaries, failures or {}

    @cached_property
    def trials(self) -> Table:
        """One row per trial with its measures, as in `trials.csv`."""
        return build_trial_table(self.summaries, self.failures)

    @cached_property
    def context(self) -> Table:
        """Each state's value, confidence and reason. A row is valid until the next one."""
        return self._concatenate_tables(CONTEXT_FILE, tables.read_context, tables.CONTEXT_COLUMNS)

    @cached_property
    def events(self) -> Table:
        """One row per grasp, release, hand-over and state change of the needle or knot."""
        return self._concatenate_tables(EVENTS_FILE, tables.read_events, tables.EVENT_COLUMNS)

    @cached_property
    def gestures(self) -> Table:
        """Each gesture's first and last frame."""
        return self._concatenate_tables(GESTURES_FILE, tables.read_gesture_table, tables.GESTURE_COLUMNS)

    @cached_property
    def objects(self) -> Table:
        """Each object's area and center, and each grasper's tip, at 6 Hz."""
        return self._concatenate_tables(OBJECTS_FILE, tables.read_objects, tables.OBJECT_COLUMNS)

    @cached_property
    def masks(self) -> Table:
        """One row per frame and object of a run with `--masks` or `--coco`. `mask.read()` loads the pixels."""
        rows = (row for trial in self.folders for row in self._iterate_mask_rows(trial))
        return tables.build_table(rows, ["trial", "frame", "object", "mask"])

    def __repr__(self) -> str:
        return f"Results({', '.join(self.folders)})"

    def _concatenate_tables(self, file_name: str, read: Callable[[Path], Table], columns: Sequence[str]) -> Table:
        # Concatenate the table of each trial that has `file_name`. A column that a trial lacks is filled with NaN.
        trial_tables = {trial: read(path) for trial, path in self.folders.items() if self._has_output(trial, file_name)}
        names = ["trial", *columns, *(name for table in trial_tables.values() for name in table)]
        concatenated: Table = {name: [] for name in names}
        for trial, table in trial_tables.items():
            row_count = len(table[columns[0]])
            table["trial"] = [trial] * row_count
            for name, column in concatenated.items():
                column += table.get(name, [math.nan] * row_count)
        return concatenated

    def _has_output(self, trial: str, name: str) -> bool:
        was_written, path = name in self.summaries[trial]["files"], self.folders[trial] / name
        if was_written and not path.exists():  # skipping the trial would bias the study
            raise FileNotFoundError(f"{path} is missing; restore it, or run that video again.")
        return was_written

    def _iterate_mask_rows(self, trial: str) -> Iterator[dict[str, Any]]:
        directory = self.folders[trial]
        masks: MaskFolder | CocoMasks
        if self._has_output(trial, MASK_DIRECTORY):
            masks = MaskFolder(directory / MASK_DIRECTORY, _list_mask_classes(directory, self.summaries[trial]))
        elif self._has_output(trial, COCO_DIRECTORY):
            path = directory / COCO_DIRECTORY / ANNOTATION_FILE
            masks = CocoMasks(path, read_coco(path).categories)
        else:
            return
        for frame in masks.numbers:
            for name in masks.classes:
                yield {"trial": trial, "frame": frame, "object": name, "mask": StoredMask(masks, frame, name)}


def _list_mask_classes(directory: Path, summary: Summary) -> list[str]:
    # The checksums identify the directories that the run wrote. Releases up to 0.2.0 stored none.
    artifacts = [PurePosixPath(name) for name in summary.get("checksums") or list_artifacts(directory)]
    return [unquote(path.name) for path in artifacts if path.parent.name == MASK_DIRECTORY]


def read_results(folder: str | Path) -> Results:
    """Read the output of a run or of a batch.

    Args:
        folder: A result directory, or a directory with one result per subdirectory.

    Returns:
        The lazily loaded tables.

    Raises:
        FileNotFoundError: If `folder` holds no trial.
    """
    directory = Path(folder)
    if summary := read_summary(directory):
        name = directory.resolve().name
        return Results({name: directory}, {name: summary})
    summaries = read_summaries(directory)
    failures = read_failures(directory, summaries)
    check_has_trials({**summaries, **failures}, directory)
    return Results({name: directory / name for name in summaries}, summaries, failures)
