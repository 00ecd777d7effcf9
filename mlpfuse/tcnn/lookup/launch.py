"""Compiling, checking and launching the kernel of a lookup."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mlpfuse.backends.autograd import dense
from mlpfuse.backends.check import WrongNumbers
from mlpfuse.ir.grid import (
    COEFFICIENTS,
    ENTRIES,
    FEATURES,
    WORD,
    Partial,
    Table,
    gradient,
    partials,
)
from mlpfuse.runtime.describe import NAMES
from mlpfuse.tcnn.kernels import Kernels

if TYPE_CHECKING:
    from mlpfuse.backends.triton.launch import Build

_LANES = 128
#: A program takes levels until it has this many features, or their entries fill this share of L2.
_MOST_FEATURES, _L2_SHARE = 8, 1 / 3
_CHECKED_ROWS, _CHECKED_ENTRIES = 77, 509


@dataclass(frozen=True)
class Program:
    """What the kernel is specialised on."""

    by: str
    order: int
    partials: tuple[Partial, ...]
    dimensions: int
    degree: int
    features: int
    width: int
    group: int  # Of levels.
    sides: int
    corners: int  # Of each lane.
    rows: int
    copies: int  # Of the table's gradient, which programs add to in turn,
    pitch: int  # and the floats in each.


def build(table: Table, order: int, by: int, dtype: torch.dtype, l2_bytes: int) -> Build:
    """``dtype`` is that of the features."""
    from mlpfuse.backends.triton.launch import Build, Pointer
    from mlpfuse.tcnn.lookup.kernel import grid_kernel

    fitting = l2_bytes * _L2_SHARE / (4 * table.features * max(level.size for level in table.levels))
    most = 1 if order > 2 else max(1, min(_MOST_FEATURES // table.features, int(fitting)))
    group, sides = math.gcd(len(table.levels), 1 << most.bit_length() - 1), 1 + bool(table.degree)
    name, dimensions = ("entries", "features", "coefficients")[by], table.dimensions
    shape = dimensions, table.degree, table.features, table.width, group, sides, sides ** (dimensions - 1)
    copies = (table.copies, table.size) if by == ENTRIES and table.copies > 1 else (1, 0)
    program = Program(
        name, order, partials(dimensions, table.degree, order), *shape, _LANES // sides, *copies
    )
    return Build(grid_kernel, (*map(Pointer, ("fp32", "i32", "fp32", NAMES[dtype], "fp32")), "i64"), program)


def _fields(table: Table, device: torch.device) -> Tensor:
    """Each level's, as the kernel's words."""
    layout = f"f{3 + table.dimensions}I"
    rows = (struct.pack(layout, *level[:4], *(one % WORD for one in level.factors)) for level in table.levels)
    return torch.frombuffer(bytearray().join(rows), dtype=torch.int32).to(device, copy=True)


class Kernel:
    """It gives what ``table.gradient`` does, for one row or more."""

    def __init__(self, table: Table, order: int, by: int, dtype: torch.dtype, device: torch.device) -> None:
        from mlpfuse.backends.triton.launch import load_kernels

        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 2**25
        own = build(table, order, by, dtype, l2_bytes)
        self._kernel, self._program = load_kernels({"grid": own}, device)["grid"], own.constant
        self._order, self._by, self._dtype = order, by, dtype
        self._groups = len(table.levels) // self._program.group
        self._check(table, device)
        self._levels, self._size = _fields(table, device), table.size

    def __call__(self, x: Tensor, factors: Sequence[Tensor | None]) -> Tensor:
        rows, program = len(x), self._program
        if self._by == ENTRIES:
            shape = (program.copies, program.pitch) if program.pitch else (self._size,)
            found = x.new_zeros(shape, dtype=torch.float32)
        elif self._by == FEATURES:
            found = x.new_empty(rows, program.width, dtype=self._dtype)
        else:
            found = x.new_empty(self._groups, rows, len(program.partials), dtype=torch.float32)
        # A hook on saved tensors may have changed a dtype.
        pairs = zip(factors, (torch.float32, self._dtype, torch.float32), strict=True)
        given = (found if one is None else dense(one.to(dtype)) for one, dtype in pairs)
        tensors = [dense(x.float()), self._levels, *given]
        self._kernel.launch(-(-rows // program.rows), self._groups, *map(self._kernel.address, tensors), rows)
        if program.pitch:
            return found[:, : self._size].sum(0)
        return found.sum(0) if self._by == COEFFICIENTS else found

    def _check(self, table: Table, device: torch.device) -> None:
        """Against the torch ops, on a table of the same levels with few entries."""
        sizes = [min(level.size, _CHECKED_ENTRIES) for level in table.levels]
        places = zip(table.levels, accumulate(sizes, initial=0), sizes, strict=False)
        small = replace(
            table, levels=tuple(one._replace(start=start, size=size) for one, start, size in places)
        )
        self._levels, self._size = _fields(small, device), small.size
        generator = torch.Generator(device).manual_seed(0)
        widths = table.dimensions, table.width, len(self._program.partials)
        x, features, coefficients, entries = (
            torch.rand(shape, generator=generator, dtype=torch.float32, device=device)
            for shape in (*((_CHECKED_ROWS, width) for width in widths), (small.size,))
        )
        # Smaller features keep the derivatives of fine levels within fp16.
        coefficients /= (steepest := max(level.scale for level in table.levels) ** self._order + 1)
        factors = [entries, features.to(self._dtype), coefficients if self._order else None]
        factors[self._by] = None
        found, expected = self(x, factors), gradient(small, self._order, self._by, x, factors)
        limit = (1e-5 + torch.finfo(found.dtype).eps) * expected.double().norm()
        # Where a level's corners share an entry, its terms cancel in a derivative, and only rounding is left.
        limit += 2e-6 * (steepest if self._by == COEFFICIENTS else 1) * found.numel() ** 0.5
        if not (found.double() - expected).norm() <= limit:
            raise WrongNumbers("its results differ from those of the torch ops")


#: By the arguments of ``Kernel``.
kernels = Kernels(Kernel, "triton", "a grid", lambda table, *_: (table.dimensions, table.width))
