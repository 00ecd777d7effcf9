"""Tensor cores truncate as they add, and strict fp32 must not show it."""

import functools

import pytest
import torch

from mlpfuse import backends
from mlpfuse.backends import check
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.chains import assert_within_contract, gradients, needs_hopper, output, run_chain

#: The interpreter does not truncate, but the emulator of the CUDA kernels does.
TRITON = ["resident+recompute", "streamed+saved", "streamed-64+saved", "layered", "block", "block-recompute"]
every_kernel = pytest.mark.parametrize(
    "config",
    [
        *(pytest.param(one, marks=pytest.mark.gpu) for one in TRITON),
        pytest.param("graph", marks=needs_hopper),
    ],
)
pytestmark = [every_kernel, pytest.mark.usefixtures("cuda_kernels")]
#: Its hidden layer leaves part of a tile empty, where nothing is truncated.
CHAIN = Chain.of([16, 96, 16], "none", bias=False)
WORKLOAD = Workload.of(CHAIN, "fp32", training=True)


@functools.cache
def prepare(config, device):
    return backends.get("triton" if config in TRITON else "cuda").prepare(WORKLOAD, device, config)


def by_torch(tensors, dtype, grad_of):
    x, *weights = leaves = [one.to(dtype).clone().requires_grad_() for one in tensors]
    y = run_chain(CHAIN, x, weights)
    return y.detach(), *torch.autograd.grad(y, leaves, grad_of(y.detach()).to(dtype))


def output_and_input_gradient(config, device, tensors, grad):
    """Each of them beside float64's."""
    runner, (x, *weights) = prepare(config, device), tensors
    ours = output(runner, x, weights), gradients(runner, grad, x, weights)[0]
    return zip(ours, by_torch(tensors, torch.float64, lambda y: grad), strict=False)


def test_results_do_not_shrink_on_average(device, config):
    tensors, grad = check.sample(WORKLOAD, 256, device), torch.randn(256, 16, device=device)
    for found, exact in output_and_input_gradient(config, device, tensors, grad):
        assert abs((found * exact).sum() / exact.square().sum() - 1) < 2**-25


def test_whole_numbers_stay_exact(device, config):
    tensors = [(20 * one).round() for one in check.sample(WORKLOAD, 64, device)]
    for found, exact in output_and_input_gradient(config, device, tensors, tensors[0]):
        assert torch.equal(found.double(), exact)


def test_a_gradient_near_a_minimum_meets_the_contract(device, config):
    runner, tensors = prepare(config, device), check.sample(WORKLOAD, 128, device)
    x, *weights = tensors
    target = run_chain(CHAIN, x, weights) + 1e-3 * torch.randn(128, 16, device=device)
    ours = gradients(runner, output(runner, x, weights) - target, x, weights)
    plain, exact = (by_torch(tensors, dtype, lambda y: y - target) for dtype in (x.dtype, torch.float64))
    for parts in zip(ours, plain[1:], exact[1:], strict=True):
        assert_within_contract(*parts)
