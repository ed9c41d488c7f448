import os
import shutil

import numpy as np
import pytest
import torch
from factories import make_scene, make_small_model

import surgseg
from surgseg import Segmenter
from surgseg.inference.backends import conversion
from surgseg.inference.backends.graph_cache import MAX_ENTRIES, hash_source_tree, load_entry, store_entry

IMAGE, _ = make_scene(0)


def make_model():
    return make_small_model("unet", encoder="test_resnet").eval()


def compute_scores(model):
    return surgseg.Pipeline(model=model, device="cpu").segmenter.encode(IMAGE).scores


def read_value(directory):
    return (directory / "value").read_bytes()


def write_value(directory):
    (directory / "value").write_bytes(b"0123456789")


def override_logits(model):
    original = model.logits
    model.logits = lambda pixels: original(pixels) + 8


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SURGSEG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def converted_model(tmp_path_factory):
    """Return the directory of a saved model, a cache that holds its graph, and its scores."""
    model_directory, cache_directory = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("cache")
    make_model().save_pretrained(model_directory)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SURGSEG_CACHE", str(cache_directory))
        return model_directory, cache_directory, compute_scores(model_directory)


@pytest.fixture
def cached_model(converted_model, cache_directory, tmp_path):
    """Return a private copy of the saved model, whose graph is in `cache_directory`, and its scores."""
    model_directory, filled_cache, scores = converted_model
    shutil.copytree(filled_cache, cache_directory)
    return shutil.copytree(model_directory, tmp_path / "model"), scores


def test_model_in_memory_reuses_graph_of_saved_model(cached_model, monkeypatch):
    model_directory, expected = cached_model
    monkeypatch.setattr(conversion, "convert_stage", lambda *_: pytest.fail("The graph was converted again."))
    assert np.array_equal(compute_scores(surgseg.create_model(model_directory)), expected)


def test_changed_weights_invalidate_graph(cached_model):
    model_directory, original_scores = cached_model
    model = make_model()
    model.net.segmentation_head[0].bias.data += 8
    model.save_pretrained(model_directory, overwrite=True)
    assert np.allclose(compute_scores(model_directory), original_scores + 8, atol=0.2)


def test_zeroed_block_in_graph_weights_causes_reconversion(cached_model, cache_directory):
    model_directory, expected = cached_model
    (path,) = cache_directory.rglob("graph.bin")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert np.array_equal(compute_scores(model_directory), expected)
    assert path.read_bytes() == content


def test_truncated_index_is_rebuilt(cached_model, cache_directory):
    model_directory, expected = cached_model
    for path in (cache_directory / "graph_index").glob("*/*"):
        os.truncate(path, path.stat().st_size // 2)
    assert np.array_equal(compute_scores(model_directory), expected)


def test_patched_instance_has_separate_graph(cached_model):
    model_directory, original_scores = cached_model
    model = surgseg.create_model(model_directory)
    override_logits(model)
    assert np.allclose(compute_scores(model), original_scores + 8, atol=0.2)
    assert np.array_equal(compute_scores(model_directory), original_scores)


def test_patched_class_does_not_poison_saved_model(cached_model, cache_directory):
    model_directory, original_scores = cached_model
    shutil.rmtree(cache_directory / "graph_index")
    model_class = type(make_model())
    original_logits = model_class.logits
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(model_class, "logits", lambda self, pixels: original_logits(self, pixels) + 8)
        assert np.allclose(compute_scores(model_directory), original_scores + 8, atol=0.2)
    assert np.array_equal(compute_scores(model_directory), original_scores)


def find_norm(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d))


@pytest.mark.parametrize(
    "modify",
    [
        override_logits,
        lambda model: model.net.register_forward_hook(lambda module, inputs, logits: logits.clamp(max=1000)),
        lambda model: setattr(find_norm(model), "eps", 0.1),
        lambda model: model.normalization.pixel_mean.add_(1),
    ],
    ids=["method", "hook_without_effect_on_input", "attribute", "unsaved_buffer"],
)
def test_stage_hash_detects_modification(modify):
    model = make_model()
    original_hash = conversion.hash_stage(model, "scores", [IMAGE[None]])
    modify(model)
    assert conversion.hash_stage(model, "scores", [IMAGE[None]]) != original_hash


def test_stage_hash_ignores_instance_and_input_values():
    hashes = {conversion.hash_stage(make_model(), "scores", [make_scene(index)[0][None]]) for index in range(2)}
    assert len(hashes) == 1


def test_source_hash_covers_every_subpackage(tmp_path):
    path = tmp_path / "new_package/nested/layers.py"
    path.parent.mkdir(parents=True)
    path.write_text("STRIDE = 1")
    original_hash = hash_source_tree(tmp_path)
    path.write_text("STRIDE = 2")
    assert hash_source_tree(tmp_path) != original_hash


@pytest.mark.parametrize("file_name", ["value", "checksum.txt"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda path: path.unlink(), lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"01234\xff6789")],
    ids=["deleted", "empty", "one_byte"],
)
def test_corrupt_entry_is_cache_miss(cache_directory, file_name, corrupt):
    store_entry("graphs", "key", write_value)
    assert load_entry("graphs", "key", read_value) == b"0123456789"
    corrupt(next(cache_directory.rglob(file_name)))
    assert load_entry("graphs", "key", read_value) is None


def test_least_recently_used_entry_is_evicted(cache_directory):
    store_entry("graphs", "used", write_value)
    for index in range(MAX_ENTRIES - 1):
        (cache_directory / "graphs" / str(index)).mkdir()
    for directory in (cache_directory / "graphs").iterdir():
        os.utime(directory, (0, 1000 * directory.name.isdigit()))
    load_entry("graphs", "used", read_value)
    store_entry("graphs", "new", write_value)
    assert len(list((cache_directory / "graphs").iterdir())) == MAX_ENTRIES
    assert load_entry("graphs", "used", read_value)


def test_unwritable_cache_is_ignored(cache_directory):
    cache_directory.write_text("a file")
    assert Segmenter(make_model()).step(IMAGE).keys() == {"shaft", "jaws"}
