import cv2
import numpy as np
import pytest
from PIL import Image
from recordings import TEXTURE

from surgseg.media.images import read_image, read_mask


def save_png(directory, array):
    Image.fromarray(array).save(directory / "a.png")
    return directory / "a.png"


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_read_image_scales_significant_bits(tmp_path, name, is_color, bit_depth):
    expected = TEXTURE if is_color else TEXTURE[..., :1].repeat(3, 2)
    pixels = (expected / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
    cv2.imwrite(str(tmp_path / name), pixels[..., ::-1] if is_color else pixels[..., 0])
    assert np.array_equal(read_image(tmp_path / name), expected)


def test_read_image_does_not_amplify_dark_full_range_image(tmp_path):
    dark = TEXTURE[..., 0] // 16
    assert np.array_equal(read_image(save_png(tmp_path, dark.astype(np.uint16) * 257))[..., 0], dark)


def test_read_mask_rejects_label_map(tmp_path):
    with pytest.raises(ValueError, match=r"a\.png has several"):
        read_mask(save_png(tmp_path, np.uint8([[0, 1, 2]]).repeat(8, 1)))


def test_read_mask_thresholds_soft_edge_at_half(tmp_path):
    edge = np.clip(np.arange(64) * 10 - 190, 0, 255).astype(np.uint8)[None]
    assert np.array_equal(read_mask(save_png(tmp_path, edge)), edge > 127)


@pytest.mark.parametrize(("background_alpha", "expected_area"), [(0, 12), (255, 0)])
def test_read_mask_takes_black_as_foreground_only_on_transparency(tmp_path, background_alpha, expected_area):
    layer = np.full((8, 8, 4), (0, 0, 0, background_alpha), np.uint8)
    layer[2:5, 2:6, 3] = 255
    assert read_mask(save_png(tmp_path, layer)).sum() == expected_area
