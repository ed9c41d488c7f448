import csv
import errno
import os
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from factories import make_scene, read_files, save_image
from fake_results import read_page_data
from recordings import write_recording, zero_byte_range

from surgseg.context import TASKS, Context, Task
from surgseg.context.tasks import Reading
from surgseg.inference.results import Result, read_results, read_summary, save_results, write_study
from surgseg.media.video import BrokenVideoError, Video
from surgseg.ood import OODStatus

IMAGE, LABEL_MAP = make_scene(0)
ERRORS = [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left"), RuntimeError("a bug"), BrokenVideoError("cut")]


def generate_results(count=4, error=None, task=TASKS["suturing"]):
    for index in range(count):
        readings = dict.fromkeys(task.states, Reading(2 * (index // 2 % 2), f"close {index}", 0.9))
        yield Result(index + 1, float(index), {"needle": LABEL_MAP == 1}, Context(task, readings), IMAGE)
    if error:
        raise error


def test_save_writes_all_files(tmp_path):
    summary = save_results(generate_results(), tmp_path, masks=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(summary["files"])
    assert len(summary["files"]) == 9
    assert (tmp_path / "context.txt").read_text().splitlines()[1:3] == ["2 0 0 0 0 0", "3 2 2 2 2 2"]
    assert "3,2.000,grasp,left,needle" in (tmp_path / "events.csv").read_text()
    assert [frame.time for frame in Video(tmp_path / "overlay.mp4")] == [0, 1, 2, 3]
    assert read_summary(tmp_path) == summary
    assert summary["complete"]


def test_existing_result_requires_overwrite(tmp_path):
    save_results(generate_results(), tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        save_results(generate_results(2), tmp_path)


def test_overwrite_removes_all_previous_artifacts(tmp_path):
    save_results(generate_results(), tmp_path, masks=True)
    (tmp_path / "notes.txt").write_text("mine")
    save_results(generate_results(2), tmp_path, overwrite=True)
    assert not (tmp_path / "masks").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_overwrite_rejects_unrelated_mask_directory(tmp_path):
    (tmp_path / "masks").mkdir()
    with pytest.raises(FileExistsError, match="not from an earlier run"):
        save_results(generate_results(), tmp_path, overwrite=True)


def test_overwrite_keeps_unrelated_files_among_masks(tmp_path):
    save_results(generate_results(), tmp_path, masks=True)
    unrelated_mask = save_image(tmp_path / "masks/gauze/frame_0001.png", IMAGE)
    (tmp_path / "masks/needle/notes.txt").write_text("mine")
    save_results(generate_results(2), tmp_path, masks=True, overwrite=True)
    assert unrelated_mask.exists()
    assert sorted(read_files(tmp_path / "masks/needle")) == ["frame_0001.png", "frame_0002.png", "notes.txt"]
    with pytest.raises(FileExistsError, match="gauze is not from an earlier run"):
        save_results([Result(1, 0, {"gauze": LABEL_MAP == 1}, None)], tmp_path, masks=True, overwrite=True)


def test_overwrite_reuses_mask_directory_with_hidden_file(tmp_path):
    save_results(generate_results(), tmp_path, masks=True)
    (tmp_path / "masks/needle/.DS_Store").write_bytes(b"0")
    save_results(generate_results(), tmp_path, overwrite=True)
    save_results(generate_results(1), tmp_path, overwrite=True, masks=True)
    assert sorted(read_files(tmp_path / "masks/needle")) == [".DS_Store", "frame_0001.png"]


@pytest.mark.parametrize("name", ["context.txt", "masks/needle/frame_0002.png", "coco/images/default/frame_000000.jpg"])
def test_overwrite_rejects_edited_result(tmp_path, name):
    save_results(generate_results(), tmp_path, masks=True, coco=True)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + b"\n")
    expected_files = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="has changed"):
        save_results(generate_results(), tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected_files


@pytest.mark.parametrize("name", ["overlay.mp4", "masks", "masks/needle", "."])
def test_overwrite_rejects_input(tmp_path, name):
    save_results(generate_results(), tmp_path, masks=True)
    with pytest.raises(FileExistsError, match="is an input"):
        save_results(generate_results(), tmp_path, overwrite=True, inputs=[tmp_path / name])


def test_overwrite_rejects_empty_source(tmp_path):
    save_results(generate_results(), tmp_path)
    expected_files = read_files(tmp_path)
    with pytest.raises(ValueError, match="no frames"):
        save_results([], tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected_files


def test_edit_during_run_keeps_both_results(tmp_path):
    def generate_and_edit():
        yield from generate_results(2)
        (tmp_path / "context.txt").write_text("mine")

    save_results(generate_results(), tmp_path)
    with pytest.raises(FileExistsError, match="has changed"):
        save_results(generate_and_edit(), tmp_path, overwrite=True)
    assert (tmp_path / "context.txt").read_text() == "mine"
    assert read_summary(tmp_path / "new")["frames"] == 2


@pytest.fixture
def lock_file(monkeypatch):
    """Emulate Windows, which cannot rename or delete a file that a spreadsheet has open."""

    def lock(locked_path):
        def guard(function):
            def guarded(*paths, **options):
                if locked_path in map(Path, paths):
                    raise PermissionError(errno.EACCES, "The file is in use", str(locked_path))
                return function(*paths, **options)

            return guarded

        for name in ("rename", "replace", "unlink"):
            monkeypatch.setattr(os, name, guard(getattr(os, name)))

    return lock


@pytest.mark.parametrize("name", ["context.csv", "masks/needle/frame_0003.png", "summary.json"])
def test_overwrite_of_open_file_keeps_both_results(tmp_path, lock_file, name):
    save_results(generate_results(), tmp_path, masks=True)
    previous_files = read_files(tmp_path)
    lock_file(tmp_path / name)
    with pytest.raises(PermissionError, match=f"Cannot replace .*{name}"):
        save_results(generate_results(2), tmp_path, masks=True, overwrite=True)
    assert {name: data for name, data in read_files(tmp_path).items() if not name.startswith("new/")} == previous_files
    assert read_summary(tmp_path / "new")["frames"] == 2
    assert len(read_files(tmp_path / "new/masks")) == 2


def test_study_is_renamed_if_table_is_open(tmp_path, lock_file):
    save_results(generate_results(), tmp_path / "trial")
    table_path, index_path = write_study(tmp_path)
    lock_file(table_path)
    assert write_study(tmp_path) == (tmp_path / "trials-2.csv", index_path)


def test_staging_directory_has_default_permissions(tmp_path):
    # On Windows, files keep the ACL of the directory that they were created in.
    def generate_and_check():
        (staging_directory,) = tmp_path.glob("out/.*.partial")
        assert staging_directory.stat().st_mode == (tmp_path / "out").stat().st_mode
        yield from generate_results(1)

    save_results(generate_and_check(), tmp_path / "out")


def test_concurrent_runs_keep_both_results(tmp_path):
    def generate_and_run_another():
        yield from generate_results(2)
        save_results(generate_results(3), tmp_path)

    with pytest.raises(FileExistsError, match="already holds a result"):
        save_results(generate_and_run_another(), tmp_path, masks=True)
    assert read_summary(tmp_path)["frames"] == 3
    assert len(read_files(tmp_path / "new/masks")) == 2


def test_overwrite_backs_up_result_without_checksums(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "formats/1/result", tmp_path / "result")
    expected_files = read_files(directory)
    assert save_results(generate_results(2), directory, overwrite=True) == read_summary(directory)
    assert read_files(directory / "replaced") == expected_files


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_error_keeps_processed_frames(tmp_path, error):
    with pytest.raises(type(error), match="processed frames are in"):
        save_results(generate_results(3, error), tmp_path, masks=True)
    assert (read_summary(tmp_path)["frames"], read_summary(tmp_path)["complete"]) == (3, False)
    assert len(list(Video(tmp_path / "overlay.mp4"))) == len(read_files(tmp_path / "masks")) == 3
    assert save_results(generate_results(), tmp_path, overwrite=True)["complete"]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_error_keeps_previous_complete_result(tmp_path, error):
    save_results(generate_results(), tmp_path)
    previous_files = read_files(tmp_path)
    with pytest.raises(type(error), match="previous result is unchanged"):
        save_results(generate_results(2, error), tmp_path, overwrite=True)
    assert previous_files.items() < read_files(tmp_path).items()
    assert read_summary(tmp_path / "incomplete")["frames"] == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_is_deferred_while_writing_frame(tmp_path, request, signal_number):
    inherited_handler = signal.signal(signal_number, signal.SIG_DFL)  # nohup ignores SIGHUP
    request.addfinalizer(lambda: signal.signal(signal_number, inherited_handler))

    class SignalingMasks(dict):
        def items(self):
            assert callable(signal.getsignal(signal_number))
            signal.raise_signal(signal_number)
            return super().items()

    results = list(generate_results())
    results[1] = results[1]._replace(masks=SignalingMasks(results[1].masks))
    with pytest.raises(SystemExit) as exit_info:
        save_results(results, tmp_path, masks=True)
    assert exit_info.value.code == 143
    assert signal.getsignal(signal_number) == signal.SIG_DFL
    assert read_summary(tmp_path)["frames"] == len((tmp_path / "context.txt").read_text().splitlines()) == 2


def test_rerun_removes_hidden_files_of_killed_run(tmp_path):
    script = (
        "import os, sys, numpy\nfrom surgseg.inference.results import *\n"
        "def results():\n  yield Result(1, 0, {'a': numpy.ones((9, 9), bool)}, None)\n  os._exit(9)\n"
        "save_results(results(), sys.argv[1], masks=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert all(name.startswith(".") for name in read_files(tmp_path))
    assert save_results(generate_results(), tmp_path)["complete"]
    assert not list(tmp_path.glob(".*"))


def test_keyboard_interrupt_completes_live_source(tmp_path):
    assert save_results(generate_results(3, KeyboardInterrupt()), tmp_path, live=True)["frames"] == 3


def test_summary_round_trips_non_utf8_name(tmp_path):
    source = os.fsdecode(b"n\xe4hen.mp4")
    save_results(generate_results(), tmp_path, about={"source": source})
    assert read_summary(tmp_path)["source"] == source
    assert save_results(generate_results(), tmp_path, overwrite=True)["complete"]


def test_summary_lists_damaged_frames(tmp_path):
    video = Video(zero_byte_range(write_recording(tmp_path / "a.avi", codec="mjpeg")))
    with pytest.raises(BrokenVideoError):
        save_results((Result(frame.number, frame.time, {}, None) for frame in video), tmp_path / "out")
    summary = read_summary(tmp_path / "out")
    ((first, last),) = summary["damaged_frames"]
    assert summary["frames"] == 40 - (last - first + 1)
    assert f"{first} to {last}" in summary["error"]


def test_summary_reports_model_change(tmp_path):
    models = ["general", "general", "special", "special"]
    results = [result._replace(model=model) for result, model in zip(generate_results(), models, strict=True)]
    results[0] = results[0]._replace(doubt=OODStatus.OUT_OF_DISTRIBUTION.value)
    summary = save_results(results, tmp_path)
    assert summary["models"] == [
        {"model": "general", "first": 1, "last": 2},
        {"model": "special", "first": 3, "last": 4},
    ]
    ood_warning, model_warning = summary["warnings"]
    assert "the results of general may be wrong" in ood_warning
    assert "general (frames 1 to 2), special (frames 3 to 4)" in model_warning
    assert read_results(tmp_path).trials["model"] == ["general, special"]
    notices = read_page_data(tmp_path / "report.html")["notices"]
    assert [notice["title"] for notice in notices] == ["Unfamiliar scene", "Model change"]


@pytest.mark.parametrize(("first_doubt", "status"), [("", "mixed models"), (OODStatus.BLANK.value, "complete")])
def test_model_change_sets_status_unless_frames_were_blank(tmp_path, first_doubt, status):
    first, second = generate_results(2)
    save_results([first._replace(model="general", doubt=first_doubt), second._replace(model="special")], tmp_path)
    assert read_results(tmp_path).trials["status"] == [status]


def test_overlay_keeps_pixel_aspect_ratio(tmp_path):
    video = Video(
        write_recording(
            tmp_path / "a.mp4",
            2,
            configure_stream=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)),
        )
    )
    save_results(generate_results(), tmp_path / "out", video=video)
    save_results((result._replace(pixel_aspect=2) for result in generate_results()), tmp_path / "without_video")
    assert Video(tmp_path / "out/overlay.mp4").pixel_aspect() == 2
    assert Video(tmp_path / "without_video/overlay.mp4").pixel_aspect() == 2


def test_context_table_escapes_formulas(tmp_path):
    save_results(generate_results(task=Task("own", (), {"=state": {0: "=1+1", 2: "b"}})), tmp_path)
    header, row, *_ = csv.reader((tmp_path / "context.csv").read_text().splitlines())
    assert (header[2], row[2]) == ("'=state", "'=1+1")
