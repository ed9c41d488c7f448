"""A model under Lightning's features. The last test runs most of them again under the other Lightning package."""

import os
import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
from factories import (
    CLASSES,
    SMALL_MODEL_OPTIONS,
    make_loader,
    make_samples,
    make_scene,
    make_small_model,
    make_trainer,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import surgseg
from surgseg.data import FolderDataModule
from surgseg.models import STCNLite, UNet
from surgseg.utils.lightning import pl

LOADER = make_loader(make_samples(4))
IMAGES, LABELS = next(iter(LOADER))
PACKAGE = pl.__name__.partition(".")[0]


def load_zoo_model(**options):
    return surgseg.create_model("stcn_lite.jigsaws", short_side=64, **options)


def get_running_statistics(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items() if "running_" in key}


class Wrapper(pl.LightningModule):
    def __init__(self, rate=1e-3):
        super().__init__()
        self.segmenter = load_zoo_model().train()
        self.untrained = STCNLite(**SMALL_MODEL_OPTIONS["stcn_lite"])

    def training_step(self, batch, batch_idx):
        return self.segmenter(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_stochastic_weight_averaging_keeps_frozen_statistics(is_wrapped):
    module = Wrapper() if is_wrapped else load_zoo_model(classes=CLASSES)
    model = module.segmenter if is_wrapped else module
    expected = get_running_statistics(model)
    averaging = pl.callbacks.StochasticWeightAveraging(1e-4, swa_epoch_start=1)
    make_trainer(max_epochs=2, callbacks=[averaging]).fit(module, LOADER)
    torch.testing.assert_close(get_running_statistics(model), expected, rtol=0, atol=0)


def test_update_bn_on_averaged_copy_keeps_statistics_of_frozen_encoder():
    model = make_small_model("unet", freeze_encoder=True)
    model.encoder.bn1.running_mean.fill_(0.5)
    averaged = AveragedModel(model)
    update_bn(LOADER, averaged)
    torch.testing.assert_close(get_running_statistics(averaged.module.encoder), get_running_statistics(model.encoder))


def test_update_bn_keeps_scores_of_frozen_norms():
    model = load_zoo_model()
    expected = model.predict(IMAGES)
    update_bn(LOADER, model)
    assert torch.equal(model.predict(IMAGES), expected)


def test_update_bn_estimates_unfrozen_norms():
    model = load_zoo_model(freeze_norms=False)
    before = get_running_statistics(model)
    update_bn(LOADER, model)
    assert not any(torch.equal(tensor, before[key]) for key, tensor in get_running_statistics(model).items())


@pytest.mark.parametrize("freeze_norms", [False, True])
@pytest.mark.parametrize("name", ["stcn_lite.jigsaws", "stcn_lite.endoscopy"])
def test_sync_batchnorm_conversion_and_reversal_keep_scores(name, freeze_norms):
    model = surgseg.create_model(name, short_side=64, freeze_norms=freeze_norms)
    expected, keys = model.predict(IMAGES), list(model.state_dict())
    plugin = pl.plugins.TorchSyncBatchNorm()  # What `sync_batchnorm=True` applies, and only on GPUs.
    torch.testing.assert_close(plugin.apply(model).predict(IMAGES), expected)
    assert freeze_norms or any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    torch.testing.assert_close(plugin.revert(model).predict(IMAGES), expected)
    assert list(model.state_dict()) == keys


DDP_SCRIPT = """
import {package} as pl
import torch
import surgseg

model = surgseg.create_model("stcn_lite", classes=["shaft", "jaws"], short_side=64, width=8, reference_tokens=24)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False)
trainer.fit(model, surgseg.data.FolderDataModule("frames", batch_size=1))
model.save_pretrained("all_ranks")
for path in ("all_ranks", trainer.checkpoint_callback.best_model_path):
    loaded = surgseg.create_model(path)
    assert loaded.calibration.is_measured and torch.equal(loaded.net.head.weight, model.net.head.weight)
if trainer.is_global_zero:
    model.save_pretrained("rank_zero")
open(f"finished_{{trainer.global_rank}}", "w").close()
trainer.strategy.barrier()
"""


def test_save_pretrained_under_ddp_works_from_all_ranks_and_from_rank_zero(mask_dataset_root, tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT.format(package=PACKAGE))
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, timeout=600)
    assert sorted(path.name for path in tmp_path.glob("finished_*")) == ["finished_0", "finished_1"]
    assert surgseg.create_model(tmp_path / "rank_zero").classes == CLASSES


@pytest.mark.parametrize("compiled_part", ["model", "encoder", "in_trainer"])
def test_compiled_model_tracks_like_uncompiled(compiled_part):
    model = make_small_model()
    compiled = torch.compile(model, backend="eager")
    if compiled_part == "encoder":
        model.net.encoder, compiled = torch.compile(model.net.encoder, backend="eager"), model
    if compiled_part == "in_trainer":
        with torch.compiler.set_stance("force_eager"):
            make_trainer().fit(compiled, LOADER)
    plain = make_small_model()
    plain.load_state_dict({key.replace("_orig_mod.", ""): value for key, value in model.state_dict().items()})
    trackers = [surgseg.Tracker(each, start="prompts", backend="torch") for each in (compiled, plain)]
    model.net.head.bias.data += 5  # A tracker has a copy of its own.
    for tracker in trackers:
        tracker.track(IMAGES, {"shaft": LABELS[0] == 1})
    assert (trackers[0].probabilities()["shaft"] == trackers[1].probabilities()["shaft"]).all()


def test_compiled_model_trains_like_uncompiled():
    losses = []
    for wrap in (lambda model: model, partial(torch.compile, backend="eager")):
        trainer = make_trainer()
        trainer.fit(wrap(make_small_model("unet")), LOADER)
        losses.append(trainer.callback_metrics["train/loss"])
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("wrap", [nn.Sequential, torch.compile], ids=["wrapped", "compiled"])
def test_state_dict_runs_no_layer(wrap):
    model, calls = load_zoo_model().train(), []
    model(IMAGES).square().mean().backward()
    torch.optim.Adam(model.parameters(), 1e-2).step()
    model.net.head.register_forward_hook(lambda *_: calls.append(1))
    wrap(model).state_dict()
    assert not calls


def count_eval_frames(max_epochs, directory):
    model, frame_counts = make_small_model("unet", short_side=32), []
    model.net.encoder.register_forward_hook(
        lambda encoder, inputs, _: frame_counts.append(0 if encoder.training else len(inputs[0]))
    )
    trainer = make_trainer(max_epochs=max_epochs, enable_checkpointing=True, default_root_dir=directory)
    trainer.fit(model, make_loader(make_samples(2) * 8, batch_size=16))
    return sum(frame_counts)


def test_calibration_cost_does_not_grow_with_epochs(tmp_path):
    assert count_eval_frames(3, tmp_path / "long") == count_eval_frames(1, tmp_path / "short")


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_kept_checkpoints_are_calibrated_for_their_own_weights(tmp_path, save_weights_only):
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path, every_n_train_steps=1, save_top_k=-1, save_last=True, save_weights_only=save_weights_only
    )
    model = make_small_model(learning_rate=0.1)
    make_trainer(callbacks=[saver], enable_checkpointing=True).fit(model, make_loader(make_samples(2) * 2))
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == 3
    for saved in map(surgseg.create_model, paths):
        stored_ranges, stored_keys = saved.calibration.ranges, saved.references.keys.clone()
        surgseg.training.derive(saved, make_loader(make_samples(2) * 2))
        torch.testing.assert_close(stored_ranges, saved.calibration.ranges, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(stored_keys, saved.references.keys, rtol=1e-3, atol=1e-3)


class ReplacesActivation(UNet):
    def configure_model(self):
        self.net.decoder.blocks[-1].conv2[2] = nn.Tanh()


def test_layer_changed_in_configure_model_is_restored_or_refused(tmp_path):
    model = ReplacesActivation(classes=CLASSES, short_side=64, **SMALL_MODEL_OPTIONS["unet"])
    make_trainer().fit(model, LOADER)
    model.save_pretrained(tmp_path)
    loaded = surgseg.create_model(tmp_path)
    card = tmp_path / "card.yaml"
    card.write_text(card.read_text().replace("ReplacesActivation", "NotImported"))
    with pytest.raises(ValueError, match="import it first"):
        surgseg.create_model(tmp_path)
    torch.testing.assert_close(loaded.predict(IMAGES), model.predict(IMAGES))


@pytest.mark.parametrize("step", [1, -1], ids=["class_first", "class_last"])
def test_unlabelled_pixels_train_in_any_batch_order(step):
    labels = LABELS.clone()
    labels[1], labels[:, :4] = 0, 255
    samples, trainer = list(zip(IMAGES, labels, strict=True))[::step], make_trainer()
    trainer.fit(make_small_model(), make_loader(samples, batch_size=1))
    assert trainer.global_step == 2


@pytest.mark.parametrize("command", ["fit", "validate", "test"])
def test_masks_of_only_0_and_255_are_refused(command):
    loader = make_loader([(image, 255 * (labels > 0)) for image, labels in make_samples(4)])
    with pytest.raises(ValueError, match=r"the value 255.*mask > 0"):
        getattr(make_trainer(), command)(make_small_model(), loader)


def test_fine_tuned_model_inherits_terms(tmp_path):
    expected = surgseg.create_model("stcn_lite.endoscopy").terms
    model, trainer = surgseg.create_model("stcn_lite.endoscopy", classes=CLASSES, short_side=64), make_trainer()
    trainer.fit(model, LOADER)
    trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    model.save_pretrained(tmp_path / "model")
    loaded = [*map(surgseg.create_model, (checkpoint, tmp_path / "model")), STCNLite.load_from_checkpoint(checkpoint)]
    assert "commercial" in expected
    assert [each.terms for each in loaded] == [expected] * 3


def record_modes(model, *modules):
    modes = set()
    callback = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: modes.add(tuple(module.training for module in modules))
    )
    trainer = make_trainer(max_epochs=2, num_sanity_val_steps=1, callbacks=[callback])
    trainer.validate(model, LOADER, verbose=False)
    trainer.fit(model, LOADER, LOADER)
    return modes


def test_fit_keeps_submodule_in_eval_mode():
    model = make_small_model("unet")
    model.net.encoder.eval()
    model.segment(IMAGES[0])
    assert record_modes(model, model.net.encoder, model.net.decoder) == {(False, True)}


def test_fit_trains_model_in_eval_mode_except_norms_without_gradients():
    model = make_small_model("unet").eval()
    model.encoder.requires_grad_(False)
    assert record_modes(model, model.encoder.bn1, model.net.decoder) == {(False, True)}


def test_submodules_keep_their_own_train_method():
    model = load_zoo_model()
    assert not [module for module in model.modules() if "train" in vars(module)]


@pytest.mark.parametrize("name", ["unet", "stcn_lite"])
def test_averaged_weights_get_their_own_ranges(tmp_path, name):
    model, saver = make_small_model(name, learning_rate=0.1), pl.callbacks.ModelCheckpoint(tmp_path)
    trainer = make_trainer(callbacks=[pl.callbacks.WeightAveraging(), saver], enable_checkpointing=True)
    trainer.fit(model, LOADER)
    saved = surgseg.create_model(saver.best_model_path)
    stored_ranges = saved.calibration.ranges
    surgseg.training.derive(saved, LOADER)
    torch.testing.assert_close(stored_ranges, saved.calibration.ranges, rtol=1e-3, atol=1e-3)
    assert trainer.validate(model, LOADER, verbose=False)[0]["val/loss"] > 0


def test_backbone_finetuning_unfreezes_encoder():
    model = make_small_model("unet")
    model.backbone, before = model.net.encoder, model.net.encoder.model.conv1[0].weight.clone()
    finetuning = pl.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)
    make_trainer(max_epochs=2, callbacks=[finetuning]).fit(model, LOADER)
    assert not torch.equal(model.net.encoder.model.conv1[0].weight, before)


@pytest.mark.parametrize("has_callback", [False, True])
def test_wrapped_model_is_calibrated_only_with_callback(tmp_path, has_callback):
    callbacks = [surgseg.models.CalibrationCallback()] if has_callback else []
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    make_trainer(callbacks=[*callbacks, saver], enable_checkpointing=True).fit(Wrapper(), LOADER)
    loaded = Wrapper.load_from_checkpoint(saver.best_model_path).segmenter
    assert loaded.copy_for_inference().calibration.is_measured == has_callback
    assert surgseg.Pipeline(model=loaded, backend="torch").step(make_scene(1)[0]).doubt == ""


def test_wrapper_arguments_stay_out_of_config():
    assert "rate" not in Wrapper().untrained.hparams


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightning_cli_builds_trains_and_reloads_model(mask_dataset_root, tmp_path):
    config = {
        "model": {"classes": CLASSES, "short_side": 64, "width": 8, "reference_tokens": 24},
        "data": {"root": str(mask_dataset_root)},
        "trainer": {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": str(tmp_path), "logger": False},
    }
    cli = import_module(f"{pl.__name__}.cli").LightningCLI(STCNLite, FolderDataModule, args=config, run=False)
    cli.trainer.fit(cli.model, cli.datamodule)
    assert surgseg.create_model(cli.trainer.checkpoint_callback.best_model_path).config == cli.model.config


def test_recipe_runs_with_callback_of_selected_package(mask_dataset_root, tmp_path):
    arguments = [
        f"--out={tmp_path / 'run'}",
        "--model.name=stcn_lite",
        "--model.options={classes: [shaft, jaws], short_side: 64, width: 8}",
        "--data=surgseg.data.FolderDataModule",
        f"--data.root={mask_dataset_root}",
        "--trainer.max_epochs=1",
        f"--trainer.callbacks+={pl.__name__}.callbacks.LearningRateMonitor",
    ]
    surgseg.training.run_recipe("fit", arguments)
    assert surgseg.create_model(tmp_path / "run").calibration.is_measured


def test_model_warns_when_other_package_is_imported(monkeypatch):
    other_module = "lightning.pytorch" if PACKAGE == "pytorch_lightning" else "pytorch_lightning"
    monkeypatch.setitem(sys.modules, other_module, pl)
    with pytest.warns(UserWarning, match=f"SURGSEG_LIGHTNING={other_module.partition('.')[0]}"):
        make_small_model()


@pytest.mark.skipif(PACKAGE == "lightning", reason="This is the inner run")
def test_integration_after_import_of_lightning(tmp_path):
    selection = "not (update_bn or state_dict or calibration_cost or backbone or tracks_like or own_ranges)"
    arguments = [__file__, "-k", selection, "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    code = (
        "import sys, surgseg, lightning, pytest\n"
        "assert issubclass(surgseg.models.UNet, lightning.LightningModule)\n"
        f"sys.exit(pytest.main({arguments!r}))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PL_"))}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
