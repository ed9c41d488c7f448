"""Trains one recurrent network with torch on augmented clips, and exports it to NumPy arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from surgseg.context.labels import Codes
from surgseg.context.network import INPUTS_PER_FEATURE, QUANTILE_LEVELS, EnsembleWeights, InputEncoder, LayerWeights
from surgseg.context.tasks import UNKNOWN, Task
from surgseg.context.transforms import (
    AugmentationRange,
    FeatureSpace,
    FloatArray,
    HorizontalFlip,
    RunningCentering,
    get_flipped_output_order,
    is_viewpoint_invariant,
)
from surgseg.utils.muon import Float32Muon

STEPS_PER_BLOCK = 20
"""In training, the backward LSTM restarts at this interval, so it learns every shorter look-ahead."""
_BATCH_SIZE, _STEPS_PER_CLIP = 16, 80
_FULL_AUGMENTATION = AugmentationRange(zoom=(0.8, 1.45), speed=(0.75, 1.8), max_rotation=0.12, max_shift=25)
_SPEED_AUGMENTATION = AugmentationRange(zoom=(1, 1), speed=(0.75, 1.4), max_rotation=0, max_shift=0)
_WIDTH = 96
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP_UPDATES = 8e-3, 0.5, 20
_INPUT_NOISE, _DROPOUT = 0.1, 0.2
"""Both are constant within a clip, to simulate another surgeon or segmenter."""
_WHITENING_BATCH_COUNT = 12
_VARIANCE_FLOOR = 0.01
"""Whitening adds this fraction of the mean variance to the variance in every direction."""


class LabelledSequence(NamedTuple):
    """One view of a trial.

    Attributes:
        values: The features (steps, features).
        targets: The codes or class indices (steps, outputs), with -1 for unlabelled.
    """

    values: FloatArray
    targets: Codes


class ClipSampler:
    """Samples batches of clips at random offsets and speeds, and from random viewpoints if the task allows.

    Args:
        task: The task.
        space: The geometric types of the features.
        sequences: The training sequences.

    Attributes:
        values: The concatenated features of all sequences (steps, features).
    """

    def __init__(self, task: Task, space: FeatureSpace, sequences: Sequence[LabelledSequence]) -> None:
        self.values = np.vstack([sequence.values for sequence in sequences])
        self._targets = np.vstack([sequence.targets for sequence in sequences])
        self._lengths = np.array([len(sequence.values) for sequence in sequences])
        self._space = space
        self._augmentation = _FULL_AUGMENTATION if is_viewpoint_invariant(task) else _SPEED_AUGMENTATION

    def sample(self, rng: np.random.Generator) -> tuple[FloatArray, Codes]:
        """Sample a batch. A clip that overruns its sequence repeats the last time step.

        Args:
            rng: The random number generator.

        Returns:
            The features (clips, steps, features) and the targets (clips, steps, outputs).
        """
        transform = self._augmentation.sample(_BATCH_SIZE, rng)
        sequence_indices = rng.choice(len(self._lengths), (_BATCH_SIZE, 1), p=self._lengths / self._lengths.sum())
        offsets = (np.arange(_STEPS_PER_CLIP) * transform.speed[:, 0]).astype(int)
        last_steps = self._lengths[sequence_indices] - 1
        max_starts = np.maximum(last_steps - offsets[:, -1:], 0)
        margin = _STEPS_PER_CLIP // 2  # oversamples the two ends of a sequence
        starts = rng.integers(-margin, max_starts + margin).clip(0, max_starts)
        first_rows = self._lengths.cumsum() - self._lengths
        rows = first_rows[sequence_indices] + np.minimum(starts + offsets, last_steps)
        return self._space.augment(self.values[rows], transform), self._targets[rows]


class RecurrentNetwork(nn.Module):
    """The trainable counterpart of one network in `EnsembleWeights`.

    Args:
        feature_count: The number of input features.
        class_count: The total number of classes of all outputs.
    """

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.dense = nn.Linear(INPUTS_PER_FEATURE * feature_count, _WIDTH)
        self.forward_lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.backward_lstm = nn.LSTM(2 * _WIDTH, _WIDTH // 2, batch_first=True)
        self.causal_head = nn.Linear(2 * _WIDTH, class_count)
        self.look_ahead_head = nn.Linear(2 * _WIDTH + _WIDTH // 2, class_count)

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits of both heads.

        Args:
            clips: Encoded inputs (clips, steps, inputs), with `steps` a multiple of `STEPS_PER_BLOCK`.

        Returns:
            The causal logits, and the logits with a look-ahead to the end of each block, both (clips, steps, classes).
        """
        if self.training:
            clips = clips + _INPUT_NOISE * torch.randn_like(clips[:, :1])
        dense = self._apply_dropout(self.dense(self._apply_dropout(clips)).relu())
        past, _ = self.forward_lstm(dense)
        embedding = self._apply_dropout(torch.cat([past, dense], dim=2))
        blocks = embedding.reshape(-1, STEPS_PER_BLOCK, 2 * _WIDTH)
        future, _ = self.backward_lstm(blocks.flip(1))
        future = self._apply_dropout(future.flip(1).reshape(*clips.shape[:2], -1))
        return self.causal_head(embedding), self.look_ahead_head(torch.cat([embedding, future], dim=2))

    @torch.no_grad()
    def export_weights(self, quantiles: FloatArray, reference_inputs: Tensor) -> EnsembleWeights:
        """Export the network as an ensemble of one.

        Args:
            quantiles: The quantiles with which its inputs were encoded (7, features).
            reference_inputs: The in-distribution inputs (steps, inputs) against which novelty is measured.

        Returns:
            The weights, in float16.
        """
        state = self.state_dict()

        def export_layer(weight_name: str) -> LayerWeights:
            return _pack_layer(state[weight_name].T, state[weight_name.replace("weight", "bias")])

        dense = self.dense(reference_inputs).relu()
        whitening = _compute_whitening(dense)
        return EnsembleWeights(
            quantiles=quantiles[None],
            dense=export_layer("dense.weight"),
            forward_input=export_layer("forward_lstm.weight_ih_l0"),
            forward_memory=export_layer("forward_lstm.weight_hh_l0"),
            backward_input=export_layer("backward_lstm.weight_ih_l0"),
            backward_memory=export_layer("backward_lstm.weight_hh_l0"),
            live=export_layer("causal_head.weight"),
            ahead=export_layer("look_ahead_head.weight"),
            whitening=_pack_layer(whitening, -dense.mean(dim=0) @ whitening),
        )

    def _apply_dropout(self, activations: Tensor) -> Tensor:
        # Variational dropout: the mask is constant over the time steps of a clip.
        return activations * F.dropout(torch.ones_like(activations[:, :1]), _DROPOUT, self.training)


def create_views(task: Task, space: FeatureSpace, values: NDArray[np.float64], codes: Codes) -> list[LabelledSequence]:
    """Create the views of a trial that the networks are trained on.

    Args:
        task: The task.
        space: The geometric types of the features.
        values: The trial's features (steps, features).
        codes: Its labels (steps, outputs).

    Returns:
        For a viewpoint-invariant task, the centred trial and its mirror image. Otherwise only the trial itself.
    """
    if not is_viewpoint_invariant(task):
        return [LabelledSequence(values.astype(np.float32), codes)]
    centering = RunningCentering(space)
    centred = np.array([centering.step(row) for row in values], np.float32)
    flipped_codes = codes[:, get_flipped_output_order(codes.shape[1])]
    return [LabelledSequence(centred, codes), LabelledSequence(HorizontalFlip(space).apply(centred), flipped_codes)]


def train_network(
    sampler: ClipSampler, class_counts: Sequence[int], update_count: int, seed: int = 0
) -> EnsembleWeights:
    """Train one network deterministically, without changing torch's global random state.

    Args:
        sampler: The training clips, whose targets are class indices or -1.
        class_counts: The number of classes of each output.
        update_count: The number of optimizer updates.
        seed: Seeds the initialization, the sampling and the dropout.

    Returns:
        An ensemble of one network.
    """
    quantiles = _compute_quantiles(sampler.values)
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network = RecurrentNetwork(sampler.values.shape[1], sum(class_counts))
        optimizers = _create_optimizers(network)
        for update in range(update_count):
            values, targets = sampler.sample(rng)
            causal_logits, look_ahead_logits = network(encode_clips(values, quantiles))
            loss = _compute_loss(causal_logits, torch.from_numpy(targets), class_counts)
            loss += _compute_loss(look_ahead_logits, torch.from_numpy(targets), class_counts)
            network.zero_grad()
            loss.backward()
            warm_up, decay = (update + 1) / _WARM_UP_UPDATES, 1 - update / update_count
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warm_up, decay)
                optimizer.step()
    batches = [encode_clips(sampler.sample(rng)[0], quantiles) for _ in range(_WHITENING_BATCH_COUNT)]
    return network.export_weights(quantiles, torch.cat(batches).flatten(0, 1))


def encode_clips(clips: FloatArray, quantiles: FloatArray) -> Tensor:
    """Encode a batch of clips with `InputEncoder`.

    Args:
        clips: Features (clips, steps, features).
        quantiles: Each feature's quantiles in the training data (7, features).

    Returns:
        The network's inputs (clips, steps, 4 * features).
    """
    encoder = InputEncoder(quantiles[:, None])
    return torch.from_numpy(np.stack([encoder.step(values) for values in clips.swapaxes(0, 1)], axis=1))


def _compute_quantiles(values: FloatArray) -> FloatArray:
    is_always_missing = np.isnan(values).all(axis=0)
    return np.nanquantile(np.where(is_always_missing, 0, values), QUANTILE_LEVELS, axis=0).astype(np.float32)


def _create_optimizers(network: RecurrentNetwork) -> list[torch.optim.Optimizer]:
    matrices = [parameter for parameter in network.parameters() if parameter.ndim == 2]
    biases = [parameter for parameter in network.parameters() if parameter.ndim == 1]
    return [
        Float32Muon(matrices, _LEARNING_RATE, _WEIGHT_DECAY, momentum=0.9),
        torch.optim.Adam(biases, _LEARNING_RATE, betas=(0.9, 0.95)),
    ]


def _compute_loss(logits: Tensor, targets: Tensor, class_counts: Sequence[int]) -> Tensor:
    # The mean cross-entropy of logits (clips, steps, classes) against targets (clips, steps, outputs).
    output_logits = logits.flatten(0, 1).split(list(class_counts), dim=1)
    losses = [
        F.cross_entropy(output, targets[..., index].flatten(), ignore_index=UNKNOWN, reduction="none")
        for index, output in enumerate(output_logits)
    ]
    return torch.stack(losses).mean()


def _compute_whitening(samples: Tensor) -> Tensor:
    # The matrix that gives centred samples (n, width) a variance of at most 1 in every direction.
    variances, directions = torch.linalg.eigh(torch.cov(samples.T))
    return directions / (variances + _VARIANCE_FLOOR * variances.mean() + 1e-4).sqrt()


def _pack_layer(weight: Tensor, bias: Tensor) -> LayerWeights:
    return torch.vstack([weight, bias])[None].half().numpy()
