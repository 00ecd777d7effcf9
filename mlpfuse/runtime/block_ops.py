"""The registered ops that carry a block through ``torch.compile``, as those of ``ops`` carry a chain."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends.autograd import dense
from mlpfuse.backends.blocks import autograd, reference
from mlpfuse.ir.graph import Block
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import BlockWorkload, Layout
from mlpfuse.options import Options
from mlpfuse.runtime import describe_block, ops
from mlpfuse.runtime.describe import Unsupported, check_device
from mlpfuse.runtime.route import BlockRoutes, is_capturing

_library = torch.library.Library("mlpfuse", "FRAGMENT")
_library.define("maybe_block(Tensor[] tensors, str site, bool always) -> Tensor[]")
_library.define(
    "block(Tensor[] tensors, Tensor[] masks, str spec) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
_library.define(
    "block_backward(Tensor[] grads, Tensor[] tensors, Tensor[] masks, str spec, bool[] needs) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


@functools.cache
def _parse_spec(spec: str) -> tuple[BlockWorkload, Options]:
    workload, options = json.loads(spec)
    return BlockWorkload.from_dict(workload), ops.options_from(options)


@functools.lru_cache(1024)
def _routes(spec: str, layout: Layout, device: torch.device, training: bool) -> BlockRoutes:
    workload, options = _parse_spec(spec)
    return BlockRoutes(replace(workload, training=training), layout, device, options)


def _runner(spec: str, tensors: Sequence[Tensor], needs: tuple[bool, ...] | None) -> Any:
    """None where torch ops must run the block."""
    workload, x = _parse_spec(spec)[0], tensors[0]
    shape = describe_block.positions(x, workload.chain.channels_first)
    with contextlib.suppress(Unsupported):
        layout = describe_block.layout_of(workload, tensors, math.prod(shape[1:]), needs)
        if x.numel() and (
            segments := _routes(spec, layout, x.device, bool(needs)).at(math.prod(shape)).segments
        ):
            return segments[0].runner
    return None


def _maybe_block(tensors: list[Tensor], site: str, always: bool) -> list[Tensor]:
    """Empty where the tensors do not fit the block, and the original ops must run."""
    fields, option_fields, ranks = json.loads(site)
    template, options, x = Block.from_dict(fields), ops.options_from(option_fields), tensors[0]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    try:
        check_device(x, tensors[1:], options)
        workload, tensors, rows = describe_block.call_of(
            template, ranks, tensors, options, training=training, on_gpu=x.is_cuda
        )
    except Unsupported:
        return []
    may_measure, planner = not is_capturing(x.device), planner_for(x.device, options)
    gains = always or planner.decide(workload, rows or ops.UNKNOWN_ROWS, may_measure=may_measure).spans
    if gains and not private.transforms_active():
        masks = reference.draw_masks(workload, tensors[0].detach())
        outputs = torch.ops.mlpfuse.block(tensors, masks, ops.spec_text(workload, options))
    else:
        outputs = reference.run_workload(workload, tensors)
    return (
        outputs
        if workload.chain.channels_first is template.channels_first
        else [y.movedim(-1, 1) for y in outputs]
    )


def _dense(
    workload: BlockWorkload, tensors: list[Tensor], masks: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    count = workload.chain.input_count
    return [*map(dense, tensors[:count]), *tensors[count:]], list(map(dense, masks))


def _block(tensors: list[Tensor], masks: list[Tensor], spec: str) -> list[Tensor]:
    workload = _parse_spec(spec)[0]
    tensors, masks = _dense(workload, tensors, masks)
    with ops.on_device_of(tensors[0]):
        runner = _runner(spec, tensors, None)
        ops.calls["triton" if runner else "torch"] += 1
        if runner:
            return runner.forward(tensors, masks)[0]
        return [y.contiguous() for y in reference.run_workload(workload, tensors, masks)]


def _block_backward(
    grads: list[Tensor], tensors: list[Tensor], masks: list[Tensor], spec: str, needs: list[bool]
) -> list[Tensor]:
    workload = _parse_spec(spec)[0]
    with ops.on_device_of(tensors[0]), torch.no_grad():
        tensors, masks = _dense(workload, tensors, masks)
        runner = _runner(spec, tensors, tuple(needs))
        ops.calls["triton backward" if runner else "torch backward"] += 1
        if runner:
            found = autograd.gradients(runner, grads, tensors, masks, runner.forward(tensors, masks)[1])
        else:
            with private.autograd_inside_op():
                leaves = [
                    tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs, strict=True)
                ]
                found = autograd.gradients_by_torch(workload, grads, leaves, masks, needs)
        # Through torch ops, a residual's gradient may be the very tensor that came in.
        pairs = [(one, like) for one, like in zip(found, tensors, strict=True) if one is not None]
        return [
            one.view(like.shape) if runner else like.new_empty(like.shape).copy_(one) for one, like in pairs
        ]


def _fake_block(tensors: list[Tensor], masks: list[Tensor], spec: str) -> list[Tensor]:
    workload, x = _parse_spec(spec)[0], tensors[0]
    block = workload.chain
    return [
        x.new_empty(reference.shaped(block, x, block.sizes[at]), dtype=DTYPES[workload.dtypes[at]])
        for at in block.outputs
    ]


def _fake_backward(
    grads: list[Tensor], tensors: list[Tensor], masks: list[Tensor], spec: str, needs: list[bool]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[list[Tensor], list[Tensor], str], output: list[Tensor]) -> None:
    tensors, masks, ctx.spec = inputs
    ctx.needs = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors, *masks)
    ctx.set_materialize_grads(False)  # The layers of an unused head must get no gradient, not zeros.


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor | None], list[None], None]:
    saved, count = list(ctx.saved_tensors), len(ctx.needs)
    tensors, masks = saved[:count], saved[count:]
    if torch.is_grad_enabled() or any(grad is None for grad in grads):
        found = autograd.gradients_by_torch(_parse_spec(ctx.spec)[0], grads, tensors, masks, ctx.needs)
    else:
        given = iter(torch.ops.mlpfuse.block_backward(grads, tensors, masks, ctx.spec, ctx.needs))
        found = [next(given) if need else None for need in ctx.needs]
    return found, [None] * len(masks), None


ops.register(
    "block",
    maybe=_maybe_block,
    forward=_block,
    backward=_block_backward,
    fake=_fake_block,
    fake_backward=_fake_backward,
    save=_save,
    differentiate=_differentiate,
)
