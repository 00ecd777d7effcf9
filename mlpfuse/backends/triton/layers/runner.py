"""Allocating the values between a chain's layers, and launching the kernels of each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends.autograd import dense
from mlpfuse.backends.buffers import LEAST_ROWS_SUMMED, Gradients, summing_count
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.triton.chain.runner import recall_packed
from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.launch import load_kernels
from mlpfuse.backends.triton.layers.builds import builds
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.private import allocator

_KEPT = {"sign": torch.int8, "derivative": torch.float32}


class LayersRunner(Runner):
    """It saves the packed parameters, their halves, and what each layer keeps and gives."""

    def __init__(self, workload: Workload, device: torch.device, config: Config, layout: Layout) -> None:
        super().__init__(workload, layout)
        found, chain = builds(workload, config, layout), workload.chain
        self._programs = {role: build.constant for role, build in found.items()}
        self._kernels = load_kernels(found, device)
        self._address, self._empty = self._kernels["pack"].address, allocator(device)
        self._gradients, self._widths = Gradients(workload, layout, device), chain.widths
        packing, depth = self._programs["pack"], len(chain.layers)
        self._blocks = packing.size // packing.block
        self._starts = [packing.targets[chain.param_index(at)].offset // packing.block for at in range(depth)]
        self._kept = [_KEPT.get(self._programs[f"forward {at}"].keeps) for at in range(depth)]
        saves = [Saved(packing.size, torch.float32)]
        if splitting := self._programs.get("split"):
            saves.append(Saved(splitting.planes * packing.size, torch.float16))
        self._packs = len(saves)
        for at, (width, kept) in enumerate(zip(chain.widths[1:], self._kept, strict=True)):
            saves += [
                Saved(width, dtype, True) for dtype in (kept, at + 1 < depth and torch.float32) if dtype
            ]
        self.saves = tuple(saves) if workload.training else ()

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x, at, empty, blocks = tensors[0], self._address, self._empty, self._blocks
        size = self._programs["pack"].size
        saved = [empty((size,), (1,), torch.float32)]
        self._kernels["pack"].launch(blocks, 1, at(saved[0]), tuple(map(at, tensors[1:])))
        if splitting := self._programs.get("split"):
            saved.append(empty((splitting.planes * size,), (1,), torch.float16))
            self._kernels["split"].launch(splitting.strips, len(splitting.matrices), *map(at, saved))
        h, rows = x if self.saves else dense(x), x.numel() // self._widths[0]
        tops = saved[0]  # Any tensor fills the argument where there are none.
        for index, (width, dtype) in enumerate(zip(self._widths[1:], self._kept, strict=True)):
            last = index + 1 == len(self._kept)
            out = (
                x.new_empty((*x.shape[:-1], width))
                if last
                else empty((rows, width), (width, 1), torch.float32)
            )
            kept = empty((rows, width), (width, 1), dtype) if dtype else out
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
        (delta,), (x,), at, empty = grads, read, self._address, self._empty
        rows, values = x.numel() // self._widths[0], list(saved[self._packs :])
        x_grad, found = self._gradients.of_input(x), self._gradients.new()
        if kernel := self._kernels.get("last"):
            grad, delta, size = delta, torch.empty_like(delta), delta.numel()
            kernel.launch(
                -(-size // self._programs["last"].block), 1, at(grad), at(values.pop()), at(delta), size
            )
        targets, tops = [*map(at, found)], saved[0]
        for index in reversed(range(len(self._kept))):
            h = values.pop() if index else x
            if reduction := self._programs.get(f"reduce {index}"):
                kernel, jobs = self._kernels[f"sums {index}"], self._programs[f"sums {index}"].job_count
                count = summing_count(rows, LEAST_ROWS_SUMMED, kernel.capacity // jobs)
                sums = empty((count, reduction.pitch), (reduction.pitch, 1), torch.float32)
                kernel.launch(jobs, count, at(h), at(delta), at(sums), rows)
                written = tuple(targets[-len(reduction.sizes) :])
                del targets[-len(written) :]
                self._kernels[f"reduce {index}"].launch(
                    reduction.pitch // reduction.block, 1, at(sums), written, count
                )
            if f"input {index}" not in self._kernels:
                break
            out = torch.empty_like(h) if index else x_grad
            kept = values.pop() if index and self._kept[index - 1] else h
            tops = self._matmul("input", index, (delta, out, kept), tops, saved, rows)
            delta = out
        return self._gradients.result(x_grad, found)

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
        given = self._empty((rows * slices,), (1,), torch.float32) if program.gives_tops else tops
        tensors = *map(at, values), (at(tops), at(given)), at(packs[0]), at(packs[self._packs - 1])
        tiles = -(-rows // program.rows) * slices
        self._kernels[role].launch(tiles, 1, *tensors, self._starts[index], self._blocks, rows)
        return given
