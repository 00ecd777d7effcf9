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
from mlpfuse.ir.workload import storage
from mlpfuse.schedule.tiling import round_up

#: A registered op is a barrier to Inductor, and costs host time, so it must win by this much.
INDUCTOR_MARGIN = 1.3
#: Shares of eager's time below which Inductor is not expected: on the host, and with no table on the device.
INDUCTOR_HOST, INDUCTOR_DEVICE = 0.7, 0.4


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
            floor = _inductor_floor(prices, rows) or INDUCTOR_DEVICE * eager.price.device
            host, device = INDUCTOR_HOST, device * min(1, floor / eager.price.device) / INDUCTOR_MARGIN
        return eager._replace(price=eager.price.scaled(host, device))


EAGER = Rival()


def spared(graph: Graph, needs: Sequence[bool]) -> float:
    live, skipped = graph.spread(needs), 0
    for at, layer in zip(graph.where("linear"), graph.layers, strict=True):
        weight = needs[graph.input_count + graph.param_names.index((at, "weight"))]
        skipped += layer.n_in * layer.n_out * (2 - weight - live[graph.ops[at].args[0]])
    return skipped / (3 * sum(layer.n_in * layer.n_out for layer in graph.layers))


def _inductor_floor(prices: Prices, rows: int) -> float | None:
    """Inductor leaves matmuls to cuBLAS, pads them, and makes one pass of all that lies between two.

    Casts and whatever follows the last layer may vanish into the ops around.
    """
    workload, layers = prices.space.workload, prices.space.workload.graph.layers
    uncast = replace(workload, precision=workload.baseline, param_dtype=storage(workload.baseline))
    passes = [*[Activation("relu")] * (len(layers) - 1), IDENTITY]
    ideal = (
        Layer(round_up(layer.n_in, 8), round_up(layer.n_out, 8), layer.bias, activation)
        for layer, activation in zip(layers, passes, strict=True)
    )
    found = prices.estimator.estimates([Candidate(uncast.on(Chain((layer,))), "torch") for layer in ideal])
    return sum(one.price(rows).device for one in found if one) if all(found) else None
