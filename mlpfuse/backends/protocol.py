"""What every fused backend provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from mlpfuse.backends.device import Gpu
from mlpfuse.ir.workload import PLAIN, Layout, Workload


def contract_limit(torch_error: float) -> float:
    """The error that mlpfuse's own kernels may have, where PyTorch's is ``torch_error``."""
    return 2 * torch_error + 1e-6


class Runner(Protocol):
    """One workload, ready to launch. Autograd does not see inside these calls.

    ``x`` has any leading dimensions and at least one row. Results are new contiguous tensors, never views.
    Parameters are read at every call. Several threads may call one runner.

    A runner may set ``capturable = False`` where it is unsafe in a CUDA graph, and ``saves_params = True``
    where ``saved`` holds a copy of the parameters that ``backward`` reads in their place. It may have a
    context manager ``crowded()``, within which its numbers are checked.
    """

    workload: Workload

    def forward(self, x: Tensor, params: Sequence[Tensor]) -> Tensor: ...

    def forward_saving(self, x: Tensor, params: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, and whatever ``backward`` needs besides the input and the parameters."""

    def backward(
        self, grad: Tensor, x: Tensor, params: Sequence[Tensor], saved: Sequence[Tensor] | None
    ) -> list[Tensor | None]:
        """Gradients of the input and each parameter, in their dtypes; None for those not needed.

        ``grad`` and ``x`` are dense. With ``saved=None`` the runner computes again what it would have saved.
        """


class Backend(Protocol):
    """A way to run chains. All but ``missing``, ``version`` and ``prepare`` work without a GPU.

    With ``runs_blocks = True`` it is asked about a ``BlockWorkload`` too, and prepares a ``BlockRunner``.
    """

    name: str
    revision: int  # Raised by a change that alters speed, so that older timings are seen to be stale.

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

    def precompile(self, workload: Workload, gpu: Gpu, config: str) -> None:
        """Fill the on-disk cache that ``prepare`` reads, without touching the GPU. Raises on failure."""

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> Runner:
        """Compile and load all that the workload needs. Raises where this config cannot run."""
