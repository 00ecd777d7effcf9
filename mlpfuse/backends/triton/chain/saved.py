"""Parameter gradients of any chain, from its saved pre-activations and the gradients at them."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate
from mlpfuse.backends.triton.sums import (
    add_bias_sum,
    add_weight_sum,
    finish_bias_sum,
    store_bias_sum,
    store_weight_sum,
    zero_bias_sum,
    zero_weight_sum,
)
from mlpfuse.backends.triton.tiles import dynamic_range, load_rows, load_saved, rounded, tile_count, tile_span


@triton.jit
def _layer_tile(
    ends: tl.tuple,
    buffers: tl.tuple,
    sums: tl.tensor,
    rows: tl.tensor,
    job: tl.tensor,
    LAYER: tl.constexpr,
    P: tl.constexpr,
) -> None:
    BEFORE: tl.constexpr = P.edges[LAYER]
    AFTER: tl.constexpr = P.edges[LAYER + 1]
    row = job % BEFORE.slices * BEFORE.tile
    column = job // BEFORE.slices * AFTER.tile
    weight_sum = zero_weight_sum(BEFORE.tile, AFTER.tile)
    bias_sum = zero_bias_sum(AFTER.tile, P)
    for tile in dynamic_range(tl.program_id(1), tile_count(rows, P), tl.num_programs(1)):
        span = tile_span(tile, rows, P)
        if LAYER == 0:
            z = load_rows(ends[0], (BEFORE.width, 1), span, row, BEFORE, P)
        else:
            z = load_saved(buffers[0], span, row, BEFORE, P, REPEAT=not BEFORE.plain_relu)
        if AFTER.saved < 0:
            delta = load_rows(ends[1], (AFTER.width, 1), span, column, AFTER, P)
        else:
            delta = load_saved(buffers[1], span, column, AFTER, P)
        h = z if BEFORE.plain_relu else activate(z, BEFORE, P)
        weight_sum = add_weight_sum(weight_sum, h, rounded(delta, P.precision), P)
        bias_sum = add_bias_sum(bias_sum, rounded(delta, P.precision) if P.half else delta, P)
    store_weight_sum(sums, weight_sum, row, column, AFTER.tile > BEFORE.tile, LAYER, P)
    if row == 0:
        store_bias_sum(sums, finish_bias_sum(bias_sum, AFTER.tile, P), column, LAYER, P)


@triton.jit
def saved_weights_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    saved: tl.tensor,
    deltas: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Each program sums one tile of one layer's gradient over a share of the rows."""
    job = tl.program_id(0)
    sums += tl.program_id(1).to(tl.int64) * P.sums_pitch
    for layer in tl.static_range(P.depth):
        if P.jobs[layer] > 0:  # noqa: SIM102 (the first test is made at compile time)
            if (job >= 0) & (job < P.jobs[layer]):
                _layer_tile((x, grad), (saved, deltas), sums, rows, job, layer, P)
        job -= P.jobs[layer]
