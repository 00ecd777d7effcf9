"""Scalar expressions as the fp32 instructions of a kernel, for Triton and CUDA alike.

Library functions can cost more than the matmuls, so 16 bits take the hardware's approximations, and TF32
those that are good to a bit or two of fp32. Even these lean one way, which the gradient of a loss near its
minimum would sum up. Strict fp32 therefore takes PyTorch's own functions, or forms with less bias.
Each form keeps its relative accuracy near zero and in the tails, and passes NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from mlpfuse.ir.activations import LOG2E, Activation
from mlpfuse.ir.expression import (
    Expr,
    Z,
    apply,
    differentiate,
    exp2,
    fold,
    polynomial,
    reciprocal,
    where,
)

#: A minimax fit to (log(1 + x) - x) / x^2 up to 1, at a third of the cost of the library's logarithm.
_LOG1P = (
    -0.499999328,
    0.333305113,
    -0.249585867,
    0.196953967,
    -0.15355385,
    0.106805358,
    -0.0576642454,
    0.0202044769,
    -0.00331844812,
)


def _is_fast(precision: str) -> bool:
    return precision in ("fp16", "bf16")


def _exp(x: Expr, precision: str) -> Expr:
    return apply("exp", x) if precision == "fp32" else exp2(x * LOG2E)


def _reciprocal(x: Expr, precision: str) -> Expr:
    guess = reciprocal(x)
    # A step of Newton's, since a division has branches. The maximum drops the NaN of infinity times zero.
    return guess + guess * apply("max", 1 - x * guess, -1) if precision == "fp32" else guess


def _sigmoid(x: Expr, precision: str) -> Expr:
    return _reciprocal(1 + _exp(-x, precision), precision)


def _expm1(x: Expr, precision: str) -> Expr:
    """By its series where the subtraction would cancel."""
    if precision == "fp32":
        return apply("expm1", x)
    terms, reach = (2, 2.0**-6) if _is_fast(precision) else (7, 0.35)
    series = x + x * x * polynomial(x, *(1 / math.factorial(power) for power in range(2, terms + 1)))
    return where(abs(x) < reach, series, _exp(x, precision) - 1)


def _softplus(x: Expr, precision: str) -> Expr:
    if precision == "fp32":
        return apply("log1p", _exp(x, precision))
    small = _exp(-abs(x), precision)
    if _is_fast(precision):
        rest = where(small < 2.0**-6, small - 0.5 * small * small, apply("quick_log2", 1 + small) / LOG2E)
    else:
        rest = small + small * small * polynomial(small, *_LOG1P)
    return apply("max", x, 0) + rest


def sin_pi(t: Expr) -> Expr:
    """``sin(pi t)`` for ``|t| <= 1/2``, within 1e-9 before rounding. The library's sine is far slower."""
    fit = polynomial(t * t, -5.1677127, 2.550161, -0.5992252, 0.08192911, -0.006838269)
    # Pi is in two parts, and a product that is rounded first would lose the small one.
    return apply("fma", t, math.pi, t * apply("fma", t * t, fit, -8.7852136e-08))


def _sin(x: Expr, precision: str) -> Expr:
    if _is_fast(precision):
        return where(abs(x) < 2.0**-6, x, apply("quick_sin", x))
    turns = apply("half_turns", x)  # x / pi, reduced to [-1, 1] and rounded once.
    size = sin_pi(where(abs(turns) > 0.5, 1 - abs(turns), abs(turns)))
    return where(turns < 0, -size, size)


def _cos(x: Expr, precision: str) -> Expr:
    return apply("quick_cos", x) if _is_fast(precision) else sin_pi(0.5 - abs(apply("half_turns", x)))


_LOWERINGS: dict[str, Callable[[Expr, str], Expr]] = {
    "exp": _exp,
    "reciprocal": _reciprocal,
    "expm1": _expm1,
    "tanh": lambda x, precision: apply("quick_tanh" if _is_fast(precision) else "tanh", x),
    "sigmoid": _sigmoid,
    "steep_sigmoid": _sigmoid,
    "softplus": _softplus,
    "sin": _sin,
    "cos": _cos,
}


def _times(x: Expr, number: float) -> Expr:
    """By a constant in two parts. They have one sign, so infinity stays itself."""
    fraction, exponent = math.frexp(number)
    high = math.ldexp(math.trunc(fraction * 2**24), exponent - 24)
    return apply("mul", x, high) if high == number else apply("fma", x, high, apply("mul", x, number - high))


def lower(expression: Expr, precision: str) -> Expr:
    """With only the primitives that have a template in each language."""

    def visit(node: Expr, *args: Expr) -> Expr:
        if node.op in _LOWERINGS:
            return _LOWERINGS[node.op](args[0], precision)
        if precision == "fp32" and node.op == "mul" and args[0].op == "log1p" and args[1].op == "constant":
            return _times(args[0], args[1].number)  # PyTorch divides a softplus by its beta.
        return apply(node.op, *args) if args else node

    return fold(expression, visit)


def _unscaled(activation: Activation, precision: str) -> tuple[Expr, Expr]:
    definition = activation.definition
    if definition.tuned:
        return definition.tuned(Z, activation, _is_fast(precision))
    value = definition.expression(Z, activation)
    return value, differentiate(value)


def value_of(activation: Activation, precision: str) -> Expr:
    return lower(_unscaled(activation, precision)[0] * activation.gain + activation.shift, precision)


def derivative_of(activation: Activation, precision: str, kept: str) -> Expr:
    """``kept`` is the dtype of the output in PyTorch, which decides where a derivative from it is zero."""
    from_output = activation.definition.from_output
    if from_output and kept == "fp32" and _is_fast(precision):
        precision = "tf32"
    value, derivative = _unscaled(activation, precision)
    if from_output:
        derivative = from_output(value if kept == "fp32" else apply(f"round_{kept}", value))
    return lower(derivative * activation.gain, precision)


_OPERATORS = {
    "z": "z",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
}


def statements(expression: Expr, templates: Mapping[str, str]) -> tuple[list[str], str]:
    """An assignment for each distinct operation, and the result."""
    texts = {**_OPERATORS, **templates}
    lines: list[str] = []

    def visit(node: Expr, *args: str) -> str:
        text = texts[node.op].format(*args or [node.number])
        # Left inside its select, the sine is predicated, which saves an instruction in four.
        if not args or node.op == "quick_sin":
            return text
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    return lines, fold(expression, visit)
