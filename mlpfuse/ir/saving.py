"""What PyTorch's own ops keep for their backward, which a fused graph must heed to pass for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from mlpfuse.ir.activations import IDENTITY
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import KINDS, Op
from mlpfuse.ir.workload import BYTES, Workload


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
    last = graph.ops[-1]
    return saved, KINDS[last.kind].saves_output(last)


def spared_by_torch(workload: Workload, needs: Sequence[bool]) -> int:
    """The bytes of a row that a chain's kernels may hold in their backward, within PyTorch's peak.

    They hold the gradients of both ends beside that. PyTorch holds two gradients at each op, but by then has
    let go of what the ops after it saved.
    """
    chain, graph, held, peak = workload.chain, workload.graph, 0, 0
    live = graph.spread(needs)
    for at, layer in zip(graph.where("linear"), chain.layers, strict=True):
        activation, source = layer.activation, graph.ops[at].args[0]
        has_input = source == 0 or graph.ops[source].activation.saves_output
        held += layer.n_in * (not has_input and needs[graph.place(at, "weight")])
        peak = max(peak, held + layer.n_in * live[source] + layer.n_out)
        if activation != IDENTITY and live[at]:
            is_output = activation.saves_output and at == graph.where("linear")[-1]
            held += layer.n_out * (activation.kind != "none" and not is_output)
            peak = max(peak, held + 2 * layer.n_out)
    return BYTES[workload.precision] * (peak - chain.widths[0] * needs[0] - chain.widths[-1])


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
