"""Checking a compiled derivative against autograd in float64, beside PyTorch's own error."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends import check
from mlpfuse.backends.derivatives.derivative import Derivative
from mlpfuse.backends.protocol import Program
from mlpfuse.ir.expression import Z
from mlpfuse.ir.reference import DTYPES, evaluate, matmul_precision

#: A few rows can dominate the error of a steep derivative, so one that is over the limit gets more draws.
MAX_DRAWS = 8


def sample(derivative: Derivative, rows: int, seed: int = 0) -> list[Tensor]:
    """Random tensors for it. Torch's own generators are not touched."""
    device = derivative.device
    tensors = check.sample(derivative.workload, rows, device, seed)
    generator = torch.Generator(device).manual_seed(seed + 100)
    for at in range(len(tensors), len(derivative.dtypes)):
        shape = check.sized(derivative.graph.shapes[at], rows)
        # With a mean of zero, sums over the rows could cancel, and leave an error that is all luck.
        drawn = torch.empty(shape, device=device).normal_(0.25, 1.0, generator=generator)
        dtype = derivative.torch_dtypes[at]
        tensors.append(drawn > -1 if dtype is torch.bool else drawn.to(dtype))
    return tensors


def _widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [*map(check.widened, tensors)]


def _clear_of_kinks(derivative: Derivative, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Without the rows in which rounding may move a value to where some derivative jumps."""
    workload, root = derivative.workload, derivative.root
    graph, clear = workload.graph, torch.ones(len(tensors[0]), dtype=torch.bool, device=derivative.device)

    def watch(at: int, z: Tensor) -> Tensor:
        activations = (graph.ops[user].activation for user in graph.users[at])
        if any(one.definition.expression(Z, one).op == "where" for one in activations):
            margin = check.KINK_MARGIN[workload.precision] * z.square().mean().sqrt()
            clear.logical_and_(~((z != 0) & (z.abs() <= margin)).any(1))
        return z

    evaluate(graph, _widened(tensors[: len(root.dtypes)]), [torch.float64] * len(graph.ops), watch=watch)
    if clear.float().mean() <= 0.1:  # With so many kinks, errors average out.
        return tensors
    return [one[clear] if by_row else one for one, by_row in zip(tensors, derivative.by_row, strict=True)]


def _squared_errors(derivative: Derivative, program: Program, tensors: Sequence[Tensor]) -> Tensor:
    """A row for each output, but one for all of an op's parameters. Columns: ours, PyTorch's, the norm's."""
    workload, graph = derivative.workload, derivative.workload.graph
    dtypes, linear = [DTYPES[dtype] for dtype in workload.dtypes], check.linear_in(workload.precision)
    with matmul_precision("fp32" if workload.precision == "fp32" else "fp16"):
        theirs = derivative.in_torch(
            tensors, functools.partial(evaluate, graph, dtypes=dtypes, linear=linear)
        )
    exact = derivative.in_torch(
        _widened(tensors), functools.partial(evaluate, graph, dtypes=[torch.float64] * len(dtypes))
    )
    owners = {slot: ("op", at) for slot, (at, _) in enumerate(graph.param_names, graph.input_count)}
    squares: dict[object, Tensor] = {}
    for slot, *found in zip(derivative.gives or graph.outputs, program(tensors), theirs, exact, strict=True):
        ours, rounded, true = _widened(found)
        sums = torch.stack([one.square().sum() for one in (ours - true, rounded - true, true)])
        key = owners.get(slot, slot) if derivative.parts else slot
        squares[key] = squares.get(key, 0) + sums
    return torch.stack([*squares.values()])


def verify(derivative: Derivative, program: Program) -> None:
    """Raises ``WrongNumbers`` where an output's error is over the backend's limit."""
    backend, device = derivative.backend, derivative.device
    total = torch.zeros((), dtype=torch.float64, device=device)
    for seed in range(MAX_DRAWS):
        tensors = sample(derivative, 1500 if device.type == "cuda" else 90, seed)
        total = total + _squared_errors(derivative, program, _clear_of_kinks(derivative, tensors))
        errors = (total[:, :2] / total[:, 2:].clamp(min=1e-300)).sqrt().tolist()
        limits = [
            backend.error_limit(
                derivative.workload, math.inf if math.isnan(theirs) else theirs, gradient=True
            )
            for _, theirs in errors
        ]
        over = [(ours, limit) for (ours, _), limit in zip(errors, limits, strict=True) if not ours <= limit]
        if not over:
            return
    raise check.WrongNumbers(
        f"the error of {backend.name} at order {derivative.order} is {over[0][0]:.1e}, "
        f"over the limit of {over[0][1]:.1e}"
    )
