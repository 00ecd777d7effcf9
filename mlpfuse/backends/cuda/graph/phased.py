"""The runner of a block with BatchNorm in training: a program for each phase."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.autograd import dense
from mlpfuse.backends.buffers import Spent
from mlpfuse.backends.cuda.graph import plans, pooling
from mlpfuse.backends.cuda.graph.phases import Phase, Phases
from mlpfuse.backends.cuda.graph.runner import Program, all_crowded, loaders
from mlpfuse.backends.cuda.source import Build, Load
from mlpfuse.backends.device import Gpu
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.ir.ops import is_parameter
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload

#: With the values that no later phase reads.
_Step = tuple[Phase, Program, list[int]]


class PhasedPlan:
    def __init__(self, workload: Workload, gpu: Gpu, layout: Layout) -> None:
        self.phases, self.plans = Phases(workload, layout), dict[Phase, plans.Plan]()
        for phase in (*self.phases.forward, *self.phases.backward):
            plan = plans.of_primitives(phase.graph, workload.precision, phase.dtypes, phase.results, gpu)
            self.plans[phase] = plans.made(plan)

    def builds(self) -> dict[str, Build]:
        return plans.all_builds(self.plans.values())


plan_of = functools.lru_cache(64)(PhasedPlan)


class PhasedRunner(Runner):
    """It saves copies of the parameters, and what the backward's phases read of the forward's."""

    def __init__(
        self, plan: PhasedPlan, workload: Workload, device: torch.device, layout: Layout, load: Load
    ) -> None:
        super().__init__(workload, layout)
        self._phases, graph, whole = plan.phases, workload.graph, plan.phases.whole
        each = zip(plan.plans.items(), loaders(plan.plans.values(), load), strict=True)
        self._programs = {phase: Program(one, device, own) for (phase, one), own in each}
        self._forward, self._backward = (
            [(phase, self._programs[phase], plan.phases.spent(phase)) for phase in some]
            for some in (plan.phases.forward, plan.phases.backward)
        )
        self._statistics = [whole.ops[at].args[1:4] for at in whole.where("normalised")]
        self._copied = [at for at in range(graph.input_count, len(self.needs)) if at not in graph.written]
        self._pool = graph.pool
        self._masks = range(len(self.needs), plan.phases.first_seed)
        if workload.training:
            later = {at for phase in plan.phases.backward for at in phase.reads}
            self._kept = [
                *self._copied,
                *(at for one in plan.phases.forward for at in one.gives if at in later),
            ]
            means = graph.pool and graph.pool.spelling[0] == "mean"
            chosen = Saved(0, torch.bool) if means else Saved(graph.sizes[-1], torch.bool, True)
            # A backward through torch ops needs every input, for the statistics.
            self.reads, self.saves = (
                (*range(graph.input_count), *self._masks),
                (*map(self._saved, self._kept), *[chosen] * bool(graph.pool)),
            )

    def _saved(self, at: int) -> Saved:
        shape, dtype = self._phases.whole.shapes[at], DTYPES[self._phases.dtype(at)]
        if is_parameter(shape):
            return Saved(math.prod(shape), dtype)
        return Saved(shape[-1], dtype, not self._phases.is_mean(at))

    def crowded(self) -> AbstractContextManager[None]:
        return all_crowded(self._programs.values())

    def _by_row(self, x: Tensor) -> Tensor:
        return dense(x).movedim(1, -1) if self.workload.graph.channels_first else dense(x)

    def _with_rows(self, saved: Sequence[Tensor], *rows: int) -> Iterator[Tensor]:
        """A compiler expects the shapes of ``saves``, and the programs those of the input."""
        for one, kind in zip(saved, self.saves, strict=False):
            yield one.view(*rows, kind.size) if kind.per_row else one.flatten()

    def _run(self, steps: Sequence[_Step], values: dict[int, Tensor]) -> None:
        """Adds what they give to the values."""
        for phase, program, spent in steps:
            values.update(zip(phase.gives, program([*map(values.__getitem__, phase.reads)]), strict=True))
            for at in spent:
                del values[at]

    def _write_statistics(self, values: Mapping[int, Tensor], tensors: Sequence[Tensor]) -> None:
        """Each norm's mean and unbiased variance, with a launch for all norms at each step."""
        rows = tensors[0].numel() // self.workload.graph.sizes[0]
        rough, rest, square = ([*map(values.__getitem__, ats)] for ats in zip(*self._statistics, strict=True))
        variances = torch._foreach_addcmul(square, rest, rest, -1)
        torch._foreach_clamp_min_(variances, 0)
        torch._foreach_mul_(variances, rows / (rows - 1))
        written = self.workload.graph.written
        targets = [tensors[at] for at in (*written[::2], *written[1::2])]
        torch._foreach_copy_(targets, [*torch._foreach_add(rough, rest), *variances])

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        graph, params = self.workload.graph, [dense(tensors[at]) for at in self._copied]
        values = {at: self._by_row(tensors[at]) for at in (*range(graph.input_count), *self._masks)}
        values.update(zip(self._copied, private.copies(params) if self.saves else params, strict=True))
        self._run(self._forward, values)
        self._write_statistics(values, tensors)
        outputs = [values[~index] for index in range(len(graph.outputs))]
        saved = [*map(values.__getitem__, self._kept)] if self.saves else []
        if self._pool:
            result, chosen = pooling.forward(self._pool, *outputs, training=bool(saved))
            outputs, saved = [result], [*saved, chosen]
        return outputs, [*self._with_rows(saved, -1)]

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        values = dict(zip(self.reads, map(self._by_row, read), strict=True))
        buffers = self._with_rows(saved, *values[0].shape[:-1])
        values.update(zip(self._kept, buffers, strict=False))
        if self._pool:
            seeds = pooling.seeds(self._pool, grads[0], next(buffers), values[0])
        else:
            seeds = tuple(map(self._by_row, grads))
        values.update(enumerate(seeds, self._phases.first_seed))
        del seeds, buffers
        if isinstance(saved, Spent):
            saved.clear()
        self._run(self._backward, values)
        ends = (values[~index] for index in range(len(grads), len(grads) + sum(self.needs)))
        return [next(ends) if needed else None for needed in self.needs]

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        return Recalled(dict(zip(self._copied, saved, strict=False)))
