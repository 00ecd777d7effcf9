"""The kernel that carries a tile of rows through a whole chain.

Run over transposed weights in reverse order, it carries gradients back through saved pre-activations.
"""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate, derivative_at, vjp
from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.tiles import (
    dynamic_range,
    in_every_row,
    load_bias,
    load_rows,
    load_saved,
    load_weight,
    next_rows,
    store_rows,
    store_saved,
    tile_count,
    tile_span,
    trips,
    without_padding,
)


@triton.jit
def _cross(
    z: tl.tensor, buffers: tl.tuple, span: tl.tuple, column: tl.tensor, AT: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Take the sums that arrive at an edge across its activation."""
    EDGE: tl.constexpr = P.edges[AT]
    saved, deltas = buffers
    if P.backward:
        derivative = z if EDGE.linear else derivative_at(load_saved(saved, span, column, EDGE, P), EDGE, P)
        h = vjp(z, derivative, EDGE)
    else:
        h = activate(z, EDGE, P)
        if EDGE.saved >= 0:
            # ReLU's output tells its derivative too, and spares the weight gradient an activation.
            store_saved(saved, h if EDGE.plain_relu else z, span, column, EDGE, P)
    if P.depth > AT and (AT > 0 or not EDGE.linear):
        h = without_padding(h, column, EDGE)
    if P.backward and EDGE.saved >= 0:
        store_saved(deltas, h, span, column, EDGE, P)
    return h


@triton.jit
def _start(
    params: tl.tuple, held: tl.tuple, part: tl.tensor, LAYER: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """What a layer's sums start from, for one slice of its outputs."""
    if P.holds_biases:
        bias = held[1][LAYER][part]
    else:
        bias = load_bias(params, part * P.edges[LAYER + 1].tile, LAYER, P)
    return in_every_row(bias, P)


@triton.jit
def _sums(
    h: tl.tensor,
    source: tl.tuple,
    params: tl.tuple,
    held: tl.tuple,
    buffers: tl.tuple,
    span: tl.tuple,
    part: tl.tensor,
    LAYER: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """One slice of a layer's pre-activations. A wide input is read from ``source`` as it is needed."""
    EDGE: tl.constexpr = P.edges[LAYER]
    z = _start(params, held, part, LAYER, P)
    if EDGE.sliced:
        for row in range(0, EDGE.width, EDGE.tile):
            piece = _cross(load_rows(source[0], source[1], span, row, EDGE, P), buffers, span, row, 0, P)
            z = multiply(piece, load_weight(params, row, part * P.edges[1].tile, 0, P), z, P, EDGE.width)
    elif P.resident:
        z = multiply(h, held[0][LAYER][part], z, P, EDGE.width)
    else:
        z = multiply(h, load_weight(params, 0, part * P.edges[LAYER + 1].tile, LAYER, P), z, P, EDGE.width)
    return z


@triton.jit
def _two_layers(
    h: tl.tensor,
    source: tl.tuple,
    params: tl.tuple,
    held: tl.tuple,
    buffers: tl.tuple,
    span: tl.tuple,
    LAYER: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """The pre-activations of the next layer but one. The hidden values between never exist whole."""
    HIDDEN: tl.constexpr = P.edges[LAYER + 1]
    total = _start(params, held, 0, LAYER + 1, P)
    if P.resident:
        for part in tl.static_range(HIDDEN.slices):
            z = _sums(h, source, params, held, buffers, span, part, LAYER, P)
            piece = _cross(z, buffers, span, part * HIDDEN.tile, LAYER + 1, P)
            total = multiply(piece, held[0][LAYER + 1][part], total, P, HIDDEN.width)
    else:
        for part in dynamic_range(trips(HIDDEN.slices, P)):
            z = _sums(h, source, params, held, buffers, span, part, LAYER, P)
            piece = _cross(z, buffers, span, part * HIDDEN.tile, LAYER + 1, P)
            weight = load_weight(params, part * HIDDEN.tile, 0, LAYER + 1, P)
            total = multiply(piece, weight, total, P, HIDDEN.width)
    return total


@triton.jit
def _through(
    h: tl.tensor,
    source: tl.tuple,
    out: tl.tensor,
    params: tl.tuple,
    held: tl.tuple,
    buffers: tl.tuple,
    span: tl.tuple,
    P: tl.constexpr,
) -> None:
    LAST: tl.constexpr = P.edges[P.depth]
    if not P.edges[0].sliced:
        h = _cross(h, buffers, span, 0, 0, P)
    for layer in tl.static_range(P.depth):
        if layer > 0 and P.edges[layer].sliced:
            pass  # Done together with the layer before.
        elif not P.edges[layer + 1].sliced:
            h = _cross(
                _sums(h, source, params, held, buffers, span, 0, layer, P), buffers, span, 0, layer + 1, P
            )
        elif layer + 1 < P.depth:
            h = _cross(
                _two_layers(h, source, params, held, buffers, span, layer, P), buffers, span, 0, layer + 2, P
            )
        else:
            for part in range(LAST.slices if P.stores_output else 1):
                z = _sums(h, source, params, held, buffers, span, part, layer, P)
                piece = _cross(z, buffers, span, part * LAST.tile, P.depth, P)
                if P.stores_output:
                    store_rows(out, piece, span, part * LAST.tile, LAST, P)
    if P.stores_output and not LAST.sliced:
        store_rows(out, h, span, 0, LAST, P)


@triton.jit
def _hold(params: tl.tuple, LAYER: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Every slice of a layer's weight, and of its bias."""
    BEFORE: tl.constexpr = P.edges[LAYER]
    AFTER: tl.constexpr = P.edges[LAYER + 1]
    weights = ()
    biases = ()
    for row in tl.static_range(BEFORE.slices):
        for part in tl.static_range(AFTER.slices):
            weights += (load_weight(params, row * BEFORE.tile, part * AFTER.tile, LAYER, P),)
    for part in tl.static_range(AFTER.slices):
        biases += (load_bias(params, part * AFTER.tile, LAYER, P),)
    return weights, biases


@triton.jit
def chain_kernel(
    x: tl.tensor,
    out: tl.tensor,
    saved: tl.tensor,
    deltas: tl.tensor,
    params: tl.tuple,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    P: tl.constexpr,
) -> None:
    """``saved`` and ``deltas`` are touched only where an edge is saved, and the strides only where needed."""
    if P.input == "dense":
        source = (x, (P.edges[0].width, 1))
    elif P.input == "aligned":
        source = (x, (row_stride.to(tl.int64) // 8 * 8, 1))  # Tells the compiler that rows are aligned.
    else:
        source = (x, (row_stride.to(tl.int64), column_stride.to(tl.int64)))
    span = tile_span(tl.program_id(0), rows, P)
    if P.resident:
        weights = ()
        biases = ()
        for layer in tl.static_range(P.depth):
            layer_weights, layer_biases = _hold(params, layer, P)
            weights += (layer_weights,)
            biases += (layer_biases,)
        ahead = load_rows(x, source[1], span, 0, P.edges[0], P)
        for tile in dynamic_range(tl.program_id(0), tile_count(rows, P), tl.num_programs(0)):
            h, ahead = next_rows(x, source[1], ahead, tile, rows, P.edges[0], P)
            _through(h, source, out, params, (weights, biases), (saved, deltas), tile_span(tile, rows, P), P)
    else:
        # Where the input is sliced the first layer reads it itself, and the compiler drops this load.
        _through(
            load_rows(x, source[1], span, 0, P.edges[0], P),
            source,
            out,
            params,
            None,
            (saved, deltas),
            span,
            P,
        )
