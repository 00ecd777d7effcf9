"""The choice made at each call of a block: its kernels, or the original ops and the chains among them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mlpfuse import private
from mlpfuse.backends.autograd import dense
from mlpfuse.backends.blocks import autograd
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Block
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.options import Options
from mlpfuse.runtime import (
    block_ops,  # noqa: F401 (it registers the ops)
    describe_block,
    ops,
)
from mlpfuse.runtime.describe import PLAIN_TYPES, Unsupported, check_device
from mlpfuse.runtime.dispatcher import NO_STORAGE, BaseDispatcher, left_alone
from mlpfuse.runtime.route import BlockRoutes, Routes


class BlockDispatcher(BaseDispatcher):
    """Runs one block of a model, on tensors of one of ``ranks`` if that has any."""

    def __init__(self, chain: Block, options: Options, ranks: tuple[int, ...]) -> None:
        super().__init__(options)
        self.chain, self.ranks, self._count = chain, ranks, chain.input_count
        self._site = ops.site_text(chain, options, ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockDispatcher, (self.chain, self.options, self.ranks)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor] | None:
        """The block's outputs, or None where the caller should run the original ops."""
        if is_compiling():
            if not self._may_compile(tensors):
                return None
            outputs = torch.ops.mlpfuse.maybe_block(list(tensors), self._site, False)
            return outputs or None  # The list is empty where the tensors do not fit the block.
        if reason := private.interception():
            return self._decline(reason)
        params = tensors[self._count :]
        if not all(type(tensor) in PLAIN_TYPES for tensor in tensors[: self._count]):
            return self._decline("an input is a tensor subclass, or no tensor")
        try:
            inputs, channels_first = describe_block.arranged(self.chain, tensors[: self._count])
            inputs = [*map(dense, inputs)]
            x, where = inputs[0], "cuda" if inputs[0].is_cuda else "cpu"
            shape = describe_block.positions(x, channels_first)
            rows, plane = math.prod(shape), math.prod(shape[1:]) if channels_first else 0
            call = (
                channels_first,
                plane % 8 == 0,
                x.dim(),
                torch.is_grad_enabled(),
                torch.is_autocast_enabled(where) and torch.get_autocast_dtype(where),
                tf32_enabled() and (not self.chain.channels_first or describe_block.convolves_in_tf32()),
                *[
                    (one.device, one.dtype, one.shape[1 if channels_first else -1], one.requires_grad)
                    for one in inputs
                ],
            )
        except Unsupported as why:
            return self._decline(str(why))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            return self._decline(NO_STORAGE)
        if channels_first and (why_not := describe_block.plane_obstacle(plane, self.options)):
            return self._decline(why_not)
        routes = self._routes_for(call, params, inputs, channels_first, plane)
        if isinstance(routes, str):
            return self._decline(routes)
        heads = len(self.chain.outputs) > 1 and routes.workload.training
        if heads and any(map(private.has_gradient_hooks, params)):
            return self._decline("a parameter has a gradient hook, which an unused head would call with None")
        if x.is_cuda and x.device.index != private.current_device():
            with torch.cuda.device(x.device):
                return self(*tensors)
        route = self._route(routes, rows)
        if not route or not route.segments:
            return None
        outputs = autograd.call(route.segments[0].runner, (*inputs, *params), self._note_unfused)
        return (
            outputs
            if channels_first is self.chain.channels_first
            else [*map(autograd.to_channels_first, outputs)]
        )

    def traced(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The block as a registered op, for a graph that is being compiled."""
        return torch.ops.mlpfuse.maybe_block(list(tensors), self._site, True)

    def sized(self, tensors: Sequence[Tensor]) -> Block | None:
        """The block with the widths of these inputs, if they fit it."""
        try:
            return describe_block.sized(self.chain, tensors, channels_first=self.chain.channels_first)
        except Unsupported:
            return None

    def predict(
        self, x: Tensor, rest: Sequence[Tensor], gpu: str | None = None, *, training: bool
    ) -> Decision:
        """What a call like this would do, on the GPU named if one is. Nothing is launched or timed."""
        try:
            if private.MISSING:
                raise Unsupported(private.MISSING)
            if gpu is None:
                check_device(x, rest, self.options)
            workload, _, rows = describe_block.call_of(
                self.chain,
                self.ranks,
                (x, *rest),
                self.options,
                training=training,
                on_gpu=gpu is not None or x.is_cuda,
            )
        except Unsupported as reason:
            return left_alone(str(reason))
        return self._predicted(workload, rows, gpu or x.device)

    def _describe(
        self, params: Sequence[Tensor], inputs: Sequence[Tensor], channels_first: bool, plane: int
    ) -> Routes:
        tensors = (*inputs, *params)
        x, needs = tensors[0], tuple(tensor.requires_grad for tensor in tensors)
        training = torch.is_grad_enabled() and any(needs)
        check_device(x, tensors[1:], self.options)
        workload = describe_block.workload_of(
            self.chain,
            self.ranks,
            tensors,
            self.options,
            channels_first=channels_first,
            training=training,
            on_gpu=x.is_cuda,
        )
        layout = describe_block.layout_of(workload, tensors, plane, needs if training else None)
        return BlockRoutes(workload, layout, x.device, self.options)
