"""Routes for training, which learn from the backward passes what order of derivative the steps need."""

from __future__ import annotations

from dataclasses import replace

import torch

from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.ir.workload import Layout
from mlpfuse.options import Options
from mlpfuse.runtime.describe import Job
from mlpfuse.runtime.programs import BLIND_CALLS, Programs, declined
from mlpfuse.runtime.route import Route, Routes, is_capturing

#: Each backward through torch ops adds 1 to a score that every call shrinks. Over the limit, it is a habit.
UNFUSED_DECAY, UNFUSED_LIMIT = 0.9, 1.5
HIGHER_ORDER = "it keeps needing higher derivatives or batched gradients, which PyTorch does faster"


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
        # One that is to be differentiated is believed the first time. After a false alarm it takes a habit.
        if torch.is_grad_enabled() and (not self._programs or self._score > UNFUSED_LIMIT):
            self._programs = self._programs or self._new_programs()
            if self._programs:
                self._programs.begin()
                self._learned, self._score = True, 0.0

    def _on_unfused_step(self, why: str, at_once: bool) -> None:
        self.steady, self._why = False, why
        self._score += 1 + UNFUSED_LIMIT * at_once

    def _new_programs(self) -> Programs | None:
        workload = replace(self.workload, precision=self.workload.baseline)
        for backend in planner_for(self._device, self._options).backends.values():
            if backend.runs_derivatives and not self._convolves:
                function = function_of(workload, backend.name, self._device)
                if not function.refusal:
                    return Programs(function, self._job, self.layout, self._options, self._on_unfused_step)
        return None
