"""Recognises the layers of an ensemble, whose members' weights are stacked along the first dimension."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from mlpfuse.match import ops
from mlpfuse.match.dense import Dense, as_convolution, as_dense, fixed_shape, layer_name

#: The ranks of input that each takes. A matrix is one batch for all members.
_RANKS = {"matmul": (2, 3), "bmm": (3,), "baddbmm": (3,)}
_NEW_ROW = ((slice(None), None), (slice(None), None, slice(None)), (..., None, slice(None)))


def as_layer(node: Node) -> Dense | None:
    """A layer of any kind that a block can hold."""
    return as_dense(node) or as_convolution(node) or as_stacked(node)


def as_stacked(node: Node) -> Dense | None:
    name = ops.op_name(node)
    if name not in (*_RANKS, "einsum") or node.kwargs or ops.is_in_place(node):
        return None
    if len(node.args) != 2 + (name in ("baddbmm", "einsum")):
        return None
    operands: Any = node.args
    *first, x, weight = operands
    ranks, transposed = _equation(*first) if name == "einsum" else (_RANKS[name], True)
    while _swaps_sides(weight):
        weight, transposed = weight.args[0], not transposed
    shape, bias = fixed_shape(weight) or (), first[0] if name == "baddbmm" else None
    if not (ranks and isinstance(x, Node)) or len(shape) != 3 or 0 in shape:
        return None
    members, n_out, n_in = (shape[0], shape[2], shape[1]) if transposed else shape
    if bias is not None and vector_shape(bias) != (members, 1, n_out):
        return None
    return Dense((node,), x, weight, transposed, bias, n_in, n_out, layer_name(weight), ranks, members)


def vector_shape(node: Any) -> tuple[int, ...] | None:
    """That of a parameter with a row for each member, as (members, 1, width)."""
    name = ops.op_name(node) if isinstance(node, Node) and not ops.is_in_place(node) else ""
    unsqueezes = name == "unsqueeze" and ops.argument(node, 1, "dim") in (1, -2)
    if unsqueezes or (name == "getitem" and node.args[1] in _NEW_ROW):
        rows = fixed_shape(ops.argument(node, 0, "input")) or ()
        return (rows[0], 1, rows[1]) if len(rows) == 2 else None
    shape = fixed_shape(node) or ()
    return shape if len(shape) == 3 and shape[1] == 1 else None


def _equation(text: object) -> tuple[tuple[int, ...], bool]:
    """The rank of the input, or none for any other sum, and whether the weight's inputs come first."""
    operands, _, result = text.replace(" ", "").partition("->") if isinstance(text, str) else ("", "", "")
    x, _, weight = operands.partition(",")
    if len(result) != 3 or not (result + x[-1:]).isalpha() or len({*result, *x[-1:]}) != 4:
        return (), False
    member, row, out, inner = *result, x[-1]
    fits = x in (member + row + inner, row + inner) and weight in (member + inner + out, member + out + inner)
    return (len(x),) * fits, weight.endswith(out)


def _swaps_sides(node: Any) -> bool:
    """Under no_grad that would cut the gradient."""
    if not isinstance(node, Node) or node.meta.get("in_region") or ops.is_in_place(node):
        return False
    name, dims = ops.op_name(node), node.args[1:]
    if name == "permute":
        return dims in ((0, 2, 1), ((0, 2, 1),))
    return name == "mT" or (name == "transpose" and dims in ((1, 2), (2, 1), (-1, -2), (-2, -1)))
