import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import yaml
from factories import compute_iou, read_files, save_image
from recordings import write_recording

from surgseg.cli import main
from surgseg.context import ContextModel, read_labels
from surgseg.data.synthetic import render_frame
from surgseg.inference.results import read_results, read_summary
from surgseg.inference.results.measures import read_trial_table
from surgseg.media.images import read_image, read_mask
from surgseg.media.mask_folder import write_masks


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def read_statuses(directory):
    """Return each trial's status, after checking that trials.csv and read_results agree."""
    tables = read_trial_table(directory / "trials.csv"), read_results(directory).trials
    stored, actual = (dict(zip(table["trial"], table["status"], strict=True)) for table in tables)
    assert stored == actual
    return actual


@pytest.fixture(scope="module")
def result_directory(jigsaws, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results") / "Suturing_S04_T01"
    video = jigsaws / "Suturing/video/Suturing_D001_capture1.avi"
    assert run_cli("run", video, "--task", "Suturing", "--out", directory, "--masks", "--coco") == 0
    return directory


def test_run_writes_context_and_masks_for_every_frame(result_directory):
    assert read_labels(result_directory / "context.txt")[:, 0].tolist() == list(range(1, 13))
    assert len(read_files(result_directory / "masks")) == 4 * 12
    assert (result_directory / "masks/needle/frame_0012.png").exists()


@pytest.mark.parametrize("masks", ["masks", "coco", "coco/annotations/instances_default.json"])
def test_context_command_reproduces_run(result_directory, tmp_path, masks):
    assert run_cli("context", result_directory / masks, "--task", "suturing", "--out", tmp_path) == 0
    assert (tmp_path / "context.csv").read_text() == (result_directory / "context.csv").read_text()


def test_context_command_keeps_its_input(result_directory):
    assert run_cli("context", result_directory, "--task", "suturing", "--out", result_directory, "--overwrite") == 1
    assert (result_directory / "masks").is_dir()


def test_evaluate_stored_results_matches_model(result_directory, jigsaws, capsys):
    assert run_cli("evaluate", jigsaws, "--results", result_directory.parent) == 0
    stored_lines = capsys.readouterr().out.splitlines()
    assert run_cli("evaluate", jigsaws) == 0
    assert len(stored_lines) > 10
    assert set(stored_lines) < set(capsys.readouterr().out.splitlines())


def test_fit_context_with_task_file(result_directory, tmp_path):
    task = tmp_path / "task.yaml"
    task.write_text(yaml.safe_dump({"name": "own", "objects": ["needle"], "states": {"phase": {0: "a", 1: "b"}}}))
    trials = [shutil.copytree(result_directory, tmp_path / name) for name in "ab"]
    for trial in trials:
        trial.with_suffix(".txt").write_text("1 0\n6 1\n12 1")
    model = tmp_path / "models/own.npz"
    assert run_cli("fit-context", *trials, "--task", task, "--labels", tmp_path, "--out", model) == 0
    assert ContextModel.load(model).task.name == "own"
    assert run_cli("context", trials[0], "--task", task, "--context", model, "--out", tmp_path / "out") == 0
    assert read_labels(tmp_path / "out/context.txt", states=1).shape == (12, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.avi"], "missing.avi does not exist"),
        ([__file__], "test_commands.py"),
        (["CLIP", "--task", "sewing"], "choose from suturing"),
        (["CLIP", "--model", "stcn_light"], "stcn_lite.jigsaws"),
        (["CLIP", "--task", "suturing", "--labels", "missing.txt"], "missing.txt"),
        (["CLIP", "--task", "suturing", "--jaws", "a.json"], "--context rules"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(clip, tmp_path, capsys, arguments, message):
    arguments = [clip if argument == "CLIP" else argument for argument in arguments]
    assert run_cli("run", *arguments, "--out", tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "CLIP"],
        ["run", "CLIP", "missing.avi"],
        ["label", "missing.avi"],
        ["context", "missing", "--task", "suturing"],
        ["fit-context", "missing", "--task", "suturing", "--labels", "missing"],
        ["export", "--model", "missing"],
        ["demo"],
    ],
)
def test_output_directory_is_validated_first(clip, capsys, arguments):
    assert run_cli(*(clip if argument == "CLIP" else argument for argument in arguments), "--out", clip / "out") == 1
    assert "clip.mp4 is not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(("error", "exit_status"), [(KeyError("lost"), 1), (SystemExit(143), 143)])
def test_traceback_is_printed_only_on_request(monkeypatch, capsys, error, exit_status):
    def raise_error(command, arguments):
        assert arguments == ["--config", "a.yaml"]
        raise error

    monkeypatch.setattr("surgseg.training.run_recipe", raise_error)
    assert run_cli("fit", "--config", "a.yaml") == exit_status
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert run_cli("fit", "--traceback", "--config", "a.yaml") == exit_status
    assert ", in raise_error" in capsys.readouterr().err


def test_help_imports_no_numerical_library():
    script = "import sys, surgseg.cli as c; c.build_parser().format_help(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_batch_continues_after_bad_video_and_resumes(clip, tmp_path, capsys):
    bad_video, output_directory = tmp_path / "bad.mp4", tmp_path / "out"
    bad_video.write_bytes(b"nothing")
    command = ["run", bad_video, clip, "--out", output_directory, "--every", 15, "--backend", "torch"]
    assert run_cli(*command) == 1
    assert "bad.mp4" in capsys.readouterr().err
    assert read_statuses(output_directory) == {"clip": "complete", "bad": "failed"}
    modification_time = (output_directory / "clip/summary.json").stat().st_mtime_ns

    shutil.copy(clip, bad_video)
    assert run_cli(*command) == 0
    assert read_summary(output_directory / "bad")["frames"] == 2
    assert read_statuses(output_directory) == {"clip": "complete", "bad": "complete"}

    assert run_cli(*command, "--masks") == 1  # other settings
    assert (output_directory / "clip/summary.json").stat().st_mtime_ns == modification_time
    assert read_statuses(output_directory) == {"clip": "outdated", "bad": "outdated"}

    write_recording(bad_video, 2)  # other content under the same name
    assert run_cli(*command) == 1
    assert "not of the current content" in capsys.readouterr().err.splitlines()[-1]
    assert read_statuses(output_directory) == {"clip": "complete", "bad": "outdated"}


def test_batch_without_any_result_writes_study(tmp_path):
    assert run_cli("run", "a.mp4", "b.mp4", "--out", tmp_path, "--backend=torch") == 1
    assert read_statuses(tmp_path) == {"a": "failed", "b": "failed"}


def test_output_is_escaped_for_legacy_code_page(result_directory, tmp_path, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    assert run_cli("context", result_directory, "--task", "suturing", "--out", tmp_path / "Łé") == 0
    assert "\\u0141é: 12 frames" in stdout.buffer.getvalue().decode("cp1252")


def test_batch_detects_retrained_model(clip, zoo_model, tmp_path, capsys):
    model, clip_copy = zoo_model.copy_for_inference(), shutil.copy(clip, tmp_path / "copy.mp4")
    command = ["run", clip, clip_copy, "--model", tmp_path / "own", "--out", tmp_path, "--every=15", "--backend=torch"]
    model.save_pretrained(tmp_path / "own")
    assert run_cli(*command) == run_cli(*command) == 0
    model.net.head.bias.data += 1
    model.save_pretrained(tmp_path / "own", overwrite=True)
    assert run_cli(*command) == 1
    assert "already holds a result" in capsys.readouterr().err


def test_batch_is_sharded_over_two_processes_from_zip_launcher(clip, tmp_path):
    # pip's launcher on Windows is an executable with an appended zip archive.
    with zipfile.ZipFile(tmp_path / "surgseg.exe", "w") as launcher:
        launcher.writestr("__main__.py", "import sys\nfrom surgseg.cli import main\nsys.exit(main())")
    videos = [*(shutil.copy(clip, tmp_path / f"{name}.mp4") for name in "abc"), "missing.mp4"]
    options = ["--out", tmp_path / "out", "--every=15", "--backend=torch", "--devices=2"]
    assert subprocess.run([sys.executable, tmp_path / "surgseg.exe", "run", *videos, *options]).returncode == 1
    assert [read_summary(tmp_path / "out" / name)["frames"] for name in "abc"] == [2, 2, 2]
    assert "missing.mp4 does not exist" in read_trial_table(tmp_path / "out/trials.csv")["problem"][-1]  # from rank 1


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["list"], "context/suturing"), (["show", "stcn*"], "sha256"), (["verify"], "in order")]
)
def test_zoo_actions(capsys, arguments, expected):
    assert run_cli("zoo", *arguments) == 0
    assert expected in capsys.readouterr().out


def test_zoo_verify_reproduces_card_scores(real_data, capsys):
    assert run_cli("zoo", "verify", "deeplabv3plus.instruments", "--data", real_data) == 0
    assert "scores are in order" in capsys.readouterr().out


def test_export_matches_torch_in_onnx_runtime(tmp_path):
    import onnxruntime
    import torch

    from surgseg import create_model

    assert run_cli("export", "--model", "deeplabv3plus.instruments", "--out", tmp_path, "--size", "320x256") == 0
    metadata = json.loads((tmp_path / "model.json").read_text())
    frame = np.random.default_rng(0).integers(0, 255, (1, metadata["height"], metadata["width"], 3), np.uint8)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "scores.onnx").run(None, {"frame": frame})
    expected = create_model("deeplabv3plus.instruments").eval()(torch.from_numpy(frame).permute(0, 3, 1, 2))
    assert np.allclose(scores, expected.detach(), atol=1e-2)


def test_bench_reports_configurations_stages_and_windows(capsys):
    assert run_cli("bench", "--size=64x64", "--objects=1", "--frames=5", "--backend=torch") == 0
    report = capsys.readouterr().out
    for row in ("| the paper's configuration |", "| encode the frame |", "| 5 | 167 |"):
        assert row in report


def test_run_and_label_track_only_prompted_objects(clip, tmp_path):
    write_masks(tmp_path / "prompts", 1, {"tool": render_frame(0).masks["rightgrasper"]})
    options = ["--prompts", tmp_path / "prompts", "--every=3"]
    assert run_cli("run", clip, *options, "--out", tmp_path / "out", "--backend=torch") == 0
    assert [path.name for path in (tmp_path / "out/masks").iterdir()] == ["tool"]
    assert (
        compute_iou(read_mask(tmp_path / "out/masks/tool/frame_0004.png"), render_frame(0.1).masks["rightgrasper"])
        > 0.5
    )
    assert run_cli("label", clip, *options, "--out", tmp_path / "labels") == 0
    assert [path.name for path in (tmp_path / "labels/clip/masks").iterdir()] == ["tool"]


@pytest.mark.parametrize("command", ["run", "label"])
def test_prompts_require_single_video(clip, tmp_path, capsys, command):
    assert run_cli(command, clip, "other.mp4", "--prompts", tmp_path, "--out", tmp_path / "out") == 1
    assert "exactly one video" in capsys.readouterr().err


def test_coco_export_erases_right_eye(tmp_path):
    left_eye = render_frame(2).image
    save_image(tmp_path / "frames/1.png", np.hstack([left_eye, np.roll(left_eye, 12, 1)]))
    assert run_cli("run", tmp_path / "frames", "--coco", "--out", tmp_path / "out", "--backend=torch") == 0
    exported = read_image(tmp_path / "out/coco/images/default/frame_000000.jpg")
    assert exported[:, 648:].max() == 0
    assert np.abs(exported[:, :640] - left_eye.astype(int)).mean() < 5
