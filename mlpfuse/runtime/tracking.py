"""The dispatcher of a block with BatchNorm in training, which updates the running statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mlpfuse.private import hooks_on_saved_tensors, interception
from mlpfuse.runtime.compiling import traced
from mlpfuse.runtime.describe import PLAIN_TYPES
from mlpfuse.runtime.dispatcher import SUBCLASS, Dispatcher
from mlpfuse.runtime.statistics import refusal, update


class Tracking(Dispatcher):
    """It is also given the modules. Their momentum is read at each call, since schedules change it."""

    def __call__(self, *tensors: Tensor, norms: Sequence[Any] = ()) -> Sequence[Tensor] | None:
        if is_compiling():
            found = traced(self, tensors)
            return None if found is None else _updated(found, norms)
        if why := interception():
            return self._decline(why)
        if hooks_on_saved_tensors():  # A checkpoint would update only some, where its recomputation ends.
            return self._decline("BatchNorm in training is not fused in a checkpoint or under like hooks")
        x, written = tensors[0], self.graph.written
        running = [*map(tensors.__getitem__, written)]
        if any(type(one) not in PLAIN_TYPES or one.is_nested for one in (x, *running)):
            return self._decline(SUBCLASS)
        if self.declines_unseen(x):
            return None
        if why := refusal(self.graph, tensors):
            return self._decline(why)
        given = [*tensors]
        for at in written:  # A batch's variance may be beyond fp16, where the running one is not.
            given[at] = torch.empty_like(tensors[at], dtype=torch.float32)
        if outputs := super().__call__(*given):
            for module, *places in zip(norms, written[::2], written[1::2], strict=True):
                share = float(_count_batch(module))
                for at in places:  # Their versions stay, as in PyTorch, which saves them for a backward.
                    torch.add(given[at].mul_(share), tensors[at], alpha=1 - share, out=tensors[at].data)
        return outputs


def _updated(found: Sequence[Tensor], norms: Sequence[Any]) -> Sequence[Tensor]:
    """Dynamo traces this. Each norm's mean and variance follow the outputs."""
    count = len(found) - 2 * len(norms)
    for index, module in enumerate(norms):
        share = _count_batch(module)
        update(module.running_mean, found[count + 2 * index], share)
        update(module.running_var, found[count + 2 * index + 1], share)
    return found[:count]


def _count_batch(module: Any) -> float | Tensor:
    """Gives its share in the running statistics."""
    if (count := module.num_batches_tracked) is None:
        return module.momentum or 0.0
    count.add_(1)
    return 1 / count.double() if module.momentum is None else module.momentum
