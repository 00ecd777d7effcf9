"""The block kernels against float64: in the interpreter without a GPU, and compiled with one."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mlpfuse import backends
from mlpfuse.autotune.block_shapes import Sketch, encoder_layer, gated, message, normalised
from mlpfuse.backends import buffers, check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.check import errors
from mlpfuse.backends.device import gpu_of
from mlpfuse.backends.triton.graph.configs import STREAMED
from mlpfuse.backends.triton.launch import DoesNotFit
from mlpfuse.ir import reference
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from tests.blocks import blocks, needs_of
from tests.chains import ALL_MODES, ON_GPU

TRITON = backends.get("triton")
#: The interpreter runs TF32 as fp32.
MODES = [mode for mode in ALL_MODES if ON_GPU or mode.values != ("tf32",)]
ROWS = 20016 if ON_GPU else 144
ENCODER = encoder_layer(24, 136, rate=0.25)
POINTS = replace(normalised([3, 24, 20], "tanh", "batch_norm", channels_first=True), ragged=True)


def prepare(workload, device, layout=PLAIN, first=0):
    for name in STREAMED[first:] + STREAMED[:first]:
        try:
            return TRITON.prepare(workload, device, name, layout)
        except DoesNotFit:
            continue
    assume(False)


def sample(workload, device, *leading):
    block = workload.graph
    like = torch.empty(leading[0], 1, *leading[1:]) if block.channels_first else torch.empty(*leading, 1)
    inputs = [
        torch.randn(reference.shaped(block, like, width), device=device, dtype=DTYPES[dtype])
        for width, dtype in zip(block.sizes, workload.input_dtypes, strict=False)
    ]
    return inputs + check.sample(workload, 1, device)[len(inputs) :]


def step(runner, tensors):
    torch.manual_seed(0)
    tensors = [*tensors, *reference.draw_masks(runner.workload, tensors[0])]
    outputs, saved = runner.forward(tensors)
    found = Fused(runner).backward(
        [y.sin() / 64 for y in outputs], [tensors[at] for at in runner.reads], saved
    )
    return outputs + [one for one in found if one is not None]


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=3 if ON_GPU else 5)
@given(block=blocks(), first=st.integers(0, 1), data=st.data())
def test_inference_meets_the_contract(device, mode, block, first, data):
    workload = Workload.of(block, mode)
    dtypes = st.sampled_from([workload.input_dtypes[0], workload.param_dtype])
    workload = replace(workload, input_dtypes=data.draw(st.tuples(dtypes, dtypes)))
    check.enforce(TRITON, workload, errors(prepare(workload, device, first=first), device, rows=ROWS))


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=3)
@given(block=blocks(), first=st.integers(0, 1), data=st.data())
def test_training_meets_the_contract(device, mode, block, first, data):
    workload, layout = Workload.of(block, mode, training=True), Layout(needs_grad=data.draw(needs_of(block)))
    check.enforce(TRITON, workload, errors(prepare(workload, device, layout, first), device, ROWS))


@pytest.mark.parametrize("block", [encoder_layer(16, 40, rate=0.25), POINTS], ids=["rows", "planes"])
def test_a_backward_in_pieces_repeats_bit_for_bit(device, block, monkeypatch):
    workload = Workload.of(block, "fp32", training=True)
    runner = prepare(workload, device, first=1)
    tensors = sample(workload, device, 40, 27)
    whole = step(runner, tensors)
    assert all(map(torch.equal, whole, step(runner, tensors)))
    monkeypatch.setattr(buffers, "SMALL_SCRATCH_BYTES", 1)
    assert runner._piece_rows(1080, 27 if block.channels_first else 64) < 1080
    torch.testing.assert_close(step(runner, tensors), whole)


@pytest.mark.parametrize("block", [message(5, 20), gated(5, 20, wrapped=True)], ids=["message", "gated"])
def test_nan_and_infinity_stay_in_their_rows(device, block):
    workload = Workload.of(block, "fp16")
    tensors = sample(workload, device, 8)
    tensors[0][1, 0], tensors[0][3, 1] = math.nan, math.inf
    ((found,), _), (plain,) = (
        prepare(workload, device).forward(tensors),
        reference.run(workload, tensors),
    )
    assert found[1].isnan().all() and torch.equal(found.isfinite(), plain.isfinite())


def test_a_residual_stream_in_fp32_keeps_its_range_under_autocast(device):
    workload = Workload.of(ENCODER, "fp16-autocast", training=True)
    workload = replace(workload, input_dtypes=("fp16", "fp32"))
    tensors = sample(workload, device, 8)
    tensors[1] *= 1e6
    assert all(one.isfinite().all() for one in step(prepare(workload, device), tensors))


def test_fp16_on_request_meets_its_bound(device):
    workload = replace(Workload.of(gated(24, 40, wrapped=True), "fp32", training=True), precision="fp16")
    assert check.verify(TRITON, prepare(workload, device), device).gradient > 0


def test_wrong_numbers_are_caught(device):
    runner = prepare(Workload.of(gated(24, 40), "fp16"), device)
    right = runner.forward
    runner.forward = lambda tensors: ([y * 1.003 for y in right(tensors)[0]], [])
    with pytest.raises(check.WrongNumbers, match="output error"):
        check.verify(TRITON, runner, device)


def test_equal_ops_and_equal_deltas_are_shared(device):
    sketch = Sketch(16)
    joined = sketch.op("concat", sketch.activate(0, "gelu"), sketch.activate(0, "gelu"), 0)
    x = sketch.op("add", sketch.layer(joined, 16), sketch.layer(0, 16))
    gate = sketch.op("mul", sketch.norm(x), sketch.norm(x))
    sketch.layer(sketch.op("add", gate, sketch.op("layer_norm", x, number=1e-5)), 8)
    runner = prepare(Workload.of(sketch.block(), "fp16", training=True), device)
    assert check.verify(TRITON, runner, device).gradient > 0
    kinds = [step.kind for step in runner._backward.tape.instructions]
    assert kinds.count("pull_back") == kinds.count("standardise_back") == 1
    assert len({product.right for product in runner._backward.products}) == 2


def _two_adapters():
    sketch, x = Sketch(8), 0
    x = sketch.layer(x, 512)
    sketch.op("add", x, sketch.layers(x, (16, 512), "relu"))
    return sketch.block()


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (normalised([8, 512, 8], "relu", "layer_norm"), "512 features are normalised together"),
        (gated(512, 1024), "other side is as wide"),
        (_two_adapters(), "needed again"),
        (normalised([8] * 14, "relu", "dropout"), "12 layers"),
    ],
)
def test_refusals_name_their_cause(device, block, words):
    assert words in TRITON.refusal(Workload.of(block), gpu_of(device))
