import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surgseg.utils.tables import Row, read_text_table


def parse_table(directory, text):
    path = directory / "table.csv"
    path.write_bytes(text.encode())
    return read_text_table(path)


@pytest.mark.parametrize(
    "text",
    [
        "frame,area\n1,5\n",
        "\ufeffframe;area\r\n;\r\n1;5",
        "frame\tarea\r1\t5\r",
        "frame | area\n1 | 5\n",
        '"frame", "area"\n\n"1", "5" \n',
        "sep=;\nframe;area\n1;5\n",
        "# frame area\n  1    5 \n",
    ],
)
def test_dialects_give_equal_cells(tmp_path, text):
    assert [row.cells for row in parse_table(tmp_path, text).rows] == [["frame", "area"], ["1", "5"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,5;1,5\n2,5;3,5\n", ";"),
        ("x\ty\n0,5\t1,5\n", "\t"),
        ("frame,reason\n1,near; closed\n2,far; open\n", ","),
        ('"a;b;c",1\n"d;e;f",2\n', ","),
        ("Trial 3, needle\n1 80 G1\n", " "),
        ("Splits of the study\nSecond version\nDo not edit\ntrial;split\nB001;train\n", ";"),
    ],
)
def test_delimiter_ignores_titles_text_and_decimal_commas(tmp_path, text, expected):
    assert parse_table(tmp_path, text).delimiter == expected


def test_rows_have_number_of_first_line(tmp_path):
    rows = parse_table(tmp_path, '\nid,note\n1,"two\nlines"\n,\n2,\n').rows
    assert rows == [Row(2, ["id", "note"]), Row(3, ["1", "two\nlines"]), Row(6, ["2", ""])]


def test_unbalanced_quote_error_names_line(tmp_path):
    with pytest.raises(ValueError, match=r"table\.csv, line 2: .*quotation marks"):
        parse_table(tmp_path, 'id,note\n1,"open\n2,closed\n')


def test_invalid_utf8_is_rejected_unless_replaced(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes("1,Müller".encode("cp1252"))
    with pytest.raises(ValueError, match="not UTF-8"):
        read_text_table(path)
    assert read_text_table(path, errors="replace").rows[0].cells[0] == "1"


@given(st.sampled_from(",;\t"), st.lists(st.text('ab1 ,;|"').map(str.strip), min_size=1, max_size=5))
def test_csv_writer_output_round_trips(tmp_path_factory, delimiter, notes):
    rows = [["frame", "note"], *([str(index), note] for index, note in enumerate(notes))]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    assert [row.cells for row in parse_table(tmp_path_factory.getbasetemp(), buffer.getvalue()).rows] == rows
