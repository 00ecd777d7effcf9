"""A child that changes its parent in the middle of a call, and patches to what a kernel would go round."""

import functools
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlpfuse
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, traces, twins

pytestmark = pytest.mark.usefixtures("reference")
X = torch.arange(24.0).view(3, 8).sin()
PARENTS = []


class Child(nn.Module):
    """It cannot be traced, since it counts."""

    def __init__(self):
        super().__init__()
        self.inner, self.calls, self.find, self.change = nn.Sequential(nn.Identity()), 0, None, None

    def forward(self, x):
        self.calls += 1
        if self.find is not None:
            self.change(self.find(), self.calls)
        return self.inner(x)


class GlobalChild(Child):
    def forward(self, x):
        self.calls += 1
        self.change(PARENTS[self.index], self.calls)
        return x


class Parent(nn.Module):
    power = 1

    def __init__(self, child=Child):
        super().__init__()
        self.child, self.first, self.k = child(), nn.Linear(8, 8), 1.0
        self.a, self.act, self.b, self.drop = nn.Linear(8, 8), nn.LeakyReLU(), nn.Linear(8, 8), nn.Dropout()
        self.tail = nn.ModuleList([nn.Tanh()])

    def finish(self, x):
        return x

    def forward(self, x):
        x = self.first(self.a(x).relu()) * self.k
        x = self.act(self.child(x))  # Python looks up `act` before it calls the child.
        x = self.drop(self.b(self.act(self.a(x)))) * self.k
        return self.finish(F.dropout(self.tail[0](x), 0.5, self.training)) ** self.power


CHANGES = {
    "a number": lambda m, n: setattr(m, "k", float(n)),
    "a layer": lambda m, n: setattr(m, "act", (nn.Tanh, nn.SiLU)[n % 2]()),
    "a layer's attribute": lambda m, n: setattr(m.act, "negative_slope", n / 7),
    "a layer's mode": lambda m, n: m.drop.train(n % 2 == 1),
    "the mode": lambda m, n: m.train(n % 2 == 1),
    "a bias": lambda m, n: setattr(m.b, "bias", nn.Parameter(torch.ones(8)) if n % 2 else None),
    "an entry": lambda m, n: m.tail.__setitem__(0, (nn.Tanh, nn.SiLU)[n % 2]()),
    "a hook": lambda m, n: m.b.register_forward_hook(lambda _, args, out: out * 2),
    "a method": lambda m, n: setattr(m, "finish", lambda x: x * n),
    "a class attribute": lambda m, n: setattr(type(m), "power", n),
}


def _by_attribute(find):
    def link(parent, change):
        parent.child.find, parent.child.change = find(parent), change

    return link


def _by_deep_hook(parent, change):
    parent.child.inner[0].register_forward_hook(lambda *_: change(parent, parent.child.calls) and None)


def _by_deep_child(parent, change):
    child = parent.child.inner[0] = Child()
    child.find, child.change = lambda: parent, change


def _by_deep_forward(parent, change):
    parent.child.inner[0].forward = lambda x: (change(parent, parent.child.calls), x)[1]


def _by_global(parent, change):
    parent.child = GlobalChild()
    parent.child.index, parent.child.change = len(PARENTS), change
    PARENTS.append(parent)


class _ByName(nn.Module):
    def forward(self, x):
        self.calls += 1
        getattr(self, self.method)()
        return x

    def meddle(self):
        self.change(PARENTS[self.index], self.calls)


def _by_named_method(parent, change):
    child = parent.child = _ByName()
    child.calls, child.method, child.index, child.change = 0, "meddle", len(PARENTS), change
    PARENTS.append(parent)


LINKS = {
    "a method found by name": _by_named_method,
    "closure": _by_attribute(lambda parent: lambda: parent),
    "weak reference": _by_attribute(weakref.ref),
    "weak proxy": _by_attribute(lambda parent: functools.partial(lambda it: it, weakref.proxy(parent))),
    "object": _by_attribute(
        lambda parent: functools.partial(getattr, types.SimpleNamespace(it=parent), "it")
    ),
    "deep hook": _by_deep_hook,
    "deep child": _by_deep_child,
    "deep forward": _by_deep_forward,
    "global": _by_global,
}


def own_twins():
    """Twins that share no class."""
    pair = []
    for _ in range(2):
        torch.manual_seed(0)
        pair.append(type("Own", (Parent,), {"power": 1})().eval())
    return mlpfuse.optimize(pair[0], force=True, backends=["triton"]), pair[1]


@pytest.mark.parametrize(
    ("link", "change"), [*(("closure", change) for change in CHANGES), *((link, "a layer") for link in LINKS)]
)
def test_a_child_may_change_its_parent(link, change):
    model, plain = own_twins()
    agree(model, plain, X)
    assert fused_calls(model) == {("a", "first"): 1, ("a", "b"): 1}
    for net in (model, plain):
        LINKS[link](net, CHANGES[change])
    for _ in range(3):
        agree(model, plain, X)
    assert fused_calls(model) == {("a", "first"): 4, ("a", "b"): 1} and traces(model) <= 5
    PARENTS.clear()


@pytest.mark.parametrize("place", ["outer variable", "global", "field", "class"])
def test_a_child_may_get_hold_of_its_parent_after_the_first_call(place):
    def make():
        outer = []

        class Finder(Child):
            shared = None

            def forward(self, x):
                self.calls += 1
                for parent in filter(None, [*outer, *PARENTS, self.context.parent, self.shared]):
                    parent.k = float(self.calls)
                return x

        torch.manual_seed(0)
        parent = Parent(Finder).eval()
        context = parent.child.context = types.SimpleNamespace(parent=None)
        return parent, {
            "outer variable": outer.append,
            "global": PARENTS.append,
            "field": functools.partial(setattr, context, "parent"),
            "class": functools.partial(setattr, Finder, "shared"),
        }[place]

    results = []
    for optimized in (False, True):
        model, hand_over = make()
        (mlpfuse.optimize(model, force=True) if optimized else model)(X)
        hand_over(model)
        results.append(model(X))
        PARENTS.clear()
    torch.testing.assert_close(*results)
    assert fused_calls(model) == {("a", "first"): 2, ("a", "b"): 1}


def test_a_child_may_replace_a_later_layer_of_a_sequential():
    def make():
        torch.manual_seed(0)
        net = nn.Sequential(*mlp(8, 8, 8), Child(), *mlp(8, 8, 8))
        net[3].find, net[3].change = lambda: net, lambda m, n: m.__setitem__(5, (nn.Tanh, nn.SiLU)[n % 2]())
        return net

    model, plain = mlpfuse.optimize(make(), force=True), make()
    for _ in range(3):
        agree(model, plain, X)
    assert fused_calls(model) == {("0", "2"): 3}
    assert "4 is called after code that is not traced" in reasons(model)


def test_a_child_may_change_a_list_that_its_parent_loops_over():
    def body(m, x):
        x = m.b(m.a(x).relu())
        for step in m.steps:
            x = step(x)
        return x

    def make():
        torch.manual_seed(0)
        child = Child()
        steps = [child, torch.sin]
        child.find, child.change = lambda: steps, lambda steps, n: steps.append(torch.cos)
        return Net(body, steps=steps)

    model, plain = mlpfuse.optimize(make(), force=True), make()
    for _ in range(2):
        agree(model, plain, X)


ACT = torch.sin


class _Rebinds(nn.Module):
    def forward(self, x):
        global ACT
        ACT = torch.cos
        return x


def test_a_child_may_rebind_a_global_function(monkeypatch):
    model, plain = twins(Net(lambda m, x: (y := m.child(m.b(m.a(x).relu())), ACT(y))[1], child=_Rebinds()))
    results = []
    for net in (model, plain):
        monkeypatch.setitem(globals(), "ACT", torch.sin)
        results.append(net(X))
    torch.testing.assert_close(*results)


def flipped(old):
    return lambda *args, **kwargs: old(*args, **kwargs).flip(-1)


def _between(act):
    return lambda: Net(lambda m, x: m.b(act(m.a(x))))


def _around(*parts):
    return lambda: nn.Sequential(nn.Linear(8, 8), *(part() for part in parts), nn.Linear(8, 8)).eval()


def _doubled_weights(old):
    return lambda module, name: 2 * old(module, name) if name == "weight" else old(module, name)


PATCHES = {
    "torch.relu": (_around(nn.ReLU), torch, "relu", flipped),
    "torch.relu_": (_around(lambda: nn.ReLU(inplace=True)), torch, "relu_", flipped),
    "another op": (_around(nn.ReLU), torch, "relu", lambda _: torch.sigmoid),
    "F.relu": (_around(nn.ReLU), F, "relu", flipped),
    "F.linear": (_around(nn.ReLU), F, "linear", flipped),
    "silu": (_around(nn.SiLU), torch._C._nn, "silu", flipped),
    "layer_norm": (_around(lambda: nn.LayerNorm(8), nn.ReLU), torch, "layer_norm", flipped),
    "batch_norm": (_around(lambda: nn.BatchNorm1d(8), nn.ReLU), F, "batch_norm", flipped),
    "dropout": (_around(nn.Dropout, nn.ReLU), torch._VF, "dropout", flipped),
    "a module's call": (_around(nn.ReLU), nn.ReLU, "_call_impl", flipped),
    "a module's attributes": (_around(nn.ReLU), nn.Module, "__getattr__", _doubled_weights),
    "a method": (_between(lambda h: h.relu()), torch.Tensor, "relu", flipped),
    "a method that F calls": (_between(F.sigmoid), torch.Tensor, "sigmoid", flipped),
    "an operator": (_between(lambda h: torch.sin(h * 3)), torch.Tensor, "__mul__", flipped),
    "a reflected one": (_between(lambda h: torch.sin(3 * h)), torch.Tensor, "__rmul__", flipped),
    "a child": (lambda: Net(lambda m, x: m.b(m.act(m.a(x))), act=nn.ReLU()), Net, "act", lambda _: torch.sin),
    "a parameter": (_around(nn.ReLU), nn.Linear, "bias", lambda _: None),
    "a property": (
        lambda: Net(lambda m, x: m.b(m.a(x)) * m.k, k=1),
        Net,
        "k",
        lambda _: property(lambda m: 2),
    ),
}


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_takes_effect_and_leaves_no_mark(name, called):
    make, owner, attribute, patch = PATCHES[name]
    model, plain = twins(make())
    before = (model if called else plain)(X)
    with mock.patch.object(owner, attribute, patch(getattr(owner, attribute, None)), create=True):
        torch.testing.assert_close(model(X), plain(X))
        assert not torch.allclose(plain(X), before)
    calls = sum(fused_calls(model).values())
    assert calls == called + (owner in (Net, nn.Linear, nn.Module)), "no kernel may go round a patch to torch"
    agree(model, plain, X)
    assert sum(fused_calls(model).values()) == calls + 1
