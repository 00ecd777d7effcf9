"""The maximum or the mean over points, after BatchNorm in training: emulated without a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlpfuse
from mlpfuse.autotune.steps import Harness
from mlpfuse.cost.block_notation import block_text, parse_block
from mlpfuse.ir.workload import Workload
from tests.backends.test_cuda_graph import meets_the_contract, prepare, trained
from tests.blocks import points
from tests.capture.helpers import Net, agree, twins
from tests.chains import ON_GPU, assert_within_contract, needs_hopper
from tests.hazards.twins import cotangent

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]


def network(pool, rank, last=nn.ReLU):
    convolution, norm = (nn.Conv1d, nn.BatchNorm1d) if rank == 3 else (nn.Conv2d, nn.BatchNorm2d)
    layers = [(convolution(a, b, 1, bias=False), norm(b), last()) for a, b in ((3, 20), (20, 6))]
    net = nn.Sequential(*layers[0], *layers[1])
    return Net(
        lambda m, x: pool(m, m.net(x)), net=net, most=nn.AdaptiveMaxPool1d(1), mean=nn.AdaptiveAvgPool1d(1)
    )


def ran(model):
    """For each block with BatchNorm that was fused, whether it holds the pool."""
    fused = (one for one in mlpfuse.activity(model).chains if one.is_fused)
    return ["pooling" in one.extras for one in fused if "BatchNorm in training" in one.extras]


def _unpacked(m, y):
    values, _ = y.max(dim=-1)
    return values


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("pool", "rank", "matched"),
    [
        (lambda m, y: torch.max(y, 2, keepdim=True)[0].view(-1, 6), 3, True),
        (lambda m, y: y.max(2).values, 4, True),
        (_unpacked, 4, True),
        (lambda m, y: y.amax(dim=(-2,)), 4, True),
        (lambda m, y: torch.mean(y, 3, True), 4, True),
        (lambda m, y: m.most(y), 3, True),
        (lambda m, y: m.mean(y).flatten(1), 3, True),
        (lambda m, y: F.adaptive_avg_pool1d(y, 2), 3, False),
        (lambda m, y: torch.adaptive_max_pool1d(y, 1)[0], 3, False),
        (lambda m, y: F.adaptive_max_pool1d(y, 1, return_indices=True)[0], 3, False),
        (lambda m, y: y.max(2), 3, False),
        (lambda m, y: (pair := y.max(2))[0] * pair[1], 3, False),
        (lambda m, y: y.max(2)[1], 3, False),
        (lambda m, y: y.max(), 3, False),
        (lambda m, y: torch.max(y, y.flip(2)), 3, False),
        (lambda m, y: y.mean(1), 3, False),
        (lambda m, y: y.mean((2, 3)), 4, False),
        (lambda m, y: y.mean(2, dtype=torch.float64), 3, False),
        (lambda m, y: (y.amax(2), y), 3, False),
        (lambda m, y: torch.cat([y.amax(2), y.mean(2)], 1), 3, False),
    ],
)
def test_spellings(pool, rank, matched):
    model, plain = twins(network(pool, rank))
    agree(model, plain, torch.randn(4, 3, 7, 5).flatten(rank - 1))
    assert ran(model) == [matched]


@pytest.mark.usefixtures("reference")
def test_channels_last_keeps_the_block_without_the_pool():
    model, plain = twins(network(lambda m, y: y.amax(2), 4))
    agree(model, plain, torch.randn(4, 3, 7, 5).contiguous(memory_format=torch.channels_last))
    assert ran(model) == [False]


def test_a_permuted_input_as_in_pointnet_plus_plus(device):
    model, plain = twins(network(lambda m, y: y.max(2)[0], 4).to(device), backends=["cuda"])
    agree(model, plain, x := torch.randn(2, 5, 4, 3, device=device).permute(0, 3, 2, 1))
    assert model(x).stride() == plain(x).stride() and ran(model) == [True]


def step(net, x, order=1):
    y = net(x := x.to(net.net[0].weight.dtype).detach().requires_grad_())
    wanted = [x, *net.net.parameters()]
    grads = torch.autograd.grad(y, wanted, cotangent(y), create_graph=order > 1)
    assert y.is_contiguous()
    return y, *(grads if order == 1 else torch.autograd.grad(grads[0].square().sum(), wanted[1]))


@pytest.mark.parametrize(
    ("pool", "order"),
    [
        (lambda m, y: y.max(2)[0], 1),
        (lambda m, y: y.max(3, keepdim=True)[0], 2),
        (lambda m, y: y.amax(2, keepdim=True), 1),
        (lambda m, y: y.mean(3), 1),
    ],
)
def test_repeated_points_take_the_gradient_as_in_pytorch(device, pool, order):
    model, plain = twins(network(pool, 4).to(device), backends=["cuda"])
    x = torch.randn(2, 3, 4, 3, device=device).repeat(1, 1, 2, 3)
    for found in zip(
        *(step(net, x, order) for net in (model, plain, copy.deepcopy(plain).double())), strict=True
    ):
        assert_within_contract(*found)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x))
    assert ran(model) == [True]


@pytest.mark.usefixtures("reference")
def test_a_saturated_sigmoid_before_the_maximum_has_pytorchs_derivative():
    net = network(lambda m, y: y.amax(2), 3, nn.Sigmoid)
    net.net[4].bias.data += 30
    model, _ = twins(net)
    F.binary_cross_entropy(y := model(torch.randn(4, 3, 9)), torch.zeros_like(y)).backward()
    assert ran(model) == [True] and not model.net[4].bias.grad.any()


def test_amax_keeps_its_result_as_in_pytorch(device):
    for net in twins(network(lambda m, y: y.amax(2), 3).to(device), backends=["cuda"]):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            net(torch.randn(2, 3, 9, device=device)).add_(1).sum().backward()


@pytest.mark.parametrize("mode", ["fp32", "fp16-autocast", "bf16"] if ON_GPU else ["bf16-autocast"])
@pytest.mark.parametrize("pool", [("max",), ("mean", "keepdim")])
def test_it_meets_the_contract_and_can_be_timed_and_stored(device, mode, pool):
    workload = trained(points([3, 20, 70], *pool), mode)
    meets_the_contract(workload, device, rows=60_000 if ON_GPU else 60)
    harness = Harness(workload, device)
    with harness.active():
        ours, theirs = (harness.step(harness.whole(one), 16)() for one in (prepare(workload, device), None))
    assert [one.shape for one in ours] == [one.shape for one in theirs]
    assert Workload.of(parse_block(block_text(workload.graph)), mode, training=True) == workload
