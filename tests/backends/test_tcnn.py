"""The tinycudann backend, on a stand-in and, where it is installed, on the real library."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mlpfuse.backends.device import INTERPRETER
from mlpfuse.backends.tcnn import backend
from mlpfuse.backends.tcnn import runner as tcnn_runner
from mlpfuse.backends.tcnn.packing import HIDDEN, Packing, Shape
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Layout, Workload
from tests.backends import fake_tinycudann
from tests.chains import gradients, output, run_chain, run_workload

BACKEND = backend.BACKEND
CPU = torch.device("cpu")
SMALL = Chain.of((16, 24, 24, 3))

#: Where all rows have one gradient, 256 equal terms round alike in an fp16 sum. That can add up to 4.2%.
DRIFT = 0.03


@pytest.fixture
def install(monkeypatch):
    def install(module):
        monkeypatch.setitem(sys.modules, "tinycudann", module)
        backend._library.cache_clear()
        return module

    yield install
    backend._library.cache_clear()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.tcnn)])
def place(request, install):
    """The device on which the library under test runs."""
    if request.param == "real":
        return torch.device("cuda")
    install(fake_tinycudann.library())
    return CPU


def tensors(workload, rows, place):
    chain, generator = workload.chain, torch.Generator().manual_seed(rows)

    def draw(shape, dtype, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(place, DTYPES[dtype])

    fans = [layer.n_in for layer in chain.layers for _ in range(1 + layer.bias)]
    shapes = zip(chain.param_shapes, fans, strict=True)
    params = [draw(shape, workload.param_dtype, (3 * fan) ** -0.5) for shape, fan in shapes]
    x = draw((rows, chain.widths[0]), workload.input_dtype)
    return x, params, draw((rows, chain.widths[-1]), workload.output_dtype)


def differentiate(function, grad, leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    out = function(leaves[0], leaves[1:])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def error(value, exact):
    return ((value.double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def check(runner, x, params, grad, *, loss_scale=1.0, drift=0.0):
    """Hold the output and each gradient to the bound. PyTorch's error is taken where fp16 has range."""
    workload, chain = runner.workload, runner.workload.chain
    exact = differentiate(lambda x, p: run_chain(chain, x, p), grad, [t.double() for t in (x, *params)])
    theirs = differentiate(lambda x, p: run_workload(workload, x, p), grad, [x, *params])
    ours = [output(runner, x, params)]
    if workload.training:
        ours += gradients(runner, grad * loss_scale, x, params)
    pairs = []
    for index, value in enumerate(ours):
        assert (value.dtype, value.shape) == (theirs[index].dtype, theirs[index].shape)
        assert value.is_contiguous() and value._base is None
        unscaled = value.double() / (loss_scale if index else 1)
        torch_error = error(theirs[index], exact[index])
        pairs.append((error(unscaled, exact[index]), torch_error if torch_error < 1 else 0.0))
    errors = " ".join(f"{own:.1e}/{torch_error:.1e}" for own, torch_error in pairs)
    line = f"{chain.widths} {chain.layers[0].activation.kind}, {len(x)} rows, own/torch error: {errors}"
    print(line)
    for index, (own, torch_error) in enumerate(pairs):
        assert own <= BACKEND.error_limit(workload, torch_error, gradient=index > 0) + drift * (index > 1), (
            line
        )


@st.composite
def chains(draw, kinds):
    hidden = draw(st.lists(st.sampled_from([7, 15, 16, 31, 32, 48, 64, 127]), min_size=1, max_size=3))
    widths = [draw(st.sampled_from([1, 3, 16, 17, 32, 70, 200])), *hidden, draw(st.sampled_from([3, 16, 40]))]
    smooth_last = sorted(set(ACTIVATIONS) - {"relu", "leaky_relu"})
    names = [draw(st.sampled_from(kinds))] * len(hidden) + [draw(st.sampled_from(smooth_last))]
    shapes = zip(pairwise(widths), names, strict=True)
    return Chain(tuple(Layer(*shape, draw(st.booleans()), Activation.of(name)) for shape, name in shapes))


@settings(max_examples=30, phases=[Phase.generate])
@given(
    chain=chains(["none", "relu", "leaky_relu", "tanh", "sigmoid"]),
    mode=st.sampled_from(["fp16", "fp16-autocast"]),
    rows=st.sampled_from([1, 255, 256, 700]),
)
def test_outputs_meet_the_bound(place, chain, mode, rows):
    workload = Workload.of(chain, mode)
    check(BACKEND.prepare(workload, place, "nojit"), *tensors(workload, rows, place))


@settings(max_examples=25, phases=[Phase.generate])
@given(
    chain=chains(["none", "tanh", "sigmoid"]),  # A kink makes a few rows' gradients a matter of luck.
    rows=st.sampled_from([1, 255, 256, 700]),
    loss_scale=st.sampled_from([1e-8, 1.0, 1e4]),
)
def test_gradients_meet_the_bound_at_any_loss_scale(place, chain, rows, loss_scale):
    workload = Workload.of(chain, "fp16-autocast", training=True).on(chain, "fp32", "fp32")
    check(BACKEND.prepare(workload, place, "nojit"), *tensors(workload, rows, place), loss_scale=loss_scale)


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("training", [False, True])
def test_each_hidden_activation_in_each_config(place, kind, training):
    workload = Workload.of(Chain.of(SMALL.widths, kind), "fp16-autocast", training=training)
    x, params, grad = tensors(workload, 4096, place)
    # The real JIT takes many seconds for each network.
    quick = place == CPU or (kind, training) == ("tanh", False)
    for config in BACKEND.configs(workload, INTERPRETER) if quick else ["nojit"]:
        check(BACKEND.prepare(workload, place, config), x / 2, params, grad)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_each_last_activation(place, kind):
    last = Activation(kind, 0.7, gain=1.5, shift=0.25)
    chain = Chain((Layer(5, 16, True, Activation("tanh")), Layer(16, 4, True, last)))
    workload = Workload.of(chain, "fp16-autocast", training=True)
    x, params, grad = tensors(workload, 1000, place)
    z = run_chain(Chain.of(chain.widths, "tanh"), x.float(), params)
    check(BACKEND.prepare(workload, place, "nojit"), x, params, grad * (z.abs() > 0.01))  # Off any kink.


@pytest.mark.parametrize("config", ["nojit", "jit"])
def test_long_sums_stay_in_range_and_can_be_made_to_repeat(place, config):
    workload = Workload.of(SMALL, "fp16-autocast", training=True)
    x, params, grad = tensors(workload, (1 << 20 if place.type == "cuda" else 1 << 13) - 300, place)
    runner = BACKEND.prepare(workload, place, config)
    check(runner, x, params, grad)
    for input_scale in (1, 200):
        check(runner, x.abs() * input_scale, params, torch.full_like(grad, 64), drift=DRIFT)

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, *others = (gradients(runner, grad, x, params) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    if place == CPU:
        assert sys.modules["tinycudann"].calls[-1] == ("bwd", 8192, False)


@pytest.mark.parametrize("kind", ["none", "sigmoid"])
def test_sums_of_equal_terms(place, kind):
    workload = Workload.of(Chain.of(SMALL.widths, kind), "fp16-autocast", training=True)
    x, params, grad = tensors(workload, 7900, place)
    check(BACKEND.prepare(workload, place, "nojit"), x, params, torch.ones_like(grad), drift=DRIFT)


@pytest.mark.tcnn
@pytest.mark.parametrize("rows", [4096, 1 << 18])
@pytest.mark.parametrize(
    "chain",
    [
        Chain.of((32, 64, 64, 3)),
        Chain.of((64,) * 6 + (3,), bias=False),
        Chain.of((64, 128, 128, 128, 16), bias=False),
        Chain.of((200,) + (32,) * 11 + (40,)),
        Chain.of((200, 32, 32, 32, 32, 40), "sigmoid"),
    ],
    ids=lambda chain: "-".join(map(str, chain.widths)),
)
def test_large_networks(chain, rows):
    place, workload = torch.device("cuda"), Workload.of(chain, "fp16-autocast", training=True)
    check(BACKEND.prepare(workload, place, "nojit"), *tensors(workload, rows, place))


def test_rows_are_taken_in_blocks_and_chunks(install, monkeypatch):
    library = install(fake_tinycudann.library())
    monkeypatch.setattr(tcnn_runner, "BLOCK_ELEMENTS", 128 * 512)
    monkeypatch.setattr(tcnn_runner, "GRADIENT_ROWS", 256)
    workload = Workload.of(Chain.of(SMALL.widths, "tanh"), "fp16-autocast", training=True)
    check(BACKEND.prepare(workload, CPU, "nojit"), *tensors(workload, 1400, CPU))
    assert max(rows for _, rows, _ in library.calls) == 512
    assert max(rows for name, rows, _ in library.calls if name == "bwd") == 256


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e5])
@pytest.mark.parametrize("kind", ["relu", "leaky_relu", "tanh"])
def test_an_input_that_is_not_finite_in_fp16_spoils_its_own_row(place, bad, kind):
    workload = Workload.of(SMALL, "fp16-autocast", training=True).on(Chain.of(SMALL.widths, kind), "fp32")
    x, params, grad = tensors(workload, 300, place)
    x[0, 2] = bad
    runner = BACKEND.prepare(workload, place, "nojit")
    out, (grad_x, *grads) = output(runner, x, params), gradients(runner, grad, x, params)
    assert out[0].isnan().all() and out[1:].isfinite().all() and grad_x[1:].isfinite().all()
    assert not any(one.isfinite().all() for one in grads[::2])


def test_a_bad_weight_or_gradient_shows(place):
    workload = Workload.of(SMALL, "fp16-autocast", training=True)
    x, params, grad = tensors(workload, 300, place)
    runner = BACKEND.prepare(workload, place, "nojit")
    assert all(not one.any() for one in gradients(runner, torch.zeros_like(grad), x, params))
    grad[7, 1] = torch.inf
    assert not any(one.isfinite().all() for one in gradients(runner, grad, x, params))
    params[0][3, 3] = torch.nan
    assert output(runner, x, params).isnan().all()


def test_strides_leading_dimensions_and_fresh_weights(place):
    workload = Workload.of(SMALL, "fp16")
    x, params, _ = tensors(workload, 512, place)
    runner = BACKEND.prepare(workload, place, "nojit")
    expected = output(runner, x, params)
    strided = [param.t().contiguous().t().requires_grad_() for param in params]
    out = output(runner, x.t().contiguous().t().unflatten(0, (2, 256)), strided)
    assert torch.equal(out, expected.view(2, 256, 3)) and not out.requires_grad
    assert torch.equal(output(runner, x[5], params), expected[5])
    params[-2].data.zero_()
    assert torch.equal(output(runner, x, params), params[-1].expand(512, 3))


@pytest.mark.parametrize("needs", [(True,) + (False,) * 6, (False, False, True, True, False, False, True)])
def test_only_needed_gradients_are_returned(place, needs):
    workload = Workload.of(SMALL, "fp16-autocast", training=True)
    x, params, grad = tensors(workload, 300, place)
    every = gradients(BACKEND.prepare(workload, place, "nojit"), grad, x, params)
    some = gradients(BACKEND.prepare(workload, place, "nojit", Layout(needs_grad=needs)), grad, x, params)
    for needed, one, expected in zip(needs, some, every, strict=True):
        assert torch.equal(one, expected) if needed else one is None


def test_threads_agree_with_one(place):
    workload = Workload.of(SMALL, "fp16-autocast", training=True)
    runner = BACKEND.prepare(workload, place, "nojit")
    jobs = [tensors(workload, 300 + index, place) for index in range(8)]

    def step(job):
        x, params, grad = job
        with torch.cuda.stream(torch.cuda.Stream()) if place.type == "cuda" else contextlib.nullcontext():
            return [one.cpu() for one in (output(runner, x, params), *gradients(runner, grad, x, params))]

    expected = list(map(step, jobs))
    with ThreadPoolExecutor(8) as pool:
        for results, alone in zip(pool.map(step, jobs * 3), expected * 3, strict=True):
            assert all(map(torch.equal, results, alone))


def test_preparing_draws_no_random_numbers(place):
    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if place.type == "cuda" else [])]

    before = states()
    with torch.inference_mode():
        BACKEND.prepare(Workload.of(Chain.of((9, 9, 9)), training=True), place, "nojit")
    assert all(map(torch.equal, before, states()))


@given(chain=chains(sorted(HIDDEN)))
@settings(max_examples=25)
def test_unpacking_undoes_packing(chain):
    params, packing = tensors(Workload.of(chain), 1, CPU)[1], Packing(chain, CPU)
    assert all(map(torch.equal, packing.unpack(packing.pack(params), torch.float16), params))


@pytest.mark.parametrize(
    ("chain", "padded"),
    [
        (Chain.of((32, 64, 64, 3), bias=False), (32, 64, 64, 16)),
        (Chain.of((32, 64, 64, 3)), (48, 128, 128, 16)),
        (Chain.of((31, 63, 64, 17)), (32, 64, 64, 32)),
        (Chain.of((64, 128, 64)), (80, 128, 64)),
    ],
)
def test_padded_widths(chain, padded):
    assert BACKEND.padded_widths(Workload.of(chain)) == Shape.of(chain).padded_widths == padded


def hidden(*activations):
    return Chain((*(Layer(8, 8, True, activation) for activation in activations), Layer(8, 8)))


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (Workload.of(SMALL, "fp32"), "computes in fp16, not fp32"),
        (Workload.of(SMALL, "bf16"), "not bf16"),
        (Workload.of(Chain.of((8, 8))), "at least two layers"),
        (Workload.of(Chain.of((8,) * 14)), "at most 12 layers"),
        (Workload.of(Chain.of((8, 129, 8))), "at most 128 wide, not 129"),
        (Workload.of(Chain.of((8, 128, 128, 8))), "no spare unit"),
        (Workload.of(Chain.of((1024, 128, 8))), "shared memory"),
        (Workload.of(Chain.of((8, 8, 5000))), "at most 4096 outputs"),
        (Workload.of(hidden(Activation("gelu"))), "no gelu"),
        (Workload.of(hidden(Activation("softplus", 10.0))), "overflows"),
        (Workload.of(hidden(Activation("leaky_relu", 0.2))), "not 0.2"),
        (Workload.of(hidden(Activation("relu", gain=2.0))), "scale or shift"),
        (Workload.of(hidden(Activation("relu"), Activation("tanh"))), "not relu and tanh"),
    ],
)
def test_refusals_need_no_library(install, workload, words):
    install(None)
    assert words in BACKEND.refusal(workload, INTERPRETER)
    assert BACKEND.refusal(Workload.of(SMALL), INTERPRETER) is None
    assert "7.5" in BACKEND.refusal(workload, replace(INTERPRETER, capability=(7, 0)))


def test_jit_is_refused_where_its_gradients_are_wrong(install):
    install(fake_tinycudann.library())
    with pytest.raises(ValueError, match="nojit, not 'jit'"):
        BACKEND.prepare(Workload.of(Chain.of((8, 8, 8), "tanh"), training=True), CPU, "jit")


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"otype": "CutlassMLP"}, "only CutlassMLP"), ({"jit_compiles": False}, "JIT failed")],
)
def test_silent_fallbacks_are_noticed(install, fault, words):
    install(fake_tinycudann.library(**fault))
    with pytest.raises(RuntimeError, match=words):
        BACKEND.prepare(Workload.of(SMALL), CPU, "jit")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "not installed"),
        ("raise OSError('no build for\\nthis GPU')", "OSError: no build for this GPU"),
        ("import tinycudann_bindings_that_are_gone", "fails to import"),
        ("", "AttributeError"),
    ],
)
def test_a_broken_install_is_a_reason(install, monkeypatch, tmp_path, source, words):
    install(None)
    if source is not None:
        (tmp_path / "tinycudann.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["tinycudann"]
    assert words in BACKEND.missing() and backend.INSTALL in BACKEND.missing()
    assert BACKEND.version() is None
    with pytest.raises(RuntimeError, match=words):
        BACKEND.prepare(Workload.of(SMALL), CPU, "nojit")


def test_padding_rows_do_not_overflow(place):
    """On a row of zeros the first layer gives its bias, whose exponential is infinite."""
    workload = Workload.of(Chain.of((1, 15, 3), "exp"), "fp16", training=True)
    x, params, grad = tensors(workload, 6, place)
    params[0].fill_(-1), params[1].fill_(16)
    check(BACKEND.prepare(workload, place, "nojit"), (x * 4).round() / 8 + 16, params, grad)
