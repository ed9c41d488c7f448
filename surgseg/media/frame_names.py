"""Frame numbers in the file names of masks and annotations.

A number in a name may also be a date, a time, a case ID or a screenshot counter. It is a frame number only in these
forms, and any other is refused:

| Form | Example |
|---|---|
| It follows the word `frame` | `frame_0012`, `op3_frame12 (1)` |
| It is the whole name | `00012` |
| It ends the name and is zero-padded to five or more digits | `clip_00012` |
| It ends the name, has three or more digits, and follows the video's name or is one of a series | `clip_012` |
| It ends the name in a series that includes 0 or has ten or more names | `clip_0`, `clip_12` |
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from surgseg.media.images import get_original_stem

MAX_FRAME_DIGITS = 7
"""A number with more significant digits is a date or a timestamp."""
MIN_UNPADDED_SERIES_LENGTH = 10
"""A shorter series, such as `prompt1` to `prompt3`, may count files instead of frames."""

_DATE = r"(?<!\d)(19|20)\d\d\D?[01]\d\D?[0-3]\d"
_UPLOAD_ID = re.compile(rf"^(?!{_DATE})[0-9a-f]{{8}}(-|__)")
_LABELLED_NUMBER = re.compile(r"(.*?)(?<![a-z])frame[\W_]?(\d+)(?![a-z\d]|[\W_]\d).*", re.IGNORECASE)
_TRAILING_NUMBER = re.compile(r"(.*?)(\d+)(?:_(?!m?s(?:ec)?$)[a-z]+)?", re.IGNORECASE)
_OTHER_COUNTER = re.compile(rf"{_DATE}|(?i:shot|snap|capture$|_(mp4|avi|mov|mkv)$|^t(ime)?$)|^(IMG|DSC|PXL)")
"""Prefixes of times of day, screenshots, photos, and the frames that Roboflow samples from a video."""


class FrameName(NamedTuple):
    """The parts of a file name.

    Attributes:
        prefix: The text before the number, without the word `frame` and separators. It may name the video.
        digits: The number as written, or an empty string if the name has no candidate for a frame number.
        is_labelled: Whether the number follows the word `frame`.
    """

    prefix: str
    digits: str
    is_labelled: bool

    @property
    def series_key(self) -> tuple[str, bool]:
        """Equal for names that differ only in their number."""
        return self.prefix, self.is_labelled


def get_source_stem(path: Path) -> str:
    """Get the stem that a file had before Roboflow or Label Studio added a hash to it.

    Args:
        path: An image or annotation file.

    Returns:
        `frame1` for both `frame1_png.rf.0a1b.jpg` and `8f3a2b1c-frame1.png`.
    """
    return _UPLOAD_ID.sub("", get_original_stem(path))


def split_frame_name(path: Path) -> FrameName:
    """Split a file name around its candidate for a frame number.

    Args:
        path: An image or annotation file.

    Returns:
        The parts of the name.
    """
    stem = get_source_stem(path)
    labelled_match = _LABELLED_NUMBER.fullmatch(stem)
    if match := labelled_match or _TRAILING_NUMBER.fullmatch(stem):
        return FrameName(match[1].strip(" _-."), match[2], labelled_match is not None)
    return FrameName(stem, "", False)


def parse_frame_numbers(
    paths: Sequence[Path],
    siblings: Iterable[Path] = (),
    video_names: Collection[str] = (),
    zero_based: bool = False,
) -> list[int]:
    """Parse the frame numbers in the file names of one video.

    Args:
        paths: The files to number.
        siblings: Further files, such as frames without annotations. Those with a prefix of `paths` extend its series.
        video_names: Prefixes that are known to name the video.
        zero_based: Whether the names count from 0 even if no name in the series is 0.

    Returns:
        The frame number of each path, counted from 1.

    Raises:
        ValueError: If a name has no number, or a number that may not be a frame number.
    """
    names = [split_frame_name(path) for path in paths]
    series = _collect_series(names)
    extended_series = _collect_series([*names, *map(split_frame_name, siblings)])
    for path, name in zip(paths, names, strict=True):
        if not _is_frame_number(name, series[name.series_key], extended_series[name.series_key], video_names):
            cause = "a number that may not be a frame number" if re.search(r"\d", path.stem) else "no frame number"
            raise ValueError(
                f"{path} has {cause} in its name; name it like frame_0012{path.suffix}, with frames counted from 1."
            )
    offset = int(zero_based or any(0 in extended_series[name.series_key] for name in names))
    return [int(name.digits) + offset for name in names]


def _collect_series(names: Iterable[FrameName]) -> dict[tuple[str, bool], set[int]]:
    series = defaultdict(set)
    for name in names:
        if name.digits:
            series[name.series_key].add(int(name.digits))
    return series


def _is_frame_number(
    name: FrameName, series: set[int], extended_series: set[int], video_names: Collection[str]
) -> bool:
    if not name.digits or len(name.digits.lstrip("0")) > MAX_FRAME_DIGITS:
        return False
    if name.is_labelled or not name.prefix:
        return True
    is_padded = len(name.digits) >= 3
    if name.prefix in video_names and is_padded:
        return True
    if _OTHER_COUNTER.search(name.prefix):
        return False
    if (len(name.digits) >= 5 and name.digits.startswith("0")) or (is_padded and len(series) > 1):
        return True
    return 0 in extended_series or len(extended_series) >= MIN_UNPADDED_SERIES_LENGTH
