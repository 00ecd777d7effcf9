"""What PyTorch's own ops keep for their backward, which a fused graph must heed to pass for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import KINDS, Op
from mlpfuse.ir.workload import Workload


def saved_by_torch(workload: Workload, needs: Sequence[bool]) -> tuple[set[int], bool]:
    """The tensors that must not change in place before the backward, and whether the output is one."""
    graph, saved = workload.typed, set[int]()
    live, params = graph.spread(needs), iter(range(graph.input_count, len(needs)))
    for at, op in enumerate(graph.ops):
        # Of each operand and parameter: its place among the tensors, its dtype, and whether it is live.
        taken = [(arg if arg < graph.input_count else -1, graph.ops[arg].gives, live[arg]) for arg in op.args]
        taken += [(place, workload.param_dtype, needs[place]) for place in islice(params, len(op.params))]
        both = graph.channels_first and op.kind == "linear" and live[at]  # A convolution saves them anyway.
        saves = KINDS[op.kind].saves(op, *(both or flag for *_, flag in taken))
        for (place, dtype, _), kept in zip(taken, saves, strict=False):
            # What is cast is saved as a copy. Autocast narrows only a layer's tensors.
            cast = op.definition.casts and dtype != op.gives and (op.kind == "linear" or dtype != "fp32")
            if kept and place >= 0 and not cast:
                saved.add(place)
    return saved, graph.ops[-1].activation.saves_output


def exposed_activation(graph: Graph) -> int | None:
    """The first activation that the output shows element by element, of those derived from their result.

    A loss with a pole, such as BCE after a sigmoid, relies on that derivative being rounded as the result is.
    """
    at, found = len(graph.ops) - 1, None
    while True:
        op = graph.ops[at]
        inner = [arg for arg in op.args if arg >= graph.input_count]
        if KINDS[op.kind].cost not in ("elementwise", "dropout") or op.kind == "add" or len(inner) != 1:
            return found
        found, (at,) = at if op.activation.definition.derivative_from_output else found, inner


def cut(workload: Workload, at: int) -> tuple[Workload, Workload] | None:
    """The ops before ``at`` and the rest, unless the rest needs more than one value of theirs."""
    graph = workload.graph
    if any(op.args != (before,) for before, op in enumerate(graph.ops[at:], at - 1)):
        return None
    moved = (replace(op, args=(index,)) for index, op in enumerate(graph.ops[at:]))
    rest = (Op("input", width=graph.sizes[at - 1]), *moved)
    return (
        replace(workload, graph=replace(graph, ops=graph.ops[:at], outputs=(at - 1,))),
        replace(
            workload,
            graph=replace(graph, ops=rest, outputs=(len(rest) - 1,)),
            input_dtypes=(workload.dtypes[at - 1],),
        ),
    )
