"""Scalar expressions of one variable, their derivatives, and their values in torch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Expr:
    """Made by ``apply``, so that equal expressions are one object. Division is only by a number."""

    op: str
    args: tuple[Expr, ...] = ()
    number: float = 0.0  # Of a constant.

    def __add__(self, other: Expr | float) -> Expr:
        a, b = self, as_expr(other)
        return a if b is ZERO else b if a is ZERO else apply("add", a, b)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        """Constant factors merge. Zero stays a factor, since it turns infinity into NaN."""
        a, b = self, as_expr(other)
        if a.op == "constant":
            a, b = b, a
        if a.op == "constant":
            return as_expr(a.number * b.number)
        if b.op == "constant" and a.op == "mul" and a.args[1].op == "constant":
            return a.args[0] * (a.args[1] * b)
        return a if b is ONE else apply("mul", a, b)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: float) -> Expr:
        return self * (1 / other)

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Expr | float) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return apply("lt", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use where()")


_interned = functools.cache(Expr)


def as_expr(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else _interned("constant", (), float(value))


def apply(op: str, *args: Expr | float) -> Expr:
    return _interned(op, tuple(map(as_expr, args)))


Z, ZERO, ONE = apply("z"), as_expr(0), as_expr(1)


def where(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    return as_expr(a) if as_expr(a) is as_expr(b) else apply("where", condition, a, b)


def polynomial(x: Expr, *coefficients: float) -> Expr:
    """From the constant term up."""
    first, *rest = coefficients
    return first + x * polynomial(x, *rest) if rest else as_expr(first)


@dataclass(frozen=True)
class Primitive:
    torch: Callable[..., Tensor]
    #: The derivative by each argument, given the result and the arguments.
    partials: Callable[..., tuple[Expr | float, ...]]


PRIMITIVES = {
    "add": Primitive(operator.add, lambda y, a, b: (1, 1)),
    "sub": Primitive(operator.sub, lambda y, a, b: (1, -1)),
    "mul": Primitive(operator.mul, lambda y, a, b: (b, a)),
    "abs": Primitive(torch.abs, lambda y, x: (where(x < 0, -1, where(x > 0, 1, 0)),)),
    "lt": Primitive(operator.lt, lambda y, a, b: (0, 0)),
    "le": Primitive(operator.le, lambda y, a, b: (0, 0)),
}


def _function(
    name: str, reference: Callable[[Tensor], Tensor], derivative: Callable[[Expr, Expr], Expr]
) -> Callable[[Expr], Expr]:
    PRIMITIVES[name] = Primitive(reference, lambda y, x: (derivative(y, x),))
    return functools.partial(apply, name)


reciprocal = _function("reciprocal", torch.reciprocal, lambda y, x: -(y * y))
exp = _function("exp", torch.exp, lambda y, x: y)
exp2 = _function("exp2", torch.exp2, lambda y, x: y * math.log(2))
expm1 = _function("expm1", torch.expm1, lambda y, x: exp(x))
log = _function("log", torch.log, lambda y, x: reciprocal(x))
tanh = _function("tanh", torch.tanh, lambda y, x: 1 - y * y)
sigmoid = _function("sigmoid", torch.sigmoid, lambda y, x: y * (1 - y))  # As PyTorch, so both err alike.
#: The same, for where a large factor meets its derivative, and 1 - y would cancel.
steep_sigmoid = _function("steep_sigmoid", torch.sigmoid, lambda y, x: y * apply("steep_sigmoid", -x))
softplus = _function("softplus", lambda x: torch.logaddexp(x, x.new_zeros(())), lambda y, x: sigmoid(x))
erf = _function("erf", torch.erf, lambda y, x: exp(-(x * x)) * (2 / math.sqrt(math.pi)))
sin = _function("sin", torch.sin, lambda y, x: apply("cos", x))
cos = _function("cos", torch.cos, lambda y, x: -sin(x))


def fold(expression: Expr, visit: Callable[..., T]) -> T:
    """Calls ``visit(node, *its arguments' results)`` once for each distinct node, arguments first."""

    @functools.cache
    def result(node: Expr) -> T:
        return visit(node, *map(result, node.args))

    return result(expression)


def _primitive(node: Expr) -> Primitive:
    if node.op not in PRIMITIVES:
        raise NotImplementedError(f"the primitive {node.op!r} has no derivative rule or torch form")
    return PRIMITIVES[node.op]


def differentiate(expression: Expr, order: int = 1) -> Expr:
    def visit(node: Expr, *inner: Expr) -> Expr:
        if not node.args:
            return ONE if node is Z else ZERO
        if node.op == "where":  # A select, so that the side not taken may be infinite.
            return where(node.args[0], *inner[1:])
        terms = zip(map(as_expr, _primitive(node).partials(node, *node.args)), inner, strict=True)
        return sum((a * b for a, b in terms if ZERO not in (a, b)), ZERO)

    for _ in range(order):
        expression = fold(expression, visit)
    return expression


def evaluate(expression: Expr, z: Tensor) -> Tensor:
    def visit(node: Expr, *args: Tensor) -> Tensor:
        if not node.args:
            return z if node is Z else z.new_full((), node.number)
        return args[1].where(args[0], args[2]) if node.op == "where" else _primitive(node).torch(*args)

    return fold(expression, visit).expand_as(z)
