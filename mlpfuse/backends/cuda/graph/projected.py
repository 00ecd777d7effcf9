"""The runner of a block whose nodes are projected once: programs for the tables, a runner for the edges."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.autograd import dense
from mlpfuse.backends.cuda.graph import plans
from mlpfuse.backends.cuda.graph.projection import PROJECTIONS, Edges, Projection, for_nodes, tables_of
from mlpfuse.backends.cuda.graph.runner import GraphRunner, Program, all_crowded, loaders
from mlpfuse.backends.cuda.source import Build, Load
from mlpfuse.backends.device import Gpu
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import BYTES, PLAIN, Layout, Workload

#: Of a table's features. With 128, an edge's matmuls in 16 bits cost less than gathering fp32 projections.
_LEAST_IN_16_BITS = 256


def may_gain(workload: Workload, gpu: Gpu) -> bool:
    tables, in_halves = tables_of(workload, PLAIN), BYTES[workload.precision] == 2
    if not tables or (in_halves and max(workload.graph.sizes[at] for at in tables) < _LEAST_IN_16_BITS):
        return False
    edges = Edges(workload, PLAIN, tables).workload
    return bool(edges.graph.layers) and not plans.refusal(edges, gpu)


class ProjectedPlan:
    """``plans`` has that of the edges, and then for each table its forward's and any backward's."""

    def __init__(self, workload: Workload, gpu: Gpu, layout: Layout) -> None:
        self.edges = edges = Edges(workload, layout, tables := tables_of(workload, layout))
        self.by_table = [[one for one in edges.projections if one.table == table] for table in tables]
        found = [plans.of_workload(edges.workload, gpu, edges.layout)]
        for own in self.by_table:
            forward, backward = for_nodes(workload.graph, own, layout.needed(workload))
            given = workload.input_dtypes[own[0].table], *[workload.param_dtype] * len(own)
            wide = (PROJECTIONS,) * len(own)
            found.append(plans.of_primitives(forward, workload.precision, given, wide, gpu))
            if workload.training:
                results = given[: len(backward.outputs)]
                given += (PROJECTIONS,) * (backward.input_count - len(given))
                found.append(plans.of_primitives(backward, workload.precision, given, results, gpu))
        self.plans = [*map(plans.made, found)]

    def builds(self) -> dict[str, Build]:
        return plans.all_builds(self.plans)


plan_of = functools.lru_cache(64)(ProjectedPlan)


def _named(table: Tensor, indices: Tensor) -> Tensor:
    return table.new_zeros(len(table), 1, dtype=torch.float32).index_fill_(0, indices.view(-1), 1)


class ProjectedRunner(Runner):
    """It saves copies of the weights that project, and then what the edges' runner does."""

    def __init__(
        self, plan: ProjectedPlan, workload: Workload, device: torch.device, layout: Layout, load: Load
    ) -> None:
        super().__init__(workload, layout)
        self._edges, self._by_table, graph = plan.edges, plan.by_table, workload.graph
        (first, load), *others = zip(plan.plans, loaders(plan.plans, load), strict=True)
        self._runner = GraphRunner(first, plan.edges.workload, device, plan.edges.layout, load)
        self._programs = [Program(one, device, load) for one, load in others]
        self._shapes = {
            one.weight.place: graph.param_shapes[one.weight.place - graph.input_count]
            for one in plan.edges.projections
        }
        masks = range(len(self.needs), len(self.needs) + len(graph.ops))
        #: For each tensor of the edges' runner, its place among ours, or the projection that it is.
        self._sources: list[int | Projection] = [*plan.edges.inputs, *plan.edges.projections]
        self._sources += [*(one.place for one in plan.edges.params), *masks]
        if workload.training:
            read = map(self._sources.__getitem__, self._runner.reads)
            self.reads = tuple(sorted({one if isinstance(one, int) else one.table for one in read}))
            copies = (Saved(math.prod(one), DTYPES[workload.param_dtype]) for one in self._shapes.values())
            self.saves = (*copies, *self._runner.saves)

    def crowded(self) -> AbstractContextManager[None]:
        return all_crowded([self._runner, *self._programs])

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        flat = [dense(tensors[at]).view(-1) for at in self._shapes]
        flat = [*private.copies(flat)] if self.saves else flat
        weights, projected = dict(zip(self._shapes, flat, strict=True)), dict[Projection, Tensor]()
        for own, program in zip(self._by_table, self._programs[:: 1 + bool(self.saves)], strict=True):
            given = [dense(tensors[own[0].table]), *(weights[one.weight.place] for one in own)]
            projected.update(zip(own, program(given), strict=True))
        given = [*map(tensors.__getitem__, self._edges.inputs)]
        given += map(projected.__getitem__, self._edges.projections)
        given += (weights[at][cut.start :] if cut else tensors[at] for at, cut in self._edges.params)
        outputs, saved = self._runner.forward([*given, *tensors[len(self.needs) :]])
        return outputs, (*flat, *saved) if self.saves else ()

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        tensors = dict(zip(self.reads, read, strict=True))
        weights = dict(zip(self._shapes, saved, strict=False))
        # Of a projection only the shape is needed.
        taken = [
            tensors[one] if isinstance(one, int) else tensors[one.table][:, :1].expand(-1, one.width)
            for one in map(self._sources.__getitem__, self._runner.reads)
        ]
        of_edges = self._runner.backward(grads, taken, saved[len(weights) :])
        found = dict(zip(self._sources, of_edges, strict=False))
        columns = defaultdict[int, dict[int, Tensor]](dict)
        for (at, cut), grad in zip(self._edges.params[::-1], of_edges[::-1], strict=False):
            if cut and grad is not None:
                columns[at][cut.start] = grad
        for own, program in zip(self._by_table, self._programs[1::2], strict=True):
            table, wanted = tensors[own[0].table], [one for one in own if self.needs[one.weight.place]]
            given = [table, *(weights[one.weight.place] for one in own)]
            given += (cast(Tensor, found.pop(one)) for one in own)
            given += (_named(table, tensors[one.indices]) for one in wanted)
            found[own[0].table], *parts = program(given)
            for (_, _, (at, cut), _), grad in zip(wanted, parts, strict=True):
                columns[at][cut.start] = grad
        found |= {at: torch.cat([own[start] for start in sorted(own)], 1) for at, own in columns.items()}
        return [found[at] if needed else None for at, needed in enumerate(self.needs)]

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        of_edges = self._runner.recall((), saved[len(self._shapes) :]).params
        found = {cast(int, self._sources[at]): value for at, value in of_edges.items()}
        weights = zip(self._shapes.items(), saved, strict=False)
        return Recalled(found | {at: flat.view(shape) for (at, shape), flat in weights})
