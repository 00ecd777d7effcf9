"""Finds the chains of an fx graph, be it ours or Dynamo's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch.fx import Graph, Node

from mlpfuse.ir import graph as ir
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.match import formula, ops
from mlpfuse.match.dense import Dense, as_dense, input_of
from mlpfuse.match.readings import Readings, reads_shape


@dataclass(frozen=True)
class Stage:
    """A dense layer and the ops after it that amount to an activation."""

    dense: Dense
    activation: Activation
    after: tuple[Node, ...]
    results: tuple[Node, ...]  # Names for the one tensor that others use.

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.dense.nodes + self.after


@dataclass(frozen=True, eq=False)
class Match:
    stages: tuple[Stage, ...]
    ranks: tuple[int, ...] = ()  # Those that its input may have. Empty for any.

    @property
    def chain(self) -> Chain:
        denses = ((stage.dense, stage.activation) for stage in self.stages)
        return Chain(tuple(Layer(d.n_in, d.n_out, d.bias is not None, act) for d, act in denses))

    @property
    def graph(self) -> ir.Graph:
        return ir.Graph.of(self.chain, "wide" if self.widens else "")

    @property
    def denses(self) -> list[Dense]:
        return [stage.dense for stage in self.stages]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(stage.dense.name for stage in self.stages)

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.nodes]

    @property
    def x(self) -> Node:
        return input_of(self.nodes[0])

    @property
    def params(self) -> list[tuple[Node, bool]]:
        """In the dispatcher's order, each with whether it must be transposed."""
        flat = []
        for dense in (stage.dense for stage in self.stages):
            flat.append((dense.weight, dense.transposed))
            if dense.bias is not None:
                flat.append((dense.bias, False))
        return flat

    @property
    def widens(self) -> bool:
        """Whether CUDA autocast makes the result fp32."""
        return any(ops.op_name(node) in formula.WIDENS for node in self.stages[-1].after)

    @property
    def suits_autocast(self) -> bool:
        """False where the result's dtype under autocast follows a rule that the dispatcher does not know."""
        last = self.stages[-1]
        return len(last.dense.nodes) == 1 and not (self.widens and any(map(ops.is_in_place, last.after)))


def find_chains(graph: Graph, skipped: Callable[[str], bool] = lambda name: False) -> list[Match]:
    """Every longest run of two or more layers, in the order of the graph."""
    return _Matcher(graph, skipped).chains()


class _Matcher:
    def __init__(self, graph: Graph, skipped: Callable[[str], bool]) -> None:
        readings = Readings(graph)
        self.nodes, self.place = readings.nodes, readings.place
        found = filter(None, map(as_dense, self.nodes))
        self.denses = {dense.nodes[0]: dense for dense in found if not skipped(dense.name)}
        self.stages = {
            start: [Stage(dense, *one) for one in readings.of(dense.out)]
            for start, dense in self.denses.items()
        }
        # An in-place activation on a layer's fresh output touches nothing that another chain reads.
        self.contained = {node for readings in self.stages.values() for node in readings[-1].nodes}

    def chains(self) -> list[Match]:
        matches, taken = [], set()
        for start, dense in self.denses.items():
            if start in taken or self._crosses_barrier(dense.nodes):
                continue
            stages = []
            while link := self._link(dense):
                stages.append(link[0])
                dense = link[1]
                taken.add(dense.nodes[0])
            if stages:
                matches.append(Match((*stages, self._ending(dense))))
        return matches

    def _link(self, dense: Dense) -> tuple[Stage, Dense] | None:
        stage = self.stages[dense.nodes[0]][-1]
        users = self._outside_users(stage.nodes)
        following = self.denses.get(users[0]) if len(users) == 1 else None
        if following is None or following.x not in stage.results or following.n_in != dense.n_out:
            return None
        if following.weight in stage.nodes or self._crosses_barrier(stage.nodes + following.nodes):
            return None
        return stage, following

    def _ending(self, dense: Dense) -> Stage:
        """The last layer takes no reshape along, and nothing from beyond a barrier."""
        readings = reversed(self.stages[dense.nodes[0]])
        return next(s for s in readings if not any(map(ops.is_reshape, s.after)) and not self._overreaches(s))

    def _overreaches(self, stage: Stage) -> bool:
        if stage.activation.kind == "none" and any(map(formula.symbolic_floats, stage.after)):
            return True  # A step size, say, which would be compiled anew for each value.
        return bool(stage.after) and self._crosses_barrier(stage.nodes)

    def _crosses_barrier(self, nodes: tuple[Node, ...]) -> bool:
        """A chain runs where its last op stood, so its other ops must be free to move there."""
        between = self.nodes[self.place[nodes[0]] : self.place[nodes[-1]]]
        return any(n not in nodes and n not in self.contained and ops.is_barrier(n) for n in between)

    def _outside_users(self, nodes: tuple[Node, ...]) -> list[Node]:
        users = (user for node in nodes for user in node.users if not reads_shape(user, node))
        return list(dict.fromkeys(user for user in users if user not in nodes))
