"""A trace holds only while what it read stays as it was, and leaves no mark."""

import enum
import functools
import gc
import inspect
import random
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlpfuse
from mlpfuse.capture.state import MAX_TRACES
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, traces, twins

pytestmark = pytest.mark.usefixtures("reference")
SCALE = 1.0
LOG = []
FIRST, SECOND = object(), object()


class Mode(enum.Enum):
    SOFT, HARD = 1, 2


class Configs:
    shared = 1.0

    def __init__(self):
        self.own = 1.0

    @property
    def doubled(self):
        return 2 * self.own


def _chain(m, x):
    return m.b(m.a(x).relu())


def _set(name, value):
    return lambda m: setattr(m, name, value)


# What forward reads, what it is at first, and how it changes.
READS = {
    "number": (lambda m: m.v, 1.0, _set("v", 2.0)),
    "None": (lambda m: 1 if m.v is None else 2, None, _set("v", 0)),
    "string": (lambda m: len(m.v), "ab", _set("v", "abc")),
    "enum": (lambda m: 1 if m.v is Mode.SOFT else 2, Mode.SOFT, _set("v", Mode.HARD)),
    "NumPy scalar": (lambda m: m.v, np.float32(1), _set("v", np.float32(2))),
    "tensor": (lambda m: m.v, torch.ones(8), _set("v", torch.rand(8))),
    "list entry": (lambda m: m.v[1], [1, 1], lambda m: m.v.__setitem__(1, 2)),
    "list length": (lambda m: len(m.v), [1], lambda m: m.v.append(1)),
    "nested entry": (lambda m: m.v["k"][0]["j"], {"k": ({"j": 1},)}, lambda m: m.v["k"][0].update(j=2)),
    "absent key": (lambda m: m.v.get("k", 1), {}, lambda m: m.v.update(k=2)),
    "set": (lambda m: 2 if "k" in m.v else 1, set(), lambda m: m.v.add("k")),
    "absent attribute": (lambda m: getattr(m, "later", 1), None, _set("later", 2)),
    "namespace": (lambda m: m.v.k, types.SimpleNamespace(k=1), lambda m: setattr(m.v, "k", 2)),
    "property": (lambda m: m.v.doubled, Configs(), lambda m: setattr(m.v, "own", 3.0)),
    "shadowed class attribute": (lambda m: m.v.shared, Configs(), lambda m: setattr(m.v, "shared", 3.0)),
    "function": (lambda m: m.v(), lambda: 1, _set("v", lambda: 2)),
    "partial": (lambda m: m.v(), functools.partial(max, 0, 1), _set("v", functools.partial(max, 0, 2))),
    "a child's attribute": (lambda m: m.c.in_features, None, _set("c", nn.Linear(3, 3))),
    "a child's mode": (lambda m: 1 + m.c.training, None, lambda m: m.c.eval()),
    "requires_grad": (
        lambda m: 1 if m.c.bias.requires_grad else 2,
        None,
        lambda m: m.c.requires_grad_(False),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_change_to_what_forward_reads_is_seen(name):
    read, value, change = READS[name]
    model, plain = twins(Net(lambda m, x: _chain(m, x) * read(m), v=value))
    x = torch.randn(3, 8)
    before = model(x)
    change(model), change(plain)
    assert not torch.allclose(plain(x), before)
    torch.testing.assert_close(model(x), plain(x))
    assert fused_calls(model) == {("a", "b"): 2}


def test_globals_closures_classes_and_torch_functions_are_guarded(monkeypatch):
    factor = 1.0
    model, plain = twins(Net(lambda m, x: m.b(F.relu(m.a(x))) * SCALE * factor * Configs.shared))
    x = torch.randn(3, 8)
    agree(model, plain, x)
    factor = 2.0
    agree(model, plain, x)
    for owner, name, value in ((Configs, "shared", 3.0), (F, "relu", torch.tanh)):
        monkeypatch.setattr(owner, name, value)
        agree(model, plain, x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    agree(model, plain, x)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight))
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b"): 6}


def test_super_and_a_subclass_of_linear_are_followed():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Squashed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).tanh()

    model, plain = twins(Squashed(Doubling(8, 8), nn.ReLU(), Doubling(8, 2)))
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("0", "2"): 1}


def test_arguments_bind_as_in_the_original():
    class Options(Net):
        def forward(self, x, /, scale=None, *more, flip=False, **rest):
            y = _chain(self, x if scale is None else x * scale) + sum(more) + rest.get("shift", 0)
            return -y if flip else y

    model, plain = twins(Options(None))
    x = torch.randn(3, 8)
    calls = [
        ((), {}),
        ((2,), {}),
        ((), {"scale": x}),
        ((1, x, x), {"flip": True}),
        ((), {"shift": 1, "x": 0}),
    ]
    for args, kwargs in calls * 2:
        agree(model, plain, x, *args, **kwargs)
    assert traces(model) == len(calls)
    with pytest.raises(TypeError, match=r"Options\.forward\(\) missing 1 required positional argument: 'x'"):
        model()


def _asks_about_shapes(m, x):
    assert x.dim() == 2 and x.shape[-1] == 8
    y = _chain(m, torch.cat([x[:, :4], x[:, 4:]], -1))
    broadcast = [1] * y.dim()
    broadcast[0] = -1
    return y.view(len(x), *y.shape[1:-1], 2, 4) * x.size(0) ** -0.5, y.sum(1).view(broadcast)


def test_the_names_in_a_signature_are_followed_and_guarded(monkeypatch):
    class Chunked(Net):
        def tail(self, h):
            return self.b(h)

    def longer(self, h, scale=None):
        return self.b(h)

    def body(m, x):
        names = inspect.signature(m.tail).parameters
        return m.tail(m.a(x).relu()) * len(names) + ("scale" in names)

    model, plain = twins(Chunked(body))
    x = torch.randn(3, 8)
    agree(model, plain, x)
    monkeypatch.setattr(Chunked.tail, "__defaults__", (None,))
    monkeypatch.setattr(Chunked.tail, "__code__", longer.__code__)
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b"): 2}
    Chunked.tail.__signature__ = inspect.signature(lambda self, one, two, three: None)
    agree(model, plain, x)


@pytest.mark.parametrize(
    "read",
    [
        lambda found: found.parameters["scale"].default,
        lambda found: hasattr(found, "bind"),
        lambda found: found.__class__ is inspect.Signature,
        lambda found: len(str(found)),
        lambda found: len(f"{found.parameters}"),
    ],
)
def test_the_rest_of_a_signature_is_not_guessed(read):
    model, plain = twins(Net(lambda m, x: _chain(m, x) * read(inspect.signature(m.v)), v=lambda scale=3: 0))
    agree(model, plain, torch.randn(3, 8))


def test_a_width_that_an_input_sets_does_not_trace_again():
    model, plain = twins(Net(lambda m, x, keys: (y := F.linear(_chain(m, x).atan(), keys)) / y.shape[-1]))
    for count in (2, 3):
        agree(model, plain, torch.randn(3, 8), torch.randn(count, 8))
    assert traces(model) == 1 and fused_calls(model) == {("a", "b"): 2}


def test_new_row_counts_do_not_trace_again():
    model, plain = twins(Net(_asks_about_shapes))
    for rows in range(1, 9):
        agree(model, plain, torch.randn(rows, 8))
    assert (traces(model), fused_calls(model)) == (1, {("a", "b"): 8})


def test_a_branch_on_the_rows_is_guarded_by_its_condition():
    model, plain = twins(Net(lambda m, x: _chain(m, x) if len(x) < 5 else m.c(m.a(x))))
    for rows in range(1, 9):
        agree(model, plain, torch.randn(rows, 8))
    assert (traces(model), fused_calls(model)) == (2, {("a", "b"): 4, ("a", "c"): 4})


def test_a_number_that_keeps_changing_stops_being_a_constant():
    model, plain = twins(Net(lambda m, x, t: _chain(m, x * t) / m.temperature))
    for step in range(1, 30):
        model.temperature = plain.temperature = 1 / step
        agree(model, plain, torch.randn(2, 8), step / 7)
    assert traces(model) <= 4
    assert fused_calls(model) == {("a", "b"): 29}


def test_tracing_is_bounded():
    model, plain = twins(Net(lambda m, x: _chain(m, x) + sum(range(len(x)))))
    for rows in range(1, MAX_TRACES + 5):
        agree(model, plain, torch.randn(rows, 8))
    assert (traces(model), fused_calls(model)) == (MAX_TRACES, {("a", "b"): MAX_TRACES})


def test_a_first_call_that_fails_spoils_nothing():
    model, plain = twins(Net(_asks_about_shapes))
    with pytest.raises(AssertionError):
        model(torch.randn(8))
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model)


def test_a_model_is_fused_again_once_the_obstacle_is_gone():
    model, plain = twins(mlp(8, 8, 8, act=nn.AlphaDropout))
    x = torch.randn(3, 8)
    agree(model, plain, x)
    assert not fused_calls(model)
    handle = model.eval()[0].register_forward_pre_hook(lambda *_: None)
    agree(model, plain.eval(), x)
    assert "hook" in reasons(model)
    handle.remove()
    agree(model, plain, x)
    model[2] = plain[2] = nn.Linear(8, 3)
    agree(model, plain, x)
    model[2] = plain[2] = nn.Linear(8, 5)
    agree(model, plain, x)
    assert fused_calls(model) == {("0", "2"): 3}
    model.train()(x)
    assert "dropout" in reasons(model)


def _counts(m, x):
    m.count += 1
    return _chain(m, x) * m.count


def _appends(m, x):
    m.log.append(len(x))
    return _chain(m, x) * len(m.log)


def _extends_alias(m, x):
    log = m.log
    log += [1]
    return _chain(m, x) * len(m.log)


def _sets_entry(m, x):
    m.table["n"] = m.table.get("n", 0) + 1
    return _chain(m, x) * m.table["n"]


def _in_a_helper(m, x):
    _counts(m, x)
    return _chain(m, x) * m.count


@pytest.mark.parametrize("body", [_counts, _appends, _extends_alias, _sets_entry, _in_a_helper])
def test_a_side_effect_happens_once_for_each_call(body):
    model, plain = twins(Net(body, count=0, log=[], table={}))
    x = torch.randn(3, 8)
    (entry,) = mlpfuse.explain(model, x).chains
    assert entry.layers == ("a", "b") and entry.reason.startswith(("forward assigns", "forward changes"))
    for _ in range(3):
        agree(model, plain, x)
    assert (model.count, model.log, model.table) == (plain.count, plain.log, plain.table)
    assert not fused_calls(model)


def test_tracing_neither_prints_nor_touches_a_global(capsys):
    def body(m, x):
        LOG.append(1)
        return m.inner(x)

    LOG.clear()
    speaker = Net(lambda m, x: (print("hello"), m.net(x))[1], net=mlp())
    model = mlpfuse.optimize(Net(body, inner=speaker), force=True)
    model(torch.randn(3, 8))
    assert (LOG, capsys.readouterr().out) == ([1], "hello\n")
    assert fused_calls(model) == {("inner.net.0", "inner.net.2", "inner.net.4"): 1}


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(8), lambda: random.random(), lambda: np.random.rand(), lambda: random.randint(1, 99)],
)
def test_random_numbers_are_drawn_at_each_call_and_only_then(draw):
    model, plain = twins(Net(lambda m, x: _chain(m, x) * draw()))
    x = torch.randn(3, 8)

    def three_calls(net):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [net(x) for _ in range(3)]

    torch.testing.assert_close(three_calls(model), three_calls(plain))


class _Opaque(nn.Module):
    def forward(self, x):
        self.last = x * 2
        return x if x.sum() > 0 else None


def _tests_for_none(m, x):
    extra = m.opaque(x)
    return _chain(m, x) if extra is None else _chain(m, extra) + 1


def _reads_what_a_hook_stored(m, x):
    m.c(x)
    return _chain(m, x) + sum(m.features.values())


def _catches(m, x):
    try:
        return _chain(m, x.view(-1, 2, 8))
    except RuntimeError:
        return -_chain(m, x)


def _reads_what_a_child_stored(m, x):
    m.opaque(x)
    return _chain(m, m.opaque.last)


@pytest.mark.parametrize(
    "body", [_tests_for_none, _reads_what_a_hook_stored, _reads_what_a_child_stored, _catches]
)
def test_what_only_the_real_call_can_tell_is_not_guessed(body):
    model, plain = twins(Net(body, opaque=_Opaque(), features={}))
    for net in (model, plain):
        net.opaque.last = None
        net.c.register_forward_hook(lambda _, args, out, net=net: net.features.update(c=out))
    for x in (torch.ones(2, 8), -torch.ones(3, 8), torch.rand(4, 8)):
        agree(model, plain, x)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x.dtype is torch.float32,
        lambda x: x.sum().dtype is torch.float32,
        lambda x: x.requires_grad is False,
        lambda x: (len(x) > 2) is True,
    ],
)
def test_is_on_a_dtype_or_a_truth_value_takes_the_real_branch(test):
    model, plain = twins(Net(lambda m, x: _chain(m, x) * (2 if test(x) else 3)))
    agree(model, plain, torch.randn(3, 8))
    agree(model.double(), plain.double(), torch.randn(2, 8, dtype=torch.float64, requires_grad=True))


def _by_dtype(product):
    def body(m, x, y):
        h = product(m.c(x), y)
        return _chain(m, x) * (2 if h.dtype == torch.float32 else 3)

    return twins(Net(body))


def test_the_dtype_of_arithmetic_is_guarded_on_each_operand_and_on_autocast():
    model, plain = _by_dtype(lambda h, y: 0.5 * h * (1 + y**3))
    x = torch.randn(3, 8)
    agree(model, plain, x, x)
    assert fused_calls(model) == {("a", "b"): 1}
    for y in (x.double(), x.half(), x[0, 0].double(), x.long()):
        agree(model, plain, x, y)
    agree(model.double(), plain.double(), x.double(), x.double())

    model, plain = _by_dtype(lambda h, y: h * h)
    agree(model, plain, x, x)
    with torch.autocast("cpu"), torch.no_grad():
        agree(model, plain, x, x)


def test_a_call_under_autocast_leaves_later_calls_fused():
    def body(m, x):
        h = m.a(x).relu()
        return m.b(h if h.dtype == m.b.weight.dtype else h.to(m.b.weight.dtype))

    model, plain = twins(Net(body))
    x = torch.randn(3, 8)
    with torch.autocast("cpu"), torch.no_grad():
        agree(model, plain, x)
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b"): 1}


@pytest.mark.parametrize(
    "product",
    [lambda h, y: h * 1j, lambda h, y: h + y.double(), lambda h, y: torch.mul(h, 2, out=y.double())],
)
def test_arithmetic_that_widens_takes_the_real_branch(product):
    with torch.no_grad():
        agree(*_by_dtype(product), torch.randn(3, 8), torch.randn(3, 8))


def test_sentinels_are_told_apart():
    model = mlpfuse.optimize(Net(lambda m, x: _chain(m, x) * (m.choice is FIRST), choice=SECOND), force=True)
    assert not model(torch.randn(3, 8)).any()
    model.choice = FIRST
    assert model(torch.randn(3, 8)).any()
    assert fused_calls(model) == {("a", "b"): 2}


def test_a_head_after_an_opaque_backbone_is_fused():
    def body(m, x, labels=None):
        mean = _chain(m, m.opaque(x))
        spread = torch.distributions.Normal(mean, 1.0)
        return spread.mean.topk(2).values if labels is None else spread.log_prob(labels)

    model, plain = twins(Net(body, opaque=_Opaque()))
    x = torch.rand(3, 8)
    agree(model, plain, x)
    agree(model, plain, x, x)
    assert fused_calls(model) == {("a", "b"): 2}


def test_names_stay_text():
    names = ["a'] + 1 #", "{0}\n", "class", "[bold]ª"]
    layers = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})

    def body(m, x):
        for name in names:
            x = getattr(m.layers, name)(x).relu()
        return {names[0]: x}

    model, plain = twins(Net(body, layers=layers))
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {tuple(f"layers.{name}" for name in names): 1}
    assert "[bold]" in str(mlpfuse.activity(model))


def test_nothing_outlives_its_last_use():
    seen = []

    class Watch(nn.Module):
        def forward(self, x):
            seen.append((weakref.ref(x), [ref() is not None for ref, _ in seen]))
            return x + 1

    model = mlpfuse.optimize(Net(lambda m, x: m.watch(m.watch(_chain(m, x))), watch=Watch()), force=True)
    gc.disable()
    try:
        x = torch.randn(3, 8)
        given = weakref.ref(x)
        with torch.no_grad():
            model(x)
        del x
        assert given() is None and seen[1][1] == [False]
    finally:
        gc.enable()
    assert fused_calls(model)


def test_deep_nesting_is_fused_further_down():
    model = mlp()
    for _ in range(70):
        model = nn.Sequential(model)
    x = torch.randn(3, 8)
    expected = model(x)
    torch.testing.assert_close(mlpfuse.optimize(model, force=True)(x), expected)
    assert list(fused_calls(model).values()) == [1]
