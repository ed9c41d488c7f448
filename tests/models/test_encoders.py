"""timm encoders: their normalization, their sources, and `model.encoder`."""

import json

import pytest
import timm
import torch
from factories import make_small_model
from safetensors.torch import load_file, save_file

import surgseg

IMAGE = torch.zeros(1, 3, 64, 64, dtype=torch.uint8).index_fill(3, torch.arange(32), 255)
CONFIG = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.2, 0.1]}


def write_encoder(directory, architecture, **model_args):
    directory.mkdir()
    network = timm.create_model(architecture, **model_args)
    pretrained_cfg = network.pretrained_cfg | CONFIG
    config = {"architecture": architecture, "pretrained_cfg": pretrained_cfg, "model_args": model_args}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), directory / "model.safetensors")
    return directory


def get_stem(model):
    return next(module for module in model.net.modules() if isinstance(module, torch.nn.Conv2d))


def record_red_range(model):
    inputs = []
    with get_stem(model).register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        model.predict(IMAGE)
    return [inputs[0][0, 0].min().item(), inputs[0][0, 0].max().item()]


def test_tagged_encoder_gets_its_own_normalization(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    model = make_small_model("unet", encoder="tf_mobilenetv3_small_100.in1k")
    assert record_red_range(model) == pytest.approx([-1, 1])


@pytest.mark.parametrize("name", ["unet", "nested_unet", "stcn_lite", "dinov2"])
def test_local_encoder_loads_weights_and_normalization_and_reloads_without_source(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_encoder(tmp_path / "encoder", "test_vit" if name == "dinov2" else "resnet10t")
    model = make_small_model(name, encoder="local-dir:encoder")
    assert any(
        torch.equal(get_stem(model).weight, tensor) for tensor in load_file(source / "model.safetensors").values()
    )
    assert record_red_range(model) == pytest.approx([-1, 1])
    model.save_pretrained("model")
    source.rename("gone")
    assert torch.allclose(surgseg.create_model("model").predict(IMAGE), model.predict(IMAGE), atol=1e-5)


def test_hub_encoder_loads_weights_and_reloads_offline(tmp_path, monkeypatch):
    source = write_encoder(tmp_path / "encoder", "resnet10t")
    with monkeypatch.context() as patch:
        patch.setattr("timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: str(source / filename))
        model = make_small_model("unet", encoder="hf-hub:lab/encoder")
    assert torch.equal(get_stem(model).weight, load_file(source / "model.safetensors")["conv1.0.weight"])
    model.save_pretrained(tmp_path / "model")
    assert torch.allclose(surgseg.create_model(tmp_path / "model").predict(IMAGE), model.predict(IMAGE), atol=1e-5)


def test_encoder_with_other_layers_than_its_architecture_is_refused(tmp_path):
    source = write_encoder(tmp_path / "encoder", "resnet10t", act_layer="silu")
    with pytest.raises(ValueError, match="model_args"):
        make_small_model("unet", encoder=f"local-dir:{source}")


def test_model_builds_on_meta_device():
    with torch.device("meta"):
        model = surgseg.create_model("unet", encoder="resnet18")
    assert next(model.parameters()).is_meta


def test_weights_without_normalization_key_use_imagenet(tmp_path):
    source = write_encoder(tmp_path / "encoder", "resnet10t")
    plain, model = make_small_model("unet"), make_small_model("unet", encoder=f"local-dir:{source}")
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model.predict(IMAGE), plain.predict(IMAGE))


@pytest.mark.parametrize("name", surgseg.list_models())
def test_encoder_is_feature_extractor(name):
    encoder = make_small_model(name).eval().encoder
    shapes = [tuple(features.shape[1:3]) for features in encoder(IMAGE.float())]
    expected = zip(encoder.feature_info.channels(), encoder.feature_info.reduction(), strict=True)
    assert shapes == [(channels, 64 // stride) for channels, stride in expected]


@pytest.mark.parametrize("name", ["unet", "stcn_lite.jigsaws"])
@pytest.mark.parametrize("argument", ["num_classes", "classes"])
def test_class_count_error_names_classes(name, argument):
    with pytest.raises((TypeError, ValueError), match=r"\bclasses.*\['shaft', 'jaws'\]"):
        surgseg.create_model(name, **{argument: 3})
