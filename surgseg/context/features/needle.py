"""Features of the needle: its point and eye, and its position relative to the tissue marks and the rings."""

from math import isnan, nan
from typing import NamedTuple

import numpy as np
import shapely

from surgseg.context.features.frame import (
    MISSING_POINT,
    WINDOW_RADIUS,
    Features,
    get_endpoints,
    get_point,
    measure_local_area,
    vector_to_features,
)
from surgseg.context.geometry import Points, Shapes, compute_norm
from surgseg.context.tasks import select_graspers

_MIN_RING_AREA = 40
_EYELET_HEIGHT = 12
"""A ring's mask covers its peg, with the eyelet at the top."""


class _Ring(NamedTuple):
    eyelet: Points
    area: float


def measure_needle(shapes: Shapes, frame_features: Features) -> Features:
    """Measure the needle's point and eye. The eye is the endpoint nearer to the thread.

    Args:
        shapes: The shapes of one frame, including `needle` and `thread`.
        frame_features: The result of `measure_frame` for `shapes`.

    Returns:
        The point's position, the needle's heading, and each grasper tip's distance to the point and the eye.
    """
    point, eye = get_endpoints(frame_features, "needle")
    if _measure_distance(shapes["thread"], point) < _measure_distance(shapes["thread"], eye):
        point, eye = eye, point
    heading = point - eye
    features = {
        "needle.point_x": float(point[0]),
        "needle.point_y": float(point[1]),
        "needle.heading_x": float(heading[0]),
        "needle.heading_y": float(heading[1]),
    }
    for grasper in select_graspers(shapes):
        tip = get_point(frame_features, f"{grasper}.tip_")
        features[f"{grasper}-needle.tip_to_point"] = compute_norm(point - tip)
        features[f"{grasper}-needle.tip_to_eye"] = compute_norm(eye - tip)
    return features


def measure_marks(needle: shapely.MultiPolygon, marks: Points) -> Features:
    """Measure the needle's position relative to the tissue marks.

    Args:
        needle: The needle's shape.
        marks: The entry and exit marks (n, 2).

    Returns:
        `needle-marks.distance`, the distance to the nearest mark, and `needle-marks.side`, the x offset of the
        needle's centroid from the midline between the marks.
    """
    distance = side = nan
    if not needle.is_empty:
        midline_x = (marks[:, 0].min() + marks[:, 0].max()) / 2
        distance = needle.distance(shapely.multipoints(marks))
        side = needle.centroid.x - midline_x
    return {"needle-marks.distance": distance, "needle-marks.side": side}


class ActiveRingTracker:
    """Tracks the active ring in one video: the ring nearest to the needle's last known position."""

    def __init__(self) -> None:
        self._last_needle_centroid = MISSING_POINT

    def step(self, shapes: Shapes, frame_features: Features) -> Features:
        """Measure the ring features at the next time step.

        Args:
            shapes: The shapes of one frame, including `needle`, `thread` and `ring`.
            frame_features: The result of `measure_frame` for `shapes`.

        Returns:
            Features of the active ring, and of the ring nearest to each grasper's tip.
        """
        if not shapes["needle"].is_empty:
            self._last_needle_centroid = get_point(frame_features, "needle.")
        parts = shapely.get_parts(shapes["ring"])
        rings = [_Ring(_find_eyelet(part), part.area) for part in parts if part.area > _MIN_RING_AREA]
        eyelet, area = _find_nearest_ring(rings, self._last_needle_centroid)
        features = {"active_ring.x": float(eyelet[0]), "active_ring.y": float(eyelet[1]), "active_ring.area": area}

        for number, endpoint in enumerate(get_endpoints(frame_features, "needle"), 1):
            features |= vector_to_features(f"active_ring-needle.end{number}_", endpoint - eyelet)
        window_offset = np.array([WINDOW_RADIUS, 0])
        for name in ("needle", "thread"):
            features[f"active_ring-{name}.distance"] = _measure_distance(shapes[name], eyelet)
            features[f"active_ring-{name}.area_left"] = measure_local_area(shapes[name], eyelet - window_offset)
            features[f"active_ring-{name}.area_right"] = measure_local_area(shapes[name], eyelet + window_offset)
        for grasper in select_graspers(shapes):
            tip = get_point(frame_features, f"{grasper}.tip_")
            nearest_ring = _find_nearest_ring(rings, tip)
            features |= vector_to_features(f"active_ring-{grasper}.tip_", tip - eyelet)
            features |= vector_to_features(f"{grasper}-nearest_ring.tip_", nearest_ring.eyelet - tip)
            features[f"{grasper}-nearest_ring.area"] = nearest_ring.area
        return features


def _measure_distance(shape: shapely.MultiPolygon, point: Points) -> float:
    return nan if isnan(point[0]) else float(shapely.distance(shapely.points(point), shape))


def _find_eyelet(ring: shapely.Polygon) -> Points:
    outline = shapely.get_coordinates(ring)
    ys = outline[:, 1]
    return outline[ys < ys.min() + _EYELET_HEIGHT].mean(axis=0)


def _find_nearest_ring(rings: list[_Ring], point: Points) -> _Ring:
    if not rings or isnan(point[0]):
        return _Ring(MISSING_POINT, nan)
    return min(rings, key=lambda ring: compute_norm(ring.eyelet - point))
