import numpy as np
import pytest
import shapely
from synthetic_steps import STEPS, infer_contexts, render_step

from surgseg.context import TASKS
from surgseg.context.features.sequence import FeatureExtractor
from surgseg.context.geometry import masks_to_shapes
from surgseg.context.transforms import CameraTransform, FeatureSpace, HorizontalFlip

SWAPPED_GRASPERS = {"leftgrasper": "rightgrasper", "rightgrasper": "leftgrasper"}


def extract_features(scale, source_names=None):
    """Extract ten time steps with rings. Shapes are scaled in x and y, and `source_names` reassigns them."""
    extractor, rows = FeatureExtractor(), []
    rings = shapely.MultiPolygon([shapely.box(300, 250, 311, 290), shapely.box(200, 100, 213, 150)])
    for step in range(30, 40):
        shapes = {**masks_to_shapes(render_step(step).masks, TASKS["suturing"].objects), "ring": rings}
        sources = {name: shapes[(source_names or {}).get(name, name)] for name in shapes}
        rows.append(extractor.step({name: shapely.transform(sources[name], lambda xy: xy * scale) for name in shapes}))
    return FeatureSpace(list(rows[0])), np.array([list(row.values()) for row in rows], np.float32)


def flip_masks(masks):
    return {SWAPPED_GRASPERS.get(name, name): mask[:, ::-1] for name, mask in masks.items()}


def shift_masks(masks):
    return {name: np.pad(mask, [(0, 0), (300, 0)]) for name, mask in masks.items()}


@pytest.fixture(scope="module")
def reference_codes():
    return [context.codes for context in infer_contexts(render_step(step).masks for step in STEPS)]


def test_flipped_features_match_features_of_flipped_shapes():
    space, original = extract_features((1, 1))
    _, expected = extract_features((-1, 1), SWAPPED_GRASPERS)
    agreement = np.isclose(HorizontalFlip(space).apply(original), expected, atol=0.05, equal_nan=True).mean(axis=0)
    assert agreement.min() >= 0.5  # a tie between two points may be broken either way
    assert agreement.mean() > 0.99


def test_zoomed_features_approximate_features_of_zoomed_shapes():
    space, original = extract_features((1, 1))
    _, expected = extract_features((1.3, 1.3))
    (zoomed,) = space.augment(original[None], CameraTransform(*np.float32([1.3, 0, 0, 0, 1]).reshape(5, 1, 1, 1)))
    assert np.isclose(zoomed, expected, rtol=0.05, atol=0.05, equal_nan=True).mean() > 0.85


@pytest.mark.parametrize(("transform", "state_order"), [(flip_masks, [2, 3, 0, 1, 4]), (shift_masks, [0, 1, 2, 3, 4])])
def test_zoo_model_is_invariant_to_viewpoint(transform, state_order, reference_codes):
    contexts = infer_contexts(transform(render_step(step).masks) for step in STEPS)
    assert np.mean(np.array([context.codes for context in contexts])[:, state_order] == reference_codes) > 0.97
