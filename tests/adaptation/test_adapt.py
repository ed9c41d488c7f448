"""End-to-end runs of `adapt`, on videos of a moving red bar and green square."""

import json
import shutil
import signal
from itertools import count

import numpy as np
import pytest
from factories import compute_iou, make_scene, read_files, write_json, write_video
from PIL import Image

import surgseg
from surgseg.adaptation import budget, self_training
from surgseg.adaptation.rounds import DEFAULT_START_MODEL, AdaptationDirectory, RoundRecord
from surgseg.cli import main
from surgseg.inference.prompts import read_prompts
from surgseg.media.images import read_mask, write_mask
from surgseg.media.mask_folder import write_masks
from surgseg.media.video import Video
from surgseg.zoo import Card

FRAME_COUNT = 12


def get_true_masks(frame_number):
    _, labels = make_scene(frame_number - 1)
    return {"bar": labels == 1, "square": labels == 2}


def list_stored_prompts(round_directory):
    directory = round_directory / "prompts"
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.png"))


def edit_record(round_directory, edit):
    record = json.loads((round_directory / "round.json").read_text())
    edit(record)
    write_json(round_directory / "round.json", record)


@pytest.fixture(scope="module")
def start_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("start")
    surgseg.create_model("stcn_lite.jigsaws", short_side=64).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    images = [make_scene(index)[0] for index in range(FRAME_COUNT)]
    return write_video(tmp_path_factory.mktemp("video") / "rig.avi", images)


@pytest.fixture(scope="module")
def first_round(video, start_model):
    return surgseg.adapt(video, {1: get_true_masks(1)}, out=video.parent / "model", steps=60, model=start_model)


@pytest.fixture
def model_directory(first_round, tmp_path):
    return shutil.copytree(first_round.model, tmp_path / "model")


@pytest.fixture
def run_adapt(video, start_model):
    def run(out, prompts=(), videos=video, **options):
        return surgseg.adapt(videos, prompts, out=out, **{"steps": 3, "model": start_model, **options})

    return run


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_adapted_model_segments_objects_without_prompt(first_round, video, backend):
    *_, result = surgseg.Pipeline(model=first_round.model, backend=backend).run(video)
    assert result.doubt == ""
    for name, expected in get_true_masks(FRAME_COUNT).items():
        assert compute_iou(result.masks[name], expected) > 0.75


def test_adapted_model_is_calibrated_and_inherits_terms(first_round):
    model = surgseg.create_model(first_round.model)
    assert model.classes == ["bar", "square"]
    assert model.calibration.is_measured
    for source in ("stcn_lite.jigsaws", surgseg.PROMPT_MODEL):
        assert Card.read(surgseg.ZOO / source).terms in model.terms


def test_first_round_writes_contact_sheet_and_drafts(first_round):
    assert (first_round.steps, first_round.model_labelled_frames, first_round.notes) == (60, FRAME_COUNT - 1, [])
    assert Image.open(first_round.contact_sheet).getbbox()
    draft_numbers = sorted(number for _, number in first_round.doubtful)
    assert len(set(draft_numbers) - {1}) == 6
    for draft_format in ("masks", "coco"):
        assert list(read_prompts(first_round.to_correct / "rig" / draft_format)) == draft_numbers


def test_later_round_uses_only_edited_drafts(model_directory, first_round, video, start_model, capsys):
    (_, edited_number), (_, exported_number), *_ = first_round.doubtful
    drafts = model_directory / "round-1/to_correct/rig"
    write_mask(drafts / f"masks/bar/frame_{edited_number:04d}.png", ~get_true_masks(edited_number)["bar"])
    export = shutil.copytree(drafts / "masks", model_directory.parent / "export")
    write_masks(export, exported_number, {"square": np.zeros((64, 96), bool)})
    first_round_files = read_files(model_directory / "round-1")

    arguments = ["adapt", video, "--prompts", export, "--out", model_directory, "--steps", 3, "--no-tracker"]
    assert main(list(map(str, arguments))) == 0
    assert "3 prompted and 9 model-labelled frames" in capsys.readouterr().out
    assert read_files(model_directory / "round-1") == first_round_files
    assert list_stored_prompts(model_directory / "round-2") == [f"rig/square/frame_{exported_number:04d}.png"]
    latest_card, first_card, second_card = (Card.read(model_directory / name) for name in ("", "round-1", "round-2"))
    assert latest_card == second_card
    assert second_card.sha256 != first_card.sha256
    assert second_card.architecture == "stcn_lite"  # The first round's start model, not the default.


def test_later_round_adds_letterboxed_frame_directory_and_object(model_directory, run_adapt, tmp_path, start_model):
    (frame_directory := tmp_path / "rig").mkdir()
    padding = ((0, 0), (16, 16))
    for index in range(5):
        image = np.pad(make_scene(index)[0], (*padding, (0, 0)))
        Image.fromarray(image).save(frame_directory / f"frame_{index:04d}.png")
    prompt = np.pad(get_true_masks(3)["bar"], padding)
    adaptation = run_adapt(model_directory, {3: {"gauze/swab": prompt}}, frame_directory, tracker=start_model)
    assert list(adaptation.prompt_iou) == ["bar", "square", "gauze/swab"]
    assert adaptation.prompted_frames == 2
    stored_prompts = model_directory / "round-2/prompts/rig-2"
    assert np.array_equal(read_mask(stored_prompts / "gauze%2Fswab/frame_0002.png"), prompt)
    assert list(read_prompts(stored_prompts, Video(frame_directory))) == [3]

    shutil.rmtree(frame_directory)
    with pytest.raises(FileNotFoundError, match="moved or changed"):
        run_adapt(model_directory)


def test_corrections_are_assigned_to_their_own_video(run_adapt, video, tmp_path):
    videos = [video, write_video(tmp_path / "second.avi", [make_scene(index)[0][::-1] for index in range(12)])]
    options = {"out": tmp_path / "model", "videos": videos, "steps": 1, "tracker": None}
    adaptation = run_adapt(prompts={1: get_true_masks(1)}, **options)
    draft = min((adaptation.to_correct / "second/frames").glob("*.jpg"))
    shape = {"label": "bar", "shape_type": "polygon", "points": [[10, 10], [40, 10], [40, 30]]}
    write_json(draft.with_suffix(".json"), {"shapes": [shape], "imageHeight": 64, "imageWidth": 96})
    run_adapt(prompt_files=[draft.parent], **options)
    assert list_stored_prompts(tmp_path / "model/round-2") == [f"second/bar/{draft.stem}.png"]


def test_later_round_reads_objects_named_like_format_directories(run_adapt, tmp_path):
    names, prompt = ["annotations", "coco", "masks"], get_true_masks(1)["bar"]
    run_adapt(tmp_path / "model", {1: dict.fromkeys(names, prompt)}, steps=1, tracker=None)
    adaptation = run_adapt(tmp_path / "model", steps=1, tracker=None)
    assert list(adaptation.prompt_iou) == names
    assert adaptation.prompted_frames == 1


@pytest.mark.parametrize("name", ["针" * 90, "", "a\0b", 7], ids=["270 bytes", "empty", "null", "integer"])
def test_unstorable_object_name_is_rejected_before_loading_model(run_adapt, tmp_path, name):
    with pytest.raises(ValueError, match="cannot be stored as a directory"):
        run_adapt(tmp_path / "model", {1: {name: get_true_masks(1)["bar"]}}, model="missing")
    assert list(tmp_path.iterdir()) == []


def test_start_model_defaults_to_that_of_last_round(model_directory, start_model, tmp_path):
    assert AdaptationDirectory(tmp_path / "new").resolve_start_model(None) == (DEFAULT_START_MODEL, "")
    assert AdaptationDirectory(model_directory).resolve_start_model(None) == (str(start_model.resolve()), "")


@pytest.mark.parametrize("path", ["model", "model/round-1"])
def test_start_model_path_is_recorded_as_stable_absolute_path(model_directory, monkeypatch, path):
    monkeypatch.chdir(model_directory.parent)
    start_name, _ = AdaptationDirectory(model_directory).resolve_start_model(path)
    assert start_name == str(model_directory.resolve() / "round-1")


def test_deleted_start_model_is_reported(model_directory, run_adapt, tmp_path):
    edit_record(model_directory / "round-1", lambda record: record.update(start_model=str(tmp_path / "deleted")))
    with pytest.raises(FileNotFoundError, match=r"started from .*deleted"):
        run_adapt(model_directory, model=None)


def test_unrecorded_start_model_falls_back_to_same_architecture(model_directory):
    edit_record(model_directory / "round-1", lambda record: record.pop("start_model"))
    start_name, note = AdaptationDirectory(model_directory).resolve_start_model(None)
    assert start_name == str(model_directory.resolve() / "round-1")
    assert "records no start model" in note


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({99: get_true_masks(1)}, "no frame 99"),
        ({2: {"needle": np.zeros((64, 96), bool)}}, "'needle' is empty"),
        ({2: {"bar": np.ones((32, 48), bool)}}, "shape"),
        (get_true_masks(1), "by frame number"),
    ],
)
def test_invalid_prompts_leave_directory_unchanged(model_directory, run_adapt, prompts, message):
    expected_files = read_files(model_directory)
    with pytest.raises(ValueError, match=message):
        run_adapt(model_directory, prompts)
    assert read_files(model_directory) == expected_files


@pytest.mark.parametrize(("name", "uses_tracker"), [("needle", False), ("bar", True)])
def test_tracker_is_used_unless_start_model_has_all_classes(run_adapt, tmp_path, monkeypatch, name, uses_tracker):
    def report_tracker(student, frames, tracker, *_):
        raise InterruptedError(f"uses tracker: {tracker is not None}")

    monkeypatch.setattr("surgseg.adaptation.job.run_self_training", report_tracker)
    with pytest.raises(InterruptedError, match=f"uses tracker: {uses_tracker}"):
        run_adapt(tmp_path / "model", {1: {name: get_true_masks(1)["bar"]}})


def test_first_round_requires_prompt(run_adapt, tmp_path):
    with pytest.raises(ValueError, match="no prompt"):
        run_adapt(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_foreign_model_is_not_overwritten(run_adapt, start_model):
    with pytest.raises(FileExistsError, match="did not write"):
        run_adapt(start_model, {1: get_true_masks(1)})


def test_round_of_concurrent_run_is_not_overwritten(model_directory):
    directory = AdaptationDirectory(model_directory)
    shutil.copytree(model_directory / "round-1", model_directory / "round-2")
    with pytest.raises(FileExistsError, match="Another run"), directory.add_round(RoundRecord(videos={})):
        pass
    assert read_files(model_directory / "round-2") == read_files(model_directory / "round-1")


def test_full_disk_leaves_directory_unchanged(model_directory, run_adapt, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    expected_files = read_files(model_directory)
    monkeypatch.setattr("surgseg.adaptation.job.draw_contact_sheet", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_adapt(model_directory)
    assert read_files(model_directory) == expected_files


@pytest.fixture
def default_sigint_handler():
    """A process that a shell starts in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_leaves_directory_and_handler_unchanged(model_directory, run_adapt, monkeypatch):
    expected_files = read_files(model_directory)
    monkeypatch.setattr(self_training, "clip_grad_norm_", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run_adapt(model_directory)
    assert read_files(model_directory) == expected_files
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler


@pytest.fixture
def fake_clock(monkeypatch):
    """Advances by a quarter of a second whenever it is read."""
    times = count(step=0.25)
    for module in (budget, self_training):
        monkeypatch.setattr(module, "monotonic", times.__next__)
    return times


def test_time_budget_limits_step_count(run_adapt, tmp_path, fake_clock):
    adaptation = run_adapt(tmp_path / "model", {1: get_true_masks(1)}, steps=10_000, minutes=1.5)
    assert next(fake_clock) < 90
    assert f"allowed {adaptation.steps} of 10000 steps" in adaptation.notes[0]


@pytest.mark.usefixtures("fake_clock")
def test_insufficient_time_budget_saves_nothing(run_adapt, tmp_path):
    with pytest.raises(TimeoutError, match="nothing was saved"):
        run_adapt(tmp_path / "model", {1: get_true_masks(1)}, steps=10_000, minutes=0.2)
    assert not (tmp_path / "model").exists()
