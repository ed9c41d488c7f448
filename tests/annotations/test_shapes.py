"""The geometry of LabelMe and SuperAnnotate shapes."""

import base64
import io

import numpy as np
import pytest
from factories import make_scene, write_json
from PIL import Image

from surgseg.annotations.labelme import read_labelme
from surgseg.annotations.superannotate import read_superannotate

BAR = make_scene(0)[1] == 1
CORNERS = [[4, 8], [50, 8], [50, 24], [4, 24]]


def encode_png(mask):
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


BAR_PNG = encode_png(np.ones((16, 46), np.uint8))


def rasterize_shapes(directory, *shapes):
    path = write_json(directory / "a.json", {"shapes": [{"label": "shaft", **shape} for shape in shapes]})
    return read_labelme(path).rasterize(BAR.shape)


@pytest.mark.parametrize(
    "shape",
    [
        {"points": CORNERS},
        {"shape_type": "rectangle", "points": [[50, 8], [4, 24]]},
        {"shape_type": "rectangle", "points": CORNERS},
        {"shape_type": "oriented_rectangle", "points": CORNERS},
        {"shape_type": "mask", "points": [[4, 8], [49, 23]], "mask": BAR_PNG},
    ],
)
def test_labelme_region_matches_pixels(tmp_path, shape):
    assert np.array_equal(rasterize_shapes(tmp_path, shape)["shaft"], BAR)


@pytest.mark.parametrize(
    ("shape", "expected_area"),
    [
        ({"shape_type": "circle", "points": [[40, 30], [52, 46]]}, np.pi * 400),
        ({"shape_type": "line", "points": [[9, 20], [49, 20]]}, 400),
        ({"shape_type": "linestrip", "points": [[9, 20], [49, 20], [49, 50]]}, 695),
        ({"shape_type": "point", "points": [[9, 9]]}, np.pi * 25),
        ({"shape_type": "points", "points": [[9, 9], [30, 30], [50, 50]], "point_labels": [1, 0, 1]}, np.pi * 50),
    ],
)
def test_labelme_stroke_has_expected_area(tmp_path, shape, expected_area):
    assert rasterize_shapes(tmp_path, shape)["shaft"].sum() == pytest.approx(expected_area, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"points": CORNERS[:2]}, "polygon cannot have 2 points"),
        ({"shape_type": "circle", "points": CORNERS[:3]}, "circle cannot have 3 points"),
        ({"shape_type": "rectangle", "points": CORNERS[:3]}, "rectangle cannot have 3 points"),
        ({"shape_type": "rectangle", "points": [[20, 0], [40, 20], [20, 40], [0, 20]]}, "not axis-aligned"),
        ({"shape_type": "cuboid", "points": CORNERS}, "'cuboid' is not a shape type"),
        ({"shape_type": "mask", "points": [[4, 8], [49, 23]]}, "must have a mask"),
        ({"shape_type": "rectangle", "points": [[4, 8], [49, 23]], "mask": BAR_PNG}, "must have a mask"),
        ({"shape_type": "mask", "points": [[4, 8], [90, 60]], "mask": BAR_PNG}, "does not fill the box"),
        ({"shape_type": "mask", "points": [[4, 8], [49, 23]], "mask": "dGV4dA=="}, "not an image"),
    ],
)
def test_labelme_malformed_shape_is_refused(tmp_path, shape, message):
    with pytest.raises(ValueError, match=rf"a\.json.*{message}"):
        rasterize_shapes(tmp_path, shape)


def test_labelme_later_shape_covers_earlier(tmp_path):
    liver = {"label": "liver", "shape_type": "rectangle", "points": [[0, 0], [96, 64]]}
    assert np.array_equal(rasterize_shapes(tmp_path, liver, {"points": CORNERS})["liver"], ~BAR)
    assert not rasterize_shapes(tmp_path, {"points": CORNERS}, liver)["shaft"].any()


def test_superannotate_polygon_keeps_hole(tmp_path):
    ring = {"type": "polygon", "className": "Ring_4", "points": [0, 0, 29, 0, 29, 29, 0, 29]}
    path = write_json(tmp_path / "a.json", {"instances": [ring | {"exclude": [[10, 10, 19, 10, 19, 19, 10, 19]]}]})
    assert read_superannotate(path, BAR.shape)["ring"].sum() == 30 * 30 - 10 * 10
