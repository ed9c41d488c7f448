"""A disk cache that decodes a video's labelled frames once, into memory-mapped arrays outside the data directory."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surgseg.data.sequences import LabelledFrame
from surgseg.media.arrays import RGB, ClassMasks, Mask, Size
from surgseg.media.video import Video
from surgseg.utils.files import get_cache_directory, write_atomically

LAYOUT_VERSION = 2
LEAD_IN_OFFSETS = (1, 2, 3, 2, 5)
"""Distances in frames from a labelled frame back to its lead-in. Consecutive labelled frames cycle through them."""

MaskReader = Callable[[list[Path], Size], dict[str, Mask]]


def load_cached_frames(
    video: Path, label_files: dict[int, list[Path]], read_masks: MaskReader, classes: list[str]
) -> list[LabelledFrame]:
    """Load a video's labelled frames through the cache. A change to the video or a label file creates a new entry.

    Args:
        video: Path of the video.
        label_files: The label files of each labelled frame, by 1-based frame number.
        read_masks: Reads one frame's masks by class name, given its label files and the video's height and width.
        classes: All class names.

    Returns:
        One lazily loaded frame for each key of `label_files`, in that order.
    """
    sources = [video, *(path for paths in label_files.values() for path in paths)]
    signatures = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    digest = hashlib.sha256(repr((LAYOUT_VERSION, classes, signatures)).encode()).hexdigest()[:24]
    entry = get_cache_directory() / "frames" / f"{digest}.npy"
    if not entry.exists():
        with write_atomically(entry) as path:
            np.save(path, _decode_records(video, label_files, read_masks, classes))
    return [
        LabelledFrame(
            f"{video} frame {number}",
            partial(_load_image, entry, index, "image"),
            partial(_load_masks, entry, index, classes),
            partial(_load_image, entry, index, "lead_in"),
        )
        for index, number in enumerate(label_files)
    ]


def _decode_records(
    video: Path, label_files: dict[int, list[Path]], read_masks: MaskReader, classes: list[str]
) -> NDArray[Any]:
    # One record per labelled frame: its image, its lead-in, and its masks as one bit per class.
    lead_ins = [max(1, number - LEAD_IN_OFFSETS[i % len(LEAD_IN_OFFSETS)]) for i, number in enumerate(label_files)]
    required_numbers = {*label_files, *lead_ins}
    images = {frame.number: frame.image for frame in Video(video).select(required_numbers.__contains__)}
    if missing := sorted(label_files.keys() - images.keys()):
        raise ValueError(f"{label_files[missing[0]][0]} labels a frame that {video} lacks; frame numbers start at 1.")
    shape = next(iter(images.values())).shape
    bits_dtype = np.min_scalar_type(2 ** len(classes) - 1)
    fields = [("image", "u1", shape), ("lead_in", "u1", shape), ("bits", bits_dtype, shape[:2]), ("crc", "u4")]
    records = np.zeros(len(label_files), fields)
    for record, (number, paths), lead_in in zip(records, label_files.items(), lead_ins, strict=True):
        record["image"], record["lead_in"] = images[number], images.get(lead_in, images[number])
        for name, mask in read_masks(paths, shape[:2]).items():
            record["bits"] |= mask.astype(bits_dtype) << classes.index(name)
        record["crc"] = _compute_crc(record)
    return records


@lru_cache(maxsize=256)
def _map_records(entry: Path) -> NDArray[Any]:
    return np.asarray(np.load(entry, mmap_mode="r"))


def _compute_crc(record: Any) -> int:
    return zlib.crc32(record["bits"], zlib.crc32(record["lead_in"], zlib.crc32(record["image"])))


@cache
def _verify_record(entry: Path, index: int) -> None:
    # Records are verified on first use, because verifying a whole data set would delay every start by seconds.
    with suppress(ValueError, EOFError):  # the header is damaged, or the file is truncated
        if (record := _map_records(entry)[index])["crc"] == _compute_crc(record):
            return
    raise OSError(f"The frame cache {entry} is damaged; delete it, and it will be rebuilt.")


def _load_image(entry: Path, index: int, field: str) -> RGB:
    _verify_record(entry, index)
    return _map_records(entry)[field][index]


def _load_masks(entry: Path, index: int, classes: list[str]) -> ClassMasks:
    _verify_record(entry, index)
    bits = _map_records(entry)["bits"][index]
    return {name: ((bits & (1 << bit)) > 0).view(np.uint8) for bit, name in enumerate(classes)}
