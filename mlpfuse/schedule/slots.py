"""The one tuple of tensors that all kernels of a block take, and the parameters' places in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate

from mlpfuse.ir.graph import DROPOUTS
from mlpfuse.ir.workload import BYTES, DType, Layout, Workload, storage
from mlpfuse.schedule.program import Matrix, Packing
from mlpfuse.schedule.tiling import round_up


@dataclass(frozen=True)
class Slots:
    """Where each run of tensors starts. A backward finds the outputs' gradients under ``outputs``."""

    params: int
    masks: int
    packed: int
    outputs: int
    saved: int
    input_grads: int
    deltas: int
    column_sums: int
    weight_sums: int

    @classmethod
    def of(cls, workload: Workload) -> Slots:
        block = workload.graph
        counts = [block.input_count, len(block.param_shapes), len(block.where(*DROPOUTS)), 1]
        counts += [len(block.outputs), len(saved_dtypes(workload)), block.input_count, 1, 1]
        return cls(*accumulate(counts))


def saved_dtypes(workload: Workload) -> tuple[DType, ...]:
    """There is one buffer of saved values for each."""
    return tuple(sorted({storage(workload.precision), *workload.dtypes})) if workload.training else ()


class Weights:
    """Hands out parts of the parameters: as they lie, or packed where they would stream slowly."""

    def __init__(self, workload: Workload, layout: Layout, slots: Slots) -> None:
        block, self._slots = workload.graph, slots
        self.given: list[Matrix] = []
        for index, shape in enumerate(block.param_shapes):
            n_out, n_in = (*shape, 1)[:2]
            strides = (*layout.param_strides[index], 0) if layout.param_strides else (n_in, 1)
            self.given.append(Matrix(slots.params + index, 0, n_in, n_out, strides[1], strides[0]))
        joined = [block.sizes[arg] for at in block.where("concat") for arg in block.ops[at].args]
        widths = [*joined, *(layer.n_in for layer in block.layers)]
        aligned = layout.params_aligned and not any(n * BYTES[workload.param_dtype] % 16 for n in widths)
        self.packs = workload.training or workload.param_dtype != storage(workload.precision) or not aligned
        self._packed: dict[Matrix, Matrix] = {}
        self._size = 0

    def part(self, index: int, first_in: int, n_in: int, first_out: int, n_out: int) -> Matrix:
        whole = self.given[index]
        offset = first_in * whole.in_stride + first_out * whole.out_stride
        return replace(whole, offset=offset, n_in=n_in, n_out=n_out)

    def vector(self, index: int, first: int, width: int) -> Matrix:
        return self.part(index, 0, 1, first, width)

    def operand(self, source: Matrix) -> Matrix:
        """Where the kernels read this part of a weight."""
        if not self.packs:
            return source
        if source not in self._packed:
            n_in, n_out = (round_up(n, 64 if n > 32 else 16) for n in (source.n_in, source.n_out))
            self._packed[source] = Matrix(self._slots.packed, self._size, n_in, n_out, 1, n_in)
            self._size = round_up(self._packed[source].end, Packing.block)
        return self._packed[source]

    @property
    def packing(self) -> Packing:
        return Packing(tuple(self._packed), tuple(self._packed.values()), self._size)
