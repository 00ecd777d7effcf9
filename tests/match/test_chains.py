import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlpfuse
from mlpfuse.capture.find import workloads
from mlpfuse.ir.activations import Activation
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, twins

pytestmark = pytest.mark.usefixtures("reference")
of = Activation.of


def _in_place_statement(z):
    z.relu_()
    return z


def _augmented(z):
    z *= 3
    z = z.sin()
    z += 1
    return z


ACTIVATIONS = {
    "identity": (nn.Identity(), of("none")),
    "relu module in place": (nn.ReLU(inplace=True), of("relu")),
    "relu method": (lambda z: z.relu(), of("relu")),
    "relu unbound": (torch.Tensor.relu, of("relu")),
    "relu statement": (_in_place_statement, of("relu")),
    "relu built on the spot": (lambda z: nn.ReLU()(z), of("relu")),
    "idle casts": (lambda z: z.float().relu().to(z.dtype), of("relu")),
    "relu twice": (lambda z: torch.relu(F.relu(z, True)), of("relu")),
    "leaky": (nn.LeakyReLU(0.2), Activation("leaky_relu", 0.2)),
    "leaky scaled": (lambda z: F.leaky_relu_(z * 2), Activation("leaky_relu", 0.01, gain=2)),
    "elu": (nn.ELU(0.5), Activation("elu", 0.5)),
    "celu": (nn.CELU(), of("elu")),
    "celu with alpha": (nn.CELU(0.1), Activation("celu", 0.1)),
    "celu module in place": (nn.CELU(2.0, inplace=True), Activation("celu", 2.0)),
    "celu in place": (lambda z: F.celu_(z, 0.5), Activation("celu", 0.5)),
    "celu negative": (lambda z: torch.celu(z, alpha=-3), Activation("celu", -3)),
    "selu": (nn.SELU(), Activation("elu", 1.6732632423543772, gain=1.0507009873554805)),
    "tanh": (F.tanh, of("tanh")),
    "expit": (torch.special.expit, of("sigmoid")),
    "silu": (nn.SiLU(), of("silu")),
    "silu formula": (lambda z: z * torch.sigmoid(z), of("silu")),
    "silu scaled": (lambda z: np.float64(1.68) * F.silu(z), Activation("silu", gain=1.68)),
    "gelu": (nn.GELU(), of("gelu")),
    "gelu tanh": (nn.GELU("tanh"), of("gelu_tanh")),
    "gelu formula": (lambda z: z * 0.5 * (1.0 + torch.erf(z / math.sqrt(2.0))), of("gelu")),
    "gelu cubed": (
        lambda z: 0.5 * z * (1 + torch.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
        of("gelu_tanh"),
    ),
    "gelu factored": (
        lambda z: z * (1 + torch.tanh(z * 0.79788456 * (1 + 0.044715 * z * z))) / 2,
        of("gelu_tanh"),
    ),
    "softplus": (nn.Softplus(100, 5), Activation("softplus", 100, 5)),
    "softplus shifted": (
        lambda z: F.softplus(z) - math.log(2),
        Activation("softplus", 1, shift=-math.log(2)),
    ),
    "softplus sharpened": (lambda z: F.softplus(4 * z) / 4, Activation("softplus", 4)),
    "mish formula": (lambda z: z * F.softplus(z).tanh(), of("mish")),
    "exp": (torch.exp, of("exp")),
    "sine": (lambda z: torch.sin(30 * z), Activation("sin", 30)),
    "cosine": (lambda z: 0.25 * (2 * z).cos(), Activation("cos", 2, gain=0.25)),
    "sine augmented": (_augmented, Activation("sin", 3, shift=1)),
    "idle dropout": (nn.Sequential(nn.Dropout(0.0), nn.Tanh(), nn.Dropout(0.5).eval()), of("tanh")),
}

LOOKALIKES = {
    "relu6": nn.ReLU6(),
    "clamped far out": lambda z: z.relu().clamp(max=1e9),
    "clamp, whose gradient at zero differs": lambda z: z.clamp(min=0),
    "gelu with a rounded constant": lambda z: 0.5 * z * (1 + torch.tanh(0.798 * (z + 0.044715 * z**3))),
    "negated relu": lambda z: (-z).relu(),
    "shifted before": lambda z: (z + 1).relu(),
    "elu with a scale": lambda z: F.elu_(z, 1.0, 2.0),
    "squared relu": lambda z: z.relu() ** 2,
    "detached gate": lambda z: z * z.sigmoid().detach(),
    "floor division": lambda z: torch.div(z, 2, rounding_mode="floor"),
    "leaky by where": lambda z: torch.where(z > 0, z, 0.1 * z),
    "rounded to half": lambda z: z.half().float(),
    "prelu": nn.PReLU(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_known_by_what_it_computes(name):
    act, expected = ACTIVATIONS[name]
    model, plain = twins(Net(lambda m, x: m.act(m.b(m.act(m.a(x)))), act=act))
    x = torch.randn(5, 8)
    (graph,) = workloads(plain, x)
    hidden, last = (layer.activation for layer in graph.chain.layers)
    assert astuple(hidden) == pytest.approx(astuple(expected))
    # At the end, one whose derivative comes from the result that it overwrote stays with PyTorch.
    assert (
        last.kind == "none"
        if name in ("leaky scaled", "celu in place", "celu module in place")
        else last == hidden
    )
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b"): 1}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_alone_with_a_reason(name):
    model, plain = twins(Net(lambda m, x: m.b(m.act(m.a(x))), act=LOOKALIKES[name]))
    agree(model, plain, torch.randn(5, 8))
    assert not fused_calls(model)
    assert reasons(model)


def _flattened(m, x):
    for layer in (m.a, m.b):
        shape = (*x.size()[:-1], 8)
        x = torch.addmm(layer.bias, x.view(-1, x.size(-1)), layer.weight).view(shape).tanh()
    return x


def _reshaped_by_own_size(m, x):
    h = m.a(x).relu()
    batch, length, _ = h.shape
    return m.b(h.reshape(batch * length, -1)).view(batch, length, -1), h.size(0)


LAYERS = {
    "linear": lambda m, x: F.linear(F.linear(x, m.a.weight).relu(), weight=m.b.weight, bias=m.b.bias),
    "matmul": lambda m, x: (x @ m.a.weight + m.a.bias).relu().matmul(m.b.weight.t()),
    "bias first": lambda m, x: m.b.bias + (m.a.bias + x @ m.a.weight.T).relu() @ m.b.weight,
    "scaled weights": lambda m, x: (x @ (m.a.weight / 3)).tanh() @ (0.5 * m.b.weight).transpose(0, 1),
    "masked weights": lambda m, x: m.b(F.linear(x, m.a.weight * m.mask, m.a.bias).relu()),
    "addmm between reshapes": _flattened,
    "reshape by a hidden size": _reshaped_by_own_size,
    "unsqueeze": lambda m, x: m.b(m.a(x).unsqueeze(0).contiguous().relu()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_known_by_what_it_computes(name):
    model, plain = twins(Net(LAYERS[name], mask=torch.ones(8, 8).tril()))
    for shape in ((2, 3, 8), (4, 1, 8)):
        agree(model, plain, torch.randn(shape))
    assert fused_calls(model) == {("a", "b"): 2}


def _second_user(m, x):
    h = m.a(x).relu()
    return m.c(m.b(h).relu()), h


def _read_before_in_place(m, x):
    h = m.b(m.a(x).relu())
    before = h + 0
    return before, h.relu_()


def _input_changed_between(m, x):
    h = m.a(x).relu()
    x.add_(1)
    return m.c(m.b(h).relu()) + x


def _interleaved(m, x):
    p, q = m.a(x), m.c(x)
    p, q = p.relu_(), q.relu_()
    return m.b(p), m.a(q)


def _without_gradient(m, x):
    with torch.no_grad():
        h = m.b(m.a(x).relu())
    return m.c(h.relu())


def _after_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        h = m.c(x)
    return m.b(m.a(h.float()).relu())


STRUCTURES = {
    "cast after an autocast region": (_after_autocast, {("a", "b")}),
    "second user": (_second_user, {("b", "c")}),
    "read before an in-place activation": (_read_before_in_place, {("a", "b")}),
    "input changed between layers": (_input_changed_between, {("b", "c")}),
    "interleaved": (_interleaved, {("a", "b"), ("c", "a")}),
    "one layer twice": (lambda m, x: m.a(m.a(x).tanh()), {("a", "a")}),
    "residual": (lambda m, x: x + m.b(m.a(x).relu()), {("a", "b")}),
    "in-place activation first": (lambda m, x: m.b(m.a(x.relu_()).relu()), {("a", "b")}),
    "no_grad region": (_without_gradient, {("a", "b")}),
    "no_grad decorator": (torch.no_grad()(lambda m, x: m.b(m.a(x).relu())), {("a", "b")}),
    "heads split in between": (lambda m, x: m.b(m.a(x).view(-1, 2, 4).softmax(-1).flatten(1)), set()),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_chain_ends_where_it_must(name):
    body, expected = STRUCTURES[name]
    model, plain = twins(Net(body))
    with torch.set_grad_enabled("input changed" not in name):
        agree(model, plain, torch.randn(5, 8))
    assert set(fused_calls(model)) == expected


def test_an_idle_cast_is_made_again_once_it_matters():
    model, plain = twins(Net(lambda m, x: m.b(m.a(x).relu()).float()))
    x = torch.randn(5, 8)
    agree(model, plain, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.float32
    agree(model.double(), plain.double(), x.double())
    assert fused_calls(model) == {("a", "b"): 3}


def test_a_long_chain_is_one_entry():
    (entry,) = mlpfuse.explain(mlp(*[8] * 41), torch.randn(2, 8), force=True).chains
    assert entry.widths == (8,) * 41


class _Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad


def _hooked():
    model = mlp(8, 8, 8)
    model[1].register_forward_hook(lambda module, args, result: result * 2)
    return model


OBSTACLES = {
    "1 has a hook": _hooked,
    "a gives a result that has a second user": lambda: Net(_second_user),
    "dropout between the layers is active": lambda: mlp(act=nn.AlphaDropout),
    "1 is a normalisation": lambda: mlp(8, 8, 8, act=lambda: nn.GroupNorm(2, 8)),
    "1,024 on Hopper": lambda: mlp(8, 1100, 8, act=lambda: nn.LayerNorm(1100)),
    "gating": lambda: Net(lambda m, x: (m.c((gate := m.a(x).sigmoid()) * m.b(x)), gate)),
    "hardswish is not a supported activation": lambda: mlp(act=nn.Hardswish),
    "autograd Function": lambda: Net(lambda m, x: m.b(_Straight.apply(m.a(x)))),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_the_report_names_the_obstacle(reason):
    model, plain = twins(OBSTACLES[reason]())
    x = torch.randn(5, 8)
    agree(model, plain, x)
    assert reason in reasons(model)
    assert any(reason in entry.reason for entry in mlpfuse.explain(plain, x).chains)


@pytest.mark.parametrize("act", [torch.exp, F.softplus, lambda z: z + 0, torch.Tensor.exp_])
@pytest.mark.parametrize("bias_apart", [False, True])
def test_the_dtype_under_autocast_is_the_original_one(act, bias_apart, device):
    def body(m, x):
        h = m.a(x).relu()
        return act(h @ m.b.weight + m.b.bias if bias_apart else m.b(h))

    model, plain = twins(Net(body).to(device))
    x = torch.randn(5, 8, device=device)
    with torch.autocast(device.type, torch.float16), torch.no_grad():
        assert model(x).dtype == plain(x).dtype
