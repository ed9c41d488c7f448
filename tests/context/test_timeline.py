from surgseg.context import TASKS, Context, Task, Timeline, write_gestures
from surgseg.context.tasks import Reading


def build_timeline(rows, task=TASKS["suturing"], warm_up_count=0, start=0):
    """Add one row of codes per second. The left grasper moves by a tenth of the frame height per row."""
    timeline = Timeline(task)
    for index, codes in enumerate(rows):
        readings = {state: Reading(code, "") for state, code in zip(task.states, codes, strict=True)}
        features = {"leftgrasper.x": 48 * index, "leftgrasper.y": 0}
        timeline.add(index + 1, start + index, Context(task, readings, features, warming_up=index < warm_up_count))
    return timeline


def test_events_and_measures_of_stitch():
    timeline = build_timeline([(0, 0, 2, 0, 0), (0, 0, 2, 0, 2), (2, 0, 2, 0, 2), (2, 0, 0, 0, 0), (-1,) * 5])
    assert [(event.time, event.kind, event.hand) for event in timeline.events] == [
        (1, "needle in", ""),
        (2, "grasp", "left"),
        (3, "release", "right"),
        (3, "hand-over", "left"),
        (3, "needle out", ""),
    ]
    assert timeline.measures()["seconds_in_state"]["needle"]["in"] == 2
    assert timeline.measures()["path_length"]["leftgrasper"] == 0.4


def test_hold_detected_during_warm_up_gives_no_grasp_or_hand_over():
    timeline = build_timeline([(0, 0, 2, 0, 0), (2, 0, 2, 0, 0), (2, 0, 0, 0, 0)], warm_up_count=1)
    assert [(event.kind, event.hand) for event in timeline.events] == [("release", "right")]
    assert timeline.measures()["warm_up_changes"] == 1


def test_unmeasured_values_are_none():
    measures = build_timeline([(-1,) * 5] * 3, start=100).measures()
    assert measures["events"] is None
    assert measures["path_length"] == {"leftgrasper": 0.2, "rightgrasper": None}
    assert measures["seconds"] == 2


def test_constant_known_states_give_empty_event_counts():
    assert build_timeline([(0,) * 5] * 3).measures()["events"] == {}


def test_custom_needle_state_keeps_value_names():
    task = Task("custom", (), {"needle": {0: "straight", 2: "bent"}})
    assert [event.kind for event in build_timeline([(0,), (2,)], task).events] == ["needle bent"]


def test_hand_over_has_direction_and_time_of_first_frame():
    events = build_timeline([(0, 0, 2, 0, 0), (2, 0, 2, 0, 0), (2, 0, 0, 0, 0)]).events
    expected = [(2, 1, ""), (3, 2, ""), (3, 2, "right to left")]
    assert [(event.frame, event.time, event.direction) for event in events] == expected


def test_gesture_spans_include_skipped_frames_and_exclude_unknown_frames(tmp_path):
    timeline, readings = Timeline(TASKS["suturing"]), Context.unknown(TASKS["suturing"], "").readings
    for index, code in enumerate([1, 1, 2, None, 2]):
        gesture = Reading(code, "") if code else None
        timeline.add(1 + 5 * index, index, Context(timeline.task, readings, gesture_reading=gesture))
    write_gestures(tmp_path / "gestures.txt", timeline.gestures)
    assert (tmp_path / "gestures.txt").read_text() == "1 10 G1\n11 15 G2\n21 21 G2\n"
