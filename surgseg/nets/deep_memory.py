"""A class-agnostic memory network that tracks any prompted object, in real time on a CPU."""

import math
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.nets.layers import conv3x3, conv_norm_relu, upsample
from surgseg.nets.memory_net import Features, flatten_tokens, repeat_per_object
from surgseg.nets.stcn_lite import INITIAL_LOGIT, SUBPIXELS, PriorNet

APPEARANCE_CHANNELS = 48
"""The key channels that are matched with the prompts. The others are matched with the latest frame."""
MOTION_CHANNELS = 24
POSITION_PERIODS = (128, 32)
"""Periods of the keys' positional encoding, in grid cells."""
INITIAL_KEY_NORM = 4.0
"""A perfect match has the square of this as its similarity."""
C16, C8, C4 = 64, 32, 16
"""The decoder's channels per object, at strides 16, 8 and 4."""


class _RefinementBlock(nn.Module):
    """Doubles the resolution of each object's features, modulated by the features that all objects share."""

    def __init__(self, in_channels: int, channels: int, conv_count: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(in_channels, channels, 1)
        self.merge = nn.Sequential(*(conv_norm_relu(channels, channels) for _ in range(conv_count)))

    @override
    def forward(self, x: Tensor, shared: Tensor) -> Tensor:
        gain, offset = shared.chunk(2, 1)
        return self.merge(upsample(self.reduce(x)) * (1 + gain) + offset)


class DeepMemoryNet(PriorNet):
    """Decodes each object from three memory readouts alone, without the prior.

    1. The latest frame, which must be last in memory, gives the object's previous position.
    2. The earlier frames, including the prompts, give its appearance anywhere in the frame, for re-detection.
    3. The mean appearances of the object and of its background cover the parts that match no token.

    A frame's features are the prior, the decoder's shared features at strides 4, 8 and 16, and the deep features.
    The arguments are those of `PriorNet`.
    """

    key_channels = APPEARANCE_CHANNELS + MOTION_CHANNELS + 4 * len(POSITION_PERIODS)
    value_channels = 32

    def __init__(self, num_classes: int, encoder: str, width: int) -> None:
        super().__init__(num_classes, encoder, width)
        fine_channels, coarse_channels = self.encoder.channels
        self.shared4 = nn.Conv2d(fine_channels, 2 * C4, 1)
        self.shared8 = nn.Conv2d(fine_channels, 2 * C8, 2, stride=2)
        self.shared16 = conv_norm_relu(coarse_channels + 2 * C8, C16 + C8)
        self.key = nn.Conv2d(C16 + C8, APPEARANCE_CHANNELS + MOTION_CHANNELS, 1)
        self.log_sharpness = nn.Parameter(torch.full((2,), math.log(INITIAL_KEY_NORM)))
        self.locality = nn.Parameter(torch.tensor([2.0, 1.0]))

        self.value_of_shape = nn.Conv2d(1, C16, 8, stride=8)
        self.value_of_look = nn.Conv2d(2 * C8, C16, 1)
        self.value = nn.Sequential(nn.ReLU(), nn.Conv2d(C16, self.value_channels - 1, 1))

        self.context = nn.Conv2d(C16 + C8, C16, 1)
        self.from_readout = conv_norm_relu(2 * (self.value_channels + 1) + APPEARANCE_CHANNELS + C16, C16, 1)
        self.spread = nn.ModuleList(conv_norm_relu(C16, C16, dilation=rate) for rate in (1, 2, 4, 1))
        self.from_whole_frame = nn.Conv2d(C16, C16, 1)
        self.refine8, self.refine4 = _RefinementBlock(C16, C8, 2), _RefinementBlock(C8, C4, 1)
        self.mask = conv3x3(C4, SUBPIXELS)
        self.mask.bias = nn.Parameter(torch.full((SUBPIXELS,), INITIAL_LOGIT))

    @override
    def encode_frame(self, image: Tensor, window: Tensor) -> tuple[Tensor, Features]:
        fine, coarse, deep = self.encoder(image, window)
        shared8 = self.shared8(fine)
        shared16 = self.shared16(torch.cat([coarse, F.avg_pool2d(shared8, 2)], 1))
        appearance, motion = self.key(shared16).split([APPEARANCE_CHANNELS, MOTION_CHANNELS], 1)
        appearance_norm, motion_norm = self.log_sharpness.exp()
        position = _compute_positional_encoding(appearance) * self.locality.repeat_interleave(4)[:, None, None]
        parts = (
            appearance_norm * F.normalize(appearance),
            motion_norm * F.normalize(motion),
            position.expand(len(appearance), -1, -1, -1),
        )
        key = torch.cat(parts, 1).to(appearance.dtype)
        return key, (self._compute_prior(fine), self.shared4(fine), shared8, self.context(shared16), deep)

    @override
    def encode_masks(self, features: Features, masks: Tensor, others: Tensor) -> Tensor:
        # A token's first channel is the fraction of its cell that the mask covers.
        _, _, shared8, shared16, _ = features
        object_count, flat_masks = masks.shape[1], masks.flatten(0, 1)[:, None]
        signed_masks = 2 * F.avg_pool2d(flat_masks, 4) - 1
        contrast = F.avg_pool2d(repeat_per_object(shared8, object_count) * signed_masks, 2)
        hidden = self.value_of_shape(flat_masks) + self.value_of_look(contrast)
        hidden = hidden + repeat_per_object(shared16, object_count)
        values = torch.cat([F.avg_pool2d(flat_masks, 8), self.value(hidden)], 1)
        return values.reshape(masks.shape[0], -1, *values.shape[1:])

    @override
    def read_memory(self, key: Tensor, memory_keys: Tensor, memory_values: Tensor) -> Tensor:
        batch_size, _, height, width = key.shape
        cell_count, query = height * width, flatten_tokens(key)
        appearance, memory_appearance = query[..., :APPEARANCE_CHANNELS], memory_keys[..., :APPEARANCE_CHANNELS]

        latest_keys = memory_keys[:, -cell_count:, APPEARANCE_CHANNELS:]
        similarity = query[..., APPEARANCE_CHANNELS:] @ latest_keys.transpose(1, 2)
        latest_readout = _attend(similarity, memory_values[:, -cell_count:])

        # The latest frame would always match best, so the first prompt replaces it.
        keys, values = (
            torch.cat([memory[:, :-cell_count], _slice_first_tokens(memory, cell_count)], 1)
            for memory in (memory_appearance, memory_values)
        )
        earlier_readout = _attend(appearance @ keys.transpose(1, 2), values)

        coverage = memory_values[..., 0].transpose(1, 2)
        contrast = _average_tokens(coverage, memory_appearance) - _average_tokens(1 - coverage, memory_appearance)
        prototype_readout = appearance[:, :, None] * contrast[:, None]

        readout = torch.cat([latest_readout, earlier_readout, prototype_readout], 3)
        return readout.permute(0, 2, 3, 1).reshape(batch_size, readout.shape[2], -1, height, width)

    @override
    def decode(self, features: Features, readout: Tensor, class_ids: Tensor) -> Tensor:
        batch_size, object_count = readout.shape[:2]
        shared4, shared8, shared16 = (repeat_per_object(shared, object_count) for shared in features[1:-1])
        shared16 = shared16.expand(batch_size * object_count, -1, -1, -1)
        x = self.from_readout(torch.cat([readout.flatten(0, 1), shared16], 1))
        x = x + self.from_whole_frame(x.amax((2, 3), keepdim=True))
        for layer in self.spread:
            x = x + layer(x)
        logits = F.pixel_shuffle(self.mask(self.refine4(self.refine8(x, shared8), shared4)), 2)
        return logits.reshape(batch_size, object_count, *logits.shape[2:])


def _compute_positional_encoding(feature_map: Tensor) -> Tensor:
    """Return sinusoids (1, 4 * periods, h, w) whose dot product decreases with the distance between two cells."""
    height, width = feature_map.shape[-2:]
    ys, xs = (torch.arange(n, device=feature_map.device, dtype=torch.float32) for n in (height, width))
    grid = torch.stack([xs.expand(height, -1), ys[:, None].expand(-1, width)])
    angles = [grid * (2 * math.pi / period) for period in POSITION_PERIODS]
    return torch.cat([wave for angle in angles for wave in (angle.cos(), angle.sin())])[None]


def _attend(similarity: Tensor, values: Tensor) -> Tensor:
    """Return the readout (B, cells, N, C + 1) of `values` (B, tokens, N, C) under `similarity` (B, cells, tokens).

    The last channel is the normalized maximum similarity.
    """
    batch_size, cell_count, _ = similarity.shape
    object_count, channels = values.shape[2:]
    readout = (similarity.softmax(2) @ values.flatten(2)).reshape(batch_size, cell_count, object_count, channels)
    max_similarity = similarity.amax(2)[..., None, None] / INITIAL_KEY_NORM**2
    return torch.cat([readout, max_similarity.expand(-1, -1, object_count, -1).to(readout.dtype)], 3)


def _slice_first_tokens(memory: Tensor, count: int) -> Tensor:
    """Return up to `count` tokens. A Python slice would be elided from a graph traced on a one-frame memory."""
    return torch.ops.aten.slice(memory, 1, 0, count)


def _average_tokens(weights: Tensor, tokens: Tensor) -> Tensor:
    """Return the means (B, N, C) of `tokens` (B, tokens, C) under `weights` (B, N, tokens)."""
    return (weights / (weights.sum(2, keepdim=True) + 0.1)) @ tokens
