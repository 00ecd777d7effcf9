"""Running one pass: cutting its rows into pieces, allocating its buffers and launching its kernels."""

from __future__ import annotations

import functools
import math
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlpfuse.backends.buffers import Matrices
from mlpfuse.backends.cuda.graph import indexing
from mlpfuse.backends.cuda.graph.formats import WARP_ROWS
from mlpfuse.backends.cuda.graph.plans import Pass
from mlpfuse.backends.cuda.source import LINE_BYTES, TILE, WARPGROUP_THREADS
from mlpfuse.backends.device import gpu_of
from mlpfuse.ir.ops import ROWS
from mlpfuse.ir.reference import DTYPES
from mlpfuse.private import allocator
from mlpfuse.schedule.tiling import round_up

#: Where a runner is crowded, these first rows take the careful way as well.
_CAREFUL_ROWS = 24

_address = Tensor.data_ptr


class _Piece(NamedTuple):
    """Some rows of one member of an ensemble, or all those of several. Any other graph is one member."""

    members: int
    first: int
    rows: int  # Of each member, as are the blocks.
    blocks: int
    packed: int  # The bytes into the packed parameters, and into the workspace for the partial sums.
    partial: int
    offsets: list[tuple[int, int]]  # Of each tensor: its buffer, and the bytes into that.


class _Sizes(NamedTuple):
    """The workspace holds the row kernels' scratch, then the partial sums, and then what passes."""

    pieces: list[_Piece]
    shares: int
    partial: int  # The first byte of the partial sums,
    passing: int  # and of what passes.
    total: int


class Launcher:
    def __init__(
        self, planned: Pass, kernels: dict[str, Any], device: torch.device, members: int, member_lines: int
    ) -> None:
        self._members, self._member_lines = members or 1, member_lines
        self._stage = stage = planned.stage
        self.reads, self._empty, self.crowded = planned.reads, allocator(device), False
        self._multiprocessors = gpu_of(device).sm_count
        self._like = Matrices(device).like
        self._rows, *self._later = [kernels[f"rows {at}"] for at in range(len(stage.kernels))] or [None]
        self._sums, self._reduce = kernels.get("sums"), kernels.get("reduce")
        self._room = planned.room
        self._jobs = stage.sums.job_count if stage.sums else 0
        outputs = planned.outputs
        self._by_row = [
            (shape[-1], DTYPES[dtype]) for shape, dtype, _, table in outputs if ROWS in shape and not table
        ]
        self._summed = [
            (*_stacked(shape, strides, members), DTYPES[dtype])
            for shape, dtype, strides, _ in outputs
            if strides
        ]
        self._picks, self._check = planned.picks, kernels.get("indices")
        tables = zip(planned.tables, (one for one in outputs if one.is_table), strict=True)
        self._tables = [(table, one.shape[-1], DTYPES[one.dtype]) for table, one in tables]
        self.is_indexed = bool(self._tables or self._picks)
        covered = stage.sums.covered if stage.sums else [False] * len(self._summed)
        self._uncovered = [at for at, whole in enumerate(covered) if not whole]
        order = sorted(range(len(outputs)), key=lambda at: (outputs[at].is_table, bool(outputs[at].strides)))
        self._order = None if order == sorted(order) else [order.index(at) for at in range(len(order))]
        self._sizes = functools.lru_cache(64)(self._sizes_for)

    def _piece(self, rows: int, one_tile_each: int, room: float) -> tuple[int, int]:
        """The members of equal pieces that fit so many bytes, and how many of its ``rows`` each has there.

        They are of whole waves if the room holds any, but of a tile for each multiprocessor at least.
        """
        stage, members = self._stage, self._members
        most = int(room / stage.passing_bytes) if stage.passing_bytes else members * rows
        if whole := max(most, one_tile_each) // rows:
            return -(-members // -(-members // whole)), rows
        wave = one_tile_each * max(one.warpgroups for one in stage.kernels)
        unit = wave if most >= wave else TILE
        units, most = -(-rows // unit), max(most, one_tile_each) // unit
        return 1, min(rows, -(-units // -(-units // most)) * unit)

    def _sizes_for(self, total: int, multiprocessors: int, spare: int) -> _Sizes:
        """The packed parameters, the scratch and the partial sums take their part of the room."""
        room = total * self._room + spare
        sizes = self._sizes_within(total, multiprocessors, room)
        room -= sizes.passing + self._members * self._member_lines * LINE_BYTES
        return self._sizes_within(total, multiprocessors, room)

    def _sizes_within(self, total: int, multiprocessors: int, room: float) -> _Sizes:
        stage, rows = self._stage, total // self._members
        group, piece = self._piece(rows, multiprocessors * TILE, room)
        multiprocessors = max(1, multiprocessors // group)
        blocks = min(multiprocessors, -(-piece // TILE))
        shares = stage.sums.shares(rows, piece, multiprocessors) if stage.sums else 0
        lines = max((one.warpgroups * one.scratch_lines for one in stage.kernels), default=0)
        partial = group * blocks * lines * WARPGROUP_THREADS * LINE_BYTES
        sums = shares * stage.sums.pitch * LINE_BYTES if stage.sums else 0
        passing, pieces = partial + self._members * sums, []
        held = group * round_up(piece, WARP_ROWS)
        for member, first in product(range(0, self._members, group), range(0, rows, piece)):
            count, row = min(piece, rows - first), member * rows + first
            offsets = [
                (at, passing + before * held)
                if at < 0
                else (at, 0 if indices else before * total + row * form.row_bytes)
                for form, at, before, indices, _ in stage.places
            ]
            sizes = min(group, self._members - member), first, count, min(blocks, -(-count // TILE))
            pieces.append(
                _Piece(*sizes, member * self._member_lines * LINE_BYTES, partial + member * sums, offsets)
            )
        return _Sizes(pieces, shares, partial, passing, passing + held * stage.passing_bytes)

    def __call__(
        self, like: Tensor, rows: int, packed: int, buffers: list[int], given: indexing.Given, spare: int = 0
    ) -> list[Tensor]:
        """``buffers`` are the addresses of the tensors that it reads and of the saved ones.

        It may fill ``spare`` bytes beyond its own room.
        """
        empty, crowded, lines = self._empty, self.crowded, self._member_lines
        outputs = [self._like(like, rows, width, dtype) for width, dtype in self._by_row]
        pieces, shares, partial, _, total = self._sizes(rows, 2 if crowded else self._multiprocessors, spare)
        workspace = empty((total,), (1,), torch.uint8) if total else like
        start = _address(workspace)
        buffers += map(_address, outputs)
        if self.is_indexed:
            tables = [indexing.start(*table, given, like) for table in self._tables]
            buffers += (*map(_address, tables), *indexing.fields(self._picks, given, like, rows, self._check))
        buffers.append(start)
        for members, first, count, blocks, weights, sums, offsets in pieces:
            tensors = [buffers[at] + offset for at, offset in offsets]
            careful = _CAREFUL_ROWS if crowded and not first else 0
            if self._rows:
                fields = packed + weights, start, count, careful, lines, first
                self._rows.launch(blocks, *fields, *tensors, members=members, then=self._later)
            if self._sums:
                self._sums.launch(shares * self._jobs, start + sums, count, first, *tensors, members=members)
        summed = [empty(*form) for form in self._summed]
        for at in self._uncovered:
            summed[at].zero_()
        if self._reduce:
            totals = start + partial, shares, rows, *map(_address, summed)
            self._reduce.launch(self._stage.reduce_blocks, *totals, members=self._members)
        outputs += summed
        if self.is_indexed:
            pairs = zip(self._tables, tables, strict=True)
            outputs += (indexing.finish(table, one, dtype) for (table, _, dtype), one in pairs)
        return [*map(outputs.__getitem__, self._order)] if self._order else outputs


def _stacked(shape: tuple[int, ...], strides: tuple[int, ...], members: int) -> tuple[tuple[int, ...], ...]:
    """A parameter's shape and strides, as those of all members where there are such."""
    size = math.prod(shape)
    return ((members, *(1, *shape)[-2:]), (size, *(size, *strides)[-2:])) if members else (shape, strides)
