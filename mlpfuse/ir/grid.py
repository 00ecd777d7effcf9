"""A grid's table, and its lookup in torch ops.

The lookup and all its derivatives are the gradients of one sum over the rows, the levels and the partial
derivatives of some order by the coordinates::

    coefficients[row, partial] * features[row, level] @ (that partial of the interpolated table at x[row])

The sum is linear in each of its three factors. Its gradient by ``x`` takes the next order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from mlpfuse import private

WORD = 2**32  # tinycudann's indices wrap here.
#: The places of the factors.
ENTRIES, FEATURES, COEFFICIENTS = range(3)

#: How often each coordinate is differentiated by.
Partial = tuple[int, ...]


class Level(NamedTuple):
    scale: float
    start: int  # Its first entry in the table.
    size: int
    hashed: bool
    factors: tuple[int, ...]  # Of a vertex's coordinates: primes, or strides.


@dataclass(frozen=True)
class Table:
    levels: tuple[Level, ...]
    features: int  # Of an entry.
    degree: int  # Of the interpolation: 0, 1, or 3 for a smoothstep.

    def __hash__(self) -> int:
        """Each launch looks its kernel up by this."""
        return hash((self.levels[-1], self.features))

    @property
    def dimensions(self) -> int:
        return len(self.levels[0].factors)

    @property
    def width(self) -> int:
        return len(self.levels) * self.features

    @property
    def entries(self) -> int:
        return self.levels[-1].start + self.levels[-1].size

    @property
    def size(self) -> int:
        return self.entries * self.features

    @property
    def copies(self) -> int:
        """Of its gradient, which kernels add to in turn. One running sum in a small table loses digits."""
        return 16 if self.size <= 2**16 else 1


@functools.cache
def partials(dimensions: int, degree: int, order: int) -> tuple[Partial, ...]:
    """Those that are not zero everywhere, or one that is."""
    found = (one for one in product(range(degree, -1, -1), repeat=dimensions) if sum(one) == order)
    return tuple(found) or ((order, *[0] * (dimensions - 1)),)


class _Cells:
    """Those that hold the points, on each level."""

    def __init__(self, table: Table, x: Tensor) -> None:
        traced = torch.compiler.is_compiling() or private.interception()
        scales, starts, sizes, hashed, factors = (_columns if traced else _kept_columns)(
            table.levels, x.device
        )
        # Rounded once, as by a fused multiply-add. On a fine level one rounding is much of a cell.
        position = (x[..., None, :].double() * scales + 0.5).to(x.dtype)
        low = position.detach().floor()
        cell = low.nan_to_num().clamp(-WORD // 2, WORD // 2).long().clamp(max=WORD // 2 - 1)
        sides = torch.arange(1 + bool(table.degree), device=x.device)
        terms = (cell[..., None] + sides) * factors[..., None]
        index = _over_corners(terms, torch.add)
        if any(level.hashed for level in table.levels):
            index = torch.where(hashed, _over_corners(terms, torch.bitwise_xor), index)
        self.index = index % WORD % sizes + starts
        self._table, self._within, self._scales = table, position - low, scales

    def entries(self, params: Tensor) -> Tensor:
        found = params.reshape(-1, self._table.features).index_select(0, self.index.flatten())
        return found.view(*self.index.shape, self._table.features)

    def summed(self, terms: Tensor) -> Tensor:
        """For each entry, the sum of the terms of those corners that name it."""
        zeros = self._within.new_zeros(self._table.entries, self._table.features)
        return zeros.index_add(0, self.index.flatten(), terms.reshape(-1, self._table.features))

    def weights(self, partial: Partial | None = None) -> Tensor:
        """Of the corners."""
        shares = self._shares(self._within, 0)
        if partial:
            pairs = zip(self._within.unbind(-1), partial, strict=True)
            shares = torch.stack([self._shares(within, count) for within, count in pairs], -2)
        weights = _over_corners(shares, torch.mul)
        return weights * (self._scales ** sum(partial)).to(weights.dtype) if partial else weights

    def _shares(self, t: Tensor, count: int) -> Tensor:
        """Of a cell's two sides, differentiated so often. Constants keep ``t``, so no gradient is absent."""
        degree = self._table.degree
        if count > degree or not degree:
            return (0 * t + (count == 0))[..., None].expand(*t.shape, 1 + bool(degree))
        forms = (_LINEAR if degree == 1 else _SMOOTHSTEP)[count](t)
        return torch.stack([-forms if count else 1 - forms, forms], -1)


_LINEAR: Sequence[Callable[[Tensor], Tensor]] = (lambda t: t, lambda t: 0 * t + 1)
_SMOOTHSTEP: Sequence[Callable[[Tensor], Tensor]] = (
    lambda t: t * t * (3 - 2 * t),
    lambda t: 6 * t * (1 - t),
    lambda t: 6 - 12 * t,
    lambda t: 0 * t - 12,
)


def interpolate(table: Table, x: Tensor, params: Tensor, partial: Partial | None = None) -> Tensor:
    cells = _Cells(table, x)
    return (cells.weights(partial)[..., None] * cells.entries(params)).sum(-2).flatten(-2)


def spread(table: Table, x: Tensor, features: Tensor, partial: Partial) -> Tensor:
    """The transpose of that, as a matrix of entries."""
    cells = _Cells(table, x)
    return cells.summed(cells.weights(partial)[..., None] * features.unflatten(-1, (-1, 1, table.features)))


def gradient(table: Table, order: int, by: int, x: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
    """Of the sum, by the factor that is None. At order 0 the coefficients are None too, and stand for 1."""
    cells, (params, features, coefficients) = _Cells(table, x), factors
    weights = torch.stack([*map(cells.weights, partials(table.dimensions, table.degree, order))], -1)
    terms = weights if coefficients is None else weights * coefficients[:, None, None]
    terms = terms[..., None, :] if by == COEFFICIENTS else terms.sum(-1)[..., None, None]
    if params is not None:  # Of the rows, the levels, the corners, the features and the partials.
        terms = terms * cells.entries(params)[..., None]
    if features is not None:
        terms = terms * features.reshape(-1, len(table.levels), 1, table.features, 1)
    if by != ENTRIES:
        return terms.sum((1, 2, 3)) if by == COEFFICIENTS else terms.sum(2).reshape(-1, table.width)
    return cells.summed(terms).reshape(-1)


def _columns(levels: tuple[Level, ...], device: torch.device) -> list[Tensor]:
    """Each field, with a row for each level."""
    dtypes = torch.float64, torch.int64, torch.int64, torch.bool, torch.int64
    fields = zip(zip(*levels, strict=True), dtypes, strict=True)
    return [
        torch.tensor(values, dtype=dtype, device=device).view(len(levels), -1) for values, dtype in fields
    ]


@functools.cache
def _kept_columns(levels: tuple[Level, ...], device: torch.device) -> list[Tensor]:
    """A copy from the host at each call would wait for the GPU, and could not be in a CUDA graph."""
    with torch.inference_mode(False):
        return _columns(levels, device)


def _over_corners(sides: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From a value for each side of each axis, one for each corner of the cell."""
    corners, *others = sides.unbind(-2)
    for axis in others:
        corners = combine(axis[..., :, None], corners[..., None, :]).flatten(-2)
    return corners
