"""From the tensors of a call, and the modes around it, to a block's workload."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from mlpfuse.ir.graph import ROW_NORMS, Block
from mlpfuse.ir.workload import BlockWorkload, Layout
from mlpfuse.options import Options
from mlpfuse.private import size_hint
from mlpfuse.runtime import describe
from mlpfuse.runtime.describe import NAMES, Unsupported, check_dtypes, precisions

#: A tile stays within one plane, so smaller planes leave most of it idle.
LEAST_PLANE = 256

_ONE_CHANNEL = "after a channels-last tensor of one channel, the memory format is PyTorch's to choose"


def arranged(template: Block, inputs: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """The inputs as the kernels take them, and whether they are channels-first."""
    as_rows = template.channels_first and all(map(_stays_channels_last, inputs))
    channels_first = template.channels_first and not as_rows
    if channels_first and any(x.dim() > 3 and x.shape[1] == x.stride(1) == 1 for x in inputs):
        raise Unsupported(_ONE_CHANNEL)
    found = [x.movedim(1, -1) for x in inputs] if as_rows else list(inputs)
    for at, x in enumerate(found):
        if at and positions(x, channels_first) != positions(found[0], channels_first):
            raise Unsupported("its inputs differ in shape, and broadcasting is not fused")
    return [
        x if x.is_contiguous() else _contiguous(template, at, x) for at, x in enumerate(found)
    ], channels_first


def _stays_channels_last(x: Tensor) -> bool:
    """Such a tensor is rows already. PyTorch goes by all strides, even those of dimensions of size 1."""
    if x.dim() < 4 or x.is_contiguous() or (x.is_cuda and not torch.backends.cudnn.enabled):
        return False
    rows = x.movedim(1, -1)
    return all(stride == math.prod(rows.shape[at + 1 :]) for at, stride in enumerate(rows.stride()))


def plane_obstacle(plane: int, options: Options) -> str | None:
    if options.force or (plane >= LEAST_PLANE and plane % 8 == 0):
        return None
    return f"convolutions gain only where the positions are {LEAST_PLANE} or more, and a multiple of 8"


def convolves_in_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _contiguous(block: Block, at: int, x: Tensor) -> Tensor:
    """A copy of an input, unless the order of its dimensions would show in the strides of an output."""
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if stride and size > 1]
    resets = ("linear", "layer_norm") if x.dim() <= 3 or not block.channels_first else ()
    ordered = all(outer >= inner for outer, inner in pairwise(strides))
    if not ordered and not all(block.ops[user].kind in resets for user in block.users[at]):
        raise Unsupported("an input is permuted, as the output would then be; make it contiguous")
    return x.contiguous()


def sized(template: Block, tensors: Sequence[Tensor], *, channels_first: bool) -> Block:
    """The block with the widths of this call's inputs. ``channels_first`` is false for channels-last ones."""
    inputs, params = tensors[: template.input_count], tensors[template.input_count :]
    if any(x.dim() < 1 + channels_first for x in inputs):
        raise Unsupported("an input has too few dimensions")
    block = replace(
        template.with_inputs([int(x.shape[1 if channels_first else -1]) for x in inputs]),
        channels_first=channels_first,
    )
    if block.flaw() or block.param_shapes != tuple(tuple(param.shape[:2]) for param in params):
        raise Unsupported("the widths of the inputs and parameters do not fit, or fit only by broadcasting")
    if any(
        param.dim() > 2 and not (template.channels_first and set(param.shape[2:]) == {1}) for param in params
    ):
        raise Unsupported("a parameter has changed shape")
    if channels_first and any(param.dim() > 3 and param.stride(-1) != 1 for param in params):
        raise Unsupported("the weights are channels-last and the input is not")
    if template.channels_first and not channels_first and 1 in block.sizes:
        raise Unsupported(_ONE_CHANNEL)
    return block


def positions(x: Tensor, channels_first: bool) -> tuple[int, ...]:
    """The shape without the features."""
    return (x.shape[0], *x.shape[2:]) if channels_first else tuple(x.shape[:-1])


def workload_of(
    template: Block,
    ranks: Sequence[int],
    tensors: Sequence[Tensor],
    options: Options,
    *,
    channels_first: bool,
    training: bool,
    on_gpu: bool,
) -> BlockWorkload:
    """What PyTorch would compute here. Calls that it would reject are left to it, for its own error."""
    inputs, params = tensors[: template.input_count], tensors[template.input_count :]
    check_dtypes(inputs, params)
    if ranks and inputs[0].dim() not in ranks:
        raise Unsupported(f"its ops act on the features only with {' or '.join(map(str, ranks))} dimensions")
    block = sized(template, tensors, channels_first=channels_first)
    may_round = not template.channels_first or convolves_in_tf32()
    precision, baseline, autocast = precisions(inputs, params, options, on_gpu=on_gpu, tf32=may_round)
    dtypes = tuple(NAMES[x.dtype] for x in inputs)
    workload = BlockWorkload(
        block, precision, baseline, dtypes, NAMES[params[0].dtype], autocast and on_gpu, training
    )
    fed = {workload.dtypes[block.ops[at].args[0]] for at in block.where("linear")}
    if not autocast and fed != {workload.param_dtype}:
        raise Unsupported("a layer's input and its parameters have different dtypes")
    if training:
        _check_gradients(block, [tensor.requires_grad for tensor in tensors])
    return workload


def _check_gradients(block: Block, needs: Sequence[bool]) -> None:
    if any(need and not possible for need, possible in zip(needs, block.trainable, strict=True)):
        raise Unsupported("running statistics need gradients")
    # Outputs of one node are differentiated together, which the original demands only of a trained trunk.
    reaches: list[set[int]] = [set() for _ in block.ops]
    for at in reversed(range(len(block.ops))):
        reaches[at] = set().union(*(reaches[user] for user in block.users[at])) or {at}
    trained = zip(block.spread(needs), reaches, block.ops, strict=True)
    saving = ("linear", "mul", "scale", "batch_norm", *ROW_NORMS)  # A second backward may pass a sum.
    shared = (flag and len(ends) == len(block.outputs) and op.kind in saving for flag, ends, op in trained)
    if len(block.outputs) > 1 and not any(shared):
        raise Unsupported("its heads share no layer that is trained")


def call_of(
    template: Block,
    ranks: Sequence[int],
    tensors: Sequence[Tensor],
    options: Options,
    *,
    training: bool,
    on_gpu: bool,
) -> tuple[BlockWorkload, list[Tensor], int | None]:
    """The workload, the tensors arranged for it, and the rows where they are known. Sizes may be symbolic."""
    if any(tensor.dim() < 1 or tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise Unsupported("a tensor is sparse, nested or a scalar")
    inputs, channels_first = arranged(template, tensors[: template.input_count])
    given = [*inputs, *tensors[template.input_count :]]
    workload = workload_of(
        template, ranks, given, options, channels_first=channels_first, training=training, on_gpu=on_gpu
    )
    shape = positions(inputs[0], channels_first)
    if channels_first and (why := plane_obstacle(size_hint(math.prod(shape[1:])) or 0, options)):
        raise Unsupported(why)
    return workload, given, size_hint(math.prod(shape))


def layout_of(
    workload: BlockWorkload, tensors: Sequence[Tensor], plane: int, needs: tuple[bool, ...] | None
) -> Layout:
    """``needs`` is None in inference. Planes whose rows are not aligned count as strided."""
    block = workload.chain
    found = describe.layout_of("dense", tensors[block.input_count :], None)
    return Layout(
        "strided" if block.channels_first and plane % 8 else "dense",
        found.param_strides and tuple(strides[:2] for strides in found.param_strides),
        found.params_aligned,
        None if needs == block.trainable else needs,
    )
