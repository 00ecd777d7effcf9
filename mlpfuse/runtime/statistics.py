"""The running statistics of BatchNorm in training. A runner gives only those of its batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mlpfuse.ir.graph import Graph


def refusal(graph: Graph, tensors: Sequence[Tensor]) -> str | None:
    x, dtype = tensors[0], getattr(tensors[graph.first_weight], "dtype", None)
    if x.dim() < 2 or x.numel() <= x.shape[1]:
        return "BatchNorm in training needs two rows or more"
    if any(tensors[at].requires_grad or tensors[at].dtype is not dtype for at in graph.written):
        return "the running statistics need gradients, or differ in dtype from the layers"
    return None


def update(running: Any, batch: Any, share: Any) -> None:
    """For a compiler to trace. Through ``data``, since a backward may have saved them."""
    running.data.copy_(batch * share + running.float() * (1 - share))
