"""BatchNorm in training, which alone makes the rows of a batch depend on one another."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import batch_norm

from mlpfuse.ir.ops.definition import OPS, Definition, InBlocks, Op, Value, apply


def _training_norm(op: Op, x: Tensor, weight: Tensor, bias: Tensor, **written: Tensor) -> Tensor:
    return batch_norm(x, None, None, weight, bias, training=True, eps=op.number)


class _Standardised(NamedTuple):
    """The mean is ``rough + rest``. The rest is what rounding took, so that equal values give 0."""

    value: Value
    factor: Value
    rough: Value
    rest: Value
    square: Value  # The mean square of the distance to ``rough``.


def _standardised(op: Op, x: Value) -> _Standardised:
    distance = x - (rough := apply("column_mean", x))
    rest, square = apply("column_mean", distance), apply("column_mean", distance * distance)
    factor = apply("rsqrt", square - rest * rest, number=op.number)
    return _Standardised((distance - rest) * factor, factor, rough, rest, square)


def _normalise(op: Op, x: Value, weight: Value, bias: Value, **written: Value) -> Value:
    unit, _, *statistics = _standardised(op, x)
    return apply("normalised", unit * weight + bias, *statistics, x, weight, bias, number=op.number)


# Its first two parameters are never read. A runner writes the batch's mean and unbiased variance there.
OPS["training_norm"] = Definition(
    operands=1,
    reference=lambda op, x, **params: _training_norm(op, x.reshape(-1, x.shape[-1]), **params).view(x.shape),
    casts=False,
    in_blocks=InBlocks(
        word="BatchNorm in training",
        cost="batch_norm",
        saves=lambda op, *needs: [any(needs) and role in ("x", "weight") for role in ("x", *op.params)],
        on_channels=_training_norm,
        roles=("mean", "var", "weight", "bias"),
        required=4,
    ),
    decomposition=_normalise,
)

# Each row is the mean of all rows.
OPS["column_mean"] = Definition(
    operands=1,
    reference=lambda op, x: x.reshape(-1, x.shape[-1]).mean(0).expand_as(x),
    vjp=lambda op, g, y, x: [apply("column_mean", g)],
    instruction="",
)


def _normalised_vjp(op: Op, g: Value, y: Value, *operands: Value) -> list[Value]:
    x, weight, _ = operands[-3:]
    unit, factor, *_ = _standardised(op, x)
    along = g * unit
    centred = g - apply("column_mean", g) - unit * apply("column_mean", along)
    return [centred * (factor * weight), along, g]


# Its first operand. Differentiated op by op, its backward would pass over the rows more often.
OPS["normalised"] = Definition(
    operands=7,
    reference=lambda op, y, *others: y,
    shape=lambda op, y, *others: y,
    constants=(0, 1, 2, 3),
    vjp=_normalised_vjp,
    instruction="",
)
