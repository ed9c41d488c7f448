"""`surgseg context` and `fit-context` on a result use the metadata of the run that wrote it."""

import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
from factories import write_video
from hypothesis import example, given, settings
from hypothesis import strategies as st

import surgseg
from surgseg.cli import main
from surgseg.context import TASKS, ContextInferencer, KeypointTrack
from surgseg.context.labels import get_labelled_codes
from surgseg.data.synthetic import render_frame
from surgseg.inference.context_stage import add_context
from surgseg.inference.jobs.masks import StoredRun, fit_context_model
from surgseg.inference.jobs.videos import VideoRunner
from surgseg.inference.results import Result, read_summary, save_results
from surgseg.media.frames import DecodedFrame
from surgseg.media.images import write_mask
from surgseg.media.live import LiveVideo
from surgseg.media.roi import ROI, Region
from surgseg.ood import OODStatus

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
OOD_MESSAGE = OODStatus.OUT_OF_DISTRIBUTION.value
FRAMINGS = (
    "plain",
    "pillarbox",
    "letterbox appears",
    "anamorphic",
    "stereo",
    "half-width stereo",
    "fade-in",
    "unfamiliar start",
)
COMPARED_KEYS = ("frames", "seconds", "model", "unfamiliar", "warnings", "measures", "unknown", "objects", "motion")


def make_frame(number, time, height, framing):
    """Render the synthetic scene, from its first grasp on, as a recorder with this framing would store it."""
    image, width = render_frame(1 + time).image, height * 4 // 3
    if framing == "unfamiliar start" and time < 0.6:
        image = np.random.default_rng(0).integers(0, 255, image.shape, np.uint8)
    squeeze = {"anamorphic": 4 / 3, "half-width stereo": 2}.get(framing, 1)
    image = cv2.resize(image, (round(width / squeeze), height), interpolation=cv2.INTER_AREA)
    if framing.endswith("stereo"):
        image = np.hstack([image, np.roll(image, 5, axis=1)])
    elif framing == "pillarbox":
        image = np.pad(image, [(0, 0), (width // 6, width // 6), (0, 0)])
    elif framing == "letterbox appears" and time > 0.3:
        image[: height // 8] = image[-height // 8 :] = 0
    elif framing == "fade-in" and time < 0.4:
        image[:] = 0
    frame = DecodedFrame(number, time, image)
    frame.pixel_aspect = squeeze if framing == "anamorphic" else 1.0
    return frame


@cache
def get_pipeline(method, look_ahead):
    return surgseg.Pipeline("suturing", context=method, look_ahead=look_ahead)


def run_context(masks_path, output_directory, *options, task="suturing"):
    return main(["context", str(masks_path), "--task", task, "--out", str(output_directory), *map(str, options)])


def check_same_context(actual_directory, expected_directory):
    for name in ("context.txt", "context.csv", "events.csv", "objects.csv"):
        assert (actual_directory / name).read_text() == (expected_directory / name).read_text(), name
    actual, expected = read_summary(actual_directory), read_summary(expected_directory)
    for key in COMPARED_KEYS:
        assert actual.get(key) == expected.get(key), key


def add_example_per_framing(test):
    for index, framing in enumerate(FRAMINGS):
        options = {"framing": framing, "method": ("fitted", "rules")[index % 2], "use_coco": index % 3 == 0}
        test = example(fps=25, stride=4, jitter=0, height=360, look_ahead=2.0, **options)(test)
    return test


@settings(max_examples=6)
@add_example_per_framing
@given(
    fps=st.sampled_from([10, 24, 30000 / 1001, 50]),
    stride=st.integers(4, 9),
    jitter=st.sampled_from([0, 0.45]),
    height=st.sampled_from([240, 360, 486]),
    framing=st.sampled_from(FRAMINGS),
    method=st.sampled_from(["fitted", "rules"]),
    look_ahead=st.sampled_from([0.0, 2.0]),
    use_coco=st.booleans(),
)
def test_context_from_unedited_masks_equals_run(
    tmp_path_factory, fps, stride, jitter, height, framing, method, look_ahead, use_coco
):
    root, numbers = tmp_path_factory.mktemp("run"), range(1, 2 * round(fps), stride)
    frames = [make_frame(n, (n - 1 + jitter * stride * np.sin(n - 1)) / fps, height, framing) for n in numbers]
    save_results(get_pipeline(method, look_ahead).run(frames), root / "run", not use_coco, overlay=False, coco=use_coco)
    assert run_context(root / "run", root / "again", "--context", method, "--look-ahead", look_ahead) == 0
    check_same_context(root / "again", root / "run")
    assert framing != "unfamiliar start" or "unfamiliar" in read_summary(root / "again")


def generate_results(doubt="", method="fitted", keypoints=None):
    """Yield the ground-truth masks of a pillarboxed 5 fps video, with `doubt` from the sixth frame on."""
    roi, size = ROI(Region(0, 480, 100, 740)), (480, 840)
    results = []
    for index in range(10):
        scene = render_frame(1 + index / 5)
        masks = {name: roi.paste(mask, size) for name, mask in scene.masks.items()}
        image = np.pad(scene.image, [(0, 0), (100, 100), (0, 0)])
        results.append(Result(index + 1, index / 5, masks, None, image, "model", doubt if index >= 5 else "", roi))
    yield from add_context(results, ContextInferencer("suturing", method), 2.0, keypoints)


@pytest.fixture(scope="module")
def ood_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / "run"
    about = {"settings": {"check_scene": True}}
    save_results(generate_results(OOD_MESSAGE), directory, masks=True, overlay=False, coco=True, about=about)
    return directory


@pytest.mark.parametrize("subpath", [".", "masks", "coco", "coco/annotations/instances_default.json"])
def test_result_is_found_from_its_masks(ood_result, tmp_path, subpath):
    assert run_context(ood_result / subpath, tmp_path) == 0
    check_same_context(tmp_path, ood_result)
    assert surgseg.read_results(tmp_path).trials["status"] == ["unfamiliar scene"]


def test_result_option_links_exported_masks(ood_result, tmp_path):
    export = shutil.copytree(ood_result / "coco", tmp_path / "export")
    assert run_context(export, tmp_path / "linked", "--result", ood_result) == 0
    check_same_context(tmp_path / "linked", ood_result)
    assert run_context(export, tmp_path / "invalid", "--result", export) == 1


def test_options_override_timestamps_and_ood_status(ood_result, tmp_path):
    assert run_context(ood_result, tmp_path, "--fps", 3, "--no-scene-check") == 0
    trials = surgseg.read_results(tmp_path).trials
    assert (trials["seconds"], trials["status"]) == ([3], ["complete"])


def test_task_mismatch_is_resolved_by_detected_task(tmp_path):
    doubt = OODStatus.TASK_MISMATCH.value.format(detected_task="knot_tying", expected_task="suturing")
    save_results(generate_results(doubt), tmp_path, masks=True, overlay=False)
    assert {result.doubt for result in StoredRun(tmp_path, TASKS["suturing"])} == {"", doubt}
    assert {result.doubt for result in StoredRun(tmp_path, TASKS["knot_tying"])} == {""}


@pytest.mark.parametrize("keypoints", [None, KeypointTrack({}, {1: np.array([[300.0, 200], [360, 200]])})])
def test_rules_use_detected_marks_unless_marks_are_given(ood_result, keypoints):
    run = StoredRun(ood_result, TASKS["suturing"], check_scene=False)
    actual = [result.context for result in run.infer_context(ContextInferencer("suturing", "rules"), keypoints)]
    assert actual == [result.context for result in generate_results(method="rules", keypoints=keypoints)]
    assert actual[-1].names["needle"] != "unknown"


def test_incomplete_result_gives_incomplete_context(tmp_path, capsys):
    def generate_and_fail():
        yield from generate_results()
        raise OSError("The disk is full")

    with suppress(OSError):
        save_results(generate_and_fail(), tmp_path / "run", masks=True, overlay=False, about={"dropped": 3})
    assert run_context(tmp_path / "run", tmp_path / "again") == 1
    assert "The disk is full" in capsys.readouterr().err
    summary = read_summary(tmp_path / "again")
    assert (summary["complete"], summary["frames"], summary["dropped"]) == (False, 10, 3)


def test_resized_masks_of_cropped_run_are_rejected(ood_result, tmp_path, capsys):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    for path in directory.glob("masks/*/frame_0001.png"):
        write_mask(path, np.zeros((240, 420), bool))
    assert run_context(directory, tmp_path / "again") == 1
    assert "420x240, but the run" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, "{}", '{"times": {"1": 0'])
def test_missing_or_damaged_metadata_is_named(ood_result, tmp_path, capsys, content):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    (directory / "frames.json").unlink()
    if content:
        (directory / "frames.json").write_text(content)
    assert run_context(directory, tmp_path / "again") == 1
    assert "frames.json" in capsys.readouterr().err


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_timestamps_of_earlier_release_are_recovered_from_tables(tmp_path, release):
    shutil.unpack_archive(FORMATS_DIRECTORY / f"{release}.zip", tmp_path)
    times = [result.time for result in StoredRun(tmp_path / "batch/clip", TASKS["suturing"])]
    assert times == pytest.approx([index / 2 for index in range(18)], abs=0.001)


def remove_from_summary(directory, *names):
    summary = read_summary(directory)
    summary["files"] = [name for name in summary["files"] if name not in names]
    (directory / "summary.json").write_text(json.dumps(summary))


def test_timestamps_of_earlier_release_are_recovered_from_overlay(tmp_path):
    save_results((result._replace(context=None) for result in generate_results()), tmp_path, masks=True)
    remove_from_summary(tmp_path, "frames.json", "objects.csv")
    times = [result.time for result in StoredRun(tmp_path, TASKS["suturing"])]
    assert times == pytest.approx([index / 5 for index in range(10)])


def test_ood_intervals_of_earlier_release_are_recovered(ood_result, tmp_path):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    remove_from_summary(directory, "frames.json")
    assert [result.doubt for result in StoredRun(directory, TASKS["suturing"])] == [""] * 5 + [OOD_MESSAGE] * 5


@pytest.mark.parametrize("content", [None, '{"surgseg_format_version": 1, "fra'])
def test_result_with_unreadable_summary_requires_frame_rate(ood_result, tmp_path, capsys, content):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    (directory / "summary.json").unlink()
    if content:
        (directory / "summary.json").write_text(content)
    assert run_context(directory / "masks", tmp_path / "again") == 1
    assert "summary.json is missing or damaged" in capsys.readouterr().err
    assert run_context(directory, tmp_path / "again", "--fps", 5) == 0


def test_result_without_masks_names_masks_option(tmp_path, capsys):
    save_results(generate_results(), tmp_path / "run", overlay=False)
    assert run_context(tmp_path / "run", tmp_path / "again") == 1
    assert "--masks" in capsys.readouterr().err


def test_result_with_lost_masks_gives_incomplete_context(ood_result, tmp_path, capsys):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    for path in directory.glob("masks/*/frame_000[45].png"):
        path.unlink()
    assert run_context(directory, tmp_path / "again") == 1
    assert "8 of its 10 frames" in capsys.readouterr().err
    assert surgseg.read_results(tmp_path / "again").trials["status"] == ["incomplete"]


def test_unrelated_image_in_mask_directory_is_ignored(ood_result, tmp_path):
    directory = shutil.copytree(ood_result, tmp_path / "run")
    shutil.rmtree(directory / "coco")
    write_mask(directory / "masks/overview.png", np.zeros((4, 4), bool))
    assert run_context(directory, tmp_path / "again") == 0
    check_same_context(tmp_path / "again", directory)


def test_empty_frames_of_run_survive_cvat_export(tmp_path):
    results = [result._replace(time=result.frame - 1.0, context=None) for result in generate_results()]
    for result in results[3:8]:
        for mask in result.masks.values():
            mask[:] = False
    save_results(add_context(results, ContextInferencer("suturing"), 2.0), tmp_path / "run", overlay=False, coco=True)
    document = json.loads((tmp_path / "run/coco/annotations/instances_default.json").read_text())
    export = tmp_path / "export.json"
    export.write_text(json.dumps(document | {"info": {"contributor": ""}}))
    assert run_context(export, tmp_path / "again", "--result", tmp_path / "run") == 0
    check_same_context(tmp_path / "again", tmp_path / "run")


def test_task_mismatch_does_not_apply_to_custom_task(tmp_path):
    message = OODStatus.TASK_MISMATCH.value.format(detected_task="knot_tying", expected_task="suturing")
    save_results(generate_results(message), tmp_path, masks=True, overlay=False)
    task = surgseg.context.Task("own", ("thread",), {"phase": {0: "start", 1: "end"}})
    assert {result.doubt for result in StoredRun(tmp_path, task)} == {""}


@pytest.fixture
def measure_trials(tmp_path, monkeypatch):
    """Return a function that gives the trials which `fit_context_model` would fit to, with labels in `tmp_path`."""
    monkeypatch.setattr("surgseg.inference.jobs.masks.fit_context", lambda task, trials: trials)
    (tmp_path / "run.txt").write_text("1 0 0 0 0 0\n10 0 0 2 0 0")
    return lambda *paths, **options: fit_context_model(TASKS["suturing"], paths, tmp_path, **options)


def test_fit_context_uses_frame_rate_and_roi_of_result(ood_result, tmp_path, measure_trials):
    (actual,) = measure_trials(ood_result, check_scene=False)
    masks = [(index + 1, render_frame(1 + index / 5).masks) for index in range(10)]
    labels = surgseg.context.read_labels(tmp_path / "run.txt")
    expected = surgseg.context.measure_trial("suturing", masks, labels, fps=5)
    np.testing.assert_equal(actual._asdict(), expected._asdict())


def test_fit_context_uses_variable_timestamps_of_result(tmp_path, measure_trials):
    times = [index / 6 for index in (0, 1, 2, 3, 4, 5, 6, 7, 8, 18)]
    results = (result._replace(time=time) for result, time in zip(generate_results(), times, strict=True))
    save_results(results, tmp_path / "run", masks=True, overlay=False)
    (tmp_path / "run.txt").write_text("time_s S1 S2 S3 S4 S5\n0 0 0 0 0 0\n1 0 0 2 0 0\n3 0 0 0 0 0")
    (trial,) = measure_trials(tmp_path / "run")
    assert trial.frames.tolist() == [*range(1, 10), *[10] * 10]
    assert trial.labels[:, 0].tolist() == [1, 7, 10]


def test_fit_context_ignores_labels_of_ood_frames(ood_result, tmp_path, measure_trials):
    (tmp_path / "gestures").mkdir()
    (tmp_path / "gestures/run.txt").write_text("1 3 G1\n4 8 G2\n9 10 G3")
    (trial,) = measure_trials(ood_result, gestures_directory=tmp_path / "gestures")
    assert get_labelled_codes(trial.labels, np.arange(1, 11))[:, 0].tolist() == [0] * 5 + [-1] * 5
    assert trial.gestures == [(1, 3, "G1"), (4, 5, "G2")]


def test_fit_context_rejects_trial_that_is_entirely_ood(tmp_path, measure_trials):
    results = (result._replace(doubt=OOD_MESSAGE) for result in generate_results())
    save_results(results, tmp_path / "run", masks=True, overlay=False)
    with pytest.raises(ValueError, match="--no-scene-check"):
        measure_trials(tmp_path / "run")


def test_fit_context_holds_out_masks_of_one_result_together(ood_result, measure_trials):
    trials = measure_trials(ood_result / "masks", ood_result / "coco/annotations/instances_default.json")
    assert [trial.group for trial in trials] == ["run", "run"]


def test_run_converts_label_times_with_variable_timestamps(tmp_path):
    images = [render_frame(1 + index / 10).image for index in range(6)]
    video = write_video(tmp_path / "clip.mkv", images, times=[0, 0.1, 0.2, 0.3, 0.4, 2.0])
    (tmp_path / "times.txt").write_text("time_s S1 S2 S3 S4 S5\n0 0 0 0 0 0\n0.3 0 0 2 0 0\n2 0 0 2 0 0")
    (tmp_path / "frames.txt").write_text("1 0 0 0 0 0\n4 0 0 2 0 0\n6 0 0 2 0 0")
    for name in ("times", "frames"):
        options = ["--task", "suturing", "--no-overlay", "--labels", tmp_path / f"{name}.txt", "--out", tmp_path / name]
        assert main(["run", str(video), *map(str, options)]) == 0
    assert read_summary(tmp_path / "times")["agreement"] == read_summary(tmp_path / "frames")["agreement"]


def test_summary_of_live_run_records_zero_look_ahead(tmp_path, monkeypatch):
    class OneFrameStream(LiveVideo):
        def __iter__(self):
            yield DecodedFrame(1, 0, render_frame(1).image)

    monkeypatch.setattr("surgseg.inference.jobs.videos.open_video", lambda source, fps: OneFrameStream(source))
    summary = VideoRunner(get_pipeline("fitted", 2.0), overlay=False).run(0, tmp_path)
    assert summary["settings"]["look_ahead"] == 0
