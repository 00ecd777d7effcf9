"""Reading and writing the tiles of a block's tensors."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import tile_span


@triton.jit
def block_span(tile: tl.tensor, rows: tl.tensor, plane: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """A tile's first row, its rows and its number; then, for planes, its batch item, position and size."""
    if F.channels_first:
        size = plane.to(tl.int32)
        if F.aligned_planes:
            size = size // 8 * 8  # Tells the compiler so.
        across = tl.cdiv(size, F.rows)
        item, position = (tile // across).to(tl.int64), tile % across * F.rows
        span = (item * size + position, tl.minimum(size - position, F.rows), tile, item, position, size)
    else:
        span = tile_span(tile, rows, F) + (tile,)  # noqa: RUF005 (Triton cannot unpack)
    return span


@triton.jit
def addresses(
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    AT: tl.constexpr,
    TILE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    rows = tl.arange(0, F.rows)[:, None]
    columns = column + tl.arange(0, TILE)[None, :]
    if AT.repeats:
        rows, mask = tl.minimum(rows, span[1] - 1), tl.full((1, 1), 1, tl.int1)
    else:
        mask = rows < span[1]
    if AT.width % TILE != 0:
        mask = mask & (columns < AT.width)
    if AT.channels_first:
        pointers = tensors[AT.slot] + (span[3] * AT.pitch + columns) * span[5] + (span[4] + rows)
    else:
        pointers = tensors[AT.slot] + span[0] * AT.pitch + (AT.column + rows * AT.pitch + columns)
    return pointers, mask


@triton.jit
def load_tile(
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    AT: tl.constexpr,
    TILE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    pointers, mask = addresses(tensors, span, column, AT, TILE, F)
    return tl.load(pointers, mask, other=0)


@triton.jit
def store_column_sum(
    tensors: tl.tuple, values: tl.tensor, span: tl.tuple, column: tl.tensor, AT: tl.constexpr
) -> None:
    """Each tile fills its own row."""
    live = tl.arange(0, values.shape[0])[:, None] < span[1]
    columns = column + tl.arange(0, values.shape[1])
    row = tensors[AT.slot] + tl.cast(span[2], tl.int64) * AT.pitch + AT.column
    tl.store(row + columns, tl.sum(tl.where(live, values.to(tl.float32), 0.0), 0), columns < AT.width)
