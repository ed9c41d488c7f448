"""Single-frame features of each object, each grasper's jaws, and each pair of objects."""

from collections.abc import Mapping
from itertools import combinations
from math import isnan, nan
from typing import NamedTuple

import numpy as np
import shapely

from surgseg.context.geometry import Points, Shapes, compute_centroid, compute_norm, find_jaws, get_inward_direction
from surgseg.context.tasks import select_graspers

Features = dict[str, float]
"""Feature values by name."""
MISSING_POINT = np.full(2, np.nan)
WINDOW_RADIUS = 22
"""Half the side of the square window in which `measure_local_area` measures."""
_TOUCH_DISTANCE = 4


# The field names of these tuples are parts of feature names. The defaults apply to objects that are not visible.
class _ObjectFeatures(NamedTuple):
    area: float = 0
    parts: float = 0
    largest_part: float = nan
    """As a fraction of the area."""
    holes: float = nan
    hole_area: float = nan
    perimeter: float = nan
    solidity: float = nan
    """The area divided by that of the convex hull."""
    x: float = nan
    y: float = nan
    left: float = nan
    top: float = nan
    right: float = nan
    bottom: float = nan
    span: float = nan
    """The distance between the endpoints, which are the two points farthest apart."""
    end1_x: float = nan
    end1_y: float = nan
    end2_x: float = nan
    end2_y: float = nan
    slope: float = nan
    """The angle of the line between the endpoints, from -90 to 90 degrees."""


class _JawFeatures(NamedTuple):
    opening: float = nan
    """The distance between the jaw ends. The tip is their midpoint."""
    notch_depth: float = nan
    notch_angle: float = nan
    tip_x: float = nan
    tip_y: float = nan
    reach_x: float = nan
    """The vector from the grasper's centroid to its tip."""
    reach_y: float = nan
    tip_area: float = nan


class _PairFeatures(NamedTuple):
    distance: float = nan
    overlap: float = nan
    dx: float = nan
    """The vector from the first object's centroid to the second's."""
    dy: float = nan


class _TipFeatures(NamedTuple):
    area_at_tip: float = nan
    tip_to_end: float = nan
    """The distance from the grasper's tip to the object's nearer endpoint."""
    parts_touched: float = nan


def measure_frame(shapes: Shapes, jaw_ends: Mapping[str, Points] | None = None) -> Features:
    """Measure the features of one frame.

    Args:
        shapes: The shape of each object.
        jaw_ends: For a grasper's name, labelled jaw ends (2, 2) that replace the estimate.

    Returns:
        `needle.area`, `leftgrasper.opening`, `leftgrasper-needle.distance` and so on. The names and their order
        depend only on the keys of `shapes`.
    """
    jaw_ends = jaw_ends or {}
    visible = {name: shape for name, shape in shapes.items() if not shape.is_empty}
    graspers = select_graspers(shapes)
    other_objects = [name for name in shapes if name not in graspers]
    features: Features = {}

    for name in shapes:
        features |= fields_to_features(name, _measure_object(visible[name]) if name in visible else _ObjectFeatures())
    for name in graspers:
        jaws = _JawFeatures()
        if name in visible:
            jaws = _measure_jaws(name, visible[name], get_point(features, f"{name}."), jaw_ends.get(name))
        features |= fields_to_features(name, jaws)
    for first, second in combinations(shapes, 2):
        pair = _PairFeatures()
        if first in visible and second in visible:
            centroid_offset = get_point(features, f"{second}.") - get_point(features, f"{first}.")
            pair = _measure_pair(visible[first], visible[second], centroid_offset)
        features |= fields_to_features(f"{first}-{second}", pair)
    tips = {grasper: get_point(features, f"{grasper}.tip_") for grasper in graspers}
    for grasper, tip in tips.items():
        for name in other_objects:
            nearest_point, at_tip = MISSING_POINT, _TipFeatures()
            if grasper in visible and name in visible:
                nearest_point = shapely.get_coordinates(shapely.shortest_line(shapely.points(tip), visible[name]))[1]
                at_tip = _measure_at_tip(visible[grasper], tip, visible[name], get_endpoints(features, name))
            features |= vector_to_features(f"{grasper}-{name}.tip_", nearest_point - tip)
            features |= fields_to_features(f"{grasper}-{name}", at_tip)
    for first, second in combinations(graspers, 2):
        features |= vector_to_features(f"{first}-{second}.tip_", tips[second] - tips[first])
    return features


def fields_to_features(subject: str, values: NamedTuple, suffix: str = "") -> Features:
    """Convert a named tuple to features.

    Args:
        subject: An object's name, or two names joined by a hyphen.
        values: The measured values.
        suffix: Appended to each name.

    Returns:
        Each field as `<subject>.<field><suffix>`.
    """
    return {f"{subject}.{field}{suffix}": float(value) for field, value in zip(values._fields, values, strict=True)}


def vector_to_features(prefix: str, vector: Points) -> Features:
    """Convert a vector to features.

    Args:
        prefix: Prepended to each name.
        vector: A vector (2,).

    Returns:
        `<prefix>distance`, `<prefix>dx` and `<prefix>dy`.
    """
    dx, dy = vector.tolist()
    return {f"{prefix}distance": compute_norm(vector), f"{prefix}dx": dx, f"{prefix}dy": dy}


def get_point(features: Features, prefix: str) -> Points:
    """Read a point from features.

    Args:
        features: As returned by `measure_frame`.
        prefix: `needle.` for the needle's centroid, `leftgrasper.tip_` for that grasper's tip, and so on.

    Returns:
        `<prefix>x` and `<prefix>y` as a point (2,).
    """
    return np.array([features[f"{prefix}x"], features[f"{prefix}y"]])


def get_endpoints(features: Features, name: str) -> Points:
    """Read an object's endpoints from features.

    Args:
        features: As returned by `measure_frame`.
        name: The object's name.

    Returns:
        The two endpoints (2, 2), the left one first.
    """
    return np.array([get_point(features, f"{name}.end1_"), get_point(features, f"{name}.end2_")])


def measure_local_area(shape: shapely.MultiPolygon, point: Points) -> float:
    """Measure a shape's area within a square window.

    Args:
        shape: The shape.
        point: The window's centre (2,).

    Returns:
        The area, or NaN if `point` is missing.
    """
    x, y = point.tolist()
    if isnan(x):
        return nan
    window = shapely.box(x - WINDOW_RADIUS, y - WINDOW_RADIUS, x + WINDOW_RADIUS, y + WINDOW_RADIUS)
    return shape.intersection(window).area


def _measure_object(shape: shapely.MultiPolygon) -> _ObjectFeatures:
    area, parts, hull = shape.area, shapely.get_parts(shape), shape.convex_hull
    hole_count = shapely.get_num_interior_rings(parts).sum()
    hole_area = 0
    if hole_count:
        filled_parts = shapely.polygons(shapely.get_exterior_ring(parts))
        hole_area = shapely.area(filled_parts).sum() - area
    x, y = compute_centroid(shape)
    left, top, right, bottom = shape.bounds
    end1, end2 = _find_farthest_pair(shapely.get_coordinates(hull))
    axis = end2 - end1
    return _ObjectFeatures(
        area=area,
        parts=len(parts),
        largest_part=shapely.area(parts).max() / area,
        holes=hole_count,
        hole_area=hole_area,
        perimeter=shape.length,
        solidity=area / hull.area,
        x=x,
        y=y,
        left=left,
        top=top,
        right=right,
        bottom=bottom,
        span=compute_norm(axis),
        end1_x=end1[0],
        end1_y=end1[1],
        end2_x=end2[0],
        end2_y=end2[1],
        slope=np.degrees(np.arctan2(axis[1], axis[0])),
    )


def _find_farthest_pair(points: Points) -> Points:
    squared_distances = np.square(points[:, None] - points).sum(axis=2)
    first, second = np.unravel_index(squared_distances.argmax(), squared_distances.shape)
    pair = points[[first, second]]
    return pair[pair[:, 0].argsort()]


def _measure_jaws(
    name: str, shape: shapely.MultiPolygon, centroid: Points, labelled_ends: Points | None
) -> _JawFeatures:
    jaws = find_jaws(shape, get_inward_direction(name))
    ends = jaws.ends if labelled_ends is None else labelled_ends
    tip = ends.mean(axis=0)
    reach = tip - centroid
    return _JawFeatures(
        opening=compute_norm(ends[0] - ends[1]),
        notch_depth=jaws.notch_depth,
        notch_angle=jaws.notch_angle,
        tip_x=tip[0],
        tip_y=tip[1],
        reach_x=reach[0],
        reach_y=reach[1],
        tip_area=measure_local_area(shape, tip),
    )


def _measure_pair(first: shapely.MultiPolygon, second: shapely.MultiPolygon, centroid_offset: Points) -> _PairFeatures:
    distance = first.distance(second)
    overlap = first.intersection(second).area if distance == 0 else 0
    return _PairFeatures(distance, overlap, dx=centroid_offset[0], dy=centroid_offset[1])


def _measure_at_tip(
    grasper: shapely.MultiPolygon, tip: Points, shape: shapely.MultiPolygon, endpoints: Points
) -> _TipFeatures:
    return _TipFeatures(
        area_at_tip=measure_local_area(shape, tip),
        tip_to_end=np.hypot(*(endpoints - tip).T).min(),
        parts_touched=shapely.dwithin(shapely.get_parts(shape), grasper, _TOUCH_DISTANCE).sum(),
    )
