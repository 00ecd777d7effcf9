"""Checking a runner's numbers against float64, beside PyTorch's own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlpfuse.backends.autograd import gradients
from mlpfuse.backends.protocol import Backend, Runner
from mlpfuse.ir.activations import Activation, activate
from mlpfuse.ir.reference import DTYPES, layer_params, matmul_precision
from mlpfuse.ir.workload import PLAIN, Layout, Workload, storage

#: Within this many standard deviations of a kink, rounding may put a value on its other side.
KINK_MARGIN = {"fp16": 3e-3, "tf32": 3e-3, "bf16": 2.4e-2, "fp32": 1e-5}


class WrongNumbers(RuntimeError):
    """A runner's error is over its backend's limit."""


@dataclass(frozen=True)
class Errors:
    """Relative L2 errors against float64. That of gradients is the worst of the input's and each layer's."""

    output: float
    torch_output: float
    gradient: float | None = None
    torch_gradient: float | None = None


def steepness(activation: Activation) -> float:
    """The layer before a steep sine is started small, as its users do; otherwise the chain is chaotic."""
    return max(1.0, abs(activation.param)) if activation.kind == "sin" else 1.0


def sample(workload: Workload, rows: int, device: torch.device, seed: int = 0) -> tuple[Tensor, list[Tensor]]:
    """An input and parameters as ``nn.Linear`` starts them, drawn without touching torch's generators."""
    generator = torch.Generator(device).manual_seed(seed)
    params = []
    for layer in workload.chain.layers:
        bound = 1 / math.sqrt(layer.n_in) / steepness(layer.activation)
        for shape in [(layer.n_out, layer.n_in), (layer.n_out,)][: 1 + layer.bias]:
            param = torch.empty(shape, device=device, dtype=DTYPES[workload.param_dtype])
            params.append(param.uniform_(-bound, bound, generator=generator))
    shape = (rows, workload.chain.widths[0])
    return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[workload.input_dtype]), params


class _Tf32Linear(torch.autograd.Function):
    """A product of operands rounded to TF32. cuBLAS skips that on some shapes, and a CPU on all."""

    @staticmethod
    def _round(tensor: Tensor) -> Tensor:
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.operands = x, weight = _Tf32Linear._round(x), _Tf32Linear._round(weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.operands
        grad = _Tf32Linear._round(grads[0])
        return grad @ weight, grad.T @ x


def linear_in(precision: str) -> Callable[..., Tensor]:
    if precision != "tf32":
        return F.linear
    return lambda x, weight, bias: _Tf32Linear.apply(x, weight) + (0 if bias is None else bias)


def kink_distance(z: Tensor) -> Tensor:
    """For each row, how near a value comes to zero, in standard deviations."""
    size = z.detach().abs()
    return torch.where(size > 0, size / size.square().mean().sqrt(), math.inf).amin(1)


def off_kinks(grad: Tensor, nearest: Tensor, precision: str) -> Tensor:
    """Rows that sit on a kink get no gradient. With so many kinks that too few remain, errors average out."""
    clear = nearest > KINK_MARGIN[precision]
    return grad * clear[:, None] if clear.float().mean() > 0.1 else grad


def squares_of(ours: Tensor, theirs: Tensor, exact: Tensor) -> Tensor:
    exact = exact.detach()
    parts = (ours.double() - exact, theirs.detach().to(ours.dtype).double() - exact, exact)
    return torch.stack([part.square().sum() for part in parts])


def has_kink(activation: Activation) -> bool:
    return activation.kind in ("relu", "leaky_relu") or (activation.kind == "elu" and activation.param != 1)


def _reference(workload: Workload, inputs: Sequence[Tensor], precision: str) -> tuple[Tensor, Tensor]:
    """The output in torch ops, and how near each row comes to a kink."""
    dtype = DTYPES.get(precision, torch.float32 if precision == "tf32" else torch.float64)
    h, *params = (tensor.to(dtype) for tensor in inputs)
    nearest = torch.full(h.shape[:1], math.inf, device=h.device, dtype=dtype)
    for layer, (weight, bias) in zip(
        workload.chain.layers, layer_params(workload.chain, params), strict=True
    ):
        z = linear_in(precision)(h, weight, bias)
        if precision == "fp64" and has_kink(layer.activation):
            nearest = torch.minimum(nearest, kink_distance(z))
        h = activate(z, layer.activation)
    return h, nearest


def laid_out(x: Tensor, params: Sequence[Tensor], layout: Layout) -> tuple[Tensor, list[Tensor]]:
    if layout.input != "dense":
        x = F.pad(x, (0, -x.shape[1] % 8 + 8))[:, : x.shape[1]]
    return x, with_strides(params, layout)


def with_strides(params: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    if not layout.param_strides:
        return list(params)
    strided = []
    for param, strides in zip(params, layout.param_strides, strict=True):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(param.shape, strides, strict=True))
        # Repeating the values fills any strides, those of an expanded tensor too.
        strided.append(param.flatten().repeat(-(-extent // param.numel())).as_strided(param.shape, strides))
    return strided


def squared_errors(runner: Runner, x: Tensor, params: Sequence[Tensor], grad: Tensor | None = None) -> Tensor:
    """Rows: the output, the input's gradient, then each layer's. Columns: ours, PyTorch's, the true norm's.

    ``grad`` is the output's gradient, in training.
    """
    workload = runner.workload
    inputs = [x, *params]
    exact_inputs = [tensor.detach().double().requires_grad_(grad is not None) for tensor in inputs]
    torch_inputs = [tensor.detach().requires_grad_(grad is not None) for tensor in inputs]
    squares = torch.zeros(2 + len(workload.chain.layers), 3, dtype=torch.float64, device=x.device)

    def add(row: int, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
        squares[row] += squares_of(ours, theirs, exact)

    with torch.enable_grad(), matmul_precision("fp32" if workload.baseline == "fp32" else "fp16"):
        exact, nearest = _reference(workload, exact_inputs, "fp64")
        theirs, _ = _reference(workload, torch_inputs, workload.precision)
        if grad is None:
            add(0, runner.forward(x, params), theirs, exact)
            return squares
        grad = off_kinks(grad, nearest, workload.precision)
        exact_grads = torch.autograd.grad(exact, exact_inputs, grad.double())
        torch_grads = torch.autograd.grad(theirs, torch_inputs, grad.to(DTYPES[storage(workload.precision)]))
    with torch.no_grad():
        y, saved = runner.forward_saving(x, params)
        our_grads = gradients(runner, grad, x, params, saved)
    add(0, y, theirs, exact.detach())
    owners = [1] + [2 + at for at, layer in enumerate(workload.chain.layers) for _ in range(1 + layer.bias)]
    for row, ours, torch_grad, exact_grad in zip(owners, our_grads, torch_grads, exact_grads, strict=True):
        if ours is not None:
            add(row, ours, torch_grad, exact_grad)
    return squares


def relative(squares: Tensor, training: bool) -> Errors:
    """The errors that sums of ``squared_errors`` amount to."""
    ratios = (squares[:, :2] / squares[:, 2:].clamp(min=1e-300)).sqrt().cpu()
    return Errors(*ratios[0].tolist(), *(ratios[1:].amax(0).tolist() if training else ()))


def errors(runner: Runner, device: torch.device, layout: Layout = PLAIN, rows: int | None = None) -> Errors:
    """The runner's errors on random data."""
    workload = runner.workload
    rows = rows or (1000 if device.type == "cuda" else 60)
    # The error of a handful of numbers is a matter of luck, so the smallest layers get several draws.
    smallest = min(layer.n_in * layer.n_out for layer in workload.chain.layers)
    total = torch.zeros((), dtype=torch.float64, device=device)
    with torch.autocast(device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        for seed in range(8 if smallest < 32 else 1):
            x, params = laid_out(*sample(workload, rows, device, seed), layout)
            grad = None
            if workload.training:
                grad = torch.empty(
                    rows, workload.chain.widths[-1], device=device, dtype=DTYPES[workload.output_dtype]
                )
                # With a mean of zero, sums over the rows could cancel, and leave an error that is all luck.
                grad.normal_(0.25, 1.0, generator=torch.Generator(device).manual_seed(seed + 100))
            total = total + squared_errors(runner, x, params, grad)
    return relative(total, workload.training)


def enforce(backend: Backend, workload: Any, found: Errors) -> None:
    """Raise ``WrongNumbers`` where an error is over the backend's limit."""
    pairs = {"output": (found.output, found.torch_output), "gradient": (found.gradient, found.torch_gradient)}
    for what, (ours, theirs) in pairs.items():
        if ours is None or theirs is None:
            continue
        limit = backend.error_limit(workload, theirs, gradient=what == "gradient")
        if not ours <= limit:
            raise WrongNumbers(
                f"the {what} error of {backend.name} is {ours:.1e}, over the limit of {limit:.1e}"
            )


def verify(backend: Backend, runner: Any, device: torch.device, layout: Layout = PLAIN) -> Errors:
    """For the runner of a chain or of a block."""
    from mlpfuse.backends.blocks import check as of_blocks  # It builds on this module.

    measure = errors if isinstance(runner.workload, Workload) else of_blocks.errors
    with getattr(runner, "crowded", contextlib.nullcontext)():
        found = measure(runner, device, layout)
    enforce(backend, runner.workload, found)
    return found
