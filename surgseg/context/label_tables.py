"""Readers of state and gesture labels, in the JIGSAWS text formats or as a spreadsheet saves them."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surgseg.context.labels import GestureSpan, Labels, format_gesture
from surgseg.context.tasks import TASKS, UNKNOWN, Task
from surgseg.utils.tables import Row, TextTable, read_text_table

type FrameRate = float | Callable[[float], float]
"""Frames per second or, for a variable frame rate, a function from seconds to the fractional frame number."""

_MAX_INTEGER = 2**53
"""Above this, a float no longer represents every integer."""
_FRAME_NAMES = {"frame", "frames", "framenumber", "framenum", "frameno", "frameid", "frameindex", "frameidx"}
_INDEX_WORDS = _FRAME_NAMES | {"f", "id", "idx", "image", "img", "index", "n", "no", "nr", "num", "number", "unnamed"}
_TIME_WORDS = {"clock", "elapsed", "pts", "t", "time", "timecode", "times", "timestamp", "timestamps", "ts"}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
}
_START_WORDS = {"begin", "first", "from", "onset", "start"}
_END_WORDS = {"end", "last", "offset", "stop", "to"}
_DURATION_WORDS = {"duration", "length"}
_TIMESTAMP = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
_GESTURE = re.compile(r"[Gg](\d{1,4})")


class _Column(NamedTuple):
    """A required column of a state table."""

    title: str
    """Its name in error messages."""
    aliases: set[str]
    """The normalized names that a header may give it."""
    codes: list[int] | None = None
    """Its valid values, if the task is known."""


class _FrameParser:
    """Converts the cells of a column of frame numbers or times to frame numbers.

    Args:
        name: The column's header, which may state a unit.
        cells: The column's cells.
        fps: The video's frame rate, if it is known.
        default_to_frames: Whether plain numbers are frame numbers if `name` does not mention time.
    """

    def __init__(self, name: str, cells: Sequence[str], fps: FrameRate | None, default_to_frames: bool) -> None:
        if fps is not None and not callable(fps) and not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive; got {fps}.")
        words = _split_words(name)
        units = {_SECONDS_PER_UNIT[word] for word in words & _SECONDS_PER_UNIT.keys()}
        self._name, self._fps = name[:40] or "frame", fps
        self._seconds_per_unit = units.pop() if len(units) == 1 else None
        self._omits_seconds = "hh" in words and "ss" not in words
        has_timestamps = any(map(_TIMESTAMP.fullmatch, cells))
        self.has_frames = default_to_frames and not _is_time_name(name) and not has_timestamps

    def parse(self, cell: str, location: str) -> float:
        # The result is not rounded, so that the order of close times can be checked. Time 0 is frame 1.
        if self.has_frames:
            return _parse_integer_cell(cell, _Column("frame", _FRAME_NAMES), location)
        seconds = self._parse_seconds(cell, location)
        if self._fps is None:
            raise ValueError(
                f"{location}: the column {self._name!r} holds times, and the frame rate is unknown; "
                "pass fps, or give frame numbers in a column named frame."
            )
        return self._fps(seconds) if callable(self._fps) else 1 + seconds * self._fps

    def _parse_seconds(self, cell: str, location: str) -> float:
        if timestamp := _TIMESTAMP.fullmatch(cell):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in timestamp.groups("0"))
            return (3600 * hours + 60 * minutes + seconds) * (60 if self._omits_seconds and not timestamp[1] else 1)
        number = _parse_float(cell.replace(",", "."))
        if not 0 <= number < 1e12:
            raise ValueError(f"{location}: {self._name} is {cell[:40]!r}; expected a time such as 62.5 or 00:01:02.5.")
        if self._seconds_per_unit is None:
            raise ValueError(
                f"{location}: the unit of {cell!r} in the column {self._name!r} is unknown; "
                "name the column frame, time (s) or time (ms)."
            )
        if self._seconds_per_unit < 1 and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise ValueError(f"{location}: the comma in {cell!r} may be a thousands separator; remove or replace it.")
        return number * self._seconds_per_unit


def read_labels(path: str | Path, states: int | Task = 5, fps: FrameRate | None = None) -> Labels:
    """Read a table of state labels.

    Cells are delimited by spaces, tabs, commas or semicolons. If a header names the columns, they may be in any order
    and letter case, and other columns are skipped. Otherwise the frame comes first and the states follow in order.
    A column such as `Time (s)` or `time_ms`, or one of timestamps such as `00:01:02.5`, can replace the frame column.

    Args:
        path: A UTF-8 text file.
        states: The task, whose state names and codes then apply, or the number of states.
        fps: The video's frame rate, required for a table of times. A time gives the nearest frame, and 0 gives frame 1.
            For a variable frame rate, a function from seconds to the fractional frame number.

    Returns:
        The labels (rows, 1 + states): a frame number, then each state's code.

    Raises:
        ValueError: If a column is missing or ambiguous, a cell is invalid, the rows are out of order, or the table has
            times and `fps` is `None`. The message names the line.
    """
    path, columns = Path(path), _list_columns(states)
    header, rows = _split_header(read_text_table(path, errors="replace"), columns)
    if not rows:
        raise ValueError(f"{path} has no rows of a frame and {len(columns) - 1} codes; save it as UTF-8 text.")
    width = len(header.cells) if header else len(columns)
    frame_index, *state_indices = _locate_columns(path, header, columns) if header else range(width)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(f"{path}, line {line}: expected {width} cells; got {str(cells)[:80]}.")
    name = header.cells[frame_index] if header else ""
    parser = _FrameParser(name, [row.cells[frame_index] for row in rows], fps, default_to_frames=_is_index_name(name))

    codes_by_frame = {}  # of several times that round to one frame, the last applies
    previous_frame, previous_cell = -math.inf, ""
    for line, cells in rows:
        location, cell = f"{path}, line {line}", cells[frame_index]
        frame = parser.parse(cell, location)
        if frame <= previous_frame:
            raise ValueError(f"{location}: {cell} follows {previous_cell}; sort the rows and remove duplicates.")
        previous_frame, previous_cell = frame, cell
        codes_by_frame[round(frame)] = [
            _parse_integer_cell(cells[index], column, location)
            for index, column in zip(state_indices, columns[1:], strict=True)
        ]
    return np.array([[frame, *codes] for frame, codes in codes_by_frame.items()], np.int64)


def read_gestures(path: str | Path, fps: FrameRate | None = None) -> list[GestureSpan]:
    """Read a JIGSAWS transcription or a run's `gestures.txt`, also as a spreadsheet saves it.

    The columns are the first frame, the last frame and the gesture, unless a header orders them otherwise. Other
    columns are skipped. Columns such as `Start (s)` and `End (s)` hold times, as in `read_labels`.

    Args:
        path: A UTF-8 text file.
        fps: The video's frame rate, required for a table of times. The frame at an end time is not part of the gesture.

    Returns:
        The gestures, in order.

    Raises:
        ValueError: If a row is invalid, gestures overlap, or the table has times and `fps` is `None`.
    """
    table = read_text_table(Path(path), errors="replace")
    is_data = [re.search(r"\b[Gg]\d|^\d+ \d", " ".join(row.cells)) is not None for row in table.rows]
    if not any(is_data):
        raise ValueError(f"{path} has no rows such as 1 80 G3; save it as UTF-8 text.")
    start = is_data.index(True)
    rows, names = table.rows[start:], _get_header_cells(table, start - 1) if start else []
    first_index, last_index, gesture_index = indices = _locate_gesture_columns(names)
    for line, cells in rows:
        gesture_indices = [index for index, cell in enumerate(cells) if _GESTURE.fullmatch(cell)]
        if len(cells) <= max(indices) or gesture_indices != [gesture_index]:
            raise ValueError(f"{path}, line {line}: expected a first frame, a last frame and one gesture: 1 80 G3.")
    name = " ".join(names[index] for index in indices[:2]) if len(names) > max(indices) else ""
    if _split_words(name) & _DURATION_WORDS:
        raise ValueError(f"{path}, line {table.rows[start - 1].line}: expected each gesture's end, not its duration.")
    parser = _FrameParser(name, [row.cells[last_index] for row in rows], fps, default_to_frames=True)

    spans: list[GestureSpan] = []
    previous_end = 0.0
    for line, cells in rows:
        location = f"{path}, line {line}"
        first, end = parser.parse(cells[first_index], location), parser.parse(cells[last_index], location)
        if not previous_end <= first <= end:
            raise ValueError(f"{location}: the gestures are out of order or overlap; sort the rows.")
        previous_end = end
        last = round(end) if parser.has_frames else max(round(first), round(end) - 1)
        spans.append(GestureSpan(round(first), last, format_gesture(int(cells[gesture_index][1:]))))
    return spans


def _list_columns(states: int | Task) -> list[_Column]:
    columns = [_Column("frame", _FRAME_NAMES)]
    if isinstance(states, Task):
        for number, (state, codes) in enumerate(states.states.items(), 1):
            columns.append(_Column(state, _list_aliases(number, [state]), [UNKNOWN, *codes]))
        return columns
    state_names_by_task = [list(task.states) for task in TASKS.values() if len(task.states) == states]
    for index in range(states):
        aliases = _list_aliases(index + 1, [state_names[index] for state_names in state_names_by_task])
        columns.append(_Column(f"S{index + 1}", aliases))
    return columns


def _list_aliases(number: int, state_names: list[str]) -> set[str]:
    # `S1`, `left_hold`, or both, as in `Left hold (S1)`.
    symbol = f"s{number}"
    return {symbol} | {alias for name in map(_normalize, state_names) for alias in (name, symbol + name, name + symbol)}


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"(?:[^\W_]|')+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _is_time_name(name: str) -> bool:
    words = _split_words(name)
    if words & _SECONDS_PER_UNIT.keys():
        return True
    return bool(words & _TIME_WORDS) and not re.search(r"(\bin |[(\[_])frames?\b", name.casefold())


def _is_index_name(name: str) -> bool:
    words = _split_words(name)
    return not words or bool(words & _INDEX_WORDS) or _normalize(name).startswith("frame")


def _get_header_cells(table: TextTable, row_index: int) -> list[str]:
    cells = table.rows[row_index].cells
    if table.delimiter == " ":  # a unit, as in `Time (s)`, belongs to the word before it
        return re.split(r" (?![(\[])", " ".join(cells))
    return cells[: 1 + max(index for index, cell in enumerate(cells) if cell)]


def _split_header(table: TextTable, columns: list[_Column]) -> tuple[Row | None, list[Row]]:
    # Returns the header, if there is one, and the data rows. Titles above them are skipped.
    aliases = {alias for column in columns for alias in column.aliases}
    header = None
    for index, (line, cells) in enumerate(table.rows):
        # A data row with a typo still starts with an integer, or has integers for half the columns.
        is_integer = [_parse_float(cell).is_integer() for cell in cells if cell]
        if is_integer[0] or sum(is_integer) >= len(columns) / 2:
            return header, table.rows[index:]
        names = _get_header_cells(table, index)
        match_count = sum(_normalize(name) in aliases for name in names)
        if match_count >= 2:
            return Row(line, names), table.rows[index + 1 :]
        # A full-width row directly above the data is a header of custom names. A title can have that many words too.
        if table.delimiter == " ":
            is_header = len(names) == len(columns) and (
                _is_time_name(names[0])
                or _is_index_name(names[0])
                or not _FRAME_NAMES.isdisjoint(map(_normalize, names))
            )
        else:
            is_header = len(names) >= len(columns)
        header = Row(line, names) if is_header else None
    return None, []


def _locate_columns(path: Path, header: Row, columns: list[_Column]) -> list[int]:
    # Returns the index in the table of each of `columns`.
    location = f"{path}, line {header.line}"
    names = [_normalize(cell) for cell in header.cells]
    matches = [[index for index, name in enumerate(names) if name in column.aliases] for column in columns]
    if not matches[0]:
        state_indices = {index for indices in matches for index in indices}
        matches[0] = [
            index for index, cell in enumerate(header.cells) if index not in state_indices and _is_time_name(cell)
        ]
        if any(_split_words(header.cells[index]) & (_END_WORDS | _DURATION_WORDS) for index in matches[0]):
            raise ValueError(f"{location}: end times and durations are not supported; a row applies until the next.")
    for column, indices in zip(columns, matches, strict=True):
        if len(indices) > 1:
            raise ValueError(f"{location}: {len(indices)} columns stand for {column.title}; keep one.")
    if all(matches):
        return [index for (index,) in matches]

    # Custom names are read in the default order, unless the rest of the header contradicts it.
    frame_index = matches[0][0] if matches[0] else 0
    default_order = [frame_index] + [index for index in range(len(names)) if index != frame_index]
    if len(default_order) == len(columns) and not _contradicts_order(names, default_order, matches, columns):
        return default_order
    titles = ", ".join(column.title for column in columns)
    missing_title = columns[matches.index([])].title
    raise ValueError(f"{location}: the header has no column for {missing_title}; name the columns {titles}.")


def _contradicts_order(names: list[str], order: list[int], matches: list[list[int]], columns: list[_Column]) -> bool:
    if any(indices and indices != [index] for index, indices in zip(order, matches, strict=True)):
        return True
    builtin_states = {_normalize(state) for task in TASKS.values() for state in task.states}
    for index, indices, column in zip(order[1:], matches[1:], columns[1:], strict=True):
        if not indices and column.codes is not None and names[index] in builtin_states:
            return True  # a state of another task
        # A name such as `right_hold_code` must not stand where another state would be read.
        mentioned = [other for other in columns[1:] if any(alias in names[index] for alias in other.aliases)]
        if mentioned and column not in mentioned:
            return True
    return False


def _locate_gesture_columns(names: list[str]) -> list[int]:
    # Returns the indices of the first frame, the last frame and the gesture.
    words = [_split_words(name) for name in names]
    firsts, lasts = (
        [index for index, name in enumerate(words) if name & keywords] for keywords in (_START_WORDS, _END_WORDS)
    )
    gestures = [
        index for index, name in enumerate(words) if name & {"gesture", "label"} and index not in firsts + lasts
    ]
    if not (firsts and lasts and gestures):
        return [0, 1, 2]
    # Frame numbers take precedence over times.
    return [min(indices, key=lambda index: _is_time_name(names[index])) for indices in (firsts, lasts, gestures)]


def _parse_integer_cell(cell: str, column: _Column, location: str) -> int:
    if not cell:
        raise ValueError(f"{location}: the cell for {column.title} is empty; use -1 for an unlabelled state.")
    number = _parse_float(cell)  # pandas and NumPy write `2.0` and `2e+00`
    if not number.is_integer() or abs(number) >= _MAX_INTEGER:
        raise ValueError(f"{location}: {column.title} is {cell[:40]!r}; expected an integer.")
    if column.codes is not None and number not in column.codes:
        raise ValueError(f"{location}: {column.title} has no code {int(number)}; its codes are {column.codes}.")
    return int(number)


def _parse_float(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
