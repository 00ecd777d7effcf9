"""What only a GPU shows: graphs, streams, huge tensors, memory and timing."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost import store
from tests.chains import needs_hopper
from tests.hazards.twins import (
    N_IN,
    ROWS,
    Net,
    Twins,
    assert_same,
    cotangent,
    fuse,
    gradients,
    infer,
    launches,
    sequential,
    step,
)

pytestmark = pytest.mark.gpu

#: Each of our own backends, with a dtype that it runs. In fp32, CUDA takes the generated kernels.
OWN = [
    ("triton", torch.float32),
    *(pytest.param(("cuda", one), marks=needs_hopper) for one in (torch.half, torch.float)),
]


@pytest.fixture(params=OWN, ids=["triton", "cuda", "cuda-fp32"])
def each(request, device):
    backend, dtype = request.param
    x = torch.randn(ROWS, N_IN, device=device, dtype=dtype)
    return Twins(device, lambda: Net().to(dtype), x=x, backends=[backend])


def captured(function, warm_ups):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # Freeing an earlier graph would spoil this capture.
    with launches() as seen, torch.cuda.graph(graph, stream=stream):
        out = function()
    return graph, out, len(seen)


def replayed_training(model, x):
    """The loss, parameters and gradients after five replays of a step, and the fused launches in one."""
    optimizer, static = torch.optim.SGD(model.parameters(), 0.1), x.clone()

    def train():
        optimizer.zero_grad()
        loss = model(static).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, loss, fused_launches = captured(train, warm_ups=2)
    for shift in range(5):
        static.copy_(x + shift)
        graph.replay()
    return (loss.clone(), dict(model.named_parameters()), gradients(model)), fused_launches


@pytest.mark.parametrize("force", [True, False])
def test_a_captured_training_step_stays_fused(device, force):
    plain = sequential().to(device)
    model = mlpfuse.optimize(copy.deepcopy(plain), force=force, backends=["triton"])
    x = torch.randn(1 << 18, N_IN, device=device)
    (ours, fused_launches), (theirs, _) = replayed_training(model, x), replayed_training(plain, x)
    assert_same(ours, theirs, tolerance=1e-4)
    assert fused_launches > 0


@pytest.mark.parametrize("force", [True, False])
def test_a_first_call_during_capture_neither_compiles_nor_times(device, force):
    plain = nn.Sequential(nn.Linear(N_IN, 19 + force), nn.Mish(), nn.Linear(19 + force, 5)).to(device)
    model, x = mlpfuse.optimize(copy.deepcopy(plain), force=force), torch.randn(1 << 16, N_IN, device=device)
    calls = iter([plain, model])  # The twin warms up cuBLAS.
    with mock.patch("triton.compile", side_effect=AssertionError) as compile_kernel:
        graph, out, _ = captured(lambda: infer(next(calls), x), warm_ups=1)
    assert not compile_kernel.called
    x.add_(1)
    graph.replay()
    assert_same(out, infer(plain, x))
    with launches() as seen:
        assert_same(infer(model, x), out)
    assert seen or not force, "capture must not leave the chain unfused for good"


def test_a_steady_call_never_waits_for_the_gpu(each):
    each.agree(infer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with launches() as seen:
            step(each.model, each.x)
            infer(each.model, each.x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert seen


def test_a_side_stream(each):
    def run(model, x):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the zeros.
            late.copy_(x)
            results = infer(model, late), step(model, late)
        stream.synchronize()
        return results

    each.agree(infer)
    each.agree(run)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(each):
    each.change(lambda model: model.to("cuda:1"))
    each.agree_always(each.x.to("cuda:1"))
    assert torch.cuda.current_device() == 0


def test_eight_threads_on_their_own_streams(each):
    inputs = [torch.randn(5000 + 700 * index, N_IN, device=each.device).to(each.x) for index in range(8)]

    def work(model, x):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                y = model(leaf := x.clone().requires_grad_())
                grads = torch.autograd.grad(y, [leaf, *model.parameters()], cotangent(y))
                results = [infer(model, x), y.detach(), *grads]
            return [one.cpu() for one in results]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool, launches() as seen:
        together = list(pool.map(lambda x: work(each.model, x), inputs))
    assert len(seen) >= 8 * 20 * 3
    assert_same(together, [work(each.model, x) for x in inputs], tolerance=0)
    assert_same(
        together, [work(each.plain, x) for x in inputs], 1e-4 if each.x.dtype == torch.float32 else None
    )


@pytest.mark.parametrize("each", OWN[:2], ids=["triton", "cuda"], indirect=True)
def test_more_than_two_to_the_31_elements(each):
    if torch.cuda.mem_get_info()[0] < 56 << 30:
        pytest.skip("needs 56 GiB of free GPU memory")
    each.change(nn.Module.half)
    x = torch.randn((1 << 31) // N_IN + 1001, N_IN, device=each.device, dtype=torch.half)
    tail = slice(-2000, None)
    try:
        with launches() as seen:
            assert_same(infer(each.model, x)[tail], infer(each.plain, x[tail]))
            assert len(seen) == 1
            each.model.zero_grad()
            y = each.model(x.requires_grad_())[tail]
            y.backward(cotangent(y))
            assert len(seen) > 2
        ours = {"output": y.detach(), "input": x.grad[tail], **gradients(each.model)}
        assert_same(ours, step(each.plain, x[tail]))
        assert not x.grad[: tail.start].any()
    finally:
        x = y = ours = None
        torch.cuda.empty_cache()


@pytest.mark.parametrize("force", [True, False])
def test_ten_thousand_row_counts(device, force):
    from mlpfuse.backends.triton.launch import Build

    twins = Twins(device, run=infer, fused=force or None, force=force)
    x = torch.randn(200_000, N_IN, device=device)
    counts = torch.randperm(len(x))[:10_000].add(1).tolist()
    with mock.patch.object(Build, "compile", autospec=True, side_effect=Build.compile) as compiles:
        for rows in counts[:1000]:
            infer(twins.model, x[:rows])
        twins.agree(infer, x[: counts[0]], fused=force or None)
        memory = torch.cuda.memory_allocated()
        for rows in counts:
            infer(twins.model, x[:rows])
        assert torch.cuda.memory_allocated() <= memory
    assert compiles.call_count <= (0 if force else 8)
    twins.agree(infer, x[: counts[-1]], fused=force or None)


@pytest.mark.parametrize("each", OWN[:2], ids=["triton", "cuda"], indirect=True)
def test_a_fused_chain_allocates_only_its_output(each):
    x = torch.randn(1 << 16, N_IN, device=each.device).to(each.x)
    each.agree(infer, x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = infer(each.model, x)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes


def test_timing_leaves_generators_and_gradients_alone(device, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "shipped_folder", lambda: tmp_path)

    def run(model, x):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        return model(x), torch.rand(3), torch.rand(3, device=device), gradients(model)

    x = torch.randn(1 << 18, N_IN, device=device)
    Twins(device, run=run, x=x, force=False, fused=None, tolerance=1e-4)
    assert store.cache_file(gpu_of(device)).exists(), "nothing was timed"


def test_the_tf32_switch_is_followed(twins):
    x, matmul = torch.randn(4096, N_IN, device=twins.device), torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        twins.agree(infer, x, tolerance=2e-3)
    finally:
        matmul.fp32_precision = before
    twins.agree(infer, x)


@pytest.mark.tcnn
def test_tinycudann_through_optimize_and_under_capture(device):
    plain = sequential().to(device, torch.half)
    model, x = fuse(copy.deepcopy(plain), backends=["tcnn"]), torch.randn(1000, N_IN, device=device).half()
    assert_same(step(model, x), step(plain, x), tolerance=2e-2)
    assert mlpfuse.activity(model).chains[0].backend == "tcnn"
    infer(model, x)
    graph, out, _ = captured(lambda: (infer(plain, x), infer(model, x)), warm_ups=1)
    x.add_(1)
    graph.replay()
    assert_same(out[1], infer(plain, x))
