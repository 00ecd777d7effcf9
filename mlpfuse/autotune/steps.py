"""Calls to time: a workload on random data, run as a model would run it."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mlpfuse.autotune.timer import Step
from mlpfuse.backends import check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.protocol import Runner
from mlpfuse.cost.decision import Span
from mlpfuse.ir import reference
from mlpfuse.ir.activations import IDENTITY, Activation, activate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.ops import KINDS
from mlpfuse.ir.ops.pooling import KEEPDIM
from mlpfuse.ir.reference import DTYPES, matmul_precision
from mlpfuse.ir.workload import BYTES, Workload, storage

#: What the dispatcher and the guards add to each call of a fused graph.
DISPATCHER_US = 8.0
#: Convolutions are timed on planes of this many positions, or on one smaller plane. Ragged ones add one.
PLANE = 4096

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # From the inputs to the outputs.


def rows_that_fit(workload: Workload, budget: int) -> int:
    """The most rows for which even eager PyTorch should stay within ``budget`` bytes."""
    graph = workload.graph
    held = 3 * max(graph.sizes) + (sum(graph.sizes) if workload.training else 0)
    held += 2 * sum(graph.sizes[: graph.input_count]) + sum(graph.sizes) * (not workload.is_chain)
    held += sum(KINDS[op.kind].temporaries * size for op, size in zip(graph.ops, graph.sizes, strict=True))
    weights = sum(layer.n_in * layer.n_out for layer in graph.layers) * (graph.members or 1)
    weights += sum(op.grid.size for op in graph.ops if op.grid)
    return (budget - weights * (16 if workload.training else 8)) // (held * BYTES[workload.baseline])


class _Activate(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, z: Tensor) -> Tensor:
        return activate(z, self.activation)


def _modules(chain: Chain, params: Sequence[Tensor], hooks: bool) -> Forward:
    """Real modules, since calling them is part of what PyTorch costs.

    Global module hooks reach every thread, and must not see a timing. Skipping them errs in PyTorch's favour.
    """
    modules, given = nn.Sequential(), iter(params)
    for layer in chain.layers:
        linear = nn.Linear(layer.n_in, layer.n_out, layer.bias, device="meta")  # Draws no random numbers.
        linear.weight, linear.bias = next(given), next(given) if layer.bias else None  # type: ignore[assignment]
        modules.extend([linear] if layer.activation == IDENTITY else [linear, _Activate(layer.activation)])
    if hooks:
        return lambda inputs: (modules(*inputs),)
    return lambda inputs: (functools.reduce(lambda x, module: module.forward(x), modules, *inputs),)


class Harness:
    """Parameters and inputs for one workload, drawn from a generator of its own."""

    def __init__(self, workload: Workload, device: torch.device, hooks: bool = True) -> None:
        self.workload, self.device, self._hooks = workload, device, hooks
        self._generator = torch.Generator(device).manual_seed(0)
        drawn = zip(check.sample(workload, 1, device), workload.graph.trainable, strict=True)
        self.params = [nn.Parameter(*one) for one in drawn][workload.graph.input_count :]
        self._rows, self._inputs, self._grads = 0, list[Tensor](), list[Tensor]()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The state in which steps must be called."""
        with (
            torch.set_grad_enabled(self.workload.training),
            matmul_precision(self.workload.baseline),
            # Waking autograd's device thread can triple a step's host time, by an amount that varies widely.
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def whole(self, runner: Runner | None) -> Forward:
        """In PyTorch where there is no runner."""
        if runner is None:
            return self._part(self.workload, self.params, None)
        return self.plan([Span(0, len(self.workload.graph.layers), "")], [runner])

    def plan(self, spans: Sequence[Span], runners: Sequence[Runner | None]) -> Forward:
        """The spans in turn, after a pause that stands for the dispatcher. PyTorch's have no runner."""
        parts, params = [], iter(self.params)
        for span, runner in zip(spans, runners, strict=True):
            workload = self.workload.span(span.start, span.stop)
            parts.append(self._part(workload, [next(params) for _ in workload.graph.param_names], runner))
        between = DTYPES[storage(self.workload.baseline)]

        def forward(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            until = time.perf_counter() + DISPATCHER_US * 1e-6
            while time.perf_counter() < until:
                pass
            values = parts[0](inputs)
            for part in parts[1:]:
                values = part([values[0].to(between)])  # Autocast widens some activations.
            return values

        return forward

    def _part(self, workload: Workload, params: Sequence[Tensor], runner: Runner | None) -> Forward:
        if runner is None and workload.is_chain:
            return _modules(workload.chain, params, self._hooks)
        run: Forward = Fused(runner) if runner else functools.partial(reference.run, workload)
        return lambda inputs: run((*inputs, *params))

    def _random(self, at: int, rows: int, bound: float) -> Tensor:
        graph = self.workload.graph
        width, dtype = graph.sizes[at], DTYPES[self.workload.dtypes[at]]
        rows += -rows % math.lcm(*graph.cycles)
        if graph.ops[at].holds == "indices":
            return check.indices(rows, self._generator)
        shape = check.sized(graph.shapes[at], rows)
        if graph.ops[at].kind == "pool":
            shape = max(1, rows // PLANE), width, *[1] * (KEEPDIM in graph.ops[at].spelling)
        elif graph.channels_first:
            shape = max(1, rows // PLANE), width, min(rows, PLANE) + graph.ragged
        elif graph.members:
            shape = graph.members, max(1, rows // graph.members), width
        blank = torch.empty(shape, dtype=dtype, device=self.device)
        bounds = (0, 1) if graph.is_in_unit_cube(at) else (-bound, bound)
        return blank.uniform_(*bounds, generator=self._generator)

    def step(self, forward: Forward, rows: int) -> Step:
        graph, training = self.workload.graph, self.workload.training
        if rows != self._rows:
            self._rows, self._inputs, self._grads = rows, [], []  # Frees the last size first.
            inputs = enumerate(graph.trainable[: graph.input_count])
            self._inputs = [
                self._random(at, rows, 1.7).requires_grad_(training and can) for at, can in inputs
            ]
            self._grads = [self._random(at, rows, 0.01) for at in graph.outputs * training]
        return self._step(forward, self._inputs, self._grads, self.params)

    def empty_step(self) -> Step:
        """Autocast and the autograd engine alone: a call pays for them once, however many spans it has."""
        x = torch.zeros(1, 1, device=self.device, requires_grad=self.workload.training)
        return self._step(lambda inputs: (inputs[0].view(1, 1),), [x], [torch.ones_like(x)], [])

    def _step(
        self, forward: Forward, inputs: Sequence[Tensor], grads: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Step:
        workload, dtype = self.workload, storage(self.workload.baseline)
        if workload.is_chain and dtype != "fp32" and {workload.input_dtype, workload.param_dtype} != {dtype}:
            # Each step casts its weights anew.
            forward = torch.autocast(self.device.type, DTYPES[dtype], cache_enabled=False)(forward)
        if not workload.training:
            return lambda: forward(inputs)
        leaves, cast = [one for one in (*inputs, *params) if one.requires_grad], {grads[0].dtype: grads}

        def step() -> object:
            outputs = forward(inputs)
            if outputs[0].dtype not in cast:  # The original's last activation may be widened.
                cast[outputs[0].dtype] = [grads[0].to(outputs[0].dtype)]
            return torch.autograd.grad(outputs, leaves, cast[outputs[0].dtype])

        return step
