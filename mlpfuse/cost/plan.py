"""Choosing among PyTorch, whole fused chains and splits. Pure: estimates in, plans out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from mlpfuse.cost.decision import Excluded, Span
from mlpfuse.cost.estimate import Estimate, Estimator, Price
from mlpfuse.cost.search_space import SearchSpace, join_torch
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.ops import ENCODINGS

#: Beyond the standard errors of both sides, a fused plan must gain this share of the time.
LEAST_GAIN = 0.02
#: Or it must take no more of the device, and under this share of PyTorch's host time.
SPARED_HOST = 0.6
#: Host time for each layer that no series holds: checking its modules and parameters at every call.
GUARD_US = 3.0
#: Calling PyTorch's layers and fused ones in turn takes more host time than each takes in a loop of its own.
MIXED_HOST = 1.15
#: Guesses at a fused kernel's time have a long tail. A plan must gain at the first of these multiples of
#: its guess, and is timed, where that is allowed, unless it gains at the second.
LIKELY_TAIL, FAR_TAIL = 1.6, 2.0
#: Tables hold far fewer blocks than chains, and blocks differ more.
FAR_TAIL_OF_BLOCKS = 3.5
#: No profile times an encoding or a broadcast, so its guess rests on other ops.
FAR_TAIL_OF_ENCODINGS = 10.0
#: A model does other work as well, so the side that does not set the pace is not free.
_HIDDEN_SHARE = 0.1
#: A plan that takes more of the host than Inductor loses in a step that waits for the host. Such steps are
#: rare once the layers keep the device busy for this many times the plan's host time.
HOST_LEAD = 5
#: Going through a registered op, and being called only once in a step, add this much to a plan's host time.
COMPILED_HOST = 1.25
#: Part-plans kept at each layer, which trade host time against device time.
_FRONT = 4


class Plan(NamedTuple):
    spans: tuple[Span, ...] = ()
    price: Price = Price()
    measured: bool = True  # No part of it is a model's guess.

    def then(self, other: Plan) -> Plan:
        return Plan(self.spans + other.spans, self.price.plus(other.price), self.measured and other.measured)


def _cost(price: Price, device_only: bool) -> float:
    """Standard errors count against a plan, so that a measured one beats a guess of about the same time."""
    device = price.device + 0.5 * price.device_standard_error
    host = 0 if device_only else price.fixed + price.host + 0.5 * price.host_standard_error
    return max(host, device) + _HIDDEN_SHARE * min(host, device)


def _charged_for_mixing(plan: Plan) -> Plan:
    if all(span.backend != "torch" for span in plan.spans):
        return plan
    return plan._replace(price=plan.price._replace(host=MIXED_HOST * plan.price.host))


def _front(plans: list[Plan], device_only: bool) -> list[Plan]:
    """Those that no other beats on both host and device, thinned evenly."""
    front: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: _cost(plan.price, True)):
        if not front or (not device_only and plan.price.host < front[-1].price.host):
            front.append(plan)
    if len(front) > _FRONT:
        front = [front[round(i * (len(front) - 1) / (_FRONT - 1))] for i in range(_FRONT)]
    return front


class Prices:
    """The estimates for all spans of one workload, ready to be compared at any row count.

    Once its likeliest spans have been timed, guesses are left out. Those that are left are the ones that a
    model flatters most, and its errors on spans of one chain go together.
    """

    def __init__(self, space: SearchSpace, estimator: Estimator, *, timed: bool = False) -> None:
        self.space, self.estimator, workload = space, estimator, space.workload
        ways = [
            (Span(start, stop, candidate.backend, candidate.config), candidate)
            for stop in range(1, space.depth + 1)
            for start in space.starts(stop)
            if space.is_worth_trying(start, stop)
            for candidate in space.candidates(start, stop)
        ]
        self._bounds = sorted({(span.start, span.stop) for span, _ in ways})
        unprofiled = workload.graph.where(*ENCODINGS) or workload.graph.broadcasts
        of_block = FAR_TAIL_OF_ENCODINGS if unprofiled else FAR_TAIL_OF_BLOCKS
        self.far_tail = FAR_TAIL if workload.is_chain else of_block
        self.failures = list(filter(None, (estimator.table.failures.get(way) for _, way in ways)))
        self.all_failed = len(self.failures) == len(ways)
        self.fused: dict[int, list[tuple[Span, Estimate]]] = {}
        for (span, _), estimate in zip(ways, estimator.estimates([way for _, way in ways]), strict=True):
            if estimate and (estimate.measured or not timed):
                self.fused.setdefault(span.stop, []).append((span, estimate))
        *priced, self.whole = estimator.estimates([*space.torch_layers(), Candidate(workload, "torch")])
        self.layers = priced or [None] * space.depth

    def fusable(self, rows: int) -> list[tuple[int, int]]:
        """The spans that some backend runs, and that could gain on this many rows."""
        return [bounds for bounds in self._bounds if self.space.is_worth_trying(*bounds, rows)]

    def outclassed(self, sizes: Sequence[int]) -> set[Span]:
        """Priced spans that are not worth timing: parts, and a backend's slower configs for the whole."""
        priced = [pair for pairs in self.fused.values() for pair in pairs]
        whole = [pair for pair in priced if pair[0].stop - pair[0].start == self.space.depth]
        found = {span for span, _ in priced} if whole else set()
        for backend, rows in product({span.backend for span, _ in whole}, sizes):
            own = (pair for pair in whole if pair[0].backend == backend)
            found.discard(min(own, key=lambda pair: _cost(pair[1].price(rows), False))[0])
        return found

    @staticmethod
    def _plan(span: Span, estimate: Estimate, rows: int) -> Plan:
        return Plan((span,), estimate.price(rows), estimate.measured)

    def _in_a_row(self, estimates: Iterable[Estimate | None], rows: int) -> Plan | None:
        total = Plan()
        for estimate in estimates:
            if estimate is None:
                return None
            total = total.then(Plan((), estimate.price(rows), estimate.measured))
        return total

    def eager(self, rows: int) -> Plan | None:
        return self._in_a_row([self.whole] if self.whole else self.layers, rows)

    def layer_by_layer(self, rows: int, device_only: bool) -> Plan | None:
        """A fused kernel for each layer: all that is left where neighbouring layers are too wide."""
        chosen = []
        for i in range(self.space.depth):
            known = filter(None, self.estimator.estimates(self.space.candidates(i, i + 1)))
            chosen.append(min(known, key=lambda one: one.price(rows).wall(device_only), default=None))
        return self._in_a_row(chosen, rows)

    def best(self, rows: int, device_only: bool = False, exclude: Excluded = frozenset()) -> Plan | None:
        """The cheapest plan with at least one fused span, by dynamic programming over the layers."""
        unfused: list[list[Plan]] = [[Plan()]]  # The first layers in PyTorch, where their time is known.
        fronts: list[list[Plan]] = [[]]
        plans: list[Plan] = []
        for stop, layer in enumerate(self.layers, 1):
            steps = [self._plan(Span(stop - 1, stop, "torch"), layer, rows)] if layer else []
            unfused.append([before.then(step) for step in steps for before in unfused[-1]])
            plans = [before.then(step) for step in steps for before in fronts[-1]]
            for span, estimate in self.fused.get(stop, ()):
                failed = (span.start, stop, span.backend, span.config) in exclude
                if not failed and self.space.is_worth_trying(span.start, stop, rows):
                    step = self._plan(span, estimate, rows)
                    plans += [before.then(step) for before in fronts[span.start] + unfused[span.start]]
            fronts.append(_front(plans, device_only))
        charged = map(_charged_for_mixing, plans)
        best = min(charged, key=lambda plan: _cost(plan.price, device_only), default=None)
        if best is None:
            return None
        price = best.price._replace(fixed=best.price.fixed + GUARD_US * self.space.depth)
        return Plan(join_torch(best.spans), price, best.measured)


def with_chains_fused(eager: Price, chains: Iterable[tuple[Price, Price]]) -> Price:
    """A block's price where only the chains inside it are fused. Each comes unfused, then fused."""
    unfused = fused = Price()
    for before, after in chains:
        unfused, fused = unfused.plus(before), fused.plus(after)
    rest = Price(max(eager.host - unfused.host, 0), max(eager.device - unfused.device, 0), fixed=eager.fixed)
    return rest.plus(fused)


def _beats(fused: Price, eager: Price, device_only: bool) -> bool:
    """Beyond both standard errors, which add as independent errors do."""
    ours, theirs = fused.wall(device_only), eager.wall(device_only)
    standard_error = math.hypot(fused.wall(device_only, 1) - ours, theirs - eager.wall(device_only, -1))
    return ours + standard_error < (1 - LEAST_GAIN) * theirs


def is_safe(fused: Plan, eager: Plan, device_only: bool, tail: float) -> bool:
    """Whether the plan is measured, or gains even if its guessed device time is far too low."""
    worst = max(tail * fused.price.device, fused.price.wall(True, 2))
    return fused.measured or worst < eager.price.wall(device_only)


def burdens_host(fused: Plan, inductor: Plan) -> bool:
    host = fused.price.fixed + COMPILED_HOST * fused.price.host
    return host > inductor.price.fixed + inductor.price.host and HOST_LEAD * host > inductor.price.device


def gains(fused: Plan, eager: Plan, device_only: bool, compiled: bool = False) -> bool:
    """Whether fusing pays. A gain that only PyTorch's host time provides must also be safe.

    A compiled graph may be replayed with no host time, or not, so there it must pay both ways.
    """
    if compiled:
        return _beats(fused.price, eager.price, True) and not burdens_host(fused, eager)
    if not _beats(fused.price, eager.price, device_only):
        # A tie on the device still gains in a step that waits for the host, and loses in none.
        spares_host = not device_only and fused.price.host < SPARED_HOST * eager.price.host
        return spares_host and fused.measured and eager.measured and fused.price.device <= eager.price.device
    return _beats(fused.price, eager.price, True) or is_safe(fused, eager, device_only, LIKELY_TAIL)
