"""Scalar expressions as the fp32 instructions of a kernel, for Triton and CUDA alike.

Where the result is rounded to 11 bits or fewer, ``fast`` selects the hardware's approximations, because
library functions can cost more than the matmuls. Each form keeps its relative accuracy near zero and in the
tails, and passes NaN on.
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


def _exp(x: Expr, fast: bool = False) -> Expr:
    return exp2(x * LOG2E)


def _expm1(x: Expr, fast: bool) -> Expr:
    """By its series where the subtraction would cancel."""
    terms, reach = (2, 2.0**-6) if fast else (7, 0.35)
    series = x + x * x * polynomial(x, *(1 / math.factorial(power) for power in range(2, terms + 1)))
    return where(abs(x) < reach, series, _exp(x) - 1)


def _tanh(x: Expr, fast: bool) -> Expr:
    if fast:
        return apply("quick_tanh", x)
    fit = polynomial(x * x, -0.33333298, 0.133319241, -0.0537838298, 0.0207959699, -0.00589515578)
    # Rounded once, so that it reaches 1 where the true value does.
    size = 1 - 2 * reciprocal(_exp(2 * abs(x)) + 1)
    return where(abs(x) < 0.6, x + x * (x * x * fit), where(x < 0, -size, size))


def _softplus(x: Expr, fast: bool) -> Expr:
    small = _exp(-abs(x))
    if fast:
        rest = where(small < 2.0**-6, small - 0.5 * small * small, apply("quick_log2", 1 + small) / LOG2E)
    else:
        rest = small + small * small * polynomial(small, *_LOG1P)
    return apply("max", x, 0) + rest


def sin_pi(t: Expr) -> Expr:
    """``sin(pi t)`` for ``|t| <= 1/2``, within 1e-8. The library's sine is slow to compile."""
    fit = 3.1415926475012887, -5.167710625605775, 2.55008645168264, -0.5983426541417315, 0.07775357931186999
    return t * polynomial(t * t, *fit)


def _sin(x: Expr, fast: bool) -> Expr:
    if fast:
        return where(abs(x) < 2.0**-6, x, apply("quick_sin", x))
    turns = apply("half_turns", x)  # x / pi, reduced to [-1, 1] in float64.
    size = sin_pi(where(abs(turns) > 0.5, 1 - abs(turns), abs(turns)))
    return where(turns < 0, -size, size)


_LOWERINGS: dict[str, Callable[[Expr, bool], Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "sigmoid": lambda x, fast: reciprocal(1 + _exp(-x)),
    "softplus": _softplus,
    "sin": _sin,
    "cos": lambda x, fast: apply("quick_cos", x) if fast else sin_pi(0.5 - abs(apply("half_turns", x))),
}


def lower(expression: Expr, fast: bool) -> Expr:
    """With only the primitives that have a template in each language."""

    def visit(node: Expr, *args: Expr) -> Expr:
        if node.op in _LOWERINGS:
            return _LOWERINGS[node.op](args[0], fast)
        return apply(node.op, *args) if args else node

    return fold(expression, visit)


def _unscaled(activation: Activation, fast: bool) -> tuple[Expr, Expr]:
    definition = activation.definition
    if definition.tuned:
        return definition.tuned(Z, activation, fast)
    value = definition.expression(Z, activation)
    return value, differentiate(value)


def value_of(activation: Activation, fast: bool) -> Expr:
    return lower(_unscaled(activation, fast)[0] * activation.gain + activation.shift, fast)


def derivative_of(activation: Activation, fast: bool, kept: str) -> Expr:
    """``kept`` is the dtype of the output in PyTorch, which decides where a derivative from it is zero."""
    from_output = activation.definition.from_output
    if from_output and kept == "fp32":
        fast = False
    value, derivative = _unscaled(activation, fast)
    if from_output:
        derivative = from_output(value if kept == "fp32" else apply(f"round_{kept}", value))
    return lower(derivative * activation.gain, fast)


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
