"""Known answers for the stages of `adapt`."""

import cv2
import numpy as np
import pytest
from factories import make_scene, make_small_model, write_video

import surgseg
from surgseg.adaptation.budget import TimeBudget, sort_coarse_to_fine
from surgseg.adaptation.frame_sampling import CachedFrame, cache_video
from surgseg.adaptation.mask_propagation import FlowTeacher, VerifiedTrackerTeacher, plan_propagation
from surgseg.adaptation.pseudo_labels import (
    TemporalPrediction,
    make_initial_labels,
    make_prompt_labels,
    make_student_labels,
)
from surgseg.adaptation.review import FramePrediction, select_uncertain_frames
from surgseg.adaptation.self_training import calibrate_thresholds
from surgseg.adaptation.student import create_student
from surgseg.media.arrays import IGNORE_INDEX
from surgseg.media.video import Video
from surgseg.utils.optical_flow import compute_backward_flow, warp_array

TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 200, (24, 24, 3), np.uint8), (256, 256))


def make_frame(number, image=None, **prompts):
    return CachedFrame(number, number, image, None, prompts, None, (0, 0), "rig", "", b"")


def cache_ramp_video(directory, reading_seconds):
    """Cache up to 8 of 100 frames whose intensity rises by 2 per frame. Frame 40 is prompted."""
    path = write_video(directory / "rig.avi", [np.full((32, 32, 3), 40 + 2 * index, np.uint8) for index in range(100)])
    budget = TimeBudget(1000, show_progress=False)
    with budget.start_stage("", reading_seconds / 1000) as stage:
        return cache_video(Video(path), "rig", {40: {"bar": np.ones((32, 32), bool)}}, 8, stage, budget)


def test_cache_video_keeps_prompted_and_evenly_spaced_frames(tmp_path):
    frames, note = cache_ramp_video(tmp_path, reading_seconds=1000)
    assert [frame.number for frame in frames] == [1, 17, 33, 40, 49, 65, 81, 97]
    assert note == ""
    assert 2 < frames[-1].image.mean() - frames[-1].previous_image.mean() < 6


def test_cache_video_stops_at_last_prompt_after_deadline(tmp_path):
    frames, note = cache_ramp_video(tmp_path, reading_seconds=0)
    assert frames[-1].number == 40
    assert "only up to frame 40" in note


def test_sort_coarse_to_fine_returns_bit_reversal_order():
    assert sort_coarse_to_fine(range(8)) == [0, 4, 2, 6, 1, 5, 3, 7]


def test_plan_propagation_uses_nearest_prompt_per_object():
    frames = [make_frame(number) for number in range(1, 9)]
    frames[1].prompts, frames[6].prompts = {"a": None, "b": None}, {"a": None}
    runs = [
        (source.number, list(source.prompts), [frame.number for frame in targets])
        for source, targets in plan_propagation(frames)
    ]
    assert runs[:4] == [(2, ["a"], [3, 4]), (2, ["a"], [1]), (7, ["a"], [8]), (7, ["a"], [6, 5])]
    assert runs[4:] == [(2, ["b"], [3, 4, 5, 6, 8]), (2, ["b"], [1])]


def test_backward_flow_aligns_source_with_target():
    target = np.roll(TEXTURE, 5, 1)
    warped = warp_array(TEXTURE, compute_backward_flow(TEXTURE, target))
    assert cv2.absdiff(warped, target)[:, 20:].mean() < 2


def test_flow_teacher_propagates_prompt_and_ignores_occlusion():
    prompt = np.zeros((256, 256), bool)
    prompt[60:200, 60:120] = True
    images = [np.roll(TEXTURE, shift, 1) for shift in (4, 8, 12)]
    images[-1][150:] = 255
    teacher = FlowTeacher(make_frame(1, TEXTURE, organ=prompt))
    *_, mask = (teacher.label_frame(make_frame(number, image))["organ"] for number, image in enumerate(images, 2))
    assert (mask[160:] == IGNORE_INDEX).all()
    assert np.mean(mask[:120, 20:] == np.roll(prompt, 12, 1)[:120, 20:]) > 0.97


def test_verified_tracker_drops_object_it_cannot_reconstruct():
    (image, labels), dotted_line = make_scene(0), np.zeros((64, 96), bool)
    dotted_line[60, ::4] = True
    model = surgseg.create_model(surgseg.PROMPT_MODEL)
    tracker = surgseg.Tracker(model, start="prompts", memory_every=1, backend="torch")
    teacher = VerifiedTrackerTeacher(tracker, make_frame(1, image, bar=labels == 1, line=dotted_line))
    assert list(teacher.label_frame(make_frame(2, make_scene(1)[0]))) == ["bar"]


@pytest.fixture
def flickering_prediction():
    """A stable region with an uncertain margin, and a region that is only in the current frame."""
    previous = np.zeros((1, 60, 90), np.float32)
    previous[0, 10:30, 10:30], previous[0, 10:30, 30:35] = 0.99, 0.3
    current = previous.copy()
    current[0, 40:55, 60:80] = 0.99
    return TemporalPrediction(current, previous)


def test_student_labels_reject_flicker_and_ignore_uncertain_pixels(flickering_prediction):
    mask = make_student_labels(flickering_prediction, ["tool"], {}, {})["tool"]
    assert (mask[20, 20], mask[20, 32], mask[45, 70], mask[0, 0]) == (1, IGNORE_INDEX, 0, 0)


def test_student_labels_follow_flow_and_ignore_tracker_disagreement(flickering_prediction):
    flow_mask, tracker_mask = np.full((60, 90), IGNORE_INDEX, np.uint8), np.zeros((60, 90), np.uint8)
    flow_mask[0, 0], tracker_mask[10:20, 10:30] = 1, 1
    mask = make_student_labels(flickering_prediction, ["tool"], {"tool": flow_mask}, {"tool": tracker_mask})["tool"]
    assert (mask[0, 0], mask[15, 20], mask[25, 20]) == (1, 1, IGNORE_INDEX)


def test_uncertainty_increases_with_flicker(flickering_prediction):
    stable_prediction = TemporalPrediction(flickering_prediction.previous, flickering_prediction.previous)
    assert flickering_prediction.compute_uncertainty() > stable_prediction.compute_uncertainty()


def test_initial_labels_prefer_flow_to_tracker():
    flow_mask, tracker_mask = np.array([[IGNORE_INDEX, 0, 1]], np.uint8), np.array([[1, 1, 0]], np.uint8)
    labels = make_initial_labels(["tool", "needle"], {"tool": flow_mask, "needle": flow_mask}, {"tool": tracker_mask})
    assert labels["tool"].tolist() == [[1, 0, 1]]
    assert labels["needle"].tolist() == [[0, 0, 1]]


def test_untracked_object_is_absent_from_tracked_object():
    classes, tracker_masks = ["tool", "thread"], {"tool": np.array([[1, 1, 0, 0]], np.uint8)}
    assert make_initial_labels(classes, {}, tracker_masks)["thread"].tolist() == [[0, 0, IGNORE_INDEX, IGNORE_INDEX]]
    probabilities = np.array([[[1, 1, 0, 0]], [[0, 1, 1, 0]]], np.float32)
    labels = make_student_labels(TemporalPrediction(probabilities, probabilities), classes, {}, tracker_masks)
    assert labels["thread"].tolist() == [[0, 0, 1, 0]]


def test_prompt_labels_leave_unprompted_object_unlabelled():
    labels = make_prompt_labels(make_frame(1, a=np.array([[True, False]])), ["a", "b"])
    assert labels["a"].tolist() == [[1, 0]]
    assert labels["b"].tolist() == [[0, IGNORE_INDEX]]


def test_calibrate_thresholds_shrinks_only_oversized_mask():
    model, prompt = make_small_model("unet"), np.array([[True, False, False]])
    bias = model.net.segmentation_head[0].bias
    initial_bias, probabilities = bias.clone(), np.array([[[0.99, 0.7, 0.1]], [[0.6, 0.1, 0.1]]], np.float32)
    frame, prediction = make_frame(1, shaft=prompt, jaws=prompt), TemporalPrediction(probabilities, probabilities)
    assert calibrate_thresholds(model, [(frame, prediction)]) == {"shaft": 1, "jaws": 1}
    assert np.allclose((initial_bias - bias).tolist(), [1, 0])


def test_select_uncertain_frames_penalizes_similar_frames():
    predictions = {
        make_frame(number, np.full((8, 8, 3), intensity, np.uint8)): FramePrediction(uncertainty, None)
        for number, (intensity, uncertainty) in enumerate([(9, 0.9), (9, 0.8), (200, 0.5), (100, 0.1)])
    }
    assert [frame.number for frame in select_uncertain_frames(predictions)] == [0, 2, 3, 1]


def test_student_head_starts_from_covering_class():
    model = make_small_model("unet", classes=["nothing", "everything"])
    head = model.net.segmentation_head[0]
    head.bias.data[0], head.bias.data[1] = -1e4, 1e4
    image, labels = make_scene(0)
    student = create_student(model, [make_frame(1, image, bar=labels == 1)])
    assert student.net.segmentation_head[0].bias.tolist() == [1e4]
    assert student.short_side == 64


def test_student_input_size_grows_for_thin_object():
    thread = np.zeros((64, 96), bool)
    thread[30] = True
    student = create_student(make_small_model("unet"), [make_frame(1, make_scene(0)[0], thread=thread)])
    assert student.short_side >= 128


@pytest.mark.parametrize("architecture", ["unet", "stcn_lite"])
def test_student_inherits_terms(architecture):
    model, (image, labels) = make_small_model(architecture), make_scene(0)
    model.inherit_terms("Non-commercial use.")
    assert create_student(model, [make_frame(1, image, bar=labels == 1)]).terms == "Non-commercial use."
