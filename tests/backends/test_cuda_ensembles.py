"""Ensembles in the generated kernels: emulated without a GPU."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.autotune.block_shapes import normalised
from mlpfuse.backends import check
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.cli.bench.workloads import StackedLinear
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import Workload
from tests.backends.test_cuda_graph import CUDA, meets_the_contract, prepare, trained
from tests.backends.test_cuda_indexing import assert_right
from tests.capture.helpers import agree, twins
from tests.chains import ON_GPU, needs_hopper

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

CHAIN = Graph.of(Chain.of([5, 40, 40, 3], "tanh"))


@pytest.mark.parametrize(
    ("members", "rows"), [(1, 9), (5, 1), (5, 33), (2, 200), *[(3, 50_001), (300, 70)] * ON_GPU]
)
def test_any_number_of_members_and_rows(device, members, rows):
    """Crowded, a piece holds all members, some of them, or a part of one."""
    workload = trained(replace(CHAIN, members=members))
    runner = prepare(workload, device)
    with runner.crowded():
        assert_right(runner, check.sample(workload, members * rows, device))
    if ON_GPU:
        assert_right(runner, check.sample(workload, members * rows, device))


@pytest.mark.parametrize("mode", ["tf32", "fp16", "bf16-autocast"] if ON_GPU else ["bf16-autocast"])
def test_streamed_weights_and_norms(device, mode):
    graph = replace(normalised([23, 330, 330, 6] if ON_GPU else [7, 24, 2], "mish", "layer_norm"), members=3)
    meets_the_contract(trained(graph, mode), device)


def test_a_model_with_one_batch_for_all(device):
    net = nn.Sequential(StackedLinear(3, 6, 20), nn.SiLU(), StackedLinear(3, 20, 2)).to(device)
    nn.init.normal_(net[0].bias)
    model, plain = twins(net, backends=["cuda"])
    x = torch.randn(11, 6, device=device, requires_grad=True)
    for batch in (x, x[None], torch.randn(3, 11, 6, device=device, requires_grad=True)):
        agree(model, plain, batch)
    assert mlpfuse.activity(model).chains[0].calls == {"cuda": 3}

    def second(net):
        y = net(x)
        with torch.no_grad():
            net[0].bias += 1
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*net.parameters()])

    torch.testing.assert_close(second(model), second(plain), rtol=1e-4, atol=1e-4)
    assert mlpfuse.activity(model).chains[0].calls == {"cuda": 4}


def test_too_many_members_are_refused():
    assert "1,024 members" in CUDA.refusal(Workload.of(replace(CHAIN, members=1025)), INTERPRETER)
