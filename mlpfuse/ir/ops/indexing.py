"""The ops of message passing: rows that are gathered from a table of nodes, or added to one."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, InBlocks, Op, Value, apply

#: ``table[index]`` has no spelling. It alone counts negative indices from the end.
SELECT = ("index_select",)
#: The index of ``scatter_add`` is a column that has been expanded, or that ``expand_as`` is to expand.
EXPANDED, COLUMN = ("scatter_add",), ("scatter_add", "expand_as")


def _gather(op: Op, table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index[:, 0]) if op.spelling else table[index[..., 0]]


OPS["gather"] = Definition(
    operands=2,
    reference=_gather,
    shape=lambda op, table, index: (ROWS, table[-1]),
    flaw=lambda op, table, index: None if op.spelling in ((), SELECT) else "has an unknown spelling",
    promotes=lambda operands, param, matmul: operands[:1],
    casts=False,
    in_blocks=InBlocks(
        word="gather",
        cost="indexing",
        saves=lambda op, table, index: (False, table),
        on_channels=None,
        takes=("nodes", "indices"),
    ),
    constants=(1,),
    vjp=lambda op, g, y, table, index: [Value.of(replace(op, kind="scatter"), table, index, g)],
    instruction="",
)


def _scatter(op: Op, like: Tensor, index: Tensor, x: Tensor) -> Tensor:
    return torch.zeros_like(like).index_put((index[..., 0],), x.to(like.dtype), accumulate=True)


# For each node, the sum of the rows whose index names it. The first operand gives only the number of nodes.
OPS["scatter"] = Definition(
    operands=3,
    reference=_scatter,
    shape=lambda op, like, index, x: like,
    casts=False,
    constants=(0, 1),
    vjp=lambda op, g, y, like, index, x: [Value.of(replace(op, kind="gather"), g, index)],
    instruction="",
)


def _flaw(op: Op, base: tuple[int, ...], index: tuple[int, ...], x: tuple[int, ...]) -> str | None:
    if op.spelling not in ((), EXPANDED, COLUMN):
        return "has an unknown spelling"
    return None if base[-1] == x[-1] else "joins different widths"


OPS["index_add"] = Definition(
    operands=3,
    reference=lambda op, base, index, x: base.index_add(0, index[:, 0], x),
    shape=lambda op, base, index, x: base,
    flaw=_flaw,
    promotes=lambda operands, param, matmul: operands[:1],
    casts=False,
    in_blocks=InBlocks(
        word="index_add",
        cost="indexing",
        saves=lambda op, base, index, x: (False, x, x),
        on_channels=None,
        takes=("nodes", "indices", ""),
    ),
    decomposition=lambda op, base, index, x: base + apply("scatter", base, index, x, spelling=SELECT),
)
