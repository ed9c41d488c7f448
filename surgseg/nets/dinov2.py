"""A vision transformer backbone with a lightweight convolutional decoder."""

from typing import Any, override

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.nets.layers import conv3x3, conv_norm_relu, get_timm_architecture, is_pretrained, resize, upsample

TOKEN_STRIDE = 16
OUTPUT_BLOCK_COUNT = 4


class _LoRALinear(nn.Module):
    """A linear layer with a low-rank adapter (LoRA; Hu et al., 2021), which is initialized to zero."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.down = nn.Linear(linear.in_features, rank, bias=False)
        self.up = nn.Linear(rank, linear.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + self.up(self.down(x))


class TransformerEncoder(nn.Module):
    """Returns feature maps (B, C, H/16, W/16) from evenly spaced blocks of a timm ViT of any patch size.

    Args:
        name: The timm model name.
        adapter_rank: Rank of the LoRA adapters, which freeze the other weights. 0 trains all weights.
    """

    vit: Any

    def __init__(self, name: str, adapter_rank: int) -> None:
        super().__init__()
        if get_timm_architecture(name) not in timm.list_models(module="vision_transformer"):
            raise ValueError(
                f"Encoder {name!r} is not one of timm's plain vision transformers; choose one named vit_*."
            )
        self.vit = timm.create_model(name, is_pretrained(name), num_classes=0, dynamic_img_size=True)
        depth = len(self.vit.blocks)
        self.block_indices = sorted(
            {(depth * step - 1) // OUTPUT_BLOCK_COUNT for step in range(1, OUTPUT_BLOCK_COUNT + 1)}
        )
        self.channels: int = len(self.block_indices) * self.vit.embed_dim
        feature_maps = [
            {"num_chs": self.vit.embed_dim, "reduction": TOKEN_STRIDE, "module": f"vit.blocks.{index}"}
            for index in self.block_indices
        ]
        self.feature_info = timm.models.FeatureInfo(feature_maps, tuple(range(len(feature_maps))))
        if adapter_rank:
            self._add_adapters(adapter_rank)

    def _add_adapters(self, rank: int) -> None:
        self.vit.requires_grad_(False)
        for name, layer in list(self.vit.blocks.named_modules()):
            if isinstance(layer, nn.Linear):
                self.vit.blocks.set_submodule(name, _LoRALinear(layer, rank))

    @override
    def forward(self, image: Tensor) -> list[Tensor]:
        patch_size, _ = self.vit.patch_embed.patch_size
        scaled = resize(image, [side // TOKEN_STRIDE * patch_size for side in image.shape[-2:]])
        return self.vit.forward_intermediates(scaled, self.block_indices, norm=True, intermediates_only=True)


class DINOv2Net(nn.Module):
    """Decodes ViT features, with skip connections from a shallow convolutional stem that sharpen the boundaries.

    Args:
        outputs: Number of output channels.
        encoder: The timm name of the ViT.
        adapter_rank: Rank of the LoRA adapters. 0 trains all weights.
        width: Channels of the decoder at stride 16.
    """

    def __init__(self, outputs: int, encoder: str, adapter_rank: int, width: int) -> None:
        super().__init__()
        self.encoder = TransformerEncoder(encoder, adapter_rank)
        c2, c4, c8, c16 = width // 8, width // 4, width // 2, width
        self.details = nn.ModuleList(conv_norm_relu(*pair, stride=2) for pair in ((3, c2), (c2, c4), (c4, c8)))
        self.project = nn.Sequential(conv_norm_relu(self.encoder.channels, c16, 1), conv_norm_relu(c16, c16))
        self.merges = nn.ModuleList(
            nn.Sequential(conv_norm_relu(coarse + fine, fine), conv_norm_relu(fine, fine))
            for coarse, fine in ((c16, c8), (c8, c4), (c4, c2))
        )
        self.head = conv3x3(c2, outputs)

    @override
    def forward(self, image: Tensor) -> Tensor:
        skips = [image]
        for layer in self.details:
            skips.append(layer(skips[-1]))
        x = self.project(torch.cat(self.encoder(image), 1))
        for merge in self.merges:
            x = merge(torch.cat([upsample(x), skips.pop()], 1))
        return upsample(self.head(x))
