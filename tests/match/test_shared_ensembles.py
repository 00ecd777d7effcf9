"""Ensembles whose members share their layers and own their scales, on the generated kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mlpfuse
from mlpfuse import backends
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.cost.block_notation import block_text, parse_block
from mlpfuse.ir.workload import Layout, Workload
from tests.backends.test_cuda_graph import meets_the_contract, trained
from tests.blocks import needs_of, with_member_scales
from tests.capture.helpers import Net, agree, twins
from tests.chains import ON_GPU, needs_hopper
from tests.zoo import CASES

MEMBERS = 5


def fused(model):
    entries = mlpfuse.activity(model).chains
    return any(
        one.is_fused and one.calls.keys() - {"torch"} and "per-member scales" in one.extras for one in entries
    )


def between(middle, shape=(MEMBERS, 8)):
    tables = {name: nn.Parameter(torch.randn(shape)) for name in "rs"}
    return Net(lambda m, x: m.c(m.b(middle(m, m.a(x)).relu()).tanh()), **tables)


def _in_place(m, z):
    z *= m.r
    z += m.s
    return z


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("middle", "matched"),
    [
        (lambda m, z: z * m.r + m.s, True),
        (lambda m, z: m.s + m.r * z, True),
        (lambda m, z: torch.addcmul(m.s, z, m.r), True),
        (lambda m, z: m.s.addcmul(m.r, z), True),
        (_in_place, True),
        (lambda m, z: torch.addcmul(m.s, z, m.r, value=2), False),
        (lambda m, z: torch.addcmul(z, m.s, m.r), False),
        (lambda m, z: torch.add(z, m.s, alpha=2), False),
    ],
)
@pytest.mark.parametrize("shape", [(3, MEMBERS, 8), (MEMBERS, 8), (2, 1, MEMBERS, 8)])
def test_spellings(middle, matched, shape):
    model, plain = twins(between(middle))
    agree(model, plain, torch.randn(shape))
    assert fused(model) == matched


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("table", "shape"),
    [
        ((MEMBERS, 8), (MEMBERS, 1, 8)),
        ((MEMBERS, 8), (8,)),
        ((MEMBERS, 1), (2, MEMBERS, 8)),
        ((65, 8), (65, 8)),
    ],
)
def test_what_broadcasts_or_has_too_many_members_leaves_the_chain_after_it_fused(table, shape):
    model, plain = twins(between(lambda m, z: z * m.r, table))
    agree(model, plain, torch.randn(shape))
    assert [one.layers for one in mlpfuse.activity(model).chains if one.is_fused] == [("b", "c")]


@pytest.mark.usefixtures("reference")
def test_the_zoos_ensemble_is_one_block():
    model, plain = twins(CASES["shared_ensemble"].build())
    agree(model, plain, *CASES["shared_ensemble"].inputs(3))
    assert fused(model) and [len(one.layers) for one in mlpfuse.activity(model).chains if one.is_fused] == [3]


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(("mode", "members", "width"), [("fp32", 5, 70), ("bf16-autocast", 32, 272)])
@settings(max_examples=1 if ON_GPU else 2)
@given(data=st.data())
def test_the_kernels_meet_the_contract(device, mode, members, width, data):
    graph = with_member_scales(members, width)
    assert parse_block(block_text(graph)) == graph
    meets_the_contract(trained(graph, mode), device, Layout(needs_grad=data.draw(needs_of(graph))))


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
def test_members_keep_their_turns_from_piece_to_piece_and_in_a_second_derivative(device):
    model, plain = twins(between(lambda m, z: torch.addcmul(m.s, z, m.r)).to(device), backends=["cuda"])
    x, found = torch.randn(4001 if ON_GPU else 61, MEMBERS, 8, device=device, requires_grad=True), []
    for net in (model, plain):
        first = torch.autograd.grad(net(x).square().mean(), [x, net.r, net.s])
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        found.append([*first, *torch.autograd.grad(slope.square().mean(), [net.r, net.s])])
    assert fused(model) and all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(*found, strict=True))


@pytest.mark.usefixtures("reference")
def test_a_transposed_scale_shows_in_the_strides_of_the_result():
    net = Net(lambda m, x: m.r.T * m.b(m.a(x).relu()), r=nn.Parameter(torch.randn(8, MEMBERS)))
    (model, plain), x = twins(net), torch.randn(3, MEMBERS, 8)
    assert model(x).stride() == plain(x).stride() and not fused(model)


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_what_is_not_finite_stays_with_its_member(device, fault):
    model, plain = twins(between(lambda m, z: torch.addcmul(m.s, z, m.r)).to(device), backends=["cuda"])
    x, grad = torch.randn(2, 7, MEMBERS, 8, device=device)
    grad[3, 2, 1] = fault
    ours, theirs = (torch.cat(torch.autograd.grad(net(x), [net.r, net.s], grad), 1) for net in (model, plain))
    assert fused(model) and torch.equal(ours.isfinite(), theirs.isfinite()) and not ours.isfinite().all()
    torch.testing.assert_close(ours[[0, 1, 3, 4]], theirs[[0, 1, 3, 4]])


def test_the_gradients_of_scales_are_not_summed_in_fp16():
    graph, refusal = with_member_scales(5, 24), backends.get("cuda").refusal
    assert "lacks the range" in refusal(trained(graph, "fp16-autocast"), INTERPRETER)
    assert not refusal(trained(graph, "bf16-autocast"), INTERPRETER)
    assert not refusal(Workload.of(graph, "fp16-autocast"), INTERPRETER)
