"""Loading, storing, rounding and multiplying tiles."""

from typing import Any

import triton
import triton.language as tl

#: The interpreter has no inline assembly, and no bf16 arithmetic.
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def _interpreted_range(*bounds: Any) -> range:
    # Triton 3.6 cannot turn its own scalars into integers under NumPy 2.4 or later.
    return range(*(bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds))


#: ``range`` over bounds known only at run time.
dynamic_range = tl.range if COMPILED else _interpreted_range


@triton.jit
def trips(COUNT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """A loop's bound. The compiler unrolls a short loop whose bound it knows, and then spills registers."""
    return COUNT * tl.num_programs(2) if P.rolled else COUNT  # Grids are one deep.


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "fp16":
        result = x.to(tl.float16)
    elif DTYPE == "bf16":
        result = _to_bf16(x) if COMPILED and x.dtype == tl.float32 else x.to(tl.bfloat16)
    elif DTYPE == "tf32" and COMPILED:
        # Tensor cores would truncate, which gives three to four times the error of cuBLAS.
        result = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def _to_bf16(x: tl.tensor) -> tl.tensor:
    # Two values an instruction. Triton's own conversion, and so its own bf16x6, is eight times slower.
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)


@triton.jit
def additions_ahead(rows: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """How often the product with each row is truncated in a sum of ``depth``. Tensor cores add 16 at once."""
    return ((depth + 15) // 16 - rows // 16).to(tl.float32)


@triton.jit
def compensated(low: tl.tensor, x: tl.tensor, shrinkage: tl.tensor) -> tl.tensor:
    """``low + x * shrinkage``, unless ``x`` is so round that it has no low part, and sums may be exact."""
    # From ``tl.where`` the compiler would keep a tile of predicates, and spill registers.
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.f32 p, $1, 0f00000000; mov.f32 $0, $1; @p fma.rn.f32 $0, $2, $3, $1; }",
        "=&r,r,r,r",
        [low, x, shrinkage],
        tl.float32,
        True,
        1,
    )


@triton.jit
def _split(x: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """Three bf16 values that add up to ``x``, and to what a sum over its first ``DEPTH`` rows will lose."""
    high = _to_bf16(x)
    rest = x - high.to(tl.float32)
    middle = _to_bf16(rest)
    low = rest - middle.to(tl.float32)
    if DEPTH > 0:
        # Products of bf16 values are short, so after the first only every other addition has bits to cut.
        rows = tl.arange(0, x.shape[0])[:, None]
        shrinkage = tl.where(rows < 16, 0.37, 0.2) + 0.28 * additions_ahead(rows, DEPTH)
        low = compensated(low, x, shrinkage * 2.0**-24)
    return high, middle, _to_bf16(low)


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr, DEPTH: tl.constexpr = 0
) -> tl.tensor:
    """``total + a @ b`` in fp32. Strict fp32 is six matmuls of bf16 parts, which keeps fp32's range.

    Tensor cores truncate, which shrinks all rows alike, and a gradient near a minimum would magnify that.
    So where ``b`` is of a weight with ``DEPTH`` rows, its low part makes up for the expected loss.
    """
    if P.precision == "fp32" and COMPILED:
        a_high, a_middle, a_low = _split(a, 0)
        b_high, b_middle, b_low = _split(b, min(DEPTH, b.shape[0]))
        small = tl.dot(a_low, b_high, tl.dot(a_high, b_low, tl.dot(a_middle, b_middle)))
        small = tl.dot(a_middle, b_high, tl.dot(a_high, b_middle, small))
        # An infinite operand leaves NaN in its small parts. This maximum drops NaN, so infinity stays itself.
        small = tl.maximum(small, -3e38)
        # The running total is kept out of the tensor cores.
        result = tl.fma(tl.dot(a_high, b_high, small), 1.0, total)
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit
def tile_span(tile: tl.tensor, rows: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """A tile's first row, in 64 bits for tensors of over 2^31 elements, and how many of its rows exist."""
    first = tl.cast(tile, tl.int64) * P.rows
    return first, tl.minimum(rows - first, P.rows).to(tl.int32)


@triton.jit
def tile_count(rows: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return ((rows + (P.rows - 1)) // P.rows).to(tl.int32)


@triton.jit
def _addresses(
    base: tl.tensor,
    strides: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    P: tl.constexpr,
    REPEAT: tl.constexpr = False,
) -> tl.tuple:
    """With ``REPEAT``, rows past the end stand for the last one.

    Rows that are summed into a gradient need that. Their own gradient is zero, but a row of zeros can
    become infinite where no real row does, and zero times infinity is NaN.
    """
    rows = tl.arange(0, P.rows)[:, None]
    columns = column + tl.arange(0, TILE)[None, :]
    if REPEAT:
        rows, mask = tl.minimum(rows, span[1] - 1), tl.full((1, 1), 1, tl.int1)
    else:
        mask = rows < span[1]
    if WIDTH % TILE != 0:
        mask = mask & (columns < WIDTH)
    return base + span[0] * strides[0] + (rows * strides[0] + columns * strides[1]), mask


@triton.jit
def load_rows(
    base: tl.tensor,
    strides: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    EDGE: tl.constexpr,
    P: tl.constexpr,
    REPEAT: tl.constexpr = False,
) -> tl.tensor:
    """A tile of an input, with zeros past its last column, and past its last row unless that is repeated."""
    pointers, mask = _addresses(base, strides, span, column, EDGE.tile, EDGE.width, P, REPEAT)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def next_rows(
    base: tl.tensor,
    strides: tl.tuple,
    ahead: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    EDGE: tl.constexpr,
    P: tl.constexpr,
    REPEAT: tl.constexpr = False,
) -> tl.tuple:
    """This step's tile in a loop over tiles, and the next step's ``ahead``.

    The compiler fetches aligned rows ahead of time by itself. Others are fetched here, one step early.
    """
    if EDGE.width % 2 == 0 and P.input != "strided":
        values = load_rows(base, strides, tile_span(tile, rows, P), 0, EDGE, P, REPEAT)
    else:
        values = ahead
        ahead = load_rows(base, strides, tile_span(tile + tl.num_programs(0), rows, P), 0, EDGE, P, REPEAT)
    return values, ahead


@triton.jit
def store_rows(
    base: tl.tensor, values: tl.tensor, span: tl.tuple, column: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr
) -> None:
    pointers, mask = _addresses(base, (EDGE.width, 1), span, column, EDGE.tile, EDGE.width, P)
    tl.store(pointers, values, mask)


@triton.jit
def load_saved(
    base: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    EDGE: tl.constexpr,
    P: tl.constexpr,
    REPEAT: tl.constexpr = False,
) -> tl.tensor:
    """A tile of a buffer that holds, in each row, the columns of every saved edge."""
    pointers, mask = _addresses(
        base + EDGE.saved, (P.saved_pitch, 1), span, column, EDGE.tile, EDGE.stored, P, REPEAT
    )
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_saved(
    base: tl.tensor, values: tl.tensor, span: tl.tuple, column: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr
) -> None:
    pointers, mask = _addresses(
        base + EDGE.saved, (P.saved_pitch, 1), span, column, EDGE.tile, EDGE.stored, P
    )
    tl.store(pointers, values, mask)


@triton.jit
def without_padding(values: tl.tensor, column: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Zero the padded columns: an infinite input makes them NaN, which would spread to the real ones."""
    if EDGE.ragged:
        values = tl.where(column + tl.arange(0, EDGE.tile)[None, :] < EDGE.width, values, 0.0)
    return values


@triton.jit
def load_matrix(
    params: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    rows = row + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    pointers = params[M.index] + M.offset + (rows * M.in_stride + columns * M.out_stride)
    if M.n_in % ROWS == 0 and M.n_out % COLUMNS == 0:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, (rows < M.n_in) & (columns < M.n_out), other=0.0)
    return values


@triton.jit
def load_weight(
    params: tl.tuple, row: tl.tensor, column: tl.tensor, LAYER: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """A tile of a layer's ``(in, out)`` matrix, ready to multiply."""
    values = load_matrix(
        params, row, column, P.steps[LAYER].weight, P.edges[LAYER].tile, P.edges[LAYER + 1].tile
    )
    return rounded(values, P.precision)


@triton.jit
def load_vector(tensors: tl.tuple, column: tl.tensor, M: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A tile of a matrix of one row, as an fp32 vector; zeros where there is no such matrix."""
    if M.index < 0:
        values = tl.zeros((TILE,), tl.float32)
    else:
        columns = column + tl.arange(0, TILE)
        pointers = tensors[M.index] + M.offset + columns * M.out_stride
        values = tl.load(pointers) if M.n_out % TILE == 0 else tl.load(pointers, columns < M.n_out, other=0.0)
    return values.to(tl.float32)


@triton.jit
def load_bias(params: tl.tuple, column: tl.tensor, LAYER: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    return load_vector(params, column, P.steps[LAYER].bias, P.edges[LAYER + 1].tile)


@triton.jit
def in_every_row(vector: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(vector[None, :], (P.rows, vector.shape[0]))
