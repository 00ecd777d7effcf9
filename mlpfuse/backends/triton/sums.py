"""Parameter gradients as partial sums: each program fills its own row, and one kernel adds the rows up.

There are no atomics, so gradients are the same bit for bit from run to run.
"""

import triton
import triton.language as tl

from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.tiles import dynamic_range


@triton.jit
def zero_weight_sum(IN: tl.constexpr, OUT: tl.constexpr) -> tl.tensor:
    """The longer side comes first, since the fast tensor-core instruction wants 64 rows."""
    return tl.zeros((OUT, IN), tl.float32) if OUT > IN else tl.zeros((IN, OUT), tl.float32)


@triton.jit
def add_weight_sum(total: tl.tensor, h: tl.tensor, delta: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if delta.shape[1] > h.shape[1]:
        total = multiply(tl.trans(delta), h, total, P)
    else:
        total = multiply(tl.trans(h), delta, total, P)
    return total


@triton.jit
def store_matrix(
    start: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    OUT_FIRST: tl.constexpr,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    """Store a tile that starts at input ``row`` and output ``column``, in PyTorch's ``(out, in)`` order."""
    ins = row + tl.expand_dims(tl.arange(0, BEFORE.tile), 0 if OUT_FIRST else 1)
    outs = column + tl.expand_dims(tl.arange(0, AFTER.tile), 1 if OUT_FIRST else 0)
    tl.store(start + outs * PITCH + ins, total, (ins < BEFORE.width) & (outs < AFTER.width))


@triton.jit
def store_weight_sum(
    sums: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    OUT_FIRST: tl.constexpr,
    LAYER: tl.constexpr,
    P: tl.constexpr,
) -> None:
    BEFORE: tl.constexpr = P.edges[LAYER]
    if P.steps[LAYER].weight_sum >= 0:
        start = sums + P.steps[LAYER].weight_sum
        store_matrix(start, total, row, column, OUT_FIRST, BEFORE, P.edges[LAYER + 1], BEFORE.width)


@triton.jit
def zero_bias_sum(OUT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A sum across rows inside a loop stalls it, so rows are added by a product with ones, or at the end."""
    if not P.half:
        total = tl.zeros((OUT,), tl.float32)
    elif OUT >= 64:
        total = tl.zeros((OUT, 16), tl.float32)
    else:
        total = tl.zeros((P.rows, OUT), tl.float32)
    return total


@triton.jit
def add_bias_sum(total: tl.tensor, delta: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if not P.half:
        total += tl.sum(delta, 0)
    elif delta.shape[1] >= 64:
        total = tl.dot(tl.trans(delta), tl.full((P.rows, 16), 1.0, delta.dtype), total)
    else:
        total += delta.to(tl.float32)
    return total


@triton.jit
def finish_bias_sum(total: tl.tensor, OUT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    if P.half:
        total = tl.sum(total, 1) * (1 / 16) if OUT >= 64 else tl.sum(total, 0)
    return total


@triton.jit
def store_bias_sum(
    sums: tl.tensor, vector: tl.tensor, column: tl.tensor, LAYER: tl.constexpr, P: tl.constexpr
) -> None:
    AFTER: tl.constexpr = P.edges[LAYER + 1]
    if P.steps[LAYER].bias_sum >= 0:
        outs = column + tl.arange(0, AFTER.tile)
        tl.store(sums + P.steps[LAYER].bias_sum + outs, vector, outs < AFTER.width)


@triton.jit
def reduce_kernel(sums: tl.tensor, grads: tl.tuple, count: tl.tensor, R: tl.constexpr) -> None:
    """Add up ``count`` rows of partial sums, and write each gradient in its own dtype."""
    first = tl.program_id(0) * R.block
    columns = first + tl.arange(0, R.block)
    total = tl.zeros((R.rows, R.block), tl.float32)
    for row in dynamic_range(0, count, R.rows):
        rows = row + tl.arange(0, R.rows)[:, None]
        total += tl.load(sums + rows.to(tl.int64) * R.pitch + columns[None, :], rows < count, other=0.0)
    vector = tl.sum(total, 0)
    for index in tl.static_range(len(R.starts)):
        if (first >= R.starts[index]) & (first < R.starts[index] + R.sizes[index]):
            within = columns - R.starts[index]
            tl.store(grads[index] + within, vector, within < R.sizes[index])
