"""One autograd Function for a lookup and all its derivatives, as ir/grid.py describes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpfuse import backends, private
from mlpfuse.backends.device import gpu_of, on_device
from mlpfuse.ir.grid import COEFFICIENTS, ENTRIES, FEATURES, Table, gradient, partials
from mlpfuse.ir.ops import grids
from mlpfuse.ir.reference import DTYPES
from mlpfuse.tcnn.kernels import may_launch
from mlpfuse.tcnn.lookup.launch import kernels


class _Gradient(NamedTuple):
    """Which one of the sum's."""

    table: Table
    order: int
    by: int
    dtype: torch.dtype  # Of the features.


def serves(device: torch.device) -> bool:
    return (
        device.type == "cuda" and gpu_of(device).capability >= (8, 0) and not backends.get("triton").missing()
    )


def runs_on(table: Table, x: Tensor, params: Tensor) -> bool:
    """The kernel counts entries in 32 bits."""
    fits = may_launch(x, params) and params.numel() == table.size < 2**31 and 0 < x.numel() < 2**36
    return fits and serves(x.device)


def look_up(table: Table, x: Tensor, params: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.clone() if x.is_inference() and torch.is_grad_enabled() else x  # Autograd could not save it.
    found = _apply(_Gradient(table, 0, FEATURES, dtype), x.reshape(-1, x.shape[-1]), params, None, None)
    return found if x.dim() == 2 else found.view(*x.shape[:-1], table.width)


def _for_the_op(table: Table, x: Tensor, params: Tensor, dtype: str) -> Tensor | None:
    return look_up(table, x, params, DTYPES[dtype]) if runs_on(table, x, params) else None


grids.kernels.append(_for_the_op)


def _in_torch(which: _Gradient, x: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        found = gradient(*which[:3], x, factors)
    return found.to(which.dtype) if which.by == FEATURES else found


def _derive(which: _Gradient, x: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
    """Batched gradients, and modes that watch the ops, need the torch ops."""
    given = [one for one in factors if one is not None]
    if private.interception() or not all(map(private.has_storage, given)):
        return _in_torch(which, x, factors)
    return _apply(which, x, *factors)


def _by_coordinates(which: _Gradient, x: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
    """Each coefficient goes with the partial derivative that is one higher in a coordinate."""
    table, order, (*others, coefficients) = which.table, which.order, factors
    higher = _derive(which._replace(order=order + 1, by=COEFFICIENTS), x, [*others, None])
    if coefficients is None:
        return higher.expand_as(x)  # Without interpolation it is one column of zeros.
    own, next_ = (partials(table.dimensions, table.degree, one) for one in (order, order + 1))
    columns, sums = dict(zip(next_, higher.unbind(-1), strict=True)), []
    for axis in range(table.dimensions):
        raised = (tuple(count + (at == axis) for at, count in enumerate(one)) for one in own)
        terms = [a * columns[b] for a, b in zip(coefficients.unbind(-1), raised, strict=True) if b in columns]
        sums.append(sum(terms[1:], terms[0]) if terms else 0 * higher[:, 0])
    return torch.stack(sums, -1)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, which: _Gradient, x: Tensor, *factors: Tensor | None) -> Tensor:
        ctx.which, needs = which, ctx.needs_input_grad[1:]
        # A factor's own gradient does not take it, and the table is large.
        kept = (one if sum(needs) > need else None for one, need in zip(factors, needs[1:], strict=True))
        ctx.save_for_backward(x, *kept)
        ctx.set_materialize_grads(False)
        ctx.edges = [at for at, one in enumerate((x, *factors)) if one is not None]
        in_order = which.by == ENTRIES and torch.are_deterministic_algorithms_enabled()
        with on_device(x.device):
            kernel = None if in_order else kernels.get(*which, x.device)
            return kernel(x, factors) if kernel else _in_torch(which, x, factors)

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *factors), which, found = ctx.saved_tensors, ctx.which, dict[int, Tensor]()
        factors[which.by] = grads[0]
        for at, (target, _) in zip(ctx.edges, ctx.next_functions, strict=True):
            if grads[0] is None or target is None or private.awaited([target]) != [True]:
                continue
            others = [None if place == at - 1 else one for place, one in enumerate(factors)]
            found[at] = (
                _derive(which._replace(by=at - 1), x, others) if at else _by_coordinates(which, x, others)
            )
        return None, *map(found.get, range(4))


#: Without the wrapper in Python, whose work ``runs_on`` has done.
_apply = super(torch.autograd.Function, _Function).apply
