"""Adapters, and an encoder that a card names on the Hub."""

from dataclasses import replace

import huggingface_hub
import pytest
import torch
from factories import make_loader, make_samples, make_small_model, make_trainer
from safetensors.torch import load_file, save_file

import surgseg
from surgseg.utils.files import compute_checksum
from surgseg.zoo import Card, HubWeights

PREFIX = "net.encoder.vit."


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {"adapters"}), ({"adapter_rank": 0}, {"transformer"}), ({"freeze_encoder": True}, set())],
)
def test_adapter_options_select_trained_weights(options, expected):
    model = make_small_model("dinov2", **options)
    before = {name: tensor.clone() for name, tensor in model.net.encoder.state_dict().items()}
    make_trainer().fit(model, make_loader(make_samples(6)))
    changed = [name for name, tensor in model.net.encoder.state_dict().items() if not tensor.equal(before[name])]
    assert {"adapters" if ".up." in name or ".down." in name else "transformer" for name in changed} == expected


@pytest.mark.parametrize(("symmetric", "is_averaged"), [(["shaft", "jaws"], True), (["shaft"], False)])
def test_mirror_averaging_needs_symmetric_classes(symmetric, is_averaged):
    model, images = make_small_model("dinov2", symmetric_classes=symmetric), make_samples(1)[0][0][None]
    assert torch.allclose(model.predict(images.flip(-1)).flip(-1), model.predict(images), atol=1e-4) == is_averaged


@pytest.mark.parametrize("exclusive", [False, True])
def test_new_classes_start_with_low_prior(tmp_path, exclusive):
    make_small_model("dinov2").save_pretrained(tmp_path / "model")
    model = surgseg.create_model(tmp_path / "model", classes=["duct", "artery"], exclusive=exclusive)
    assert torch.allclose(model.probabilities(torch.rand(1, 3, 64, 64)), torch.tensor(0.018), atol=0.001)


def test_load_from_checkpoint_unfreezes_norms_for_new_classes(tmp_path):
    model, trainer = make_small_model("dinov2", freeze_norms=True), make_trainer()
    trainer.fit(model, make_loader(make_samples()))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "last.ckpt", classes=["duct"])
    assert any(isinstance(module, torch.nn.BatchNorm2d) for module in loaded.modules())


def test_convolutional_encoder_is_refused():
    with pytest.raises(ValueError, match="vision transformers"):
        make_small_model("dinov2", encoder="resnet18")


@pytest.fixture
def hub_entry(tmp_path, monkeypatch):
    """Save a model without its transformer, and mock the Hub file that holds it."""
    make_small_model("dinov2").save_pretrained(directory := tmp_path / "model")
    state = load_file(weights := directory / "weights.safetensors")
    hub_keys = [name for name in state if name.startswith(PREFIX) and ".up." not in name and ".down." not in name]
    save_file({name.removeprefix(PREFIX): state.pop(name) for name in hub_keys}, hub_file := tmp_path / "hub_file")
    save_file(state, weights)
    hub = HubWeights(repository="a/b", revision="abc", file="f", sha256=compute_checksum(hub_file), prefix=PREFIX)
    replace(Card.read(directory), sha256=compute_checksum(weights), hub_weights=hub).write(directory)

    def download(repository, file, revision, **_):
        assert (repository, file, revision) == ("a/b", "f", "abc")
        return hub_file.resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return directory, hub_file


def test_hub_encoder_is_fetched_and_saved_copy_works_offline(hub_entry, tmp_path):
    directory, hub_file = hub_entry
    surgseg.create_model(directory).save_pretrained(tmp_path / "copy")
    hub_file.unlink()
    images = make_samples(1)[0][0][None]
    assert torch.equal(
        surgseg.create_model(tmp_path / "copy").predict(images), make_small_model("dinov2").predict(images)
    )
    with pytest.raises(ConnectionError, match="a/b"):
        surgseg.create_model(directory)


def test_hub_encoder_with_wrong_checksum_is_refused(hub_entry):
    directory, hub_file = hub_entry
    save_file({name: tensor + 1 for name, tensor in load_file(hub_file).items()}, hub_file)
    with pytest.raises(ValueError, match="SHA-256"):
        surgseg.create_model(directory)
