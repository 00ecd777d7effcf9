"""Ensembles that share their layers, as in TabM. Members take the rows in turn, each with its vectors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlpfuse.ir.ops.definition import OPS, Definition, InBlocks, Op, Shape, Value, apply

#: A vector's gradient is a matmul with a column for each member.
MAX_CYCLE = 64


def _cycle(op: Op, like: Tensor, vectors: Tensor) -> Tensor:
    rows = like.shape[:-1].numel()
    return vectors.repeat(-(-rows // len(vectors)), 1)[:rows].view(like.shape)


# Each row is its member's vector. The first operand gives only the rows, and the op's number the members.
OPS["cycle"] = Definition(
    operands=2,
    reference=_cycle,
    shape=lambda op, like, vectors: like,
    constants=(0,),
    vjp=lambda op, g, y, like, vectors: [apply("sum_cycles", g, number=op.number)],
    instruction="",
)


def _sum_cycles(op: Op, x: Tensor) -> Tensor:
    rows, members = x.reshape(-1, x.shape[-1]), int(op.number)
    return pad(rows, (0, 0, 0, -len(rows) % members)).unflatten(0, (-1, members)).sum(0)


OPS["sum_cycles"] = Definition(
    operands=1,
    reference=_sum_cycles,
    shape=lambda op, x: (int(op.number), x[-1]),
    vjp=lambda op, g, y, x: [apply("cycle", x, g, number=op.number)],
    instruction="",
)


def _member_affine(op: Op, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Only random data has a last turn that is not whole."""
    given = [one for one in (bias, weight) if one is not None]
    if x.shape[:-1].numel() % int(op.number):
        turns, given = x, [_cycle(op, x, one) for one in given]
    else:
        turns = x.reshape(-1, *given[0].shape)
    combine: Callable[..., Tensor] = (
        torch.add if weight is None else torch.mul if bias is None else torch.addcmul
    )
    return combine(*given, turns).reshape(x.shape)


def _decomposed(op: Op, x: Value, weight: Value | None = None, bias: Value | None = None) -> Value:
    scaled = x * apply("cycle", x, weight, number=op.number) if weight else x
    return scaled + apply("cycle", x, bias, number=op.number) if bias else scaled


def _flaw(op: Op, x: Shape) -> str | None:
    fits = op.params and op.number in range(2, MAX_CYCLE + 1)
    return None if fits else f"needs a weight or a bias, for 2 to {MAX_CYCLE} members"


OPS["member_affine"] = Definition(
    operands=1,
    reference=_member_affine,
    flaw=_flaw,
    promotes=lambda operands, param, matmul: [*operands, param],
    casts=False,
    in_blocks=InBlocks(
        word="per-member scales",
        cost="elementwise",
        saves=lambda op, x, first, *bias: (first, x) if "weight" in op.params else (),
        on_channels=None,
        roles=("weight", "bias"),
    ),
    decomposition=_decomposed,
)
