"""Parses a COCO file, and checks that its IDs link each annotation to one image and one category."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, PlainValidator, model_validator

from surgseg.media.arrays import Mask, Size
from surgseg.media.coco.segmentation import (
    RLE,
    Coordinate,
    Segmentation,
    SideLength,
    check_segmentation_size,
    parse_segmentation,
    rasterize_segmentation,
)
from surgseg.utils.documents import ClassName, read_document

MAX_COCO_MEGABYTES = 2000
ROBOFLOW_FILE_NAME = "_annotations.coco.json"

Id = Annotated[int | str, Field(union_mode="left_to_right")]
"""2, 2.0 and "2" are the same ID."""
OptionalSideLength = Annotated[SideLength | None, BeforeValidator(lambda length: length or None)]
"""Tools write null or 0 for an image that they have not opened."""
CocoBox = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
"""Left, top, width and height."""
_TRACK_ID_KEYS = AliasChoices(AliasPath("attributes", "track_id"), "track_id", "instance_id")


@dataclass(frozen=True, slots=True)
class _ImageEntry:
    id: Id
    file_name: str
    height: OptionalSideLength = None
    width: OptionalSideLength = None


@dataclass(frozen=True, slots=True)
class _CategoryEntry:
    id: Id
    name: ClassName


@dataclass(frozen=True, slots=True)
class _AnnotationEntry:
    image_id: Id
    category_id: Id
    segmentation: Annotated[Segmentation | None, PlainValidator(parse_segmentation)] = None
    bbox: Annotated[CocoBox | None, BeforeValidator(lambda box: box or None)] = None
    keypoints: list[Coordinate] | None = None
    track_id: Annotated[Id | None, Field(validation_alias=_TRACK_ID_KEYS)] = None
    rotation: Annotated[float | None, Field(validation_alias=AliasPath("attributes", "rotation"))] = None


class AnnotationDocument(BaseModel):
    """The top-level object of a JSON annotation file."""

    @model_validator(mode="before")
    @classmethod
    def _check_top_level(cls, document: object) -> object:
        if isinstance(document, list):
            raise ValueError("it is a list, as Label Studio's own JSON is; expected the COCO export")
        return document


class _Document(AnnotationDocument):
    images: list[_ImageEntry]
    categories: list[_CategoryEntry]
    annotations: list[_AnnotationEntry]
    info: Any = None
    licenses: Any = None


class CocoAnnotation(NamedTuple):
    """One object in one image.

    Attributes:
        class_name: The category's name.
        segmentation: The mask, if there is one.
        track_id: Identifies the instance across frames.
        box: The bounding box, if there is no mask.
        keypoints: x, y and visibility of each keypoint, concatenated, if there is no mask.
        rotation: The angle of `box` in degrees, as CVAT stores it.
    """

    class_name: str
    segmentation: Segmentation | None
    track_id: int | str | None = None
    box: CocoBox | None = None
    keypoints: tuple[float, ...] = ()
    rotation: float = 0.0


@dataclass(frozen=True, slots=True)
class CocoImage:
    """One image of a COCO file.

    Attributes:
        source: The COCO file.
        file_name: The image's path as the file states it, with forward slashes.
        size: The image's height and width, if the file states them.
        annotations: The image's annotations, without empty ones.
    """

    source: Path
    file_name: str
    size: Size | None
    annotations: list[CocoAnnotation]

    def rasterize(self, size: Size) -> dict[str, Mask]:
        """Convert the segmentations to masks.

        Args:
            size: The image's height and width.

        Returns:
            A boolean (H, W) array for each class that has a segmentation in this image.
        """
        masks: dict[str, Mask] = {}
        with self._locate_errors():
            for class_name, segmentation, *_ in self.annotations:
                if segmentation is not None:
                    mask = rasterize_segmentation(segmentation, size)
                    masks[class_name] = masks[class_name] | mask if class_name in masks else np.ascontiguousarray(mask)
        return masks

    def check_size(self, size: Size) -> None:
        """Raise the `ValueError` that `rasterize` would raise, without keeping any mask.

        Args:
            size: The image's height and width.
        """
        with self._locate_errors():
            for annotation in self.annotations:
                check_segmentation_size(annotation.segmentation or [], size)

    @contextmanager
    def _locate_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"In {self.source}, for {self.file_name}, {error}; export it again.") from error


@dataclass(frozen=True)
class CocoFile:
    """The content of a COCO file.

    Attributes:
        categories: All declared category names.
        category_ids: The ID of each category name.
        classes: The categories that have an annotation.
        images: All listed images, each once.
        is_from_writer: Whether `CocoWriter` wrote the file and no annotation tool has saved it since.
        is_exhaustive: Whether an image without annotations is known to show no object. That holds for `CocoWriter` and
            Roboflow. CVAT and Label Studio also list the images that nobody has opened.
    """

    categories: list[str]
    category_ids: dict[str, int | str]
    classes: list[str]
    images: list[CocoImage]
    is_from_writer: bool
    is_exhaustive: bool


def format_cvat_name(frame_number: int) -> str:
    """Format the image name that CVAT, which counts from 0, gives a video frame.

    Args:
        frame_number: The frame, counted from 1.

    Returns:
        `frame_000000.jpg` for frame 1.
    """
    return f"frame_{frame_number - 1:06d}.jpg"


def read_coco(path: Path, require_masks: bool = True) -> CocoFile:
    """Read and validate a COCO file. Annotations without any geometry, which erased shapes leave, are dropped.

    Args:
        path: The JSON file.
        require_masks: Whether to refuse an annotation that has only a box or keypoints.

    Returns:
        The file's content.

    Raises:
        ValueError: If the file is malformed, an ID is undefined or ambiguous, or a required mask is missing.
    """
    document = read_document(path, _Document, "a COCO file", MAX_COCO_MEGABYTES)
    class_names = _index_names(((category.id, category.name) for category in document.categories), path)
    file_names = _index_names(((entry.id, entry.file_name) for entry in document.images), path)

    annotations: dict[Id, list[CocoAnnotation]] = defaultdict(list)
    for index, entry in enumerate(document.annotations):
        if entry.image_id not in file_names:
            raise ValueError(f"{path} annotates the image {entry.image_id!r}, but lists no such id; add it.")
        if entry.category_id not in class_names:
            raise ValueError(f"{path} uses the category {entry.category_id!r}, but lists no such id; add it.")
        if not (annotation := _convert_annotation(entry, class_names[entry.category_id])):
            continue
        if require_masks and annotation.segmentation is None:
            raise ValueError(
                f"In {path}, annotations.{index} ({annotation.class_name!r} in {file_names[entry.image_id]}) has no "
                "segmentation, and a box or a keypoint has no mask; draw the object as a polygon or with a brush."
            )
        annotations[entry.image_id].append(annotation)

    images = [
        CocoImage(
            source=path,
            file_name=image.file_name.replace("\\", "/"),
            size=(image.height, image.width) if image.height and image.width else None,
            annotations=annotations[image.id],
        )
        for image in document.images
    ]
    categories = list(dict.fromkeys(class_names.values()))
    used_classes = {annotation.class_name for image in images for annotation in image.annotations}
    is_from_writer = _is_from_writer(document)
    is_from_roboflow = path.name == ROBOFLOW_FILE_NAME or "roboflow" in str(document.info).lower()
    return CocoFile(
        categories=categories,
        category_ids={name: category_id for category_id, name in class_names.items()},
        classes=[name for name in categories if name in used_classes],
        images=_deduplicate_images(images),
        is_from_writer=is_from_writer,
        is_exhaustive=is_from_writer or is_from_roboflow,
    )


def _convert_annotation(entry: _AnnotationEntry, class_name: str) -> CocoAnnotation | None:
    if entry.segmentation is not None:
        return CocoAnnotation(class_name, entry.segmentation, entry.track_id)
    box = entry.bbox if entry.bbox and any(entry.bbox[2:]) else None
    keypoints = tuple(entry.keypoints) if entry.keypoints and any(entry.keypoints) else ()
    if not box and not keypoints:
        return None
    return CocoAnnotation(class_name, None, entry.track_id, box, keypoints, entry.rotation or 0.0)


def _is_from_writer(document: _Document) -> bool:
    # Match the output of `CocoWriter` in every release. CVAT fills in `info` and `licenses` when it exports.
    return (
        (document.info, document.licenses) == ({}, [])
        and all(
            isinstance(image.id, int) and image.file_name == format_cvat_name(image.id) for image in document.images
        )
        and all(isinstance(annotation.segmentation, RLE) for annotation in document.annotations)
    )


def _index_names(entries: Iterable[tuple[Id, str]], path: Path) -> dict[Id, str]:
    names: dict[Id, str] = {}
    for entry_id, name in entries:
        if names.setdefault(entry_id, name) != name:
            raise ValueError(
                f"{path} gives the id {entry_id!r} to both {names[entry_id]} and {name}; give each its own id."
            )
    return names


def _deduplicate_images(images: list[CocoImage]) -> list[CocoImage]:
    # Keep one entry per file name. A duplicate is harmless if it has no annotations, or the same ones.
    unique_images: dict[str, CocoImage] = {}
    for image in images:
        previous = unique_images.get(image.file_name)
        if previous is None or not previous.annotations:
            unique_images[image.file_name] = image
        elif image.annotations and image.annotations != previous.annotations:
            raise ValueError(f"{image.source} lists {image.file_name} twice, with different shapes; keep one entry.")
    return list(unique_images.values())
