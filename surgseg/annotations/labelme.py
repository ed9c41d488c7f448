"""The LabelMe format: one JSON file of shapes for each annotated image."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Literal, Self, get_args

import numpy as np
import shapely
from PIL import Image
from pydantic import Base64Bytes, BaseModel, Field, field_validator, model_validator

from surgseg.annotations.base import (
    AnnotatedDataset,
    AnnotatedImage,
    UnannotatedPolicy,
    locate_path,
    orient_masks,
    walk_files,
)
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks, Mask, Size
from surgseg.media.coco.document import Id, OptionalSideLength
from surgseg.media.coco.segmentation import Coordinate, rasterize_segmentation
from surgseg.media.images import read_image_header
from surgseg.utils.documents import ClassName, read_document
from surgseg.utils.files import list_files

IGNORE_LABEL = "__ignore__"
BACKGROUND_LABEL = "_background_"
MAX_LABELME_MEGABYTES = 50
STROKE_RADIUS = 5
"""The radius of points and lines in pixels, as in LabelMe's own masks."""

ShapeType = Literal[
    "polygon", "rectangle", "oriented_rectangle", "circle", "line", "linestrip", "point", "points", "mask"
]
_POINT_COUNTS = {"rectangle": (2, 4), "oriented_rectangle": (4,), "circle": (2,), "line": (2,), "mask": (1, 2)}
_MIN_POINT_COUNTS = {"polygon": 3, "linestrip": 2}


class LabelMeShape(BaseModel):
    """One shape.

    Attributes:
        label: The class name, `IGNORE_LABEL` or `BACKGROUND_LABEL`.
        points: The (x, y) vertices in pixels.
        shape_type: `None` in old files, which have only polygons.
        group_id: Identifies the instance.
        point_labels: For each of `points`, 0 if it is a negative point.
        mask: A PNG image whose top left corner is the first point.
    """

    label: ClassName
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1)
    shape_type: ShapeType | None = None
    group_id: Id | None = None
    point_labels: list[int] | None = None
    mask: Base64Bytes | None = None

    @property
    def is_point(self) -> bool:
        """Whether the shape consists of separate points."""
        return self.shape_type in ("point", "points")

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of `points`."""
        xs, ys = zip(*self.points, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    def rasterize(self, size: Size) -> Mask:
        """Convert the shape to a mask.

        Args:
            size: The image's height and width.

        Returns:
            A boolean (H, W) array.
        """
        if self.mask:
            canvas = Image.new("L", size[::-1])
            canvas.paste(Image.open(io.BytesIO(self.mask)).convert("L"), (int(self.bounds[0]), int(self.bounds[1])))
            return np.asarray(canvas) > 0
        if self.shape_type in (None, "polygon", "oriented_rectangle"):
            return rasterize_segmentation([np.ravel(self.points).tolist()], size)
        mask = np.zeros(size, bool)
        for part in self._build_convex_parts():
            mask |= rasterize_segmentation([shapely.get_coordinates(part).ravel().tolist()], size)
        return mask

    def _build_convex_parts(self) -> list[shapely.Geometry]:
        # Decompose the shape into convex polygons, which have no holes.
        points = shapely.points(self.points)
        if self.shape_type == "rectangle":
            return [shapely.box(*self.bounds)]
        if self.shape_type == "circle":
            return [points[0].buffer(points[0].distance(points[1]))]
        if self.is_point:
            is_positive = self.point_labels or [1] * len(points)
            return [point.buffer(STROKE_RADIUS) for point in points[np.array(is_positive, bool)]]
        segments = [shapely.LineString(ends).buffer(STROKE_RADIUS, cap_style="flat") for ends in pairwise(self.points)]
        return [*segments, *(joint.buffer(STROKE_RADIUS) for joint in points[1:-1])]

    @field_validator("shape_type", mode="before")
    @classmethod
    def _check_shape_type(cls, shape_type: object) -> object:
        if shape_type is not None and shape_type not in get_args(ShapeType):
            raise ValueError(f"{shape_type!r} is not a shape type with a mask; expected one of {get_args(ShapeType)}")
        return shape_type

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        shape_type, point_count = self.shape_type or "polygon", len(self.points)
        is_too_short = point_count < _MIN_POINT_COUNTS.get(shape_type, 1)
        if is_too_short or point_count not in _POINT_COUNTS.get(shape_type, [point_count]):
            raise ValueError(f"a shape of type {shape_type} cannot have {point_count} points")
        if self.is_point and self.point_labels and len(self.point_labels) != point_count:
            raise ValueError("point_labels needs one value for each point")
        if shape_type == "rectangle" and point_count == 4:
            coordinates = np.sort(self.points, axis=0)
            if not np.allclose(coordinates[::2], coordinates[1::2], atol=1):
                raise ValueError("the corners of a rectangle are not axis-aligned; use a polygon")
        if (shape_type == "mask") != bool(self.mask):
            raise ValueError("a shape must have a mask if and only if its type is mask")
        if self.mask:
            self._check_mask_size(self.mask)
        return self

    def _check_mask_size(self, png: bytes) -> None:
        # Check the mask against its box, whose last row and column are inclusive and whose corners are rounded.
        try:
            width, height = Image.open(io.BytesIO(png)).size
        except OSError as error:
            raise ValueError("the mask is not an image") from error
        left, top, right, bottom = self.bounds
        if len(self.points) == 2 and max(abs(right - left - width), abs(bottom - top - height)) > 2:
            raise ValueError(f"the {width}x{height} mask does not fill the box between its points")


class LabelMeFile(BaseModel):
    """The content of a LabelMe file, without the embedded image. `shapes` are in drawing order."""

    shapes: list[LabelMeShape]
    image_path: str | None = Field(None, alias="imagePath")
    height: OptionalSideLength = Field(None, alias="imageHeight")
    width: OptionalSideLength = Field(None, alias="imageWidth")

    @property
    def classes(self) -> set[str]:
        """The labels of the shapes, without the two reserved ones."""
        return {shape.label for shape in self.shapes} - {IGNORE_LABEL, BACKGROUND_LABEL}

    @property
    def size(self) -> Size | None:
        """The image's height and width, if the file states them."""
        return (self.height, self.width) if self.height and self.width else None

    @property
    def posix_image_path(self) -> PurePosixPath | None:
        """`imagePath` with forward slashes, which is relative to the file's directory."""
        return PurePosixPath(self.image_path.replace("\\", "/")) if self.image_path else None

    def rasterize(self, size: Size, extra_classes: Sequence[str] = ()) -> ClassMasks:
        """Convert the shapes to masks. As in LabelMe, a later shape covers an earlier one.

        Args:
            size: The image's height and width.
            extra_classes: Classes that get a mask even if they have no shape.

        Returns:
            An (H, W) mask of 0, 1 and `IGNORE` for each class.
        """
        masks = {name: np.zeros(size, np.uint8) for name in sorted({*self.classes, *extra_classes})}
        for shape in self.shapes:
            region = shape.rasterize(size)
            for name, mask in masks.items():
                mask[region] = IGNORE_INDEX if shape.label == IGNORE_LABEL else name == shape.label
        return masks


class _EmbeddedImage(BaseModel):
    data: Base64Bytes | None = Field(None, alias="imageData")


def read_labelme(path: Path) -> LabelMeFile:
    """Read and validate a LabelMe file.

    Args:
        path: The JSON file.

    Returns:
        The file's content.
    """
    return read_document(path, LabelMeFile, "a LabelMe file", MAX_LABELME_MEGABYTES)


def read_embedded_image(path: Path) -> bytes | None:
    """Read the copy of the image that LabelMe embeds by default.

    Args:
        path: The JSON file.

    Returns:
        The encoded image, or `None` if there is none.
    """
    return read_document(path, _EmbeddedImage, "a LabelMe file", MAX_LABELME_MEGABYTES).data


def find_labelme_files(root: Path) -> list[Path]:
    """Find the LabelMe files of a data set.

    Args:
        root: The directory to search recursively.

    Returns:
        The JSON files that have a `shapes` key, or an image of the same name beside them. The latter includes damaged
        files, which must be reported.
    """
    paths = list(walk_files(root, [".json"]))
    sidecar_stems = {
        image.with_suffix("") for parent in {path.parent for path in paths} for image in list_files(parent)
    }
    return [path for path in paths if path.with_suffix("") in sidecar_stems or _has_shapes_key(path)]


def read_labelme_dataset(
    paths: list[Path], image_root: Path, unannotated: UnannotatedPolicy | None = None
) -> AnnotatedDataset:
    """Read the LabelMe files of a data set.

    Args:
        paths: The JSON files.
        image_root: The directory to search for an image whose `imagePath` is outdated.
        unannotated: By default a file without shapes is skipped.

    Returns:
        The classes in alphabetical order, and the labelled images.

    Raises:
        ValueError: If two files annotate one image.
    """
    documents = {path: read_labelme(path) for path in paths}
    classes = sorted({name for document in documents.values() for name in document.classes})
    images_by_stem: dict[str, list[Path]] = defaultdict(list)
    for image_path in walk_files(image_root):
        images_by_stem[image_path.stem].append(image_path)
    annotation_directories = {path.parent for path in paths}
    images = []
    source_paths: dict[Path, Path] = {}
    for path, document in documents.items():
        if document.shapes or unannotated == "background":
            _check_bounding_boxes(path, document)
            image_path = _find_image(path, document, images_by_stem, annotation_directories)
            if source_paths.setdefault(image_path, path) != path:
                raise ValueError(
                    f"{source_paths[image_path]} and {path} both annotate {image_path}; a copied file keeps its "
                    "imagePath, so correct that."
                )
            images.append(AnnotatedImage(image_path, partial(_read_masks, document, image_path, classes)))
    return AnnotatedDataset(classes, images)


def _has_shapes_key(path: Path) -> bool:
    is_small = path.stat().st_size <= MAX_LABELME_MEGABYTES * 10**6
    return is_small and re.search(rb'"shapes"\s*:', path.read_bytes()) is not None


def _find_image(
    path: Path, document: LabelMeFile, images_by_stem: Mapping[str, list[Path]], annotation_directories: set[Path]
) -> Path:
    # Follow `imagePath`. If the image was renamed or moved, accept a unique match by name.
    stated_path = document.posix_image_path
    if stated_path and (path.parent / stated_path).is_file():
        return Path(os.path.normpath(path.parent / stated_path))
    if stated_path and (located_path := locate_path(str(stated_path), [path.parent])):
        return located_path
    candidates = [image for image in images_by_stem.get(path.stem, []) if image.parent == path.parent]
    if not candidates:
        stem_matches = images_by_stem.get((stated_path or path).stem, [])
        candidates = [image for image in stem_matches if image.parent not in annotation_directories]
        # Frame names repeat between sequences, so an image that is missing must not be taken from another sequence.
        is_mirrored = stated_path and stated_path.parts[0] == ".." and stated_path.parent.name == path.parent.name
        sequence_names = {directory.name for directory in annotation_directories}
        candidates = [
            image
            for image in candidates
            if image.parent.name == path.parent.name or not (is_mirrored or image.parent.name in sequence_names)
        ]
    if len(candidates) > 1:
        directory_names = {path.parent.name, (stated_path or path).parent.name}
        candidates = [image for image in candidates if image.parent.name in directory_names] or candidates
    if len(candidates) > 1:
        raise ValueError(f"{path} may belong to {candidates[0]} or {candidates[1]}; set its imagePath.")
    if not candidates:
        raise FileNotFoundError(
            f"{path} has no image: {stated_path or path.stem} was not found. Add the image, or remove the file."
        )
    return candidates[0]


def _check_bounding_boxes(path: Path, document: LabelMeFile) -> None:
    # Refuse a rectangle around an outline of the same class: it is a bounding box, and filling it would be wrong.
    outlines = [shape for shape in document.shapes if shape.shape_type in (None, "polygon", "mask")]
    for rectangle in document.shapes:
        if rectangle.shape_type not in ("rectangle", "oriented_rectangle") or rectangle.label not in document.classes:
            continue
        region = shapely.box(*rectangle.bounds).buffer(STROKE_RADIUS, join_style="mitre")
        if any(shape.label == rectangle.label and region.covers(shapely.box(*shape.bounds)) for shape in outlines):
            raise ValueError(
                f"{path} has a rectangle around an outline of {rectangle.label!r}, and a bounding box has no mask; "
                "remove the rectangle."
            )


def _read_masks(document: LabelMeFile, image_path: Path, classes: list[str]) -> ClassMasks:
    # LabelMe displays an image upright, so the masks are rotated only if the stated size shows otherwise.
    upright_size = read_image_header(image_path).upright_size
    size = document.size or upright_size
    masks = document.rasterize(size, classes)
    return masks if size == upright_size else orient_masks(masks, image_path)
