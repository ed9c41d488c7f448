"""The reader for delimited text tables, as scripts and spreadsheets save them."""

import csv
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

_DELIMITERS = ";,\t|"
"""In order of precedence. The semicolon is first because its tables may also have decimal commas."""
_SAMPLED_LINE_COUNT = 200


class Row(NamedTuple):
    """A non-empty row of a table.

    Attributes:
        line: The 1-based number of the line on which the row starts.
        cells: The cells, unquoted and stripped of surrounding whitespace.
    """

    line: int
    cells: list[str]


class TextTable(NamedTuple):
    """The content of a delimited text file.

    Attributes:
        rows: The non-empty rows, including any titles and the header. Their lengths may differ.
        delimiter: A semicolon, comma, tab or vertical bar, or a space for runs of whitespace.
    """

    rows: list[Row]
    delimiter: str


def read_text_table(path: Path, errors: Literal["strict", "replace"] = "strict") -> TextTable:
    """Read a table, with the delimiter that splits the most lines into equally many cells.

    Args:
        path: A UTF-8 file, with or without a byte order mark.
        errors: The handler for invalid UTF-8. Use "replace" only if every cell that is used gets validated.

    Returns:
        The rows and the delimiter.

    Raises:
        ValueError: The file is not UTF-8 text, or its quotation marks are unbalanced.
    """
    try:
        text = path.read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's delimiter declaration is not a row.
    lines = [line.strip(" ") for line in text.split("\n")]
    delimiter = _detect_delimiter(lines)
    if delimiter == " ":
        # numpy.savetxt writes "# " before the header.
        lines = [re.sub(r"^# (?=[^\W\d])", "", " ".join(line.split())) for line in lines]

    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line_number = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                rows.append(Row(line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line_number}: {error}; check the quotation marks.") from error
    return TextTable(rows, delimiter)


def _detect_delimiter(lines: list[str]) -> str:
    sample = "\n".join(islice(filter(str.strip, lines), _SAMPLED_LINE_COUNT))
    unquoted_lines = re.sub(r'(?<!\w)"[^"]*"', "_", sample).split("\n")
    counts = {delimiter: [line.count(delimiter) for line in unquoted_lines] for delimiter in _DELIMITERS}
    # Spaces are delimiters only in lines that have no other delimiter.
    counts[" "] = [len(line.split()[1:]) if set(line).isdisjoint(_DELIMITERS) else 0 for line in unquoted_lines]
    return max(counts, key=lambda delimiter: _score_delimiter(counts[delimiter]))


def _score_delimiter(counts_by_line: list[int]) -> tuple[int, int]:
    """Return the number of lines with equal counts and, to outrank titles in a tie, the last line that has any."""
    frequencies = Counter(count for count in counts_by_line if count)
    last_index = max((index for index, count in enumerate(counts_by_line) if count), default=-1)
    return max(frequencies.values(), default=0), last_index
