"""Allocating the buffers of one workload and launching its Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.backends.buffers import LEAST_ROWS_SUMMED, Gradients, Matrices, piece_rows, summing_count
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.triton.chain.builds import builds
from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.launch import add_up, load_kernels
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload, storage
from mlpfuse.schedule.program import Packing


def recall_packed(workload: Workload, packing: Packing, packed: Tensor) -> Recalled:
    places = zip(workload.graph.param_shapes, packing.targets, strict=True)
    params = (packed[at.offset :].as_strided(shape, (at.n_in, 1)[: len(shape)]) for shape, at in places)
    return Recalled(dict(enumerate(params, 1)))


class ChainRunner(Runner):
    def __init__(self, workload: Workload, device: torch.device, config: Config, layout: Layout) -> None:
        super().__init__(workload, layout)
        self._method = config.method
        found = builds(workload, config, layout)
        self._programs = {role: build.constant for role, build in found.items()}
        self._kernels = load_kernels(found, device)
        self._forward = self._kernels["forward"]
        self._address = self._forward.address
        self._dense = layout.input == "dense"
        self._n_in, *_, self._n_out = workload.chain.widths
        self._output_dtype = DTYPES[workload.output_dtype]
        self._inner_dtype = DTYPES[storage(workload.precision)]
        self._saved_pitch: int = self._programs["forward"].saved_pitch
        self._gradients, self._new = Gradients(workload, layout, device), Matrices(device)
        # PyTorch holds two layers' gradients at once. Here the input's and the partial sums stand beside one.
        widest = max(workload.chain.widths[1:])
        self._room = min(widest, max(widest // 2, (2 * widest - self._n_in * self.needs[0]) * 4 // 5, 1))
        if workload.training:
            edges = [Saved(self._saved_pitch, self._inner_dtype, per_row=True)] if self._saved_pitch else []
            self.saves = (Saved(self._programs["pack"].size, self._inner_dtype), *edges)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x, params = tensors[0], tensors[1:]
        if "pack" in self._kernels:
            params = (self._pack(params),)
        rows = x.numel() // self._n_in
        y = self._new.like(x, rows, self._n_out, self._output_dtype)
        if self._method:
            saved = self._saved_buffer(params[0], rows)
            self._pass("forward", x, y, saved, saved, params, rows)
            return [y], (params[0], saved) if self._saved_pitch else params
        if self._dense:
            self._pass("forward", x, y, y, y, params, rows)
        else:
            x = x.reshape(-1, self._n_in)
            self._pass("forward", x, y, y, y, params, rows, x.stride())
        return [y], ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        return recall_packed(self.workload, self._programs["pack"], saved[0])

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        (grad,), (x,), packed = grads, read, saved[0]
        rows = x.numel() // self._n_in
        x_grad = self._gradients.of_input(x)
        if self._method == "recompute":
            sums = self._by_recomputing(grad, x, x_grad, packed, rows)
        elif self._method == "pair":
            sums = self._by_pair(grad, x, x_grad, packed, rows)
        else:
            sums = self._by_saved(grad, x, x_grad, packed, rows, saved[-1])
        found = self._gradients.new()
        if reduction := self._programs.get("reduce"):
            add_up(self._kernels["reduce"], reduction, sums, found)
        return self._gradients.result(x_grad, found)

    def _pass(
        self,
        role: str,
        source: Tensor,
        out: Tensor,
        saved: Tensor,
        deltas: Tensor,
        params: Sequence[Tensor],
        rows: int,
        strides: tuple[int, ...] = (0, 0),
    ) -> None:
        kernel, program, at = self._kernels[role], self._programs[role], self._address
        tiles = -(-rows // program.rows)
        across = min(tiles, kernel.capacity) if program.resident else tiles
        kernel.launch(
            across, 1, at(source), at(out), at(saved), at(deltas), tuple(map(at, params)), rows, *strides
        )

    def _pack(self, params: Sequence[Tensor]) -> Tensor:
        packing = self._programs["pack"]
        packed = self._new.empty((packing.size,), (1,), self._inner_dtype)
        blocks = packing.size // packing.block
        self._kernels["pack"].launch(blocks, 1, self._address(packed), tuple(map(self._address, params)))
        return packed

    def _saved_buffer(self, packed: Tensor, rows: int) -> Tensor:
        """A buffer for saved edges. Where there are none, any tensor of that dtype fills the argument."""
        return self._new.matrix(rows, self._saved_pitch, self._inner_dtype) if self._saved_pitch else packed

    def _sums_buffer(self, role: str, count: int) -> Tensor:
        return self._new.matrix(count, self._programs[role].sums_pitch)

    def _by_recomputing(self, grad: Tensor, x: Tensor, x_grad: Tensor, packed: Tensor, rows: int) -> Tensor:
        kernel, at = self._kernels["both"], self._address
        count = summing_count(rows, self._programs["both"].rows, kernel.capacity)
        sums = self._sums_buffer("both", count)
        kernel.launch(count, 1, at(x), at(grad), at(x_grad), at(sums), (at(packed),), rows)
        return sums

    def _by_pair(self, grad: Tensor, x: Tensor, x_grad: Tensor, packed: Tensor, rows: int) -> Tensor:
        at = self._address
        if kernel := self._kernels.get("input"):
            tiles = -(-rows // self._programs["input"].rows)
            kernel.launch(tiles, 1, at(x), at(grad), at(x_grad), (at(packed),), rows)
        if not (kernel := self._kernels.get("weights")):
            return packed
        slices = self._programs["weights"].edges[1].slices
        count = summing_count(rows, LEAST_ROWS_SUMMED, kernel.capacity // slices)
        sums = self._sums_buffer("weights", count)
        kernel.launch(slices, count, at(x), at(grad), at(sums), (at(packed),), rows)
        return sums

    def _by_saved(
        self, grad: Tensor, x: Tensor, x_grad: Tensor, packed: Tensor, rows: int, saved: Tensor
    ) -> Tensor:
        step, at = self._piece_rows(rows), self._address
        pieces = -(-rows // step)
        kernel, sums, jobs, count = self._kernels.get("weights"), packed, 0, 0
        if kernel:
            jobs = self._programs["weights"].job_count
            count = summing_count(step, LEAST_ROWS_SUMMED, kernel.capacity // jobs)
            sums = self._sums_buffer("weights", pieces * count)
        deltas = self._saved_buffer(packed, step)
        for index in range(pieces):
            here = min(step, rows - index * step)
            parts = [x, grad, x_grad, saved, sums]
            if index:
                parts[:3] = (whole.flatten(0, -2)[index * step :] for whole in parts[:3])
                parts[3:] = saved[index * step :], sums[index * count :]
            x_part, grad_part, x_grad_part, saved_part, sums_part = parts
            self._pass("input", grad_part, x_grad_part, saved_part, deltas, (packed,), here)
            if kernel:
                kernel.launch(
                    jobs, count, at(x_part), at(grad_part), at(saved_part), at(deltas), at(sums_part), here
                )
        return sums

    def _piece_rows(self, rows: int) -> int:
        return piece_rows(rows, self._saved_pitch, self._room, self._inner_dtype.itemsize)
