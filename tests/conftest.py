import gc
import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The suite runs in two processes.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SURGSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Fail any test that resolves a remote host."""
    remote_hosts, getaddrinfo = [], socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost", None):
            remote_hosts.append(host)
            raise OSError("The tests have no network.")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    yield
    assert not remote_hosts


def pytest_configure(config):
    """Add a filter that, in pyproject.toml, would import torch before its threads are limited."""
    config.addinivalue_line("filterwarnings", "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which would otherwise scan them repeatedly."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """Run each test that takes `device` on the CPU and on any accelerator."""
    if "device" in metafunc.fixturenames:
        from factories import DEVICES

        metafunc.parametrize("device", DEVICES, scope="module")


@pytest.fixture(scope="session")
def real_data():
    if "SURGSEG_DATA" not in os.environ:
        pytest.skip("SURGSEG_DATA is not set")
    return Path(os.environ["SURGSEG_DATA"])


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The first second of the synthetic scene."""
    from surgseg.data.synthetic import write_clip

    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    write_clip(path, seconds=1)
    return path


@pytest.fixture(scope="session")
def zoo_model():
    import surgseg

    return surgseg.create_model("stcn_lite.jigsaws")


@pytest.fixture
def mask_dataset_root(tmp_path):
    from factories import write_mask_dataset

    return write_mask_dataset(tmp_path / "frames")


@pytest.fixture
def operations(tmp_path):
    """Three operations with binary masks, of which the first two also have masks of the parts."""
    from factories import make_scene, save_image

    for operation in range(3):
        for index in range(3):
            image, labels = make_scene(index + operation)
            save_image(tmp_path / f"images/op{operation}/{index}.png", image)
            save_image(tmp_path / f"masks/op{operation}/{index}.png", (labels > 0).astype("uint8"))
            if operation < 2:
                save_image(tmp_path / f"parts/op{operation}/{index}.png", labels)
    return tmp_path


@pytest.fixture(scope="session")
def jigsaws(tmp_path_factory):
    from factories import write_jigsaws

    return write_jigsaws(tmp_path_factory.mktemp("data") / "jigsaws")


@pytest.fixture
def tiny_sam(monkeypatch):
    """Replace SAM by a tiny model of its architecture, with random weights, that finds objects everywhere."""
    import torch
    from transformers import Sam2VideoConfig, Sam2VideoModel

    from surgseg.inference.sam import network

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
        "window_size_per_stage": [8, 4, 2, 2],
    }
    config = Sam2VideoConfig(
        vision_config={"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8]},
        mask_decoder_config={"mlp_dim": 16},
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=16,
        memory_fuser_num_layers=1,
        max_object_pointers_in_encoder=8,
    )
    network.set_input_size(config, 64)
    torch.manual_seed(0)
    model = Sam2VideoModel(config).eval().requires_grad_(False)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.fill_(1)
    model.mask_decoder.upscale_conv2.bias.fill_(1)
    for head in model.mask_decoder.output_hypernetworks_mlps:
        head.proj_out.bias.fill_(1)
    monkeypatch.setattr(network, "load_sam", lambda input_size, device: model)
    return model
