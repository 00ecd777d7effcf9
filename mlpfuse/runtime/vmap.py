"""Calls under ``torch.vmap``: over the inputs it adds rows, and over all parameters it makes an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.runtime.describe import Site

Outputs = Sequence[Tensor] | None


def beneath(
    site: Site, tensors: Sequence[Tensor], run: Callable[[Sequence[Tensor], int], Outputs]
) -> Outputs:
    """``run`` takes the tensors of the whole batch, and the number of members if they make an ensemble."""
    graph, count = site.graph, site.graph.input_count
    if private.MISSING or not private.transforms_active() or private.hooks_on_saved_tensors():
        return None
    if site.ranks or graph.channels_first or graph.is_indexed or graph.members:
        return None
    # Under a vmap dropout follows rules of its own, and autocast leaves biases in fp32.
    if graph.where(*DROPOUTS) or torch.is_autocast_enabled("cuda" if tensors[0].is_cuda else "cpu"):
        return None

    def whole_batch(wholes: Sequence[Tensor], mapped: Sequence[bool]) -> Outputs:
        if all(mapped[:count]) and not any(mapped[count:]):
            return run(wholes, 0)
        if not all(mapped[count:]) or not (members := len(wholes[count])):
            return None
        inputs = (x if mapped[at] else x.expand(members, *x.shape) for at, x in enumerate(wholes[:count]))
        return run(
            [*inputs, *(one.unsqueeze(1) if one.dim() == 2 else one for one in wholes[count:])], members
        )

    return private.beneath_vmap(whole_batch, tensors)
