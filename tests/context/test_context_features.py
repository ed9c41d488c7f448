import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from surgseg.context import TASKS
from surgseg.context.features.sequence import FeatureExtractor
from surgseg.context.geometry import masks_to_shapes

OBJECTS = TASKS["needle_passing"].objects


def make_shapes(**boxes):
    return {name: shapely.MultiPolygon([shapely.box(*box) for box in boxes.get(name, [])]) for name in OBJECTS}


@pytest.mark.parametrize("is_held", [True, False])
def test_motion_features_distinguish_held_from_static_needle(is_held):
    extractor = FeatureExtractor()
    for x in (0, 12):
        needle_box = (78 + x * is_held, 60, 82 + x * is_held, 150)
        features = extractor.step(make_shapes(leftgrasper=[(x, 100, 80 + x, 110)], needle=[needle_box]))
    assert features["leftgrasper.moved_x"] == 12
    assert features["leftgrasper-needle.slip"] == (0 if is_held else 12)
    assert features["leftgrasper-needle.co_motion"] == pytest.approx(float(is_held), abs=0.05)
    assert features["leftgrasper-needle.carried"] == pytest.approx(1 if is_held else -1, abs=0.15)


@pytest.mark.parametrize(("thread_box", "expected_x"), [((0, 99, 100, 103), 160), ((160, 99, 300, 103), 100)])
def test_needle_point_is_endpoint_farther_from_thread(thread_box, expected_x):
    features = FeatureExtractor().step(make_shapes(needle=[(100, 100, 160, 102)], thread=[thread_box]))
    assert features["needle.point_x"] == expected_x


def test_active_ring_is_nearest_to_last_needle_position():
    extractor, rings = FeatureExtractor(), [(x - 4, 200, x + 4, 240) for x in (100, 200, 300)]
    features = extractor.step(make_shapes(ring=rings, needle=[(205, 199, 235, 201)]))
    assert features["active_ring.x"] == pytest.approx(200, abs=2)
    assert (features["active_ring-needle.area_left"], features["active_ring-needle.area_right"]) == (0, 60)
    assert extractor.step(make_shapes(ring=rings))["active_ring.x"] == features["active_ring.x"]


@given(st.integers(0, 999))
def test_random_masks_give_fixed_names_and_no_infinite_values(seed):
    rng, extractor = np.random.default_rng(seed), FeatureExtractor()
    expected_names = list(FeatureExtractor().step(make_shapes()))
    for _ in range(3):
        blocks = {name: rng.random((12, 16)) < rng.choice([0, 0.01, 0.2]) for name in OBJECTS}
        masks = {name: mask.repeat(5, 0).repeat(5, 1) for name, mask in blocks.items()}
        features = extractor.step(masks_to_shapes(masks, OBJECTS))
        assert list(features) == expected_names
        assert not np.isinf(list(features.values())).any()
