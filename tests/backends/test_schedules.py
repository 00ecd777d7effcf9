"""Resident weights and recomputation, as schedules of the kernel that runs any graph."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mlpfuse.autotune.block_shapes import Sketch, encoder_layer, gated, message, normalised, radiance
from mlpfuse.backends import buffers, check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.device import INTERPRETER, gpu_of
from mlpfuse.backends.triton.configs import resident_programs
from mlpfuse.backends.triton.launch import DoesNotFit
from mlpfuse.ir import reference
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.saving import saved_by_torch
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from tests.backends.test_blocks import MODES, POINTS, ROWS, TRITON, sample, step
from tests.backends.test_changed_in_place import derivatives
from tests.blocks import blocks, needs_of

SMALL = encoder_layer(16, 40, rate=0.25)


def prepare(workload, device, config, layout=PLAIN):
    try:
        return TRITON.prepare(workload, device, config, layout)
    except DoesNotFit:
        assume(False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("config", "training"), [("block-resident", False), ("block-resident", True), ("block-recompute", True)]
)
@settings(max_examples=2)
@given(data=st.data())
def test_any_block_meets_the_contract(device, mode, config, training, data):
    block = data.draw(blocks(widest=72 if config == "block-recompute" else 264))
    layout = Layout(needs_grad=data.draw(needs_of(block)) if training else None)
    workload = Workload.of(block, mode, training=training)
    assume(resident_programs(workload, gpu_of(device)))  # Others take minutes to compile, and do not fit.
    check.enforce(TRITON, workload, check.errors(prepare(workload, device, config, layout), device, ROWS))


@pytest.mark.parametrize("widths", [[3, 520, 7], [16, 160, 160, 24]])
def test_resident_weights_are_taken_in_slices(device, widths):
    workload = Workload.of(Chain.of(widths, "gelu"), "fp16")
    runner = prepare(workload, device, "block-resident")
    assert runner._programs["forward"].phases[0].slices > 1
    check.enforce(TRITON, workload, check.errors(runner, device, 2 * ROWS))


@pytest.mark.parametrize("block", [SMALL, POINTS], ids=["rows", "planes"])
def test_the_schedules_agree_and_repeat_bit_for_bit(device, block, monkeypatch):
    monkeypatch.setattr(buffers, "SMALL_SCRATCH_BYTES", 1)
    workload = Workload.of(block, "fp32", training=True)
    tensors = sample(workload, device, 17, 13)
    expected = step(prepare(workload, device, "block"), tensors)
    for config in ("block-resident", "block-recompute"):
        runner = prepare(workload, device, config)
        found = step(runner, tensors)
        torch.testing.assert_close(found, expected)
    assert all(map(torch.equal, found, step(runner, tensors)))


def _with_vectors():
    sketch = Sketch(8, 5)
    both = sketch.layer(sketch.op("concat", 0, sketch.norm(1, "batch_norm")), 24)
    value, gate = (sketch.op("part", both, width=12, number=start) for start in (0, 12))
    x = sketch.op("shift", sketch.op("mul", value, sketch.activate(gate, "silu")), params=("bias",))
    sketch.layers(sketch.norm(x), (8, 5), "tanh")
    return sketch.block()


@pytest.mark.parametrize("mode", ["fp32", "fp16-autocast"])
def test_recomputing_reads_only_inputs_and_copies_of_the_parameters(device, mode):
    workload = Workload.of(_with_vectors(), mode, training=True)
    runner, tensors = prepare(workload, device, "block-recompute"), sample(workload, device, 2, 8)
    assert runner.reads == (0, 1) and not any(one.per_row for one in runner.saves)
    needs, unfused = runner.needs, []
    free = set(range(len(tensors))) - saved_by_torch(workload, needs)[0]
    fused = Fused(runner, lambda: unfused.append(True))

    def first(run):
        leaves = [one.clone().requires_grad_(need) for one, need in zip(tensors, needs, strict=True)]
        (y,) = run(leaves)
        for at in free:
            leaves[at].data.fill_(math.nan)
        found = torch.autograd.grad(y.float().sin().sum(), [one for one in leaves if one.requires_grad])
        return torch.cat([one.double().flatten() for one in found])

    def plain(given):
        return reference.run(workload, given)

    pairs = [(first(fused), first(plain))]
    assert not unfused
    pairs += zip(*(derivatives(run, tensors, needs, free) for run in (fused, plain)), strict=True)
    assert unfused
    for ours, theirs in pairs:
        assert (ours - theirs).norm() <= (1e-4 if mode == "fp32" else 2e-2) * theirs.norm()


@pytest.mark.parametrize("stride", [0, 3])
def test_vectors_are_copied_with_any_stride_and_keep_their_range(device, stride):
    workload = Workload.of(_with_vectors(), "fp16-autocast", training=True)
    shapes = workload.graph.param_shapes
    layout = Layout(param_strides=tuple((shape[1], 1) if len(shape) == 2 else (stride,) for shape in shapes))
    runner, tensors = prepare(workload, device, "block-recompute", layout), sample(workload, device, 16)
    tensors[3] *= 1e6  # The variance.
    tensors[1] *= 1e3
    grads = [torch.ones(16, 5, dtype=torch.half, device=device)]
    squares = check.squared_errors(runner, check.laid_out(tensors, layout), grads)
    check.enforce(TRITON, workload, check.relative(squares, True))


@pytest.mark.parametrize(
    ("block", "mode", "inference", "training"),
    [
        (gated(32, 64), "fp16", ["block-resident"], ["block-resident", "block-recompute"]),
        (POINTS, "fp16", ["block-resident"], ["block-resident"]),
        (message(128, 128), "fp16", [], []),
        (radiance(63, 256), "fp16", [], []),
        (normalised([64, 64, 64, 8], "relu", "layer_norm"), "fp32", ["block-resident"], []),
        (normalised([32, 64, 64, 8], "relu", "layer_norm"), "fp32", ["block-resident"], ["block-resident"]),
    ],
)
def test_they_are_offered_last_and_only_where_they_fit(block, mode, inference, training):
    workload = Workload.of(block, mode)
    assert TRITON.configs(workload, INTERPRETER) == ("block", "block-64", *inference)
    assert TRITON.configs(replace(workload, training=True), INTERPRETER) == ("block", "block-64", *training)
