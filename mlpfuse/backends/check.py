"""Checking a runner's numbers against float64, beside PyTorch's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.protocol import Backend, Runner
from mlpfuse.ir.ops import DROPOUTS, NODES, ROWS
from mlpfuse.ir.reference import DTYPES, evaluate, matmul_precision
from mlpfuse.ir.workload import Layout, Workload

#: Within this many standard deviations of a kink, rounding may put a value on its other side.
KINK_MARGIN = {"fp16": 3e-3, "tf32": 3e-3, "bf16": 2.4e-2, "fp32": 1e-5}
#: With channels first. A pool leaves one number of each plane and channel, and the error of few is all luck.
_PLANES, _POOLED_PLANES = 2, 12
#: In random data, each node of a table has about this many rows.
_DEGREE = 8


class WrongNumbers(RuntimeError):
    """A runner's error is over its backend's limit."""


@dataclass(frozen=True)
class Errors:
    """Relative L2 errors against float64. That of gradients is the worst of each input's and each op's."""

    output: float
    torch_output: float
    gradient: float | None = None
    torch_gradient: float | None = None


def sample(workload: Workload, rows: int, device: torch.device, seed: int = 0) -> list[Tensor]:
    """Inputs as matrices, layers as ``nn.Linear`` starts them, and norms as training might leave them.

    Torch's own generators are not touched.
    """
    graph, params, generator = workload.graph, [], torch.Generator(device).manual_seed(seed)
    for (at, role), shape in zip(graph.param_names, graph.given_shapes, strict=True):
        centre, bound = float(role in ("weight", "var")), 0.5
        if graph.ops[at].kind == "linear":
            # The layer before a steep sine is started small, as its users do; otherwise it is chaotic.
            steepest = max(abs(graph.ops[user].activation.frequency) for user in (at, *graph.users[at]))
            centre, bound = 0.0, 1 / math.sqrt(graph.sizes[graph.ops[at].args[0]]) / steepest
        elif (graph.ops[at].kind, role) == ("radial_basis", "weight"):  # With the gain it must be negative.
            centre, bound = -1 / graph.ops[at].activation.gain, 0.5 / abs(graph.ops[at].activation.gain)
        param = torch.empty(shape, device=device, dtype=DTYPES[workload.param_dtype])
        params.append(param.uniform_(centre - bound, centre + bound, generator=generator))
    return [*(_normal(workload, at, rows, generator) for at in range(graph.input_count)), *params]


def sized(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """A shape of the IR, for random data of so many rows."""
    if shape[0] == NODES and len(shape) > 2:  # A grid's table.
        return shape[1:]
    return tuple({ROWS: rows, NODES: 2 + rows // _DEGREE}.get(size, size) for size in shape)


def indices(rows: int, generator: torch.Generator) -> Tensor:
    (nodes,) = sized((NODES,), rows)
    return torch.randint(nodes, (rows, 1), device=generator.device, generator=generator)


def _normal(workload: Workload, at: int, rows: int, generator: torch.Generator, mean: float = 0.0) -> Tensor:
    if workload.graph.ops[at].holds == "indices":
        return indices(rows, generator)
    shape, dtype = sized(workload.graph.shapes[at], rows), DTYPES[workload.dtypes[at]]
    shape = (_POOLED_PLANES, shape[1]) if workload.graph.ops[at].kind == "pool" else shape
    blank = torch.empty(shape, device=generator.device, dtype=dtype)
    if workload.graph.is_in_unit_cube(at):
        return blank.uniform_(generator=generator)
    return blank.normal_(mean, 1.0, generator=generator)


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def laid_out(tensors: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Inputs and parameters with the strides of this layout."""
    x, *rest = tensors
    if layout.input != "dense":
        x = F.pad(x, (0, -x.shape[1] % 8 + 8))[:, : x.shape[1]]
    for at, strides in enumerate(layout.param_strides or (), len(rest) - len(layout.param_strides or ())):
        param = rest[at]
        extent = 1 + sum((size - 1) * stride for size, stride in zip(param.shape, strides, strict=True))
        # Repeating the values fills any strides, those of an expanded tensor too.
        rest[at] = param.flatten().repeat(-(-extent // param.numel())).as_strided(param.shape, strides)
    return [x, *rest]


class _Tf32Linear(torch.autograd.Function):
    """A matmul of operands rounded to TF32. cuBLAS skips that on some shapes, and a CPU on all."""

    @staticmethod
    def _round(tensor: Tensor) -> Tensor:
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _Tf32Linear._round(x) @ _Tf32Linear._round(weight).mT

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        return _Tf32Linear.apply(grad, weight.mT), _Tf32Linear.apply(grad.mT, x.mT)


def linear_in(precision: str) -> Callable[..., Tensor] | None:
    if precision != "tf32":
        return None
    return lambda op, x, weight, bias=0: _Tf32Linear.apply(x, weight) + bias


def _references(
    workload: Workload, exact: Sequence[Tensor], rounded: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """The outputs in float64, those in the workload's precision, and which rows are clear of kinks."""
    graph = replace(workload.graph, channels_first=False)
    clear = torch.ones(len(exact[0]), 1, dtype=torch.bool, device=exact[0].device)

    def watch(at: int, z: Tensor) -> Tensor:
        if any(graph.ops[user].activation.has_kink for user in graph.users[at]):
            size = z.detach().abs()
            near = (size > 0) & (size <= KINK_MARGIN[workload.precision] * size.square().mean().sqrt())
            clear.logical_and_(~near.any(1, keepdim=True))
        return pooled(at, z)

    def pooled(at: int, z: Tensor) -> Tensor:
        return z.unflatten(0, (_POOLED_PLANES, -1)) if graph.pool and (at,) == graph.pool.args else z

    dtypes = [DTYPES[dtype] for dtype in replace(workload, baseline=workload.precision).dtypes]
    return (
        evaluate(graph, exact, [torch.float64] * len(dtypes), watch=watch),
        evaluate(graph, rounded, dtypes, linear_in(workload.precision), pooled),
        clear,
    )


def squared_errors(runner: Runner, tensors: Sequence[Tensor], grads: Sequence[Tensor] = ()) -> Tensor:
    """Rows: the outputs, then the gradients of each input and op. Columns: ours, PyTorch's, the true norm's.

    Inputs, masks and the outputs' ``grads`` are matrices, also where the runner takes channels first.
    """
    workload, graph, count = runner.workload, runner.workload.graph, len(runner.needs)
    squares = torch.zeros(1 + len(graph.ops), 3, dtype=torch.float64, device=tensors[0].device)

    def add(row: int, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
        ours, exact = ours.mT.flatten(0, 1) if ours.dim() > exact.dim() else ours, exact.detach()
        parts = (ours.double() - exact, theirs.detach().to(ours.dtype).double() - exact, exact)
        squares[row] += torch.stack([part.square().sum() for part in parts])

    def arranged(matrix: Tensor) -> Tensor:
        planes = _POOLED_PLANES if graph.pool else _PLANES
        return matrix.unflatten(0, (planes, -1)).mT.contiguous() if graph.channels_first else matrix

    def leaves(cast: Callable[[Tensor], Tensor]) -> list[Tensor]:
        # Also those that are not needed: on many rows PyTorch 2.11 raises for a LayerNorm's bias alone.
        pairs = zip(tensors, graph.trainable, strict=False)
        return [
            *(cast(one.detach()).requires_grad_(need and bool(grads)) for one, need in pairs),
            *tensors[count:],
        ]

    if sums := graph.where("index_add"):  # Rows have no gradients of their own, so those on a kink must go.
        clear = _references(workload, leaves(widened), leaves(Tensor.clone))[2][:, 0]
        kept = clear if clear.float().mean() > 0.1 else slice(None)
        inputs = (ROWS in shape for shape in graph.shapes[: graph.input_count])
        by_row = [*inputs, *[False] * len(graph.param_names), *[True] * (len(tensors) - count)]
        tensors = [one[kept] if flag else one for one, flag in zip(tensors, by_row, strict=True)]
        grads = [one if at in sums else one[kept] for one, at in zip(grads, graph.outputs, strict=False)]
    given = [one if graph.input_count <= at < count else arranged(one) for at, one in enumerate(tensors)]
    outputs, saved = runner.forward(given)
    exact_leaves, torch_leaves = leaves(widened), leaves(Tensor.clone)
    with torch.enable_grad(), matmul_precision("fp32" if workload.baseline == "fp32" else "fp16"):
        exact, theirs, clear = _references(workload, exact_leaves, torch_leaves)
        for parts in zip(outputs, theirs, exact, strict=True):
            add(0, *parts)
        if not grads:
            return squares
        # Rows that sit on a kink get no gradient. With so many kinks that too few remain, errors average out.
        if clear.float().mean() > 0.1 and not (sums or graph.pool):
            grads = [grad * clear for grad in grads]
        references = [
            torch.autograd.grad(
                ends,
                [leaf for leaf in own if leaf.requires_grad],
                [grad.to(end.dtype) for grad, end in zip(grads, ends, strict=True)],
            )
            for ends, own in ((theirs, torch_leaves), (exact, exact_leaves))
        ]
    ours = Fused(runner).backward([*map(arranged, grads)], [given[at] for at in runner.reads], saved)
    owners = [*range(graph.input_count), *(at for at, _ in graph.param_names)]
    found = compress(zip(owners, ours, strict=True), graph.trainable)
    for (owner, one), *others in zip(found, *references, strict=True):
        if one is not None:
            add(1 + owner, one, *others)
    return squares


def relative(squares: Tensor, training: bool) -> Errors:
    """The errors that sums of ``squared_errors`` amount to."""
    ratios = (squares[:, :2] / squares[:, 2:].clamp(min=1e-300)).sqrt().cpu()
    return Errors(*ratios[0].tolist(), *(ratios[1:].amax(0).tolist() if training else ()))


def errors(runner: Runner, device: torch.device, rows: int | None = None) -> Errors:
    """The runner's errors on random data. With channels first, the rows are a multiple of 16."""
    workload, graph = runner.workload, runner.workload.graph
    rows = rows or (1008 if device.type == "cuda" else 48 if graph.channels_first else 60)
    rows += -rows % (graph.members or 1) + _PLANES * graph.ragged
    rows += -rows % _POOLED_PLANES if graph.pool else 0
    # The error of a handful of numbers is a matter of luck, so the smallest get several draws.
    sizes = [2 * graph.sizes[at] for at, op in enumerate(graph.ops) if op.params and op.kind != "linear"]
    smallest = min([*sizes, *(layer.n_in * layer.n_out for layer in graph.layers)])
    draws = []
    with torch.autocast(device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        for seed in range(8 if smallest < 32 else 5 if graph.mixes_rows else 1):
            generator = torch.Generator(device).manual_seed(seed + 100)
            # With a mean of zero, sums over the rows could cancel, and leave an error that is all luck.
            grads = [_normal(workload, at, rows, generator, 0.25) for at in graph.outputs * workload.training]
            masks = [_normal(workload, at, rows, generator) > -1 for at in graph.where(*DROPOUTS)]
            tensors = laid_out(sample(workload, rows, device, seed), runner.layout)
            draws.append(squared_errors(runner, [*tensors, *masks], grads))
    # Where rows mix, those on a kink get a gradient from the others, and now and then spoil a draw.
    return relative(
        torch.stack(draws).quantile(0.5, 0) if graph.mixes_rows else torch.stack(draws).sum(0),
        workload.training,
    )


def enforce(backend: Backend, workload: Workload, found: Errors) -> None:
    """Raise ``WrongNumbers`` where an error is over the backend's limit."""
    pairs = {"output": (found.output, found.torch_output), "gradient": (found.gradient, found.torch_gradient)}
    for what, (ours, theirs) in pairs.items():
        if ours is None or theirs is None:
            continue
        limit = backend.error_limit(workload, theirs, gradient=what == "gradient")
        if not ours <= limit:
            raise WrongNumbers(
                f"the {what} error of {backend.name} is {ours:.1e}, over the limit of {limit:.1e}"
            )


def verify(backend: Backend, runner: Runner, device: torch.device) -> Errors:
    with runner.crowded():
        found = errors(runner, device)
    enforce(backend, runner.workload, found)
    return found
