"""The generated CUDA kernels against float64: emulated without a GPU, and compiled on a Hopper GPU."""

import math
from dataclasses import replace
from functools import partial
from itertools import compress, count

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from mlpfuse import backends
from mlpfuse.autotune.block_shapes import Sketch, encoder_layer, message, normalised
from mlpfuse.backends import check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.cuda.graph import plans, stage
from mlpfuse.backends.cuda.graph.launcher import Launcher
from mlpfuse.backends.derivatives import check as derivative_check
from mlpfuse.backends.derivatives.derivative import Derivative, Part
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir import reference
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.saving import saved_by_torch
from mlpfuse.ir.workload import MODES, PLAIN, Layout, Workload
from tests.backends.test_cuda import layouts
from tests.backends.test_extremes import by_torch
from tests.blocks import blocks, needs_of, with_row_numbers, with_tensor_encodings
from tests.chains import (
    ON_GPU,
    WIDE_TAILS,
    assert_right_in_a_wide_tail,
    assert_right_in_every_band,
    assert_right_over_very_many_rows,
    assert_within_contract,
    chains,
    error,
    exact_output,
    gradients,
    needs_hopper,
    output,
    run_chain,
)

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

CUDA = backends.get("cuda")
#: On a GPU, several tiles for each warpgroup and several pieces. The last tile is partial.
ROWS = 120_001 if ON_GPU else 70
SMALL = Chain.of([20, 40, 5])


def prepare(workload, device, layout=PLAIN):
    return CUDA.prepare(workload, device, "graph", layout)


def trained(graph, mode="fp32"):
    return Workload.of(graph, mode, training=True)


def meets_the_contract(workload, device, layout=PLAIN, rows=ROWS):
    check.enforce(CUDA, workload, check.errors(prepare(workload, device, layout), device, rows))


@settings(max_examples=6 if ON_GPU else 3)
@given(chain=chains(3), mode=st.sampled_from([*MODES][::-1]), training=st.booleans(), data=st.data())
def test_any_chain_meets_the_contract(device, chain, mode, training, data):
    workload = Workload.of(chain, mode, training=training)
    meets_the_contract(workload, device, data.draw(layouts(workload)))


@pytest.mark.parametrize("mode", MODES if ON_GPU else ["fp32", "bf16-autocast"])
@settings(max_examples=2)
@given(block=blocks(136), data=st.data())
def test_any_block_meets_the_contract(device, mode, block, data):
    assume(not block.channels_first)
    workload = trained(block, mode)
    dtypes = st.sampled_from([workload.input_dtypes[0], workload.param_dtype])
    workload = replace(workload, input_dtypes=data.draw(st.tuples(dtypes, dtypes)))
    meets_the_contract(workload, device, Layout(needs_grad=data.draw(needs_of(block))))


def test_fp32_results_do_not_shrink_on_average_and_whole_numbers_stay_exact(device):
    """A bias of one rounding shows in the gradient of a loss that is near its minimum."""
    workload = Workload.of(Chain.of([16, 160, 64], "none", bias=False), "fp32")
    runner, (x, *weights) = prepare(workload, device), check.sample(workload, 128, device)
    y, exact = output(runner, x, weights), exact_output(workload.chain, x, weights)
    assert abs((y * exact).sum() / exact.square().sum() - 1) < 2**-25
    x, weights = (10 * x).round(), [(50 * one).round() for one in weights]
    assert torch.equal(output(runner, x, weights).double(), exact_output(workload.chain, x, weights))


@settings(max_examples=60)
@given(block=blocks(1024), mode=st.sampled_from([*MODES]), training=st.booleans(), data=st.data())
def test_what_is_not_refused_has_a_plan_that_fits(block, mode, training, data):
    workload = Workload.of(block, mode, training=training)
    assume(not CUDA.refusal(workload, INTERPRETER))
    plan = plans.of_workload(workload, INTERPRETER, Layout(needs_grad=data.draw(needs_of(block))))
    assert all(build.shared_bytes <= INTERPRETER.shared_memory for build in plan.builds().values())


WIDE = {
    "streamed weights, ragged blocks": trained(Chain.of([63, 330, 200, 3], "silu"), "fp32"),
    "a norm in sweeps": trained(normalised([24, 1024, 8], "mish", "layer_norm"), "fp16-autocast"),
    "dropout": trained(encoder_layer(21, 140, rate=0.25), "tf32"),
}
if ON_GPU:
    WIDE |= {mode: trained(normalised([1024] * 3, "gelu", "rms_norm"), mode) for mode in ("fp32", "bf16")}


@pytest.mark.parametrize("name", WIDE)
def test_values_that_do_not_fit_in_registers(device, name):
    meets_the_contract(WIDE[name], device, rows=ROWS // 3)


def test_a_pass_in_several_kernels_and_pieces_repeats_bit_for_bit(device, monkeypatch):
    monkeypatch.setattr(stage, "MOST_INSTRUCTIONS", 700)
    monkeypatch.setattr(stage, "CACHED_INSTRUCTIONS", 700)
    workload = trained(Chain.of([17, 30, 30, 30, 2], "tanh"))
    assert len(plans.of_workload(workload, INTERPRETER, PLAIN).backward.stage.kernels) > 1
    runner = prepare(workload, device)
    x, *params = check.sample(workload, 700, device)
    grad = torch.randn(700, 2, device=device) + 0.25
    with runner.crowded():
        first, second = (gradients(runner, grad, x, params) for _ in range(2))
    assert all(map(torch.equal, first, second))
    plain, exact = (
        by_torch(workload.chain, x, params, grad, one)[1:] for one in (torch.float32, torch.float64)
    )
    for found in zip(first, plain, exact, strict=True):
        assert_within_contract(*found)


@pytest.mark.parametrize("kind", ACTIVATIONS if ON_GPU else ["sin", "softplus", "leaky_relu"])
def test_activations_near_zero_and_in_their_tails(device, kind):
    activation = Activation.of(kind)
    chain = Chain((Layer(16, 16, False, activation), Layer(16, 16, False)))
    runner = prepare(trained(chain), device, Layout(needs_grad=(True, False, False)))
    assert_right_in_every_band(runner, activation, [torch.eye(16, device=device)] * 2)


@pytest.mark.parametrize("wave", [torch.sin, torch.cos])
def test_a_sine_of_any_size_is_accurate_or_at_least_a_sine(device, wave):
    runner = prepare(
        Workload.of(Chain((Layer(16, 16, False, Activation.of(wave.__name__)),)), "fp32"), device
    )
    x = (
        torch.randint(1, 2**11, (40, 16), device=device)
        * 2.0 ** torch.arange(-20, 100, 3, device=device)[:, None]
    )
    y = output(runner, x, [torch.eye(16, device=device)])
    assert (y.double() - wave(x.double()))[x < 1e7].abs().max() < 4e-7 and y.abs().max() <= 1 + 1e-6


def test_a_sine_of_a_single_large_product_is_as_accurate_as_pytorchs(device):
    chain = Chain((Layer(1, 16, False, Activation("sin", 30.0)),))
    x, params = torch.rand(ROWS, 1, device=device), [100 * torch.rand(16, 1, device=device)]
    found, exact = (
        output(prepare(Workload.of(chain, "fp32"), device), x, params),
        exact_output(chain, x, params),
    )
    assert error(found, exact) <= 1.25 * error(run_chain(chain, x, params), exact)


@pytest.mark.parametrize("tail", WIDE_TAILS if ON_GPU else WIDE_TAILS[::3])
def test_an_fp32_output_far_in_its_tail(device, tail):
    assert_right_in_a_wide_tail(lambda workload: prepare(workload, device), device, *tail)


def assert_right_in_units(runner, x, params, grad, units):
    ours = [output(runner, x, params), *gradients(runner, grad, x, params)]
    plain, exact = (by_torch(SMALL, x, params, grad, dtype) for dtype in (torch.float32, torch.float64))
    for *found, unit in zip(ours, plain, exact, units, strict=True):
        assert_within_contract(*(one.double() * unit for one in found))


@pytest.mark.parametrize(("span", "scale"), [(1e20, 1e-12), (1e3, 1e-30), (1e5, 1.0), (1.0, 1e33)])
def test_values_may_span_the_range_of_fp32(device, span, scale):
    """Small inputs meet large weights, and every entry of every result must keep its digits."""
    x, first, *rest = check.sample(trained(SMALL), 70, device)
    sizes = torch.logspace(-math.log10(span), math.log10(span), 20, device=device)
    grad, units = (torch.randn(70, 5, device=device) + 0.25) * scale, [1, sizes, 1 / sizes, 1, 1, 1]
    assert_right_in_units(prepare(trained(SMALL), device), x * sizes, [first / sizes, *rest], grad, units)


def test_small_rows_may_meet_large_gradients(device):
    x, first, bias, *rest = check.sample(trained(SMALL), 70, device)
    sizes = torch.logspace(-20, 20, 70, device=device)[:, None]
    params, grad = [first, bias * 0, rest[0], rest[1] * 0], torch.randn(70, 5, device=device) / sizes
    runner = prepare(trained(SMALL), device)
    assert_right_in_units(runner, x * sizes, params, grad, [1 / sizes, sizes, 1, 1, 1, 1])


@pytest.mark.parametrize("kind", ["dense", "pruned", "dead rows and units", "small meets large"])
def test_only_rows_that_would_lose_digits_are_computed_again(device, kind):
    runner = prepare(trained(SMALL), device)
    x, first, _, second, _ = tensors = check.sample(runner.workload, 30, device)
    grad = torch.randn(30, 5, device=device) * torch.logspace(-30, 10, 30, device=device)[:, None]
    if kind == "pruned":
        first *= torch.rand_like(first) < 0.1
    elif kind == "dead rows and units":
        x[3], grad[5], first[7], first[8], second[:, 8] = 0, 0, 0, 1e-40, 1e-30
    elif kind != "dense":
        grad[:, 0], second[0] = grad[:, 0] * 1e-15, second[0] * 1e15
    _, saved = runner.forward(tensors)
    for copy in runner.recall(tensors, saved).params.values():
        copy.fill_(math.nan)  # Only the careful way reads these.
    assert runner.backward([grad], [x], saved)[0].isnan().any() == (kind == "small meets large")


@pytest.mark.parametrize("where", ["input", "weight"])
def test_infinity_and_nan_show_where_pytorchs_do(device, where):
    runner = prepare(trained(SMALL), device)
    x, *params = check.sample(runner.workload, 40, device)
    spoiled, grad = x if where == "input" else params[0], torch.randn(40, 5, device=device)
    spoiled[3, 5] = -math.inf
    x[7, 19] = math.nan
    ours = [output(runner, x, params), *gradients(runner, grad, x, params)]
    for found, plain in zip(ours, by_torch(SMALL, x, params, grad, torch.float32), strict=True):
        assert torch.equal(found.isfinite(), plain.isfinite())


@pytest.mark.parametrize(("mode", "value"), [("bf16-autocast", 3.14159), ("fp32", 1000.3)])
def test_equal_values_in_a_row_are_normalised_to_zero(device, mode, value):
    sketch = Sketch(24)
    sketch.layer(sketch.norm(sketch.layer(0, 100), "layer_norm"), 8)
    workload = Workload.of(sketch.block(), mode)
    runner, (x, first, bias, *rest) = prepare(workload, device), check.sample(workload, 5, device)
    found, expected = (
        output(runner, x, [first * 0, torch.full_like(bias, one), *rest]) for one in (value, 0)
    )
    assert torch.equal(found, expected)


def test_wide_inputs_are_saved_rounded_and_recalled_for_a_second_derivative(device):
    workload = replace(trained(message(24, 32, "tanh"), "bf16-autocast"), input_dtypes=("fp32",) * 3)
    runner = prepare(workload, device)
    assert runner.reads == ()
    tensors = [one.requires_grad_() for one in check.sample(workload, 40, device)]
    grad = torch.randn(40, 24, device=device)

    def second(run):
        (y,) = run([one * 1 for one in tensors])
        (slope,) = torch.autograd.grad(y, tensors[1], grad, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), tensors[:4])

    torch.testing.assert_close(second(Fused(runner)), second(lambda given: reference.run(workload, given)))


@pytest.mark.parametrize(("kind", "size"), [("relu", 800 + 32), ("tanh", 800), ("gelu", 1600)])
def test_it_saves_what_pytorch_does_and_a_bit_for_each_relu(kind, size):
    plan = plans.of_workload(trained(Chain.of([140, 200, 3], kind)), INTERPRETER, PLAIN)
    assert sum(size for _, size in plan.saves) == size


@pytest.mark.parametrize(
    ("widths", "mode", "size"), [((40, 48, 24, 4), "fp32", 4 * 72), ((64, 32, 4), "fp16-autocast", 0)]
)
def test_it_saves_less_where_it_would_peak_above_pytorch(device, widths, mode, size):
    workload = trained(Chain.of(widths, "elu"), mode)
    assert sum(size for _, size in plans.of_workload(workload, INTERPRETER, PLAIN).saves) == size
    meets_the_contract(workload, device)


@pytest.mark.parametrize("how", ["plain", "retained", "checkpoint", "deterministic"])
def test_a_backward_may_fill_what_those_before_it_have_freed(device, monkeypatch, request, how):
    if how == "deterministic":
        request.getfixturevalue(how)
    workload = trained(Chain.of([20, 40, 20], "tanh"))
    fused, spare, real = Fused(prepare(workload, device)), [], Launcher.__call__
    tensors = [one.requires_grad_() for one in check.sample(workload, ROWS, device)]

    def gradients(run):
        y = tensors[0]
        for _ in range(3):
            given = y, *tensors[1:]
            (y,) = checkpoint(run, given, use_reentrant=False) if how == "checkpoint" else run(given)
        return torch.autograd.grad(y.square().sum(), tensors, retain_graph=how == "retained")

    monkeypatch.setattr(Launcher, "__call__", lambda *args: spare.extend(args[6:]) or real(*args))
    first, again = gradients(fused), gradients(fused)
    saved = sum(one.size * one.dtype.itemsize * (ROWS if one.per_row else 1) for one in fused.runner.saves)
    assert spare == [at * saved * (how == "plain") for at in range(3)] * 2
    assert all(map(torch.equal, first, again))
    assert max(map(error, first, gradients(partial(reference.run, workload)))) < 1e-5


def test_a_scaled_activation_leaves_as_much_room_as_a_plain_one():
    """PyTorch saves the product that it is taken of."""
    chains = (Chain((Layer(2, 64, True, Activation("sin", w)), Layer(64, 3, True))) for w in (1.0, 30.0))
    plain, scaled = (plans.of_workload(trained(chain), INTERPRETER, PLAIN).saves for chain in chains)
    assert plain == scaled == ((32, 2 * 4 * 64),)


def encoded(coordinates, octaves, activation):
    """The encoding feeds the first layer, and joins again after it."""
    waves = (("x", 1.0), *((name, 2.0**k) for k in range(octaves) for name in ("sin", "cos")))
    sketch = Sketch(coordinates)
    code = sketch.op("encode", 0, waves=waves)
    hidden = sketch.op("activate", sketch.layer(code, 24), activation=Activation.of(activation))
    sketch.layer(sketch.op("concat", code, hidden), 3)
    return sketch.block()


@pytest.mark.parametrize(("coordinates", "mode"), [(3, "fp32"), (7, "fp16-autocast")])
def test_an_encoding(device, coordinates, mode):
    meets_the_contract(
        replace(trained(encoded(coordinates, 10, "relu"), mode), input_dtypes=("fp32",)), device
    )


def test_encodings_by_tensors_of_frequencies_and_centres(device):
    workload = trained(with_tensor_encodings(24, ("coordinate", "band", "wave")), "bf16-autocast")
    meets_the_contract(replace(workload, input_dtypes=("fp32", "fp32")), device)


def test_frequencies_must_stay_as_they_were_only_for_the_gradient_of_the_coordinates(device):
    workload = trained(with_tensor_encodings())
    runner = prepare(workload, device, Layout(needs_grad=(False, *workload.graph.trainable[1:])))
    tensors = [*map(torch.Tensor.requires_grad_, check.sample(workload, 70, device), runner.needs)]
    assert workload.graph.param_names[0][1] == "frequencies" and 2 not in Fused(runner).kept
    assert 2 in saved_by_torch(workload, workload.graph.trainable)[0]
    ours, theirs = (run(tensors)[0] for run in (Fused(runner), partial(reference.run, workload)))
    tensors[2].add_(1)
    wanted = [one for one in tensors if one.requires_grad]
    found, expected = (torch.autograd.grad(y.sum(), wanted) for y in (ours, theirs))
    assert all(error(*pair) < 1e-5 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("mode", ["fp32", "fp16", "bf16-autocast"] if ON_GPU else ["fp16"])
def test_one_number_for_each_row(device, mode):
    meets_the_contract(trained(with_row_numbers(70), mode), device)


THRICE = {
    "chain": Chain.of([2, 20, 20, 1], "tanh"),
    "norm": normalised([5, 24, 2], "silu", "rms_norm"),
    "encoding": encoded(2, 3, "softplus"),
    "tensor encodings": with_tensor_encodings(),
}


@pytest.mark.parametrize("name", THRICE)
def test_a_third_derivative_by_inputs_and_parameters(device, name):
    function = Derivative(trained(THRICE[name]), CUDA, device)
    inputs, trainable = range(function.workload.graph.input_count), function.workload.graph.trainable
    for wanted in ((*inputs,), (*inputs,), (*compress(count(), trainable),)):
        slots, present = tuple(range(len(function.dtypes))), (True,) * len(function.output_dtypes)
        function = function.gradient((Part(function, slots, present),), wanted)
    assert function.order == 3 and function.refusal is None
    derivative_check.verify(function, function.compile())


@pytest.mark.gpu
def test_sums_over_very_many_rows(device):
    assert_right_over_very_many_rows(
        prepare(trained(Chain.of([16, 128, 128, 8]), "fp16-autocast"), device), device
    )


@pytest.mark.gpu
def test_over_two_to_the_31_elements(device):
    workload = trained(Chain.of([128, 16, 128]), "fp16")
    runner, (x, *params) = prepare(workload, device), check.sample(workload, 2**10, device)
    y, many = output(runner, x, params), x.repeat(2**14 + 1, 1)
    assert torch.equal(output(runner, many, params)[-len(x) :], y)
    assert torch.equal(
        gradients(runner, many, many, params)[0][-len(x) :], gradients(runner, x, x, params)[0]
    )


def _joined(*widths):
    sketch = Sketch(*widths)
    sketch.layer(sketch.layer(sketch.op("concat", *range(len(widths))), 32), 8)
    return sketch.block()


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (Chain.of([16, 1025, 3]), "up to 1024"),
        (Chain.of([16] * 14), "12 layers"),
        (Chain.of([1024] * 6), "4,194,304 weights"),
        (normalised([3, 24, 20], "tanh", "batch_norm", channels_first=True), "convolutions"),
        (_joined(3, 3, 3, 3, 3), "at most 4 pieces"),
    ],
)
def test_refusals_name_their_cause(graph, words):
    workload = Workload.of(graph, "fp32")
    assert words in CUDA.refusal(workload, INTERPRETER) and not CUDA.configs(workload, INTERPRETER)
    with pytest.raises(ValueError, match=words):
        CUDA.precompile(workload, INTERPRETER, "graph")
