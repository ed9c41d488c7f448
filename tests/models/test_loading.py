"""Creating, saving and loading models by name."""

import os
import shutil

import huggingface_hub
import pytest
import torch
from factories import CLASSES, make_loader, make_samples, make_small_model, make_trainer, read_files
from torch import nn

import surgseg
from surgseg.models import UNet
from surgseg.zoo import read_cards, verify_entries


@pytest.fixture
def saved(tmp_path):
    make_small_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_model_lists_match_wildcards():
    assert surgseg.list_models("stcn*") == ["stcn", "stcn_lite"]
    assert surgseg.list_pretrained("*.jigsaws") == ["deeplabv3plus.jigsaws", "stcn_lite.jigsaws"]


def test_unknown_name_error_lists_names():
    with pytest.raises(FileNotFoundError, match=r"stcn_lite\.jigsaws"):
        surgseg.create_model("stcn_lite.jigsaw")


def test_pipeline_refuses_untrained_architecture():
    with pytest.raises(FileNotFoundError, match="no trained weights"):
        surgseg.Pipeline(model="unet")


def test_zoo_entries_verify_and_are_small():
    assert len(list(verify_entries())) == len(read_cards()) == 10
    for name in surgseg.list_pretrained():
        assert (surgseg.ZOO / name / "weights.safetensors").stat().st_size < 16e6
        card = read_cards(name)[name]
        assert card.architecture == name.split(".")[0]
        assert card.hub_weights or surgseg.create_model(name).classes == card.config["classes"]


def test_save_needs_overwrite_to_replace_model(saved):
    before = read_files(saved)
    with pytest.raises(FileExistsError):
        make_small_model(classes=["other"]).save_pretrained(saved)
    assert read_files(saved) == before
    make_small_model(classes=["other"]).save_pretrained(saved, overwrite=True)
    assert surgseg.create_model(saved).classes == ["other"]


def test_damaged_weights_are_refused(saved):
    with (saved / "weights.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    with pytest.raises(ValueError, match="SHA-256"):
        surgseg.create_model(saved)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version: 1", "format_version: 2", "upgrade"),
        ("architecture: stcn_lite", "architecture: os.system", "Unknown architecture"),
        ("architecture: stcn_lite", "architecture: !!python/name:os.getcwd", "not a valid model card"),
        ("width: 8", "width: 16", "don't fit"),
        ("width: 8", "depth: 8", "lacks: depth"),
    ],
)
def test_invalid_card_is_refused(saved, old, new, message):
    card = saved / "card.yaml"
    card.write_text(card.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        surgseg.create_model(saved)


def test_loaded_model_is_independent_of_weights_file(tmp_path):
    directory = shutil.copytree(surgseg.ZOO / "stcn_lite.jigsaws", tmp_path / "model")
    model, weights = surgseg.create_model(directory), directory / "weights.safetensors"
    expected = model.calibration.ranges.clone()
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(model.calibration.ranges, expected)


@pytest.fixture
def checkpoint(tmp_path):
    loss, trainer = nn.BCEWithLogitsLoss(pos_weight=torch.full((2, 1, 1), 50.0)), make_trainer()
    trainer.fit(make_small_model("unet", head_rate_factor=3.0, miss_weight=0.0, loss=loss), make_loader(make_samples()))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt"


def test_checkpoint_loads_with_other_loss_and_class_order(checkpoint):
    images = torch.rand(1, 3, 64, 96)
    for load in (surgseg.create_model, UNet.load_from_checkpoint):
        loaded = load(checkpoint, classes=CLASSES[::-1], loss=nn.BCEWithLogitsLoss(pos_weight=torch.ones(2, 1, 1)))
        assert loaded.loss.pos_weight.max() == 1
        assert torch.allclose(loaded(images).flip(1), load(checkpoint)(images), atol=1e-6)


def test_load_from_checkpoint_gives_settings_of_create_model(checkpoint):
    for options in ({}, {"classes": ["duct"]}, {"classes": ["duct"], "miss_weight": 0.0}):
        loaded = UNet.load_from_checkpoint(checkpoint, **options)
        assert loaded.config == surgseg.create_model(checkpoint, **options).config
        assert loaded.hparams["decoder_rate_factor"] == (3 if options else 1)


def test_load_from_checkpoint_on_instance_is_refused():
    with pytest.raises(TypeError, match="on the class"):
        make_small_model().load_from_checkpoint("last.ckpt")


def test_inherited_terms_are_not_repeated():
    model = make_small_model()
    for terms in ("A.", "", "B.", "A.\n\nB."):
        model.inherit_terms(terms)
    assert model.terms == "A.\n\nB."


def test_card_cannot_trigger_encoder_download(saved):
    card = saved / "card.yaml"
    card.write_text(card.read_text().replace("conv_small", "conv_small.e2400_r224_in1k"))
    assert surgseg.create_model(saved).hparams["encoder"] == "mobilenetv4_conv_small"


def test_checkpoint_runs_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"surgseg": CreatesDirectory()}, tmp_path / "hostile.ckpt")
    with pytest.raises(ValueError, match="would run code"):
        surgseg.create_model(tmp_path / "hostile.ckpt")
    assert not (tmp_path / "ran").exists()


def test_hub_name_fetches_only_card_and_weights(saved, tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns, **_):
        assert (repository, revision) == ("lab/model", "v2")
        (tmp_path / "hub").mkdir()
        for name in allow_patterns:
            shutil.copy(saved / name, tmp_path / "hub")
        return tmp_path / "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert surgseg.create_model("hf-hub:lab/model@v2").classes == ["shaft", "jaws"]
