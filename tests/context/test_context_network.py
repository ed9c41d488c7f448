import numpy as np
import torch

from surgseg.context import Task
from surgseg.context.network import EnsembleRunner, EnsembleWeights
from surgseg.context.training import (
    STEPS_PER_BLOCK,
    ClipSampler,
    LabelledSequence,
    RecurrentNetwork,
    encode_clips,
    train_network,
)
from surgseg.context.transforms import FeatureSpace


def observe_rows(weights, rows):
    runner = EnsembleRunner(weights.to_float32())
    for row in rows:
        runner.observe(row[None])
    return runner


def make_sampler(rows, targets):
    return ClipSampler(Task("custom", (), {}), FeatureSpace(["a.parts", "b.parts"]), [LabelledSequence(rows, targets)])


def test_numpy_ensemble_matches_mean_of_torch_networks():
    torch.manual_seed(0)
    rows = np.random.default_rng(0).normal(size=(STEPS_PER_BLOCK, 4)).astype(np.float32)
    rows[::3, 1] = np.nan
    quantiles = np.linspace([-2] * 4, [2] * 4, 7, dtype=np.float32)
    inputs, networks = encode_clips(rows[None], quantiles), [RecurrentNetwork(4, 5).eval() for _ in range(2)]
    causal, look_ahead = torch.stack([torch.cat(network(inputs)) for network in networks]).mean(dim=0).detach()
    weights = EnsembleWeights.concatenate([network.export_weights(quantiles, inputs[0]) for network in networks])

    runner = observe_rows(weights, rows)
    assert np.allclose([runner.predict_next(0)[0][0] for _ in rows], causal, atol=1e-3)
    runner = observe_rows(weights, rows)
    logits = [runner.predict_next(remaining)[0][0] for remaining in range(len(rows) - 1, 0, -1)]
    assert np.allclose(logits, look_ahead[:-1], atol=1e-3)


def test_only_look_ahead_head_learns_future_target():
    rows = np.random.default_rng(0).normal(size=(1000, 2)).repeat(4, axis=0).astype(np.float32)
    targets = np.roll(rows[:, [1]] > 0, -4).astype(int)
    weights = train_network(make_sampler(rows[:-300], targets[:-300]), [2], update_count=80)

    def compute_accuracy(look_ahead_steps):
        runner = observe_rows(weights, rows[-300:])
        return np.mean([runner.predict_next(look_ahead_steps)[0].argmax() == target for target in targets[-300:-12, 0]])

    assert compute_accuracy(12) > 0.7
    assert compute_accuracy(0) < 0.62


def test_training_preserves_global_rng_state():
    expected = torch.get_rng_state()
    train_network(make_sampler(np.ones((9, 2), np.float32), np.zeros((9, 1), int)), [2], update_count=1)
    assert torch.equal(torch.get_rng_state(), expected)
