"""The choice made at each call of a graph: fused kernels, a registered op, or the original ops."""

from __future__ import annotations

import functools
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch import are_deterministic_algorithms_enabled as is_deterministic
from torch.compiler import is_compiling

from mlpfuse import private
from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends.autograd import dense
from mlpfuse.cost.decision import Decision
from mlpfuse.cost.search_space import may_gain_alone
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import INDEXING
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.options import Options
from mlpfuse.private import current_device, hooks_on_saved_tensors, interception
from mlpfuse.runtime import checkpoints, describe, vmap
from mlpfuse.runtime.arrange import Unsupported, arranged, positions
from mlpfuse.runtime.compiling import traced
from mlpfuse.runtime.describe import PLAIN_TYPES, InputKind, Site, is_training
from mlpfuse.runtime.orders import TrainingRoutes, for_unknown_order, stems_from_data
from mlpfuse.runtime.route import Route, Routes, is_capturing
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH

#: Mixes of dtype, layout and mode that one graph is compiled for. Further ones run the original.
MAX_KINDS_OF_CALL = 64
#: Declining is never wrong, so after one for speed's sake this many like calls get no closer look.
QUICK_DECLINES = 63
#: A step may call a graph on this many batches in turn, as for a domain's inside and its boundaries.
USUAL_CALLS = 4
NO_STORAGE = "a tensor is sparse, nested, a scalar or without storage"
SUBCLASS = "an input is a tensor subclass, or no tensor"

_UNSEEN: tuple[Callable[..., bool], Routes | str] = (private.never, "")


def never_gains(graph: Graph | Chain, options: Options) -> bool:
    """Whether no layer could gain alone, and no two neighbours are narrow enough to share a kernel."""
    narrow = [options.force or min(layer.n_in, layer.n_out) <= MAX_WHOLE_WIDTH for layer in graph.layers]
    shared = any(a and b for a, b in pairwise(narrow))
    return not options.backends or not (shared or any(map(may_gain_alone, graph.layers)))


@functools.lru_cache(256)
def left_alone(reason: str) -> Decision:
    return Decision((), reason)


def _facts(p: Tensor) -> Hashable:
    return p.device, p.dtype, p.shape, p.stride(), p.requires_grad, p.data_ptr() % 16 == 0


def _outline(x: Tensor) -> Hashable:
    return x.is_nested or (
        x.shape,
        x.dtype,
        x.is_cuda,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda"),
        is_deterministic(),
    )


def _dense_form(x: Tensor) -> tuple[Any, ...]:
    return "dense", False, x.device, x.dtype, x.shape[-1], x.requires_grad


def mode_of(x: Tensor) -> Hashable:
    where = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(where):
        return torch.is_grad_enabled(), torch.get_autocast_dtype(where), is_deterministic()
    return torch.is_grad_enabled(), x.itemsize > 2 and tf32_enabled(), is_deterministic()


class Dispatcher(Site):
    """Runs one graph of a model."""

    def __init__(self, graph: Graph, options: Options, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(graph, options, ranks)
        #: Calls outside compiled graphs, by the backend that ran them.
        self.calls: Counter[str] = Counter()
        self._count = graph.input_count
        self._plain = self._count == 1 and not (graph.channels_first or graph.members or ranks)
        self._takes_rows = not (graph.channels_first or graph.where(*INDEXING))  # As they are given.
        self._declined: Hashable = None
        self._repeats = 0
        #: A call that was lately fused twice is known again by its size and one test of all its tensors.
        self._previous = deque[tuple[Route, int]](maxlen=USUAL_CALLS)
        self._again: dict[int, tuple[Callable[..., bool], Hashable, Routes, Route | None, int]] = {}
        self._ensembles: dict[int, Dispatcher | None] = {}  # For a vmap over the parameters, by its size.
        self._kinds: dict[Hashable, Routes | str] = {}
        #: For each kind of input, the routes of its latest call and a quick test for parameters like those.
        self._latest: dict[Hashable, tuple[Callable[..., bool], Routes | str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graph, self.options, self.ranks)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor] | None:
        """The outputs for these inputs and parameters, or None where the caller should run the original."""
        if is_compiling():
            return traced(self, tensors)
        x = tensors[0]
        if x.__class__ not in PLAIN_TYPES:
            return self._decline(SUBCLASS)
        if self._repeats and self.declines_unseen(x):
            return None
        if x.is_cuda and x.get_device() != current_device():
            with torch.cuda.device(x.device):
                return Dispatcher.__call__(self, *tensors)  # A subclass has done its part.
        if self._again and (again := self._again.get(x.numel())):
            alike, mode, routes, route, rows = again
            if not (interception() or hooks_on_saved_tensors()) and mode == mode_of(x) and alike(*tensors):
                if not (route and routes.steady):
                    route = routes.at(rows)
                elif route.captured and private.is_capturing():
                    route = route.captured
                self.last = route.decision
                self.calls[route.backend] += 1
                return route.run(tensors) if route.run else None
        return self._dispatch(tensors)

    def declines_unseen(self, x: Tensor) -> bool:
        if self._repeats and self._declined == _outline(x) and not hooks_on_saved_tensors():
            self._repeats -= 1
            self.calls["torch"] += 1
            return True
        self._repeats = 0
        return False

    def _dispatch(self, tensors: tuple[Tensor, ...]) -> Sequence[Tensor] | None:
        x, params = tensors[0], tensors[self._count :]
        reason, turn, replay = interception(), None, None
        if found := checkpoints.turn_of(self):
            turn, again = found
            if again:
                replay = turn.route
                reason = None if replay else "the checkpoint's forward was not fused"
        if reason:
            return self._transformed(tensors, reason)

        try:
            if ready := self._plain and x.is_contiguous() and not x.data_ptr() % 16 and not x.is_neg():
                form, rows = _dense_form(x), x.numel() // x.shape[-1]
            else:
                tensors, form, rows = self._arranged(tensors)
        except Unsupported as why:
            return self._decline(str(why))
        except (RuntimeError, IndexError, ZeroDivisionError):
            return self._decline(NO_STORAGE)
        routes = self._routes_for((form, mode_of(x)), tensors, params)
        if isinstance(routes, str):
            if routes == describe.HEADS:  # It will hold at every step.
                self._declined, self._repeats = _outline(x), QUICK_DECLINES
            return self._decline(routes)
        if not 0 < rows < 2**35:
            return self._decline("the input has no rows, or too many for one launch")
        if replay and turn and turn.routes and _same_tensors(turn.routes, routes):
            route = replay
        else:
            route = routes.at(rows)
        self.last = route.decision
        self.calls[route.backend] += 1
        if not route.run:
            # A capture may have other kernels, or lack some that the next call will have.
            if not (
                route.decision.provisional
                or (route.captured and route.captured.run)
                or is_capturing(x.device)
            ):
                self._declined, self._repeats = _outline(x), QUICK_DECLINES
            return None
        if turn:
            turn.routes, turn.route = routes, route
        elif (route, rows) in self._previous and self._takes_rows:
            self._remember(tensors, routes, route, rows)
        self._previous.append((route, rows))
        return route.run(tensors) if ready else self._run_arranged(route, routes, tensors)

    def _remember(self, tensors: Sequence[Tensor], routes: Routes, route: Route, rows: int) -> None:
        x, known = tensors[0], self._again if len(self._again) < 2 * USUAL_CALLS else {}
        # Calls of one size that take turns would push each other out at every call.
        if (x.numel() in known and self._previous[-1] != (route, rows)) or is_capturing(x.device):
            return
        if all(one.is_contiguous() and not one.is_neg() for one in tensors[: self._count]):
            usual = private.likeness_test(tensors), mode_of(x), routes, route if routes.steady else None, rows
            self._again = known | {x.numel(): usual}

    def _transformed(self, tensors: tuple[Tensor, ...], reason: str) -> Sequence[Tensor] | None:
        calls = self.calls.total()
        outputs = vmap.beneath(self, tensors, self._whole_batch)
        return outputs if outputs or self.calls.total() > calls else self._decline(reason)

    def _whole_batch(self, tensors: Sequence[Tensor], members: int) -> Sequence[Tensor] | None:
        if not members:
            return self(*tensors)
        if members not in self._ensembles and len(self._ensembles) < MAX_KINDS_OF_CALL:
            graph = replace(self.graph, members=members)
            self._ensembles[members] = None if graph.flaw() else Dispatcher(graph, self.options)
        if not (ensemble := self._ensembles.get(members)):
            return None
        ensemble.calls = self.calls
        outputs, self.last = ensemble(*tensors), ensemble.last
        return outputs

    def _arranged(self, tensors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Any, ...], int]:
        """Views for the kernels, all that a job and a layout depend on in the inputs, and the rows."""
        if any(type(one) not in PLAIN_TYPES for one in tensors[: self._count]):
            raise Unsupported(SUBCLASS)
        inputs, first = arranged(self.graph, tensors[: self._count], self.ranks)
        x = inputs[0]
        shape, kind = positions(x, first), "dense"
        if first:
            describe.check_plane(math.prod(shape[1:]), self.options)
        elif self.graph.chain:
            kind = describe.input_kind(x)
        facts = [(one.device, one.dtype, one.shape[1 if first else -1], one.requires_grad) for one in inputs]
        for one in inputs:
            one.data_ptr()  # Raises where there is no storage.
        rounds = self.graph.channels_first and describe.convolves_in_tf32()
        form = kind, first, first and describe.is_ragged(x), x.dim(), rounds, *facts
        return (*inputs, *tensors[self._count :]), form, math.prod(shape)

    def _run_arranged(self, route: Route, routes: Routes, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Inputs are copied only now, so that a call that is declined has cost no device time."""
        assert route.run
        first = routes.workload.graph.channels_first
        if routes.layout.input == "dense":
            tensors = (*map(dense, tensors[: self._count]), *tensors[self._count :])
        outputs = route.run(tensors)
        return outputs if first is self.graph.channels_first else [*map(_channels_first, outputs)]

    def routes_of(self, tensors: Sequence[Tensor]) -> Routes | str:
        """Those of a graph on dense inputs that fit it, or why it has none."""
        form = _dense_form(tensors[0]) if self._plain else self._arranged(tensors)[1]
        return self._routes_for((form, mode_of(tensors[0])), tensors, tensors[self._count :])

    def _routes_for(
        self, call: tuple[Any, ...], tensors: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Routes | str:
        alike, routes = self._latest.get(call, _UNSEEN)
        try:
            if alike(*params):
                return routes
            if any(type(param) not in PLAIN_TYPES or param.is_neg() for param in params):
                return "a parameter is a tensor subclass, a negated view or no tensor"
            key = (call, *map(_facts, params))
        except (RuntimeError, AttributeError):
            return NO_STORAGE
        if key not in self._kinds:
            if len(self._kinds) >= MAX_KINDS_OF_CALL:
                return f"it was called with over {MAX_KINDS_OF_CALL} mixes of dtype and layout"
            try:
                self._kinds[key] = self._describe(tensors, *call[0][:2])
            except Unsupported as reason:
                self._kinds[key] = str(reason)
        self._latest[call] = private.likeness_test(params), self._kinds[key]
        return self._kinds[key]

    def _describe(self, tensors: Sequence[Tensor], kind: InputKind, channels_first: bool) -> Routes:
        x, training = tensors[0], is_training(tensors)
        describe.check_device(tensors, self.options)
        job = describe.job_of(
            self, tensors, channels_first=channels_first, training=training, on_gpu=x.is_cuda
        )
        layout = describe.layout_of(job.workload, tensors, kind)
        if not training:
            return Routes(job, layout, x.device, self.options)
        convolves, from_data = self.graph.channels_first, stems_from_data(tensors[: self._count])
        return TrainingRoutes(job, layout, x.device, self.options, convolves=convolves, from_data=from_data)

    def _decline(self, reason: str) -> Sequence[Tensor] | None:
        self.last = left_alone(reason)
        self.calls["torch"] += 1
        return None

    def sized(self, tensors: Sequence[Tensor]) -> Graph:
        """The graph with the widths of these inputs, if they fit it."""
        try:
            inputs, first = arranged(self.graph, tensors[: self._count], self.ranks)
            sized = describe.sized(self.graph, [*inputs, *tensors[self._count :]], channels_first=first)
            return replace(sized, channels_first=self.graph.channels_first)
        except Unsupported:
            return self.graph.without_expected_widths()

    def predict(self, tensors: Sequence[Tensor], gpu: str | None = None) -> Decision:
        """What a call like this would do, on the GPU named if one is. Nothing is launched or timed."""
        try:
            job, rows = describe.call_of(self, tensors, training=is_training(tensors), gpu=gpu)
        except Unsupported as reason:
            return left_alone(str(reason))
        planner = planner_for(gpu or tensors[0].device, self.options.in_present_mode())
        decision = planner.with_less_precision(job.workload, rows, planner.decide(job.workload, rows))
        if decision.spans and job.workload.training and stems_from_data(tensors[: self._count]):
            return for_unknown_order(decision, job.workload, planner)
        return decision


def _same_tensors(first: Routes, second: Routes) -> bool:
    """Whether one's kernels can take the other's tensors, whatever mode has changed in between."""
    a, b = first.workload, second.workload
    return (a.graph, a.dtypes, a.param_dtype, first.layout) == (
        b.graph,
        b.dtypes,
        b.param_dtype,
        second.layout,
    )


class _ChannelsFirst(torch.autograd.Function):
    """``movedim`` would give a view, on which autograd forbids some changes that the original allows."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return y.movedim(-1, 1).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor | None:
        return None if grads[0] is None else grads[0].movedim(1, -1)


_channels_first = super(torch.autograd.Function, _ChannelsFirst).apply
