"""Pseudo-labelling videos with `Labeller`, and reading the labels for training."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import compute_iou, make_scene, make_small_model, make_trainer, save_image, write_video
from pycocotools.coco import COCO

from surgseg.annotations.dataset import open_masks
from surgseg.data import FolderDataModule, JIGSAWSDataModule
from surgseg.data.model_labels import read_manifest, read_model_labels
from surgseg.data.synthetic import render_frame
from surgseg.inference.labelling import Labeller
from surgseg.inference.prompts import Box
from surgseg.inference.sam.tracker import SamTracker
from surgseg.inference.teachers import compute_agreement, sample_frames
from surgseg.media.mask_folder import MaskFolder, write_masks
from surgseg.media.video import Video

OBJECTS = ["leftgrasper", "needle"]
SCENE = [render_frame(1.6 + index / 30) for index in range(12)]
OOD_IMAGE = make_scene(0, size=(480, 640))[0]
WRITE_MASKS = "surgseg.inference.labelling.write_masks"


@pytest.fixture(scope="module")
def labeller(zoo_model):
    return Labeller(zoo_model, OBJECTS, every=6, coco=True)


@pytest.fixture
def video(jigsaws, tmp_path):
    return shutil.copy(jigsaws / "Suturing/video/Suturing_B001_capture1.avi", tmp_path / "video.avi")


@pytest.fixture
def incomplete_directory(labeller, video, tmp_path, monkeypatch):
    def interrupt_after_frame_6(root, number, masks):
        if number > 6:
            raise KeyboardInterrupt
        write_masks(root, number, masks)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WRITE_MASKS, interrupt_after_frame_6)
        labeller.label(video, tmp_path / "labels")
    return tmp_path / "labels"


def read_training_frames(root):
    (sequence,) = read_model_labels(root, OBJECTS, lambda name: True)
    return sequence.frames


def test_coco_export_matches_masks_and_trains_model(labeller, video, tmp_path):
    directory = tmp_path / "labels"
    assert labeller.label(video, directory) == 2
    coco = COCO(directory / "coco/annotations/instances_default.json")
    data = FolderDataModule(directory / "coco", val=0, batch_size=2)
    (sequence,) = data.splits.train
    png_masks, coco_masks = MaskFolder(directory, OBJECTS), open_masks(directory / "coco", OBJECTS)
    assert png_masks.numbers == coco_masks.numbers == [6, 12]
    for number, image_id, frame in zip(png_masks.numbers, coco.imgs, sequence.frames, strict=True):
        expected = {
            coco.cats[entry["category_id"]]["name"]: coco.annToMask(entry) for entry in coco.imgToAnns[image_id]
        }
        for masks in (png_masks[number], coco_masks[number], frame.masks()):
            assert all(np.array_equal(masks[name], expected[name]) for name in OBJECTS)
        assert np.abs(frame.image().astype(int) - SCENE[number - 1].image).mean() < 5

    model = make_small_model("unet", classes=OBJECTS, optimizer="adamw")
    initial_fingerprint = model.compute_fingerprint()
    make_trainer().fit(model, data)
    assert model.compute_fingerprint() != initial_fingerprint


def test_data_module_excludes_labels_of_held_out_trials(labeller, jigsaws, tmp_path):
    for video in (jigsaws / "Suturing/video").iterdir():
        assert labeller.label(video, tmp_path / video.stem) == 2
    sequences = JIGSAWSDataModule(jigsaws, samples_per_epoch=8, model_labels=tmp_path).training_sequences[2:]
    assert [sequence.name for sequence in sequences] == ["Suturing_B001_capture1", "Suturing_C001_capture1"]
    assert compute_iou(sequences[0].frames[0].masks()["leftgrasper"] > 0, SCENE[5].masks["leftgrasper"]) > 0.7


def test_resume_skips_only_same_video_and_weights(labeller, zoo_model, video, tmp_path):
    directory = tmp_path / "labels/video"
    assert labeller.resume(video, directory) == 2
    assert labeller.resume(video, directory) is None
    retrained_model = zoo_model.copy_for_inference()
    next(retrained_model.parameters()).data += 1
    with pytest.raises(FileExistsError, match="these weights"):
        Labeller(retrained_model, OBJECTS, every=6, coco=True).resume(video, directory)
    write_video(video, [frame.image for frame in SCENE[:2]])
    with pytest.raises(FileExistsError, match="current content"):
        labeller.resume(video, directory)
    with pytest.raises(ValueError, match="has changed"):
        read_training_frames(directory.parent)


def test_interrupted_run_keeps_labels_and_resumes(labeller, video, incomplete_directory):
    assert open_masks(incomplete_directory / "coco", OBJECTS).numbers == [6]
    assert not read_manifest(incomplete_directory).complete
    assert labeller.resume(video, incomplete_directory) == 2
    assert read_manifest(incomplete_directory).complete


def test_resume_keeps_edit_made_during_run(labeller, video, incomplete_directory, monkeypatch):
    def write_notes_and_masks(*arguments):
        (incomplete_directory / "notes.txt").touch()
        write_masks(*arguments)

    monkeypatch.setattr(WRITE_MASKS, write_notes_and_masks)
    with pytest.raises(FileExistsError, match="has been edited"):
        labeller.resume(video, incomplete_directory)
    assert (incomplete_directory / "notes.txt").exists()


@pytest.mark.parametrize("method", ["label", "resume"])
def test_concurrent_run_into_same_directory_is_rejected(labeller, video, tmp_path, monkeypatch, method):
    other_video = write_video(tmp_path / "other.avi", [frame.image for frame in SCENE[6:]])
    directory = tmp_path / "labels"

    def start_second_run(*arguments):
        monkeypatch.setattr(WRITE_MASKS, write_masks)
        with pytest.raises(FileExistsError, match="Another run"):
            getattr(labeller, method)(other_video, directory)
        write_masks(*arguments)

    monkeypatch.setattr(WRITE_MASKS, start_second_run)
    assert labeller.resume(video, directory) == 2
    assert read_manifest(directory).video.name == "video.avi"


@pytest.mark.parametrize("coco", [False, True])
def test_full_disk_keeps_completed_frames(zoo_model, video, tmp_path, monkeypatch, coco):
    disk_capacity = np.inf

    def get_used_bytes():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    def limit_disk_space(write):
        def write_if_space_remains(path, content, **options):
            nonlocal disk_capacity
            if path.name == "frame_0012.png" and path.parent.name == "needle":
                disk_capacity = get_used_bytes() + 10
            if get_used_bytes() + len(content) > disk_capacity:
                write(path, content[:10], **options)
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, content, **options)

        return write_if_space_remains

    directory, labeller = tmp_path / "labels/video", Labeller(zoo_model, OBJECTS, every=6, coco=coco)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="The 1 model-labelled frames"):
        for method in ("write_bytes", "write_text"):
            patch.setattr(Path, method, limit_disk_space(getattr(Path, method)))
        labeller.label(video, directory)
    assert MaskFolder(directory, OBJECTS).numbers == [6]
    assert list(directory.rglob(".*")) == []
    assert labeller.resume(video, directory) == 2


def test_ood_and_blank_frames_are_skipped(labeller, tmp_path, caplog):
    images = [OOD_IMAGE] * 6 + [frame.image for frame in SCENE[:6]] + [np.full_like(OOD_IMAGE, 90)] * 6
    assert labeller.label(write_video(tmp_path / "mixed.avi", images), tmp_path / "labels") == 1
    assert MaskFolder(tmp_path / "labels", OBJECTS).numbers == [12]
    assert read_manifest(tmp_path / "labels").ood_frames == 1
    assert "skipped 1 frames" in caplog.text


@pytest.mark.parametrize(
    "prompts", [{}, {1: {"bar": make_scene(0, size=(480, 640))[1] == 1}}], ids=["plain", "prompted"]
)
def test_ood_video_is_rejected_unless_check_is_disabled(zoo_model, tmp_path, prompts):
    video, directory = write_video(tmp_path / "ood.avi", [OOD_IMAGE] * 2), tmp_path / "labels"
    with pytest.raises(ValueError, match="unlike the model's training data"):
        Labeller(zoo_model, ["needle"], every=2).label(video, directory, prompts)
    assert not directory.exists()
    assert Labeller(zoo_model, ["needle"], every=2, check_scene=False).label(video, directory, prompts) > 0
    with pytest.raises(FileExistsError, match="settings"):
        Labeller(zoo_model, ["needle"], every=2).resume(video, directory, prompts)


def test_default_teacher_is_selected_per_video(video, tmp_path):
    labeller = Labeller(None, every=6, check_scene=False)
    labeller.label(video, tmp_path / "jigsaws")
    labeller.label(write_video(tmp_path / "ood.avi", [OOD_IMAGE] * 6), tmp_path / "other")
    assert "thread" in read_manifest(tmp_path / "jigsaws").classes
    assert read_manifest(tmp_path / "other").classes == ["instrument"]


def test_labelling_starts_after_last_object_is_prompted(zoo_model, video, tmp_path):
    prompts = {1: {"tool": SCENE[0].masks["leftgrasper"]}, 8: {"other": SCENE[7].masks["rightgrasper"]}}
    directory, labeller = tmp_path / "labels", Labeller(zoo_model, every=6)
    assert labeller.resume(video, directory, prompts) == 2
    masks = MaskFolder(directory, read_manifest(directory).classes)
    assert masks.classes == ["tool", "other"]
    assert masks.numbers == [8, 12]
    assert compute_iou(masks[12]["tool"], SCENE[11].masks["leftgrasper"]) > 0.5
    assert labeller.resume(video, directory, prompts) is None
    with pytest.raises(FileExistsError, match="settings"):
        labeller.resume(video, directory, {1: prompts[1], 7: prompts[8]})


@pytest.mark.usefixtures("tiny_sam")
def test_sam_teacher_labels_only_prompted_objects(video, tmp_path):
    labeller = Labeller(SamTracker(), every=6)
    with pytest.raises(ValueError, match="only prompted objects"):
        labeller.label(video, tmp_path / "labels")
    assert labeller.label(video, tmp_path / "labels", {2: {"tool": Box(10, 10, 90, 90)}}) == 3
    assert MaskFolder(tmp_path / "labels", ["tool"]).numbers == [2, 6, 12]


def test_stereo_video_is_labelled_and_read_as_left_eye(labeller, tmp_path):
    images = [np.hstack([frame.image, np.roll(frame.image, 12, 1)]) for frame in SCENE[:6]]
    assert labeller.label(write_video(tmp_path / "stereo.mp4", images), tmp_path / "labels/stereo") == 1
    (frame,) = read_training_frames(tmp_path / "labels")
    assert frame.image().shape == (480, 640, 3)
    assert compute_iou(frame.masks()["leftgrasper"] > 0, SCENE[5].masks["leftgrasper"]) > 0.7


def test_labels_without_checksum_index_frame_directory_by_position(tmp_path):
    for number, frame in enumerate(SCENE[:3], 100):
        save_image(tmp_path / f"frames/{number}.bmp", frame.image)
    write_masks(tmp_path / "labels/frames/masks", 3, {"needle": SCENE[2].masks["needle"]})
    manifest = {"video": str(tmp_path / "frames"), "classes": ["needle"], "frames": 1}
    (tmp_path / "labels/frames/model_labels.json").write_text(json.dumps(manifest))
    (frame,) = read_training_frames(tmp_path / "labels")
    assert np.array_equal(frame.image(), SCENE[2].image)
    assert np.array_equal(frame.masks()["needle"], SCENE[2].masks["needle"])


@pytest.mark.parametrize(("max_gap", "expected"), [(np.inf, [(30, 120), (60, 150)]), (4, [(30, None), (60, None)])])
def test_sample_frames_counts_directory_images_by_position(tmp_path, max_gap, expected):
    for number in range(10, 70, 10):
        save_image(tmp_path / f"{number}.png", np.full((32, 32, 3), 100 + number, np.uint8))
    samples = sample_frames(Video(tmp_path), {}, lambda position: position % 3 == 0, gap=1, max_gap=max_gap)
    previous_intensities = [
        (sample.number, None if sample.previous_image is None else sample.previous_image.max()) for _, sample in samples
    ]
    assert previous_intensities == expected


def test_agreement_tolerates_small_motion_but_not_disappearance():
    thread = render_frame(1).masks["thread"]
    assert compute_agreement(thread, np.roll(thread, 5, 1)) > 0.95
    assert compute_agreement(thread, np.zeros_like(thread)) < 0.1
