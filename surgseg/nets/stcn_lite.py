"""A memory network for the CPU, which does nearly all of its work once per frame instead of once per object."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.nets.layers import conv3x3, conv_norm_relu, create_timm_encoder, upsample
from surgseg.nets.memory_net import Features, MemoryNet, repeat_per_object

SUBPIXELS = 4
"""Masks are at stride 2, and are represented as this many channels at stride 4."""
INITIAL_LOGIT = -4.0
"""Initial bias of a mask head: objects cover about 2% of a frame."""


def _compute_coordinates(window: Tensor, feature_map: Tensor) -> Tensor:
    """Return the x and y (B, 2, h, w) of each cell of `feature_map`, in the whole frame that `window` refers to."""
    height, width = feature_map.shape[-2:]
    ys, xs = ((torch.arange(n, device=window.device) + 0.5) / n for n in (height, width))
    grid = torch.stack([xs.expand(height, -1), ys[:, None].expand(-1, width)])
    start, end = window[:, :2, None, None], window[:, 2:, None, None]
    return (2 * (start + (end - start) * grid)).to(feature_map.dtype)


class FeaturePyramid(nn.Module):
    """A timm backbone with a top-down path. Coordinate channels let it distinguish left from right objects.

    Args:
        backbone: The timm model name.
        width: Channels at stride 4.
    """

    def __init__(self, backbone: str, width: int) -> None:
        super().__init__()
        self.backbone = create_timm_encoder(backbone, strides=(4, 8, 16, 32))
        c4, c8, c16, c32 = self.backbone.feature_info.channels()
        self.channels = (width, c16 + 2 * width)
        self.lateral32 = conv_norm_relu(c32, 3 * width, 1)
        self.lateral16 = conv_norm_relu(c16 + 2, 3 * width, 1)
        self.lateral8 = conv_norm_relu(c8, 2 * width, 1)
        self.lateral4 = conv_norm_relu(c4, width, 1)
        self.merge16 = conv_norm_relu(3 * width, 2 * width)
        self.merge8 = nn.Sequential(conv_norm_relu(2 * width, 2 * width), conv_norm_relu(2 * width, width))
        self.merge4 = nn.Sequential(conv_norm_relu(width, width), conv_norm_relu(width, width))

    def forward(self, image: Tensor, window: Tensor) -> Features:
        """Compute the feature pyramid.

        Args:
            image: The normalized frame, (B, 3, H, W).
            window: Its edges in the whole frame, (B, 4).

        Returns:
            The fine features at stride 4, the coarse features for the keys at stride 16, and the deep features at
            stride 16.
        """
        f4, f8, f16, f32 = self.backbone(image)
        with_coordinates = torch.cat([f16, _compute_coordinates(window, f16)], 1)
        p16 = self.merge16(self.lateral16(with_coordinates) + upsample(self.lateral32(f32)))
        return self.merge_top_down(f4, f8, upsample(p16)), torch.cat([f16, p16], 1), p16

    def merge_top_down(self, f4: Tensor, f8: Tensor, deep: Tensor) -> Tensor:
        """Run the top-down path from stride 8 to stride 4.

        Args:
            f4: The backbone's features at stride 4.
            f8: The backbone's features at stride 8.
            deep: The deep features, upsampled to (B, 2 * width, H/8, W/8).

        Returns:
            The fine features, (B, width, H/4, W/4).
        """
        p8 = self.merge8(self.lateral8(f8) + deep)
        return self.merge4(self.lateral4(f4) + upsample(p8))


class PriorNet(MemoryNet):
    """A memory network whose feature pyramid also predicts a prior: single-frame logits for each trained class.

    A frame's first feature is the prior (B, classes, H/2, W/2), and its last is the deep features at stride 16.

    Args:
        num_classes: Number of trained classes.
        encoder: The timm name of the backbone.
        width: Channels of the pyramid at stride 4.
    """

    encoder: FeaturePyramid

    def __init__(self, num_classes: int, encoder: str, width: int) -> None:
        super().__init__()
        self.encoder = FeaturePyramid(encoder, width)
        self.head = conv3x3(width, num_classes * SUBPIXELS)
        self.head.bias = nn.Parameter(torch.full((num_classes * SUBPIXELS,), INITIAL_LOGIT))

    def compute_interframe_prior(self, image: Tensor, deep: Tensor) -> Tensor:
        """Compute a frame's prior with the deep features of a nearby keyframe.

        The backbone's later stages are unused here, so a converted graph omits them.

        Args:
            image: The normalized frame, (B, 3, H, W).
            deep: The keyframe's deep features, warped to this frame, (B, C, H/8, W/8).

        Returns:
            The prior, (B, classes, H/2, W/2).
        """
        f4, f8, *_ = self.encoder.backbone(image)
        return self._compute_prior(self.encoder.merge_top_down(f4, f8, deep))

    def _compute_prior(self, fine: Tensor) -> Tensor:
        return F.pixel_shuffle(self.head(fine), 2)


class STCNLiteNet(PriorNet):
    """Keys, values and a readout as in STCN, where the readout is a correction to the prior.

    The prior re-detects a trained class after it has left the frame. Any other object (class index `num_classes`)
    relies on the memory alone. A frame's features are the prior, its appearance at stride 8, and the deep features.
    The arguments are those of `PriorNet`.
    """

    key_channels = 32
    value_channels = 16

    def __init__(self, num_classes: int, encoder: str, width: int) -> None:
        super().__init__(num_classes, encoder, width)
        fine_channels, coarse_channels = self.encoder.channels
        self.key = nn.Conv2d(coarse_channels, self.key_channels - 2, 1)
        self.locality = nn.Parameter(torch.tensor(2.0))
        self.look = nn.Conv2d(fine_channels, width, 2, stride=2)  # the appearance projection
        self.value_of_shape = nn.Conv2d(1, self.value_channels, 8, stride=8)
        self.value_of_look = nn.Conv2d(width, self.value_channels, 1, bias=False)
        self.from_readout = nn.Sequential(conv3x3(self.value_channels, width), nn.ReLU(), nn.Conv2d(width, width, 1))
        self.from_prior = nn.Conv2d(SUBPIXELS, width, 2, stride=2)
        self.correction = conv3x3(width, SUBPIXELS**2)
        for parameter in self.correction.parameters():
            nn.init.zeros_(parameter)

    @override
    def encode_frame(self, image: Tensor, window: Tensor) -> tuple[Tensor, Features]:
        fine, coarse, deep = self.encoder(image, window)
        key = torch.cat([self.key(coarse), self.locality * _compute_coordinates(window, coarse)], 1)
        return key, (self._compute_prior(fine), self.look(fine), deep)

    @override
    def encode_masks(self, features: Features, masks: Tensor, others: Tensor) -> Tensor:
        # A token encodes the mask's shape within its cell, and the appearance under the mask.
        _, appearance, _ = features
        flat_masks = masks.flatten(0, 1)[:, None]
        masked_appearance = repeat_per_object(appearance, masks.shape[1]) * F.avg_pool2d(flat_masks, 4)
        values = self.value_of_shape(flat_masks) + self.value_of_look(F.avg_pool2d(masked_appearance, 2))
        return values.reshape(masks.shape[0], -1, *values.shape[1:])

    @override
    def decode(self, features: Features, readout: Tensor, class_ids: Tensor) -> Tensor:
        # All per-object work is at stride 8 or coarser; each cell there corrects its 4x4 logits at once.
        class_priors, appearance, _ = features
        batch_size, object_count = readout.shape[:2]
        class_priors = F.pad(class_priors, (0, 0, 0, 0, 0, 1))  # an object without a class has a prior of 0
        offsets = torch.arange(batch_size, device=class_priors.device)[:, None] * class_priors.shape[1]
        object_priors = class_priors.flatten(0, 1).index_select(0, (class_ids + offsets).flatten())
        prior = F.pixel_unshuffle(object_priors[:, None], 2)
        hidden = upsample(self.from_readout(readout.flatten(0, 1))) * (1 + repeat_per_object(appearance, object_count))
        hidden = (hidden + self.from_prior((prior / 2).tanh())).relu()
        logits = F.pixel_shuffle(prior + F.pixel_shuffle(self.correction(hidden), 2), 2)
        return logits.reshape(batch_size, -1, *logits.shape[2:])
