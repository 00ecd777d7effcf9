"""An fp32 matmul from three in fp16, after Ootomo and Yokota: each operand is a high half plus a low one.

Every row, and every column of the weight, is first scaled so that its largest entry fills fp16.
An entry is then off by fp32's rounding, or by 2^-49 of that largest one, whichever is more.
A forward takes five matmuls, so that the largest is exact and the weights keep their last bit.
"""

import triton
import triton.language as tl

from mlpfuse.backends.triton.matmul import additions_ahead, coarse, compensated
from mlpfuse.backends.triton.tiles import COMPILED, load_matrix, load_rows, load_vector

#: The low half is stored times this, which keeps it out of fp16's subnormal range.
_LOW_SCALE = tl.constexpr(1024.0)
#: A result under this share of its two operands' largest entries may have lost digits to underflow.
_LEAST_SHARE = tl.constexpr(2.0**-21)
#: The largest entry of an operand becomes between one and two times 2 to this power.
_TOP = tl.constexpr(14)
#: Of the transposed weights: each column's exponent, high halves and low ones. A forward has two more.
BACKWARD_PLANES, FORWARD_PLANES = tl.constexpr(3), tl.constexpr(5)


@triton.jit
def _exponent(top: tl.tensor) -> tl.tensor:
    """As fp32 stores it, but no less than has a scale. It is 0 for zero alone."""
    return tl.where(top == 0, 0, tl.maximum(top.to(tl.int32, bitcast=True) >> 23, _TOP + 1))


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(exponent, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return x * _power(-tl.maximum(exponent, _TOP + 1) + (254 + _TOP))


@triton.jit
def _low(rest: tl.tensor) -> tl.tensor:
    return (rest * _LOW_SCALE).to(tl.float16)


@triton.jit
def _split_columns(
    packed: tl.tensor, planes: tl.tensor, M: tl.constexpr, FORWARD: tl.constexpr, K: tl.constexpr
) -> None:
    column, top = tl.program_id(0) * K.columns, tl.zeros((K.columns,), tl.float32)
    for row in range(0, M.n_in, K.rows):
        top = tl.maximum(top, tl.max(tl.abs(load_matrix((packed,), row, column, M, K.rows, K.columns)), 0))
    columns, exponent = column + tl.arange(0, K.columns), _exponent(top)
    tl.store(planes + M.offset + columns, exponent)
    for row in range(0, M.n_in, K.rows):
        rows = row + tl.arange(0, K.rows)[:, None]
        x = _scaled(load_matrix((packed,), row, column, M, K.rows, K.columns), exponent[None, :])
        high = x.to(tl.float16)
        if FORWARD:
            first = coarse(x, 2.0**_TOP)
            middle = _low(x - first)
            low = ((x - first) * _LOW_SCALE - middle.to(tl.float32)).to(tl.float16)
            parts = (high, low, middle, first.to(tl.float16))
        else:
            rest = x - high.to(tl.float32)
            if COMPILED:
                # As in ``multiply``, but products of fp16 values are long, so every addition has bits to cut.
                ahead = additions_ahead(rows, tl.minimum((rows // K.slice + 1) * K.slice, M.depth))
                rest = compensated(rest, x, 0.59 * 2.0**-24 * ahead)
            parts = (high, _low(rest))  # type: ignore[assignment]
        places = planes + M.offset + (rows * M.in_stride + columns[None, :] * M.out_stride)
        for at in tl.static_range(len(parts)):
            tl.store(places + (1 + at) * K.size, parts[at], rows < M.n_in)


@triton.jit
def split_kernel(packed: tl.tensor, halves: tl.tensor, K: tl.constexpr) -> None:
    """Fills planes like the packed buffer: those of the forward, and in training those of the backward."""
    for job in tl.static_range(len(K.matrices)):
        if (tl.program_id(1) == job) & (tl.program_id(0) * K.columns < K.matrices[job].n_out):
            planes = halves + job // K.layers * FORWARD_PLANES * K.size
            _split_columns(packed, planes, K.matrices[job], job < K.layers, K)


@triton.jit
def store_tops(tops: tl.tensor, values: tl.tensor, span: tl.tuple, part: tl.tensor, P: tl.constexpr) -> None:
    """Each row's largest size in this slice of the columns, for the kernel that takes them next."""
    rows = tl.arange(0, P.rows)
    tl.store(tops + (span[0] + rows) * P.edges[1].slices + part, tl.max(tl.abs(values), 1), rows < span[1])


@triton.jit
def _row_tops(source: tl.tensor, tops: tl.tensor, span: tl.tuple, P: tl.constexpr) -> tl.tensor:
    BEFORE: tl.constexpr = P.edges[0]
    rows, top = tl.arange(0, P.rows), tl.zeros((P.rows,), tl.float32)
    if P.tops_given:
        for part in tl.static_range(P.tops_given):
            top = tl.maximum(top, tl.load(tops + (span[0] + rows) * P.tops_given + part, rows < span[1], 0.0))
    else:
        for row in range(0, BEFORE.width, BEFORE.tile):
            top = tl.maximum(
                top, tl.max(tl.abs(load_rows(source, (BEFORE.width, 1), span, row, BEFORE, P)), 1)
            )
    return top


@triton.jit
def _plane(
    planes: tl.tuple, at: tl.constexpr, row: tl.tensor, column: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    start = planes[0] + at * planes[1]
    return load_matrix((start,), row, column, P.steps[0].weight, P.edges[0].tile, P.edges[1].tile)


@triton.jit
def sums_from_halves(
    source: tl.tuple, planes: tl.tuple, bias: tl.tensor, span: tl.tuple, column: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """A tile of the layer's pre-activations, and whether all of them are finite and accurate.

    ``planes`` is where the first starts, and the size of each.
    """
    BEFORE: tl.constexpr = P.edges[0]
    AFTER: tl.constexpr = P.edges[1]
    of_rows = _exponent(_row_tops(source[0], source[1], span, P))[:, None]
    total = tl.zeros((P.rows, AFTER.tile), tl.float32)
    for row in range(0, BEFORE.width, BEFORE.tile):
        x = _scaled(load_rows(source[0], (BEFORE.width, 1), span, row, BEFORE, P), of_rows)
        high, weight_high = x.to(tl.float16), _plane(planes, 1, row, column, P)
        small = tl.dot(high, _plane(planes, 2, row, column, P))
        small = tl.dot(_low(x - high.to(tl.float32)), weight_high, small)
        # Tensor cores truncate as they add, so the running total is kept out of them.
        if P.backward:
            total = tl.fma(tl.dot(high, weight_high, small * (1 / _LOW_SCALE)), 1.0, total)
        else:
            first, weight_first = coarse(high.to(tl.float32), 2.0**_TOP), _plane(planes, 4, row, column, P)
            small = tl.dot(high, _plane(planes, 3, row, column, P), small)
            small = tl.dot(_low(high.to(tl.float32) - first), weight_first, small)
            total = tl.fma(small, 1 / _LOW_SCALE, total)
            total = tl.fma(tl.dot(first.to(tl.float16), weight_first), 1.0, total)
    of_columns = load_vector((planes[0],), column, P.exponents, AFTER.tile).to(tl.int32)[None, :]
    z = total * _power(of_rows - _TOP) * _power(of_columns - _TOP) + bias[None, :]
    least, size = _power(of_rows) * _LEAST_SHARE * _power(of_columns), tl.abs(z)
    return z, tl.min(((size >= least) & (size < float("inf"))).to(tl.int32)) > 0
