import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import save_image, write_endovis, write_mask_dataset

import surgseg
from surgseg.data.synthetic import render_frame
from surgseg.inference.export import export

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(f"{ROOT}/examples/{name}.py")
        return capsys.readouterr().out

    return run


@pytest.fixture
def binary_dataset(tmp_path):
    return write_mask_dataset(tmp_path / "frames", count=3, encode=lambda labels: labels > 0)


def test_segment_video_prints_context(run_example, clip):
    assert "0.00 s  Context(left_hold=" in run_example("segment_video", clip)


def test_live_frames_prints_every_frame(run_example, clip):
    assert run_example("live_frames", clip).count("leftgrasper rightgrasper needle thread") == 30


def test_prompt_object_tracks_mask(run_example, clip, tmp_path):
    mask = render_frame(0).masks["leftgrasper"]
    assert int(run_example("prompt_object", clip, save_image(tmp_path / "mask.png", mask)).split()[-2]) > mask.sum() / 2


def test_fine_tune_saves_trained_model(run_example, binary_dataset, tmp_path):
    assert float(run_example("fine_tune", binary_dataset).split()[-1]) > 0.5
    assert surgseg.create_model(tmp_path / "my_model").classes == ["instrument"]


def test_own_loader_saves_trained_model(run_example, tmp_path):
    assert float(run_example("own_loader", write_mask_dataset(tmp_path / "frames", count=3)).split()[-1]) > 0.5
    assert surgseg.create_model(tmp_path / "my_model").classes == ["shaft", "jaws"]


def test_endovis_folds_prints_table(run_example, tmp_path):
    recipe, root = ROOT / "recipes/nested_unet_endovis2017.yaml", write_endovis(tmp_path / "endovis", "cropped")
    small_network = {"encoder": "resnet10t", "inner_encoder": "resnet10t", "widths": [8] * 5, "depths": [2, 1, 1, 1, 1]}
    options = json.dumps({**small_network, "short_side": 64})
    overrides = [f"--model.options={options}", "--data.crop_size=[64,64]", "--data.num_workers=0"]
    assert "| binary | all |" in run_example("endovis_folds", recipe, root, *overrides, "--trainer.max_epochs=1")


def test_context_from_masks_prints_reason(run_example, tmp_path):
    save_image(
        tmp_path / "labels/1.png",
        np.argmax([np.zeros((480, 640)), *render_frame(2).masks.values()], 0).astype(np.uint8),
    )
    assert re.match(r"1.png right hand holds \w+ because \w+", run_example("context_from_masks", tmp_path / "labels"))


def test_log_to_wandb_writes_overlays(run_example, binary_dataset, tmp_path):
    import wandb

    run_example("log_to_wandb", binary_dataset)
    wandb.finish()
    assert list((tmp_path / "wandb").rglob("*.png"))


def test_track_with_onnx_matches_tracker(run_example, zoo_model, clip, tmp_path):
    export(zoo_model, tmp_path / "onnx")
    areas = json.loads(run_example("track_with_onnx", tmp_path / "onnx", clip).splitlines()[-1])
    *_, last = surgseg.Pipeline(model=surgseg.Tracker(zoo_model, memory_frames=1, backend="torch")).run(clip)
    assert areas == pytest.approx({name: mask.sum() for name, mask in last.masks.items()}, rel=0.03)
