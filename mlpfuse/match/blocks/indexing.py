"""Recognises rows that are gathered from a table, and rows that are added to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.indexing import COLUMN, EXPANDED, SELECT
from mlpfuse.match import ops
from mlpfuse.match.blocks import operands

_OF_ROWS, _OF_COLUMNS = (0, -2), (1, -1)  # A call checks that the table and the rows are matrices.
_TAIL, _NOTHING = slice(1, None), slice(None, 0)
#: For rows that a layer makes, the arguments of ``like_result``.
Like = Callable[[Node], tuple[Node, int, bool] | None]


class Indexing(NamedTuple):
    op: Op
    sources: tuple[Any, ...]
    nodes: tuple[Node, ...]
    ranks: tuple[int, ...] = (2,)


def read(node: Node, place: dict[Node, int], like: Like) -> Indexing | None:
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
    spelling, nodes = EXPANDED * (name == "scatter_add"), [node]
    if spelling and (spread := _expansion(index, x)):
        spelling, index, nodes = COLUMN, index.args[0], [*spread, node]
    if fresh := _table_without(table, x, like):
        table, nodes = fresh[0], [*fresh[1], *nodes]
    return Indexing(Op("index_add", spelling=spelling), (table, index, x), tuple(dict.fromkeys(nodes)))


def _width_reads(size: Any, x: Node, last: tuple[Any, ...] = _OF_COLUMNS) -> tuple[Node, ...]:
    """The nodes by which it is the width of a matrix. Empty if it is not."""
    name = ops.op_name(size) if isinstance(size, Node) and size.meta.get("pure") else ""
    if name == "size" and size.args[0] is x:
        return (size,) * (ops.argument(size, 1, "dim") in last)
    whole = size.args[0] if name == "getitem" and size.args[1] in last else None
    return (whole, size) if _is_shape(whole, x) else ()  # type: ignore[return-value]


def _is_shape(node: Any, x: Node) -> bool:
    read = isinstance(node, Node) and ops.op_name(node) in ("shape", "size") and not node.kwargs
    return read and node.args in ((x,), (x, "shape"))


def _expansion(index: Any, x: Node) -> tuple[Node, ...]:
    """The nodes that give a column of indices the shape of ``x``."""
    name = ops.op_name(index) if isinstance(index, Node) and len(index.users) == 1 else ""
    if name == "expand_as":
        return (index,) * (index.args[1:] == (x,))
    sizes: Any = index.args[1:] if name in ("expand", "repeat") and not index.kwargs else ()
    sizes = sizes[0] if len(sizes) == 1 else sizes
    if name == "expand" and isinstance(sizes, Node):
        return (sizes, index) * _is_shape(sizes, x)
    if not isinstance(sizes, (tuple, list)) or len(sizes) != 2 or sizes[0] != (-1 if name == "expand" else 1):
        return ()
    return (*reads, index) if (reads := _width_reads(sizes[1], x)) else ()


def _table_without(table: Any, x: Any, like: Like) -> tuple[Node, tuple[Node, ...]] | None:
    """For a table that is made after ``x``: one that does not need it, and the nodes that this replaces."""
    if not isinstance(table, Node) or len(table.users) != 1 or "example_value" in table.meta:
        return None
    if ops.op_name(table) not in ("zeros", "new_zeros", "full", "new_full") or not isinstance(x, Node):
        return None
    if not _fits_every_float(table):  # Its dtype is a guess, and a wrong one must not raise.
        return None
    own, reads = [table], _reads_of(x)
    for node in own:
        own += (arg for arg in node.all_input_nodes if arg not in own and arg in reads)
    tails = [node for node in own if _width_reads(node, x, (_TAIL, _NOTHING))]
    widths = (one for node in own for one in _width_reads(node, x, (*_OF_COLUMNS, _TAIL, _NOTHING)))
    joins = (user for tail in tails for user in tail.users if ops.op_name(user) == "add")
    kinds = (user for user in x.users if ops.op_name(user) in ("dtype", "device"))
    # Only these are sure to mean for an empty matrix what they mean for the rows, and never to raise.
    if not {table, *widths, *joins, *kinds}.issuperset(own) or not any(node in x.users for node in own):
        return None
    if not (found := like(x)):
        return None
    copies = {x: operands.inlined(table, operands.like_result, *found)}
    for node in sorted(own):
        with table.graph.inserting_before(table):
            copies[node] = table.graph.node_copy(node, lambda arg: copies.get(arg, arg))
        copies[node].meta |= {"inlined": True, "reworded": False}
    return copies[table], tuple(own)


def _fits_every_float(table: Node) -> bool:
    place = {"full": 1, "new_full": 2}.get(ops.op_name(table))
    fill = ops.argument(table, place, "fill_value") if place else 0
    return type(fill) in (int, float) and abs(fill) <= torch.finfo(torch.float16).max


def _reads_of(x: Node) -> set[Node]:
    """Its sizes and the like, and what is computed from those."""
    found = [x]
    for node in found:
        found += (user for user in node.users if user.meta.get("pure") and user not in found)
    return {*found[1:]}


def _takes_over(node: Node, place: dict[Node, int]) -> bool:
    """Whether it changes zeros that nothing has seen. Later ops are then given its result instead."""
    base = node.args[0]
    if not isinstance(base, Node) or ops.op_name(base) not in ops.FILLED:
        return False
    if {"requires_grad", "out"} & {*base.kwargs} or any(place[user] < place[node] for user in base.users):
        return False
    base.replace_all_uses_with(node, lambda user: user is not node)
    return True
