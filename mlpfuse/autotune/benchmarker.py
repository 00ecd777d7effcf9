"""Checking and timing candidates on one device."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from mlpfuse import backends
from mlpfuse.autotune.steps import DISPATCHER_US, Forward, Harness, rows_that_fit
from mlpfuse.autotune.timer import Timer
from mlpfuse.backends import check
from mlpfuse.backends.device import Gpu, on_device
from mlpfuse.backends.protocol import Backend, Runner
from mlpfuse.cost.decision import Span
from mlpfuse.cost.search_space import candidate_of
from mlpfuse.cost.table import ROWS, Candidate, Series, Table
from mlpfuse.ir.workload import PLAIN, Layout, Workload

#: A series ends after a call this long. Time is linear in rows by then.
_LONG_US = 2000


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def _host_parts(whole: float, empty: float, runner: Runner | None) -> tuple[float, float]:
    fixed = min(empty + (DISPATCHER_US if runner else 0), 0.9 * whole)
    return _rounded(whole - fixed), _rounded(fixed)


def summary(error: BaseException) -> str:
    """One short line. A compiler's message can hold a whole kernel, with the cause at its end."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 200 else f'{text[:100]} ... {text[-100:]}'}"


def is_out_of_memory(message: str) -> bool:
    """Such a failure says nothing about the candidate, so it is not kept."""
    return any(words in message.lower() for words in ("outofmemory", "out of memory", "out_of_memory"))


@dataclass(frozen=True)
class Benchmarker:
    """A device and the backends to try on it. It can be sent to worker processes."""

    device: torch.device
    gpu: Gpu
    names: tuple[str, ...]
    budget: int  # The bytes of device memory that one timing may use.
    guest: bool = False  # It runs inside a user's program.

    def backend(self, name: str) -> Backend:
        return backends.get(name)

    def backends(self) -> dict[str, Backend]:
        return {name: self.backend(name) for name in self.names}

    def empty_table(self) -> Table:
        versions = {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
        }
        versions |= {name: backend.version() for name, backend in self.backends().items()}
        revisions = {name: backend.revision for name, backend in self.backends().items()}
        return Table(self.gpu, {name: str(text) for name, text in versions.items() if text}, revisions)

    def current(self) -> AbstractContextManager[object]:
        return on_device(self.device)

    def wait(self) -> None:
        """Raises where a kernel has faulted, after which this process cannot use the device."""
        Timer(self.device).wait()

    def precompile(self, candidate: Candidate, layout: Layout = PLAIN) -> None:
        self.backend(candidate.backend).precompile(candidate.workload, self.gpu, candidate.config, layout)

    def prepare(self, candidate: Candidate) -> Runner | None:
        if candidate.backend == "torch":
            return None
        return self.backend(candidate.backend).prepare(candidate.workload, self.device, candidate.config)

    def _harnessed(self, candidate: Candidate, runner: Runner | None) -> tuple[Harness, Forward]:
        harness = Harness(candidate.workload, self.device, hooks=not self.guest)
        return harness, harness.whole(runner)

    def host(self, candidate: Candidate, runner: Runner | None) -> tuple[float, float]:
        """A series' ``host_us`` and ``fixed_us`` alone."""
        harness, forward = self._harnessed(candidate, runner)
        with harness.active():
            host, fixed = Timer(self.device).host(harness.step(forward, ROWS[1]), harness.empty_step())
        return _host_parts(host, fixed, runner)

    def series(self, candidate: Candidate, runner: Runner | None) -> Series:
        """Check the candidate's numbers, then time it over all row counts. Raises if they are wrong."""
        workload, timer = candidate.workload, Timer(self.device)
        most = rows_that_fit(workload, self.budget)
        if most < ROWS[2]:
            raise torch.OutOfMemoryError(f"{self.budget >> 20} MiB is too little to time this chain")
        errors = check.verify(self.backend(candidate.backend), runner, self.device) if runner else None
        harness, forward = self._harnessed(candidate, runner)
        times: list[float] = []
        spreads: list[float] = []
        with harness.active():
            host, fixed = timer.host(harness.step(forward, ROWS[1]), harness.empty_step())
            for rows in ROWS:
                last = times[-1] if times else 0.0
                if rows > most or last > (_LONG_US if rows > ROWS[2] else 5 * _LONG_US):
                    break
                time, spread = timer.device_time(harness.step(forward, rows), host, 3 * last)
                times.append(_rounded(time))
                spreads.append(spread)
        return Series(
            ROWS[: len(times)],
            tuple(times),
            *_host_parts(host, fixed, runner),
            round(statistics.fmean(spreads), 3),
            _rounded(errors.output, 2) if errors else None,
            _rounded(errors.gradient, 2) if errors and errors.gradient is not None else None,
        )

    def walls(
        self,
        workload: Workload,
        rows: int,
        plans: Sequence[tuple[Span, ...]],
        runners: Mapping[Candidate, Runner | None],
    ) -> list[float]:
        """The wall time of each plan, run for real. The empty plan is eager PyTorch."""
        harness = Harness(workload, self.device)
        forwards = [
            harness.plan(spans, [runners.get(candidate_of(workload, span)) for span in spans])
            if spans
            else harness.whole(None)
            for spans in plans
        ]
        with harness.active():
            walls = Timer(self.device).walls([harness.step(forward, rows) for forward in forwards])
        return [_rounded(wall, 4) for wall in walls]
