"""What every fused backend provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from mlpfuse.backends.device import Gpu
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import PLAIN, DType, Layout, Precision, Workload

#: A graph of primitives, compiled. It keeps nothing between calls, and autograd does not see inside it.
#: It takes a dense tensor for each input, with at least one row, and gives new contiguous ones.
#: An input that no output needs is never read, and may be None.
Program = Callable[[Sequence[Tensor]], list[Tensor]]


def contract_limit(torch_error: float) -> float:
    """The error that mlpfuse's own kernels may have, where PyTorch's is ``torch_error``."""
    return 2 * torch_error + 1e-6


class Saved(NamedTuple):
    """A buffer that a forward fills for the backward."""

    size: int
    dtype: torch.dtype
    per_row: bool = False  # It has ``size`` columns for each row. Otherwise it is flat.


class Recalled(NamedTuple):
    """What a forward saw, whatever has been changed in place since."""

    params: dict[int, Tensor]  # By their place among the tensors.
    #: From an op and its result as computed now, to that result as far as derivatives depend on it.
    value: Callable[[int, Tensor], Tensor | None] = lambda at, result: None


class Runner(ABC):
    """One workload, ready to launch. Autograd does not see inside these calls, and any thread may make them.

    ``tensors`` are the inputs, the parameters and then the masks of dropouts. Inputs have any leading
    dimensions and at least one row. Parameters are read at every call. Results are new and contiguous,
    but the gradient of a transposed weight may be transposed too.
    """

    reads: tuple[int, ...] = (0,)  # The tensors that the backward reads.
    saves: tuple[Saved, ...] = ()
    capturable = True  # It is safe in a CUDA graph.

    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.workload, self.layout, self.needs = workload, layout, layout.needed(workload)

    @abstractmethod
    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The outputs, and the buffers of ``saves``."""

    @abstractmethod
    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The gradient of each input and parameter, or None where it is not needed. All given is dense."""

    @abstractmethod
    def recall(self, tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> Recalled:
        """With the tensors of ``reads``, enough for torch ops to find the gradients."""

    def crowded(self) -> AbstractContextManager[None]:
        """Within this, a small batch runs the code that otherwise only a large or rare one would."""
        return nullcontext()


class Backend(Protocol):
    """A way to run graphs. All but ``missing``, ``version`` and ``prepare`` work without a GPU."""

    name: str
    revision: int  # Raised by a change that alters speed, so that older timings are seen to be stale.
    runs_blocks: bool  # Otherwise it is asked about chains alone.
    runs_derivatives: bool  # Otherwise it need not have ``program_refusal`` and ``program``.

    def missing(self) -> str | None:
        """Why this machine cannot use the backend, with the remedy; None if it can."""

    def version(self) -> str | None:
        """The version of the library behind the backend."""

    def refusal(self, workload: Workload, gpu: Gpu) -> str | None:
        """Why the backend cannot run this workload as one span; None if it can."""

    def configs(self, workload: Workload, gpu: Gpu) -> tuple[str, ...]:
        """The launch configs worth timing, best guess first. A name means the same for every chain."""

    def padded_widths(self, workload: Workload) -> tuple[int, ...]:
        """The widths that the backend really computes with."""

    def error_limit(self, workload: Workload, torch_error: float, *, gradient: bool) -> float:
        """The relative L2 error against float64 that is allowed where PyTorch's own is ``torch_error``."""

    def precompile(self, workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> None:
        """Fill the on-disk cache that ``prepare`` reads, without touching the GPU. Raises on failure."""

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> Runner:
        """Compile and load all that the workload needs. Raises where this config cannot run."""

    def program_refusal(self, graph: Graph, precision: Precision, gpu: Gpu) -> str | None:
        """Why the backend cannot run this graph of primitives; None if it can."""

    def program(
        self,
        graph: Graph,
        precision: Precision,
        input_dtypes: tuple[DType | Literal["u8"], ...],
        output_dtypes: tuple[DType, ...],
        device: torch.device,
    ) -> Program:
        """Compile and load a graph of primitives. Several threads may do so at once."""
