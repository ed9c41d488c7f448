"""Opens the files that each release stored. `formats/store.py` made the archives, which are never regenerated."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from factories import compute_iou, make_scene, read_files

import surgseg
from surgseg.context import TASKS, ContextInferencer, read_labels
from surgseg.data.model_labels import read_model_labels
from surgseg.data.synthetic import render_frame
from surgseg.inference.results import Result, read_summary, save_results, write_study
from surgseg.inference.results.measures import read_trial_table
from surgseg.media.images import read_image, read_mask
from surgseg.media.video import Video

VERSION_1 = Path(__file__).parent / "formats/1"
COMMITS = {"0.1.0": "d6229a2", "0.2.0": "aae0173", "0.3.0": "192638e"}
OBJECTS = list(TASKS["suturing"].objects)

IMAGE = make_scene(0)[0]
BATCH = torch.from_numpy(IMAGE).permute(2, 0, 1)[None]


def test_version_1_checkpoint_reproduces_scores():
    scores = surgseg.create_model(VERSION_1 / "model.ckpt")(BATCH).detach()
    assert np.allclose(scores[..., ::4, ::4], np.load(VERSION_1 / "scores.npz")["model.ckpt"], atol=1e-3)


def test_version_1_memory_network_reproduces_single_frame_scores():
    half_size_scores = torch.from_numpy(np.load(VERSION_1 / "still_scores.npy"))
    expected = torch.nn.functional.interpolate(half_size_scores, IMAGE.shape[:2], mode="bilinear")
    assert torch.allclose(surgseg.create_model(VERSION_1 / "model")(BATCH), expected, atol=1e-3)


def test_version_1_memory_network_reproduces_scores_from_references():
    engine = surgseg.Tracker(surgseg.create_model(VERSION_1 / "model"), backend="torch").engine
    key, _, *features = engine.run("encode", IMAGE[None])
    references = engine.spec.references
    (logits,) = engine.run("segment", key, references["keys"], references["values"], np.array([[0, 1]]), *features)
    assert np.allclose(logits[..., ::4, ::4], np.load(VERSION_1 / "scores.npz")["model"], atol=1e-3)


def test_version_1_result_opens():
    assert read_summary(VERSION_1 / "result")["measures"]["events"]["grasp"] == 2
    assert read_labels(VERSION_1 / "result/context.txt").shape == (4, 6)


def test_newer_result_version_raises(tmp_path):
    summary = shutil.copytree(VERSION_1 / "result", tmp_path / "result") / "summary.json"
    summary.write_text(summary.read_text().replace('format_version": 1', 'format_version": 2'))
    with pytest.raises(ValueError, match="upgrade"):
        read_summary(summary.parent)


@pytest.fixture(scope="module", params=COMMITS)
def release_directory(request, tmp_path_factory):
    """The extracted archive of one release, in a directory named after its version."""
    directory = tmp_path_factory.mktemp("release_directory") / request.param
    shutil.unpack_archive(VERSION_1.with_name(f"{request.param}.zip"), directory)
    return directory


@pytest.mark.parametrize("name", ["result", "batch/clip", "batch/frames", "from_masks"])
def test_released_result_opens_whole(release_directory, name):
    directory = release_directory / name
    results, summary = surgseg.read_results(directory), json.loads((directory / "summary.json").read_text())
    assert results.summaries == {directory.name: summary}
    assert results.trials["seconds"] == [summary["measures"]["seconds"]]
    assert len(results.events["kind"]) == sum((summary["measures"]["events"] or {}).values())
    assert len(results.context["frame"]) == len((directory / "context.csv").read_text().splitlines()) - 1

    codes = {frame: row for frame, *row in read_labels(directory / "context.txt").tolist()}
    assert len(codes) == summary["frames"]
    task = TASKS["suturing"]
    for column, state in enumerate(task.states):
        assert results.context[state] == [task.code_name(state, codes[n][column]) for n in results.context["frame"]]
        assert all(results.context[f"{state}_reason"])


def test_released_overlay_and_agreement_open(release_directory):
    trials = surgseg.read_results(release_directory / "result").trials
    assert trials["agreement_paper"] == [read_summary(release_directory / "result")["agreement"]["paper"]]
    assert [frame.time for frame in Video(release_directory / "result/overlay.mp4")] == [step / 2 for step in range(18)]


@pytest.mark.parametrize("name", ["batch", "without_task"])
def test_released_masks_open(release_directory, name):
    results = surgseg.read_results(release_directory / name)
    assert len(results.masks["mask"]) == len(list((release_directory / name).rglob("*.png"))) >= 10
    for trial, frame, class_name, mask in zip(*results.masks.values(), strict=True):
        path = results.folders[trial] / f"masks/{class_name}/frame_{frame:04d}.png"
        assert np.array_equal(mask.read(), read_image(path)[..., 0] > 0)


def test_released_batch_converts_to_study(release_directory, tmp_path):
    batch = shutil.copytree(release_directory / "batch", tmp_path / "batch")
    before = read_files(batch)
    table = read_trial_table(write_study(batch)[0])
    assert (table["trial"], table["frames"]) == (["clip", "frames"], [18, 2])
    assert table["grasp_count"][0] == read_summary(batch / "clip")["measures"]["events"]["grasp"]
    assert {path: content for path, content in before.items() if len(Path(path).parts) > 1}.items() < read_files(
        batch
    ).items()


@pytest.mark.parametrize("release_directory", ["0.1.0", "0.2.0"], indirect=True)
def test_overwrite_keeps_result_without_checksums(release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "batch/clip", tmp_path / "clip")
    save_results([Result(1, 0, {}, None)], directory, overwrite=True)
    assert read_files(directory / "replaced") == read_files(release_directory / "batch/clip")


@pytest.mark.parametrize("name", ["clip", "frames"])
def test_released_pseudo_labels_match_their_frames(release_directory, name):
    directory = release_directory / "model_labels" / name
    metadata = json.loads((directory / "model_labels.json").read_text())
    video = release_directory / Path(metadata["video"]).name  # the archive was made in another directory
    (directory / "model_labels.json").write_text(json.dumps(metadata | {"video": str(video)}))
    images = {frame.number: frame.image for frame in Video(video)}
    if release_directory.name < "0.3.0":  # these releases numbered a directory's frames from 1
        images = dict(enumerate(images.values(), 1))

    (sequence,) = read_model_labels(directory.parent, OBJECTS, name.__eq__)
    paths = sorted(directory.glob("masks/needle/*.png"))
    assert len(sequence.frames) == len(paths) == metadata["frames"] > 0
    for frame, path in zip(sequence.frames, paths, strict=True):
        differences = {
            number: np.abs(frame.image().astype(np.int16) - image).mean() for number, image in images.items()
        }
        assert differences[int(path.stem[-4:])] == pytest.approx(min(differences.values()), abs=0.02)
        for class_name in OBJECTS:
            assert np.array_equal(
                frame.masks()[class_name] == 1, read_mask(directory / "masks" / class_name / path.name)
            )


@pytest.mark.parametrize("release_directory", ["0.3.0"], indirect=True)
@pytest.mark.parametrize("name", ["model.ckpt", "model", "adapted"])
def test_released_model_reproduces_scores(release_directory, name):
    images = torch.from_numpy(np.load(release_directory / "model_input.npz")["images"])
    scores = surgseg.create_model(release_directory / name).predict(images)
    assert np.allclose(scores[..., ::8, ::8], np.load(release_directory / "model_scores.npz")[name], atol=1e-3)


@pytest.mark.parametrize("release_directory", ["0.3.0"], indirect=True)
def test_released_adaptation_gains_round(release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "adapted", tmp_path / "adapted")
    record_path = directory / "round-1/round.json"
    record = json.loads(record_path.read_text())
    record["videos"]["clip"]["path"] = str(release_directory / "clip.mp4")  # the archive was made in another directory
    record_path.write_text(json.dumps(record))
    first_round = read_files(directory / "round-1")

    surgseg.adapt(release_directory / "clip.mp4", {}, out=directory, steps=2, tracker=None)
    assert surgseg.create_model(directory / "round-2").classes == ["leftgrasper", "rightgrasper"]
    assert read_files(directory / "round-1") == first_round


@pytest.fixture(scope="module")
def released_zoo(release_directory):
    """The release's zoo, from git."""
    command = ["git", "archive", COMMITS[release_directory.name], "zoo"]
    archive = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip("The release is not in this copy's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in files:
            if member.isfile():
                (release_directory / member.name).parent.mkdir(parents=True, exist_ok=True)
                (release_directory / member.name).write_bytes(files.extractfile(member).read())
    return release_directory / "zoo"


def test_released_weights_reproduce_masks(release_directory, released_zoo):
    with np.load(release_directory / "zoo_masks.npz") as expected:
        assert len(expected) >= 4
        for name, masks in expected.items():
            actual = np.stack(list(surgseg.create_model(released_zoo / name).segment(render_frame(2.0).image).values()))
            # Since 0.2.0, stcn_lite segments a still without its memory.
            used_memory = (release_directory.name, name) == ("0.1.0", "stcn_lite.jigsaws")
            assert compute_iou(actual, masks) > (0.93 if used_memory else 0.99), name


def test_released_context_models_reproduce_states(release_directory, released_zoo):
    masks = [render_frame(step / 6).masks | {"ring": np.zeros((480, 640), bool)} for step in range(30)]
    for task, expected in json.loads((release_directory / "zoo_codes.json").read_text()).items():
        inferencer = ContextInferencer(task, released_zoo / "context" / task / "model.npz", fps=6)
        assert [list(inferencer.step(frame).codes) for frame in masks] == expected, task
