"""Detects the layout of a set of masks, and indexes its frames by relative path. Images are optional."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from surgseg.annotations.base import AnnotatedDataset, UnannotatedPolicy, find_subdirectory, locate_path, walk_files
from surgseg.annotations.coco import find_coco_files, list_image_directories, read_coco_masks
from surgseg.annotations.dataset import find_mask_layouts, get_relative_parts
from surgseg.annotations.labelme import find_labelme_files, read_labelme, read_labelme_dataset
from surgseg.annotations.legend import ClassCodes, Code, find_label_values, infer_legend
from surgseg.annotations.mask_images import (
    MASK_SUFFIX,
    MaskLayout,
    list_label_images,
    read_binary_masks,
    read_class_file,
    read_label_image,
    read_mask_dataset,
)
from surgseg.annotations.splits import parse_split_name
from surgseg.annotations.yolo import LABEL_DIRECTORY, find_yolo_config, read_yolo_classes, read_yolo_dataset
from surgseg.inference.results import read_summary
from surgseg.media.arrays import ClassMasks, Size
from surgseg.media.coco import CocoFile, read_coco
from surgseg.media.coco.video import has_cvat_names
from surgseg.media.mask_folder import COCO_DIRECTORY
from surgseg.utils.files import list_directories

SHEET_FILE = "worst_frames.png"
"""An output of an evaluation, which is not a mask even if it was saved among masks."""

_IMAGE_DIRECTORY_NAMES = {"images", "jpegimages"}
_LAYOUT_DIRECTORY_NAMES = {*_IMAGE_DIRECTORY_NAMES, "masks", "annotations", "segmentationclass", "coco", "default"}

FrameKey = tuple[str, ...]
"""The parts of a frame's relative path, without the extension and the directories that only denote the layout."""


class Frame(NamedTuple):
    """The masks of one frame.

    Attributes:
        path: The file that identifies the frame in an error message.
        read_masks: Returns (H, W) masks of 0, 1 and `IGNORE_INDEX`. An absent class may be omitted.
        image_path: The image, if there is one.
        size: The height and width, if an annotation file states them.
    """

    path: Path
    read_masks: Callable[[], ClassMasks]
    image_path: Path | None = None
    size: Size | None = None


@dataclass(frozen=True)
class MaskSource:
    """Masks with class names.

    Attributes:
        root: The file or directory that was opened.
        frames: The frames by key.
        classes: The classes that occur.
        declared_classes: All classes, including unused ones. `None` if the format has no such list.
        codes: The value that each class would have in a label image, if the format numbers its classes.
        has_class_files: Whether each class has its own file in each frame.
        has_cvat_names: Whether the frames are named as CVAT names those of a video, counted from 0.
    """

    root: Path
    frames: dict[FrameKey, Frame]
    classes: list[str]
    declared_classes: Collection[str] | None
    codes: Mapping[str, Code] = field(default_factory=dict)
    has_class_files: bool = False
    has_cvat_names: bool = False


@dataclass(frozen=True)
class MaskFiles:
    """Mask images whose classes have no names yet.

    Attributes:
        root: The directory that was opened.
        keys: The key of each file.
        layouts: The layouts that pair the files with images. Without any, a directory in a key may be a class.
        unannotated: Whether to skip an image whose mask is empty.
    """

    root: Path
    keys: dict[Path, FrameKey]
    layouts: list[MaskLayout] = field(default_factory=list)
    unannotated: UnannotatedPolicy | None = None
    _value_cache: dict[bool, dict[Path, set[int]]] = field(default_factory=dict, init=False, repr=False)

    def find_values(self, uses_colors: bool = False) -> dict[Path, set[int]]:
        """Find the non-zero pixel values of each file. The result is cached.

        Args:
            uses_colors: Whether to read a palette image by its colors instead of its indices.

        Returns:
            The result of `find_label_values`.
        """
        if uses_colors not in self._value_cache:
            self._value_cache[uses_colors] = find_label_values(list(self.keys), uses_colors)
        return self._value_cache[uses_colors]

    def read_as_label_images(self, classes: ClassCodes, ignore: Code | None) -> MaskSource:
        """Interpret each file as the label image of one frame.

        Args:
            classes: The meaning of the pixel values.
            ignore: The value of unlabelled pixels.

        Returns:
            The masks.
        """
        if self.layouts:
            dataset = read_mask_dataset(self.layouts, classes, ignore, self.unannotated)
            frames = _index_dataset(dataset, self.root, self.layouts)
        else:
            legend = infer_legend(list(self.keys), classes, ignore)
            frames = _index_frames(
                (key, Frame(path, partial(read_label_image, path, legend, classes))) for path, key in self.keys.items()
            )
        return MaskSource(self.root, frames, list(classes), list(classes))

    def read_as_class_directories(self, level: int) -> MaskSource:
        """Interpret each file as the binary mask of one class in one frame.

        Args:
            level: The index of the class name in each key.

        Returns:
            The masks.

        Raises:
            ValueError: If two files have the same class and frame.
        """
        paths_by_frame: dict[FrameKey, dict[str, Path]] = defaultdict(dict)
        for path, key in self.keys.items():
            first_path = paths_by_frame[key[:level] + key[level + 1 :]].setdefault(unquote(key[level]), path)
            if first_path != path:
                raise ValueError(f"{first_path} and {path} denote the same frame; keep one.")
        frames = {
            key: Frame(next(iter(paths.values())), partial(read_binary_masks, paths))
            for key, paths in paths_by_frame.items()
        }
        classes = list(dict.fromkeys(unquote(key[level]) for key in self.keys.values()))
        codes = {name: int(name) for name in classes} if all(map(str.isdecimal, classes)) else {}
        return MaskSource(self.root, frames, classes, classes, codes, has_class_files=True)


def open_source(
    root: Path,
    classes: ClassCodes | None = None,
    ignore: Code | None = None,
    masks: str | None = None,
    images: str | None = None,
    unannotated: UnannotatedPolicy | None = None,
) -> MaskSource | MaskFiles:
    """Detect the layout of a set of masks.

    Args:
        root: A COCO file, a data set, a result, a directory of results, or a directory tree of mask images.
        classes: If it is a mapping, it overrides a data set's class file.
        ignore: The value of unlabelled pixels, for a data set with a class file.
        masks: The name of the mask directory, if it is not a usual one.
        images: The name of the image directory, likewise.
        unannotated: Whether to skip a listed image without annotations. By default the format decides.

    Returns:
        The masks, or the files if the layout does not name their classes.

    Raises:
        FileNotFoundError: If `root` does not exist or has no masks.
    """
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist.")
    if root.is_file():
        directory = root.parent.parent if root.parent.name.casefold() == "annotations" else root.parent
        return _open_coco({root: directory}, root, images, unannotated)
    if layouts := find_mask_layouts(root, images, masks):
        return _open_mask_layouts(layouts, root, classes, ignore, unannotated)
    if masks:
        raise FileNotFoundError(f"{root} has no mask directory {masks}/; check masks=.")
    if config_path := find_yolo_config(root):
        dataset = read_yolo_dataset(config_path, root, images or "images", unannotated)
        codes = {name: index + 1 for index, name in sorted(read_yolo_classes(config_path).items())}
        return MaskSource(root, _index_dataset(dataset, root), dataset.classes, list(codes), codes)
    if coco_directories := _find_coco_files(root):
        return _open_coco(coco_directories, root, images, unannotated)
    if labelme_paths := find_labelme_files(root):
        return _open_labelme(labelme_paths, root, images, unannotated)
    paths = list(walk_files(root))
    if any(_IMAGE_DIRECTORY_NAMES & {*map(str.casefold, path.relative_to(root).parts)} for path in paths):
        if layouts := find_mask_layouts(root, images, LABEL_DIRECTORY):
            return _open_mask_layouts(layouts, root, classes, ignore, unannotated)
        raise FileNotFoundError(
            f"{root} has images, but no masks/ beside them and no annotation files; "
            "pass the mask directory itself, or give its name in masks=."
        )
    return MaskFiles(root, _index_files(paths, root))


def _build_key(parts: Iterable[str], layout_names: Collection[str] = ()) -> FrameKey:
    *directories, file_name = parts
    directories = [name for name in directories if name.casefold() not in _LAYOUT_DIRECTORY_NAMES]
    stem = PurePosixPath(file_name).stem.removesuffix(MASK_SUFFIX)
    return *(name for name in directories if name not in layout_names), stem


def _index_files(paths: Iterable[Path], root: Path, layout_names: Collection[str] = ()) -> dict[Path, FrameKey]:
    keys = {path: _build_key(get_relative_parts(path, root), layout_names) for path in paths if path.name != SHEET_FILE}
    if not keys:
        hint = "run with --masks or --coco" if read_summary(root) else "expected mask images or annotation files"
        raise FileNotFoundError(f"{root} has no masks; {hint}.")
    return keys


def _index_frames(entries: Iterable[tuple[FrameKey, Frame]]) -> dict[FrameKey, Frame]:
    frames: dict[FrameKey, Frame] = {}
    for key, frame in entries:
        if frames.setdefault(key, frame) is not frame:
            raise ValueError(f"{frames[key].path} and {frame.path} denote the same frame; keep one.")
    return frames


def _index_dataset(dataset: AnnotatedDataset, root: Path, layouts: Iterable[MaskLayout] = ()) -> dict[FrameKey, Frame]:
    layout_names = {layout.image_directory.name for layout in layouts if layout.image_directory != layout.directory}
    return _index_frames(
        (_build_key(get_relative_parts(path, root), layout_names), Frame(path, read_masks, path))
        for path, read_masks, _ in dataset.images
    )


def _open_mask_layouts(
    layouts: list[MaskLayout],
    root: Path,
    classes: ClassCodes | None,
    ignore: Code | None,
    unannotated: UnannotatedPolicy | None,
) -> MaskSource | MaskFiles:
    legend = read_class_file(layouts[0], classes or [], ignore)
    codes = legend.codes if legend else {}
    if not any(any(walk_files(layout.image_directory)) for layout in layouts):
        paths = [path for layout in layouts for path in walk_files(layout.mask_directory)]
        files = MaskFiles(root, _index_files(paths, root, {layout.mask_directory.name for layout in layouts}))
        if legend:
            frames = _index_frames((key, Frame(path, partial(legend.read, path))) for path, key in files.keys.items())
            return MaskSource(root, frames, list(codes), list(codes), codes)
        is_result = all(read_summary(layout.directory) for layout in layouts)
        return files.read_as_class_directories(-2) if is_result else files
    label_paths = [path for layout in layouts for path in list_label_images(layout)]
    if label_paths and not legend:
        return MaskFiles(root, _index_files(label_paths, root), layouts, unannotated)
    dataset = read_mask_dataset(layouts, [], ignore, unannotated)
    frames = _index_dataset(dataset, root, layouts)
    return MaskSource(root, frames, dataset.classes, dataset.classes, codes, has_class_files=not legend)


def _find_coco_files(root: Path) -> dict[Path, Path]:
    # Map each COCO file to the directory of its export. Other JSON files, such as a tool's settings, are skipped.
    directories = [root, *list_directories(root)]
    directories += [directory / COCO_DIRECTORY for directory in directories[1:]]
    candidates: dict[Path, Path] = {}
    for directory in directories:
        for path in find_coco_files(directory):
            candidates.setdefault(path, directory)
    return {path: directory for path, directory in candidates.items() if _has_coco_keys(path)}


def _has_coco_keys(path: Path) -> bool:
    return re.search(rb'"(categories|category_id)"\s*:', path.read_bytes()) is not None


def _open_coco(
    directories: Mapping[Path, Path], root: Path, images: str | None, unannotated: UnannotatedPolicy | None
) -> MaskSource:
    files = {path: read_coco(path) for path in directories}
    classes = list(dict.fromkeys(name for coco in files.values() for name in coco.classes))
    entries = []
    for path, coco in files.items():
        directory, subset = directories[path], path.stem.removeprefix("instances_")
        prefix = [] if root.is_file() else get_relative_parts(directory, root)
        if list(directories.values()).count(directory) > 1:  # image names repeat between subsets
            prefix.append(subset)
        image_directories = list_image_directories(path, directory, parse_split_name(subset), images or "images")
        undeclared_classes = [name for name in classes if name not in coco.categories]
        keeps_unannotated = unannotated == "background" if unannotated else coco.is_exhaustive
        for entry in coco.images:
            if entry.annotations or keeps_unannotated:
                image_path = locate_path(entry.file_name, image_directories)
                parts = [*prefix, *filter(None, entry.file_name.split("/"))]
                key = _build_key(get_relative_parts(image_path, root) if image_path else parts)
                read_masks = partial(read_coco_masks, entry, image_path, undeclared_classes)
                entries.append((key, Frame(path / entry.file_name.lstrip("/"), read_masks, image_path, entry.size)))
    first_codes, *other_codes = map(_number_categories, files.values())
    return MaskSource(
        root,
        _index_frames(entries),
        classes,
        declared_classes=list(dict.fromkeys(name for coco in files.values() for name in coco.categories)),
        codes=first_codes if all(codes == first_codes for codes in other_codes) else {},
        has_cvat_names=all(
            coco.is_from_writer or has_cvat_names([Path(entry.file_name) for entry in coco.images])
            for coco in files.values()
        ),
    )


def _number_categories(coco: CocoFile) -> dict[str, Code]:
    """Return the category IDs, counted from 1. An unused ID 0 may be the background, or Roboflow's supercategory."""
    ids = {name: value for name, value in coco.category_ids.items() if isinstance(value, int)}
    if len(ids) < len(coco.categories):
        return {}
    for name, value in list(ids.items()):
        if value == 0 and name not in coco.classes and (coco.is_exhaustive or "background" in name.casefold()):
            del ids[name]
    offset = int(0 in ids.values())
    return {name: ids[name] + offset for name in sorted(ids, key=ids.__getitem__)}


def _open_labelme(
    paths: list[Path], root: Path, images: str | None, unannotated: UnannotatedPolicy | None
) -> MaskSource:
    image_root = (images and find_subdirectory(root, images)) or root
    if any(walk_files(image_root)):
        dataset = read_labelme_dataset(paths, image_root, unannotated)
        return MaskSource(root, _index_dataset(dataset, root), dataset.classes, None)
    documents = {path: read_labelme(path) for path in paths}
    classes = sorted({name for document in documents.values() for name in document.classes})
    entries = []
    for path, document in documents.items():
        if document.size is None:
            raise ValueError(f"{path} has neither an image nor imageHeight and imageWidth; add either.")
        if document.shapes or unannotated == "background":
            read_masks = partial(document.rasterize, document.size, classes)
            entries.append((_build_key(path.relative_to(root).parts), Frame(path, read_masks, size=document.size)))
    return MaskSource(root, _index_frames(entries), classes, None)
