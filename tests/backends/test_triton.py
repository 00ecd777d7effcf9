"""The Triton backend against float64: in the interpreter without a GPU, and compiled with one."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlpfuse import backends
from mlpfuse.backends import autograd, buffers, check
from mlpfuse.backends.buffers import MOST_ROWS_SUMMED, summing_count
from mlpfuse.backends.device import INTERPRETER, Gpu, gpu_of
from mlpfuse.backends.triton.launch import DoesNotFit
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.reference import DTYPES, matmul_precision
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from tests.chains import (
    ALL_MODES,
    ON_GPU,
    WIDE_TAILS,
    assert_right_in_a_wide_tail,
    assert_right_in_every_band,
    assert_right_over_very_many_rows,
    assert_within_contract,
    chains,
    exact_output,
    gradients,
    output,
    run_chain,
    run_workload,
)

TRITON = backends.get("triton")
METHODS = ["recompute", "pair", "saved"]
SMALL = Chain.of([24, 100, 7], "relu")  # Every backward method takes it.
ROWS = 1000 if ON_GPU else 70


def prepare(workload, device, layout=PLAIN, method="", first=0):
    """A runner of the first config that fits, counting from ``first``."""
    names = [name for name in TRITON.configs(workload, gpu_of(device)) if name.endswith(method)]
    first %= len(names)
    for name in names[first:] + names[:first]:
        try:
            return TRITON.prepare(workload, device, name, layout)
        except DoesNotFit:
            continue
    raise AssertionError(f"none of {names} fits")


@pytest.mark.parametrize("mode", ALL_MODES)
@settings(max_examples=5 if ON_GPU else 8)
@given(chain=chains(), first=st.integers(0, 3), rows=st.integers(1, 140))
@example(chain=Chain((Layer(33, 257, False, Activation(shift=-0.5)), Layer(257, 16))), first=1, rows=70)
def test_inference_meets_the_contract(device, mode, chain, first, rows):
    workload = Workload.of(chain, mode)
    runner = prepare(workload, device, first=first)
    check.enforce(TRITON, workload, check.errors(runner, device, rows=70001 if ON_GPU else 140))
    # A few rows say little about an error, so they are held to the rows of a larger batch instead.
    x, *params = check.sample(workload, 140, device)
    assert torch.equal(output(runner, x[:rows], params), output(runner, x, params)[:rows])


@pytest.mark.parametrize("mode", ALL_MODES)
@settings(max_examples=3)
@given(chain=chains(12 if ON_GPU else 4), first=st.integers(0, 3), data=st.data())
def test_training_meets_the_contract(device, mode, chain, first, data):
    count = 1 + len(chain.param_shapes)
    needs = data.draw(st.none() | st.tuples(*[st.booleans()] * count).filter(any))
    workload, layout = Workload.of(chain, mode, training=True), Layout(needs_grad=needs)
    runner = prepare(workload, device, layout, first=first)
    check.enforce(TRITON, workload, check.errors(runner, device, rows=70001 if ON_GPU else 150))
    x, *params = check.sample(workload, 1, device)
    grads = gradients(runner, output(runner, x, params), x, params)
    assert tuple(grad is not None for grad in grads) == (needs or (True,) * count)
    for grad, tensor in zip(grads, (x, *params), strict=True):
        assert grad is None or (grad.dtype, grad.shape) == (tensor.dtype, tensor.shape)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_every_backward_method_in_every_mode(device, mode, method):
    workload = Workload.of(Chain.of([24, 64, 7], "gelu"), mode, training=True)
    runner = TRITON.prepare(workload, device, f"resident+{method}")
    check.enforce(TRITON, workload, check.errors(runner, device, rows=70001 if ON_GPU else 300))


def test_the_overlapped_forward_trains_two_wide_layers(device):
    workload = Workload.of(Chain.of([20, 200, 136, 5], "tanh"), "fp16-autocast", training=True)
    assert "overlapped+saved" in TRITON.configs(workload, INTERPRETER)
    runner = TRITON.prepare(workload, device, "overlapped+saved")
    check.enforce(TRITON, workload, check.errors(runner, device, rows=70001 if ON_GPU else 150))


@pytest.mark.parametrize("mode", ["fp16", "fp16-autocast"])
def test_packed_weights_are_read_afresh_and_give_the_same_numbers(device, mode):
    workload = Workload.of(Chain.of([67, 131, 5]), mode)
    offered = TRITON.configs(workload, gpu_of(device))
    assert "packed" in offered and ("streamed" in offered) == (mode == "fp16")
    runner = TRITON.prepare(workload, device, "packed")
    check.verify(TRITON, runner, device)
    x, *params = check.sample(workload, 8, device)
    before = output(runner, x, params)
    params[-1].data += 1
    torch.testing.assert_close(output(runner, x, params), before + 1, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("wave", [torch.sin, torch.cos])
def test_a_sine_of_large_angles_in_fp32(device, wave):
    workload = Workload.of(Chain((Layer(16, 16, False, Activation.of(wave.__name__)),)), "fp32")
    x = torch.randn(64, 16, device=device) * torch.logspace(0, 7, 64, device=device)[:, None]
    found = output(prepare(workload, device), x, [torch.eye(16, device=device)])
    assert_within_contract(found, wave(x), wave(x.double()))


@pytest.mark.gpu
def test_a_tile_that_is_read_through_two_descriptors(device):
    """The ptxas of Triton 3.6 turns this kernel into one that faults, unless its PTX is mended."""
    workload = Workload.of(SMALL, "fp32", training=True)
    assert check.verify(TRITON, TRITON.prepare(workload, device, "streamed+pair"), device).gradient > 0


@pytest.mark.parametrize(
    ("widths", "mode", "config"),
    [
        ([16, 134, 134, 134, 6], "fp16-autocast", "streamed+saved"),
        ([128, 48, 48, 16], "fp16", "resident+saved"),
    ],
)
def test_a_saved_backward_from_few_rows_to_many(device, widths, mode, config):
    workload = Workload.of(Chain.of(widths), mode, training=True)
    runner = TRITON.prepare(workload, device, config)
    check.verify(TRITON, runner, device)
    for rows in (8, 512, 4096, 2**14, 2**16, 2**18, 2**20) if ON_GPU else (8,):
        x, *params = check.sample(workload, rows, device)
        grad = output(runner, x, params)
        assert all(one.isfinite().all() for one in gradients(runner, grad / rows, x, params))


@pytest.mark.parametrize("mode", ["fp16-autocast", "fp32"])
@pytest.mark.parametrize("alpha", [0.1, 100.0, -2.0])
def test_celu_with_any_alpha(device, alpha, mode):
    workload = Workload.of(
        Chain((Layer(24, 40, True, Activation("celu", alpha)), Layer(40, 3))), mode, training=True
    )
    assert check.verify(TRITON, prepare(workload, device), device).gradient > 0


def test_twelve_layers(device):
    workload = Workload.of(Chain.of([20] * 13, "tanh"), "fp16", training=True)
    assert check.verify(TRITON, prepare(workload, device), device).gradient > 0


@pytest.mark.parametrize("mode", ["fp16", "fp32"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_near_zero_and_in_their_tails(device, kind, mode):
    activation = Activation.of(kind)
    workload = Workload.of(Chain((Layer(16, 16, False, activation),)), mode, training=True)
    runner = prepare(workload, device, Layout(needs_grad=(True, False)), "recompute")
    assert_right_in_every_band(runner, activation, [torch.eye(16, device=device, dtype=DTYPES[mode])])


@pytest.mark.parametrize("mode", ["fp16", "fp32"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_nan_and_infinity_come_out_where_pytorch_has_them(device, kind, mode):
    workload = Workload.of(Chain.of([5, 20, 3], kind), mode)
    x, *params = check.sample(workload, 8, device)
    x[1, 0], x[3, 1], x[5, 2] = math.nan, math.inf, -math.inf
    found, plain = output(prepare(workload, device), x, params), run_workload(workload, x, params)
    assert found[1].isnan().all()
    assert torch.equal(found.isfinite(), plain.isfinite())


@pytest.mark.parametrize("scale", [1e-20, 1e5, 1e30])
def test_strict_fp32_keeps_its_range(device, scale):
    workload = Workload.of(Chain.of([24, 64, 7], bias=False), "fp32")
    x, *params = check.sample(workload, ROWS, device)
    x *= scale
    found = output(prepare(workload, device), x, params)
    assert_within_contract(found, run_workload(workload, x, params), exact_output(workload.chain, x, params))


@pytest.mark.gpu
def test_tf32_is_as_accurate_as_cublas(device):
    workload = Workload.of(Chain.of([64, 128, 128, 16]), "tf32")
    x, *params = check.sample(workload, 4096, device)
    with matmul_precision("tf32"):
        plain = run_chain(workload.chain, x, params)
    found = output(prepare(workload, device), x, params)
    assert_within_contract(found, plain, exact_output(workload.chain, x, params))


@pytest.mark.parametrize(
    ("mode", "method"), [("fp32", "saved"), *(("fp16-autocast", one) for one in METHODS)]
)
@settings(max_examples=3)
@given(exponent=st.sampled_from([-8, 4, -4, 0]), mean=st.booleans())
def test_gradients_at_any_loss_scale(device, mode, method, exponent, mean):
    workload = Workload.of(SMALL, mode, training=True)
    x, *params = check.sample(workload, ROWS, device)
    grad = torch.randn(ROWS, 7, device=device) * 10.0**exponent / (ROWS if mean else 1)
    squares = check.squared_errors(prepare(workload, device, method=method), [x, *params], [grad.to(x.dtype)])
    # PyTorch's weight gradients overflow fp16 at the largest scales, and then it sets no bound.
    found = check.relative(squares.nan_to_num(math.inf, math.inf), training=True)
    assert found.gradient <= 2 * found.torch_gradient + 1e-6
    assert math.isfinite(found.gradient)


@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_fp16_on_request_scales_an_fp32_models_gradients(device, scale):
    workload = replace(Workload.of(SMALL, "fp32", training=True), precision="fp16")
    runner = prepare(workload, device)
    x, *params = check.sample(workload, ROWS, device)
    grad = torch.randn(ROWS, 7, device=device)
    power = 2.0 ** round(math.log2(scale))
    check.verify(TRITON, runner, device)
    scaled, plain = gradients(runner, grad * power, x, params), gradients(runner, grad, x, params)
    for found, expected in zip(scaled, plain, strict=True):
        assert torch.equal(found, expected * power)


@pytest.mark.parametrize("method", METHODS)
def test_gradients_repeat_bit_for_bit_and_show_an_overflow(device, method):
    workload = Workload.of(SMALL, "fp16-autocast", training=True)
    runner = prepare(workload, device, method=method)
    x, *params = check.sample(workload, 300_000 if ON_GPU else 300, device)
    grad = torch.randn(len(x), 7, device=device).half()
    first = gradients(runner, grad, x, params)
    assert all(map(torch.equal, first, gradients(runner, grad, x, params)))
    grad[-1, 0] = math.inf
    assert not any(one.isfinite().all() for one in gradients(runner, grad, x, params))


@pytest.mark.parametrize("method", ["recompute", "saved"])
@pytest.mark.parametrize("tail", WIDE_TAILS)
def test_an_fp32_output_far_in_its_tail(device, tail, method):
    assert_right_in_a_wide_tail(lambda workload: prepare(workload, device, method=method), device, *tail)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_sums_over_very_many_rows(device, method):
    workload = Workload.of(Chain.of([24, 64, 7]), "fp16-autocast", training=True)
    assert_right_over_very_many_rows(prepare(workload, device, method=method), device)


@example(rows=2**35, at_once=132)
@given(rows=st.integers(1, 2**35), at_once=st.integers(0, 1000))
def test_no_program_sums_too_many_rows_or_none(rows, at_once):
    count = summing_count(rows, 64, at_once)
    assert (count - 1) * 64 < rows and count <= 65535  # CUDA's limit on a grid's second side.
    assert rows <= count * MOST_ROWS_SUMMED or count == 65535


def test_a_backward_in_pieces(device, monkeypatch):
    monkeypatch.setattr(buffers, "SMALL_SCRATCH_BYTES", 1)
    workload = Workload.of(Chain.of([5, 20, 20, 3], "elu"), "fp32", training=True)
    runner = prepare(workload, device, method="saved")
    assert runner._piece_rows(600) == 256
    check.enforce(TRITON, workload, check.errors(runner, device, rows=600))
    x, *params = check.sample(workload, 600, device)
    x, grad = x.view(2, 300, 5), torch.randn(2, 300, 3, device=device)
    flat = gradients(runner, grad.flatten(0, 1), x.flatten(0, 1), params)
    assert all(
        torch.equal(a.flatten(), b.flatten())
        for a, b in zip(gradients(runner, grad, x, params), flat, strict=True)
    )


def test_autograd_gives_a_runner_the_input_dtype_that_it_was_compiled_for(device):
    workload = replace(Workload.of(SMALL, "fp16-autocast", training=True), input_dtypes=("fp32",))
    runner = prepare(workload, device)
    x, *params = check.sample(workload, 8, device)
    seen, backward = [], runner.backward
    runner.backward = lambda grads, read, saved: seen.append(read[0].dtype) or backward(grads, read, saved)
    autograd.Fused(runner)([tensor.requires_grad_() for tensor in (x, *params)])[0].sum().backward()
    assert seen == [torch.float32]


def test_wrong_numbers_are_caught(device):
    workload = Workload.of(SMALL, "fp16")
    runner = prepare(workload, device)
    right = runner.forward
    runner.forward = lambda tensors: ([right(tensors)[0][0] * 1.002], ())
    with pytest.raises(check.WrongNumbers, match="output error"):
        check.verify(TRITON, runner, device)


@pytest.mark.parametrize(
    ("widths", "capability", "words"),
    [([16] * 14, (9, 0), "12 layers"), ([64, 512, 512, 3], (9, 0), "512 to 512"), ([16] * 3, (7, 5), "8.0")],
)
def test_refusals_name_their_cause(widths, capability, words):
    assert words in TRITON.refusal(Workload.of(Chain.of(widths)), Gpu("card", capability, 1, 1, 65536))
