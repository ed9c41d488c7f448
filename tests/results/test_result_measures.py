import math

import numpy as np
import pandas as pd
import pytest
from fake_results import make_box_mask, read_page_data

import surgseg
from surgseg.context import Context, Task
from surgseg.context.tasks import Reading
from surgseg.inference.results import Result, save_results
from surgseg.inference.results.objects import measure_motion
from surgseg.media.drawing import assign_object_colors

TASK = Task("own", ("leftgrasper",), {"left_hold": {0: "nothing", 1: "block"}})
TIMES = np.arange(61) / 6


def make_horizontal_path(positions):
    return np.column_stack([positions, np.zeros(len(positions))])


def save_codes(directory, codes, labels=None, frames=range(1, 99)):
    """Save one context per second, and return the summary and the report's data."""
    contexts = (Context(TASK, {"left_hold": Reading(code, "why")}) for code in codes)
    results = (Result(frame, frame - 1, {}, context) for frame, context in zip(frames, contexts, strict=False))
    summary = save_results(results, directory, labels=None if labels is None else np.array(labels))
    return summary, read_page_data(directory / "report.html")


def test_motion_path_length_and_idle_time():
    motion = measure_motion(TIMES, make_horizontal_path(np.interp(TIMES, [0, 4, 10], [0, 0.8, 0.8])))
    assert (motion["path"], motion["idle_seconds"]) == (0.8, 6)


def test_smoothness_of_minimum_jerk_path_is_scale_invariant_and_lowered_by_tremor():
    times = np.arange(601) / 6
    phase = times / times[-1]
    path = make_horizontal_path(10 * phase**3 - 15 * phase**4 + 6 * phase**5)
    smoothness = measure_motion(times, path)["smoothness"]
    assert smoothness == pytest.approx(-math.log(720), abs=0.03)
    assert measure_motion(times, 3 * path)["smoothness"] == smoothness
    assert measure_motion(times, path + 0.002 * np.sin(4 * times)[:, None])["smoothness"] < smoothness - 5


def test_motion_ignores_outlier_and_gap():
    points = make_horizontal_path(np.where(TIMES < 5, 0.1, 0.9))
    points[10], points[24:36] = 0.7, np.nan
    assert measure_motion(TIMES, points) == {"path": 0, "idle_seconds": 7.83, "smoothness": None}


def test_motion_of_invisible_point_is_none():
    assert set(measure_motion(TIMES, np.full((len(TIMES), 2), np.nan)).values()) == {None}


@pytest.mark.parametrize(("fps", "scale"), [(30, 1), (25, 2), (2, 1)])
def test_object_measures_are_invariant_to_frame_rate_and_size(tmp_path, fps, scale):
    def generate_results():
        for index in range(4 * fps + 1):
            left = round(scale * 24 * index / fps)
            mask = make_box_mask(left, 50 * scale, 20 * scale, 10 * scale, size=(120 * scale, 160 * scale))
            yield Result(index + 1, index / fps, {"leftgrasper": mask, "clip": mask & False}, None)

    summary = save_results(generate_results(), tmp_path)
    assert summary["objects"]["leftgrasper"] == pytest.approx({"in_view": 1, "area": 1 / 96, "path": 0.8}, rel=0.001)
    assert summary["motion"]["leftgrasper"]["path"] == pytest.approx(0.8, abs=0.02)
    assert summary["objects"]["clip"] == {"in_view": 0, "area": None, "path": None}
    first_row = pd.DataFrame(surgseg.read_results(tmp_path).objects).iloc[0]
    assert [first_row.x, first_row.y, first_row.tip_x] == pytest.approx([10 / 120, 55 / 120, 20 / 120], abs=0.01)


def test_object_is_measured_only_while_tracked(tmp_path):
    results = [Result(n + 1, n / 6, {"first" if n < 3 else "second": make_box_mask(n, 0)}, None) for n in range(6)]
    summary, report = save_results(results, tmp_path), read_page_data(tmp_path / "report.html")
    assert [area is None for area in report["rows"][0]["areas"]] == [False] * 3 + [True] * 3
    assert summary["objects"]["second"]["in_view"] == 1
    assert dict(report["objectColors"]) == assign_object_colors(["first"]) | assign_object_colors(["second"])


def test_object_is_not_measured_in_ood_frames(tmp_path):
    ood_flags = [False, True, True, False, False, True]
    results = [
        Result(index + 1, index, {"clip": make_box_mask(index, 0)}, None, doubt="unlike" if is_ood else "")
        for index, is_ood in enumerate(ood_flags)
    ]
    assert save_results(results, tmp_path)["unfamiliar"] == {"frames": 3, "spans": [[1, 3], [5, 5]]}
    (row,) = read_page_data(tmp_path / "report.html")["rows"]
    assert [area is None for area in row["areas"]] == ood_flags
    assert surgseg.read_results(tmp_path).trials["status"] == ["unfamiliar scene"]


@pytest.mark.parametrize("labels", [[[500, 1], [900, 1]], [[1, -1], [3, -1]]])
def test_agreement_is_none_without_labelled_frames(tmp_path, labels):
    summary, report = save_codes(tmp_path, [1, 1, 1], labels)
    assert summary["agreement"] is None
    assert "labels" not in report["rows"][0]
    assert report["notices"][0]["title"] == "Nothing to compare with"


def test_agreement_ignores_unlabelled_frames_and_labels_past_end(tmp_path):
    summary, report = save_codes(tmp_path, [0, 0, 1, 1], [[1, -1], [3, 1], [5, 0], [3000, 0]])
    assert summary["agreement"] == {"paper": 1, "macro": 1}
    assert report["rows"][0]["labels"] == [[2, 4, "block"]]
    assert report["rows"][0]["mismatches"] == []


def test_agreement_ignores_skipped_frames(tmp_path):
    summary, _ = save_codes(tmp_path, [0, 0, 0, 0], [[1, 0], [3, 1], [50, 0], [51, 0]], frames=[1, 2, 50, 51])
    assert summary["agreement"] == {"paper": 1, "macro": 1}


def test_warm_up_changes_are_reported_beside_event_counts(tmp_path):
    contexts = [Context(TASK, {"left_hold": Reading(min(step, 1), "why")}, warming_up=step < 2) for step in range(4)]
    save_results([Result(step + 1, step / 6, {}, context) for step, context in enumerate(contexts)], tmp_path)
    (events,) = (group for group in read_page_data(tmp_path / "report.html")["measures"] if group["title"] == "Events")
    assert events["description"].endswith("not counted as events: 1.")
    assert surgseg.read_results(tmp_path).trials["problem"][0].endswith("not counted as events: 1.")


def test_unknown_context_has_null_measures(tmp_path):
    summary, report = save_codes(tmp_path, [-1, -1, -1])
    assert report["events"] is None
    assert (summary["measures"]["events"], summary["measures"]["path_length"]) == (None, {"leftgrasper": None})
    assert summary["unknown"] == {"why": 3}
