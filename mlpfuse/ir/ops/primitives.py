"""The primitives, whose derivatives are made of one another. In a vjp, ``g`` is the gradient of ``y``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import linear

from mlpfuse.ir.activations import activate, activation_vjp
from mlpfuse.ir.expression import ZERO, differentiate
from mlpfuse.ir.ops.definition import NODES, OPS, ROWS, Definition, InBlocks, Op, Shape, Value, apply


def _input_shape(op: Op) -> Shape:
    rows = {"nodes": (NODES,), "entries": (NODES, int(op.number))}.get(op.holds, (ROWS,))
    return op.shape or (*rows, op.width)


OPS["input"] = Definition(
    operands=0,
    reference=lambda op, given: given,
    shape=_input_shape,
    in_blocks=InBlocks(word="", cost="free", saves=lambda op: (), on_channels=lambda op, x: x, width="given"),
    vjp=lambda op, g, y: (),
    instruction="load",
)

OPS["zeros"] = Definition(
    operands=1,
    reference=lambda op, like: torch.zeros_like(like),
    constants=(0,),
    vjp=lambda op, g, y, like: (),
    instruction="",
)


def _broadcast_flaw(op: Op, a: Shape, b: Shape) -> str | None:
    """A value of one column stands for all, but an op in place cannot widen it."""
    fits = a[-1] == b[-1] or b[-1] == 1 or (a[-1] == 1 and op.gives != "first")
    return None if fits else "joins different widths"


def _broadcast(op: Op, *args: Value) -> Value:
    width = max(arg.shape[-1] for arg in args)
    return Value.of(
        op, *(arg if arg.shape[-1] == width else apply("repeat", arg, width=width) for arg in args)
    )


OPS["add"] = Definition(
    operands=2,
    reference=(_add := lambda op, a, b: a + b),
    flaw=_broadcast_flaw,
    casts=False,
    decomposition=_broadcast,
    in_blocks=InBlocks(word="residual", cost="elementwise", saves=lambda op, a, b: (), on_channels=_add),
    vjp=lambda op, g, y, a, b: [g, g],
    instruction="add",
)

OPS["sub"] = Definition(
    operands=2, reference=lambda op, a, b: a - b, vjp=lambda op, g, y, a, b: [g, g * -1], instruction="sub"
)

OPS["mul"] = Definition(
    operands=2,
    reference=(_mul := lambda op, a, b: a * b),
    flaw=_broadcast_flaw,
    casts=False,
    decomposition=_broadcast,
    in_blocks=InBlocks(word="gate", cost="elementwise", saves=lambda op, a, b: (b, a), on_channels=_mul),
    vjp=lambda op, g, y, a, b: [g * b, g * a],
    instruction="mul",
)

OPS["rsqrt"] = Definition(
    operands=1,
    reference=lambda op, x: torch.rsqrt(x + op.number),
    vjp=lambda op, g, y, x: [g * (y * y * y) * -0.5],
    instruction="inverse_deviation",
)


def _activate_pieces(op: Op, z: Value) -> Value:
    joined = z.op.kind == "concat"
    return apply("concat", *(Value.of(op, piece) for piece in z.args)) if joined else Value.of(op, z)


def _times_derivative(op: Op, g: Value, z: Value) -> Value:
    """``g`` times the derivative at ``z`` that is one order above the op's own."""
    if differentiate(op.activation.expression, int(op.number) + 1) is ZERO and op.number:
        return apply("zeros", g)  # As in PyTorch, where nothing before a ReLU has a gradient through it.
    return Value.of(replace(op, kind="activate_vjp", number=op.number + 1), g, z)


OPS["activate"] = Definition(
    operands=1,
    reference=(_activate := lambda op, z: activate(z, op.activation)),
    flaw=lambda op, z: "takes no number" if op.number else None,
    in_blocks=InBlocks(
        word="",
        cost="elementwise",
        saves=lambda op, z: [z and op.activation.saves_input],
        on_channels=_activate,
    ),
    decomposition=_activate_pieces,
    vjp=lambda op, g, y, z: [
        g * op.activation.gain if op.activation.kind == "none" else _times_derivative(op, g, z)
    ],
    instruction="activate",
)

OPS["activate_vjp"] = Definition(
    operands=2,
    reference=lambda op, h, z: activation_vjp(h, z, op.activation, int(op.number)),
    vjp=lambda op, g, y, h, z: [Value.of(op, g, z), _times_derivative(op, g * h, z)],
    instruction="pull_back",
)


def _matmul_vjp(op: Op, g: Value, y: Value, *args: Value) -> Iterator[Value]:
    for x, weight in zip(args[::2], args[1::2], strict=False):
        yield from (apply("matmul_t", g, weight), apply("outer", g, x))
    yield from [g] * (len(args) % 2)


def _matmul_t_vjp(op: Op, g: Value, y: Value, *args: Value) -> Iterator[Value]:
    for x, weight in zip(args[::2], args[1::2], strict=True):
        yield from (apply("matmul", g, weight), apply("outer", x, g))


# The sum of ``x @ weight.T`` over pairs of operands. An odd one at the end is a bias.
OPS["matmul"] = Definition(
    operands=None,
    reference=lambda op, *args: reduce(
        torch.add, [*map(linear, args[::2], args[1::2]), *args[-1:] * (len(args) % 2)]
    ),
    shape=lambda op, x, weight, *others: (ROWS, weight[0]),
    vjp=_matmul_vjp,
    instruction="product",
)

# The sum of ``x @ weight`` over pairs of operands.
OPS["matmul_t"] = Definition(
    operands=None,
    reference=lambda op, *args: reduce(torch.add, map(torch.matmul, args[::2], args[1::2])),
    shape=lambda op, x, weight, *others: (ROWS, weight[1]),
    vjp=_matmul_t_vjp,
    instruction="product",
)

OPS["outer"] = Definition(
    operands=2,
    reference=lambda op, a, b: a.reshape(-1, a.shape[-1]).T @ b.reshape(-1, b.shape[-1]),
    shape=lambda op, a, b: (a[-1], b[-1]),
    vjp=lambda op, g, y, a, b: [apply("matmul", b, g), apply("matmul_t", a, g)],
    instruction="weight_sum",
)

OPS["sum_rows"] = Definition(
    operands=1,
    reference=lambda op, x: x.reshape(-1, x.shape[-1]).sum(0),
    shape=lambda op, x: x[-1:],
    vjp=lambda op, g, y, x: [apply("zeros", x) + g],
    instruction="column_sum",
)


def _window(whole: Tensor, start: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    return whole[tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))]


def _pad(op: Op, x: Tensor) -> Tensor:
    whole = x.new_zeros(op.shape)
    _window(whole, op.start, x.shape).copy_(x)
    return whole


OPS["window"] = Definition(
    operands=1,
    reference=lambda op, whole: _window(whole, op.start, op.shape),
    shape=lambda op, whole: op.shape,
    vjp=lambda op, g, y, whole: [apply("pad", g, start=op.start, shape=whole.shape)],
    instruction="address",
)

OPS["pad"] = Definition(
    operands=1,
    reference=_pad,
    shape=lambda op, x: op.shape,
    vjp=lambda op, g, y, x: [apply("window", g, start=op.start, shape=x.shape)],
    instruction="address",
)

OPS["row_mean"] = Definition(
    operands=1,
    reference=lambda op, x: x.mean(-1, keepdim=True).expand_as(x),
    vjp=lambda op, g, y, x: [apply("row_mean", g)],
    instruction="",
)


def _standardised(op: Op, x: Tensor, h: Tensor) -> Tensor:
    """``h`` is centred like ``x``, and scaled by the same factor."""
    x, h = (one - one.mean(-1, keepdim=True) if op.centred else one for one in (x, h))
    return h * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.number)


def _standardise_vjp(op: Op, h: Tensor, x: Tensor) -> Tensor:
    y = _standardised(op, x, x)
    return _standardised(op, x, h - y * (h * y).mean(-1, keepdim=True))


def _standardise_vjp_vjp(op: Op, g: Value, y: Value, h: Value, x: Value) -> list[Value]:
    """The op is linear in ``h``, with a symmetric matrix."""
    of_g, centred = Value.of(op, g, x), x - apply("row_mean", x) if op.centred else x
    factor = apply("rsqrt", apply("row_mean", centred * centred), number=op.number)
    unit = centred * factor
    along = unit * apply("row_mean", g * y) + y * apply("row_mean", g * unit)
    return [of_g, (along + of_g * apply("row_mean", h * unit)) * factor * -1]


OPS["standardise"] = Definition(
    operands=1,
    reference=lambda op, x: _standardised(op, x, x),
    vjp=lambda op, g, y, x: [Value.of(replace(op, kind="standardise_vjp"), g, x)],
    instruction="standardise",
)

OPS["standardise_vjp"] = Definition(
    operands=2, reference=_standardise_vjp, vjp=_standardise_vjp_vjp, instruction="standardise_back"
)
