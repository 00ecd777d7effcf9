"""Every backward method where values overflow, saturate or sit on a kink, beside PyTorch's own result."""

import functools
import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.ir.activations import ACTIVATIONS, IDENTITY, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Workload
from tests.backends import test_cuda
from tests.backends.test_triton import METHODS, TRITON
from tests.chains import assert_within_contract, gradients, needs_hopper, output, run_chain

HALF = [(method, "fp16") for method in (*METHODS, "block-64", "block-recompute")]
KERNELS = [
    *HALF,
    *((method, "fp32") for method, _ in HALF),
    *(pytest.param(method, "bf16", marks=pytest.mark.gpu) for method, _ in HALF),
    *(pytest.param("cuda", mode, marks=needs_hopper) for mode in ("fp16", "bf16")),
]
every_kernel = pytest.mark.parametrize(("method", "mode"), KERNELS)


@functools.cache
def fused(method, mode, chain, device):
    """A function from the input, parameters and output gradient to the output and all gradients."""
    workload = Workload.of(chain, mode, training=True)
    if method == "cuda":
        runner = test_cuda.prepare(workload, device)
    else:
        runner = TRITON.prepare(workload, device, f"resident+{method}" if method in METHODS else method)
    return lambda x, params, grad: [output(runner, x, params), *gradients(runner, grad, x, params)]


def by_torch(chain, x, params, grad, dtype):
    leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in (x, *params)]
    y = run_chain(chain, leaves[0], leaves[1:])
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(dtype))]


def results(method, mode, device, chain, x, params, grad):
    """Ours, PyTorch's and float64's, for the output and each gradient."""
    x, grad, *params = (
        torch.as_tensor(one).to(device, DTYPES[mode]).contiguous() for one in (x, grad, *params)
    )
    plain, exact = (by_torch(chain, x, params, grad, dtype) for dtype in (x.dtype, torch.float64))
    return list(zip(fused(method, mode, chain, device)(x, params, grad), plain, exact, strict=True))


def pointwise(method, mode, device, activation, z, grad):
    """The results for the activation alone, between two layers that change nothing."""
    chain = Chain((Layer(1, 1, True, activation), Layer(1, 1)))
    params = [torch.ones(1, 1), torch.zeros(1)] * 2
    return results(method, mode, device, chain, z[:, None], params, grad[:, None])[:2]


@every_kernel
@pytest.mark.parametrize("overflow", ["exp", "relu"])
def test_a_row_of_zeros_would_overflow(device, method, mode, overflow):
    big = 2.0 ** math.floor(math.log2(torch.finfo(DTYPES[mode]).max / 4))
    activation, bias = (Activation("exp"), 100.0) if overflow == "exp" else (Activation("relu", gain=8), big)
    chain = Chain((Layer(2, 20, True, activation), Layer(20, 3)))
    x = torch.stack([torch.ones(5), torch.rand(5)], 1)
    first = torch.tensor([[-bias, 0.0]]).repeat(20, 1)
    params = [first, torch.full((20,), bias), torch.rand(3, 20) / 20, torch.zeros(3)]
    for found, plain, _ in results(method, mode, device, chain, x, params, torch.rand(5, 3) / 8):
        assert plain.isfinite().all()
        torch.testing.assert_close(found, plain, rtol=8 * torch.finfo(plain.dtype).eps, atol=0)


@pytest.mark.parametrize("method", [*METHODS, "block", pytest.param("cuda", marks=needs_hopper)])
def test_the_activation_of_zero_would_overflow(device, method):
    """Padded columns hold that, and so would the padding rows of saved values."""
    chain = Chain((Layer(1, 1, True, Activation("exp", gain=2.0**17)), Layer(1, 1)))
    params = [[[1.0]], [-9.0], [[1.0]], [0.0]]
    for found, plain, _ in results(method, "fp16", device, chain, [[1.0]], params, [[2.0**-6]]):
        torch.testing.assert_close(found, plain)


@every_kernel
@settings(max_examples=3)
@given(row=st.sampled_from([4, 0]), value=st.sampled_from([math.inf, -math.inf, math.nan]))
def test_a_real_row_that_is_not_finite_spreads_as_in_pytorch(device, method, mode, row, value):
    """Tanh makes infinity finite again, which the zero weights of padded columns would not."""
    last = IDENTITY if method == "pair" else Activation("tanh")
    chain = Chain((Layer(2, 1, True, Activation("relu")), Layer(1, 3, True, last)))
    x, params = torch.rand(5, 2), [torch.rand(shape) + 0.5 for shape in chain.param_shapes]
    x[row, 0] = value
    for found, plain, _ in results(method, mode, device, chain, x, params, torch.rand(5, 3)):
        assert torch.equal(found.isfinite(), plain.isfinite())


@every_kernel
@pytest.mark.parametrize("kind", ["sigmoid", "tanh"])
@settings(max_examples=3)
@given(start=st.floats(2, 20), sign=st.sampled_from([1, -1]), scale=st.sampled_from([1e4, 1.0]))
def test_a_saturated_derivative_is_zero_where_pytorchs_is(device, method, mode, kind, start, sign, scale):
    z = sign * torch.cat(
        [torch.linspace(start, start + 2, 48), torch.linspace(2, 24, 45), torch.tensor([90.0, 1e4])]
    )
    output, derivative = pointwise(method, mode, device, Activation(kind), z, torch.full_like(z, scale))
    # Within 1% of where it begins, saturation depends on the last bit of a library's function.
    inward = getattr(torch, kind)(z.to(device, DTYPES[mode]) * 0.99)
    saturated = (inward == 0) | (inward.abs() == 1)
    assert saturated.any() and not derivative[1][saturated].any()
    assert not derivative[0][saturated].any()
    assert torch.equal(output[0][saturated], output[1][saturated])
    assert output[0].max() <= 1 and output[0].min() >= (0 if kind == "sigmoid" else -1)
    for found, plain, exact in (output, derivative):
        if exact[:48].any():
            assert_within_contract(found[:48], plain[:48], exact[:48])


@every_kernel
def test_a_zero_derivative_meets_any_gradient_as_in_pytorch(device, method, mode):
    """ReLU stops an infinite gradient, and the rest turn it into NaN."""
    cases = list(product([0.0, -0.0, -200.0, 200.0, math.nan], [0.0, 1.0, math.inf]))
    z, grad = torch.tensor(cases).T
    for activation in (Activation("relu"), Activation("relu", gain=-2.0), Activation("exp")):
        for found, plain, _ in pointwise(method, mode, device, activation, z, grad):
            torch.testing.assert_close(found.nan_to_num(7, 7, 7), plain.nan_to_num(7, 7, 7))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_a_derivative_at_zero_and_far_out_is_pytorchs(device, kind):
    z, grad = torch.tensor(list(product([0.0, -0.0, 20.0, 21.0, -200.0, 200.0], [0.0, 1.0, math.inf]))).T
    for found, plain, _ in pointwise("recompute", "fp32", device, Activation.of(kind), z, grad):
        assert torch.equal(found.isfinite(), plain.isfinite())
        torch.testing.assert_close(found[plain.isfinite()], plain[plain.isfinite()], rtol=1e-5, atol=1e-6)
