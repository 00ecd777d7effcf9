"""Recognises Gaussian radial bases: the exponentials of scaled squares of the distances to some centres."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch.fx import Node

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.ops import Op
from mlpfuse.match import formula, ops, vectors
from mlpfuse.match.dense import fixed_shape

_SQUARE = (2, None)
_MOST_OPS = 6


class Basis(NamedTuple):
    op: Op
    x: Node
    params: tuple[Node, ...]
    nodes: tuple[Node, ...]
    ranks: tuple[int, ...]


def _beside_vector(node: Node, name: str) -> tuple[Node, vectors.Vector] | None:
    """The operands of this op, where just one is a vector that the model holds."""
    args: Any = node.args
    if ops.op_name(node) != name or node.kwargs or len(args) != 2 or len(node.all_input_nodes) != 2:
        return None
    for x, other in (args, args[::-1]):
        vector = vectors.behind(other, node)
        if len(fixed_shape(vector.node) or ()) == 1 and not (x.meta.get("pure") or fixed_shape(x)):
            return x, vector
    return None


def read(difference: Node) -> Basis | None:
    if not (operands := _beside_vector(difference, "sub")) or ops.is_in_place(difference):
        return None
    (x, centres), nodes, values = operands, [difference], {difference: formula.Z}
    found, shape = [centres], fixed_shape(centres.node) or ()
    while len(nodes[-1].users) == 1 and len(nodes) < _MOST_OPS and shape != (1,):
        value, (node,) = values[nodes[-1]], nodes[-1].users
        squared = value.keys() == {_SQUARE}
        nodes.append(node)
        if ops.is_in_place(node) or "out" in node.kwargs:
            return None
        if squared and ops.op_name(node) == "exp" and 0 < abs(value[_SQUARE]) < math.inf:
            roles, gain = ("bias", "weight")[: len(found)], Activation(gain=value[_SQUARE])
            ranks = max(found, key=lambda one: one.rank).ranks
            op = Op("radial_basis", (), shape[0], roles, gain)
            return Basis(op, x, tuple(one.node for one in found), tuple(nodes), ranks)
        scaled = _beside_vector(node, "mul") if squared and len(found) == 1 else None
        if scaled and fixed_shape(scaled[1].node) == shape:
            found.append(scaled[1])
            values[node] = value
        elif (result := formula.evaluate(node, values)) and len(result) == 1:
            values[node] = result
        else:
            return None
    return None
