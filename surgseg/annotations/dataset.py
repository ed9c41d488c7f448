"""Detects the annotation format of a directory, reads it, and assigns its images to splits."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from surgseg.annotations.base import AnnotatedDataset, AnnotatedImage, UnannotatedPolicy, find_subdirectory, walk_files
from surgseg.annotations.coco import find_coco_files, read_coco_dataset
from surgseg.annotations.labelme import find_labelme_files, read_labelme_dataset
from surgseg.annotations.legend import ClassCodes, Code
from surgseg.annotations.mask_images import MaskLayout, find_mask_layout, read_mask_dataset
from surgseg.annotations.splits import (
    Split,
    infer_sibling_splits,
    parse_split_name,
    search_split_word,
    select_strictest_split,
)
from surgseg.annotations.yolo import LABEL_DIRECTORY, find_yolo_config, read_yolo_dataset
from surgseg.media.coco import ANNOTATION_FILE, CocoMasks
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, MaskFolder, escape_class_name, find_mask_root
from surgseg.utils.files import list_directories


def read_dataset(
    root: Path,
    classes: ClassCodes,
    ignore: Code | None = None,
    masks: str | None = None,
    images: str | None = None,
    unannotated: UnannotatedPolicy | None = None,
) -> AnnotatedDataset:
    """Read a data set of mask images, or in the COCO, LabelMe or YOLO format.

    Args:
        root: The data set's directory.
        classes: The meaning of the values in label images.
        ignore: The value of unlabelled pixels in label images.
        masks: The name or path of the mask directory, if it is not a usual one.
        images: The name or path of the image directory, if it is not a usual one.
        unannotated: Whether to skip a listed image without annotations. By default the format decides.

    Returns:
        The classes, and each labelled image once with its split. An image in no split is a training image.

    Raises:
        FileNotFoundError: If no format is detected, or no image is labelled.
    """
    dataset = _read_detected_format(root, classes, ignore, masks, images, unannotated)
    if not dataset.images:
        raise FileNotFoundError(f"{root} has no labelled images; check that the export holds the masks.")
    return dataset._replace(images=_assign_splits(dataset.images, root))


def open_masks(path: str | Path, classes: Sequence[str]) -> MaskFolder | CocoMasks:
    """Open one video's masks in whichever format they are stored.

    Args:
        path: A directory with a subdirectory per class, a COCO file, CVAT's export, or a result directory with either.
        classes: The classes to read.

    Returns:
        The masks by frame number.
    """
    path = Path(path)
    if path.is_file():
        return CocoMasks(path, classes)
    if not any((find_mask_root(path) / escape_class_name(name)).is_dir() for name in classes):
        for directory in (path / COCO_DIRECTORY, path):
            if (directory / ANNOTATION_FILE.parent).is_dir():
                return CocoMasks(directory, classes)
    return MaskFolder(path, classes)


def find_mask_layouts(root: Path, images: str | None = None, masks: str | None = None) -> list[MaskLayout]:
    """Find the mask directories of a data set.

    Args:
        root: The data set's directory.
        images: The name or path of the image directory, if it is not a usual one.
        masks: The name or path of the mask directory, likewise.

    Returns:
        The layout of the data set, or of each split or sequence. The list is empty for other formats.
    """
    if masks and Path(masks).is_absolute():
        directories = [root]
    else:
        description = f"{masks or MASK_DIRECTORY}/"
        directories = _find_annotated_directories(root, lambda path: find_mask_layout(path, images, masks), description)
    return [layout for path in directories if (layout := find_mask_layout(path, images, masks))]


def get_relative_parts(directory: Path, root: Path) -> list[str]:
    """Get the directory names that lead from a data set to an image directory, which may lie outside it.

    Args:
        directory: The image directory.
        root: The data set's directory.

    Returns:
        The names below the closest common ancestor.
    """
    return [part for part in Path(os.path.relpath(directory, root)).parts if part != ".."]


def _read_detected_format(
    root: Path,
    classes: ClassCodes,
    ignore: Code | None,
    masks: str | None,
    images: str | None,
    unannotated: UnannotatedPolicy | None,
) -> AnnotatedDataset:
    if layouts := find_mask_layouts(root, images, masks):
        return read_mask_dataset(layouts, classes, ignore, unannotated)
    if masks and masks != MASK_DIRECTORY:
        raise FileNotFoundError(f"{root} has no mask directory {masks}/; check masks=.")
    if config_path := find_yolo_config(root):
        return read_yolo_dataset(config_path, root, images or "images", unannotated)
    if labelme_paths := find_labelme_files(root):
        return read_labelme_dataset(labelme_paths, (images and find_subdirectory(root, images)) or root, unannotated)
    if directories := _find_annotated_directories(root, find_coco_files, "COCO file"):
        return read_coco_dataset(directories, root, images or "images", unannotated)
    # `labels/` may also hold masks that were rendered from another format, so it is tried last.
    label_directories = (find_subdirectory(path, LABEL_DIRECTORY) for path in (root, *list_directories(root)))
    if not masks and any(directory and any(walk_files(directory, [".png"])) for directory in label_directories):
        return _read_detected_format(root, classes, ignore, LABEL_DIRECTORY, images, unannotated)
    raise FileNotFoundError(
        f"{root} has no masks/ beside images/, no COCO or LabelMe JSON files, and no YOLO labels/ with a data.yaml or "
        "classes.txt; pass the directory that holds them, or name the directories in images= and masks=."
    )


def _find_annotated_directories(root: Path, find_annotations: Callable[[Path], object], description: str) -> list[Path]:
    # Return those of `root` and its subdirectories that hold annotations. A test split need not have any.
    subdirectories = [path for path in list_directories(root) if find_annotations(path)]
    annotated = [path for path in subdirectories if search_split_word(path.name)]
    # Beside `train/`, a directory that is in no split is probably the source that the splits were copied from.
    if not any(parse_split_name(path.name) == "train" for path in annotated):
        if find_annotations(root):
            return [root, *annotated]
        annotated = subdirectories
    for path in list_directories(root):
        needs_annotations = search_split_word(path.name) in ("train", "val") and find_subdirectory(path, "images")
        if annotated and needs_annotations and path not in annotated:
            raise FileNotFoundError(f"{path} has no {description}, unlike {annotated[0]}; add that, or remove it.")
    return annotated


def _assign_splits(images: list[AnnotatedImage], root: Path) -> list[AnnotatedImage]:
    # Return each image once, in the strictest of the splits that list it.
    directory_splits = _infer_directory_splits(images, root)
    assigned: dict[Path, AnnotatedImage] = {}
    for image in images:
        split = select_strictest_split([image.split, directory_splits[image.path.parent]]) or "train"
        previous_split = assigned[image.path].split if image.path in assigned else None
        if split == previous_split:
            raise ValueError(f"{image.path} is annotated twice in {root}; keep one of its entries or files.")
        if select_strictest_split([split, previous_split]) == split:
            assigned[image.path] = image._replace(split=split)
    return list(assigned.values())


def _infer_directory_splits(images: list[AnnotatedImage], root: Path) -> dict[Path, Split | None]:
    # Infer each image directory's split from the names in its path, level by level.
    parts = {directory: get_relative_parts(directory, root) for directory in {image.path.parent for image in images}}
    unassigned = {image.path.parent for image in images if image.split is None}
    splits: dict[Path, Split | None] = dict.fromkeys(parts)
    for depth in range(max(map(len, parts.values()))):
        names = {path: "".join(parts[path][depth : depth + 1]) for path in parts if splits[path] is None}
        # Once the split is set, a name that only contains a split word denotes a sequence.
        if any(path in unassigned and not parse_split_name(name) for path, name in names.items()):
            split_by_name = infer_sibling_splits(sorted(set(names.values())), root)
            splits |= {path: split_by_name[name] for path, name in names.items()}
        else:
            splits |= {path: parse_split_name(name) for path, name in names.items()}
    return {
        path: select_strictest_split([split, *map(parse_split_name, parts[path])]) for path, split in splits.items()
    }
