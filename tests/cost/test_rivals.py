"""What a fused plan has to beat, by the shipped H100 table."""

import copy
from dataclasses import replace

import pytest

from mlpfuse.autotune.block_shapes import Sketch
from mlpfuse.autotune.planner import planner_for
from mlpfuse.cost import rivals
from mlpfuse.cost.estimate import Price
from mlpfuse.cost.plan import Plan, gains
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from tests.blocks import points
from tests.cost import toy

INDUCTOR = rivals.Rival(compiled=True)


def decide(workload, rival):
    return planner_for("h100", Options()).decide(workload, 2**20, rival=rival)


def test_a_gain_that_only_merges_elementwise_ops_is_left_to_inductor():
    sine = Activation("sin", 30.0)  # Two passes in eager, and one in Inductor.
    chain = Chain((Layer(2, 256, True, sine), *[Layer(256, 256, True, sine)] * 2, Layer(256, 3)))
    workload = Workload.of(chain, "tf32", training=True)
    eager, compiled = decide(workload, rivals.EAGER), decide(workload, INDUCTOR)
    assert compiled.torch_us < eager.torch_us / rivals.INDUCTOR_MARGIN
    assert eager.spans and not compiled.spans and "Inductor" in compiled.reason


def test_a_gain_in_memory_traffic_holds_against_inductor():
    decision = decide(Workload.of(Chain.of((32, 64, 64, 3)), "fp16-autocast", training=True), INDUCTOR)
    assert decision.spans and decision.speedup > 2


@pytest.mark.parametrize(
    ("host", "device", "taken"),
    [(300, 1000, True), (400, 1000, False), (400, 2000, False), (400, 3000, True)],
)
def test_more_host_time_than_inductors_needs_a_device_that_is_far_behind(host, device, taken):
    ours, inductor = Plan(price=Price(host, device / 2)), Plan(price=Price(400, device))
    assert gains(ours, inductor, True, compiled=True) == taken


def test_without_single_layers_in_the_table_inductor_is_a_share_of_eager():
    planner = toy.planner(toy.small_table())
    eager, compiled = (planner.decide(toy.FIELD, 2**20, rival=one) for one in (rivals.EAGER, INDUCTOR))
    assert compiled.torch_us == pytest.approx(eager.torch_us * 0.35 / 1.15)


@pytest.mark.parametrize(
    ("needs", "share"),
    [
        ((True, True, True), 0),
        ((False, True, True), 1 / 4),
        ((True, False, False), 1 / 3),
        ((False, False, True), 7 / 12),
    ],
)
def test_gradients_that_nobody_needs_make_pytorch_cheaper(needs, share):
    workload = Workload.of(Chain.of((96, 64, 32), bias=False), training=True)
    assert rivals.spared(workload.graph, needs) == pytest.approx(share)
    spared = decide(workload, rivals.Rival(spared=share))
    assert spared.torch_us == pytest.approx(decide(workload, rivals.EAGER).torch_us * (1 - share / 2))


def test_inductor_pays_for_the_norms_and_masks_of_a_block():
    def inductor_us(*kinds):
        sketch = Sketch(128)
        h = sketch.layer(sketch.layer(0, 512, "gelu"), 128)
        h = sketch.op("dropout", h, number=0.1) if "dropout" in kinds else h
        h = sketch.norm(h, "layer_norm") if "norm" in kinds else h
        h = h if "last" in kinds else sketch.layer(h, 128)
        return decide(Workload.of(sketch.block(), "bf16-autocast", training=True), INDUCTOR).torch_us

    assert inductor_us() < inductor_us("dropout") < inductor_us("norm") < inductor_us("dropout", "norm")
    assert inductor_us("norm", "last") - inductor_us("last") < (inductor_us("norm") - inductor_us()) / 2


def test_inductor_pays_for_batch_statistics_and_keeps_an_ensembles_matmuls():
    def inductor_us(graph):
        prices = copy.copy(planner_for("h100", Options()).prices(Workload.of(graph, "fp32", training=True)))
        prices.eager = lambda rows: Plan(price=Price(device=1e6))  # No table guesses at these.
        return INDUCTOR.plan(prices, 2**20).price.device

    chain = Chain.of((64, 64, 64, 64))
    assert inductor_us(points([64, 64, 64, 64])) > 1.3 * inductor_us(chain)
    assert inductor_us(replace(Graph.of(chain), members=8)) == pytest.approx(1e6 * 0.75 / 1.15)
