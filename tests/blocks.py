"""A hypothesis strategy for blocks, in which every kind of op meets every other."""

from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st

from mlpfuse.autotune.block_shapes import Sketch
from mlpfuse.backends.triton.graph.configs import refusal
from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, KINDS, Op
from mlpfuse.ir.ops.indexing import SELECT
from mlpfuse.ir.workload import Workload
from mlpfuse.tcnn import block as encoded
from mlpfuse.tcnn import composite
from mlpfuse.tcnn.config import Config
from tests.chains import ON_GPU, activations

_SMOOTH = ("gelu", "relu", "tanh", "silu", "leaky_relu", "elu", "sigmoid", "mish", "none")
_ANYWHERE = ["activate", "gate", "chunked gate", "residual", "batch_norm", "join", "head", *DROPOUTS]
_IN_ROWS = ["layer_norm", "rms_norm", "scale", "shift"]


@st.composite
def blocks(draw, widest=264):
    channels_first = draw(st.integers(0, 4)) == 4
    narrow = st.sampled_from([24, 16, 33, 5] + [n for n in (64, 128, 160, 256) if ON_GPU and n <= widest])
    widths = narrow | st.sampled_from([24, min(136, widest), widest])
    sketch = Sketch(draw(narrow), draw(widths))

    def width_of(at):
        return sketch.block().sizes[at]

    def activated(at):
        return sketch.op("activate", at, activation=draw(activations(_SMOOTH).filter(IDENTITY.__ne__)))

    def layer(at, width):
        return sketch.layer(at, width, bias=draw(st.booleans()))

    def with_params(at, kind):
        return sketch.norm(at, kind) if "norm" in kind else sketch.op(kind, at, params=KINDS[kind].roles)

    def prepared(at):
        kind = draw(st.sampled_from([None, None, "activate", "batch_norm", *_IN_ROWS * (not channels_first)]))
        return at if kind is None else activated(at) if kind == "activate" else with_params(at, kind)

    x = sketch.op("concat", prepared(0), prepared(1))
    x = activated(x) if draw(st.integers(0, 3)) == 3 else x
    for _ in range(draw(st.integers(1, 2))):
        before, width = x, draw(narrow if width_of(x) > 128 else widths)
        x = layer(before, width)
        for kind in draw(
            st.lists(st.sampled_from(_IN_ROWS * (not channels_first) + _ANYWHERE), min_size=1, max_size=3)
        ):
            if kind == "activate":
                x = activated(x)
            elif kind == "gate":
                x = sketch.op("mul", x, activated(layer(before, width)))
            elif kind == "chunked gate":
                both = layer(before, 2 * width)
                value, gate = (sketch.op("part", both, width=width, number=start) for start in (0, width))
                x = sketch.op("add", x, sketch.op("mul", value, activated(gate)))
            elif kind == "residual":
                x = sketch.op("add", x, layer(activated(layer(x, draw(narrow))), width))
            elif kind == "join":
                x = layer(sketch.op("concat", x, 0), width := draw(narrow))
            elif kind == "head":
                layer(x, draw(narrow))
            elif kind in DROPOUTS:
                x = sketch.op(kind, x, number=0.25)
            else:
                x = with_params(x, kind)
    layer(x, draw(narrow))
    block = sketch.block(channels_first=channels_first)
    assume(not refusal(Workload.of(block, training=True)))
    return block


def with_tables(rows, indices, tables):
    """A sketch whose inputs are values of these widths, so many indices, and tables of these widths."""
    sketch = Sketch(*rows)
    sketch.ops += [Op("input", width=1, holds="indices")] * indices
    sketch.ops += (Op("input", width=width, holds="nodes") for width in tables)
    return sketch


def convolution(width, activation):
    """SchNet's: a filter made from each edge's features, times the sender's, summed at the receiver."""
    sketch = with_tables([6], 2, [width, width])
    sent = sketch.op(
        "mul", sketch.op("gather", 3, 1, spelling=SELECT), sketch.layers(0, [24, width], activation)
    )
    sketch.op("index_add", 4, 2, sent)
    return sketch.block()


def edge_update(edge, node, *, summed=False):
    """MeshGraphNet's: both ends of each edge are joined to its features. The result may be summed too."""
    sketch = with_tables([edge], 2, [node, *[edge] * summed])
    joined = sketch.op("concat", 0, sketch.op("gather", 3, 1), sketch.op("gather", 3, 2))
    updated = sketch.op("add", 0, sketch.norm(sketch.layers(joined, [32, edge], "relu")))
    if summed:
        sketch.op("activate", updated)
        sketch.op("index_add", 4, 2, updated)
    return sketch.block()


def with_row_numbers(width):
    """A cutoff from outside, an attention weight and a shift, each of them one number for each row."""
    sketch = Sketch(6, 1)
    h = sketch.op("mul", sketch.layer(0, width, "silu"), 1)
    h = sketch.op("mul", sketch.layer(h, 1, "sigmoid"), h)
    sketch.op("add", 1, sketch.layer(h, 5))
    return sketch.block()


def with_tensor_encodings(bands=5, spelling=("wave", "band", "coordinate", "early")):
    """Bands of three coordinates and a radial basis of a length, joined into two layers."""
    sketch, waves = Sketch(3, 1), (("sin", 0.0), ("sin", 1.5), ("x", 1.0))
    fields = {"waves": waves, "spelling": spelling, "activation": Activation(gain=6.3)}
    code = sketch.op("bands", 0, width=bands, params=("frequencies",), **fields)
    basis = sketch.op("radial_basis", 1, width=20, params=("bias", "weight"), activation=Activation(gain=8.0))
    sketch.layers(sketch.op("concat", code, basis), [24, 2], "tanh")
    return sketch.block()


SMALL_GRID = {"n_levels": 3, "base_resolution": 3, "per_level_scale": 1.7, "log2_hashmap_size": 6}


def field(config, n_in=3, widths=(24, 2), activation="tanh", *, constant=False):
    """One of tinycudann's encodings, and layers."""
    encoder = composite.read(Config("", config), n_in)
    chain = Graph.of(Chain.of([encoder.width, *widths], activation, bias=False))
    return encoded.graph_of(encoder.pieces(), chain, "fp32", constant=constant)


def points(widths, *pool):
    """PointNet's convolutions, each with BatchNorm in training, and a pool of this spelling."""
    sketch, x = Sketch(widths[0]), 0
    for width in widths[1:]:
        x = sketch.activate(sketch.norm(sketch.layer(x, width), "training_norm"), "relu")
    if pool:
        sketch.op("pool", x, number=2, spelling=pool)
    return replace(sketch.block(channels_first=True), ragged=True)


def needs_of(block):
    """Flags for the tensors that need gradients, with some on the way to every output."""
    flags = st.tuples(*[st.booleans() if flag else st.just(False) for flag in block.trainable])
    some = flags.filter(lambda flags: all(block.spread(flags)[at] for at in block.outputs))
    return st.just(block.trainable) | some


def with_member_scales(members, width):
    sketch, h = Sketch(11), 0
    for size, roles in ((width, ("weight", "bias")), (7, ("bias",))):
        h = sketch.op("member_affine", sketch.layer(h, size, bias=False), params=roles, number=members)
        h = sketch.op("member_affine", sketch.activate(h, "silu"), params=("weight",), number=members)
    return sketch.block()
