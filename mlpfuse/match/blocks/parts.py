"""Recognises the columns that ``chunk``, ``split`` or a slice takes from a tensor of known width."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from mlpfuse.match import ops


class Part(NamedTuple):
    columns: range
    nodes: tuple[Node, ...]
    axis: int


def read(node: Node, width: int) -> list[Part]:
    return _slice(node, width) if ops.op_name(node) == "getitem" else _pieces(node, width)


def _slice(node: Node, width: int) -> list[Part]:
    index = node.args[1]
    *lead, columns = index if type(index) is tuple and len(index) > 1 else (None,)
    if type(columns) is not slice or columns.step is not None:
        return []
    if not all(bound is None or type(bound) is int for bound in (columns.start, columns.stop)):
        return []
    if lead != [...] and lead != [slice(None)] * len(lead):
        return []
    taken = range(width)[columns]
    return [Part(taken, (node,), -1 if lead == [...] else len(lead))] * bool(taken)


def _pieces(node: Node, width: int) -> list[Part]:
    """Each piece must be taken out of the tuple once."""
    sizes, axis = _sizes(node, width), ops.argument(node, 2, "dim", 0)
    lead_in = (node, *node.users) if [user.target for user in node.users] == [ops.unpack] else (node,)
    items = list(lead_in[-1].users)
    indices: list[Any] = [item.args[1] if ops.op_name(item) == "getitem" else None for item in items]
    if type(axis) is not int or not sizes or (lead_in[-1] is not node and lead_in[-1].args[1] != len(sizes)):
        return []
    if len(indices) != len(sizes) or not all(index in indices for index in range(len(sizes))):
        return []
    return [
        Part(range(sum(sizes[:index]), sum(sizes[: index + 1])), (*lead_in * (item is items[0]), item), axis)
        for item, index in zip(items, indices, strict=True)
    ]


def _sizes(node: Node, width: int) -> list[int]:
    splits = ops.op_name(node) == "split"
    keyword = next((key for key in node.kwargs if key != "dim"), "")  # Its name varies with the spelling.
    how = ops.argument(node, 1, keyword)
    if isinstance(how, (tuple, list)):
        return list(how) if splits and all(type(size) is int and size > 0 for size in how) else []
    if type(how) is not int or how < 1:
        return []
    size = how if splits else -(-width // how)
    return [min(size, width - start) for start in range(0, width, size)]
