"""The dispatcher of an ensemble whose members are networks of their own."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.saving import saved_by_torch
from mlpfuse.options import Options
from mlpfuse.private import hooks_on_saved_tensors, interception
from mlpfuse.runtime import describe
from mlpfuse.runtime.arrange import Unsupported
from mlpfuse.runtime.describe import PLAIN_TYPES
from mlpfuse.runtime.dispatcher import SUBCLASS, Dispatcher, left_alone, mode_of

#: With more, each member fills the GPU by itself, and may have faster kernels of its own.
MOST_ROWS = 8192

_facts = operator.attrgetter("__class__", "dtype", "device", "shape", "layout", "requires_grad")


class Siblings(Dispatcher):
    """It takes the inputs and then each member's parameters, and gives each member's output."""

    def __init__(self, graph: Graph, options: Options, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(graph, options, ranks)
        self._checked: dict[Hashable, set[int]] = {}

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor] | None:
        if why := interception():
            return self._decline(why)
        if hooks_on_saved_tensors():
            return self._decline(
                "in a checkpoint or under hooks on saved tensors, its members run one by one"
            )
        try:
            inputs = self._shared(tensors)
            if self.declines_unseen(inputs[0]):
                return None
            whole = [*inputs, *self._stacks(tensors)]
        except Unsupported as why:
            return self._decline(str(why))
        if not (outputs := super().__call__(*whole)):
            return None
        if not outputs[0].requires_grad:
            return outputs[0].unbind()
        return _apart(outputs[0], [one for at in self._saved(whole) for one in self._parts(tensors, at)])

    def _parts(self, tensors: Sequence[Tensor], at: int) -> Sequence[Tensor]:
        """Those that make the ensemble's tensor at this place."""
        return tensors[at : at + 1] if at < self._count else tensors[at :: len(self.graph.param_names)]

    def _shared(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = tensors[: self._count]
        if any(type(x) not in PLAIN_TYPES or x.is_nested or x.layout != torch.strided for x in inputs):
            raise Unsupported(SUBCLASS)
        if not inputs[0].dim() or inputs[0].shape[:-1].numel() > MOST_ROWS:
            raise Unsupported(f"networks on one input run as an ensemble only on up to {MOST_ROWS:,} rows")
        return [x.expand(self.graph.members, *x.shape) for x in inputs]

    def _stacks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        roles = [self._parts(tensors, self._count + at) for at in range(len(self.graph.param_names))]
        for like in roles:
            plain = {*map(type, like)} <= {*PLAIN_TYPES} and like[0].layout == torch.strided
            if not plain or len({*map(_facts, like)}) > 1:
                raise Unsupported("its members' parameters differ in kind, or in whether they are trained")
        stacks = (torch.stack([*like]) for like in roles)
        return [one if one.dim() > 2 else one.unsqueeze(1) for one in stacks]

    def _whole(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*self._shared(tensors), *self._stacks(tensors)]

    def _saved(self, whole: Sequence[Tensor]) -> set[int]:
        """The places of those that PyTorch's own ops would save."""
        needs = tuple(one.requires_grad for one in whole)
        key = mode_of(whole[0]), needs, *(one.dtype for one in whole)
        if key not in self._checked:
            job, _ = describe.call_of(self, whole, training=True)
            self._checked[key] = saved_by_torch(job.workload, needs)[0]
        return self._checked[key]

    def sized(self, tensors: Sequence[Tensor]) -> Graph:
        try:
            return super().sized(self._whole(tensors))
        except Unsupported:
            return self.graph.without_expected_widths()

    def predict(self, tensors: Sequence[Tensor], gpu: str | None = None) -> Decision:
        try:
            return super().predict(self._whole(tensors), gpu)
        except Unsupported as why:
            return left_alone(str(why))


class _Apart(torch.autograd.Function):
    """The kernels ran on copies, so this saves the originals, for a change in place to raise."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, checked: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*checked)
        return y.detach().unbind()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        ctx.saved_tensors  # noqa: B018 (reading them checks their versions)
        return torch.stack(grads), None


_apart = super(torch.autograd.Function, _Apart).apply
