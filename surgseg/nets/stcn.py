"""The space-time correspondence network (STCN) of Cheng, Tai and Tang (2021), at its full size."""

from typing import override

import torch
from torch import Tensor, nn

from surgseg.nets.layers import conv3x3, create_timm_encoder, crop_evenly, pad_evenly, upsample
from surgseg.nets.memory_net import Features, MemoryNet, repeat_per_object

STRIDE = 16


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if in_channels == out_channels else conv3x3(in_channels, out_channels)
        self.conv1 = conv3x3(in_channels, out_channels)
        self.conv2 = conv3x3(out_channels, out_channels)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.conv2(self.conv1(x.relu()).relu())


class _FusionBlock(nn.Module):
    """A residual block over the concatenation of each object's features and the frame's.

    A convolution of a concatenation is a sum of two convolutions, so the frame's is computed once for all objects.
    """

    def __init__(self, object_channels: int, frame_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut = conv3x3(object_channels, out_channels)
        self.conv1 = conv3x3(object_channels, out_channels)
        self.shortcut_frame = nn.Conv2d(frame_channels, out_channels, 3, padding=1, bias=False)
        self.conv1_frame = nn.Conv2d(frame_channels, out_channels, 3, padding=1, bias=False)
        self.conv2 = conv3x3(out_channels, out_channels)

    @override
    def forward(self, objects: Tensor, frame: Tensor) -> Tensor:
        hidden = _add_shared(self.conv1(objects.relu()), self.conv1_frame(frame.relu()))
        return _add_shared(self.shortcut(objects), self.shortcut_frame(frame)) + self.conv2(hidden.relu())


class _CBAM(nn.Module):
    """The convolutional block attention module: channel attention, then spatial attention."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden_channels = channels // reduction
        self.mlp = nn.Sequential(nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, channels))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = x * (self.mlp(x.mean((2, 3))) + self.mlp(x.amax((2, 3)))).sigmoid()[..., None, None]
        return x * self.spatial(torch.stack([x.amax(1), x.mean(1)], 1)).sigmoid()


class STCNNet(MemoryNet):
    """A class-agnostic memory network. It takes frames of any size, and returns logits of that size.

    Args:
        encoder: The timm name of the key encoder.
        value_encoder: The timm name of the value encoder.
    """

    key_channels = 64
    value_channels = 512
    top_k = 20

    def __init__(self, encoder: str, value_encoder: str) -> None:
        super().__init__()
        self.encoder = key_encoder = create_timm_encoder(encoder, strides=(4, 8, 16))
        c4, c8, c16 = key_encoder.feature_info.channels()
        self.key = conv3x3(c16, self.key_channels)
        self.query_value = conv3x3(c16, 512)
        self.value_encoder = create_timm_encoder(value_encoder, strides=(16,), in_channels=5)
        self.value_fusion = _FusionBlock(self.value_encoder.feature_info.channels()[0], c16, 512)
        self.value_attention = _CBAM(512)
        self.value_block = _ResidualBlock(512, self.value_channels)
        self.compress = _FusionBlock(self.value_channels, 512, 512)
        self.skip8, self.up8 = conv3x3(c8, 512), _ResidualBlock(512, 256)
        self.skip4, self.up4 = conv3x3(c4, 256), _ResidualBlock(256, 256)
        self.predict = conv3x3(256, 1)

    @override
    def encode_frame(self, image: Tensor, window: Tensor) -> tuple[Tensor, Features]:
        f4, f8, f16 = self.encoder(pad_evenly(image, STRIDE))
        return self.key(f16), (image, f16, self.query_value(f16), self.skip8(f8), self.skip4(f4))

    @override
    def encode_masks(self, features: Features, masks: Tensor, others: Tensor) -> Tensor:
        image, f16, *_ = features
        images = image[:, None].expand(-1, masks.shape[1], -1, -1, -1)
        stacked = torch.cat([images, masks[:, :, None], others[:, :, None]], 2).flatten(0, 1)
        x = self.value_fusion(self.value_encoder(pad_evenly(stacked, STRIDE))[0], f16)
        values = self.value_block(x + self.value_attention(x))
        return values.reshape(masks.shape[0], -1, *values.shape[1:])

    @override
    def decode(self, features: Features, readout: Tensor, class_ids: Tensor) -> Tensor:
        image, _, query_value, skip8, skip4 = features
        x = self.compress(readout.flatten(0, 1), query_value)
        x = self.up8(_add_shared(upsample(x), skip8))
        x = self.up4(_add_shared(upsample(x), skip4))
        logits = crop_evenly(upsample(self.predict(x.relu()), 4), image.shape[-2:])
        return logits.reshape(readout.shape[0], -1, *logits.shape[2:])


def _add_shared(objects: Tensor, shared: Tensor) -> Tensor:
    return objects + repeat_per_object(shared, objects.shape[0] // shared.shape[0])
