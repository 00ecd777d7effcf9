"""The encoding and the layers as one block, beside the same module run apart."""

import copy
import pickle
from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mlpfuse import tcnn
from mlpfuse.autotune import benchmarker
from mlpfuse.autotune.planner import Planner
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost.decision import Decision
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from mlpfuse.runtime import ops
from tests.chains import assert_within_contract, needs_hopper
from tests.tcnn.test_encodings import GRID, composite, part
from tests.tcnn.test_networks import NETWORK, step

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

SMOOTH = GRID | {"interpolation": "Smoothstep"}
HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
MIXED = composite(
    part(2, SMOOTH),
    part(2, GRID | {"dims_to_encode_begin": 1, "n_levels": 8}),
    part(3, HARMONICS | {"dims_to_encode_begin": 0}),
    part(1, {"otype": "Identity", "scale": 2, "offset": -1, "dims_to_encode_begin": 2}),
)


def field(config=SMOOTH, dtype=torch.float32, **network):
    model = tcnn.NetworkWithInputEncoding(
        3, 2, config, NETWORK | {"n_hidden_layers": 1} | network, dtype=dtype
    )
    with torch.no_grad():
        model.params.uniform_(-0.4, 0.4, generator=torch.Generator(model.params.device).manual_seed(0))
    return model


def forced(model):
    for dispatcher in model.layers.block.dispatchers:
        dispatcher.options = Options(backends=("cuda",), force=True)
    return model


def calls(model):
    return [dispatcher.calls["cuda"] for dispatcher in model.layers.block.dispatchers]


def assert_right(model, run):
    """Beside the layers in PyTorch."""
    plain, exact = (copy.deepcopy(model) for _ in range(2))
    exact.dtype, exact.loss_scale = torch.float64, 1.0
    for twin in (plain, exact):
        twin.layers.block = twin.layers.shortcut.dispatcher = None
    for found in zip(run(model), run(plain), run(exact), strict=True):
        assert_within_contract(*found)


@pytest.mark.parametrize(
    ("config", "dtype", "last"),
    [(SMOOTH, torch.float32, "None"), (MIXED, None, "None"), (HARMONICS, torch.bfloat16, "Exponential")],
)
def test_it_trains_as_one_block(device, taken, config, dtype, last):
    model, x = forced(field(config, dtype, output_activation=last)), torch.rand(2, 50, 3, device=device)
    for _ in range(3):
        assert_right(model, lambda net: step(net, x))
    assert calls(model) == [0, 3] and not model.layers.dispatcher.calls
    assert sum(taken) == 2 * (last == "None")
    assert "with the encoding and gradients by the input, last on cuda: forced" in str(model)


def test_an_input_without_gradients_has_a_block_of_its_own(device):
    model, x = forced(field()), torch.rand(3, 70, device=device).T
    assert_right(model, lambda net: torch.autograd.grad(net(x).square().sum(), net.params))
    with torch.no_grad():
        assert_right(model, lambda net: [net(x.requires_grad_())])
    assert calls(model) == [2, 0]


def test_an_eikonal_loss(device):
    model, x = forced(field()), torch.rand(40, 3, device=device, requires_grad=True)

    def gradients(net):
        (slope,) = torch.autograd.grad((y := net(x)).sum(), x, create_graph=True)
        loss = (slope.norm(dim=1) - 1).square().mean() + y.square().mean()
        return slope, *torch.autograd.grad(loss, net.params)

    step(model, x)
    for _ in range(3):
        assert_right(model, gradients)
    assert "forced, with derivatives of order 2" in str(model)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused(device, twin):
    model, x = twin(forced(field())), torch.rand(9, 3, device=device)
    assert_right(model, lambda net: step(net, x))
    assert calls(model) == [0, 1]


def test_it_compiles_to_one_graph_and_exports_as_torch_ops(device):
    torch.compiler.reset()
    ops.calls.clear()
    model, x = forced(field()), torch.rand(30, 3, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_right(model, lambda net: step(net, x, compiled if net is model else None))
    assert ops.calls == {"cuda": 1, "cuda backward": 1}
    assert "ops.mlpfuse" not in torch.export.export(model, (x,)).graph_module.code


def test_a_checkpoint(device):
    model, x = forced(field()), torch.rand(30, 3, device=device)
    assert_right(model, lambda net: step(net, x, lambda x: checkpoint(net, x, use_reentrant=False)))
    assert calls(model) == [0, 2]


def test_an_empty_batch_one_point_and_a_table_that_changes_before_the_backward(device):
    model, x = forced(field()), torch.rand(3, device=device)
    assert step(model, x.expand(0, 3))[0].shape == (0, 2)
    assert_right(model, lambda net: step(net, x))
    y = model(x.requires_grad_())
    with torch.no_grad():
        model.params.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified.* inplace"):
        y.sum().backward()
    assert calls(model) == [0, 2]


def test_a_declined_block_is_not_asked_again(device):
    model, x = field(), torch.rand(9, 6, device=device)[:, :3]
    (dispatcher := model.layers.block.dispatchers[0]).options = Options(measure=False)
    for _ in range(3):
        model(x)
    assert dispatcher.calls == {"torch": 1} and model.layers.dispatcher.calls.total() == 3


def test_calls_that_are_declined_unseen_make_no_weights_for_the_block(device, monkeypatch):
    monkeypatch.setattr(Planner, "decide", lambda *args, **kwargs: Decision((), "slower fused"))
    model, x = forced(field()), torch.rand(9, 3, device=device)
    model.requires_grad_(False)(x)
    monkeypatch.setattr(
        model.layers.matrices, "weights", weights := Mock(wraps=model.layers.matrices.weights)
    )
    for _ in range(3):
        model.requires_grad_()(x)
    assert weights.call_count == 3 and model.layers.block.dispatchers[0].calls == {"torch": 4}


def test_in_deterministic_mode_no_atomics_add_to_the_table(device, deterministic):
    step(model := forced(field()), torch.rand(9, 3, device=device))
    assert calls(model) == [0, 0] and "declined: in deterministic mode" in str(model)


@pytest.mark.parametrize(
    "config",
    [
        {"otype": "Identity", "scale": 2},
        {"otype": "Frequency", "n_frequencies": 21},
        {"otype": "OneBlob", "n_bins": 1},
        GRID | {"n_levels": 33, "per_level_scale": 1.1},
        composite(part(1, {"otype": "Identity"}), GRID),
        composite(*[part(2, GRID | {"dims_to_encode_begin": 0})] * 2, reduction="Product"),
    ],
)
def test_what_has_no_block(config):
    assert field(config).layers.block is None


def test_a_grids_block_is_timed_against_its_own_kernel(device, launches, monkeypatch):
    monkeypatch.setattr(benchmarker, "ROWS", (8, 8, 8))
    workload = Workload.of(field().layers.block.dispatchers[0].graph, "fp32", training=True)
    bench = benchmarker.Benchmarker(device, gpu_of(device), (), 2**26)
    monkeypatch.setattr(benchmarker.Timer, "host", lambda self, step, empty: (step(), (2.0, 1.0))[1])
    bench.host(Candidate(workload, "torch"), None)
    assert len(launches) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("force", [False, True])
def test_a_step_in_a_cuda_graph(device, force):
    model, x, graph = field(MIXED), torch.rand(300, 3, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(forced(model) if force else model, x)
    with torch.cuda.graph(graph, stream=stream):
        found = step(model, x)
    x.uniform_()
    graph.replay()
    assert_right(model, lambda net: found if net is model else step(net, x))
    assert calls(model) == [0, 2] if force else "(measured)" in str(model.layers.block)
