"""The backward of a small chain in one kernel, which runs each tile forward again and sums in registers."""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate, derivative_at, vjp
from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.sums import (
    add_bias_sum,
    add_weight_sum,
    finish_bias_sum,
    store_bias_sum,
    store_weight_sum,
    zero_bias_sum,
    zero_weight_sum,
)
from mlpfuse.backends.triton.tiles import (
    dynamic_range,
    in_every_row,
    load_bias,
    load_rows,
    load_weight,
    next_rows,
    rounded,
    store_rows,
    tile_count,
    tile_span,
    without_padding,
)


@triton.jit
def _replay(h: tl.tensor, weights: tl.tuple, biases: tl.tuple, params: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Each layer's input, and the derivative of its activation."""
    inputs = ()
    derivatives = ()
    for layer in tl.static_range(P.depth):
        inputs += (h,)
        bias = biases[layer] if P.holds_biases else load_bias(params, 0, layer, P)
        z = multiply(h, weights[layer], in_every_row(bias, P), P, P.edges[layer].width)
        h = without_padding(activate(z, P.edges[layer + 1], P), 0, P.edges[layer + 1])
        derivative = h if P.edges[layer + 1].plain_relu else derivative_at(z, P.edges[layer + 1], P)
        # An fp32 output's derivative can be beyond fp16's range where its product with the gradient is not.
        derivatives += (derivative if layer + 1 == P.depth else derivative.to(h.dtype),)
    return inputs, derivatives


@triton.jit
def recompute_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    sums: tl.tensor,
    params: tl.tuple,
    rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = P.edges[0]
    LAST: tl.constexpr = P.edges[P.depth]
    weights = ()
    biases = ()
    weight_sums = ()
    bias_sums = ()
    for layer in tl.static_range(P.depth):
        weights += (load_weight(params, 0, 0, layer, P),)
        biases += (load_bias(params, 0, layer, P),)
        weight_sums += (zero_weight_sum(P.edges[layer].tile, P.edges[layer + 1].tile),)
        bias_sums += (zero_bias_sum(P.edges[layer + 1].tile, P),)

    start = tile_span(tl.program_id(0), rows, P)
    x_ahead = load_rows(x, (FIRST.width, 1), start, 0, FIRST, P, REPEAT=True)
    grad_ahead = load_rows(grad, (LAST.width, 1), start, 0, LAST, P)
    for tile in dynamic_range(tl.program_id(0), tile_count(rows, P), tl.num_programs(0)):
        h, x_ahead = next_rows(x, (FIRST.width, 1), x_ahead, tile, rows, FIRST, P, REPEAT=True)
        carried, grad_ahead = next_rows(grad, (LAST.width, 1), grad_ahead, tile, rows, LAST, P)
        inputs, derivatives = _replay(rounded(h, P.precision), weights, biases, params, P)
        new_weight_sums = ()
        new_bias_sums = ()
        for at in tl.static_range(P.depth - 1, -1, -1):
            delta = vjp(carried, derivatives[at], P.edges[at + 1])
            if at + 1 < P.depth or not LAST.linear:
                delta = without_padding(delta, 0, P.edges[at + 1])
            # The compiler drops the sums that are never stored.
            weight_sum = add_weight_sum(weight_sums[at], inputs[at], delta, P)
            bias_sum = add_bias_sum(bias_sums[at], delta, P)
            new_weight_sums = (weight_sum,) + new_weight_sums  # noqa: RUF005 (Triton cannot unpack)
            new_bias_sums = (bias_sum,) + new_bias_sums  # noqa: RUF005
            zeros = tl.zeros(inputs[at].shape, tl.float32)
            carried = multiply(delta, tl.trans(weights[at]), zeros, P, P.edges[at + 1].width)
        weight_sums, bias_sums = new_weight_sums, new_bias_sums
        if P.stores_output:
            store_rows(x_grad, carried, tile_span(tile, rows, P), 0, FIRST, P)

    sums += tl.program_id(0).to(tl.int64) * P.sums_pitch
    for layer in tl.static_range(P.depth):
        store_weight_sum(
            sums, weight_sums[layer], 0, 0, P.edges[layer + 1].tile > P.edges[layer].tile, layer, P
        )
        store_bias_sum(sums, finish_bias_sum(bias_sums[layer], P.edges[layer + 1].tile, P), 0, layer, P)
