"""What runners share: how rows are shared out, and the tensors for results and gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.private import allocator, backward_id
from mlpfuse.schedule.tiling import round_up

#: Tensor cores round their running sums toward zero, which over more rows than this would show.
MOST_ROWS_SUMMED = 2**15
#: The most programs along the second side of a grid. It matters from 2^31 rows on.
MOST_SUMMING = 2**16 - 1
#: A program's partial sums are written once and read once, which fewer rows would not repay.
LEAST_ROWS_SUMMED = 256
#: A backward through saved activations goes in pieces only where its scratch would be larger than this.
SMALL_SCRATCH_BYTES = 2**26


class Spent(list[Tensor]):
    """Saved buffers that the caller is done with. A backward may remove each, to free it after its use."""

    for_good = False  # Nothing else holds them, and they have been held since the forward.


#: For each device, the latest backward pass and the bytes of saved buffers that it has freed.
_freed: dict[torch.device, tuple[int, int]] = {}


def freed_before(saved: Sequence[Tensor]) -> int:
    """The bytes that this backward pass has freed so far, which it can fill again within its peak.

    ``saved`` are counted for the next to ask. Deterministic mode gets none: the room sets the order of sums,
    and retained graphs, checkpoints and other threads would change it.
    """
    if not (isinstance(saved, Spent) and saved.for_good) or torch.are_deterministic_algorithms_enabled():
        return 0
    device, now = saved[0].device, backward_id()
    latest, before = _freed.get(device, (now, 0))
    before *= latest == now
    _freed[device] = now, before + sum([one.nbytes for one in saved])
    return before


def summing_count(rows: int, least_rows: int, at_once: int) -> int:
    """How many programs sum over the rows, where the GPU runs ``at_once`` of them together."""
    at_once = max(1, at_once)
    return min(-(-rows // least_rows), at_once * -(-rows // (at_once * MOST_ROWS_SUMMED)), MOST_SUMMING)


def piece_rows(rows: int, pitch: int, widest: int, size: int) -> int:
    """Rows taken at once, so that their gradients fill no more memory than PyTorch's for one layer."""
    if rows * pitch * size <= SMALL_SCRATCH_BYTES:
        return rows
    pieces = -(-pitch // widest)
    return min(rows, round_up(max(-(-rows // pieces), SMALL_SCRATCH_BYTES // (pitch * size)), 256))


class Matrices:
    """Contiguous tensors, in a third of the host time of ``new_empty``."""

    def __init__(self, device: torch.device) -> None:
        self.empty = allocator(device)

    def matrix(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty((rows, width), (width, 1), dtype)

    def like(self, x: Tensor, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """With the leading dimensions of ``x``, which make up ``rows``."""
        if x.dim() == 2:
            return self.empty((rows, width), (width, 1), dtype)
        return x.new_empty((*x.shape[:-1], width), dtype=dtype)


class Gradients:
    """Kernels write them as contiguous, whatever the strides of the parameters."""

    def __init__(self, workload: Workload, layout: Layout, device: torch.device) -> None:
        self._needs_input, *self._needs = layout.needed(workload)
        shapes = zip(workload.graph.param_shapes, self._needs, strict=True)
        dtype = DTYPES[workload.param_dtype]
        self._forms = [(shape, (*shape[1:], 1), dtype) for shape, needed in shapes if needed]
        self._empty = allocator(device)

    def of_input(self, x: Tensor) -> Tensor:
        """Where it is not needed, no kernel writes it, and the input only fills the argument."""
        return torch.empty_like(x) if self._needs_input else x

    def new(self) -> list[Tensor]:
        """Those of the parameters that are needed."""
        empty = self._empty
        return [empty(*form) for form in self._forms]

    def result(self, x_grad: Tensor, grads: list[Tensor]) -> list[Tensor | None]:
        """What ``Runner.backward`` returns."""
        first = x_grad if self._needs_input else None
        if len(grads) == len(self._needs):
            return [first, *grads]
        found = iter(grads)
        return [first, *(next(found) if needed else None for needed in self._needs)]
