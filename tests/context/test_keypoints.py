import json

import numpy as np
import pytest
from synthetic_steps import render_step

from surgseg.context import KeypointTrack
from surgseg.context.keypoints import TissueMarkDetector


def make_entry(filename, point_count, y=0):
    return {"filename": filename, "regions": [{"shape_attributes": {"cx": x, "cy": y}} for x in range(point_count)]}


def write_via_file(directory, *entries):
    path = directory / "points.json"
    path.write_text(json.dumps(dict(enumerate(entries))))
    return path


def test_via_frames_with_wrong_point_count_are_skipped(tmp_path):
    entries = make_entry("frame_1.png", 4, y=1), make_entry("frame_5.png", 3), make_entry("frame_9.png", 5)
    track = KeypointTrack.read(write_via_file(tmp_path, *entries))
    assert track.get_keypoints(9).jaws["leftgrasper"].tolist() == [[2, 1], [3, 1]]
    assert not track.get_keypoints(16).jaws


def test_via_file_without_usable_frame_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="8 points"):
        KeypointTrack.read(marks=write_via_file(tmp_path, make_entry("frame_1.png", 4)))


@pytest.mark.parametrize(
    ("second_entry", "message"),
    [(make_entry("b_1.png", 4, y=7), "two images of frame 1"), (make_entry("a_2.png", 4, y=None), "not a VIA file")],
)
def test_ambiguous_or_missing_coordinates_are_rejected(tmp_path, second_entry, message):
    with pytest.raises(ValueError, match=message):
        KeypointTrack.read(write_via_file(tmp_path, make_entry("a_1.png", 4), second_entry))


def test_tissue_marks_are_detected_on_both_sides_of_incision():
    detector = TissueMarkDetector()
    detector.update(render_step(0).image, time=0)
    assert len(detector.marks) == 8
    assert np.ptp(detector.marks[:, 0]) == pytest.approx(56, abs=3)
