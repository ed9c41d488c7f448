import math

import numpy as np
import pytest

from surgseg.context import TASKS, Task, score_context, score_gestures, score_holds
from surgseg.context.metrics import score_contacts
from surgseg.experiments.trial_scores import TaskScores, format_scores


def make_labels(first_frame, codes):
    return np.array([[frame, code] for frame, code in enumerate(codes, first_frame)])


def test_context_scores_on_known_example():
    # Of ten frames, the last five are labelled 1 and the last three are predicted as 1.
    scores = score_context([(np.array([[0, 0], [7, 1]]), np.array([[0, 0], [5, 1], [9, 1]]))])
    assert (scores.paper, scores.macro) == pytest.approx((8 / 12, (5 / 7 + 3 / 5) / 2))


def test_context_scores_count_only_common_frames():
    target = make_labels(1, [1, 1, 2, 2, 1, 1])
    assert score_context([(make_labels(3, [2, 2]), target)]) == (1, 1, (1,))
    assert math.isnan(score_context([(make_labels(7, [1, 1]), target)]).paper)


def test_unlabelled_frames_are_ignored():
    assert score_context([(make_labels(1, [1, 1, 1]), make_labels(1, [-1, -1, 1]))]) == (1, 1, (1,))


def test_unknown_prediction_is_an_error():
    assert score_context([(make_labels(1, [-1, 1]), make_labels(1, [1, 1]))]).paper == pytest.approx(1 / 3)


def test_unlabelled_state_is_excluded_from_means():
    scores = score_context([(np.array([[1, 2, 0]]), np.array([[1, 2, -1]]))])
    assert (scores.paper, scores.macro) == (1, 1)
    assert math.isnan(scores.states[1])


def test_hold_events_are_matched_within_tolerance():
    target = np.array([[0, 0, 0, 0, 0, 0], [30, 2, 0, 0, 0, 0], [90, 0, 0, 0, 0, 0], [200, 0, 0, 0, 0, 0]])
    predicted = np.array([[0, 0, 0, 0, 0, 0], [36, 2, 0, 0, 0, 0], [150, 0, 0, 0, 0, 0]])
    assert score_holds([(predicted, target)]) == pytest.approx((0.5, 0.2))


def test_hold_scores_of_custom_task():
    task = Task("pegs", ("block",), {"phase": {0: "a", 1: "b"}, "right_hold": {0: "nothing", 1: "block"}})
    target = np.array([[0, 0, 0], [30, 1, 1], [60, 0, -1], [90, 0, 0], [500, 0, 1]])
    predicted = np.array([[frame, 0, 33 <= frame < 70] for frame in range(1, 100)])
    assert score_holds([(predicted, target)], task=task) == pytest.approx((1, 0.1))
    with pytest.raises(ValueError, match="task="):
        score_holds([(predicted, target)])


@pytest.mark.parametrize(("last_frame", "accuracy"), [(98, 100 / 101), (50, 1)], ids=["whole", "partial"])
def test_task_scores_pad_only_whole_trials(last_frame, accuracy):
    task_scores = TaskScores(TASKS["suturing"])
    predicted = np.array([[frame, 2, 2, 2, 2, 2] for frame in range(1, last_frame + 1)])
    task_scores.update_context(predicted, np.array([[0, 2, 2, 2, 2, 2], [100, 2, 2, 2, 2, 2]]))
    scores = task_scores.compute()
    assert scores["paper"] == pytest.approx(accuracy / (2 - accuracy))
    assert scores["all-zero/paper"] == 0
    assert list(format_scores({"suturing": scores}))[-1].split() == ["suturing", "holds/delay", "not", "measured"]


def test_contact_f1_requires_matching_frame_and_object():
    target = np.array([(1, 0, 2, 0, 0, 0), (2, 0, 2, 0, 4, 0), (3, 2, 0, 0, -1, 1)])
    predicted = np.array([(1, 0, 2, 0, 0, 0), (2, 0, 0, 0, 3, 0), (3, 0, 0, 0, 4, 0)])
    assert score_contacts([(predicted, target)], TASKS["suturing"]) == 2 * 1 / (2 + 3)


def test_gesture_scores_on_known_example():
    target = np.array([-1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3])
    predicted = np.array([9, 1, 1, 4, 1, 2, 2, 2, 2, 2, 2])
    # Four segments against three: one insertion, one repetition, and the last is missed.
    assert score_gestures([(predicted, target)]) == pytest.approx((0.7, 1 - 3 / 4, 2 * 2 / 7))
    assert score_gestures([(target, target)]) == (1, 1, 1)
    assert np.isnan(score_gestures([(target, np.full(11, -1))])).all()
