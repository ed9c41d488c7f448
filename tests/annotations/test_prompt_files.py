"""Prompts from files: their geometry, object names, frames and videos."""

import base64
import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from factories import make_scene, save_image, write_json, write_video
from PIL import Image

from surgseg.annotations.prompt_files import assign_prompts, read_mask_prompts, read_prompts
from surgseg.annotations.prompts import Box, Point, load_mask
from surgseg.media.coco import ANNOTATION_FILE, CocoWriter
from surgseg.media.mask_folder import write_masks
from surgseg.media.video import Video

IMAGE, LABELS = make_scene(0)
BAR, SQUARE = LABELS == 1, LABELS == 2
BAR_POINTS = [[4, 8], [50, 8], [50, 24], [4, 24]]
SQUARE_POINTS = [[56, 36], [76, 36], [76, 56], [56, 56]]
BAR_SHAPE = {"label": "bar", "points": BAR_POINTS}
FRAMES = [make_scene(index)[0] for index in range(8)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    frames = {"case12": FRAMES, "second": [np.ascontiguousarray(frame[::-1]) for frame in FRAMES]}
    return {name: Video(write_video(directory / f"{name}.mp4", images)) for name, images in frames.items()}


@pytest.fixture
def video(videos):
    return videos["case12"]


def write_shapes(path, *shapes, **fields):
    return write_json(path, {"shapes": shapes, "imageHeight": 64, "imageWidth": 96, **fields})


def write_coco(path, annotations_by_name):
    images = [{"id": name, "file_name": name, "height": 64, "width": 96} for name in annotations_by_name]
    annotations = [
        {"image_id": name, "category_id": 1, **annotation}
        for name, image_annotations in annotations_by_name.items()
        for annotation in image_annotations
    ]
    return write_json(path, {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bar"}]})


def write_bar_coco(path, annotated_names, unannotated_names=()):
    annotations = {name: [{"segmentation": [BAR_POINTS]}] for name in annotated_names}
    return write_coco(path, dict.fromkeys(unannotated_names, ()) | annotations)


def write_indexed_mask(path, indices):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[224, 224, 192] * 253])
    return save_image(path, image)


def write_frame_directory(directory, pattern, start):
    for number, frame in enumerate(FRAMES, start):
        save_image(directory / pattern.format(number), frame)
    return Video(directory)


def write_drafts(directory, frame_numbers, frames=None, via_cvat=False):
    with CocoWriter(directory, ["bar"]) as writer:
        for number in frame_numbers:
            writer.add(number, {"bar": BAR}, frames and frames[number - 1])
    if via_cvat:
        path = directory / ANNOTATION_FILE
        write_json(path, json.loads(path.read_text()) | {"info": {"contributor": ""}})
    return directory


def decode_masks(objects):
    return {name: load_mask(part).tolist() for name, (part,) in objects.items()}


def get_frame_numbers(prompts_by_video):
    return {name: list(prompts) for name, prompts in prompts_by_video.items()}


def test_annotations_import_no_torch():
    code = "import sys, surgseg.annotations.dataset, surgseg.annotations.prompt_files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "source", ["a", "a/masks", "b", "b/coco", "b/coco/annotations", "b/coco/annotations/instances_default.json"]
)
def test_mask_directory_and_coco_give_same_prompts(tmp_path, video, source):
    masks = {"needle/thread": BAR, "square": SQUARE}
    write_masks(tmp_path / "a/masks", 2, masks)
    with CocoWriter(tmp_path / "b/coco", list(masks)) as writer:
        writer.add(1, {}, IMAGE)
        writer.add(2, masks)
    prompts = read_prompts(tmp_path / source, video)
    assert list(prompts) == [2]
    assert decode_masks(prompts[2]) == {name: mask.tolist() for name, mask in masks.items()}


@pytest.mark.parametrize("read", [read_prompts, read_mask_prompts])
def test_object_may_have_layout_name(tmp_path, read):
    write_masks(tmp_path, 1, dict.fromkeys(["annotations", "coco", "masks"], BAR))
    assert list(read(tmp_path)[1]) == ["annotations", "coco", "masks"]


def test_labelme_gives_boxes_points_and_masks(tmp_path, video):
    box = {"label": "square", "shape_type": "rectangle", "points": [[76, 56], [56, 36]]}
    background = {"label": "_background_", "shape_type": "point", "points": [[57, 37]]}
    points = {"label": "bar", "shape_type": "points", "points": [[9, 9], [1, 1]], "point_labels": [1, 0]}
    write_shapes(tmp_path / "frame_0003.json", box, background, BAR_SHAPE)
    write_shapes(tmp_path / "frame_0001.json", points)
    write_json(tmp_path / "notes.json", {"camera": 2})
    prompts = read_prompts(tmp_path, video)
    assert prompts[1] == {"bar": [Point(9, 9), Point(1, 1, negative=True)]}
    assert prompts[3]["square"] == [Box(56, 36, 76, 56), Point(57, 37, negative=True)]
    assert np.array_equal(prompts[3]["bar"], [BAR])


def test_labelme_later_shape_covers_earlier_prompt(tmp_path):
    liver = {"label": "liver", "points": [[0, 0], [96, 0], [96, 64], [0, 64]]}
    prompts = read_prompts(write_shapes(tmp_path / "a.json", liver, BAR_SHAPE))
    assert decode_masks(prompts[1]) == {"liver": (~BAR).tolist(), "bar": BAR.tolist()}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [4, 8, 46, 16], "segmentation": []}, [Box(4, 8, 50, 24)]),
        ({"bbox": [], "keypoints": [60, 40, 2, 0, 0, 0]}, [Point(60, 40)]),
        ({"bbox": [4, 8, 46, 16], "keypoints": [9, 9, 2]}, [Box(4, 8, 50, 24), Point(9, 9)]),
        ({"bbox": [9, 9, 11, 3], "keypoints": [9, 9, 2, 20, 12, 2]}, [Point(9, 9), Point(20, 12)]),
    ],
)
def test_coco_gives_boxes_and_points(tmp_path, annotation, expected):
    path = write_coco(tmp_path / "a.json", {"images\\frame_000004.PNG": [annotation]})
    assert read_prompts(path) == {5: {"bar": expected}}


def test_coco_box_beside_polygon_keeps_both(tmp_path):
    path = write_coco(tmp_path / "a.json", {"a.png": [{"bbox": [56, 36, 20, 20]}, {"segmentation": [BAR_POINTS]}]})
    mask, box = read_prompts(path)[1]["bar"]
    assert np.array_equal(mask, BAR)
    assert box == Box(56, 36, 76, 56)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"bbox": [4, 8, 46, 16], "attributes": {"rotation": 30.0}}, "rotated box"),
        ({"keypoints": [9, 9]}, "triples"),
        ({"keypoints": [9, 9, 1]}, "no mask, box or visible keypoint"),
        ({"segmentation": {"counts": [3, 4]}}, "does not cover"),
    ],
)
def test_coco_unusable_geometry_is_refused(tmp_path, annotation, message):
    with pytest.raises(ValueError, match=message):
        read_prompts(write_coco(tmp_path / "a.json", {"a.png": [annotation]}))


def test_coco_masks_are_decoded_lazily(tmp_path):
    mask = np.zeros((1000, 1000), bool)
    mask[:10, :10] = True
    with CocoWriter(tmp_path, ["bar"]) as writer:
        for number in range(1, 21):
            writer.add(number, {"bar": mask})
    tracemalloc.start()
    prompts = read_prompts(tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5 * mask.nbytes
    assert np.array_equal(prompts[20]["bar"], [mask])


def test_instance_ids_separate_objects(tmp_path):
    polygons = {1: BAR_POINTS, 2: SQUARE_POINTS}
    shapes = [{"label": "bar", "group_id": key, "points": points} for key, points in polygons.items()]
    annotations = [{"segmentation": [points], "attributes": {"track_id": key}} for key, points in polygons.items()]
    for path in (write_shapes(tmp_path / "a.json", *shapes), write_coco(tmp_path / "b.json", {"b.png": annotations})):
        assert decode_masks(read_prompts(path)[1]) == {"bar_1": BAR.tolist(), "bar_2": SQUARE.tolist()}


def test_instance_names_are_consistent_across_files(tmp_path, videos):
    paths = [write_shapes(tmp_path / f"frame_{key}.json", BAR_SHAPE | {"group_id": key}) for key in (1, 2)]
    assert [list(objects) for objects in read_prompts(paths).values()] == [["bar_1"], ["bar_2"]]
    assert list(read_prompts(paths[1])[2]) == ["bar"]
    for source in (paths[1], read_prompts(paths[1])):
        assert list(assign_prompts([source], videos, "case12", known_objects=["bar_2"])["case12"][2]) == ["bar_2"]


@pytest.mark.parametrize("source", ["Annotations/case12", "Annotations"])
def test_indexed_masks_give_one_object_per_index(tmp_path, video, source):
    write_indexed_mask(tmp_path / "Annotations/case12/00000.png", np.uint8([0, 1, 255])[LABELS])
    write_indexed_mask(tmp_path / "Annotations/case12/00002.png", 2 * SQUARE)
    write_indexed_mask(tmp_path / "Annotations/other/00000.png", LABELS)
    prompts = read_prompts(tmp_path / source, video)
    masks = {number: decode_masks(objects) for number, objects in prompts.items()}
    assert masks == {1: {"object_1": BAR.tolist()}, 3: {"object_2": SQUARE.tolist()}}


@pytest.mark.parametrize(("pixels", "expected"), [(LABELS, [BAR, SQUARE]), (BAR * np.uint8(255), [BAR])])
def test_single_grey_png_is_indexed_mask(tmp_path, pixels, expected):
    prompts = read_prompts(save_image(tmp_path / "00000.png", pixels))
    assert decode_masks(prompts[1]) == {f"object_{index}": mask.tolist() for index, mask in enumerate(expected, 1)}


def test_indexed_masks_of_other_video_are_refused(tmp_path, video):
    write_indexed_mask(tmp_path / "other/frame_0001.png", BAR)
    write_indexed_mask(tmp_path / "other/frame_0002.png", 2 * SQUARE)
    with pytest.raises(ValueError, match="no given video has its name"):
        read_prompts(tmp_path, video)


def test_indexed_mask_needs_evidence_of_first_number(tmp_path):
    path = write_indexed_mask(tmp_path / "Annotations/clip/00005.png", LABELS)
    with pytest.raises(ValueError, match="from 0, as DAVIS does, or from 1"):
        read_prompts(path)
    save_image(tmp_path / "JPEGImages/clip/00000.jpg", IMAGE)
    assert list(read_prompts(path)) == [6]


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("screenshot", 1),
        ("case12", 1),
        ("00000", 1),
        ("frame_0012", 12),
        ("frame_0012_v2", 12),
        ("frame_0012 (1)", 12),
        ("case12_004", 4),
        ("clip_000030", 30),
        ("8f3a2b1c-0007", 7),
    ],
)
def test_file_name_gives_frame_number(tmp_path, video, stem, expected):
    assert list(read_prompts(write_shapes(tmp_path / f"{stem}.json", BAR_SHAPE), video)) == [expected]


@pytest.mark.parametrize(
    "stems",
    [
        ["Screenshot 2024-05-01 at 10.15.03"],
        ["20240501-000003"],
        ["vlcsnap-00003"],
        ["IMG_0003", "IMG_0004"],
        ["Suturing_B001_capture1"],
        ["trial_3"],
        ["patient_10234"],
        ["frame_2.5s"],
        ["case12_mp4-0003_jpg.rf.0a1b"],
        ["prompt1", "prompt2"],
    ],
)
def test_number_that_may_not_be_frame_is_refused(tmp_path, video, stems):
    for stem in stems:
        write_shapes(tmp_path / f"{stem}.json", BAR_SHAPE)
    with pytest.raises(ValueError, match="may not be a frame number"):
        read_prompts(tmp_path, video)


def test_labelme_image_path_names_frame(tmp_path):
    assert list(read_prompts(write_shapes(tmp_path / "a_7.json", BAR_SHAPE, imagePath="..\\frame_0003.png"))) == [3]
    assert list(read_prompts(write_shapes(tmp_path / "frame_5.json", BAR_SHAPE, imagePath="screenshot.png"))) == [5]


@pytest.mark.parametrize("write_first_frame", [write_shapes, lambda path: save_image(path.with_suffix(".png"), IMAGE)])
@pytest.mark.parametrize("source", ["", "clip_000030.json"])
def test_unannotated_frame_zero_shifts_labelme_numbers(tmp_path, write_first_frame, source):
    write_first_frame(tmp_path / "clip_000000.json")
    write_shapes(tmp_path / "clip_000030.json", BAR_SHAPE)
    assert list(read_prompts(tmp_path / source)) == [31]


@pytest.mark.parametrize(
    ("annotated_name", "unannotated_names", "expected"),
    [
        ("clip_000030.png", ["clip_000000.png"], 31),
        ("frame_000030.png", [], 31),
        ("frame_000002.png", ["frame_000001.png", "frame_000003.png"], 2),
    ],
)
def test_coco_listed_names_set_first_number(tmp_path, annotated_name, unannotated_names, expected):
    assert list(read_prompts(write_bar_coco(tmp_path / "a.json", [annotated_name], unannotated_names))) == [expected]


@pytest.mark.parametrize(("stem", "expected"), [("1", 2), ("0001", 2), ("frame_0001", 1)])
def test_frame_directory_numbering_applies_to_prompts(tmp_path, stem, expected):
    video = write_frame_directory(tmp_path / "frames", "{}.png", start=0)
    assert list(read_prompts(write_shapes(tmp_path / f"{stem}.json", BAR_SHAPE), video)) == [expected]


def test_result_masks_keep_frame_numbers_in_zero_based_directory(tmp_path):
    video = write_frame_directory(tmp_path / "frames", "frame_{:04d}.png", start=0)
    write_masks(tmp_path / "result/masks", 3, {"bar": BAR})
    write_json(tmp_path / "result/summary.json", {})
    assert list(read_prompts(tmp_path / "result", video)) == [3]


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    ("suffix", "frames", "via_cvat"),
    [("jpg", None, False), ("jpg", FRAMES, True), ("png", None, True), ("png", FRAMES, True)],
)
def test_coco_drafts_return_to_their_frames(tmp_path, start, suffix, frames, via_cvat):
    video = write_frame_directory(tmp_path / "clip", f"frame_{{:06d}}.{suffix}", start)
    assert list(read_prompts(write_drafts(tmp_path / "coco", [3, 5], frames, via_cvat), video)) == [3, 5]


def test_cvat_name_in_frame_directory_needs_images_or_drafts(tmp_path):
    video = write_frame_directory(tmp_path / "clip", "frame_{:06d}.jpg", start=1)
    path = write_bar_coco(tmp_path / "export/a.json", ["frame_000004.jpg"])
    with pytest.raises(ValueError, match="frame 4, or CVAT's name for frame 5"):
        read_prompts(path, video)
    assert get_frame_numbers(assign_prompts([path], {"clip": video}, "clip", {"clip": [[5]]})) == {"clip": [5]}
    shutil.copytree(tmp_path / "clip", tmp_path / "export/images")
    assert list(read_prompts(path, video)) == [4]


def write_named_directory(root):
    return write_shapes(root / "to_correct/second/frames/frame_0003.json", BAR_SHAPE).parent


def write_named_masks(root):
    write_masks(root / "second/masks", 3, {"bar": BAR})
    return root / "second/masks"


def write_labelme_with_image(root):
    save_image(root / "frame_0003.jpg", FRAMES[2][::-1])
    return write_shapes(root / "frame_0003.json", BAR_SHAPE)


def write_labelme_with_embedded_image(root):
    image_data = base64.b64encode(save_image(root / "other/a.jpg", FRAMES[2][::-1]).read_bytes()).decode()
    return write_shapes(root / "frame_0003.json", BAR_SHAPE, imageData=image_data)


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize(
    "write_source",
    [
        write_named_directory,
        write_named_masks,
        lambda root: write_drafts(root / "second/coco", [3]),
        lambda root: write_shapes(root / "second_000003.json", BAR_SHAPE),
        write_labelme_with_image,
        write_labelme_with_embedded_image,
        lambda root: write_drafts(root, [3], [frame[::-1] for frame in FRAMES], via_cvat=True),
    ],
)
def test_assign_prompts_identifies_video(tmp_path, videos, write_source, read_first):
    path = write_source(tmp_path)
    source = read_prompts(path) if read_first else path
    assert get_frame_numbers(assign_prompts([source], videos, "case12")) == {"second": [3]}


def test_assign_prompts_falls_back_to_default_video(tmp_path, videos):
    write_masks(tmp_path, 1, {"bar": BAR})
    assigned = assign_prompts([tmp_path, {2: {"bar": Point(9, 9)}}], videos, "case12", {"second": [[1]]})
    assert get_frame_numbers(assigned) == {"case12": [1, 2]}


def test_assign_prompts_matches_export_to_drafts(tmp_path, videos):
    export = write_drafts(tmp_path, [3, 5], via_cvat=True)
    draft_frames = {"case12": [[2, 3]], "second": [[7], [3, 5]]}
    assert get_frame_numbers(assign_prompts([export], videos, "case12", draft_frames)) == {"second": [3, 5]}
    with pytest.raises(ValueError, match="may be for any of the videos"):
        assign_prompts([export], videos, "case12", {"case12": [[3, 5]], "second": [[3, 5]]})


def test_coco_with_several_videos_is_split_by_directory(tmp_path, videos):
    path = write_bar_coco(tmp_path / "a.json", ["case12/frame_0002.png", "second/frame_0004.png"])
    assert get_frame_numbers(assign_prompts([path], videos, "case12")) == {"case12": [2], "second": [4]}
    assert list(read_prompts(path, videos["second"])) == [4]
    with pytest.raises(ValueError, match="one given video"):
        read_prompts(path)


def write_two_files(root, first_stem, second_stem):
    write_shapes(root / f"{first_stem}.json", BAR_SHAPE)
    return write_shapes(root / f"{second_stem}.json", BAR_SHAPE).parent


@pytest.mark.parametrize(
    ("write_source", "message"),
    [
        (lambda root: write_shapes(root / "a.json", BAR_SHAPE, imageWidth=48), "48x64, but the video is 96x64"),
        (
            lambda root: write_shapes(root / "a.json", BAR_SHAPE | {"shape_type": "rectangle", "points": [[1, 1]] * 2}),
            "without an area",
        ),
        (lambda root: write_shapes(root / "a.json"), "holds no prompts"),
        (lambda root: root, "holds no prompts"),
        (lambda root: write_two_files(root, "frame_1", "frame_0001"), "same frame number"),
        (lambda root: write_two_files(root, "case12_000001", "other_000002"), "one given video"),
        (lambda root: save_image(root / "a.jpg", LABELS), "neither a JSON nor a PNG"),
        (lambda root: save_image(root / "a.png", IMAGE), "not an indexed mask"),
        (lambda root: write_json(root / "a.json", {"camera": 2}), "as a COCO file"),
    ],
)
def test_invalid_source_is_refused(tmp_path, video, write_source, message):
    with pytest.raises(ValueError, match=message):
        read_prompts(write_source(tmp_path), video)


def test_shape_without_group_id_corrects_only_instance(tmp_path):
    write_shapes(tmp_path / "frame_0001.json", BAR_SHAPE | {"group_id": 1})
    write_shapes(tmp_path / "frame_0005.json", BAR_SHAPE)
    assert [list(objects) for objects in read_prompts(tmp_path).values()] == [["bar"], ["bar"]]


@pytest.mark.parametrize("stem", ["case12.mp4", "case12_mask", "Case12 first"])
def test_number_in_video_name_is_no_frame(tmp_path, video, stem):
    assert list(read_prompts(write_shapes(tmp_path / f"{stem}.json", BAR_SHAPE), video)) == [1]


@pytest.mark.parametrize(
    ("pattern", "stem"),
    [("{:05d}.png", "mask_00005"), ("{:05d}.png", "clip_00005"), ("frame_{:04d}.png", "frame_0005_mask")],
)
def test_mask_name_with_affix_follows_zero_based_frames(tmp_path, pattern, stem):
    frame_directory = write_frame_directory(tmp_path / "frames", pattern, 0)
    save_image(tmp_path / f"prompts/bar/{stem}.png", BAR)
    assert list(read_prompts(tmp_path / "prompts", frame_directory)) == [6]


@pytest.mark.parametrize(("first_listed_number", "expected"), [(0, 6), (1, 5)])
def test_cvat_export_matches_ffmpeg_frame_directory(tmp_path, first_listed_number, expected):
    frame_directory = write_frame_directory(tmp_path / "frames", "frame_{:06d}.png", 1)
    names = [f"frame_{first_listed_number + index:06d}.png" for index in range(len(FRAMES))]
    path = write_bar_coco(tmp_path / "export.json", ["frame_000005.png"], names)
    assert list(read_prompts(path, frame_directory)) == [expected]


def write_extracted_frames(directory, frames, start):
    for number, frame in enumerate(frames, start):
        save_image(directory / f"{number:05d}.jpg", frame)


def write_labelme_frames(root, frames):
    write_extracted_frames(root, frames, 1)
    return write_shapes(root / "00003.json", BAR_SHAPE, imagePath="00003.jpg")


def write_coco_frames(root, frames):
    write_extracted_frames(root / "images", frames, 1)
    return write_bar_coco(root / "export.json", ["00003.jpg"], ["00001.jpg", "00002.jpg"])


def write_cutie_workspace(root, frames):
    write_extracted_frames(root / "images", frames, 0)
    write_indexed_mask(root / "masks/00002.png", LABELS)
    return root


@pytest.mark.parametrize("write_source", [write_labelme_frames, write_coco_frames, write_cutie_workspace])
class TestExtractedFrames:
    def test_complete_series_gives_frame_number(self, tmp_path, video, write_source):
        assert list(read_prompts(write_source(tmp_path, FRAMES), video)) == [3]

    def test_subsampled_series_is_refused(self, tmp_path, video, write_source):
        with pytest.raises(ValueError, match=r"named as frame 2 .* but shows frame 4"):
            read_prompts(write_source(tmp_path, FRAMES[::3]), video)


@pytest.mark.parametrize(
    ("directory", "source"), [("masks", "masks"), ("Annotations/480p", "Annotations"), ("Annotations/480p", "")]
)
def test_indexed_masks_of_named_video_are_selected(tmp_path, video, directory, source):
    write_indexed_mask(tmp_path / directory / "case12/00000.png", BAR)
    write_indexed_mask(tmp_path / directory / "other/00000.png", SQUARE)
    assert decode_masks(read_prompts(tmp_path / source, video)[1]) == {"object_1": BAR.tolist()}


def test_two_directories_of_one_video_are_refused(tmp_path, video):
    for directory in ("Annotations", "Annotations_unsupervised"):
        write_indexed_mask(tmp_path / directory / "480p/case12/00000.png", LABELS)
    with pytest.raises(ValueError, match="prompts for the same video"):
        read_prompts(tmp_path, video)


def test_assign_prompts_reads_directory_of_each_video(tmp_path, videos):
    save_image(tmp_path / "case12/bar/frame_0002.png", BAR)
    save_image(tmp_path / "second/frame_0003.png", FRAMES[2][::-1])
    write_shapes(tmp_path / "second/frame_0003.json", BAR_SHAPE)
    assert get_frame_numbers(assign_prompts([tmp_path], videos, "case12")) == {"case12": [2], "second": [3]}


@pytest.mark.parametrize(("name", "expected"), [("task_second-coco 1.0", "second"), ("ten_seconds", "case12")])
def test_assign_prompts_finds_video_name_in_export_name(tmp_path, videos, name, expected):
    write_bar_coco(tmp_path / name / ANNOTATION_FILE, ["frame_000000.png"])
    assert get_frame_numbers(assign_prompts([tmp_path / name], videos, "case12")) == {expected: [1]}


def test_cvat_mask_export_is_refused(tmp_path):
    save_image(tmp_path / "SegmentationClass/frame_000003.png", BAR)
    with pytest.raises(ValueError, match="export it as COCO"):
        read_prompts(tmp_path)


def test_roboflow_images_are_not_read_as_masks(tmp_path):
    save_image(tmp_path / "train/frame_0003.png", BAR)
    write_bar_coco(tmp_path / "train/_annotations.coco.json", ["frame_0003.png"])
    with pytest.raises(ValueError, match="holds no prompts"):
        read_prompts(tmp_path)
