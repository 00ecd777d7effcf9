"""Encodings by waves of constant frequencies and by radial bases, and the primitives behind them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, InBlocks, Op, Shape, Value, apply

MAX_COORDINATES = 16
WAVES = {"sin": torch.sin, "cos": torch.cos}


def is_power_of_two(factor: float) -> bool:
    """A product with one is exact in every dtype."""
    return abs(math.frexp(factor)[0]) == 0.5


def _takes_operand(op: Op, w: float) -> bool:
    return w == 1 and "bare" in op.spelling


def copies(op: Op) -> int:
    """The columns that an encoding makes of each of its operand's."""
    return sum((op.width or 1) if name in WAVES else 1 for name, _ in op.waves) or op.width


def launches(op: Op) -> int:
    """The kernels that PyTorch runs for an encoding."""
    if op.params:
        return 4
    factors = [w for name, w in op.waves if name in WAVES]
    products = [w for w in factors if not _takes_operand(op, w)]
    return len(set(products) if "shared" in op.spelling else products) + len(factors) + 1


def _encode(op: Op, x: Tensor) -> Tensor:
    pieces, products = [], dict[float, Tensor]()
    for name, w in op.waves:
        if name in WAVES and not (w in products and "shared" in op.spelling):
            products[w] = x if _takes_operand(op, w) else x * w
        pieces.append(WAVES[name](products[w]) if name in WAVES else x)
    return torch.cat(pieces, -1)


def _flaw(op: Op, x: Shape) -> str | None:
    known = all(math.isfinite(w) if name in WAVES else (name, w) == ("x", 1) for name, w in op.waves)
    if not op.waves or not known or op.number or not {*op.spelling} <= {"bare", "shared"}:
        return "needs waves of constant frequencies"
    return f"encodes more than {MAX_COORDINATES} features" if x[-1] > MAX_COORDINATES else None


OPS["encode"] = Definition(
    operands=1,
    reference=_encode,
    shape=lambda op, x: (ROWS, x[-1] * copies(op)),
    flaw=_flaw,
    in_blocks=InBlocks(
        word="encoding",
        cost="encoding",
        # A wave saves its argument, which is mostly a product of its own.
        saves=lambda op, x: [x and any(name in WAVES and _takes_operand(op, w) for name, w in op.waves)],
        on_channels=None,
    ),
    decomposition=lambda op, x: apply(
        "waves", apply("repeat", x, width=x.shape[-1] * len(op.waves)), waves=op.waves
    ),
)


def _radial_basis(op: Op, x: Tensor, bias: Tensor, weight: Tensor | None = None) -> Tensor:
    square = (x - bias) ** 2
    exponent = square if weight is None else square * weight
    return torch.exp(exponent if op.activation.gain == 1 else exponent * op.activation.gain)


def _gaussians(op: Op, x: Value, bias: Value, weight: Value | None = None) -> Value:
    distance = apply("repeat", x, width=op.width) - bias
    square = distance * distance
    exponent = (square * weight if weight else square) * op.activation.gain
    return apply("activate", exponent, activation=Activation("exp"))


# Gaussians of one number for each row. The bias has their centres. The weight and the gain scale the squares.
OPS["radial_basis"] = Definition(
    operands=1,
    reference=_radial_basis,
    shape=lambda op, x: (ROWS, op.width),
    flaw=lambda op, x: None if x[-1] == 1 and not op.number else "takes one number for each row",
    in_blocks=InBlocks(
        word="radial basis",
        cost="encoding",
        saves=lambda op, x, bias, *weight: (False, False, x or bias),
        on_channels=None,
        roles=("bias", "weight"),
        required=1,
        width="given",
    ),
    decomposition=_gaussians,
)

# Column c is column c % d of the operand, or the one that it picks.
OPS["repeat"] = Definition(
    operands=1,
    reference=lambda op, x: x[..., [*op.picks]] if op.picks else x.tile(op.width // x.shape[-1]),
    shape=lambda op, x: (*x[:-1], op.width),
    vjp=lambda op, g, y, x: [apply("fold", g, width=x.shape[-1], picks=op.picks)],
    instruction="",
)


def _fold(op: Op, x: Tensor) -> Tensor:
    if not op.picks:
        return x.unflatten(-1, (-1, op.width)).sum(-2)
    return x.new_zeros(*x.shape[:-1], op.width).index_add(-1, torch.tensor(op.picks, device=x.device), x)


# Each column is the sum of those that would repeat it.
OPS["fold"] = Definition(
    operands=1,
    reference=_fold,
    shape=lambda op, x: (ROWS, op.width),
    vjp=lambda op, g, y, x: [apply("repeat", g, width=x.shape[-1], picks=op.picks)],
    instruction="",
)


def by_coordinates(op: Op, g: Value, x: Value, *others: Value, axes: Sequence[int] = ()) -> Value:
    """The gradient of ``x`` in an op that gives a partial derivative. It takes those of the next order."""

    def along(axis: int) -> Value:
        partial = tuple(count + (at == axis) for at, count in enumerate(op.partial))
        terms = g * Value.of(replace(op, partial=partial), x, *others)
        return apply("fold", terms, width=x.shape[-1], picks=(axis,) * g.shape[-1])

    return reduce(operator.add, map(along, axes or range(x.shape[-1])))


def derivative(name: str, w: float, order: int, x: Tensor) -> Tensor:
    if name not in WAVES:
        return torch.full_like(x, order == 1) if order else x
    quarters = order + (name == "cos")  # Each derivative is a quarter of a turn ahead.
    return WAVES["cos" if quarters % 2 else "sin"](x * w) * ((-1) ** (quarters // 2) * w**order)


def _waves(op: Op, x: Tensor) -> Tensor:
    pieces = zip(op.waves, x.chunk(len(op.waves), -1), strict=True)
    return torch.cat([derivative(name, w, int(op.number), piece) for (name, w), piece in pieces], -1)


# Piece j is the derivative of order ``number`` of wave j, at piece j of the operand.
OPS["waves"] = Definition(
    operands=1,
    reference=_waves,
    vjp=lambda op, g, y, x: [g * Value.of(replace(op, number=op.number + 1), x)],
    instruction="",
)
