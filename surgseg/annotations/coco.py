"""COCO data sets, as CVAT, Roboflow and Label Studio export them. `surgseg.media.coco` parses and writes the files."""

from functools import partial
from pathlib import Path

import numpy as np

from surgseg.annotations.base import (
    AnnotatedDataset,
    AnnotatedImage,
    UnannotatedPolicy,
    find_subdirectory,
    locate_path,
    orient_masks,
)
from surgseg.annotations.splits import Split, infer_sibling_splits, parse_split_name, search_split_word
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks
from surgseg.media.coco import CocoImage, read_coco
from surgseg.media.images import read_image_header
from surgseg.utils.files import list_directories, list_files


def find_coco_files(directory: Path) -> list[Path]:
    """Find the candidates for COCO files in a directory and in its `annotations/`.

    Args:
        directory: The directory of a data set or of a split.

    Returns:
        The `instances_*.json` files, beside which other files hold no masks, or else all JSON files.
    """
    paths = list_files(directory, [".json"])
    if annotation_directory := find_subdirectory(directory, "annotations"):
        paths += list_files(annotation_directory, [".json"])
    return [path for path in paths if path.name.startswith("instances_")] or paths


def list_image_directories(coco_path: Path, directory: Path, split: Split | None, images: str = "images") -> list[Path]:
    """List the directories that may hold a COCO file's images.

    Args:
        coco_path: The COCO file.
        directory: The directory in which `find_coco_files` found it.
        split: The split that the file's name denotes.
        images: The name of the image directory.

    Returns:
        The directories, with those of the file's own subset first, because image names repeat between subsets.
    """
    subset = coco_path.stem.removeprefix("instances_").casefold()
    image_directory = find_subdirectory(directory, images)
    subdirectories = [*(list_directories(image_directory) if image_directory else ()), *list_directories(directory)]
    name_matches = [path for path in subdirectories if path.name.casefold() == subset]
    split_matches = [path for path in subdirectories if split and search_split_word(path.name) == split]
    parents = [*(name_matches or split_matches), directory]
    return [path for parent in parents for path in (find_subdirectory(parent, images), parent) if path]


def read_coco_dataset(
    directories: list[Path], root: Path, images: str = "images", unannotated: UnannotatedPolicy | None = None
) -> AnnotatedDataset:
    """Read the COCO files of a data set. A class that a file does not declare is unlabelled in that file's images.

    Args:
        directories: The directories that hold COCO files.
        root: The data set's directory.
        images: The name of the image directory.
        unannotated: By default an image without annotations is skipped, unless its file `is_exhaustive`.

    Returns:
        The classes that have an annotation, and the labelled images.

    Raises:
        FileNotFoundError: If a labelled image is missing.
    """
    splits = _infer_file_splits(directories, root)
    files = [(directory, path, read_coco(path)) for directory in directories for path in find_coco_files(directory)]
    classes = list(dict.fromkeys(name for _, _, coco in files for name in coco.classes))
    annotated_images = []
    for directory, path, coco in files:
        keeps_unannotated = unannotated == "background" if unannotated else coco.is_exhaustive
        undeclared_classes = [name for name in classes if name not in coco.categories]
        image_directories = list_image_directories(path, directory, splits[path], images)
        for entry in coco.images:
            if not entry.annotations and not keeps_unannotated:
                continue
            image_path = locate_path(entry.file_name, image_directories)
            if image_path is None:
                raise FileNotFoundError(
                    f"{path} lists {entry.file_name}, which is not in {directory / images}; "
                    "export again with the images, or name their directory in images=."
                )
            read_masks = partial(read_coco_masks, entry, image_path, undeclared_classes)
            annotated_images.append(AnnotatedImage(image_path, read_masks, splits[path]))
    return AnnotatedDataset(classes, annotated_images)


def read_coco_masks(entry: CocoImage, image_path: Path | None, undeclared_classes: list[str]) -> ClassMasks:
    """Rasterize the annotations of one image.

    Args:
        entry: The image's entry. It must state the size if there is no `image_path`.
        image_path: The image file, if there is one, for its size and EXIF orientation.
        undeclared_classes: The classes that are unlabelled in the image.

    Returns:
        An upright (H, W) mask for each annotated or undeclared class.

    Raises:
        ValueError: If the size is unknown.
    """
    size = entry.size or (read_image_header(image_path).upright_size if image_path else None)
    if size is None:
        raise ValueError(f"{entry.source} states no size for {entry.file_name}, and that image is missing; add either.")
    masks = {name: mask.view(np.uint8) for name, mask in entry.rasterize(size).items()}
    masks |= {name: np.full(size, IGNORE_INDEX, np.uint8) for name in undeclared_classes}
    return orient_masks(masks, image_path) if image_path else masks


def _infer_file_splits(directories: list[Path], root: Path) -> dict[Path, Split | None]:
    # Infer splits from file names. In a directory that is itself a split, only an exact split name counts.
    splits = {path: parse_split_name(path.stem) for directory in directories for path in find_coco_files(directory)}
    unsplit_directories = [path for path in directories if path == root or not search_split_word(path.name)]
    paths = [path for directory in unsplit_directories for path in find_coco_files(directory)]
    split_by_stem = infer_sibling_splits([path.stem for path in paths], root)
    return splits | {path: split_by_stem[path.stem] for path in paths}
