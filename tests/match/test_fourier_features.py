"""Sines and cosines of a projection, beside their untouched twins."""

import copy
import math

import pytest
import torch
from torch import cat, cos, nn, sin

import mlpfuse
from tests.capture.helpers import Net, agree, mlp, reference_dispatchers, twins
from tests.chains import error
from tests.derivatives.conftest import backend  # noqa: F401 (the CUDA kernels, or their stand-in)
from tests.derivatives.stand_in import programs

ANGLES = 20
TURN = 2 * math.pi


def waves(angles, *others):
    return cat([*others, sin(angles), cos(angles)], -1)


SPELLINGS = {
    "scaled input": lambda m, x: waves((TURN * x) @ m.basis),
    "scaled angles": lambda m, x: waves(TURN * (x @ m.basis)),
    "scaled basis": lambda m, x: waves(x @ (TURN * m.basis.to(x.device))),
    "scaled twice": lambda m, x: cat([cos(TURN * (p := x @ m.basis)), sin(TURN * p)], dim=1),
    "projected twice": lambda m, x: cat([sin(x @ m.basis), cos(x @ m.basis)], -1),
    "hstack": lambda m, x: torch.hstack([sin(angles := TURN * (x @ m.basis)), cos(angles)]),
    "normalised": lambda m, x: waves(x @ m.basis) / math.sqrt(ANGLES),
    "scaled in place": lambda m, x: waves((x @ m.basis).mul_(TURN)),
    "divided": lambda m, x: waves(x @ m.basis / 0.3),
    "halved apart": lambda m, x: cat([0.5 * sin(p := x @ m.basis), 0.5 * cos(p)], -1),
    "learned": lambda m, x: waves(TURN * m.projection(x)),
    "with the input": lambda m, x: waves(x @ m.basis, x),
    "with a phase": lambda m, x: waves(x @ m.basis + m.projection.bias, x),
}


def field(name, scale=1.0):
    encode = SPELLINGS[name]
    model = Net(lambda m, x: m.net(encode(m, x)), projection=nn.Linear(3, ANGLES))
    model.register_buffer("basis", scale * torch.randn(3, ANGLES))
    model.net = mlp(encode(model, torch.zeros(1, 3)).shape[-1], 16, 4, act=nn.Tanh)
    return model


def ran(model):
    entries = mlpfuse.activity(model).chains
    return [(one.layers, one.extras) for one in entries if one.calls.keys() - {"torch"}]


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_features_are_part_of_the_block(name):
    with reference_dispatchers():
        model, plain = twins(field(name))
        agree(model, plain, torch.randn(5, 3, requires_grad=True))
    assert ran(model) == [(("net.0", "net.2"), ("concat",))]


@pytest.mark.parametrize("scale", [1, 1000])
def test_large_angles_are_as_accurate_as_pytorchs(device, scale):
    model, plain = twins(field("scaled angles", scale).to(device), backends=["triton"])
    x = torch.rand(40, 3, device=device)

    def results(net, x):
        y = net(x := x.clone().requires_grad_())
        return [y, *torch.autograd.grad(y.square().sum(), [x, *net.net.parameters()])]

    exact = results(copy.deepcopy(plain).double(), x.double())
    for ours, theirs, true in zip(results(model, x), results(plain, x), exact, strict=True):
        assert error(ours, true) <= 1.05 * error(theirs, true) + 1e-6
    assert ran(model) == [(("net.0", "net.2"), ("concat",))]


def test_a_siren_with_a_skip_stays_one_block():
    siren = Net(lambda m, x: m.net(cat([sin(30 * m.b(sin(30 * m.a(x)))), x], -1)), net=mlp(16, 8, 2))
    with reference_dispatchers():
        model, plain = twins(siren)
        agree(model, plain, torch.rand(5, 8))
    assert ran(model) == [(("a", "b", "net.0", "net.2"), ("concat",))]


def test_a_laplacian(device):
    model, plain = twins(field("learned").to(device), backends=["cuda"])
    x = torch.rand(8, 3, device=device, requires_grad=True)

    def step(net):
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad(bend.square().sum(), [net.projection.weight, net.net[0].weight])

    for _ in range(3):
        with programs() as seen:
            pairs = zip(step(model), step(plain), strict=True)
        assert all(error(ours, theirs) < 1e-4 for ours, theirs in pairs)
    assert seen and all(seen) and ran(model) == [(("net.0", "net.2"), ("concat",))]


def test_the_report_says_why_the_projection_is_left():
    report = mlpfuse.explain(field("learned"), (torch.rand(5, 3),), gpu="h100", force=True)
    (entry,) = (one for one in report.chains if "projection" in one.layers)
    assert entry.backend == "torch" and "angles of Fourier features" in entry.reason
