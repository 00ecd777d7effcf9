"""Nodes that are projected once, in the generated kernels: emulated without a GPU."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mlpfuse
from mlpfuse.backends import check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.cuda import backend
from mlpfuse.backends.cuda.graph.projection import Edges, tables_of
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir import reference
from mlpfuse.ir.workload import INDEX, PLAIN, Layout, Workload
from tests.backends.test_cuda_graph import CUDA, ROWS, trained
from tests.backends.test_cuda_indexing import EDGE_UPDATE, assert_right
from tests.blocks import convolution, edge_update, needs_of, with_tables
from tests.capture.helpers import Net, agree, mlp, twins
from tests.chains import ON_GPU, assert_within_contract, needs_hopper
from tests.hazards.twins import cotangent

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]


def prepare(workload, device, layout=PLAIN):
    runner = CUDA.prepare(workload, device, "projected", layout)
    assert type(runner).__name__ == "ProjectedRunner"
    return runner


def between_two_tables():
    """Gathers from two tables around the edges' own features, into two layers that gate each other."""
    sketch = with_tables([5, 3], 2, [20, 17])
    joined = sketch.op("concat", 0, sketch.op("gather", 4, 2), 1, 0, sketch.op("gather", 5, 3))
    gated = sketch.op("mul", sketch.layer(joined, 18, "silu"), sketch.layer(joined, 18, bias=False))
    sketch.layer(sketch.op("dropout", gated, number=0.25), 4)
    return sketch.block()


def ends_alone():
    sketch = with_tables([], 2, [12])
    joined = sketch.op("concat", sketch.op("gather", 2, 0), sketch.op("gather", 2, 1))
    sketch.layer(sketch.layer(joined, 20, "tanh"), 3)
    return sketch.block()


BLOCKS = [edge_update(10, 24, summed=True), between_two_tables(), ends_alone()]
MESH = replace(
    trained(edge_update(*(128, 128) if ON_GPU else (10, 72), summed=True), "bf16-autocast"),
    input_dtypes=("fp32", INDEX, INDEX, "fp32", "fp32"),
)


@pytest.mark.parametrize(
    "workload", [MESH, trained(BLOCKS[1], "tf32"), trained(BLOCKS[2], "bf16"), Workload.of(BLOCKS[1])]
)
def test_it_meets_the_contract(device, workload):
    check.enforce(CUDA, workload, check.errors(prepare(workload, device), device, ROWS))


@settings(max_examples=30)
@given(block=st.sampled_from(BLOCKS), data=st.data())
def test_the_edges_compute_the_same_function_of_the_projections(block, data):
    workload, layout = trained(block), Layout(needs_grad=data.draw(needs_of(block)))
    edges = Edges(workload, layout, tables_of(workload, layout))
    tensors = [*map(check.widened, check.sample(workload, 9, torch.device("cpu")))]
    masks = [torch.rand(9, block.sizes[at]) > 0.5 for at in block.where("dropout")]

    def part(at, columns):
        return tensors[at][:, columns] if columns else tensors[at]

    given = [tensors[at] for at in edges.inputs]
    given += [tensors[one.table] @ part(*one.weight).T for one in edges.projections]
    given += [part(*one) for one in edges.params]
    pairs = (edges.workload.graph, given), (block, tensors)
    found = (reference.evaluate(one, all_ + masks, [torch.float64] * len(one.ops)) for one, all_ in pairs)
    torch.testing.assert_close(*found)
    assert not edges.workload.graph.flaw()


def test_a_frozen_and_transposed_weight(device):
    strides = tuple((1, shape[0])[: len(shape)] for shape in EDGE_UPDATE.graph.param_shapes)
    layout = Layout(param_strides=strides, needs_grad=(False, False, False, True, False, *[True] * 5))
    check.verify(CUDA, prepare(EDGE_UPDATE, device, layout), device)


def test_it_is_offered_only_where_it_can_gain_and_keeps_the_range_and_the_order_of_sums():
    wide = edge_update(10, 256)
    for workload in trained(BLOCKS[1]), trained(wide, "bf16"), Workload.of(wide, "fp16"):
        assert CUDA.configs(workload, INTERPRETER) == ("graph", "projected")
    for workload in (
        trained(convolution(20, "relu")),
        trained(edge_update(10, 3)),
        trained(wide, "fp16"),
        MESH,
    ):
        assert CUDA.configs(workload, INTERPRETER) == ("graph",)
    constant = Layout(needs_grad=(True, False, False, False, *[True] * 6))
    plans = (backend.plan_for(EDGE_UPDATE, INTERPRETER, name, constant) for name in ("graph", "projected"))
    assert next(plans) is next(plans)


def test_a_node_that_no_edge_names_may_hold_nan_and_one_that_is_named_spreads_it(device):
    runner, tensors = prepare(EDGE_UPDATE, device), check.sample(EDGE_UPDATE, 40, device)
    _, source, sink, nodes, weight, *_ = tensors
    source.clamp_(max=3), sink.clamp_(max=4).sub_(len(nodes))
    nodes[5], nodes[6] = math.nan, math.inf
    assert_right(runner, tensors)
    nodes[4, 2], sink[0] = math.nan, 4
    weight.requires_grad_(), nodes.requires_grad_()
    runs = Fused(runner), partial(reference.run, EDGE_UPDATE)
    assert torch.equal(*(torch.autograd.grad(run(tensors)[0].sum(), weight)[0].isnan() for run in runs))


def test_a_named_node_spreads_an_infinity_though_its_gradient_is_zero(device):
    workload = trained(ends_alone())
    tensors = check.sample(workload, 40, device)
    tensors[2][2, 1], tensors[0][0] = math.inf, 2
    tensors[1].masked_fill_(tensors[1] == 2, 3)
    _, weight = (one.requires_grad_() for one in tensors[2:4])
    runs = Fused(prepare(workload, device)), partial(reference.run, workload)
    ours, theirs = (torch.autograd.grad(run(tensors)[0].sum(), weight)[0].isnan() for run in runs)
    assert theirs.any() and torch.equal(ours, theirs)


def test_tiny_gradients_reach_the_weight(device):
    runner, tensors = prepare(EDGE_UPDATE, device), check.sample(EDGE_UPDATE, 40, device)
    squares = check.squared_errors(runner, tensors, [1e-30 * torch.randn(40, 10, device=device)])
    assert check.relative(squares, True).gradient < 1e-5


def test_a_second_derivative_is_at_the_values_that_the_forward_saw(device):
    tensors = check.sample(EDGE_UPDATE, 40, device)

    def slopes(run, dtype):
        given = [
            one.to(dtype, copy=True).requires_grad_() if one.is_floating_point() else one for one in tensors
        ]
        (y,) = run([*given[:3], nodes := given[3] * 1, *given[4:]])
        nodes += 1
        given[5].detach().add_(1)
        (slope,) = torch.autograd.grad(y, given[3], cotangent(y), create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), given[4])

    def plain(given):
        return reference.evaluate(EDGE_UPDATE.graph, given, [given[0].dtype] * len(EDGE_UPDATE.graph.ops))

    runs = (
        (Fused(prepare(EDGE_UPDATE, device)), torch.float32),
        (plain, torch.float32),
        (plain, torch.float64),
    )
    for found in zip(*(slopes(*run) for run in runs), strict=True):
        assert_within_contract(*found)


@pytest.mark.parametrize("compiled", [False, True])
def test_in_a_model(device, monkeypatch, compiled):
    def body(m, e, h, ends):
        return e + m.net(torch.cat([e, (h := h * m.gain)[ends[0]], h[ends[1]]], -1))

    configs, seen, prepare = CUDA.configs, [], CUDA.prepare
    monkeypatch.setattr(CUDA, "configs", lambda *args: configs(*args)[::-1])
    monkeypatch.setattr(CUDA, "prepare", lambda *args: seen.append(prepare(*args)) or seen[-1])
    net = Net(body, net=mlp(58, 31 + compiled * 2, 10), gain=nn.Parameter(torch.ones(())))
    model, plain = twins(net.to(device), backends=["cuda"])
    if compiled:
        model.compile(backend="aot_eager", fullgraph=True)
    for nodes in (5, 9):
        e, h = torch.randn(21, 10, device=device), torch.randn(nodes, 24, device=device)
        agree(model, plain, e.requires_grad_(), h, torch.randint(nodes, (2, 21), device=device))
    assert [type(one).__name__ for one in seen] == ["ProjectedRunner"]
    assert compiled or mlpfuse.activity(model).chains[0].calls == {"cuda": 2}
