"""Triton functions generated from scalar expressions, and the edges that carry them into a kernel."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from textwrap import indent
from typing import TypeVar, cast

import triton
import triton.language as tl
from triton.language.extra import libdevice

from mlpfuse.backends.scalar import derivative_of, statements, value_of
from mlpfuse.backends.triton.tiles import COMPILED, rounded
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.expression import Expr, Z
from mlpfuse.schedule.program import Edge

T = TypeVar("T")


def _instruction(name: str, interpreted: str) -> str:
    assembly = f'tl.inline_asm_elementwise("{name}.f32 $0, $1;", "=r,r", [{{}}], tl.float32, True, 1)'
    return assembly if COMPILED else interpreted


def _library(name: str, interpreted: str) -> str:
    return f"libdevice.{name}({{}})" if COMPILED else f"({interpreted}).to(tl.float32)"


_SCOPE = {"__name__": __name__, "tl": tl, "libdevice": libdevice, "rounded": rounded}
_TANH = "1 - 2 / (tl.exp(2 * {}.to(tl.float64)) + 1)"
_TURNS = "{0}.to(tl.float64) * tl.full((), 0.3183098861837907, tl.float64)"
_TEMPLATES = {
    "constant": 'float("{!r}")',  # Quoted for the sake of infinity.
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "fma": "tl.fma({}, {}, {})",
    "exp2": "tl.exp2({})",
    "exp": _library("exp", "tl.exp({})"),
    "expm1": _library("expm1", "tl.exp({}.to(tl.float64)) - 1"),
    "log1p": _library("log1p", "tl.log(1 + {}.to(tl.float64))"),
    "tanh": _library("tanh", _TANH),
    "log": "tl.log({})",
    "erf": "tl.erf({})",
    "half_turns": f"({_TURNS} - 2.0 * tl.floor({_TURNS} * 0.5 + 0.5)).to(tl.float32)",
    "round_fp16": 'rounded({}, "fp16").to(tl.float32)',
    "round_bf16": 'rounded({}, "bf16").to(tl.float32)',
    # Good to one unit in the last place, and one instruction where a division is several.
    "reciprocal": _instruction("rcp.approx.ftz", "1.0 / {}"),
    "quick_log2": _instruction("lg2.approx.ftz", "tl.log2({})"),
    "quick_sin": _instruction("sin.approx.ftz", "tl.sin({})"),
    "quick_cos": _instruction("cos.approx.ftz", "tl.cos({})"),
    "quick_tanh": _instruction("tanh.approx", f"({_TANH}).to(tl.float32)"),
}


def _branch(expression: Expr) -> str:
    lines, result = statements(expression, _TEMPLATES)
    if expression.op == "constant":
        result = f"tl.full(z.shape, {result}, tl.float32)"
    return indent("\n".join([*lines, f"result = {result}"]), " " * 8)


@dataclass(frozen=True)
class Form:
    """``function(z, FAST)`` on an fp32 tile. Triton's cache is keyed on the ``repr``, and so on the text."""

    body: str

    @classmethod
    def of(cls, fast: Expr, accurate: Expr) -> Form:
        return cls(f"    if FAST:\n{_branch(fast)}\n    else:\n{_branch(accurate)}\n    return result\n")

    @functools.cached_property
    def function(self) -> triton.JITFunction:
        name = f"form_{hashlib.sha256(self.body.encode()).hexdigest()[:20]}"
        source, file = f"def {name}(z, FAST: tl.constexpr):\n{self.body}", f"<{name}>"
        # Triton reads a function's source through inspect.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        defined: dict[str, Callable[..., tl.tensor]] = {}
        exec(compile(source, file, "exec"), _SCOPE, defined)
        return triton.jit(defined[name])


@dataclass(frozen=True, kw_only=True)
class EdgeWithForms(Edge):
    output: Form
    derivative: Form
    from_output: Form | None  # The derivative again, where the output tells it.


@functools.cache
def _forms(activation: Activation, kept: str) -> tuple[Form, Form, Form | None]:
    rule = activation.definition.from_output
    value = Form.of(value_of(activation, "fp16"), value_of(activation, "fp32"))
    if (activation.kind, activation.gain) == ("none", 1):
        # Triton would start a matmul's sums from the shift, and ptxas 12.8 then drops the matmul.
        value = Form(f"    return tl.fma(z, 1.0, {float(activation.shift)!r})\n")
    return (
        value,
        Form.of(derivative_of(activation, "fp16", kept), derivative_of(activation, "fp32", kept)),
        Form.of(rule(Z), rule(Z)) if rule else None,
    )


def with_forms(described: T) -> T:
    """A kernel's description, in which each edge has the functions of its activation."""
    found: object = described
    if isinstance(described, tuple):
        found = tuple(map(with_forms, described))
    elif is_dataclass(described) and not isinstance(described, type):
        parts = {one.name: getattr(described, one.name) for one in fields(described)}
        if not isinstance(described, Edge):
            found = replace(described, **{name: with_forms(part) for name, part in parts.items()})
        elif not described.linear:
            output, derivative, from_output = _forms(described.activation, described.kept)
            found = EdgeWithForms(**parts, output=output, derivative=derivative, from_output=from_output)
    return cast(T, found)
