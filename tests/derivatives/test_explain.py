"""A prediction cannot see a step's backward passes, and must not promise the gain of the wrong order."""

import pytest
import torch
from torch import nn

import mlpfuse
from tests.hazards.twins import N_IN, net, sequential


@pytest.fixture
def backend():
    """Predictions are of the real backends."""


def forces(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.chain(x.sin()).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("rows", [4096, 2**17], ids=["real", "without storage"])
@pytest.mark.parametrize(
    ("backends", "words"), [(None, "timed at first use"), (["triton"], "run in PyTorch")]
)
def test_data_that_needs_gradients_gets_no_figure(rows, backends, words):
    x = torch.randn(rows, N_IN)
    for model, given in ((sequential(), x.clone().requires_grad_()), (net(forces)(), x)):
        (entry,) = mlpfuse.explain(model, given, gpu="h100", backends=backends).chains
        assert entry.speedup is None and words in entry.reason and "us in PyTorch" in entry.reason
    after_parameters = nn.Sequential(nn.BatchNorm1d(N_IN), sequential())
    (entry,) = mlpfuse.explain(after_parameters, x, gpu="h100", backends=backends).chains
    assert entry.speedup > 1
