"""Whole blocks under torch.compile: with chains, encodings and indices inside, and masks from a seed."""

import copy

import pytest
import torch
from torch import cat, nn
from torch._dynamo.backends.debugging import aot_eager

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.backends.triton import masks
from mlpfuse.capture import private
from mlpfuse.cli.bench.workloads import octaves
from mlpfuse.runtime import ops
from tests.capture.helpers import Net, mlp
from tests.chains import needs_hopper
from tests.hazards.test_inductor import QUICK_ON_A_CPU
from tests.hazards.twins import assert_same, cotangent, fuse
from tests.kernels.emulator import cuda_kernels  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    torch.compiler.reset()
    ops.calls.clear()
    monkeypatch.setattr(ops, "_segments", {})


def fused_kinds():
    return [{op.kind for op in one.workload.graph.ops} for one in ops._segments.values()]


def passing(m, h, e, i, j):
    e = m.norm(m.edges(cat([octaves(e, 2), h[i]], -1)))
    total = torch.zeros_like(h).scatter_add_(0, j[:, None].expand(-1, 8), e)
    return total.softmax(-1), cat([e, e], -1)


def network(device):
    return Net(passing, edges=mlp(18, 16, 8), norm=nn.LayerNorm(8)).to(device)


def results(net, call, nodes, edges, device):
    torch.manual_seed(edges)
    h, e = (torch.randn(shape, device=device, requires_grad=True) for shape in ((nodes, 8), (edges, 2)))
    outputs = call(h, e, *torch.randint(nodes, (2, edges), device=device))
    wanted = [h, e, *net.edges.parameters(), *net.norm.parameters()]
    return *outputs, *torch.autograd.grad(outputs, wanted, [*map(cotangent, outputs)])


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("way", ["optimize", "backend"])
@torch._inductor.config.patch(QUICK_ON_A_CPU)
def test_message_passing_is_one_op_for_graphs_of_any_size(device, way, monkeypatch):
    plain, options = network(device), {"force": True, "backends": ["cuda"]}
    model = copy.deepcopy(plain)
    if way == "optimize":
        fast = torch.compile(mlpfuse.optimize(model, **options), fullgraph=True, dynamic=True)
    else:
        monkeypatch.setattr(private, "inductor", lambda module, inputs, *_: aot_eager(module, inputs))
        fast = torch.compile(model, fullgraph=True, dynamic=True, backend=dynamo.backend, options=options)
    for sizes in ((5, 11), (7, 70)):
        assert_same(results(model, fast, *sizes, device), results(plain, plain, *sizes, device), 1e-4)
    assert ops.calls == {"cuda": 2, "cuda backward": 2}
    assert all({"gather", "encode", "layer_norm", "index_add"} <= one for one in fused_kinds())
    for sizes in ((9, 3), (4, 0)):  # With more nodes than edges, PyTorch gathers and sums.
        assert_same(results(model, fast, *sizes, device), results(plain, plain, *sizes, device), 1e-4)


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_indices_whose_number_depends_on_the_data_stay_outside(device):
    def body(m, h):
        i = (h[:, 0] > 0).nonzero()[:, 0]
        return h.index_add(0, i, m.net(h[i]))

    plain, h = Net(body, net=mlp(8, 16, 8)).to(device), torch.randn(9, 8, device=device)
    options = {"force": True, "backends": ["cuda"]}
    fast = torch.compile(copy.deepcopy(plain), fullgraph=True, backend=_without_inductor(options))
    with torch.no_grad():
        for x in (h, -h.abs()):
            assert_same(fast(x), plain(x))
    assert fused_kinds() == [{"input", "linear", "activate"}]


def _without_inductor(options):
    def backend(module, inputs):
        dynamo.fuse(module, dynamo.check_options(**options))
        return aot_eager(module, inputs)

    return backend


def twice(device):
    """Ones pass through identities, so that the results and the gradient show the masks."""
    net = Net(lambda m, x: [m.b(m.drop(m.a(x))) for _ in range(2)], drop=nn.Dropout(0.25)).to(device)
    for layer in (net.a, net.b):
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    return net


@torch._inductor.config.patch(QUICK_ON_A_CPU)
def test_under_inductor_each_call_has_a_mask_of_its_own_and_a_seed_repeats_them(device, monkeypatch):
    seeds, draw = [], masks.draw
    monkeypatch.setattr(masks, "draw", lambda own, *rest: seeds.append(int(own)) or draw(own, *rest))
    fast, found = torch.compile(fuse(twice(device)), fullgraph=True), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        first, second = fast(x := torch.ones(33, 8, device=device, requires_grad=True))
        torch.testing.assert_close(torch.autograd.grad(first.sum() + second.sum(), x)[0], first + second)
        torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3], device=device))
        found += first, second
    assert len({str(one.tolist()) for one in found}) == len({*seeds}) == 4 and seeds[:2] == seeds[4:]


def test_without_inductor_the_masks_are_eagers(device):
    plain, x, found = twice(device), torch.ones(33, 8, device=device), []
    for call in (torch.compile(fuse(copy.deepcopy(plain)), backend="aot_eager", fullgraph=True), plain):
        torch.manual_seed(0)
        found.append(call(x))
    assert_same(*found)
    assert ops.calls["triton"] == 2


@pytest.mark.parametrize("rate", [1e-3, 0.1, 0.75])
def test_a_mask_drops_at_its_rate_and_its_flags_are_independent(device, rate):
    seeds, count = torch.tensor([2**40 + 5, 5], device=device), 199 * 1003
    first, second = (~masks.draw(seeds, at, (199, 1003), rate).flatten() for at in (0, 1))
    assert first.dtype is torch.bool and len(first) == count and first.view(torch.uint8).max() == 1
    pairs = [first & other for other in (second, *(first.roll(step) for step in (1, 2, 3, 4, 4096)))]
    for flags, chance in ((first, rate), *((pair, rate**2) for pair in pairs)):
        assert abs(flags.sum() - chance * count) < 5 * (chance * count) ** 0.5
    assert masks.draw(seeds, 0, (0, 3), rate).shape == (0, 3)


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
def test_a_shared_encoding_follows_its_frequency(device):
    def body(m, x):
        code = cat([(x * m.w).sin(), (x * m.w).cos()], -1)
        return m.net(code), m.b(code)

    plain, x = Net(body, net=mlp(8, 16, 8), w=1.0).to(device), torch.randn(5, 4, device=device)
    fast = torch.compile(
        plain, dynamic=True, backend=_without_inductor({"force": True, "backends": ["cuda"]})
    )
    for plain.w in (3.0, 5.0):
        with torch.no_grad():
            assert_same(fast(x), plain(x), 1e-4)
    assert sum("encode" in one for one in fused_kinds()) == 2


@needs_hopper
@pytest.mark.usefixtures("cuda_kernels")
@torch._inductor.config.patch(QUICK_ON_A_CPU)
def test_under_inductor_a_state_may_change_after_a_block_has_read_it(device):
    def body(m, x):
        y = m.net(cat([x, m.state], -1))
        m.state.copy_(y.detach())
        return y

    plain = Net(body, net=mlp(16, 16, 8))
    plain.register_buffer("state", torch.randn(7, 8))
    model, x = copy.deepcopy(plain.to(device)), torch.randn(7, 8, device=device)
    fast = torch.compile(mlpfuse.optimize(model, force=True, backends=["cuda"]), fullgraph=True)
    pairs = (model, fast(x)), (plain, plain(x))
    assert_same(*(torch.autograd.grad(y, [*net.net.parameters()], cotangent(y)) for net, y in pairs), 1e-4)
    assert ops.calls["cuda backward"] == 1 and "concat" in fused_kinds()[0]
