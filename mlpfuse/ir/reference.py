"""Graphs in plain PyTorch ops: the baseline for timings, and the reference for numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, KINDS
from mlpfuse.ir.workload import INDEX, Precision, Workload, storage

DTYPES: dict[str, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPES[INDEX] = torch.int64


def evaluate(
    graph: Graph,
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    linear: Callable[..., Tensor] | None = None,
    watch: Callable[[int, Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The outputs, with each op computed in its entry of ``dtypes``.

    Dropouts draw their own masks unless ``tensors`` ends with them. ``linear`` may replace that op's
    reference, and ``watch`` each op's result.
    """
    count = graph.input_count + len(graph.param_names)
    given, masks = iter(tensors), list(tensors[count:])
    results: dict[int, Tensor] = {}
    for at, (op, dtype) in enumerate(zip(graph.ops, dtypes, strict=True)):
        if not op.args:
            results[at] = watch(at, next(given)) if watch else next(given)
            continue
        definition, taken = (
            op.definition,
            [*map(results.__getitem__, op.args), *islice(given, len(op.params))],
        )
        if definition.casts:  # This runs in users' steps, where a needless cast costs a microsecond.
            taken = [one if one.dtype is dtype else one.to(dtype) for one in taken]
        params = dict(zip(op.params, taken[len(op.args) :], strict=True)) if op.params else {}
        if masks and op.kind in DROPOUTS:
            params["mask"] = masks.pop(0)
        function = KINDS[op.kind].on_channels if graph.channels_first else definition.reference
        stacked = graph.members and op.params
        function = KINDS[op.kind].on_members if stacked else function
        function = linear if linear and op.kind == "linear" else function
        assert function, f"{op.kind} has no form for these tensors"
        if stacked and taken[0].shape[:-2] != (graph.members,):
            result = function(op, taken[0].reshape(graph.members, -1, taken[0].shape[-1]), **params)
            result = result.reshape(*taken[0].shape[:-1], -1)
        else:
            result = function(op, *taken[: len(op.args)], **params)
        result = result if result.dtype is dtype else result.to(dtype)
        results[at] = watch(at, result) if watch else result
        for arg in op.args:
            # Memory must not peak above the original's.
            if graph.users[arg][-1] == at and arg not in graph.outputs:
                results.pop(arg, None)
    return [results[at] for at in graph.outputs]


def run(
    workload: Workload, tensors: Sequence[Tensor], watch: Callable[[int, Tensor], Tensor] | None = None
) -> list[Tensor]:
    """As PyTorch runs it, with the casts of autocast spelled out."""
    return evaluate(workload.graph, tensors, [DTYPES[dtype] for dtype in workload.dtypes], watch=watch)


def shaped(graph: Graph, like: Tensor, width: int) -> tuple[int, ...]:
    """The shape of a value of this width, where ``like`` is an input."""
    return (like.shape[0], width, *like.shape[2:]) if graph.channels_first else (*like.shape[:-1], width)


def draw_masks(workload: Workload, like: Tensor) -> list[Tensor]:
    """The very masks that the original dropouts would draw now, which leaves the generator as they would."""
    graph, masks = workload.graph, []
    for at in graph.where(*DROPOUTS):
        op = graph.ops[at]
        blank = like.new_empty(shaped(graph, like, graph.sizes[at]), dtype=DTYPES[workload.dtypes[at]])
        if like.is_cuda and op.kind == "dropout":
            masks.append(torch.native_dropout(blank, op.number, True)[1])
        else:
            masks.append(blank.bernoulli_(1 - op.number).bool())
    return masks


def tf32_enabled() -> bool:
    # The older allow_tf32 flag raises once a program has used this newer one, which reflects both.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _own_precision(switch: Any, *parents: Any) -> str:
    """What a switch was set to. One that is unset reads as its parent does, so that is moved to tell."""
    value = switch.fp32_precision
    if not parents or value == "none" or torch.backends.flags_frozen():
        return value
    before = _own_precision(*parents)
    parents[0].fp32_precision = "ieee" if value == "tf32" else "tf32"
    follows = switch.fp32_precision != value
    parents[0].fp32_precision = before
    return "none" if follows else value


@contextlib.contextmanager
def matmul_precision(precision: Precision) -> Iterator[None]:
    """Make fp32 matmuls use TF32, or not. The switch is global, so it is touched only where it differs."""
    matmul = torch.backends.cuda.matmul
    if storage(precision) != "fp32" or tf32_enabled() == (precision == "tf32"):
        yield
        return
    before = _own_precision(matmul, torch.backends.cudnn, torch.backends)
    matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
