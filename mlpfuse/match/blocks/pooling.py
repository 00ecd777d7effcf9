"""Recognises a maximum or a mean over one dimension of a convolution's positions."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.pooling import KEEPDIM, POOLS
from mlpfuse.match import ops

_ADAPTIVE = {"adaptive_max_pool1d": "max", "adaptive_avg_pool1d": "mean"}
NAMES = (*POOLS, *_ADAPTIVE)


def read(node: Node, rank: int) -> tuple[Op, tuple[Node, ...], Node] | None:
    """The op, its nodes, and that of its result."""
    name = ops.op_name(node)
    if name in _ADAPTIVE:
        size = _one(ops.argument(node, 1, "output_size"))
        # ``torch.adaptive_max_pool1d`` has the same name, and gives the indices too.
        alone = node.target is getattr(torch.nn.functional, name) and not ops.argument(
            node, 2, "return_indices"
        )
        if not (alone and type(size) is int and size == 1 and rank == 3):
            return None
        return Op("pool", number=2, spelling=(_ADAPTIVE[name], KEEPDIM)), (node,), node
    dim, keepdim = ops.argument(node, 1, "dim"), ops.argument(node, 2, "keepdim", False)
    dim = dim if name == "max" else _one(dim)
    plain = len(node.args) <= 3 and {*node.kwargs} <= {"dim", "keepdim"} and type(keepdim) is bool
    if not (plain and type(dim) is int and -rank <= dim < rank and dim % rank > 1):
        return None
    op = Op("pool", number=dim % rank, spelling=(name, *[KEEPDIM] * keepdim))
    found = _values_alone(node) if name == "max" else ((node,), node)
    return found and (op, *found)


def _one(given: Any) -> Any:
    return given[0] if isinstance(given, tuple | list) and len(given) == 1 else given


def _values_alone(pair: Node) -> tuple[tuple[Node, ...], Node] | None:
    """Where nothing uses the indices."""
    nodes, users = [pair], [*pair.users]
    if len(users) == 1 and users[0].target is ops.unpack and users[0].args[1] == 2:
        nodes, users = [pair, *users], [*users[0].users]
    fields = {user: user.args[1] for user in users if ops.op_name(user) in ("getitem", "values", "field")}
    values = [user for user, field in fields.items() if field in (0, "values")]
    unused = [user for user, field in fields.items() if field == 1 and not user.users]
    return ((*nodes, *users), *values) if len(values) == 1 == len(users) - len(unused) else None  # type: ignore[return-value]
