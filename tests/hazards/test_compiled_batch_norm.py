"""Blocks with BatchNorm in training under torch.compile, beside their compiled or eager twins."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.backends import check
from mlpfuse.options import Options
from mlpfuse.runtime import compiling, ops
from mlpfuse.runtime.describe import Site
from tests.backends.test_cuda_graph import trained
from tests.blocks import points
from tests.capture.helpers import Net
from tests.chains import ON_GPU, needs_hopper
from tests.hazards.test_compiled_blocks import _afresh, _without_inductor, fused_kinds  # noqa: F401
from tests.hazards.test_inductor import QUICK_ON_A_CPU
from tests.hazards.twins import assert_same, cotangent
from tests.kernels.emulator import cuda_kernels  # noqa: F401

pytestmark = [
    needs_hopper,
    pytest.mark.usefixtures("cuda_kernels"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
both_ways = pytest.mark.parametrize("way", ["optimize", "backend"])
OPTIONS = {"force": True, "backends": ["cuda"]}


def pooled(m, x):
    return m.net(x).amax(2)


def network(device, body=pooled, **norm):
    """A bias before a norm would have no gradient to compare."""
    first, second = nn.Conv1d(3, 20, 1, bias=False), nn.Conv1d(20, 6, 1, bias=False)
    parts = first, nn.BatchNorm1d(20, **norm), nn.ReLU(), second, nn.BatchNorm1d(6, momentum=0.3), nn.ReLU()
    return Net(body, net=nn.Sequential(*parts)).to(device)


def compiled(plain, way, *, inductor=ON_GPU, **options):
    model, options = copy.deepcopy(plain), {"fullgraph": True, **options}
    if way == "optimize":
        backend = "inductor" if inductor else "aot_eager"
        return torch.compile(mlpfuse.optimize(model, **OPTIONS), backend=backend, **options)
    if not inductor:
        return torch.compile(model, backend=_without_inductor(OPTIONS), **options)
    mode = options.pop("mode", None)
    return torch.compile(
        model, backend=lambda *given: dynamo.backend(*given, mode=mode, options=OPTIONS), **options
    )


def step(model, x):
    y = model(x := x.clone().requires_grad_())
    grads = torch.autograd.grad(y, [x, *model.net.parameters()], cotangent(y))
    return [one.clone() for one in (y, *grads, *model.buffers())]


def agree(fast, plain, device, shape=(2, 3, 41)):
    x = torch.randn(shape, device=device) + 1
    assert_same(step(fast, x), step(plain, x), 1e-4)


def ran(calls):
    return ops.calls == {"cuda": calls, "cuda backward": calls} and "training_norm" in fused_kinds()[0]


@both_ways
@torch._inductor.config.patch(QUICK_ON_A_CPU)
def test_through_inductor_at_any_size(device, way):
    plain = network(device)
    fast = compiled(plain, way, inductor=ON_GPU or way == "backend", dynamic=True)
    agree(fast, plain, device, (2, 3, 41))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(fast, plain, device, (4, 3, 9))
    assert ran(2) and "pool" in fused_kinds()[0]


@both_ways
def test_the_momentum_of_each_step_and_then_eval_mode(device, way):
    plain = network(device)
    fast = compiled(plain, way)
    for momentum in (0.1, 0.6, 0.2, *[None] * (way == "optimize")):
        plain.net[1].momentum = fast.net[1].momentum = momentum
        agree(fast, plain, device)
    assert ran(3 + (way == "optimize"))
    with torch.no_grad():
        x = torch.randn(2, 3, 41, device=device)
        assert_same(fast.eval()(x), plain.eval()(x), 1e-4)


@both_ways
def test_a_checkpoint_updates_the_statistics_once_as_in_any_compiled_graph(device, way):
    plain = network(device, lambda m, x: checkpoint(pooled, m, x, use_reentrant=False))
    agree(compiled(plain, way), torch.compile(plain, backend="aot_eager", fullgraph=True), device)
    assert plain.net[1].num_batches_tracked == 1 and ops.calls == {"cuda": 2, "cuda backward": 1}


@both_ways
def test_calls_that_are_declined_and_fused_update_in_turn(device, way, monkeypatch):
    def thrice(m, x):
        return pooled(m, x[..., :1].contiguous()) + pooled(m, x) + pooled(m, x[..., 1:2].contiguous())

    monkeypatch.setattr(
        compiling.statistics, "refusal", lambda _, tensors: "short" * (tensors[0].shape[2] < 2)
    )
    plain = network(device, thrice)
    agree(compiled(plain, way), plain, device, (9, 3, 41))
    assert ran(1)


@both_ways
@pytest.mark.parametrize("name", ["running_var", "num_batches_tracked"])
def test_statistics_that_another_op_reads_are_left_to_pytorch(device, way, name):
    def body(m, x):
        h, seen = m.net[2](m.net[1](m.net[0](x))), getattr(m.net[1], name) * 2
        return m.net[4](m.net[3](h)).amax(2) * seen.sum()

    plain = network(device, body)
    with torch.no_grad():
        fast, x = compiled(plain, way), torch.randn(2, 3, 41, device=device)
        assert_same([fast(x), *fast.buffers()], [plain(x), *plain.buffers()], 1e-4)
    assert not ops.calls


def test_where_all_blocks_are_declined_dynamo_tests_no_guards_of_ours(device, monkeypatch):
    monkeypatch.setattr(compiling.statistics, "refusal", lambda *_: "a test")
    monkeypatch.setattr("mlpfuse.capture.compiled._names", variants := {})
    plain = network(device, lambda m, x: m.net(m.net(x)[:, :3].softmax(1)))
    agree(compiled(plain, "optimize", inductor=False), plain, device)
    assert not variants and not ops.calls


@pytest.mark.gpu
@both_ways
def test_cuda_graphs_replay_the_updates(device, way):
    plain = network(device)
    fast = compiled(plain, way, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        agree(fast, plain, device)
    assert 0 < ops.calls["cuda"] < 5 and "training_norm" in fused_kinds()[0]


@pytest.mark.parametrize("pool", [("mean",), ("max", "keepdim"), ()][: 3 if ON_GPU else 1], ids=str)
def test_the_fake_op_tells_what_the_kernels_give(device, pool):
    graph, mode = points([3, 8, 5], *pool), FakeTensorMode()
    x, *params = check.sample(trained(graph), 18, device)
    given = [x.view(2, 3, 9), *params]
    leaves = (one.detach().requires_grad_(need) for one, need in zip(given, graph.trainable, strict=True))
    site = Site(graph, Options(backends=("cuda",), force=True))
    segment = ops._routes[compiling.choose(site, [*map(mode.from_tensor, leaves)], training=True)[1]][0]

    def run(tensors, backward):
        real = torch.ops.mlpfuse.run(tensors, segment.key, backward)
        fake = torch.ops.mlpfuse.run([*map(mode.from_tensor, tensors)], segment.key, backward)
        assert [*map(form, real)] == [*map(form, fake)]
        return real

    y, *rest = run([one for at, one in enumerate(given) if at not in graph.written], False)
    run([y, *(given[at] for at in segment.reads), *rest[len(graph.written) :]], True)


def form(tensor):
    return tensor.shape, tensor.dtype, tensor.is_contiguous(), tensor.storage_offset()
