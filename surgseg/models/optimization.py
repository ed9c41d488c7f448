"""The optimizer, the learning rate schedule and the precision of a model's training."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, override

import torch
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surgseg.utils.muon import Float32Muon

MOMENTUM = 0.9
_MAX_WARMUP_STEPS = 100
_DECAY_FRACTION = 0.7
"""The learning rate falls over this last fraction of the run."""


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether bfloat16 is native. Its emulation is many times slower than float32.

    Args:
        device: A CUDA device, or any other for the CPU's answer.

    Returns:
        True if the hardware has bfloat16 instructions.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_precision(device: torch.device) -> Literal["bf16-mixed", "32-true"]:
    """Select the faster precision for training.

    Args:
        device: The training device.

    Returns:
        The Trainer's `precision`.
    """
    return "bf16-mixed" if has_bfloat16(device) else "32-true"


def build_optimizer(
    model: nn.Module, settings: Mapping[str, Any], head: Collection[str], encoders: Iterable[nn.Module]
) -> Optimizer:
    """Build a timm optimizer with separate learning rates for the encoders, the decoder and the head.

    Args:
        model: The module whose trainable parameters are optimized.
        settings: Its hyperparameters: `optimizer`, `learning_rate`, `weight_decay` and the two rate factors.
        head: The names of the last layer's parameters.
        encoders: The modules that train at `learning_rate` itself.

    Returns:
        The optimizer. Biases and norms have no weight decay.
    """
    base_rate, base_decay = settings["learning_rate"], settings["weight_decay"]
    groups: dict[tuple[float, float], list[nn.Parameter]] = {(base_rate, 0.0): [], (base_rate, base_decay): []}
    encoder_parameters = {parameter for encoder in encoders for parameter in encoder.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = settings["head_rate_factor" if name in head else "decoder_rate_factor"]
            rate = base_rate if parameter in encoder_parameters else base_rate * factor
            groups.setdefault((rate, base_decay if parameter.ndim > 1 else 0.0), []).append(parameter)
    parameter_groups = [
        {"params": parameters, "lr": rate, "weight_decay": decay} for (rate, decay), parameters in groups.items()
    ]
    if settings["optimizer"] == "muon" and not has_bfloat16(next(model.parameters()).device):
        return Float32Muon(parameter_groups, base_rate, momentum=MOMENTUM)
    return create_optimizer_v2(parameter_groups, settings["optimizer"], base_rate, weight_decay=0.0, momentum=MOMENTUM)


def limit_rate_factor(factor: float, settings: Mapping[str, Any], max_rate: float) -> float:
    """Limit a factor on the learning rate.

    Args:
        factor: The requested factor.
        settings: Hyperparameters with `learning_rate`.
        max_rate: The largest rate that the factor may produce.

    Returns:
        `factor`, or a lower one of at least 1.
    """
    rate = settings.get("learning_rate") or max_rate
    return min(factor, max(1.0, round(max_rate / rate, 1)))


class WarmupAndDecay(LRScheduler):
    """Warms up, holds, then decays linearly to zero at the last step.

    Args:
        optimizer: The optimizer. A callback may add parameter groups to it during the run.
        total_steps: The length of the run. A resumed run keeps its own, and continues from the saved step.
    """

    def __init__(self, optimizer: Optimizer, total_steps: float) -> None:
        self.total_steps = total_steps
        super().__init__(optimizer)

    @override
    def get_lr(self) -> list[float | Tensor]:
        warmup = (self.last_epoch + 1) / min(_MAX_WARMUP_STEPS, self.total_steps / 10)
        decay = (1 - self.last_epoch / self.total_steps) / _DECAY_FRACTION
        factor = max(0, min(warmup, 1, decay))
        return [factor * group.setdefault("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
