"""Training by a recipe, and the optimizer that a model conmetrics."""

import csv
import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from factories import (
    CLASSES,
    SMALL_MODEL_OPTIONS,
    compute_iou,
    make_loader,
    make_samples,
    make_scene,
    make_small_model,
    make_trainer,
    read_files,
    write_endovis,
)

import surgseg
from surgseg.cli import main
from surgseg.data import FolderDataModule
from surgseg.models import LogOverlays
from surgseg.models.optimization import build_optimizer
from surgseg.training import run_recipe
from surgseg.training.recipes import RecipeCLI
from surgseg.utils.lightning import pl

RECIPES = [path for root in (surgseg.ZOO, surgseg.ZOO.parent / "recipes") for path in sorted(root.rglob("*.yaml"))]


def write_recipe(path, data, root):
    recipe = {
        "out": str(path.parent / "run"),
        "model": {
            "name": "stcn_lite",
            "options": {"classes": CLASSES, "short_side": 64, **SMALL_MODEL_OPTIONS["stcn_lite"]},
        },
        "data": {"class_path": f"surgseg.data.{data}", "init_args": {"root": str(root)}},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "num_sanity_val_steps": 0},
    }
    path.write_text(yaml.safe_dump(recipe))
    return str(path)


@pytest.fixture
def recipe(mask_dataset_root, tmp_path):
    return write_recipe(tmp_path / "recipe.yaml", "FolderDataModule", mask_dataset_root)


@pytest.fixture
def interrupted_run(recipe, tmp_path):
    """Create the directory of a run that ended after its first checkpoint."""
    run_recipe("fit", ["--config", recipe])
    for name in ("card.yaml", "weights.safetensors"):
        (tmp_path / "run" / name).unlink()
    return tmp_path / "run"


def test_fit_logs_reports_and_saves_best_weights(recipe, tmp_path, capsys):
    unstable_options = [
        "--trainer.max_epochs=6",
        "--model.options.learning_rate=0.3",
        "--model.options.schedule=constant",
    ]
    run_recipe("fit", ["--config", recipe, *unstable_options])
    with (tmp_path / "run/logs/version_0/metrics.csv").open() as log:
        before, *epochs = (float(row["val/iou"]) for row in csv.DictReader(log) if row["val/iou"])
    assert len(epochs) == 6
    assert max(epochs) > epochs[-1]
    assert f"val/iou: {before:.3f} before, {max(epochs):.3f} after" in capsys.readouterr().out
    assert run_recipe("validate", ["--config", recipe])["val/iou"] == pytest.approx(max(epochs), abs=1e-4)
    assert main(["fit", "--config", recipe]) == 1
    assert "already holds a model" in capsys.readouterr().err


@pytest.mark.parametrize("keep", ["best", "last"])
def test_harmful_fine_tuning_keeps_initial_weights(recipe, tmp_path, keep):
    start = make_small_model("unet", learning_rate=1e-2)
    make_trainer().fit(start, make_loader(make_samples(40)))
    start.save_pretrained(tmp_path / "start")
    fields = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    fields |= {"keep": keep, "model": {"name": str(tmp_path / "start"), "options": {"learning_rate": 3.0}}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(fields))
    run_recipe("fit", ["--config", recipe])
    saved = surgseg.create_model(tmp_path / "run")
    assert all(map(torch.equal, saved.parameters(), start.parameters(), strict=True)) == (keep == "best")


@pytest.mark.parametrize(("has_bfloat16", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_bfloat16_needs_native_support(recipe, monkeypatch, has_bfloat16, precision):
    monkeypatch.setattr("surgseg.training.recipes.has_bfloat16", lambda device: has_bfloat16)
    no_steps = ["--trainer.max_epochs=0", "--trainer.limit_val_batches=0"]
    cli = RecipeCLI(["fit", "--config", recipe, "--trainer.precision=bf16-mixed", *no_steps])
    assert cli.trainer.precision == precision


def test_longer_run_resumes(recipe, interrupted_run):
    assert main(["fit", "--config", recipe, "--trainer.max_epochs", "2"]) == 0
    assert torch.load(interrupted_run / "last.ckpt")["global_step"] == 4


def test_run_resumed_after_last_step_is_calibrated(recipe, interrupted_run):
    checkpoint = torch.load(interrupted_run / "last.ckpt")
    checkpoint["state_dict"]["net.head.bias"] += 1
    checkpoint["state_dict"]["calibration.checksum"] = torch.tensor(0)
    del checkpoint["callbacks"]["BestWeights"]
    torch.save(checkpoint, interrupted_run / "last.ckpt")
    run_recipe("fit", ["--config", recipe, "--trainer.limit_val_batches=0"])
    assert surgseg.create_model(interrupted_run).calibration.is_measured


def test_changed_recipe_or_damaged_checkpoint_is_refused(recipe, interrupted_run, capsys):
    def get_error(*changes):
        before = read_files(interrupted_run)
        capsys.readouterr()
        assert main(["fit", "--config", recipe, *changes]) == 1
        assert read_files(interrupted_run) == before
        return capsys.readouterr().err.splitlines()[-1]

    assert "learning_rate 0.001, but the recipe has 0.5" in get_error("--model.options.learning_rate=0.5")
    assert "classes" in get_error("--model.options.classes=[jaws,shaft]")
    assert "batch_size 4, but" in get_error("--data.batch_size=2")
    (interrupted_run / "last.ckpt").write_bytes((interrupted_run / "last.ckpt").read_bytes()[:10_000])
    assert "last.ckpt is damaged" in get_error()


def test_failed_write_keeps_last_checkpoint(recipe, interrupted_run, monkeypatch):
    def write_until_disk_is_full(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    before = (interrupted_run / "last.ckpt").read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    assert main(["fit", "--config", recipe, "--trainer.max_epochs=2"]) == 1
    assert (interrupted_run / "last.ckpt").read_bytes() == before


class Terminate(pl.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        signal.raise_signal(signal.SIGTERM)


def test_terminated_fit_exits_with_143_and_keeps_checkpoint(recipe, tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        run_recipe("fit", ["--config", recipe, "--trainer.max_epochs=9", f"--trainer.callbacks+={__name__}.Terminate"])
    assert exit_info.value.code == 143
    assert surgseg.create_model(tmp_path / "run/last.ckpt").calibration.is_measured
    assert not (tmp_path / "run/card.yaml").exists()


def test_recipe_sets_loss(recipe):
    assert run_recipe("fit", ["--config", recipe, "--model.loss=torch.nn.MSELoss"])["train/loss"] > 10


def test_config_in_working_directory_is_not_overwritten(mask_dataset_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = write_recipe(tmp_path / "config.yaml", "FolderDataModule", mask_dataset_root)
    written = (tmp_path / "config.yaml").read_bytes()
    assert main(["fit", "--config", recipe, "--trainer.logger=false"]) == main(["validate", "--config", recipe]) == 0
    assert (tmp_path / "config.yaml").read_bytes() == written


@pytest.mark.parametrize("path", [path for path in RECIPES if path.name != "card.yaml"], ids=lambda path: path.stem)
def test_committed_recipes_parse(path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", str(path), "--print_config"])
    assert "class_path: surgseg.data." in capsys.readouterr().out


def test_distributed_metrics_equal_single_process(mask_dataset_root, tmp_path):
    model = make_small_model("unet")
    make_trainer(max_epochs=3).fit(model, FolderDataModule(mask_dataset_root, val=0))
    model.save_pretrained(tmp_path / "run")
    recipe = write_recipe(tmp_path / "recipe.yaml", "FolderDataModule", mask_dataset_root)
    arguments = ["--config", recipe, "--data.val", "0.4"]  # Three frames.
    script = tmp_path / "validate.py"
    script.write_text(
        "import json, os, pathlib, sys\nfrom surgseg.training import run_recipe\n"
        "metrics = run_recipe('validate', sys.argv[1:])\n"
        f"pathlib.Path({str(tmp_path)!r}, os.environ.get('LOCAL_RANK', '0')).write_text(json.dumps(metrics))"
    )
    subprocess.run([sys.executable, script, *arguments, "--trainer.devices=2", "--trainer.strategy=ddp"], check=True)
    single, distributed = run_recipe("validate", arguments), json.loads((tmp_path / "0").read_text())
    assert single["val/iou"] > 0
    assert distributed.pop("val/loss") == pytest.approx(single.pop("val/loss"))
    assert distributed == single


def test_distributed_fit_trains_memory_network(mask_dataset_root, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", "FolderDataModule", mask_dataset_root)
    options = ["--trainer.devices=2", "--trainer.strategy=ddp", "--data.batch_size=1"]
    subprocess.run([sys.executable, "-m", "surgseg", "fit", "--config", recipe, *options], check=True)
    assert surgseg.create_model(tmp_path / "run").references.filled


def test_cross_validation_reports_folds_and_mean(tmp_path, capsys):
    recipe = write_recipe(tmp_path / "recipe.yaml", "EndoVis2017DataModule", write_endovis(tmp_path / "ev", "training"))
    out = tmp_path / "folds"
    assert (
        main(["cross-validate", f"--config={recipe}", f"--out={out}", "--tasks=parts", "--set=data.batch_size=6"]) == 0
    )
    rows = [line.split(" | ")[1] for line in capsys.readouterr().out.splitlines() if line.startswith("| parts")]
    assert rows == ["0", "1", "2", "3", "all"]
    model = surgseg.create_model(out / "parts/fold3")
    assert (model.classes, model.exclusive) == (["shaft", "wrist", "claspers"], True)
    assert main(["validate", f"--config={recipe}", f"--out={out}/parts/fold3", "--data.task=parts"]) == 1
    assert "trained with fold=3" in capsys.readouterr().err


@pytest.mark.parametrize("has_callback", [False, True])
def test_wandb_gets_images_only_with_callback(mask_dataset_root, tmp_path, has_callback):
    logger = pl.loggers.WandbLogger(save_dir=tmp_path, offline=True)
    make_trainer(logger=logger, callbacks=[LogOverlays()] * has_callback).fit(
        make_small_model(), FolderDataModule(mask_dataset_root)
    )
    logged = set(logger.experiment.summary.keys())
    logger.experiment.finish()
    assert "val/loss" in logged
    assert bool(list((tmp_path / "wandb").rglob("*.png"))) == has_callback


@pytest.mark.parametrize(
    ("options", "decoder_factor"),
    [
        ({}, 1),
        ({"classes": ["instrument", "duct"]}, 10),
        ({"classes": ["duct"], "decoder_rate_factor": 3}, 3),
        ({"classes": ["duct"], "learning_rate": 1.5e-3}, 2),
    ],
)
def test_decoder_rate_rises_only_for_new_classes(options, decoder_factor):
    model = surgseg.create_model("deeplabv3plus.instruments", **options)
    optimizer = build_optimizer(model, model.hparams, model.get_class_tensor_keys(), model.get_encoders())
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    encoder_rate, decoder_rate = (rates[next(part.parameters())] for part in (model.net.encoder, model.net.decoder))
    assert decoder_rate == pytest.approx(decoder_factor * encoder_rate)
    assert (model.hparams["miss_weight"] > 0) == bool(options)


def test_float32_muon_matches_bfloat16(monkeypatch):
    def compute_update(has_bfloat16):
        monkeypatch.setattr("surgseg.models.optimization.has_bfloat16", lambda device: has_bfloat16)
        torch.manual_seed(0)
        layer = torch.nn.Linear(16, 8)
        before = layer.weight.detach().clone()
        settings = {"optimizer": "muon", "learning_rate": 1, "weight_decay": 0.1, "decoder_rate_factor": 1}
        optimizer = build_optimizer(layer, settings, head=(), encoders=())
        for _ in range(2):
            layer(torch.randn(32, 16)).square().sum().backward()
            optimizer.step()
        return layer.weight.detach() - before

    in_float32, in_bfloat16 = compute_update(False), compute_update(True)
    assert 0 < (in_float32 - in_bfloat16).norm() < 0.1 * in_bfloat16.norm()


def test_nested_unet_learns_with_batch_norms():
    model = make_small_model("nested_unet", norm="batch", learning_rate=1e-2)
    make_trainer().fit(model, make_loader(make_samples(2) * 40))
    image, labels = make_scene(0)
    assert not any(isinstance(module, torch.nn.InstanceNorm2d) for module in model.modules())
    assert compute_iou(model.segment(image)["shaft"], labels == 1) > 0.5
