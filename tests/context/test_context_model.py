import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from synthetic_steps import infer_contexts, render_step

from surgseg import ZOO
from surgseg.compat.context_layers import GRURunner
from surgseg.context import TASKS, ContextModel

FORMATS = Path(__file__).parent.parent / "formats"
# For each format, the prefix of the reason that the release which wrote the file gave at time step 40.
STORED_REASONS = {
    "1": "leftgrasper.perimeter = 208.6; leftgrasper-needle.parts_touched (mean of 0.4 s) = 1.0; leftgrasper.tip_area",
    "2": "leftgrasper-needle.slip_at_tip_in_half_a_second = 0.2; leftgrasper.solidity (mean of 0.4 s) = 0.9",
    "3": "the left grasper's jaws are closed",
}


@pytest.mark.parametrize("version", STORED_REASONS)
def test_stored_model_reproduces_readings_before_and_after_saving(version, tmp_path):
    stored_path, saved_path = FORMATS / version / "context.npz", tmp_path / "new directory/saved.npz"
    ContextModel.load(stored_path).save(saved_path)
    for path in (stored_path, saved_path):
        contexts = infer_contexts((render_step(step).masks for step in range(41)), path, look_ahead=0, task="pick")
        assert (contexts[12].grip, contexts[40].grip) == (0, 2)
        assert contexts[40].why("grip").startswith(STORED_REASONS[version])
    assert ContextModel.load(saved_path).fingerprint() == ContextModel.load(stored_path).fingerprint()


@pytest.mark.parametrize("version", ["2", "3"])
def test_save_keeps_stored_keys(version, tmp_path):
    ContextModel.load(FORMATS / version / "context.npz").save(tmp_path / "saved.npz")
    with np.load(FORMATS / version / "context.npz") as stored, np.load(tmp_path / "saved.npz") as saved:
        assert list(saved) == list(stored)


def test_format_1_conversion_preserves_mean_logits():
    model = ContextModel.load(FORMATS / "1/context.npz")
    (gru_logits,) = GRURunner(model.predictor.gru, [2]).step(np.ones(3 * len(model.measurements), np.float32))
    with np.load(FORMATS / "1/context.npz") as stored:
        assert np.array_equal(model.predictor.to_arrays()["0.value"] / 2, stored["0.value"])
    assert not gru_logits.any()


def test_fingerprint_covers_task_weights_and_calibration():
    model = ContextModel.load(FORMATS / "3/context.npz")
    predictor = model.predictor
    (head,) = predictor.heads
    changed_weights = predictor.weights._replace(live=predictor.weights.live + 1)
    changed_head = head._replace(look_ahead_calibration=head.look_ahead_calibration._replace(slope=9))
    models = [
        model,
        replace(model, task=replace(model.task, name="other")),
        replace(model, predictor=replace(predictor, weights=changed_weights)),
        replace(model, predictor=replace(predictor, heads=[changed_head])),
    ]
    assert len({model.fingerprint() for model in models}) == 4


def test_save_does_not_overwrite(tmp_path):
    (tmp_path / "existing.npz").write_text("original")
    with pytest.raises(FileExistsError):
        ContextModel.load(FORMATS / "2/context.npz").save(tmp_path / "existing.npz")
    assert (tmp_path / "existing.npz").read_text() == "original"


def test_failed_save_leaves_no_file(tmp_path, monkeypatch):
    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez_compressed", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        ContextModel.load(FORMATS / "2/context.npz").save(tmp_path / "new.npz")
    assert list(tmp_path.iterdir()) == []


def test_pretrained_rejects_checksum_mismatch(tmp_path, monkeypatch):
    directory = shutil.copytree(ZOO / "context/suturing", tmp_path / "context/suturing")
    shutil.copy(ZOO / "context/knot_tying/model.npz", directory)
    monkeypatch.setattr("surgseg.context.model.ZOO", tmp_path)
    with pytest.raises(ValueError, match="SHA-256"):
        ContextModel.pretrained(TASKS["suturing"])


def test_load_rejects_pickle(tmp_path):
    np.savez(tmp_path / "a.npz", about=np.array([{}], object))
    with pytest.raises(ValueError, match="not an intact context model"):
        ContextModel.load(tmp_path / "a.npz")
