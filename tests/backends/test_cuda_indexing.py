"""Gathers and sums by index in the generated kernels: emulated without a GPU."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mlpfuse
from mlpfuse.backends import check
from mlpfuse.backends.autograd import Fused
from mlpfuse.backends.derivatives import check as derivative_check
from mlpfuse.backends.derivatives.derivative import Derivative, Part
from mlpfuse.ir import reference
from mlpfuse.ir.workload import INDEX, Layout
from tests.backends.test_cuda_graph import CUDA, meets_the_contract, prepare, trained
from tests.blocks import convolution, edge_update, needs_of
from tests.capture.helpers import Net, agree, mlp, twins
from tests.chains import ON_GPU, assert_within_contract, error, needs_hopper
from tests.hazards.twins import cotangent, python

pytestmark = [needs_hopper, pytest.mark.usefixtures("cuda_kernels")]

CONVOLUTION = trained(convolution(70, "silu"))
EDGE_UPDATE = trained(edge_update(10, 24))


def test_fp32_tables_under_autocast(device):
    block = edge_update(*(128, 128) if ON_GPU else (10, 72), summed=True)
    dtypes = "fp32", INDEX, INDEX, "fp32", "fp32"
    meets_the_contract(replace(trained(block, "bf16-autocast"), input_dtypes=dtypes), device)


@pytest.mark.parametrize("mode", ["fp32", "tf32", "fp16", "bf16"] if ON_GPU else ["fp16"])
@settings(max_examples=3 if ON_GPU else 1)
@given(data=st.data())
def test_any_gradients_meet_the_contract(device, mode, data):
    block = data.draw(st.sampled_from([convolution(20, "relu"), edge_update(7, 33)]))
    meets_the_contract(trained(block, mode), device, Layout(needs_grad=data.draw(needs_of(block))))


def results(run, tensors, trainable, dtype):
    leaves = [
        one.to(dtype).requires_grad_() if can else one for one, can in zip(tensors, trainable, strict=True)
    ]
    (y,) = run(leaves)
    grad = cotangent(y)
    return y, *torch.autograd.grad(y, [one for one in leaves if one.requires_grad], grad)


def assert_right(runner, tensors):
    graph = runner.workload.graph
    tensors = [one.detach() for one in tensors]
    ours = results(Fused(runner), tensors, graph.trainable, torch.float32)
    plain, exact = (
        results(
            lambda given, dtype=dtype: reference.evaluate(graph, given, [dtype] * len(graph.ops)),
            tensors,
            graph.trainable,
            dtype,
        )
        for dtype in (torch.float32, torch.float64)
    )
    for found in zip(ours, plain, exact, strict=True):
        assert_within_contract(*found)


def test_rows_that_are_computed_again_are_added_once(device):
    """Doubt arises at the start in the first rows, and in the others only once a slice has been added."""
    runner, tensors = prepare(CONVOLUTION, device), check.sample(CONVOLUTION, 150, device)
    *_, first, bias, last, _ = tensors
    first[3], bias[3], last[66, 3] = first[3] * 1e-15, bias[3] * 1e-15, 1e14
    with runner.crowded():
        assert_right(runner, tensors)
    for one in tensors[:1] + tensors[3:5]:
        one[0] = math.nan
    assert torch.equal(
        *(run(tensors)[0].isnan() for run in (Fused(runner), lambda given: reference.run(CONVOLUTION, given)))
    )


@settings(max_examples=4)
@given(rows=st.integers(1, 80), nodes=st.sampled_from([1, 3, 200]), low=st.sampled_from([-1, 0]))
def test_indices_may_be_unsorted_repeated_and_negative(device, rows, nodes, low):
    edges, _, _, _, *params = check.sample(EDGE_UPDATE, rows, device)
    ends = [torch.randint(low * nodes, nodes, (rows, 1), device=device) for _ in range(2)]
    assert_right(prepare(EDGE_UPDATE, device), [edges, *ends, torch.randn(nodes, 24, device=device), *params])


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the use of a GPU")
@pytest.mark.parametrize(
    ("workload", "at", "index"),
    [(EDGE_UPDATE, 2, 3), (EDGE_UPDATE, 1, -4), (CONVOLUTION, 1, -1), (CONVOLUTION, 2, 2**32)],
)
def test_an_index_out_of_range_fails(device, workload, at, index):
    tensors = check.sample(workload, 9, device)  # With three nodes.
    tensors[at][8] = index
    with pytest.raises(AssertionError, match="index out of bounds"):
        prepare(workload, device).forward(tensors)


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assertion():
    source = """
        import torch
        from tests.backends.test_cuda_indexing import EDGE_UPDATE, check, prepare
        tensors = check.sample(EDGE_UPDATE, 9, device := torch.device("cuda", 0))
        tensors[1][8] = 2**40
        try:
            prepare(EDGE_UPDATE, device).forward(tensors)
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(str(error).lower())
    """
    assert "assert" in python(source)


def test_a_second_derivative_by_inputs_tables_and_parameters(device):
    function = Derivative(CONVOLUTION, CUDA, device)
    floats = tuple(at for at, dtype in enumerate(function.dtypes) if dtype != INDEX)
    for wanted in ((0, 3, 4), floats):
        slots, present = tuple(range(len(function.dtypes))), (True,) * len(function.output_dtypes)
        function = function.gradient((Part(function, slots, present),), wanted)
    assert function.order == 2 and function.refusal is None
    derivative_check.verify(function, function.compile())


def test_a_model_whose_table_changes_before_the_backward(device):
    def body(m, e, h, ends):
        h = h * m.gain
        e = e + m.net(torch.cat([e, h[ends[0]], h[ends[1]]], -1))
        h += 1
        return e

    net = Net(body, net=mlp(58, 32, 10).append(nn.LayerNorm(10)), gain=nn.Parameter(torch.ones(())))
    model, plain = twins(net.to(device), backends=["cuda"])
    for nodes in (5, 5, 9):
        e, h = torch.randn(21, 10, device=device), torch.randn(nodes, 24, device=device)
        agree(model, plain, e.requires_grad_(), h, torch.randint(nodes, (2, 21), device=device))
    (block,) = mlpfuse.activity(model).chains
    assert "gather" in block.extras and block.calls == {"cuda": 3}


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_table_that_is_added_to_is_not_copied_and_may_change(device, monkeypatch, create_graph):
    graph, fused = CONVOLUTION.graph, Fused(prepare(CONVOLUTION, device))
    leaves = [
        x.requires_grad_(can)
        for x, can in zip(check.sample(CONVOLUTION, 40, device), graph.trainable, strict=True)
    ]
    base, copied, real = graph.ops[-1].args[0], [], Fused.copied
    monkeypatch.setattr(Fused, "copied", lambda self, x, dtype: copied.append(x) or real(self, x, dtype))

    def gradients(run):
        tensors = [one * 1 for one in leaves]
        (y,) = run(tensors)
        assert not any(one is tensors[base] for one in copied)
        tensors[base].mul_(3)
        wanted = [one for one in leaves if one.requires_grad]
        return torch.autograd.grad(y, wanted, cotangent(y), create_graph=create_graph)

    expected = gradients(lambda tensors: reference.run(CONVOLUTION, tensors))
    assert all(error(*pair) < 2e-6 for pair in zip(gradients(fused), expected, strict=True))


def test_the_table_that_is_added_to_may_stem_from_inference_mode(device):
    graph, tensors = CONVOLUTION.graph, check.sample(CONVOLUTION, 40, device)
    with torch.inference_mode():
        tensors[graph.ops[-1].args[0]] = tensors[graph.ops[-1].args[0]].clone()
    weight = tensors[graph.first_weight].requires_grad_()
    outputs = Fused(prepare(CONVOLUTION, device))(tensors), reference.run(CONVOLUTION, tensors)
    assert error(*(torch.autograd.grad(y, weight, cotangent(y))[0] for (y,) in outputs)) < 2e-6
