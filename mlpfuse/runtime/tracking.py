"""The dispatcher of a block with BatchNorm in training, which updates the running statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.ir.graph import Graph
from mlpfuse.options import Options
from mlpfuse.private import hooks_on_saved_tensors, interception
from mlpfuse.runtime.describe import PLAIN_TYPES
from mlpfuse.runtime.dispatcher import SUBCLASS, Dispatcher


class Tracking(Dispatcher):
    """It is also given the modules. Their momentum is read at each call, since schedules change it."""

    def __init__(self, graph: Graph, options: Options, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(graph, options, ranks)
        means = (graph.param_names.index((at, "mean")) for at in graph.where("training_norm"))
        self._means = [graph.input_count + at for at in means]  # Each variance comes next.

    def __call__(self, *tensors: Tensor, norms: Sequence[Any] = ()) -> Sequence[Tensor] | None:
        if why := interception():
            return self._decline(why)
        if hooks_on_saved_tensors():  # A checkpoint would update only some, where its recomputation ends.
            return self._decline("BatchNorm in training is not fused in a checkpoint or under like hooks")
        x, running = tensors[0], [tensors[at + step] for at in self._means for step in (0, 1)]
        if any(type(one) not in PLAIN_TYPES or one.is_nested for one in (x, *running)):
            return self._decline(SUBCLASS)
        if self._declines_unseen(x):
            return None
        if x.dim() < 2 or x.numel() <= x.shape[1] or any(one.requires_grad for one in running):
            return self._decline(
                "BatchNorm in training needs two rows or more, and statistics that are buffers"
            )
        given = [*tensors]
        for at in self._means:
            given[at : at + 2] = map(torch.empty_like, tensors[at : at + 2])
        if outputs := super().__call__(*given):
            for at, module in zip(self._means, norms, strict=True):
                _update(module, tensors[at : at + 2], given[at : at + 2])
        return outputs


def _update(module: Any, running: Sequence[Tensor], batch: Sequence[Tensor]) -> None:
    share = module.momentum or 0.0
    if (count := module.num_batches_tracked) is not None:
        count.add_(1)
        share = 1 / float(count) if module.momentum is None else share
    for old, new in zip(running, batch, strict=True):
        old.data.lerp_(new, share)  # Their versions stay, as in PyTorch, which saves them for a backward.
