"""The maximum or the mean over points, which ends a block of convolutions with BatchNorm in training."""

from __future__ import annotations

import torch
from torch import Tensor

from mlpfuse.ir.ops.definition import NODES, OPS, Definition, InBlocks, Op, Shape, Value

#: Of equal maxima, "max" gives the gradient to the first, and "amax" shares it out.
POOLS = ("max", "amax", "mean")
KEEPDIM = "keepdim"


def pooled(op: Op, x: Tensor, dim: int, *, keepdim: bool = False) -> Tensor:
    found = getattr(x, op.spelling[0])(dim, keepdim)
    return found if isinstance(found, Tensor) else found.values


def dim_of(op: Op, x: Tensor) -> int:
    """With channels first. The positions of random data have one dimension, whatever the model's have."""
    return min(int(op.number), x.dim() - 1)


def pooled_channels(op: Op, x: Tensor) -> Tensor:
    return pooled(op, x, dim_of(op, x), keepdim=KEEPDIM in op.spelling)


def _groups(x: Tensor) -> Tensor:
    """As rows, the points are the dimension before the features."""
    return x.reshape(-1, *x.shape[-2:])


def _shares(op: Op, x: Tensor) -> Tensor:
    """What each point has of its group's result."""
    with torch.enable_grad():
        x = _groups(x).detach().requires_grad_()
        return torch.autograd.grad(pooled(op, x, 1).sum(), x)[0]


def _flaw(op: Op, x: Shape) -> str | None:
    known = op.spelling and op.spelling[0] in POOLS and op.spelling[1:] in ((), (KEEPDIM,))
    return (
        None
        if known and op.number in (2, 3, 4)
        else "needs a maximum or a mean, over a dimension of positions"
    )


def _like(op: Op, kind: str, *args: Value) -> Value:
    return Value.of(Op(kind, spelling=op.spelling[:1]), *args)


# Its number is the dimension, where channels come first.
OPS["pool"] = Definition(
    operands=1,
    reference=lambda op, x: pooled(op, _groups(x), 1),
    shape=lambda op, x: (NODES, x[-1]),
    flaw=_flaw,
    in_blocks=InBlocks(
        word="pooling",
        cost="elementwise",
        saves=lambda op, x: (),
        saves_output=lambda op: op.spelling[0] == "amax",
        on_channels=pooled_channels,
    ),
    decomposition=lambda op, x: _like(op, "pool_by", x, x),
)

# The first operand, pooled by the shares of the second.
OPS["pool_by"] = Definition(
    operands=2,
    reference=lambda op, h, x: (_groups(h) * _shares(op, x)).sum(1),
    shape=lambda op, h, x: (NODES, x[-1]),
    constants=(1,),
    vjp=lambda op, g, y, h, x: [_like(op, "unpool", g, x)],
    instruction="",
)

OPS["unpool"] = Definition(
    operands=2,
    reference=lambda op, g, x: (g[:, None] * _shares(op, x)).view(x.shape),
    shape=lambda op, g, x: x,
    constants=(1,),
    vjp=lambda op, g, y, h, x: [_like(op, "pool_by", g, x)],
    instruction="",
)
