"""`frames.json`: everything besides the masks that a run's context was inferred from.

It is written with the masks, so that `surgseg context` can reproduce the run's context from them.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat

from surgseg.context import read_labels
from surgseg.context.clock import StepClock
from surgseg.context.geometry import REFERENCE_HEIGHT
from surgseg.context.keypoints import TissueMarkDetector
from surgseg.context.label_tables import FrameRate
from surgseg.context.rules import RULE_TABLES
from surgseg.inference.results.measures import get_model_name
from surgseg.inference.results.result import Result
from surgseg.inference.results.summary import (
    CODES_FILE,
    CONTEXT_FILE,
    METADATA_FILE,
    OBJECTS_FILE,
    OVERLAY_FILE,
    Summary,
    compute_ood_flags,
)
from surgseg.inference.results.tables import read_context, read_objects
from surgseg.media.arrays import RGB
from surgseg.media.roi import ROI, Region
from surgseg.media.video import DEFAULT_FPS, BrokenVideoError, Video
from surgseg.ood import OODStatus
from surgseg.utils.documents import read_document

_MAX_MEGABYTES = 500
_LEGACY_TIME_TOLERANCE = 0.002
"""In seconds. The tables of earlier releases round timestamps to milliseconds."""


@dataclass(frozen=True)
class StoredROI:
    """The region of interest that the model saw, in a frame of the given size."""

    frame_height: int
    frame_width: int
    top: int
    bottom: int
    left: int
    right: int
    stretch: float
    stereo: bool

    def to_roi(self) -> ROI:
        """Return the region without the frame size."""
        return ROI(Region(self.top, self.bottom, self.left, self.right), self.stretch, self.stereo)


@dataclass(frozen=True)
class FrameProperties:
    """The fields of a `Result` that rarely change between frames. `roi` is `None` for the full frame."""

    model: str = ""
    doubt: str = ""
    pixel_aspect: float = 1.0
    roi: StoredROI | None = None


class FrameMetadata(BaseModel):
    """The content of `frames.json`.

    Attributes:
        times: The timestamp in seconds, by frame number. Other frames are interpolated.
        properties: By frame number, the properties from that frame on.
        marks: By frame number, the detected tissue marks from that frame on, as x and y in the frame.
    """

    times: dict[int, FiniteFloat] = Field(min_length=1)
    properties: dict[int, FrameProperties] = Field(default={1: FrameProperties()}, min_length=1)
    marks: dict[int, list[tuple[float, float]]] = {}

    @cached_property
    def _sorted_times(self) -> NDArray[np.float64]:
        # The frame numbers and their timestamps, (2, N).
        return np.array(sorted(self.times.items()), float).T.copy()

    @property
    def fps(self) -> float:
        """The mean rate at which the frame numbers advance."""
        frame_count, duration = self._sorted_times[:, -1] - self._sorted_times[:, 0]
        return float(frame_count / duration) if duration > 0 else DEFAULT_FPS

    def get_times(self, numbers: Sequence[int]) -> list[float]:
        """Look up timestamps.

        Args:
            numbers: Frame numbers.

        Returns:
            The stored timestamps, interpolated between the stored frames and extrapolated at `fps` beyond them.
        """
        stored_numbers, stored_times = self._sorted_times
        excess = np.subtract(numbers, np.clip(numbers, stored_numbers[0], stored_numbers[-1]))
        return list((np.interp(numbers, stored_numbers, stored_times) + excess / self.fps).tolist())

    def get_frame_number(self, time: float) -> float:
        """Invert `get_times`.

        Args:
            time: A timestamp in seconds.

        Returns:
            The fractional frame number.
        """
        numbers, times = self._sorted_times
        return float(np.interp(time, times, numbers) + (time - np.clip(time, times[0], times[-1])) * self.fps)

    def get_properties(self, numbers: Sequence[int]) -> list[FrameProperties]:
        """Look up properties.

        Args:
            numbers: Frame numbers.

        Returns:
            The properties of each frame. A frame before the first stored one gets that one's.
        """
        starts = sorted(self.properties)
        return [self.properties[starts[max(bisect_right(starts, number) - 1, 0)]] for number in numbers]


class MetadataWriter:
    """Collects a run's `FrameMetadata`.

    The tissue marks are the only input that the rules take from the pixels. They are detected whichever context method
    the run uses, on the frames and in the ROI in which the rules detect them.
    """

    def __init__(self) -> None:
        self._metadata = FrameMetadata.model_construct(times={}, properties={}, marks={})
        self._clock = StepClock()
        self._mark_detector = TissueMarkDetector()

    def add(self, result: Result, time: float) -> None:
        """Record the next frame.

        Args:
            result: The frame's result.
            time: Its timestamp in seconds, not less than the previous one.
        """
        self._metadata.times[result.frame] = time
        properties = FrameProperties(result.model, result.doubt, result.pixel_aspect, _store_roi(result))
        _append_if_changed(self._metadata.properties, result.frame, properties)
        rules = RULE_TABLES.get(result.context.task.name) if result.context else None
        if self._clock.advance_to(time) and rules and rules.requires_marks and result.image is not None:
            self._detect_marks(result, result.image)

    def write(self, directory: Path) -> None:
        """Write `frames.json`.

        Args:
            directory: The result directory.
        """
        # The standard library escapes the surrogates in a model's path, which pydantic's encoder rejects.
        (directory / METADATA_FILE).write_text(json.dumps(self._metadata.model_dump()), encoding="utf-8")

    def _detect_marks(self, result: Result, image: RGB) -> None:
        roi = result.picture or ROI(Region(0, image.shape[0], 0, image.shape[1]))
        self._mark_detector.update(roi.crop(image), result.time)
        if (marks := self._mark_detector.marks) is not None:
            roi_marks = marks * roi.region.size[0] / REFERENCE_HEIGHT
            frame_marks = roi_marks / np.array([roi.stretch, 1]) + roi.corner
            _append_if_changed(self._metadata.marks, result.frame, [(x, y) for x, y in frame_marks.tolist()])


def read_metadata(directory: Path, summary: Summary, numbers: Sequence[int]) -> FrameMetadata:
    """Read a result's frame metadata.

    A result without `frames.json`, as from releases up to 0.3.0, has no ROI and no marks. Its timestamps and OOD
    intervals are recovered from its other files.

    Args:
        directory: A result directory.
        summary: Its summary.
        numbers: The sorted frame numbers of its masks.

    Returns:
        The metadata.

    Raises:
        FileNotFoundError: If the run wrote `frames.json` and it is missing.
    """
    path = directory / METADATA_FILE
    if METADATA_FILE in summary["files"]:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing; restore it, or run that video again.")
        return read_document(path, FrameMetadata, "a result's frame metadata", _MAX_MEGABYTES)

    properties = FrameProperties(model=get_model_name(summary))
    metadata = FrameMetadata(times=_recover_times(directory, summary, numbers), properties={numbers[0]: properties})
    reason = re.match(r"In \d+ of \d+ frames (.+), so the results", "".join(summary.get("warnings", ())[:1]))
    ood_properties = replace(properties, doubt=reason[1] if reason else OODStatus.OUT_OF_DISTRIBUTION.value)
    ood_flags = compute_ood_flags(summary, np.array(metadata.get_times(numbers)), _LEGACY_TIME_TOLERANCE)
    for number, is_ood in zip(numbers, ood_flags, strict=True):
        _append_if_changed(metadata.properties, number, ood_properties if is_ood else properties)
    return metadata


def get_frame_rate(video: Video) -> FrameRate:
    """Get the conversion from a video's timestamps to its frame numbers, for a label table.

    Args:
        video: A recording.

    Returns:
        The frame rate of a directory of images. For a file, whose rate may vary, a function that decodes the
        timestamps at its first call.
    """

    @cache
    def decode_metadata() -> FrameMetadata:
        times = {1: 0.0}
        with suppress(BrokenVideoError):  # the run reports it
            for frame in video:
                times[frame.number] = frame.time
        return FrameMetadata(times=times)

    return video.fps if video.images else lambda time: decode_metadata().get_frame_number(time)


def _store_roi(result: Result) -> StoredROI | None:
    if result.picture is None or not result.masks:
        return None
    height, width = np.shape(next(iter(result.masks.values())))
    if result.picture.is_full_frame((height, width)):
        return None
    top, bottom, left, right = map(int, result.picture.region)
    return StoredROI(height, width, top, bottom, left, right, float(result.picture.stretch), result.picture.stereo)


def _append_if_changed[Value](changes: dict[int, Value], frame: int, value: Value) -> None:
    if not changes or next(reversed(changes.values())) != value:
        changes[frame] = value


def _recover_times(directory: Path, summary: Summary, numbers: Sequence[int]) -> dict[int, float]:
    available = {name for name in summary["files"] if (directory / name).is_file()}
    times: dict[int, float] = {}
    for name, read in ((CONTEXT_FILE, read_context), (OBJECTS_FILE, read_objects)):
        if name in available:
            table = read(directory)
            times |= zip(table["frame"], table["time"], strict=True)
    if times and CODES_FILE in available:  # the tables need not have a row for the last frame
        last_frame = int(
            read_labels(directory / CODES_FILE, states=len(summary["measures"]["seconds_in_state"]))[-1, 0]
        )
        times.setdefault(last_frame, min(times.values()) + summary["measures"]["seconds"])
    if len(times) > 1:
        return times
    fps = summary.get("settings", {}).get("fps", DEFAULT_FPS)
    if OVERLAY_FILE in available and 1 < len(numbers) == summary["frames"]:
        fps = (numbers[-1] - numbers[0]) / max(frame.time for frame in Video(directory / OVERLAY_FILE))
    return {1: 0.0, 2: 1 / fps}
