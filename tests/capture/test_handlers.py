"""Code that rewords errors, modules with their own ``__call__``, and named tuples."""

from collections import namedtuple
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.helpers import Net, agree, fused_calls, reasons, twins

pytestmark = pytest.mark.usefixtures("reference")


def reworded(layer, x):
    try:
        return layer(x)
    except RuntimeError as error:
        if x.shape[-1] != 8:
            raise LookupError("the width is wrong") from error
        raise


def swallowed(layer, x):
    try:
        return layer(x)
    except RuntimeError:
        if x.shape[-1] == 8:
            raise
    return x


def test_a_handler_that_always_raises_is_traced_and_still_has_its_say():
    model, plain = twins(Net(lambda m, x: reworded(m.b, reworded(m.a, x).relu_())))
    agree(model, plain, torch.randn(3, 8))
    with pytest.raises(LookupError, match="the width is wrong"):
        model(torch.randn(3, 5))
    assert fused_calls(model) == {("a", "b"): 1}


def _asks_for_a_third_size(m, x):
    try:
        x.size(2)
    except IndexError as error:
        raise LookupError("the width is wrong") from error
    return m.b(m.a(x).relu())


@pytest.mark.parametrize(
    "body", [_asks_for_a_third_size, lambda m, x: reworded(m.b, reworded(m.a, x).relu())]
)
def test_a_handler_has_its_say_in_a_checkpoint_and_for_a_mere_read(body):
    model, _ = twins(Net(body))
    with pytest.raises(LookupError, match="the width is wrong"):
        checkpoint(model, torch.randn(3, 5), use_reentrant=False)


def test_a_handler_that_may_return_is_not_traced():
    model, plain = twins(Net(lambda m, x: swallowed(m.b, swallowed(m.a, x).relu())))
    for width in (8, 5):
        agree(model, plain, torch.randn(3, width))
    assert not fused_calls(model)


@pytest.mark.parametrize(
    "change", [lambda m, x: x.mul_(2), lambda m, x: x.view(-1).mul_(2).view_as(x), lambda m, x: m.norm(x)]
)
def test_nothing_that_shows_is_done_twice_for_an_error(change):
    net = Net(lambda m, x: reworded(m.b, reworded(m.a, change(m, x)).relu()), norm=nn.BatchNorm1d(5))
    found = []
    for model in twins(net):
        with pytest.raises(LookupError):
            model(x := torch.ones(3, 5))
        found.append((x, model.state_dict()))
    torch.testing.assert_close(*found)


def test_a_checkpoint_may_end_its_recomputation_inside_a_handlers_reach():
    model, plain = twins(Net(lambda m, x: reworded(torch.sin, m.b(m.a(x).relu())) + 1))
    x = torch.randn(3, 8, requires_grad=True)
    found = [torch.autograd.grad(checkpoint(net, x, use_reentrant=False).sum(), x) for net in (model, plain)]
    torch.testing.assert_close(*found)
    assert fused_calls(model) == {("a", "b"): 2}


class Doubling(nn.Tanh):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_the_own_call_of_a_module_without_weights_is_traced_until_it_is_hooked():
    model, plain = twins(Net(lambda m, x: m.b(m.act(m.a(x))), act=Doubling()))
    agree(model, plain, torch.randn(3, 8))
    for net in (model, plain):
        net.act.register_forward_hook(lambda module, args, y: y + 1)
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b"): 1} and "__call__" in reasons(model)


class Pair(NamedTuple):
    hidden: torch.Tensor
    scale: float = 2.0


class Scaled(NamedTuple):
    hidden: torch.Tensor

    def result(self):
        return self.hidden * SCALES[0]


SCALES = [2.0]


def test_a_named_tuple_may_carry_a_value_between_layers_and_be_returned():
    def body(m, x):
        pair = Pair(m.a(x).relu(), 2.0)
        return pair._replace(hidden=m.b(pair.hidden))

    model, plain = twins(Net(body))
    agree(model, plain, x := torch.randn(3, 8))
    assert type(model(x)) is Pair and model(x).scale == 2 and fused_calls(model) == {("a", "b"): 3}


Defaulted = namedtuple("Defaulted", "hidden scales")
Defaulted.__new__.__defaults__ = (SCALES,)


@pytest.mark.parametrize("scale", [lambda h: Scaled(h).result(), lambda h: h * Defaulted(h).scales[0]])
def test_the_methods_and_defaults_of_a_named_tuple_see_what_changes(scale):
    model, plain = twins(Net(lambda m, x: scale(m.b(m.a(x).relu()))))
    for SCALES[0] in (2.0, 3.0):
        agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b"): 2}
