"""Autograd for every backend's runner."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, zip_longest
from typing import Any, cast

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.buffers import Spent
from mlpfuse.backends.protocol import Runner
from mlpfuse.ir import reference
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.saving import saved_by_torch

UNORDERED = "in deterministic mode PyTorch sums by index, since the kernels do so in no fixed order"


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy where it is not contiguous and aligned, or its sign is only a flag."""
    address = tensor.data_ptr()  # Zero for the gradients that autograd knows to be all zeros.
    if tensor.is_contiguous() and address and not address % 16 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def all_dense(tensors: Sequence[Tensor]) -> bool:
    """Whether ``dense`` would copy none of them."""
    return (
        all(map(Tensor.is_contiguous, tensors))
        and all(addresses := [*map(Tensor.data_ptr, tensors)])
        and not (math.gcd(*addresses) % 16 or any(map(Tensor.is_neg, tensors)))
    )


@contextlib.contextmanager
def thawed(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Parameters that were frozen after the forward keep their edges, for they may be unfrozen in time."""
    frozen = [one for one in tensors if not one.requires_grad]
    try:
        for one in frozen:
            one.requires_grad_()
        yield
    finally:
        for one in frozen:
            one.requires_grad_(False)


class Fused:
    """A runner as a function of the inputs and parameters, which autograd takes for the original ops.

    ``on_unfused`` hears of each backward that has to go through torch ops.
    """

    frees_inputs = True  # Not under a compiler, which decides for itself what stays alive.

    def __init__(self, runner: Runner, on_unfused: Callable[[], None] | None = None) -> None:
        self.runner, self.workload, self.on_unfused = runner, runner.workload, on_unfused
        workload, graph = runner.workload, runner.workload.graph
        self._count, self._has_masks = graph.input_count, bool(graph.where(*DROPOUTS))
        self.first_weight, self._scatters = graph.first_weight, graph.scatters(runner.needs)
        checked, self.keeps_output = saved_by_torch(workload, runner.needs)
        #: No derivative depends on their values, or the runner recalls those. So their memory is let go.
        self.freed = tuple(at for at in range(self._count) if at not in runner.reads and self.frees_inputs)
        #: Saved so that a change in place raises where PyTorch's would. The first are also read.
        self.kept = (*runner.reads, *sorted(checked.difference(runner.reads, self.freed)))
        self.watched = tuple(at for at in self.freed if at in checked)  # Of these, only the version is saved.
        self.reads, self.shows_output = runner.reads, False  # What ``backward`` is handed.
        self._loose = tuple(at for at, need in enumerate(runner.needs) if need and at not in self.kept)
        # The caller may change in place an input that PyTorch would not have saved.
        self._inputs = [
            (at, DTYPES[dtype], at in runner.reads and at not in checked)
            for at, dtype in enumerate(workload.input_dtypes)
        ]
        bases = (graph.ops[at].args[0] for at in graph.where("index_add") if self.frees_inputs)
        #: Only their shapes are read, so an alias with a version of its own does for a copy.
        self._bases = {at for at in bases if len(graph.users[at]) == 1}
        self.forward = runner.forward
        # Such a model has more range than fp16, and so no scaler of its own.
        self._scales = workload.precision == "fp16" and workload.baseline != "fp16"

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """In inference the inputs must lie as the runner's layout says."""
        if self._has_masks:
            tensors = (*tensors, *self.draw_masks(tensors[0]))
        if not self.workload.training:
            return self.forward(tensors)[0]
        return _apply(self, *self.for_saving(*tensors))

    def for_saving(self, *given: Tensor) -> list[Tensor]:
        tensors = list(given)
        for at, dtype, copies in self._inputs:
            if at in self._bases and not tensors[at].is_inference():  # No alias of one can be saved.
                tensors[at] = private.untracked_view(tensors[at], tensors[at].shape)
            elif copies or tensors[at].dtype is not dtype:
                tensors[at] = self.copied(tensors[at], dtype)
        return tensors

    def copied(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def draw_masks(self, like: Tensor) -> list[Tensor]:
        return reference.draw_masks(self.workload, like)

    def places(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """For a backward through torch ops, the tensors' places in autograd's graph as they are now."""
        found: list[Tensor | None] = [*tensors]
        for at in self.freed:
            if not self.runner.needs[at]:  # A leaf that needs a gradient is held by the graph anyway.
                found[at] = None
        if movable := [at for at in self._loose if tensors[at].grad_fn]:  # By a change in place.
            with torch.enable_grad():
                for at in movable:
                    view = private.untracked_view(tensors[at], tensors[at].shape)
                    found[at] = _emptied(view) if at in self.freed else view
        return found

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The runner's backward, on output gradients of any layout and scale."""
        if not self._scales:
            return self.runner.backward([*map(dense, grads)], read, saved)
        sizes = (torch.linalg.vector_norm(grad, math.inf).float() for grad in grads)
        size = functools.reduce(torch.maximum, sizes).nan_to_num(1.0, 1.0).clamp(min=1e-30)
        scale = torch.exp2(-size.log2().ceil())
        found = self.runner.backward([dense(grad * scale) for grad in grads], read, saved)
        return [None if one is None else one.div_(scale) for one in found]

    def can_launch(self, grads: Sequence[Tensor]) -> bool:
        """Not where the gradients are batched, a mode is watching the ops, or sums must be in order."""
        if self._scatters and torch.are_deterministic_algorithms_enabled():
            return False
        return all(map(private.has_storage, grads)) and not private.interception()

    def restored(self, at: int | None, tensor: Tensor) -> Tensor:
        """A saved tensor as it was, since hooks may change its layout or dtype. A buffer has no place."""
        if at is None or at >= len(self.runner.needs):
            return dense(tensor if at is None else tensor.bool())
        if at < self._count:
            return dense(tensor.to(self._inputs[at][1]))
        tensor = tensor.to(DTYPES[self.workload.param_dtype])
        strides = self.runner.layout.param_strides
        if strides is None or tensor.stride()[:2] == strides[at - self._count]:
            return tensor if strides else dense(tensor)
        return _with_strides(tensor, strides[at - self._count])

    def through_torch(
        self, grads: Sequence[Tensor | None], given: Sequence[Tensor | None], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Gradients that can be differentiated and batched, at the values that the forward saw."""
        if self.on_unfused:
            self.on_unfused()
        differentiable, needs = torch.is_grad_enabled(), self.runner.needs
        like = next(grad for grad in grads if grad is not None)
        if (last := self.workload.graph.ops[-1]).kind == "index_add":  # Its indices have the rows.
            like = cast(Tensor, given[last.args[1]])
        tensors = [
            self._blank(at, one, like) if at in self.freed else cast(Tensor, one)
            for at, one in enumerate(given)
        ]
        with torch.no_grad():
            params, value = self.runner.recall(tensors, saved)
        linked = compress(tensors, needs)
        with thawed(linked), torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            # Without aliases, a tied weight or an input made from a weight would be counted twice.
            aliases = [
                _at_value(one.view_as(one) if needed else one.detach(), params.get(at))
                for at, (one, needed) in enumerate(zip_longest(tensors, needs))
            ]
            outputs = reference.run(self.workload, aliases, lambda at, y: _at_value(y, value(at, y.detach())))
        used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
        wanted = [alias for alias, needed in zip(aliases, needs, strict=False) if needed]
        ends, given = zip(*used, strict=True)
        found = iter(torch.autograd.grad(ends, wanted, given, create_graph=differentiable, allow_unused=True))
        return [next(found) if needed else None for needed in needs]

    def _blank(self, at: int, tensor: Tensor | None, like: Tensor) -> Tensor:
        """Zeros for an input that was let go, at its place in the graph."""
        graph = self.workload.graph
        zero = torch.zeros((), dtype=self._inputs[at][1], device=like.device)
        zeros = zero.expand(reference.shaped(graph, like, graph.sizes[at]))
        if tensor is not None and not tensor.is_leaf:
            tensor.data = zeros
        return zeros if tensor is None else tensor


def _emptied(alias: Tensor) -> Tensor:
    """It keeps its version and its place in autograd's graph."""
    alias.data = alias.new_empty(0)
    return alias


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Only vectors are read where they lie, and an expanded one has a single value."""
    (stride,) = strides
    return dense(tensor).repeat_interleave(max(stride, 1)).as_strided(tensor.shape, strides)


def _at_value(tensor: Tensor, value: Tensor | None) -> Tensor:
    """With the tensor's place in autograd's graph, and this value."""
    if value is None:
        return tensor
    copy = tensor.clone()
    copy.detach().copy_(value.view(copy.shape) if value.dim() != copy.dim() else value)
    return copy


def _like_parameter(grad: Tensor | None, param: Tensor) -> Tensor | None:
    """A convolution's weight has further dimensions of size 1, whose strides tell its memory format."""
    if grad is None or grad.dim() == param.dim():
        return grad
    return grad.as_strided(param.shape, param.stride()) if param.is_contiguous() else grad.view(param.shape)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = fused.forward(tensors)
        kept, places = [*map(tensors.__getitem__, fused.kept)], fused.places(tensors)
        hooked = private.hooks_on_saved_tensors()
        packed: dict[int, Tensor] = {}
        if hooked and not private.checkpoint_frame():  # A hook that compresses would not know their format.
            packed = {at: saved[at] for at, kind in enumerate(fused.runner.saves) if not kind.per_row}
            saved = [None if at in packed else one for at, one in enumerate(saved)]  # type: ignore[misc]
        if hooked:  # A checkpoint must be able to free them. PyTorch checks no versions here.
            places = [None if at in fused.kept else one for at, one in enumerate(places)]
        elif fused.watched:
            kept += [_emptied(tensors[at].detach()) for at in fused.watched]
        ctx.state = fused, places, hooked, packed
        ctx.save_for_backward(*saved, *kept, *outputs * fused.keeps_output)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        held = ctx.saved_tensors
        fused, tensors, hooked, packed = ctx.state
        count = len(fused.runner.saves)
        saved, held = Spent(held[:count]), held[count:]
        if not private.keeps_graph():
            ctx.state, saved.for_good = None, not hooked
            ctx.maybe_clear_saved_tensors()
        read = held[: len(fused.reads)]
        if hooked:
            unpacked = dict(zip(fused.kept, held, strict=False))
            tensors = [unpacked.get(at, tensor) for at, tensor in enumerate(tensors)]
            read = [*map(fused.restored, fused.reads, read)]
            kinds = enumerate(fused.runner.saves)
            saved[:] = [fused.restored(None, packed.get(at, saved[at]).to(kind.dtype)) for at, kind in kinds]
        if not torch.is_grad_enabled() and fused.can_launch(grads):
            found = fused.backward(
                grads, read, (*saved, *held[-len(grads) :]) if fused.shows_output else saved
            )
            if tensors[fused.first_weight].dim() > 2:
                first = fused.workload.graph.input_count
                found[first:] = map(_like_parameter, found[first:], tensors[first:])
        elif any(grad is not None for grad in grads):
            found = fused.through_torch(grads, tensors, saved)
        else:
            found = []
        return None, *found, *[None] * (len(tensors) - len(found))


#: Without the wrapper in Python, whose work the dispatcher has done.
_apply = super(torch.autograd.Function, _Function).apply
