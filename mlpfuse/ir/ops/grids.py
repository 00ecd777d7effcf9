"""Multiresolution grids. The operands are the coordinates, and an input that holds the table's entries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from mlpfuse.ir.grid import Table, interpolate, spread
from mlpfuse.ir.ops.definition import NODES, OPS, ROWS, Definition, InBlocks, Op, Shape, Value, apply
from mlpfuse.ir.ops.encodings import by_coordinates

#: A kernel that stands in for the torch ops where it can, and gives None elsewhere. It takes the name of the
#: result's dtype last. Timings and unfused backward passes thus run what an unfused grid does.
kernels: list[Callable[[Table, Tensor, Tensor, str], Tensor | None]] = []


def table_of(op: Op) -> Table:
    assert op.grid
    return op.grid


def _grid(op: Op, x: Tensor, entries: Tensor) -> Tensor:
    for kernel in kernels:
        if (found := kernel(table_of(op), x, entries.reshape(-1), op.gives or "fp32")) is not None:
            return found
    return interpolate(table_of(op), x, entries)


def _shape(op: Op, x: Shape, entries: Shape) -> Shape:
    return ROWS, op.grid.width if op.grid else 0


def _flaw(op: Op, x: Shape, entries: Shape) -> str | None:
    if not (table := op.grid) or table.degree not in (0, 1, 3) or table.features not in (1, 2, 4, 8):
        return "needs the levels of a grid"
    fits = x[-1] == table.dimensions and entries == (NODES, table.entries, table.features)
    return None if fits else "has other coordinates or entries than its levels take"


OPS["grid"] = Definition(
    operands=2,
    reference=_grid,
    shape=_shape,
    flaw=_flaw,
    casts=False,
    in_blocks=InBlocks(
        word="grid",
        cost="encoding",
        saves=lambda op, x, entries: (True, True),  # As tinycudann does, and a table is too large to copy.
        on_channels=None,
        takes=("", "entries"),
        unit_cube=True,
    ),
    decomposition=lambda op, x, entries: apply(
        "lookup", x, entries, grid=op.grid, partial=(0,) * x.shape[-1]
    ),
)


def _by_coordinates(op: Op, h: Value, x: Value, entries: Value) -> Value:
    axes = [axis for axis, count in enumerate(op.partial) if count < table_of(op).degree]  # Others give zero.
    return by_coordinates(replace(op, kind="lookup"), h, x, entries, axes=axes)


# A partial derivative by the coordinates of the interpolated entries.
OPS["lookup"] = Definition(
    operands=2,
    reference=lambda op, x, entries: interpolate(table_of(op), x, entries, op.partial),
    shape=_shape,
    casts=False,
    vjp=lambda op, g, y, x, entries: [
        _by_coordinates(op, g, x, entries),
        Value.of(replace(op, kind="spread"), entries, x, g),
    ],
    instruction="",
)


# Its transpose, which adds each row to the corners of its cells. The first operand gives only the shape.
OPS["spread"] = Definition(
    operands=3,
    reference=lambda op, like, x, h: spread(table_of(op), x, h, op.partial),
    shape=lambda op, like, x, h: like,
    casts=False,
    constants=(0,),
    vjp=lambda op, g, y, like, x, h: [
        _by_coordinates(op, h, x, g),
        Value.of(replace(op, kind="lookup"), x, g),
    ],
    instruction="",
)
