import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from factories import compute_iou, make_scene, make_small_model

import surgseg
from surgseg import Segmenter, Tracker
from surgseg.data.synthetic import render_frame
from surgseg.media.images import read_mask
from surgseg.media.video import Video
from surgseg.zoo import read_cards

FRAMES = [render_frame(1.5 + index / 30) for index in range(8)]
PIPELINE_SCRIPT = """
import sys, numpy, surgseg
from surgseg.inference.backends.openvino_runtime import detect_int8_weight_bits
*_, last = surgseg.Pipeline(device="cpu").run(numpy.load("frames.npy"))
numpy.savez("masks.npz", **last.masks)
print("torch" in sys.modules, detect_int8_weight_bits())
"""
CONVERTER_SCRIPT = """
import sys, types, warnings, numpy, surgseg
model = surgseg.create_model("unet", encoder="resnet10t", short_side=32)
filters = list(warnings.filters)
surgseg.Segmenter(model).step(numpy.zeros((32, 32, 3), "uint8"))
print(warnings.filters == filters, "openvino.tools.ovc" in sys.modules)
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="converter")  # The real one sends telemetry.
from openvino import convert_model
print(convert_model)
"""


def run_script(code, directory, **variables):
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def compute_min_iou(masks, expected):
    return min(compute_iou(masks[name], expected[name]) for name in FRAMES[0].masks)


@pytest.fixture(scope="module")
def float32_masks(zoo_model):
    return Tracker(zoo_model, backend="torch").track(frame.image for frame in FRAMES)


def test_auto_backend_reuses_features_and_matches_float32(zoo_model, float32_masks):
    tracker, keyframe_count = Tracker(zoo_model), 0
    for frame, expected in zip(FRAMES, float32_masks, strict=True):
        encoding = tracker.encode(frame.image)
        keyframe_count += encoding.is_keyframe
        assert compute_min_iou(tracker.finish(encoding), expected) > 0.85
    assert keyframe_count <= 4


def test_small_motion_is_interframe_and_shot_change_is_keyframe(zoo_model):
    tracker = Tracker(zoo_model)
    tracker.step(FRAMES[0].image)
    encoding = tracker.encode(FRAMES[2].image)
    assert not encoding.is_keyframe
    assert compute_min_iou(tracker.finish(encoding), Segmenter(zoo_model).step(FRAMES[2].image)) > 0.85
    assert tracker.encode(render_frame(7, seed=3).image).is_keyframe


def test_default_memory_stores_only_prompted_objects(zoo_model):
    tracker = Tracker(zoo_model, ["needle", "thread"])
    tracker.track(frame.image for frame in FRAMES[:3])
    assert not tracker.memory.recent
    tracker.track((frame.image for frame in FRAMES[3:7]), {"needle": FRAMES[3].masks["needle"]})
    assert [list(entry.values) for entry in tracker.memory.recent] == [["needle"]]


def test_explicit_memory_frames_stores_unprompted_objects(zoo_model):
    tracker = Tracker(zoo_model, ["needle"], memory_frames=2)
    tracker.track(frame.image for frame in FRAMES[:3])
    assert [list(entry.values) for entry in tracker.memory.recent] == [["needle"]] * 2


def test_cached_start_on_avx2_imports_no_torch_and_matches_float32(float32_masks, tmp_path):
    np.save(tmp_path / "frames.npy", [frame.image for frame in FRAMES])
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "SURGSEG_CACHE": str(tmp_path / "cache")}
    (first_imports_torch, _), (second_imports_torch, weight_bits) = (
        run_script(PIPELINE_SCRIPT, tmp_path, **variables) for _ in range(2)
    )
    assert (first_imports_torch, second_imports_torch) == ("True", "False")
    assert weight_bits in ("7", "None")
    assert compute_min_iou(np.load(tmp_path / "masks.npz"), float32_masks[-1]) > 0.85


def test_exclusive_masks_are_disjoint_and_normalized_with_large_logits():
    model, (image, labels) = make_small_model(exclusive=True), make_scene(0)
    torch.nn.init.constant_(model.net.head.bias, 30)
    tracker = Tracker(model, start="prompts")
    masks = tracker.track([image] * 3, {"shaft": labels == 1, "jaws": labels == 2})[-1]
    assert not (masks["shaft"] & masks["jaws"]).any()
    assert np.allclose(sum(tracker.probabilities().values()), 1, atol=0.02)


def test_openvino_import_defers_converter_and_keeps_warning_filters(tmp_path):
    assert run_script(CONVERTER_SCRIPT, tmp_path) == ["True", "False", "converter"]


@pytest.mark.parametrize("name", [name for name, card in read_cards("*.instruments").items() if not card.hub_weights])
def test_auto_backend_matches_float32_on_real_frame(name, real_data, device):
    image = next(iter(Video(real_data / "new_scenes/val/robot_2/video.mp4"))).image
    model = surgseg.create_model(name).to(device)
    target = read_mask(real_data / "new_scenes/val/robot_2/masks/instrument/frame_0001.png")
    actual, expected = Segmenter(model).step(image)["instrument"], model.segment(image)["instrument"]
    assert compute_iou(actual, expected) > (0.85 if name.startswith("nested") else 0.9)  # int8 erodes its masks.
    assert compute_iou(actual, target) > compute_iou(expected, target) - 0.03


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_prior_hysteresis(zoo_model, backend):
    tracker = Tracker(zoo_model, ["needle"], backend=backend)
    frame = tracker.encode(FRAMES[0].image)
    priors = (0 * frame.features[0] + logit for logit in (-0.2, 0.2, -0.2, -0.7))
    masks = [tracker.finish(frame._replace(features=[prior]))["needle"] for prior in priors]
    assert [mask.all() for mask in masks] == [False, True, True, False]
