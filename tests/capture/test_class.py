"""An optimized module keeps its class, and copies, saves and dies as a plain one does."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref
from unittest import mock

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import mlpfuse
from mlpfuse.capture import state
from tests.capture.helpers import Net, agree, fused_calls, mlp, twins

pytestmark = pytest.mark.usefixtures("reference")
X = torch.arange(24.0).view(3, 8).sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def encode(self, x):
        return self.b(self.a(x).tanh())

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """Two layers."""
        return self.b(self.a(x).relu()) * gain


def _own_class():
    class Own(Model):
        def forward(self, x, gain=1.0, *, shift=0.0):
            return self.b(self.a(x).relu()) * gain + shift

    return Own


def _called(model):
    pair = twins(model)
    agree(*pair, X)
    assert fused_calls(pair[0])
    return pair


def _calls(model):
    return sum(fused_calls(model).values())


def test_every_module_keeps_its_class_and_its_attributes():
    model, plain = _called(nn.Sequential(Model(), mlp(8, 8, 8)))
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert (list(vars(ours)), len(vars(ours)), dir(ours)) == (
            list(vars(theirs)),
            len(vars(theirs)),
            dir(theirs),
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_tool_that_goes_by_exact_type_finds_the_modules():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, plain = (quantization.quantize_dynamic(net, {nn.Sequential}) for net in _called(mlp()))
    assert repr(model) == repr(plain) and "Quantized" in repr(model)
    assert torch.equal(model(X), plain(X))


def test_a_method_looks_like_the_classs_own():
    model, _ = _called(Model())
    method, bound = model.forward, types.MethodType(Model.forward, model)
    assert method.__self__ is model and method.__func__ is Model.forward and inspect.ismethod(method)
    assert method == bound and bound == method and hash(method) == hash(bound) and repr(method) == repr(bound)
    for name in ("__doc__", "__name__", "__qualname__", "__module__", "__code__", "__annotations__"):
        assert getattr(method, name) == getattr(bound, name)
    for read in (inspect.signature, inspect.getfullargspec, inspect.getsource):
        assert read(method) == read(bound)
    assert torch.equal(weakref.WeakMethod(method)()(X), Model.forward(model, X))


def test_a_saved_model_is_the_plain_one_to_the_byte():
    model, _ = _called(nn.Sequential(Model(), mlp(8, 8, 8)))
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([Model, nn.Sequential, nn.Linear, nn.ReLU]):
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True)(X), model(X))
    assert pickle.dumps(model) == pickle.dumps(mlpfuse.restore(model))


class _OwnState(Model):
    def __getstate__(self):
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__ = state


class _OwnCopy(Model):
    def __deepcopy__(self, memo):
        replica = memo[id(self)] = type(self).__new__(type(self))
        for name, value in vars(self).items():
            vars(replica)[name] = copy.deepcopy(value, memo)
        return replica


def _keeping_a_method():
    model = mlpfuse.optimize(Model(), force=True)
    model.callback = model.encode
    return model


@pytest.mark.parametrize("make", [Model, _OwnState, _OwnCopy, _keeping_a_method, lambda: _own_class()()])
def test_a_pickle_is_plain_and_a_deep_copy_takes_over_the_traces(make):
    model, plain = _called(make())
    replica = copy.deepcopy(model)
    assert not mlpfuse.activity(replica).chains
    replica.a.weight.data.mul_(2), plain.a.weight.data.mul_(2)
    with mock.patch.object(state, "build_variant", side_effect=KeyboardInterrupt):
        for _ in range(2):
            agree(replica, plain, X)
    assert (_calls(model), _calls(replica)) == (1, 2)
    assert getattr(replica, "callback", replica.encode).__self__ is replica
    data = cloudpickle.dumps(replica)
    assert b"mlpfuse" not in data
    agree(pickle.loads(data), plain, X)
    agree(replica, plain, X)


def test_copies_made_before_the_first_call_share_one_trace():
    model = mlpfuse.optimize(Model(), force=True)
    copies = [copy.deepcopy(model) for _ in range(3)]
    with mock.patch.object(state, "build_variant", wraps=state.build_variant) as build:
        for each in (*copies, model):
            torch.testing.assert_close(each(X), Model.forward(model, X))
    assert build.call_count == 1 and [_calls(each) for each in (*copies, model)] == [1] * 4


def test_a_deep_copy_of_a_wrapper_that_forwards_attributes_is_a_wrapper():
    wrapper = torch.compile(_called(Model())[0], backend="eager")
    replica = copy.deepcopy(wrapper)
    assert type(replica) is type(wrapper) and replica._orig_mod is not wrapper._orig_mod


def _by_hand(fill):
    def clone(model):
        replica = Model.__new__(Model)
        fill(replica, vars(model))
        return replica

    return clone


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        lambda model: model._replicate_for_data_parallel(),
        _by_hand(lambda new, old: vars(new).update(old)),
        _by_hand(lambda new, old: setattr(new, "__dict__", {**old})),
        _by_hand(lambda new, old: setattr(new, "__dict__", dict(old))),
        _by_hand(lambda new, old: setattr(new, "__dict__", old | {})),
        _by_hand(lambda new, old: setattr(new, "__dict__", copy.copy(old))),
        _by_hand(lambda new, old: setattr(new, "__dict__", copy.deepcopy(old))),
        _by_hand(lambda new, old: [vars(new).setdefault(name, old[name]) for name in old]),
    ],
)
def test_a_shallow_copy_never_runs_the_old_modules_layers(clone):
    model, _ = _called(Model())
    replica, other = clone(model), Model()
    replica._modules = other._modules
    assert torch.equal(replica(X), other(X)) and torch.equal(replica.encode(X), other.encode(X))


@pytest.mark.parametrize("keep", [False, True])
def test_a_subclass_that_takes_over_the_very_dict_runs_its_own_forward(keep):
    class Negated(Model):
        def forward(self, x):
            return -super().forward(x)

    model, plain = _called(Model())
    heir = Negated.__new__(Negated)
    heir.__dict__ = model.__dict__
    if keep:
        agree(model, plain, X)
        assert _calls(model) == 2
    else:
        del model
    assert torch.equal(heir(X), -plain(X))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def _counts(m, x):
    m.count += 1
    return m.a(x)


def _branches(m, x):
    return m.a(x) if m.b(x).sum() > 0 else m.c(x)


@pytest.mark.parametrize("derive", [lambda model: model, copy.deepcopy])
def test_deleting_a_model_frees_its_weights_at_once(derive, no_collector):
    parts = Net(_counts, count=0), Model(), Net(_branches), mlp(8, 8, 8), nn.Softmax(-1), *mlp(8, 8, 8)
    source = mlpfuse.optimize(nn.Sequential(*parts), force=True)
    del parts
    model = derive(source)
    model(X).sum().backward()
    assert fused_calls(model)
    held = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model, source
    assert [ref() for ref in held] == [None] * len(held)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_method_outlives_its_module(in_a_cycle, no_collector):
    model, plain = _called(nn.Sequential(Model(), nn.Dropout()).eval())
    model.train().cycle = [model] * in_a_cycle
    method, weight = model.forward, weakref.ref(model[0].a.weight)
    del model
    if in_a_cycle:
        gc.collect()
    results = []
    for call in (plain.train(), method):
        torch.manual_seed(0)
        results.append(call(X))
    torch.testing.assert_close(*results)
    del method, call, results
    assert weight() is None


def _wrapping_a_bound_method(kind, model):
    old = model.forward
    kind.forward = lambda self, x, **_: old(x) + 1


REPLACEMENTS = {
    "a new argument": lambda kind, _: setattr(kind, "forward", lambda self, x, extra=2, shift=0: x * extra),
    "a static method": lambda kind, _: setattr(kind, "forward", staticmethod(lambda x, shift=0: x + shift)),
    "code": lambda kind, _: setattr(kind.forward, "__code__", (lambda self, x, gain, *, shift: -x).__code__),
    "defaults": lambda kind, _: setattr(kind.forward, "__defaults__", (3.0,)),
    "keyword defaults": lambda kind, _: kind.forward.__kwdefaults__.update(shift=1.0),
    "a bound method": _wrapping_a_bound_method,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replaced_or_reloaded_method_runs(name):
    model, plain = _own_class()(), _own_class()()
    plain.load_state_dict(model.state_dict())
    before = mlpfuse.optimize(model, force=True)(X)
    for net in (model, plain):
        REPLACEMENTS[name](type(net), net)
    for kwargs in ({}, {"shift": 2}, {}):
        torch.testing.assert_close(model(X, **kwargs), plain(X, **kwargs))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert not torch.allclose(model(X), before)


@pytest.mark.parametrize("name", [name for name in REPLACEMENTS if name != "a bound method"])
def test_a_replaced_or_reloaded_method_runs_when_compiled(name):
    torch.compiler.reset()
    model = mlpfuse.optimize(_own_class()(), force=True)
    compiled = torch.compile(model, backend="eager")
    compiled(X)
    REPLACEMENTS[name](type(model), model)
    torch.testing.assert_close(compiled(X), mlpfuse.restore(model)(X))


def test_a_method_is_fused_again_once_a_patch_is_gone():
    model, plain = _called(Model())
    with mock.patch.object(Model, "forward", lambda self, x: x):
        assert model(X) is X
    with mock.patch.object(model, "forward", lambda x: x):
        assert model(X) is X
    agree(model, plain, X)
    assert _calls(model) == 2


@pytest.mark.parametrize("first", ["optimize", "wrap"])
def test_a_forward_of_the_instances_own_is_kept(first):
    def wrap(net):
        old = net[0].forward
        net[0].forward = functools.wraps(old)(lambda x: old(x) + 1)

    model, plain = (nn.Sequential(net, nn.Linear(8, 8)) for net in (mlp(8, 8, 8), mlp(8, 8, 8)))
    plain.load_state_dict(model.state_dict())
    if first == "wrap":
        wrap(model)
    mlpfuse.optimize(model, force=True)(X)
    if first == "optimize":
        wrap(model)
    wrap(plain)
    agree(model, plain, X)
    assert ("0.0", "0.2") in fused_calls(model) or first == "wrap"
    agree(mlpfuse.restore(model), plain, X)


def test_a_wrapper_around_the_methods_function_leaves_the_children_fused():
    model, plain = _called(nn.Sequential(Model(), nn.Softmax(-1)))
    for net in (model, plain):
        net.forward = types.MethodType(torch.no_grad()(net.forward.__func__), net)
    agree(model, plain, X)
    assert _calls(model) == 2


def test_accelerates_hooks_come_and_go():
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubles(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, plain = (hooks.add_hook_to_module(net, Doubles()) for net in _called(Model()))
    replica = copy.deepcopy(model)
    agree(replica, plain, X)
    agree(hooks.remove_hook_from_module(model), hooks.remove_hook_from_module(plain), X)
    assert (_calls(model), _calls(replica)) == (2, 1)
    assert b"mlpfuse" not in pickle.dumps(model)


class _Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.v = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return (x @ self.u).relu() @ self.v


def test_parametrize_may_swap_the_class():
    model, plain = _called(_Bare())
    for net in (model, plain):
        parametrize.register_parametrization(net, "u", nn.Tanh())
    replica = copy.deepcopy(model)
    for net in (model, replica):
        agree(net, plain, X)
    for net in (model, plain):
        parametrize.remove_parametrizations(net, "u")
    agree(model, plain, X)
    assert type(model) is _Bare and (_calls(model), _calls(replica)) == (3, 1)
