"""Allocating the values between a chain's layers, and launching the kernels of each."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlpfuse.backends.autograd import dense
from mlpfuse.backends.buffers import LEAST_ROWS_SUMMED, Gradients, Matrices, Spent, summing_count
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.triton.chain.runner import recall_packed
from mlpfuse.backends.triton.launch import add_up, load_kernels
from mlpfuse.backends.triton.layers.builds import builds
from mlpfuse.ir.workload import Layout, Workload

_KEPT = {"sign": torch.int8, "derivative": torch.float32}


class LayersRunner(Runner):
    """It saves the packed parameters, their halves, and what each layer keeps and gives."""

    def __init__(self, workload: Workload, device: torch.device, layout: Layout) -> None:
        super().__init__(workload, layout)
        found, chain = builds(workload, layout), workload.chain
        self._programs = {role: build.constant for role, build in found.items()}
        self._kernels = load_kernels(found, device)
        self._address, self._new = self._kernels["pack"].address, Matrices(device)
        self._gradients, self._widths = Gradients(workload, layout, device), chain.widths
        packing, depth = self._programs["pack"], len(chain.layers)
        self._blocks, self._careful_rows = packing.size // packing.block, 0
        self._starts = [packing.targets[chain.param_index(at)].offset // packing.block for at in range(depth)]
        self._kept = [_KEPT.get(self._programs[f"forward {at}"].keeps) for at in range(depth)]
        halves = self._programs["split"].planes * packing.size
        self._packs = Saved(packing.size, torch.float32), Saved(halves, torch.float16)
        values = []
        for at, (width, kept) in enumerate(zip(chain.widths[1:], self._kept, strict=True), 1):
            values += [Saved(width, kept, True)] if kept else []
            values += [Saved(width, torch.float32, True)] if at < depth else []
        self.saves = (*self._packs, *values) if workload.training else ()

    @contextlib.contextmanager
    def crowded(self) -> Iterator[None]:
        self._careful_rows = 256
        try:
            yield
        finally:
            self._careful_rows = 0

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x, at, splitting = tensors[0], self._address, self._programs["split"]
        saved = [self._new.empty((pack.size,), (1,), pack.dtype) for pack in self._packs]
        self._kernels["pack"].launch(self._blocks, 1, at(saved[0]), tuple(map(at, tensors[1:])))
        self._kernels["split"].launch(splitting.strips, len(splitting.matrices), *map(at, saved))
        h, rows = x if self.saves else dense(x), x.numel() // self._widths[0]
        tops = saved[0]  # Any tensor fills the argument where there are none.
        for index, (width, dtype) in enumerate(zip(self._widths[1:], self._kept, strict=True)):
            last = index + 1 == len(self._kept)
            out = self._new.like(x, rows, width) if last else self._new.matrix(rows, width)
            kept = self._new.matrix(rows, width, dtype) if dtype else out
            tops = self._matmul("forward", index, (h, out, kept), tops, saved, rows)
            if self.saves:
                saved += [kept] * bool(dtype) + [out] * (not last)
            h = out
        return [h], saved if self.saves else ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        return recall_packed(self.workload, self._programs["pack"], saved[0])

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        (delta,), (x,), at = grads, read, self._address
        rows, values = x.numel() // self._widths[0], saved if isinstance(saved, Spent) else list(saved)
        if kernel := self._kernels.get("last"):
            grad, delta, size = delta, torch.empty_like(delta), delta.numel()
            blocks = -(-size // self._programs["last"].block)
            kernel.launch(blocks, 1, at(grad), at(values.pop()), at(delta), size)
        found = self._gradients.new()
        unwritten, tops = list(found), saved[0]
        for index in reversed(range(len(self._kept))):
            h = values.pop() if index else x
            if f"sums {index}" in self._kernels:
                self._sum(index, h, delta, unwritten, rows)
            if f"input {index}" not in self._kernels:
                break
            h = (
                values.pop() if index and self._kept[index - 1] else h
            )  # Frees a value that is not read again.
            out = self._new.matrix(rows, self._widths[index]) if index else torch.empty_like(x)
            tops, delta = self._matmul("input", index, (delta, out, h), tops, saved, rows), out
        return self._gradients.result(delta, found)

    def _matmul(
        self,
        word: str,
        index: int,
        values: Sequence[Tensor],
        tops: Tensor,
        packs: Sequence[Tensor],
        rows: int,
    ) -> Tensor:
        """Takes the maxima of the source's rows, and gives those of the result's."""
        role, at = f"{word} {index}", self._address
        program = self._programs[role]
        slices = program.edges[1].slices
        given = self._new.matrix(rows, slices) if program.gives_tops else tops
        tensors = *map(at, values), (at(tops), at(given)), at(packs[0]), at(packs[1])
        sizes = self._starts[index], self._blocks, rows, self._careful_rows
        self._kernels[role].launch(-(-rows // program.rows) * slices, 1, *tensors, *sizes)
        return given

    def _sum(self, index: int, h: Tensor, delta: Tensor, unwritten: list[Tensor], rows: int) -> None:
        """Writes a layer's parameter gradients, and takes them off the end of ``unwritten``."""
        kernel, reduction = self._kernels[f"sums {index}"], self._programs[f"reduce {index}"]
        jobs = self._programs[f"sums {index}"].job_count
        count = summing_count(rows, LEAST_ROWS_SUMMED, kernel.capacity // jobs)
        sums = self._new.matrix(count, reduction.pitch)
        kernel.launch(jobs, count, *map(self._address, (h, delta, sums)), rows)
        grads = [unwritten.pop() for _ in reduction.sizes]
        add_up(self._kernels[f"reduce {index}"], reduction, sums, reversed(grads))
