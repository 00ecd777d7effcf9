"""One pass over the rows: its row kernel, the kernels that sum its gradients, and the tensors that they take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.graph.emit import Emitter, Memory
from mlpfuse.backends.cuda.graph.formats import Form
from mlpfuse.backends.cuda.graph.sums import Gradient, Sums
from mlpfuse.backends.cuda.graph.registers import allocate
from mlpfuse.backends.cuda.graph.sweeps import Schedule
from mlpfuse.backends.cuda.graph.values import Lowering, Value, values_in
from mlpfuse.backends.cuda.graph.weights import Packed, Section
from mlpfuse.backends.cuda.source import WARPGROUP_THREADS, Build
from mlpfuse.backends.device import Gpu


class Place(NamedTuple):
    """A matrix of rows within one of the buffers that a launch is given."""

    form: Form
    buffer: int
    before: int = 0  # The matrices before it in the buffer take this many bytes for each row.


class Stage:
    """What only the sums need goes to one more buffer, after the given ones. It holds a piece of the rows."""

    def __init__(
        self,
        lowering: Lowering,
        packed: Packed,
        gpu: Gpu,
        read: Mapping[Value, Place],
        written: Sequence[tuple[Value, Place]],
        gradients: Sequence[Gradient] = (),
    ) -> None:
        format = lowering.format
        self.gradients, self.passing_bytes = gradients, 0
        summed = list(dict.fromkeys(values_in(gradient.terms for gradient in gradients)))
        operands = {one for gradient in gradients for term in gradient.terms if term.in_ for one in term[:2]}
        written = list(written)
        for value in summed:
            if value not in read and value not in dict(written):
                form = Form.private(format.bits if value in operands else 32, value.width, format)
                written.append((value, Place(form, -1, self.passing_bytes)))
                self.passing_bytes += form.row_bytes
        self.places = [*read.values(), *(place for _, place in written)]
        targets = defaultdict[Value, list[int]](list)
        for at, (value, _) in enumerate(written, len(read)):
            targets[value].append(at)
        memory = Memory(
            [place.form for place in self.places], {one: at for at, one in enumerate(read)}, dict(targets)
        )
        self.widest = max((value.width for value in summed), default=0)
        self.builds: dict[str, Build] = {}
        self.warpgroups, self.scratch_lines, self.sums, self.reduce_blocks = 1, 0, None, 0
        if targets:
            schedule = Schedule(
                format, {value: place.form.bits for value, place in read.items()}, memory.written
            )
            self._plan_rows(lowering, schedule, Section(packed, schedule, gpu.shared_memory), memory)
        if summed:
            homes = {**memory.read, **{value: ats[0] for value, ats in targets.items()}}
            self.sums = Sums(format, gradients, memory.forms, homes)
            self.builds["sums"], self.builds["reduce"], self.reduce_blocks = self.sums.builds()

    def _plan_rows(self, lowering: Lowering, schedule: Schedule, section: Section, memory: Memory) -> None:
        registers = allocate(schedule)
        emitter = Emitter(registers, memory, section)
        self.warpgroups, self.scratch_lines = registers.warpgroups, emitter.scratch_lines
        text = emitter.function()
        used = [(name, one) for one, name in lowering.functions.items() if f"{name}(" in text]
        text = "".join(forms.function(f"float {name}(float z)", one) for name, one in used) + text
        own = {
            "FORMS": tuple(memory.forms),
            "TENSOR_COUNT": len(memory.forms),
            "SCRATCH_LINES": self.scratch_lines,
        }
        constants = lowering.format.constants | section.constants | own
        threads = self.warpgroups * WARPGROUP_THREADS
        self.builds["rows"] = Build.of("graph_rows", constants, threads, section.shared_bytes, text)
