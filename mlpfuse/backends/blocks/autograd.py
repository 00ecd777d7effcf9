"""Autograd for a block's runner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.autograd import STALE_WEIGHT, dense, range_scale
from mlpfuse.backends.blocks.reference import draw_masks, run_workload
from mlpfuse.ir.graph import Block
from mlpfuse.ir.workload import BlockWorkload

if TYPE_CHECKING:
    from mlpfuse.backends.triton.graph.runner import BlockRunner


def gradients(
    runner: BlockRunner,
    grads: Sequence[Tensor],
    tensors: Sequence[Tensor],
    masks: Sequence[Tensor],
    saved: Sequence[Tensor],
) -> list[Tensor | None]:
    """The runner's backward, on output gradients of any layout and scale."""
    scale = range_scale(runner.workload, grads)
    if scale is None:
        return runner.backward([dense(grad) for grad in grads], tensors, masks, saved)
    found = runner.backward([dense(grad * scale) for grad in grads], tensors, masks, saved)
    return [None if one is None else one.div_(scale) for one in found]


def gradients_by_torch(
    workload: BlockWorkload,
    grads: Sequence[Tensor | None],
    tensors: Sequence[Tensor],
    masks: Sequence[Tensor],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Through torch ops, which can be differentiated and batched, and can leave out an unused output."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [tensor.view_as(tensor) for tensor in tensors]  # A tied weight would be counted twice.
        pairs = zip(run_workload(workload, aliases, masks), grads, strict=True)
    used = [(y, grad) for y, grad in pairs if grad is not None]
    if not used:
        return [None] * len(tensors)
    outputs, given = zip(*used, strict=True)
    wanted = [alias for alias, needed in zip(aliases, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=differentiable, allow_unused=True))
    return [next(found) if needed else None for needed in needs]


def _versions(loose: dict[int, Tensor]) -> dict[int, int]:
    """A tensor that was made in inference mode has no counter, and cannot be changed outside it."""
    counted = {at: tensor for at, tensor in loose.items() if not tensor.is_inference()}
    return dict(zip(counted, private.versions(counted.values()), strict=True))


def _require_unchanged(
    block: Block, grads: Sequence[Tensor | None], before: dict[int, int], now: dict[int, int]
) -> None:
    """Only what shapes these gradients counts, so one head may be stepped before another's backward."""
    shaping = block.shaping(at for at, grad in zip(block.outputs, grads, strict=True) if grad is not None)
    if any(shaping[at] and now[at] != version for at, version in before.items()):
        raise RuntimeError(STALE_WEIGHT)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[BlockRunner, Callable[[], None] | None], *tensors: Tensor) -> Any:
        runner = job[0]
        masks = draw_masks(runner.workload, tensors[0])
        outputs, saved = runner.forward(tensors, masks)
        # The caller may change in place what PyTorch would not have saved, such as a residual. Only a
        # backward through torch ops reads those tensors, so only that one minds.
        strict = private.hooks_on_saved_tensors()
        unread = ((at, tensor) for at, tensor in enumerate(tensors) if not runner.reads[at])
        ctx.loose = {at: tensor for at, tensor in unread if not strict or tensor.is_inference()}
        ctx.job, ctx.counts, ctx.versions = job, (len(masks), len(saved)), _versions(ctx.loose)
        ctx.shapes = [tensor.shape for tensor in tensors]
        ctx.save_for_backward(*masks, *saved, *(one for at, one in enumerate(tensors) if at not in ctx.loose))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (runner, on_unfused), loose, rest = ctx.job, ctx.loose, iter(ctx.saved_tensors)
        # Hooks on saved tensors may hand them back in another layout.
        masks, saved = ([dense(next(rest)) for _ in range(count)] for count in ctx.counts)
        tensors = [loose[at] if at in loose else next(rest) for at in range(len(ctx.shapes))]
        if not private.keeps_graph():
            ctx.loose = None
        if torch.is_grad_enabled() or not all(map(private.has_storage, grads)) or private.interception():
            _require_unchanged(runner.workload.chain, grads, ctx.versions, _versions(loose))
            if on_unfused:
                on_unfused()
            return None, *gradients_by_torch(runner.workload, grads, tensors, masks, ctx.needs_input_grad[1:])
        for at in range(runner.workload.chain.input_count):
            tensors[at] = dense(tensors[at]) if runner.reads[at] else tensors[at]
        found = zip(gradients(runner, grads, tensors, masks, saved), ctx.shapes, strict=True)
        return None, *(one if one is None or one.shape == shape else one.view(shape) for one, shape in found)


class _ChannelsFirst(torch.autograd.Function):
    """``movedim`` would give a view, on which autograd forbids some changes that the original allows."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.movedim(-1, 1).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].movedim(1, -1)


#: Without the wrapper in Python, whose work the dispatcher has done.
_apply = super(torch.autograd.Function, _Fused).apply
to_channels_first = super(torch.autograd.Function, _ChannelsFirst).apply


def call(
    runner: BlockRunner, tensors: Sequence[Tensor], on_unfused: Callable[[], None] | None = None
) -> Sequence[Tensor]:
    """Run the block. ``on_unfused`` hears of each backward that has to go through torch ops."""
    if not runner.workload.training:
        return runner.forward(tensors, draw_masks(runner.workload, tensors[0]))[0]
    outputs = _apply((runner, on_unfused), *tensors)
    # On the node that heads share, an unused head's hooks would be called with None.
    return outputs if len(outputs) == 1 else [*map(private.with_own_node, outputs)]
