"""Filling a table: time the candidates that it lacks, and save as results come."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlpfuse.autotune.benchmarker import Benchmarker, is_out_of_memory
from mlpfuse.autotune.workers import TIMEOUT_SECONDS, Failed, run_jobs
from mlpfuse.backends.protocol import Runner
from mlpfuse.cost import store
from mlpfuse.cost.table import Candidate, Series, Table

SAVE_SECONDS = 8.0


@dataclass(frozen=True)
class _SeriesJob:
    candidate: Candidate

    @property
    def needs(self) -> Sequence[Candidate]:
        return () if self.candidate.backend == "torch" else (self.candidate,)

    def prepare(self, benchmarker: Benchmarker, lost: Mapping[Candidate, str]) -> Runner | None:
        if lost:
            raise RuntimeError(f"does not compile: {lost[self.candidate]}")
        return benchmarker.prepare(self.candidate)

    def run(self, benchmarker: Benchmarker, prepared: Runner | None) -> Series:
        return benchmarker.series(self.candidate, prepared)


def outstanding(candidates: Iterable[Candidate], table: Table, *, own: bool = False) -> list[Candidate]:
    """Those with no series yet. Earlier failures go last: their cause may have been mended."""
    done = {key for key, series in table.series.items() if own or not series.own}
    left = [candidate for candidate in dict.fromkeys(candidates) if candidate not in done]
    return sorted(left, key=lambda candidate: candidate in table.failures)


def sweep(
    candidates: Sequence[Candidate],
    benchmarker: Benchmarker,
    path: Path,
    *,
    own: bool = False,
    deadline: float | None = None,
    timeout: float = TIMEOUT_SECONDS,
    report: Callable[[Candidate, Series | Failed], None] = lambda *_: None,
) -> Table:
    """Time the candidates, earlier ones first, and merge them into the file. Returns the new entries."""
    news, saved_at = benchmarker.empty_table(), time.monotonic()
    store.add(path, news)  # A folder that cannot be written fails now, not after the work.
    jobs = [_SeriesJob(candidate) for candidate in candidates]
    try:
        with contextlib.closing(run_jobs(jobs, benchmarker, deadline, timeout)) as results:
            for index, result in results:
                candidate = candidates[index]
                if not isinstance(result, Failed):
                    news.series[candidate] = replace(result, own=own)
                elif not is_out_of_memory(result.reason):
                    news.failures[candidate] = result.reason
                report(candidate, result)
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    store.add(path, news)
                    saved_at = time.monotonic()
    finally:
        store.add(path, news)
    return news
