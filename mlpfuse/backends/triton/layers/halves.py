"""An fp32 matmul from three in fp16, after Ootomo and Yokota: each operand is a high half plus a low one.

Every row, and every column of the weight, is first scaled so that its largest entry fills fp16.
An entry is then off by fp32's rounding, or by 2^-50 of that largest one, whichever is more.
"""

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import (
    COMPILED,
    additions_ahead,
    compensated,
    load_matrix,
    load_rows,
    load_vector,
)

#: The low half is stored times this, which keeps it out of fp16's subnormal range.
_LOW_SCALE = tl.constexpr(2048.0)
#: A result under this share of its two operands' largest entries may have lost digits to underflow.
_LEAST_SHARE = tl.constexpr(2.0**-21)
#: The largest entry of an operand becomes between one and two times 2 to this power.
_TOP = tl.constexpr(14)


@triton.jit
def _exponent(top: tl.tensor) -> tl.tensor:
    """As fp32 stores it, but no less than has a scale. It is 0 for zero alone."""
    return tl.where(top == 0, 0, tl.maximum(top.to(tl.int32, bitcast=True) >> 23, _TOP + 1))


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(exponent, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _halves(x: tl.tensor, exponent: tl.tensor, shrinkage: tl.tensor = None) -> tl.tuple:
    x *= _power(-tl.maximum(exponent, _TOP + 1) + (254 + _TOP))
    high = x.to(tl.float16)
    low = x - high.to(tl.float32)
    if shrinkage is not None and COMPILED:
        low = compensated(low, x, shrinkage)
    return high, (low * _LOW_SCALE).to(tl.float16)


@triton.jit
def _split_columns(packed: tl.tensor, planes: tl.tensor, M: tl.constexpr, K: tl.constexpr) -> None:
    column, top = tl.program_id(0) * K.columns, tl.zeros((K.columns,), tl.float32)
    for row in range(0, M.n_in, K.rows):
        top = tl.maximum(top, tl.max(tl.abs(load_matrix((packed,), row, column, M, K.rows, K.columns)), 0))
    columns, exponent = column + tl.arange(0, K.columns), _exponent(top)
    tl.store(planes + 2 * K.size + M.offset + columns, exponent)
    for row in range(0, M.n_in, K.rows):
        rows = row + tl.arange(0, K.rows)[:, None]
        # As in ``multiply``, but products of fp16 values are long, so that every addition has bits to cut.
        ahead = additions_ahead(rows, tl.minimum((rows // K.slice + 1) * K.slice, M.depth))
        weight = load_matrix((packed,), row, column, M, K.rows, K.columns)
        high, low = _halves(weight, exponent[None, :], 0.59 * 2.0**-24 * ahead)
        places = planes + M.offset + (rows * M.in_stride + columns[None, :] * M.out_stride)
        tl.store(places, high, rows < M.n_in)
        tl.store(places + K.size, low, rows < M.n_in)


@triton.jit
def split_kernel(packed: tl.tensor, halves: tl.tensor, K: tl.constexpr) -> None:
    """Fills three planes like the packed buffer: the high halves, the low ones, and each column's exponent.

    In training three more follow, for the transposed weights.
    """
    for job in tl.static_range(len(K.matrices)):
        if (tl.program_id(1) == job) & (tl.program_id(0) * K.columns < K.matrices[job].n_out):
            _split_columns(packed, halves + job // K.layers * 3 * K.size, K.matrices[job], K)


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
def sums_from_halves(
    source: tl.tuple, planes: tl.tuple, bias: tl.tensor, span: tl.tuple, column: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """A tile of the layer's pre-activations, and whether all of them are finite and accurate."""
    BEFORE: tl.constexpr = P.edges[0]
    AFTER: tl.constexpr = P.edges[1]
    of_rows = _exponent(_row_tops(source[0], source[1], span, P))[:, None]
    total = tl.zeros((P.rows, AFTER.tile), tl.float32)
    for row in range(0, BEFORE.width, BEFORE.tile):
        high, low = _halves(load_rows(source[0], (BEFORE.width, 1), span, row, BEFORE, P), of_rows)
        weight_high = load_matrix((planes[0],), row, column, P.steps[0].weight, BEFORE.tile, AFTER.tile)
        weight_low = load_matrix((planes[1],), row, column, P.steps[0].weight, BEFORE.tile, AFTER.tile)
        small = tl.dot(low, weight_high, tl.dot(high, weight_low)) * (1 / _LOW_SCALE)
        # Tensor cores truncate as they add, so the running total is kept out of them.
        total = tl.fma(tl.dot(high, weight_high, small), 1.0, total)
    of_columns = load_vector((planes[2],), column, P.exponents, AFTER.tile).to(tl.int32)[None, :]
    z = total * _power(of_rows - _TOP) * _power(of_columns - _TOP) + bias[None, :]
    least, size = _power(of_rows) * _LEAST_SHARE * _power(of_columns), tl.abs(z)
    return z, tl.min(((size >= least) & (size < float("inf"))).to(tl.int32)) > 0
