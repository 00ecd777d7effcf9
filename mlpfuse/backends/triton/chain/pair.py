"""The backward of two layers with a wide hidden one, in two kernels that store no hidden values."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate, derivative_at, vjp
from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.sums import (
    add_bias_sum,
    finish_bias_sum,
    store_bias_sum,
    store_weight_sum,
    zero_bias_sum,
)
from mlpfuse.backends.triton.tiles import (
    dynamic_range,
    in_every_row,
    load_bias,
    load_rows,
    load_weight,
    rounded,
    store_rows,
    tile_count,
    tile_span,
    without_padding,
)


@triton.jit
def _load_ends(
    x: tl.tensor, grad: tl.tensor, span: tl.tuple, P: tl.constexpr, REPEAT: tl.constexpr
) -> tl.tuple:
    x_tile = load_rows(x, (P.edges[0].width, 1), span, 0, P.edges[0], P, REPEAT)
    grad_tile = load_rows(grad, (P.edges[2].width, 1), span, 0, P.edges[2], P)
    return rounded(x_tile, P.precision), rounded(grad_tile, P.precision)


@triton.jit
def pair_input_kernel(
    x: tl.tensor, grad: tl.tensor, x_grad: tl.tensor, params: tl.tuple, rows: tl.tensor, P: tl.constexpr
) -> None:
    """The input gradient of one tile, taking the hidden layer slice by slice."""
    HIDDEN: tl.constexpr = P.edges[1]
    span = tile_span(tl.program_id(0), rows, P)
    x_tile, grad_tile = _load_ends(x, grad, span, P, REPEAT=False)
    total = tl.zeros(x_tile.shape, tl.float32)
    for part in dynamic_range(HIDDEN.slices):
        column = part * HIDDEN.tile
        first, second = load_weight(params, 0, column, 0, P), load_weight(params, column, 0, 1, P)
        z = multiply(x_tile, first, in_every_row(load_bias(params, column, 0, P), P), P)
        carried = multiply(grad_tile, tl.trans(second), tl.zeros(z.shape, tl.float32), P)
        delta = without_padding(vjp(carried, derivative_at(z, HIDDEN, P), HIDDEN), column, HIDDEN)
        total = multiply(delta, tl.trans(first), total, P)
    store_rows(x_grad, total, span, 0, P.edges[0], P)


@triton.jit
def pair_weights_kernel(
    x: tl.tensor, grad: tl.tensor, sums: tl.tensor, params: tl.tuple, rows: tl.tensor, P: tl.constexpr
) -> None:
    """The parameter gradients of one slice of the hidden layer, over a share of the rows.

    Hidden values are held transposed, so that they feed the sums straight from registers.
    """
    HIDDEN: tl.constexpr = P.edges[1]
    column = tl.program_id(0) * HIDDEN.tile
    first = tl.trans(load_weight(params, 0, column, 0, P))
    second = load_weight(params, column, 0, 1, P)
    bias = tl.broadcast_to(load_bias(params, column, 0, P)[:, None], (HIDDEN.tile, P.rows))
    first_sum = tl.zeros(first.shape, tl.float32)
    second_sum = tl.zeros(second.shape, tl.float32)
    first_bias_sum = tl.zeros((HIDDEN.tile,), tl.float32)
    second_bias_sum = zero_bias_sum(P.edges[2].tile, P)
    for tile in dynamic_range(tl.program_id(1), tile_count(rows, P), tl.num_programs(1)):
        x_tile, grad_tile = _load_ends(x, grad, tile_span(tile, rows, P), P, REPEAT=True)
        z = multiply(first, tl.trans(x_tile), bias, P)
        carried = multiply(second, tl.trans(grad_tile), tl.zeros(z.shape, tl.float32), P)
        delta = vjp(carried, derivative_at(z, HIDDEN, P), HIDDEN)
        second_sum = multiply(activate(z, HIDDEN, P), grad_tile, second_sum, P)
        first_sum = multiply(delta, x_tile, first_sum, P)
        first_bias_sum += tl.sum(delta.to(tl.float32), 1)
        second_bias_sum = add_bias_sum(second_bias_sum, grad_tile, P)

    sums += tl.program_id(1).to(tl.int64) * P.sums_pitch
    store_weight_sum(sums, first_sum, 0, column, True, 0, P)
    store_weight_sum(sums, second_sum, column, 0, False, 1, P)
    store_bias_sum(sums, first_bias_sum, column, 0, P)
    if column == 0:
        store_bias_sum(sums, finish_bias_sum(second_bias_sum, P.edges[2].tile, P), 0, 1, P)
