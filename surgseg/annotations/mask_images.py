"""Masks as image files: one label image per image, or one directory of binary masks per class.

| Layout | Images | Masks | Also read |
|---|---|---|---|
| Mirrored directories | `images/` | `masks/`, or `masks/<class>/` | |
| DAVIS | `JPEGImages/` | `Annotations/` | Splits in `ImageSets/` |
| Pascal VOC, CVAT | `JPEGImages/` | `SegmentationClass/` | Splits in `ImageSets/`, classes in `labelmap.txt` |
| LabelMe's `labelme2voc` | `JPEGImages/` | `SegmentationClass/` or `...PNG/` | Classes in `class_names.txt` |
| Roboflow | `<name>.jpg` | `<name>_mask.png` | Classes in `_classes.csv` |

`surgseg.media.mask_folder` writes binary masks.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from surgseg.annotations.base import (
    AnnotatedDataset,
    AnnotatedImage,
    UnannotatedPolicy,
    find_subdirectory,
    orient_masks,
    read_lines,
    walk_files,
)
from surgseg.annotations.legend import ClassCodes, Code, Legend, PixelValue, encode_pixel_values, infer_legend
from surgseg.annotations.splits import Split, search_split_word, select_strictest_split
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks
from surgseg.media.images import read_image_header, read_mask
from surgseg.media.mask_folder import MASK_DIRECTORY
from surgseg.utils.files import IMAGE_SUFFIXES, list_directories
from surgseg.utils.tables import read_text_table

VOC_IMAGE_DIRECTORY = "JPEGImages"
VOC_MASK_DIRECTORY = "SegmentationClass"
ROBOFLOW_CLASS_FILE = "_classes.csv"
ROBOFLOW_COLUMNS = ("Pixel Value", "Class")
CVAT_CLASS_FILE = "labelmap.txt"
LABELME_CLASS_FILE = "class_names.txt"
OTHER_MASK_DIRECTORIES = (VOC_MASK_DIRECTORY, f"{VOC_MASK_DIRECTORY}PNG", "Annotations")
MASK_SUFFIX = "_mask"
VOC_VOID_COLOR = (224, 224, 192)


class MaskLayout(NamedTuple):
    """The directory of a data set or of a split, its image directory and its mask directory, which may be the same."""

    directory: Path
    image_directory: Path
    mask_directory: Path


def find_mask_layout(directory: Path, images: str | None = None, masks: str | None = None) -> MaskLayout | None:
    """Find the image and mask directories of a data set or of a split.

    Args:
        directory: The directory to search.
        images: The name or path of the image directory. By default the layouts' usual names are tried.
        masks: The name or path of the mask directory, likewise.

    Returns:
        The layout, or `None` if there is no mask directory. The image directory need not exist.
    """
    image_directory = find_subdirectory(directory, *([images] if images else ["images", VOC_IMAGE_DIRECTORY]))
    mask_directory = find_subdirectory(directory, masks or MASK_DIRECTORY)
    if not mask_directory and not masks:
        if (directory / ROBOFLOW_CLASS_FILE).is_file():
            return MaskLayout(directory, directory, directory)
        candidates = (find_subdirectory(directory, name) for name in OTHER_MASK_DIRECTORIES)
        mask_directory = next((path for path in candidates if path and _holds_mask_images(path)), None)
        if not image_directory and not (directory / CVAT_CLASS_FILE).is_file():
            return None
    if not mask_directory:
        return None
    return MaskLayout(directory, image_directory or directory / (images or "images"), mask_directory)


def read_mask_dataset(
    layouts: list[MaskLayout], classes: ClassCodes, ignore: Code | None, unannotated: UnannotatedPolicy | None = None
) -> AnnotatedDataset:
    """Read a data set of mask images.

    Args:
        layouts: The layout of the data set, or of each split.
        classes: The meaning of the values in label images. A class file overrides a list of names.
        ignore: The value of unlabelled pixels in label images.
        unannotated: By default an empty mask is background, except from CVAT, which writes one for every frame.

    Returns:
        The classes and the labelled images.
    """
    class_names: list[str] = []
    images: list[AnnotatedImage] = []
    label_paths: dict[MaskLayout, dict[Path, Path]] = {}
    for layout in layouts:
        image_paths = _index_images(layout)
        class_directories = _find_class_directories(layout)
        class_names += [directory.name for directory in class_directories]
        binary_paths: dict[Path, dict[str, Path]] = {}
        for directory in class_directories:
            for image_path, mask_path in _pair_masks(image_paths, directory, layout).items():
                binary_paths.setdefault(image_path, {})[directory.name] = mask_path
        if not class_directories:
            label_paths[layout] = _pair_masks(image_paths, layout.mask_directory, layout)
        _check_missing_masks(image_paths.values(), {*binary_paths, *label_paths.get(layout, ())}, layout)
        binary_images = [
            _build_image(image_path, partial(read_binary_masks, paths), next(iter(paths.values())))
            for image_path, paths in binary_paths.items()
        ]
        images += _apply_layout_metadata(binary_images, layout, unannotated)

    all_label_paths = [path for paths in label_paths.values() for path in paths.values()]
    is_inferred = any(paths and not read_class_file(layout, classes, ignore) for layout, paths in label_paths.items())
    inferred_legend = infer_legend(all_label_paths, classes, ignore) if is_inferred else None
    for layout, paths in label_paths.items():
        legend = read_class_file(layout, classes, ignore) or inferred_legend
        class_names += legend.codes if legend else classes
        label_images = [
            _build_image(image_path, partial(read_label_image, path, legend, classes), path)
            for image_path, path in paths.items()
        ]
        images += _apply_layout_metadata(label_images, layout, unannotated)
    return AnnotatedDataset(list(dict.fromkeys(class_names)), images)


def list_label_images(layout: MaskLayout) -> list[Path]:
    """List the label images of a layout.

    Args:
        layout: The layout of a data set or of a split.

    Returns:
        The files, or an empty list if the layout has one directory per class.
    """
    if _find_class_directories(layout):
        return []
    return [path for path in walk_files(layout.mask_directory) if _is_mask_file(path, layout)]


def _index_by_stem(directory: Path, paths: Iterable[Path]) -> dict[Path, Path]:
    # Index files by their path relative to `directory`, without the extension.
    index: dict[Path, Path] = {}
    for path in paths:
        first_path = index.setdefault(path.relative_to(directory).with_suffix(""), path)
        if first_path != path:
            raise ValueError(f"{first_path} and {path.name} differ only in their extension; keep one.")
    return index


def _holds_mask_images(directory: Path) -> bool:
    # `annotations/` is also the name for COCO and LabelMe files, which may have previews beside them.
    return not any(walk_files(directory, [".json"])) and any(walk_files(directory, [".png"]))


def _index_images(layout: MaskLayout) -> dict[Path, Path]:
    directory = layout.image_directory
    paths = (path for path in walk_files(directory) if not _is_mask_file(path, layout))
    if not (index := _index_by_stem(directory, paths)):
        raise FileNotFoundError(
            f"{layout.directory} has no {directory.name}/ with image files; name their directory in images=."
        )
    return index


def _is_mask_file(path: Path, layout: MaskLayout) -> bool:
    if layout.mask_directory == layout.image_directory:
        return path.stem.endswith(MASK_SUFFIX)
    innermost = max(layout.image_directory, layout.mask_directory, key=lambda directory: len(directory.parts))
    return path.is_relative_to(innermost) == (innermost == layout.mask_directory)


def _find_class_directories(layout: MaskLayout) -> list[Path]:
    """Return the subdirectories of the mask directory, unless they mirror sequences in the image directory."""
    subdirectories = list_directories(layout.mask_directory)
    is_mirrored = any(find_subdirectory(layout.image_directory, path.name) for path in subdirectories)
    return [] if is_mirrored else subdirectories


def _pair_masks(image_paths: Mapping[Path, Path], directory: Path, layout: MaskLayout) -> dict[Path, Path]:
    # Map each image that has a mask in `directory` to that mask.
    folded_paths = {(str(stem.parent).casefold(), stem.name): path for stem, path in image_paths.items()}
    mask_paths = (path for path in walk_files(directory) if _is_mask_file(path, layout))
    pairs: dict[Path, Path] = {}
    for stem, mask_path in _index_by_stem(directory, mask_paths).items():
        keys = [(str(stem.parent).casefold(), name) for name in (stem.name, stem.name.removesuffix(MASK_SUFFIX))]
        image_path = image_paths.get(stem) or folded_paths.get(keys[0]) or folded_paths.get(keys[1])
        if not image_path:
            raise FileNotFoundError(
                f"{mask_path} has no image of the same name in {layout.image_directory}; add one, or remove the mask."
            )
        if pairs.setdefault(image_path, mask_path) != mask_path:
            raise ValueError(f"{pairs[image_path]} and {mask_path} are masks of the same image; keep one.")
    return pairs


def _check_missing_masks(image_paths: Iterable[Path], labelled_paths: set[Path], layout: MaskLayout) -> None:
    # Refuse a gap in a labelled sequence: its mask may be empty or lost. DAVIS and Pascal VOC label only a subset.
    if VOC_IMAGE_DIRECTORY.casefold() in (part.casefold() for part in layout.image_directory.parts[-2:]):
        return
    labelled_directories = {path.parent for path in labelled_paths}
    for path in image_paths:
        if path not in labelled_paths and path.parent in labelled_directories:
            raise FileNotFoundError(
                f"{path} has no mask of the same name in {layout.mask_directory}; add it, even if it is empty."
            )


def read_class_file(layout: MaskLayout, classes: ClassCodes, ignore: Code | None) -> Legend | None:
    """Read Roboflow's or CVAT's class file.

    Args:
        layout: The layout that may have one.
        classes: If it is a mapping, it overrides the file.
        ignore: The value of unlabelled pixels.

    Returns:
        The legend, or `None` if no file applies.
    """
    if isinstance(classes, Mapping):
        return None
    if (path := layout.directory / ROBOFLOW_CLASS_FILE).is_file():
        return _read_roboflow_classes(path, ignore)
    if not layout.mask_directory.name.casefold().startswith(VOC_MASK_DIRECTORY.casefold()):
        return None
    if (path := layout.directory / CVAT_CLASS_FILE).is_file():
        return _read_cvat_classes(path, ignore)
    if (path := layout.directory / LABELME_CLASS_FILE).is_file():
        # The first line is the background, and `labelme2voc` writes `__ignore__` as 255.
        names = [name for _, name in read_lines(path) if name != "__ignore__"][1:]
        return Legend({name: index for index, name in enumerate(names, 1)}, IGNORE_INDEX if ignore is None else ignore)
    return None


def _read_roboflow_classes(path: Path, ignore: Code | None) -> Legend:
    rows = dropwhile(lambda row: not {*ROBOFLOW_COLUMNS} <= {*row.cells}, read_text_table(path).rows)
    if not (header := next(rows, None)):
        raise ValueError(f"{path} lacks the columns {ROBOFLOW_COLUMNS}; add them, or pass the values in classes=.")
    values: dict[str, list[PixelValue]] = {}
    for line_number, cells in rows:
        value, name = map(dict(zip(header.cells, cells, strict=False)).get, ROBOFLOW_COLUMNS)
        if not (value and value.isdecimal() and name):
            raise ValueError(f"Line {line_number} of {path} needs an integer pixel value and a class; got {cells}.")
        if int(value) != 0:
            values.setdefault(name, []).append(int(value))
    return Legend({name: {"any_of": class_values} for name, class_values in values.items()}, ignore)


def _read_cvat_classes(path: Path, ignore: Code | None) -> Legend:
    codes: dict[str, Code] = {}
    for line_number, line in read_lines(path):
        if line.startswith("#"):
            continue
        if not (match := re.fullmatch(r"(.*\S)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:[^:]*){0,2}", line)):
            raise ValueError(f"Line {line_number} of {path} is not name:red,green,blue::; correct it.")
        codes[match[1]] = [int(channel) for channel in match.group(2, 3, 4)]
    background = tuple(encode_pixel_values(codes.pop("background", 0)))
    void_color = codes.pop("ignored", VOC_VOID_COLOR)
    return Legend(codes, void_color if ignore is None else ignore, background)


def _apply_layout_metadata(
    images: list[AnnotatedImage], layout: MaskLayout, unannotated: UnannotatedPolicy | None
) -> list[AnnotatedImage]:
    # Drop the unannotated images that are to be skipped, and assign the splits that `ImageSets/` lists.
    if unannotated == "skip" or (unannotated is None and (layout.directory / CVAT_CLASS_FILE).is_file()):
        images = [image for image in images if any(mask.any() for mask in image.read_masks().values())]
    if not (splits := _read_image_sets(layout.directory)):
        return images
    assigned_images = []
    for image in images:
        parts = image.path.relative_to(layout.image_directory).with_suffix("").parts
        keys = ["/".join(parts), "/".join(parts[-2:]), image.path.parent.name]
        assigned_images.append(image._replace(split=select_strictest_split(map(splits.get, keys))))
    return assigned_images


def _read_image_sets(directory: Path) -> dict[str, Split | None]:
    # Map entries to splits: image stems (Pascal VOC), sequences (DAVIS 2017) or `sequence/stem` (DAVIS 2016).
    list_directory = find_subdirectory(directory, "ImageSets/Segmentation", "ImageSets")
    splits: dict[str, Split | None] = {}
    for path in walk_files(list_directory, [".txt"]) if list_directory else ():
        split = search_split_word(path.stem)
        for _, entry in read_lines(path):
            if entry.lstrip("/").startswith(f"{VOC_IMAGE_DIRECTORY}/"):
                entry = "/".join(entry.split()[0].lstrip("/").split("/")[1:][-2:])
            suffix = PurePosixPath(entry).suffix
            for key in (entry, entry.removesuffix(suffix)) if suffix.lower() in IMAGE_SUFFIXES else (entry,):
                splits[key] = select_strictest_split([splits.get(key), split])
    return splits


def read_binary_masks(paths: Mapping[str, Path]) -> ClassMasks:
    """Read one binary mask per class.

    Args:
        paths: The file of each class.

    Returns:
        An (H, W) mask of 0 and 1 for each class.
    """
    return {name: read_mask(path).view(np.uint8) for name, path in paths.items()}


def read_label_image(path: Path, legend: Legend | None, classes: ClassCodes) -> ClassMasks:
    """Read a label image, or the binary mask of a single class.

    Args:
        path: The image file.
        legend: The result of `infer_legend`.
        classes: The classes that it was inferred for.

    Returns:
        An (H, W) mask of 0, 1 and `IGNORE_INDEX` for each class.
    """
    return legend.read(path) if legend else read_binary_masks(dict.fromkeys(classes, path))


def _build_image(image_path: Path, read_masks: Callable[[], ClassMasks], mask_path: Path) -> AnnotatedImage:
    return AnnotatedImage(image_path, partial(_read_upright_masks, read_masks, mask_path, image_path))


def _read_upright_masks(read_masks: Callable[[], ClassMasks], mask_path: Path, image_path: Path) -> ClassMasks:
    # A mask file with an EXIF orientation of its own is already upright when it is decoded.
    if read_image_header(image_path).orientation != 1 and read_image_header(mask_path).orientation == 1:
        return orient_masks(read_masks(), image_path)
    return read_masks()
