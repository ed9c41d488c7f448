import numpy as np
import pytest
from factories import make_scene, save_image

from surgseg.media.mask_folder import MaskFolder, write_masks

LABELS = make_scene(0)[1]


def test_class_name_cannot_escape_mask_directory(tmp_path):
    masks = {"../up": LABELS == 1, "needle/thread": LABELS == 2}
    write_masks(tmp_path / "masks", 3, masks)
    assert [path.name for path in tmp_path.iterdir()] == ["masks"]
    assert all(np.array_equal(mask, masks[name]) for name, mask in MaskFolder(tmp_path, list(masks))[3].items())


def test_zero_based_names_shift_all_classes(tmp_path):
    for name in ("shaft/00000.png", "shaft/00004.png", "jaws/00004.png"):
        save_image(tmp_path / name, LABELS == 1)
    masks = MaskFolder(tmp_path, ["shaft", "jaws"])
    assert {number: list(files) for number, files in masks.files.items()} == {1: ["shaft"], 5: ["shaft", "jaws"]}


def test_timestamp_in_name_is_refused(tmp_path):
    save_image(tmp_path / "shaft/20240501_101503.png", LABELS == 1)
    with pytest.raises(ValueError, match="may not be a frame number"):
        MaskFolder(tmp_path, ["shaft"])
