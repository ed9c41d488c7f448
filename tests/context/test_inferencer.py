from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
from synthetic_steps import STEPS, hide_objects, infer_contexts, render_step

from surgseg.context import TASKS, UNKNOWN, Context, ContextInferencer, ContextQueue, Keypoints, Task, Timeline
from surgseg.context.estimator import CausalEstimator
from surgseg.context.labels import get_gesture_name
from surgseg.context.tasks import Reading, list_required_objects

METHODS = ["rules", "fitted"]


def step_through_scene(method, fps=6, frame_count=None, scale=1):
    inferencer, contexts = ContextInferencer("suturing", method, fps), []
    for index in range(frame_count or len(STEPS)):
        frame = render_step(index * 6 // fps)
        masks = {name: mask.repeat(scale, 0).repeat(scale, 1) for name, mask in frame.masks.items()}
        contexts.append(inferencer.step(masks, image=frame.image))
    return contexts


def build_timeline(contexts):
    timeline = Timeline(contexts[0].task)
    for step, context in enumerate(contexts):
        timeline.add(step + 1, step / 6, context)
    return timeline


def compute_state_accuracies(contexts):
    return np.mean([np.equal(context.codes, render_step(step).states) for step, context in enumerate(contexts)], axis=0)


def test_rules_track_and_explain_synthetic_stitch():
    contexts = step_through_scene("rules")
    assert compute_state_accuracies(contexts)[:4].min() > 0.8
    assert [code for code, _ in groupby(context.needle for context in contexts)] == [0, 1, 2, 0]
    assert contexts[12].names["right_hold"] == "needle"
    assert contexts[12].why("right_hold") == "the needle touches the right grasper; the right grasper's jaws are closed"


def test_zoo_model_tracks_and_explains_synthetic_stitch():
    contexts = infer_contexts(render_step(step).masks for step in STEPS)
    assert compute_state_accuracies(contexts).mean() > 0.85
    assert get_gesture_name(contexts[44]) == "G6"
    assert contexts[42].names["left_hold"] == "needle"
    assert "the needle moves with the left grasper" in contexts[42].why("left_hold")
    assert "right" not in contexts[42].why("left_hold")


@pytest.mark.parametrize("method", METHODS)
def test_states_are_independent_of_frame_rate_and_size(method):
    expected = [context.codes for context in step_through_scene(method)]
    assert [context.codes for context in step_through_scene(method, fps=30, frame_count=120)][::5] == expected[:24]
    assert [context.codes for context in step_through_scene(method, scale=2)] == expected


def test_rules_report_unknown_needle_without_tissue_marks():
    context = ContextInferencer("suturing", "rules").step(render_step(12).masks)
    assert (context.right_hold, context.needle) == (2, UNKNOWN)


def test_keypoints_replace_estimates():
    keypoints = Keypoints({"rightgrasper": np.array([[490, 280], [490, 330]])}, np.array([[300, 300], [360, 300]]))
    context = ContextInferencer("suturing", "rules").step(render_step(12).masks, keypoints=keypoints)
    assert (context.right_hold, context.right_contact, context.needle) == (0, 2, 0)


@pytest.mark.parametrize("method", METHODS)
def test_context_is_unknown_without_graspers(method):
    inferencer = ContextInferencer("knot_tying", method)
    assert inferencer.step(dict.fromkeys(inferencer.task.objects, np.zeros((480, 640), bool))).codes == (UNKNOWN,) * 5


def test_step_rejects_decreasing_time():
    inferencer = ContextInferencer("suturing", "rules")
    inferencer.step(render_step(0).masks, time=1)
    with pytest.raises(ValueError, match="reset"):
        inferencer.step(render_step(0).masks, time=0)


@pytest.mark.parametrize(("task", "code"), [("suturing", 4), ("needle_passing", 5)], ids=["fabric", "ring"])
def test_zoo_hand_states_include_task_specific_object(task, code):
    assert any(code in head.classes.codes for head in ContextInferencer(task).model.predictor.heads[:4])


def test_novelty_lowers_confidence_on_random_masks():
    def compute_mean_confidence(model):
        frames = (np.random.default_rng(0).random((30, 4, 12, 16)) > 0.8).repeat(40, axis=2).repeat(40, axis=3)
        contexts = infer_contexts((dict(zip(model.task.objects, masks, strict=True)) for masks in frames), model, 0)
        return np.mean([reading.confidence for context in contexts for reading in context.readings.values()])

    model = ContextInferencer("suturing").model
    heads = [
        head._replace(causal_calibration=head.causal_calibration._replace(novelty_slope=0))
        for head in model.predictor.heads
    ]
    without_penalty = replace(model, predictor=replace(model.predictor, heads=heads))
    assert compute_mean_confidence(model) < compute_mean_confidence(without_penalty) - 0.02


@pytest.mark.parametrize(("method", "look_ahead", "step_count"), [("fitted", 2, 2), ("fitted", 0, 5), ("rules", 0, 3)])
def test_warm_up_follows_start_and_return_of_graspers(method, look_ahead, step_count):
    visible = render_step(12).masks
    masks = [visible] * 9 + [hide_objects(visible, *visible)] * 14 + [visible] * 9
    warming_up = [context.warming_up for context in infer_contexts(masks, method, look_ahead)]
    assert warming_up[:9] == warming_up[-9:] == [True] * step_count + [False] * (9 - step_count)


def test_initial_hold_that_is_detected_late_is_not_a_grasp():
    holding = render_step(12).masks
    contexts = infer_contexts([hide_objects(holding, "needle")] + [holding] * 12, "rules")
    timeline = build_timeline(contexts)
    assert timeline.changes["right_hold"][-1] == (0.5, 2)
    assert timeline.measures()["events"] == {}


@pytest.mark.parametrize(("method", "look_ahead"), [("fitted", 2), ("fitted", 0), ("rules", 0)])
def test_grasp_early_in_clip_is_an_event(method, look_ahead):
    masks = (render_step(step).masks for step in range(30, 48))
    timeline = build_timeline(infer_contexts(masks, method, look_ahead))
    (grasp,) = [event for event in timeline.events if event.kind == "grasp"]
    assert (grasp.hand, grasp.thing) == ("left", "needle")
    assert grasp.time < 1.5


class ConstantHoldEstimator(CausalEstimator):
    """Always reports that the right grasper holds the needle."""

    def step(self, observation):
        task = TASKS["suturing"]
        readings = {state: Reading(2 * (state == "right_hold"), "", 0.99) for state in task.states}
        return Context(task, readings, gesture_reading=Reading(2, ""))


@pytest.mark.parametrize("hidden", ["needle", "rightgrasper"])
def test_hold_is_bridged_during_occlusion_and_unknown_after_timeout(hidden):
    queue = ContextQueue(TASKS["suturing"], SimpleNamespace(start=ConstantHoldEstimator))
    holding = render_step(12).masks
    sequence = [holding] * 12 + [hide_objects(holding, hidden)] * 96 + [holding] * 6
    contexts = [context for step, masks in enumerate(sequence) for _, context in queue.push(step, masks, step / 6)]
    assert [context.right_hold for context in contexts] == [2] * (12 + 90) + [UNKNOWN] * 6 + [2] * 6
    assert (contexts[105].left_hold, contexts[105].gesture_reading) == (0, None)
    assert build_timeline(contexts).events == []


def test_zoo_needle_state_is_unknown_after_timeout():
    masks = [render_step(step).masks for step in range(43)]
    contexts = infer_contexts(masks + [hide_objects(masks[-1], "needle")] * 92)
    assert [context.needle == UNKNOWN for context in contexts] == [False] * (43 + 90) + [True] * 2
    assert contexts[-1].readings["needle"] == (UNKNOWN, "the needle has not been in view for 15 s", None)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("task", "hidden", "expected"),
    [("knot_tying", "leftgrasper", ["left_hold", "left_contact"]), ("knot_tying", "thread", ["knot"])],
)
def test_states_of_object_that_was_never_visible_become_unknown(method, task, hidden, expected):
    inferencer, masks = ContextInferencer(task, method), hide_objects(render_step(12).masks, hidden)
    assert UNKNOWN not in inferencer.step(masks, time=100).codes
    assert all(inferencer.step(masks, time=116).names[state] == "unknown" for state in expected)


@pytest.mark.parametrize(
    ("state", "code", "expected"),
    [
        ("left_hold", 0, ["leftgrasper"]),
        ("right_contact", 3, ["rightgrasper", "thread"]),
        ("right_contact", 4, ["rightgrasper"]),
        ("needle", 0, ["needle"]),
        ("needle", 2, ["needle", "ring"]),
    ],
)
def test_required_objects_of_builtin_states(state, code, expected):
    assert list_required_objects(TASKS["needle_passing"], state, code) == expected


def test_required_objects_of_custom_states():
    task = Task("pegs", ("red_block",), {"grip": {0: "free", 1: "Red block"}, "red_block": {0: "present", 1: "gone"}})
    assert list_required_objects(task, "grip", 1) == ["red_block"]
    assert list_required_objects(task, "red_block", 1) == []


@pytest.mark.parametrize(
    "masks",
    [np.zeros((480, 640), np.uint8), np.zeros((4, 480, 640), bool), [np.zeros((480, 640), bool)] * 4, None],
    ids=["label map", "stack", "list", "none"],
)
def test_step_rejects_non_mapping_with_short_message(masks):
    with pytest.raises(ValueError, match="masks must map each of leftgrasper, rightgrasper, needle, thread") as error:
        ContextInferencer("suturing", "rules").step(masks)
    assert len(str(error.value)) < 300


def test_rejected_masks_do_not_advance_inferencer():
    inferencer = ContextInferencer("suturing", "rules")
    with pytest.raises(ValueError, match="no mask for 'leftgrasper'") as error:
        inferencer.step(dict.fromkeys(range(10_000)))
    assert len(str(error.value)) < 300
    assert inferencer.step(render_step(12).masks).right_hold == 2
