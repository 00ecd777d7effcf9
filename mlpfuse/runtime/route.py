"""A decision made runnable: the segments of a graph, each with its runner."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends.autograd import Fused
from mlpfuse.cost import rivals
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.ir import reference
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from mlpfuse.options import Options
from mlpfuse.runtime import ahead
from mlpfuse.runtime.describe import Job
from mlpfuse.runtime.runners import Request, Unavailable, is_known, runner_for, warn_once

#: Candidates that may fail for one graph before it is left alone.
MAX_FAILURES = 8

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Segment:
    workload: Workload
    request: Request | None = None  # None where PyTorch runs it.


class Route:
    """How calls of one kind are run. With no segments, they go to the original layers."""

    def __init__(self, decision: Decision, segments: Sequence[Segment] = (), run: Run | None = None) -> None:
        self.decision, self.backend = decision, decision.backend
        self.segments, self.run = tuple(segments), run
        #: What to take instead under CUDA graph capture, where that differs.
        self.captured: Route | None = None


def in_turn(segments: Sequence[Segment], fuse: Callable[[Request], Run]) -> Run:
    """A function of the inputs and all parameters, which hands each segment its own."""
    runs = [
        fuse(one.request) if one.request else functools.partial(reference.run, one.workload)
        for one in segments
    ]
    if len(runs) == 1:
        return runs[0]
    counts = [len(one.workload.graph.param_names) for one in segments]
    first = segments[0].workload.graph.input_count

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        values, start = tensors[:first], first
        for part, count in zip(runs, counts, strict=True):
            values, start = part((*values, *tensors[start : start + count])), start + count
        return values

    return run


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and private.is_capturing()


def log(workload: Workload, rows: int, decision: Decision, *, for_capture: bool) -> None:
    """Each choice has a twin for CUDA graphs, which few programs use."""
    shape = " + ".join(["-".join(map(str, workload.graph.widths)), *workload.graph.extras])
    use = ("training" if workload.training else "inference") + " in a CUDA graph" * for_capture
    logging.getLogger("mlpfuse").log(
        logging.DEBUG if for_capture else logging.INFO,
        "%s, %s %s on %d rows: %s, %s",
        *(shape, workload.precision, use, rows, decision.backend, decision.reason),
    )


def size_class(rows: int) -> int:
    """Four steps to each doubling: the row count's length in bits, and its leading three."""
    shift = rows.bit_length() - 3
    return (rows >> shift) + 8 * shift if shift > 0 else rows


class Routes:
    """The routes of one job, layout and device, by row count."""

    steady = True  # A call like the last may take the same route unasked.

    def __init__(
        self,
        job: Job,
        layout: Layout,
        device: torch.device,
        options: Options,
        on_unfused: Callable[[], None] | None = None,
    ) -> None:
        self.workload, self._tail = job
        self.layout, self._device, self._on_unfused = layout, device, on_unfused
        self._options = options.in_present_mode()
        self._by_size: dict[int, Route] = {}
        self._failed: dict[tuple[int, int, str, str], str] = {}

    def at(self, rows: int) -> Route:
        size = size_class(rows)
        route = self._by_size.get(size)
        if route is None:
            if is_capturing(self._device):
                return self.find(rows, for_capture=True, may_prepare=False)
            ahead.precompile([one for one in self.forecast(rows) if not is_known(one)])
            route = self.find(rows)
            if self._device.type == "cuda":
                # Nothing may be compiled during a capture, so its choice is made ready now.
                captured = self.find(rows, for_capture=True)
                route.captured = None if captured.segments == route.segments else captured
            if not route.decision.provisional:
                self._by_size[size] = route
        return route.captured if route.captured and is_capturing(self._device) else route

    def settled(self, rows: int) -> Route | None:
        """What ``at`` gives, where that is known and asking would change nothing."""
        route = self._by_size.get(size_class(rows)) if self.steady else None
        return route.captured if route and route.captured and is_capturing(self._device) else route

    def forecast(self, rows: int) -> list[Request]:
        """What ``at`` will likely time and run. Nothing if the graph is sure to be declined."""
        planner, failed = planner_for(self._device, self._options), frozenset(self._failed)
        usual, captured = (
            planner.decide(self.workload, rows, device_only=flag, rival=self._rival(), exclude=failed)
            for flag in (False, True)
        )
        ways = planner.to_time(self.workload, rows) if usual.provisional else []
        ways = [way for way in ways if way.backend != "torch"]
        whole = [
            Span(0, len(self.workload.graph.layers), *way[1:]) for way in ways if way[0] == self.workload
        ]
        segments = map(self._segment, [*(usual.spans or whole), *captured.spans * (not usual.provisional)])
        requests = [one.request for one in segments if one.request]
        return requests + [
            Request(way.backend, way.config, way.workload, PLAIN, self._device) for way in ways
        ]

    def _rival(self, compiled: bool = False) -> rivals.Rival:
        needs = self.layout.needs_grad
        return rivals.Rival(compiled, rivals.spared(self.workload.graph, needs) if needs else 0.0)

    def find(
        self, rows: int, *, for_capture: bool = False, may_prepare: bool = True, compiled: bool = False
    ) -> Route:
        """The best plan whose kernels all compile, fit and give the right numbers."""
        route = self._find(rows, for_capture, may_prepare, compiled)
        log(self.workload, rows, route.decision, for_capture=for_capture)
        return route

    def _find(self, rows: int, for_capture: bool, may_prepare: bool, compiled: bool) -> Route:
        planner, rival = planner_for(self._device, self._options), self._rival(compiled)
        excluded = dict(self._failed)
        for _ in range(MAX_FAILURES):
            decision = planner.decide(
                self.workload,
                rows,
                device_only=for_capture,
                rival=rival,
                may_measure=may_prepare and not for_capture,
                exclude=frozenset(excluded),
            )
            if decision.provisional:  # It could not be timed now, and a guess alone is not trusted.
                return Route(replace(decision, spans=()))
            if not decision.spans:
                break
            segments = []
            try:
                for span in decision.spans:
                    segments.append(segment := self._segment(span))
                    runner = segment.request and runner_for(segment.request, may_prepare=may_prepare)
                    if runner and not runner.capturable and (for_capture or compiled):
                        raise Unavailable(f"{span.backend} cannot run in a CUDA graph or under torch.compile")
            except Unavailable as error:
                excluded[span.start, span.stop, span.backend, span.config] = str(error)
            except torch.OutOfMemoryError:
                return Route(Decision((), "memory ran out while checking its kernels", provisional=True))
            else:
                segments += [Segment(self._tail)] if self._tail else []
                return Route(decision, segments, in_turn(segments, self._fuse))
            if not for_capture:
                self._failed = excluded
        if not excluded or (decision.fused_us and not decision.spans):
            return Route(decision)  # Nothing failed, or what is left would not gain.
        failure = next(reversed(excluded.values()))
        if not for_capture:
            warn_once(f"the chain {'-'.join(map(str, self.workload.graph.widths))} runs unfused; {failure}")
        return Route(replace(decision, spans=(), reason=failure))

    def _fuse(self, request: Request) -> Fused:
        return Fused(runner_for(request, may_prepare=False), self._on_unfused)

    def _segment(self, span: Span) -> Segment:
        workload, layout = self.workload.span(span.start, span.stop), self.layout
        if span.backend == "torch":
            return Segment(workload)
        if workload is not self.workload:
            start, stop = map(self.workload.chain.param_index, (span.start, span.stop))
            whole = layout.needed(self.workload)
            needs = (any(whole[: 1 + start]), *whole[1 + start : 1 + stop])
            if not any(needs):
                # Frozen layers at the start. PyTorch runs them, as no price was given for them in inference.
                return Segment(workload)
            layout = Layout(
                layout.input if span.start == 0 else "dense",
                layout.param_strides and layout.param_strides[start:stop],
                layout.params_aligned,
                None if all(needs) else needs,
            )
        return Segment(workload, Request(span.backend, span.config, workload, layout, self._device))
