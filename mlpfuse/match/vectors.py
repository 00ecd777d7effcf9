"""Sees through the leading dimensions that code gives a vector, as in ``bias.unsqueeze(-2)``."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from mlpfuse.match import ops

_HIGHEST_RANK = 6  # A dispatcher takes a list of ranks, so there must be a last.


class Vector(NamedTuple):
    node: Node
    rank: int  # That of its view.

    @property
    def ranks(self) -> tuple[int, ...]:
        """Those of the tensors that it does not widen. Empty for all."""
        return tuple(range(self.rank, max(self.rank, _HIGHEST_RANK) + 1)) if self.rank > 1 else ()


def behind(node: Node, user: Node) -> Vector:
    """The tensor that ``node`` lays along its last dimension, provided that this tensor is a vector."""
    views = []
    while ops.op_name(node) in ("unsqueeze", "getitem", "view", "reshape") and _is_private(node, user):
        views.append(node)
        node = node.all_input_nodes[0]
    rank: int | None = 1
    for view in reversed(views):
        rank = rank and _rank_after(view, rank)
    return Vector(node, rank) if rank else Vector(views[0], 1)


def _is_private(view: Node, user: Node) -> bool:
    """Whether the user sees the view as it was made. One made under ``no_grad`` cuts the gradient."""
    if len(view.users) != 1 or ops.is_in_place(view) or view.all_input_nodes != [*view.args[:1]]:
        return False
    node = view
    while node is not user and (ops.op_name(node) or not ops.is_barrier(node)):
        node = node.next
    return node is user


def _rank_after(view: Node, rank: int) -> int | None:
    """None unless all dimensions but the last are still of size 1."""
    name = ops.op_name(view)
    if name == "unsqueeze":
        return rank + 1 if ops.argument(view, 1, "dim") in (*range(rank), *range(-rank - 1, -1)) else None
    if name == "getitem":
        index = view.args[1] if type(view.args[1]) is tuple else view.args[1:]
        new = index[:-1] if index[-1:] in ((...,), (slice(None),)) else index
        return rank + len(new) if all(one is None for one in new) else None
    sizes = view.args[1] if len(view.args) == 2 and isinstance(view.args[1], (tuple, list)) else view.args[1:]
    # The view itself still runs, and raises if the last size is not the vector's.
    return len(sizes) if sizes and type(sizes[-1]) is int and all(one == 1 for one in sizes[:-1]) else None
