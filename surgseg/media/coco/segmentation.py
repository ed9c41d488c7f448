"""COCO's two mask encodings, polygons and run-length encoding (RLE), validated before pycocotools rasterizes them."""

from typing import Annotated

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter

from surgseg.media.arrays import MAX_SIDE, Mask, Size

Coordinate = Annotated[float, Field(ge=-10 * MAX_SIDE, le=10 * MAX_SIDE)]
"""In pixels. A shape may extend past the image, but rasterizing takes memory in proportion to its perimeter."""
SideLength = Annotated[PositiveInt, Field(le=MAX_SIDE)]
MIN_POLYGON_COORDINATES = 6


def _check_coordinate_pairs(coordinates: list[float]) -> list[float]:
    if len(coordinates) % 2:
        raise ValueError("a polygon needs an x and a y for each point")
    return coordinates


Polygon = Annotated[list[Coordinate], AfterValidator(_check_coordinate_pairs)]
"""x, y, x, y, ..., where (0, 0) is the top left corner of the first pixel."""
_POLYGON_LIST = TypeAdapter(list[Polygon])


class RLE(BaseModel):
    """Alternating run lengths of background and foreground in column-major order, as integers or compressed text."""

    counts: list[NonNegativeInt] | Annotated[str, Field(pattern="^[0-o]+$")]
    size: tuple[SideLength, SideLength] | None = None


Segmentation = RLE | list[list[float]]
"""An RLE, or the polygons whose union is the mask."""


def parse_segmentation(value: object) -> Segmentation | None:
    """Validate the `segmentation` field of an annotation.

    Args:
        value: The parsed JSON. A polygon may lack its outer list, and its points may be `[x, y]` pairs.

    Returns:
        The segmentation, or `None` for the empty values that tools write beside a box.

    Raises:
        ValueError: If `value` is malformed, has no polygon with three points, or has normalized coordinates.
    """
    if value in (None, [], [[]], {}):
        return None
    if isinstance(value, dict):
        return RLE.model_validate(value)
    if not isinstance(value, list):
        raise ValueError("expected a list of polygons, or run lengths")
    is_single_polygon = not isinstance(value[0], list) or all(map(_is_point, value))
    polygons = _POLYGON_LIST.validate_python(
        [_flatten_points(part) for part in ([value] if is_single_polygon else value)]
    )
    if max(map(len, polygons)) < MIN_POLYGON_COORDINATES:
        raise ValueError("a polygon needs three points; a point, a line or a box has no mask")
    if 0 < max(max(polygon, default=0) for polygon in polygons) <= 1 and any(x % 1 for x in polygons[0]):
        raise ValueError("polygon coordinates must be in pixels, not in fractions of the image")
    return polygons


def check_segmentation_size(segmentation: Segmentation, size: Size) -> None:
    """Check that an RLE covers exactly the image. After too few runs, pycocotools leaves pixels uninitialized.

    Args:
        segmentation: The segmentation. Polygons fit any size.
        size: The image's height and width.

    Raises:
        ValueError: If the runs or the stated size do not match `size`.
    """
    if not isinstance(segmentation, RLE):
        return
    counts, pixel_count = segmentation.counts, size[0] * size[1]
    if isinstance(counts, str):
        covers_image = _fits_pixel_count(counts, pixel_count) and not _fits_pixel_count(counts, pixel_count - 1)
    else:
        covers_image = sum(counts) == pixel_count
    if not covers_image or segmentation.size not in (None, size):
        raise ValueError(f"a run-length mask does not cover its {size[1]}x{size[0]} image")


def rasterize_segmentation(segmentation: Segmentation, size: Size) -> Mask:
    """Convert a segmentation to a mask.

    Args:
        segmentation: The segmentation. A polygon with fewer than three points has no area.
        size: The image's height and width.

    Returns:
        A boolean (H, W) array.
    """
    if isinstance(segmentation, RLE):
        check_segmentation_size(segmentation, size)
        encoded = {"size": size, "counts": segmentation.counts}
        if isinstance(segmentation.counts, list):
            encoded = coco_mask.frPyObjects(encoded, *size)
        return coco_mask.decode(encoded).astype(bool)
    polygons = [polygon for polygon in segmentation if len(polygon) >= MIN_POLYGON_COORDINATES]
    if not polygons:
        return np.zeros(size, bool)
    return coco_mask.decode(coco_mask.frPyObjects(polygons, *size)).any(axis=2)


def encode_mask(mask: Mask) -> dict[str, object]:
    """Encode a mask as CVAT encodes a brush mask: uncompressed RLE, with `iscrowd` set.

    Args:
        mask: A boolean (H, W) array.

    Returns:
        The annotation's `segmentation`, `area`, `bbox` and `iscrowd` fields.
    """
    pixels = mask.ravel(order="F")
    run_starts = np.flatnonzero(np.diff(pixels, prepend=False))
    rle = {"size": list(mask.shape), "counts": np.diff(run_starts, prepend=0, append=pixels.size).tolist()}
    compressed = coco_mask.frPyObjects(rle, *mask.shape)
    return {
        "segmentation": rle,
        "area": int(coco_mask.area(compressed)),
        "bbox": coco_mask.toBbox(compressed).tolist(),
        "iscrowd": 1,
    }


def _is_point(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and not isinstance(item[0], list)


def _flatten_points(polygon: object) -> object:
    if isinstance(polygon, list) and all(map(_is_point, polygon)):
        return [coordinate for point in polygon for coordinate in point]
    return polygon


def _fits_pixel_count(compressed_counts: str, pixel_count: int) -> bool:
    try:
        coco_mask.decode({"size": (pixel_count, 1), "counts": compressed_counts})
    except ValueError:
        return False
    return True
