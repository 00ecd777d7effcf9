"""What PyTorch's own ops keep for their backward, which a fused graph must heed to pass for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlpfuse.ir.graph import DROPOUTS, ROW_NORMS, Graph, Op
from mlpfuse.ir.workload import Workload

_ELEMENTWISE = ("activate", "scale", "shift", *DROPOUTS)


def saved_by_torch(workload: Workload, needs: Sequence[bool]) -> tuple[set[int], bool]:
    """The tensors that must not change in place before the backward, and whether the output is one."""
    graph, dtypes = workload.graph, workload.dtypes
    live, saved = graph.spread(needs), set[int]()
    places = {name: place for place, name in enumerate(graph.param_names, graph.input_count)}
    for at, op in enumerate(graph.ops):
        own = {role: places[at, role] for role in op.params}
        args: tuple[int, ...] = ()
        params: list[int] = []
        if op.kind in ("linear", "scale"):
            both = graph.channels_first and live[at]  # A convolution saves them, needed or not.
            args, params = (
                op.args * (both or needs[own["weight"]]),
                [own["weight"]] * (both or live[op.args[0]]),
            )
        elif op.kind == "mul":
            args = tuple(arg for arg, other in zip(op.args, op.args[::-1], strict=True) if live[other])
        elif op.kind == "activate":
            args = op.args * (live[at] and op.activation.saves_input)
        elif op.kind in (*ROW_NORMS, "batch_norm") and live[at]:
            args = op.args
            params = [place for role, place in own.items() if role != "bias" or op.kind == "layer_norm"]
        # What autocast casts is saved as a copy.
        promotes = op.kind in ("scale", "mul")
        saved.update(
            arg for arg in args if arg < graph.input_count and (promotes or dtypes[arg] == dtypes[at])
        )
        saved.update(params if op.kind != "linear" or workload.param_dtype == dtypes[at] else ())
    last = graph.ops[-1].activation
    return saved, last.definition.saves_output and (last.gain, last.shift) == (1, 0)


def exposed_activation(graph: Graph) -> int | None:
    """The first activation that the output shows element by element, of those derived from their result.

    A loss with a pole, such as BCE after a sigmoid, relies on that derivative being rounded as the result is.
    """
    at, found = len(graph.ops) - 1, None
    while True:
        op = graph.ops[at]
        inner = [arg for arg in op.args if arg >= graph.input_count]
        if op.kind not in (*_ELEMENTWISE, "mul") or len(inner) != 1:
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
