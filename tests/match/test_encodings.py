"""Encodings by sines and cosines, beside their untouched twins."""

import math
from functools import reduce

import pytest
import torch
from torch import cat, cos, nn, sin
from torch._dynamo.backends.debugging import aot_eager

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.capture import private
from mlpfuse.cli.bench.workloads import Radiance, Surface, octaves
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, mlp, twins
from tests.derivatives.conftest import backend  # noqa: F401 (the CUDA kernels, or their stand-in)
from tests.derivatives.stand_in import programs

TRUNK, COLOUR = tuple(f"trunk.{at}" for at in range(8)), ("feature", "colour.0", "colour.2")


def ran(model):
    """The layers of each chain or block that ran fused, and whether it held an encoding."""
    entries = mlpfuse.activity(model).chains
    return {one.layers: "encoding" in one.extras for one in entries if one.calls.keys() - {"torch"}}


def offered(model):
    return [(one.layers, one.extras) for one in mlpfuse.activity(model).chains]


def field(encode, width):
    return Net(lambda m, x: m.net(encode(x)), net=mlp(width, 16, 4, act=nn.Tanh))


def shared(x):
    return cat([wave(z) for z in [x * 2**k for k in range(3)] for wave in (sin, cos)], dim=-1)


def doubling(x):
    pieces = [x]
    for _ in range(3):
        pieces += [x.cos(), x.sin()]
        x = x * 2
    return cat(pieces, -1)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "encode",
    [
        lambda x: octaves(x, 4),
        shared,
        doubling,
        lambda x: reduce(lambda code, k: torch.hstack((code, sin(x * 2**k), cos(x * 2**k))), range(3), x),
        lambda x: cat([wave(math.pi * x * 2**k) for k in range(3) for wave in (sin, cos)] + [x], -1),
        lambda x: torch.concat((cos(-0.3 * x), x, torch.mul(x, 7).sin(), sin(x / 4)), 1),
        lambda x: cat([sin(x), sin(x)], -1),
        lambda x: octaves(x.tanh() * 3, 2),
    ],
)
def test_spellings_give_pytorchs_own_bits(encode):
    x = 100 * torch.randn(5, 3)
    model, plain = twins(field(encode, encode(x).shape[-1]))
    agree(model, plain, x.requires_grad_())
    assert torch.equal(model(x), plain(x))
    assert ran(model) == {("net.0", "net.2"): True}


def _changed_meanwhile(x):
    code = octaves(x, 1)
    x.mul_(2)
    return code


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("encode", "features"),
    [
        (lambda x: cat([x, sin(x)], -1), 3),
        (lambda x: cat([x, cos(x * 0.3 * 7), cos(x)], -1), 3),
        (lambda x: cat([x, cos(x / 3), cos(x)], -1), 3),
        (lambda x: cat([x * 2, cos(x), cos(x * 4)], -1), 3),
        (lambda x: cat([cos(x + 1), cos(x)], -1), 3),
        (lambda x: cat([cos(x * torch.full((3,), 2.0)), cos(x)], -1), 3),
        (lambda x: cat([(x * 2).cos_(), cos(x)], -1), 3),
        (lambda x: cat([cos(x * 2), cos(x)], 0), 3),
        (lambda x: octaves(x, 1), 17),
        (_changed_meanwhile, 3),
    ],
)
def test_what_is_no_encoding_is_left_to_pytorch(encode, features):
    x = torch.randn(5, features)
    model, plain = twins(field(encode, encode(x.clone()).shape[-1]))
    agree(model, plain, x)
    assert ran(model) == {("net.0", "net.2"): False}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("leaked", range(3))
def test_nothing_in_an_encoding_has_another_user(leaked):
    def body(m, x):
        values = [z := x * 2, wave := cos(z), code := cat([x, wave, sin(z)], -1)]
        return m.net(code), values[leaked]

    model, plain = twins(Net(body, net=mlp(9, 16, 4)))
    agree(model, plain, torch.randn(5, 3))
    assert ran(model) == {("net.0", "net.2"): False}


@pytest.mark.usefixtures("reference")
def test_a_frequency_that_changes_is_followed():
    model, plain = twins(Net(lambda m, x: m.net(cat([sin(m.w * x), cos(m.w * x)], -1)), net=mlp(6, 8, 4)))
    for model.w in (2.0, 3.0):
        plain.w = model.w
        agree(model, plain, torch.randn(5, 3))
    assert ran(model) == {("net.0", "net.2"): True}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("join", "width"),
    [
        (lambda x, y: [octaves(x, 10), octaves(y, 4)], 63 + 18),
        (lambda x, y: [y, octaves(x, 10)], 2 + 63),
        (lambda x, y: [x, shared(x), y], 3 + 18 + 2),
        (lambda x, y: [shared(x), x], 18 + 3),
    ],
)
def test_encodings_are_pieces_of_a_concatenation(join, width):
    model, plain = twins(Net(lambda m, x, y: m.net(cat(join(x, y), -1)), net=mlp(width, 16, 4)))
    agree(model, plain, torch.randn(5, 3), torch.randn(5, 2))
    assert ran(model) == {("net.0", "net.2"): True}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("training", [False, True])
def test_radiance_takes_points_and_views(training):
    model, plain = twins(Radiance())
    with torch.set_grad_enabled(training):
        agree(model, plain, torch.rand(5, 3), torch.rand(5, 3))
    assert ran(model) == dict.fromkeys([TRUNK, COLOUR] if training else [(*TRUNK, "density", *COLOUR)], True)


@pytest.mark.usefixtures("reference")
def test_without_a_kernel_for_it_the_same_blocks_are_offered_as_on_encoded_inputs(monkeypatch):
    model, plain = twins(Radiance(), backends=["triton"])
    agree(model, plain, torch.rand(5, 3), torch.rand(5, 3))
    monkeypatch.setattr("mlpfuse.cli.bench.workloads.octaves", lambda x, count: x)
    mlpfuse.optimize(plain, force=True, backends=["triton"])(torch.rand(5, 63), torch.rand(5, 27))
    assert offered(model) == offered(plain) and ran(model) == {TRUNK: False, COLOUR: False}


@pytest.mark.parametrize(("w", "fused"), [(4.0, True), (3.0, False)])
def test_in_16_bits_only_exact_products_are_fused(device, w, fused):
    net = field(lambda x: cat([sin(w * x), cos(w * x)], -1), 6).to(device, torch.float16)
    model, plain = twins(net, backends=["cuda"])
    x = torch.randn(5, 3).to(device, torch.float16)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=4e-3)
    assert ran(model) == {("net.0", "net.2"): fused}


@pytest.mark.parametrize(("encode", "raises"), [(shared, False), (doubling, True)])
def test_an_input_that_changes_before_the_backward(device, encode, raises):
    model, plain = twins(field(encode, 18 + 3 * raises).to(device), backends=["cuda"])
    leaf = torch.randn(5, 3, device=device, requires_grad=True)

    def gradients(net):
        y = net(x := leaf.clone())
        x.mul_(2)
        return torch.autograd.grad(y.sum(), [leaf, *net.net.parameters()])

    for net in (model, plain) if raises else ():
        with pytest.raises(RuntimeError, match="inplace"):
            gradients(net)
    if not raises:
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)
    assert ran(model) == {("net.0", "net.2"): True}


def test_a_surface_has_its_higher_derivatives_in_one_block(device):
    model, plain = twins(Surface().to(device), backends=["cuda"])
    x = torch.rand(8, 3, device=device, requires_grad=True)

    def step(net):
        distance = net(x)
        (slope,) = torch.autograd.grad(distance.sum(), x, create_graph=True)
        return torch.autograd.grad(distance.sum() + slope.square().sum(), [x, *net.parameters()])

    for _ in range(3):
        with programs() as seen:
            pairs = zip(step(model), step(plain), strict=True)
        assert all((ours - theirs).norm() <= 1e-4 * theirs.norm() for ours, theirs in pairs)
    assert seen and all(seen)
    assert ran(model) == {tuple(f"layers.{at}" for at in range(0, 10, 2)): True}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_gate_takes_its_encoding(device, dynamic, monkeypatch):
    def body(m, x):
        code = cat([wave(m.w * x * 2**k) for k in range(2) for wave in (sin, cos)], -1)
        return m.c(m.a(code).relu() * m.b(code))

    torch.compiler.reset()
    monkeypatch.setattr(ops, "_segments", {})
    monkeypatch.setattr(private, "inductor", lambda module, inputs, *_: aot_eager(module, inputs))
    plain, x = Net(body, w=math.pi).to(device), torch.randn(5, 2, device=device)
    options = {"force": True, "backends": ["cuda"]}
    model = torch.compile(plain, backend=dynamo.backend, options=options, dynamic=dynamic)
    for plain.w in (math.pi, 3.0)[: 1 + dynamic]:
        with torch.no_grad():
            torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-5)
    assert ops._segments and all(one.workload.graph.where("encode") for one in ops._segments.values())
