"""The one tuple of tensors that all kernels of a block take, and the parameters' places in it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from mlpfuse.ir.ops import DROPOUTS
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


class Window(NamedTuple):
    """Part of a parameter, or of its gradient."""

    slot: int
    first_out: int
    first_in: int
    shape: tuple[int, ...]

    def moved(self, start: tuple[int, ...], shape: tuple[int, ...]) -> Window:
        outs, ins = (*start, 0, 0)[:2]
        return Window(self.slot, self.first_out + outs, self.first_in + ins, shape)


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
        self.packed: dict[Window, Matrix] = {}
        self._size = 0

    def matrix(self, window: Window) -> Matrix:
        whole, (n_out, n_in) = self.given[window.slot - self._slots.params], (*window.shape, 1)[:2]
        offset = window.first_in * whole.in_stride + window.first_out * whole.out_stride
        return replace(whole, offset=offset, n_in=n_in, n_out=n_out)

    def operand(self, window: Window) -> Matrix:
        """Where the kernels read this part of a weight."""
        if not self.packs:
            return self.matrix(window)
        if window not in self.packed:
            n_out, n_in = (round_up(n, 64 if n > 32 else 16) for n in window.shape)
            padding = n_in - window.shape[1], n_out - window.shape[0]
            self.packed[window] = Matrix(self._slots.packed, self._size, n_in, n_out, 1, n_in, False, padding)
            self._size = round_up(self.packed[window].end, Packing.block)
        return self.packed[window]

    @property
    def packing(self) -> Packing:
        return Packing(tuple(map(self.matrix, self.packed)), tuple(self.packed.values()), self._size)
