"""The planner: one for each GPU and set of options. It answers how a workload should be run."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import replace

import torch

from mlpfuse import backends, collector, progress
from mlpfuse.autotune import local
from mlpfuse.autotune.benchmarker import Benchmarker, summary
from mlpfuse.backends import machine
from mlpfuse.backends.device import INTERPRETER, Gpu, gpu_of
from mlpfuse.backends.protocol import Backend
from mlpfuse.cost import gpus, reasons, store
from mlpfuse.cost.decision import Decision, Excluded
from mlpfuse.cost.estimate import Estimator, is_never_guessed
from mlpfuse.cost.forced import forced_spans
from mlpfuse.cost.plan import Plan, Prices, burdens_host, gains, is_safe, with_chains_fused
from mlpfuse.cost.rivals import EAGER, Rival
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import ROWS, Candidate, Table, TableError
from mlpfuse.ir.workload import Workload
from mlpfuse.options import BUILT_IN_BACKENDS, Options
from mlpfuse.warn import warn_once

#: Another GPU's table must promise this speed-up before it is believed.
BORROWED_GAIN = 1.3
#: A possible gain under this many microseconds is not worth seconds of timing.
_WORTH_TIMING_US = 5.0
#: A call this long repays timing the configs that the table knows nothing of.
_LONG_US = 1000.0
#: A report speaks of a lower precision from this speed-up on.
_WORTH_ROUNDING = 1.5
#: PyTorch normalises fewer values in less time than the host takes to launch our phases.
_FEWEST_NORMALISED = 2**23

_timing = threading.Lock()  # Two timings at once would spoil each other.


class Planner:
    """``device`` is where chains may be timed; None for predictions. ``borrowed`` is another GPU's table."""

    def __init__(
        self,
        table: Table,
        options: Options,
        usable: Mapping[str, Backend],
        absent: Mapping[str, str] | None = None,
        device: torch.device | None = None,
        borrowed: Table | None = None,
    ) -> None:
        self.gpu, self.options, self.device = table.gpu, options, device
        self.backends, self.absent = usable, absent or {}
        self.estimator = Estimator(table, usable)
        self._borrowed = borrowed and Estimator(borrowed, usable)
        self._note = "; ".join(one.note for one in (table, borrowed) if one and one.note)
        self._aside = {entry.backend for entry in table.aside if entry.why}
        self._spaces: dict[Workload, SearchSpace] = {}
        self._prices: dict[Workload, Prices] = {}
        self._untimable: dict[Workload, str] = {}

    def space(self, workload: Workload) -> SearchSpace:
        if workload not in self._spaces:
            self._spaces[workload] = SearchSpace(workload, self.gpu, self.backends)
        return self._spaces[workload]

    def prices(self, workload: Workload) -> Prices:
        known = self._prices  # Replaced when a timing ends, and that must not inherit older prices.
        if workload not in known:
            timed = self._timed(workload)
            estimator = self._borrowed if self._borrowed and not timed else self.estimator
            with collector.paused():
                known[workload] = Prices(self.space(workload), estimator, timed=timed)
        return known[workload]

    def decide(
        self,
        workload: Workload,
        rows: int,
        *,
        device_only: bool = False,
        rival: Rival = EAGER,
        may_measure: bool = False,
        exclude: Excluded = frozenset(),
    ) -> Decision:
        if self.options.force:
            spans = forced_spans(self.space(workload), exclude)
            return Decision(spans, "forced" if spans else self._obstacles(workload) or "its kernels failed")
        if self.gpu == INTERPRETER and self.device is not None:
            return Decision((), f"the tensors are on {self.device.type}, and fusing needs a CUDA GPU")
        rows = max(rows, 1)
        for inner in map(workload.on, workload.graph.chains) if may_measure and not workload.is_chain else ():
            # A block must beat the chains inside it at their best.
            guess = self._judge(inner, rows, device_only, rival, frozenset())[0]
            if workload.graph.has_cube_encoding or self._has_unpriced(inner, guess):
                self.decide(inner, rows, device_only=device_only, rival=rival, may_measure=True)
        decision, unsure = self._judge(workload, rows, device_only, rival, exclude)
        decision, unsure = self._noted(decision), unsure or self._has_unpriced(workload, decision)
        if not unsure or not self._can_time(workload):
            return decision
        if not may_measure:
            return replace(
                decision, reason=f"{decision.reason}; it will be timed at first use", provisional=True
            )
        with _timing:
            if cached := store.cached_table(self.gpu):  # Another thread or process may have done it since.
                self._learn(cached)
            if self._can_time(workload):
                with progress.waiting("timing kernels for", workload.graph.widths):
                    self._time(workload, rows)
        return self._noted(self._judge(workload, rows, device_only, rival, exclude)[0])

    def _noted(self, decision: Decision) -> Decision:
        return replace(decision, reason=f"{decision.reason}; {self._note}") if self._note else decision

    def _has_unpriced(self, workload: Workload, decision: Decision) -> bool:
        """Whether a way to run it whole has no price, where calls are long or entries were set aside."""
        if decision.fused_us is None or decision.torch_us is None:
            return False
        long = min(decision.fused_us, decision.torch_us) > _LONG_US
        space, failures = self.space(workload), self.estimator.table.failures
        ways = [way for way in space.candidates(0, space.depth) if long or way.backend in self._aside]
        return not all(self.estimator.estimates([way for way in ways if way not in failures]))

    def _obstacles(self, workload: Workload) -> str:
        return reasons.causes({**self.space(workload).refusals(), **self._would_serve(workload)})

    def _would_serve(self, workload: Workload) -> dict[str, str]:
        """Why backends are missing, but for those that would refuse it anyway."""
        wanting = {name: backends.get(name) for name in self.absent}
        ways = SearchSpace(workload, self.gpu, wanting).candidates(0, len(workload.graph.layers))
        return {way.backend: self.absent[way.backend] for way in ways}

    def with_less_precision(self, workload: Workload, rows: int, decision: Decision) -> Decision:
        """Adds to the reason what rounding the matmuls would gain, where that is much."""
        now = decision.fused_us if decision.spans else decision.torch_us
        gains = []
        for precision in ("tf32", "bf16") if now and workload.precision == "fp32" else ():
            lower = self._judge(replace(workload, precision=precision), rows, False, EAGER, frozenset())[0]
            if now and lower.spans and lower.fused_us and now > _WORTH_ROUNDING * lower.fused_us:
                gains.append(f'precision="{precision}" would take about {reasons.duration(lower.fused_us)}')
        return replace(decision, reason="; ".join([decision.reason, *gains]))

    def _judge(
        self, workload: Workload, rows: int, device_only: bool, rival: Rival, exclude: Excluded
    ) -> tuple[Decision, bool]:
        """The decision, and whether timing the chain might change it."""
        space = self.space(workload)
        if not space.is_worth_trying(0, space.depth, rows):
            return Decision((), "a single layer gains only on long calls in strict fp32"), False
        normalised = rows * sum(workload.graph.sizes[at] for at in workload.graph.where("training_norm"))
        if 0 < normalised < _FEWEST_NORMALISED:
            return Decision((), "with BatchNorm in training it gains only on large batches"), False
        prices = self.prices(workload)
        eager, device_only = rival.plan(prices, rows), device_only or rival.compiled
        if not prices.fusable(rows):
            return self._unfusable(prices, prices.eager(rows), rows, device_only), False
        fused = prices.best(rows, device_only, exclude)
        if fused is None or eager is None:
            torch_us = eager.price.wall(device_only) if eager else None
            return Decision((), self._unpriced(prices, exclude), torch_us), not prices.all_failed
        times = eager.price.wall(device_only), fused.price.wall(device_only)
        words = reasons.comparison(fused, eager, rows, device_only, rival.name)
        borrowed = prices.estimator is self._borrowed
        if borrowed:
            words += f", by the table of {prices.estimator.table.gpu.name}"
        believed = not borrowed or times[0] > BORROWED_GAIN * times[1]
        if believed and gains(fused, eager, device_only, rival.compiled):
            chains = self._chains_alone(workload, eager, rows, device_only, rival)
            # A CUDA graph goes by device time, and could not fall back on chains that were never called.
            both_ways = workload.graph.has_cube_encoding
            on_device = self._chains_alone(workload, eager, rows, True, rival) if both_ways else math.inf
            ours = fused.price.wall(device_only, 0 if fused.measured else 1)
            if chains < ours or on_device < fused.price.device:
                why = f"fusing only the chains inside is about as fast or faster: {words}"
                hopeful = not fused.measured and fused.price.wall(device_only, -1) < chains
                return Decision((), why, *times), hopeful
            words += f"; {reasons.split(fused.spans)}" if len(fused.spans) > 1 else ""
            safe = is_safe(fused, eager, device_only, prices.far_tail)
            if not safe and workload in self._untimable:
                return Decision((), f"timing it failed: {self._untimable[workload]}", *times), False
            return Decision(fused.spans, words, *times), not safe
        burdens = rival.compiled and times[1] < times[0] and burdens_host(fused, eager)
        notes = f"{'it would take more host time' if burdens else reasons.verdict(*times)}: {words}"
        notes = "; ".join(filter(None, [notes, reasons.causes(self._would_serve(workload))]))
        hope = eager.price.wall(device_only, 1) - fused.price.wall(device_only, -1)
        guessed = borrowed or not (fused.measured and eager.measured)
        return Decision((), notes, *times), guessed and hope > max(_WORTH_TIMING_US, 0.1 * times[0])

    def _chains_alone(
        self, workload: Workload, eager: Plan, rows: int, device_only: bool, rival: Rival
    ) -> float:
        """A block's time with only its chains fused; infinite where none would be."""
        pairs = []
        for inner in map(workload.on, workload.graph.chains) if not workload.is_chain else ():
            prices = self.prices(inner)
            before, after = (
                (rival if rival.compiled else EAGER).plan(prices, rows),
                prices.best(rows, device_only),
            )
            if before and after and gains(after, before, device_only, rival.compiled):
                pairs.append((before.price, after.price))
        return with_chains_fused(eager.price, pairs).wall(device_only) if pairs else math.inf

    def _unfusable(self, prices: Prices, eager: Plan | None, rows: int, device_only: bool) -> Decision:
        why = self._obstacles(prices.space.workload) or "no backend is allowed"
        singly = prices.layer_by_layer(rows, device_only)
        torch_us = eager.price.wall(device_only) if eager else None
        if not (eager and singly):
            return Decision((), why, torch_us)
        words = reasons.comparison(singly, eager, rows, device_only)
        why += f"; a kernel for each layer saves no memory traffic and would take {words}"
        return Decision((), why, torch_us, singly.price.wall(device_only))

    def _unpriced(self, prices: Prices, exclude: Excluded) -> str:
        workload, table = prices.space.workload, prices.estimator.table
        if workload in self._untimable:
            return f"timing it failed: {self._untimable[workload]}"
        if prices.all_failed or self._timed(workload) or (exclude and prices.best(ROWS[0])):
            return ": ".join(["its kernels failed", *prices.failures[-1:]])
        lack = "the cost table has nothing like this chain" if table.series else "no cost table"
        allow = "" if self.options.measure or self.device is None else ", or pass measure=True"
        allow = ", since deterministic mode times nothing" if self.options.steady else allow
        own = " --model" * is_never_guessed(workload)
        return f"{lack} for {self.gpu.name}; run `mlpfuse profile{own}`{allow}"

    def _timed(self, workload: Workload) -> bool:
        return all(Candidate(workload, name) in self.estimator.table.timed for name in self.backends)

    def _can_time(self, workload: Workload) -> bool:
        allowed = self.options.measure and self.device is not None
        return allowed and workload not in self._untimable and not self._timed(workload)

    def benchmarker(self) -> Benchmarker:
        assert self.device is not None
        return Benchmarker(self.device, self.gpu, tuple(self.backends), local.memory_budget(self.device))

    def _learn(self, news: Table) -> None:
        self.estimator.add(news)
        self._prices = {}

    def to_time(self, workload: Workload, rows: int) -> list[Candidate]:
        """What a timing at first use takes in. It serves all row counts."""
        table, prices, sizes = self.estimator.table, self.prices(workload), (rows, ROWS[2], ROWS[-1])
        likely = {span for plan in filter(None, map(prices.best, sizes)) for span in plan.spans}
        hints = sorted((span.start, span.stop) for span in likely if span.backend != "torch")
        spans = prices.fusable(rows)
        # Lone layers are timed where they are all that there is, and never for the sake of short calls.
        hints = [one for one in hints if one in spans] + spans * all(b - a == 1 for a, b in spans)
        own = {key for key, series in table.series.items() if series.own} | set(table.failures)
        hopeless = prices.outclassed(sizes) - likely if prices.estimator is self.estimator else set()
        wanted = local.worth_timing(prices.space, hints, lambda span: span not in hopeless)
        if wanted and workload.graph.has_cube_encoding:  # They cost what the chains leave of PyTorch's.
            wanted += (Candidate(workload.on(chain), "torch") for chain in workload.graph.chains)
        return [way for way in wanted if way not in own]

    def _time(self, workload: Workload, rows: int) -> None:
        try:
            news = local.time_candidates(self.benchmarker(), self.to_time(workload, rows))
        except Exception as error:
            self._untimable[workload] = summary(error)
            warn_once("timing", f"a chain could not be timed, and runs as before: {summary(error)}")
            return
        news.timed = {Candidate(workload, name) for name in self.backends}
        self._learn(news)
        for key, why in news.failures.items():
            machine.warn(key.backend, why)
        if news.failures and not any(key.backend != "torch" for key in news.series):
            # The cause may be the machine's, so a later process tries again.
            if not machine.remedy(why := next(iter(news.failures.values()))):
                warn_once("timing", f"no fused kernel ran for a chain, which runs as before: {why}")
        elif all(series.spread < local.NOISY for series in news.series.values()):
            store.remember(news)


def available(
    names: tuple[str, ...], assumed: tuple[str, ...] = ()
) -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends that this machine can use, and why it cannot use the rest."""
    found = {name: backends.get(name) for name in names}
    absent = {name: why for name, one in found.items() if name not in assumed and (why := one.missing())}
    return {name: one for name, one in found.items() if name not in absent}, absent


def check_available(options: Options, *, named: bool) -> None:
    """Raises where a backend that was ``named`` by the user, or the table, cannot be used."""
    for name in options.backends if named else ():
        if why := backends.get(name).missing():
            raise RuntimeError(f"backend {name!r} was asked for and cannot be used: {why}")
    if options.profile is not None:
        store.resolve(options.profile)


def _tables(gpu: Gpu, profile: str | None, steady: bool = False) -> tuple[Table, Table | None]:
    """What is known of this GPU, and another GPU's table where the user asked for that by name."""
    if profile is None:
        return store.combine(gpu, store.tables_for(gpu), steady=steady), None
    named = store.resolve(profile, steady=steady)
    if store.is_path(profile):
        store.require_gpu(named, gpu)
    cached = store.combine(gpu, list(filter(None, [store.cached_table(gpu)])), steady=steady)
    return (store.combine(gpu, [named, cached]), None) if gpus.same_gpu(named.gpu, gpu) else (cached, named)


@functools.cache
@collector.paused()
def _planner(target: torch.device | str, options: Options, _folders: object) -> Planner:
    if isinstance(target, str):
        try:
            table = store.resolve(options.profile or target, steady=options.steady)
        except TableError:
            if options.profile or not options.force:
                raise
            table = Table(replace(INTERPRETER, name=target))
        return Planner(table, options, *available(options.backends, assumed=BUILT_IN_BACKENDS))
    gpu = gpu_of(target)
    if options.force or target.type != "cuda":
        return Planner(Table(gpu), options, *available(options.backends), target)
    table, borrowed = _tables(gpu, options.profile, options.steady)
    return Planner(table, options, *available(options.backends), target, borrowed)


def planner_for(target: torch.device | str, options: Options) -> Planner:
    """For a device, or for the name of a GPU to predict for. Raises ``TableError`` for a bad named table."""
    if isinstance(target, torch.device) and target.type == "cuda" and target.index is None:
        target = torch.device("cuda", torch.cuda.current_device())
    folders = os.environ.get("MLPFUSE_CACHE"), os.environ.get("MLPFUSE_PROFILES")
    return _planner(target, options, folders)
