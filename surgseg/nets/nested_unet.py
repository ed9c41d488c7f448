"""The nested U-structure of Xia, Wang and Kan: a U-Net in which every level is itself a U-Net."""

from collections.abc import Callable, Sequence
from typing import Any, override

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.nets.layers import is_pretrained, resize

LEVEL_COUNT = 5
Norm = Callable[[int], nn.Module]


class InstanceNorm(nn.InstanceNorm2d):
    """Affine instance normalization, run as the equivalent group norm, which preserves the channels-last layout.

    Args:
        channels: Number of channels.
        **factory_kwargs: The `device` and `dtype` that timm passes, which are ignored.
    """

    def __init__(self, channels: int, **factory_kwargs: object) -> None:
        super().__init__(channels, affine=True)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return torch.group_norm(x, self.num_features, self.weight, self.bias, self.eps)


def _build_conv_block(in_channels: int, out_channels: int, norm: Norm, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, norm(out_channels), nn.LeakyReLU(inplace=True))


def _concat_skips(deep: Tensor, *skips: Tensor) -> Tensor:
    """Return the concatenation of `skips` and of `deep`, resized to their size."""
    return torch.cat([resize(deep, skips[0].shape[-2:]), *skips], 1)


def _downsample(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 2, ceil_mode=True)


class _ResUNet(nn.Module):
    """A U-Net on the first `depth` stages of a timm ResNet. With `dense`, it has the nested skips of UNet++."""

    def __init__(
        self, encoder: str, in_channels: int, out_channels: int, depth: int, norm: Norm, dense: bool = False
    ) -> None:
        super().__init__()
        self.dense = dense
        layers: dict[str, Any] = {"norm_layer": norm, "act_layer": nn.LeakyReLU, "in_chans": in_channels}
        resnet: Any = timm.create_model(encoder, features_only=True, out_indices=range(depth), **layers)
        if is_pretrained(encoder):
            # The pretrained weights include batch norm statistics, which instance norms do not have.
            pretrained = timm.create_model(encoder, pretrained=True, in_chans=in_channels).state_dict()
            resnet.load_state_dict({name: pretrained[name] for name in resnet.state_dict()})
        self.encoder = resnet
        # nodes[level] are the convolutions at one resolution, left to right in the UNet++ diagram.
        channels = [[count] for count in resnet.feature_info.channels()]
        self.nodes: Any = nn.ModuleList()
        for level in reversed(range(depth - 1)):
            row, width = nn.ModuleList(), out_channels * 2**level
            for lower_channels in self._select_inputs(channels[level + 1]):
                row.append(_build_conv_block(lower_channels + sum(channels[level]), width, norm))
                channels[level].append(width)
            self.nodes.insert(0, row)
        self.reduce = _build_conv_block(channels[0][-1], out_channels, norm) if depth == 1 else nn.Identity()
        self.output = _build_conv_block(out_channels + in_channels, out_channels, norm)

    def _select_inputs(self, row: list[Any]) -> list[Any]:
        """Return the nodes of `row` that are inputs of the row above."""
        return row if self.dense else row[-1:]

    @override
    def forward(self, x: Tensor) -> Tensor:
        rows = [[features] for features in self.encoder(x)]
        for level in reversed(range(len(self.nodes))):
            for node, lower in zip(self.nodes[level], self._select_inputs(rows[level + 1]), strict=True):
                rows[level].append(node(_concat_skips(lower, *rows[level])))
        return self.output(_concat_skips(self.reduce(rows[0][-1]), x))


class _RSUBlock(nn.Module):
    """A residual U-block (Qin et al., 2020): a small U-Net added to its own input convolution.

    With `dilated` it is an RSU-4F, which dilates by 1, 2, 4, ... instead of downsampling.
    """

    def __init__(self, in_channels: int, out_channels: int, levels: int, norm: Norm, dilated: bool = False) -> None:
        super().__init__()
        self.dilated = dilated
        mid_channels = max(8, out_channels // 2)
        rates = [2**level for level in range(levels)] if dilated else [1] * (levels - 1) + [2]
        self.input = _build_conv_block(in_channels, out_channels, norm)
        self.down = nn.ModuleList(
            _build_conv_block(mid_channels if i else out_channels, mid_channels, norm, r) for i, r in enumerate(rates)
        )
        self.up = nn.ModuleList(
            _build_conv_block(2 * mid_channels, mid_channels if i else out_channels, norm, r)
            for i, r in enumerate(rates[:-1])
        )

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = residual = self.input(x)
        skips = []
        for level, conv in enumerate(self.down):
            # Instance norm is undefined on a single pixel, so small maps keep their size.
            should_pool = not self.dilated and 0 < level < len(self.up) and max(x.shape[-2:]) > 2
            skips.append(x := conv(_downsample(x) if should_pool else x))
        for conv, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            x = conv(_concat_skips(x, skip))
        return x + residual


class NestedUNetNet(nn.Module):
    """Five encoder levels (a UNet++, then four U-Nets), RSU-4F at the bottom, and four RSU decoder blocks.

    Args:
        outputs: Number of output channels.
        first_encoder: The ResNet of the UNet++.
        inner_encoder: The ResNet of the four U-Nets.
        widths: The output channels of the five levels.
        depths: How many stages of its ResNet each level uses; each stage halves the resolution.
        norm: Builds a normalization layer from a channel count.
    """

    def __init__(
        self,
        outputs: int,
        first_encoder: str,
        inner_encoder: str,
        widths: Sequence[int],
        depths: Sequence[int],
        norm: Norm,
    ) -> None:
        super().__init__()
        if not len(widths) == len(depths) == LEVEL_COUNT:
            raise ValueError(
                f"widths and depths need one entry for each of the {LEVEL_COUNT} levels; got {widths} and {depths}."
            )
        self.levels = nn.ModuleList([_ResUNet(first_encoder, 3, widths[0], depths[0], norm, dense=True)])
        self.levels.extend(
            _ResUNet(inner_encoder, widths[i - 1], widths[i], depths[i], norm) for i in range(1, LEVEL_COUNT)
        )
        self.bottom = _RSUBlock(widths[-1], widths[-1], levels=4, norm=norm, dilated=True)
        self.decoder = nn.ModuleList(
            _RSUBlock(widths[i + 1] + widths[i], widths[i], levels=5, norm=norm) for i in range(LEVEL_COUNT - 1)
        )
        self.head = nn.Conv2d(widths[0], outputs, 3, padding=1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.levels:
            skips.append(level(_downsample(skips[-1]) if skips else x))
        x = self.bottom(skips.pop())
        for block, skip in zip(reversed(self.decoder), reversed(skips), strict=True):
            x = block(_concat_skips(x, skip))
        return self.head(x)
