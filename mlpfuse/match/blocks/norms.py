"""Recognises LayerNorm, BatchNorm, and RMSNorm both as a function and written out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mlpfuse import private
from mlpfuse.ir.ops import KINDS, Op
from mlpfuse.match import formula, ops
from mlpfuse.match.dense import example, fixed_shape
from mlpfuse.runtime.describe import NAMES

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # For every dtype that is fused.
_CAST_TO = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


class Norm(NamedTuple):
    op: Op
    x: Node
    nodes: tuple[Node, ...]
    params: tuple[Node, ...] = ()
    axis: int = -1
    ranks: tuple[int, ...] = ()


def read(node: Node) -> Norm | None:
    """The norm that begins at this node."""
    name = ops.op_name(node)
    if name in ("layer_norm", "rms_norm"):
        return _function(node, name)
    if name == "frozen_norm":
        return _batch_norm(node, node.args[2:6], node.args[6])
    if name == "training_norm" and None not in node.args[2:6] and not _others_read_statistics(node):
        return _batch_norm(node, node.args[2:6], node.args[6], name)
    if name == "batch_norm" and not ops.is_barrier(node) and node.target is torch.nn.functional.batch_norm:
        keywords = enumerate(("running_mean", "running_var", "weight", "bias"), 1)
        tensors = [ops.argument(node, position, keyword) for position, keyword in keywords]
        return _batch_norm(node, tensors, ops.argument(node, 7, "eps", 1e-5))
    return _written_out(node)


def _with_params(op: Op, node: Node, tensors: Any, **where: Any) -> Norm:
    given = {
        role: tensor for role, tensor in zip(KINDS[op.kind].roles, tensors, strict=True) if tensor is not None
    }
    op = replace(op, params=tuple(given))
    return Norm(op, ops.argument(node, 0, "input"), (node,), tuple(given.values()), **where)


def _function(node: Node, name: str) -> Norm | None:
    roles, shape = KINDS[name].roles, ops.argument(node, 1, "normalized_shape")
    eps = ops.argument(node, 2 + len(roles), "eps", 1e-5 if name == "layer_norm" else None)
    eps = formula.number(_DEFAULT_RMS_EPS if eps is None else eps)
    tensors = [ops.argument(node, position, role) for position, role in enumerate(roles, 2)]
    if eps is None or not _is_one_axis(shape, tensors):
        return None
    gives = "wide" if name == "layer_norm" or private.autocast_widens(name) else "first"
    width = 0 if isinstance(shape, Node) else _size(shape[0], ops.argument(node, 0, "input"))
    return (
        None if width is None else _with_params(Op(name, (), width, number=eps, gives=gives), node, tensors)
    )


def _size(size: Any, x: Node) -> int | None:
    """A constant, or 0 for the last size of ``x`` itself. Nothing checks another, so it is not fused."""
    if not isinstance(size, Node):
        return size if type(size) is int and size > 0 else None
    source, index = (*size.args, None)[:2]
    if (
        ops.op_name(size) == "getitem"
        and isinstance(source, Node)
        and ops.op_name(source) in ("shape", "size")
    ):
        source = source.args[0]
    return 0 if source is x and index == -1 else None


def _is_one_axis(shape: Any, params: list[Any]) -> bool:
    """A computed shape will do where it is one size, or that of a parameter, which each call checks."""
    if not isinstance(shape, Node):
        return isinstance(shape, (tuple, list)) and len(shape) == 1
    owner = shape.args[0] if ops.op_name(shape) == "shape" else None
    known = owner.meta.get("known") if isinstance(owner, Node) else None
    sources = [one.meta["known"].source for one in params if isinstance(one, Node) and "known" in one.meta]
    return known is not None and known.source in sources and known.value.dim() == 1


def _batch_norm(node: Node, tensors: Any, eps: Any, kind: str = "batch_norm") -> Norm | None:
    if (eps := formula.number(eps)) is None or None in tensors[:2]:
        return None
    op = Op(kind, number=eps, gives="first")
    return _with_params(op, node, tensors, axis=1, ranks=node.meta.get("ranks", ()))


def _others_read_statistics(norm: Node) -> bool:
    """A block updates them at its end, so such an op could get those of the wrong step."""
    module, *own = (example(one) if isinstance(one, Node) else None for one in norm.args[1:4])
    running = {id(one) for one in (*own, getattr(module, "num_batches_tracked", None)) if one is not None}
    holders = (node for node in norm.graph.nodes if "known" in node.meta and id(example(node)) in running)
    return any(user.target is not ops.training_norm for node in holders for user in node.users)


def _only_user(node: Node, *names: str) -> Node | None:
    (user, *others) = (*node.users, None)
    fits = user is not None and others == [None] and ops.op_name(user) in names
    return user if fits and not ops.is_in_place(user) else None  # type: ignore[arg-type]


def _cast_dtype(node: Node) -> Any:
    """A dtype, or the tensor whose dtype is taken."""
    wanted = [*node.args[1:], *node.kwargs.values()] or [_CAST_TO.get(ops.op_name(node))]
    if len(wanted) != 1 or ops.op_name(node) not in ops.CASTS:
        return None
    return (
        wanted[0].args[0] if isinstance(wanted[0], Node) and ops.op_name(wanted[0]) == "dtype" else wanted[0]
    )


def _written_out(node: Node) -> Norm | None:
    """``x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)``, perhaps cast to fp32 and back."""
    casts = _cast_dtype(node) is torch.float32
    if not node.args or not isinstance(given := node.args[0], Node):
        return None
    x, square = (node, next(iter(node.users), node)) if casts else (given, node)
    if square.all_input_nodes != [x] or ops.is_in_place(square):
        return None
    if ops.op_name(square) not in ("pow", "square", "mul") or formula.evaluate(square, {x: formula.Z}) != {
        (2, None): 1
    }:
        return None
    mean = _only_user(square, "mean")
    shifted = mean and _only_user(mean, "add")
    root = shifted and _only_user(shifted, "rsqrt", "sqrt")
    last = root and _only_user(root, "mul" if ops.op_name(root) == "rsqrt" else "div")
    if not (mean and shifted and root and last) or not {*mean.kwargs} <= {"dim", "keepdim"}:
        return None
    if shifted.kwargs or root.kwargs or last.kwargs or len(shifted.args) != 2:
        return None
    eps = formula.number(next((arg for arg in shifted.args if arg is not mean), None))
    over_rows = ops.argument(mean, 1, "dim") in (-1, (-1,), [-1]) and ops.argument(mean, 2, "keepdim") is True
    orders = (last.args, last.args[::-1])[: 1 + (ops.op_name(last) == "mul")]
    scales = (x, root) in orders or (given, root) in orders
    if eps is None or not over_rows or not scales or (casts and not {square, last}.issuperset(x.users)):
        return None
    nodes: tuple[Node, ...] = (*[node] * casts, square, mean, shifted, root, last)
    gives = (
        "fp32"
        if casts
        else "first"
        if ops.op_name(square) == "mul" and ops.op_name(root) == "sqrt"
        else "wide"
    )
    kind, params = "rms_norm", tuple[Node, ...]()
    if gain := _offset_gain(last):
        kind, params, nodes, gives = "offset_rms_norm", gain[:1], (*nodes, *gain[1:]), "fp32"
    if back := _only_user(nodes[-1], *ops.CASTS):
        target: Any = _cast_dtype(back) if back.args[0] is nodes[-1] else None
        if target is given or target in NAMES:
            nodes, gives = (*nodes, back), NAMES.get(target, "first")
    return Norm(Op(kind, params=("weight",) * len(params), number=eps, gives=gives), given, nodes, params)


def _offset_gain(y: Node) -> tuple[Node, ...] | None:
    """The nodes of ``y * (1 + weight.float())``, from the weight to the product."""
    if not (product := _only_user(y, "mul")) or product.kwargs or len(product.all_input_nodes) != 2:
        return None
    (gain,) = (arg for arg in product.all_input_nodes if arg is not y)
    if ops.op_name(gain) != "add" or gain.kwargs or len(gain.users) > 1 or len(gain.all_input_nodes) != 1:
        return None
    (cast,) = gain.all_input_nodes
    if [formula.number(arg) for arg in gain.args if arg is not cast] != [1] or ops.is_in_place(gain):
        return None
    if _cast_dtype(cast) is not torch.float32 or len(cast.users) > 1:
        return None
    is_vector = len(shape := fixed_shape(weight := cast.all_input_nodes[0]) or ()) == 1 and shape != (1,)
    return (weight, cast, gain, product) if is_vector else None
