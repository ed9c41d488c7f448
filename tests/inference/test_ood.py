"""Out-of-distribution detection, and the model selection that depends on it."""

import base64
import gzip
import re

import numpy as np
import pytest
import torch
from factories import make_loader, make_samples, make_scene

import surgseg
from surgseg.cli import main
from surgseg.data import FolderDataModule
from surgseg.data.synthetic import render_frame
from surgseg.inference.results import read_summary
from surgseg.media.video import Video, VideoWriter
from surgseg.models.batch import ClipBatch
from surgseg.models.calibration import MAX_THUMBNAIL_COUNT, CalibrationSampleBuffer
from surgseg.ood import OODResult, OODStatus, create_thumbnail
from surgseg.ood.fit import OODSample, fit_feature_bank
from surgseg.ood.scorers import compute_color_histogram
from surgseg.training import derive

IN_DISTRIBUTION, OUT_OF_DISTRIBUTION, BLANK = OODStatus.IN_DISTRIBUTION, OODStatus.OUT_OF_DISTRIBUTION, OODStatus.BLANK
RIG = render_frame(2).image
BARS = make_scene(0, (96, 128))[0].repeat(5, 0).repeat(5, 1)
NOISE = np.random.default_rng(0).integers(0, 256, RIG.shape, np.uint8)
BLACK = 0 * RIG
JIGSAWS_MODEL = "stcn_lite.jigsaws"


def make_model():
    torch.manual_seed(0)
    return surgseg.create_model("unet", encoder="test_resnet", classes=["bar", "square"], short_side=96).eval()


def detect_statuses(model, images, fps=30):
    return [result.ood_status for result in surgseg.Pipeline(model=model, backend="torch").run(images, fps=fps)]


def write_recording(path, images, fps=2):
    with VideoWriter(path, fps=fps) as writer:
        for index, image in enumerate(images):
            writer.write(image, index / fps)
    return path


@pytest.fixture(scope="module")
def bar_model(tmp_path_factory):
    """Return the directory of a model for which `BARS` is in distribution."""
    model, directory = make_model(), tmp_path_factory.mktemp("bars")
    derive(model, make_loader(make_samples(8, (96, 128))))
    model.save_pretrained(directory, half=True)
    return str(directory)


@pytest.fixture
def selecting_pipeline(bar_model, monkeypatch):
    monkeypatch.setattr("surgseg.inference.pipeline.SCENE_MODELS", (JIGSAWS_MODEL, bar_model))
    return surgseg.Pipeline(backend="torch")


@pytest.mark.parametrize("status", OODStatus)
def test_status_round_trips_through_message(status):
    result = OODResult.from_status(status, detected_task="knot_tying", expected_task="suturing")
    assert OODStatus.from_message(result.message) is status


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (RIG[:, ::-1], IN_DISTRIBUTION),
        (RIG[60:-60], IN_DISTRIBUTION),
        (RIG.mean(2).astype(np.uint8), IN_DISTRIBUTION),
        (np.vstack([RIG[::2], RIG[::2]]), OODStatus.STEREO),
        (NOISE, OUT_OF_DISTRIBUTION),
        (BARS, OUT_OF_DISTRIBUTION),
        (BLACK, BLANK),
    ],
    ids=["flipped", "cropped", "grayscale", "stereo", "noise", "cartoon", "black"],
)
def test_zoo_model_classifies_frame(zoo_model, image, expected):
    assert detect_statuses(zoo_model, [image]) == [expected]


def test_ood_status_ends_at_shot_change(zoo_model):
    assert detect_statuses(zoo_model, [BLACK, NOISE, RIG]) == [BLANK, OUT_OF_DISTRIBUTION, IN_DISTRIBUTION]


def test_smoothing_ignores_single_outlier(zoo_model):
    statuses = detect_statuses(zoo_model, [RIG, NOISE, RIG, *[NOISE] * 3], fps=2)
    assert statuses == [IN_DISTRIBUTION] * 4 + [OUT_OF_DISTRIBUTION] * 2


def test_check_is_independent_of_detector_state(zoo_model):
    detector = surgseg.Segmenter(zoo_model, backend="torch").create_ood_detector()
    detector.update(RIG, time=0)
    assert detector.check(NOISE).status is OUT_OF_DISTRIBUTION
    assert detector.update(RIG, time=0.1).status is IN_DISTRIBUTION


@pytest.mark.parametrize(
    ("image", "expected"),
    [(BARS, IN_DISTRIBUTION), (RIG, OUT_OF_DISTRIBUTION), (NOISE, OUT_OF_DISTRIBUTION)],
    ids=["bars", "rig", "noise"],
)
def test_custom_model_accepts_only_its_training_scene(bar_model, image, expected):
    assert detect_statuses(bar_model, [image]) == [expected]


def test_model_fitted_on_crops_accepts_full_frame():
    model, image = make_model(), torch.from_numpy(RIG).permute(2, 0, 1)
    crops = [image[:, top : top + 224, left : left + 288] for top in range(0, 257, 64) for left in range(0, 353, 88)]
    derive(model, make_loader([(crop, torch.zeros(224, 288).long()) for crop in crops]))
    assert detect_statuses(model, [RIG]) == [IN_DISTRIBUTION]
    assert detect_statuses(model, [BARS]) == [OUT_OF_DISTRIBUTION]


def test_low_resolution_model_accepts_full_resolution_frame():
    model = make_model()
    model.short_side = 32
    derive(model, make_loader(make_samples(1)))
    assert detect_statuses(model, [make_scene(0)[0]]) == [IN_DISTRIBUTION]
    assert detect_statuses(model, [NOISE]) == [OUT_OF_DISTRIBUTION]


def test_fit_warns_if_encoder_rejects_thumbnail():
    sample = OODSample("", "", torch.from_numpy(create_thumbnail(RIG)), is_full_frame=True)
    fixed_size_encoder = torch.nn.Unflatten(3, (224, 1))
    with pytest.warns(UserWarning, match="OOD detection is disabled"):
        assert fit_feature_bank([sample], [], fixed_size_encoder, torch.nn.Identity(), torch.device("cpu")) is None


def test_derive_from_data_module_keeps_weights(mask_dataset_root):
    data, model = FolderDataModule(mask_dataset_root, classes=["bar", "square"]), make_model()
    original_state = {name: tensor.clone() for name, tensor in model.net.state_dict().items()}
    derive(model, data)
    torch.testing.assert_close(dict(model.net.state_dict()), original_state, rtol=0, atol=0)
    assert model.calibration.is_measured
    assert detect_statuses(model, [NOISE]) == [OUT_OF_DISTRIBUTION]
    assert data.trainer is None


def test_stale_feature_bank_is_dropped(bar_model):
    model = surgseg.create_model(bar_model)
    next(model.net.parameters()).data *= 2
    assert model.scenes.get_arrays()
    assert not model.copy_for_inference().scenes.get_arrays()


def test_color_histograms_of_old_models_are_used(zoo_model, tmp_path):
    model = zoo_model.copy_for_inference()
    images = {"suturing": RIG, "knot_tying": BARS}
    histograms = {task: torch.tensor(compute_color_histogram(image))[None] for task, image in images.items()}
    model.scenes.load_state_dict(histograms)
    model.save_pretrained(tmp_path)
    pipeline = surgseg.Pipeline("suturing", tmp_path, "rules", backend="torch")
    messages = [next(pipeline.run([image])).doubt for image in (RIG, BARS, NOISE)]
    assert messages == ["", "the video looks like knot_tying, not suturing", OUT_OF_DISTRIBUTION.value]


def test_sample_buffer_is_bounded_and_keeps_rare_sequence():
    buffer, clips = CalibrationSampleBuffer(), ClipBatch.from_unlabelled(torch.zeros(1, 3, 8, 8), 1)
    for index in range(1000):
        buffer.add(clips._replace(sequences=["rare" if index == 700 else "common"], tasks=[""]))
    sequences = [sample.sequence for sample in buffer.get_ood_samples()]
    assert len(sequences) <= MAX_THUMBNAIL_COUNT
    assert sequences.count("rare") == 1


@pytest.mark.parametrize(("image", "is_rig"), [(RIG, True), (BARS, False)], ids=["rig", "bars"])
def test_recording_uses_one_model_despite_ood_start(selecting_pipeline, bar_model, tmp_path, image, is_rig):
    results = list(selecting_pipeline.run(write_recording(tmp_path / "video.mp4", [BLACK, BLACK, NOISE, image, image])))
    assert {result.model for result in results} == {JIGSAWS_MODEL if is_rig else bar_model}
    assert [result.ood_status for result in results] == [BLANK, BLANK, OUT_OF_DISTRIBUTION, *[IN_DISTRIBUTION] * 2]
    assert {("needle" in result.masks, "bar" in result.masks) for result in results} == {(is_rig, not is_rig)}


def test_stream_switches_model_then_locks_it(selecting_pipeline, bar_model):
    images = [BLACK, NOISE, RIG, RIG, RIG, BARS, BARS, BARS]
    results = list(selecting_pipeline.run(images, fps=1))
    assert [result.model for result in results] == [bar_model] * 2 + [JIGSAWS_MODEL] * 6
    assert {"needle", "bar"} < set(results[0].masks)
    assert results[2].masks["needle"].any()
    assert (results[2].ood_status, results[-1].ood_status) == (IN_DISTRIBUTION, OUT_OF_DISTRIBUTION)
    for time, (image, expected) in enumerate(zip(images, results, strict=True)):
        actual = selecting_pipeline.step(image, time)
        assert (actual.model, actual.doubt) == (expected.model, expected.doubt)


def test_ood_warning_appears_in_all_outputs(tmp_path, capsys, caplog):
    video, output_directory = write_recording(tmp_path / "video.mp4", [NOISE] * 2), tmp_path / "out"
    assert main(["run", str(video), "--out", str(output_directory), "--backend=torch"]) == 0
    summary, stdout = read_summary(output_directory), capsys.readouterr().out
    assert summary["model"] == surgseg.SCENE_MODELS[-1]
    assert summary["model"] in stdout
    assert "does not know" in stdout
    assert summary["unfamiliar"] == {"frames": 2, "spans": [[0, 0.5]]}
    encoded_report = re.search(r"H4sI[\w+/=]+", (output_directory / "report.html").read_text(encoding="utf-8"))[0]
    for text in (caplog.text, summary["warnings"][0], gzip.decompress(base64.b64decode(encoded_report)).decode()):
        assert "surgseg adapt" in text
    banner_row = next(iter(Video(output_directory / "overlay.mp4"))).image[-2]
    assert np.abs(banner_row - np.array([255, 200, 60])).mean() < 15


def test_check_scene_false_disables_detection(zoo_model):
    assert surgseg.Pipeline(model=zoo_model, check_scene=False, backend="torch").step(NOISE).doubt == ""


def test_video_sample_spans_long_video(tmp_path):
    images = (np.full((16, 16, 3), index // 5, np.uint8) for index in range(1200))
    levels = [frame.image.mean() for frame in Video(write_recording(tmp_path / "long.mp4", images, fps=30)).sample(9)]
    assert levels == sorted(levels)
    assert levels[0] < 20
    assert levels[-1] > 180


def test_model_selection_on_real_video(real_data):
    pipeline = surgseg.Pipeline(backend="torch")
    videos = ["jigsaws/Suturing/video/Suturing_B002_capture1.avi", "endoscopy/train/images/endoscapes_005"]
    first_results = [next(pipeline.run(real_data / video)) for video in videos]
    assert [(result.model, result.doubt) for result in first_results] == [(name, "") for name in surgseg.SCENE_MODELS]
