"""Generated exports of annotation tools. Unless a test says otherwise, every image shows `BAR` as the class `shaft`."""

import json
from pathlib import Path

import numpy as np
import pytest
from factories import CLASSES, make_scene, save_image, write_json
from PIL import ExifTags, Image, ImageOps
from pycocotools.coco import COCO

from surgseg.annotations.base import locate_path
from surgseg.annotations.dataset import read_dataset
from surgseg.data import FolderDataModule
from surgseg.media.coco import ANNOTATION_FILE, CocoWriter

IMAGE, LABELS = make_scene(0)
BAR = LABELS == 1
CORNERS = [[4, 8], [50, 8], [50, 24], [4, 24]]
YOLO_ROW = "1 " + " ".join(f"{x / 96} {y / 64}" for x, y in CORNERS)
YOLO_CONFIG = "names: [a, shaft]"
CVAT_LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nshaft:250,50,83::\n"


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_coco(path, image_directory, names, prefix="", annotated_count=None, categories=("tools", "shaft")):
    for name in names:
        save_image(image_directory / name, IMAGE)
    annotation = {"category_id": len(categories) - 1, "segmentation": [CORNERS]}
    document = {
        "images": [{"id": i, "file_name": prefix + name, "height": 64, "width": 96} for i, name in enumerate(names)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(categories)],
        "annotations": [{"image_id": i, **annotation} for i in range(len(names))][:annotated_count],
    }
    return write_json(path, document)


def write_labelme_shapes(path, *shapes, **fields):
    return write_json(path, {"shapes": [{"label": "shaft", "points": CORNERS, **shape} for shape in shapes], **fields})


def write_labelme_dataset(root, split, names):
    for name in names:
        write_labelme_shapes(save_image(root / split / name, IMAGE).with_suffix(".json"), {}, imageData=None)
    save_image(root / split / "not_annotated.png", IMAGE)


def write_separate_labelme_dataset(root, split, names, image_prefix):
    for name in names:
        save_image(root / "frames" / split / name, IMAGE)
        write_labelme_shapes(root / "labels" / split / f"{name}.json", {}, imagePath=f"{image_prefix}{split}\\{name}")


def write_yolo(root, image_directory, names, config=YOLO_CONFIG, row=YOLO_ROW, config_name="data.yaml"):
    for name in names:
        label_directory = image_directory.replace("images", "labels").replace("Images", "LABELS")
        write_text((root / label_directory / name).with_suffix(".txt"), row + "\n\n")
        save_image(root / image_directory / name, IMAGE)
    write_text(root / config_name, config)


def write_mask_images(image_directory, mask_directory, names):
    for name in names:
        save_image(image_directory / name, IMAGE)
        save_image(mask_directory / name, BAR)


def write_roboflow_masks(root, split, names):
    for name in names:
        save_image(root / split / f"{name}.rf.0a1b.jpg", IMAGE)
        save_image(root / split / f"{name}.rf.0a1b_mask.png", BAR * np.uint8(2))
    write_text(root / split / "_classes.csv", "Pixel Value, Class\n0, background\n2, shaft")


def write_davis(root, split, names):
    sequence = f"op{len(names)}"
    write_mask_images(root / "JPEGImages/480p" / sequence, root / "Annotations/480p" / sequence, names)
    save_image(root / "JPEGImages/480p" / sequence / "not_annotated.png", IMAGE)
    write_text(root / f"ImageSets/2017/{split}.txt", sequence)


def write_pascal_voc(root, split, names):
    names = [f"{len(names)}{name}" for name in names]
    write_mask_images(root / "JPEGImages", root / "SegmentationClass", names)
    save_image(root / "JPEGImages/not_annotated.png", IMAGE)
    write_text(root / "Annotations/not_annotated.xml", "<annotation/>")
    write_text(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(Path(name).stem for name in names))


LAYOUT_WRITERS = {
    "cvat": lambda root, split, names: write_coco(
        root / f"annotations/instances_{split}.json", root / "images" / split, names
    ),
    "cvat, flat": lambda root, split, names: write_coco(
        root / f"annotations/instances_{split}.json", root / "images", [f"{len(names)}{name}" for name in names]
    ),
    "cvat, capitalized": lambda root, split, names: write_coco(
        root / f"Annotations/instances_{split}.json", root / "Images" / split, names
    ),
    "coco": lambda root, split, names: write_coco(root / f"annotations/instances_{split}.json", root / split, names),
    "roboflow": lambda root, split, names: write_coco(root / split / "_annotations.coco.json", root / split, names),
    "roboflow masks": write_roboflow_masks,
    "label studio": lambda root, split, names: write_coco(
        root / split / "result.json", root / split / "images", names, "..\\..\\media\\upload\\4\\"
    ),
    "labelme": write_labelme_dataset,
    "labelme, separate": lambda *args: write_separate_labelme_dataset(*args, "..\\..\\frames\\"),
    "labelme, moved": lambda *args: write_separate_labelme_dataset(*args, "D:\\gone\\"),
    "yolo": lambda root, split, names: write_yolo(
        root, f"images/{split}", names, "path: /gone\ntest: ../test/images\nnames: {0: a, 1: shaft}"
    ),
    "yolo, splits above": lambda root, split, names: write_yolo(root, f"{split}/images", names),
    "yolo, capitalized": lambda root, split, names: write_yolo(root, f"Images/{split}", names),
    "yolo, class list": lambda root, split, names: write_yolo(
        root, f"images/{split}", names, "a\nshaft\n", config_name="classes.txt"
    ),
    "masks": lambda root, split, names: write_mask_images(root / "images" / split, root / "masks" / split, names),
    "masks, splits above": lambda root, split, names: write_mask_images(
        root / split / "images", root / split / "masks", names
    ),
    "masks, capitalized": lambda root, split, names: write_mask_images(
        root / split / "Images", root / split / "MASKS", names
    ),
    "davis": write_davis,
    "pascal voc": write_pascal_voc,
}


def read_split_frames(root, **options):
    splits = FolderDataModule(root, ["shaft"], **options).splits
    return [
        [frame for sequence in split for frame in sequence.frames] for split in (splits.train, splits.val, splits.test)
    ]


def read_sequence_names(root, **options):
    splits = FolderDataModule(root, ["shaft"], val=0, **options).splits
    return [" ".join(sequence.name for sequence in split) for split in (splits.train, splits.val, splits.test)]


def read_masks_by_name(root, **options):
    return {image.path.name: image.read_masks() for image in read_dataset(root, ["shaft"], **options).images}


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
@pytest.mark.parametrize(
    "split_names",
    ["train valid test", "Training Validation TEST", "train2017 dev testing_set", "lap_train lap_dev test_site2"],
)
def test_layout_keeps_splits_and_masks(tmp_path, layout, split_names):
    for split, frame_count in zip(split_names.split(), (3, 2, 1), strict=True):
        LAYOUT_WRITERS[layout](tmp_path, split, [f"frame{index}.png" for index in range(frame_count)])
    splits = read_split_frames(tmp_path)
    assert [len(frames) for frames in splits] == [3, 2, 1]
    assert FolderDataModule(tmp_path, ["shaft"]).classes == ["shaft"]
    assert all(np.array_equal(frame.masks()["shaft"], BAR) for frames in splits for frame in frames)


@pytest.mark.parametrize("layout", ["masks", "masks, splits above", "labelme", "cvat", "roboflow", "yolo"])
def test_split_word_inside_name_is_sequence_or_refused(tmp_path, layout):
    for name in ("dev_rig", "op1", "training_room"):
        LAYOUT_WRITERS[layout](tmp_path, name, ["a.png"])
    assert read_sequence_names(tmp_path) == ["dev_rig op1 training_room", "", ""]
    LAYOUT_WRITERS[layout](tmp_path, "stress_test_3", ["a.png"])
    with pytest.raises(ValueError, match="stress_test_3 may be a test split"):
        read_sequence_names(tmp_path)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("latest op2 test/op3", ["latest op2", "", "op3"]),
        ("train/op1 train/stress_test_3 test/op2", ["op1 stress_test_3", "", "op2"]),
        ("knot_test_1 knot_test_2", ["knot_test_1 knot_test_2", "", ""]),
        ("site1/lap_train site2/lap_test", ["site1/lap_train", "", "site2/lap_test"]),
        ("train/op1 Hold-Out/op2 eval/op3", ["op1", "", "op3 op2"]),
        ("op1 test_images/op2 val2021/op3", ["op1", "op3", "op2"]),
    ],
)
def test_unambiguous_directory_names_set_splits(tmp_path, directories, expected):
    for directory in directories.split():
        LAYOUT_WRITERS["masks"](tmp_path, directory, ["a.png"])
    assert read_sequence_names(tmp_path) == expected


def test_image_in_two_splits_goes_to_stricter(tmp_path):
    write_coco(tmp_path / "train.json", tmp_path / "images", ["a.png", "b.png"])
    write_coco(tmp_path / "test.json", tmp_path / "images", ["b.png"])
    names = [[Path(frame.name).name for frame in frames] for frames in read_split_frames(tmp_path)]
    assert names == [["a.png"], [], ["b.png"]]


def test_augmented_copies_stay_in_one_split(tmp_path):
    LAYOUT_WRITERS["roboflow"](tmp_path, "train", [f"f{n}_png.rf.{copy}9c.jpg" for n in (1, 2, 10) for copy in "abc"])
    _, val, _ = read_split_frames(tmp_path)
    assert [Path(frame.name).name[:3] for frame in val] == ["f10"] * 3


def test_roboflow_class_table_may_be_resaved(tmp_path):
    write_roboflow_masks(tmp_path, "", ["a"])
    write_text(tmp_path / "_classes.csv", "Class;Pixel Value;\nBackground;0;\nshaft;2;\n")
    assert np.array_equal(read_masks_by_name(tmp_path)["a.rf.0a1b.jpg"]["shaft"], BAR)


def test_davis_2016_lists_set_splits(tmp_path):
    for name, split in (("op1", "train"), ("op2", "val")):
        write_mask_images(tmp_path / "JPEGImages/480p" / name, tmp_path / "Annotations/480p" / name, ["00000.png"])
        row = f"/JPEGImages/480p/{name}/00000.jpg /Annotations/480p/{name}/00000.png"
        write_text(tmp_path / f"ImageSets/480p/{split}.txt", row)
    assert read_sequence_names(tmp_path) == ["op1", "op2", ""]


@pytest.mark.parametrize(("images", "masks"), [("rgb", "gt"), ("raw/left", "labels/binary"), (".", "masks")])
def test_images_option_names_directory(tmp_path, images, masks):
    write_mask_images(tmp_path / images / "op1", tmp_path / masks / "op1", ["a.png"])
    assert read_sequence_names(tmp_path, images=images, masks=masks) == ["op1", "", ""]


def test_images_and_masks_options_accept_absolute_paths(tmp_path):
    write_mask_images(tmp_path / "rgb/op1", tmp_path / "root/gt/op1", ["a.png"])
    options = {"images": str(tmp_path / "rgb"), "masks": str(tmp_path / "root/gt")}
    assert read_sequence_names(tmp_path / "root", **options) == ["op1", "", ""]


def test_images_option_applies_to_coco(tmp_path):
    write_coco(tmp_path / "labels.json", tmp_path / "rgb", ["a.png"])
    with pytest.raises(FileNotFoundError, match="images="):
        read_masks_by_name(tmp_path)
    assert list(read_masks_by_name(tmp_path, images="rgb")) == ["a.png"]


def write_partly_annotated_labelme(root):
    write_labelme_dataset(root, "", ["a.png", "b.png"])
    write_labelme_shapes(root / "b.json")


def write_partly_annotated_yolo(root):
    write_yolo(root, "images", ["a.png"])
    save_image(root / "images/b.png", IMAGE)


def write_partly_annotated_masks(root, image_directory="images", mask_directory="masks"):
    for name, mask in (("a.png", BAR), ("b.png", np.zeros_like(BAR))):
        save_image(root / image_directory / name, IMAGE)
        save_image(root / mask_directory / name, mask[..., None] * np.uint8([250, 50, 83]))


def write_partly_annotated_cvat_masks(root):
    write_partly_annotated_masks(root, "JPEGImages", "SegmentationClass")
    write_text(root / "labelmap.txt", CVAT_LABEL_MAP)


def write_partly_annotated_coco(root, file_name):
    return write_coco(root / file_name, root / "images", ["a.png", "b.png"], annotated_count=1)


def write_partly_annotated_result(root):
    with CocoWriter(root, ["shaft"]) as writer:
        writer.add(1, {"shaft": BAR}, IMAGE)
        writer.add(2, {"shaft": np.zeros_like(BAR)}, IMAGE)


@pytest.mark.parametrize(
    ("write_dataset", "default_image_count"),
    [
        (lambda root: write_partly_annotated_coco(root, "annotations/instances_default.json"), 1),
        (lambda root: write_partly_annotated_coco(root, "result.json"), 1),
        (write_partly_annotated_labelme, 1),
        (write_partly_annotated_cvat_masks, 1),
        (lambda root: write_partly_annotated_coco(root, "_annotations.coco.json"), 2),
        (write_partly_annotated_result, 2),
        (write_partly_annotated_yolo, 2),
        (write_partly_annotated_masks, 2),
    ],
)
def test_unannotated_image_is_background_only_if_declared(tmp_path, write_dataset, default_image_count):
    write_dataset(tmp_path)
    assert len(read_masks_by_name(tmp_path)) == default_image_count
    (annotated_masks,) = read_masks_by_name(tmp_path, unannotated="skip").values()
    assert np.array_equal(annotated_masks["shaft"], BAR)
    _, background_masks = read_masks_by_name(tmp_path, unannotated="background").values()
    assert not any(mask.any() for mask in background_masks.values())


def test_unannotated_option_is_validated(tmp_path):
    with pytest.raises(ValueError, match="unannotated must be"):
        FolderDataModule(tmp_path, unannotated="ignore")


def test_coco_empty_annotation_does_not_label_its_image(tmp_path):
    path = write_partly_annotated_coco(tmp_path, "result.json")
    document = json.loads(path.read_text())
    document["annotations"].append({"image_id": 1, "category_id": 1, "segmentation": [], "bbox": [0, 0, 0, 0]})
    write_json(path, document)
    assert list(read_masks_by_name(tmp_path)) == ["a.png"]


def test_coco_class_that_file_does_not_declare_is_unlabelled(tmp_path):
    write_coco(tmp_path / "first.json", tmp_path / "images", ["a.png"], categories=["shaft"])
    write_coco(tmp_path / "second.json", tmp_path / "images", ["b.png"], categories=["shaft", "jaws"])
    masks = read_masks_by_name(tmp_path)
    assert (masks["a.png"]["jaws"] == 255).all()
    assert list(masks["b.png"]) == ["jaws"]


def test_coco_masks_match_pycocotools(tmp_path):
    with CocoWriter(tmp_path, CLASSES) as writer:
        for index in range(3):
            image, labels = make_scene(index)
            writer.add(index + 1, {"shaft": labels == 1, "jaws": labels == 2}, image)
    frames, _, _ = read_split_frames(tmp_path, val=0)
    reference = COCO(tmp_path / ANNOTATION_FILE)
    assert len(reference.anns) == 6
    for annotation in reference.anns.values():
        masks = frames[annotation["image_id"] - 1].masks()
        assert np.array_equal(masks[reference.cats[annotation["category_id"]]["name"]], reference.annToMask(annotation))


@pytest.mark.parametrize("stored_name", ["op 1 ü.png", "op%201%20%C3%BC.png"])
def test_locate_path_matches_percent_encoded_name(tmp_path, stored_name):
    path = save_image(tmp_path / stored_name, IMAGE)
    assert locate_path("/data/upload/3/op%201%20%C3%BC.png", [tmp_path]) == path


def test_labelme_image_path_selects_among_namesakes(tmp_path):
    save_image(tmp_path / "a.jpg", IMAGE)
    save_image(tmp_path / "a.png", BAR)
    write_labelme_shapes(tmp_path / "a.json", {}, imagePath="a.jpg")
    assert list(read_masks_by_name(tmp_path)) == ["a.jpg"]
    write_labelme_shapes(tmp_path / "a.json", {})
    with pytest.raises(ValueError, match="set its imagePath"):
        read_masks_by_name(tmp_path)


def test_labelme_image_may_be_outside_root(tmp_path):
    write_separate_labelme_dataset(tmp_path, "op1", ["a.png"], "../../frames/")
    assert read_sequence_names(tmp_path / "labels") == ["frames/op1", "", ""]


def test_labelme_file_without_image_is_refused(tmp_path):
    for sequence in ("op1", "op2"):
        write_labelme_dataset(tmp_path, sequence, ["a.png", "b.png"])
    write_json(tmp_path / "op1/notes.json", {"camera": 2})
    assert len(read_dataset(tmp_path, []).images) == 4
    (tmp_path / "op1/b.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.json has no image"):
        read_dataset(tmp_path, [])


def test_labelme_ignore_region_is_unlabelled_in_all_classes(tmp_path):
    write_labelme_dataset(tmp_path, "", ["a.png", "b.png"])
    write_labelme_shapes(tmp_path / "b.json", {"label": "__ignore__"})
    assert np.array_equal(read_masks_by_name(tmp_path)["b.png"]["shaft"], BAR * 255)


def test_labelme_bounding_box_around_polygon_is_refused(tmp_path):
    save_image(tmp_path / "a.png", IMAGE)
    write_labelme_shapes(tmp_path / "a.json", {"points": CORNERS[:3]}, {"shape_type": "rectangle"})
    with pytest.raises(ValueError, match="a bounding box has no mask"):
        read_dataset(tmp_path, [])


def test_yolo_lists_override_directory_names(tmp_path):
    config = f"{YOLO_CONFIG}\nTrain: [images/op1, images/stress_test_3]\nValidation: images/op2"
    for name in ("op1", "op2", "stress_test_3", "unlisted", "test"):
        write_yolo(tmp_path, f"images/{name}", ["a.png"], config)
    assert read_sequence_names(tmp_path) == ["op1 stress_test_3", "op2", "test"]
    write_text(tmp_path / "data.yaml", config.replace("op2", "op_2"))
    with pytest.raises(FileNotFoundError, match="lists images/op_2, which does not exist"):
        read_sequence_names(tmp_path)


@pytest.mark.parametrize("test_source", ["list.txt", "[images/one/b.png]"])
def test_yolo_split_may_list_images(tmp_path, test_source):
    config = f"{YOLO_CONFIG}\ntrain: ../images/one\nval: ../images/one\ntest: {test_source}"
    write_yolo(tmp_path, "images/one", ["a.png", "b.png"], config)
    write_text(tmp_path / "list.txt", "data/images/one/b.png\n")
    names = [[Path(frame.name).name for frame in frames] for frames in read_split_frames(tmp_path, val=0)]
    assert names == [["a.png"], [], ["b.png"]]


def test_yolo_misnamed_label_file_is_refused(tmp_path):
    write_yolo(tmp_path, "images", ["a.png", "b.png"])
    (tmp_path / "labels/b.txt").rename(tmp_path / "labels/b.png.txt")
    with pytest.raises(FileNotFoundError, match=r"b\.png\.txt belongs to no image"):
        read_dataset(tmp_path, [])


@pytest.mark.parametrize(
    ("row", "extra_config", "message"),
    [
        (f"{YOLO_ROW}\n1 .5 .5 .2 .2", "", r"line 2 of .*a\.txt.*a box has no mask"),
        ("7 0 0 1 0 1 1", "", r"line 1 of .*a\.txt.*class 7"),
        ("1 4 8 50 8 50 24", "", r"line 1 of .*a\.txt.*from 0 to 1"),
        ("1 .5 .5 .2 .2 .4 .4 .6 .6", "kpt_shape: [2, 2]", "boxes or keypoints"),
        ("1 .25 .25 .375 .4375 .3125 .53125 .1875 .34375", "", "oriented boxes"),
    ],
)
def test_yolo_row_without_polygon_is_refused(tmp_path, row, extra_config, message):
    write_yolo(tmp_path, "images", ["a.png"], f"{YOLO_CONFIG}\n{extra_config}", row)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path, [])


def test_yolo_hole_joined_to_outer_ring_stays_empty(tmp_path):
    hole = [[10, 12], [10, 20], [20, 20], [20, 12]]
    points = np.array([*CORNERS, CORNERS[0], *hole, hole[0]]) / (96, 64)
    write_yolo(tmp_path, "images", ["a.png"], row=" ".join(map(str, [1, *points.ravel()])))
    assert read_masks_by_name(tmp_path)["a.png"]["shaft"].sum() == BAR.sum() - 10 * 8


@pytest.mark.parametrize(("image_path", "label_path"), [("a.png", "a.txt"), ("Images/a.png", "Labels/a.TXT")])
def test_yolo_label_file_is_found(tmp_path, image_path, label_path):
    save_image(tmp_path / image_path, IMAGE)
    write_text(tmp_path / label_path, YOLO_ROW)
    write_text(tmp_path / "classes.txt", "a\nshaft\n")
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], BAR)


@pytest.mark.parametrize("mask_directory", ["SegmentationClass", "SegmentationClassPNG"])
def test_labelme_voc_class_names_override_class_order(tmp_path, mask_directory):
    save_image(tmp_path / "JPEGImages/a.jpg", IMAGE)
    save_image(tmp_path / mask_directory / "a.png", np.array([0, 2, 1], np.uint8)[LABELS])
    write_text(tmp_path / "class_names.txt", "_background_\njaws\nshaft")
    assert np.array_equal(read_masks_by_name(tmp_path)["a.jpg"]["shaft"], BAR)


def test_labels_directory_may_hold_masks(tmp_path):
    write_mask_images(tmp_path / "images", tmp_path / "labels", ["a.png"])
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], BAR)


@pytest.mark.parametrize("preview_directory", ["labels", "annotations"])
def test_coco_file_takes_precedence_over_previews(tmp_path, preview_directory):
    write_coco(tmp_path / ANNOTATION_FILE, tmp_path / "images", ["a.png"])
    save_image(tmp_path / preview_directory / "a.png", IMAGE)
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], BAR)


def test_labelme_copy_with_stale_image_path_is_refused(tmp_path):
    for stem in "ab":
        save_image(tmp_path / f"{stem}.png", IMAGE)
        write_labelme_shapes(tmp_path / f"{stem}.json", {}, imagePath="a.png")
    with pytest.raises(ValueError, match=r"a\.json and .*b\.json both annotate"):
        read_masks_by_name(tmp_path)


@pytest.mark.parametrize("image_path", ["a.png", "../../frames/op2/a.png"])
def test_labelme_missing_image_is_not_taken_from_other_sequence(tmp_path, image_path):
    save_image(tmp_path / "frames/op1/a.png", IMAGE)
    write_labelme_shapes(tmp_path / "labels/op1/a.json", imagePath="a.png")
    write_labelme_shapes(tmp_path / "labels/op2/a.json", {}, imagePath=image_path)
    with pytest.raises(FileNotFoundError, match="has no image"):
        read_masks_by_name(tmp_path)


def test_yolo_sources_are_relative_to_path(tmp_path):
    for site in "ab":
        save_image(tmp_path / f"export/images/{site}/a.png", IMAGE)
        write_text(tmp_path / f"export/labels/{site}/a.txt", YOLO_ROW)
    write_text(tmp_path / "data.yaml", f"{YOLO_CONFIG}\npath: export\ntrain: images/a\nval: images/b")
    assert [image.split for image in read_dataset(tmp_path, ["shaft"]).images] == ["train", "val"]


def test_coco_file_name_matches_directory_in_other_case(tmp_path):
    write_coco(tmp_path / "labels.json", tmp_path / "Images/Op1", ["a.png"], prefix="images/op1/")
    assert list(read_masks_by_name(tmp_path)) == ["a.png"]


def test_label_studio_task_list_is_refused(tmp_path):
    write_json(tmp_path / "project.json", [{"id": 1, "annotations": []}])
    with pytest.raises(ValueError, match="Label Studio's own JSON"):
        read_masks_by_name(tmp_path)


@pytest.mark.parametrize("entry", ["b", "b.png", "JPEGImages/b.png SegmentationClass/b.png"])
def test_image_set_entry_may_be_stem_name_or_path(tmp_path, entry):
    write_mask_images(tmp_path / "JPEGImages", tmp_path / "SegmentationClass", ["a.png", "b.png"])
    write_text(tmp_path / "ImageSets/Segmentation/val.txt", entry)
    assert [image.split for image in read_dataset(tmp_path, ["shaft"]).images] == ["train", "val"]


def test_cvat_label_map_may_have_spaces(tmp_path):
    save_image(tmp_path / "JPEGImages/a.png", IMAGE)
    save_image(tmp_path / "SegmentationClass/a.png", BAR[..., None] * np.uint8([250, 50, 83]))
    write_text(tmp_path / "labelmap.txt", "shaft : 250, 50, 83 ::")
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], BAR)


def write_oriented_image(root, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    write_coco(root / "labels.json", root / "images", ["a.png"])
    Image.fromarray(IMAGE).save(root / "images/a.png", exif=exif)
    return Image.open(root / "images/a.png")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_exif_quarter_turn_aligns_stored_and_upright_masks(tmp_path, orientation):
    expected = np.asarray(ImageOps.exif_transpose(write_oriented_image(tmp_path, orientation)))[..., 0] > 200
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], expected)
    save_image(tmp_path / "masks/a.png", expected)
    assert np.array_equal(read_masks_by_name(tmp_path)["a.png"]["shaft"], expected)


def test_exif_half_turn_is_refused(tmp_path):
    write_oriented_image(tmp_path, 3)
    with pytest.raises(ValueError, match=r"a\.png has EXIF orientation 3"):
        read_masks_by_name(tmp_path)
