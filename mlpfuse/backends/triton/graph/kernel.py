"""The kernel that carries a tile of rows through a schedule.

A whole value is a tuple of tiles side by side. Inside a loop a sliced value is a tuple of one.
"""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mlpfuse.backends.triton.activations import activate, derivative_at, vjp
from mlpfuse.backends.triton.graph.memory import addresses, block_span, load_tile, store_column_sum
from mlpfuse.backends.triton.graph.norms import standardise, standardise_back
from mlpfuse.backends.triton.matmul import multiply
from mlpfuse.backends.triton.sums import add_bias_sum, add_weight_sum
from mlpfuse.backends.triton.tiles import (
    dynamic_range,
    load_matrix,
    load_vector,
    rounded,
    trips,
    without_padding,
)


@triton.jit
def _vector(tensors: tl.tuple, column: tl.tensor, M: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    return (tensors[M.index][column // TILE] if M.held else load_vector(tensors, column, M, TILE))[None, :]


@triton.jit
def _elementwise(
    a: tl.tensor,
    b: tl.tensor,
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    STEP: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    EDGE: tl.constexpr = STEP.edge
    if STEP.kind == "load" and STEP.held >= 0:
        result = tensors[STEP.held][column // EDGE.tile]
    elif STEP.kind == "load":
        result = load_tile(tensors, span, column, STEP.place, EDGE.tile, F)
    elif STEP.kind == "vector":
        result = _vector(tensors, column, STEP.matrices[0], EDGE.tile)
    elif STEP.kind == "inverse_deviation":
        result = tl.rsqrt(_vector(tensors, column, STEP.matrices[0], EDGE.tile) + STEP.number)
    elif STEP.kind == "store":
        pointers, mask = addresses(tensors, span, column, STEP.place, EDGE.tile, F)
        tl.store(pointers, a, mask)
        result = a
    elif STEP.kind == "column_sum":
        store_column_sum(tensors, a, span, column, STEP.place)
        result = a
    elif STEP.kind == "weight_sum":
        result = add_weight_sum(tensors[STEP.held], a, b, F)
    elif STEP.kind == "bias_sum":
        result = add_bias_sum(tensors[STEP.held], a, F)
    elif STEP.kind == "vector_sum":
        # One thread has the rows that lie 8 apart. The rest are added at the end, outside the loop.
        result = tensors[STEP.held] + tl.sum(a.to(tl.float32).reshape(F.rows // 16, 2, 8, EDGE.tile), 1)
    elif STEP.kind == "round":
        result = without_padding(
            rounded(a.to(tl.float32) if EDGE.dtype == "tf32" else a, EDGE.dtype), column, EDGE
        )
    elif STEP.kind == "activate":
        result = activate(a.to(tl.float32), EDGE, F)
    elif STEP.kind == "pull_back":
        result = vjp(a, derivative_at(b, EDGE, F), EDGE)
    elif STEP.kind == "derivative":
        result = rounded(derivative_at(a, EDGE, F), EDGE.dtype)
    elif STEP.kind == "vjp":
        result = vjp(a, b, EDGE)
    elif STEP.kind == "add":
        result = a.to(tl.float32) + b.to(tl.float32)
    elif STEP.kind == "sub":
        result = a.to(tl.float32) - b.to(tl.float32)
    else:
        tl.static_assert(STEP.kind == "mul")
        result = a.to(tl.float32) * b.to(tl.float32)
    return result


@triton.jit
def _product(
    operands: tl.tuple,
    onto: tl.tuple,
    tensors: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The operands' tiles start at ``row`` of the weights, and the result's at ``column``."""
    TILE: tl.constexpr = STEP.edge.tile
    result = ()
    for part in tl.static_range(PARTS):
        if STEP.onto >= 0:
            total = onto[part]
        else:
            total = tl.broadcast_to(_vector(tensors, column + part * TILE, STEP.bias, TILE), (F.rows, TILE))
        for term in tl.static_range(len(STEP.args)):
            for piece in tl.static_range(len(operands[term])):
                total = _add_piece(
                    total,
                    operands[term][piece],
                    tensors,
                    row,
                    piece,
                    column + part * TILE,
                    STEP.matrices[term],
                    STEP.edge,
                    F,
                )
        result += (total,)
    return result


@triton.jit
def _add_piece(
    total: tl.tensor,
    h: tl.tensor,
    tensors: tl.tuple,
    row: tl.tensor,
    PIECE: tl.constexpr,
    column: tl.tensor,
    M: tl.constexpr,
    AFTER: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = int(h.shape[1])
    if M.held:
        weight = tensors[M.index][(row // ROWS + PIECE) * AFTER.slices + column // AFTER.tile]
    else:
        weight = rounded(load_matrix(tensors, row + PIECE * ROWS, column, M, ROWS, AFTER.tile), F.precision)
    return multiply(h, weight, total, F, M.depth - PIECE * ROWS)


@triton.jit
def _run(
    values: tl.tuple,
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    SLICED: tl.constexpr,
    STEPS: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The values so far, and then the result of each instruction."""
    for index in tl.static_range(len(STEPS)):
        operands = ()
        for arg in tl.static_range(len(STEPS[index].args)):
            operands += (values[STEPS[index].args[arg]],)
        onto = values[STEPS[index].onto] if STEPS[index].onto >= 0 else None
        values += (_execute(operands, onto, tensors, span, column, SLICED, STEPS[index], F),)
    return values


@triton.jit
def _execute(
    operands: tl.tuple,
    onto: tl.tuple,
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    SLICED: tl.constexpr,
    STEP: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    PARTS: tl.constexpr = 1 if SLICED else STEP.edge.slices
    if STEP.kind == "product":
        result = _product(operands, onto, tensors, 0, column, PARTS, STEP, F)
    elif STEP.kind == "standardise":
        result = standardise(operands[0], STEP)[0]
    elif STEP.kind == "standardise_back":
        result = standardise_back(operands[0], operands[1], STEP)
    else:
        result = ()
        for part in tl.static_range(PARTS):
            a = operands[0][part] if len(STEP.args) > 0 else None
            b = operands[1][part] if len(STEP.args) > 1 else None
            result += (_elementwise(a, b, tensors, span, column + part * STEP.edge.tile, STEP, F),)
    return result


@triton.jit
def _slice(
    given: tl.tuple,
    totals: tl.tuple,
    tensors: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    PHASE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    values = _run(given, tensors, span, column, True, PHASE.body, F)
    result = ()
    for index in tl.static_range(len(PHASE.totals)):
        operands = ()
        for arg in tl.static_range(len(PHASE.totals[index].args)):
            operands += (values[PHASE.totals[index].args[arg]],)
        result += (
            _product(operands, totals[index], tensors, column, 0, len(totals[index]), PHASE.totals[index], F),
        )
    return result


@triton.jit
def _loop(
    values: tl.tuple, tensors: tl.tuple, span: tl.tuple, PHASE: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    given = ()
    for index in tl.static_range(len(PHASE.given)):
        given += (values[PHASE.given[index]],)
    totals = ()
    for index in tl.static_range(len(PHASE.totals)):
        totals += (values[PHASE.totals[index].onto],)
    if F.resident:  # Held tiles can be picked only at compile time.
        for part in tl.static_range(PHASE.slices):
            if len(PHASE.totals) > 0:
                totals = _slice(given, totals, tensors, span, part * PHASE.tile, PHASE, F)
            else:
                _run(given, tensors, span, part * PHASE.tile, True, PHASE.body, F)
    else:
        for part in dynamic_range(trips(PHASE.slices, F)):
            if len(PHASE.totals) > 0:
                totals = _slice(given, totals, tensors, span, part * PHASE.tile, PHASE, F)
            else:
                _run(given, tensors, span, part * PHASE.tile, True, PHASE.body, F)
    return values + totals


@triton.jit
def run_phases(tensors: tl.tuple, span: tl.tuple, S: tl.constexpr) -> tl.tuple:
    values = ()
    for index in tl.static_range(len(S.phases)):
        if len(S.phases[index].straight) > 0:
            values = _run(values, tensors, span, 0, False, S.phases[index].straight, S.frame)
        if S.phases[index].slices > 0:
            values = _loop(values, tensors, span, S.phases[index], S.frame)
    return values


@triton.jit
def block_kernel(tensors: tl.tuple, rows: tl.tensor, plane: tl.tensor, S: tl.constexpr) -> None:
    run_phases(tensors, block_span(tl.program_id(0), rows, plane, S.frame), S)
