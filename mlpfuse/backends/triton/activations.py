"""Activations and their slopes, on fp32 tiles.

Where the result is rounded to 11 bits or fewer, ``FAST`` selects the hardware's approximations, because
library functions can cost more than the matrix products. Each form keeps its relative accuracy near zero
and in the tails, and passes NaN on.
"""

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import COMPILED, rounded

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)

# Keep each half of $1 unless that of $2 is at most zero. Triton's own select unpacks the pairs.
_RELU_GATE_FP16 = tl.constexpr(
    "{.reg .b32 zero, keep; mov.b32 zero, 0; set.gtu.u32.f16x2 keep, $2, zero; and.b32 $0, $1, keep;}"
)
# Before sm_90 bf16 has no comparison. Once clamped, its bits are zero as fp16 exactly where they are as bf16.
_RELU_GATE_BF16 = tl.constexpr(
    "{.reg .b32 zero, keep; mov.b32 zero, 0; max.NaN.bf16x2 keep, $2, zero;"
    " set.neu.u32.f16x2 keep, keep, zero; and.b32 $0, $1, keep;}"
)


@triton.jit
def _instruction(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(NAME + " $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    # Good to one unit in the last place, and one instruction where a division is several.
    return _instruction("rcp.approx.ftz.f32", x) if COMPILED else 1.0 / x


@triton.jit
def _logistic(z: tl.tensor) -> tl.tensor:
    return _reciprocal(1.0 + tl.exp2(z * -LOG2E))


@triton.jit
def _expm1(z: tl.tensor, exp: tl.tensor) -> tl.tensor:
    """``exp - 1`` for ``z <= 0``, by its series where the subtraction would cancel."""
    series = 1 / 24 + z * (1 / 120 + z * (1 / 720 + z * (1 / 5040)))
    series = z + z * z * (1 / 2 + z * (1 / 6 + z * series))
    return tl.where(z > -0.35, series, exp - 1.0)


@triton.jit
def _elu(z: tl.tensor, ALPHA: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    exp = tl.exp2(z * LOG2E)
    below = tl.where(z > -(2.0**-11), z, exp - 1.0) if FAST else _expm1(z, exp)
    # With alpha 1 the fast form already gives z on the positive side.
    value = below if FAST and ALPHA == 1 else tl.where(z > 0, z, ALPHA * below)
    return value, tl.where(z <= 0, ALPHA * exp, 1.0)


@triton.jit
def _tanh(z: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    if FAST and COMPILED:
        value = _instruction("tanh.approx.f32", z)
        slope = 1.0 - value * value
    else:
        twice = -2.0 * tl.abs(z)
        exp = tl.exp2(twice * LOG2E)
        inverse = _reciprocal(exp + 1.0)
        # The first form is rounded once, and so reaches 1 where the true value does.
        size = tl.where(exp < 0.25, 1.0 - 2.0 * exp * inverse, -_expm1(twice, exp) * inverse)
        value = tl.where(z < 0, -size, size)
        slope = tl.where(size == 1.0, 0.0, 4.0 * exp * inverse * inverse)
    return value, slope


@triton.jit
def _gelu(z: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    if FAST:
        # A minimax fit to log2 of the normal tail: GELU is off by under 1e-5, for one special instruction.
        size = tl.abs(z)
        fit = -0.0494854035 + size * (0.00609491443 + size * -0.000336779663)
        tail = tl.exp2(-1.0 + size * (-1.1503673 + size * (-0.461999081 + size * fit)))
        below = tl.where(z > 0, 1.0 - tail, tail)
    else:
        below = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    density = tl.exp2(z * z * (-0.5 * LOG2E) - 1.3257480647361595)  # The last term is log2(sqrt(2 pi)).
    return z * below, below + z * density


@triton.jit
def _gelu_tanh(z: tl.tensor) -> tl.tuple:
    LINEAR: tl.constexpr = 1.5957691216057308  # 2 sqrt(2 / pi), as (1 + tanh u) / 2 is logistic(2 u).
    CUBIC: tl.constexpr = 0.044715 * LINEAR
    gate = _reciprocal(1.0 + tl.exp2(z * (z * z * (-CUBIC * LOG2E) - LINEAR * LOG2E)))
    value = z * gate
    return value, gate + value * (1.0 - gate) * (z * z * (3 * CUBIC) + LINEAR)


@triton.jit
def _softplus(z: tl.tensor, BETA: tl.constexpr, THRESHOLD: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    scaled = z * BETA
    exp = tl.exp2(tl.abs(scaled) * -LOG2E)
    total = 1.0 + exp
    if FAST and COMPILED:
        log = tl.where(exp < 2.0**-6, exp - 0.5 * exp * exp, _instruction("lg2.approx.ftz.f32", total) * LN2)
    else:
        # The quotient makes up for what rounding took from the sum.
        log = tl.where(total == 1.0, exp, tl.log(total) * exp * _reciprocal(total - 1.0))
    value = (tl.maximum(scaled, 0.0) + log) * (1.0 / BETA)
    slope = tl.where(scaled < 0, exp, 1.0) * _reciprocal(total)
    return tl.where(scaled > THRESHOLD, z, value), tl.where(scaled > THRESHOLD, 1.0, slope)


@triton.jit
def _mish(z: tl.tensor) -> tl.tuple:
    capped = tl.minimum(z, 20.0, propagate_nan=tl.PropagateNan.ALL)
    exp = tl.exp2(capped * LOG2E)
    top = exp * (exp + 2.0)
    inverse = _reciprocal(top + 2.0)
    gate = top * inverse  # tanh(softplus(z))
    return z * gate, gate + 4.0 * capped * (exp * inverse) * ((exp + 1.0) * inverse)


@triton.jit
def _sin_pi(t: tl.tensor) -> tl.tensor:
    """``sin(pi t)`` for ``|t| <= 1/2``, within 1e-8."""
    square = t * t
    fit = 2.55008645168264 + square * (-0.5983426541417315 + square * 0.07775357931186999)
    return t * (3.1415926475012887 + square * (-5.167710625605775 + square * fit))


@triton.jit
def _sin(z: tl.tensor, OMEGA: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    angle = z * OMEGA
    if FAST and COMPILED:
        value = tl.where(tl.abs(angle) < 2.0**-6, angle, _instruction("sin.approx.ftz.f32", angle))
        cos = _instruction("cos.approx.ftz.f32", angle)
    else:
        # In half turns, reduced in float64. The library's sine is slow to compile.
        turns = angle.to(tl.float64) * tl.full((), 0.3183098861837907, tl.float64)
        turns = (turns - 2.0 * tl.floor(0.5 * turns + 0.5)).to(tl.float32)
        size = tl.abs(turns)
        value = _sin_pi(tl.where(size > 0.5, 1.0 - size, size))
        value, cos = tl.where(turns < 0, -value, value), _sin_pi(0.5 - size)
    return value, cos * OMEGA


@triton.jit
def _value_and_slope(z: tl.tensor, ACT: tl.constexpr, FAST: tl.constexpr) -> tl.tuple:
    """Both are written out, and the compiler drops the one that a kernel does not use."""
    if ACT.kind == "none":
        value, slope = z, tl.full(z.shape, 1.0, tl.float32)
    elif ACT.kind == "relu":
        value, slope = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    elif ACT.kind == "leaky_relu":
        value, slope = tl.where(z > 0, z, z * ACT.param), tl.where(z > 0, 1.0, ACT.param)
    elif ACT.kind == "elu":
        value, slope = _elu(z, ACT.param, FAST)
    elif ACT.kind == "tanh":
        value, slope = _tanh(z, FAST)
    elif ACT.kind == "sigmoid":
        value = _logistic(z)
        slope = value * tl.where((z > 0) & (value < 1.0), value * tl.exp2(z * -LOG2E), 1.0 - value)
    elif ACT.kind == "silu":
        gate = _logistic(z)
        value = z * gate
        slope = gate + value * (1.0 - gate)
    elif ACT.kind == "gelu":
        value, slope = _gelu(z, FAST)
    elif ACT.kind == "gelu_tanh":
        value, slope = _gelu_tanh(z)
    elif ACT.kind == "softplus":
        value, slope = _softplus(z, ACT.param, ACT.threshold, FAST)
    elif ACT.kind == "mish":
        value, slope = _mish(z)
    elif ACT.kind == "exp":
        value = tl.exp(z)
        slope = value
    else:
        tl.static_assert(ACT.kind == "sin")
        value, slope = _sin(z, ACT.param, FAST)
    return value, slope


@triton.jit
def activate(z: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """The edge's activation of ``z``, rounded to the edge's dtype."""
    if EDGE.linear:
        value = rounded(z, EDGE.dtype)
    elif COMPILED and EDGE.plain_relu and EDGE.dtype == "fp16":
        # Clamps, rounds and packs two values in one instruction, and keeps NaN.
        value = tl.inline_asm_elementwise(
            "cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,r,r", [z], tl.float16, True, 2
        )
    elif COMPILED and EDGE.plain_relu and EDGE.dtype == "bf16":
        value = tl.inline_asm_elementwise(
            "cvt.rn.relu.bf16x2.f32 $0, $2, $1;", "=r,r,r", [z], tl.bfloat16, True, 2
        )
    else:
        value = _value_and_slope(z.to(tl.float32), EDGE.activation, P.half)[0]
        if EDGE.activation.gain != 1:
            value *= EDGE.activation.gain
        if EDGE.activation.shift != 0:
            value += EDGE.activation.shift
        value = rounded(value, EDGE.dtype)
    return value


@triton.jit
def slope_at(z: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """What ``pull_back`` needs to know of ``z``. For ReLU that is any value of the same sign."""
    ACT: tl.constexpr = EDGE.activation
    if EDGE.plain_relu:
        slope = z
    else:
        FAST: tl.constexpr = P.half and not (ACT.kind == "tanh" and EDGE.kept == "fp32")
        value, slope = _value_and_slope(z.to(tl.float32), ACT, FAST)
        if EDGE.kept != "fp32":
            # As in PyTorch, these come from the rounded output, and are zero once that saturates.
            y = rounded(value, EDGE.kept).to(tl.float32)
            if ACT.kind == "tanh":
                slope = 1.0 - y * y
            elif ACT.kind == "sigmoid":
                slope = y - y * y
            elif ACT.kind == "exp":
                slope = y
        if ACT.gain != 1:
            slope *= ACT.gain
    return slope


@triton.jit
def pull_back(grad: tl.tensor, slope: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The gradient before the activation, from the one after it, rounded to the edge's dtype."""
    if EDGE.linear:
        result = rounded(grad, EDGE.dtype)
    elif COMPILED and EDGE.plain_relu and slope.dtype.primitive_bitwidth == 16 and EDGE.dtype != "fp32":
        result = rounded(grad, EDGE.dtype)
        GATE: tl.constexpr = _RELU_GATE_FP16 if slope.dtype == tl.float16 else _RELU_GATE_BF16
        result = tl.inline_asm_elementwise(GATE, "=r,r,r", [result, slope], result.dtype, True, 2)
    elif EDGE.plain_relu:
        # Not a product: PyTorch gives zero here for an infinite gradient too.
        result = tl.where(slope <= 0, 0.0, rounded(grad, EDGE.dtype))
    elif EDGE.activation.kind == "relu":
        result = rounded(tl.where(slope == 0, 0.0, grad.to(tl.float32) * slope), EDGE.dtype)
    else:
        result = rounded(grad.to(tl.float32) * slope, EDGE.dtype)
    return result
