import json

import numpy as np
import pytest
from factories import CLASSES, make_scene, write_json
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from surgseg.media.coco import ANNOTATION_FILE, CocoMasks, CocoWriter, read_coco

SIZE = (64, 96)
BAR = [4, 8, 50, 8, 50, 24, 4, 24]
BAR_MASK = make_scene(0)[1] == 1
COMPRESSED_BAR = coco_mask.encode(np.asfortranarray(BAR_MASK, np.uint8))["counts"].decode()


def make_masks(index):
    return {name: make_scene(index)[1] == value for value, name in enumerate(CLASSES, 1)}


def make_document(names=("a.png", "b.png")):
    return {
        "images": [{"id": i, "file_name": name, "height": 64, "width": 96} for i, name in enumerate(names)],
        "categories": [{"id": 0, "name": "unused"}, {"id": 1, "name": "shaft"}],
        "annotations": [{"id": 1, "image_id": i, "category_id": 1, "segmentation": [BAR]} for i in range(len(names))],
    }


def read_edited_masks(directory, edit):
    document = make_document()
    edit(document)
    coco = read_coco(write_json(directory / "labels.json", document, "utf-8-sig"))
    assert coco.classes == ["shaft"]
    return [image.rasterize(SIZE)["shaft"] for image in coco.images]


def make_edit(section, **changes):
    return lambda document: document[section][1].update(changes)


def test_writer_round_trip_matches_pycocotools(tmp_path):
    corner = np.zeros(SIZE, bool)
    corner[0, 0] = True
    frames = {1: make_masks(0), 2: dict.fromkeys(CLASSES, np.zeros(SIZE, bool)), 7: {"shaft": corner, "jaws": ~corner}}
    with CocoWriter(tmp_path, CLASSES) as writer:
        for number, masks in frames.items():
            writer.add(number, masks)
    stored_masks = CocoMasks(tmp_path, CLASSES)
    assert stored_masks.numbers == [1, 2, 7]
    assert len(stored_masks) == 3
    assert all(np.array_equal(masks[name], frames[number][name]) for number, masks in stored_masks for name in CLASSES)
    reference = COCO(tmp_path / ANNOTATION_FILE)
    assert len(reference.anns) == 4
    assert reference.anns[1]["bbox"] == [4, 8, 46, 16]
    for annotation in reference.anns.values():
        expected = frames[annotation["image_id"]][reference.cats[annotation["category_id"]]["name"]]
        assert np.array_equal(reference.annToMask(annotation), expected)


def test_interrupted_writer_keeps_frames(tmp_path):
    with pytest.raises(KeyboardInterrupt), CocoWriter(tmp_path, CLASSES) as writer:
        writer.add(1, make_masks(0), make_scene(0)[0])
        raise KeyboardInterrupt
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["annotations/instances_default.json", "images/default/frame_000000.jpg"]
    assert len(json.loads((tmp_path / ANNOTATION_FILE).read_text())["annotations"]) == 2


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        (["frame_000044.PNG", "frame_000000.PNG"], [1, 45]),
        (["frame_000044_jpg.rf.0a1b2c3.jpg"], [45]),
        (["frame_0001.png", "frame_0045.png"], [1, 45]),
        (["clip_0000.png", "clip_0044.png"], [1, 45]),
        (["frame_000001.png", "frame_000002.png"], [1, 2]),
    ],
)
def test_frame_numbers_come_from_names(tmp_path, names, numbers):
    assert CocoMasks(write_json(tmp_path / "labels.json", make_document(names)), ["shaft"]).numbers == numbers


def test_unannotated_frame_of_annotation_tool_is_skipped(tmp_path):
    document = make_document(["frame_000000.png", "frame_000001.png"])
    del document["annotations"][0]
    assert CocoMasks(write_json(tmp_path / "labels.json", document), ["shaft"]).numbers == [2]


def test_multi_part_polygon_gives_union(tmp_path):
    masks = read_edited_masks(tmp_path, make_edit("annotations", segmentation=[BAR, [56, 36, 76, 36, 76, 56, 56, 56]]))
    assert np.array_equal(masks[1], make_scene(0)[1] > 0)


def test_missing_category_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"labels\.json has no category 'needle'"):
        CocoMasks(write_json(tmp_path / "labels.json", make_document()), ["needle"])


@pytest.mark.parametrize(
    "edit",
    [
        make_edit("annotations", image_id="1", category_id=1.0),
        make_edit("annotations", segmentation=BAR),
        make_edit("annotations", segmentation=np.reshape(BAR, (4, 2)).tolist()),
        make_edit("annotations", segmentation=np.reshape(BAR, (1, 4, 2)).tolist()),
        make_edit("annotations", segmentation=[[60, 40, 90, 60], BAR]),
        make_edit("annotations", segmentation={"size": SIZE, "counts": COMPRESSED_BAR}),
        make_edit("images", width="96", height=64.0),
        make_edit("images", width=None),
        lambda document: document["images"].append(document["images"][1] | {"id": 99}),
        lambda document: document["images"].append(document["images"][1]),
    ],
)
def test_unambiguous_variant_gives_same_mask(tmp_path, edit):
    assert np.array_equal(read_edited_masks(tmp_path, edit), [BAR_MASK] * 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (make_edit("images", id=0), "id 0 to both a.png and b.png"),
        (make_edit("categories", id=0), "id 0 to both unused and shaft"),
        (make_edit("annotations", image_id=5), "image 5"),
        (make_edit("annotations", category_id=5), "category 5"),
        (make_edit("annotations", segmentation=[], bbox=[4, 8, 46, 16]), "annotations.1 .*has no mask"),
        (make_edit("annotations", segmentation=[[4, 8, 46, 16]]), "needs three points"),
        (make_edit("annotations", segmentation=[[0.1, 0.1, 0.5, 0.1, 0.5, 0.4]]), "not in fractions"),
        (make_edit("annotations", segmentation=[BAR[:-1]]), "an x and a y"),
        (make_edit("annotations", segmentation=[[*BAR, float("nan"), 1]]), "annotations.1.segmentation"),
        (make_edit("annotations", segmentation={"counts": [3, 4]}), "b.png.*does not cover"),
        (make_edit("annotations", segmentation={"counts": "34"}), "does not cover"),
        (make_edit("annotations", segmentation={"counts": COMPRESSED_BAR + "9"}), "does not cover"),
        (make_edit("annotations", segmentation={"counts": COMPRESSED_BAR, "size": SIZE[::-1]}), "does not cover"),
        (lambda document: document.pop("images"), "images: Field required"),
    ],
)
def test_malformed_document_is_refused(tmp_path, edit, message):
    with pytest.raises(ValueError, match=rf"labels\.json.*{message}"):
        read_edited_masks(tmp_path, edit)
