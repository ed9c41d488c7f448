"""The Muon optimizer in float32. Those of timm and torch multiply in bfloat16, which many CPUs only emulate."""

from collections.abc import Callable
from typing import Any, override

import torch
from timm.optim import muon
from torch import Tensor

# timm's default ("quintic") Newton-Schulz coefficients, one triple per iteration.
_COEFFICIENTS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
_MIN_MATRIX_SIDE = 4
_MAX_ASPECT_RATIO = 128


class Float32Muon(muon.Muon):
    """timm's Muon with its default settings and its state format, orthogonalizing in float32.

    Args:
        params: Parameters or parameter groups. Those that are not well-shaped matrices fall back to AdamW.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        momentum: The decay of the gradient's moving average.
    """

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0, momentum: float = 0.95) -> None:
        super().__init__(params, lr, weight_decay, momentum)

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        applied_gradients = {}
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and _is_matrix(parameter):
                    self._update_matrix(parameter, parameter.grad, group)
                    applied_gradients[parameter], parameter.grad = parameter.grad, None
        super().step()  # Applies AdamW to the parameters that still have a gradient.
        for parameter, gradient in applied_gradients.items():
            parameter.grad = gradient
        return loss

    @torch.no_grad()
    def _update_matrix(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state.update(use_muon=True, momentum_buffer=torch.zeros_like(parameter))
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"]).flatten(1)
        update = muon.zeropower_via_newtonschulz(momentum, len(_COEFFICIENTS), _COEFFICIENTS, dtype=torch.float32)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update.reshape(parameter.shape), alpha=-group["lr"] * muon.get_lr_scale(update.shape))


def _is_matrix(parameter: Tensor) -> bool:
    # timm's routing rule: no bias, depthwise kernel or position embedding, and no extreme shape.
    if parameter.ndim < 2 or 1 in parameter.shape[:2]:
        return False
    short_side, long_side = sorted((len(parameter), parameter.shape[1:].numel()))
    return short_side >= _MIN_MATRIX_SIDE and long_side <= _MAX_ASPECT_RATIO * short_side
