"""The on-disk cache of converted graphs.

An entry is a directory, named by the hash of its key and of the installed code. It is verified against a checksum
before it is read, so a corrupt or read-only cache only causes another conversion.
"""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import surgseg
from surgseg.utils.files import compute_checksum, get_cache_directory, list_directories, write_atomically

MAX_ENTRIES = 200
"""The capacity of each section, with LRU eviction. A model has two to four graphs for each frame size."""
CHECKSUM_FILE = "checksum.txt"
MODEL_LIBRARIES = ("openvino", "segmentation-models-pytorch", "timm", "torch", "torchvision")
"""The distributions whose code determines a graph."""

type Section = Literal["graphs", "graph_index"]
"""`graphs` is keyed by computation. `graph_index` maps a saved model's files to its metadata and to those keys."""


def load_entry[Entry](section: Section, key: object, read: Callable[[Path], Entry]) -> Entry | None:
    """Read a cache entry, and mark it as recently used.

    Args:
        section: The section of the cache.
        key: A value whose `repr` identifies the entry.
        read: Loads the entry from its directory.

    Returns:
        The result of `read`, or `None` if the entry is missing or corrupt.
    """
    directory = _get_entry_directory(section, key)
    with suppress(OSError):
        os.utime(directory)
    with suppress(OSError, RuntimeError):  # OpenVINO raises RuntimeError if another process evicts the entry.
        if (directory / CHECKSUM_FILE).read_bytes() == _compute_entry_checksum(directory):
            return read(directory)
    return None


def store_entry(section: Section, key: object, write: Callable[[Path], object]) -> None:
    """Write a cache entry atomically, and evict the least recently used ones. I/O errors are ignored.

    Args:
        section: The section of the cache.
        key: A value whose `repr` identifies the entry.
        write: Writes the entry's files into an empty directory.
    """
    directory = _get_entry_directory(section, key)
    with suppress(OSError, RuntimeError):
        with write_atomically(directory) as staging_directory:
            staging_directory.mkdir()
            write(staging_directory)
            (staging_directory / CHECKSUM_FILE).write_bytes(_compute_entry_checksum(staging_directory))
        entries = sorted(list_directories(directory.parent), key=lambda entry: entry.stat().st_mtime, reverse=True)
        for entry in entries[MAX_ENTRIES:]:
            shutil.rmtree(entry)


def hash_source_tree(directory: Path) -> str:
    """Hash all Python source in a directory, recursively.

    Args:
        directory: The root of a package.

    Returns:
        A SHA-256 hex digest.
    """
    return compute_checksum(sorted(directory.rglob("*.py")))


def _get_entry_directory(section: Section, key: object) -> Path:
    digest = hashlib.sha256(repr((key, _get_code_version())).encode()).hexdigest()
    return get_cache_directory() / section / digest[:32]


def _compute_entry_checksum(directory: Path) -> bytes:
    return compute_checksum(sorted(path for path in directory.iterdir() if path.name != CHECKSUM_FILE)).encode()


@cache
def _get_code_version() -> tuple[str, ...]:
    # In a clone, the package's code changes without a new version number.
    return hash_source_tree(Path(surgseg.__file__).parent), *map(version, MODEL_LIBRARIES)
