"""Allocating the buffers of one block and launching its Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends.buffers import summing_count
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.triton.chain.runner import LEAST_ROWS_SUMMED, load_kernels, piece_rows
from mlpfuse.backends.triton.graph.builds import builds
from mlpfuse.backends.triton.graph.recall import recall
from mlpfuse.ir.reference import DTYPES, shaped
from mlpfuse.ir.workload import BYTES, Layout, Workload, storage
from mlpfuse.schedule.slots import Slots, saved_dtypes
from mlpfuse.schedule.tiling import Tiling


class GraphRunner(Runner):
    def __init__(self, workload: Workload, device: torch.device, tiling: Tiling, layout: Layout) -> None:
        super().__init__(workload, layout)
        self._block, self._slots = workload.graph, Slots.of(workload)
        found, self._backward = builds(workload, tiling, layout)
        self._programs = {role: build.constant for role, build in found.items()}
        self._kernels = load_kernels(found, device)
        self._address, self._tile_rows = self._kernels["forward"].address, tiling.rows
        self._inner_dtype = DTYPES[storage(workload.precision)]
        self._outputs = [(self._block.sizes[at], DTYPES[workload.dtypes[at]]) for at in self._block.outputs]
        reads = self._backward.reads if self._backward else set()
        self.reads = tuple(slot for slot in range(self._slots.packed) if slot in reads)
        pitches = self._backward.pitches if self._backward else {}
        dtypes = enumerate(saved_dtypes(workload), self._slots.saved)
        self._saved = [(pitches.get(slot, 0), DTYPES[dtype]) for slot, dtype in dtypes]
        self._deltas_pitch = pitches.get(self._slots.deltas, 0)
        if workload.training:
            buffers = (Saved(pitch, dtype, per_row=True) for pitch, dtype in self._saved)
            self.saves = (Saved(self._programs["pack"].size, self._inner_dtype), *buffers)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x, at = tensors[0], self._address
        masks = [mask.view(torch.uint8) for mask in tensors[self._slots.masks :]]
        given, packed = tuple(map(at, tensors[: self._slots.masks])), x
        if packing := self._programs.get("pack"):
            packed = x.new_empty((packing.size,), dtype=self._inner_dtype)
            self._kernels["pack"].launch(packing.size // packing.block, 1, at(packed), given)
        rows, plane = self._extent(x, self._block.sizes[0])
        outputs = [x.new_empty(shaped(self._block, x, width), dtype=dtype) for width, dtype in self._outputs]
        saved = [x.new_empty((rows, pitch), dtype=dtype) for pitch, dtype in self._saved]
        pointers = (*given, *map(at, (*masks, packed, *outputs, *saved)))
        if self._backward:
            pointers += pointers[:1] * (self._block.input_count + 3)
        self._kernels["forward"].launch(self._tiles(rows, plane), 1, pointers, rows, plane)
        return outputs, [packed, *saved] if self._backward else ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        assert self._backward is not None
        return recall(self._backward, tensors, saved)

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        assert self._backward is not None
        block, like, at, kernels = self._block, grads[0], self._address, self._kernels
        rows, plane = self._extent(like, self._outputs[0][0])
        shapes = [shaped(block, like, width) for width in block.sizes[: block.input_count]]
        dtypes = [*self.workload.input_dtypes, *[self.workload.param_dtype] * len(block.param_shapes)]
        results = [
            like.new_empty(shape, dtype=DTYPES[dtype]) if needed else None
            for shape, dtype, needed in zip((*shapes, *block.param_shapes), dtypes, self.needs, strict=True)
        ]
        step = self._piece_rows(rows, plane)
        pieces, count = -(-rows // step), 0
        if products := self._programs.get("products"):
            count = summing_count(step, LEAST_ROWS_SUMMED, kernels["products"].capacity // products.job_count)
        sums = {
            "column_sums": (self._tiles(rows, plane), self._backward.column_targets),
            "weight_sums": (pieces * count, self._backward.weight_targets),
        }
        buffers = {
            role: like.new_empty((length, self._programs[role].pitch), dtype=torch.float32)
            if targets
            else like
            for role, (length, targets) in sums.items()
        }
        deltas = like.new_empty((step, self._deltas_pitch), dtype=self._inner_dtype)
        input_grads = [like if one is None else one for one in results[: block.input_count]]
        tensors = [like] * self._slots.packed  # Any tensor may stand in for those that are not read.
        for slot, tensor in zip(self.reads, read, strict=True):
            tensors[slot] = tensor if slot < self._slots.masks else tensor.view(torch.uint8)
        slots = [*tensors, saved[0], *grads, *saved[1:], *input_grads, deltas, *buffers.values()]
        for index, first in enumerate(range(0, rows, step)):
            here = min(step, rows - first)
            pointers = tuple(map(at, self._from_row(slots, first, plane, index * count) if first else slots))
            kernels["backward"].launch(self._tiles(here, plane), 1, pointers, here, plane)
            if products:
                kernels["products"].launch(products.job_count, count, pointers, here, plane)
        for role, (length, targets) in sums.items():
            if targets:
                reduction, written = self._programs[role], tuple(at(results[slot]) for slot in targets)  # type: ignore[arg-type]
                kernels[role].launch(
                    reduction.pitch // reduction.block, 1, at(buffers[role]), written, length
                )
        return results

    def _extent(self, tensor: Tensor, width: int) -> tuple[int, int]:
        """The rows, and how many of them make up a plane. Without planes, that is a tile."""
        rows = tensor.numel() // width
        return rows, rows // len(tensor) if self._block.channels_first else self._tile_rows

    def _tiles(self, rows: int, plane: int) -> int:
        return -(-rows // plane) * -(-plane // self._tile_rows)

    def _piece_rows(self, rows: int, plane: int) -> int:
        widest = max(layer.n_out for layer in self._block.layers)
        wanted = piece_rows(rows, self._deltas_pitch, widest, BYTES[self.workload.precision])
        unit = 16 * plane  # Every piece then starts on an aligned address.
        return min(rows, -(-wanted // unit) * unit)

    def _from_row(self, tensors: list[Tensor], first: int, plane: int, sums_row: int) -> list[Tensor]:
        """The kernels' tensors for a piece that starts at this row."""
        slots, block, moved = self._slots, self._block, list(tensors)
        ends = [slot for slot in self.reads if not slots.params <= slot < slots.masks]
        ends += range(slots.outputs, slots.saved)
        for slot in (*ends, *range(slots.input_grads, slots.deltas)):
            moved[slot] = (
                moved[slot][first // plane :] if block.channels_first else moved[slot].flatten(0, -2)[first:]
            )
        for slot in range(slots.saved, slots.input_grads):
            moved[slot] = moved[slot][first:]
        moved[slots.column_sums] = moved[slots.column_sums][self._tiles(first, plane) :]
        moved[slots.weight_sums] = moved[slots.weight_sums][sums_row:]
        return moved
