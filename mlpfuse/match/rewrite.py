"""Prepares a graph so that a match can be replaced by one call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mlpfuse.match import ops
from mlpfuse.match.dense import input_of
from mlpfuse.match.match import Match
from mlpfuse.match.readings import reads_shape
from mlpfuse.match.worklist import need, solve


def outline(x: Tensor, width: int) -> Tensor:
    """A tensor without storage, in the shape of a layer's output."""
    return torch.empty((*x.shape[:-1], width), device="meta")


def widened(y: Tensor, rank: int) -> Tensor:
    """An outline after a bias of this rank has been added."""
    return y[(None,) * (rank - y.dim())]


def isolate(graph: Graph, match: Match) -> Match:
    """Make a chain's ops stand together, and others use only its last one. Do so in the graph's order."""
    nodes = match.nodes
    last = nodes[-1]
    outlines = _Outlines(graph, match)
    shape = outlines.of(last) if any(map(ops.is_reshape, nodes)) else None
    place = {node: index for index, node in enumerate(graph.nodes)} if outlines.needed() else {}
    for node in nodes:
        result = node in match.results
        for user in [user for user in node.users if user not in nodes]:
            if reads_shape(user, node) and not (result and place[user] > place[last]):
                user.replace_input_with(node, outlines.of(node))
            elif node is not last:
                user.replace_input_with(node, last)
    return gather(replace(match, inputs=(input_of(nodes[0]),), results={last: 0}, shape=shape))


def gather(match: Match) -> Match:
    """Move its nodes together, to where the last one stands. Do so before the matches inside it."""
    for node in match.nodes[:-1]:
        match.nodes[-1].prepend(node)
    for node in reversed(match.waiting):
        match.nodes[-1].append(node)
    return match


class _Outlines:
    """Code may ask for the shape of a tensor that a fused chain never makes. An outline answers for it."""

    def __init__(self, graph: Graph, match: Match) -> None:
        self.graph, self.members = graph, set(match.nodes)
        self.denses = {dense.nodes[0]: dense for dense in match.denses}
        self.ranks = {dense.out: dense.ranks[0] for dense in match.denses if dense.ranks}
        self.made: dict[Node, Node] = {}

    def needed(self) -> bool:
        return any(reads_shape(user, node) for node in self.members for user in node.users)

    def of(self, node: Node) -> Node:
        return solve(lambda: self._of(node))

    def _of(self, node: Node) -> Node:
        return need(self.made, node, lambda: self._make(node)) if node in self.members else node

    def _make(self, node: Node) -> Node:
        if node in self.denses:
            x = input_of(node)
            recipe: tuple[Any, ...] = ("call_function", outline, (self._of(x), self.denses[node].n_out))
        else:
            inner = self._of(next(arg for arg in node.all_input_nodes if arg in self.members))
            if node in self.ranks:
                recipe = ("call_function", widened, (inner, self.ranks[node]))
            elif ops.is_reshape(node):
                recipe = (node.op, node.target, (inner, *node.args[1:]), node.kwargs)
            else:
                return inner
        with self.graph.inserting_before(node):
            made = self.graph.create_node(*recipe)
        made.meta["pure"] = True
        return made
