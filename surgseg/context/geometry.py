"""Conversion of masks to polygons, and detection of a grasper's jaws in its polygon.

All lengths are in pixels at the reference height of 480, whatever the real frame size.
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from cv2.typing import MatLike
from numpy.typing import ArrayLike, NDArray

REFERENCE_HEIGHT = 480
_MIN_PART_AREA = 15
_SIMPLIFY_TOLERANCE = 0.8
_MIN_NOTCH_DEPTH = 4
_MAX_JAW_ANGLE = 85
"""In degrees. A wider notch is not the gap between open jaws."""

Points = NDArray[np.float64]
"""One point (2,) or several (n, 2), as x and y."""
Shapes = Mapping[str, shapely.MultiPolygon]
"""The shape of each object, which is empty if the object is not visible."""


class Jaws(NamedTuple):
    """The jaws of a grasper.

    Attributes:
        ends: The two jaw ends (2, 2). They coincide if the jaws are closed.
        notch_depth: The depth of the outline's sharpest notch, even if that is too wide to be the jaws.
        notch_angle: The angle of that notch in degrees.
    """

    ends: Points
    notch_depth: float = 0.0
    notch_angle: float = 180.0


class _Notch(NamedTuple):
    """A convexity defect: a section of an outline that lies inside its convex hull."""

    ends: Points
    """(2, 2): the points where the outline leaves and rejoins the hull."""
    depth: float
    angle: float
    """The angle between the two ends at the deepest point, in degrees."""


def validate_masks(masks: Mapping[str, ArrayLike], objects: Sequence[str]) -> None:
    """Check that one frame has a mask for each object, without reading the masks.

    Args:
        masks: A mask for each object name.
        objects: The required names.

    Raises:
        ValueError: If `masks` is not a mapping, or lacks one of `objects`.
    """
    if not isinstance(masks, Mapping):
        shape = f" of shape {tuple(masks.shape)}" if hasattr(masks, "shape") else ""
        raise ValueError(
            f"masks must map each of {', '.join(objects)} to a binary mask; got {type(masks).__name__}{shape}. "
            "Convert a label map with {name: label_map == value for name, value in values.items()}."
        )
    if missing_names := [name for name in objects if name not in masks]:
        raise ValueError(
            f"There is no mask for {missing_names[0]!r}, only {reprlib.repr(list(masks))}; "
            "pass an empty mask for an absent object."
        )


def masks_to_shapes(masks: Mapping[str, ArrayLike], objects: Sequence[str]) -> Shapes:
    """Validate the masks of one frame and convert them to polygons.

    Args:
        masks: A mask (H, W) for each object name. Any non-zero value is foreground.
        objects: The names of the masks to convert.

    Returns:
        The shape of each of `objects`.

    Raises:
        ValueError: If a mask is missing, is not 2-D, differs in size from the others, or holds fractions.
    """
    validate_masks(masks, objects)
    arrays = {name: np.asarray(masks[name]) for name in objects}
    for name, array in arrays.items():
        if array.ndim != 2 or array.shape != arrays[objects[0]].shape:
            raise ValueError(f"Masks must be 2-D and of one size; {name!r} has shape {array.shape}.")
        if array.dtype.kind == "f" and not np.array_equal(array, array.round()):
            raise ValueError(f"The mask of {name!r} holds probabilities or logits; threshold it first.")
    return {name: mask_to_shape(array.astype(bool, copy=False)) for name, array in arrays.items()}


def mask_to_shape(mask: NDArray[np.bool_]) -> shapely.MultiPolygon:
    """Convert a binary mask to polygons at the reference height.

    Args:
        mask: A binary mask (H, W).

    Returns:
        The components of 15 square pixels or more, with their holes, simplified by Ramer-Douglas-Peucker.
    """
    pixels = resize_to_reference(np.ascontiguousarray(mask).view(np.uint8))
    left, top, width, height = cv2.boundingRect(pixels)
    if width == 0:
        return shapely.MultiPolygon()
    crop = pixels[top : top + height, left : left + width]
    contours, hierarchy = cv2.findContours(crop, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
    parents = hierarchy[0, :, 3]  # for a hole, the index of the enclosing contour; otherwise -1
    outlines = _simplify_contours(contours)

    polygons = []
    for index, outline in outlines.items():
        if parents[index] < 0:
            holes = [hole for hole_index, hole in outlines.items() if parents[hole_index] == index]
            polygons.append(shapely.polygons(outline, holes or None))
    if not polygons:
        return shapely.MultiPolygon()
    shape = shapely.multipolygons(polygons)
    if shape.is_valid:
        return shape
    repaired = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    return shapely.MultiPolygon(list(shapely.get_parts(repaired)))


def resize_to_reference(image: NDArray[np.uint8]) -> MatLike:
    """Resize an image to the reference height, keeping its aspect ratio.

    Args:
        image: An array (H, W) or (H, W, C).

    Returns:
        The resized image, or `image` itself if it already has that height.
    """
    height, width = image.shape[:2]
    if height == REFERENCE_HEIGHT:
        return image
    return cv2.resize(image, (round(width * REFERENCE_HEIGHT / height), REFERENCE_HEIGHT))


def compute_centroid(shape: shapely.Geometry) -> Points:
    """Compute the centroid of a shape.

    Args:
        shape: A non-empty geometry.

    Returns:
        The centroid (2,).
    """
    return shapely.get_coordinates(shape.centroid)[0]


def compute_norm(vector: Points) -> float:
    """Compute the Euclidean length of a vector.

    Args:
        vector: A vector (2,).

    Returns:
        Its length.
    """
    return float(np.hypot(vector[0], vector[1]))


def get_inward_direction(grasper: str) -> int:
    """Get the x direction in which a grasper's arm points.

    Args:
        grasper: The grasper's object name.

    Returns:
        1 if the name starts with `left`, -1 if it starts with `right`, and otherwise 0.
    """
    if grasper.startswith("left"):
        return 1
    if grasper.startswith("right"):
        return -1
    return 0


def find_jaws(shape: shapely.MultiPolygon, inward_direction: float) -> Jaws:
    """Locate a grasper's jaw ends in its outline.

    Open jaws leave a sharp notch between their ends. Closed jaws end at the outline's farthest point from its centroid.

    Args:
        shape: The grasper's non-empty shape.
        inward_direction: As returned by `get_inward_direction`. Points in that direction are preferred.

    Returns:
        The jaw ends and the sharpest notch.
    """
    parts = shapely.get_parts(shape)
    largest_part = parts[shapely.area(parts).argmax()]
    outline = shapely.get_coordinates(largest_part.exterior)[:-1]
    sharpest_notch = min(_find_notches(outline), key=lambda notch: notch.angle, default=None)
    if sharpest_notch and sharpest_notch.angle < _MAX_JAW_ANGLE:
        return Jaws(*sharpest_notch)

    dx, dy = (outline - compute_centroid(largest_part)).T
    tip = outline[(np.hypot(dx, dy) + 0.5 * inward_direction * dx).argmax()]
    closed_ends = np.stack([tip, tip])
    return Jaws(closed_ends, sharpest_notch.depth, sharpest_notch.angle) if sharpest_notch else Jaws(closed_ends)


def _simplify_contours(contours: Sequence[MatLike]) -> dict[int, shapely.LinearRing]:
    outlines = {}
    for index, contour in enumerate(contours):
        if cv2.contourArea(contour) < _MIN_PART_AREA:
            continue
        vertices = cv2.approxPolyDP(contour, _SIMPLIFY_TOLERANCE, closed=True)[:, 0]
        if len(vertices) >= 3:
            outlines[index] = shapely.linearrings(vertices)
    return outlines


def _find_notches(outline: Points) -> Iterator[_Notch]:
    hull_indices = sorted(cv2.convexHull(outline.astype(np.float32), returnPoints=False).ravel().tolist())
    # Repeating the outline lets the last section wrap around its first vertex.
    repeated_outline = np.concatenate([outline, outline])
    hull_indices.append(hull_indices[0] + len(outline))
    for start, stop in pairwise(hull_indices):
        if stop - start < 2:
            continue
        section = repeated_outline[start : stop + 1]
        hull_edge = section[-1] - section[0]
        offsets = section - section[0]
        cross_products = hull_edge[0] * offsets[:, 1] - hull_edge[1] * offsets[:, 0]
        depths = np.abs(cross_products) / max(compute_norm(hull_edge), 1)
        deepest_index = depths.argmax()
        if depths[deepest_index] >= _MIN_NOTCH_DEPTH:
            ends = section[[0, -1]]
            angle = _compute_angle(ends[0] - section[deepest_index], ends[1] - section[deepest_index])
            yield _Notch(ends, float(depths[deepest_index]), angle)


def _compute_angle(first: Points, second: Points) -> float:
    cosine = first @ second / (compute_norm(first) * compute_norm(second))
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))
