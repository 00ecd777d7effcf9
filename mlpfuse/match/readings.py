"""Reads the ops that follow a tensor as one activation."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from torch.fx import Graph, Node

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.match import formula, ops

MAX_FORMULA = 32  # Ops in one activation.


class Reading(NamedTuple):
    activation: Activation
    after: tuple[Node, ...]
    results: tuple[Node, ...]  # Names for the one tensor that others use.


def reads_shape(user: Node, node: Node) -> bool:
    return ops.op_name(user) in ops.SHAPE_READS and user.args[:1] == (node,)


def _users(node: Node) -> list[Node]:
    """An inlined node has no place, and takes only what the ops that it serves take too."""
    return [user for user in node.users if not user.meta.get("inlined")]


class Readings:
    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.place = {node: index for index, node in enumerate(self.nodes)}

    def of(self, start: Node) -> list[Reading]:
        """Each way to read the ops after a tensor as its activation, shortest first."""
        values = {start: formula.Z}
        storage = {start: start}  # An in-place op changes every node that shares one.
        shaped_as = {start: start}
        readings = [Reading(IDENTITY, (), (start,))]
        waiting = sorted(self._places(start))
        after: list[Node] = []
        saved: set[Node] = set()
        while waiting and len(after) < MAX_FORMULA:
            node = self.nodes[heapq.heappop(waiting)]
            inputs = [arg for arg in node.all_input_nodes if arg in values]
            if node in values or reads_shape(node, inputs[0]):
                continue
            source, reshape = inputs[0], ops.is_reshape(node)
            if len({shaped_as[arg] for arg in inputs}) > 1:
                break
            leads = bool(node.args) and node.args[0] is source
            aliases = leads and (reshape or formula.passes_through(node))
            value = values[source] if aliases else formula.evaluate(node, values)
            overwrites = leads and not aliases and ops.is_in_place(node)
            if value is None or (overwrites and storage[source] in saved):  # PyTorch's backward would raise.
                break
            storage[node] = storage[source] if aliases or overwrites else node
            saved.update(storage[one] for one in ops.saved_by(node) if one in storage)
            shaped_as[node] = node if reshape else shaped_as[source]
            values |= {other: value for other in storage if storage[other] is storage[node]}
            after.append(node)
            for place in self._places(node):
                heapq.heappush(waiting, place)
            same = [n for n in values if storage[n] is storage[node] and shaped_as[n] is shaped_as[node]]
            activation = formula.recognise(value)
            if activation and self._is_closed((start, *after), same):
                readings.append(Reading(activation, tuple(after), tuple(same)))
        return readings

    def _places(self, node: Node) -> list[int]:
        return [self.place[user] for user in _users(node)]

    def _is_closed(self, nodes: tuple[Node, ...], results: list[Node]) -> bool:
        """Whether others use only the result, and only once it is complete."""
        end = self.place[nodes[-1]]
        return all(
            user in nodes or reads_shape(user, node) or (node in results and self.place[user] > end)
            for node in nodes
            for user in _users(node)
        )
