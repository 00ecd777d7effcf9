"""Loading, storing and rounding tiles."""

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
        result = to_bf16(x) if COMPILED and x.dtype == tl.float32 else x.to(tl.bfloat16)
    elif DTYPE == "tf32" and COMPILED:
        # Tensor cores would truncate, which gives three to four times the error of cuBLAS.
        result = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    # Two values an instruction. Triton's own conversion, and so its own bf16x6, is eight times slower.
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)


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
