import shutil

import cv2
import numpy as np
import pytest
from factories import CLASSES, compute_iou, make_scene, make_small_model, make_trainer, save_image, write_mask_dataset
from PIL import Image

from surgseg.data import FolderDataModule
from surgseg.media.images import read_mask

COLORS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)
LABELS = make_scene(0)[1]


def apply_palette(labels, colors=COLORS):
    image = Image.fromarray(labels)
    image.putpalette(colors.ravel().tolist())
    return image


def read_first_masks(root, **options):
    return FolderDataModule(root, **options).splits.train[0].frames[0].masks()


def assert_scene_masks(masks):
    assert np.array_equal(masks["shaft"], LABELS == 1)
    assert np.array_equal(masks["jaws"], LABELS == 2)


@pytest.mark.parametrize(
    ("encode", "classes"),
    [
        (lambda labels: labels, CLASSES),
        (apply_palette, CLASSES),
        (lambda labels: labels.astype(np.uint16), CLASSES),
        (lambda labels: np.dstack([labels] * 3), CLASSES),
        (lambda labels: labels * 100, {"shaft": 100, "jaws": 200}),
        (lambda labels: COLORS[labels], {"shaft": "#ff0000", "jaws": (0, 255, 0)}),
        (lambda labels: np.uint8([(0, 0, 0), (255,) * 3, (0, 0, 255)])[labels], {"shaft": "white", "jaws": "blue"}),
        (apply_palette, {"shaft": "#ff0000", "jaws": (0, 255, 0)}),
    ],
)
def test_label_image_encoding_gives_same_masks(tmp_path, encode, classes):
    assert_scene_masks(read_first_masks(write_mask_dataset(tmp_path, encode=encode), classes=classes))


@pytest.mark.parametrize("value", [True, np.uint8(1), np.uint8(255), np.uint16(65535)])
def test_single_class_takes_any_value(tmp_path, value):
    masks = read_first_masks(write_mask_dataset(tmp_path, encode=lambda labels: (labels > 0) * value))
    assert np.array_equal(masks["instrument"], LABELS > 0)


def test_jpeg_mask_is_thresholded(tmp_path):
    save_image(tmp_path / "images/a.png", make_scene(0)[0])
    save_image(tmp_path / "masks/a.JPG", (LABELS > 0) * np.uint8(255))
    assert np.array_equal(read_first_masks(tmp_path)["instrument"], LABELS > 0)


@pytest.mark.parametrize("color", [(100, 100, 100), (50, 50, 50), (255, 0, 0), (128, 0, 0), (0, 0, 255)])
def test_jpeg_threshold_is_half_of_object_value(tmp_path, color):
    mask = read_mask(save_image(tmp_path / "a.jpg", (LABELS > 0)[..., None] * np.uint8(color)))
    assert compute_iou(mask, LABELS > 0) > 0.98


def test_noisy_empty_jpeg_stays_empty(tmp_path):
    assert not read_mask(
        save_image(tmp_path / "a.jpg", np.random.default_rng(0).integers(0, 20, (64, 96), np.uint8))
    ).any()


def test_class_directories_may_overlap(tmp_path):
    save_image(tmp_path / "images/a.png", make_scene(0)[0])
    save_image(tmp_path / "masks/tool/a.png", LABELS > 0)
    save_image(tmp_path / "masks/jaws/a.png", LABELS == 2)
    masks = read_first_masks(tmp_path)
    assert np.array_equal(masks["tool"] & masks["jaws"], LABELS == 2)


def test_255_is_unlabelled_beside_numbered_classes(tmp_path):
    masks = read_first_masks(
        write_mask_dataset(tmp_path, encode=lambda x: np.where(x, x, np.uint8(255))), classes=CLASSES
    )
    assert np.array_equal(masks["jaws"] == 255, LABELS == 0)


def test_255_beside_single_class_needs_file_with_both_values(tmp_path):
    write_mask_dataset(tmp_path, 2, encode=lambda labels: (labels > 0).astype(np.uint8))
    save_image(tmp_path / "masks/frame1.png", (LABELS > 0) * np.uint8(255))
    with pytest.raises(ValueError, match=r"frame1\.png has the value 255"):
        read_first_masks(tmp_path)
    save_image(tmp_path / "masks/frame0.png", np.uint8([0, 1, 255])[LABELS])
    assert np.array_equal(read_first_masks(tmp_path)["instrument"], np.uint8([0, 1, 255])[LABELS])


def test_any_of_merges_values(tmp_path):
    write_mask_dataset(tmp_path, 1)
    assert np.array_equal(read_first_masks(tmp_path, classes={"tool": {"any_of": [1, 2]}})["tool"], LABELS > 0)
    with pytest.raises(ValueError, match="any_of"):
        read_first_masks(tmp_path, classes={"tool": [1, 2]})


def test_masks_option_skips_sequences_without_masks(tmp_path):
    write_mask_dataset(tmp_path, 1, sequences=["op1", "op2"])
    save_image(tmp_path / "parts/op2/frame0.png", LABELS == 2)
    (sequence,) = FolderDataModule(tmp_path, masks="parts").splits.train
    assert sequence.name == "op2"
    assert np.array_equal(sequence.frames[0].masks()["instrument"], LABELS == 2)


def test_inconsistent_palettes_need_color_codes(tmp_path):
    write_mask_dataset(tmp_path, 2, encode=apply_palette)
    save_image(tmp_path / "masks/frame0.png", apply_palette(np.uint8([0, 2, 1])[LABELS], COLORS[[0, 2, 1]]))
    with pytest.raises(ValueError, match=r"frame0\.png but .*frame1\.png"):
        read_first_masks(tmp_path, classes=CLASSES)
    assert_scene_masks(read_first_masks(tmp_path, classes={"shaft": "red", "jaws": [0, 255, 0]}))


def test_binary_palette_may_have_background_last(tmp_path):
    write_mask_dataset(tmp_path, 1, encode=lambda labels: apply_palette((labels == 0).astype(np.uint8), COLORS[[1, 0]]))
    assert np.array_equal(read_first_masks(tmp_path)["instrument"], LABELS > 0)


def test_soft_edges_are_thresholded_but_class_values_are_not(tmp_path):
    write_mask_dataset(tmp_path, encode=lambda labels: cv2.GaussianBlur((labels > 0) * np.uint8(255), (5, 5), 0))
    assert compute_iou(read_first_masks(tmp_path)["instrument"] == 1, LABELS > 0) > 0.99
    write_mask_dataset(tmp_path, encode=lambda labels: np.tile(np.arange(96, dtype=np.uint8) // 8 * 20, (64, 1)))
    with pytest.raises(ValueError, match="has the value 20"):
        read_first_masks(tmp_path)


def test_soft_edges_may_be_in_alpha_channel(tmp_path):
    def encode_alpha(labels):
        opacity = cv2.GaussianBlur((labels > 0) * np.uint8(255), (5, 5), 0)
        return np.dstack([np.full_like(opacity, 255)] * 3 + [opacity])

    assert (
        compute_iou(
            read_first_masks(write_mask_dataset(tmp_path, 1, encode=encode_alpha))["instrument"] == 1, LABELS > 0
        )
        > 0.99
    )


def test_validation_takes_whole_sequences_or_end_of_one(tmp_path):
    several = FolderDataModule(write_mask_dataset(tmp_path / "a", 2, sequences=["op1", "op2", "op10"]), CLASSES).splits
    assert [[sequence.name for sequence in split] for split in (several.train, several.val)] == [
        ["op1", "op2"],
        ["op10"],
    ]
    single = FolderDataModule(write_mask_dataset(tmp_path / "b", 11), CLASSES).splits
    assert [frame.name.split("frame")[-1] for frame in single.val[0].frames] == ["9.png", "10.png"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "masks/frame2.png").unlink(), "frame2.png has no mask"),
        (lambda root: (root / "images/frame2.png").unlink(), "frame2.png has no image"),
        (lambda root: save_image(root / "masks/frame2.png", LABELS * 3), "frame2.png has the value 3"),
        (lambda root: save_image(root / "masks/frame2.png", LABELS[:32]), "frame2.png is .* but its mask"),
        (lambda root: (root / "masks/frame2.png").write_text("text"), "Cannot read the image .*frame2.png"),
        (lambda root: write_mask_dataset(root, encode=np.zeros_like), "No training mask"),
        (lambda root: shutil.rmtree(root / "images"), "has no images/"),
    ],
)
def test_corrupt_data_stops_training(tmp_path, corrupt, message):
    corrupt(write_mask_dataset(tmp_path))
    with pytest.raises((OSError, ValueError), match=message):
        make_trainer().fit(make_small_model(), FolderDataModule(tmp_path))
