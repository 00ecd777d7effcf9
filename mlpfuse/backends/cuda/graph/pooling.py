"""A pool after the last phase. PyTorch reduces the rows, and the kernels gather the result's gradient.

The gradient of the rows is never made, and a mask of the maxima is all that is kept of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.ir.differentiate import graph_of
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.definition import Value, apply
from mlpfuse.ir.ops.indexing import SELECT
from mlpfuse.ir.ops.pooling import KEEPDIM, dim_of
from mlpfuse.ir.workload import INDEX

#: Of the inputs that stand for the gradient of the rows.
SEED_DTYPES = "fp32", INDEX, "u8"


def without_pool(whole: Graph, ends: Sequence[int]) -> Graph:
    """It gives these ops, with the rows for their pool. Its last inputs are each row's group and mask."""
    values = [Value.of(op) for op in whole.ops[: whole.input_count]]
    groups = apply("input", width=1, holds="indices")
    inputs = [*values, groups, chosen := apply("input", width=whole.sizes[ends[0]], gives="u8")]
    for op in whole.ops[len(values) :]:
        args = [values[arg] for arg in op.args]
        if op.kind == "unpool":
            spread = apply("gather", args[0], groups, spelling=SELECT)
            values.append(spread if op.spelling == ("mean",) else spread * chosen)
        else:
            values.append(args[0] if op.kind == "pool_by" else Value.of(op, *args))
    return graph_of([values[at] for at in ends], inputs)[0]


def forward(op: Op, rows: Tensor, *, training: bool) -> tuple[Tensor, Tensor]:
    """The result with its channels first, and the mask. That is empty where no backward needs it."""
    dim, chosen = dim_of(op, rows) - 1, rows.new_empty(0, dtype=torch.bool)
    if op.spelling[0] == "mean":
        found = rows.mean(dim, True)
    elif op.spelling[0] == "max" and training:
        found, first = rows.max(dim, True)
        chosen = torch.zeros_like(rows, dtype=torch.bool).scatter_(dim, first, True)
    else:
        found = rows.amax(dim, True)
        chosen = rows == found if training else chosen
    found = (found if KEEPDIM in op.spelling else found.squeeze(dim)).movedim(-1, 1)
    return found.clone(memory_format=torch.contiguous_format), chosen


def seeds(op: Op, grad: Tensor, chosen: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """The gradient as a table, each row's place in that, and the mask. ``like`` has the rows."""
    dim, leading = dim_of(op, like) - 1, like.shape[:-1]
    kept = *leading[:dim], 1, *leading[dim + 1 :]
    table = grad.movedim(1, -1).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if op.spelling[0] != "max":
        table.view(*kept, -1).div_(leading[dim] if op.spelling[0] == "mean" else chosen.sum(dim, True))
    groups = torch.arange(count := math.prod(kept), device=grad.device).view(*kept, 1)
    return table.view(count, -1), groups.expand(*leading, 1).contiguous(), chosen
