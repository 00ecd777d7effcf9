"""Finds like networks on one input, as those of a ModuleList, which can run as one ensemble."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from mlpfuse import backends
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir import graph as ir
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.workload import Workload
from mlpfuse.match import ops
from mlpfuse.match.match import Match
from mlpfuse.options import Options

#: Stacking their parameters takes about the host time of two more calls.
FEWEST_SIBLINGS = 4


def find_siblings(graph: Graph, matches: Sequence[Match], options: Options) -> Iterator[Match]:
    """Only where one op joins all results, since they will share an autograd node."""
    nodes = list(graph.nodes)
    # Where matches end at one node, the largest stays.
    ending = {node: one for one in sorted(matches, key=lambda one: len(one.nodes)) for node in one.results}
    for join in (node for node in nodes if ops.op_name(node) in ("stack", "cat")):
        views = [node for node in join.all_input_nodes if ops.is_reshape(node) and len(node.users) == 1]
        pieces = (node.all_input_nodes[0] if node in views else node for node in join.all_input_nodes)
        members = [ending[node] for node in pieces if node in ending and len(node.users) == 1]
        if len(members) < FEWEST_SIBLINGS or not all(_is_like(one, members[0]) for one in members):
            continue
        inside = {node for one in members for node in one.nodes}
        own = [node for node in nodes if node in inside]
        between = nodes[nodes.index(own[0]) : nodes.index(own[-1])]
        whole = replace(members[0].graph, members=len(members))
        nested = all(inside.isdisjoint(one.nodes) or inside.issuperset(one.nodes) for one in matches)
        if whole.flaw() or not nested or any(node not in inside and ops.is_barrier(node) for node in between):
            continue
        workload = Workload.of(whole.without_expected_widths())
        allowed = (backend for backend in map(backends.get, options.backends) if backend.runs_blocks)
        if not all(backend.refusal(workload, INTERPRETER) for backend in allowed):
            waiting = tuple(node for node in between if node in views and node.all_input_nodes[0] in inside)
            yield replace(_together(members, whole, own), waiting=waiting)


def _is_like(one: Match, first: Match) -> bool:
    special = one.ranks or one.needs_matrix or one.shape or one.waiting or one.borrowed or one.graph.members
    plain = not (special or one.graph.where(*DROPOUTS)) and one.suits_autocast and len(one.results) == 1
    return plain and (one.graph, one.inputs) == (first.graph, first.inputs)


def _together(members: Sequence[Match], whole: ir.Graph, nodes: Sequence[Node]) -> Match:
    params = tuple(param for one in members for param in one.params)
    results = {node: at for at, one in enumerate(members) for node in one.results}
    denses = tuple(dense for one in members for dense in one.denses)
    return Match(whole, (), tuple(nodes), members[0].inputs, params, results, denses, apart=True)
