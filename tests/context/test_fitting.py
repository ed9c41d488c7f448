import numpy as np
import pytest
from synthetic_steps import STEPS, infer_contexts, render_step

from surgseg.context import ContextModel, Task, fit_context, measure_trial
from surgseg.context.cross_validation import fit_calibration
from surgseg.context.decoding import HysteresisDecoder, StatePrediction
from surgseg.context.labels import GestureSpan, get_gesture_name
from surgseg.data.synthetic import render_frame

CUSTOM_TASK = Task("pick", ("leftgrasper", "needle"), {"grip": {0: "free", 2: "gripped"}})


def make_trial(seed, gestures):
    frames = [render_frame(step / 6, seed) for step in STEPS]
    labels = np.array([(1 + 5 * step, frame.states[0]) for step, frame in enumerate(frames)])
    labels[20, 1] = -1
    masks = zip(labels[:, 0], (frame.masks for frame in frames), strict=True)
    return measure_trial(CUSTOM_TASK, masks, labels, gestures=gestures)


@pytest.fixture(scope="module")
def custom_model(tmp_path_factory):
    path, gestures = tmp_path_factory.mktemp("model") / "pick.npz", [(1, 130, "G3"), (131, 260, "G16")]
    fit_context(CUSTOM_TASK, [make_trial(seed, gestures) for seed in (1, 2)]).save(path)
    return ContextModel.load(path)


@pytest.fixture(scope="module")
def contexts(custom_model):
    return infer_contexts((render_step(step).masks for step in STEPS), custom_model, look_ahead=0, task="pick")


@pytest.mark.parametrize("metric", ["paper", "live/paper", "gesture_accuracy"])
def test_fit_reports_held_out_scores(custom_model, metric):
    assert custom_model.scores[f"held_out/{metric}"] > 0.85


def test_unlabelled_steps_are_not_a_class(custom_model):
    assert custom_model.predictor.heads[0].classes.codes.tolist() == [0, 2]


def test_custom_model_predicts_states_and_gestures(contexts):
    assert (contexts[12].grip, contexts[40].grip) == (0, 2)
    assert contexts[40].readings["grip"].confidence > 0.7
    assert (get_gesture_name(contexts[12]), get_gesture_name(contexts[40])) == ("G3", "G16")


def test_custom_model_explains_states(contexts):
    assert "the needle moves with the left grasper" in contexts[40].why("grip")


def test_fit_rejects_gestures_outside_measured_frames():
    trial = make_trial(1, [GestureSpan(900, 990, "G3")])
    with pytest.raises(ValueError, match="no frames in common"):
        fit_context(CUSTOM_TASK, [trial, trial])


def test_decoder_applies_minimum_duration_and_hysteresis():
    decoder = HysteresisDecoder(np.full(3, 1 / 3), prior_exponent=0.2, switch_ratio=2)
    logits = np.array([[9, 0, 0], [0, 9, 0], [0, 0, 9], [9, 0, 0], [0.5, 0, 0], [1, 0, 0]])
    assert [decoder.step(row)[0] for row in logits] == [0, 0, 2, 2, 2, 0]


def test_calibration_recovers_accuracy_and_novelty_penalty():
    def make_samples(novelty, correct_count):
        return [StatePrediction(0, 0.99, novelty)] * 1000, (np.arange(1000) >= correct_count).astype(int)

    calibration = fit_calibration(clean=make_samples(0.5, 800), distorted=make_samples(2, 400))
    confidences = [calibration.compute_confidence(StatePrediction(0, 0.99, novelty)) for novelty in (0, 0.5, 2)]
    assert confidences == pytest.approx([0.8, 0.8, 0.4], abs=0.02)
