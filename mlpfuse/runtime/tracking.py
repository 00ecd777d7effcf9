"""The dispatcher of a block with BatchNorm in training, which updates the running statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.private import hooks_on_saved_tensors, interception
from mlpfuse.runtime.describe import PLAIN_TYPES
from mlpfuse.runtime.dispatcher import SUBCLASS, Dispatcher


class Tracking(Dispatcher):
    """It is also given the modules. Their momentum is read at each call, since schedules change it."""

    def __call__(self, *tensors: Tensor, norms: Sequence[Any] = ()) -> Sequence[Tensor] | None:
        if why := interception():
            return self._decline(why)
        if hooks_on_saved_tensors():  # A checkpoint would update only some, where its recomputation ends.
            return self._decline("BatchNorm in training is not fused in a checkpoint or under like hooks")
        x, written = tensors[0], self.graph.written
        running = [*map(tensors.__getitem__, written)]
        if any(type(one) not in PLAIN_TYPES or one.is_nested for one in (x, *running)):
            return self._decline(SUBCLASS)
        if self._declines_unseen(x):
            return None
        if x.dim() < 2 or x.numel() <= x.shape[1]:
            return self._decline("BatchNorm in training needs two rows or more")
        dtype = getattr(tensors[self.graph.first_weight], "dtype", None)
        if any(one.requires_grad or one.dtype is not dtype for one in running):
            return self._decline("the running statistics need gradients, or differ in dtype from the layers")
        given = [*tensors]
        for at in written:  # A batch's variance may be beyond fp16, where the running one is not.
            given[at] = torch.empty_like(tensors[at], dtype=torch.float32)
        if outputs := super().__call__(*given):
            for module, *places in zip(norms, written[::2], written[1::2], strict=True):
                share = _count_batch(module)
                for at in places:  # Their versions stay, as in PyTorch, which saves them for a backward.
                    torch.add(given[at].mul_(share), tensors[at], alpha=1 - share, out=tensors[at].data)
        return outputs


def _count_batch(module: Any) -> float:
    """Gives its share in the running statistics."""
    if (count := module.num_batches_tracked) is None:
        return module.momentum or 0.0
    count.add_(1)
    return 1 / float(count) if module.momentum is None else module.momentum
