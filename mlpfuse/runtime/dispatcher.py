"""The choice made at each call of a chain: fused kernels, a registered op, or the original layers."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mlpfuse import private
from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends.device import interpreting
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.ir.workload import AnyWorkload
from mlpfuse.options import Options
from mlpfuse.private import current_device, interception
from mlpfuse.runtime import ops
from mlpfuse.runtime.describe import (
    NAMES,
    PLAIN_TYPES,
    Unsupported,
    as_rows,
    check_device,
    layout_of,
    workload_of,
)
from mlpfuse.runtime.route import Route, Routes
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH

#: Mixes of dtype, layout and mode that one chain is compiled for. Further ones run the original.
MAX_KINDS_OF_CALL = 64
#: Each backward through torch ops adds 1 to a score that every call shrinks. Over the limit, it is a habit.
UNFUSED_DECAY, UNFUSED_LIMIT = 0.9, 1.5
HIGHER_ORDER = (
    "it keeps needing higher derivatives, batched gradients or some heads' alone, which PyTorch does faster"
)
NO_STORAGE = "a tensor is sparse, nested, a scalar or without storage"

_UNSEEN: tuple[Callable[..., bool], Routes | str] = (private.never, "")


def never_gains(chain: Chain, options: Options) -> bool:
    """Whether no two neighbouring layers are narrow enough to share a kernel."""
    narrow = [min(layer.n_in, layer.n_out) <= MAX_WHOLE_WIDTH for layer in chain.layers]
    return not options.backends or not (options.force or any(a and b for a, b in pairwise(narrow)))


@functools.lru_cache(256)
def left_alone(reason: str) -> Decision:
    return Decision((), reason)


def _facts(p: Tensor) -> tuple[Any, ...]:
    return p.device, p.dtype, p.shape, p.stride(), p.requires_grad, p.data_ptr() % 16 == 0


def _aligned(params: Sequence[Tensor]) -> bool:
    return not functools.reduce(operator.or_, map(Tensor.data_ptr, params)) % 16


class BaseDispatcher:
    """What the dispatchers of chains and of blocks share."""

    #: Makes the routes for a new kind of call, from the parameters and the inputs of ``_routes_for``.
    _describe: Callable[..., Routes]

    def __init__(self, options: Options) -> None:
        self.options = options
        #: Calls outside compiled graphs, by the backend that ran them, and the latest one's decision.
        self.calls: Counter[str] = Counter()
        self.last: Decision | None = None
        self._on_cpu_too = options.force and interpreting()
        self._kinds: dict[tuple[Any, ...], Routes | str] = {}
        #: For each kind of input, the routes of its latest call and a quick test for parameters like those.
        self._latest: dict[tuple[Any, ...], tuple[Callable[..., bool], Routes | str]] = {}
        self._unfused_score = 0.0

    def _may_compile(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested
            if not plain or tensor.dtype not in NAMES or not (tensor.is_cuda or self._on_cpu_too):
                return False
        return not private.MISSING

    def _routes_for(self, call: tuple[Any, ...], params: Sequence[Tensor], *inputs: Any) -> Routes | str:
        """With the parameters, ``call`` holds all that a workload and a layout depend on."""
        alike, routes = self._latest.get(call, _UNSEEN)
        try:
            if alike(*params) and _aligned(params):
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
                self._kinds[key] = self._describe(params, *inputs)
            except Unsupported as reason:
                self._kinds[key] = str(reason)
        if _aligned(params):
            self._latest[call] = private.likeness_test(params), self._kinds[key]
        return self._kinds[key]

    def _route(self, routes: Routes, rows: int) -> Route | None:
        """The route of this call, which is counted. None where it is declined."""
        if not 0 < rows < 2**35:
            return self._decline("the input has no rows, or too many for one launch")
        if self._unfused_score and routes.workload.training and self._needs_torch_ops():
            return self._decline(HIGHER_ORDER)
        route = routes.at(rows)
        self.last = route.decision
        self.calls[route.backend] += 1
        return route

    def _predicted(self, workload: AnyWorkload, rows: int | None, target: torch.device | str) -> Decision:
        if rows == 0:
            return left_alone("the input has no rows")
        if workload.training and self._unfused_score > UNFUSED_LIMIT:
            return left_alone(HIGHER_ORDER)
        return planner_for(target, self.options).decide(workload, rows or ops.UNKNOWN_ROWS)

    def _decline(self, reason: str) -> Any:
        self.last = left_alone(reason)
        self.calls["torch"] += 1
        return None

    def _note_unfused(self) -> None:
        self._unfused_score += 1

    def _needs_torch_ops(self) -> bool:
        if self._unfused_score <= UNFUSED_LIMIT:
            self._unfused_score *= UNFUSED_DECAY
            return False
        # A checkpointed forward must take the same path when it is run again.
        return not private.hooks_on_saved_tensors()


class Dispatcher(BaseDispatcher):
    """Runs one chain of a model. ``widens`` says that its last activation gives fp32 under autocast."""

    def __init__(self, chain: Chain, options: Options, *, widens: bool = False) -> None:
        super().__init__(options)
        self.chain, self.widens = chain, widens
        self._site = ops.site_text(chain, options, widens)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Dispatcher, widens=self.widens), (self.chain, self.options)

    def __call__(self, x: Tensor, *params: Tensor) -> Tensor | None:
        """The chain's output, or None where the caller should run the original layers."""
        if is_compiling():
            plain = self._may_compile((x, *params))
            return torch.ops.mlpfuse.maybe_chain(x, list(params), self._site, False) if plain else None
        if reason := interception():
            return self._decline(reason)
        if type(x) not in PLAIN_TYPES:
            return self._decline("the input is a tensor subclass")
        kind = "dense"
        try:
            if not x.is_contiguous() or x.data_ptr() % 16 or x.is_neg():
                x, kind = as_rows(x)
            device, dtype, width = x.device, x.dtype, x.shape[-1]
            where = "cuda" if x.is_cuda else "cpu"
            call = (
                kind,
                device,
                dtype,
                width,
                x.requires_grad,
                torch.is_grad_enabled(),
                torch.get_autocast_dtype(where)
                if torch.is_autocast_enabled(where)
                else dtype is torch.float32 and tf32_enabled(),
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, AttributeError):
            return self._decline(NO_STORAGE)
        routes = self._routes_for(call, params, x, kind)
        if isinstance(routes, str):
            return self._decline(routes)
        if where == "cuda" and device.index != current_device():
            with torch.cuda.device(device):
                return self(x, *params)
        route = self._route(routes, x.numel() // width)
        return route.run(x, params, self._note_unfused) if route and route.segments else None

    def traced(self, x: Tensor, *params: Tensor) -> Tensor:
        """The chain as a registered op, for a graph that is being compiled."""
        return torch.ops.mlpfuse.maybe_chain(x, list(params), self._site, True)

    def predict(
        self, x: Tensor, params: Sequence[Tensor], gpu: str | None = None, *, training: bool
    ) -> Decision:
        """What a call like this would do, on the GPU named if one is. Nothing is launched or timed."""
        try:
            if private.MISSING:
                raise Unsupported(private.MISSING)
            if gpu is None:
                check_device(x, params, self.options)
            workload = workload_of(
                self.chain, x, params, self.options, widens=self.widens, training=training,
                on_gpu=gpu is not None or x.is_cuda,
            )  # fmt: skip
        except Unsupported as reason:
            return left_alone(str(reason))
        return self._predicted(workload, private.size_hint(math.prod(x.shape[:-1])), gpu or x.device)

    def _describe(self, params: Sequence[Tensor], x: Tensor, kind: str) -> Routes:
        needs = tuple(tensor.requires_grad for tensor in (x, *params))
        training = torch.is_grad_enabled() and any(needs)
        check_device(x, params, self.options)
        workload = workload_of(
            self.chain, x, params, self.options, widens=self.widens, training=training, on_gpu=x.is_cuda
        )
        return Routes(workload, layout_of(kind, params, needs if training else None), x.device, self.options)
