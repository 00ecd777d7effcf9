import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mlpfuse import tcnn
from tests.chains import error
from tests.tcnn.test_networks import NETWORK, PADDED, calls, field, forced, step


def network(dtype=None):
    return forced(tcnn.Network(16, 3, NETWORK, dtype=dtype))


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("config", [one[0] for one in PADDED])
def test_it_gives_what_the_long_way_does(device, taken, config, dtype):
    model = forced(tcnn.NetworkWithInputEncoding(3, 2, config, NETWORK, dtype=dtype))
    x = torch.rand(20, 3, device=device)
    first, again = step(model, x), step(model, x)
    assert taken == [False, True] and calls(model) == 2
    assert all(a.dtype == b.dtype and error(a, b) < 1e-6 for a, b in zip(again, first, strict=True))


def test_it_reads_the_parameters_at_each_call(device, taken):
    model, x = network(), torch.rand(2, 10, 16, device=device)
    with torch.no_grad():
        before = [model(x), model(x)][1]
        model.params.data.mul_(2)
        assert torch.equal(model(x), forced(copy.deepcopy(model))(x)) and not torch.equal(model(x), before)
        model.params.data = model.params.data / 2
        assert torch.equal(model(x), before)
    assert taken == [False, True, True, False, True, True]


def test_the_gradient_is_that_at_the_values_of_the_forward(device, taken):
    model, x = network(), torch.rand(20, 16, device=device, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), [x, model.params])
    y = model(x).sum()
    with torch.no_grad():
        model.params.mul_(3)
    for create_graph in (False, True):
        found = torch.autograd.grad(y, [x, model.params], retain_graph=True, create_graph=create_graph)
        assert all(error(*pair) < 3e-3 for pair in zip(found, expected, strict=True))
    assert taken == [False, True]


@pytest.mark.parametrize("make", [field, lambda dtype=None: tcnn.Network(3, 2, NETWORK, dtype=dtype)])
@pytest.mark.parametrize("batched", [False, True])
def test_an_unforeseen_higher_or_batched_derivative(device, taken, make, batched):
    x = torch.rand(20, 3, device=device, requires_grad=True)

    def gradients(net):
        step(net, x)
        y = net(x).float()
        if batched:
            seeds = torch.arange(80.0, device=device).view(2, 20, 2).sin()
            return torch.autograd.grad(y, [x, net.params], seeds, is_grads_batched=True)
        first = torch.autograd.grad(y.sum(), [x, net.params], create_graph=True)
        loss = sum(one.square().mean() for one in (*first, y))
        return *first, *torch.autograd.grad(loss, [x, net.params])

    pairs = zip(gradients(forced(make())), gradients(make(torch.float64)), strict=True)
    assert all(error(*pair) < 5e-3 for pair in pairs) and taken[:2] == [False, True]


def test_other_kinds_of_call_do_not_take_it(device, taken):
    model, x = network(), torch.rand(20, 16, device=device)
    expected = step(model, x)
    others = [
        step(model, x, lambda x: checkpoint(model, x, use_reentrant=False)),
        step(model, x.T.contiguous().T),
    ]
    assert all(error(*pair) < 1e-6 for other in others for pair in zip(other, expected, strict=True))
    model.requires_grad_(False)
    for _ in range(2):
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).float().square().sum(), x)
        assert error(grad, expected[1]) < 1e-6
    assert taken == [False, False, True]


def test_a_move_frees_the_parameters_and_a_pickle_holds_them_once(device, taken):
    model, x = network(), torch.rand(20, 16, device=device)
    size = len(pickle.dumps(network()))
    for _ in range(2):
        step(model, x)
    assert len(pickle.dumps(model)) < size + 100 and taken == [False, True]
    storage = weakref.ref(model.params.untyped_storage())
    model.half(), gc.collect()
    assert storage() is None
