"""A training step's peak memory is at most PyTorch's, at full size. Nothing is computed or written."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mlpfuse import private
from mlpfuse.autotune.block_shapes import Sketch, message
from mlpfuse.autotune.grid import NAMED
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.cuda import backend as cuda
from mlpfuse.backends.cuda.graph import launcher
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.backends.triton import launch
from mlpfuse.ir import reference
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule import tiling
from tests.backends.test_triton import TRITON


class Peak(TorchDispatchMode):
    """Gives each op uninitialised results, and counts their bytes for as long as they live."""

    live = most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.is_view or op is private.untracked_view:
            return op(*args, **kwargs or {})
        if op._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(torch.Tensor, _outline, (args, kwargs or {}))
        kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        return tree_map_only(torch.Tensor, self._allocated, op(*args, **kwargs))

    def _allocated(self, outline):
        tensor = torch.empty_strided(outline.shape, outline.stride(), dtype=outline.dtype)
        self._count(size := tensor.untyped_storage().nbytes())
        weakref.finalize(tensor.untyped_storage(), self._count, -size)
        return tensor

    def _count(self, size):
        self.live += size
        self.most = max(self.most, self.live)


def _outline(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@pytest.fixture(autouse=True)
def _as_on_an_h100(monkeypatch):
    monkeypatch.setattr(launch, "interpreting", lambda: True)
    monkeypatch.setattr(launch.Interpreted, "launch", lambda *_: None)
    monkeypatch.setattr(launch.Interpreted, "capacity", 2 * 132)
    monkeypatch.setattr(cuda, "loader", lambda device: lambda builds: dict.fromkeys(builds, Mock()))
    for module in (cuda, launcher):
        monkeypatch.setattr(module, "gpu_of", lambda device: replace(INTERPRETER, sm_count=132))
    monkeypatch.setattr(private, "interception", lambda: None)


def peaks(workload, config, rows, *, input_grad=True, repeats=1):
    """Ours and PyTorch's. A repeat takes the output of the one before, and fresh tensors as other inputs."""
    graph, unfused = workload.graph, []
    needs = (*[input_grad] * graph.input_count, *graph.trainable[graph.input_count :])
    backend = cuda.BACKEND if config == cuda.GRAPH else TRITON
    runner = backend.prepare(workload, torch.device("cpu"), config, Layout(needs_grad=needs))

    def by_torch(tensors):
        return reference.run(workload, [*tensors, *reference.draw_masks(workload, tensors[0])])

    def peak(run):
        dtypes = map(reference.DTYPES.get, workload.input_dtypes)
        x, *others = (
            torch.empty(rows, n, dtype=dtype) for n, dtype in zip(graph.sizes, dtypes, strict=False)
        )
        layers = [
            [torch.empty(shape, requires_grad=True) for shape in graph.param_shapes] for _ in range(repeats)
        ]
        x, grad = x.requires_grad_(input_grad), torch.empty(rows, graph.sizes[-1])
        with Peak() as mode:
            y = x.clone()
            for params in layers:
                (y,) = run([y, *(y.to(one.dtype, copy=True) for one in others), *params])
            y.backward(grad)
        assert all(param.grad is not None for param in tree_leaves(layers))
        return mode.most

    found = peak(Fused(runner, lambda: unfused.append(True))), peak(by_torch)
    assert not unfused
    return found


CHAINS = {
    "sine_image": (Chain.of((2, 256, 256, 256, 3), "sin"), 2**18, False),
    "radiance, first": (Chain.of((63, 256, 256, 256, 256, 256)), 1024 * 192, False),
    "radiance, second": (Chain.of((319, 256, 256, 256)), 1024 * 192, True),
    "deep64": (NAMED["deep64"], 2**20, True),
    "wide128": (NAMED["wide128"], 2**20, True),
}


@pytest.mark.parametrize("config", ["layered", "streamed+saved"])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_in_fp32(name, config):
    chain, rows, input_grad = CHAINS[name]
    ours, theirs = peaks(Workload.of(chain, "fp32", training=True), config, rows, input_grad=input_grad)
    assert ours <= theirs


GENERATED = CHAINS | {name: (chain, 2**20, True) for name, chain in NAMED.items()}
GENERATED |= {"a wide input": (NAMED["policy"].span(2, 4), 2**20, True)}


@pytest.mark.parametrize("mode", ["fp32", "fp16-autocast"])
@pytest.mark.parametrize("name", GENERATED)
def test_chains_on_the_generated_kernels(name, mode):
    chain, rows, input_grad = GENERATED[name]
    ours, theirs = peaks(Workload.of(chain, mode, training=True), "graph", rows, input_grad=input_grad)
    assert ours <= theirs


def test_a_small_batch_takes_more_only_for_copies_of_the_parameters():
    """One is packed for the kernels, and one holds partial sums."""
    chain = Chain.of((23, 256, 256, 1))
    workload = Workload.of(chain, "fp32", training=True)
    ours, theirs = peaks(workload, "streamed+saved", 256)
    assert ours <= theirs + 2 * 4 * tiling.packing(workload, Layout()).size


def _feed_forward():
    """What follows attention in ``nn.TransformerEncoderLayer``."""
    sketch = Sketch(128)
    x = sketch.norm(0)
    h = sketch.op("dropout", sketch.layer(x, 512, "gelu"), number=0.1)
    sketch.norm(sketch.op("add", x, sketch.op("dropout", sketch.layer(h, 128), number=0.1)))
    return sketch.block()


@pytest.mark.parametrize(
    ("block", "rows", "repeats"),
    [(message(128, 128), 300_000, 6), (_feed_forward(), 2**17, 4)],
    ids=["mesh", "narrow_encoder"],
)
def test_blocks_under_autocast_on_fp32_inputs(block, rows, repeats):
    workload = Workload.of(block, "bf16-autocast", training=True)
    workload = replace(workload, input_dtypes=("fp32",) * block.input_count)
    ours, theirs = peaks(workload, "block", rows, repeats=repeats)
    assert ours <= theirs
