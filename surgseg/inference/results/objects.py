"""`objects.csv`, which samples each object's area, center and tip, and the motion measures computed from it.

Positions and lengths are in frame heights, in the image plane, with the origin at the top left corner.
"""

import csv
import math
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypedDict

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.context.clock import TIME_STEPS_PER_SECOND, StepClock
from surgseg.context.geometry import REFERENCE_HEIGHT, find_jaws, get_inward_direction, mask_to_shape
from surgseg.context.tasks import select_graspers
from surgseg.inference.results.result import Result
from surgseg.inference.results.summary import OBJECTS_FILE, Summary, compute_ood_flags
from surgseg.inference.results.tables import OBJECT_COLUMNS, escape_formula, read_objects
from surgseg.media.arrays import Mask
from surgseg.media.drawing import assign_object_colors

MAX_GAP_SECONDS = 0.6
"""A trajectory is split where its point is not visible for longer than this."""
IDLE_SPEED = 0.03
"""In frame heights per second. A slower point is idle."""
_MISSING_POINT = (math.nan, math.nan)

FloatArray = NDArray[np.float64]


class Trajectory(NamedTuple):
    """One object's samples. A position is NaN where it is not visible, and an area where it was not measured."""

    frames: FloatArray
    times: FloatArray
    areas: FloatArray
    """Fractions of the frame, (N,)."""
    centers: FloatArray
    """(N, 2), as x and y."""
    tips: FloatArray
    """(N, 2), as x and y. Only graspers have tips."""


class Motion(TypedDict):
    """The motion measures of one point. A measure that could not be computed is `None`."""

    path: float | None
    idle_seconds: float | None
    smoothness: float | None
    """The log dimensionless jerk, -ln(T^5 / L^2 * the integral of squared jerk). Higher is smoother."""


class ObjectWriter:
    """Writes `objects.csv`, with one row per object and time step.

    Args:
        directory: The output directory.
        exit_stack: Closes the file.

    Attributes:
        aspect_ratio: The frame's display width divided by its height.
        colors: The overlay color of each object.
    """

    def __init__(self, directory: Path, exit_stack: ExitStack) -> None:
        self.aspect_ratio = 1.0
        self.colors: dict[str, str] = {}
        self._clock = StepClock()
        file = exit_stack.enter_context((directory / OBJECTS_FILE).open("w", encoding="utf-8", newline=""))
        self._csv_writer = csv.writer(file)
        self._csv_writer.writerow(OBJECT_COLUMNS)

    def add(self, result: Result, time: float) -> None:
        """Write a frame's rows if it starts a time step.

        Args:
            result: The frame's result.
            time: Its timestamp in seconds, not less than the previous one.
        """
        if not self._clock.advance_to(time):
            return
        self.colors |= assign_object_colors(result.masks)
        graspers, pixel_aspect = select_graspers(result.masks), result.pixel_aspect
        for name in result.masks:
            mask = np.ascontiguousarray(result.masks[name], bool)
            self.aspect_ratio = pixel_aspect * mask.shape[1] / mask.shape[0]
            area, x, y = _measure_area_and_center(mask)
            tip_x, tip_y = _locate_tip(name, mask) if area and name in graspers else _MISSING_POINT
            coordinates = x * pixel_aspect, y, tip_x * pixel_aspect, tip_y
            cells = ["" if math.isnan(value) else f"{value:.4f}" for value in coordinates]
            self._csv_writer.writerow([result.frame, f"{time:.3f}", escape_formula(name), f"{area:.7f}", *cells])


def read_trajectories(directory: Path, summary: Summary) -> dict[str, Trajectory]:
    """Read `objects.csv`.

    Args:
        directory: A result directory.
        summary: Its summary.

    Returns:
        Each object's trajectory, all over the same frames. Samples are NaN in out-of-distribution frames, and while
        the object is not tracked.
    """
    table = read_objects(directory)
    names = np.array(table.pop("object"), object)
    rows = np.column_stack([table[column] for column in OBJECT_COLUMNS if column != "object"]).astype(float)
    rows[compute_ood_flags(summary, rows[:, 1]), 2:] = math.nan
    frames, first_rows, sample_indices = np.unique(rows[:, 0], return_index=True, return_inverse=True)
    times, trajectories = rows[first_rows, 1], {}
    for name in dict.fromkeys(names):
        samples = np.full((len(frames), 5), math.nan)
        samples[sample_indices[names == name]] = rows[names == name, 2:]
        trajectories[name] = Trajectory(frames, times, samples[:, 0], centers=samples[:, 1:3], tips=samples[:, 3:5])
    return trajectories


def summarize_trajectories(trajectories: dict[str, Trajectory]) -> Summary:
    """Compute each object's visibility, area and path length, and each grasper's motion measures.

    Args:
        trajectories: As returned by `read_trajectories`.

    Returns:
        The summary's `objects` and `motion`.
    """
    objects = {}
    for name, trajectory in trajectories.items():
        areas = trajectory.areas[~np.isnan(trajectory.areas)]
        objects[name] = {
            "in_view": round(float(np.mean(areas > 0)), 3) if len(areas) else None,
            "area": round(float(np.median(areas[areas > 0])), 7) if areas.any() else None,
            "path": measure_motion(trajectory.times, trajectory.centers)["path"],
        }
    graspers = select_graspers(trajectories)
    motion = {name: measure_motion(trajectories[name].times, trajectories[name].tips) for name in graspers}
    return {"objects": objects, "motion": motion}


def measure_motion(times: FloatArray, points: FloatArray) -> Motion:
    """Compute the path length, idle time and smoothness of a point.

    Args:
        times: Increasing timestamps in seconds, (N,).
        points: Positions, (N, 2); NaN where the point is not visible.

    Returns:
        The measures over the segments in which the point is visible.
    """
    segments = resample_visible_segments(times, points)
    if not segments:
        return Motion(path=None, idle_seconds=None, smoothness=None)
    step_seconds = 1 / TIME_STEPS_PER_SECOND
    speeds, jerks = _compute_derivative_norms(segments, order=1), _compute_derivative_norms(segments, order=3)
    duration, path_length = len(speeds) * step_seconds, float(speeds.sum()) * step_seconds
    squared_jerk = float(np.square(jerks).sum()) * step_seconds
    smoothness = -math.log(duration**5 / path_length**2 * squared_jerk) if squared_jerk else None
    return Motion(
        path=round(path_length, 3),
        idle_seconds=round(int(np.sum(speeds < IDLE_SPEED)) * step_seconds, 2),
        smoothness=None if smoothness is None else round(smoothness, 2),
    )


def resample_visible_segments(times: FloatArray, points: FloatArray) -> list[FloatArray]:
    """Split a trajectory at its gaps, remove single-sample outliers, and resample it at the context's rate.

    Args:
        times: Increasing timestamps in seconds, (N,).
        points: Positions, (N, 2); NaN where the point is not visible.

    Returns:
        The points of each segment, (time steps, 2).
    """
    is_visible = ~np.isnan(points[:, 0])
    times, points = times[is_visible], points[is_visible]
    split_indices = 1 + np.flatnonzero(np.diff(times) > MAX_GAP_SECONDS)
    segments = []
    for sample_times, samples in zip(np.split(times, split_indices), np.split(points, split_indices), strict=True):
        step_count = round(np.ptp(sample_times) * TIME_STEPS_PER_SECOND) if len(sample_times) else 0
        if step_count:
            step_times = np.linspace(sample_times[0], sample_times[-1], step_count + 1)
            axes = _apply_median_filter(samples).T
            segments.append(np.column_stack([np.interp(step_times, sample_times, axis) for axis in axes]))
    return segments


def _apply_median_filter(points: FloatArray) -> FloatArray:
    padded = np.pad(points, [(1, 1), (0, 0)], mode="edge")
    return np.median([padded[:-2], points, padded[2:]], axis=0)


def _compute_derivative_norms(segments: list[FloatArray], order: int) -> FloatArray:
    differences = np.concatenate([np.diff(segment, order, axis=0) for segment in segments])
    return np.hypot(*differences.T) * TIME_STEPS_PER_SECOND**order


def _measure_area_and_center(mask: Mask) -> tuple[float, float, float]:
    pixels = mask.view(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)
    if not width:
        return 0, *_MISSING_POINT
    moments = cv2.moments(pixels[top : top + height, left : left + width])
    pixel_count = moments["m00"]
    x, y = left + moments["m10"] / pixel_count, top + moments["m01"] / pixel_count
    return pixel_count / mask.size, x / len(mask), y / len(mask)


def _locate_tip(grasper: str, mask: Mask) -> tuple[float, float]:
    """Return the midpoint of the two jaw ends."""
    shape = mask_to_shape(mask)
    if shape.is_empty:
        return _MISSING_POINT
    x, y = find_jaws(shape, get_inward_direction(grasper)).ends.mean(axis=0) / REFERENCE_HEIGHT
    return x, y
