"""Gradients are scaled up on their way into fp16 layers, where small ones would vanish, and down again."""

from __future__ import annotations

from collections.abc import Sequence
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

    def split(self, params: Tensor, count: int) -> Sequence[Tensor]:
        """The first so many as they are, and the others as an input."""
        if self._is_needed(params) and not torch.compiler.is_compiling():
            return _Split.apply(params, self, count)
        first, others = params.split([count, len(params) - count])
        return first, self.at_input(others)

    def in_backward(self) -> float:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.factor = 1
        return self.factor

    def _is_needed(self, tensor: Tensor) -> bool:
        return self.factor != 1 and tensor.requires_grad and torch.is_grad_enabled()

    def _scaled(self, tensor: Tensor, power: int) -> Tensor:
        return _Scaled.apply(tensor, self, power) if self._is_needed(tensor) else tensor


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: LossScale, power: int) -> Tensor:
        ctx.scale, ctx.power = scale, power
        return tensor.detach()  # Autograd would forbid changes in place to a view.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        factor = ctx.scale.in_backward()
        return grads[0] if factor == 1 else grads[0] * factor**ctx.power, None, None


class _Split(torch.autograd.Function):
    """A table's gradient is large, so one pass scales it and puts it in its place."""

    @staticmethod
    def forward(ctx: Any, params: Tensor, scale: LossScale, count: int) -> tuple[Tensor, Tensor]:
        ctx.scale = scale
        return params[:count].detach(), params[count:].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (first, others), factor = grads, ctx.scale.in_backward()
        if factor == 1 or torch.compiler.is_compiling() or not all(map(private.has_storage, grads)):
            return torch.cat([first, others if factor == 1 else others / factor]), None, None
        whole = others.new_empty(len(first) + len(others))
        whole[: len(first)] = first
        torch.div(others, factor, out=whole[len(first) :])
        return whole, None, None
