import numpy as np
import pytest
import torch
from PIL import Image
from recordings import TEXTURE

from surgseg.media.arrays import as_mask, as_rgb

IMAGE = TEXTURE[:64, :96]


@pytest.mark.parametrize(
    "image",
    [
        IMAGE / 255,
        Image.fromarray(IMAGE).convert("RGBA"),
        np.dstack([IMAGE, IMAGE[..., 0]]),
        torch.from_numpy(IMAGE).permute(2, 0, 1),
        torch.tensor(IMAGE / 255, requires_grad=True),
        np.broadcast_to(IMAGE, IMAGE.shape),
        IMAGE.repeat(2, 1)[:, ::2],
    ],
)
def test_as_rgb_accepts_equivalent_representations(image):
    assert np.array_equal(as_rgb(image), IMAGE)


def test_as_rgb_reverses_bgr_channels():
    assert np.array_equal(as_rgb(IMAGE[..., ::-1], bgr=True), IMAGE)


@pytest.mark.parametrize("pixels", [np.uint16([0, 819, 4095]), np.int32([0, 819, 4095]), np.float32([0, 0.2, 1])])
def test_as_rgb_scales_high_precision_pillow_modes(pixels):
    assert as_rgb(Image.fromarray(np.tile(pixels, (2, 2))))[0, :3, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (IMAGE * 1.0, "floats from 0 to 1"),
        (IMAGE / 128 - 1, "without normalizing"),
        (IMAGE * np.nan, "floats from 0 to 1"),
        (IMAGE.astype(np.uint16), "uint16"),
        (Image.fromarray(np.full((8, 8), -5, np.int32)), "bit depth"),
        (IMAGE[None], "one image"),
        (np.zeros((3, 8, 3), np.uint8), "one image"),
        (np.zeros((9, 9000), np.uint8), "at most 8192"),
    ],
)
def test_as_rgb_rejects_ambiguous_input(image, message):
    with pytest.raises(ValueError, match=message):
        as_rgb(image)


def test_as_mask_rejects_label_map():
    with pytest.raises(ValueError, match="several non-zero values"):
        as_mask(np.array([[0, 1], [2, 0]]), (2, 2), "tool")
