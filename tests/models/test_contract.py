"""What every registered architecture does, with a user's own loaders, loss and callbacks."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from factories import CLASSES, compute_iou, make_loader, make_samples, make_scene, make_small_model, make_trainer

import surgseg
from surgseg.utils.lightning import pl

IMAGE, LABELS = make_samples(1)[0]
BINARY_MASKS = torch.stack([LABELS == 1, LABELS == 2])
VARIANTS = {"deep_memory": ("stcn_lite", {"memory": "deep"})}
STEPS = {"dinov2": 60, "stcn_lite": 60}
OVERFIT_OPTIONS = {
    "stcn": {"learning_rate": 3e-4, "short_side": 32, "clip_length": 2, "freeze_norms": False},
    "ternausnet": {"learning_rate": 5e-4, "short_side": 32},
}
BATCH_FORMS = {
    "tuple_with_label_map": (IMAGE, LABELS),
    "float_dictionary": {"image": IMAGE / 255, "mask": BINARY_MASKS.float()},
    "channel_axis": {"image": IMAGE, "mask": LABELS[None].byte(), "name": "frame"},
    "boolean_masks": (IMAGE.double() / 255, BINARY_MASKS),
    "label_map_clip": (torch.stack([IMAGE] * 2), torch.stack([LABELS] * 2)),
    "binary_mask_clip": {"image": torch.stack([IMAGE / 255] * 3), "mask": torch.stack([BINARY_MASKS] * 3)},
    "other_size": (IMAGE[:, :51, :75], LABELS[:51, :75]),
}


@pytest.fixture(scope="module", params=[*surgseg.list_models(), *VARIANTS])
def trained(request, device, tmp_path_factory):
    """Overfit one image in batches of one, with a checkpoint callback."""
    name, options = VARIANTS.get(request.param, (request.param, {}))
    model = make_small_model(name, **options, **OVERFIT_OPTIONS.get(name, {"learning_rate": 1e-2}))
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path_factory.mktemp(name), monitor="val/iou", mode="max", save_weights_only=True
    )
    trainer = make_trainer(accelerator=device, devices=1, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(model, make_loader([(IMAGE, LABELS)] * STEPS.get(name, 30), 1), make_loader([(IMAGE, LABELS)]))
    yield SimpleNamespace(
        name=name, options=options, model=model, checkpoint=saver.best_model_path, metrics=trainer.callback_metrics
    )
    Path(saver.best_model_path).unlink()


def test_overfit_single_image(trained):
    masks = trained.model.predict(IMAGE[None])[0] > 0
    assert min(compute_iou(mask, target) for mask, target in zip(masks, BINARY_MASKS, strict=True)) > 0.5
    assert trained.metrics["val/iou"] == pytest.approx(
        np.mean(list(map(compute_iou, masks, BINARY_MASKS, strict=True))), abs=0.02
    )


def test_fit_validate_and_predict_accept_every_batch_form(trained, device):
    model, trainer = (
        surgseg.create_model(trained.checkpoint, learning_rate=1e-6),
        make_trainer(accelerator=device, devices=1),
    )
    batches = [next(iter(make_loader([sample]))) for sample in BATCH_FORMS.values()]
    (metrics,) = trainer.validate(model, torch.utils.data.DataLoader(batches, batch_size=None), verbose=False)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    scores = trainer.predict(model, torch.utils.data.DataLoader(batches, batch_size=None))
    assert trainer.global_step == len(BATCH_FORMS)
    assert metrics["val/iou"] > 0.3
    assert [tuple(s.shape[1:]) for s in scores[3:]] == [(2, 64, 96), (2, 2, 64, 96), (3, 2, 64, 96), (2, 51, 75)]


@pytest.mark.parametrize(("exclusive", "mode"), [(False, "multilabel"), (True, "multiclass")])
def test_custom_loss_is_minimized(trained, exclusive, mode):
    loss, values = smp.losses.FocalLoss(mode), []
    loss.register_forward_hook(lambda module, inputs, value: values.append(value.item()))
    model, trainer = (
        make_small_model(trained.name, **trained.options, exclusive=exclusive, loss=loss, short_side=32),
        make_trainer(),
    )
    trainer.fit(model, make_loader(make_samples(2)))
    losses_per_frame = 2 if trained.name == "stcn_lite" else 1  # With and without its memory.
    assert trainer.callback_metrics["train/loss"] == pytest.approx(losses_per_frame * np.mean(values), rel=1e-4)
    assert not exclusive or (model.predict(IMAGE[None]) > 0).sum(1).max() <= 1


def test_checkpoint_runs_in_pipeline(trained, device):
    model = type(trained.model).load_from_checkpoint(trained.checkpoint)
    assert not model.training
    assert model.calibration.is_measured
    *_, last = surgseg.Pipeline(model=model.to(device)).run([make_scene(0)[0]] * 2)
    assert model.scenes.get_arrays()
    assert last.doubt == ""
    assert (
        min(compute_iou(last.masks[name], target.numpy()) for name, target in zip(CLASSES, BINARY_MASKS, strict=True))
        > 0.4
    )


def test_directory_and_checkpoint_restore_same_model(trained, tmp_path):
    trained.model.save_pretrained(tmp_path / "model")
    for source in (tmp_path / "model", trained.checkpoint):
        torch.testing.assert_close(surgseg.create_model(source).state_dict(), trained.model.state_dict())


def test_outputs_have_input_size(trained):
    model, images = surgseg.create_model(trained.checkpoint), IMAGE[None, :, :53, :77]
    scores, probabilities = model(images), model.probabilities(images)
    assert scores.shape == (1, 2, 53, 77)
    assert torch.allclose(scores, model(images / 255), atol=1e-3)
    assert torch.equal(probabilities > 0.5, scores > 0)
    assert 0 <= probabilities.min() <= probabilities.max() <= 1
    assert compute_iou(model.segment(images[0])["shaft"], scores[0, 0].detach().numpy() > 0) > 0.9
    widths = [features.shape[-1] for features in model.features(images)]
    assert len(widths) > 1
    assert widths == sorted(widths, reverse=True)
    model.short_side = None
    assert model(images).shape == scores.shape


def test_inference_leaves_model_unchanged(trained):
    model = surgseg.create_model(trained.checkpoint)
    before = model.compute_fingerprint()
    model(IMAGE[None]), model.segment(IMAGE), model.features(IMAGE[None])
    assert model.compute_fingerprint() == model.copy_for_inference().compute_fingerprint() == before


def test_forward_compiles_as_one_graph(trained):
    torch.compiler.reset()
    model, images = surgseg.create_model(trained.checkpoint, freeze_norms=True), IMAGE[None, :, :53, :77] / 255
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


def test_new_head_keeps_shared_classes(trained):
    scores = surgseg.create_model(trained.checkpoint, classes=["gauze", "needle", "shaft"])(IMAGE[None])
    assert scores.shape[1] == 3
    assert torch.allclose(scores[:, 2], trained.model.predict(IMAGE[None])[:, 0], atol=1e-3)


def test_frozen_encoder_stays_unchanged_after_resume(trained, tmp_path):
    model, trainer = surgseg.create_model(trained.checkpoint, freeze_encoder=True, schedule="constant"), make_trainer()
    trainer.fit(model, make_loader(make_samples(2)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed, trainer = (
        make_small_model(trained.name, **trained.options, freeze_encoder=True, schedule="constant"),
        make_trainer(max_epochs=2),
    )
    trainer.fit(resumed, make_loader(make_samples(2)), ckpt_path=tmp_path / "last.ckpt")
    (tmp_path / "last.ckpt").unlink()
    for before, after in zip(trained.model.get_encoders(), resumed.get_encoders(), strict=True):
        torch.testing.assert_close(before.state_dict(), after.state_dict(), rtol=0, atol=0)
    assert trainer.global_step == 2
    assert not torch.equal(resumed.predict(IMAGE[None]), model.predict(IMAGE[None]))
