"""Calls to time: a workload on random data, run as a model would run it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from mlpfuse.autotune.timer import Step
from mlpfuse.backends import autograd
from mlpfuse.cost.decision import Span
from mlpfuse.ir.activations import IDENTITY, Activation, activate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.reference import DTYPES, layer_params, matmul_precision
from mlpfuse.ir.workload import BYTES, AnyWorkload, Workload, storage

if TYPE_CHECKING:
    from mlpfuse.backends.protocol import Runner

#: What the dispatcher and the guards add to each call of a fused chain.
DISPATCHER_US = 8.0

Forward = Callable[[Tensor], Tensor]


def rows_that_fit(workload: AnyWorkload, budget: int) -> int:
    """The most rows for which even eager PyTorch should stay within ``budget`` bytes."""
    widths = workload.chain.widths if isinstance(workload, Workload) else workload.chain.sizes
    held = 2 * sum(widths) + 3 * max(widths) if workload.training else 2 * widths[0] + 3 * max(widths)
    held = (
        held if isinstance(workload, Workload) else held + sum(widths)
    )  # Its torch form frees nothing early.
    weights = sum(layer.n_in * layer.n_out for layer in workload.chain.layers)
    return (budget - weights * (16 if workload.training else 8)) // (held * BYTES[workload.baseline])


class _Activate(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, z: Tensor) -> Tensor:
        return activate(z, self.activation)


def _modules(chain: Chain, params: Sequence[Tensor]) -> nn.Sequential:
    """Real modules, since calling them is part of what PyTorch costs."""
    modules: list[nn.Module] = []
    for layer, (weight, bias) in zip(chain.layers, layer_params(chain, params), strict=True):
        linear = nn.Linear(layer.n_in, layer.n_out, layer.bias, device="meta")  # Draws no random numbers.
        linear.weight, linear.bias = weight, bias  # type: ignore[assignment]
        modules += [linear] if layer.activation == IDENTITY else [linear, _Activate(layer.activation)]
    return nn.Sequential(*modules)


def _without_hooks(modules: nn.Sequential) -> Forward:
    """Global module hooks reach every thread, and must not see a timing. This errs in PyTorch's favour."""

    def forward(x: Tensor) -> Tensor:
        for module in modules:
            x = module.forward(x)
        return x

    return forward


def _fused(runner: Runner, params: Sequence[Tensor]) -> Forward:
    return lambda x: autograd.call(runner, x, params)


def pause_for_dispatcher() -> None:
    until = time.perf_counter() + DISPATCHER_US * 1e-6
    while time.perf_counter() < until:
        pass


class BaseStage:
    """Parameters and inputs for one workload, drawn from a generator of its own."""

    def __init__(self, workload: AnyWorkload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self._generator = torch.Generator(device).manual_seed(0)

    def _in_its_mode(self, forward: Forward) -> Forward:
        return forward

    def _random(self, shape: tuple[int, ...], dtype: str, bound: float) -> Tensor:
        values = torch.empty(shape, dtype=DTYPES[dtype], device=self.device)
        return values.uniform_(-bound, bound, generator=self._generator)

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

    def empty_step(self) -> Step:
        """Autocast and the autograd engine alone: a call pays for them once, however many spans it has."""
        x = self._random((1, 1), "fp32", 1).requires_grad_(self.workload.training)
        return self._step(lambda x: x.view(1, 1), x, torch.ones_like(x), (x,))

    def _step(self, forward: Forward, x: Tensor, grad: Tensor, leaves: tuple[Tensor, ...]) -> Step:
        forward = self._in_its_mode(forward)
        if not self.workload.training:
            return lambda: forward(x)
        grads = {grad.dtype: grad}

        def step() -> object:
            y = forward(x)
            if y.dtype not in grads:
                grads[y.dtype] = grad.to(y.dtype)
            return torch.autograd.grad(y, leaves, grads[y.dtype])

        return step


class Stage(BaseStage):
    workload: Workload

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__(workload, device)
        self._inputs: tuple[Tensor, Tensor] | None = None
        self.params: list[Tensor] = []
        for layer in workload.chain.layers:
            for shape in [(layer.n_out, layer.n_in), (layer.n_out,)][: 1 + layer.bias]:
                values = self._random(shape, workload.param_dtype, layer.n_in**-0.5)
                self.params.append(nn.Parameter(values))

    def _in_its_mode(self, forward: Forward) -> Forward:
        workload, dtype = self.workload, storage(self.workload.baseline)
        casts = dtype != "fp32" and not workload.input_dtype == workload.param_dtype == dtype
        return _under_autocast(forward, self.device, DTYPES[dtype]) if casts else forward

    def whole(self, runner: Runner | None, hooks: bool) -> Forward:
        return (
            self.plan([Span(0, len(self.workload.chain.layers), "")], [runner])
            if runner
            else self.eager(hooks)
        )

    def eager(self, hooks: bool = True) -> Forward:
        modules = _modules(self.workload.chain, self.params)
        return modules if hooks else _without_hooks(modules)

    def plan(self, spans: Sequence[Span], runners: Sequence[Runner | None]) -> Forward:
        """The spans in turn, after a pause that stands for the dispatcher. PyTorch's have no runner."""
        chain, parts = self.workload.chain, []
        for span, runner in zip(spans, runners, strict=True):
            params = tuple(self.params[chain.param_index(span.start) : chain.param_index(span.stop)])
            parts.append(
                _fused(runner, params) if runner else _modules(chain.span(span.start, span.stop), params)
            )
        between = DTYPES[storage(self.workload.baseline)]

        def forward(x: Tensor) -> Tensor:
            pause_for_dispatcher()
            x = parts[0](x)
            for part in parts[1:]:
                x = part(x if x.dtype is between else x.to(between))  # Autocast widens some activations.
            return x

        return forward

    def step(self, forward: Forward, rows: int) -> Step:
        workload, widths = self.workload, self.workload.chain.widths
        if self._inputs is None or len(self._inputs[0]) != rows:
            self._inputs = None  # Frees the last size first.
            x = self._random((rows, widths[0]), workload.input_dtype, 1.7).requires_grad_(workload.training)
            self._inputs = (
                x,
                self._random((rows * workload.training, widths[-1]), workload.output_dtype, 0.01),
            )
        x, grad = self._inputs
        return self._step(forward, x, grad, (x, *self.params))


def _under_autocast(forward: Forward, device: torch.device, dtype: torch.dtype) -> Forward:
    context = torch.autocast(device.type, dtype, cache_enabled=False)  # Each step casts its weights anew.

    def cast_forward(x: Tensor) -> Tensor:
        with context:
            return forward(x)

    return cast_forward
