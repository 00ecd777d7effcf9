"""Recognises rows that are gathered from a table, and rows that are added to one."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.indexing import COLUMN, EXPANDED, SELECT
from mlpfuse.match import ops

_OF_ROWS = (0, -2)  # A call checks that the table is a matrix.


class Indexing(NamedTuple):
    op: Op
    sources: tuple[Any, ...]
    nodes: tuple[Node, ...]
    ranks: tuple[int, ...] = (2,)


def read(node: Node, place: dict[Node, int]) -> Indexing | None:
    name = ops.op_name(node)
    if name == "getitem":
        table, index = node.args
        index = index[0] if type(index) is tuple and index[1:] in ((slice(None),), (...,)) else index
        return Indexing(Op("gather"), (table, index), (node,), ()) if isinstance(index, Node) else None
    if name not in ("index_select", "index_add", "scatter_add") or not node.args:
        return None
    if (
        not {*node.kwargs} <= {"dim", "index", "source", "src"}
        or ops.argument(node, 1, "dim") not in _OF_ROWS
    ):
        return None
    table, index = node.args[0], ops.argument(node, 2, "index")
    if name == "index_select":
        return Indexing(Op("gather", spelling=SELECT), (table, index), (node,))
    x = ops.argument(node, 3, "source" if name == "index_add" else "src")
    if len(node.args) > 4 or (ops.is_in_place(node) and not _takes_over(node, place)):
        return None
    if name == "index_add":
        return Indexing(Op("index_add"), (table, index, x), (node,))
    expands = isinstance(index, Node) and ops.op_name(index) == "expand_as" and index.args[1:] == (x,)
    if expands and len(index.users) == 1:
        return Indexing(Op("index_add", spelling=COLUMN), (table, index.args[0], x), (index, node))
    return Indexing(Op("index_add", spelling=EXPANDED), (table, index, x), (node,))


def _takes_over(node: Node, place: dict[Node, int]) -> bool:
    """Whether it changes zeros that nothing has seen. Later ops are then given its result instead."""
    base = node.args[0]
    if not isinstance(base, Node) or ops.op_name(base) not in ops.ZEROS:
        return False
    if {"requires_grad", "out"} & {*base.kwargs} or any(place[user] < place[node] for user in base.users):
        return False
    base.replace_all_uses_with(node, lambda user: user is not node)
    return True
