"""Blocks at the edges of what may be matched, beside their untouched twins."""

import copy
import functools
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.capture import private
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, fused_calls, reference_dispatchers, twins
from tests.hazards.twins import N_IN, ROWS, Twins, gradients, infer, through


def gate(m, x):
    return m.c(m.a(x).relu() * m.b(x))


@pytest.fixture
def _reference():
    with reference_dispatchers():
        yield


@pytest.fixture
def compiled(monkeypatch):
    """Compiles a model with our backend, less Inductor."""
    torch.compiler.reset()
    ops.calls.clear()
    monkeypatch.setattr(private, "inductor", lambda module, inputs, *_: aot_eager(module, inputs))
    return functools.partial(
        torch.compile, backend=dynamo.backend, options={"force": True, "backends": ["triton"]}
    )


@pytest.mark.usefixtures("_reference")
def test_a_norm_over_an_inputs_shape_follows_its_rank():
    model, plain = twins(Net(lambda m, x: m.b(F.layer_norm(m.a(x), x.shape))))
    agree(model, plain, torch.randn(8))
    agree(model, plain, torch.randn(3, 8))


@pytest.mark.usefixtures("_reference")
def test_chunks_may_be_sliced():
    def body(m, x):
        parts = m.wide(x).chunk(2, -1)
        return m.b(m.a(parts[0] * parts[1:][0]))

    model, plain = twins(Net(body, wide=nn.Linear(8, 16)))
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b"): 1}


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize("shape", [(), (1,), (1, 8)])
def test_a_parameter_that_broadcasts_ends_the_block(shape):
    model, plain = twins(Net(lambda m, x: x + m.gain * gate(m, x), gain=nn.Parameter(torch.randn(shape))))
    with torch.no_grad():
        agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b", "c"): 1}
    agree(model, plain, torch.randn(3, 8))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize("shape", [(), (3, 1), (8,), (3, 8)])
@pytest.mark.parametrize("join", [torch.add, torch.mul])
def test_a_tensor_that_may_broadcast_does_not_cost_a_gate(shape, join):
    model, plain = twins(Net(lambda m, x, other: x + join(other, gate(m, x))))
    agree(model, plain, torch.randn(3, 8), torch.randn(shape))
    assert fused_calls(model) == {("a", "b", "c"): 1}


def _product(parts):
    value, gate = parts
    return value * F.silu(gate)


def _by_its_own_width(h):
    half = h.shape[-1] // 2
    return F.silu(h[..., :half]) * h[..., half:]


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    "cut",
    [
        F.glu,
        nn.GLU(2),
        _by_its_own_width,
        lambda h: h[:, :, :8] * h[:, :, 8:],
        lambda h: _product(torch.chunk(h, chunks=2, dim=-1)),
        lambda h: _product(h.split(split_size=8, dim=-1)),
        lambda h: _product(torch.split(h, h.size(-1) // 2, -1)),
    ],
)
def test_ways_to_write_a_chunked_gate(cut):
    model, plain = twins(Net(lambda m, x: m.b(m.cut(m.wide(x))), wide=nn.Linear(8, 16), cut=cut))
    agree(model, plain, torch.randn(2, 3, 8))
    assert fused_calls(model) == {("wide", "b"): 1}


@pytest.mark.usefixtures("_reference")
def test_a_gate_follows_its_layers_width_and_its_own_axis():
    model, plain = twins(Net(lambda m, x: m.b(_by_its_own_width(m.wide(x))), wide=nn.Linear(8, 16)))
    agree(model, plain, torch.randn(3, 8))
    model.wide, model.b = plain.wide, plain.b = nn.Linear(8, 6), nn.Linear(3, 2)
    agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("wide", "b"): 2}

    model, plain = twins(Net(lambda m, x: m.b(F.glu(m.a(x), 1))))
    agree(model, plain, torch.randn(2, 4, 8))
    assert not fused_calls(model)


def _late_head(first, second=lambda m, h, y: m.c(h)):
    def body(m, x):
        h = m.a(x).tanh()
        y = first(m.b(h))
        return y, second(m, h, y)

    return Net(body, d=nn.Linear(8, 8), e=nn.Linear(8, 8))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    ("model", "fused"),
    [
        (_late_head(lambda y: y.softmax(-1)), ["abc"]),
        (_late_head(lambda y: y.view(y.shape[0], 2, 4).sum(-1).relu()), ["abc"]),
        (_late_head(lambda y: y.softmax(-1), lambda m, h, y: m.c(h).sigmoid() * y), ["abc"]),
        (_late_head(lambda y: y.softmax(-1), lambda m, h, y: m.e(m.d(m.c(h) + y).relu())), ["abc", "de"]),
        (_late_head(lambda y: y.softmax(-1), lambda m, h, y: m.c(h + y)), []),
        (_late_head(lambda y: y.softmax(-1).neg().mul_(2)), []),
        (_late_head(lambda y: F.dropout(y.softmax(-1)), lambda m, h, y: m.c(F.dropout(h))), []),
    ],
)
def test_ops_on_one_head_wait_for_the_next(model, fused):
    model, plain = twins(model)
    with torch.no_grad():  # In training, heads do not share a kernel.
        agree(model, plain, torch.randn(3, 8))
    assert sorted(map("".join, fused_calls(model))) == fused
    agree(model, plain, torch.randn(3, 8))


@pytest.mark.usefixtures("_reference")
def test_an_op_waits_for_one_block_only():
    def body(m, x):
        h, g = m.a(x).tanh(), m.d(x).tanh()
        ratio = m.b(h) / m.e(g)
        return ratio, m.f(g), m.c(h)

    model, plain = twins(Net(body, **{name: nn.Linear(8, 8) for name in "def"}))
    with torch.no_grad():
        agree(model, plain, torch.randn(3, 8))
    assert fused_calls(model) == {("a", "b", "c"): 1}
    agree(model, plain, torch.randn(3, 8))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    "norm",
    [
        lambda m, h: F.layer_norm(h, m.gain.shape, m.gain, None, 1e-5),
        lambda m, h: m.gain * (h * torch.rsqrt(h.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6)),
    ],
)
def test_ways_to_write_a_norm(norm):
    model, plain = twins(Net(lambda m, x: m.b(m.a(norm(m, x))), gain=nn.Parameter(torch.rand(8))))
    agree(model, plain, torch.randn(3, 8))
    (entry,) = mlpfuse.activity(model).chains
    assert entry.extras and entry.calls == {"reference": 1}


def _gemma(gain=lambda w: 1.0 + w.float()):
    def body(m, x):
        h = m.a(x)
        y = h.float()
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        return m.b((y * gain(m.offset)).type_as(h))

    return Net(body, offset=nn.Parameter(torch.randn(8) / 300))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemmas_norm_adds_one_to_its_weight_in_fp32(dtype):
    model, plain = twins(_gemma().to(dtype))
    if dtype is torch.float32:
        agree(model, plain, torch.randn(30, 8))
    with torch.no_grad():
        torch.testing.assert_close(model(x := torch.randn(30, 8).to(dtype)), plain(x), rtol=0, atol=1e-6)
    (entry,) = mlpfuse.activity(model).chains
    assert (entry.layers, entry.extras, set(entry.calls)) == (("a", "b"), ("RMSNorm",), {"reference"})


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    "gain",
    [
        lambda w: 2.0 + w.float(),
        lambda w: 1.0 - w.float(),
        lambda w: torch.add(w.float(), 1.0, alpha=2),
        lambda w: 1.0 + w[:1].float(),
        torch.no_grad()(lambda w: 1.0 + w.float()),
    ],
)
def test_other_gains_are_not_gemmas(gain):
    agree(*twins(_gemma(gain)), torch.randn(3, 8))


def _changed_piece(x, y, h):
    inner = torch.cat([x, y], -1)
    y.add_(1)
    return torch.cat([h, inner], -1)


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    ("join", "width", "fused"),
    [
        (lambda x, y, h: torch.cat([torch.cat([h, y], -1), x], -1), 19, True),
        (lambda x, y, h: torch.cat([h, torch.cat([y, torch.cat([y, x], -1)], -1)], -1), 22, True),
        (lambda x, y, h: torch.cat([inner := torch.cat([h, y], -1), inner], -1), 22, True),
        (lambda x, y, h: torch.cat([h, torch.cat([y, y, y, x], -1)], -1), 25, True),
        (lambda x, y, h: torch.cat([h, torch.cat([y[:1], y[1:]], 0)], -1), 11, True),
        (_changed_piece, 19, False),
    ],
)
def test_nested_concatenations_are_one(join, width, fused):
    model, plain = twins(Net(lambda m, x, y: m.out(join(x, y, m.a(x).relu())), out=nn.Linear(width, 4)))
    agree(model, plain, torch.randn(3, 8), torch.randn(3, 3))
    assert fused_calls(model) == ({("a", "out"): 1} if fused else {})


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(("n_in", "width"), [(1, 8), (8, 1)])
def test_one_channel_keeps_pytorchs_memory_format_and_mask(n_in, width):
    layers = nn.Conv2d(n_in, width, 1), nn.ReLU(), nn.Conv2d(width, 4, 1), nn.Dropout(0.5)
    model, plain = twins(nn.Sequential(*layers))
    x = torch.randn(2, 3, 5, n_in).movedim(-1, 1)
    agree(model, plain, x)
    assert model(x).stride() == plain(x).stride()
    agree(model, plain, torch.randn(x.shape))
    assert fused_calls(model)


def _convolutions(body):
    layers = {"up": nn.Conv2d(8, 16, 1), "down": nn.Conv2d(16, 4, 1), "one": nn.Conv2d(16, 1, 1)}
    return twins(Net(body, join=nn.Conv2d(9, 4, 1), drop=nn.Dropout(0.5), **layers))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (lambda m, x: m.down(m.drop(m.up(x).relu())), 4),
        (lambda m, x: m.down(m.up(x).relu()).contiguous(), 4),
        (lambda m, x: m.down(m.drop(m.up(x).relu().contiguous())), 0),
        (lambda m, x: m.down(m.up(x).relu()).contiguous(memory_format=torch.channels_last), 4),
        (lambda m, x: m.one(m.up(x).relu()).sigmoid(), 3),
        (lambda m, x: m.drop(m.join(torch.cat([x, m.one(m.up(x)).sigmoid()], 1))), 3),
    ],
)
def test_convolutions_have_pytorchs_strides_and_masks_on_any_input(body, fused):
    model, plain = _convolutions(body)
    for x in (
        torch.randn(2, 8, 3, 5),
        torch.randn(2, 3, 5, 8).movedim(-1, 1),
        torch.randn(3, 5, 8).permute(2, 0, 1).unsqueeze(0),
        torch.randn(1, 15, 8).transpose(1, 2).reshape(1, 8, 3, 5),
        torch.randn(2, 15, 8).transpose(1, 2).unsqueeze(-1),
    ):
        found = []
        for one in (model, plain):
            torch.manual_seed(0)
            found.append(one(x))
        torch.testing.assert_close(*found, check_stride=True)
    assert sum(fused_calls(model).values()) == fused


@pytest.mark.usefixtures("_reference")
def test_a_chain_does_not_swallow_a_change_of_memory_format():
    model, plain = twins(Net(lambda m, x: m.b(m.a(x).relu()).contiguous(memory_format=torch.channels_last)))
    x = torch.randn(2, 3, 5, 8)
    torch.testing.assert_close(model(x), plain(x), check_stride=True)
    assert fused_calls(model) == {("a", "b"): 1}


def test_heads_that_share_only_a_trained_sum_keep_separate_graphs(device):
    def heads(m, x):
        h = m.a(x) + m.shift
        return m.b(h), m.c(h)

    def separately(model, x):
        for y in model(x):
            y.sum().backward()
        return gradients(model)

    pair = Twins(device, lambda: Net(heads, shift=nn.Parameter(torch.randn(8))), run=infer)
    pair.change(lambda model: model.a.requires_grad_(False))
    pair.agree(separately, fused=False)


def test_a_residual_may_come_from_inference_mode(device):
    with torch.inference_mode():
        shortcut = torch.randn(ROWS, N_IN, device=device)
    pair = Twins(
        device, lambda: Net(lambda m, x, y: m.b(m.a(x).relu()) + y), run=through(lambda m, x: m(x, shortcut))
    )
    pair.agree(through(lambda m, x: checkpoint(lambda x: m(x, shortcut), x, use_reentrant=False)))


def test_an_unused_head_gets_no_gradient_under_compile(device):
    def heads(m, x):
        h = m.d(m.a(x).tanh() * x).tanh()
        return m.b(h), m.c(h)

    torch.compiler.reset()
    pair = Twins(device, lambda: Net(heads, d=nn.Linear(8, 8)), run=infer)
    first = torch.compile(lambda x: pair.model(x)[0], backend="aot_eager", fullgraph=True)
    found = pair.agree(through(lambda model, x: first(x) if model is pair.model else model(x)[0]))
    assert found["c.weight"] is None


def test_the_backend_does_not_take_a_wider_residual_for_autocast(device, compiled):
    def body(m, x):
        return x + gate(m, (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).half())

    plain, x = Net(body).to(device).half(), torch.randn(3, 8, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(copy.deepcopy(plain))(x), plain(x))


def test_the_backend_fuses_glu_and_moves_ops_behind_the_heads(device, compiled):
    def body(m, x):
        h = F.glu(m.wide(x))
        return m.b(h).softmax(-1), m.c(h)

    plain, x = Net(body, wide=nn.Linear(8, 16)).to(device), torch.randn(3, 8, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(copy.deepcopy(plain))(x), plain(x))
    assert ops.calls == {"triton": 1}


def test_the_backend_lets_one_block_make_anothers_parameter(device, compiled):
    plain = Net(lambda m, x: gate(m, F.layer_norm(x, (8,), gate(m, x[0])))).to(device)
    x = torch.randn(3, 8, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(copy.deepcopy(plain))(x), plain(x))
    assert ops.calls == {"triton": 2}


def test_the_kernels_run_gemmas_norm_under_autocast(device):
    model, plain = twins(_gemma().to(device), backends=["triton"])
    x = torch.randn(30, 8, device=device)
    with torch.autocast(device.type, torch.float16):
        outputs = [net(x) for net in (model, plain)]
    grads = [torch.autograd.grad(y.sum(), net.offset) for y, net in zip(outputs, (model, plain), strict=True)]
    torch.testing.assert_close((outputs[0], grads[0]), (outputs[1], grads[1]), rtol=4e-3, atol=4e-3)
    assert fused_calls(model) == {("a", "b"): 1}


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize("order", [*permutations(range(4))])
def test_convolutions_on_a_permuted_input(order):
    model, plain = _convolutions(lambda m, x: m.drop(m.join(torch.cat([x, m.one(m.up(x).relu())], 1))))
    x = torch.randn([(2, 8, 3, 5)[at] for at in order]).permute([*map(order.index, range(4))])
    agree(model, plain, x)
    assert model(x).stride() == plain(x).stride() and bool(fused_calls(model)) == (order != (0, 2, 3, 1))


@pytest.mark.usefixtures("_reference")
@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize(
    "factor",
    [
        lambda y, out: torch.rsqrt(torch.add(torch.mean(y**2, -1, True), 2, 0.5)),
        lambda y, out: torch.rsqrt(torch.mean(y**2, -1, True, out=out) + 1e-5),
        lambda y, out: torch.rsqrt(torch.mean(y**2, -1, True) + 1e-5, out=out),
    ],
)
@torch.no_grad()
def test_a_written_out_norm_with_further_arguments_is_no_norm(factor):
    model, plain = twins(Net(lambda m, x, out: m.b((y := m.a(x)) * factor(y, out))))
    agree(model, plain, torch.randn(5, 8), torch.zeros(5, 1))


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize("activate", [F.leaky_relu_, F.elu_])
def test_a_negative_slope_in_place_raises_as_in_pytorch(activate):
    for net in twins(Net(lambda m, x: m.b(activate(m.a(x), -0.5)))):
        with pytest.raises(RuntimeError, match="negative slope"):
            net(torch.randn(5, 8)).sum().backward()


def _subtracted_in_place(m, x):
    y = m.b(m.a(x).relu())
    y -= x
    return y


@pytest.mark.parametrize("body", [lambda m, x: x - m.c(m.a(x).tanh().sub(m.b(x))), _subtracted_in_place])
def test_differences(device, body):
    model, plain = twins(Net(body).to(device))
    agree(model, plain, torch.randn(5, 8, device=device, requires_grad=True))
    assert [one.extras for one in mlpfuse.activity(model).chains if one.is_fused] == [("residual",)]


@pytest.mark.usefixtures("_reference")
def test_a_difference_that_would_show_a_saturated_sigmoid_stays_outside():
    model, plain = twins(Net(lambda m, x, target: target - m.b(m.a(x).relu()).sigmoid()))
    agree(model, plain, torch.randn(5, 8), torch.ones(5, 8))
    assert [one.extras for one in mlpfuse.activity(model).chains if one.is_fused] == [()]


@pytest.mark.usefixtures("_reference")
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, y: F.gelu(m.down(F.gelu(m.up(x))) + m.skip(y)),
        lambda m, x, y: m.drop(m.skip(y) - m.down(m.up(x).relu())),
        lambda m, x, y: m.down(m.drop(m.up(y).relu())) * m.skip(x),
    ],
)
def test_a_sum_of_two_memory_formats_has_that_of_its_first_operand(body):
    layers = {"up": nn.Conv2d(8, 16, 1), "down": nn.Conv2d(16, 4, 1), "skip": nn.Conv2d(8, 4, 1)}
    model, plain = twins(Net(body, drop=nn.Dropout(0.5), **layers))
    for batch, height in ((2, 3), (1, 3), (2, 1)):
        pair = torch.randn(batch, 8, height, 5), torch.randn(batch, height, 5, 8).permute(0, 3, 1, 2)
        for given in (pair, pair[::-1]):
            agree(model, plain, *given)
            assert model(*given).stride() == plain(*given).stride()
    assert [count for layers, count in fused_calls(model).items() if len(layers) == 3] == [8]


@pytest.mark.parametrize("order", [1, -1])
def test_fnos_residual_on_a_permuted_input_in_the_kernels(device, order):
    layers = {name: nn.Conv2d(8, 8, 1) for name in ("up", "down", "skip")}
    net = Net(lambda m, x, y: F.gelu(m.down(F.gelu(m.up(x))) + m.skip(y)), **layers)
    model, plain = twins(net.to(device))
    given = torch.randn(2, 8, 3, 5, device=device), torch.randn(2, 3, 5, 8, device=device).permute(0, 3, 1, 2)
    agree(model, plain, *given[::order])
    assert model(*given[::order]).stride() == plain(*given[::order]).stride()
    assert fused_calls(model) == {("up", "down", "skip"): 2}
