"""The price of what would run if nothing were fused: eager ops, or Inductor under ``torch.compile``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlpfuse.cost.plan import Plan, Prices
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import KINDS, ROW_NORMS
from mlpfuse.ir.workload import BYTES, Workload, storage
from mlpfuse.schedule.tiling import round_up

#: On an H100, Inductor's kernels take down to this many times less than the table's single layers.
INDUCTOR_MARGIN = 1.15
#: Shares of eager's time below which Inductor is not expected: on the host, and with no table on the device.
INDUCTOR_HOST, INDUCTOR_DEVICE = 0.7, 0.35
#: It keeps an ensemble's batched matmuls, which are slower than single layers, and so this share too.
_OF_ENSEMBLES = 0.75
#: On an H100, Inductor draws a random number in the time that memory moves this much.
_BYTES_OF_A_DRAW = 7


class Rival(NamedTuple):
    compiled: bool = False
    spared: float = 0.0  # The share of a training step's matmuls whose gradients nobody needs.

    @property
    def name(self) -> str:
        return "Inductor at its best" if self.compiled else "PyTorch"

    def plan(self, prices: Prices, rows: int) -> Plan | None:
        if (eager := prices.eager(rows)) is None:
            return None
        # Series are timed with every gradient. Fused kernels are taken to be spared half as much.
        host, device = 1.0, 1 - self.spared / 2
        if self.compiled:
            whole = eager.price.device
            layers = min(whole, _inductor_layers(prices, rows) or INDUCTOR_DEVICE * whole)
            layers = max(layers, _OF_ENSEMBLES * whole * bool(prices.space.workload.graph.members))
            floor = layers / INDUCTOR_MARGIN + min(whole - layers, _inductor_passes(prices, rows))
            host, device = INDUCTOR_HOST, device * floor / whole
        return eager._replace(price=eager.price.scaled(host, device))


EAGER = Rival()


def spared(graph: Graph, needs: Sequence[bool]) -> float:
    live, skipped = graph.spread(needs), 0
    for at, layer in zip(graph.where("linear"), graph.layers, strict=True):
        weight = needs[graph.place(at, "weight")]
        skipped += layer.n_in * layer.n_out * (2 - weight - live[graph.ops[at].args[0]])
    return skipped / (3 * sum(layer.n_in * layer.n_out for layer in graph.layers))


def _inductor_layers(prices: Prices, rows: int) -> float | None:
    """Inductor leaves matmuls to cuBLAS, pads them, and makes one pass of all that lies between two.

    Casts and whatever follows the last layer may vanish into the ops around.
    """
    workload, graph = prices.space.workload, prices.space.workload.graph
    uncast = replace(workload, precision=workload.baseline, param_dtype=storage(workload.baseline))
    normed = {graph.ops[at].args[0] for at in graph.where(*ROW_NORMS)}  # That pass is counted with its norm.
    passes = [
        *(IDENTITY if at in normed else Activation("relu") for at in graph.where("linear")[:-1]),
        IDENTITY,
    ]
    ideal = (
        Layer(round_up(layer.n_in, 8), round_up(layer.n_out, 8), layer.bias, activation)
        for layer, activation in zip(graph.layers, passes, strict=True)
    )
    found = prices.estimator.estimates([Candidate(uncast.on(Chain((layer,))), "torch") for layer in ideal])
    return sum(one.price(rows).device for one in found if one) if all(found) else None


def _inductor_passes(prices: Prices, rows: int) -> float:
    """What a block's other ops must still move through memory, at the rate of a narrow layer in PyTorch."""
    workload = prices.space.workload
    moved = sum(workload.graph.sizes[at] * _bytes_moved(workload, at) for at in range(len(workload.dtypes)))
    moved = max(0, moved - _bytes_at_ends(workload))
    (copy,) = prices.estimator.estimates([Candidate(Workload.of(Chain((Layer(64, 64),))), "torch")])
    like_rows = rows * moved // (2 * 64 * BYTES["fp16"])
    return copy.price(like_rows).device if copy and like_rows else 0.0


def _bytes_at_ends(workload: Workload) -> int:
    """Inductor joins a norm at either end to the ops around. Beside our op, those are passes of their own.

    The share is from the profile of a transformer layer on an H100.
    """
    graph = workload.graph
    normed = {arg for at in graph.where(*ROW_NORMS) for arg in graph.ops[at].args if arg < graph.input_count}
    ends = normed.union(at for at in graph.outputs if graph.ops[at].kind in ROW_NORMS)
    return sum(graph.sizes[at] * BYTES[workload.dtypes[at]] for at in ends) * (1 + 3 * workload.training)


def _bytes_moved(workload: Workload, at: int) -> int:
    """For each element of an op's result, in the forward and in the backward if there is one."""
    graph, op = workload.graph, workload.graph.ops[at]
    own, operand = BYTES[workload.dtypes[at]], BYTES[workload.baseline]
    forward, backward = {
        "row_norm": (operand + own, 3 * (operand + own)),
        "concat": (2 * operand, operand),
        "encoding": (operand, 0),
        "batch_norm": (2 * own, 4 * own),
        # Our series draw their masks as eager ops do, with a pass over values that a compiled graph spares.
        "dropout": (_BYTES_OF_A_DRAW + 1 + 2 * own, 1),
        "indexing": (0, operand + own) if op.kind == "gather" else (2 * own, own),
    }.get(KINDS[op.kind].cost, (0, 0))
    if op.kind == "add" and min(op.args) < graph.input_count:  # A residual.
        forward = backward = own
    return forward + backward * workload.training
