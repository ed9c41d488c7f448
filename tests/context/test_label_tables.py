import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surgseg.context import TASKS, Task, read_gestures, read_labels, write_labels
from surgseg.context.labels import get_gesture_codes

EXPECTED_ROWS = [[0, 0, 0, 2, 0, 0], [10, 2, 0, 2, 0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0 2 0 0\n10 2 0 2 0 1",
        "\ufeff0\t0\t0\t2\t0\t0\r\n\r\n10\t2\t0\t2\t0\t1\r\n",
        "frame,S1,S2,S3,S4,S5\n0,0,0,2,0,0\n,,,,,\n10, 2, 0, 2, 0, 1\n",
        '"0";"0";"0";"2.0";"0";"0"\n10;2;0;2;0;1',
        "Trial 3, labels of the needle\n\n0  0 0 2 0 0 \n10 2 0 2 0 1\n",
        "0e+00 0 0 2.0e+00 0 0\n1.0e+01 2 0 2 0 1",
        "# frame s5 s4 s3 s2 s1\n0 0 0 2 0 0\n10 1 0 2 0 2",
        'Note,Needle,Right Hold,RIGHT_CONTACT,left-hold,left contact,Frame\n,0,2,0,0,0,0\n"a; b, c",1,2,0,2,0,10,,',
        "index,LH,LC,RH,RC,N\n0,0,0,2,0,0\n10,2,0,2,0,1",
        "Time (s),frame,S1,S2,S3,S4,S5\n0.0,0,0,0,2,0,0\n0.33,10,2,0,2,0,1",
        "Time (frames),LH,LC,RH,RC,N\n0,0,0,2,0,0\n10,2,0,2,0,1",
        "LH,LC,RH,RC,N,frame\n0,0,2,0,0,0\n2,0,2,0,1,10",
    ],
)
@pytest.mark.parametrize("states", [5, TASKS["suturing"]], ids=["count", "task"])
def test_table_variants_give_same_labels(tmp_path, text, states):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "a.txt", states).tolist() == EXPECTED_ROWS


def test_header_names_states_of_custom_task(tmp_path):
    (tmp_path / "a.txt").write_text("Energy;frame;Grip\n1;7;0")
    task = Task("custom", (), {"grip": {0: "free"}, "energy": {0: "off", 1: "on"}})
    assert read_labels(tmp_path / "a.txt", task).tolist() == [[7, 0, 1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("0 0 0 2 0", "line 1"),
        ("0 0 0 0 0 0\n5 x 0 0 0 0", "line 2: left_hold is 'x'"),
        ("O 0 0 0 0 0\n5 0 0 0 0 0", "line 1: frame is 'O'"),
        ("O 0 0 0 0\n5 0 0 0 0 0", "line 1: expected 6 cells"),
        ("0,0,,0,0,0", "line 1: the cell for left_contact is empty"),
        ("0\t0\t\t0\t0\t0\t2", "line 1: expected 6 cells"),
        ("0 0 0 0 0 3", "line 1: needle has no code 3"),
        ("5 0 0 0 0 0\n" * 2, "sort"),
        ("frame,S3,S2,left_hodl,S4,S5\n0,0,0,0,0,0", "no column for left_hold"),
        ("frame,S1,S2,S3,S4,knot\n0,0,0,0,0,0", "no column for needle"),
        ("frame,S1,S2,S3,S4,S5,needle\n0,0,0,0,0,0,0", "2 columns stand for needle"),
        ('frame,S1,S2,S3,S4,S5,note\n0,0,0,0,0,0,"a\n1,0,0,0,0,0,b', "quotation"),
    ],
)
def test_invalid_table_error_names_line(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ValueError, match=f"a.txt.*{cause}"):
        read_labels(tmp_path / "a.txt", TASKS["suturing"])


@given(st.dictionaries(st.integers(0, 10**6), st.lists(st.integers(-1, 6), min_size=5, max_size=5), min_size=1))
def test_labels_round_trip(tmp_path_factory, table):
    rows, path = [[frame, *table[frame]] for frame in sorted(table)], tmp_path_factory.getbasetemp() / "labels.txt"
    write_labels(path, rows)
    assert read_labels(path).tolist() == rows


@pytest.mark.parametrize("states", [5, TASKS["suturing"]])
def test_reordered_long_names_are_matched_or_rejected(tmp_path, states):
    path = tmp_path / "labels.csv"
    path.write_text("Frame,Right hold (S3),S1 left hold,Left contact (S2),S4,Needle (S5)\n1,2,3,0,0,1\n")
    assert read_labels(path, states).tolist() == [[1, 3, 0, 2, 0, 1]]
    path.write_text("frame,right_hold_code,left_contact_code,left_hold_code,S4,S5\n1,2,0,3,0,1\n")
    with pytest.raises(ValueError, match="the header has no column for"):
        read_labels(path, states)


def write_table(directory, text):
    path = directory / "a.txt"
    path.write_bytes(text.encode())
    return path


TIME_TABLES = [
    "Time (s),left_hold,left_contact,right_hold,right_contact,needle\n0,0,0,2,0,0\n62.5,2,0,2,0,1",
    "Time (s),LH,LC,RH,RC,N\n0,0,0,2,0,0\n62.5,2,0,2,0,1",
    "Time [s] LH LC RH RC N\n0 0 0 2 0 0\n62.5 2 0 2 0 1",
    "Trial 3\nSeconds;S1;S2;S3;S4;S5\n0;0;0;2;0;0\n62,5;2;0;2;0;1",
    "S1,S2,S3,S4,S5,time_ms,note\n0,0,2,0,0,0,\n2,0,2,0,1,62500,checked",
    "frameTimeSec,S1,S2,S3,S4,S5\n0,0,0,2,0,0\n62.5,2,0,2,0,1",
    "t (min),S1,S2,S3,S4,S5\n0,0,0,2,0,0\n1.0417,2,0,2,0,1",
    "Timestamp,S1,S2,S3,S4,S5\n00:00:00,0,0,2,0,0\n00:01:02.5,2,0,2,0,1",
    "0:00 0 0 2 0 0\n1:02.500 2 0 2 0 1",
]


@pytest.mark.parametrize("text", TIME_TABLES)
def test_times_are_converted_with_frame_rate(tmp_path, text):
    labels = read_labels(write_table(tmp_path, text), TASKS["suturing"], fps=30)
    assert labels.tolist() == [[1, 0, 0, 2, 0, 0], [1876, 2, 0, 2, 0, 1]]


@pytest.mark.parametrize("text", TIME_TABLES)
def test_times_are_rejected_without_frame_rate(tmp_path, text):
    with pytest.raises(ValueError, match="holds times, and the frame rate is unknown"):
        read_labels(write_table(tmp_path, text))


def test_rounded_times_give_nearest_frame_and_last_row_applies(tmp_path):
    path = write_table(tmp_path, "time (s),S1\n0.033,0\n0.067,1\n0.1,2\n0.11,3")
    assert read_labels(path, states=1, fps=30).tolist() == [[2, 0], [3, 1], [4, 3]]


@pytest.mark.parametrize(
    ("header", "cell", "cause"),
    [
        ("Time", "8", "the unit of '8' in the column 'Time' is unknown"),
        ("Sekunden", "8", "the unit of '8' in the column 'Sekunden' is unknown"),
        ("Time (min.sec)", "1.30", "the unit of '1.30'"),
        ("Time (ms)", "1,500", "thousands separator"),
        ("Timecode", "00:01:02:15", "expected a time"),
        ("Time (s)", "-1", "expected a time"),
        ("Duration (s)", "8", "durations are not supported"),
    ],
)
def test_ambiguous_time_column_is_rejected(tmp_path, header, cell, cause):
    with pytest.raises(ValueError, match=cause):
        read_labels(write_table(tmp_path, f"{header};LH;LC;RH;RC;N\n{cell};0;0;0;0;0"), fps=30)


@pytest.mark.parametrize(
    "text",
    [
        "2 3 G1 \n5 5 G11 \n",
        "\ufeffTrial 1;;\r\nfirst;last;gesture\r\n2;3;g1\r\n;;\r\n5;5;G11\r\n",
        "2\t3\tG01\n5\t5\tG11",
        "first,last,gesture,note,,\n2,3,G1,or G2,,\n5,5,G11,,,",
        "2 3 G1 checked twice\n5 5 G11",
        "Gesture,Start (s),End (s),End frame,Start frame\nG1,0,9,3,2\nG11,9,10,5,5",
        "Start (s);End (s);Gesture\n0,1;0,3;G1\n0,4;0,5;G11",
        "0:00.1 0:00.3 G1\n0:00.4 0:00.5 G11",
    ],
)
def test_gesture_table_variants_give_same_gestures(text, tmp_path):
    spans = read_gestures(write_table(tmp_path, text), fps=10)
    assert get_gesture_codes(spans, np.arange(1, 7)).tolist() == [-1, 1, 1, -1, 11, -1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 G1\n3 4", "line 2"),
        ("1 2 3\n3 4 G1", "line 1"),
        ("1 2 G1 3 4 G2", "line 1"),
        ("1 9 G1\n3 4 G2", "overlap"),
        ("start,duration,gesture\n1,80,G1", "not its duration"),
        ("start_s,end_s,gesture\n0,8,G1", "frame rate is unknown"),
        ("start time,end time,gesture\n0,8,G1", "unit of '0'"),
        ("", "no rows"),
    ],
)
def test_invalid_gesture_table_is_rejected(text, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read_gestures(write_table(tmp_path, text))
