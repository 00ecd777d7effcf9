"""Like networks on one input, run as one ensemble, beside their untouched twins."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse.runtime import siblings
from tests.capture.helpers import Net, agree, mlp, twins
from tests.chains import needs_hopper

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

MEMBERS = 4


def stacked(m, x):
    return torch.stack([net(x) for net in m.nets])


@pytest.fixture
def ensemble(device):
    def make(body=stacked, member=lambda: mlp(8, 16, 2, act=nn.Tanh), count=MEMBERS):
        net = Net(body, nets=nn.ModuleList(member() for _ in range(count)))
        return twins(net.to(device), backends=["cuda"])

    return make


@pytest.fixture
def x(device):
    return torch.randn(5, 8, device=device, requires_grad=True)


def ran(model):
    entries = mlpfuse.activity(model).chains
    return sum(one.calls.get("cuda", 0) for one in entries if any("ensemble" in word for word in one.extras))


@pytest.mark.parametrize(
    "body",
    [
        stacked,
        lambda m, x: torch.stack([net(x) for net in m.nets][::-1], -1).amin(-1),
        lambda m, x: torch.cat([x, *(net(x) for net in m.nets)], 1),
        lambda m, x: torch.stack([net(x).view(x.size(0), 1, -1) for net in m.nets]),
    ],
)
def test_networks_whose_results_are_joined_run_as_one(ensemble, x, body):
    model, plain = ensemble(body)
    agree(model, plain, x)
    torch.testing.assert_close(*(torch.autograd.grad(net(x).square().sum(), x) for net in (model, plain)))
    assert ran(model) == 2 and model(x).stride() == plain(x).stride()
    (entry,) = mlpfuse.explain(model, (x,), force=True, backends=["cuda"]).chains
    assert entry.is_fused and len(entry.layers) == 2 * MEMBERS and entry.widths == (8, 16, 2)


def _one_is_used_again(m, x):
    results = [net(x) for net in m.nets]
    return torch.stack(results), results[0]


def _changed_between(m, x):
    x = x.detach().clone()
    return torch.stack([net(x.mul_(1.5) if at == 2 else x).clone() for at, net in enumerate(m.nets)]).detach()


@pytest.mark.parametrize(
    "options",
    [
        {"body": _one_is_used_again},
        {"body": _changed_between},
        {"body": lambda m, x: [net(x) for net in m.nets]},
        {"body": lambda m, x: torch.stack([net(x + at) for at, net in enumerate(m.nets)])},
        {"body": lambda m, x: checkpoint(stacked, m, x, use_reentrant=False)},
        {"body": lambda m, x: m.a(torch.cat([net(x) for net in m.nets], -1))},
        {"count": MEMBERS - 1},
    ],
)
def test_other_networks_run_one_by_one(ensemble, x, options):
    model, plain = ensemble(**options)
    agree(model, plain, x)
    assert not ran(model) and all(one.calls.get("cuda") for one in mlpfuse.activity(model).chains)


def test_so_do_large_batches_and_unlike_members(ensemble, x, monkeypatch):
    model, plain = ensemble()
    with monkeypatch.context() as patch:
        patch.setattr(siblings, "MOST_ROWS", 4)
        agree(model, plain, x)
    for net in (model, plain):
        net.nets[1][0].bias.requires_grad_(False)
    agree(model, plain, x)
    assert not ran(model)


@pytest.mark.parametrize(
    ("changed", "raises"), [("2.2.weight", True), ("2.2.bias", False), ("3.0.weight", True), ("", True)]
)
def test_a_change_before_the_backward_raises_where_pytorch_does(ensemble, x, changed, raises):
    pair, found = ensemble(), []
    for net in pair:
        y = net(given := x.clone())
        (net.nets.get_parameter(changed) if changed else given).detach().add_(1)
        with pytest.raises(RuntimeError, match="inplace") if raises else torch.enable_grad():
            found.append(torch.autograd.grad(y.sin().sum(), [x, *net.nets.parameters()]))
    assert ran(pair[0]) == 1
    if not raises:
        torch.testing.assert_close(*found)


def test_a_second_derivative(ensemble, x):
    pair, found = ensemble(), []
    for net in pair:
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [one[0].weight for one in net.nets]))
    torch.testing.assert_close(*found)
    assert ran(pair[0]) == 1
