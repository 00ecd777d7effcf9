"""How good the planner's choices are: time every way to run random workloads, and compare."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from random import Random

from mlpfuse.autotune import shapes
from mlpfuse.autotune.benchmarker import Benchmarker, is_out_of_memory, summary
from mlpfuse.autotune.planner import Planner
from mlpfuse.autotune.steps import rows_that_fit
from mlpfuse.autotune.workers import Failed, run_jobs
from mlpfuse.backends.protocol import Runner
from mlpfuse.cost import schema, store
from mlpfuse.cost.decision import Excluded, Span
from mlpfuse.cost.fields import count, number
from mlpfuse.cost.search_space import candidate_of
from mlpfuse.cost.table import Candidate, Table
from mlpfuse.ir.workload import MODES, Workload

Spans = tuple[Span, ...]
EAGER: Spans = ()
_Loaded = tuple[dict[Candidate, Runner | None], dict[Candidate, str]]  # The runners, and why others failed.

MOST_ROWS = 2**22
#: Rows are drawn up to these limits, the same on every GPU, which keep one call to milliseconds.
_MOST_BYTES, _MOST_MULTIPLIES = 4 * 2**30, 2**38


@dataclass
class Case:
    workload: Workload
    rows: int
    walls: dict[Spans, float] = field(default_factory=dict)
    problem: str = ""


@dataclass(frozen=True)
class Outcome:
    case: Case
    chosen: Spans
    best: Spans

    @property
    def regret(self) -> float:
        return self.case.walls[self.chosen] / self.case.walls[self.best] - 1

    @property
    def speedup(self) -> float:
        return self.case.walls[EAGER] / self.case.walls[self.chosen]

    @property
    def slower_than_eager(self) -> bool:
        """By more than 3% and more than 5 microseconds."""
        eager = self.case.walls[EAGER]
        return self.case.walls[self.chosen] > max(1.03 * eager, eager + 5)


def draw_cases(count: int, seed: int, profiled: Table) -> list[Case]:
    """Workloads that the table does not hold. A larger count only adds to the end."""
    random, cases = Random(f"regret {seed}"), list[Case]()
    while len(cases) < count:
        widest = random.choice((256, shapes.WIDEST))
        chain = shapes.draw_chain(random, min(10, shapes.log_uniform(random, 1.7, 10.5)), widest)
        workload = shapes.draw_workload(random, chain, random.choice(list(MODES)), random.random() < 0.5)
        multiplies = sum(layer.n_in * layer.n_out for layer in chain.layers)
        multiplies *= (3 if workload.training else 1) * (4 if workload.precision == "fp32" else 1)
        most = min(MOST_ROWS, rows_that_fit(workload, _MOST_BYTES), _MOST_MULTIPLIES // multiplies)
        rows = shapes.log_uniform(random, 1, max(most, 1))
        if Candidate(workload, "torch") not in profiled.series:
            cases.append(Case(workload, rows))
    return cases


def _failed_spans(planner: Planner, workload: Workload, raw: Table) -> Excluded:
    """The dispatcher excludes a span when its kernel fails, and asks again."""
    space = planner.space(workload)
    return frozenset(
        (start, stop, way.backend, way.config)
        for stop in range(2, space.depth + 1)
        for start in range(stop - 1)
        for way in space.candidates(start, stop)
        if way in raw.failures
    )


def choice(planner: Planner, case: Case, raw: Table) -> Spans:
    return planner.decide(case.workload, case.rows, exclude=_failed_spans(planner, case.workload, raw)).spans


def plans_for(planner: Planner, case: Case, raw: Table) -> list[Spans]:
    """Eager, every candidate for the whole chain, and the best fused plan, whether it was chosen or not."""
    workload, depth = case.workload, len(case.workload.chain.layers)
    ways = [way for way in planner.space(workload).candidates(0, depth) if way not in raw.failures]
    plans = [EAGER, *((Span(0, depth, way.backend, way.config),) for way in ways)]
    best = planner.prices(workload).best(case.rows, exclude=_failed_spans(planner, workload, raw))
    return list(dict.fromkeys([*plans, *case.walls, *([best.spans] if best else [])]))


def score(planner: Planner, cases: Sequence[Case], raw: Table) -> list[Outcome]:
    """Of the cases whose chosen plan was timed."""
    chosen = [(case, choice(planner, case, raw)) for case in cases if case.walls]
    return [
        Outcome(case, spans, min(case.walls, key=case.walls.__getitem__))
        for case, spans in chosen
        if spans in case.walls
    ]


@dataclass(frozen=True)
class _CaseJob:
    workload: Workload
    rows: int
    plans: tuple[Spans, ...]

    def _fused(self, spans: Spans) -> list[Candidate]:
        return [candidate_of(self.workload, span) for span in spans if span.backend != "torch"]

    @property
    def needs(self) -> Sequence[Candidate]:
        return list(dict.fromkeys(way for spans in self.plans for way in self._fused(spans)))

    def prepare(self, benchmarker: Benchmarker, lost: Mapping[Candidate, str]) -> _Loaded:
        runners, failures = {}, dict(lost)
        for way in self.needs:
            try:
                if way not in lost:
                    runners[way] = benchmarker.prepare(way)
            except Exception as error:
                benchmarker.wait()
                failures[way] = summary(error)
        return runners, failures

    def run(self, benchmarker: Benchmarker, prepared: _Loaded) -> tuple[Table, dict[Spans, float]]:
        runners, failures = prepared
        news = replace(benchmarker.empty_table(), failures=failures)
        # Series check the numbers, and let an estimate be scored later at every row count.
        for way, runner in [(Candidate(self.workload, "torch"), None), *runners.items()]:
            try:
                news.series[way] = benchmarker.series(way, runner)
            except Exception as error:
                benchmarker.wait()
                if is_out_of_memory(summary(error)):
                    raise
                news.failures[way] = summary(error)
        plans = [spans for spans in self.plans if all(way in news.series for way in self._fused(spans))]
        return news, dict(
            zip(plans, benchmarker.walls(self.workload, self.rows, plans, runners), strict=True)
        )


def measure(
    planner: Planner,
    benchmarker: Benchmarker,
    cases: Sequence[Case],
    raw: Table,
    deadline: float | None = None,
    report: Callable[[Case], None] = lambda _: None,
) -> None:
    """Fill in the cases and ``raw``. A case is timed again if a failure changes the planner's choice."""
    for _ in range(3):
        wanted = ((case, plans_for(planner, case, raw)) for case in cases if not case.problem)
        untimed = [(case, plans) for case, plans in wanted if set(plans) - set(case.walls)]
        jobs = [_CaseJob(case.workload, case.rows, tuple(plans)) for case, plans in untimed]
        left = len(jobs)
        with contextlib.closing(run_jobs(jobs, benchmarker, deadline, quiet=True)) as results:
            for index, result in results:
                case, left = untimed[index][0], left - 1
                if isinstance(result, Failed):
                    case.problem = result.reason
                else:
                    raw.update(result[0])
                    case.walls = result[1]
                report(case)
        if left or not jobs:
            return


def save(path: Path, raw: Table, cases: Sequence[Case]) -> None:
    """A cost table of all that was timed, with one more list for the wall times."""
    entries = [
        schema.workload_fields(case.workload)
        | {"rows": case.rows, "problem": case.problem}
        | {"plans": [{"spans": list(map(astuple, spans)), "wall_us": us} for spans, us in case.walls.items()]}
        for case in cases
        if case.walls or case.problem
    ]
    store.write_text(path, schema.dumps(raw, cases=entries))


def _spans(value: object) -> Spans:
    if not isinstance(value, list) or any(
        not isinstance(span, list) or list(map(type, span)) != [int, int, str, str] for span in value
    ):
        raise ValueError("expected a list of [start, stop, backend, config]")
    return tuple(Span(*span) for span in value)


def load(path: Path) -> tuple[Table, list[Case]]:
    fields = store.read_document(path)
    cases = [
        Case(
            schema.read_workload(entry),
            entry.get("rows", count),
            {plan.get("spans", _spans): plan.get("wall_us", number) for plan in entry.children("plans")},
            entry.get("problem", str, ""),
        )
        for entry in fields.children("cases")
    ]
    return schema.read_table(fields), cases
