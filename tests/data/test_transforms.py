import cv2
import numpy as np
import pytest
import torch
from factories import compute_iou, make_samples, make_scene

from surgseg.data import Augmentation
from surgseg.media.arrays import IGNORE_INDEX
from surgseg.transforms.copy_paste import paste_moving_shape, paste_region
from surgseg.transforms.geometric import AffineCrop, crop_randomly, get_flipped_class_order, synthesize_clips
from surgseg.transforms.photometric import apply_color_gain, augment_appearance, convert_to_grayscale
from surgseg.transforms.regions import sample_color_region, sample_connected_component


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_flip_swaps_left_and_right_classes():
    assert get_flipped_class_order(("leftgrasper", "needle", "rightgrasper", "left_hook")) == [2, 1, 0, 3]


@pytest.mark.parametrize("extend_edges", [0, 1])
def test_crop_pads_image_and_masks_alike(rng, extend_edges):
    image, masks = np.full((32, 32, 3), 99, np.uint8), np.ones((1, 32, 32), np.uint8)
    crop = AffineCrop.sample(masks, (64, 64), Augmentation(extend_edges=extend_edges), rng).apply_jitter(rng)
    assert crop.warp_image(image).all() == extend_edges
    assert crop.warp_masks(masks).all() == extend_edges


def test_crop_randomly_respects_fractions(rng):
    sizes = np.array([crop_randomly(np.zeros((100, 200, 3)), rng, 0.5, 0.8).shape[:2] for _ in range(50)])
    assert (sizes >= (50, 100)).all()
    assert (sizes <= (80, 160)).all()


@pytest.mark.parametrize("prompted_fraction", [0, 1])
def test_synthesize_clips_moves_images_and_masks_together(prompted_fraction):
    torch.manual_seed(0)
    images, labels = map(torch.stack, zip(*make_samples(4), strict=True))
    frames, masks = synthesize_clips(images, (labels == 1).byte()[:, None], 3, prompted_fraction)
    assert torch.equal(frames[:, -1], images.float())
    assert 0.6 < compute_iou(masks[:, 1] == 1, masks[:, 2] == 1) < 1
    assert compute_iou(frames[:, 1, 0] > 140, masks[:, 1, 0] == 1) > 0.97
    assert (masks[:, 0] == IGNORE_INDEX).float().mean() == 1 - prompted_fraction


def test_color_gain_scales_and_saturates():
    assert apply_color_gain(np.full((1, 1, 3), 100, np.uint8), (0.5, 1, 3)).tolist() == [[[50, 100, 255]]]


def test_grayscale_matches_opencv():
    image, _ = make_scene(0)
    expected = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    assert np.abs(convert_to_grayscale(image).astype(int) - expected).max() <= 1


def test_endoscope_effects_clear_masks_only_under_border(monkeypatch):
    monkeypatch.setattr("surgseg.transforms.photometric.PANEL_PROBABILITY", 0)  # panels clear masks too
    image, labels = make_scene(0)
    augmentation, border_count = Augmentation(photometric=False, endoscope=2, grey=1), 0
    for seed in range(30):
        masks = [np.ones((1, *labels.shape), np.uint8) for _ in range(2)]
        first, second = augment_appearance([image, image], masks, augmentation, np.random.default_rng(seed))
        assert np.array_equal(first, second)
        assert (first == first[..., :1]).all()
        assert not first[masks[0][0] == 0].any()
        border_count += not masks[0].all()
    assert 0 < border_count < 30
    assert np.array_equal(image, make_scene(0)[0])


def test_paste_region_replaces_pixels_and_labels():
    image, masks = np.zeros((1, 3, 3), np.uint8), np.array([[[1, 1, 0]], [[0, 0, 0]]], np.uint8)
    source_masks = np.array([[[0, 0, 0]], [[1, 1, 1]]], np.uint8)
    paste_region(image, masks, np.full_like(image, 9), source_masks, np.array([[False, True, True]]))
    assert image[0, :, 0].tolist() == [0, 9, 9]
    assert masks[:, 0].tolist() == [[1, 0, 0], [0, 1, 1]]


def test_moving_shape_occludes_other_objects(rng):
    images = [np.zeros((128, 128, 3), np.uint8) for _ in range(2)]
    masks = [np.stack([np.ones((128, 128), np.uint8), np.zeros((128, 128), np.uint8)]) for _ in range(2)]
    paste_moving_shape(images, masks, rng)
    for image, (occluded, shape) in zip(images, masks, strict=True):
        assert np.array_equal(image.any(2), shape)
        assert np.array_equal(occluded, 1 - shape)
    assert not np.array_equal(*masks)


def test_color_region_stays_within_one_color(rng):
    image = np.zeros((128, 128, 3), np.uint8)
    image[:, :64, 0] = image[:, 64:, 1] = 200
    for _ in range(10):
        region = sample_color_region(image, rng)
        assert [region[:, :56].any(), region[:, 72:].any()] != [True, True]


def test_connected_component_is_one_whole_object(rng):
    _, labels = make_scene(0)
    components = {sample_connected_component(labels > 0, rng).tobytes() for _ in range(20)}
    assert components == {(labels == 1).tobytes(), (labels == 2).tobytes()}
