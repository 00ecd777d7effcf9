"""Allocating the buffers of one workload and launching its CUDA kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlpfuse.backends.buffers import Gradients, Matrices, summing_count
from mlpfuse.backends.cuda.chain.configs import Plan
from mlpfuse.backends.cuda.chain.forward import PACK_BLOCKS
from mlpfuse.backends.cuda.chain.unpack import unpack
from mlpfuse.backends.cuda.source import TILE, Load
from mlpfuse.backends.device import gpu_of
from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout
from mlpfuse.private import allocator

_address = Tensor.data_ptr


class ChainRunner(Runner):
    def __init__(self, plan: Plan, device: torch.device, layout: Layout, load: Load) -> None:
        packed = plan.forward.packed
        self._packed, workload = packed, packed.workload
        super().__init__(workload, layout)
        builds, self._reduce_blocks = plan.builds(layout)
        kernels = load(builds)
        self._forward = kernels.pop("forward")
        self._pack, self._reduce = kernels.pop("pack", None), kernels.pop("reduce", None)
        self._passes = tuple(kernels.values())
        self._most_blocks = gpu_of(device).sm_count
        self._backward_rows = TILE * max((one.teams for one in plan.passes), default=1)
        self._block_sums = plan.sums_before[-1]
        self._packed_form = (8 * packed.lines,), (1,), DTYPES[workload.precision]
        self._output_dtype = DTYPES[workload.output_dtype]
        self._dense = layout.input == "dense"
        self._n_in, *_, self._n_out = workload.chain.widths
        self._empty, self._gradients = allocator(device), Gradients(workload, layout, device)
        self._like = Matrices(device).like
        if workload.training:
            self.saves = (Saved(8 * packed.lines, DTYPES[workload.precision]),)

    @contextlib.contextmanager
    def crowded(self) -> Iterator[None]:
        most, self._most_blocks = self._most_blocks, 2
        try:
            yield
        finally:
            self._most_blocks = most

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        x = tensors[0]
        rows, addresses = x.numel() // self._n_in, tuple(map(_address, tensors[1:]))
        packed = y = self._like(x, rows, self._n_out, self._output_dtype)
        if self._passes or self._pack:
            packed = self._empty(*self._packed_form)
        if self._pack:
            self._pack.launch(PACK_BLOCKS, _address(packed), *addresses)
        strides: tuple[int, ...] = (0, 0)
        if not self._dense:
            x = x.reshape(-1, self._n_in)
            strides = x.stride()
        blocks = min(self._most_blocks, -(-rows // TILE))
        self._forward.launch(blocks, _address(x), _address(y), _address(packed), rows, *strides, *addresses)
        return [y], (packed,) if self.saves else ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        return Recalled(dict(enumerate(unpack(self._packed, saved[0]), 1)))

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        (grad,), (x,), (packed,) = grads, read, saved
        rows, gradients = x.numel() // self._n_in, self._gradients
        blocks = summing_count(rows, self._backward_rows, self._most_blocks)
        x_grad = gradients.of_input(x)
        sums = self._empty((blocks * self._block_sums,), (1,), torch.float32)
        for kernel in self._passes:
            kernel.launch(blocks, *map(_address, (x, grad, x_grad, packed, sums)), rows)
        found = gradients.new()
        if self._reduce:
            self._reduce.launch(self._reduce_blocks, _address(sums), blocks, *map(_address, found))
        return gradients.result(x_grad, found)
