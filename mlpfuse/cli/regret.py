"""``mlpfuse bench --regret``: score the table's choices on workloads that it does not hold."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from mlpfuse.autotune import regret as benchmark
from mlpfuse.autotune.planner import planner_for
from mlpfuse.autotune.regret import EAGER, Case, Outcome, Spans
from mlpfuse.autotune.sweep import SAVE_SECONDS
from mlpfuse.cli import terminal
from mlpfuse.cost import notation, store
from mlpfuse.cost.table import Table
from mlpfuse.options import Options

_WORST_SHOWN = 8


def _named(spans: Spans) -> str:
    parts = (
        f"{one.start + 1}-{one.stop} " * (len(spans) > 1) + f"{one.backend} {one.config}" for one in spans
    )
    return ", ".join(part.strip() for part in parts) or "eager"


def _line(outcome: Outcome) -> str:
    case, walls = outcome.case, outcome.case.walls
    plans = dict.fromkeys([outcome.chosen, outcome.best, EAGER])
    times = "; ".join(f"{_named(spans)} {walls[spans]:,.0f} us" for spans in plans)
    return f"  {outcome.regret:.0%}: {notation.describe(case.workload)}, {case.rows:,} rows: chose {times}"


def summarise(outcomes: Sequence[Outcome], cases: Sequence[Case]) -> list[str]:
    lines = [f"{len(outcomes)} of {len(cases)} workloads scored, with choices from the table alone"]
    lines += [
        f"  not timed: {notation.describe(one.workload)}: {one.problem}" for one in cases if one.problem
    ]
    if not outcomes:
        return lines
    regrets = sorted(outcome.regret for outcome in outcomes)
    contested = [outcome.regret for outcome in outcomes if len(outcome.case.walls) > 1]
    fused = [outcome.speedup for outcome in outcomes if outcome.chosen]
    slower = [outcome for outcome in outcomes if outcome.slower_than_eager]
    lines.append(
        f"Regret: mean {statistics.fmean(regrets):.1%}, median {statistics.median(regrets):.1%}, "
        f"95th percentile {regrets[int(0.95 * len(regrets))]:.1%}, worst {regrets[-1]:.1%}"
    )
    if contested:
        lines.append(
            f"Mean regret of the {len(contested)} with a fused candidate: {statistics.fmean(contested):.1%}"
        )
    if fused:
        lines.append(
            f"Fused: {len(fused)}, at a geometric mean of {statistics.geometric_mean(fused):.2f}x eager"
        )
    lines += [f"Slower than eager by over 3% and 5 us: {len(slower)}", *map(_line, slower)]
    worst = sorted(outcomes, key=lambda outcome: -outcome.regret)[:_WORST_SHOWN]
    return [*lines, "Worst choices:", *map(_line, worst)]


def _resume(out: Path, raw: Table, cases: list[Case]) -> None:
    """Take over what an earlier run with the same seed timed. Nothing else is overwritten."""
    earlier, done = benchmark.load(out)
    store.require_gpu(earlier, raw.gpu)
    if earlier.aside:  # Its wall times would be scored against today's choices.
        raise ValueError(f"{out} holds a run of another release ({earlier.note}); name a new file")
    drawn = {(case.workload, case.rows): case for case in cases}
    for case in done:
        if (case.workload, case.rows) not in drawn:
            raise ValueError(f"{out} holds a run with another seed or a larger count; name a new file")
        drawn[case.workload, case.rows].walls = case.walls
    raw.update(earlier)


def regret(
    count: int, seed: int, device: torch.device | str, out: Path | None, max_seconds: float | None = None
) -> None:
    """``out`` gets every timing as it comes, and a run that finds the file goes on from there."""
    deadline = max_seconds and time.monotonic() + max_seconds
    where = terminal.cuda_device(str(device))
    options = Options(measure=False)
    benchmarker, planner = terminal.benchmarker_on(where, options.backends), planner_for(where, options)
    table, raw = planner.estimator.table, benchmarker.empty_table()
    if all(series.own for series in table.series.values()):
        raise ValueError(
            f"there is no cost table for {benchmarker.gpu.name} to score; run `mlpfuse profile` first"
        )
    cases, saved_at = benchmark.draw_cases(count, seed, table), 0.0
    if out and out.exists():
        _resume(out, raw, cases)
    screen = terminal.console()
    screen.print(f"{benchmarker.gpu.name}, seed {seed}, table {table.source}")
    try:
        with terminal.progress(sum(not case.walls for case in cases)) as advance:

            def report(case: Case) -> None:
                nonlocal saved_at
                advance(notation.describe(case.workload))
                if out and time.monotonic() - saved_at > SAVE_SECONDS:
                    benchmark.save(out, raw, cases)
                    saved_at = time.monotonic()

            benchmark.measure(planner, benchmarker, cases, raw, deadline, report)
    finally:
        if out:
            benchmark.save(out, raw, cases)
    screen.print(*summarise(benchmark.score(planner, cases, raw), cases), sep="\n")
