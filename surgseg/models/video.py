"""The base of memory networks for video object segmentation, which train on clips and carry references."""

from collections.abc import Sequence
from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.media.arrays import IGNORE_INDEX
from surgseg.models.base import SegmentationModel
from surgseg.models.batch import PROMPTED_FRACTION, ClipBatch, SampleFormat, create_full_frame_window
from surgseg.models.calibration import UNCALIBRATED, compute_checksum
from surgseg.models.masks import compute_coverage
from surgseg.nets.memory_net import Features, MemoryNet, add_background_logit, convert_to_logits, flatten_tokens
from surgseg.transforms.geometric import synthesize_clips

_MAX_REFERENCE_FRAMES = 4


class References(nn.Module):
    """A few training frames as memory tokens, which let a memory network start without a prompt. No pixels are kept.

    Args:
        net: The network that encodes them.
        class_count: The number of classes.
        token_count: The number of tokens.
        has_checksum: Whether the tokens are dropped once the weights change. A network with a prior needs no
            checksum: it segments its classes without the tokens, or is trained with them as constants.

    Attributes:
        keys: The keys (tokens, C).
        values: The values (classes, tokens, C).
        filled: 1 once there are tokens. It is a float because weight averaging cannot take booleans.
        checksum: `compute_checksum` of the weights that encoded the tokens, if `has_checksum`.
    """

    checksum: Tensor | None
    keys: Tensor
    values: Tensor
    filled: Tensor

    def __init__(self, net: MemoryNet, class_count: int, token_count: int, has_checksum: bool) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(token_count, net.key_channels))
        self.register_buffer("values", torch.zeros(class_count, token_count, net.value_channels))
        self.register_buffer("filled", torch.tensor(0.0))
        self.register_buffer("checksum", torch.tensor(UNCALIBRATED) if has_checksum else None)

    def get_memory(self, class_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Get the tokens in the memory's layout.

        Args:
            class_ids: The objects' classes (B, N). An id past the last class gets zeros.

        Returns:
            Keys (B, tokens, C) and values (B, tokens, N, C).
        """
        values = F.pad(self.values, (0, 0, 0, 0, 0, 1))[class_ids].transpose(1, 2)
        return self.keys.expand(len(class_ids), -1, -1), values

    def fill(self, keys: Tensor, values: Tensor, priorities: Tensor) -> None:
        """Keep the tokens with the highest priority. Too few are repeated.

        Args:
            keys: Candidate keys (M, C).
            values: Their values (M, classes, C).
            priorities: Their priorities (M,).
        """
        order = priorities.argsort(descending=True, stable=True)
        indices = order[torch.arange(len(self.keys), device=order.device) % len(order)]
        self.keys.copy_(keys[indices])
        self.values.copy_(values[indices].transpose(0, 1))
        self.filled.fill_(1)


class VideoModel(SegmentationModel):
    """A subclass calls `set_net`. With `exclusive`, objects are tracked jointly, as in the original STCN."""

    net: MemoryNet
    has_references = True
    mask_stride: ClassVar[int] = 1
    """The stride of the network's masks."""
    memory_every = 5
    """The tracker's default interval between stored frames."""
    memory_frames: ClassVar[int] = 20
    """The tracker's default number of stored frames."""
    has_prior: ClassVar[bool] = False
    """Whether a frame's first feature is its single-frame logits, and its last the input of the interframe prior."""
    classes_need_prior = False
    """Whether the memory serves prompted objects only."""
    needs_prompt = True
    """Whether each training clip must begin with a labelled frame."""

    def set_net(self, net: MemoryNet, clip_length: int, reference_tokens: int) -> None:
        """Set the network, and allocate its references.

        Args:
            net: The network.
            clip_length: The number of frames in a training clip.
            reference_tokens: The number of tokens of training frames that the model carries.
        """
        self.net, self.clip_length = net, clip_length
        self.references = References(net, len(self.classes), reference_tokens, has_checksum=not self.has_prior)

    @override
    def get_encoders(self) -> list[nn.Module]:
        return [self.net.encoder]

    @override
    def get_class_tensor_keys(self) -> list[str]:
        return ["references.values"]

    @override
    def get_inference_settings(self) -> dict[str, Any]:
        names = ("mask_stride", "memory_every", "memory_frames", "has_prior", "classes_need_prior")
        return super().get_inference_settings() | {name: getattr(self, name) for name in names}

    @property
    @override
    def sample_format(self) -> SampleFormat:
        return SampleFormat(self.classes, self.frame_scale, self.clip_length, self.needs_prompt)

    def encode(self, pixels: Tensor, window: Tensor | None = None) -> tuple[Tensor, Features]:
        """Encode frames.

        Args:
            pixels: RGB images (B, 3, H, W) from 0 to 255.
            window: Their crop windows (B, 4). By default they are full frames.

        Returns:
            The key (B, C, h, w), and the features that all objects share.
        """
        window = create_full_frame_window(pixels) if window is None else window
        return self.net.encode_frame(self.normalize(pixels), window)

    def to_prompt_logits(self, masks: Tensor, image_size: Sequence[int]) -> Tensor:
        """Convert prompts to the logits that a perfect network would give.

        Args:
            masks: Boolean masks (B, N, H, W) of any size.
            image_size: The input image's height and width.

        Returns:
            Logits (B, N, h, w) at `mask_stride`.
        """
        return convert_to_logits(compute_coverage(masks, [side // self.mask_stride for side in image_size]))

    def to_class_logits(self, object_logits: Tensor) -> Tensor:
        """Convert the network's logits to the form that `logits` returns.

        Args:
            object_logits: Logits (B, N, h, w).

        Returns:
            The same, after a background channel if the model is exclusive.
        """
        return add_background_logit(object_logits) if self.exclusive else object_logits

    @override
    def logits(self, pixels: Tensor) -> Tensor:
        return self.to_class_logits(self.compute_frame_logits(*self.encode(pixels)))

    def compute_frame_logits(self, key: Tensor, features: Features) -> Tensor:
        """Segment frames that have no earlier frame, by default from the references.

        Args:
            key: The frames' key, as from `encode`.
            features: Their shared features.

        Returns:
            Logits (B, classes, h, w).
        """
        class_ids = self._get_all_class_ids(key)
        return self.net.segment(key, features, *self.references.get_memory(class_ids), class_ids)

    def _get_all_class_ids(self, key: Tensor) -> Tensor:
        return torch.arange(len(self.classes), device=key.device).expand(len(key), -1)

    # Training

    @override
    def shared_step(self, clips: ClipBatch) -> tuple[Tensor, Tensor]:
        if self.training and clips.length == 1 and self.clip_length > 1:
            clips = self._synthesize_clips(clips)
        if clips.length > 1 and self.clip_length > 1:
            return self._track_clips(clips)
        key, features = self.encode(clips.pixels.flatten(0, 1), clips.window.flatten(0, 1))
        logits = self.to_class_logits(self.compute_frame_logits(key, features))
        loss = self.compute_mask_loss(logits, clips.masks.flatten(0, 1))
        return loss, logits.detach().unflatten(0, (-1, clips.length))

    def assign_class_ids(self, masks: Tensor, is_prompted: Tensor) -> Tensor:
        """Assign a class to each object of a training batch.

        Args:
            masks: The clips' masks (B, T, N, H, W).
            is_prompted: Whether each clip (B,) begins with a labelled frame.

        Returns:
            Class ids (B, N). The id past the last class means none.
        """
        channels = torch.arange(masks.shape[2], device=masks.device)
        return channels.clamp(max=len(self.classes)).expand(len(is_prompted), -1)

    def compute_frame_loss(self, features: Features, logits: Tensor, masks: Tensor) -> Tensor:
        """Compute the loss of one time step.

        Args:
            features: The frames' shared features.
            logits: The objects' logits (B, N, h, w).
            masks: Their masks (B, N, H, W).

        Returns:
            A scalar.
        """
        return self.compute_mask_loss(self.to_class_logits(logits), masks)

    @torch.compiler.disable  # It samples with NumPy and OpenCV, whose every call would be a graph break.
    def _synthesize_clips(self, frames: ClipBatch) -> ClipBatch:
        prompted_fraction = 1 if self.needs_prompt else PROMPTED_FRACTION
        pixels, masks = synthesize_clips(frames.pixels[:, 0], frames.masks[:, 0], self.clip_length, prompted_fraction)
        return ClipBatch(pixels, masks, frames.window.expand(-1, self.clip_length, -1))

    def _track_clips(self, clips: ClipBatch) -> tuple[Tensor, Tensor]:
        # Steps through each clip as the tracker would. A labelled first frame is the prompt.
        first_masks = clips.masks[:, 0]
        is_prompted = (first_masks != IGNORE_INDEX).flatten(1).any(1)
        class_ids = self.assign_class_ids(clips.masks, is_prompted)
        (key, features), *later_frames = self._encode_clips(clips)
        logits = self.to_prompt_logits(first_masks == 1, clips.pixels.shape[-2:])
        memory, losses = [], []
        if not (self.needs_prompt and (self.training or self.classes_need_prior)):
            memory.append(self.references.get_memory(class_ids))
            unprompted_logits = self.net.segment(key, features, *memory[0], class_ids)
            logits = torch.where(is_prompted[:, None, None, None], logits, unprompted_logits.detach())
            if self.training:  # A video's first frame has only the references, which hold only the classes.
                is_classless = (class_ids == len(self.classes))[..., None, None]
                targets = first_masks.masked_fill(is_classless, IGNORE_INDEX)
                losses.append(self.compute_frame_loss(features, unprompted_logits, targets))
        for index, encoded in enumerate(later_frames, 1):
            memory.append((flatten_tokens(key), self.net.memorize(features, logits, self.exclusive)))
            keys, values = (torch.cat(parts, 1) for parts in zip(*memory, strict=True))
            key, features = encoded
            logits = self.net.segment(key, features, keys, values, class_ids)
            losses.append(self.compute_frame_loss(features, logits, clips.masks[:, index]))
        return torch.stack(losses).mean(), self.to_class_logits(logits.detach())[:, None]

    def _encode_clips(self, clips: ClipBatch) -> list[tuple[Tensor, Features]]:
        # The key and the features of each time step, from one pass over all frames.
        key, features = self.encode(*(x.transpose(0, 1).flatten(0, 1) for x in (clips.pixels, clips.window)))
        steps = zip(*(x.chunk(clips.length) for x in (key, *features)), strict=True)
        return [(step[0], step[1:]) for step in steps]

    # Calibration

    @override
    def run_all_layers(self, frame: ClipBatch) -> Tensor:
        key, features, values = self._memorize_frame(frame)
        return self.net.segment(key, features, flatten_tokens(key), values, self._get_all_class_ids(key))

    @override
    def update_references(self, frames: Sequence[ClipBatch]) -> None:
        keys, values, priorities = [], [], []
        with self.eval_mode():
            for frame in _select_reference_frames(frames, len(self.classes)):
                key, _, frame_values = self._memorize_frame(frame)
                keys.append(flatten_tokens(key)[0])
                values.append(frame_values[0])
                priorities.append(_compute_token_priorities(compute_coverage(frame.masks[:, 0] == 1, key.shape[-2:])))
            self.references.fill(torch.cat(keys), torch.cat(values), torch.cat(priorities))
        if self.references.checksum is not None:
            self.references.checksum.fill_(compute_checksum(self.net.state_dict(prefix="net.")))

    def _memorize_frame(self, frame: ClipBatch) -> tuple[Tensor, Features, Tensor]:
        # The key, the features and the values (1, tokens, classes, C). Predictions replace missing labels.
        key, features = self.encode(frame.pixels[:, 0], frame.window[:, 0])
        masks = frame.masks[:, 0, : len(self.classes)]
        logits = self.to_prompt_logits(masks == 1, frame.pixels.shape[-2:])
        is_unlabelled = (masks == IGNORE_INDEX).flatten(2).all(2)
        if is_unlabelled.any():
            logits = torch.where(is_unlabelled[..., None, None], self.compute_frame_logits(key, features), logits)
        return key, features, self.net.memorize(features, logits, self.exclusive)


def _select_reference_frames(frames: Sequence[ClipBatch], class_count: int) -> list[ClipBatch]:
    # Greedily, the frames that together show the most of each class.
    areas = torch.stack([(frame.masks[0, 0, :class_count] == 1).sum((1, 2)) for frame in frames]).float()
    indices: list[int] = []
    for _ in range(min(_MAX_REFERENCE_FRAMES, len(frames))):
        gains = (areas[indices].sum(0) + areas).log1p().sum(1)
        gains[indices] = -1
        indices.append(int(gains.argmax()))
    return [frames[index] for index in indices]


def _compute_token_priorities(coverage: Tensor) -> Tensor:
    # For coverage (1, N, h, w): the objects first, then their surroundings and a regular sample of the background.
    is_object = (coverage.amax(1, keepdim=True) > 0).float()
    priorities = 2 * is_object + F.avg_pool2d(is_object, 5, stride=1, padding=2)
    priorities[..., 2::5, 2::5] += 1
    return priorities.flatten()
