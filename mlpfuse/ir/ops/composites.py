"""The ops of blocks that decompose into primitives. Joins and parts dissolve into windows of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, conv1d, dropout, layer_norm, linear, rms_norm

from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, InBlocks, Op, Value, apply


def _linear(op: Op, x: Value, weight: Value, bias: Value | None = None) -> Value:
    args, first = [], 0
    for piece in x.args if x.op.kind == "concat" else [x]:
        args += [piece, apply("window", weight, start=(0, first), shape=(op.width, piece.shape[-1]))]
        first += piece.shape[-1]
    return apply("matmul", *args, *[bias] if bias else [])


def _convolution(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return conv1d(x.flatten(2), weight.flatten(1)[..., None], bias).unflatten(2, x.shape[2:])


def _stacked_linear(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias, x, weight.mT)


OPS["linear"] = Definition(
    operands=1,
    reference=lambda op, x, weight, bias=None: linear(x, weight.flatten(1), bias),
    shape=lambda op, x: (ROWS, op.width),
    flaw=lambda op, x: None,
    promotes=lambda operands, param, matmul: [matmul],
    in_blocks=InBlocks(
        word="",
        cost="matmul",
        saves=lambda op, x, weight, *bias: (weight, x),
        on_channels=_convolution,
        on_members=_stacked_linear,
        roles=("weight", "bias"),
        required=1,
        width="given",
    ),
    decomposition=_linear,
)


def _part(op: Op, matmul: Value) -> Value:
    def outputs(param: Value) -> Value:
        start = (int(op.number), 0)[: len(param.shape)]
        return apply("window", param, start=start, shape=(op.width, *param.shape[1:]))

    return apply("matmul", *(arg if ROWS in arg.shape else outputs(arg) for arg in matmul.args))


# Some columns of a layer's output.
OPS["part"] = Definition(
    operands=1,
    reference=(_narrow := lambda op, x, axis=-1: x.narrow(axis, int(op.number), op.width)),
    shape=lambda op, x: (ROWS, op.width),
    flaw=lambda op, x: None,
    in_blocks=InBlocks(
        word="",
        cost="free",
        saves=lambda op, x: (),
        on_channels=lambda op, x: _narrow(op, x, 1),
        width="given",
    ),
    decomposition=_part,
)

OPS["concat"] = Definition(
    operands=None,
    reference=lambda op, *pieces: torch.cat(pieces, -1),
    shape=lambda op, *pieces: (ROWS, sum(piece[-1] for piece in pieces)),
    flaw=lambda op, *pieces: None,
    in_blocks=InBlocks(
        word="concat",
        cost="concat",
        saves=lambda op, *_: (),
        on_channels=lambda op, *all_: torch.cat(all_, 1),
    ),
    decomposition=Value.of,  # It lasts only until the layers that take it are decomposed.
)


def _affine(op: Op, x: Any, weight: Any = None, bias: Any = None) -> Any:
    """On tensors or on values."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_vector(role: str, saves: Callable[..., Iterable[bool]]) -> Definition:
    return Definition(
        operands=1,
        reference=_affine,
        promotes=lambda operands, param, matmul: [*operands, param],
        casts=False,
        in_blocks=InBlocks(
            word="",
            cost="elementwise",
            saves=saves,
            on_channels=None,
            on_members=_affine,
            roles=(role,),
            required=1,
        ),
        decomposition=_affine,
    )


OPS["scale"] = _by_vector("weight", saves=lambda op, x, weight: (weight, x))
OPS["shift"] = _by_vector("bias", saves=lambda op, x, bias: ())


def _stacked_norm(op: Op, x: Tensor, **affine: Tensor) -> Tensor:
    return _affine(op, op.definition.reference(op, x), **affine)


OPS["layer_norm"] = Definition(
    operands=1,
    reference=lambda op, x, **affine: layer_norm(x, x.shape[-1:], eps=op.number, **affine),
    in_blocks=InBlocks(
        word="LayerNorm",
        cost="row_norm",
        saves=lambda op, *needs: [any(needs)] * len(needs),
        on_channels=None,
        on_members=_stacked_norm,
        roles=("weight", "bias"),
        width="optional",
    ),
    decomposition=lambda op, x, **affine: _affine(
        op, apply("standardise", x, number=op.number, centred=True), **affine
    ),
)

OPS["rms_norm"] = Definition(
    operands=1,
    reference=lambda op, x, weight=None: rms_norm(x, x.shape[-1:], weight, op.number),
    in_blocks=InBlocks(
        word="RMSNorm",
        cost="row_norm",
        # Without a weight it may have been written out, on a copy in fp32.
        saves=lambda op, *needs: [any(needs) and (bool(op.params) or op.gives == "fp32")] * len(needs),
        on_channels=None,
        on_members=_stacked_norm,
        roles=("weight",),
        width="optional",
    ),
    decomposition=lambda op, x, **affine: _affine(op, apply("standardise", x, number=op.number), **affine),
)


def _offset_rms_norm(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return rms_norm(x.to(wide), x.shape[-1:], 1 + weight.to(wide), op.number)


# Gemma's, whose gain is 1 + weight. That sum is never rounded to the weight's own dtype.
OPS["offset_rms_norm"] = Definition(
    operands=1,
    reference=_offset_rms_norm,
    casts=False,
    in_blocks=InBlocks(
        word="RMSNorm",
        cost="row_norm",
        saves=lambda op, x, weight: [x and op.gives == "fp32", False],
        on_channels=None,
        roles=("weight",),
        required=1,
    ),
    decomposition=lambda op, x, weight: (y := apply("standardise", x, number=op.number)) * weight + y,
)


def _batch_norm(op: Op, x: Tensor, **params: Tensor) -> Tensor:
    """Only parameters in fp32 may differ from the input."""
    params = {role: one if one.dtype is torch.float32 else one.to(x.dtype) for role, one in params.items()}
    return batch_norm(
        x, params["mean"], params["var"], params.get("weight"), params.get("bias"), eps=op.number
    )


# With running statistics.
OPS["batch_norm"] = Definition(
    operands=1,
    reference=lambda op, x, **params: _batch_norm(op, x.reshape(-1, x.shape[-1]), **params).view(x.shape),
    casts=False,
    in_blocks=InBlocks(
        word="BatchNorm",
        cost="batch_norm",
        saves=lambda op, *needs: [any(needs) and role != "bias" for role in ("x", *op.params)],
        on_channels=_batch_norm,
        roles=("mean", "var", "weight", "bias"),
        required=2,
    ),
    decomposition=lambda op, x, mean, var, **affine: _affine(
        op, (x - mean) * apply("rsqrt", var, number=op.number), **affine
    ),
)


def _masked(op: Op, x: Any, mask: Any) -> Any:
    return x * mask * (1 / (1 - op.number))


def _dropout(op: Op, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        return _masked(op, x, mask)
    return dropout(x.clone(), op.number, inplace=True) if op.kind == "dropout_" else dropout(x, op.number)


# On a GPU the form that works in place draws other random numbers.
OPS["dropout"] = OPS["dropout_"] = Definition(
    operands=1,
    reference=_dropout,
    flaw=lambda op, x: None if 0 < op.number < 1 else "needs a rate between 0 and 1",
    in_blocks=InBlocks(
        word="dropout", cost="dropout", saves=lambda op, x: (), on_channels=_dropout, masked=True
    ),
    decomposition=_masked,
)
