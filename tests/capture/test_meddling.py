"""Code that changes a model in the middle of a call, or changes its classes between calls."""

import dis
import functools
import gc
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import mlpfuse
from mlpfuse.capture import bytecode
from mlpfuse.capture.install import state_of
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, traces

pytestmark = pytest.mark.usefixtures("reference")


def _chain(m, x):
    return m.b(m.a(x).relu())


def _compare(make, change=None):
    """Twins that are built apart, so that they share no closure or class. Gives the optimized one."""
    pair = []
    for _ in range(2):
        torch.manual_seed(0)
        pair.append(make())
    model, plain = mlpfuse.optimize(pair[0], force=True), pair[1]
    for call in range(4):
        if call == 2 and change:
            change(model), change(plain)
        agree(model, plain, torch.arange(24.0).view(3, 8).add(call).sin())
    return model


MEDDLING = {
    "slope": lambda m: setattr(m.act, "negative_slope", m.act.negative_slope + 0.1),
    "mode": lambda m: m.drop.train(not m.drop.training),
    "hook": lambda m: m.a.register_forward_hook(lambda _, args, out: out * 2),
    "layer": lambda m: setattr(m, "act", nn.Tanh()),
    "function": lambda m: setattr(m, "last", torch.cos if m.last is torch.sin else torch.sin),
}


@pytest.mark.parametrize("name", MEDDLING)
@pytest.mark.parametrize("pruned", [False, True])
def test_a_hook_may_change_what_runs_after_it(name, pruned):
    def make():
        net = Net(
            lambda m, x: (y := m.c(x), m.last(m.b(m.drop(m.act(m.a(y))))))[1],
            act=nn.LeakyReLU(0.1),
            drop=nn.Dropout().eval(),
            last=torch.sin,
        )
        if pruned:
            prune.identity(net.c, "weight")
        return net

    def add_hook(net):
        net.c.register_forward_hook(lambda *_: MEDDLING[name](net) and None)

    assert fused_calls(_compare(make, add_hook))


def test_chains_before_a_hook_and_in_later_modules_stay_fused():
    def make():
        net = nn.Sequential(*mlp(8, 8, 8), nn.Tanh(), *mlp(8, 8, 8), mlp(8, 8, 8))
        net[3].register_forward_hook(lambda *_: None)
        return net

    model = _compare(make)
    assert fused_calls(model) == {("0", "2"): 4, ("7.0", "7.2"): 4}
    assert "3 has a hook" in reasons(model)


def test_a_hook_may_rebind_a_variable_of_the_closure():
    def make():
        feature = torch.zeros(8)

        def keep(_, args, out):
            nonlocal feature
            feature = out

        net = Net(lambda m, x: _chain(m, x) + m.c(x) * feature)
        net.c.register_forward_hook(keep)
        return net

    _compare(make)


class _Turns(nn.Module):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        if hasattr(self, "keywords"):
            self.keywords["negative_slope"] += 0.1
        return x


@pytest.mark.parametrize("reaches", [False, True])
def test_a_partials_keywords_are_trusted_unless_an_untraced_call_holds_them(reaches):
    def make():
        act = functools.partial(nn.functional.leaky_relu, negative_slope=0.1)
        net = Net(
            lambda m, x: m.b(m.inner(m.a(m.first(x)))), first=_Turns(), inner=Net(lambda m, x: m.act(x))
        )
        net.inner.act = act
        if reaches:
            net.first.keywords = act.keywords
        return net

    model = _compare(make, lambda net: net.inner.act.keywords.update(negative_slope=0.5))
    assert fused_calls(model) == ({} if reaches else {("a", "b"): 4})


class _Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", None)
        self.flip, self.stats = torch.ones(8), types.SimpleNamespace(x=torch.ones(8))

    def forward(self, x):
        self.cache, self.stats = x.detach() * 2, types.SimpleNamespace(x=x)
        self.flip = torch.ones(8) if self.flip is None else None


def _reads_a_buffer_that_was_none(m, x):
    m.child(x)
    return _chain(m, x if m.child.cache is None else m.child.cache)


def _doubles_unless(y, given):
    return y * 2 if given is None else y


def _tests_a_tensor_that_became_none(m, x):
    m.child(x)
    return _doubles_unless(_chain(m, x), m.child.flip)


def _keeps_an_object_that_is_replaced(m, x):
    before = m.child.stats
    m.child(x)
    return _chain(m, x), types.SimpleNamespace(held=before).held.x


def _silence(m, x):
    if x.abs().sum() > 0:
        m.drop.eval()


def _switches_mode_in_a_helper(m, x):
    _silence(m, x)
    return m.drop(_chain(m, x))


@pytest.mark.parametrize(
    "body",
    [
        _reads_a_buffer_that_was_none,
        _tests_a_tensor_that_became_none,
        _keeps_an_object_that_is_replaced,
        _switches_mode_in_a_helper,
    ],
)
def test_what_an_untraced_call_changes_is_seen(body):
    _compare(lambda: Net(body, child=_Stateful(), drop=nn.Dropout()))


@pytest.mark.parametrize("from_the_start", [False, True])
def test_parameters_gives_a_tied_weight_once(from_the_start):
    def tie(net):
        net.c.weight = net.a.weight

    def make():
        net = Net(lambda m, x: _chain(m, x) + sum(p.sum() for p in m.parameters()))
        if from_the_start:
            tie(net)
        return net

    assert bool(fused_calls(_compare(make, tie))) != from_the_start


def test_a_transpose_taken_without_grad_gets_no_gradient():
    def body(m, x):
        with torch.no_grad():
            weight = m.a.weight.t()
        return m.b((x @ weight).relu())

    assert fused_calls(_compare(lambda: Net(body)))


class _Config:
    def factor(self):
        return 1

    @property
    def optional(self):
        return self.hidden


def _patchable():
    class Layer(nn.Linear):
        pass

    def scaled(x, by=1):
        return x * by

    class Model(Net):
        gain = 1

        def forward(self, x, power=1):
            y = self.scaled(_chain(self, x)) * type(self).gain * self.config.factor()
            return (y * getattr(self.config, "optional", 1)) ** power

    return Model(None, a=Layer(8, 8), config=_Config(), scaled=scaled, classes=[Model])


def _wrap_forward(m):
    old = m.classes[0].forward
    m.classes[0].forward = lambda self, *args: old(self, *args) + len(args[0])


PATCHES = {
    "a method of an object": lambda m: setattr(m.config, "factor", lambda: 2),
    "what a property lacked": lambda m: setattr(m.config, "hidden", 2),
    "a class attribute": lambda m: setattr(type(m), "gain", 2),
    "a default": lambda m: setattr(m.scaled, "__defaults__", (2,)),
    "__call__": lambda m: setattr(type(m.a), "__call__", lambda self, x: x),
    "forward": lambda m: setattr(m.classes[0], "forward", lambda self, x, power=3: _chain(self, x) ** power),
    "a wrapper": _wrap_forward,
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_seen(name):
    assert fused_calls(_compare(_patchable, PATCHES[name]))


def test_optimize_takes_up_a_replaced_method():
    model = _compare(_patchable)
    model.classes[0].forward = lambda self, x, shift: _chain(self, x) + shift
    x = torch.randn(3, 8)
    torch.testing.assert_close(mlpfuse.optimize(model, force=True)(x, shift=1), _chain(model, x) + 1)
    assert fused_calls(model) == {("a", "b"): 1}


class _ByClass(Net):
    def forward(self, x):
        self.last = x
        return super(self.__class__, self).forward(x)


class _ByType(Net):
    def forward(self, x):
        self.last = x
        return super(type(self), self).forward(x)


@pytest.mark.parametrize("kind", [_ByClass, _ByType])
def test_super_of_the_instances_class_does_not_recurse(kind):
    assert fused_calls(_compare(lambda: kind(lambda m, x: m.net(x), net=mlp())))


def test_unknown_bytecode_leaves_the_model_as_it_is(monkeypatch):
    assert bytecode.is_understood(), sys.version
    real = dis.get_instructions

    def renamed(code):
        return [step._replace(opname=step.opname.replace("_NONE", "_NIL")) for step in real(code)]

    caches = (bytecode.is_understood, bytecode.facts)
    monkeypatch.setattr(dis, "get_instructions", renamed)
    try:
        for cache in caches:
            cache.cache_clear()
        with pytest.warns(UserWarning, match="bytecode"):
            assert state_of(mlpfuse.optimize(mlp(), force=True)) is None
    finally:
        for cache in caches:
            cache.cache_clear()


@pytest.mark.parametrize("test", [lambda x: x.any().item() is True, lambda x: torch.equal(x, x) is True])
def test_is_on_a_truth_value_from_a_tensors_values_takes_the_real_branch(test):
    _compare(lambda: Net(lambda m, x: _chain(m, x) * (2 if test(x) else 3)))


def _callback(scale, shift):
    return lambda y, shift=shift: y * scale + shift


def test_a_new_lambda_at_each_call_is_traced_once_and_not_kept():
    model = mlpfuse.optimize(Net(lambda m, x, then: then(_chain(m, x))), force=True)
    kept = []
    for _ in range(3):
        x, scale, shift = torch.randn(3, 3, 8).unbind()
        torch.testing.assert_close(model(x, _callback(scale, shift)), _chain(model, x) * scale + shift)
        kept += [weakref.ref(scale), weakref.ref(shift)]
    del scale, shift
    gc.collect()
    assert not any(ref() is not None for ref in kept)
    assert (traces(model), fused_calls(model)) == (1, {("a", "b"): 3})
    for then in (_callback(2, 3), _callback(2, 4), _callback(5, 4), lambda y: -y):
        torch.testing.assert_close(model(x, then), then(_chain(model, x)))
