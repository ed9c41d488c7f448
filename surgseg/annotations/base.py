"""What the format readers share: their options and return types, file lookup, and EXIF orientation."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from surgseg.annotations.splits import Split
from surgseg.media.arrays import ClassMasks
from surgseg.media.images import read_image_header
from surgseg.utils.files import IMAGE_SUFFIXES, list_directories, list_files

UnannotatedPolicy = Literal["skip", "background"]
"""How to treat an image that an export lists without any annotation."""

_QUARTER_TURNS: Mapping[int, Callable[[NDArray[np.uint8]], NDArray[np.uint8]]] = {
    5: np.transpose,
    6: lambda mask: np.rot90(mask, -1),
    7: lambda mask: np.rot90(mask, 2).T,
    8: np.rot90,
}
"""The transform from stored to upright pixels, by EXIF orientation."""


class AnnotatedImage(NamedTuple):
    """An image file with its masks.

    Attributes:
        path: The image file.
        read_masks: Returns an upright (H, W) mask of 0, 1 and `IGNORE` for each class. A missing class is absent.
        split: The split that an annotation file assigns. Directory names may assign one as well.
    """

    path: Path
    read_masks: Callable[[], ClassMasks]
    split: Split | None = None


class AnnotatedDataset(NamedTuple):
    """The class names and the labelled images of a data set."""

    classes: list[str]
    images: list[AnnotatedImage]


def walk_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> Iterator[Path]:
    """List files recursively, in natural order, without hidden ones.

    Args:
        directory: The top directory, which need not exist.
        suffixes: The lower-case file extensions to include.

    Yields:
        The path of each file.
    """
    yield from list_files(directory, suffixes)
    for subdirectory in list_directories(directory):
        yield from walk_files(subdirectory, suffixes)


def find_subdirectory(parent: Path, *names: str) -> Path | None:
    """Find a subdirectory, ignoring letter case unless an exact match exists.

    Args:
        parent: The directory to search.
        *names: Alternative names or relative paths, in order of preference.

    Returns:
        The first match, spelled as on disk, or `None`.
    """
    for name in names:
        directory = parent
        for part in Path(name).parts:
            # Names alone are several times faster than `Path` objects in a directory of many images.
            entries = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
            matches = sorted(entry for entry in entries if entry.casefold() == part.casefold())
            directory /= matches[0] if matches and part not in matches else part
        if directory.is_dir():
            return directory
    return None


def locate_path(stated_path: str, directories: Sequence[Path]) -> Path | None:
    """Find a path that may have been written on another machine, by its longest trailing part that exists.

    Args:
        stated_path: A POSIX or Windows path. Label Studio writes it as part of a URL, so it is also tried unquoted.
        directories: The directories to search, in order of preference.

    Returns:
        The existing file or directory, or `None`.
    """
    tails = [*_list_path_tails(stated_path), *_list_path_tails(unquote(stated_path))]
    candidates = (directory.joinpath(*tail) for tail in tails for directory in directories)
    # Listing directories is slow, so their letter case is ignored only if no exact match exists.
    parents = ((find_subdirectory(path, str(Path(*tail[:-1]))), tail[-1]) for tail in tails for path in directories)
    case_insensitive_candidates = (parent / name for parent, name in parents if parent)
    return next((path for path in chain(candidates, case_insensitive_candidates) if path.exists()), None)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Read the non-blank lines of a text file.

    Args:
        path: The file.

    Returns:
        The line number, counted from 1, and the stripped text of each line.
    """
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [(line_number, line.strip()) for line_number, line in enumerate(lines, 1) if line.strip()]


def orient_masks(masks: ClassMasks, image_path: Path) -> ClassMasks:
    """Align masks with an image's EXIF orientation, which some annotation tools apply and others ignore.

    Args:
        masks: (H, W) masks of the stored or of the upright image. Their size shows which.
        image_path: The image file.

    Returns:
        The masks of the upright image.

    Raises:
        ValueError: If the image has an EXIF orientation that does not change its size.
    """
    header = read_image_header(image_path)
    if header.orientation == 1 or not masks:
        return masks
    if header.stored_size == header.upright_size:
        raise ValueError(
            f"{image_path} has EXIF orientation {header.orientation}, and its masks may apply to the stored or to the "
            "upright image. Save the image as it was displayed for annotation, without the orientation tag."
        )
    transform = _QUARTER_TURNS[header.orientation]
    return {
        name: np.ascontiguousarray(transform(mask)) if mask.shape == header.stored_size else mask
        for name, mask in masks.items()
    }


def _list_path_tails(stated_path: str) -> list[list[str]]:
    parts = [part for part in PurePosixPath(stated_path.replace("\\", "/")).parts if part.strip("/") not in ("", "..")]
    return [parts[start:] for start in range(len(parts))]
