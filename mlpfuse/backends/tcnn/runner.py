"""Calls tinycudann's native module, working around its fp16 range and its loss of NaN."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mlpfuse.backends.protocol import Recalled, Runner, Saved
from mlpfuse.backends.tcnn.packing import Packing, Shape, pad16
from mlpfuse.ir.activations import IDENTITY, activate, activation_vjp
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload

GRANULARITY = 256  # tinycudann takes rows in multiples of this.
BLOCK_ELEMENTS = 1 << 27  # For each layer at a time: far inside 32-bit offsets, and it bounds the arena.
SLICE_ROWS = 4096  # It sums weight gradients in slices of this many rows, or more where they do not divide.
GRADIENT_ROWS = 1 << 17  # The most rows whose weight gradients are summed in fp16.
JIT_GRADIENT_ROWS = 1 << 15  # JIT adds each 256 rows to one fp16 total, which stalls much sooner.
GRADIENT_SUM = 2.0**12  # The aim for the largest sum that can arise, a sixteenth of fp16's range.

#: tinycudann keeps its streams, arenas and current parameters in unguarded state.
LOCK = threading.RLock()


class TcnnRunner(Runner):
    """One workload on a native module. ``plain`` is the same network with JIT off."""

    # Its arena grows by synchronising, and others may free it while a graph still points there.
    capturable = False

    def __init__(self, workload: Workload, device: torch.device, layout: Layout, native: Any, plain: Any):
        super().__init__(workload, layout)
        self._native, self._plain = native, plain
        self._shape = Shape.of(workload.chain)
        self._packing = Packing(workload.chain, device)
        self._last = workload.chain.layers[-1]
        self._zeros = torch.zeros(workload.chain.widths[0], 8, dtype=torch.float16, device=device)
        self._one = torch.ones(1, 1, dtype=torch.float16, device=device)
        widest = 1 << (max(self._shape.padded_widths) - 1).bit_length()
        self._block_rows = max(GRANULARITY, BLOCK_ELEMENTS // max(widest, 128))
        if workload.training:
            self.saves = (Saved(self._packing.n_params + self._last.n_out, torch.float16),)
        if plain.n_params() != self._packing.n_params:
            raise RuntimeError("this version of tinycudann lays out its parameters in an unknown way")

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        (x, *params), n_out = tensors, self._last.n_out
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            packed = self._packing.pack(params)
            out = x.new_empty((*x.shape[:-1], n_out), dtype=DTYPES[self.workload.output_dtype])
            rows, out_rows = x.detach().reshape(-1, x.shape[-1]), out.view(-1, n_out)
            for start in range(0, len(rows), self._block_rows):
                block = rows[start : start + self._block_rows]
                wide, target = self._widen(block, GRANULARITY), out_rows[start : start + self._block_rows]
                self._linear_output(wide, packed, self._alive(block, packed), target)
            return [activate(out, self._last.activation)], (packed,) if self.saves else ()

    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        return Recalled(dict(enumerate(self._packing.unpack(saved[0], torch.float16), 1)))

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        # Its own saved state is no tensor and can be used once, so this runs the forward again.
        (grad,), (x,), (packed,) = grads, read, saved
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            total = torch.zeros_like(packed, dtype=torch.float32)
            grad_x = x.new_empty(x.shape) if self.needs[0] else None
            rows, grad_rows = x.detach().reshape(-1, x.shape[-1]), grad.reshape(-1, self._last.n_out)
            for start in range(0, len(rows), self._block_rows):
                block = slice(start, start + self._block_rows)
                target = None if grad_x is None else grad_x.view(rows.shape)[block]
                self._backward_block(grad_rows[block], rows[block], packed, total, target)
            found = self._packing.unpack(total, DTYPES[self.workload.param_dtype])
        return [
            grad_x,
            *(one if needed else None for one, needed in zip(found, self.needs[1:], strict=True)),
        ]

    def _alive(self, rows: Tensor, packed: Tensor) -> Tensor:
        """1 for each row, or NaN where it or a weight is not finite in fp16. Its ReLU turns NaN into 0."""
        if self._shape.activation != "relu":
            return self._one
        # A product with zeros is several times quicker than PyTorch's reductions over short rows.
        probe = self._zeros * vector_norm(packed, math.inf)
        return torch.mm(rows.half(), probe)[:, :1] + self._one

    def _widen(self, rows: Tensor, multiple: int) -> Tensor:
        """The rows as tinycudann takes them: dense fp32, padded, with a column of ones if need be."""
        count, n_in = rows.shape
        padded = -(-count // multiple) * multiple
        if (padded, self._shape.n_in) == (count, n_in) and rows.data_ptr() % 16 == 0:
            return rows.float().contiguous()
        wide = rows.new_empty((padded, self._shape.n_in), dtype=torch.float32)
        wide[:count, :n_in] = rows
        if self._shape.n_in > n_in:
            wide[:count, n_in:] = 1
        if padded > count:
            wide[count:] = wide[count - 1]  # A row of zeros could overflow where no real row does.
        return wide

    def _infer(self, wide: Tensor, packed: Tensor) -> Tensor:
        with LOCK:
            return self._native.fwd(wide, packed[: self._packing.n_params])[1][:, : self._last.n_out]

    def _linear_output(self, wide: Tensor, packed: Tensor, alive: Tensor, out: Tensor) -> Tensor:
        """The last layer's result before its activation."""
        bias = packed[self._packing.n_params :]
        return torch.addcmul(self._infer(wide, packed)[: len(out)], alive, bias, out=out)

    def _backward_block(
        self, grad: Tensor, rows: Tensor, packed: Tensor, total: Tensor, grad_x: Tensor | None
    ) -> None:
        """Add these rows' parameter gradients to ``total``, and write their input gradients."""
        count, n_params = len(rows), self._packing.n_params
        wide = self._widen(rows, SLICE_ROWS if count > SLICE_ROWS else GRANULARITY)
        alive = self._alive(rows, packed)
        if (activation := self._last.activation) != IDENTITY:
            z = self._linear_output(wide, packed, alive, grad.new_empty(grad.shape, dtype=torch.float32))
            grad = activation_vjp(grad.float(), z, activation)
        if self._last.bias:
            total[n_params:] += grad.sum(0, dtype=torch.float32)

        # JIT sums with atomics, in any order.
        native = self._plain if torch.are_deterministic_algorithms_enabled() else self._native
        step = self._gradient_rows(jit=native is not self._plain)
        scale = self._scale(grad, wide, packed, step)
        scaled = wide.new_zeros((len(wide), pad16(self._last.n_out)), dtype=torch.float16)
        torch.mul(grad, alive * scale, out=scaled[:count, : self._last.n_out])

        # The native module decides by requires_grad which gradients to compute.
        weights = packed[:n_params].detach().requires_grad_(any(self.needs[1:]))
        for start in range(0, count, step):
            chunk = wide[start : start + step].detach().requires_grad_(grad_x is not None)
            with LOCK:
                context, out = native.fwd(chunk, weights)
                chunk_grad, weight_grad = native.bwd(
                    context, chunk, weights, out, scaled[start : start + step]
                )
                del context  # Its memory returns to the arena here.
            if weight_grad is not None:
                total[:n_params].addcdiv_(weight_grad, scale)
            if grad_x is not None:
                target = grad_x[start : start + step]
                torch.div(chunk_grad[: len(target), : target.shape[1]], scale, out=target)

    def _gradient_rows(self, *, jit: bool) -> int:
        """Gradients fade with depth. Fewer rows in a sum allow a larger scale, which keeps them in range."""
        fading = self._shape.hidden_layers * (2 if self._shape.activation == "sigmoid" else 1)
        rows = GRADIENT_ROWS >> min(max(fading - 5, 0), 6)
        return max(GRANULARITY, min(rows, JIT_GRADIENT_ROWS) if jit else rows)

    def _scale(self, grad: Tensor, wide: Tensor, packed: Tensor, step: int) -> Tensor:
        """The largest power of two at which ``step`` rows of weight gradients, all of one sign, fit fp16."""
        peaks = _finite(vector_norm(grad, math.inf, dim=1)).float()
        if len(peaks) > step:
            peaks = torch.nn.functional.pad(peaks, (0, -len(peaks) % step))
        mass = peaks.view(-1, min(step, len(peaks))).sum(1).amax(0, keepdim=True)
        # Hidden values are out of reach, so a sample of inputs and outputs stands for their size.
        sample = wide[:: len(wide) // GRANULARITY].contiguous()
        sizes = [vector_norm(_finite(ends).float(), dim=0) for ends in (sample, self._infer(sample, packed))]
        size = (torch.cat(sizes).amax() / math.sqrt(len(sample))).clamp_(min=1)
        aim = min(GRADIENT_SUM, 8.0 * len(grad))
        return (aim / (mass * size)).log2_().floor_().clamp_(-120, 120).exp2_()


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)
