"""`stcn` against the original's outputs for the same pseudo-random weights."""

import zlib

import numpy as np
import pytest
import torch

from surgseg import Tracker, create_model
from surgseg.models import STCN


def generate_weights(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return noise / np.sqrt(np.prod(shape[1:]))
    return {"running_var": 1 + 0.1 * abs(noise), "weight": 1 + 0.1 * noise}.get(name.split(".")[-1], 0.1 * noise)


@pytest.fixture(scope="module")
def original(real_data):
    rows = (line.split("\t") for line in (real_data.parent / "stcn_parity/state_dict.tsv").read_text().splitlines())
    return {
        name: torch.tensor(
            0 if "num_batches" in name else generate_weights(name, [int(n) for n in shape.split("x")])
        ).float()
        for name, shape in rows
    }


@pytest.mark.parametrize("mode", ["joint", "separate"])
def test_probabilities_match_original(original, real_data, tmp_path, mode):
    expected, path = np.load(real_data.parent / "stcn_parity/expected.npz"), tmp_path / "stcn.pth"
    torch.save(original if mode == "joint" else {"network": original}, path)  # The surgical paper's layout.
    tracker = Tracker(STCN.from_original(path, exclusive=mode == "joint"), backend="torch")
    path.unlink()
    tracker.step(expected["frames"][0], dict(zip("ab", expected["masks"], strict=True)))
    for frame, probabilities in zip(expected["frames"][1:], expected[mode], strict=True):
        tracker.step(frame)
        assert np.abs(np.stack(list(tracker.probabilities().values())) - probabilities).max() < 1e-4


def test_checkpoint_with_four_input_channels_loads(original, tmp_path):
    stem = original["value_encoder.conv1.weight"][:, :4]
    torch.save(original | {"value_encoder.conv1.weight": stem}, tmp_path / "old.pth")
    loaded = STCN.from_original(tmp_path / "old.pth").net.value_encoder.conv1.weight
    (tmp_path / "old.pth").unlink()
    assert torch.equal(loaded[:, :4], stem)
    assert not loaded[:, 4].any()


def test_parameter_count_matches_paper():
    assert round(sum(p.numel() for p in create_model("stcn").parameters()) / 1e6, 1) == 54.4
