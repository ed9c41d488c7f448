from fractions import Fraction

import cv2
import numpy as np
import pytest
from recordings import write_recording

from surgseg.data.synthetic import render_frame
from surgseg.media.roi import detect_roi, track_roi
from surgseg.media.video import Frame, Video

IMAGE = render_frame(2).image
PILLARBOXED = np.pad(IMAGE, ((0, 0), (108, 108), (0, 0)))
TITLE = PILLARBOXED | 32
"""A frame without black bars."""


def track_images(images, fps=10):
    return [roi for _, roi in track_roi(Frame(index + 1, index / fps, image) for index, image in enumerate(images))]


def track_corners(images, fps=10):
    return [roi.corner for roi in track_images(images, fps)]


def test_roi_is_detected_after_fade_in_and_grows_immediately():
    black = 0 * PILLARBOXED
    assert track_corners([black, PILLARBOXED, black, TITLE]) == [(0, 0), (108, 0), (108, 0), (0, 0)]


def test_roi_includes_single_dark_side():
    assert track_corners([np.pad(IMAGE, ((0, 0), (200, 0), (0, 0)))]) == [(0, 0)]


def test_roi_recovers_from_spotlit_first_frame():
    spotlit = IMAGE * cv2.circle(np.zeros((480, 640), np.uint8), (320, 240), 130, 1, -1)[..., None]
    assert track_corners([spotlit, IMAGE])[1] == (0, 0)


def test_roi_resets_on_resolution_change():
    assert track_corners([PILLARBOXED, PILLARBOXED.repeat(2, 0).repeat(2, 1)]) == [(108, 0), (216, 0)]


def test_roi_ignores_transient_bars():
    assert set(track_corners([TITLE, PILLARBOXED, PILLARBOXED, TITLE, TITLE, TITLE])) == {(0, 0)}


def test_roi_shrinks_for_persistent_bars():
    assert track_corners([TITLE] + [PILLARBOXED] * 10)[-1] == (108, 0)


def test_roi_shrinks_after_repeated_growth():
    wipe = [np.pad(IMAGE[:, bar:-bar], ((0, 0), (108 + bar, 108 + bar), (0, 0))) for bar in range(120, 0, -10)]
    assert track_corners([*wipe, TITLE, *[PILLARBOXED] * 7], fps=1)[-1] == (108, 0)


@pytest.mark.parametrize("stride", [1, 2], ids=["full_width", "half_width"])
@pytest.mark.parametrize(("eye_bars", "outer_bars"), [(0, 0), (108, 0), (0, 160)])
def test_stereo_roi_is_left_eye(stride, eye_bars, outer_bars):
    eyes = [np.pad(eye, ((0, 0), (eye_bars, eye_bars), (0, 0))) for eye in (IMAGE, np.roll(IMAGE, (3, 25), (0, 1)))]
    pair = np.pad(np.hstack(eyes), ((0, 0), (outer_bars, outer_bars), (0, 0)))[:, ::stride]
    (roi,) = track_images([pair])
    assert np.abs(roi.crop(pair).astype(int) - IMAGE).mean() < 3
    columns = np.flatnonzero(roi.paste(np.ones((480, 640), bool), pair.shape[:2]).any(0))
    assert (columns[0], len(columns)) == ((eye_bars + outer_bars) // stride, 640 // stride)


def test_periodic_patterns_and_unrelated_halves_are_not_stereo():
    rows, columns = np.mgrid[:480, :640]
    grid, stripes = (rows // 40 + columns // 40) % 2, rows // 40 % 2
    images = [np.dstack([50 + 150 * pattern] * 3).astype(np.uint8) for pattern in (grid, stripes)]
    assert not any(detect_roi(Frame(1, 0, image)).stereo for image in [*images, np.hstack([IMAGE, IMAGE[::-1]])])


def test_real_monocular_frames_are_not_stereo(real_data):
    for path in sorted((real_data / "endoscopy/train/images").iterdir()):
        assert not any(detect_roi(frame).stereo for frame in Video(path).every(10))


def test_anamorphic_roi_has_square_pixels_and_is_invertible(tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    ((frame, roi),) = track_roi(Video(write_recording(tmp_path / "a.mp4", 1, configure_stream=set_pixel_aspect)))
    mask = np.zeros((96, 128), bool)
    mask[10:20, 40:60] = True
    assert frame.image.shape == (96, 128, 3)
    assert roi.crop(frame.image).shape == (96, 192, 3)
    assert np.array_equal(roi.paste(roi.crop(mask), mask.shape), mask)
    assert roi.transform_points(np.array([[40.0, 10.0]])).tolist() == [[60, 10]]
