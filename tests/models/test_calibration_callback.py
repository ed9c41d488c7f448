"""When the int8 ranges, the OOD statistics and the references are measured, kept and dropped."""

import pickle

import pytest
import torch
from factories import CLASSES, make_loader, make_samples, make_scene, make_small_model, make_trainer

import surgseg
from surgseg.models import CalibrationCallback
from surgseg.models.batch import ClipBatch
from surgseg.models.calibration import MAX_FRAME_COUNT, MAX_THUMBNAIL_COUNT, CalibrationSampleBuffer
from surgseg.ood import FeatureBank
from surgseg.training import derive
from surgseg.utils.lightning import pl

LOADER = make_loader(make_samples(4))
IMAGES, LABELS = next(iter(LOADER))


def load_zoo_model(**options):
    return surgseg.create_model("stcn_lite.jigsaws", short_side=64, **options)


def get_bank_tasks(model):
    bank = FeatureBank.from_arrays(model.scenes.get_arrays())
    return list(bank.task_embeddings) if bank else []


@pytest.fixture
def loop_trained_model():
    model = load_zoo_model(classes=["needle", "thread"]).train()
    model.training_step((IMAGES, LABELS), 0).backward()
    torch.optim.Adam(model.parameters(), 1e-2).step()
    return model


def test_fit_replaces_all_statistics_of_start_model(zoo_model, tmp_path):
    model = load_zoo_model(classes=CLASSES)
    make_trainer().fit(model, LOADER)
    model.save_pretrained(tmp_path)
    saved = surgseg.create_model(tmp_path)
    assert get_bank_tasks(saved) == ["any"]
    assert saved.calibration.is_measured
    assert not torch.equal(saved.references.keys, zoo_model.references.keys)
    assert surgseg.Pipeline(model=saved, backend="torch").step(make_scene(5)[0]).doubt == ""


@pytest.mark.parametrize(("interval", "expected"), [(512, [False, False]), (4, [False, True])])
def test_checkpoint_during_fit_has_current_statistics_or_none(zoo_model, tmp_path, interval, expected):
    saver, loaded = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1), []

    def load_checkpoint(*_):
        if saver.best_model_path:
            loaded.append(surgseg.create_model(saver.best_model_path))

    callbacks = [
        pl.callbacks.LambdaCallback(on_train_batch_start=load_checkpoint),
        CalibrationCallback(interval),
        saver,
    ]
    make_trainer(callbacks=callbacks, enable_checkpointing=True).fit(
        load_zoo_model(classes=CLASSES), make_loader(make_samples(2) * 3)
    )
    assert [model.calibration.is_measured for model in loaded] == expected
    assert [get_bank_tasks(model) for model in loaded] == [["any"] * is_measured for is_measured in expected]
    assert not torch.equal(loaded[0].references.keys, zoo_model.references.keys)


def test_interrupted_fit_completes_its_checkpoint(tmp_path):
    def fail_in_second_epoch(trainer, _):
        if trainer.current_epoch:
            raise OSError

    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    callbacks = [saver, pl.callbacks.LambdaCallback(on_train_epoch_start=fail_in_second_epoch)]
    with pytest.raises(OSError):
        make_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True).fit(make_small_model(), LOADER)
    assert surgseg.create_model(saver.best_model_path).calibration.is_measured


def test_manual_saves_during_fit_are_calibrated(tmp_path):
    def save(trainer, model):
        trainer.save_checkpoint(tmp_path / "manual.ckpt")
        model.save_pretrained(tmp_path / "model")

    make_trainer(callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_end=save)]).fit(make_small_model(), LOADER)
    assert surgseg.create_model(tmp_path / "manual.ckpt").calibration.is_measured
    assert surgseg.create_model(tmp_path / "model").calibration.is_measured


def test_plain_loop_saves_no_stale_statistics(loop_trained_model, tmp_path):
    loop_trained_model.save_pretrained(tmp_path)
    saved = surgseg.create_model(tmp_path)
    assert not saved.calibration.is_measured
    assert not saved.scenes.get_arrays()


def test_bare_state_dict_carries_staleness(loop_trained_model):
    restored = load_zoo_model(classes=["needle", "thread"])
    restored.load_state_dict(loop_trained_model.state_dict())
    assert not restored.copy_for_inference().scenes.get_arrays()


def test_derive_calibrates_after_plain_loop(loop_trained_model, zoo_model, tmp_path):
    derive(loop_trained_model, LOADER)
    loop_trained_model.save_pretrained(tmp_path)
    saved = surgseg.create_model(tmp_path)
    assert saved.calibration.is_measured
    assert get_bank_tasks(saved) == ["any"]
    assert not torch.equal(saved.references.keys, zoo_model.references.keys)


def test_calibrate_on_measures_ranges_and_drops_stale_feature_bank(loop_trained_model):
    loop_trained_model.calibrate_on(IMAGES)
    clone = loop_trained_model.copy_for_inference()
    assert clone.calibration.is_measured
    assert not clone.scenes.get_arrays()


def test_network_without_prior_drops_references_only_after_weights_change():
    model = surgseg.create_model("stcn", classes=CLASSES, short_side=64, encoder="resnet18")
    model.update_references([model.read_batch((IMAGES[:1], LABELS[:1]))])
    loaded = type(model).from_saved(model.to_saved())
    assert loaded.copy_for_inference().references.filled
    with torch.no_grad():
        next(loaded.net.parameters()).add_(0.1)
    with pytest.warns(UserWarning, match="derive"):
        state = loaded.to_saved().state
    assert not state["references.filled"]
    assert "references.checksum" not in state


def test_half_precision_keeps_statistics():
    assert load_zoo_model().half().float().copy_for_inference().calibration.is_measured


def test_trained_model_holds_no_frames():
    model = make_small_model("unet")
    make_trainer().fit(model, LOADER)
    assert b"CalibrationSampleBuffer" not in pickle.dumps(model)


def test_sample_buffer_is_bounded_and_keeps_rare_sequence():
    samples, clips = CalibrationSampleBuffer(), ClipBatch.from_unlabelled(torch.zeros(1, 3, 8, 8), class_count=1)
    for index in range(1000):
        samples.add(clips._replace(sequences=["rare" if index == 700 else "common"], tasks=[""]))
    sequences = [sample.sequence for sample in samples.get_ood_samples()]
    assert len(samples.get_frames(torch.device("cpu"))) == MAX_FRAME_COUNT
    assert len(sequences) <= MAX_THUMBNAIL_COUNT
    assert "rare" in sequences
