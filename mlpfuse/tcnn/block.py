"""An encoding and its layers as one block, which the planner takes where it has timed a gain."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlpfuse.backends.autograd import dense
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import CONSTANT, Op
from mlpfuse.options import Options
from mlpfuse.runtime.describe import NAMES
from mlpfuse.runtime.dispatcher import Dispatcher
from mlpfuse.tcnn.encodings import Encoder, Piece
from mlpfuse.tcnn.loss_scale import LossScale
from mlpfuse.tcnn.matrices import Matrices
from mlpfuse.tcnn.shortcut import Shortcut, kind_of

#: A block reads all levels at once, so larger tables leave L2, and checking them would take gigabytes.
MAX_TABLE_FLOATS = 2**24
#: Each corner of each level is written out, so compiling takes time in proportion.
MAX_CORNERS = 256


def graph_of(pieces: Sequence[Piece], layers: Graph, dtype: str, *, constant: bool) -> Graph:
    """It takes each piece's coordinates, and then each grid's entries. Grids give ``dtype``."""
    ops = [Op("input", width=piece.n_in, spelling=CONSTANT * constant) for piece in pieces]
    codes = []
    for at, (op, *_) in enumerate(pieces):
        codes.append(replace(op, args=(at, len(ops)), gives=dtype) if op.grid else replace(op, args=(at,)))
        if op.grid:
            ops.append(Op("input", width=op.grid.features, number=op.grid.entries, holds="entries"))
    ops += [*codes, *[Op("concat", tuple(range(len(ops), len(ops) + len(codes))))] * (len(codes) > 1)]
    ops += [replace(op, args=(at,)) for at, op in enumerate(layers.ops[1:], len(ops) - 1)]
    return Graph(tuple(ops), (len(ops) - 1,))


class Block:
    """Gradients by the coordinates cost much, so calls that need them have a graph of their own to time."""

    def __init__(self, pieces: Sequence[Piece], graphs: Sequence[Graph], matrices: Matrices) -> None:
        self.dispatchers = [Dispatcher(graph, Options()) for graph in graphs]
        self.shortcuts = [Shortcut(dispatcher, matrices) for dispatcher in self.dispatchers]
        self._columns = [(piece.first, piece.n_in) for piece in pieces]
        self._shapes = [(op.grid.entries, op.grid.features) for op, *_ in pieces if op.grid]
        self._sizes = [entries * features for entries, features in self._shapes]

    @classmethod
    def of(cls, encoder: Encoder, layers: Graph, matrices: Matrices, dtype: torch.dtype) -> Block | None:
        """None where the IR has no such block, or it is not worth compiling."""
        if not (pieces := encoder.pieces()) or dtype not in NAMES or encoder.n_params > MAX_TABLE_FLOATS:
            return None
        graphs = [graph_of(pieces, layers, NAMES[dtype], constant=flag) for flag in (True, False)]
        corners = sum(len(op.grid.levels) << op.grid.dimensions for op in graphs[0].ops if op.grid)
        if graphs[0].flaw() or not graphs[0].has_cube_encoding or corners > MAX_CORNERS:
            return None
        return cls(pieces, graphs, matrices)

    def __call__(
        self, mode: Hashable, x: Tensor, tables: Tensor, vector: Tensor, dtype: torch.dtype, scale: LossScale
    ) -> Tensor | None:
        """None where it is declined. The gradients of ``x`` and of the tables are left scaled."""
        shortcut = self.shortcuts[1 if x.requires_grad and torch.is_grad_enabled() else 0]
        if (kind := kind_of(x, mode)) and shortcut.declines(kind, x):
            return None
        inputs = [x if count == x.shape[-1] else x.narrow(-1, first, count) for first, count in self._columns]
        shares = tables.split(self._sizes) if len(self._sizes) > 1 else (tables,)
        inputs += [share.view(shape) for share, shape in zip(shares, self._shapes, strict=False)]
        return shortcut(kind, [*map(dense, inputs)] if kind else inputs, vector, dtype, scale)

    def __str__(self) -> str:
        """The latest decisions, to follow that for the layers alone."""
        words = ""
        for use, dispatcher in zip(("", " and gradients by the input"), self.dispatchers, strict=True):
            if last := dispatcher.last:
                outcome = f"last on {last.backend}" if last.spans else "declined"
                words += f"; with the encoding{use}, {outcome}: {last.reason}"
        return words
