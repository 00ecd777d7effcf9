"""An encoding and its layers as one block, which the planner takes where it has timed a gain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import CONSTANT, CUBE_ENCODINGS, Op
from mlpfuse.options import Options
from mlpfuse.runtime.describe import NAMES
from mlpfuse.runtime.dispatcher import Dispatcher
from mlpfuse.tcnn.encodings import Encoder, Piece

#: A block reads all levels at once, so larger tables leave L2, and checking them would take gigabytes.
MAX_TABLE_FLOATS = 2**24
#: Each corner of each level is written out, so compiling takes time in proportion.
MAX_CORNERS = 256


def graph_of(pieces: Sequence[Piece], layers: Graph, dtype: str, *, constant: bool) -> Graph:
    """It takes each piece's coordinates, and then each grid's entries. Grids give ``dtype``."""
    ops = [Op("input", width=piece.n_in, spelling=CONSTANT * constant) for piece in pieces]
    grids = {at: op.grid for at, (op, *_) in enumerate(pieces) if op and op.grid}
    ops += (Op("input", width=one.features, number=one.entries, holds="entries") for one in grids.values())
    ends = []
    for at, (op, *_) in enumerate(pieces):
        if op and op.grid:
            ops.append(replace(op, args=(at, len(pieces) + [*grids].index(at)), gives=dtype))
        elif op:
            ops.append(replace(op, args=(at,)))
        ends.append(len(ops) - 1 if op else at)
    ops += [Op("concat", tuple(ends))] * (len(ends) > 1)
    ops += [replace(op, args=(at,)) for at, op in enumerate(layers.ops[1:], len(ops) - 1)]
    return Graph(tuple(ops), (len(ops) - 1,))


class Block:
    """Gradients by the coordinates cost much, so calls that need them have a graph of their own to time."""

    def __init__(self, pieces: Sequence[Piece], graphs: Sequence[Graph]) -> None:
        self.dispatchers = tuple(Dispatcher(graph, Options()) for graph in graphs)
        self._columns = [(piece.first, piece.n_in) for piece in pieces]
        self._shapes = [(op.grid.entries, op.grid.features) for op, *_ in pieces if op and op.grid]
        self._sizes = [entries * features for entries, features in self._shapes]

    @classmethod
    def of(cls, encoder: Encoder, layers: Graph, dtype: torch.dtype) -> Block | None:
        """None where the IR has no such block, or it is not worth compiling."""
        if not (pieces := encoder.pieces()) or dtype not in NAMES or encoder.n_params > MAX_TABLE_FLOATS:
            return None
        graphs = [graph_of(pieces, layers, NAMES[dtype], constant=flag) for flag in (True, False)]
        corners = sum(len(op.grid.levels) << op.grid.dimensions for op in graphs[0].ops if op.grid)
        if graphs[0].flaw() or not graphs[0].where(*CUBE_ENCODINGS) or corners > MAX_CORNERS:
            return None
        return cls(pieces, graphs)

    def __call__(self, x: Tensor, tables: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor] | None:
        inputs = [x if count == x.shape[-1] else x.narrow(-1, first, count) for first, count in self._columns]
        shares = tables.split(self._sizes) if len(self._sizes) > 1 else (tables,)
        inputs += [share.view(shape) for share, shape in zip(shares, self._shapes, strict=False)]
        return self.dispatchers[1 if x.requires_grad and torch.is_grad_enabled() else 0](*inputs, *params)
