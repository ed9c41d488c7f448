"""Column-oriented tables, as `pandas.DataFrame` takes them, and the CSV files of a result."""

import csv
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from surgseg.context import Event
from surgseg.context.label_tables import read_gestures
from surgseg.context.labels import GestureSpan
from surgseg.inference.results.summary import CONTEXT_FILE, EVENTS_FILE, GESTURES_FILE, OBJECTS_FILE
from surgseg.utils.tables import Row, read_text_table

Table = dict[str, list[Any]]
"""Columns of equal length. A missing number is NaN."""

CONTEXT_COLUMNS = ("frame", "time")
"""Each state's value, confidence and reason follow these."""
EVENT_COLUMNS = Event._fields
GESTURE_COLUMNS = GestureSpan._fields
OBJECT_COLUMNS = ("frame", "time", "object", "area", "x", "y", "tip_x", "tip_y")

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def escape_formula(cell: str) -> str:
    """Keep a spreadsheet from evaluating user-provided text.

    Args:
        cell: The text.

    Returns:
        The text, after an apostrophe if it starts like a formula.
    """
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def build_table(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> Table:
    """Convert rows to columns.

    Args:
        rows: The cells of each row, by column name.
        columns: The names of the leading columns. Any others follow.

    Returns:
        The table, with NaN for each cell that is missing or `None`.
    """
    rows = list(rows)
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    return {name: [math.nan if row.get(name) is None else row[name] for row in rows] for name in names}


def iterate_rows(table: Table) -> Iterator[dict[str, Any]]:
    """Convert columns to rows.

    Args:
        table: The table.

    Yields:
        The cells of each row, by column name.
    """
    for cells in zip(*table.values(), strict=True):
        yield dict(zip(table, cells, strict=True))


def write_table(path: Path, table: Table) -> None:
    """Write a CSV file, with an empty cell for NaN.

    Args:
        path: The output file.
        table: The table.
    """
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        rows = [list(table), *zip(*table.values(), strict=True)]
        csv.writer(file).writerows(map(_format_cell, row) for row in rows)


def read_columns(path: Path, columns: Sequence[str], is_numeric: Callable[[str], bool]) -> Table:
    """Read a CSV file that surgseg wrote, also after a spreadsheet has saved it in another locale.

    Args:
        path: The CSV file.
        columns: The names of the required columns.
        is_numeric: Returns whether the column of a given name holds numbers.

    Returns:
        All named columns of the file. Title rows above the header are skipped.

    Raises:
        ValueError: If a required column is missing, or a row is malformed.
    """
    text_table = read_text_table(path)
    header_index = next((index for index, row in enumerate(text_table.rows) if columns[0] in row.cells), 0)
    header, *rows = text_table.rows[header_index:] or [Row(1, [])]
    names = [_parse_text(cell) for cell in header.cells]
    if missing := [name for name in columns if name not in names]:
        raise ValueError(f"Cannot read {path} at line {header.line}: the header has no column {missing[0]!r}.")
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"Cannot read {path} at line {header.line}: the header repeats the column {duplicates[0]!r}.")
    numeric_flags = [bool(name) and is_numeric(name) for name in names]
    numeric_cells = (cell for row in rows for cell, flag in zip(row.cells, numeric_flags, strict=False) if flag)
    has_decimal_commas = text_table.delimiter != "," and any(map(_DECIMAL_COMMA.fullmatch, numeric_cells))
    parse_number = _parse_decimal_comma if has_decimal_commas else _parse_number
    parsers = [parse_number if flag else _parse_text for flag in numeric_flags]

    table: Table = {name: [] for name in names}
    for line, cells in rows:
        if len(cells) != len(names):
            raise ValueError(f"Cannot read {path} at line {line}: expected {len(names)} cells; got {len(cells)}.")
        try:
            for name, parse, cell in zip(names, parsers, cells, strict=True):
                table[name].append(parse(cell))
        except ValueError as error:
            raise ValueError(f"Cannot read {path} at line {line}: {error}.") from error
    table.pop("", None)
    return table


def read_context(directory: Path) -> Table:
    """Read `context.csv`.

    Args:
        directory: A result directory.

    Returns:
        One row for each change of the context.
    """
    return read_columns(
        directory / CONTEXT_FILE, CONTEXT_COLUMNS, lambda name: name in CONTEXT_COLUMNS or name.endswith("_confidence")
    )


def read_events(directory: Path) -> Table:
    """Read `events.csv`.

    Args:
        directory: A result directory.

    Returns:
        One row per event.
    """
    return read_columns(directory / EVENTS_FILE, EVENT_COLUMNS, lambda name: name in ("frame", "time"))


def read_gesture_table(directory: Path) -> Table:
    """Read `gestures.txt`.

    Args:
        directory: A result directory.

    Returns:
        One row per gesture.
    """
    return build_table((span._asdict() for span in read_gestures(directory / GESTURES_FILE)), GESTURE_COLUMNS)


def read_objects(directory: Path) -> Table:
    """Read `objects.csv`.

    Args:
        directory: A result directory.

    Returns:
        One row per object and time step.
    """
    return read_columns(
        directory / OBJECTS_FILE, OBJECT_COLUMNS, lambda name: name in OBJECT_COLUMNS and name != "object"
    )


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if isinstance(value, float) and math.isnan(value) else value


def _parse_number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell or "nan")


def _parse_decimal_comma(cell: str) -> float:
    if "." in cell:
        raise ValueError(f"{cell} has a point, but other numbers have a decimal comma")
    return _parse_number(cell.replace(",", "."))


def _parse_text(cell: str) -> str:
    is_escaped = cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES)
    # Interned, because an hour's table repeats a few names many thousand times.
    return sys.intern(cell[1:] if is_escaped else cell)
