"""Chains in plain PyTorch ops: the baseline for timings, and the reference for numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlpfuse.chain import Activation, Chain, Precision, Workload, storage

DTYPES: dict[str, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

_FUNCTIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "none": lambda z, _: z,
    "relu": lambda z, _: torch.relu(z),
    "leaky_relu": lambda z, act: F.leaky_relu(z, act.param),
    "elu": lambda z, act: F.elu(z, act.param),
    "tanh": lambda z, _: torch.tanh(z),
    "sigmoid": lambda z, _: torch.sigmoid(z),
    "silu": lambda z, _: F.silu(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "softplus": lambda z, act: F.softplus(z, act.param, act.threshold),
    "mish": lambda z, _: F.mish(z),
    "exp": lambda z, _: torch.exp(z),
    "sin": lambda z, act: torch.sin(z if act.param == 1 else act.param * z),
}


def activate(z: Tensor, activation: Activation) -> Tensor:
    h = _FUNCTIONS[activation.kind](z, activation)
    if activation.gain != 1:
        h = h * activation.gain
    return h + activation.shift if activation.shift else h


def layer_params(chain: Chain, params: Sequence[Tensor]) -> list[tuple[Tensor, Tensor | None]]:
    """The flat parameters as a weight and a bias for each layer."""
    flat = iter(params)
    return [(next(flat), next(flat) if layer.bias else None) for layer in chain.layers]


def run_chain(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """The chain in the tensors' own dtype, under whatever autocast is active."""
    for layer, (weight, bias) in zip(chain.layers, layer_params(chain, params), strict=True):
        x = activate(F.linear(x, weight, bias), layer.activation)
    return x


def run_workload(workload: Workload, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """The workload as PyTorch runs it, with the casts of autocast spelled out."""
    dtype = DTYPES[storage(workload.baseline)]
    with torch.autocast(x.device.type, enabled=False):
        y = run_chain(workload.chain, x.to(dtype), [param.to(dtype) for param in params])
    return y.to(DTYPES[workload.output_dtype])


def tf32_enabled() -> bool:
    # The older allow_tf32 flag raises once a program has used this newer one, which reflects both.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def matmul_precision(precision: Precision) -> Iterator[None]:
    """Make fp32 products use TF32, or not. The switch is global, so it is touched only where it differs."""
    matmul = torch.backends.cuda.matmul
    if storage(precision) != "fp32" or tf32_enabled() == (precision == "tf32"):
        yield
        return
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
