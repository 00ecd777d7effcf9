"""A decision made runnable: the spans of a chain, each with its runner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends import autograd
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.ir.reference import run_workload
from mlpfuse.ir.workload import AnyWorkload, Layout, Workload
from mlpfuse.options import Options
from mlpfuse.private import autograd_inside_op
from mlpfuse.runtime.runners import Request, Unavailable, runner_for, warn_once

#: Candidates that may fail for one chain before it is left alone.
MAX_FAILURES = 8


@dataclass(frozen=True)
class Segment:
    workload: Any
    params: slice
    runner: Any  # None where PyTorch runs the span.


class Route:
    """How calls of one kind are run. With no segments, they go to the original layers."""

    def __init__(self, decision: Decision, segments: Sequence[Segment] = ()) -> None:
        self.decision = decision
        self.backend = decision.backend
        self.segments = tuple(segments)
        #: What to take instead under CUDA graph capture, where that differs.
        self.captured: Route | None = None

    def run(
        self, x: Tensor, params: Sequence[Tensor], on_unfused: Callable[[], None] | None = None
    ) -> Tensor:
        for segment in self.segments:
            if segment.runner:
                x = autograd.call(segment.runner, x, params[segment.params], on_unfused)
            else:
                x = run_workload(segment.workload, x, params[segment.params])
        return x

    def gradients(
        self, grad: Tensor, x: Tensor, params: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """The backward from the input and parameters alone, for the body of a registered op."""
        inputs = [autograd.dense(x)]
        for segment in self.segments[:-1]:
            own = params[segment.params]
            y = (
                segment.runner.forward(inputs[-1], own)
                if segment.runner
                else run_workload(segment.workload, inputs[-1], own)
            )
            inputs.append(y)
        found: list[Tensor | None] = [None] * len(params)
        carried: Tensor | None = grad
        for segment, segment_input in zip(reversed(self.segments), reversed(inputs), strict=True):
            if carried is None:
                break
            if segment.runner:
                grads = autograd.gradients(
                    segment.runner, carried, segment_input, params[segment.params], None
                )
            else:
                wanted = _segment_needs(needs, segment.params)
                tensors = zip((segment_input, *params[segment.params]), wanted, strict=True)
                with autograd_inside_op():
                    leaves = [tensor.detach().requires_grad_(need) for tensor, need in tensors]
                    grads = autograd.gradients_by_torch(segment.workload, carried, leaves, wanted)
            carried, *found[segment.params] = grads
        return [carried, *found]


def _segment_needs(needs: Sequence[bool], params: slice) -> tuple[bool, ...]:
    return (any(needs[: 1 + params.start]), *needs[1:][params])


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Routes:
    """The routes of one workload, layout and device, by row count."""

    def __init__(self, workload: AnyWorkload, layout: Layout, device: torch.device, options: Options) -> None:
        self.workload = workload
        self._layout = layout
        self._device = device
        self._options = options
        self._by_size: dict[int, Route] = {}
        self._failed: dict[tuple[int, int, str, str], str] = {}

    def at(self, rows: int) -> Route:
        # Four steps to each doubling: the row count's length in bits, and its leading three.
        shift = rows.bit_length() - 3
        size = (rows >> shift) + 8 * shift if shift > 0 else rows
        route = self._by_size.get(size)
        if route is None:
            if is_capturing(self._device):
                return self._find(rows, for_capture=True, may_prepare=False)
            route = self._find(rows, for_capture=False, may_prepare=True)
            if self._device.type == "cuda":
                # Nothing may be compiled during a capture, so its choice is made ready now.
                captured = self._find(rows, for_capture=True, may_prepare=True)
                route.captured = None if captured.segments == route.segments else captured
            if not route.decision.provisional:
                self._by_size[size] = route
        return route.captured if route.captured and is_capturing(self._device) else route

    def _find(self, rows: int, *, for_capture: bool, may_prepare: bool) -> Route:
        """The best plan whose kernels all compile, fit and give the right numbers."""
        planner = planner_for(self._device, self._options)
        excluded = dict(self._failed)
        for _ in range(MAX_FAILURES):
            decision = planner.decide(
                self.workload,
                rows,
                device_only=for_capture,
                may_measure=may_prepare and not for_capture,
                exclude=frozenset(excluded),
            )
            if not decision.spans:
                break
            segments = []
            try:
                for span in decision.spans:
                    segments.append(self._segment(span, may_prepare))
                    if for_capture and not getattr(segments[-1].runner, "capturable", True):
                        raise Unavailable(f"{span.backend} cannot run in a CUDA graph")
            except Unavailable as error:
                excluded[span.start, span.stop, span.backend, span.config] = str(error)
            except torch.OutOfMemoryError:
                return Route(Decision((), "memory ran out while checking its kernels", provisional=True))
            else:
                return Route(decision, segments)
            if not for_capture:
                self._failed = excluded
        if not excluded or (decision.fused_us and not decision.spans):
            return Route(decision)  # Nothing failed, or what is left would not gain.
        failure = next(reversed(excluded.values()))
        if not for_capture:
            warn_once(f"the chain {'-'.join(map(str, self.workload.chain.widths))} runs unfused; {failure}")
        return Route(replace(decision, spans=(), reason=failure))

    def _segment(self, span: Span, may_prepare: bool) -> Segment:
        assert isinstance(self.workload, Workload)
        chain, layout = self.workload.chain, self._layout
        workload = self.workload.span(span.start, span.stop)
        params = slice(chain.param_index(span.start), chain.param_index(span.stop))
        if span.backend == "torch":
            return Segment(workload, params, None)
        needs = _segment_needs(layout.needs_grad, params) if layout.needs_grad else None
        if needs and not any(needs):
            # Frozen layers at the start. PyTorch runs them, as no price was given for them in inference.
            return Segment(workload, params, None)
        layout = Layout(
            layout.input if span.start == 0 else "dense",
            layout.param_strides[params] if layout.param_strides else None,
            layout.params_aligned,
            None if needs is None or all(needs) else needs,
        )
        request = Request(span.backend, span.config, workload, layout, self._device)
        return Segment(workload, params, runner_for(request, may_prepare=may_prepare))


class BlockRoutes(Routes):
    """A block is never split, so a route has one segment or none."""

    def _segment(self, span: Span, may_prepare: bool) -> Segment:
        request = Request(span.backend, span.config, self.workload, self._layout, self._device)
        return Segment(self.workload, slice(None), runner_for(request, may_prepare=may_prepare))
