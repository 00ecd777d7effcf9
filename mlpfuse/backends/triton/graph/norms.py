"""LayerNorm and RMSNorm without their weights, on a row that is held as a tuple of tiles."""

# Triton's tuples grow as loops unroll, and an annotation would make them constants.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import without_padding


@triton.jit
def _mean(a: tl.tuple, b: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """Over each row, of ``a`` or, if ``b`` is given, of ``a * b``."""
    total = 0.0
    for part in tl.static_range(len(a)):
        tile = a[part].to(tl.float32) if b is None else a[part].to(tl.float32) * b[part]
        total += without_padding(tile, part * EDGE.tile, EDGE)
    return tl.sum(total, 1)[:, None] * (1 / EDGE.width)


@triton.jit
def _less(x: tl.tuple, level: tl.tensor) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(x)):
        result += (x[part].to(tl.float32) - level,)
    return result


@triton.jit
def standardise(x: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    """The result, and the factor that each row was scaled by."""
    centred = _less(x, _mean(x, None, STEP.edge) if STEP.centred else 0.0)
    if STEP.centred:
        # In a row of equal values only the mean's rounding is left, which a small epsilon would blow up.
        centred = _less(centred, _mean(centred, None, STEP.edge))
    factor = tl.rsqrt(_mean(centred, centred, STEP.edge) + STEP.number)
    result = ()
    for part in tl.static_range(len(x)):
        result += (centred[part] * factor,)
    return result, factor


@triton.jit
def standardise_back(grad: tl.tuple, x: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    y, factor = standardise(x, STEP)
    along = _mean(grad, y, STEP.edge)
    level = _mean(grad, None, STEP.edge) if STEP.centred else 0.0
    result = ()
    for part in tl.static_range(len(x)):
        result += ((grad[part].to(tl.float32) - level - y[part] * along) * factor,)
    return result
