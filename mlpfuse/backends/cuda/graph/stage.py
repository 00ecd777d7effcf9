"""One pass over the rows: its row kernels, the kernels that sum its gradients, and the tensors of both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from mlpfuse.backends.cuda.graph.emit import Emitter, Memory
from mlpfuse.backends.cuda.graph.formats import SLICE, Form
from mlpfuse.backends.cuda.graph.lowering import Lowering
from mlpfuse.backends.cuda.graph.registers import Registers, allocate
from mlpfuse.backends.cuda.graph.sums import Gradient, Sums
from mlpfuse.backends.cuda.graph.sweeps import Schedule, Sweep
from mlpfuse.backends.cuda.graph.values import WARP_SUMS, Value, ancestry, values_in
from mlpfuse.backends.cuda.graph.weights import Packed, Section
from mlpfuse.backends.cuda.source import WARPGROUP_THREADS, Build
from mlpfuse.backends.device import Gpu

#: Past the first length a kernel outgrows the instruction cache, and takes about 30% longer. The second is
#: the most, since the time to compile grows with the square of the length.
CACHED_INSTRUCTIONS, MOST_INSTRUCTIONS = 5500, 8200
_UNCACHED_COST = 0.3
#: In instructions, what a cut costs for each byte of a row that is in memory anyway, and for any other.
_READ_COST, _PASS_COST = 1.0, 5.0


class Place(NamedTuple):
    """A matrix of rows within one of the buffers that a launch is given."""

    form: Form
    buffer: int
    before: int = 0  # The matrices before it in the buffer take this many bytes for each row.
    #: Of a table, the buffer of its indices. The next buffer's address is the table's size.
    indices: int | None = None
    access: str = "picks"  # Planes take their size in the same way, and have no indices.


class RowKernel(NamedTuple):
    build: Build
    warpgroups: int
    scratch_lines: int  # Of each thread.


class Stage:
    """What passes only between its kernels goes to one more buffer, numbered -1, for a piece of the rows."""

    def __init__(
        self,
        lowering: Lowering,
        packed: Packed,
        gpu: Gpu,
        read: Mapping[Value, Place],
        written: Sequence[tuple[Value, Place]],
        gradients: Sequence[Gradient],
        *,
        unbiased: bool,
    ) -> None:
        self._lowering, self._format = lowering, replace(lowering.format, unbiased=unbiased)
        self._read = {value: at for at, value in enumerate(read)}
        self._written = defaultdict[Value, list[int]](list)
        self.places, self.passing_bytes = [*read.values()], 0
        for value, place in written:
            self._write(value, place)
        summed = list(dict.fromkeys(values_in(gradient.terms for gradient in gradients)))
        operands = {one for gradient in gradients for term in gradient.terms if term.in_ for one in term[:2]}
        for value in summed:
            if value not in read and value not in self._written:
                self._pass_on(value, self._format.bits if value in operands else 32)
        parts = self._parts() if self._written else []
        self._indices = {
            at: (self._index(place.indices, place.access), place.access)
            for at, place in enumerate([*self.places])
            if place.indices
        }
        self._forms = [place.form for place in self.places]
        self.kernels = [self._kernel(read, stored, packed, gpu) for read, stored in parts]
        self.builds = {f"rows {at}": kernel.build for at, kernel in enumerate(self.kernels)}
        self.sums, self.reduce_blocks = None, 0
        if summed:
            homes = self._read | {value: ats[0] for value, ats in self._written.items()}
            self.sums = Sums(self._format, gradients, self._forms, homes)
            self.builds["sums"], self.builds["reduce"], self.reduce_blocks = self.sums.builds()

    def _write(self, value: Value, place: Place) -> int:
        self._written[value].append(len(self.places))
        self.places.append(place)
        return len(self.places) - 1

    def _index(self, buffer: int, access: str) -> int:
        """The place of some indices. That of their table's size follows."""
        both = [Place(Form(bits, 1, 1), buffer + at) for at, bits in enumerate((64 * (access == "picks"), 0))]
        self.places += both * (both[0] not in self.places)
        return self.places.index(both[0])

    def _pass_on(self, value: Value, bits: int) -> int:
        form = replace(Form.private(bits, value.width, self._format), summed=value.code == WARP_SUMS)
        place = Place(form, -1, self.passing_bytes)
        self.passing_bytes += place.form.row_bytes
        return self._write(value, place)

    def _registers(self, read: Mapping[Value, int], stored: Sequence[Value]) -> Registers:
        """With the matmuls in the order that moves less."""
        given = {value: self.places[at].form.bits for value, at in read.items()}
        picks = len({place.indices for place in self.places} - {None})
        orders = (
            allocate(Schedule(self._format, given, stored, by_depth=flag), picks) for flag in (False, True)
        )
        return min(orders, key=lambda registers: registers.traffic)

    def _parts(self) -> list[tuple[dict[Value, int], list[Value]]]:
        """What each row kernel reads, and what it stores."""
        whole = self._registers(self._read, [*self._written]).schedule
        cuts = (self._cut(whole, length) for length in (MOST_INSTRUCTIONS, CACHED_INSTRUCTIONS))
        parts = []
        for taken, stored in min(cuts, key=lambda cut: cut[0])[1]:
            read = dict(self._read)
            for value in taken:
                bits = whole.bits(value)
                homes = [at for at in self._written[value] if self.places[at].form.bits == bits]
                read[value] = homes[-1] if homes else self._pass_on(value, bits)
            parts.append((read, stored))
        return parts

    def _cut(self, whole: Schedule, length: int) -> tuple[float, list[tuple[list[Value], list[Value]]]]:
        """Into about equal parts: what that costs, and the values that each takes from others and stores."""
        ends = [*accumulate(map(self._instructions, whole.sweeps), initial=0)]
        count = -(-ends[-1] // length)
        part_of = {
            value: (start + end - 1) * count // (2 * ends[-1])
            for sweep, (start, end) in zip(whole.sweeps, pairwise(ends), strict=True)
            for value in sweep.made
        }
        parts, leaving = list[tuple[list[Value], list[Value]]](), dict.fromkeys(self._written)
        cost = _UNCACHED_COST * ends[-1] * (ends[-1] > count * CACHED_INSTRUCTIONS)
        for part in reversed(range(count)):
            stored = [value for value in leaving if part_of[value] == part]
            earlier = {value for value, made in part_of.items() if made < part}
            taken = [value for value in ancestry(stored, earlier | self._read.keys()) if value in earlier]
            for value in taken:
                cost += (
                    value.width
                    * whole.bits(value)
                    / 8
                    * (_READ_COST if value in self._written else _PASS_COST)
                )
            leaving |= dict.fromkeys(taken)
            parts[:0] = [(taken, stored)] * bool(stored)
        return cost, parts

    def _instructions(self, sweep: Sweep) -> int:
        """Roughly, without the checks and the careful way."""
        format, blocks = self._format, [*self._format.stretches(sweep.width, self._format.block)]
        each = sum(map(self._lowering.operations, sweep.computed)) + bool(sweep.matmul)
        count = sum(block.columns for block in blocks) // 2 * each + 40 * len(sweep.taken + sweep.made)
        for operand in sweep.matmul.args if sweep.matmul else ():
            steps = (
                min(2, -(-operand.width // SLICE)) if operand.width <= format.block else 1 + bool(sweep.taken)
            )
            depth = min(format.padded(operand.width), SLICE)
            for block in blocks:
                more = (depth + block.columns // 4) * (format.planes == 4)
                count += steps * (40 + (5 * depth + block.columns + more) * format.scaled)
        return count

    def _kernel(
        self, read: Mapping[Value, int], stored: Sequence[Value], packed: Packed, gpu: Gpu
    ) -> RowKernel:
        registers = self._registers(read, stored)
        section = Section(packed, registers.schedule, gpu.shared_memory)
        memory = Memory(self._forms, read, {value: self._written[value] for value in stored}, self._indices)
        emitter = Emitter(registers, memory, section)
        text = emitter.function()
        text = self._lowering.definitions(text) + text
        constants = self._format.constants | section.constants | {"FORMS": tuple(self._forms)}
        constants |= {"TENSOR_COUNT": len(self._forms), "SCRATCH_LINES": emitter.scratch_lines}
        threads = registers.warpgroups * WARPGROUP_THREADS
        build = Build.of("graph_rows", constants, threads, section.shared_bytes, text)
        return RowKernel(build, registers.warpgroups, emitter.scratch_lines)
