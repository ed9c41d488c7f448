import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surgseg.metrics import HD95, NSD, BoundaryF, JAndF
from surgseg.metrics.boundary import compute_boundary_f, compute_hd95, compute_j_and_f, compute_nsd

FUNCTIONS = {BoundaryF: compute_boundary_f, JAndF: compute_j_and_f, NSD: compute_nsd, HD95: compute_hd95}


def make_mask(region, size=(30, 40)):
    mask = np.zeros(size, bool)
    mask[region] = True
    return mask


SQUARE, SHIFTED_SQUARE = make_mask(np.s_[5:15, 5:15]), make_mask(np.s_[5:15, 8:18])
EMPTY = make_mask(np.s_[:0])


def test_shifted_square_known_values():
    # Each square has 36 edge pixels, of which 7 in the top row and 7 in the bottom row are on the other's edge.
    assert compute_nsd(SHIFTED_SQUARE, SQUARE, tolerance=0) == pytest.approx(14 / 36)
    assert compute_nsd(SHIFTED_SQUARE, SQUARE, tolerance=3) == 1
    assert compute_hd95(SHIFTED_SQUARE, SQUARE) == 3
    # Each DAVIS contour is the outline of an 11x11 square: 40 pixels, of which 2 * 8 are shared.
    assert compute_boundary_f(SHIFTED_SQUARE, SQUARE, tolerance=0) == pytest.approx(16 / 40)
    assert compute_j_and_f(SHIFTED_SQUARE, SQUARE, tolerance=0) == pytest.approx((70 / 130 + 16 / 40) / 2)


def test_spurious_component_lowers_precision_only():
    prediction = SQUARE | make_mask(np.s_[20:25, 30:35])  # adds 20 contour pixels and 16 edge pixels
    assert compute_boundary_f(prediction, SQUARE) == pytest.approx(2 * (40 / 60) / (40 / 60 + 1))
    assert compute_nsd(prediction, SQUARE) == pytest.approx(72 / 88)


def test_hd95_ignores_single_outlier():
    assert compute_hd95(SQUARE | make_mask(np.s_[28, 38]), SQUARE) == 0


def test_hd95_is_larger_directed_percentile():
    line, point = make_mask(np.s_[5, 0:21]), make_mask(np.s_[5, 0])
    assert compute_hd95(point, line) == pytest.approx(19)


@pytest.mark.parametrize(("shift", "expected"), [(9, 1), (10, 0)])
def test_boundary_f_default_tolerance_is_9_pixels_at_960x540(shift, expected):
    target, prediction = (make_mask(np.s_[:, :width], (540, 960)) for width in (100, 100 + shift))
    assert compute_boundary_f(prediction, target) == expected


@pytest.mark.parametrize(("shift", "expected"), [(13, 1), (14, 0)])
def test_nsd_default_tolerance_is_13_pixels_at_960x540(shift, expected):
    target, prediction = (make_mask(np.s_[:, column], (540, 960)) for column in (100, 100 + shift))
    assert compute_nsd(prediction, target) == expected


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        (SQUARE, SQUARE, [1, 1, 1, 0]),
        (EMPTY, EMPTY, [1, 1, 1, 0]),
        (EMPTY, SQUARE, [0, 0, 0, 50]),
        (SQUARE, EMPTY, [0, 0, 0, 50]),
    ],
    ids=["perfect", "both_empty", "missed", "false_positive"],
)
def test_degenerate_masks(prediction, target, expected):
    assert [function(prediction, target) for function in FUNCTIONS.values()] == expected


@given(st.integers(0, 999), st.sampled_from(list(FUNCTIONS.values())))
def test_functions_are_symmetric(seed, function):
    first, second = np.random.default_rng(seed).random((2, 12, 16)) > 0.9
    assert function(first, second) == pytest.approx(function(second, first))


@pytest.mark.parametrize("function", FUNCTIONS.values())
@pytest.mark.parametrize("prediction", [SQUARE * 255, SQUARE[1:], SQUARE[None]])
def test_functions_reject_invalid_masks(function, prediction):
    with pytest.raises(ValueError, match="boolean arrays of one shape"):
        function(prediction, SQUARE)


@pytest.mark.parametrize("tolerance", [-1, math.nan])
def test_invalid_tolerance_is_rejected(tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        compute_nsd(SQUARE, SQUARE, tolerance)


@pytest.mark.parametrize("metric_class", FUNCTIONS)
@pytest.mark.parametrize(("protocol", "frame_count"), [("jigsaws", 2), ("mciou", 3)])
def test_metric_averages_frames_that_protocol_counts(metric_class, protocol, frame_count):
    predictions, targets = np.stack([SHIFTED_SQUARE, EMPTY, SQUARE, EMPTY]), np.stack([SQUARE, SQUARE, EMPTY, EMPTY])
    scores = list(map(FUNCTIONS[metric_class], predictions, targets, strict=True))
    value = metric_class(["tool"], protocol)(torch.from_numpy(predictions), torch.from_numpy(targets))
    assert value == pytest.approx(np.mean(scores[:frame_count]))


def test_metric_uses_tolerance():
    assert NSD(["tool"], tolerance=3)(torch.from_numpy(SHIFTED_SQUARE[None]), torch.from_numpy(SQUARE[None])) == 1


def test_metric_excludes_ignored_pixels():
    target = torch.from_numpy(SQUARE + 255 * (SHIFTED_SQUARE & ~SQUARE))[None]
    assert HD95(["tool"])(torch.from_numpy(SQUARE | SHIFTED_SQUARE)[None], target) == 0
