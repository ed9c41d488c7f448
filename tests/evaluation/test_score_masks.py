import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from factories import save_image
from PIL import Image

import surgseg
from surgseg.cli import main
from surgseg.evaluation import score_masks
from surgseg.inference.results import Result, save_results
from surgseg.media.coco.segmentation import encode_mask
from surgseg.metrics import HD95, NSD, BoundaryF, Dice, IoU, JAndF

CLASSES = ["shaft", "jaws"]
SIZE = (32, 48)
NAMES = [f"op{video}/frame_{number:04d}" for video in (1, 2) for number in (1, 2)]


def make_labels(shift=0):
    """A shift of 5 gives the shaft an IoU of 0.6, and leaves the jaws alone."""
    labels = np.zeros(SIZE, np.uint8)
    labels[2:12, shift : 20 + shift] = 1
    labels[20:30, 30:40] = 2
    return labels


TARGETS = dict.fromkeys(NAMES, make_labels())
PREDICTIONS = dict.fromkeys(NAMES, make_labels(5))
EXPECTED_IOUS = {"shaft": 0.6, "jaws": 1}


def split_labels(labels):
    return {name: labels == index for index, name in enumerate(CLASSES, 1)}


def get_corners(mask):
    left, top, right, bottom = Image.fromarray(mask).getbbox()
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def write_images(root, frames):
    for name in frames:
        save_image(root / f"{name}.jpg", np.full((*SIZE, 3), (200, 0, 0), np.uint8))


def write_label_images(root, frames, values=(0, 1, 2)):
    for name, labels in frames.items():
        save_image(root / f"{name}.png", np.array(values, np.uint8)[labels] if values else labels)
    return root


def write_class_directories(root, frames):
    for index, name in enumerate(CLASSES, 1):
        write_label_images(root / name, frames, [255 * (value == index) for value in range(3)])
    return root


def write_class_directories_per_video(root, frames):
    for name, labels in frames.items():
        video, stem = name.split("/")
        write_class_directories(root / video, {stem: labels})
    return root


def write_dataset(root, frames, images="images", masks="masks"):
    write_images(root / images, frames)
    write_label_images(root / masks, frames)
    return root


def write_davis(root, frames):
    return write_dataset(root, frames, "JPEGImages/480p", "Annotations/480p")


def write_dataset_with_labels_directory(root, frames):
    return write_dataset(root, frames, masks="labels")


def write_voc(root, frames):
    write_images(root / "JPEGImages", frames)
    write_label_images(root / "SegmentationClass", frames, [(0, 0, 0), (255, 0, 0), (0, 255, 0)])
    (root / "labelmap.txt").write_text("background:0,0,0::\nshaft:255,0,0::\njaws:0,255,0::\n")
    return root


def write_coco(root, frames, category_ids=(1, 2)):
    ids = dict(zip(CLASSES, category_ids, strict=True))
    document = {
        "categories": [{"id": ids[name], "name": name} for name in sorted(ids)],
        "images": [{"id": name, "file_name": f"{name}.jpg", "height": SIZE[0], "width": SIZE[1]} for name in frames],
        "annotations": [
            {"image_id": name, "category_id": ids[class_name], **encode_mask(mask)}
            for name, labels in frames.items()
            for class_name, mask in split_labels(labels).items()
            if mask.any()
        ],
    }
    root.mkdir(parents=True, exist_ok=True)
    (root / "instances.json").write_text(json.dumps(document))
    return root / "instances.json"


def write_coco_dataset(root, frames):
    write_images(root / "images", frames)
    return write_coco(root, frames).parent


def write_labelme_files(root, frames):
    for name, labels in frames.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shapes = [{"label": key, "points": get_corners(mask).tolist()} for key, mask in split_labels(labels).items()]
        document = {"shapes": shapes, "imageHeight": SIZE[0], "imageWidth": SIZE[1]}
        (root / f"{name}.json").write_text(json.dumps(document))
    return root


def write_labelme_dataset(root, frames):
    write_images(root, frames)
    return write_labelme_files(root, frames)


def write_yolo(root, frames):
    write_images(root / "images", frames)
    for name, labels in frames.items():
        (root / "labels" / name).parent.mkdir(parents=True, exist_ok=True)
        rows = [[index, *(get_corners(labels == index + 1) / SIZE[::-1]).ravel()] for index in range(2)]
        np.savetxt(root / f"labels/{name}.txt", rows, "%g")
    (root / "data.yaml").write_text("names: [shaft, jaws]")
    return root


def write_study(root, frames, coco=False):
    for video in ("op1", "op2"):
        masks = [split_labels(labels) for name, labels in frames.items() if name.startswith(video)]
        image = np.zeros((*SIZE, 3), np.uint8)
        results = [
            Result(frame=index + 1, time=index / 30, context=None, image=image, masks=masks[index])
            for index in range(2)
        ]
        save_results(results, root / video, masks=not coco, coco=coco, overlay=False)
    return root


def write_coco_study(root, frames):
    return write_study(root, frames, coco=True)


NUMBERED_LAYOUTS = [write_voc, write_coco, write_coco_dataset, write_yolo, write_coco_study]
UNORDERED_LAYOUTS = [
    *(write_class_directories, write_class_directories_per_video, write_study),
    *(write_labelme_files, write_labelme_dataset),
]
UNNAMED_LAYOUTS = [write_label_images, write_dataset, write_dataset_with_labels_directory, write_davis]


def get_ious(scores):
    return pytest.approx(dict(zip(scores.classes["class"], scores.classes["iou"], strict=True)))


@pytest.fixture
def paths(tmp_path):
    return write_label_images(tmp_path / "predictions", PREDICTIONS), write_label_images(tmp_path / "targets", TARGETS)


def score_arrays(root, predictions, targets, **options):
    directories = (
        write_label_images(root / name, frames, None) for name, frames in (("p", predictions), ("t", targets))
    )
    return score_masks(*directories, **options)


@pytest.mark.parametrize(
    ("write_first", "write_second"),
    [
        *((write, write_class_directories) for write in NUMBERED_LAYOUTS + UNORDERED_LAYOUTS),
        *((write, write_label_images) for write in NUMBERED_LAYOUTS),
        *((write, write_coco) for write in UNNAMED_LAYOUTS),
        (write_coco_study, write_coco_study),
        (write_coco_study, write_study),
    ],
)
def test_layouts_need_no_options_on_either_side(write_first, write_second, tmp_path):
    first, second = write_first(tmp_path / "first", PREDICTIONS), write_second(tmp_path / "second", TARGETS)
    for scores in (score_masks(first, second), score_masks(second, first)):
        assert get_ious(scores) == EXPECTED_IOUS
        assert [video.split("/")[-1] for video in scores.videos["video"]] == ["op1", "op2"]


@pytest.mark.parametrize("write", [write_class_directories, write_labelme_files])
def test_label_images_against_unordered_classes_require_classes(write, paths, tmp_path):
    targets = write(tmp_path / "named", TARGETS)
    with pytest.raises(ValueError, match="in no order"):
        score_masks(paths[0], targets)
    assert get_ious(score_masks(paths[0], targets, classes=CLASSES)) == EXPECTED_IOUS


def test_coco_ids_from_zero_number_classes_from_one(paths, tmp_path):
    assert get_ious(score_masks(paths[0], write_coco(tmp_path / "coco", TARGETS, (0, 1)))) == EXPECTED_IOUS


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ((0, 1, 2), "1 2"),
        ((0, 2, 5), "2 5"),
        ((0, 85, 255), "85 255"),
        (((0, 0, 0), (0, 0, 9), (0, 9, 0)), "#000009 #000900"),
    ],
)
def test_unnamed_classes_are_named_by_value(values, names, tmp_path):
    predictions = write_label_images(tmp_path / "p", PREDICTIONS, values)
    scores = surgseg.score_masks(predictions, write_label_images(tmp_path / "t", TARGETS, values))
    assert get_ious(scores) == dict(zip(names.split(), (0.6, 1), strict=True))


@pytest.mark.parametrize(("predicted_value", "target_value"), [(1, 1), (1, 255), (255, 1), (255, 255)])
def test_binary_encodings_are_equivalent(predicted_value, target_value, tmp_path):
    predictions = write_label_images(tmp_path / "p", PREDICTIONS, (0, predicted_value, 0))
    scores = score_masks(predictions, write_label_images(tmp_path / "t", TARGETS, (0, target_value, 0)))
    assert get_ious(scores) == {"foreground": 0.6}
    assert scores.summary["video_count"] == 2


@pytest.mark.parametrize(("value", "ignore"), [(255, None), (255, 255), (9, 9)])
@pytest.mark.parametrize("is_binary", [False, True])
def test_unlabelled_pixels_are_excluded(value, ignore, is_binary, tmp_path):
    prediction, target = make_labels(5), make_labels()
    if is_binary:
        prediction, target = np.uint8(255) * (prediction > 0), target.clip(max=1)
    target[:12, :5] = target[:12, 20:] = value
    assert score_arrays(tmp_path, {"a": prediction}, {"a": target}, ignore=ignore).summary["means"]["iou"] == 1


def test_predictions_without_the_listed_values_are_numbered_from_one(paths, tmp_path):
    targets = write_label_images(tmp_path / "gray", TARGETS, (0, 85, 170))
    assert get_ious(score_masks(paths[0], targets, classes={"shaft": 85, "jaws": 170})) == EXPECTED_IOUS


def test_prediction_classes_override_classes(paths, tmp_path):
    predictions = write_label_images(tmp_path / "swapped", PREDICTIONS, (0, 2, 1))
    scores = score_masks(predictions, paths[1], classes=CLASSES, prediction_classes=CLASSES[::-1])
    assert get_ious(scores) == EXPECTED_IOUS


@pytest.mark.parametrize("value", [1, 255])
def test_binary_predictions_against_several_classes_require_merging(value, paths, tmp_path):
    predictions = write_label_images(tmp_path / "binary", PREDICTIONS, (0, value, value))
    with pytest.raises(ValueError, match=r"4 non-empty masks .* are binary"):
        score_masks(predictions, paths[1])
    scores = score_masks(predictions, paths[1], classes={"instrument": {"any_of": [1, 2]}})
    assert get_ious(scores) == {"instrument": 250 / 350}


def test_binary_predictions_are_not_read_as_the_class_of_value_255(tmp_path):
    predictions = write_label_images(tmp_path / "p", PREDICTIONS, (0, 255, 255))
    targets = write_label_images(tmp_path / "t", TARGETS, (0, 85, 255))
    with pytest.raises(ValueError, match="are binary"):
        score_masks(predictions, targets, classes={"shaft": 85, "jaws": 255})


@pytest.mark.parametrize("classes", [None, CLASSES])
def test_unknown_predicted_values_are_named(classes, paths):
    write_label_images(paths[0], {name: make_labels() for name in NAMES[2:]}, (0, 1, 7))
    with pytest.raises(ValueError, match=r"2 of 4 masks .*op2.frame_0001.png, .*op2.frame_0002.png. Those are 7"):
        score_masks(*paths, classes=classes)


def test_different_class_names_are_refused_unless_selected(tmp_path):
    predictions = write_class_directories(tmp_path / "p", PREDICTIONS)
    targets = write_class_directories(tmp_path / "t", TARGETS)
    (predictions / "jaws").rename(predictions / "wrist")
    with pytest.raises(ValueError, match="lacks 1 of 3 classes: jaws"):
        score_masks(predictions, targets)
    assert get_ious(score_masks(predictions, targets, classes=["shaft"])) == {"shaft": 0.6}


def test_single_class_directory_of_another_name_is_refused(tmp_path):
    predictions = write_label_images(tmp_path / "p", {"needle/a": make_labels()}, (0, 1, 0))
    targets = write_label_images(tmp_path / "t", {"thread/a": make_labels()}, (0, 1, 0))
    with pytest.raises(ValueError, match="lacks 1 of 2 classes: thread"):
        score_masks(predictions, targets)


def test_declared_class_that_is_never_predicted_scores_zero(paths, tmp_path):
    frames = dict.fromkeys(NAMES, make_labels() % 2) | {NAMES[0]: np.zeros(SIZE, np.uint8)}
    assert get_ious(score_masks(write_coco(tmp_path / "coco", frames), paths[1])) == {"shaft": 0.75, "jaws": 0}


def test_directories_that_may_be_classes_or_videos_are_refused(tmp_path):
    frames = dict.fromkeys(["bear/0", "bear/1", "camel/0"], make_labels())
    root = write_label_images(tmp_path, frames, (0, 1, 0))
    with pytest.raises(ValueError, match="bear, camel may be classes or videos"):
        score_masks(root, root)
    assert score_masks(root, root, classes=["animal"]).videos["video"] == ["bear", "camel"]


def test_missing_predictions_are_counted_and_named(tmp_path):
    targets = {f"frame{index}": make_labels() for index in range(8)}
    with pytest.raises(FileNotFoundError, match=r"7 of 8 frames: frame1, .*frame5 and 2 more"):
        score_arrays(tmp_path, {"frame0": make_labels()}, targets)


def test_missing_class_file_is_refused_unless_the_target_lacks_it_too(tmp_path):
    predictions = write_class_directories(tmp_path / "p", PREDICTIONS)
    targets = write_class_directories(tmp_path / "t", TARGETS)
    (predictions / f"jaws/{NAMES[1]}.png").unlink()
    with pytest.raises(FileNotFoundError, match=rf"1 of 4 frames .*{NAMES[1]} \(jaws\)"):
        score_masks(predictions, targets)
    assert score_masks(predictions, predictions, classes=CLASSES).summary["means"]["iou"] == 1


def test_size_mismatches_are_counted_and_named(paths, tmp_path):
    write_label_images(paths[0], {name: make_labels()[::2, ::2] for name in NAMES[:2]})
    with pytest.raises(ValueError, match=r"2 of 4 predictions .*frame_0001.png \(24x16, expected 48x32\)"):
        score_masks(*paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_predictions_without_target_are_reported(paths):
    shutil.rmtree(paths[1] / "op2")
    scores = score_masks(*paths)
    assert scores.unmatched_predictions == NAMES[2:]
    assert scores.summary["unmatched_prediction_count"] == 2


def test_leading_directories_may_be_omitted_on_one_side(tmp_path):
    scores = score_arrays(
        tmp_path, {"a": make_labels(), "b": make_labels(5)}, {"op1/a": make_labels(), "op2/b": make_labels()}
    )
    assert scores.videos["iou"] == pytest.approx([1, 0.8])


def test_ambiguous_frame_matches_are_refused(paths):
    with pytest.raises(ValueError, match="matches 2 predictions"):
        score_masks(paths[0], paths[1] / "op1")
    with pytest.raises(ValueError, match="matches both"):
        score_masks(paths[0] / "op1", paths[1])


def test_other_video_is_not_matched(tmp_path):
    with pytest.raises(FileNotFoundError, match="Predictions without a target: op1/a"):
        score_arrays(tmp_path, {"op1/a": make_labels()}, {"op2/a": make_labels()})


def test_files_that_differ_only_in_extension_are_refused(paths):
    save_image(paths[0] / f"{NAMES[0]}.bmp", make_labels())
    with pytest.raises(ValueError, match="denote the same frame"):
        score_masks(*paths)


def test_unrelated_files_are_skipped(paths):
    (paths[0] / "settings.json").write_text('{"threshold": 0.5}')
    score_masks(*paths, paths[0] / "scores")
    assert score_masks(*paths).unmatched_predictions == []


def test_unusual_mask_directory_requires_its_name(paths, tmp_path):
    targets = write_dataset(tmp_path / "data", TARGETS, masks="parts")
    with pytest.raises(FileNotFoundError, match="masks="):
        score_masks(paths[0], targets)
    assert get_ious(score_masks(paths[0], targets, classes=CLASSES, masks="parts")) == EXPECTED_IOUS


def test_means_equal_those_of_the_metric_classes(tmp_path):
    generator = np.random.default_rng(0)
    labels = np.zeros((2, 12, *SIZE), np.uint8)
    for frame in labels.reshape(-1, *SIZE):
        for value in generator.integers(4, size=3):
            top, left = generator.integers(-5, 20, size=2)
            frame[max(top, 0) : top + 18, max(left, 0) : left + 30] = value
    labels[1, ::3, 10:14] = 255
    names = [f"op{index // 5}/{index}" for index in range(12)]
    scores = score_arrays(tmp_path, *(dict(zip(names, side, strict=True)) for side in labels))
    metric_classes = {"iou": IoU, "dice": Dice, "boundary_f": BoundaryF, "j_and_f": JAndF, "nsd": NSD, "hd95": HD95}
    for name, metric_class in metric_classes.items():
        for protocol in ("challenge", "isinet", "jigsaws", "mciou"):
            metric = metric_class(["1", "2", "3"], protocol)
            metric.update(*torch.from_numpy(labels))
            mean = scores.summary["means"][f"{name}_{protocol}".removesuffix("_challenge")]
            assert mean == pytest.approx(float(metric.compute()), abs=1e-5)
    assert scores.classes["false_positive_rate"] == pytest.approx(list(metric.false_positive_rate().values()))


def test_interval_resamples_whole_videos(tmp_path):
    scores = score_arrays(tmp_path, PREDICTIONS | {name: make_labels() for name in NAMES[2:]}, TARGETS)
    assert scores.summary["intervals"]["iou"] == pytest.approx([0.8, 1])
    assert scores.classes["iou_low"] == pytest.approx([0.6, 1])


def test_interval_depends_only_on_seed(tmp_path):
    predictions = {f"op{shift}/a": make_labels(shift) for shift in range(9)}
    targets = dict.fromkeys(predictions, make_labels())
    first, second, third = (score_arrays(tmp_path, predictions, targets, seed=seed).summary for seed in (0, 0, 1))
    assert first == second
    assert first["intervals"] != third["intervals"]


@pytest.mark.parametrize("names", [["op1/a", "op1/b"], ["train/a", "test/b"]])
def test_interval_is_null_without_several_videos(names, tmp_path):
    frames = dict.fromkeys(names, make_labels())
    scores = score_arrays(tmp_path, frames, frames)
    assert set(scores.summary["intervals"].values()) == {None}
    assert math.isnan(scores.classes["iou_low"][0])


def test_empty_targets_have_only_false_positive_scores(tmp_path):
    empty = np.zeros(SIZE, np.uint8)
    means = score_arrays(tmp_path, {"a": make_labels() % 2, "b": empty}, {"a": empty, "b": empty}).summary["means"]
    assert (means["iou"], means["iou_isinet"], means["false_positive_rate"]) == (None, 0, 0.5)


def test_sheet_is_drawn_over_the_targets_images(paths, tmp_path):
    def count_red_pixels(targets):
        return (
            (np.abs(np.asarray(score_masks(paths[0], targets).worst_frames) - np.array([200, 0, 0])) < 5).all(2).sum()
        )

    assert count_red_pixels(write_dataset(tmp_path / "data", TARGETS)) > 10_000
    assert count_red_pixels(paths[1]) == 0


def test_command_writes_tables_and_keeps_text_as_text(paths, tmp_path, capsys):
    write_label_images(paths[0], {"extra": make_labels()})
    arguments = ["score", *map(str, paths), "--out", str(tmp_path / "out"), "--classes", "@shaft=1", "jaws=2+3"]
    assert main(arguments) == 0
    output = capsys.readouterr().out
    assert "0.800  (0.800 to 0.800)" in output
    assert "1 predictions have no ground truth" in output
    rows = list(csv.DictReader((tmp_path / "out/frames.csv").read_text().splitlines()))
    assert [rows[0][column] for column in ("video", "frame", "class", "iou")] == ["op1", NAMES[0], "'@shaft", "0.6"]
    assert json.loads((tmp_path / "out/scores.json").read_text())["frame_count"] == 4
    assert Image.open(tmp_path / "out/worst_frames.png").format == "PNG"


@pytest.mark.parametrize("classes", [["a=1", "b"], ["a=red"], ["a=1", "a=2"], ["a,a"]])
def test_command_refuses_malformed_classes(classes, paths, tmp_path, capsys):
    assert main(["score", *map(str, paths), "--out", str(tmp_path / "out"), "--classes", *classes]) == 1
    assert "classes" in capsys.readouterr().err


def test_save_replaces_no_file(paths, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("notes")
    scores = score_masks(*paths, tmp_path / "out")
    (tmp_path / "out/videos.csv").write_text("edited")
    with pytest.raises(FileExistsError):
        scores.save(tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("notes.txt", "videos.csv")] == ["notes", "edited"]


def test_failed_save_leaves_nothing(paths, tmp_path):
    scores = score_masks(*paths)
    scores.worst_frames.close()
    with pytest.raises(ValueError, match="closed"):
        scores.save(tmp_path / "out")
    assert set(tmp_path.iterdir()) == set(paths)
