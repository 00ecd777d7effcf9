"""Routes for training, which learn from the backward passes what order of derivative the steps need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from mlpfuse.autotune.planner import Planner, planner_for
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.differentiate import decompose
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.options import Options
from mlpfuse.runtime.describe import Job
from mlpfuse.runtime.programs import BLIND_CALLS, Programs, declined
from mlpfuse.runtime.route import Route, Routes, is_capturing

#: Each backward through torch ops adds 1 to a score that every call shrinks. Over the limit, it is a habit.
UNFUSED_DECAY, UNFUSED_LIMIT = 0.9, 1.5
HIGHER_ORDER = "it keeps needing higher derivatives or batched gradients, which PyTorch does faster"
#: Of autograd's graph, that a prediction looks through for each chain.
_MOST_NODES = 1024


class TrainingRoutes(Routes):
    """Steps of the first order take the table's routes, and others take programs or the original ops."""

    def __init__(
        self, job: Job, layout: Layout, device: torch.device, options: Options, *, convolves: bool
    ) -> None:
        super().__init__(job, layout, device, options, self._on_torch_ops)
        self._job, self._convolves = job, convolves
        self._programs: Programs | None = None
        self._learned = False  # Steps need a higher order.
        self._score, self._why, self._blind_calls = 0.0, HIGHER_ORDER, 0

    def at(self, rows: int) -> Route:
        if self.steady:
            return super().at(rows)
        if self._score > UNFUSED_LIMIT:
            # One more such backward, after the call that is then tried, is enough to renew this.
            self._score, self._blind_calls = UNFUSED_LIMIT, BLIND_CALLS
        if self._blind_calls or (self._score == UNFUSED_LIMIT and is_capturing(self._device)):
            self._blind_calls = max(0, self._blind_calls - 1)
            if self._programs:
                self._programs.begin()
            return declined(self._why)
        self._score = self._score * UNFUSED_DECAY if self._score > 0.1 else 0.0
        if self._programs and self._learned:
            if route := self._programs.at(rows):
                return route
            self._learned, self._score = False, UNFUSED_LIMIT * UNFUSED_DECAY * self._programs.is_blind
        self.steady = not self._score
        return super().at(rows)

    def _on_torch_ops(self) -> None:
        """A backward of the table's route could not be launched."""
        if self._learned:  # It is of an earlier call.
            return
        self._on_unfused_step(HIGHER_ORDER, at_once=False)
        # One that is to be differentiated is believed the first time. Otherwise it takes a habit.
        if self._score > UNFUSED_LIMIT or (torch.is_grad_enabled() and not self._programs):
            self._programs = self._programs or self._new_programs()
            if self._programs:
                self._programs.begin()
                self._learned, self._score = True, 0.0

    def _on_unfused_step(self, why: str, at_once: bool) -> None:
        self.steady, self._why = False, why
        self._score += 1 + UNFUSED_LIMIT * at_once

    def _new_programs(self) -> Programs | None:
        planner = planner_for(self._device, self._options)
        if self._convolves or not (backend := _backend_for(self.workload, planner)):
            return None
        workload = replace(self.workload, precision=self.workload.baseline)
        function = function_of(workload, backend, self._device)
        return Programs(function, self._job, self.layout, self._options, self._on_unfused_step)


def _backend_for(workload: Workload, planner: Planner) -> str | None:
    """The first that could run its higher derivatives."""
    graph = decompose(workload.graph)[0]
    for name, backend in planner.backends.items():
        if backend.runs_derivatives and not backend.program_refusal(graph, workload.baseline, planner.gpu):
            return name
    return None


def stems_from_data(inputs: Sequence[Tensor]) -> bool:
    """Whether they need gradients for a tensor that is no parameter, as in a loss with derivatives."""
    waiting, seen = [get_gradient_edge(x).node for x in inputs if x.requires_grad], set[object]()
    while waiting and len(seen) < _MOST_NODES:
        if (node := waiting.pop()) not in seen:
            if hasattr(node, "variable") and not isinstance(node.variable, torch.nn.Parameter):
                return True
            seen.add(node)
            waiting += (target for target, _ in node.next_functions if target)
    return False


def for_unknown_order(decision: Decision, workload: Workload, planner: Planner) -> Decision:
    """The table's gain is for the first order, and only the backward passes can tell whether that is all."""
    fuses = not workload.graph.channels_first and _backend_for(workload, planner)
    higher = "are timed at first use" if fuses else "run in PyTorch"
    reason = (
        f"the data needs gradients, and steps with higher derivatives {higher}; without: {decision.reason}"
    )
    return Decision(decision.spans, reason)
