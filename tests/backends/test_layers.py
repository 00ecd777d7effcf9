"""The kernel for each layer, against float64."""

import math
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.backends import check
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.backends.triton.layers import kernels
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from tests.backends.test_extremes import by_torch
from tests.backends.test_triton import TRITON
from tests.chains import ON_GPU, chains, error, gradients, output

ROWS = 70001 if ON_GPU else 150


def prepare(chain, device, training=True, layout=PLAIN):
    return TRITON.prepare(Workload.of(chain, "fp32", training=training), device, "layered", layout)


def meets_the_contract(runner, device):
    check.enforce(TRITON, runner.workload, check.errors(runner, device, rows=ROWS))


@settings(max_examples=2 if ON_GPU else 4)
@given(chain=chains(4), training=st.booleans(), data=st.data())
def test_any_chain_meets_the_contract(device, chain, training, data):
    count = 1 + len(chain.param_shapes)
    needs = data.draw(st.none() | st.tuples(*[st.booleans()] * count).filter(any)) if training else None
    meets_the_contract(prepare(chain, device, training, Layout(needs_grad=needs)), device)


@pytest.mark.parametrize("widths", [(3, 257, 128, 100, 100), (319, 256, 3)], ids=str)
def test_both_ways_to_multiply_on_ragged_widths(device, widths):
    runner = prepare(Chain.of(widths, "sigmoid"), device)
    with runner.crowded():
        check.enforce(TRITON, runner.workload, check.errors(runner, device, rows=ROWS if ON_GPU else 10))
    if ON_GPU:
        check.verify(TRITON, runner, device)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_each_activation_in_the_middle_and_at_the_end(device, kind):
    activation = Activation.of(kind)
    meets_the_contract(
        prepare(Chain((Layer(9, 20, True, activation), Layer(20, 9, False, activation))), device), device
    )


@pytest.mark.parametrize(
    "activation", [Activation("relu", gain=2.0), Activation("tanh", gain=2.0, shift=1.0)]
)
def test_a_scaled_output_does_not_stand_for_the_derivative(device, activation):
    meets_the_contract(prepare(Chain((Layer(9, 20, True, activation), Layer(20, 9))), device), device)


@pytest.mark.parametrize("frozen", range(5))
def test_any_leading_tensors_may_be_frozen(device, frozen):
    needs = (*[False] * frozen, *[True] * (5 - frozen))
    runner = prepare(Chain.of([140, 200, 3]), device, layout=Layout(needs_grad=needs))
    meets_the_contract(runner, device)
    x, *params = check.sample(runner.workload, 3, device)
    assert (
        tuple(grad is not None for grad in gradients(runner, output(runner, x, params), x, params)) == needs
    )


@pytest.mark.parametrize(("span", "scale"), [(1e20, 1e-20), (1e3, 1e-30)])
def test_values_may_span_the_range_of_fp32(device, span, scale):
    """Small inputs meet large weights, and every entry of every result must keep its digits."""
    chain = Chain.of([140, 200, 3])
    runner = prepare(chain, device)
    x, first, *rest = check.sample(runner.workload, 200, device)
    sizes = torch.logspace(-math.log10(span), math.log10(span), 140, device=device)
    x, params = x * sizes, [first / sizes, *rest]
    grad = torch.randn(200, 3, device=device) * scale * (1e8 if span > 1e10 else 1)
    ours = [output(runner, x, params), *gradients(runner, grad, x, params)]
    plain, exact = (by_torch(chain, x, params, grad, dtype) for dtype in (torch.float32, torch.float64))
    for found, theirs, true, unit in zip(ours, plain, exact, [1, sizes, 1 / sizes, 1, 1, 1], strict=True):
        true = true * unit
        assert error(found.double() * unit, true) <= 2 * error(theirs.double() * unit, true) + 1e-6


@pytest.mark.skipif(ON_GPU, reason="a compiled kernel cannot be watched")
@pytest.mark.parametrize("kind", ["ordinary", "dead rows and units", "a small input meets a large weight"])
def test_only_tiles_that_would_lose_digits_are_computed_again(device, monkeypatch, kind):
    again = Mock(wraps=kernels._sums)
    monkeypatch.setattr(kernels, "_sums", again)
    runner = prepare(Chain.of([20, 40, 3]), device)
    x, first, *rest = check.sample(runner.workload, 30, device)
    grad = torch.randn(30, 3) * torch.logspace(-30, 10, 30)[:, None]
    if kind == "dead rows and units":
        x[3], grad[5], first[7], first[8] = 0, 0, 0, 1e-40
    elif kind != "ordinary":
        x[:, 0], first[:, 0] = x[:, 0] * 1e-15, first[:, 0] * 1e15
    gradients(runner, grad, x, [first, *rest])
    assert again.called == kind.startswith("a small")


def test_infinity_and_nan_show_where_pytorchs_do(device):
    chain = Chain.of([140, 200, 3])
    runner = prepare(chain, device)
    x, *params = check.sample(runner.workload, 40, device)
    x[3, 5], x[7, 139], grad = math.inf, math.nan, torch.randn(40, 3, device=device)
    ours = [output(runner, x, params), *gradients(runner, grad, x, params)]
    for found, plain in zip(ours, by_torch(chain, x, params, grad, torch.float32), strict=True):
        assert torch.equal(found.isfinite(), plain.isfinite())


@pytest.mark.parametrize(("kind", "columns"), [("relu", 200), ("tanh", 200), ("gelu", 400)])
def test_it_saves_no_more_for_a_row_than_pytorch(device, kind, columns):
    saves = prepare(Chain.of([140, 200, 3], kind), device).saves
    assert sum(one.size for one in saves if one.per_row) == columns


def test_it_is_offered_for_fp32_chains_whose_matmuls_outweigh_their_traffic():
    def offered(width, mode, training):
        workload = Workload.of(Chain.of([width] * 3), mode, training=training)
        return "layered" in TRITON.configs(workload, INTERPRETER)

    assert offered(64, "fp32", True) and offered(256, "fp32", False)
    assert not (offered(32, "fp32", True) or offered(128, "fp32", False) or offered(256, "tf32", True))


@pytest.mark.parametrize("widths", [(260, 1024, 3), (300, 270)], ids=str)
def test_wide_chains_and_single_layers(device, widths):
    workload = Workload.of(Chain.of(widths), "fp32", training=True)
    assert TRITON.refusal(workload, INTERPRETER) is None
    found = check.errors(prepare(workload.chain, device), device, rows=ROWS if ON_GPU else 4)
    check.enforce(TRITON, workload, found)


def test_it_alone_takes_layers_that_no_one_kernel_does():
    def workload(width, mode):
        return Workload.of(Chain.of([64, width, width, 3]), mode)

    assert TRITON.configs(workload(1024, "fp32"), INTERPRETER) == ("layered",)
    for refused in (workload(1025, "fp32"), workload(512, "tf32"), workload(512, "fp16")):
        assert "too wide" in TRITON.refusal(refused, INTERPRETER)
