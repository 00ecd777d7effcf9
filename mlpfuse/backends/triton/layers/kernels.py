"""One layer's matmul with all that is elementwise around it, forward and backward."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate, derivative_at, vjp
from mlpfuse.backends.triton.layers.halves import FORWARD_PLANES, store_tops, sums_from_halves
from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.sums import store_bias_sum, store_weight_sum, zero_weight_sum
from mlpfuse.backends.triton.tiles import (
    dynamic_range,
    load_bias,
    load_rows,
    load_weight,
    store_rows,
    tile_count,
    tile_span,
    without_padding,
)


@triton.jit
def _sums(
    source: tl.tensor, packed: tl.tensor, span: tl.tuple, column: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """More matmuls than ``sums_from_halves``, but with fp32's whole range."""
    BEFORE: tl.constexpr = P.edges[0]
    total = tl.zeros((P.rows, P.edges[1].tile), tl.float32)
    for row in range(0, BEFORE.width, BEFORE.tile):
        h = load_rows(source, (BEFORE.width, 1), span, row, BEFORE, P)
        total = multiply(h, load_weight((packed,), row, column, 0, P), total, P, BEFORE.width)
    return total


@triton.jit
def layer_kernel(
    source: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    tops: tl.tuple,
    packed: tl.tensor,
    halves: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    careful_rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Over a transposed weight, it takes a gradient back through the activation of the layer before.

    The layer's parameters start at ``first_block`` of all ``blocks``, so that equal layers share a kernel.
    The first ``careful_rows`` take the slow way whatever their values, so that a check covers it.
    """
    AFTER: tl.constexpr = P.edges[1]
    packed += first_block * P.block
    # Programs that run together share their rows, which then come from memory once.
    span = tile_span(tl.program_id(0) // AFTER.slices, rows, P)
    column = tl.program_id(0) % AFTER.slices * AFTER.tile
    halves += (first_block + (FORWARD_PLANES * blocks if P.backward else 0)) * P.block
    bias = load_bias((packed,), column, 0, P)
    z, accurate = sums_from_halves((source, tops[0]), (halves, blocks * P.block), bias, span, column, P)
    if (not accurate) | (span[0] < careful_rows):
        z = _sums(source, packed, span, column, P.careful) + bias[None, :]
    if not P.backward:
        values = activate(z, AFTER, P)
        if P.keeps == "sign":
            store_rows(kept, tl.where(z <= 0, 0, 1), span, column, AFTER, P)
        elif P.keeps == "derivative":
            store_rows(kept, derivative_at(z, AFTER, P), span, column, AFTER, P)
    else:
        derivative = z if AFTER.linear else load_rows(kept, (AFTER.width, 1), span, column, AFTER, P)
        if P.keeps == "output" and not AFTER.plain_relu:
            derivative = AFTER.from_output.function(derivative, False)
        values = vjp(z, derivative, AFTER)
    store_rows(out, values, span, column, AFTER, P)
    if P.gives_tops:
        store_tops(tops[1], without_padding(values, column, AFTER), span, column // AFTER.tile, P)


@triton.jit
def last_vjp_kernel(
    grad: tl.tensor, kept: tl.tensor, out: tl.tensor, size: tl.tensor, P: tl.constexpr
) -> None:
    """Takes the output's gradient back through the last activation."""
    at = tl.program_id(0).to(tl.int64) * P.block + tl.arange(0, P.block)
    tl.store(
        out + at, vjp(tl.load(grad + at, at < size), tl.load(kept + at, at < size), P.edges[1]), at < size
    )


@triton.jit
def _load_transposed(
    base: tl.tensor, span: tl.tuple, column: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """With ``tl.trans`` after the load, Triton would copy four bytes at a time."""
    rows, columns = tl.arange(0, P.rows)[None, :], column + tl.arange(0, EDGE.tile)[:, None]
    mask = (rows < span[1]) & (columns < EDGE.width) if EDGE.ragged else rows < span[1]
    return tl.load(base + span[0] * EDGE.width + (rows * EDGE.width + columns), mask, other=0.0)


@triton.jit
def layer_sums_kernel(
    source: tl.tensor, deltas: tl.tensor, sums: tl.tensor, rows: tl.tensor, P: tl.constexpr
) -> None:
    """Each program sums one tile of the layer's weight gradient over a share of the rows."""
    BEFORE: tl.constexpr = P.edges[0]
    AFTER: tl.constexpr = P.edges[1]
    OUT_FIRST: tl.constexpr = AFTER.tile > BEFORE.tile
    row = tl.program_id(0) % BEFORE.slices * BEFORE.tile
    column = tl.program_id(0) // BEFORE.slices * AFTER.tile
    weight_sum = zero_weight_sum(BEFORE.tile, AFTER.tile)
    # Each thread adds up the rows that it holds. A sum across threads would stall the loop.
    bias_sum = tl.zeros((AFTER.tile, P.rows) if OUT_FIRST else (P.rows // 4, AFTER.tile), tl.float32)
    for tile in dynamic_range(tl.program_id(1), tile_count(rows, P), tl.num_programs(1)):
        span = tile_span(tile, rows, P)
        if OUT_FIRST:
            left = _load_transposed(deltas, span, column, AFTER, P)
            right = load_rows(source, (BEFORE.width, 1), span, row, BEFORE, P)
            bias_sum += left
        else:
            left = _load_transposed(source, span, row, BEFORE, P)
            right = load_rows(deltas, (AFTER.width, 1), span, column, AFTER, P)
            bias_sum += tl.sum(right.reshape(4, P.rows // 4, AFTER.tile), 0)
        weight_sum = multiply(left, right, weight_sum, P)
    sums += tl.program_id(1).to(tl.int64) * P.sums_pitch
    store_weight_sum(sums, weight_sum, row, column, OUT_FIRST, 0, P)
    if row == 0:
        store_bias_sum(sums, tl.sum(bias_sum, 1 if OUT_FIRST else 0), column, 0, P)
