"""Every op, by its being defined: its reference, its derivatives and its lowering."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mlpfuse.autotune.block_shapes import Sketch, message
from mlpfuse.backends import check
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir import reference
from mlpfuse.ir.activations import IDENTITY, Activation, activate
from mlpfuse.ir.differentiate import decompose, vjp
from mlpfuse.ir.ops import DROPOUTS, ENCODINGS, INDEXING, KINDS, OPS
from mlpfuse.ir.ops.definition import Definition
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from mlpfuse.schedule.lowering import Forward, Lowering
from tests.backends.test_blocks import TRITON, prepare
from tests.blocks import SMALL_GRID, blocks, convolution, field, needs_of, points, with_row_numbers
from tests.chains import ON_GPU, activations

WIDTH = 17
WAVES = (("sin", 2.0), ("x", 1.0), ("cos", 1.0), ("cos", 2.0), ("sin", -0.7))
#: Of each encoding: the width of its operand, and its fields.
ENCODED = {
    "encode": (3, {"waves": WAVES}),
    "bands": (
        3,
        {
            "waves": (("x", 1.0), ("cos", 0.0), ("sin", 0.5)),
            "spelling": ("coordinate", "wave", "band"),
            "activation": Activation(gain=3.0),
        },
    ),
    "radial_basis": (1, {"activation": Activation(gain=-2.0)}),
    "frequency": (2, {"number": 3}),
    "triangle_wave": (2, {"number": 3}),
    "one_blob": (2, {"number": 4}),
    "harmonics": (3, {"number": 8}),
}
_MODULE_NAMES = {"mean": "running_mean", "var": "running_var"}


def _module(make):
    def run(op, x, **params):
        module = make(op)
        tensors = {_MODULE_NAMES.get(role, role): params.get(role) for role in KINDS[op.kind].roles}
        return torch.func.functional_call(module, tensors, x.clone())

    return run


def _bands(op, x, frequencies):
    z = x[..., None] * frequencies * 3
    return torch.cat([x, torch.cat([z.cos(), (z + 0.5).sin()], -1).flatten(1)], -1)


def _member_affine(op, x, weight=None, bias=None):
    own = torch.arange(len(x)) % 3
    return x * (1 if weight is None else weight[own]) + (0 if bias is None else bias[own])


#: How a model would spell each op, on a matrix.
PYTORCH = {
    "linear": _module(lambda op: nn.Linear(WIDTH, op.width)),
    "activate": lambda op, x: activate(x, op.activation),  # Which the tests of activations cover.
    "add": lambda op, a, b: a + b,
    "mul": lambda op, a, b: a * b,
    "scale": lambda op, x, weight: x * weight,
    "shift": lambda op, x, bias: x + bias,
    "member_affine": _member_affine,
    "layer_norm": _module(lambda op: nn.LayerNorm(WIDTH, op.number)),
    "rms_norm": _module(lambda op: nn.RMSNorm(WIDTH, op.number)),
    "offset_rms_norm": lambda op, x, weight: (
        x * (x.square().mean(-1, True) + op.number).rsqrt() * (1 + weight)
    ),
    "batch_norm": _module(lambda op: nn.BatchNorm1d(WIDTH, op.number).eval()),
    "training_norm": _module(lambda op: nn.BatchNorm1d(WIDTH, op.number)),
    "dropout": _module(lambda op: nn.Dropout(op.number)),
    "dropout_": _module(lambda op: nn.Dropout(op.number, inplace=True)),
    "concat": lambda op, *pieces: torch.cat(pieces, -1),
    "part": lambda op, x: x[:, int(op.number) :][:, : op.width],
    "encode": lambda op, x: torch.cat([(2 * x).sin(), x, x.cos(), (2 * x).cos(), (-0.7 * x).sin()], -1),
    "bands": _bands,
    "radial_basis": lambda op, x, bias, weight=1: torch.exp(-2 * weight * (x - bias) ** 2),
    # The recorded outputs of tinycudann cover these.
    **{kind: OPS[kind].reference for kind, rules in KINDS.items() if rules.unit_cube},
    "gather": lambda op, table, index: table[index[:, 0]],
    "pool": lambda op, x: getattr(torch, op.spelling[0])(x, 0, keepdim=True),
    "index_add": lambda op, base, index, x: base.scatter_add(0, index.expand_as(x), x),
}
#: Each with words of Triton's refusal.
CUDA_ONLY = {"gather": "gathers", "index_add": "sums by index", "training_norm": "BatchNorm"}
CUDA_ONLY |= dict.fromkeys(ENCODINGS, "encoding") | {"member_affine": "ensembles", "pool": "BatchNorm"}
MATCHED = [kind for kind in KINDS if kind != "input"]


def block_around(kind, activation=IDENTITY, left_out=(), channels_first=False):
    """The op between layers, with the first fields that its definition allows; and its place."""
    rules = KINDS[kind]
    if kind in INDEXING:
        block = convolution(WIDTH, "tanh")
        return block, block.where(kind)[0]
    if kind == "grid":
        block = field({"otype": "Grid", "interpolation": "Smoothstep", **SMALL_GRID})
        return block, block.where(kind)[0]
    if kind == "pool":
        block = replace(points([5, WIDTH], "mean" if left_out else "amax"), channels_first=False)
        return block, block.outputs[0]
    params = tuple(role for at, role in enumerate(rules.roles) if at < rules.required or role not in left_out)
    params = params or rules.roles[:1] * (kind == "member_affine")
    for number in (0.25, 0.0, 3.0):
        sketch = Sketch(8, 5)
        width, fields = ENCODED.get(kind, (WIDTH, {"activation": activation} if kind == "activate" else {}))
        operands = [sketch.layer(at % 2, width) for at in range(OPS[kind].operands or 3)]
        at = sketch.op(kind, *operands, width=WIDTH * (rules.width == "given"), params=params, number=number)
        sketch.ops[at] = replace(sketch.ops[at], **fields)
        sketch.op("mul", sketch.layer(at, 7, "tanh"), sketch.layer(1, 7))
        block = sketch.block(channels_first=channels_first and bool(rules.on_channels))
        if not block.flaw():
            return block, at
    raise AssertionError(f"no block holds {kind}: {block.flaw()}")


def in_float64(graph, tensors, **options):
    return reference.evaluate(graph, tensors, [torch.float64] * len(graph.ops), **options)


def rows_for(block):
    tensors = [*map(check.widened, check.sample(Workload.of(block, "fp32"), 7, torch.device("cpu")))]
    return tensors, [torch.rand(7, block.sizes[at]) > 0.25 for at in block.where(*DROPOUTS)]


def assert_reference(block, at):
    op, (tensors, _), seen = block.ops[at], rows_for(block), {}
    count, planes = block.input_count, block.channels_first
    # With one position, a plane is laid out as its row, and so draws the same masks.
    inputs = [x[..., None] if planes else x for x in tensors[:count]]
    torch.manual_seed(0)
    in_float64(block, [*inputs, *tensors[count:]], watch=seen.setdefault)
    named = zip(block.param_names, tensors[count:], strict=True)
    params = {role: one for (owner, role), one in named if owner == at}
    torch.manual_seed(0)
    expected = PYTORCH[op.kind](op, *(seen[arg].flatten(1) for arg in op.args), **params)
    torch.testing.assert_close(seen[at].flatten(1), expected)


def assert_derivatives(block, needs):
    """Each order against autograd's derivative of the order before."""
    graph, (tensors, masks) = replace(block, channels_first=False), rows_for(block)
    tensors, needs = [*tensors, *masks], [*needs, *[False] * len(masks)]
    # Autograd runs on the primitives, since its third derivative of F.layer_norm is wrong.
    expected = in_float64(decompose(graph)[0], list(map(torch.Tensor.requires_grad_, tensors, needs)))
    torch.testing.assert_close(expected, in_float64(graph, tensors))
    for _ in range(3):
        seeds = [torch.randn_like(y).requires_grad_() for y in expected]
        wanted = [one for one, need in zip(tensors, needs, strict=True) if need]
        total = sum((y * seed).sum() for y, seed in zip(expected, seeds, strict=True))
        expected = torch.autograd.grad(total, wanted, create_graph=True, materialize_grads=True)
        graph, tensors, needs = vjp(graph, needs), [*tensors, *seeds], [*needs, *[True] * len(seeds)]
        with torch.no_grad():
            found = in_float64(graph, tensors)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-9 * (1 + theirs.norm())


@pytest.mark.parametrize("kind", MATCHED)
@settings(max_examples=1 if ON_GPU else 2)
@given(
    activation=activations(("gelu", "relu", "none", "sin")),
    left_out=st.sets(st.sampled_from(["weight", "bias"])),
    channels_first=st.booleans(),
    data=st.data(),
)
def test_an_op_has_a_reference_derivatives_and_a_lowering(
    device, kind, activation, left_out, channels_first, data
):
    block, at = block_around(kind, activation, left_out, channels_first)
    needs = data.draw(needs_of(block))
    assert_reference(block, at)
    assert_derivatives(block, needs)
    workload = Workload.of(block, "fp32", training=True)
    if kind in CUDA_ONLY:  # Their own tests cover their lowering.
        refusal = TRITON.refusal(workload, INTERPRETER)
        assert "only the CUDA kernels" in refusal
        assert CUDA_ONLY[kind] in refusal
        return
    runner = prepare(workload, device, Layout(needs_grad=needs))
    check.enforce(TRITON, workload, check.errors(runner, device, 2048 if ON_GPU else 48))


@settings(max_examples=4)
@given(block=blocks(), data=st.data())
def test_derivatives_compose(block, data):
    assert_derivatives(block, data.draw(needs_of(block)))


def test_a_gradient_that_is_asked_for_may_feed_another():
    sketch = Sketch(8, 8)
    sketch.layer(sketch.op("add", sketch.layer(0, 8), 1), 8)
    assert_derivatives(sketch.block(), sketch.block().trainable)


def test_one_number_for_each_row_broadcasts():
    block = with_row_numbers(9)
    assert_derivatives(block, block.trainable)
    assert "one number for each row" in TRITON.refusal(Workload.of(block), INTERPRETER)
    last = replace(block.ops[-1], gives="first")
    assert "different widths" in replace(block, ops=(*block.ops[:-1], last)).flaw()


def test_those_blocks_reach_the_vjp_of_every_primitive():
    seen = set()
    for kind in MATCHED:
        block, _ = block_around(kind)
        first = vjp(block, block.trainable)
        second = vjp(
            first, [op.gives != "u8" and op.holds != "indices" for op in first.ops[: first.input_count]]
        )
        seen |= {op.kind for graph in (block, first, second) for op in graph.ops}
    assert seen == set(OPS)


def test_only_the_gradients_asked_for_are_computed():
    block = message(8, 8)
    needs = [name == (block.where("linear")[-1], "weight") for name in block.param_names]
    derivative = vjp(block, [False] * block.input_count + needs)
    assert len(derivative.where("outer")) == len(derivative.outputs) == 1
    assert not derivative.where("matmul_t", "sum_rows", "activate_vjp")


@pytest.mark.parametrize("rules", [{}, {"vjp": print}, {"instruction": "add"}])
def test_an_op_without_its_rules_cannot_be_defined(rules):
    with pytest.raises(TypeError, match="an op needs"):
        Definition(operands=1, reference=print, **rules)


def test_an_op_without_an_instruction_cannot_be_lowered():
    block = message(8, 8)
    first = vjp(block, block.trainable)
    second, forward = vjp(first, first.trainable), Forward(Workload.of(block), PLAIN)
    with pytest.raises(NotImplementedError, match="row_mean"):
        Lowering(second, forward.workload, forward.weights).lower(second.where("row_mean")[0])
