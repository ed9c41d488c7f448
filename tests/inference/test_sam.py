import sys

import numpy as np
import pytest
from factories import compute_iou, make_scene, make_small_model
from huggingface_hub import try_to_load_from_cache

import surgseg
from surgseg import Box, Point, SamTracker, Tracker
from surgseg.inference.prompts import resolve_frame_prompts
from surgseg.inference.sam import network

IMAGE, LABELS = make_scene(0)


def test_missing_extra_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    network.load_sam.cache_clear()
    tracker = Tracker(make_small_model(), start="prompts", backend="torch")
    with pytest.raises(ImportError, match=r"pip install 'surgseg\[sam\]'"):
        tracker.step(IMAGE, {"bar": Box(4, 8, 50, 24)})
    assert list(tracker.step(IMAGE, {"square": LABELS == 2})) == ["square"]


def test_offline_download_raises(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match="Cannot download SAM"):
        network.load_sam(32, "cpu")


def test_box_masks_are_clipped_and_merged_with_mask_prompt(tiny_sam):
    tracker = Tracker(make_small_model(), start="prompts", backend="torch")
    expected = LABELS > 0
    expected[60:, 90:] = True
    prompt = [Box(4, 8, 50, 24), Point(10, 10), Box(90, 60, 200, 200), LABELS == 2]
    assert np.array_equal(tracker.step(IMAGE, {"all": prompt})["all"], expected)


def test_sam_tracker_adds_corrects_and_drops_objects(tiny_sam):
    tracker = SamTracker()
    assert tracker.step(IMAGE) == {}
    assert np.array_equal(tracker.step(IMAGE, {"bar": LABELS == 1})["bar"], LABELS == 1)
    masks = tracker.track([IMAGE] * 2, {"square": Point(60, 40)})[-1]
    assert list(masks) == ["bar", "square"]
    assert masks["bar"].shape == LABELS.shape
    assert np.array_equal(tracker.step(IMAGE, {"bar": LABELS == 2})["bar"], LABELS == 2)
    tracker.drop("bar")
    assert list(tracker.step(IMAGE)) == ["square"]
    assert tracker.twin().objects == []


def test_sam_runs_in_pipeline_without_ood_detection(tiny_sam):
    (result,) = surgseg.Pipeline(model="sam2.1").run([IMAGE], prompts={1: {"bar": LABELS == 1}})
    assert (result.model, result.doubt, list(result.masks)) == ("sam2.1", "", ["bar"])


def test_session_pruning_does_not_change_predictions(tiny_sam, monkeypatch):
    def track_frames():
        tracker = SamTracker()
        tracker.track([make_scene(index % 8)[0] for index in range(12)], {"bar": LABELS == 1})
        session = tracker.sessions["bar"]
        return session, session.output_dict_per_obj[0]["non_cond_frame_outputs"]

    pruned_session, pruned_outputs = track_frames()
    monkeypatch.setattr(SamTracker, "_prune_session", lambda self, session: None)
    _, all_outputs = track_frames()
    assert (len(pruned_outputs), len(all_outputs)) == (8, 11)
    assert not pruned_session.processed_frames
    assert pruned_outputs[11]["pred_masks"].equal(all_outputs[11]["pred_masks"])


def test_pretrained_sam_segments_and_tracks_objects(monkeypatch):
    if not try_to_load_from_cache(network.REPOSITORY, "model.safetensors", revision=network.REVISION):
        pytest.skip("SAM has not been downloaded")
    low_resolution_model = network.load_sam(256, "cpu")
    monkeypatch.setattr(network, "load_sam", lambda input_size, device: low_resolution_model)
    monkeypatch.setattr(network, "load_shape_models", lambda: [low_resolution_model])
    union = resolve_frame_prompts({"both": [Point(66, 46), Point(20, 16)]}, IMAGE)["both"]
    assert union[LABELS > 0].mean() > 0.8
    prompts = {"bar": Box(2, 6, 52, 26), "square": [Point(66, 46), Point(20, 16, negative=True)]}
    later_image, later_labels = make_scene(5)
    masks = SamTracker().track([IMAGE, later_image], prompts)[-1]
    assert compute_iou(masks["bar"], later_labels == 1) > 0.8
    assert compute_iou(masks["square"], later_labels == 2) > 0.8
