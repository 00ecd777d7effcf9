"""Views of a call's inputs as the kernels take them, or why they cannot be taken."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.ops.indexing import COLUMN, EXPANDED

ONE_CHANNEL = "after a channels-last tensor of one channel, the memory format is PyTorch's to choose"


class Unsupported(Exception):
    """The call goes to the original layers. The message is the reason, for the report."""


def positions(x: Tensor, channels_first: bool) -> tuple[int, ...]:
    """The shape without the features."""
    return (x.shape[0], *x.shape[2:]) if channels_first else tuple(x.shape[:-1])


def arranged(template: Graph, inputs: Sequence[Tensor], ranks: tuple[int, ...]) -> tuple[list[Tensor], bool]:
    """The views, and whether their channels come first. Empty ``ranks`` allow any."""
    as_rows = template.channels_first and _gives_channels_last(template, inputs)
    first = template.channels_first and not as_rows
    if any(x.dim() < 1 + first or x.layout != torch.strided or x.is_nested for x in inputs):
        raise Unsupported("an input is sparse, nested or has too few dimensions")
    if first and any(x.dim() > 3 and x.shape[1] == x.stride(1) == 1 for x in inputs):
        raise Unsupported(ONE_CHANNEL)
    found = [x.movedim(1, -1) for x in inputs] if as_rows else with_columns(template, inputs)
    for at, (op, x) in enumerate(zip(template.ops, found, strict=False)):
        if op.holds == "nodes":
            # The kernels copy a table, which for a larger one would cost more than they save.
            if x.dim() != 2 or not 0 < x.shape[0] <= min(math.prod(positions(found[0], False)), 2**31 - 1):
                raise Unsupported(
                    "a table is fused only as a matrix with no more rows than there are indices"
                )
        elif op.holds == "entries":
            if x.shape != (op.number, op.width):
                raise Unsupported("a grid's table has changed shape")
        elif at and positions(x, first) != positions(found[0], first):
            raise Unsupported("its inputs differ in shape, and broadcasting is not fused")
        if not (as_rows or x.is_contiguous()) and _shows_its_order(template, found, at):
            raise Unsupported("an input is permuted, as the output would then be; make it contiguous")
    if ranks and found[0].dim() not in ranks:
        raise Unsupported(f"its ops act on the features only with {' or '.join(map(str, ranks))} dimensions")
    if any(found[0].shape[-2:-1] != (members,) for members in template.cycles):
        raise Unsupported("the input has no row for each member, and broadcasting is not fused")
    return _for_each_member(template, found, ranks) if template.members else found, first


def with_columns(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [
        _column(graph, at, inputs) if graph.ops[at].holds == "indices" else x for at, x in enumerate(inputs)
    ]


def _column(graph: Graph, at: int, inputs: Sequence[Tensor]) -> Tensor:
    """Indices, as one in each row."""
    index, users = inputs[at], [graph.ops[user] for user in graph.users[at]]
    if index.dtype is not torch.int64:
        raise Unsupported("indices are fused only in int64")
    if not (scatter := next((op for op in users if op.spelling in (EXPANDED, COLUMN)), None)):
        return index.unsqueeze(-1)
    if len(users) == 1 and index.dim() == 2:
        width = index.shape[1]
        if width == 1 and scatter.spelling == COLUMN:
            return index
        if width == inputs[scatter.args[0]].shape[-1] and (width == 1 or not index.stride(1)):
            return index[:, :1]
    raise Unsupported("scatter_add is fused only where its index is one column, expanded")


def _for_each_member(graph: Graph, inputs: list[Tensor], ranks: tuple[int, ...]) -> list[Tensor]:
    """Where the ops take a matrix, they broadcast it."""
    x = inputs[0]
    if not ranks or (x.dim() == 3 and x.shape[0] == graph.members):
        return inputs
    if not (2 in ranks and graph.may_share_inputs and (x.dim() == 2 or x.shape[0] == 1)):
        raise Unsupported("the input has no batch for each member of the ensemble")
    return shared(inputs, graph.members)


def shared(inputs: Sequence[Tensor], members: int) -> list[Tensor]:
    return [x.expand(members, -1, -1) for x in inputs]


def _stays_channels_last(x: Tensor) -> bool:
    """Such a tensor is rows already. PyTorch goes by all strides, even those of dimensions of size 1."""
    if x.dim() < 4 or x.is_contiguous() or (x.is_cuda and not torch.backends.cudnn.enabled):
        return False
    rows = x.movedim(1, -1)
    return all(stride == math.prod(rows.shape[at + 1 :]) for at, stride in enumerate(rows.stride()))


def _may_pass_for_channels_last(x: Tensor) -> bool:
    """Otherwise a convolution or a concatenation gives a contiguous result."""
    return all(outer >= inner for outer, inner in pairwise(x.movedim(1, -1).stride()))


def _gives_channels_last(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    others = {at for at, x in enumerate(inputs) if not _stays_channels_last(x)}
    return len(others) < len(inputs) and not (others and _shows_order(graph, inputs, others, ()))


def _shows_its_order(graph: Graph, inputs: Sequence[Tensor], at: int) -> bool:
    """Whether the order of an input's dimensions in memory would show in the strides of an output."""
    x = inputs[at]
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if stride and size > 1]
    if all(outer >= inner for outer, inner in pairwise(strides)):
        return False
    may_keep = graph.channels_first and x.dim() > 3 and _may_pass_for_channels_last(x)
    return _shows_order(graph, inputs, {at}, () if may_keep else ("linear", "layer_norm", "concat"))


def _shows_order(graph: Graph, inputs: Sequence[Tensor], odd: set[int], resets: tuple[str, ...]) -> bool:
    """Whether the order of these inputs reaches an output or a mask. Ops of some kinds pass none on."""
    # A sum or a product takes the order of its first operand, unless that is expanded or has a size of 1.
    firm = [0 not in x.stride() and 1 not in x.shape[1:] for x in inputs]
    for at, op in enumerate(graph.ops[len(inputs) :], len(inputs)):
        firm.append(firm[op.args[0]] and op.width != 1)
        deciding = op.args[:1] if op.kind in ("add", "mul") and firm[at] else op.args
        if op.kind not in resets and not odd.isdisjoint(deciding):
            odd = odd | {at}
    return not odd.isdisjoint((*graph.outputs, *graph.where(*DROPOUTS)))
