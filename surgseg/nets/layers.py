"""Layers and tensor operations that several networks share, and access to timm encoders."""

from collections.abc import Callable, Sequence
from typing import Any, override

import timm
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn

_SOURCE_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
_STANDARD_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, BatchNormAct2d, SyncBatchNormAct)


def is_pretrained(name: str) -> bool:
    """Tell whether a timm name asks for pretrained weights.

    Args:
        name: A timm name.

    Returns:
        True for a name with a tag (`resnet18.a1_in1k`) or a source (`hf-hub:`, `local-dir:`); False for `resnet18`.
    """
    return "." in name or name.lower().startswith(_SOURCE_PREFIXES)


def get_timm_architecture(name: str) -> str:
    """Resolve a timm name to the name that builds the same layers without weights and without a download.

    Args:
        name: A timm name, optionally with a tag or a source. A source's configuration file is read.

    Returns:
        The name in timm's registry, such as `resnet18`.

    Raises:
        ValueError: If a source's `model_args` change the layers, so that a saved model could not be rebuilt.
    """
    if not name.lower().startswith(_SOURCE_PREFIXES):
        return name.partition(".")[0]
    with torch.random.fork_rng(devices=[]):
        source: Any = timm.create_model(name, num_classes=0)
        architecture = source.pretrained_cfg["architecture"]
        standard = timm.create_model(architecture, num_classes=0)
    if _describe_layers(source) != _describe_layers(standard):
        raise ValueError(
            f"Encoder {name!r} changes the layers of {architecture!r} through model_args, so a saved model could not "
            "be rebuilt; choose an encoder with timm's standard layers."
        )
    return architecture


def _describe_layers(network: nn.Module) -> tuple[str, list[torch.Size]]:
    return repr(network), [tensor.shape for tensor in network.state_dict().values()]


def create_timm_encoder(name: str, strides: Sequence[int], in_channels: int = 3) -> Any:
    """Create a timm feature extractor.

    Args:
        name: A timm name; see `is_pretrained`.
        strides: The strides of the feature maps to return.
        in_channels: The number of input channels.

    Returns:
        A module with `feature_info` that maps (B, in_channels, H, W) to one feature map per stride.

    Raises:
        ValueError: If the network has no feature map at one of `strides`.
    """
    untrained: Any = timm.create_model(name, features_only=True)
    available_strides = untrained.feature_info.reduction()
    if missing := set(strides) - set(available_strides):
        raise ValueError(f"Encoder {name!r} has no features at stride {min(missing)}; choose a convolutional one.")
    indices = [available_strides.index(stride) for stride in strides]
    return timm.create_model(name, is_pretrained(name), features_only=True, out_indices=indices, in_chans=in_channels)


class FrozenBatchNorm(nn.Module):
    """A batch norm with fixed statistics and a trainable scale and shift, under the same state-dict keys.

    It is no subclass of torch's batch norms, so neither `train()`, `update_bn` nor stochastic weight averaging
    changes the statistics.

    Args:
        norm: The batch norm whose tensors it takes over, with timm's fused dropout and activation, if any.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.num_features, self.eps, self.training = norm.num_features, norm.eps, norm.training
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        for name, layer in norm.named_children():
            self.add_module(name, layer)

    @override
    def forward(self, x: Tensor) -> Tensor:
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        for layer in self.children():
            x = layer(x)
        return x


def is_batch_norm(module: nn.Module) -> bool:
    """Tell whether a module updates running statistics in training mode.

    Args:
        module: Any module.

    Returns:
        True for a normalization layer that tracks running statistics.
    """
    return getattr(module, "track_running_stats", False)


def freeze_batch_norms(module: nn.Module) -> None:
    """Fix the statistics of all batch norms within a module, in place.

    Args:
        module: Its standard batch norms become `FrozenBatchNorm`. Those of other classes, which may compute
            something else, are put in eval mode.
    """

    def freeze(norm: nn.Module) -> nn.Module:
        return FrozenBatchNorm(norm) if type(norm) in _STANDARD_NORMS else norm.eval()

    _replace_batch_norms(module, freeze)


def restore_fused_activations(module: nn.Module) -> None:
    """Repair timm's fused norm-and-activation layers after a conversion to or from `SyncBatchNorm`, in place.

    torch's and Lightning's conversions make a plain norm of such a layer, which keeps `act` but never calls it.

    Args:
        module: The converted module.
    """

    def restore(norm: Any) -> nn.Module:
        is_converted = type(norm).__module__.startswith(("torch.", "pytorch_lightning.", "lightning."))
        if not (is_converted and hasattr(norm, "act") and hasattr(norm, "drop")):
            return norm
        arguments = (norm.num_features, norm.eps, norm.momentum, norm.affine)
        if isinstance(norm, nn.SyncBatchNorm):
            fused: nn.Module = SyncBatchNormAct(*arguments, process_group=norm.process_group)
        else:
            fused = BatchNormAct2d(*arguments)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "drop", "act"):
            setattr(fused, name, getattr(norm, name))
        return fused.train(norm.training)

    _replace_batch_norms(module, restore)


def _replace_batch_norms(module: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if name and is_batch_norm(layer):
            module.set_submodule(name, replace(layer))


def conv3x3(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Create a 3x3 convolution that keeps the spatial size.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.

    Returns:
        The convolution.
    """
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def conv_norm_relu(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Create a padded convolution followed by a batch norm and a ReLU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel: The kernel size, which must be odd.
        stride: The convolution's stride.
        dilation: The convolution's dilation.

    Returns:
        The three layers.
    """
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, dilation * (kernel // 2), dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def upsample(x: Tensor, factor: int = 2) -> Tensor:
    """Upsample bilinearly.

    Args:
        x: Maps (B, C, H, W).
        factor: The scale factor.

    Returns:
        Maps (B, C, factor * H, factor * W).
    """
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize bilinearly, without antialiasing.

    Args:
        x: Maps (B, C, H, W).
        size: The output height and width.

    Returns:
        Maps (B, C, *size).
    """
    return F.interpolate(x, size=tuple(size), mode="bilinear")


def warp(x: Tensor, grid: Tensor) -> Tensor:
    """Sample maps bilinearly, replicating the border.

    Args:
        x: Maps (B, C, H, W).
        grid: The sampling positions (B, h, w, 2), as x and y from -1 to 1.

    Returns:
        Maps (B, C, h, w).
    """
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def pad_evenly(x: Tensor, multiple: int) -> Tensor:
    """Zero-pad opposite sides equally.

    Args:
        x: Maps (..., H, W).
        multiple: The divisor of the padded height and width.

    Returns:
        The padded maps.
    """
    rows, columns = -x.shape[-2] % multiple, -x.shape[-1] % multiple
    return F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def crop_evenly(x: Tensor, size: Sequence[int]) -> Tensor:
    """Undo `pad_evenly`.

    Args:
        x: Padded maps (..., H, W).
        size: The height and width before padding.

    Returns:
        Maps (..., *size).
    """
    top, left = (x.shape[-2] - size[0]) // 2, (x.shape[-1] - size[1]) // 2
    return x[..., top : top + size[0], left : left + size[1]]


def compute_margins(logits: Tensor) -> Tensor:
    """Subtract from each class's logit the largest of the other logits.

    Args:
        logits: Softmax logits (B, 1 + N, H, W), with the background first.

    Returns:
        Margins (B, N, H, W), which are positive where a class has the largest logit.
    """
    largest, second_largest = logits.topk(2, dim=1).values.split(1, dim=1)
    return (logits - torch.where(logits == largest, second_largest, largest))[:, 1:]
