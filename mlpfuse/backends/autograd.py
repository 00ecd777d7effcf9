"""Autograd for every backend's runner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.backends.protocol import Runner
from mlpfuse.ir.reference import DTYPES, run_workload
from mlpfuse.ir.workload import AnyWorkload, Workload, storage
from mlpfuse.private import has_storage, interception, versions

STALE_WEIGHT = (
    "mlpfuse: a weight or an input was changed in place between a fused forward and a backward that needs it "
    "again (create_graph, batched gradients or an unused output); make the change after the backward"
)


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy where it is not contiguous and aligned, or its sign is only a flag."""
    address = tensor.data_ptr()  # Zero for the gradients that autograd knows to be all zeros.
    if tensor.is_contiguous() and address and not address % 16 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def range_scale(workload: AnyWorkload, grads: Sequence[Tensor]) -> Tensor | None:
    """A power of two that brings gradients into fp16's range, for a model that has more and so no scaler."""
    if workload.precision != "fp16" or workload.baseline == "fp16":
        return None
    size = functools.reduce(
        torch.maximum, (torch.linalg.vector_norm(grad, math.inf).float() for grad in grads)
    )
    return torch.exp2(-size.nan_to_num(1.0, 1.0).clamp(min=1e-30).log2().ceil())


def gradients(
    runner: Runner, grad: Tensor, x: Tensor, params: Sequence[Tensor], saved: Sequence[Tensor] | None
) -> list[Tensor | None]:
    """The runner's backward, on an output gradient of any layout and scale."""
    scale = range_scale(runner.workload, [grad])
    if scale is None:
        return runner.backward(dense(grad), x, params, saved)
    grads = runner.backward(dense(grad * scale), x, params, saved)
    return [None if one is None else one.div_(scale) for one in grads]


def gradients_by_torch(
    workload: Workload, grad: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Gradients of the input and parameters through torch ops, which can be differentiated and batched."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without aliases, a tied weight or an input made from a weight would be counted twice.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        y = run_workload(workload, aliases[0], aliases[1:])
    wanted = [alias for alias, needed in zip(aliases, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, grad, create_graph=differentiable))
    return [next(found) if needed else None for needed in needs]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: tuple[Runner, Callable[[], None] | None], x: Tensor, *params: Tensor
    ) -> Tensor:
        runner = job[0]
        y, saved = runner.forward_saving(x, params)
        ctx.job, ctx.count = job, len(saved)
        if getattr(runner, "saves_params", False) and runner.workload.param_dtype != storage(
            runner.workload.baseline
        ):
            # Autocast saves copies of the weights too, and so lets an optimizer step before the backward.
            ctx.params, ctx.versions = params, versions(params)
            params = ()
        ctx.save_for_backward(x, *saved, *params)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        runner, on_unfused = ctx.job
        x, *rest = ctx.saved_tensors
        saved, params = rest[: ctx.count], rest[ctx.count :] or ctx.params
        if torch.is_grad_enabled() or not has_storage(grad) or interception():
            if len(rest) == ctx.count and versions(params) != ctx.versions:
                raise RuntimeError(STALE_WEIGHT)
            if on_unfused:
                on_unfused()
            return None, *gradients_by_torch(runner.workload, grad, (x, *params), ctx.needs_input_grad[1:])
        # Hooks on saved tensors may hand them back in another layout.
        return None, *gradients(runner, grad, dense(x), params, [dense(one) for one in saved])


#: Without the wrapper in Python, whose work the dispatcher has done.
_apply = super(torch.autograd.Function, _Fused).apply


def call(
    runner: Runner, x: Tensor, params: Sequence[Tensor], on_unfused: Callable[[], None] | None = None
) -> Tensor:
    """Run the chain. ``on_unfused`` hears of each backward that has to go through torch ops."""
    workload = runner.workload
    if not workload.training:
        return runner.forward(x, params)
    # Where PyTorch would not keep the caller's own tensor for the backward, the caller may change it.
    dtype = DTYPES[workload.input_dtype]
    if x.dtype != dtype or not params[0].requires_grad:
        x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return _apply((runner, on_unfused), dense(x), *params)
