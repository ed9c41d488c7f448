"""Saving and loading a user's subclass."""

import numpy as np
import pytest
import torch
from factories import CLASSES, SMALL_MODEL_OPTIONS, make_loader, make_samples, make_small_model, make_trainer
from torch import nn

import surgseg
from surgseg.models import ImageModel, STCNLite, UNet

LOADER = make_loader(make_samples(2))
IMAGES, _ = next(iter(LOADER))
UNET_OPTIONS = {"classes": CLASSES, "short_side": 64, **SMALL_MODEL_OPTIONS["unet"]}
STCN_LITE_OPTIONS = {"classes": CLASSES, "short_side": 64, **SMALL_MODEL_OPTIONS["stcn_lite"]}


class WithTemperature(UNet):
    def __init__(self, temperature=1.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.offset = nn.Parameter(torch.zeros(1))

    def logits(self, pixels):
        return super().logits(pixels) / self.hparams.temperature + self.offset


class WithFixedArguments(UNet):
    def __init__(self, extra_loss=None, **kwargs):
        super().__init__(**UNET_OPTIONS, **kwargs)

    def training_step(self, batch, batch_idx):
        self.last_loss = super().training_step(batch, batch_idx)
        return self.last_loss


class WithoutArguments(ImageModel):
    def __init__(self):
        super().__init__(classes=CLASSES, short_side=64)
        self.net = nn.Sequential()
        self.net.encoder, self.net.head = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 2, 1)


class WithOwnStep(STCNLite):
    def setup(self, stage):
        pass

    def on_train_end(self):
        pass

    def compute_error(self, images, targets):
        return nn.functional.mse_loss(self(images)[:, 0], targets.float())

    def training_step(self, batch, batch_idx):
        return self.compute_error(*batch)


class ChangesLayerInHook(UNet):
    def on_fit_start(self):
        self.net.decoder.blocks[-1].conv2[2] = nn.ReLU6()


class ClampsLogits(UNet):
    def logits(self, pixels):
        return super().logits(pixels).clamp(max=1000)


class ChangesMemoryDefaults(STCNLite):
    memory_frames = 3


@pytest.mark.parametrize(
    "create",
    [
        lambda: WithTemperature(3.0, loss=nn.BCEWithLogitsLoss(torch.ones(1)), **UNET_OPTIONS),
        lambda: WithFixedArguments(nn.MSELoss(), learning_rate=np.float64(0.01)),
        lambda: WithOwnStep(**STCN_LITE_OPTIONS),
        WithoutArguments,
    ],
    ids=["own_layers", "fixed_arguments", "own_step", "no_arguments"],
)
def test_subclass_saves_and_reloads(create, tmp_path):
    model, trainer = create(), make_trainer()
    trainer.fit(model, LOADER)
    trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    model.save_pretrained(tmp_path / "model")
    for loaded in (surgseg.create_model(tmp_path / "model"), type(model).load_from_checkpoint(checkpoint)):
        assert type(loaded) is type(model)
        assert loaded.calibration.is_measured
        assert torch.allclose(loaded(IMAGES), model.predict(IMAGES), atol=1e-5)


def save_as_unimported(model, directory):
    model.save_pretrained(directory)
    card = directory / "card.yaml"
    card.write_text(card.read_text().replace(type(model).__name__, "NotImported"))
    return directory


def test_load_falls_back_to_base_class(tmp_path):
    model = WithOwnStep(freeze_norms=True, **STCN_LITE_OPTIONS)
    loaded = surgseg.create_model(save_as_unimported(model, tmp_path))
    assert type(loaded) is STCNLite
    assert torch.allclose(loaded(IMAGES), model.predict(IMAGES), atol=1e-5)


@pytest.mark.parametrize("model_class", [WithTemperature, ChangesLayerInHook, ClampsLogits, ChangesMemoryDefaults])
def test_load_refuses_base_class_that_computes_otherwise(model_class, tmp_path):
    model = model_class(**(UNET_OPTIONS if issubclass(model_class, UNet) else STCN_LITE_OPTIONS))
    model.on_fit_start()
    with pytest.raises(ValueError, match=r"'NotImported'\. If it is your own class, import it"):
        surgseg.create_model(save_as_unimported(model, tmp_path))


def test_subclass_starts_from_base_weights(tmp_path):
    (base := make_small_model("unet")).save_pretrained(tmp_path)
    assert torch.allclose(WithTemperature.from_pretrained(tmp_path, temperature=2)(IMAGES), base.predict(IMAGES) / 2)


def test_own_step_with_other_targets_is_calibrated_on_images():
    model = WithOwnStep(**STCN_LITE_OPTIONS)
    make_trainer().fit(model, make_loader([(image, labels / 7) for image, labels in make_samples(2)]))
    assert model.calibration.is_measured


def test_subclass_may_assign_encoder():
    model = WithoutArguments()
    model.encoder = layer = nn.Identity()
    assert model.encoder is layer
