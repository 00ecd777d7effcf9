"""Calls to time: a block on random data, run as a model would run it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.autotune.steps import BaseStage, pause_for_dispatcher
from mlpfuse.autotune.timer import Step
from mlpfuse.backends.blocks import autograd, check, reference
from mlpfuse.ir.workload import BlockWorkload

#: Convolutions are timed on planes of this many positions, or on one smaller plane.
PLANE = 4096

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class BlockStage(BaseStage):
    workload: BlockWorkload

    def __init__(self, workload: BlockWorkload, device: torch.device) -> None:
        super().__init__(workload, device)
        trainable = workload.chain.trainable[workload.chain.input_count :]
        params = check.sample_params(workload, self._generator)
        self.params = [param.requires_grad_(flag) for param, flag in zip(params, trainable, strict=True)]

    def whole(self, runner: Any, hooks: bool) -> Forward:
        """In torch ops where there is no runner. Modules would cost more, so this errs in their favour."""

        def fused(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            pause_for_dispatcher()
            return autograd.call(runner, tensors)

        return fused if runner else lambda tensors: reference.run_workload(self.workload, tensors)

    def step(self, forward: Forward, rows: int) -> Step:
        workload, block = self.workload, self.workload.chain

        def values(at: int, bound: float) -> Tensor:
            width = block.sizes[at]
            shape = (
                (max(1, rows // PLANE), width, min(rows, PLANE)) if block.channels_first else (rows, width)
            )
            return self._random(shape, workload.dtypes[at], bound)

        tensors = [values(at, 1.7).requires_grad_(workload.training) for at in range(block.input_count)]
        tensors += self.params
        if not workload.training:
            return lambda: forward(tensors)
        grads, leaves = (
            [values(at, 0.01) for at in block.outputs],
            [one for one in tensors if one.requires_grad],
        )
        return lambda: torch.autograd.grad(forward(tensors), leaves, grads)
