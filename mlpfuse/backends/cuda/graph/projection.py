"""Projecting nodes once: ``linear(table[index])`` becomes ``linear(table)[index]``, piece by piece.

A layer's matmuls for gathered rows are then done for each node, and not for each edge.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from mlpfuse.backends.cuda.graph.lowering import ENDS_LAYER
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.differentiate import graph_of
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.definition import Value, apply
from mlpfuse.ir.workload import DType, Layout, Workload

#: Beyond this, gathering the projections costs more than the matmuls that it saves.
_MOST_WIDENING = 2
#: Terms that cancel would otherwise lose what the sum of PyTorch's one matmul keeps.
PROJECTIONS: DType = "fp32"


class Part(NamedTuple):
    """One of the original tensors, or these columns of a weight."""

    place: int
    columns: range = range(0)


class Projection(NamedTuple):
    table: int
    indices: int
    weight: Part
    width: int


def _layers_fed(graph: Graph, at: int) -> list[int]:
    """The users of a gather, seen through concatenations."""
    return [
        one
        for user in graph.users[at]
        for one in (graph.users[user] if graph.ops[user].kind == "concat" else [user])
    ]


def _suits(graph: Graph, table: int) -> bool:
    """Whether only layers take its rows, and as a whole."""
    gathers = graph.users[table]
    layers = [layer for at in gathers for layer in _layers_fed(graph, at)]
    return all(graph.ops[at].kind == "gather" for at in gathers) and all(
        graph.ops[at].kind == "linear"
        and graph.sizes[at] <= _MOST_WIDENING * graph.sizes[table]
        and not any(graph.ops[user].kind == "part" for user in graph.users[at])
        for at in layers
    )


def tables_of(workload: Workload, layout: Layout) -> list[int]:
    """Those to project. A node's summed gradient becomes an operand, which might overflow fp16.

    A table without a gradient is left, since its weight's would then be summed in no fixed order.
    """
    graph, needs = workload.graph, layout.needed(workload)
    if workload.training and workload.precision == "fp16":
        return []
    tables = (at for at, op in enumerate(graph.ops) if op.holds == "nodes")
    return [at for at in tables if _suits(graph, at) and (needs[at] or not workload.training)]


class Edges:
    """The workload that is left for the edges. It takes ``inputs``, a table for each of ``projections``,
    and ``params``.
    """

    def __init__(self, workload: Workload, layout: Layout, tables: Sequence[int]) -> None:
        self._graph = graph = workload.graph
        self._gathers = {at for table in tables for at in graph.users[table]}
        layers = {layer for at in self._gathers for layer in _layers_fed(graph, at)}
        dropped = {*tables, *self._gathers, *(graph.ops[at].args[0] for at in layers)}
        self.inputs = [at for at in range(graph.input_count) if at not in tables]
        self.projections = [
            Projection(table, indices, Part(self._graph.place(at, "weight"), columns), graph.sizes[at])
            for at in sorted(layers)
            for piece, columns in self._pieces(at)
            if piece in self._gathers
            for table, indices in [graph.ops[piece].args]
        ]
        self.params: list[Part] = []
        self._ops = [graph.ops[at] for at in self.inputs]
        self._ops += (Op("input", width=one.width, holds="nodes") for one in self.projections)
        self._places = {at: index for index, at in enumerate(self.inputs)}
        self._projected = iter(range(len(self.inputs), len(self._ops)))
        for at in range(graph.input_count, len(graph.ops)):
            if at in layers:
                self._places[at] = self._layer(at, workload.dtypes[at])
            elif at not in dropped:
                self._places[at] = self._copy(at)
        edges = replace(graph, ops=tuple(self._ops), outputs=tuple(self._places[at] for at in graph.outputs))
        dtypes = [workload.input_dtypes[at] for at in self.inputs] + [PROJECTIONS] * len(self.projections)
        self.workload = replace(workload, graph=edges, input_dtypes=tuple(dtypes))
        self.layout = self._layout(layout.needed(workload), layout)

    def _pieces(self, layer: int) -> Iterator[tuple[int, range]]:
        """What it takes, each with the columns of its weight."""
        graph, start = self._graph, 0
        (x,) = graph.ops[layer].args
        for piece in graph.ops[x].args if graph.ops[x].kind == "concat" else [x]:
            yield piece, range(start, start := start + graph.sizes[piece])

    def _add(self, op: Op, *args: int) -> int:
        self._ops.append(replace(op, args=args))
        return len(self._ops) - 1

    def _copy(self, at: int) -> int:
        op = self._graph.ops[at]
        self.params += (Part(self._graph.place(at, role)) for role in op.params)
        return self._add(op, *map(self._places.__getitem__, op.args))

    def _layer(self, at: int, dtype: str) -> int:
        """A layer for each run of its other pieces, and a gather for each projection, all added up."""
        op, terms = self._graph.ops[at], list[int]()
        bias = [Part(self._graph.place(at, role)) for role in op.params[1:]]
        for gathered, run in groupby(self._pieces(at), lambda pair: pair[0] in self._gathers):
            pieces, columns = zip(*run, strict=True)
            if gathered:
                for gather in map(self._graph.ops.__getitem__, pieces):
                    terms.append(self._add(gather, next(self._projected), self._places[gather.args[1]]))
                continue
            x, *others = map(self._places.__getitem__, pieces)
            x = self._add(Op("concat"), x, *others) if others else x
            terms.append(self._add(replace(op, params=op.params[: 1 + len(bias)]), x))
            self.params += (
                Part(self._graph.place(at, "weight"), range(columns[0].start, columns[-1].stop)),
                *bias,
            )
            bias = []
        total, *rest = terms
        for term in rest:
            total = self._add(Op("add"), total, term)
        self.params += bias
        total = self._add(Op("shift", params=("bias",)), total) if bias else total
        return self._add(Op("activate", gives=dtype, spelling=ENDS_LAYER), total)

    def _layout(self, needs: Sequence[bool], layout: Layout) -> Layout:
        """Columns are taken from a contiguous copy of their weight."""
        graph = self._graph
        contiguous = [(*shape[1:], 1) for shape in graph.param_shapes]
        given = layout.param_strides or contiguous
        strides = ((contiguous if columns else given)[at - graph.input_count] for at, columns in self.params)
        flags = [needs[at] for at in self.inputs] + [True] * len(self.projections)
        return Layout("dense", tuple(strides), False, (*flags, *(needs[one.place] for one in self.params)))


def for_nodes(graph: Graph, own: Sequence[Projection], needs: Sequence[bool]) -> tuple[Graph, Graph]:
    """For one table, two graphs of primitives. Both take the table, and then each projection's whole weight.

    The first gives the projections. The second also takes their gradients, and for each whose weight needs
    one a column that is 1 for the nodes that it names. It gives the table's gradient, and those weights'.
    """
    table = apply("input", width=graph.sizes[own[0].table])
    weights = [apply("input", shape=graph.param_shapes[one.weight.place - graph.input_count]) for one in own]
    windows = [
        apply("window", weight, start=(0, one.weight.columns.start), shape=(one.width, table.shape[-1]))
        for weight, one in zip(weights, own, strict=True)
    ]
    seeds = [apply("input", width=one.width) for one in own]
    grads = [apply("matmul_t", *(one for pair in zip(seeds, windows, strict=True) for one in pair))]
    wanted = [seed for seed, one in zip(seeds, own, strict=True) if needs[one.weight.place]]
    named = [apply("input", width=1) for _ in wanted]
    grads += (apply("outer", seed, _where(flags, table)) for seed, flags in zip(wanted, named, strict=True))
    forward, _ = graph_of([apply("matmul", table, window) for window in windows], [table, *weights])
    return forward, graph_of(grads, [table, *weights, *seeds, *named])[0]


def _where(named: Value, table: Value) -> Value:
    """Not as a product, since a node that no edge names may hold NaN, which PyTorch never sees."""
    flags = apply("repeat", named, width=table.shape[-1])
    return apply("activate_vjp", table, flags, activation=Activation("relu"), number=1)
