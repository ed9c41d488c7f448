import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from synthetic_steps import render_step

from surgseg.context.features.frame import measure_frame
from surgseg.context.geometry import mask_to_shape, masks_to_shapes


def draw_boxes(*boxes):
    mask = np.zeros((480, 640), bool)
    for left, top, right, bottom in boxes:
        mask[top : bottom + 1, left : right + 1] = True
    return mask


def test_mask_to_shape_drops_small_components_and_keeps_holes():
    shape = mask_to_shape(draw_boxes((0, 0, 3, 3), (100, 100, 200, 200)) & ~draw_boxes((141, 141, 159, 159)))
    assert len(shape.geoms) == 1
    assert shape.area == pytest.approx(100**2 - 20**2, abs=30)


@given(st.lists(st.tuples(st.integers(0, 639), st.integers(0, 479), st.integers(25, 90)), min_size=1, max_size=5))
def test_mask_to_shape_round_trip(discs):
    mask = np.zeros((480, 640), np.uint8)
    for x, y, radius in discs:
        cv2.circle(mask, (x, y), radius, 1, -1)
    ys, xs = np.mgrid[:480:2, :640:2]
    rasterized, expected = shapely.intersects_xy(mask_to_shape(mask > 0), xs, ys), mask[::2, ::2] > 0
    assert (rasterized & expected).sum() / (rasterized | expected).sum() > 0.93


@given(st.integers(0, 999), st.floats(0.02, 0.9))
def test_noise_gives_valid_shapes_and_fixed_feature_names(seed, density):
    objects, pixels = ("leftgrasper", "thread"), np.zeros((2, 480, 640), bool)
    expected_names = list(measure_frame(masks_to_shapes(dict(zip(objects, pixels, strict=True)), objects)))
    pixels[:, :40, :40] = np.random.default_rng(seed).random((2, 40, 40)) < density
    shapes = masks_to_shapes(dict(zip(objects, pixels, strict=True)), objects)
    assert all(shape.is_valid for shape in shapes.values())
    assert list(measure_frame(shapes)) == expected_names


@pytest.mark.parametrize("scale", [1, 2])
def test_distances_and_overlaps_are_independent_of_frame_size(scale):
    boxes = {"a": (10, 10, 50, 50), "b": (80, 10, 99, 50), "c": (40, 40, 60, 60)}
    masks = {name: draw_boxes(box).repeat(scale, 0).repeat(scale, 1) for name, box in boxes.items()}
    features = measure_frame(masks_to_shapes(masks, list(masks)))
    assert (features["a.area"], features["a-b.distance"], features["a-c.overlap"]) == (1600, 30, 100)


def test_jaw_opening_of_open_and_closed_graspers():
    features = measure_frame(masks_to_shapes(render_step(12).masks, ["leftgrasper", "rightgrasper"]))
    assert features["leftgrasper.opening"] == pytest.approx(32, abs=6)
    assert features["rightgrasper.opening"] == 0


def test_masks_to_shapes_rejects_probabilities():
    with pytest.raises(ValueError, match="threshold"):
        masks_to_shapes({"a": np.full((9, 9), 0.1)}, ["a"])
