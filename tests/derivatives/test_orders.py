"""Each order of each activation and op against autograd in float64, and what the derived graphs hold."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.backends import check
from mlpfuse.backends.aside import aside
from mlpfuse.backends.derivatives.autograd import Differentiable
from mlpfuse.backends.derivatives.check import verify
from mlpfuse.backends.derivatives.derivative import function_of
from mlpfuse.ir import reference
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.differentiate import without_zeros
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import MODES, Workload
from tests.blocks import needs_of
from tests.chains import ON_GPU, activations, error
from tests.derivatives.stand_in import programs
from tests.ir.test_ops import MATCHED, block_around

ROWS = 700 if ON_GPU else 40
#: Its third derivatives of these hold the statistics constant.
WRONG_IN_PYTORCH = ("layer_norm", "training_norm")


class AtOnce:
    """Compiles and checks each derivative when it is first needed."""

    def program_for(self, derivative, batch):
        if not (derivative.program or derivative.refusal):
            program = derivative.compile()
            aside(lambda: verify(derivative, program), derivative.device)
            derivative.program = program
        return derivative.program

    def on_backward(self, *, higher, last):
        pass

    def on_unfused(self, why):
        pass


def fused(workload, device, needs):
    return Differentiable(function_of(workload, "cuda", device), needs, AtOnce())


def drawn(like, seed):
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)) + 0.25
    return values.half().to(like.device, like.dtype)


def orders(run, tensors, needs, count, by_all):
    """The outputs, and derivatives of derivatives. The last is by every tensor, as a loss's would be."""
    leaves = [one.detach().requires_grad_(need) for one, need in zip(tensors, needs, strict=True)]
    trained = [one for one in leaves if one.requires_grad]
    found = [list(run(leaves))]
    for order in range(1, count + 1):
        last = order == count
        ends = [one for some in found[0 if last else -1 :] for one in some if one is not None]
        if not (ends := [one for one in ends if one.requires_grad]):
            break
        seeds = [drawn(end, 10 * order + at) for at, end in enumerate(ends)]
        by = trained if last or by_all else trained[:1]
        found.append(torch.autograd.grad(ends, by, seeds, create_graph=not last, allow_unused=True))
    return found


def assert_orders(workload, device, needs=None, count=3, by_all=False, fuses=True):
    graph, needs = workload.graph, needs or workload.graph.trainable
    tensors = check.sample(workload, ROWS, device, seed=3)
    torch.manual_seed(0)
    masks = reference.draw_masks(workload, tensors[0])
    dtypes, linear = [DTYPES[dtype] for dtype in workload.dtypes], check.linear_in(workload.precision)

    def in_torch(tensors, dtypes, linear=None):
        return orders(
            lambda some: reference.evaluate(graph, [*some, *masks], dtypes, linear),
            tensors,
            needs,
            count,
            by_all,
        )

    exact, theirs = (
        in_torch([*map(check.widened, tensors)], [torch.float64] * len(dtypes)),
        in_torch(tensors, dtypes, linear),
    )
    torch.manual_seed(0)
    with programs() as seen:
        ours = orders(fused(workload, device, needs), tensors, needs, count, by_all)
    assert seen[0] and all(seen) == fuses
    for order in zip(ours, theirs, exact, strict=True):
        facts = [
            [one if one is None else (one.dtype, one.shape, bool(one.any())) for one in some]
            for some in order
        ]
        assert facts[0] == facts[1]
        if any(fact and fact[2] for fact in facts[0]):
            a, b, true = (
                torch.cat([one.flatten().double() for one in some if one is not None]) for some in order
            )
            assert error(a, true) <= 2 * error(b, true) + 1e-6


def chain_with(activation):
    return Chain((Layer(3, 24, True, activation), Layer(24, 20, True, activation), Layer(20, 2)))


@pytest.mark.parametrize("kind", ACTIVATIONS)
@settings(max_examples=1 if ON_GPU else 3)
@given(data=st.data(), by_all=st.booleans())
def test_three_orders_of_every_activation(device, kind, data, by_all):
    workload = Workload.of(chain_with(data.draw(activations([kind]))), "fp32", training=True)
    assert_orders(workload, device, data.draw(needs_of(workload.graph)), by_all=by_all)


@pytest.mark.parametrize("kind", [kind for kind in MATCHED if kind != "pool"])  # Which only PyTorch does.
@settings(max_examples=1 if ON_GPU else 2)
@given(data=st.data(), by_all=st.booleans())
def test_three_orders_of_every_op(device, kind, data, by_all):
    block, _ = block_around(kind, Activation("silu"))
    count = 2 if kind in WRONG_IN_PYTORCH else 3
    assert_orders(
        Workload.of(block, "fp32", training=True), device, data.draw(needs_of(block)), count, by_all
    )


@pytest.mark.parametrize("kind", WRONG_IN_PYTORCH)
def test_pytorchs_own_third_derivative_of_a_norm_is_kept(device, kind):
    block, _ = block_around(kind)
    assert_orders(Workload.of(block, "fp32", training=True), device, fuses=False)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "fp32"])
def test_every_precision(device, mode):
    assert_orders(Workload.of(chain_with(Activation("tanh")), mode, training=True), device)


@pytest.mark.parametrize("count", [4, 5, 6])
def test_torch_ops_take_over_beyond_the_fourth_order(device, count):
    workload = Workload.of(Chain.of((2, 8, 1), "sin"), "fp32", training=True)
    assert_orders(workload, device, count=count, fuses=count == 4)


def test_deterministic_mode_gives_equal_bits(device):
    workload = Workload.of(chain_with(Activation("tanh")), "fp32", training=True)
    tensors, needs = check.sample(workload, 100_003 if ON_GPU else 50, device), workload.graph.trainable
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, for the check, wants a variable set.
    try:
        assert_orders(workload, device)
        first, second = (orders(fused(workload, device, needs), tensors, needs, 3, False) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first[-1], second[-1]))


def matmuls(derivative):
    """Those by row, and the sums over the rows."""
    graph = without_zeros(derivative.graph)[0]
    pairs = sum(len(graph.ops[at].args) // 2 for at in graph.where("matmul", "matmul_t"))
    return pairs, len(graph.where("outer"))


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def step_of(activation, device, loss):
    workload = Workload.of(chain_with(Activation(activation)), "fp32", training=True)
    tensors = [one.requires_grad_() for one in check.sample(workload, ROWS, device)]
    with programs() as seen:
        (y,) = fused(workload, device, workload.graph.trainable)(tensors)
        loss(y, tensors[0]).backward()
    return [(one.order, *matmuls(one)) for one in seen], tensors


def test_only_what_is_asked_for_is_computed_and_the_last_backward_is_shared(device):
    def loss(y, x):
        first = slope(y, x)
        return (
            (y.sum(1) + first[:, 0] + slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1])
            .square()
            .sum()
        )

    assert step_of("tanh", device, loss)[0] == [(0, 3, 0), (1, 5, 0), (2, 8, 0), (2, 8, 0), (3, 21, 14)]


def test_the_second_derivative_of_relu_is_zeros_without_a_matmul(device):
    seen, tensors = step_of("relu", device, lambda y, x: slope(slope(y, x), x).sum())
    assert seen[2:] == [(2, 0, 0), (3, 0, 0)]
    assert [one.grad is None for one in tensors[1::2]] == [False, False, True]


def test_a_program_with_wrong_numbers_is_caught(device):
    function = function_of(Workload.of(chain_with(Activation("tanh")), "fp32", training=True), "cuda", device)
    program = function.compile()
    verify(function, program)
    with pytest.raises(check.WrongNumbers, match="at order 0"):
        verify(function, lambda tensors: [y * (1 + 1e-5) for y in program(tensors)])
