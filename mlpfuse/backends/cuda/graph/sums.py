"""Cutting gradients into jobs for graph_sums.cu, and into the patches that graph_reduce.cu adds up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import combinations, product
from typing import NamedTuple

from mlpfuse.backends.buffers import MOST_ROWS_SUMMED
from mlpfuse.backends.cuda.graph.formats import WARP_ROWS, Form, Format, Unsupported
from mlpfuse.backends.cuda.graph.values import Term, Value
from mlpfuse.backends.cuda.source import LINE_BYTES, TILE, WARPGROUP_THREADS, Build
from mlpfuse.schedule.tiling import round_up

#: The bf16 parts of an operand. A matmul takes the products of those whose ranks add up to less than this.
_PARTS = {"fp32": 3, "tf32": 2}
_THREADS = 2 * WARPGROUP_THREADS
_WARPS = WARPGROUP_THREADS // 32
#: Jobs differ in length, which several blocks for each multiprocessor even out. Each must repay its start.
_WAVES, _GOOD_STEPS = (4, 2, 1), 24
_MOST_JOBS = 640  # Their tables must fit in constant memory.

#: A term, and the number of its gradient.
Part = tuple[int, Term]


class Gradient(NamedTuple):
    shape: tuple[int, ...]
    wide: bool  # In fp32.
    terms: tuple[Term, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Kind:
    """What a job's code is specialised on."""

    tall_bits: int
    tall_pitch: int
    tall_run: int
    tall_summed: bool
    flat_bits: int
    flat_pitch: int
    flat_run: int
    flat_summed: bool
    columns: int  # Of the flat side. With none, only the tall side's columns are summed.
    shares: bool  # Both warpgroups work on the same rows.
    sums_columns: bool


@dataclass(frozen=True)
class Job:
    kind: int
    tall: int
    flat: int
    tall_first: int
    flat_first: int
    #: Each warpgroup's lines in a share's partial sums, or -1.
    first_weight: int
    second_weight: int
    first_vector: int
    second_vector: int


@dataclass(frozen=True)
class Patch:
    """A warpgroup's part of a gradient. A share's partial sums hold several copies of it in a row."""

    grad: int
    offset: int
    tall_stride: int
    flat_stride: int
    talls: int
    flats: int
    lines: int
    is_vector: bool
    wide: bool
    size: int  # Of the gradient.
    is_mean: bool
    is_marked: bool
    line: int = 0
    copies: int = 0
    split: int = 0  # The threads that share the copies of a line.


class Sums:
    """``homes`` says which of the kernel's tensors holds each value that is summed."""

    def __init__(
        self, format: Format, gradients: Sequence[Gradient], forms: Sequence[Form], homes: Mapping[Value, int]
    ) -> None:
        self._format, self._gradients, self._forms, self._homes = format, gradients, forms, homes
        self._parts = _PARTS.get(format.precision, 1)
        self._jobs, self._copies = list[tuple[Job, list[tuple[Patch, int] | None]]](), Counter[Patch]()
        terms = [(at, term) for at, gradient in enumerate(gradients) for term in gradient.terms]
        vectors = [(at, term) for at, term in terms if not term.in_]
        tasks: list[tuple[Part | None, Part | None]] = []
        for at, term in terms:
            if term.in_:  # The sums of a tall side's columns come with it.
                rider = next(
                    (one for one in vectors if one[1].out is term.out and not _is_turned(term)), None
                )
                vectors = [one for one in vectors if one is not rider]
                tasks.append(((at, term), rider))
        tasks += ((None, vector) for vector in vectors)
        kinds = [self._kind(*task) for task in tasks]
        self._kinds = [*dict.fromkeys(kinds)]
        for task, kind in zip(tasks, kinds, strict=True):
            self._add(*task, kind)
        if len(self._jobs) > _MOST_JOBS:
            raise Unsupported("too large: the CUDA kernels sum the gradients of about ten million weights")
        #: For each gradient, whether all of it is written.
        self.covered = [*map(_is_covered, gradients)]
        self.job_count = len(self._jobs)
        self.pitch = sum(patch.lines * copies for patch, copies in self._copies.items())

    def _kind(self, weight: Part | None, vector: Part | None) -> Kind:
        tall, flat = _sides(weight, vector)
        shares = max(tall.width, flat.width) > TILE
        tall_form, flat_form = (self._forms[self._homes[one]] for one in (tall, flat))
        # Each warpgroup loads half of the flat side, in whole runs.
        tiles, unit = -(-flat.width // self._format.block), 4 * flat_form.run * (1 + shares)
        columns = round_up(-(-flat.width // tiles), unit) if weight else 0
        return Kind(*astuple(tall_form), *astuple(flat_form), columns, shares, bool(vector))  # type: ignore[call-arg]

    def _add(self, weight: Part | None, vector: Part | None, kind: Kind) -> None:
        tall, flat = _sides(weight, vector)
        tall_firsts = range(0, tall.width, TILE * (1 + kind.shares))
        flat_firsts = range(0, flat.width, kind.columns) if weight else range(1)
        common = self._kinds.index(kind), self._homes[tall], self._homes[flat]
        for tall_first, flat_first in product(tall_firsts, flat_firsts):
            firsts = tall_first, tall_first + TILE * kind.shares
            places = [self._place(weight, first, flat_first, kind.columns) for first in firsts]
            places += [self._place(None if flat_first else vector, first) for first in firsts]
            self._jobs.append((Job(*common, tall_first, flat_first, *[-1] * 4), places))

    def _place(
        self, part: Part | None, tall: int, flat: int = 0, columns: int = 0
    ) -> tuple[Patch, int] | None:
        """The patch that a warpgroup leaves, and which copy of it."""
        if not part:
            return None
        at, term = part
        shape, wide, _, strides = self._gradients[at]
        widths, strides = (term.out.width, term.in_.width if term.in_ else 1), (*strides, 1)[:2]
        offset = sum(start * stride for start, stride in zip(term.start, strides, strict=True))
        sides = [*zip(widths, strides, strict=True)]
        (talls, tall_stride), (flats, flat_stride) = sides[::-1] if _is_turned(term) else sides
        if tall >= talls:
            return None
        offset += tall * tall_stride + flat * flat_stride
        lines = TILE * max(columns, 1) // 4
        patch = Patch(
            at,
            offset,
            tall_stride,
            flat_stride,
            talls - tall,
            flats - flat,
            lines,
            not columns,
            wide,
            math.prod(shape),
            term.is_mean,
            term.is_marked,
        )
        copy = self._copies[patch]
        self._copies[patch] += 1 if columns else _WARPS
        return patch, copy

    def builds(self) -> tuple[Build, Build, int]:
        """The two kernels, and the blocks of the second."""
        lines, patches, format = dict[Patch, int](), list[Patch](), self._format
        # Few jobs of one member have many shares each. A vector has a copy for each warp, and few lines.
        splits = (4, 16) if len(self._jobs) > 16 or format.stacked else (16, 64)
        for patch, copies in self._copies.items():
            lines[patch] = patches[-1].line + patches[-1].lines * patches[-1].copies if patches else 0
            patches.append(replace(patch, line=lines[patch], copies=copies, split=splits[patch.is_vector]))
        jobs = tuple(
            Job(*astuple(job)[:-4], *(lines[one[0]] + one[0].lines * one[1] if one else -1 for one in places))
            for job, places in self._jobs
        )
        common = {"BFLOAT": format.precision != "fp16", "RUN": format.run, "PITCH": self.pitch}
        common["STACKED"] = format.stacked
        tables = {"KINDS": tuple(self._kinds), "JOBS": jobs, "TENSOR_COUNT": len(self._forms)}
        # Two buffers of each part. Warpgroups that do not share a job's rows each have their own.
        staged = max(2 * TILE + kind.columns * (2 - kind.shares) for kind in self._kinds)
        shared = 2 * self._parts * 8 * staged * LINE_BYTES
        summing = Build.of("graph_sums", common | tables | {"PARTS": self._parts}, _THREADS, shared)
        blocks = -(-max(patch.lines * patch.split for patch in patches) // _THREADS)
        tables = {"PATCHES": tuple(patches), "GRADIENT_COUNT": len(self._gradients), "PATCH_BLOCKS": blocks}
        reducing = Build.of("graph_reduce", common | tables, _THREADS, _THREADS * LINE_BYTES)
        return summing, reducing, blocks * len(patches)

    def shares(self, rows: int, piece: int, multiprocessors: int) -> int:
        """Among how many blocks each job's rows are shared."""
        # A job on the warps' sums is so short that it counts only where there is no other.
        long = sum(not self._kinds[job.kind].tall_summed for job, _ in self._jobs)
        tiles = -(-piece // (TILE if long else TILE * WARP_ROWS))
        counts = [max(1, waves * multiprocessors // (long or self.job_count)) for waves in _WAVES]
        count = next((count for count in counts if tiles >= _GOOD_STEPS * count), counts[-1])
        # In 16 bits a job's whole share goes into one running sum on the tensor cores.
        most_rows = MOST_ROWS_SUMMED // (2 if self._parts == 1 else 1)
        return max(min(count, -(-tiles // 2)), -(-rows // most_rows))


def _is_turned(term: Term) -> bool:
    """Whether the tall side is that of the inputs, since the outputs would not fill it."""
    return term.in_ is not None and term.out.width <= TILE < term.in_.width


def _sides(weight: Part | None, vector: Part | None) -> tuple[Value, Value]:
    """The tall one and the flat one. A vector has only the first."""
    ((_, term), *_) = filter(None, (weight, vector))
    sides = term.out, term.in_ or term.out
    return sides[::-1] if _is_turned(term) else sides


def _windows(gradient: Gradient) -> Iterator[tuple[range, range]]:
    for out, in_, (row, column), *_ in gradient.terms:
        yield range(row, row + out.width), range(column, column + (in_.width if in_ else 1))


def _is_covered(gradient: Gradient) -> bool:
    windows = set(_windows(gradient))
    for first, second in combinations(windows, 2):
        if all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True)):
            raise Unsupported("parts of a parameter's gradient overlap")
    return sum(len(rows) * len(columns) for rows, columns in windows) == math.prod(gradient.shape)
