"""Routes for training, which learn from the backward passes what order of derivative the steps need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlpfuse.autotune.planner import Planner, planner_for
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.differentiate import decompose
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.options import Options
from mlpfuse.private import hooks_on_saved_tensors
from mlpfuse.runtime.describe import Job
from mlpfuse.runtime.programs import BLIND_CALLS, Programs, declined, longer
from mlpfuse.runtime.route import Route, Routes, is_capturing

#: Each backward through torch ops adds 1 to a score that every call shrinks. Over the limit, it is a habit.
UNFUSED_DECAY, UNFUSED_LIMIT = 0.9, 1.5
HIGHER_ORDER = "it keeps needing higher derivatives or batched gradients, which PyTorch does faster"
#: Of autograd's graph, that a prediction looks through for each chain.
_MOST_NODES = 1024


class TrainingRoutes(Routes):
    """Steps of the first order take the table's routes, and others take programs or the original ops.

    ``from_data`` says that the inputs need gradients for something that is no parameter.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        device: torch.device,
        options: Options,
        *,
        convolves: bool,
        from_data: bool,
    ) -> None:
        super().__init__(job, layout, device, options, self._on_torch_ops)
        self._job, self._convolves = job, convolves
        self._programs: Programs | None = None
        self._learned = False  # Steps need a higher order.
        #: Steps may need one, and no backward of a call that the table declines would show it.
        self._suspected = from_data and len(job.workload.graph.layers) > 1 and not options.force
        self._score, self._why, self._blind_calls, self._pause = 0.0, HIGHER_ORDER, 0, BLIND_CALLS

    def at(self, rows: int) -> Route:
        if self.steady:
            return self._by_table(rows)
        if self._score > UNFUSED_LIMIT:
            # One more such backward, after the call that is then tried, is enough to renew this.
            self._score, self._blind_calls, self._pause = UNFUSED_LIMIT, self._pause, longer(self._pause)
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
            self._suspected = self._programs.is_blind
        if not self._score:
            self.steady, self._pause = True, BLIND_CALLS
        return self._by_table(rows)

    def _by_table(self, rows: int) -> Route:
        route = super().at(rows)
        if route.run or not self._suspected or hooks_on_saved_tensors() or is_capturing(self._device):
            return route
        self._suspected = False
        if not self._learn():
            return route
        self.steady = False
        watched = self.at(rows)
        # Until a backward has shown more, the table's reason stands.
        return (
            watched if watched.segments else Route(replace(route.decision, provisional=True), run=watched.run)
        )

    def _learn(self) -> bool:
        """Leave the calls to come to programs, if there can be any."""
        self._programs = self._programs or self._new_programs()
        if self._programs:
            self._programs.begin()
            self._learned, self._score = True, 0.0
        return self._learned

    def _on_torch_ops(self) -> None:
        """A backward of the table's route could not be launched."""
        if self._learned:  # It is of an earlier call.
            return
        self._on_unfused_step(HIGHER_ORDER, at_once=False)
        # One that is to be differentiated is believed the first time. Otherwise it takes a habit.
        if self._score > UNFUSED_LIMIT or (torch.is_grad_enabled() and not self._programs):
            self._learn()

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
    if workload.graph.members or workload.graph.cycles or workload.graph.mixes_rows:
        return None
    if workload.graph.where("grid") and not planner.options.force:
        return None  # They would be timed against PyTorch's layers, and might lose to the chain's own.
    graph = decompose(workload.graph)[0]
    for name, backend in planner.backends.items():
        if backend.runs_derivatives and not backend.program_refusal(graph, workload.baseline, planner.gpu):
            return name
    return None


def stems_from_data(inputs: Sequence[Tensor]) -> bool:
    """Whether they need gradients for a tensor that is no parameter, as in a loss with derivatives."""
    if any(x.requires_grad and x.is_leaf and not isinstance(x, torch.nn.Parameter) for x in inputs):
        return True
    waiting, seen = [x.grad_fn for x in inputs if x.grad_fn], set[object]()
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
