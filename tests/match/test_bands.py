"""Encodings whose frequencies or centres are tensors, beside their untouched twins."""

import math

import pytest
import torch
from torch import cat, cos, nn, sin, stack

import mlpfuse
from mlpfuse.match.blocks import operands
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, agree, mlp, twins
from tests.derivatives.conftest import backend  # noqa: F401 (the CUDA kernels, or their stand-in)
from tests.derivatives.stand_in import programs

BANDS = 4


def fused(model):
    """What each block that ran fused holds."""
    return [one.extras for one in mlpfuse.activity(model).chains if one.calls.keys() - {"torch"}]


def field(encode, x, body=lambda m, code: m.net(code), **buffers):
    net = Net(lambda m, x: body(m, encode(m, x)))
    buffers = {
        "f": torch.rand(BANDS) * 9,
        "whole": 2 ** torch.arange(BANDS),
        "w": -torch.rand(BANDS),
        "column": torch.rand(BANDS, 1),
    } | buffers
    for name, value in buffers.items():
        net.register_buffer(name, value)
    net.net, net.other = (mlp(encode(net, x).shape[-1], 16, 4, act=nn.Tanh) for _ in range(2))
    return net


def flattened(m, x):
    z = (x[..., None] * m.f).flatten(-2)
    return cat([x, z.sin(), z.cos()], -1)


def shifted(m, x):
    z = torch.reshape(x[..., None, :] * m.whole[:, None], [*x.shape[:-1], BANDS * 3])
    return cat([x, sin(cat([z, z + 0.5 * math.pi], dim=-1))], dim=-1)


def made_in_the_call(m, x):
    z = (2 * math.pi * x)[..., None] * 2 ** torch.linspace(0, 3, BANDS, device=x.device)
    z = z.view(*z.shape[:-2], -1)
    return cat([sin(cat([z, z + math.pi / 2.0], dim=-1)), x], dim=-1)


def interleaved(m, x):
    z = x.unsqueeze(-1) * 2 ** torch.arange(BANDS) * math.pi
    return stack([sin(z), cos(z)], -1).reshape(x.size(0), -1)


def by_coordinate(m, x):
    z = m.f.view(1, 1, -1) * x[:, :, None]
    return cat([cos(z), sin(z)], 2).view(-1, 6 * BANDS)


def transposed(m, x):
    z = (x[..., None] * m.f).transpose(-1, -2)
    return stack([sin(z), cos(z)], -2).flatten(-3)


def by_loop(m, x):
    return cat([x] + [wave(frequency * x) for frequency in m.f for wave in (sin, cos)], -1)


def of_time(m, x):
    z = x[:, 0, None] * m.f[None]
    return cat([sin(z), cos(z)], -1)


def by_turns(m, x):
    z = x[:, :1] * m.f[None, :] * 2 * math.pi
    return cat([sin(z), cos(z)], -1)


def in_half_turns(m, x):
    return cat([wave(frequency * math.pi * x) for frequency in m.whole for wave in (sin, cos)], -1)


def from_a_column(m, x):
    return sin(1.7 * m.column[None] * x[:, None] * 3).flatten(1)


def listed(m, x):
    return sin(x[..., None] * torch.tensor([1, 2, 4.5], device=x.device)).flatten(-2)


def decaying(m, x):
    return sin(x[..., None] * torch.exp(-0.3 * torch.arange(start=1, end=5))).flatten(-2)


SPELLINGS = [flattened, shifted, made_in_the_call, interleaved, by_coordinate, transposed, by_loop, of_time]
SPELLINGS += [by_turns, listed, decaying, in_half_turns, from_a_column]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("encode", SPELLINGS)
def test_spellings_give_pytorchs_own_bits(encode):
    x = 100 * torch.randn(7, 3)
    model, plain = twins(field(encode, x))
    agree(model, plain, x.requires_grad_())
    for net in (model, plain):
        net.f.mul_(3)
    assert torch.equal(model(x), plain(x))
    assert fused(model) == [("encoding",)]


def _other_rows(m, x):
    return sin(x[..., None] * m.f).transpose(0, 1).reshape(x.size(0), -1)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "encode",
    [
        _other_rows,
        lambda m, x: sin(x[..., None] * 3 * m.f * 5).flatten(-2),
        lambda m, x: sin(x * m.f[:3]),
        lambda m, x: cat([sin(m.f[k] * (k + 1.5) * x) for k in range(BANDS)], -1),
        lambda m, x: sin(x[..., None] * m.f).flatten(-2)[:, :3] + x.sin(),
        lambda m, x: sin(x[..., None] * m.f + m.w).flatten(-2),
        lambda m, x: sin((x[..., None] * m.f + 1) * 2).flatten(-2),
        lambda m, x: sin(x[..., None] * m.f).cos().flatten(-2),
        lambda m, x: (x[..., None] * m.f).sin_().flatten(-2),
        lambda m, x: cat([sin(m.f[k] * x) for k in (0, 2, 1, 3)], -1),
        lambda m, x: cat([sin(frequency * x) for frequency in m.f] + [2 * x], -1).tanh(),
    ],
)
def test_what_is_no_encoding_is_left_to_pytorch(encode):
    x = torch.randn(6, 3)
    model, plain = twins(field(encode, x))
    agree(model, plain, x)
    assert fused(model) and not any("encoding" in extras for extras in fused(model))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("shape", "encoded"), [((2, 4, 3), True), ((3,), False), ((1, 2, 1, 2, 3), False)])
def test_other_ranks(shape, encoded):
    model, plain = twins(field(flattened, x := torch.randn(shape)))
    agree(model, plain, x)
    assert fused(model) == [("encoding",) * encoded]


@pytest.mark.usefixtures("reference")
def test_an_order_that_depends_on_the_rank_is_fused_only_where_it_holds():
    def encode(m, x):
        z = x[..., None] * m.f
        return cat([sin(z), cos(z)], 2).reshape(*x.shape[:-1], -1)

    model, plain = twins(field(encode, torch.randn(5, 3)))
    for shape in ((5, 3), (2, 5, 3)):
        agree(model, plain, torch.randn(shape))
    assert ("encoding",) in fused(model)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("encode", "shape"),
    [
        (lambda m, x: sin(x[..., None] * m.f * len(x)).flatten(-2), (7, 3)),
        (lambda m, x: sin(x[:, :, :, None] * m.f + x.shape[1]).flatten(-2), (2, 7, 3)),
        (lambda m, x: sin(x[..., None] * m.f).reshape(-1, 2, 12), (3, 4, 3)),
        (lambda m, x: sin(x[..., None] * m.f).view(x.size(0), 1, -1, 12), (2, 4, 4, 3)),
        (lambda m, x: sin(x[..., None] * m.f).transpose(1, 2).reshape(*x.shape[:-1], -1), (2, 4, 4, 3)),
    ],
)
def test_nothing_is_taken_from_the_sizes_that_the_matcher_tries(encode, shape):
    model, plain = twins(field(encode, x := torch.randn(shape)))
    agree(model, plain, x)
    assert fused(model) == [()]


@pytest.mark.usefixtures("reference")
def test_frequencies_that_are_trained_stay_in_pytorch():
    net = field(flattened, x := torch.randn(5, 3))
    net.f = nn.Parameter(net.f)
    model, plain = twins(net)
    agree(model, plain, x)
    assert fused(model) == [()]


@pytest.mark.usefixtures("reference")
def test_frequencies_that_are_laid_out_anew_are_declined():
    model, plain = twins(field(from_a_column, x := torch.randn(5, 3), column=torch.rand(3, 1)))
    agree(model, plain, x)
    model.column = model.column.T
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(x)


@pytest.mark.usefixtures("reference")
def test_two_encodings_by_one_scalar_that_each_reads_for_itself():
    def encode(m, x):
        return cat([sin(x.exp() * m.rate), cos(x.tanh() * m.rate)], -1)

    model, plain = twins(field(encode, x := torch.randn(5, 3), rate=torch.tensor(2.5)))
    agree(model, plain, x)
    assert "encoding" in fused(model)[0]


class Embedder:
    """As in nerf-pytorch. Each frequency is a view of one element."""

    def __init__(self):
        self.bands = 2.0 ** torch.linspace(0, BANDS - 1, BANDS)
        self.parts = [lambda x: x]
        self.parts += [lambda x, f=f, wave=wave: wave(x * f) for f in self.bands for wave in (sin, cos)]

    def embed(self, x):
        return cat([part(x) for part in self.parts], -1)


def embedded(device="cpu", **options):
    """The twins share the embedder."""
    with torch.device(device):
        embedder = Embedder()
        net = Net(lambda m, x: m.net(embedder.embed(x)), net=mlp(3 + 6 * BANDS, 16, 4, act=nn.Tanh))
        return *twins(net, **options), embedder, torch.randn(7, 3, requires_grad=True)


def _set(embedder, value, *places):
    for at in places:
        embedder.parts[at].__defaults__ = (value, embedder.parts[at].__defaults__[1])


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("change", "encoded"),
    [
        (lambda e: e.bands.mul_(1.5), True),
        (lambda e: setattr(e.parts[1].__defaults__[0], "data", torch.tensor(7.0)), True),
        (lambda e: _set(e, torch.tensor(5), *range(1, len(e.parts))), True),
        (lambda e: _set(e, torch.tensor(5.3).half(), 3, 4), False),
        (lambda e: _set(e, torch.tensor(5.0), 4), False),
        (lambda e: _set(e, torch.rand(3), 3, 4), False),
        (lambda e: _set(e, torch.tensor(5.0, requires_grad=True), 3, 4), False),
    ],
)
def test_frequencies_in_closures_are_read_at_each_call(change, encoded):
    model, plain, embedder, x = embedded()
    agree(model, plain, x)
    change(embedder)
    agree(model, plain, x)
    (entry,) = (one for one in mlpfuse.activity(model).chains if "encoding" in one.extras)
    assert entry.calls["reference"] == 1 + encoded


@pytest.mark.parametrize("compiled", [False, True])
def test_frequencies_in_closures_in_the_kernels(device, compiled):
    model, plain, embedder, x = embedded(device, backends=["cuda"])
    torch.compiler.reset()
    ops.calls.clear()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for _ in range(2):
        agree(run, plain, x)
        embedder.bands.mul_(0.7)
    assert fused(model) == [("encoding",)] or (compiled and ops.calls["cuda"] == 2)


def test_frequencies_on_the_cpu_are_uploaded_once_for_each_set_of_values():
    vector, x = torch.rand(BANDS), torch.empty(7, 3, device="meta")
    with torch.inference_mode():
        first = operands.beside(vector, x)
    assert first.is_meta and not first.is_inference() and operands.beside(vector.clone(), x) is first
    assert operands.beside(vector.add_(1), x) is not first
    assert operands.beside(vector.requires_grad_(), x) is vector


def gaussians(m, x):
    return torch.exp(-10 * (x[:, :1] - m.f) ** 2)


def smeared(m, x):
    distance = x.norm(dim=-1).view(-1, 1) - m.f.view(1, -1)
    return torch.exp(-0.3 * torch.pow(distance, 2))


def with_widths(m, x):
    return (-0.5 / torch.pow(m.w, 2) * (m.f - x[..., 0, None]).square()).exp()


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "encode", [gaussians, smeared, with_widths, lambda m, x: (-(((x[:, :1] - m.f) / 3) ** 2) / 2).exp()]
)
def test_radial_bases(encode, trained):
    net = field(encode, x := 9 * torch.rand(7, 3))
    if trained:
        net.f, net.w = nn.Parameter(net.f), nn.Parameter(net.w - 1)
    model, plain = twins(net)
    agree(model, plain, x.requires_grad_())
    assert fused(model) == [("radial basis",)]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    "encode",
    [
        lambda m, x: torch.exp(-((x[:, :1] - m.f) ** 2) + 1),
        lambda m, x: torch.exp(-(x[:, :1] - m.f).abs()),
        lambda m, x: torch.exp(((x[:, :1] - m.f) * m.w) ** 2 * -1),
        lambda m, x: torch.exp(-((x[:, [0, 1, 2, 0]] - m.f) ** 2)),
    ],
)
def test_what_is_no_radial_basis_is_left_to_pytorch(encode):
    model, plain = twins(field(encode, x := torch.rand(6, 3)))
    agree(model, plain, x)
    assert fused(model) and not any("radial basis" in extras for extras in fused(model))


def _twice(m, code):
    return m.net(code).sum(0), m.other(code).sum(0)


class _Counted(torch.autograd.profiler.profile):
    def count(self, op):
        return sum(event.name == f"aten::{op}" for event in self.function_events)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_blocks_that_share_an_encoding_each_compute_it_in_fp32(device, dtype):
    net = field(gaussians, x := 9 * torch.rand(7, 3), _twice).to(device, dtype)
    model, plain = twins(net, backends=["cuda"])
    x = x.to(device, dtype)
    torch.testing.assert_close(model(x), plain(x), rtol=2e-3, atol=2e-3)
    assert fused(model) == [("radial basis",) * (dtype is torch.float32)] * 2


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(("trained", "count"), [(False, 2), (True, 1)])
def test_pytorch_computes_a_shared_encoding_only_if_it_is_needed_and_then_once(trained, count):
    net = field(flattened, x := torch.rand(7, 3), _twice)
    net.f = nn.Parameter(net.f, trained)
    model, plain = twins(net)
    agree(model, plain, x)
    with _Counted() as events:
        model(x)
    # Here the blocks run on torch ops, so each counts.
    assert events.count("sin") == count and fused(model) == [("encoding",) * (not trained)] * 2


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("changed", ["x", "f"])
def test_a_shared_encoding_does_not_wait_past_a_change(changed):
    def body(m, x):
        code = flattened(m, x)
        first = m.net(code).sum(0)
        (x if changed == "x" else m.f).mul_(2)
        return first, m.other(code)

    net = field(flattened, x := torch.rand(7, 3))
    net.body = body
    model, plain = twins(net)
    agree(model, plain, x)
    assert fused(model) == [(), ()]


@pytest.mark.parametrize("encode", [shifted, with_widths])
def test_higher_derivatives(device, encode):
    x = torch.rand(8, 3)
    net = field(encode, x, f=torch.rand(BANDS))
    (model, plain), x = twins(net.to(device), backends=["cuda"]), x.to(device).requires_grad_()

    def step(net):
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, net.net[0].weight])

    for _ in range(3):
        with programs() as seen:
            pairs = zip(step(model), step(plain), strict=True)
        assert all((ours - theirs).norm() <= 1e-4 * theirs.norm() for ours, theirs in pairs)
    assert seen and all(seen) and len(fused(model)[0]) == 1
