"""Layers that take their weights from a dict of parameters, and biases with leading dimensions."""

import re
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from torch import nn

from mlpfuse import dynamo
from mlpfuse.capture import private
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, fused_calls, twins
from tests.hazards.twins import N_IN, N_OUT, WIDTH, Twins, step


def under(tensors, prefix):
    pattern = re.compile(re.escape(prefix) + r"\.(.*)")
    return OrderedDict((found[1], tensors[found[0]]) for found in map(pattern.fullmatch, tensors) if found)


def by_slicing(tensors, prefix):
    picked = OrderedDict()
    for key, tensor in tensors.items():
        if key.startswith(prefix + "."):
            picked[key[len(prefix) + 1 :]] = tensor
    return picked


class Swappable(nn.Linear):
    """Its weights may come from a hypernetwork, one set for each batch item."""

    def forward(self, x, tensors):
        weight = tensors["weight"]
        y = x.matmul(weight.permute(*range(weight.dim() - 2), -1, -2))
        y += tensors.get("bias").unsqueeze(-2)
        return y


class Field(nn.Module):
    def __init__(self, widths=(8, 8, 8, 4), pick=under):
        super().__init__()
        self.layers, self.pick = nn.ModuleList(Swappable(*pair) for pair in pairwise(widths)), pick

    def forward(self, x, tensors=None):
        tensors = OrderedDict(self.named_parameters()) if tensors is None else tensors
        for at, layer in enumerate(self.layers):
            x = layer(torch.sin(3 * x) if at else x, self.pick(tensors, f"layers.{at}"))
        return x


def names(count):
    return tuple(f"layers.{at}" for at in range(count))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("depth", "pick"), [(3, under), (3, by_slicing), (10, under)])
def test_weights_are_taken_by_name(depth, pick):
    model, plain = twins(Field([8] * (depth + 1), pick))
    for shape in ((5, 8), (2, 5, 8)):
        agree(model, plain, torch.randn(shape))
    assert fused_calls(model) == {names(depth): 2}


@pytest.mark.usefixtures("reference")
def test_parameters_that_the_caller_hands_back_keep_their_names():
    model, plain = twins(Field())
    x = torch.randn(5, 8)
    torch.testing.assert_close(model(x, OrderedDict(model.named_parameters())), plain(x))
    assert fused_calls(model) == {names(3): 1}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("batched", ["", "bias", "weight bias"])
def test_weights_from_elsewhere(batched):
    model, plain = twins(Field())
    x = torch.randn(2, 5, 8)
    for kinds in ("", batched):
        tensors = {
            name: torch.randn(*[2] * (name.split(".")[-1] in kinds), *param.shape, requires_grad=True)
            for name, param in plain.named_parameters()
        }
        outputs = [net(x, tensors) for net in (model, plain)]
        grads = [torch.autograd.grad(y.sum(), list(tensors.values())) for y in outputs]
        torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]), rtol=1e-4, atol=1e-4)
    assert sum(fused_calls(model).values()) == 1 + (not batched)


def _replace(net):
    net.layers[1].weight = nn.Parameter(torch.eye(8))


def _hook(net):
    net.layers[1].register_forward_hook(lambda module, args, y: y * 2)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("change", "calls"), [(_replace, 2), (_hook, 1)])
def test_a_later_change_is_followed(change, calls):
    model, plain = twins(Field())
    agree(model, plain, torch.randn(5, 8))
    change(model), change(plain)
    agree(model, plain, torch.randn(5, 8))
    assert fused_calls(model) == {names(3): calls}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("depth", [2, 5])
def test_a_weight_that_is_tied_later_loses_its_name(depth):
    model, _ = twins(Field([8] * (depth + 1)))
    model(x := torch.randn(5, 8))
    assert fused_calls(model)
    model.layers[1].weight = model.layers[0].weight
    with pytest.raises(KeyError):
        model(x)


@pytest.mark.parametrize("way", ["optimize", "backend"])
def test_it_compiles_to_one_fused_graph(way, device, monkeypatch):
    torch.compiler.reset()
    ops.calls.clear()
    monkeypatch.setattr(private, "inductor", lambda module, *_: module)
    options = {"force": True, "backends": ["triton"]}
    model, plain = twins(Field([N_IN, WIDTH, N_OUT], by_slicing).to(device), **options)
    if way == "optimize":
        run = torch.compile(model, backend="eager", fullgraph=True)
    else:
        run = torch.compile(plain, backend=dynamo.backend, options=options, fullgraph=True)
    x = torch.randn(5, N_IN, device=device)
    with torch.no_grad():
        torch.testing.assert_close(run(x), plain(x))
    assert ops.calls == {"triton": 1}


@pytest.mark.usefixtures("reference")
def test_an_ordered_dict_is_returned_as_one():
    model, plain = twins(Net(lambda m, x: OrderedDict(z=m.b(m.a(x).relu()), x=x)))
    agree(model, plain, x := torch.randn(5, 8))
    assert type(model(x)) is OrderedDict and list(model(x)) == ["z", "x"]
    assert fused_calls(model) == {("a", "b"): 3}


def test_the_kernels_run_it_under_autocast_too(device):
    def cast(model, x):
        return step(model, x, torch.autocast(device.type, torch.float16)(model))

    pair = Twins(device, lambda: Field([N_IN, WIDTH, N_OUT]))
    assert pair.agree(cast, tolerance=4e-3)["output"].dtype is torch.float16


def two_layers(view, *, residual=False, add=torch.add):
    def body(m, x):
        y = add(add(x @ m.a.weight.T, view(m.a.bias)).tanh() @ m.b.weight.permute(1, 0), view(m.b.bias))
        return y + x if residual else y

    return twins(Net(body))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("view", "rank"),
    [
        (lambda b: b.unsqueeze(0), 2),
        (lambda b: b[None], 2),
        (lambda b: b[None, None, :], 3),
        (lambda b: b.view(1, -1), 2),
        (lambda b: torch.unsqueeze(b.reshape((1, 8)), dim=-2), 3),
    ],
)
def test_a_bias_with_leading_dimensions_is_fused_unless_it_widens_the_result(view, rank, residual):
    model, plain = two_layers(view, residual=residual)
    for dims in (rank + 1, rank, rank, rank, rank - 1):
        agree(model, plain, torch.randn(*[1] * (dims - 1), 8))
    assert fused_calls(model) == {("a", "b"): 4}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "view",
    [
        lambda b: b.unsqueeze(-1),
        lambda b: b.unsqueeze(1),
        lambda b: b[:, None],
        lambda b: b[..., None],
        lambda b: b[None, :1],
        lambda b: b.view(-1, 1),
        lambda b: b[None].unsqueeze(2),
        torch.no_grad()(lambda b: (b * 1)[None]),
    ],
)
def test_other_views_are_no_bias(view):
    model, plain = two_layers(view)
    agree(model, plain, torch.randn(8, 8))


@pytest.mark.usefixtures("reference")
def test_a_view_taken_without_grad_gets_no_gradient():
    def body(m, x):
        with torch.no_grad():
            bias = m.b.bias[None]
        return m.a(x).relu() @ m.b.weight.T + bias

    agree(*twins(Net(body)), torch.randn(5, 8))


@pytest.mark.usefixtures("reference")
def test_a_sum_in_place_raises_for_a_single_row():
    model, _ = two_layers(lambda b: b[None], add=lambda y, b: y.add_(b))
    model(torch.randn(1, 8))
    with pytest.raises(RuntimeError, match="broadcast"):
        model(torch.randn(8))


@pytest.mark.usefixtures("reference")
def test_a_reshape_may_take_away_the_rank_that_a_bias_needs():
    def body(m, x):
        return m.a(x).relu().view(8) @ m.b.weight.T + m.b.bias[None]

    agree(*twins(Net(body)), torch.randn(1, 8))


@pytest.mark.usefixtures("reference")
def test_another_name_for_the_product_sees_the_bias():
    def body(m, x):
        y = alias = x @ m.a.weight.T
        y += m.a.bias.unsqueeze(-2)
        return m.c(m.b(y.relu()).relu()), alias

    agree(*twins(Net(body)), torch.randn(5, 8))


@pytest.mark.usefixtures("reference")
def test_a_wider_bias_still_promotes():
    model, plain = two_layers(lambda b: b[None])
    x = torch.randn(5, 8)
    agree(model, plain, x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(x), plain(x))
    model.b.bias, plain.b.bias = (nn.Parameter(plain.b.bias.double()) for _ in range(2))
    agree(model, plain, x)
    assert fused_calls(model) == {("a", "b"): 1}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "rest",
    [
        lambda m, h: m.b(h) / h.size(0),
        lambda m, h: m.b(h).reshape(h.shape[0], -1) * h.shape[2],
        lambda m, h: m.b(h.flatten(0, 1)).unflatten(0, h.shape[:2]),
    ],
)
def test_shapes_after_such_a_bias_have_its_dimensions(rest):
    model, plain = twins(Net(lambda m, x: rest(m, (x @ m.a.weight.T + m.a.bias[None, None]).relu())))
    for shape in ((2, 5, 8), (5, 8), (8,)):
        agree(model, plain, torch.randn(shape))
    assert fused_calls(model) == {("a", "b"): 1}
