"""Multiplying tiles. Strict fp32 goes as three bf16 parts, which keep its range.

Tensor cores truncate as they add. That error is alike in all rows, so the gradient of a loss near its minimum
would sum it up. A forward therefore avoids it, and a backward makes up for its average.
"""

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import COMPILED, to_bf16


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
def coarse(x: tl.tensor, power: tl.tensor) -> tl.tensor:
    """``x``, which is under twice that power of two, rounded to 9 bits of fixed point.

    After Ozaki: 64 products of such values add up exactly, so nothing is truncated.
    """
    shift = power * (1.5 * 2.0**15)
    return (x + shift) - shift


@triton.jit
def _split(x: tl.tensor, DEPTH: tl.constexpr = 0) -> tl.tuple:
    """Three bf16 values that add up to ``x``, and to what a sum over its first ``DEPTH`` rows will lose."""
    high = to_bf16(x)
    rest = x - high.to(tl.float32)
    middle = to_bf16(rest)
    low = rest - middle.to(tl.float32)
    if DEPTH > 0:
        # Products of bf16 values are short, so after the first only every other addition has bits to cut.
        rows = tl.arange(0, x.shape[0])[:, None]
        shrinkage = tl.where(rows < 16, 0.37, 0.2) + 0.28 * additions_ahead(rows, DEPTH)
        low = compensated(low, x, shrinkage * 2.0**-24)
    return high, middle, to_bf16(low)


@triton.jit
def _coarse_and_fine(high: tl.tensor, top: tl.tensor, usual: tl.tensor) -> tl.tuple:
    """Two parts that add up to it. Beside a value that is not ``usual``, all goes to the second."""
    power = (top.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    x = high.to(tl.float32)
    first = tl.where(usual, coarse(x, power), 0.0)
    return to_bf16(first), to_bf16(x - first)


@triton.jit
def _small_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    small = tl.dot(a[2], b[0], tl.dot(a[0], b[2], tl.dot(a[1], b[1])))
    return tl.dot(a[1], b[0], tl.dot(a[0], b[1], small))


@triton.jit
def _finite(small: tl.tensor) -> tl.tensor:
    """An infinite operand leaves NaN in its small parts. This drops NaN, so infinity stays itself."""
    return tl.maximum(small, -3e38)


@triton.jit
def _without_bias(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Eight matmuls. The largest is exact, and all others are 2^-9 of it."""
    a_parts, b_parts = _split(a), _split(b)
    a_top, b_top = tl.max(tl.abs(a), 1, keep_dims=True), tl.max(tl.abs(b), 0, keep_dims=True)
    # A coarse part may be zero, which must not meet infinity.
    a_coarse, a_fine = _coarse_and_fine(a_parts[0], a_top, tl.maximum(a_top, tl.max(b_top)) < 2.0**100)
    b_coarse, b_fine = _coarse_and_fine(b_parts[0], b_top, b_top < 2.0**100)
    small = _finite(tl.dot(a_coarse, b_fine, _small_products(a_parts, b_parts)))
    total = tl.fma(tl.dot(a_fine, b_parts[0], small), 1.0, total)
    return tl.fma(tl.dot(a_coarse, b_coarse), 1.0, total)


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr, DEPTH: tl.constexpr = 0
) -> tl.tensor:
    """``total + a @ b`` in fp32. Where ``b`` is of a weight, that has ``DEPTH`` rows.

    In strict fp32 the running total is kept out of the tensor cores.
    """
    if P.precision != "fp32" or not COMPILED:
        result = tl.dot(a, b, total)
    elif P.unbiased:
        result = _without_bias(a, b, total)
    else:
        a_parts, b_parts = _split(a), _split(b, min(DEPTH, b.shape[0]))
        small = _finite(_small_products(a_parts, b_parts))
        result = tl.fma(tl.dot(a_parts[0], b_parts[0], small), 1.0, total)
    return result
