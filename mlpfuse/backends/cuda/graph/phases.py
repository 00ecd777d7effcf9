"""Cutting a graph whose rows depend on one another into phases, between which its column means are found."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlpfuse.backends.cuda.graph import pooling
from mlpfuse.backends.cuda.graph.lowering import AS_MEAN, PLANES
from mlpfuse.ir.differentiate import decompose, graph_of, vjp
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import ROWS
from mlpfuse.ir.ops.definition import Value, apply
from mlpfuse.ir.workload import Layout, Workload, storage


class Phase(NamedTuple):
    """A graph of primitives in which rows are independent. Places are those in the whole graph."""

    graph: Graph
    reads: tuple[int, ...]
    #: Output ``k`` of the forward and then the backward is at ``~k``.
    gives: tuple[int, ...]
    dtypes: tuple[str, ...]
    results: tuple[str, ...]


class Phases:
    """``whole`` takes the tensors and then the outputs' gradients, and holds the forward and the backward."""

    def __init__(self, workload: Workload, layout: Layout) -> None:
        graph, needs = workload.graph, layout.needed(workload)
        forward = decompose(graph)[0]
        self.whole = whole = vjp(graph, needs) if workload.training else forward
        self._pooled = bool(graph.pool)
        self.first_seed, seeds = forward.input_count, whole.input_count - forward.input_count
        self._planar, self._matmul_dtype = graph.channels_first, storage(workload.precision)
        floats = *workload.input_dtypes, *[workload.param_dtype] * len(graph.param_names)
        results = tuple(workload.dtypes[at] for at in graph.outputs)
        self._given = (*floats, *["u8"] * (self.first_seed - len(floats)), *results)
        self._ends = [at + seeds for at in forward.outputs] + [*whole.outputs] * workload.training
        self._end_dtypes = *results, *(dtype for dtype, need in zip(floats, needs, strict=True) if need)
        if graph.pool:
            self.whole = pooling.without_pool(whole, self._ends)
            self._given, self._ends = (*self._given[:-1], *pooling.SEED_DTYPES), [*self.whole.outputs]

        gives, count = self._by_level(len(results))
        self._add_kept(gives)
        found = [self._phase(gives, at) for at in range(len(gives)) if gives[at]]
        count = sum(map(bool, gives[:count]))
        self.forward, self.backward = found[:count], found[count:]

    def dtype(self, at: int) -> str:
        if at < 0:
            return self._end_dtypes[~at]
        if at < self.whole.input_count:
            return self._given[at]
        return self._matmul_dtype if self.whole.ops[at].kind.startswith("matmul") else "fp32"

    def is_mean(self, at: int) -> bool:
        return at >= 0 and self.whole.ops[at].kind == "column_mean"

    def spent(self, phase: Phase) -> list[int]:
        """The values by row that it is the last to read."""
        order = [*self.forward, *self.backward]
        later = {at for one in order[order.index(phase) + 1 :] for at in one.reads}
        by_row = (at for at in phase.reads if ROWS in self.whole.shapes[at] and not self.is_mean(at))
        return [at for at in by_row if at not in later]

    def _by_level(self, outputs: int) -> tuple[list[list[int]], int]:
        """What each phase must give, and how many are the forward's."""
        whole = self.whole

        def levels(first_backward: int) -> list[int]:
            found = [0] * self.first_seed + [first_backward] * (whole.input_count - self.first_seed)
            for op in whole.ops[len(found) :]:
                found.append(max(map(found.__getitem__, op.args)) + (op.kind == "column_mean"))
            return found

        count = 1 + max(map(levels(0).__getitem__, self._ends[:outputs]))
        level, gives = levels(count), list[list[int]]()
        wanted = [(level[at] - 1, at) for at in whole.where("column_mean")]
        wanted += [(count - 1, ~index) for index in range(outputs)]
        later = enumerate(self._ends[outputs:], outputs)
        wanted += [(max(count, level[at]), ~index) for index, at in later]
        for phase, at in wanted:
            gives += ([] for _ in range(phase + 1 - len(gives)))
            gives[phase].append(at)
        return gives, count

    def _is_kept(self, at: int) -> bool:
        """Later phases compute all else again, from these."""
        op, shapes = self.whole.ops[at], self.whole.shapes
        joins = op.kind == "add" and all(ROWS in shapes[arg] for arg in op.args)
        return joins or op.kind.startswith("matmul")

    def _root(self, given: int) -> int:
        if given < 0:
            return self._ends[~given]
        return self.whole.ops[given].args[0] if self.is_mean(given) else given

    def _operands(self, at: int) -> Sequence[int]:
        op = self.whole.ops[at]
        return op.args[:1] if op.kind == "normalised" else op.args

    def _needed(self, gives: Iterable[int], known: set[int]) -> tuple[list[int], list[int]]:
        """The ops that a phase reads, and those that it computes."""
        read, computed, waiting = set[int](), set[int](), [*map(self._root, gives)]
        while waiting:
            if (at := waiting.pop()) in known or self.is_mean(at) or not self.whole.ops[at].args:
                read.add(at)
            elif at not in computed:
                computed.add(at)
                waiting += self._operands(at)
        return sorted(read), sorted(computed)

    def _add_kept(self, gives: list[list[int]]) -> None:
        makers: dict[int, list[int]] = {}
        for own in gives:
            read, computed = self._needed(own, {*makers})
            for at in filter(makers.__contains__, read):
                makers[at] += [at] * (at not in makers[at])
            makers |= dict.fromkeys(filter(self._is_kept, computed), own)

    def _phase(self, gives: Sequence[Sequence[int]], index: int) -> Phase:
        whole, own = self.whole, tuple(gives[index])
        read, computed = self._needed(own, {at for earlier in gives[:index] for at in earlier})
        values = {at: self._input(at) for at in read}
        for at in computed:
            op, args = whole.ops[at], [*map(values.__getitem__, self._operands(at))]
            values[at] = args[0] if op.kind == "normalised" else Value.of(op, *args)
        graph, _ = graph_of(
            [self._output(at, values[self._root(at)]) for at in own], map(values.__getitem__, read)
        )
        return Phase(graph, tuple(read), own, tuple(map(self.dtype, read)), tuple(map(self.dtype, own)))

    def _input(self, at: int) -> Value:
        op, shape = self.whole.ops[at], self.whole.shapes[at]
        if op.args:
            return apply("input", shape=shape[-1:] if self.is_mean(at) else shape)
        planar = self._planar and ROWS in shape and not (self._pooled and at >= self.first_seed)
        return Value.of(replace(op, spelling=PLANES) if planar else op)

    def _output(self, at: int, value: Value) -> Value:
        if self.is_mean(at):
            return apply("sum_rows", value, spelling=AS_MEAN)
        planar = self._planar and ROWS in value.shape and at < -self._pooled
        return apply("activate", value, spelling=PLANES) if planar else value
