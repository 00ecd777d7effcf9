"""The CUDA chain kernels against float64: emulated without a GPU, and compiled on a Hopper GPU."""

import math
import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mlpfuse import backends
from mlpfuse.backends import check
from mlpfuse.backends.cuda.chain.configs import plan
from mlpfuse.backends.cuda.chain.runner import ChainRunner
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from tests.chains import (
    HALF_MODES,
    ON_GPU,
    WIDE_TAILS,
    activations,
    assert_right_in_a_wide_tail,
    assert_right_in_every_band,
    assert_right_over_very_many_rows,
    gradients,
    needs_hopper,
    output,
    run_workload,
)
from tests.kernels.emulator import emulated

pytestmark = needs_hopper

CUDA = backends.get("cuda")
#: Enough for every group to take several tiles, and for the last tile to be partial.
ROWS = 120_001 if ON_GPU else 330

#: A chain for each way of fitting.
FITS = {
    "resident+whole": Chain.of([24, 40, 40, 7], "gelu"),
    "resident+passes": Chain.of([16, 256, 128, 80, 5], "elu"),
    "resident+slices": Chain.of([71, 370, 96], "silu"),
    "streamed+slices": Chain.of([120, 500, 128], "gelu"),
}


def prepare(workload, device, layout=PLAIN):
    if ON_GPU:
        return CUDA.prepare(workload, device, *CUDA.configs(workload, INTERPRETER), layout)
    return ChainRunner(plan(workload, INTERPRETER, layout), device, layout, emulated)


@st.composite
def workloads(draw, mode, training):
    depth = draw(st.sampled_from([3, 2, 2, 3, 4, 5, 12]))
    narrow = [24, 64, 1, 3, 12, 32, 33, 48, 70] + [96, 128, 200, 256] * (depth <= 4)
    widths = [draw(st.sampled_from(narrow + [300, 512] * (0 < at < depth <= 3))) for at in range(depth + 1)]
    kinds = [kind for kind in ACTIVATIONS if kind != "exp"] + ["none", "relu"] * 3  # exp can overflow.
    layers = [Layer(*sides, draw(st.booleans()), draw(activations(kinds))) for sides in pairwise(widths)]
    workload = Workload.of(Chain(tuple(layers)), mode, training=training)
    if workload.param_dtype == "fp32":
        ends = st.sampled_from([workload.precision, "fp32"])
        workload = workload.on(workload.chain, draw(ends), draw(ends))
    assume(not isinstance(plan(workload, INTERPRETER, PLAIN), str))
    return workload


@st.composite
def layouts(draw, workload):
    shapes = workload.chain.param_shapes
    transposed = tuple((1, shape[0]) if len(shape) == 2 else (2,) for shape in shapes)
    layout = Layout(
        param_strides=draw(st.sampled_from([None, transposed])), params_aligned=draw(st.booleans())
    )
    if not workload.training:
        return replace(layout, input=draw(st.sampled_from(["dense", "aligned", "strided"])))
    return replace(
        layout, needs_grad=draw(st.none() | st.tuples(*[st.booleans()] * (1 + len(shapes))).filter(any))
    )


@pytest.mark.parametrize("mode", HALF_MODES)
@settings(max_examples=10 if ON_GPU else 3)
@given(rows=st.integers(1, 140), data=st.data())
def test_inference_meets_the_contract(device, mode, rows, data):
    workload = data.draw(workloads(mode, training=False))
    layout = data.draw(layouts(workload))
    runner = prepare(workload, device, layout)
    check.enforce(CUDA, workload, check.errors(runner, device, ROWS))
    # A few rows say little about an error, so they are held to the rows of a larger batch instead.
    x, *params = check.laid_out(check.sample(workload, 140, device), layout)
    few = x[:rows].T.contiguous().T if layout.input == "strided" else x[:rows]
    assert torch.equal(output(runner, few, params), output(runner, x, params)[:rows])


@pytest.mark.parametrize("mode", HALF_MODES)
@settings(max_examples=8 if ON_GPU else 2)
@given(data=st.data())
def test_training_meets_the_contract(device, mode, data):
    workload = data.draw(workloads(mode, training=True))
    layout = data.draw(layouts(workload))
    runner = prepare(workload, device, layout)
    check.enforce(CUDA, workload, check.errors(runner, device, ROWS))
    x, *params = check.laid_out(check.sample(workload, 1, device), layout)
    grads = gradients(runner, output(runner, x, params), x, params)
    assert tuple(grad is not None for grad in grads) == layout.needed(workload)
    for grad, tensor in zip(grads, (x, *params), strict=True):
        assert grad is None or (grad.dtype, grad.shape) == (tensor.dtype, tensor.shape)


@pytest.mark.parametrize("mode", HALF_MODES if ON_GPU else ["fp16-autocast"])
@pytest.mark.parametrize("config", FITS)
def test_each_way_of_fitting_is_right_and_repeats_bit_for_bit(device, config, mode):
    workload = Workload.of(FITS[config], mode, training=True)
    assert CUDA.configs(workload, INTERPRETER) == (config,)
    runner = prepare(workload, device)
    check.enforce(CUDA, workload, check.errors(runner, device, rows=ROWS))
    x, *params = check.sample(workload, ROWS if ON_GPU else 3, device)
    grad = torch.randn_like(output(runner, x, params))
    first = gradients(runner, grad, x, params)
    assert all(map(torch.equal, first, gradients(runner, grad, x, params)))
    grad[-1, 0] = math.inf
    assert not any(one.isfinite().all() for one in gradients(runner, grad, x, params))


def test_celu_with_any_alpha(device):
    hidden = [Layer(24, 24, True, Activation("celu", alpha)) for alpha in (0.1, 100.0, -2.0)]
    workload = Workload.of(Chain((*hidden, Layer(24, 3))), "fp16-autocast", training=True)
    assert check.verify(CUDA, prepare(workload, device), device).gradient > 0


def test_a_layer_taken_in_chunks_and_streamed(device):
    """Matmuls that read their sums while undefined were merged by the compiler, one chunk into the next."""
    workload = Workload.of(Chain.of([64, 256, 256, 250, 16]), "bf16")
    assert CUDA.configs(workload, INTERPRETER) == ("streamed",)
    check.enforce(CUDA, workload, check.errors(prepare(workload, device), device, rows=ROWS))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_near_zero_and_in_their_tails(device, kind):
    activation = Activation.of(kind)
    chain = Chain((Layer(16, 16, False, activation), Layer(16, 16, False)))
    runner = prepare(Workload.of(chain, training=True), device, Layout(needs_grad=(True, False, False)))
    params = [torch.eye(16, device=device).half()] * 2
    assert_right_in_every_band(runner, activation, params)


@pytest.mark.parametrize("kind", ACTIVATIONS if ON_GPU else ["relu", "tanh", "gelu"])
def test_nan_and_infinity_come_out_where_pytorch_has_them(device, kind):
    workload = Workload.of(Chain.of([5, 20, 3], kind))
    x, *params = check.sample(workload, 8, device)
    x[1, 0], x[3, 1], x[5, 2] = math.nan, math.inf, -math.inf
    found, plain = output(prepare(workload, device), x, params), run_workload(workload, x, params)
    assert found[1].isnan().all()
    assert torch.equal(found.isfinite(), plain.isfinite())


@pytest.mark.parametrize("scale", [1e-8, 1e-4, 1e4])
def test_gradients_at_any_loss_scale(device, scale):
    workload = Workload.of(FITS["resident+whole"], "fp16-autocast", training=True)
    x, *params = check.sample(workload, 200, device)
    grad = (torch.randn(200, 7, device=device) * scale).half()
    squares = check.squared_errors(prepare(workload, device), [x, *params], [grad])
    found = check.relative(squares.nan_to_num(math.inf, math.inf), training=True)
    assert math.isfinite(found.gradient) and found.gradient <= 2 * found.torch_gradient + 1e-6


@pytest.mark.parametrize("tail", WIDE_TAILS)
def test_an_fp32_output_far_in_its_tail(device, tail):
    assert_right_in_a_wide_tail(lambda workload: prepare(workload, device), device, *tail)


@pytest.mark.gpu
def test_sums_over_very_many_rows(device):
    workload = Workload.of(Chain.of([16, 128, 128, 8]), "fp16-autocast", training=True)
    assert_right_over_very_many_rows(prepare(workload, device), device)


def test_the_backward_uses_the_weights_that_the_forward_saw(device):
    workload = Workload.of(FITS["resident+whole"], "fp16-autocast", training=True)
    runner = prepare(workload, device)
    x, *params = check.sample(workload, 70, device)
    (y,), saved = runner.forward([x, *params])
    before = runner.backward([y], [x], saved)
    params[0].add_(1)
    assert all(map(torch.equal, before, runner.backward([y], [x], saved)))
    assert not torch.equal(y, output(runner, x, params))


@pytest.mark.parametrize(
    ("workload", "capability", "words"),
    [
        (Workload.of(Chain.of([16] * 3)), (8, 9), "capability 9.0"),
        (Workload.of(Chain.of([16] * 3)), (10, 0), "capability 9.0"),
        (Workload.of(Chain.of([16] * 3), "tf32"), (9, 0), "fp16 and bf16"),
        (replace(Workload.of(Chain.of([16] * 3)), param_dtype="bf16"), (9, 0), "one of fp16 and bf16"),
        (Workload.of(Chain.of([16] * 14)), (9, 0), "2 to 12 layers"),
        (Workload.of(Chain.of([300, 16, 3])), (9, 0), "both ends"),
        (Workload.of(Chain.of([16, 5000, 3])), (9, 0), "4096"),
        (Workload.of(Chain.of([256, 1024, 256])), (9, 0), "registers"),
        (Workload.of(Chain.of([64, 256, 256, 3]), training=True), (9, 0), "gradients do not fit"),
        (Workload.of(Chain((Layer(4, 4, True, Activation("softplus", 1, math.inf)),) * 2)), (9, 0), "finite"),
    ],
)
def test_refusals_name_their_cause(workload, capability, words):
    gpu = replace(INTERPRETER, capability=capability)
    assert words in plan(workload, gpu, PLAIN)
    refusal = CUDA.refusal(workload, gpu)  # That of the generated kernels, which take most of these.
    assert CUDA.configs(workload, gpu) == (() if refusal else ("graph",))
    with pytest.raises(ValueError, match=re.escape(refusal or "no config")):
        CUDA.precompile(workload, gpu, "resident")
