"""The kernel whose programs load the weights once, and then loop over tiles of rows."""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mlpfuse.backends.triton.graph.kernel import run_phases
from mlpfuse.backends.triton.graph.memory import block_span, load_tile
from mlpfuse.backends.triton.sums import finish_bias_sum, store_matrix, zero_bias_sum, zero_weight_sum
from mlpfuse.backends.triton.tiles import dynamic_range, load_matrix, load_vector, rounded, tile_count


@triton.jit
def _hold_vector(tensors: tl.tuple, H: tl.constexpr) -> tl.tuple:
    tiles = ()
    for part in tl.static_range(H.after.slices):
        tiles += (load_vector(tensors, part * H.after.tile, H.matrix, H.after.tile),)
    return tiles


@triton.jit
def _hold_weight(tensors: tl.tuple, H: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Its tiles, row by row. The compiler merges the loads of a transposed weight with the original's."""
    IN: tl.constexpr = H.before.tile
    OUT: tl.constexpr = H.after.tile
    tiles = ()
    for row in tl.static_range(H.before.slices):
        for part in tl.static_range(H.after.slices):
            if H.transposed:
                loaded = load_matrix(tensors, part * OUT, row * IN, H.matrix.transposed, OUT, IN)
                tiles += (tl.trans(rounded(loaded, F.precision)),)
            else:
                tiles += (
                    rounded(load_matrix(tensors, row * IN, part * OUT, H.matrix, IN, OUT), F.precision),
                )
    return tiles


@triton.jit
def _fetch(tensors: tl.tuple, span: tl.tuple, STEPS: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    fetched = ()
    for index in tl.static_range(len(STEPS)):
        tiles = ()
        for part in tl.static_range(STEPS[index].edge.slices):
            tiles += (
                load_tile(
                    tensors,
                    span,
                    part * STEPS[index].edge.tile,
                    STEPS[index].place,
                    STEPS[index].edge.tile,
                    F,
                ),
            )
        fetched += (tiles,)
    return fetched


@triton.jit
def _zero(SUM: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    if SUM.step.kind == "weight_sum":
        total = zero_weight_sum(SUM.before.tile, SUM.step.edge.tile)
    elif SUM.step.kind == "bias_sum":
        total = zero_bias_sum(SUM.step.edge.tile, F)
    else:
        total = tl.zeros((F.rows // 16, 8, SUM.step.edge.tile), tl.float32)
    return total


@triton.jit
def _store_sum(tensors: tl.tuple, total: tl.tensor, SUM: tl.constexpr, F: tl.constexpr) -> None:
    """Each program fills its own row."""
    AT: tl.constexpr = SUM.step.place
    EDGE: tl.constexpr = SUM.step.edge
    row = tensors[AT.slot] + tl.program_id(0).to(tl.int64) * AT.pitch + AT.column
    if SUM.step.kind == "weight_sum":
        store_matrix(row, total, 0, 0, EDGE.tile > SUM.before.tile, SUM.before, EDGE, AT.width)
    else:
        columns = tl.arange(0, EDGE.tile)
        vector = (
            finish_bias_sum(total, EDGE.tile, F)
            if SUM.step.kind == "bias_sum"
            else tl.sum(tl.sum(total, 1), 0)
        )
        tl.store(row + columns, vector, columns < EDGE.width)


@triton.jit
def resident_kernel(tensors: tl.tuple, rows: tl.tensor, plane: tl.tensor, S: tl.constexpr) -> None:
    F: tl.constexpr = S.frame
    kept = tensors
    for index in tl.static_range(len(S.held)):
        if S.held[index].is_vector:
            kept += (_hold_vector(tensors, S.held[index]),)
        else:
            kept += (_hold_weight(tensors, S.held[index], F),)
    if len(S.ahead) > 0:
        ahead = _fetch(tensors, block_span(tl.program_id(0), rows, plane, F), S.ahead, F)
    if len(S.sums) > 0:
        sums = ()
        for index in tl.static_range(len(S.sums)):
            sums += (_zero(S.sums[index], F),)

    count = (rows // plane * tl.cdiv(plane, F.rows)).to(tl.int32) if F.channels_first else tile_count(rows, F)
    for tile in dynamic_range(tl.program_id(0), count, tl.num_programs(0)):
        known = kept
        if len(S.ahead) > 0:
            known += ahead
            ahead = _fetch(tensors, block_span(tile + tl.num_programs(0), rows, plane, F), S.ahead, F)
        if len(S.sums) > 0:
            known += sums
        values = run_phases(known, block_span(tile, rows, plane, F), S)
        if len(S.sums) > 0:
            sums = _new_sums(values, S.sums)

    for index in tl.static_range(len(S.sums)):
        _store_sum(tensors, sums[index], S.sums[index], F)


@triton.jit
def _new_sums(values: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    sums = ()
    for index in tl.static_range(len(SUMS)):
        sums += (values[SUMS[index].result][0],)
    return sums
