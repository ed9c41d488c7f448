"""The SuperAnnotate format of the JIGSAWS labels, rasterized as their authors rasterize them."""

import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from surgseg.media.arrays import Mask, Size
from surgseg.media.coco.segmentation import MIN_POLYGON_COORDINATES, Polygon
from surgseg.utils.documents import read_document

THREAD_WIDTH_AT_480P = 9
CLASS_NAME_BY_PATTERN = {
    "left grasper": "leftgrasper",
    "right grasper": "rightgrasper",
    "needle( mask)?": "needle",
    "(.* )?thread( polyline)?": "thread",
    r"ring(_\d+)?": "ring",
}


class _Metadata(BaseModel):
    height: int | None = None
    width: int | None = None


class _Instance(BaseModel):
    """`points` is a list for polygons and polylines, and named corners for a box. `exclude` has a polygon's holes."""

    type: str
    class_name: str | None = Field(None, alias="className")
    points: Polygon | dict[str, float] | None = None
    exclude: list[Polygon] | None = None


class _Document(BaseModel):
    metadata: _Metadata = _Metadata()
    instances: list[_Instance]


def read_superannotate(path: Path, size: Size) -> dict[str, Mask]:
    """Read the masks of one JIGSAWS frame. Keypoints, and shapes with too few points to have an area, are skipped.

    Args:
        path: The JSON file.
        size: The video's height and width.

    Returns:
        A boolean (H, W) array for each class that has a polygon or a polyline.

    Raises:
        ValueError: If the file states another size, or has another type of shape or an unknown class.
    """
    document = read_document(path, _Document, "a SuperAnnotate file")
    height, width = document.metadata.height or size[0], document.metadata.width or size[1]
    if (height, width) != size:
        raise ValueError(
            f"{path} was drawn at {width}x{height}, but the video is {size[1]}x{size[0]}; export it again."
        )
    canvases: dict[str, Image.Image] = {}
    for instance in document.instances:
        if instance.type == "point":
            continue
        if instance.type not in ("polygon", "polyline") or not isinstance(instance.points, list):
            raise ValueError(
                f"{path} has a {instance.type!r} shape that is no polygon or polyline with points; redraw it."
            )
        class_name = _get_class_name(instance, path)
        if class_name not in canvases:
            canvases[class_name] = Image.new("L", (width, height))
        if instance.type == "polygon":
            _draw_polygon(canvases[class_name], instance.points, instance.exclude or [])
        elif len(instance.points) >= 4:
            line_width = round(THREAD_WIDTH_AT_480P * height / 480)
            ImageDraw.Draw(canvases[class_name]).line(instance.points, fill=1, width=line_width)
    return {name: np.asarray(canvas) > 0 for name, canvas in canvases.items()}


def _draw_polygon(canvas: Image.Image, points: list[float], holes: list[list[float]]) -> None:
    # A hole must not erase other shapes of the class, so such a polygon gets a layer of its own.
    layer = Image.new("1", canvas.size) if holes else canvas
    for ring, fill in [(points, 1), *((hole, 0) for hole in holes)]:
        if len(ring) >= MIN_POLYGON_COORDINATES:
            ImageDraw.Draw(layer).polygon(ring, fill=fill)
    if holes:
        canvas.paste(1, mask=layer)


def _get_class_name(instance: _Instance, path: Path) -> str:
    for pattern, class_name in CLASS_NAME_BY_PATTERN.items():
        if re.fullmatch(pattern, (instance.class_name or "").strip(), re.IGNORECASE):
            return class_name
    raise ValueError(f"{path} has the unknown class {instance.class_name!r}; use one of JIGSAWS' class names.")
