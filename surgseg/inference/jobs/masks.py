"""Infers context from the stored masks of any segmenter, and fits a context model to them. Imports no torch."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import override

import numpy as np

from surgseg.annotations.dataset import open_masks
from surgseg.context import (
    LOOK_AHEAD,
    TASKS,
    ContextInferencer,
    ContextModel,
    Keypoints,
    KeypointTrack,
    Task,
    fit_context,
    measure_trial,
    read_gestures,
    read_labels,
)
from surgseg.context.label_tables import FrameRate
from surgseg.context.labels import GestureSpan, Labels, restrict_gestures, restrict_labels
from surgseg.context.tasks import get_task, read_task_file
from surgseg.inference.context_stage import add_context, crop_masks
from surgseg.inference.results import Result, read_summary
from surgseg.inference.results.directory import has_unreadable_summary
from surgseg.inference.results.metadata import FrameMetadata, StoredROI, read_metadata
from surgseg.inference.results.summary import SUMMARY_FILE, Summary
from surgseg.media.coco import CocoMasks
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, MaskFolder
from surgseg.media.video import DEFAULT_FPS
from surgseg.ood import OODStatus
from surgseg.trials import Trial

logger = logging.getLogger(__name__)

_MASK_OUTPUTS = frozenset((MASK_DIRECTORY, COCO_DIRECTORY))


def load_task(task: str) -> Task:
    """Look up or read a task.

    Args:
        task: The name of a built-in task, or a YAML or JSON file with `name`, `objects` and `states`.

    Returns:
        The task.

    Raises:
        FileNotFoundError: If `task` has a file extension and does not exist.
    """
    path = Path(task)
    if path.is_file():
        return read_task_file(path)
    if path.suffix:
        raise FileNotFoundError(f"There is no task file {task}; check its path.")
    return get_task(task)


class StoredRun:
    """One video's masks on disk, with the metadata of the run that predicted them if they belong to a result.

    Args:
        path: A result directory, a directory with `<class>/frame_0001.png`, or a COCO file or directory.
        task: The task, whose objects must have masks.
        fps: Overrides the result's timestamps. Masks without a result are at 30 fps by default.
        result_directory: The result that the masks derive from. By default the one that contains `path`, if any.
        check_scene: Whether the run's out-of-distribution frames keep that status.

    Attributes:
        name: The trial's name: that of the result that contains `path`, or else that of `path`.
        times: The timestamp in seconds of each frame that has masks, by frame number.

    Raises:
        FileNotFoundError: If `path` does not exist or is a result without masks, or `result_directory` holds no result.
        ValueError: If the result's summary is unreadable, and `fps` is not given.
    """

    def __init__(
        self,
        path: str | Path,
        task: Task,
        fps: float | None = None,
        result_directory: Path | None = None,
        check_scene: bool = True,
    ) -> None:
        self._path, self._task, self._check_scene = Path(path), task, check_scene
        parent_result = _find_result_directory(self._path, allow_unreadable=bool(fps or result_directory))
        trial_path = parent_result or _make_absolute(self._path)
        self.name = trial_path.stem if trial_path.is_file() else trial_path.name
        self._directory = result_directory or parent_result
        self._summary = (self._directory and read_summary(self._directory)) or {}
        if self._directory and not self._summary:
            raise FileNotFoundError(f"{self._directory} holds no result; pass the directory given as --out to run.")
        self._masks = _open_masks(self._path, task)
        numbers = self._masks.numbers
        self._expected_frame_count = 0 if result_directory else self._summary.get("frames", 0)
        self._metadata = FrameMetadata(times={1: 0})
        if self._directory:
            self._metadata = read_metadata(self._directory, self._summary, numbers)
        if result_directory and isinstance(self._masks, CocoMasks):
            numbers = sorted({*numbers, *self._list_empty_frames(result_directory)})
        self._fps = fps if self._directory else fps or DEFAULT_FPS
        times = [(number - 1) / self._fps for number in numbers] if self._fps else self._metadata.get_times(numbers)
        self.times = dict(zip(numbers, times, strict=True))

    @property
    def frame_rate(self) -> FrameRate:
        """Converts the times in a label table to frame numbers."""
        return self._fps or self._metadata.get_frame_number

    def __iter__(self) -> Iterator[Result]:
        validated_roi = None
        all_properties = self._metadata.get_properties(list(self.times))
        for (number, time), properties in zip(self.times.items(), all_properties, strict=True):
            masks, roi = self._masks[number], properties.roi
            if roi and roi != validated_roi:
                self._check_mask_size(number, masks[self._task.objects[0]].shape, roi)
                validated_roi = roi
            yield Result(
                number,
                time,
                masks,
                context=None,
                model=properties.model,
                doubt=properties.doubt if self._is_applicable(properties.doubt) else "",
                picture=roi.to_roi() if roi else None,
                pixel_aspect=properties.pixel_aspect,
            )

    def infer_context(
        self, inferencer: ContextInferencer, keypoints: KeypointTrack | None = None, look_ahead: float = LOOK_AHEAD
    ) -> Iterator[Result]:
        """Infer the context as the run did.

        Args:
            inferencer: The task and the context method.
            keypoints: Labelled jaw ends and tissue marks, for the rules. Marks replace those that the run detected.
            look_ahead: In seconds.

        Yields:
            One result per frame.

        Raises:
            ValueError: After the last frame, if the run was incomplete or its result has lost the masks of some frames.
        """
        if inferencer.model is None and self._metadata.marks and not (keypoints and keypoints.marks):
            marks = {number: np.array(points) for number, points in self._metadata.marks.items()}
            keypoints = _DetectedKeypoints(keypoints.jaws if keypoints else {}, marks)
        yield from add_context(self, inferencer, look_ahead, keypoints)
        if not self._summary.get("complete", True):
            raise ValueError(f"The masks are from the incomplete result {self._directory}: {self._summary['error']}")
        if len(self.times) < self._expected_frame_count:
            raise ValueError(
                f"The result {self._directory} has masks for {len(self.times)} of its {self._expected_frame_count} "
                "frames; restore the others, or run that video again."
            )

    def describe(self, settings: Mapping[str, object]) -> Summary:
        """Describe the source of a result that is inferred from these masks.

        Args:
            settings: The settings of the inference.

        Returns:
            Entries for `save_results(about=...)`, including those that are inherited from the run.
        """
        if self._summary.get("settings", {}).get("check_scene"):
            settings = {**settings, "check_scene": self._check_scene}
        inherited: Summary = {key: self._summary[key] for key in ("dropped", "damaged_frames") if key in self._summary}
        return {"source": str(self._path), "settings": settings, **inherited}

    def _is_applicable(self, ood_message: str) -> bool:
        # A task mismatch applies neither to the task that was detected nor to a custom task.
        if OODStatus.from_message(ood_message) is not OODStatus.TASK_MISMATCH:
            return self._check_scene
        resolved_message = OODStatus.TASK_MISMATCH.value.format(
            detected_task=self._task.name, expected_task=self._summary.get("task")
        )
        return self._check_scene and self._task.name in TASKS and ood_message != resolved_message

    def _list_empty_frames(self, result_directory: Path) -> list[int]:
        # CVAT's export does not distinguish the frames in which the run detected nothing from unannotated ones.
        path = result_directory / COCO_DIRECTORY
        if not path.is_dir():
            return []
        original = CocoMasks(path, self._task.objects)
        candidates = set(original.numbers).difference(self._masks.numbers)
        empty_frames = []
        for number in candidates:
            with suppress(KeyError):  # the export does not list this frame
                if not any(mask.any() for masks in (self._masks[number], original[number]) for mask in masks.values()):
                    empty_frames.append(number)
        return empty_frames

    def _check_mask_size(self, number: int, size: tuple[int, ...], roi: StoredROI) -> None:
        if size != (roi.frame_height, roi.frame_width):
            raise ValueError(
                f"The masks of frame {number} are {size[1]}x{size[0]}, but the run in {self._directory} cropped frames "
                f"of {roi.frame_width}x{roi.frame_height}; save the masks at that size."
            )


class _DetectedKeypoints(KeypointTrack):
    """Unlike labelled marks, detected ones do not apply to the frames before their first detection."""

    @override
    def get_keypoints(self, frame: int) -> Keypoints:
        keypoints = super().get_keypoints(frame)
        return keypoints if frame >= next(iter(self.marks)) else Keypoints(keypoints.jaws)


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve would use a symbolic link's target)


def _find_result_directory(path: Path, allow_unreadable: bool) -> Path | None:
    # A symbolic link may lead out of a result or into one.
    for candidate in (_make_absolute(path), path.resolve()):
        parents = [parent.parent for parent in (candidate, *candidate.parents) if parent.name in _MASK_OUTPUTS]
        for directory in (candidate, *parents[:1]):
            summary = read_summary(directory)
            if summary and not _MASK_OUTPUTS.isdisjoint(summary["files"]):
                return directory
            if not allow_unreadable and has_unreadable_summary(directory):
                raise ValueError(
                    f"{directory / SUMMARY_FILE} is missing or damaged, so the masks' timestamps are unknown; "
                    "restore it, or pass --fps."
                )
    return None


def _open_masks(path: Path, task: Task) -> MaskFolder | CocoMasks:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; pass a result, a directory of masks or a COCO file.")
    summary = read_summary(path)
    if summary is None:
        return open_masks(path, task.objects)
    outputs = [name for name in (MASK_DIRECTORY, COCO_DIRECTORY) if name in summary["files"] and (path / name).exists()]
    if not outputs and not (path / MASK_DIRECTORY).is_dir():
        raise FileNotFoundError(f"The result {path} has no masks; run its video with --masks or --coco.")
    return open_masks(path / [*outputs, MASK_DIRECTORY][0], task.objects)


def fit_context_model(
    task: Task,
    mask_paths: Sequence[Path],
    labels_directory: Path,
    group_pattern: str | None = None,
    fps: float | None = None,
    gestures_directory: Path | None = None,
    check_scene: bool = True,
) -> ContextModel:
    """Fit a context model to stored masks and labels.

    Args:
        task: The task of the masks and labels.
        mask_paths: One result, mask directory or COCO file per trial, named after the trial.
        labels_directory: Has `<trial>.txt` for each trial.
        group_pattern: A regular expression. Trials in whose names it captures the same text are held out together.
            By default, JIGSAWS trials are grouped by surgeon, and others by name.
        fps: As in `StoredRun`.
        gestures_directory: Has each trial's gestures, also as `<trial>.txt`.
        check_scene: Whether the frames that a run marked as out of distribution count as unlabelled.

    Returns:
        The fitted model.

    Raises:
        ValueError: If a trial's masks or labels are invalid.
    """
    # Feature extraction is slow, so all inputs are opened and validated first.
    runs = [StoredRun(path, task, fps, check_scene=check_scene) for path in mask_paths]
    name_counts = Counter(run.name for run in runs)
    inputs = []
    for path, run in zip(mask_paths, runs, strict=True):
        labels, gestures = _read_trial_labels(run, task, labels_directory, gestures_directory)
        group = _get_group(run.name, group_pattern) or (run.name if name_counts[run.name] > 1 else "")
        inputs.append((path, run, labels, gestures, group))
    trials = []
    for path, run, labels, gestures, group in inputs:
        masks = ((result.frame, crop_masks(result)) for result in run)
        try:
            trials.append(measure_trial(task, masks, labels, group, gestures=gestures, times=run.times))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    return fit_context(task, trials)


def _read_trial_labels(
    run: StoredRun, task: Task, labels_directory: Path, gestures_directory: Path | None
) -> tuple[Labels, list[GestureSpan]]:
    labels = read_labels(_find_label_file(run.name, labels_directory), task, run.frame_rate)
    gestures = []
    if gestures_directory:
        gestures = read_gestures(_find_label_file(run.name, gestures_directory), run.frame_rate)
    frames, is_reliable = np.array(list(run.times)), np.array([not result.doubt for result in run], bool)
    if is_reliable.all():
        return labels, gestures
    if not is_reliable.any():
        raise ValueError(
            f"All frames of the trial {run.name} are out of distribution; "
            "omit it or, if you have checked its masks, pass --no-scene-check."
        )
    logger.warning(
        "%s: %d of %d frames are out of distribution or blank, and count as unlabelled; --no-scene-check uses them.",
        *(run.name, np.sum(~is_reliable), len(frames)),
    )
    return restrict_labels(labels, frames, is_reliable), restrict_gestures(gestures, frames, is_reliable)


def _find_label_file(name: str, directory: Path) -> Path:
    path = directory / f"{name}.txt"
    if not path.is_file() and (trial := _parse_jigsaws_trial(name)):  # JIGSAWS has two naming schemes
        path = trial.find_path(directory, ".txt")
    if not path.is_file():
        raise FileNotFoundError(f"The trial {name} has no labels; put them in {path}.")
    return path


def _get_group(name: str, pattern: str | None) -> str:
    # A trial with an empty group is held out on its own.
    if not pattern:
        trial = _parse_jigsaws_trial(name)
        return str(trial.user) if trial else ""
    try:
        return "".join(str(match) for match in re.findall(pattern, name))
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a valid regular expression ({error}).") from error


def _parse_jigsaws_trial(name: str) -> Trial | None:
    try:
        return Trial.parse(name)
    except ValueError:
        return None
