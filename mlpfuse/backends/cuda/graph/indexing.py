"""What a pass needs where rows have other places than their own: a check of the indices, and the tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.backends.cuda.graph.values import Pick, Table
from mlpfuse.backends.cuda.source import Build

_THREADS, _MOST_BLOCKS = 256, 1024

#: A pass's tensors, by their places among its graph's inputs.
Given = Sequence[Tensor] | Mapping[int, Tensor]


def build(picks: Sequence[Pick]) -> Build:
    return Build.of(
        "graph_indices", {"BFLOAT": False, "WRAPS": tuple(pick.wraps for pick in picks)}, _THREADS
    )


def fields(picks: Sequence[Pick], given: Given, like: Tensor, rows: int, check: Any) -> list[int]:
    """For each pick, the address of its indices and the number of nodes. ``check`` is the kernel, or None."""
    found: list[int] = []
    for index, table, *_ in picks:
        found += (given[index].data_ptr(), len(given[table])) if index >= 0 else (0, rows // len(like))
    if check:
        check.launch(min(-(-rows // _THREADS), _MOST_BLOCKS), rows, *found)
    return found


def start(table: Table, width: int, dtype: torch.dtype, given: Given, like: Tensor) -> Tensor:
    """All of it but what the kernels add. That is summed in fp32 whatever its dtype."""
    if table.access == "planes":
        return like.new_empty((len(like), width, *like.shape[1:-1]), dtype=dtype)
    if table.copies > 1:
        copies = like.new_zeros(table.copies, *given[table.like].shape, dtype=torch.float32)
        for at in table.tensors:
            copies[0] += given[at]
        return copies
    if not table.tensors:
        return given[table.like].new_zeros(given[table.like].shape, dtype=torch.float32)
    first, *others = map(given.__getitem__, table.tensors)
    total = first.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for other in others:
        total += other
    return total


def finish(table: Table, total: Tensor, dtype: torch.dtype) -> Tensor:
    return (total.sum(0) if table.copies > 1 else total).to(dtype)
