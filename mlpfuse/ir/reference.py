"""Chains in plain PyTorch ops: the baseline for timings, and the reference for numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlpfuse.ir.activations import activate
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Precision, Workload, storage

DTYPES: dict[str, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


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
