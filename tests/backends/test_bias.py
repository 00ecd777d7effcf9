"""Errors that are alike in all rows, as from the truncation in tensor cores, which strict fp32 must avoid."""

import functools

import pytest
import torch

from mlpfuse import backends
from mlpfuse.backends import check
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.chains import (
    ON_GPU,
    assert_within_contract,
    exact_output,
    gradients,
    needs_hopper,
    output,
    run_chain,
)

#: The interpreter does not truncate, but the emulator of the CUDA kernels does.
TRITON = ["resident+recompute", "streamed+saved", "streamed-64+saved", "layered", "block", "block-recompute"]
every_kernel = pytest.mark.parametrize(
    "config",
    [
        *(pytest.param(one, marks=pytest.mark.gpu) for one in TRITON),
        pytest.param("graph", marks=needs_hopper),
    ],
)
pytestmark = pytest.mark.usefixtures("cuda_kernels")
ROWS = 2**20 if ON_GPU else 2**13
#: Its hidden layer leaves part of a tile empty, where nothing is truncated.
CHAIN = Chain.of([16, 96, 16], "none", bias=False)
WORKLOAD = Workload.of(CHAIN, "fp32", training=True)


@functools.cache
def prepare(config, device, workload=WORKLOAD):
    return backends.get("triton" if config in TRITON else "cuda").prepare(workload, device, config)


def by_torch(chain, tensors, dtype, grad_of):
    x, *weights = leaves = [one.to(dtype).clone().requires_grad_() for one in tensors]
    y = run_chain(chain, x, weights)
    return y.detach(), *torch.autograd.grad(y, leaves, grad_of(y.detach()).to(dtype))


def output_and_input_gradient(config, device, tensors, grad):
    """Each of them beside float64's."""
    runner, (x, *weights) = prepare(config, device), tensors
    ours = output(runner, x, weights), gradients(runner, grad, x, weights)[0]
    return zip(ours, by_torch(CHAIN, tensors, torch.float64, lambda y: grad), strict=False)


@every_kernel
def test_results_do_not_shrink_on_average(device, config):
    tensors, grad = check.sample(WORKLOAD, 256, device), torch.randn(256, 16, device=device)
    for found, exact in output_and_input_gradient(config, device, tensors, grad):
        assert abs((found * exact).sum() / exact.square().sum() - 1) < 2**-25


@every_kernel
def test_whole_numbers_stay_exact(device, config):
    tensors = [(20 * one).round() for one in check.sample(WORKLOAD, 64, device)]
    for found, exact in output_and_input_gradient(config, device, tensors, tensors[0]):
        assert torch.equal(found.double(), exact)


def assert_right_near_a_minimum(runner, tensors):
    """Targets are 1e-3 from the outputs, so the rows' gradients nearly cancel and a bias would not."""
    chain, (x, *params) = runner.workload.chain, tensors
    y = exact_output(chain, x, params)
    target = (y + 1e-3 * y.std() * torch.randn_like(y)).float()
    ours = gradients(runner, output(runner, x, params) - target, x, params)
    plain, exact = (by_torch(chain, (x, *params), to, lambda y: y - target)[1:] for to in (x.dtype, y.dtype))
    assert_within_contract(*(torch.cat([one.flatten() for one in all[1:]]) for all in (ours, plain, exact)))


@every_kernel
def test_a_gradient_near_a_minimum_meets_the_contract(device, config):
    assert_right_near_a_minimum(prepare(config, device), check.sample(WORKLOAD, ROWS, device))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in ACTIVATIONS if not Activation.of(kind).has_kink])
@pytest.mark.parametrize("config", ["streamed+saved", pytest.param("graph", marks=needs_hopper)])
def test_an_activation_adds_no_bias(device, config, kind):
    workload = Workload.of(Chain.of([3, 32, 1], kind), "fp32", training=True)
    assert_right_near_a_minimum(prepare(config, device, workload), check.sample(workload, ROWS, device))
