"""Feature extraction over a sequence of time steps, including the motion features that tell a hold from proximity."""

from collections import deque
from math import isnan, nan
from typing import NamedTuple

import numpy as np
import shapely

from surgseg.context.features.frame import Features, fields_to_features, get_point, measure_frame
from surgseg.context.features.needle import ActiveRingTracker, measure_needle
from surgseg.context.geometry import Points, Shapes, compute_norm
from surgseg.context.tasks import select_graspers

_LAG_SUFFIXES = {1: "", 3: "_in_half_a_second"}
"""For each lag in time steps, the suffix of the features that compare across it."""
_TRACKING_RADIUS = 35
"""An object's outline is tracked within this distance of a grasper's tip."""
_TRACKED_POINT_COUNT = 6
_MAX_DISPLACEMENT = 20
_JITTER_VARIANCE = 4
"""Keeps the co-motion of displacements of a pixel or two near 0."""


class _HistoryEntry(NamedTuple):
    shapes: Shapes
    features: Features


class _DisplacementFeatures(NamedTuple):
    """The displacement of a grasper's centroid."""

    moved_x: float
    moved_y: float
    moved: float


class _CoMotionFeatures(NamedTuple):
    """A comparison of the displacements of a grasper's centroid and another object's."""

    co_motion: float
    """From -1 to 1: near 1 if both are large and equal."""
    slip: float
    """The length of their difference."""


class _TipMotionFeatures(NamedTuple):
    """A comparison of an object's outline points at a grasper's tip with the object's earlier shape."""

    moved_at_tip: float = nan
    """Their mean distance from that shape."""
    slip_at_tip: float = nan
    """The same after subtracting the grasper's displacement."""
    carried: float = nan
    """From -1 if they are static to 1 if they move with the grasper."""


class FeatureExtractor:
    """Extracts the learned models' features from one video. A task gets the features for which it has the objects."""

    def __init__(self) -> None:
        self._history: deque[_HistoryEntry] = deque(maxlen=max(_LAG_SUFFIXES) + 1)
        self._ring_tracker = ActiveRingTracker()

    def step(self, shapes: Shapes) -> Features:
        """Extract the features of the next time step.

        Args:
            shapes: The shape of each of the task's objects.

        Returns:
            The frame, needle, ring and motion features, with the same names in the same order at every time step.
        """
        features = measure_frame(shapes)
        if {"needle", "thread"} <= shapes.keys():
            features |= measure_needle(shapes, features)
        if {"needle", "thread", "ring"} <= shapes.keys():
            features |= self._ring_tracker.step(shapes, features)
        self._history.append(_HistoryEntry(shapes, features))
        return features | self._measure_motion()

    def _measure_motion(self) -> Features:
        shapes, frame_features = self._history[-1]
        graspers = select_graspers(shapes)
        outlines = {name: _sample_outline(shape) for name, shape in shapes.items() if name not in graspers}
        features: Features = {}
        for grasper in graspers:
            displacements = {lag: self._compute_displacement(grasper, lag) for lag in _LAG_SUFFIXES}
            for lag, displacement in displacements.items():
                values = _DisplacementFeatures(displacement[0], displacement[1], compute_norm(displacement))
                features |= fields_to_features(grasper, values, _LAG_SUFFIXES[lag])
            for name in shapes:
                if name != grasper:
                    co_motion = _measure_co_motion(displacements[1], self._compute_displacement(name, lag=1))
                    features |= fields_to_features(f"{grasper}-{name}", co_motion)
            for name, outline in outlines.items():
                tracked_points = _select_tracked_points(outline, get_point(frame_features, f"{grasper}.tip_"))
                for lag, displacement in displacements.items():
                    tip_motion = _measure_tip_motion(tracked_points, self._get_lagged(lag).shapes[name], displacement)
                    features |= fields_to_features(f"{grasper}-{name}", tip_motion, _LAG_SUFFIXES[lag])
        return features

    def _get_lagged(self, lag: int) -> _HistoryEntry:
        return self._history[max(0, len(self._history) - 1 - lag)]

    def _compute_displacement(self, name: str, lag: int) -> Points:
        return get_point(self._history[-1].features, f"{name}.") - get_point(self._get_lagged(lag).features, f"{name}.")


def _sample_outline(shape: shapely.MultiPolygon) -> Points:
    return shapely.get_coordinates(shapely.segmentize(shape, _TRACKING_RADIUS / 3))


def _select_tracked_points(outline: Points, tip: Points) -> Points:
    nearby_points = outline[np.abs(outline - tip).max(axis=1) <= _TRACKING_RADIUS]
    stride = 1 + len(nearby_points) // _TRACKED_POINT_COUNT
    return nearby_points[::stride]


def _measure_co_motion(first: Points, second: Points) -> _CoMotionFeatures:
    co_motion = first @ second / (max(first @ first, second @ second) + _JITTER_VARIANCE)
    return _CoMotionFeatures(float(co_motion), slip=min(compute_norm(first - second), _MAX_DISPLACEMENT))


def _measure_tip_motion(
    points: Points, earlier_shape: shapely.MultiPolygon, grasper_displacement: Points
) -> _TipMotionFeatures:
    if len(points) == 0 or earlier_shape.is_empty or isnan(grasper_displacement[0]):
        return _TipMotionFeatures()
    raw_and_compensated = shapely.points([points, points - grasper_displacement])
    moved, slip = shapely.distance(raw_and_compensated, earlier_shape).sum(axis=1) / len(points)
    carried = (moved - slip) / (moved + slip + 1)
    return _TipMotionFeatures(min(moved, _MAX_DISPLACEMENT), min(slip, _MAX_DISPLACEMENT), carried)
