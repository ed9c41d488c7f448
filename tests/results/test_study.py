import math

import numpy as np
import pandas as pd
import pytest
from factories import read_files
from fake_results import generate_trial, make_box_mask, read_page_data

import surgseg
from surgseg.cli import main
from surgseg.context import Context, Task
from surgseg.context.tasks import Reading
from surgseg.inference.results import Result, save_results, write_study
from surgseg.inference.results.measures import read_trial_table
from surgseg.inference.results.study import record_failure
from surgseg.utils.files import compute_checksum


@pytest.fixture
def study(tmp_path):
    save_results(generate_trial(range(1, 121, 5)), tmp_path / "trial 10", masks=True, overlay=False)
    save_results(generate_trial(range(1, 21, 5)), tmp_path / "trial 9", coco=True, overlay=False)
    save_results(generate_trial([1, 6], unknown_frames=[1, 6]), tmp_path / "=unknown", overlay=False)
    return tmp_path


def read_dataframe(directory, name):
    return pd.DataFrame(getattr(surgseg.read_results(directory), name))


def test_trial_table_distinguishes_zero_from_unmeasured(study):
    path, _ = write_study(study, failures={"bad": "It holds no frames.", "trial 9": ""})
    trials = pd.read_csv(path, index_col="trial")
    assert trials.status.to_dict() == {
        "'=unknown": "partly unknown",
        "trial 9": "complete",
        "trial 10": "complete",
        "bad": "failed",
    }
    for column, values in {"needle_in_count": [0, 1], "left_hold_needle_seconds": [0, 1.833]}.items():
        assert trials[column].tolist() == pytest.approx([math.nan, *values, math.nan], nan_ok=True)
    assert trials.leftgrasper_smoothness["trial 10"] != 0
    assert trials.problem["bad"] == "It holds no frames."


def test_failed_trial_persists_until_it_has_result(study):
    write_study(study, failures={"bad": "It holds no frames."})
    assert read_dataframe(study, "trials").iloc[-1][["trial", "problem"]].tolist() == ["bad", "It holds no frames."]
    assert pd.read_csv(write_study(study)[0], index_col="trial").status["bad"] == "failed"
    save_results(generate_trial([1, 6]), study / "bad", overlay=False)
    assert read_dataframe(study, "trials").set_index("trial").status["bad"] == "complete"


def test_failed_trial_of_earlier_release_is_migrated(study):
    write_study(study, failures={"bad": "It holds no frames."})
    # Release 0.3.0 stored failures only in trials.csv, and only checksums in .study-checksums.
    (study / "bad.failed.json").unlink(missing_ok=True)
    (study / ".study-checksums").write_text(f"{compute_checksum(study / 'trials.csv')}\n")
    assert read_dataframe(study, "trials").set_index("trial").status["bad"] == "failed"
    write_study(study)
    assert read_dataframe(study, "trials").set_index("trial").problem["bad"] == "It holds no frames."
    (study / "bad.failed.json").unlink()
    assert "bad" not in surgseg.read_results(study).trials["trial"]


def test_write_study_keeps_edited_and_unrelated_files(study):
    (study / "index.html").write_text("my own page")
    assert write_study(study) == write_study(study) == (study / "trials.csv", study / "index-2.html")
    (study / "trials.csv").write_text((study / "trials.csv").read_text() + "my ratings")
    previous_files = read_files(study)
    assert [path.name for path in write_study(study)] == ["trials-2.csv", "index-2.html"]
    assert all(read_files(study)[name] == previous_files[name] for name in ("trials.csv", "index.html"))


def test_study_command_writes_table_and_index(study, capsys):
    assert main(["study", str(study)]) == 0
    assert "index.html" in capsys.readouterr().out
    assert len(pd.read_csv(study / "trials.csv")) == len(read_page_data(study / "index.html")["trials"]) == 3


def test_study_command_rejects_missing_directory(tmp_path):
    assert main(["study", str(tmp_path / "missing")]) == 1
    assert not (tmp_path / "missing").exists()


def test_read_results_returns_pandas_compatible_tables(study):
    names = ("trials", "context", "events", "gestures", "objects", "masks")
    trials, context, events, gestures, objects, masks = (read_dataframe(study, name) for name in names)
    assert trials.trial.tolist() == ["=unknown", "trial 9", "trial 10"]
    assert (context.frame.dtype, context.needle_confidence.dtype, objects.tip_x.dtype) == (int, float, float)
    trial_context = context[context.trial == "trial 10"].drop(columns="trial").reset_index(drop=True)
    pd.testing.assert_frame_equal(trial_context, pd.read_csv(study / "trial 10/context.csv"))
    assert events.groupby("trial").size().to_dict() == {"trial 9": 1, "trial 10": 7}
    assert gestures.to_numpy().tolist()[1:] == [["trial 10", 1, 60, "G1"], ["trial 10", 61, 116, "G2"]]
    assert len(masks) == 2 * (4 + 24)
    for mask in masks.query("frame == 11 and object == 'leftgrasper'")["mask"]:  # one from COCO, one from PNG
        assert np.array_equal(mask.read(), make_box_mask(12, 70))


def test_read_results_round_trips_special_characters(tmp_path):
    task = Task("own", (), {"=state": {0: "-1"}})
    context = Context(task, {"=state": Reading(0, 'two\nlines, "quoted"')})
    save_results([Result(1, 0, {"a/b": make_box_mask(0, 0)}, context)], tmp_path / "one", masks=True)
    results = surgseg.read_results(tmp_path / "one")
    assert (results.context["=state"], results.context["=state_reason"]) == (["-1"], ['two\nlines, "quoted"'])
    assert results.masks["object"] == results.objects["object"] == ["a/b"]
    assert results.gestures == {"trial": [], "first": [], "last": [], "gesture": []}


def test_read_results_rejects_directory_without_result(study):
    with pytest.raises(FileNotFoundError, match="--out"):
        surgseg.read_results(study / "trial 10/masks")


def test_read_results_names_missing_table(study):
    (study / "trial 9/events.csv").unlink()
    with pytest.raises(FileNotFoundError, match=r"events\.csv is missing"):
        read_dataframe(study, "events")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,time\n1,0\n", "line 1: the header has no column 'frame'"),
        ("", "line 1: the header has no column 'frame'"),
        ("frame,time,time\n1,0,0\n", "line 1: the header repeats the column 'time'"),
        ("frame,time\n1,0\n2\n", "line 3: expected 2 cells; got 1"),
        ("frame;time\n1;0,5\n1.234;41,1\n", r"line 3: 1\.234 has a point"),
    ],
)
def test_read_results_names_line_of_malformed_table(study, text, message):
    (study / "trial 9/context.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"context\.csv at {message}"):
        read_dataframe(study, "context")


def test_read_results_skips_title_and_unnamed_columns(study):
    expected, path = read_dataframe(study, "events"), study / "trial 10/events.csv"
    path.write_text("Events of trial 10\n" + path.read_text().replace("\n", ",,\n"))
    pd.testing.assert_frame_equal(read_dataframe(study, "events"), expected)


@pytest.mark.parametrize(("delimiter", "decimal"), [(";", ","), (";", "."), ("\t", "."), ("\t", ",")])
def test_read_results_accepts_spreadsheet_locales(study, delimiter, decimal):
    for name in ("context", "events", "objects"):
        expected, path = read_dataframe(study, name), study / f"trial 9/{name}.csv"
        pd.read_csv(path).to_csv(path, sep=delimiter, decimal=decimal, index=False, encoding="utf-8-sig")
        pd.testing.assert_frame_equal(read_dataframe(study, name), expected)


@pytest.mark.parametrize("name", ["context", "events", "objects"])
def test_read_results_keeps_added_text_column(study, name):
    expected, path = read_dataframe(study, name), study / f"trial 9/{name}.csv"
    pd.read_csv(path).assign(note="checked").to_csv(path, index=False)
    actual = read_dataframe(study, name)
    assert set(actual.note.dropna()) == {"checked"}
    pd.testing.assert_frame_equal(actual.drop(columns="note"), expected)


def test_read_trial_table_keeps_added_text_column(study):
    path, _ = write_study(study)
    pd.read_csv(path).assign(surgeon="B").to_csv(path, index=False)
    table = read_trial_table(path)
    assert (table["surgeon"], table["needle_in_count"][1:]) == (["B"] * 3, [0, 1])


def test_read_results_ignores_unrelated_files_in_mask_directory(study):
    (study / "trial 10/masks/figures").mkdir()
    (study / "trial 10/masks/overview.png").touch()
    assert set(surgseg.read_results(study).masks["object"]) == {"leftgrasper", "rightgrasper"}


def test_damaged_and_killed_trials_are_listed_as_failed(study):
    (study / "trial 9/summary.json").write_text('{"surgseg_format_version": 1, "fra')
    (study / "killed/.0123abcd.partial").mkdir(parents=True)
    (study / "notes").mkdir()
    (study / "notes/summary.json").write_text("{}")
    trials = pd.read_csv(write_study(study)[0], index_col="trial")
    assert trials.index[trials.status == "failed"].tolist() == ["killed", "trial 9"]
    assert "summary.json is missing or damaged" in trials.problem["trial 9"]


def test_failure_record_applies_to_renamed_result(study):
    record_failure(study / "trial 9", "The video has changed.")
    (study / "trial 9").rename(study / "trial 09")
    statuses = read_dataframe(study, "trials").set_index("trial").status.to_dict()
    assert statuses == {"=unknown": "partly unknown", "trial 09": "outdated", "trial 10": "complete"}
