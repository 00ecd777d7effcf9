"""Ensembles of stacked weights, beside their untouched twins."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.func import functional_call, stack_module_state

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.capture import private
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, fused_calls, mlp, twins
from tests.derivatives.conftest import backend  # noqa: F401 (a stand-in for the CUDA kernels)
from tests.zoo import CASES

MEMBERS = 3


def ensemble(body):
    """Its layers are square, so that a wrong transposition would run."""
    weights = nn.ParameterList(torch.randn(MEMBERS, 8, 8) / 3 for _ in range(2))
    rows = nn.ParameterList(torch.randn(MEMBERS, 8) for _ in range(2))
    biases = nn.ParameterList(torch.randn(MEMBERS, 1, 8) for _ in range(2))
    return twins(Net(body, weights=weights, rows=rows, biases=biases), backends=["cuda"])


def of_layers(layer, between=torch.tanh):
    return ensemble(lambda m, x: layer(m, 1, between(layer(m, 0, x))))


def ran(model):
    entries = mlpfuse.activity(model).chains
    return sum(one.calls.get("cuda", 0) for one in entries if f"ensemble of {MEMBERS}" in one.extras)


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, k, x: x @ m.weights[k] + m.biases[k],
        lambda m, k, x: torch.bmm(x, m.weights[k].mT).add_(m.rows[k][:, None]),
        lambda m, k, x: torch.baddbmm(m.biases[k], x, m.weights[k].transpose(1, 2)),
        lambda m, k, x: m.rows[k].unsqueeze(1).baddbmm(x, m.weights[k]),
        lambda m, k, x: torch.einsum("ebi, eio -> ebo", x, m.weights[k]) * m.rows[k][:, None, :],
        lambda m, k, x: torch.einsum("bij,bkj->bik", x, (m.weights[k] * 2).permute(0, 2, 1)),
    ],
)
def test_spellings(layer):
    model, plain = of_layers(layer)
    agree(model, plain, torch.randn(MEMBERS, 8, 8, requires_grad=True))
    assert ran(model) == 1


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, k, x: torch.einsum("bei,eio->beo", x, m.weights[k]),
        lambda m, k, x: torch.einsum("ebi,eio->beo", x, m.weights[k]),
        lambda m, k, x: torch.einsum("ebi,eii->ebi", x, m.weights[k]),
        lambda m, k, x: torch.baddbmm(m.biases[k], x, m.weights[k], beta=2),
        lambda m, k, x: x[None] @ m.weights[k],
        lambda m, k, x: x @ m.weights[k] + m.rows[k],
        lambda m, k, x: m.a(x @ m.weights[k]),
    ],
)
def test_other_products_are_left_to_pytorch(layer):
    model, plain = of_layers(layer)
    agree(model, plain, torch.randn(MEMBERS, MEMBERS, 8))
    assert not ran(model)


def _matmul(m, k, x):
    return x @ m.weights[k]


@pytest.mark.parametrize(
    ("shape", "fused"), [((MEMBERS, 8), 1), ((1, 5, 8), 1), ((8,), 0), ((2, MEMBERS, 5, 8), 0)]
)
def test_a_batch_for_all_members_is_broadcast(shape, fused):
    model, plain = of_layers(_matmul, nn.Dropout(0.5))
    agree(model, plain, torch.randn(shape))
    assert ran(model) == fused


def _einsum(m, k, x):
    return torch.einsum(["bi", "ebi"][k] + ",eio->ebo", x, m.weights[k])


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (lambda m, x: _einsum(m, 1, _einsum(m, 0, x).tanh()), 1),
        (lambda m, x: _einsum(m, 1, F.dropout(_einsum(m, 0, x).tanh(), 0.5)), 0),
        (lambda m, x: (h := _einsum(m, 0, x)) + _einsum(m, 1, h.tanh()), 0),
    ],
)
def test_an_einsum_may_start_from_a_matrix_unless_its_strides_show(body, fused):
    model, plain = ensemble(body)
    agree(model, plain, x := torch.randn(5, 8))
    assert ran(model) == fused and model(x).stride() == plain(x).stride()


def test_an_op_in_place_does_not_broadcast():
    model, _ = ensemble(lambda m, x: F.layer_norm(x, (8,)).add_(_matmul(m, 1, _matmul(m, 0, x).tanh())))
    model(torch.randn(MEMBERS, 5, 8))
    with pytest.raises(RuntimeError, match="broadcast"):
        model(torch.randn(5, 8))
    assert ran(model) == 1


@pytest.mark.parametrize(
    ("body", "extras"),
    [
        (lambda m, x: m.c(m.b(m.a(x).relu()) * _matmul(m, 0, x)), ("gate",)),
        (lambda m, x: m.b(m.a(F.layer_norm(_matmul(m, 0, x) + m.biases[0], (8,))).relu()), ("LayerNorm",)),
    ],
)
def test_a_stacked_parameter_nearby_leaves_a_plain_block_whole(body, extras):
    model, plain = ensemble(body)
    agree(model, plain, torch.randn(MEMBERS, 5, 8))
    assert [one.extras for one in mlpfuse.activity(model).chains if one.is_fused] == [extras]


@pytest.mark.parametrize("shape", [(5, 8), (1, 5, 8), (2, 5, 8)])
def test_what_pytorch_rejects_still_raises(shape):
    model, _ = of_layers(lambda m, k, x: x.bmm(m.weights[k]))
    model(torch.randn(MEMBERS, 5, 8))
    with pytest.raises(RuntimeError):
        model(torch.randn(shape))
    assert ran(model) == 1


def test_a_mask_on_a_shared_batch_is_shared():
    def body(m, x):
        h = (x @ m.weights[0]).tanh()
        return (h + F.dropout(x.tanh(), 0.5)) @ m.weights[1]

    model, plain = ensemble(body)
    for shape in ((5, 8), (MEMBERS, 5, 8)):
        agree(model, plain, torch.randn(shape))
    assert ran(model) == 1


@pytest.mark.parametrize(("shape", "dim"), [((5, 8), None), ((8,), None), ((2, MEMBERS, 4, 8), 1)])
def test_vmap_over_stacked_parameters(shape, dim):
    members = [mlp(8, 16, 4, act=lambda: nn.Sequential(nn.LayerNorm(16), nn.Mish())) for _ in range(MEMBERS)]
    (params, _), x = stack_module_state(members), torch.randn(shape, requires_grad=True)
    for param in params.values():
        nn.init.normal_(param)
    model, plain = twins(members[0], backends=["cuda"])

    def results(net):
        y = torch.vmap(lambda own, x: functional_call(net, own, x), (0, dim))(params, x)
        return y, torch.autograd.grad(y.sin().sum(), [x, *params.values()])

    torch.testing.assert_close(results(model), results(plain), rtol=1e-4, atol=1e-4)
    assert fused_calls(model) == {("0", "2"): 1}


def test_the_zoos_critics():
    model, plain = twins(CASES["critic_ensemble"].build(), backends=["cuda"])
    agree(model, plain, *CASES["critic_ensemble"].inputs(4))
    assert fused_calls(model) == {("template.0", "template.2", "template.4"): 1}


def test_vmap_under_autocast_keeps_pytorchs_dtype():
    model, plain = twins(mlp(), backends=["cuda"])
    x = torch.randn(2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.vmap(model)(x), expected := torch.vmap(plain)(x))
        assert torch.vmap(model)(x).dtype is expected.dtype
    assert torch.vmap(model.to("meta"))(x.to("meta")).is_meta


def test_under_torch_compile(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(ops, "_segments", {})
    monkeypatch.setattr(private, "inductor", lambda module, inputs, *_: aot_eager(module, inputs))
    _, plain = of_layers(lambda m, k, x: x @ m.weights[k] + m.biases[k])
    model = torch.compile(plain, backend=dynamo.backend, options={"force": True, "backends": ["cuda"]})
    agree(model, plain, torch.randn(5, 8))
    assert [one.workload.graph.members for one in ops._segments.values()] == [MEMBERS]
