"""Random programs, and random changes to a model, never tell an optimized model from its twin."""

import copy
import io

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import nn
from torch.nn.utils import parametrize, prune

import mlpfuse
from tests.capture.helpers import Net, agree, fused_calls, outcome, reference_dispatchers, twins

STEPS = {
    "a": lambda m, p, q: m.a(p),
    "b": lambda m, p, q: m.b(p),
    "c": lambda m, p, q: p @ m.c.weight + m.c.bias,
    "block": lambda m, p, q: m.block(p),
    "relu": lambda m, p, q: F.relu(p),
    "relu_": lambda m, p, q: p.relu_(),
    "sigmoid": lambda m, p, q: p.sigmoid(),
    "sigmoid_": lambda m, p, q: p.sigmoid_(),
    "tanh": lambda m, p, q: torch.tanh(p),
    "scale": lambda m, p, q: 0.5 * p,
    "scale_": lambda m, p, q: p.mul_(0.5),
    "shift": lambda m, p, q: 1 - p,
    "add": lambda m, p, q: p + q,
    "add_": lambda m, p, q: p.add_(q.clone()),
    "sub": lambda m, p, q: p - q,
    "sub_": lambda m, p, q: p.sub_(q.clone()),
    "gather": lambda m, p, q: p[m.ends[0]] - q[m.ends[1]],
    "segment sum": lambda m, p, q: p.new_full((3, p.size(1)), 0).index_add_(0, m.ends[1], p),
    "mul": lambda m, p, q: p * q,
    "mul_": lambda m, p, q: p.mul_(q),
    "view": lambda m, p, q: p.reshape(-1).view(q.shape),
    "clone": lambda m, p, q: p.clone(),
    "idle dropout": lambda m, p, q: F.dropout(p, 0.5, False),
    "dropout": lambda m, p, q: F.dropout(p, 0.5),
    "dropout_": lambda m, p, q: F.dropout(p, 0.5, inplace=True),
    "noise": lambda m, p, q: p + torch.rand_like(q),
    "layer norm": lambda m, p, q: F.layer_norm(p, (8,), m.c.bias),
    "rms": lambda m, p, q: p * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + 0.1),
    "vector": lambda m, p, q: m.b.bias * p,
    "join": lambda m, p, q: m.narrow(torch.cat((p, q), 1)),
    "gate": lambda m, p, q: torch.mul(*m.widen(p).chunk(2, -1)),
    "half": lambda m, p, q: m.widen(p)[..., 8:],
    "glu": lambda m, p, q: F.glu(m.widen(p)),
    "own half": lambda m, p, q: (h := m.widen(p))[:, : h.size(-1) // 2] * h[:, h.shape[-1] // 2 :],
    "softmax": lambda m, p, q: p.softmax(-1),
    "broadcast": lambda m, p, q: p + q[:1],
    "detach": lambda m, p, q: p.detach(),
    "write weight": lambda m, p, q: (m.a.weight.data.mul_(0.9), p)[1],
}
# Mostly layers, and mostly on the latest value, so that chains arise and the rest disturbs them.
_back = st.sampled_from([1, 1, 1, 1, 2, 2, 3, 5])
_steps = st.tuples(st.sampled_from(["a", "b", "c"] * 5 + list(STEPS)), _back, _back)


def _program(m, x):
    values = [x]
    for name, first, second in m.steps:
        values.append(STEPS[name](m, values[-first % len(values)], values[-second % len(values)]))
    return [values[-back % len(values)] for back in m.results]


def test_rewriting_never_changes_a_result():
    fused, blocks = [], []

    @settings(max_examples=300)
    @given(st.lists(_steps, min_size=3, max_size=12), st.lists(_back, min_size=1, max_size=3))
    def check(steps, results):
        torch.manual_seed(0)
        block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        ends = {"narrow": nn.Linear(16, 8), "widen": nn.Linear(8, 16), "ends": torch.randint(3, (2, 3))}
        model, plain = twins(Net(_program, steps=steps, results=results, block=block, **ends))
        x = torch.randn(3, 8)
        with torch.no_grad():
            agree(model, plain, x)
        try:
            expected = outcome(plain, [x])
        except RuntimeError:  # The program overwrites what its own backward needs.
            return
        torch.testing.assert_close(outcome(model, [x]), expected, rtol=1e-4, atol=1e-5)
        fused.append(bool(fused_calls(model)))
        blocks.extend(
            entry for entry in mlpfuse.activity(model).chains if entry.extras and "reference" in entry.calls
        )

    with reference_dispatchers():
        check()
    assert sum(fused) > 50 and len(blocks) > 25


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 8), nn.ELU())
        self.head = nn.Linear(8, 8)
        self.gains = {"out": 1.0}

    def forward(self, x, shift=None):
        y = self.head(self.trunk(x)).tanh() * self.gains["out"]
        return y if shift is None else y + shift


def _double_result(module, args, result):
    return result * 2


def _halve_input(module, args):
    return (args[0] / 2, *args[1:])


def _triple_gradient(module, grads):
    return (grads[0] * 3,)


LINEARS = st.sampled_from(["trunk.0", "trunk.3", "head"])
ACTIVATIONS = st.sampled_from([nn.ReLU, nn.Tanh, nn.Identity, nn.Hardswish, nn.GELU])


class Twins(RuleBasedStateMachine):
    @initialize()
    def build(self):
        self.dispatchers = reference_dispatchers()
        self.dispatchers.__enter__()
        torch.manual_seed(0)
        self.model, self.plain = twins(Policy().eval())
        self.handles, self.dtype, self.reshaped = [], torch.float32, False
        self.model(torch.randn(2, 8))
        assert fused_calls(self.model) == {("trunk.0", "trunk.3", "head"): 1}

    def teardown(self):
        if hasattr(self, "dispatchers"):
            self.dispatchers.__exit__(None, None, None)

    def both(self, change):
        for net in (self.model, self.plain):
            torch.manual_seed(2)
            change(net)

    @rule(training=st.booleans(), name=st.sampled_from(["", "trunk", "trunk.2"]))
    def mode(self, training, name):
        self.both(lambda net: net.get_submodule(name).train(training))

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, dtype):
        self.dtype = dtype
        self.both(lambda net: net.to(dtype))

    @rule(name=st.sampled_from(["", "trunk", "trunk.1"]) | LINEARS, pre=st.booleans())
    def hook(self, name, pre):
        for net in (self.model, self.plain):
            part = net.get_submodule(name)
            add = part.register_forward_pre_hook if pre else part.register_forward_hook
            self.handles.append(add(_halve_input if pre else _double_result))

    @rule(name=st.sampled_from(["trunk.1", "head"]))
    def backward_hook(self, name):
        self.both(
            lambda net: self.handles.append(
                net.get_submodule(name).register_full_backward_pre_hook(_triple_gradient)
            )
        )

    @rule()
    def remove_hooks(self):
        while self.handles:
            self.handles.pop().remove()

    @rule(name=LINEARS, bias=st.booleans())
    def replace_layer(self, name, bias):
        self.both(lambda net: net.set_submodule(name, nn.Linear(8, 8, bias, dtype=self.dtype)))

    @rule(kind=ACTIVATIONS, append=st.booleans())
    def replace_activation(self, kind, append):
        self.both(lambda net: net.trunk.append(kind()) if append else net.set_submodule("trunk.1", kind()))

    @rule(value=st.sampled_from([0.0, 0.1, 0.3, 0.5, 0.7, 1.0]))
    def attributes(self, value):
        self.both(lambda net: (net.gains.update(out=1 + value), setattr(net.trunk[4], "alpha", value)))
        self.both(lambda net: setattr(net.trunk[2], "p", value))

    @rule(name=LINEARS, pruned=st.booleans())
    def reparametrize(self, name, pruned):
        layer = self.plain.get_submodule(name)
        if parametrize.is_parametrized(layer) or prune.is_pruned(layer):
            return
        self.reshaped = True
        if pruned:
            self.both(lambda net: prune.l1_unstructured(net.get_submodule(name), "weight", 0.5))
        else:
            self.both(lambda net: nn.utils.parametrizations.weight_norm(net.get_submodule(name)))

    @rule(name=st.sampled_from(["trunk.0", "trunk.3"]), frozen=st.booleans())
    def freeze(self, name, frozen):
        self.both(lambda net: net.get_submodule(name).requires_grad_(not frozen))

    @rule()
    def step(self):
        def train(net):
            net.zero_grad()
            net(torch.randn(4, 8, dtype=self.dtype)).square().mean().backward()
            torch.optim.SGD(net.parameters(), 0.1, fused=True).step()

        self.both(train)

    @rule()
    def load(self):
        self.model.load_state_dict(copy.deepcopy(self.plain.state_dict()), assign=True)

    @rule(pickled=st.booleans())
    def duplicate(self, pickled):
        if self.reshaped:  # PyTorch itself cannot copy a pruned layer, nor pickle a parametrized one.
            return
        self.handles.clear()
        if not pickled:
            self.model = copy.deepcopy(self.model)
            return
        file = io.BytesIO()
        torch.save(self.model, file)
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    @rule(name=st.sampled_from(["", "trunk"]), undo=st.booleans())
    def optimize(self, name, undo):
        part = self.model.get_submodule(name)
        mlpfuse.restore(part) if undo else mlpfuse.optimize(part, force=True)

    @invariant()
    def same(self):
        x = torch.randn(3, 8, dtype=self.dtype, requires_grad=True)
        agree(self.model, self.plain, x)
        agree(self.model, self.plain, x, shift=1.0)
        assert list(self.model.state_dict()) == list(self.plain.state_dict())


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=25, stateful_step_count=12)
