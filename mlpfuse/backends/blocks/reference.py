"""Blocks in plain PyTorch ops: the baseline for timings, and the reference for numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlpfuse.ir.activations import activate
from mlpfuse.ir.graph import DROPOUTS, Block, Op
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import BlockWorkload


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv1d(x.flatten(2), weight[..., None], bias).unflatten(2, x.shape[2:])


def _apply(op: Op, operands: list[Tensor], params: dict[str, Tensor], axis: int) -> Tensor:
    x = operands[0]
    match op.kind:
        case "activate":
            return activate(x, op.activation)
        case "add" | "shift":
            return torch.add(*operands, *params.values())
        case "mul" | "scale":
            return torch.mul(*operands, *params.values())
        case "layer_norm":
            return F.layer_norm(x, x.shape[-1:], eps=op.number, **params)
        case "rms_norm":
            return F.rms_norm(x, x.shape[-1:], params.get("weight"), op.number)
        case "batch_norm":
            rows = x if axis == 1 else x.reshape(-1, x.shape[-1])
            fixed, affine = (params["mean"], params["var"]), (params.get("weight"), params.get("bias"))
            return F.batch_norm(rows, *fixed, *affine, eps=op.number).view(x.shape)
        case "concat":
            return torch.cat(operands, axis)
        case "part":
            return x.narrow(axis, int(op.number), op.width)
    return F.dropout(x.clone(), op.number, inplace=True) if op.kind == "dropout_" else F.dropout(x, op.number)


def values(
    block: Block,
    tensors: Sequence[Tensor],
    masks: Sequence[Tensor] | None,
    dtypes: Sequence[torch.dtype],
    linear: Callable[..., Tensor] = F.linear,
) -> list[Tensor]:
    """Each op's result, computed in its entry of ``dtypes``. Without ``masks`` dropout draws its own."""
    results, flat = list(tensors[: block.input_count]), iter(tensors[block.input_count :])
    kept = iter(masks or ())
    for at, op in list(enumerate(block.ops))[block.input_count :]:
        operands = [results[arg].to(dtypes[at]) for arg in op.args]
        params = {role: next(flat).to(dtypes[at]) for role in op.params}
        if op.kind == "linear":
            layer = _convolution if block.channels_first else linear
            results.append(layer(operands[0], params["weight"].flatten(1), params.get("bias")))
        elif op.kind in DROPOUTS and masks is not None:
            results.append(operands[0] * next(kept) * (1 / (1 - op.number)))
        else:
            results.append(_apply(op, operands, params, 1 if block.channels_first else -1))
    return results


def run_workload(
    workload: BlockWorkload, tensors: Sequence[Tensor], masks: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """As PyTorch runs it, with the casts of autocast spelled out."""
    with torch.autocast(tensors[0].device.type, enabled=False):
        results = values(workload.chain, tensors, masks, [DTYPES[dtype] for dtype in workload.dtypes])
    return [results[at] for at in workload.chain.outputs]


def shaped(block: Block, like: Tensor, width: int) -> tuple[int, ...]:
    """The shape of a value of this width, where ``like`` is an input."""
    return (like.shape[0], width, *like.shape[2:]) if block.channels_first else (*like.shape[:-1], width)


def draw_masks(workload: BlockWorkload, like: Tensor) -> list[Tensor]:
    """The very masks that the original dropouts would draw now, which leaves the generator as they would."""
    block, masks = workload.chain, []
    for at in block.where(*DROPOUTS):
        op = block.ops[at]
        blank = like.new_empty(shaped(block, like, block.sizes[at]), dtype=DTYPES[workload.dtypes[at]])
        if like.is_cuda and op.kind == "dropout":
            mask = torch.native_dropout(blank, op.number, True)[1]
        else:
            mask = blank.bernoulli_(1 - op.number).bool()
        masks.append(mask.view(torch.uint8))
    return masks
