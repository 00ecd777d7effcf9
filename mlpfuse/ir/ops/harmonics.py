"""The real spherical harmonics of ``2 x - 1``, up to the degree in the op's number."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, Op, Shape, apply
from mlpfuse.ir.ops.encodings import by_coordinates
from mlpfuse.ir.ops.periodic import ON_UNIT_CUBE

MAX_DEGREE = 8


def _norm(n: int, m: int) -> float:
    square = (2 * n + 1) / (2 * math.pi) * math.factorial(n - m) / math.factorial(n + m)
    return math.sqrt(square if m else square / 2)


def harmonics(x: Tensor, degree: int) -> Tensor:
    """By Sloan's recurrences, which also fix their values off the sphere."""
    a, b, z = (2 * x - 1).unbind(-1)
    found: dict[int, Tensor] = {}
    cosine, sine = 1 + 0 * z, 0 * z  # The parts of (a + ib)^m.
    for m in range(degree):
        before: Tensor | float = 0.0
        legendre: Tensor | float = (-1) ** m * math.prod(range(1, 2 * m, 2))
        for n in range(m, degree):
            radial = _norm(n, m) * legendre
            found[n * n + n - m] = radial * sine
            found[n * n + n + m] = radial * cosine
            before, legendre = legendre, ((2 * n + 1) * z * legendre - (n + m) * before) / (n + 1 - m)
        cosine, sine = a * cosine - b * sine, a * sine + b * cosine
    return torch.stack([found[at] for at in range(degree**2)], -1)


class Polynomial(NamedTuple):
    """One in z, times the real or the imaginary part of (a + ib)^power."""

    coefficients: list[float]  # From the constant up.
    power: int
    imaginary: bool


def polynomials(op: Op) -> list[Polynomial]:
    """For each column, its partial derivative."""
    degree, (by_a, by_b, by_z), found = int(op.number), op.partial, []
    for column in range(degree**2):
        n = math.isqrt(column)
        signed = column - n * n - n
        m, coefficients = abs(signed), [0.0] * degree
        quarters = (by_b - (signed < 0)) % 4  # It is the real part of i^quarters (a + ib)^power.
        size = _norm(n, m) * math.perm(m, by_a + by_b) * 2.0 ** (sum(op.partial) - n)
        size *= (-1) ** (m + (quarters in (1, 2)))
        for k in range((n - m - by_z) // 2 + 1):  # Legendre's polynomial, differentiated m + by_z times.
            term = math.comb(n, k) * math.comb(2 * n - 2 * k, n) * math.perm(n - 2 * k, m + by_z)
            coefficients[n - 2 * k - m - by_z] = (-1) ** k * size * term
        found.append(Polynomial(coefficients, max(0, m - by_a - by_b), quarters % 2 == 1))
    return found


def _partials(op: Op, x: Tensor) -> Tensor:
    (a, b, z), columns = (2 * x - 1).unbind(-1), []
    for coefficients, power, imaginary in polynomials(op):
        turn = torch.complex(a, b) ** power
        columns.append(
            sum(c * z**n for n, c in enumerate(coefficients)) * (turn.imag if imaginary else turn.real)
        )
    return torch.stack(columns, -1)


def _shape(op: Op, x: Shape) -> Shape:
    return ROWS, int(op.number) ** 2


def _flaw(op: Op, x: Shape) -> str | None:
    fits = x[-1] == 3 and op.number in range(1, MAX_DEGREE + 1)
    return None if fits else f"needs three features, and a degree up to {MAX_DEGREE}"


OPS["harmonics"] = Definition(
    operands=1,
    reference=lambda op, x: harmonics(x, int(op.number)),
    shape=_shape,
    flaw=_flaw,
    in_blocks=ON_UNIT_CUBE,
    decomposition=lambda op, x: apply("harmonic_partials", x, number=op.number, partial=(0, 0, 0)),
)

OPS["harmonic_partials"] = Definition(
    operands=1,
    reference=_partials,
    shape=_shape,
    vjp=lambda op, g, y, x: [by_coordinates(op, g, x)],
    instruction="",
)
