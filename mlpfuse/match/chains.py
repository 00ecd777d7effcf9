"""Finds the chains of an fx graph, be it ours or Dynamo's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from mlpfuse.cost.search_space import may_gain_alone
from mlpfuse.ir import graph as ir
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.match import formula, ops
from mlpfuse.match.dense import Dense, as_dense, example, fixed_shape, origins
from mlpfuse.match.match import Match
from mlpfuse.match.readings import Readings, reads_shape
from mlpfuse.match.rewrite import gather


@dataclass(frozen=True)
class Step:
    """A dense layer and the ops after it that amount to an activation."""

    dense: Dense
    activation: Activation
    after: tuple[Node, ...]
    results: tuple[Node, ...]  # Names for the one tensor that others use.

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.dense.nodes + self.after


def _match(steps: Sequence[Step]) -> Match:
    denses, last = tuple(step.dense for step in steps), steps[-1]
    layers = (Layer(s.dense.n_in, s.dense.n_out, s.dense.bias is not None, s.activation) for s in steps)
    params = (param for d in denses for param in ((d.weight, d.transposed), (d.bias, False)))
    widens = any(ops.op_name(node) in formula.WIDENS for node in last.after)
    # Under autocast a bias in fp32 widens the result, unless it is added in place.
    keeps_dtype = len(last.dense.nodes) == 1 or ops.is_in_place(last.dense.out)
    return Match(
        graph=ir.Graph.of(Chain(tuple(layers)), "wide" if widens else ""),
        ranks=min((dense.ranks for dense in denses if dense.ranks), key=len, default=()),
        nodes=tuple(node for step in steps for node in step.nodes),
        inputs=(denses[0].x,),
        params=tuple((node, transposed) for node, transposed in params if node is not None),
        results=dict.fromkeys(last.results, 0),
        denses=denses,
        needs_matrix=ops.op_name(denses[0].nodes[0]) in ("addmm", "mm"),
        widens=widens,
        suits_autocast=keeps_dtype and not (widens and any(map(ops.is_in_place, last.after))),
    )


def find_chains(graph: Graph, skipped: Callable[[str], bool] = lambda name: False) -> list[Match]:
    """Every longest run of two or more layers, in the order of the graph."""
    return _Matcher(graph, skipped).chains()


def find_lone_layers(
    graph: Graph, others: Sequence[Match], skipped: Callable[[str], bool] = lambda name: False
) -> list[Match]:
    """The layers in no chain that could gain alone. ``others`` are the chains and blocks, gathered.

    Each ends up inside a block or outside it, and others use only its last op.
    """
    holders: dict[Node, list[Match]] = {}
    for match in others:
        for node in match.nodes:
            holders.setdefault(node, []).append(match)

    def is_free(dense: Dense) -> bool:
        chained = any(match.graph.chain for match in holders.get(dense.nodes[0], ()))
        if chained or skipped(dense.name) or not may_gain_alone(Layer(dense.n_in, dense.n_out)):
            return False
        # A weight that is an input may have another shape at each call, and each would be traced anew.
        return bool(fixed_shape(dense.weight)) and example(origins(dense.weight)[0]).dtype is torch.float32

    def stands_apart(step: Step) -> bool:
        closed = all(user in step.nodes for node in step.nodes[:-1] for user in node.users)
        return closed and all(holders.get(node) == holders.get(step.nodes[0]) for node in step.nodes)

    if not (denses := [*filter(is_free, filter(None, map(as_dense, graph.nodes)))]):
        return []
    matcher = _Matcher(graph, skipped)
    free = (dense for dense in denses if not matcher.crosses_barrier(dense.nodes))
    steps = (next(filter(stands_apart, matcher.endings(dense)), None) for dense in free)
    return [gather(_match([replace(step, results=step.nodes[-1:])])) for step in steps if step]


class _Matcher:
    def __init__(self, graph: Graph, skipped: Callable[[str], bool]) -> None:
        readings = Readings(graph)
        self.nodes, self.place = readings.nodes, readings.place
        found = filter(None, map(as_dense, self.nodes))
        self.denses = {dense.nodes[0]: dense for dense in found if not skipped(dense.name)}
        self.steps = {
            start: [Step(dense, *one) for one in readings.of(dense.out)]
            for start, dense in self.denses.items()
        }
        # An in-place activation on a layer's fresh output touches nothing that another chain reads.
        self.contained = {node for readings in self.steps.values() for node in readings[-1].nodes}

    def chains(self) -> list[Match]:
        matches, taken = [], set()
        for start, dense in self.denses.items():
            if start in taken or self.crosses_barrier(dense.nodes):
                continue
            steps: list[Step] = []
            while link := self._link(dense):
                if link[1].ranks and any(ops.is_reshape(n) for step in (*steps, link[0]) for n in step.after):
                    break  # A call checks only the rank of the chain's input.
                steps.append(link[0])
                dense = link[1]
                taken.add(dense.nodes[0])
            if steps:
                matches.append(_match([*steps, next(self.endings(dense))]))
        return matches

    def _link(self, dense: Dense) -> tuple[Step, Dense] | None:
        step = self.steps[dense.nodes[0]][-1]
        users = self._outside_users(step.nodes)
        following = self.denses.get(users[0]) if len(users) == 1 else None
        if following is None or following.x not in step.results or following.n_in != dense.n_out:
            return None
        if following.weight in step.nodes or self.crosses_barrier(step.nodes + following.nodes):
            return None
        return step, following

    def endings(self, dense: Dense) -> Iterator[Step]:
        """Longest first. The last layer takes no reshape along, and nothing from beyond a barrier."""
        readings = reversed(self.steps[dense.nodes[0]])
        return (s for s in readings if not any(map(ops.is_reshape, s.after)) and not self._overreaches(s))

    def _overreaches(self, step: Step) -> bool:
        if step.activation.kind == "none" and any(map(formula.symbolic_floats, step.after)):
            return True  # A step size, say, which would be compiled anew for each value.
        if any(map(ops.differs_in_place, step.after)):
            return True  # A loss with a pole would show it.
        return bool(step.after) and self.crosses_barrier(step.nodes)

    def crosses_barrier(self, nodes: tuple[Node, ...]) -> bool:
        """A chain runs where its last op stood, so its other ops must be free to move there."""
        between = self.nodes[self.place[nodes[0]] : self.place[nodes[-1]]]
        return any(n not in nodes and n not in self.contained and ops.is_barrier(n) for n in between)

    def _outside_users(self, nodes: tuple[Node, ...]) -> list[Node]:
        users = (user for node in nodes for user in node.users if not reads_shape(user, node))
        return list(dict.fromkeys(user for user in users if user not in nodes))
