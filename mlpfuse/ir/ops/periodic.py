"""tinycudann's encodings of one coordinate at a time. Each coordinate gives neighbouring columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, InBlocks, Op, Shape, Value, apply
from mlpfuse.ir.ops.encodings import MAX_COORDINATES

#: With more, angles outgrow the range in which the kernels' sines are accurate.
MAX_OCTAVES = 20
MAX_BINS = 1024

#: PyTorch saves only values that it has computed from the coordinates.
ON_UNIT_CUBE = InBlocks(
    word="encoding", cost="encoding", saves=lambda op, x: (), on_channels=None, unit_cube=True, temporaries=32
)


def _counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def frequency(x: Tensor, octaves: int) -> Tensor:
    """sin(πx), cos(πx), sin(2πx) and so on."""
    angles = x[..., None] * (math.pi * 2 ** _counting(octaves, x))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def _triangles(x: Tensor, octaves: int, order: int = 0) -> Tensor:
    octave = _counting(octaves, x)
    within = (x * 2 ** (octave - 1) + octave / 4) % 1
    if order:
        return torch.where(within < 0.5, -2, 2) * 2**octave * (order == 1)
    return torch.where(within < 0.5, 1 - 4 * within, 4 * within - 3)


def triangle_wave(x: Tensor, octaves: int) -> Tensor:
    """Waves of period 2, 1, 1/2 and so on, each a quarter of a turn ahead."""
    return _triangles(x[..., None], octaves).flatten(-2)


def _shares(edges: Tensor, bins: int, order: int = 0) -> Tensor:
    """Of the kernel and its two copies, up to edges that are so many bins from its centre."""

    def share(u: Tensor) -> Tensor:
        if order:
            terms = (c * math.perm(n, order) * u ** max(0, n - order) for n, c in ((1, 15), (3, -10), (5, 3)))
            return torch.where(u.abs() <= 1, sum(terms) * (-bins) ** order / 16, 0)
        u = u.clamp(-1, 1)
        return u * (15 + u * u * (3 * u * u - 10)) / 16

    first, second, third = (share(edges + shift) for shift in (-bins, 0, bins))
    return first + second + third


def one_blob(x: Tensor, bins: int) -> Tensor:
    """The shares in each bin of a quartic kernel around the coordinate, which wraps at 0 and 1."""
    return _shares(_counting(bins + 1, x) - x[..., None] * bins, bins).diff().flatten(-2)


def _blobs(x: Tensor, bins: int, order: int) -> Tensor:
    edges = _counting(bins, x) - x * bins
    return _shares(edges + 1, bins, order) - _shares(edges, bins, order)


def _encoding(
    reference: Callable[[Tensor, int], Tensor], most: int, each: int, by_column: Callable[[Value, int], Value]
) -> Definition:
    """The op's number counts its octaves or bins, with ``each`` columns for one."""

    def flaw(op: Op, x: Shape) -> str | None:
        if op.number not in range(1, most + 1):
            return f"needs 1 to {most} octaves or bins"
        return f"encodes more than {MAX_COORDINATES} features" if x[-1] > MAX_COORDINATES else None

    def decomposition(op: Op, x: Value) -> Value:
        picks = tuple(at for at in range(x.shape[-1]) for _ in range(each * int(op.number)))
        return by_column(apply("repeat", x, width=len(picks), picks=picks), int(op.number))

    return Definition(
        operands=1,
        reference=lambda op, x: reference(x, int(op.number)),
        shape=lambda op, x: (ROWS, x[-1] * each * int(op.number)),
        flaw=flaw,
        in_blocks=ON_UNIT_CUBE,
        decomposition=decomposition,
    )


def _sines(x: Value, octaves: int) -> Value:
    waves = tuple((name, math.pi * 2**octave) for octave in range(octaves) for name in ("sin", "cos"))
    return apply("waves", x, waves=waves * (x.shape[-1] // len(waves)))


OPS["frequency"] = _encoding(frequency, MAX_OCTAVES, 2, _sines)
OPS["triangle_wave"] = _encoding(triangle_wave, 64, 1, lambda x, count: apply("triangles", x, width=count))
OPS["one_blob"] = _encoding(one_blob, MAX_BINS, 1, lambda x, count: apply("blobs", x, width=count))


def _by_column(form: Callable[[Tensor, int, int], Tensor]) -> Definition:
    """Column c is the derivative of order ``number`` of octave or bin c % width."""
    return Definition(
        operands=1,
        reference=lambda op, x: form(x.unflatten(-1, (-1, op.width)), op.width, int(op.number)).flatten(-2),
        vjp=lambda op, g, y, x: [g * Value.of(replace(op, number=op.number + 1), x)],
        instruction="",
    )


OPS["triangles"], OPS["blobs"] = _by_column(_triangles), _by_column(_blobs)
