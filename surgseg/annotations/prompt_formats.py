"""Converts binary masks, indexed PNG files, LabelMe files and COCO files to prompts. Masks are decoded lazily."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from surgseg.annotations.base import find_subdirectory, locate_path
from surgseg.annotations.coco import list_image_directories
from surgseg.annotations.frame_matching import ObjectKey, PromptedImage, PromptSource
from surgseg.annotations.labelme import BACKGROUND_LABEL, LabelMeFile, LabelMeShape, read_embedded_image, read_labelme
from surgseg.annotations.mask_images import VOC_IMAGE_DIRECTORY, VOC_MASK_DIRECTORY
from surgseg.annotations.prompts import Box, LazyMask, Point
from surgseg.media.arrays import IGNORE_INDEX, Mask, Size
from surgseg.media.coco import ANNOTATION_FILE, CocoAnnotation, CocoImage, read_coco
from surgseg.media.coco.document import MAX_COCO_MEGABYTES, AnnotationDocument
from surgseg.media.coco.video import find_annotation_file
from surgseg.media.frame_names import split_frame_name
from surgseg.media.images import (
    COLOR_FLAG,
    find_unique_values,
    get_label_codes,
    get_palette_colors,
    has_soft_edges,
    is_jpeg,
    open_image,
    read_mask,
)
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, find_mask_root
from surgseg.utils.documents import read_document
from surgseg.utils.files import list_directories, list_files

MAX_INDEXED_OBJECTS = 64
VISIBLE_KEYPOINT = 2
MAX_VIDEO_DIRECTORY_DEPTH = 3
"""The depth of a video's directory in DAVIS: `Annotations/480p/<video>`."""
IMAGE_DIRECTORIES = ("images", VOC_IMAGE_DIRECTORY)
RESULT_FILES = ("summary.json", "model_labels.json")
"""One of these is beside the `masks/` that `surgseg run` and `surgseg label` write."""

_Objects = dict[ObjectKey, list[Any]]


class _FormatKeys(AnnotationDocument):
    """The top-level keys that distinguish a LabelMe file from a COCO file."""

    shapes: Any = None
    annotations: Any = None


def read_prompt_sources(path: Path, default_size: Size | None, video_names: Collection[str]) -> list[PromptSource]:
    """Detect the format of a file or directory of prompts, and read it.

    Args:
        path: A directory of masks, an indexed PNG or LabelMe file or a directory of them, or a COCO file or export.
        default_size: The height and width for annotations that state none.
        video_names: The names of the videos. If `path` holds no prompts itself, directories with these names are read.

    Returns:
        The content of `path`, or of each video's directory below it. Each has at least one prompt.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If it holds no prompts in a known format.
    """
    expected = "expected <object>/frame_0001.png, indexed PNG files, or a LabelMe or COCO file"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; {expected}.")
    if path.is_file() and path.suffix.lower() not in (".json", ".png"):
        raise ValueError(f"{path} is neither a JSON nor a PNG file; {expected}.")
    sources = [_read_detected_format(path, default_size, video_names)]
    if not sources[0].annotated_images:
        directories = _find_video_directories(path, video_names, MAX_VIDEO_DIRECTORY_DEPTH)
        sources = [_read_detected_format(directory, default_size, ()) for directory in directories]
    if not (sources := [source for source in sources if source.annotated_images]):
        raise ValueError(f"{path} holds no prompts; {expected}, there or in a directory named after the video.")
    for first, second in combinations(sources, 2):
        if set(video_names).intersection(first.path.relative_to(path).parts, second.path.relative_to(path).parts):
            raise ValueError(f"{first.path} and {second.path} hold prompts for the same video; pass one of them.")
    return sources


def read_object_directories(root: Path) -> PromptSource:
    """Read `<object>/<frame>.png`. Each mask is validated, and then passed on as its path.

    Args:
        root: The directory that holds the object directories.

    Returns:
        One listed image for each mask.
    """
    images = [
        PromptedImage(root / path.name, {ObjectKey(unquote(directory.name)): [path]}, read_mask(path).shape[:2])
        for directory in list_directories(root)
        for path in list_files(directory)
    ]
    return PromptSource(root, images, has_frame_numbers=any((root.parent / name).is_file() for name in RESULT_FILES))


def _find_video_directories(parent: Path, video_names: Collection[str], max_depth: int) -> Iterator[Path]:
    for directory in list_directories(parent) if max_depth else ():
        if directory.name in video_names:
            yield directory
        elif directory.name not in IMAGE_DIRECTORIES:
            yield from _find_video_directories(directory, video_names, max_depth - 1)


def _read_detected_format(path: Path, default_size: Size | None, video_names: Collection[str]) -> PromptSource:
    if path.suffix.lower() == ".png" and path.is_file():
        return _read_indexed_masks(path, [[path]])
    json_paths = [path] if path.is_file() else list_files(path, [".json"])
    keys = {file: read_document(file, _FormatKeys, "a LabelMe or COCO file", MAX_COCO_MEGABYTES) for file in json_paths}
    if labelme_paths := [file for file in json_paths if keys[file].shapes is not None]:
        return _read_labelme_files(path, labelme_paths, default_size)
    has_coco_file = any(file_keys.annotations is not None for file_keys in keys.values())
    if path.is_file() or has_coco_file or list_files(path / ANNOTATION_FILE.parent, [".json"]):
        return _read_coco_file(find_annotation_file(path), default_size)
    if voc_directory := find_subdirectory(path, VOC_MASK_DIRECTORY):
        raise ValueError(
            f"{path} is a Pascal VOC or CVAT mask export; export it as COCO, or pass {voc_directory} if its masks are "
            "indexed."
        )
    root = find_mask_root(path)
    if root == path and (path / COCO_DIRECTORY / ANNOTATION_FILE).is_file():
        return _read_coco_file(path / COCO_DIRECTORY / ANNOTATION_FILE, default_size)
    mask_paths = [paths for directory in list_directories(root) if (paths := list_files(directory))]
    directory = find_subdirectory(path, MASK_DIRECTORY) or path
    is_cutie_workspace = directory != path and _list_frame_files(directory) and list_files(directory)
    if not mask_paths or is_cutie_workspace or any(map(_has_annotation_files, mask_paths)):
        return _read_indexed_masks(directory, [list_files(directory, [".png"])])
    if any(_is_video_directory(paths, video_names) for paths in mask_paths):
        return replace(_read_indexed_masks(root, mask_paths), has_video_directories=True)
    return read_object_directories(root)


def _has_annotation_files(image_paths: list[Path]) -> bool:
    # Images beside LabelMe files or Roboflow's COCO file are frames, and no masks.
    stems = {"_annotations.coco", *(path.stem for path in image_paths)}
    return any(path.stem in stems for path in list_files(image_paths[0].parent, [".json"]))


def _require_size(size: Size | None, path: Path) -> Size:
    if size is None:
        raise ValueError(f"{path} does not state its image's width and height; export it again.")
    return size


def _build_box(edges: Iterable[float], path: Path) -> Box:
    try:
        return Box(*map(float, edges))
    except ValueError as error:
        raise ValueError(f"{path} has a rectangle without an area; remove it.") from error


def _list_frame_files(directory: Path) -> list[Path]:
    # List the frames of a directory of masks: Cutie's `images/` beside `masks/`, or the mirror in DAVIS' `JPEGImages/`.
    directory = directory.absolute()
    if directory.name == MASK_DIRECTORY:
        return list_files(directory.with_name("images"))
    for parent in directory.parents[:2]:
        if parent.name.casefold() == "annotations":
            mirror = find_subdirectory(parent.parent, str(VOC_IMAGE_DIRECTORY / directory.relative_to(parent)))
            return list_files(mirror) if mirror else []
    return []


def _is_video_directory(paths: list[Path], video_names: Collection[str]) -> bool:
    # Distinguish `<video>/00000.png`, which has one index per object, from `<object>/frame_0001.png`.
    directory = paths[0].parent.absolute()
    is_davis_layout = _list_frame_files(directory) or "Annotations" in directory.parts[-3:-1]
    has_bare_numbers = all(path.stem.isdigit() for path in paths)
    if is_davis_layout and has_bare_numbers:
        return True
    indices: set[int] = set()
    for path in paths:
        image = open_image(path)
        if is_jpeg(path) or image.mode not in ("P", "L"):
            return False
        values = find_unique_values(np.asarray(image))
        # A grey file with only 0 and 255 is a binary mask, and so is one with soft edges.
        if (image.mode == "L" and values == {0, IGNORE_INDEX}) or (len(values) > 4 and has_soft_edges(image)):
            return False
        indices |= {value for value in values if 0 < value <= MAX_INDEXED_OBJECTS}
    return len(indices) > 1 or (has_bare_numbers and directory.name in video_names)


def _read_indexed_masks(source_path: Path, videos: list[list[Path]]) -> PromptSource:
    # Read label images in which index N is `object_N`.
    # An index that a file lacks is not prompted there: YouTube-VOS annotates an object only where it first appears.
    # 255 is void beside other indices, and otherwise the foreground of binary masks.
    images, siblings, frame_files = [], [], []
    for paths in filter(None, videos):
        contents = {path: _read_indices(path) for path in paths}
        is_binary = all(indices <= {IGNORE_INDEX} for indices, _ in contents.values())
        for path, (indices, size) in contents.items():
            if indices == {IGNORE_INDEX} and not is_binary:
                raise ValueError(
                    f"{path} has only the value 255, which is void beside indices; use the object's index."
                )
            objects: _Objects = {
                ObjectKey(f"object_{1 if is_binary else index}"): [LazyMask(size, partial(_decode_index, path, index))]
                for index in sorted(indices)
                if is_binary or index != IGNORE_INDEX
            }
            images.append(PromptedImage(path, objects, size))
        siblings += list_files(paths[0].parent, [".png"])
        frame_files += _list_frame_files(paths[0].parent)
    return PromptSource(source_path, images, siblings=siblings, frame_files=frame_files, may_count_from_zero=True)


def _read_indices(path: Path) -> tuple[set[int], Size]:
    image = open_image(path)
    indices = find_unique_values(get_label_codes(image)) - {0}
    colors = get_palette_colors(image) if image.mode == "P" else {}
    is_reordered = colors.get(0, 0) != 0 and 0 in colors.values()
    is_continuous = len(indices) > MAX_INDEXED_OBJECTS or (
        len(indices) > 1 and image.mode != "P" and has_soft_edges(image)
    )
    if is_reordered or is_continuous or max(indices, default=0) >= COLOR_FLAG:
        raise ValueError(
            f"{path} is not an indexed mask with 0 for the background and one index per object; "
            "save a binary mask as <object>/frame_0001.png."
        )
    return indices, (image.height, image.width)


def _decode_index(path: Path, index: int) -> Mask:
    return np.asarray(get_label_codes(open_image(path)) == index)


def _read_labelme_files(source_path: Path, paths: list[Path], default_size: Size | None) -> PromptSource:
    images = []
    for path in paths:
        document = read_labelme(path)
        image_path = path.parent / (document.posix_image_path or path.name)
        # LabelMe keeps `imagePath` when a user renames the file to state its frame.
        is_renamed = split_frame_name(path).is_labelled and not split_frame_name(image_path).is_labelled
        objects = _convert_labelme_shapes(document, path, default_size)
        find_content = partial(_find_labelme_image, path, image_path)
        images.append(PromptedImage(path if is_renamed else image_path, objects, document.size, find_content))
    directories = {image.path.parent for image in images}
    frame_files = [path for directory in directories for path in list_files(directory)]
    return PromptSource(source_path, images, siblings=list_files(paths[0].parent, [".json"]), frame_files=frame_files)


def _find_labelme_image(path: Path, image_path: Path) -> Path | bytes | None:
    matches = (file for file in list_files(image_path.parent) if file.stem == image_path.stem)
    return next(matches, None) or read_embedded_image(path)


def _convert_labelme_shapes(document: LabelMeFile, path: Path, default_size: Size | None) -> _Objects:
    # Convert rectangles to boxes, points to points, and all other shapes to masks.
    # A background point is a negative point for each object that has a box or a point, or only for those of its group.
    objects: _Objects = {}
    regions, background_points = [], []
    for shape in document.shapes:
        key = ObjectKey(shape.label, shape.group_id)
        if shape.is_point and shape.label == BACKGROUND_LABEL:
            background_points += [(shape.group_id, Point(x, y, negative=True)) for x, y in shape.points]
        elif shape.is_point and shape.label in document.classes:
            labelled_points = zip(shape.points, shape.point_labels or [1] * len(shape.points), strict=True)
            objects.setdefault(key, []).extend(Point(x, y, negative=not label) for (x, y), label in labelled_points)
        elif shape.shape_type == "rectangle" and shape.label in document.classes:
            objects.setdefault(key, []).append(_build_box(shape.bounds, path))
        else:
            regions.append(shape)
    for key, parts in objects.items():
        parts += [point for group_id, point in background_points if group_id in (None, key.instance_id)]
    for key in dict.fromkeys(ObjectKey(shape.label, shape.group_id) for shape in regions):
        if key.label in document.classes:
            size = _require_size(document.size or default_size, path)
            objects.setdefault(key, []).append(LazyMask(size, partial(_rasterize_labelme_object, regions, key, size)))
    return objects


def _rasterize_labelme_object(shapes: list[LabelMeShape], key: ObjectKey, size: Size) -> Mask:
    mask = np.zeros(size, bool)
    for shape in shapes:
        mask[shape.rasterize(size)] = (shape.label, shape.group_id) == key
    return mask


def _read_coco_file(path: Path, default_size: Size | None) -> PromptSource:
    coco = read_coco(path, require_masks=False)
    directory = path.parent.parent if path.parent.name.casefold() == "annotations" else path.parent
    get_image_directories = cache(partial(list_image_directories, path, directory, None))
    images = [
        PromptedImage(
            path / image.file_name.lstrip("/"),
            _convert_coco_annotations(image, default_size),
            image.size,
            partial(lambda file_name: locate_path(file_name, get_image_directories()), image.file_name),
        )
        for image in coco.images
    ]
    return PromptSource(path, images, is_coco=True, has_frame_numbers=coco.is_from_writer)


def _convert_coco_annotations(image: CocoImage, default_size: Size | None) -> _Objects:
    objects: _Objects = {}
    segmented: dict[ObjectKey, list[CocoAnnotation]] = {}
    for annotation in image.annotations:
        key = ObjectKey(annotation.class_name, annotation.track_id)
        parts = objects.setdefault(key, [])
        if annotation.segmentation is None:
            parts += _convert_box_and_keypoints(annotation, image)
        else:
            segmented.setdefault(key, []).append(annotation)
    for key, annotations in segmented.items():
        size = _require_size(image.size or default_size, image.source)
        object_image = replace(image, annotations=annotations)
        object_image.check_size(size)
        objects[key].insert(0, LazyMask(size, partial(_rasterize_coco_object, object_image, size)))
    return objects


def _rasterize_coco_object(image: CocoImage, size: Size) -> Mask:
    (mask,) = image.rasterize(size).values()
    return mask


def _convert_box_and_keypoints(annotation: CocoAnnotation, image: CocoImage) -> Iterator[Box | Point]:
    # Convert the box and the visible keypoints. A box that only spans the keypoints does not outline the object.
    location = f"In {image.source}, {annotation.class_name!r} in {image.file_name}"
    if annotation.rotation % 180:
        raise ValueError(f"{location} is a rotated box; draw an axis-aligned box or a polygon.")
    if len(annotation.keypoints) % 3:
        raise ValueError(f"{location} has keypoints that are not x, y, visibility triples; export it again.")
    keypoints = np.reshape(annotation.keypoints, (-1, 3))
    labelled = keypoints[keypoints[:, 2] > 0, :2]
    points = [Point(x, y) for x, y, visibility in keypoints.tolist() if visibility == VISIBLE_KEYPOINT]
    if annotation.box:
        left, top, width, height = annotation.box
        edges = (left, top, left + width, top + height)
        if not (points and np.allclose([*labelled.min(axis=0), *labelled.max(axis=0)], edges, atol=1)):
            yield _build_box(edges, image.source)
    elif not points:
        raise ValueError(f"{location} has no mask, box or visible keypoint; draw one.")
    yield from points
