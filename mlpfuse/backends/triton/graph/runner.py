"""Allocating the buffers of one block and launching its Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends.buffers import LEAST_ROWS_SUMMED, Matrices, piece_rows, summing_count
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.graph.builds import PACKS, builds
from mlpfuse.backends.triton.graph.recall import recall, recall_parameters
from mlpfuse.backends.triton.launch import add_up, load_kernels
from mlpfuse.ir.reference import DTYPES, shaped
from mlpfuse.ir.workload import BYTES, Layout, Workload, storage
from mlpfuse.schedule.slots import Slots, saved_dtypes


class GraphRunner(Runner):
    def __init__(self, workload: Workload, device: torch.device, config: Config, layout: Layout) -> None:
        super().__init__(workload, layout)
        graph, slots = self._block, self._slots = workload.graph, Slots.of(workload)
        found, self._backward, self._again = builds(workload, config, layout)
        self._programs = {role: build.constant for role, build in found.items()}
        self._kernels = load_kernels(found, device)
        self._address, self._new = self._kernels["forward"].address, Matrices(device)
        self._inner_dtype, param_dtype = DTYPES[storage(workload.precision)], DTYPES[workload.param_dtype]
        self._outputs = [(graph.sizes[at], DTYPES[workload.dtypes[at]]) for at in graph.outputs]
        self._packs = [
            (self._kernels[role], packing.size // packing.block, packing.size, dtype)
            for role, dtype in zip(PACKS, (self._inner_dtype, param_dtype), strict=True)
            if (packing := self._programs.get(role))
        ]
        self._saved: list[tuple[int, torch.dtype]] = []
        self._slot_count = slots.weight_sums + 1 if self._backward else slots.saved
        if not self._backward:
            return
        reads, pitches = {*range(slots.params), *range(slots.masks, slots.packed)}, {}
        if not self._again:
            reads, pitches = self._backward.reads, self._backward.pitches
            dtypes = enumerate(saved_dtypes(workload), slots.saved)
            self._saved = [(pitches.get(slot, 0), DTYPES[dtype]) for slot, dtype in dtypes]
        self.reads = tuple(slot for slot in range(slots.packed) if slot in reads)
        self.saves = (
            *(Saved(*pack[2:]) for pack in self._packs),
            *(Saved(*one, True) for one in self._saved),
        )
        self._deltas_pitch = pitches.get(slots.deltas, 0)
        self._inputs = [(graph.sizes[at], DTYPES[one]) for at, one in enumerate(workload.input_dtypes)]
        self._params = [
            (shape, (*shape[1:], 1), param_dtype) if needed else None
            for shape, needed in zip(graph.param_shapes, self.needs[slots.params :], strict=True)
        ]
        self._sums = [
            (slot, self._kernels[role], self._programs[role], targets)
            for role, slot, targets in (
                ("column_sums", slots.column_sums, self._backward.column_targets),
                ("weight_sums", slots.weight_sums, self._backward.weight_targets),
            )
            if targets
        ]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x, at, new, count = tensors[0], self._address, self._new, self._slots.masks
        given, saved = tuple(map(at, tensors[:count])), []
        for kernel, blocks, size, dtype in self._packs:
            saved.append(new.empty((size,), (1,), dtype))
            kernel.launch(blocks, 1, at(saved[-1]), given)
        rows, plane = self._extent(x, self._block.sizes[0])
        outputs = [self._like(x, rows, width, dtype) for width, dtype in self._outputs]
        saved += [new.matrix(rows, pitch, dtype) for pitch, dtype in self._saved]
        masks = [mask.view(torch.uint8) for mask in tensors[count:]]
        pointers = (*given, *map(at, (*masks, saved[0] if saved else x, *outputs, *saved[1:])))
        pointers += given[:1] * (self._slot_count - len(pointers))  # Any address serves where none is used.
        self._kernels["forward"].launch(self._across("forward", rows, plane), 1, pointers, rows, plane)
        return outputs, saved if self._backward else ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        assert self._backward is not None
        if self._again:
            return recall_parameters(self._backward.forward, self._again, saved)
        return recall(self._backward, tensors, saved)

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        like, slots, at, new, kernels = grads[0], self._slots, self._address, self._new, self._kernels
        rows, plane = self._extent(like, self._outputs[0][0])
        tensors = [like] * self._slot_count
        for slot, tensor in zip(self.reads, read, strict=True):
            tensors[slot] = tensor if slot < slots.masks else tensor.view(torch.uint8)
        tensors[slots.packed : slots.saved + len(saved) - 1] = saved[0], *grads, *saved[1:]
        results: list[Tensor | None] = [None] * slots.params
        for index, (width, dtype) in enumerate(self._inputs):
            if self.needs[index]:
                results[index] = tensors[slots.input_grads + index] = self._like(like, rows, width, dtype)

        step, count, products = rows, 0, self._programs.get("products")
        if self._again:
            count = summing_count(rows, self._programs["backward"].frame.rows, kernels["backward"].capacity)
        elif products:
            step, pitch = self._piece_rows(rows, plane), self._deltas_pitch
            count = summing_count(step, LEAST_ROWS_SUMMED, kernels["products"].capacity // products.job_count)
            tensors[slots.deltas] = new.matrix(step, pitch, self._inner_dtype)
        for slot, _, sums, _ in self._sums:
            by_tile = slot == slots.column_sums and not self._again
            length = self._tiles("backward", rows, plane) if by_tile else -(-rows // step) * count
            tensors[slot] = new.matrix(length, sums.pitch)

        for first in range(0, rows, step):
            here = min(step, rows - first)
            piece = self._from_row(tensors, first, plane, first // step * count) if first else tensors
            pointers, across = (
                tuple(map(at, piece)),
                count if self._again else self._across("backward", here, plane),
            )
            kernels["backward"].launch(across, 1, pointers, here, plane)
            if products:
                kernels["products"].launch(products.job_count, count, pointers, here, plane)
        results += [form and new.empty(*form) for form in self._params]
        for slot, kernel, sums, targets in self._sums:
            add_up(kernel, sums, tensors[slot], map(results.__getitem__, targets))  # type: ignore[arg-type]
        return results

    def _like(self, x: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if self._block.channels_first:
            return x.new_empty(shaped(self._block, x, width), dtype=dtype)
        return self._new.like(x, rows, width, dtype)

    def _extent(self, tensor: Tensor, width: int) -> tuple[int, int]:
        """The rows, and how many of them make up a plane. Without planes, that is all of them."""
        rows = tensor.numel() // width
        return rows, rows // len(tensor) if self._block.channels_first else rows

    def _tiles(self, role: str, rows: int, plane: int) -> int:
        size = self._programs[role].frame.rows
        return rows // plane * -(-plane // size) if self._block.channels_first else -(-rows // size)

    def _across(self, role: str, rows: int, plane: int) -> int:
        tiles = self._tiles(role, rows, plane)
        return min(tiles, self._kernels[role].capacity) if self._programs[role].frame.resident else tiles

    def _piece_rows(self, rows: int, plane: int) -> int:
        widest = max(layer.n_out for layer in self._block.layers)
        wanted = piece_rows(rows, self._deltas_pitch, widest, BYTES[self.workload.precision])
        # Every piece then starts on a tile, and on an aligned address.
        unit = 16 * (plane if self._block.channels_first else self._programs["backward"].frame.rows)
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
        moved[slots.column_sums] = moved[slots.column_sums][self._tiles("backward", first, plane) :]
        moved[slots.weight_sums] = moved[slots.weight_sums][sums_row:]
        return moved
