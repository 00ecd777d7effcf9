"""An edge's activation and its gradient, on tiles. All but ReLU's come from ``forms.py``."""

import triton
import triton.language as tl

from mlpfuse.backends.triton.tiles import COMPILED, rounded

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
        value = rounded(EDGE.output.function(z.to(tl.float32), P.half), EDGE.dtype)
    return value


@triton.jit
def derivative_at(z: tl.tensor, EDGE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """What ``vjp`` needs to know of ``z``. For ReLU that is any value of the same sign."""
    return z if EDGE.linear or EDGE.plain_relu else EDGE.derivative.function(z.to(tl.float32), P.half)


@triton.jit
def vjp(grad: tl.tensor, derivative: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The gradient before the activation, from the one after it, rounded to the edge's dtype."""
    if EDGE.linear:
        result = rounded(grad, EDGE.dtype)
    elif COMPILED and EDGE.plain_relu and derivative.dtype.primitive_bitwidth == 16 and EDGE.dtype != "fp32":
        result = rounded(grad, EDGE.dtype)
        GATE: tl.constexpr = _RELU_GATE_FP16 if derivative.dtype == tl.float16 else _RELU_GATE_BF16
        result = tl.inline_asm_elementwise(GATE, "=r,r,r", [result, derivative], result.dtype, True, 2)
    elif EDGE.plain_relu:
        # A select: PyTorch gives zero here for an infinite gradient too.
        result = tl.where(derivative <= 0, 0.0, rounded(grad, EDGE.dtype))
    elif EDGE.gates:
        result = rounded(tl.where(derivative == 0, 0.0, grad.to(tl.float32) * derivative), EDGE.dtype)
    else:
        result = rounded(grad.to(tl.float32) * derivative, EDGE.dtype)
    return result
