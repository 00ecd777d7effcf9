"""Tensors that change between a block's forward and its backward, against plain PyTorch."""

import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.autotune.block_shapes import Sketch, gated, message, normalised
from mlpfuse.backends.autograd import Fused
from mlpfuse.ir import reference
from mlpfuse.ir.saving import saved_by_torch
from mlpfuse.ir.workload import Layout, Workload
from tests.backends.test_blocks import prepare, sample
from tests.blocks import blocks, needs_of


def derivatives(run, tensors, needs, overwritten=()):
    """The first and second, after some tensors have been overwritten under autograd's eyes."""
    leaves = [one.clone().requires_grad_(need) for one, need in zip(tensors, needs, strict=True)]
    given, wanted = [leaf.clone() for leaf in leaves], [leaf for leaf in leaves if leaf.requires_grad]
    torch.manual_seed(0)
    loss = sum(y.float().sin().sum() for y in run(given))
    for at in overwritten:
        given[at].mul_(wanted[0].sum() * math.nan)
    first = torch.autograd.grad(loss, wanted, create_graph=True)
    second = torch.autograd.grad(sum(one.float().square().sum() for one in first) / 64, wanted)
    return [torch.cat([one.double().flatten() for one in order]) for order in (first, second)]


def assert_survives(device, workload, needs):
    unfused = []
    fused = Fused(prepare(workload, device, Layout(needs_grad=needs)), lambda: unfused.append(True))
    tensors = sample(workload, device, 2, 8)
    free = set(range(len(tensors))) - saved_by_torch(workload, needs)[0]
    found = derivatives(fused, tensors, needs, free)
    expected = derivatives(lambda given: reference.run(workload, given), tensors, needs, free)
    assert unfused
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= (1e-4 if workload.precision == "fp32" else 2e-2) * theirs.norm()


@settings(max_examples=8)
@given(block=blocks(), mode=st.sampled_from(["fp32", "fp32", "fp16-autocast"]), data=st.data())
def test_derivatives_are_those_at_the_forward(device, block, mode, data):
    assert_survives(device, Workload.of(block, mode, training=True), data.draw(needs_of(block)))


def _activated_join(*kinds):
    sketch = Sketch(8, 5)
    x = sketch.op("concat", 0, 1)
    for kind in kinds:
        x = sketch.activate(x, kind)
    sketch.layers(x, (8, 5), "relu")
    return sketch.block()


def _shared_with_a_relu():
    sketch = Sketch(8)
    sketch.op("add", sketch.layer(0, 8), sketch.layer(sketch.activate(0, "relu"), 8))
    return sketch.block()


def _after(norm):
    sketch = Sketch(8)
    sketch.layers(sketch.norm(0, norm), (8, 5), "tanh")
    return sketch.block()


def test_an_input_that_is_not_read_is_freed_and_still_watched(device):
    workload = Workload.of(_after("layer_norm"), "fp32", training=True)
    fused = Fused(prepare(workload, device, Layout()))
    leaf, *params = (one.requires_grad_() for one in sample(workload, device, 2, 8))
    x = leaf * 2
    (y,), memory = fused([x, *params]), weakref.ref(x.untyped_storage())
    x.detach().add_(1)
    del x
    gc.collect()  # Triton's interpreter leaves cycles.
    assert memory() is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "block",
    [
        normalised([3, 8, 8, 5], "relu", "batch_norm", channels_first=True),
        _activated_join("gelu", "relu"),
        _shared_with_a_relu(),
        _after("batch_norm"),
    ],
    ids=["batch norm", "join", "relu", "normalised input"],
)
def test_values_that_are_saved_in_another_form(device, block, frozen):
    needs = (True, *[False] * (len(block.trainable) - 1)) if frozen else block.trainable
    assert_survives(device, Workload.of(block, "fp32", training=True), needs)


@pytest.mark.parametrize("block", [gated(8, 16, wrapped=True), message(8, 8)], ids=["gated", "message"])
def test_weights_and_inputs_that_autocast_copies(device, block):
    workload = Workload.of(block, "fp16-autocast", training=True)
    assert_survives(device, replace(workload, input_dtypes=("fp32",) * block.input_count), block.trainable)


@settings(max_examples=40)
@given(block=blocks(), mode=st.sampled_from(["fp32", "fp16-autocast"]), data=st.data())
def test_the_saved_tensors_are_pytorchs(device, block, mode, data):
    workload, needs = Workload.of(block, mode, training=True), data.draw(needs_of(block))
    dtypes = st.sampled_from([workload.input_dtype, workload.param_dtype])
    workload = replace(workload, input_dtypes=data.draw(st.tuples(dtypes, dtypes)))
    tensors = list(map(torch.Tensor.requires_grad_, sample(workload, device, 2, 3), needs))
    loss, refused = sum(y.sum() for y in reference.run(workload, tensors)), set()
    for at, tensor in enumerate(tensors):
        version = tensor._version
        tensor.detach().add_(0)
        try:
            loss.backward(retain_graph=True)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            refused.add(at)
        torch._C._autograd._unsafe_set_version_counter([tensor], [version])
    # RMSNorm is one op that saves all, or several, by the device and the dtypes. The former is assumed.
    unsure = {place for place, (at, _) in enumerate(block.param_names, 2) if block.ops[at].kind == "rms_norm"}
    unsure.update(block.ops[at].args[0] for at in block.where("rms_norm") if block.ops[at].args[0] < 2)
    listed = saved_by_torch(workload, needs)[0]
    assert listed - unsure <= refused <= listed
