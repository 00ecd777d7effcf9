"""Blocks that only some backends run, and layers that belong to no chain."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import mlpfuse
from mlpfuse import backends, dynamo
from mlpfuse.capture import private
from mlpfuse.capture.install import state_of
from mlpfuse.cli.bench.workloads import WORKLOADS
from mlpfuse.ir.reference import matmul_precision
from mlpfuse.runtime import compiling, ops
from tests.capture.helpers import Net, agree, fused_calls, mlp, reference_dispatchers, twins

LONG = compiling.LONE_ROWS


@pytest.fixture
def _reference():
    with reference_dispatchers():
        yield


def offered(model):
    return [(found.names, found.extras) for found in state_of(model).built[0].found if found.dispatcher]


def rewritten(model):
    return [variant.rewrites for variant in state_of(model).built]


@pytest.mark.usefixtures("_reference")
def test_a_block_that_one_backend_runs_holds_those_of_the_portable_one(monkeypatch):
    def body(m, x):
        return m.d(m.norm(m.wide(m.b(m.a(x).relu()) + x)))

    def build():
        return Net(body, wide=nn.Linear(8, 1024), norm=nn.LayerNorm(1024), d=nn.Linear(1024, 1024))

    monkeypatch.setattr(backends.get("cuda"), "runs_blocks", True)
    monkeypatch.setattr(backends.get("cuda"), "refusal", lambda workload, gpu: None)
    (model, plain), portable = twins(build()), (("a", "b", "wide"), ("residual",))
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b", "wide", "d"): 1} and portable in offered(model)

    model, plain = twins(build(), backends=["triton"])
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {portable[0]: 1}


@pytest.mark.usefixtures("_reference")
def test_a_trunk_and_a_head_behind_a_nested_concatenation_train_as_blocks():
    model, loss = WORKLOADS["radiance"].build(1024)
    loss(mlpfuse.optimize(model, force=True))
    trunk = tuple(f"trunk.{at}" for at in range(8))
    assert fused_calls(model) == {trunk: 1, ("feature", "colour.0", "colour.2"): 1}


def _lone(body, **options):
    return twins(Net(body, a=nn.Linear(8, 128), b=nn.Linear(8, 128)), **options)


def _apart(m, x):
    return m.a(x).tanh().cumsum(0) + m.b(x).cumsum(0)


def _changed_later(m, x):
    h = m.a(x)
    before = h.cumsum(0)
    h.relu_()
    return before + h


def _interleaved(m, x):
    first, second = m.a(x), x @ m.b.weight.T + m.b.bias
    return F.gelu(first).view(len(first), -1).cumsum(0), second.relu_().cumsum(0)


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(("body", "layers"), [(_apart, "ab"), (_changed_later, "a"), (_interleaved, "ab")])
def test_a_lone_layer_is_offered_long_calls_alone(body, layers):
    model, plain = _lone(body)
    agree(model, plain, torch.randn(LONG - 1, 8) / 64)
    assert not mlpfuse.activity(model).chains
    agree(model, plain, torch.randn(LONG, 8) / 64)
    assert fused_calls(model) == {(name,): 1 for name in layers}


@pytest.mark.usefixtures("_reference")
def test_a_lone_layer_takes_its_activation():
    model, _ = _lone(_apart)
    model(torch.randn(2, 8))
    graphs = [found.dispatcher.graph for found in state_of(model).built[0].found]
    assert [graph.chain.layers[0].activation.kind for graph in graphs] == ["tanh", "none"]


@pytest.mark.usefixtures("_reference")
def test_the_layers_of_a_declined_block_get_their_turn():
    def heads(m, x):
        h = m.a(x).tanh()
        return m.b(h).softmax(-1), m.c(h)

    model, plain = twins(Net(heads, a=nn.Linear(8, 128), b=nn.Linear(128, 4), c=nn.Linear(128, 4)))
    x = torch.randn(LONG, 8)
    with torch.no_grad():
        agree(model, plain, x)
    assert fused_calls(model) == {("a", "b", "c"): 1}
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b", "c"): 1, ("a",): 1, ("b",): 1, ("c",): 1}


@pytest.mark.usefixtures("_reference")
def test_no_method_is_rewritten_for_a_lone_layer_that_cannot_gain():
    x = torch.randn(LONG, 8)
    (on_cpu, _), (half, _), (rounded, _), (cast, _) = (_lone(_apart, force=bool(at)) for at in range(4))
    on_cpu(x), half.half()(x.half())
    with matmul_precision("tf32"):
        rounded(x)
    with torch.autocast("cpu"):
        cast(x), cast(x)
    assert [*map(rewritten, (on_cpu, half, rounded, cast))] == [[False]] * 4
    cast(x)
    with torch.autocast("cpu"):
        cast(x)
    assert fused_calls(cast) == {("a",): 1, ("b",): 1}


@pytest.mark.usefixtures("_reference")
def test_a_weight_that_is_an_input_makes_no_lone_layer():
    model, plain = twins(Net(lambda m, x, keys: F.linear(m.b(m.a(x).relu()).atan(), keys)))
    for count in (128, 129):
        agree(model, plain, torch.randn(3, 8), torch.randn(count, 8))
    assert rewritten(model) == [True] and fused_calls(model) == {("a", "b"): 2}


def test_wide_matrices_in_16_bits_get_their_method_back():
    for dtype, kept in ((torch.float32, True), (torch.bfloat16, False)):
        model = mlpfuse.optimize(mlp(512, 512, 2048).to(dtype))
        model(torch.randn(1, 512, dtype=dtype))
        assert ("forward" in vars(model)) is kept


@pytest.mark.parametrize("by_backend", [False, True])
def test_a_lone_layer_under_compile(device, monkeypatch, by_backend):
    monkeypatch.setattr(compiling, "LONE_ROWS", 8)
    monkeypatch.setattr(private, "inductor", lambda module, inputs, *_: aot_eager(module, inputs))
    torch.compiler.reset()
    ops.calls.clear()
    plain = Net(lambda m, x: m.a(x).tanh().cumsum(0), a=nn.Linear(8, 128)).to(device)
    model, options = copy.deepcopy(plain), {"force": True, "backends": ["triton"]}
    if by_backend:
        model = torch.compile(model, backend=dynamo.backend, options=options, dynamic=False)
    else:
        model = torch.compile(mlpfuse.optimize(model, **options), backend="aot_eager", dynamic=False)
    with torch.no_grad():
        for rows in (7, 8):
            x = torch.randn(rows, 8, device=device)
            torch.testing.assert_close(model(x), plain(x))
            assert ops.calls["triton"] == rows - 7
