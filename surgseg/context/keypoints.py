"""Keypoints for the rules: labelled jaw ends and tissue marks from VIA files, and detection of the tissue marks."""

import json
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from surgseg.context.geometry import Points, resize_to_reference
from surgseg.media.images import parse_frame_number

_MAX_VIA_FILE_BYTES = 50_000_000
_JAW_LABEL_FRAMES = 15
"""Labelled jaw ends remain valid for this many frames."""

_DETECTION_INTERVAL = 1.0
"""In seconds."""
_REDNESS_DECAY = 0.97
"""The fraction of a pixel's accumulated redness that remains after each detection."""
_MIN_REDNESS = 14
_MIN_INCISION_LENGTH = 60
_MIN_MARK_AREA, _MAX_MARK_SIDE = 12, 30
_MIN_MARK_OFFSET, _MAX_MARK_OFFSET = 12, 55
"""The range of a mark's horizontal distance from the incision line."""
_INCISION_END_MARGIN = 20


@dataclass(frozen=True)
class Keypoints:
    """Labelled points that replace the rules' estimates, in the frame's pixel coordinates.

    Args:
        jaws: For a grasper's name, its two jaw ends (2, 2), as x and y.
        marks: The entry and exit marks on the tissue (n, 2).
    """

    jaws: dict[str, Points] = field(default_factory=dict)
    marks: Points | None = None

    def scaled(self, factor: float) -> Keypoints:
        """Scale the points to a resized frame.

        Args:
            factor: The new frame size divided by the old one.

        Returns:
            The scaled keypoints.
        """
        return self.transformed(lambda points: points * factor)

    def transformed(self, transform: Callable[[Points], Points]) -> Keypoints:
        """Apply a coordinate transform to every point.

        Args:
            transform: Maps points (n, 2) to points (n, 2).

        Returns:
            The transformed keypoints.
        """
        jaws = {name: transform(np.asarray(ends)) for name, ends in self.jaws.items()}
        marks = None if self.marks is None else transform(np.asarray(self.marks))
        return Keypoints(jaws, marks)


@dataclass(frozen=True)
class KeypointTrack:
    """The labelled keypoints of one video.

    Args:
        jaws: By frame number, four jaw ends (4, 2), the right grasper's first.
        marks: By frame number, the tissue marks (n, 2).
    """

    jaws: dict[int, Points]
    marks: dict[int, Points]

    @classmethod
    def read(cls, jaws: str | Path | None = None, marks: str | Path | None = None) -> Self:
        """Read VIA files. Frames with another number of points are skipped, as their points cannot be identified.

        Args:
            jaws: A file with four jaw ends per frame, the right grasper's first.
            marks: A file with eight tissue marks per frame.

        Returns:
            The keypoints of both files.
        """
        return cls(
            jaws=_read_via_file(Path(jaws), point_count=4) if jaws else {},
            marks=_read_via_file(Path(marks), point_count=8) if marks else {},
        )

    def get_keypoints(self, frame: int) -> Keypoints:
        """Look up the keypoints that apply to a frame.

        Args:
            frame: The frame number.

        Returns:
            The latest jaw ends if they are under 15 frames old, and the latest marks.
        """
        return Keypoints(self._get_jaws(frame), self._get_marks(frame))

    def _get_jaws(self, frame: int) -> dict[str, Points]:
        for number in range(frame, frame - _JAW_LABEL_FRAMES, -1):
            if number in self.jaws:
                return {"rightgrasper": self.jaws[number][:2], "leftgrasper": self.jaws[number][2:]}
        return {}

    def _get_marks(self, frame: int) -> Points | None:
        if not self.marks:
            return None
        # The pad is static, so the first marks also apply to the frames before them.
        index = max(bisect_right(self._frames_with_marks, frame) - 1, 0)
        return self.marks[self._frames_with_marks[index]]

    @cached_property
    def _frames_with_marks(self) -> list[int]:
        return sorted(self.marks)


class TissueMarkDetector:
    """Detects the entry and exit marks beside the red incision line of the suturing pad in one video.

    The pad is static while the arms occlude it, so its redness is accumulated over time.

    Attributes:
        marks: The most recently detected marks (n, 2) at the reference height, or `None` before the first detection.
    """

    def __init__(self) -> None:
        self.marks: Points | None = None
        self._redness: MatLike | None = None
        self._next_detection_time = -np.inf

    def update(self, image: NDArray[np.uint8], time: float) -> None:
        """Update `marks` from a frame, at most once per second.

        Args:
            image: An RGB frame (H, W, 3).
            time: Its timestamp in seconds.
        """
        if time < self._next_detection_time:
            return
        self._next_detection_time = time + _DETECTION_INTERVAL
        redness = _compute_redness(image)
        if self._redness is not None and self._redness.shape == redness.shape:
            redness = np.maximum(redness, _REDNESS_DECAY * self._redness)
        self._redness = redness
        if (marks := _find_marks(redness)) is not None:
            self.marks = marks


def _read_via_file(path: Path, point_count: int) -> dict[int, Points]:
    if path.stat().st_size > _MAX_VIA_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {_MAX_VIA_FILE_BYTES // 10**6} MB for one video's keypoints.")
    try:
        project = json.loads(path.read_bytes())
        images = project.get("_via_img_metadata", project).values()  # a whole project, or its exported annotations
        entries = [(parse_frame_number(Path(image["filename"])), _parse_points(image["regions"])) for image in images]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a VIA file of points on numbered frames ({error!r}).") from error

    frames: dict[int, Points] = {}
    for number, points in entries:
        if len(points) != point_count:
            continue
        if number in frames and not np.array_equal(frames[number], points):
            raise ValueError(f"{path} has different points on two images of frame {number}; keep one video's frames.")
        frames[number] = points
    if not frames:
        raise ValueError(f"No frame in {path} has exactly {point_count} points; check that it is the right file.")
    return frames


def _parse_points(regions: list[dict[str, Any]]) -> Points:
    shapes = [region["shape_attributes"] for region in regions]
    return np.array([(float(shape["cx"]), float(shape["cy"])) for shape in shapes])


def _compute_redness(image: NDArray[np.uint8]) -> MatLike:
    # Red minus green, at half the reference size. The top-hat filter removes the clamps and the lighting.
    red, green, _ = cv2.split(cv2.pyrDown(resize_to_reference(image)))
    return cv2.morphologyEx(red.astype(np.float32) - green, cv2.MORPH_TOPHAT, np.ones((9, 9), np.uint8))


def _find_marks(redness: MatLike) -> Points | None:
    # The incision line is the tallest thin component near the centre. The marks are small spots on both sides of it.
    _, component_map, stats, centroids = cv2.connectedComponentsWithStats((redness > _MIN_REDNESS).astype(np.uint8))
    # Component 0 is the background. Lengths are doubled to return to the reference size.
    widths = 2 * stats[1:, cv2.CC_STAT_WIDTH]
    heights = 2 * stats[1:, cv2.CC_STAT_HEIGHT]
    areas = 4 * stats[1:, cv2.CC_STAT_AREA]
    is_central = np.abs(centroids[1:, 0] / redness.shape[1] - 0.5) < 0.2
    line_indices = np.flatnonzero((heights > _MIN_INCISION_LENGTH) & (heights > 1.5 * widths) & is_central)
    if len(line_indices) == 0:
        return None
    incision_index = line_indices[heights[line_indices].argmax()]
    line_ys, line_xs = 2 * np.argwhere(component_map == 1 + incision_index).T

    is_spot = (areas >= _MIN_MARK_AREA) & (heights < _MAX_MARK_SIDE) & (widths < _MAX_MARK_SIDE)
    spots = 2 * centroids[1:][is_spot].astype(np.float64)
    xs, ys = spots.T
    x_offsets = xs - np.polyval(np.polyfit(line_ys, line_xs, 1), ys)
    is_in_x_range = (np.abs(x_offsets) > _MIN_MARK_OFFSET) & (np.abs(x_offsets) < _MAX_MARK_OFFSET)
    is_in_y_range = (ys > line_ys.min() - _INCISION_END_MARGIN) & (ys < line_ys.max() + _INCISION_END_MARGIN)
    is_mark = is_in_x_range & is_in_y_range
    has_both_sides = (x_offsets[is_mark] > 0).any() and (x_offsets[is_mark] < 0).any()
    return spots[is_mark] if has_both_sides else None
