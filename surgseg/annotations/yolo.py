"""The YOLO segmentation format: class names in `data.yaml` or `classes.txt`, and a text file of polygons per image."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from surgseg.annotations.base import (
    AnnotatedDataset,
    AnnotatedImage,
    UnannotatedPolicy,
    find_subdirectory,
    locate_path,
    read_lines,
    walk_files,
)
from surgseg.annotations.splits import SPLITS, Split, parse_split_name, parse_split_word, search_split_word
from surgseg.media.arrays import ClassMasks
from surgseg.media.coco.segmentation import MIN_POLYGON_COORDINATES, rasterize_segmentation
from surgseg.media.images import read_image_header
from surgseg.utils.documents import ClassName, read_document
from surgseg.utils.files import IMAGE_SUFFIXES, list_directories, list_files

CLASS_LIST_FILE = "classes.txt"
LABEL_DIRECTORY = "labels"
MAX_OVERHANG = 0.5
"""How far a polygon may extend past the image, as a fraction of the image's size."""


class _Config(BaseModel, coerce_numbers_to_str=True):
    """`data.yaml`. A split's sources are image directories, image files, or text files that list images.

    They are relative to `path`, which often names a directory on another machine.
    """

    names: list[ClassName] | dict[int, ClassName]
    path: str = "."
    train: str | list[str] | None = None
    val: str | list[str] | None = None
    test: str | list[str] | None = None
    task: str = "segment"
    kpt_shape: Any = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_split_keys(cls, fields: object) -> object:
        # CVAT uses each subset's own name as its key, such as `Validation`.
        if not isinstance(fields, dict):
            return fields
        return {parse_split_word(str(key)) or key: value for key, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        # The rows of pose and oriented-box data sets would parse as polygons.
        if self.kpt_shape or self.task in ("detect", "pose", "obb"):
            raise ValueError("it describes boxes or keypoints, which have no mask; expected a segmentation data set")
        return self


class _Polygon(NamedTuple):
    """`points` is (N, 2): x and y as fractions of the upright image's width and height."""

    class_name: str
    points: NDArray[np.float64]


def find_yolo_config(root: Path) -> Path | None:
    """Find the file that names the classes of a YOLO data set.

    Args:
        root: The data set's directory.

    Returns:
        `data.yaml`, the only YAML file, or Label Studio's `classes.txt`. `None` if there are no label files, in
        `labels/` or beside the images in `root`.
    """
    label_directories = [find_subdirectory(path, LABEL_DIRECTORY) for path in (root, *list_directories(root))]
    label_paths = (path for directory in label_directories if directory for path in walk_files(directory, [".txt"]))
    if all(path.name == CLASS_LIST_FILE for path in label_paths) and not _has_labels_beside_images(root):
        return None
    yaml_paths = list_files(root, [".yaml", ".yml"])
    candidates = [path for path in yaml_paths if path.stem.lower() in ("data", "dataset")]
    candidates += [directory / CLASS_LIST_FILE for directory in (root, *label_directories) if directory]
    candidates += yaml_paths if len(yaml_paths) == 1 else []
    return next((path for path in candidates if path.is_file()), None)


def read_yolo_classes(config_path: Path) -> dict[int, str]:
    """Read the declared classes of a YOLO data set.

    Args:
        config_path: The result of `find_yolo_config`.

    Returns:
        The class names by index, counted from 0.
    """
    names = _read_config(config_path).names
    return dict(enumerate(names)) if isinstance(names, list) else names


def read_yolo_dataset(
    config_path: Path, root: Path, images: str = "images", unannotated: UnannotatedPolicy | None = None
) -> AnnotatedDataset:
    """Read a YOLO segmentation data set. If it lists training images, unlisted images are not trained on.

    Args:
        config_path: The result of `find_yolo_config`.
        root: The data set's directory.
        images: The name of the image directory, which `labels/` mirrors.
        unannotated: By default an image with a missing or empty label file is background, as the format defines.

    Returns:
        The classes that have a polygon, and the labelled images.

    Raises:
        FileNotFoundError: If a source of a split is missing while images are unlisted, as its name may be mistyped.
    """
    config, class_names = _read_config(config_path), read_yolo_classes(config_path)
    splits, missing_sources = _read_splits(config, root, images)
    lists_training_images = "train" in splits.values()
    find_label_directory = cache(partial(_find_label_directory, root=root, images=images))
    index_label_files = cache(_index_label_files)
    polygons: dict[Path, list[_Polygon]] = {}
    label_paths = set()
    for image_path in walk_files(root):
        if not (label_directory := find_label_directory(image_path.parent)):
            continue
        label_path = index_label_files(label_directory).get(image_path.stem, label_directory / f"{image_path.stem}.txt")
        label_paths.add(label_path)
        if lists_training_images and image_path not in splits and not _is_in_held_out_directory(image_path, root):
            if missing_sources:
                raise FileNotFoundError(
                    f"{config_path} lists {missing_sources[0]}, which does not exist, and omits {image_path}."
                )
            continue
        polygons[image_path] = _read_polygons(label_path, class_names) if label_path.exists() else []
    _check_orphaned_labels(label_paths)
    _check_oriented_boxes(polygons, root)
    used_classes = {polygon.class_name for image_polygons in polygons.values() for polygon in image_polygons}
    return AnnotatedDataset(
        list(dict.fromkeys(name for _, name in sorted(class_names.items()) if name in used_classes)),
        [
            AnnotatedImage(path, partial(_rasterize_polygons, image_polygons, path), splits.get(path))
            for path, image_polygons in polygons.items()
            if image_polygons or unannotated != "skip"
        ],
    )


def _has_labels_beside_images(directory: Path) -> bool:
    stems = {path.stem for path in list_files(directory, [".txt"])}
    return any(path.stem in stems for path in list_files(directory)) and not list_files(directory, [".json"])


def _index_label_files(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in list_files(directory, [".txt"])}


def _read_config(path: Path) -> _Config:
    if path.name == CLASS_LIST_FILE:
        return _Config(names={line_number - 1: name for line_number, name in read_lines(path)})
    return read_document(path, _Config, "a YOLO data set's YAML file")


def _find_label_directory(image_directory: Path, root: Path, images: str) -> Path | None:
    """Return `None` outside the image directory, and for a directory that was not labelled at all."""
    parts = image_directory.relative_to(root).parts
    for index, part in enumerate(parts):
        if part.casefold() == Path(images).name.casefold():
            return find_subdirectory(root.joinpath(*parts[:index]), str(Path(LABEL_DIRECTORY, *parts[index + 1 :])))
    return root if image_directory == root and _has_labels_beside_images(root) else None


def _is_in_held_out_directory(image_path: Path, root: Path) -> bool:
    return any(parse_split_name(name) in ("val", "test") for name in image_path.parent.relative_to(root).parts)


def _read_splits(config: _Config, root: Path, images: str) -> tuple[dict[Path, Split], list[str]]:
    """Return the split of each listed image, and the missing sources. A source that two splits share is the first's."""
    sources: dict[Path, Split] = {}
    missing_sources = []
    image_root = find_subdirectory(root, images)
    base_directory = locate_path(config.path, [root]) or root
    for split in SPLITS:
        entries = getattr(config, split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            source = locate_path(entry, [base_directory, root]) or find_subdirectory(root, entry.removeprefix("../"))
            # Of a missing `test/images`, the tail `images` may exist, but that holds the other splits.
            is_partial_match = source == image_root and search_split_word(Path(entry).parent.name)
            if source and not is_partial_match:
                sources.setdefault(source, split)
            else:
                missing_sources.append(entry)
    splits = {path: split for source, split in sources.items() for path in _list_source_images(source, root)}
    return splits, missing_sources


def _list_source_images(source: Path, root: Path) -> Iterator[Path]:
    if source.is_dir():
        yield from walk_files(source)
    elif source.suffix.lower() in IMAGE_SUFFIXES:
        yield source
    else:
        for line_number, line in read_lines(source):
            if not (image_path := locate_path(line, [source.parent, root])):
                raise FileNotFoundError(f"Line {line_number} of {source} lists {line}, which is not in {root}; add it.")
            yield image_path


def _read_polygons(path: Path, class_names: Mapping[int, str]) -> list[_Polygon]:
    polygons = []
    for line_number, line in read_lines(path):
        try:
            polygons.append(_parse_polygon(line, class_names))
        except ValueError as error:
            raise ValueError(f"Cannot use line {line_number} of {path}: {error}.") from error
    return polygons


def _parse_polygon(line: str, class_names: Mapping[int, str]) -> _Polygon:
    class_index, *coordinates = map(float, line.split())
    if class_index not in class_names:
        raise ValueError(f"the data set has no name for class {class_index:g}; add it to data.yaml or classes.txt")
    if len(coordinates) < MIN_POLYGON_COORDINATES or len(coordinates) % 2:
        raise ValueError("a row is a class and three or more x y pairs, and a box has no mask; export polygons")
    if not all(-MAX_OVERHANG <= coordinate <= 1 + MAX_OVERHANG for coordinate in coordinates):
        raise ValueError("coordinates must be fractions of the image, from 0 to 1")
    return _Polygon(class_names[int(class_index)], np.reshape(coordinates, (-1, 2)))


def _check_orphaned_labels(expected_paths: set[Path]) -> None:
    # A missing label file means background, but beside a file that matches no image it is probably misnamed.
    missing_paths = {path.parent: path for path in sorted(expected_paths) if not path.exists()}
    for directory, missing_path in missing_paths.items():
        for path in list_files(directory, [".txt"]):
            if path not in expected_paths and path.name != CLASS_LIST_FILE:
                raise FileNotFoundError(
                    f"{path} belongs to no image, and {missing_path.name} is missing; rename or remove it."
                )


def _check_oriented_boxes(polygons: Mapping[Path, list[_Polygon]], root: Path) -> None:
    # Refuse an oriented-box data set: all its rows are rectangles, and some are rotated.
    has_rotation = False
    for image_path, image_polygons in polygons.items():
        for _, points in image_polygons:
            if len(points) != 4:
                return
            corners = points * read_image_header(image_path).upright_size[::-1]
            if np.ptp(np.linalg.norm(corners - corners.mean(axis=0), axis=1)) > 0.1:
                return
            if not np.allclose(corners[0] + corners[2], corners[1] + corners[3], atol=0.1):
                return
            has_rotation |= bool(np.abs(corners[1] - corners[0]).min() > 1)
    if has_rotation:
        raise ValueError(f"All labels in {root} are oriented boxes, and a box has no mask; export polygons.")


def _rasterize_polygons(polygons: list[_Polygon], image_path: Path) -> ClassMasks:
    size = read_image_header(image_path).upright_size
    segmentations: dict[str, list[list[float]]] = defaultdict(list)
    for class_name, points in polygons:
        segmentations[class_name].append((points * size[::-1]).ravel().tolist())
    return {name: rasterize_segmentation(parts, size).view(np.uint8) for name, parts in segmentations.items()}
