"""From the tensors of a call, and the modes around it, to a workload and a layout."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from mlpfuse.backends.device import interpreting
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.ir.workload import DType, Layout, Precision, Workload, storage
from mlpfuse.options import Options

NAMES: dict[torch.dtype, DType] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Unsupported(Exception):
    """The call goes to the original layers. The message is the reason, for the report."""


def check_device(x: Tensor, params: Sequence[Tensor], options: Options) -> None:
    if any(param.device != x.device for param in params):
        raise Unsupported("the input and the parameters are on different devices")
    if not (x.is_cuda or (x.is_cpu and options.force and interpreting())):
        raise Unsupported(f"the tensors are on {x.device.type}; fused kernels need a CUDA device")


def check_dtypes(inputs: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    for tensor in (*inputs, *params):
        if tensor.dtype not in NAMES:
            name = str(tensor.dtype).removeprefix("torch.")
            raise Unsupported(f"{name} is not fused; use float32, float16 or bfloat16")
    if len({param.dtype for param in params}) > 1:
        raise Unsupported("the layers' parameters have different dtypes; cast them to one")


def precisions(
    inputs: Sequence[Tensor], params: Sequence[Tensor], options: Options, *, on_gpu: bool, tf32: bool = True
) -> tuple[Precision, Precision, bool]:
    """That of the fused products, that of PyTorch's, and whether autocast is on."""
    x = inputs[0]
    kind = x.device.type if x.device.type == "cuda" or torch.is_autocast_enabled("cpu") else "cuda"
    autocast = torch.is_autocast_enabled(kind) and (kind == "cpu" or on_gpu)
    if not autocast and any(one.dtype != params[0].dtype for one in inputs):
        raise Unsupported("the input and the parameters have different dtypes")
    dtype = NAMES[torch.get_autocast_dtype(kind) if autocast else x.dtype]
    baseline: Precision = dtype
    if (
        dtype == "fp32"
        and tf32
        and on_gpu
        and tf32_enabled()
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    ):
        baseline = "tf32"
    lowered = options.precision != "auto" and dtype == "fp32"
    return cast(Precision, options.precision) if lowered else baseline, baseline, autocast


def workload_of(
    chain: Chain,
    x: Tensor,
    params: Sequence[Tensor],
    options: Options,
    *,
    widens: bool,
    training: bool,
    on_gpu: bool,
) -> Workload:
    """What PyTorch would compute here. Calls that it would reject are left to it, for its own error."""
    check_dtypes([x], params)
    if x.ndim == 0 or x.shape[-1] != chain.widths[0]:
        raise Unsupported(f"the input does not have {chain.widths[0]} features")
    if tuple(tuple(param.shape) for param in params) != chain.param_shapes:
        raise Unsupported("a parameter has changed shape")
    precision, baseline, autocast = precisions([x], params, options, on_gpu=on_gpu)
    return Workload(
        chain,
        precision=precision,
        baseline=baseline,
        # In training the input is cast first, as autocast does, and that copy is saved.
        input_dtype=storage(baseline) if training else NAMES[x.dtype],
        param_dtype=NAMES[params[0].dtype],
        output_dtype="fp32" if autocast and widens else storage(baseline),
        training=training,
    )


def as_rows(x: Tensor) -> tuple[Tensor, str]:
    """An input that is not dense, and its kind of layout. It is copied if its rows have no one stride."""
    rows = x.resolve_neg().reshape(-1, x.shape[-1])
    if rows.data_ptr() % 16 or rows.stride(1) != 1:
        kind = "strided"
    elif rows.is_contiguous():
        kind = "dense"
    else:
        kind = "strided" if rows.stride(0) % 8 else "aligned"
    return (x if rows.data_ptr() == x.data_ptr() else rows.view(x.shape)), kind


def layout_of(kind: str, params: Sequence[Tensor], needs_grad: tuple[bool, ...] | None) -> Layout:
    """``needs_grad`` is None in inference."""
    for param in params:
        if (
            sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
            >= 2**31
        ):
            raise Unsupported("a parameter is a view that spans over 2^31 elements")
    contiguous = all(param.is_contiguous() for param in params)
    return Layout(
        input="dense" if needs_grad else kind,  # type: ignore[arg-type]
        param_strides=None if contiguous else tuple(param.stride() for param in params),
        params_aligned=not any(param.data_ptr() % 16 for param in params),
        needs_grad=None if needs_grad is None or all(needs_grad) else needs_grad,
    )
