"""Reading the parameters back out of the packed weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from mlpfuse.backends.cuda.chain.packed import Edge, PackedWeights
from mlpfuse.schedule.program import ABSENT


def _columns(edge: Edge, device: torch.device) -> Tensor:
    """Where each feature lies, as ``column_of`` in rows.cuh has it."""
    features = torch.arange(edge.width, device=device)
    within = features % (4 * edge.run)
    return features - within + within % edge.run // 2 * 8 + within // edge.run * 2 + within % 2


def unpack(packed: PackedWeights, buffer: Tensor) -> Iterator[Tensor]:
    """Each weight, then its bias if any."""
    lines, columns = buffer.view(-1, 8), [_columns(edge, buffer.device) for edge in packed.edges]
    for layer, ins, outs in zip(packed.layers, columns, columns[1:], strict=False):
        rows = layer.weight + outs // 8 * layer.out_stride + outs % 8
        yield lines[rows[:, None] + ins // 8 * layer.in_stride, ins % 8]
        if layer.bias != ABSENT:
            yield lines[layer.bias + outs, 0]
