"""The route of steps that hold derivatives: one is watched, and what it needs is then compiled and priced."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from mlpfuse import private, progress
from mlpfuse.autotune import derivatives as timings
from mlpfuse.autotune.benchmarker import is_out_of_memory, summary
from mlpfuse.autotune.timer import Timer
from mlpfuse.backends import compilers, machine
from mlpfuse.backends.aside import aside
from mlpfuse.backends.derivatives import check
from mlpfuse.backends.derivatives.autograd import Differentiable
from mlpfuse.backends.derivatives.derivative import Derivative
from mlpfuse.backends.protocol import Program
from mlpfuse.cost import reasons
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.cost.plan import Plan
from mlpfuse.ir.workload import Layout
from mlpfuse.options import Options
from mlpfuse.runtime.describe import Job
from mlpfuse.runtime.route import Route, Segment, in_turn, is_capturing, log, size_class
from mlpfuse.runtime.runners import Request, warn_once

#: Nothing is seen of a declined call's backward, so after this many another call is tried.
BLIND_CALLS, MOST_BLIND_CALLS = 63, 2**15 - 1
#: What steps need is taken to be known after a last backward, or after this many calls without one.
WATCHED_CALLS = 8
#: After this many steps of the first order in a row, the table's route takes over again.
PLAIN_STEPS = 4
#: The most that are compiled for one kind of call.
MAX_PROGRAMS = 24
#: Programs are timed one by one, away from the step, so the gain must be clear.
LEAST_SPEEDUP = 1.2
CONFIG = "derivatives"

_NEED = "its steps need higher derivatives"
_preparing = threading.Lock()
_everyone = weakref.WeakSet["Programs"]()
_unchecked: dict[Derivative, Future[Program]] = {}


def longer(blind_calls: int) -> int:
    """A try is a slow step, so each that changes nothing puts off the next."""
    return min(8 * blind_calls + 7, MOST_BLIND_CALLS)


def declined(reason: str, torch_us: float | None = None, fused_us: float | None = None) -> Route:
    """It is provisional, since later steps may need something else."""
    return Route(Decision((), reason, torch_us, fused_us, provisional=True))


def _prepare(derivatives: Collection[Derivative], later: Iterable[Derivative], *, timed: bool) -> str | None:
    """Compile side by side, with those for ``later``, then check and time each. Gives what went wrong."""
    with _preparing, ThreadPoolExecutor(compilers.threads(), "mlpfuse-compile") as pool:
        for one in (*derivatives, *later):
            if not (one.program or one.refusal or one in _unchecked):
                _unchecked[one] = pool.submit(aside, one.compile, one.device)
        # Compiling threads would inflate the host times measured beside them, and could break a capture.
        pool.shutdown()
        for one in derivatives:
            try:
                if compiled := _unchecked.pop(one, None):
                    aside(functools.partial(check.verify, one, compiled.result()), one.device)
                    one.program = compiled.result()
                if timed and one.program and not timings.known(one):
                    Timer(one.device).wait()  # The caller's stream, whose work would otherwise overlap ours.
                    aside(functools.partial(timings.measure, one), one.device)
            except Exception as error:  # A compiler can fail in any way, and that is never the user's fault.
                if is_out_of_memory(summary(error)):
                    return "memory ran out while checking its kernels"
                one.refusal = f"{one.backend.name} failed: {summary(error)}"
                machine.warn(one.backend.name, summary(error))
                warn_once(f"steps with higher derivatives run unfused; {one.refusal}")
            if one.refusal:
                return one.refusal
    return None


class Programs:
    """``on_unfused`` hears why a backward could not be fused, and whether to give up at once."""

    def __init__(
        self,
        function: Derivative,
        job: Job,
        layout: Layout,
        options: Options,
        on_unfused: Callable[[str, bool], None],
    ) -> None:
        self._function, self._options, self._on_unfused = function, options, on_unfused
        request = Request(function.backend.name, CONFIG, job.workload, layout, function.device)
        self._segments = [Segment(job.workload, request), *([Segment(job.tail)] if job.tail else [])]
        differentiable = Differentiable(function, layout.needed(job.workload), self)
        self._run = in_turn(self._segments, lambda _: differentiable)
        watching = Decision((), f"{_NEED}; one is being watched, to learn which", provisional=True)
        self._watched = Route(watching, run=self._run)
        self._uses = Counter[Derivative]()
        self._priced: dict[Derivative, float] = {}  # Their uses for each call, when they were last counted.
        self._batches: dict[Derivative, int] = {}
        self._routes: dict[tuple[int, bool], Route] = {}  # By size, and whether for a CUDA graph.
        self._patience, self._pause, self._rows = WATCHED_CALLS, BLIND_CALLS, 1
        self._blind_calls = 0
        self.begin()
        with _preparing:
            _everyone.add(self)

    def begin(self) -> None:
        """Forget a step that was watched and never priced."""
        self._pause = longer(self._pause) if self.is_blind else self._pause
        self._uses = Counter({one: self._uses[one] for one in self._priced})
        self._watched_calls = self._blind_calls = self._plain_steps = 0
        self._higher = self._ended = False
        self._latest_backward: int | None = None
        self._backwards = deque[int](maxlen=64)  # On a GPU the passes of several threads take turns.

    @property
    def is_blind(self) -> bool:
        return self._blind_calls > self._pause

    def at(self, rows: int) -> Route | None:
        """None where steps have gone back to the first order, or may have."""
        if self._plain_steps >= (PLAIN_STEPS if self._higher else 1) or self.is_blind:
            return None
        route, capturing, self._rows = None, is_capturing(self._function.device), rows
        if private.hooks_on_saved_tensors():
            route = declined(f"{_NEED}, which are not fused in a checkpoint or under hooks on saved tensors")
        elif len(self._uses) > len(self._priced) and not capturing:
            self._watched_calls += 1
            if (self._ended and not self._plain_steps) or self._watched_calls > self._patience:
                if not (self._higher or self._priced):
                    self._patience *= 4  # A step may make more calls than that before its first backward.
                    return None
                self._priced, self._routes, self._watched_calls = self._uses_by_call(), {}, 0
        if not (route or self._priced):
            return declined(f"{_NEED}; run three before a capture") if capturing else self._watched
        route = route or self._routes.get((size_class(rows), capturing)) or self._find(rows, capturing)
        self._blind_calls = 0 if route.run else self._blind_calls + (not capturing)
        return route

    def _uses_by_call(self) -> dict[Derivative, float]:
        calls = self._uses[self._function] or 1
        return {one: count / calls for one, count in self._uses.copy().items()}

    def _later(self) -> Iterable[Derivative]:
        """What the other graphs of the step that was just watched will compile at their next call."""
        for other in _everyone:
            same_step = other._latest_backward == self._latest_backward and other._ended
            if same_step and other._higher and not other._plain_steps and other is not self:
                uses = other._uses_by_call()
                if len(uses) > len(other._priced) and not any(one.refusal for one in uses):
                    route = other._price(uses, other._rows, False)
                    yield from uses if (route.run if route else other._options.measure) else ()

    def _find(self, rows: int, capturing: bool) -> Route:
        force, route = self._options.force, self._price(self._priced, rows, capturing)
        if not (route or self._options.measure):
            step = "in deterministic mode pass force" if self._options.steady else "pass measure"
            route = declined(f"{_NEED}, which no table prices; {step}=True")
        elif not route or route.run:
            if not all(one.program and (force or timings.known(one)) for one in self._priced):
                if capturing:
                    return declined(f"{_NEED}, whose kernels were not ready when graph capture began")
                with progress.waiting("compiling the derivatives of", self._function.workload.graph.widths):
                    failure = _prepare(self._priced, self._later(), timed=not force)
                if failure:
                    self.on_unfused(failure, at_once=True)
                    return declined(f"{_NEED}, and {failure}")
            route = self._price(self._priced, rows, capturing)
        assert route
        log(self._function.workload, rows, route.decision, for_capture=capturing)
        self._routes[size_class(rows), capturing] = route
        return route

    def _price(self, counts: dict[Derivative, float], rows: int, device_only: bool) -> Route | None:
        """None until all have been timed."""
        order = f"derivatives of order {max(one.order for one in counts)}"
        spans = (Span(0, len(self._function.workload.graph.layers), self._function.backend.name, CONFIG),)
        if self._options.force:
            return Route(Decision(spans, f"forced, with {order}"), self._segments, self._run)
        uses = [(one, count, self._batches[one]) for one, count in counts.items()]
        if self._options.steady or (prices := timings.prices(uses, rows)) is None:
            return None
        eager, fused = (Plan((), price) for price in prices)
        torch_us, fused_us = (price.wall(device_only) for price in prices)
        words = f"with {order}, {reasons.comparison(fused, eager, rows, device_only)}"
        if torch_us > LEAST_SPEEDUP * fused_us:
            return Route(Decision(spans, words, torch_us, fused_us), self._segments, self._run)
        return declined(f"{reasons.verdict(torch_us, fused_us)}: {words}", torch_us, fused_us)

    # What the autograd nodes call.

    def program_for(self, derivative: Derivative, batch: int) -> Program | None:
        self._batches[derivative] = batch
        if derivative.refusal:
            self.on_unfused(derivative.refusal)
        elif derivative in self._priced:
            self._uses[derivative] += 1
            return derivative.program
        elif len(self._uses) < MAX_PROGRAMS or derivative in self._uses:
            self._uses[derivative] += 1
        else:
            self.on_unfused(f"they differ in over {MAX_PROGRAMS} ways")
        return None

    def on_backward(self, *, higher: bool, last: bool) -> None:
        backward = private.backward_id()
        self._plain_steps = 0 if higher else self._plain_steps + (backward not in self._backwards)
        if backward not in self._backwards:
            self._backwards.append(backward)
        self._higher, self._ended, self._latest_backward = self._higher or higher, last, backward

    def on_unfused(self, why: str, *, at_once: bool = False) -> None:
        # A step that is still being watched is not worth compiling for.
        self._on_unfused(f"{_NEED}, and {why}", at_once or len(self._uses) > len(self._priced))
