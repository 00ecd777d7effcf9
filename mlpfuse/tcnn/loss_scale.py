"""Gradients are scaled up on their way into fp16 layers, where small ones would vanish, and down again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mlpfuse import private


class LossScale:
    """For one call.

    Higher derivatives reach the inputs without passing the output, so the first backward with
    ``create_graph=True`` ends the scaling for all later ones. Tracers would lose the
    gradient, so under them and ``torch.func`` there is none.
    """

    def __init__(self, factor: float) -> None:
        compiling = torch.compiler.is_compiling()
        traced = private.is_exporting() if compiling else private.interception()
        self.factor = 1 if traced else factor

    def at_input(self, x: Tensor) -> Tensor:
        return self._scaled(x, -1)

    def at_output(self, y: Tensor) -> Tensor:
        return self._scaled(y, 1)

    def _scaled(self, tensor: Tensor, power: int) -> Tensor:
        if self.factor == 1 or not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        return _Scaled.apply(tensor, self, power)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: LossScale, power: int) -> Tensor:
        ctx.scale, ctx.power = scale, power
        return tensor.detach()  # Autograd would forbid changes in place to a view.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            ctx.scale.factor = 1
        return grads[0] if ctx.scale.factor == 1 else grads[0] * ctx.scale.factor**ctx.power, None, None
