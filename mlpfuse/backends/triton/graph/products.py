"""The gradients of a block's layers, from their saved inputs and the gradients at their outputs."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.graph.memory import load_tile
from mlpfuse.backends.triton.sums import (
    add_bias_sum,
    add_weight_sum,
    finish_bias_sum,
    store_matrix,
    zero_bias_sum,
    zero_weight_sum,
)
from mlpfuse.backends.triton.tiles import dynamic_range, rounded, tile_count, tile_span


@triton.jit
def _part_tile(
    tensors: tl.tuple, sums: tl.tensor, rows: tl.tensor, job: tl.tensor, PART: tl.constexpr, F: tl.constexpr
) -> None:
    BEFORE: tl.constexpr = PART.before
    AFTER: tl.constexpr = PART.after
    row = job // AFTER.slices * BEFORE.tile
    column = job % AFTER.slices * AFTER.tile
    weight_sum = zero_weight_sum(BEFORE.tile, AFTER.tile)
    bias_sum = zero_bias_sum(AFTER.tile, F)
    for tile in dynamic_range(tl.program_id(1), tile_count(rows, F), tl.num_programs(1)):
        span = tile_span(tile, rows, F)
        delta = load_tile(tensors, span, column, PART.right, AFTER.tile, F)
        if PART.weight_sum >= 0:
            h = rounded(load_tile(tensors, span, row, PART.left, BEFORE.tile, F), F.precision)
            weight_sum = add_weight_sum(weight_sum, h, rounded(delta, F.precision), F)
        if PART.bias_sum >= 0:
            bias_sum = add_bias_sum(bias_sum, delta, F)
    outs = column + tl.arange(0, AFTER.tile)
    if PART.weight_sum >= 0:
        start = sums + PART.weight_sum
        store_matrix(
            start, weight_sum, row, column, AFTER.tile > BEFORE.tile, BEFORE, AFTER, PART.weight_pitch
        )
    if PART.bias_sum >= 0:  # noqa: SIM102 (this test is made at compile time)
        if row == 0:
            tl.store(
                sums + PART.bias_sum + outs, finish_bias_sum(bias_sum, AFTER.tile, F), outs < AFTER.width
            )


@triton.jit
def products_kernel(tensors: tl.tuple, rows: tl.tensor, plane: tl.tensor, P: tl.constexpr) -> None:
    """Each program sums one tile of one part over a share of the rows. Its arguments are the backward's."""
    job = tl.program_id(0)
    sums = tensors[P.slot] + tl.program_id(1).to(tl.int64) * P.pitch
    for index in tl.static_range(len(P.parts)):
        if (job >= 0) & (job < P.parts[index].jobs):
            _part_tile(tensors, sums, rows, job, P.parts[index], P.frame)
        job -= P.parts[index].jobs
