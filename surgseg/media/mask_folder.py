"""A video's masks as `<class>/frame_0001.png`, which `surgseg run --masks` writes and `surgseg context` reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import override
from urllib.parse import quote

import numpy as np

from surgseg.media.arrays import Mask
from surgseg.media.frame_names import parse_frame_numbers
from surgseg.media.images import read_mask, write_mask
from surgseg.utils.files import list_files

MASK_DIRECTORY = "masks"
COCO_DIRECTORY = "coco"


class LazyMasks(Mapping[str, Mask]):
    """One frame's masks by class, decoded on first access. Context inference accesses only one frame in five.

    Args:
        classes: The class names.
        read_masks: Returns an (H, W) mask for each class.
    """

    def __init__(self, classes: Sequence[str], read_masks: Callable[[], Mapping[str, Mask]]) -> None:
        self._classes = classes
        self._read_masks = read_masks
        self._masks: Mapping[str, Mask] | None = None

    @override
    def __getitem__(self, class_name: str) -> Mask:
        if self._masks is None:
            self._masks = self._read_masks()
        return self._masks[class_name]

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    @override
    def __len__(self) -> int:
        return len(self._classes)


class MaskFolder:
    """An iterable of `(frame number, masks by class)` over a mask directory, also indexable by frame number.

    A class that has no file for a frame gets an empty mask in that frame.

    Args:
        root: A directory with one subdirectory per class, or a result directory with such a `masks/`.
        classes: The classes to read.

    Attributes:
        numbers: The frame numbers, in ascending order.
        files: The mask file of each class, by frame number.

    Raises:
        FileNotFoundError: If a class has no masks.
        ValueError: If a file name has no frame number, or two files of one class have the same.
    """

    def __init__(self, root: str | Path, classes: Sequence[str]) -> None:
        root = find_mask_root(Path(root))
        self.classes = classes
        class_by_path: dict[Path, str] = {}
        for class_name in classes:
            directory = root / escape_class_name(class_name)
            if not (paths := list_files(directory)):
                raise FileNotFoundError(
                    f"{directory} has no masks; expected a directory for each of {classes}, or a COCO file."
                )
            class_by_path |= dict.fromkeys(paths, class_name)
        self.files: dict[int, dict[str, Path]] = {}
        frame_numbers = parse_frame_numbers(list(class_by_path))
        for (path, class_name), frame_number in zip(class_by_path.items(), frame_numbers, strict=True):
            first_path = self.files.setdefault(frame_number, {}).setdefault(class_name, path)
            if first_path != path:
                raise ValueError(f"{first_path} and {path.name} have the same frame number; keep one.")
        self.numbers = sorted(self.files)

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[int, LazyMasks]]:
        return ((frame_number, self[frame_number]) for frame_number in self.numbers)

    def __getitem__(self, frame_number: int) -> LazyMasks:
        return LazyMasks(self.classes, partial(self._read_masks, self.files[frame_number]))

    def _read_masks(self, files: dict[str, Path]) -> dict[str, Mask]:
        masks = {name: read_mask(path) for name, path in files.items()}
        first_name, *other_names = masks
        for name in other_names:
            if masks[name].shape != masks[first_name].shape:
                raise ValueError(f"{files[name]} and {files[first_name]} differ in size; save masks at one size.")
        return {name: masks[name] if name in masks else np.zeros_like(masks[first_name]) for name in self.classes}


def find_mask_root(directory: Path) -> Path:
    """Find the directory that holds the class directories.

    Args:
        directory: That directory, or a result directory.

    Returns:
        `directory/masks` if it exists, unless it holds images and is therefore a class; otherwise `directory`.
    """
    candidate = directory / MASK_DIRECTORY
    return candidate if candidate.is_dir() and not list_files(candidate) else directory


def escape_class_name(class_name: str) -> str:
    """Percent-encode the characters of a class name that have a meaning in a path.

    Args:
        class_name: Any name, such as `needle/thread`.

    Returns:
        A directory name that `urllib.parse.unquote` decodes, such as `needle%2Fthread`.
    """
    escaped = "".join(quote(char, safe="") if char in '/\\:*?"<>|%' else char for char in class_name)
    return "%2E" + escaped[1:] if escaped.startswith(".") else escaped


def get_mask_path(root: Path, class_name: str, frame_number: int) -> Path:
    """Get the path of one mask.

    Args:
        root: The directory that holds the class directories.
        class_name: The mask's class.
        frame_number: The mask's frame, counted from 1.

    Returns:
        `<root>/<class>/frame_0001.png`.
    """
    return root / escape_class_name(class_name) / f"frame_{frame_number:04d}.png"


def write_masks(root: Path, frame_number: int, masks: Mapping[str, Mask]) -> None:
    """Write one frame's masks as 1-bit PNG files.

    Args:
        root: The directory that holds the class directories. Missing directories are created.
        frame_number: The frame, counted from 1.
        masks: An (H, W) mask for each class.
    """
    for class_name, mask in masks.items():
        path = get_mask_path(root, class_name, frame_number)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_mask(path, mask)
