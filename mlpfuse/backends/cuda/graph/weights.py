"""The packed parameters: a plain copy of each, and for each kernel its vectors and its matmuls' weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlpfuse.backends.cuda.graph.formats import SLICE, Format, Unsupported
from mlpfuse.backends.cuda.graph.sweeps import Schedule
from mlpfuse.backends.cuda.graph.values import Value, Window
from mlpfuse.backends.cuda.source import LINE_BYTES, Build, Piece

#: A warpgroup may run ahead of the others by the stages that are not being filled.
FEWEST_STAGES, GOOD_STAGES, MOST_STAGES = 3, 5, 8
_PIECE_PLANES = 2
_THREADS, _COPIED = 128, 256  # Of a block of the pack kernel, and the values that a warp copies.


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    wide: bool  # In fp32.
    member_stride: int = 0


@dataclass(frozen=True)
class Source:
    """Where an (out, in) matrix lies within a parameter."""

    param: int
    offset: int
    outs: int
    ins: int
    out_stride: int
    in_stride: int
    wide: bool
    member_stride: int

    @classmethod
    def of(cls, window: Window, number: int, param: Parameter) -> Source:
        offset = sum(start * stride for start, stride in zip(window.start, param.strides, strict=True))
        shape, strides = (1, *window.shape)[-2:], (0, *param.strides)[-2:]
        (outs, out_stride), (ins, in_stride) = [*zip(shape, strides, strict=True)][
            :: -1 if window.turned else 1
        ]
        return cls(number, offset, outs, ins, out_stride, in_stride, param.wide, param.member_stride)


@dataclass(frozen=True)
class Copy:
    first_warp: int
    source: int
    line: int
    size: int


@dataclass(frozen=True)
class Matrix:
    """The weights of all terms of a matmul. Each column has one scale for them all."""

    first_warp: int
    source: int
    terms: int
    columns: int
    depth: int
    line: int
    scales: int
    floors: int
    planes: int


@dataclass(frozen=True)
class Term:
    """What the row kernel knows of one term of a matmul. ``line`` and ``scales`` are in shared memory."""

    line: int
    before: int  # The depth of the terms before it.
    depth: int
    columns: int
    scales: int
    floors: int
    plain: int  # From here on, its window in the plain copy.
    outs: int
    ins: int
    out_stride: int
    in_stride: int


class Packed:
    """Lines are handed out in order. The plain copies come first."""

    def __init__(self, format: Format, params: Mapping[int, Parameter]) -> None:
        self.format, self.params, self.lines = format, params, 0
        self._sources, self._copies, self._matrices = list[Source](), list[Copy](), list[Matrix]()
        #: Where each parameter's plain copy starts, counted in values.
        self.plain = {
            at: 4 * self.copy(Window(at, one.shape, (0,) * len(one.shape)), math.prod(one.shape))
            for at, one in params.items()
        }

    def take(self, lines: int) -> int:
        self.lines += lines
        return self.lines - lines

    def _source(self, window: Window) -> int:
        self._sources.append(
            Source.of(window, [*self.params].index(window.tensor), self.params[window.tensor])
        )
        return len(self._sources) - 1

    def copy(self, window: Window, size: int) -> int:
        """Its values in fp32, padded with zeros. Gives their first line."""
        self._copies.append(Copy(0, self._source(window), self.take(-(-size // 4)), size))
        return self._copies[-1].line

    def matrix(
        self, windows: tuple[Window, ...], sides: tuple[int, int], scales: int, floors: int, planes: int
    ) -> int:
        source, *_ = map(self._source, windows)
        line = self.take(math.prod(sides) // 8 * planes)
        self._matrices.append(Matrix(0, source, len(windows), *sides, line, scales, floors, planes))
        return line

    def in_plain_copy(self, window: Window) -> Source:
        shape = self.params[window.tensor].shape
        source = Source.of(window, 0, Parameter(shape, (shape[1], 1), True))
        return replace(source, offset=source.offset + self.plain[window.tensor])

    def build(self) -> tuple[Build, int]:
        """The kernel, and its blocks."""
        warps, matrices, copies = 0, [], []
        for matrix in self._matrices:
            matrices.append(replace(matrix, first_warp=warps))
            warps += matrix.columns
        constants = {"COLUMN_WARPS": warps, "COPIED": _COPIED, "PARAMETER_COUNT": max(1, len(self.params))}
        for copy in self._copies:
            copies.append(replace(copy, first_warp=warps))
            warps += -(-copy.size // _COPIED)
        tables = {
            "SOURCES": tuple(self._sources) or (Source(0, 0, 0, 0, 0, 0, False, 0),),
            "MATRICES": tuple(matrices) or (Matrix(*[0] * 9),),
            "COPIES": tuple(copies) or (Copy(*[0] * 4),),
        }
        return Build.of("graph_pack", self.format.constants | constants | tables, _THREADS), -(
            -32 * warps // _THREADS
        )


class Section:
    """One row kernel's part of the packed parameters. It starts with what stays in shared memory."""

    def __init__(self, packed: Packed, schedule: Schedule, shared_bytes: int) -> None:
        self._packed, self._format, format = packed, schedule.format, schedule.format
        values = [value for value in schedule.values if value not in schedule.given]
        self._matmuls = [sweep.matmul for sweep in schedule.sweeps if sweep.matmul]
        sides = {one.windows: self._sides(one) for one in self._matmuls}
        self._first_floor = packed.lines
        floors = {key: packed.take(columns // 2 * format.scaled) for key, (columns, _) in sides.items()}
        self._first = first = packed.lines
        vectors = [one.windows[0] if one.kind == "vector" else one.bias for one in values]
        #: The line of each vector in shared memory.
        self.vectors = {
            one: packed.copy(one, format.padded(math.prod(one.shape))) - first
            for one in dict.fromkeys(vectors)
            if one
        }
        scales = {key: packed.take(columns // 4 * format.scaled) for key, (columns, _) in sides.items()}
        packed.take(-(packed.lines - first) % 8)  # Cores then lie within one row of banks.
        room = shared_bytes // LINE_BYTES - (packed.lines - first) - MOST_STAGES
        sizes = {key: math.prod(both) // 8 * format.planes for key, both in sides.items()}
        resident, self._stage_lines, self._stages = self._fit(sizes, room)
        self._ring = packed.lines - first + sum(map(sizes.__getitem__, resident))
        self._lines = {
            key: packed.matrix(key, sides[key], scales[key], floors[key], format.planes)
            for key in dict.fromkeys([*resident, *sides])
        }
        self._terms: dict[tuple[tuple[Window, ...], int], Term] = {}
        for key, (columns, depth) in sides.items():
            before = 0
            for at, source in enumerate(map(packed.in_plain_copy, key)):
                place = self._lines[key] - first, before, depth, columns, scales[key] - first, floors[key]
                window = source.offset, source.outs, source.ins, source.out_stride, source.in_stride
                self._terms[key, at] = Term(*place, *window)
                before += format.padded(source.ins)

    def _sides(self, matmul: Value) -> tuple[int, int]:
        return self._format.padded(matmul.width), sum(self._format.padded(one.width) for one in matmul.args)

    def _pieces(self, matmul: Value) -> Iterator[int]:
        """The lines of each, in the order in which they lie and are used."""
        format, planes = self._format, min(self._format.planes, _PIECE_PLANES)
        for block in format.parts(matmul.width, format.block):
            for operand in matmul.args:
                for one in format.parts(operand.width, SLICE):
                    yield from [block.columns * one.columns // 8 * planes] * (format.planes // planes)

    def _fit(
        self, sizes: dict[tuple[Window, ...], int], room: int
    ) -> tuple[list[tuple[Window, ...]], int, int]:
        """The weights that stay in shared memory, the smallest first, and the ring's lines and stages."""
        resident = sorted(sizes, key=sizes.__getitem__)
        if sum(sizes.values()) <= room:
            return resident, 0, 1
        stage_lines = max((lines for one in self._matmuls for lines in self._pieces(one)), default=1)
        while resident and sum(map(sizes.__getitem__, resident)) > room - GOOD_STAGES * stage_lines:
            resident.pop()
        stages = (room - sum(map(sizes.__getitem__, resident))) // stage_lines
        if stages < FEWEST_STAGES:
            raise Unsupported("too wide: its vectors do not fit in shared memory")
        return resident, stage_lines, min(stages, MOST_STAGES)

    def plain(self, window: Window) -> int:
        """Where it starts in the plain copy, counted in values."""
        return self._packed.in_plain_copy(window).offset

    def term(self, matmul: Value, at: int) -> int:
        """Its place in the kernel's table."""
        return [*self._terms].index((matmul.windows, at))

    @property
    def shared_bytes(self) -> int:
        return (self._ring + self._stages * (self._stage_lines + 1)) * LINE_BYTES

    @property
    def constants(self) -> dict[str, object]:
        pieces = []
        for matmul in self._matmuls:
            line = self._lines[matmul.windows]
            for lines in self._pieces(matmul) if line - self._first >= self._ring else ():
                pieces.append(Piece(line, lines))
                line += lines
        return {
            "TERMS": tuple(self._terms.values()) or (Term(*[0] * 11),),
            "FIRST_LINE": self._first,
            "FIRST_FLOOR": self._first_floor,
            "FLOOR_LINES": self._first - self._first_floor,
            "STREAMS": bool(pieces),
            "PIECES": tuple(pieces) or (Piece(0, 0),),
            "RING": self._ring,
            "STAGES": self._stages,
            "STAGE_LINES": self._stage_lines,
            "SIGNALS": self._ring + self._stages * self._stage_lines,
        }
