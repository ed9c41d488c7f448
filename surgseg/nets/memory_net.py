"""The base class of space-time memory networks, with the memory readout and soft aggregation."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Features = tuple[Tensor, ...]
EPSILON = 1e-7


class MemoryNet(nn.Module, ABC):
    """Segments the objects of a frame by matching it to encoded earlier frames.

    In shapes, B is the batch size, N the number of objects, and (h, w) the grid of keys. A token is one grid cell of
    one frame in memory.
    """

    encoder: nn.Module
    key_channels: int
    value_channels: int
    top_k: int | None = None
    """In evaluation mode, each cell attends only to this many of its nearest tokens."""

    @abstractmethod
    def encode_frame(self, image: Tensor, window: Tensor) -> tuple[Tensor, Features]:
        """Encode a frame, independently of the objects.

        Args:
            image: The normalized frame, (B, 3, H, W).
            window: Its left, top, right and bottom edge (B, 4), in a whole frame that spans -1 to 1.

        Returns:
            The key (B, key_channels, h, w), and the features that all objects share.
        """

    @abstractmethod
    def encode_masks(self, features: Features, masks: Tensor, others: Tensor) -> Tensor:
        """Encode the objects' masks as memory values.

        Args:
            features: The frame's features, from `encode_frame`.
            masks: Soft masks, (B, N, H, W).
            others: For each object, the sum of the other objects' masks, (B, N, H, W).

        Returns:
            The values, (B, N, value_channels, h, w).
        """

    @abstractmethod
    def decode(self, features: Features, readout: Tensor, class_ids: Tensor) -> Tensor:
        """Decode a memory readout.

        Args:
            features: The frame's features, from `encode_frame`.
            readout: The output of `read_memory`, (B, N, C, h, w).
            class_ids: Each object's class index, (B, N). An object without a class has the number of classes.

        Returns:
            Logits (B, N, H, W), at the resolution at which `encode_masks` takes masks.
        """

    def read_memory(self, key: Tensor, memory_keys: Tensor, memory_values: Tensor) -> Tensor:
        """Attend to the memory. All objects share one affinity, the negative squared distance between keys.

        Args:
            key: The frame's key, (B, key_channels, h, w).
            memory_keys: The keys in memory, (B, tokens, key_channels).
            memory_values: The values in memory, (B, tokens, N, value_channels).

        Returns:
            The readout, (B, N, C, h, w).
        """
        batch_size, _, height, width = key.shape
        scale = self.key_channels**-0.5
        query = flatten_tokens(key) * (2 * scale)
        affinity = query @ memory_keys.transpose(1, 2) - (memory_keys.square().sum(2) * scale)[:, None]
        values = memory_values.flatten(2)
        if self.top_k is None or self.training:
            readout = affinity.softmax(2) @ values
        else:
            top_affinity, indices = affinity.topk(min(self.top_k, affinity.shape[2]), dim=2)
            weights = top_affinity.softmax(2).to(values.dtype)
            readout = torch.stack(
                [
                    F.embedding_bag(indices[i], values[i], per_sample_weights=weights[i], mode="sum")
                    for i in range(batch_size)
                ]
            )
        return readout.transpose(1, 2).reshape(batch_size, -1, self.value_channels, height, width)

    def segment(self, key: Tensor, features: Features, keys: Tensor, values: Tensor, class_ids: Tensor) -> Tensor:
        """Segment the objects that are in memory.

        Args:
            key: The frame's key, (B, key_channels, h, w).
            features: The frame's features.
            keys: The keys in memory, (B, tokens, key_channels).
            values: The values in memory, (B, tokens, N, value_channels).
            class_ids: Each object's class index, (B, N).

        Returns:
            Logits, (B, N, H, W).
        """
        return self.decode(features, self.read_memory(key, keys, values), class_ids)

    def memorize(self, features: Features, logits: Tensor, exclusive: bool) -> Tensor:
        """Encode a frame's aggregated masks for storage in memory.

        Args:
            features: The frame's features.
            logits: The objects' logits, (B, N, H, W).
            exclusive: Whether the objects compete for each pixel.

        Returns:
            Values, (B, h * w, N, value_channels).
        """
        masks = aggregate_logits(logits, exclusive).to(features[0].dtype)
        others = masks.sum(1, keepdim=True) - masks if exclusive else torch.zeros_like(masks)
        return self.encode_masks(features, masks, others).flatten(3).permute(0, 3, 1, 2)


def flatten_tokens(key: Tensor) -> Tensor:
    """Convert a key to the memory's layout.

    Args:
        key: A key, (B, C, h, w).

    Returns:
        Its tokens, (B, h * w, C).
    """
    return key.flatten(2).transpose(1, 2)


def convert_to_logits(probabilities: Tensor) -> Tensor:
    """Invert the sigmoid, with clamping.

    Args:
        probabilities: Values from 0 to 1, of any shape.

    Returns:
        Finite float32 logits of that shape.
    """
    clamped = probabilities.float().clamp(EPSILON, 1 - EPSILON)
    return (clamped / (1 - clamped)).log()  # OpenVINO cannot convert torch.logit


def add_background_logit(logits: Tensor) -> Tensor:
    """Prepend the logit of no object being present.

    Args:
        logits: Independent logits of the objects, (B, N, H, W).

    Returns:
        Softmax logits, (B, 1 + N, H, W).
    """
    probabilities = logits.float().sigmoid()
    return convert_to_logits(torch.cat([(1 - probabilities).prod(1, keepdim=True), probabilities], 1))


def aggregate_logits(logits: Tensor, exclusive: bool) -> Tensor:
    """Apply STCN's soft aggregation.

    Args:
        logits: Independent logits of the objects, (B, N, H, W).
        exclusive: Whether the objects compete. Otherwise each competes only with its own background, which doubles
            its logit.

    Returns:
        Probabilities, (B, N, H, W).
    """
    return add_background_logit(logits).softmax(1)[:, 1:] if exclusive else (2 * logits).sigmoid()


def repeat_per_object(shared: Tensor, object_count: int) -> Tensor:
    """Align per-frame features with a batch that has one entry per object.

    Args:
        shared: Features, (B, C, h, w).
        object_count: Objects per frame, N.

    Returns:
        Features (B * N, C, h, w). If B is 1, `shared` itself, which broadcasts without a copy.
    """
    return shared if shared.shape[0] == 1 else shared.repeat_interleave(object_count, 0)
