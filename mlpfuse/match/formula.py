"""Recognises an activation by what it computes, however it is written.

A value is a sum of terms ``coefficient * z**power * factor(z)``, where ``z`` is a layer's output. Two ways of
writing one function multiply out to the same terms. Nothing is sampled, so nothing hides between samples.
"""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType

import torch
from torch.fx import Node

from mlpfuse import private
from mlpfuse.ir.activations import ACTIVATIONS, SPELLINGS, Activation
from mlpfuse.match import ops

Factor = Activation | str | None
Formula = dict[tuple[int, Factor], float]

Z: Formula = {(1, None): 1.0}
_ONE = (0, None)
_MAX_POWER = 4
_CUBIC = math.sqrt(2 / math.pi)
_SIGMOID, _SOFTPLUS, _RELU = Activation("sigmoid"), Activation.of("softplus"), Activation("relu")

#: Ops that return their input itself.
PASSES = frozenset({"contiguous", "pos"})
#: CUDA autocast runs these in fp32.
WIDENS = {"pow", "square"} | {name for one in ACTIVATIONS.values() if one.widens for name in one.spellings}


def passes_through(node: Node) -> bool:
    name = ops.op_name(node)
    if name not in ops.DROPOUTS:
        return name in PASSES and set(node.kwargs.values()) <= {torch.contiguous_format}
    default = "alpha" not in name
    training = ops.argument(node, 2, "training", node.kwargs.get("train", default))
    rate = number(ops.argument(node, 1, "p", 0.5))
    return training is False or rate == 0


def evaluate(node: Node, values: Mapping[Node, Formula]) -> Formula | None:
    """The node's result, given those of its inputs; None if it is no formula of ours."""
    name = ops.op_name(node)
    operands = [
        values[arg] if isinstance(arg, Node) and arg in values else _constant(arg) for arg in node.args
    ]
    if not operands or operands[0] is None or "out" in node.kwargs:
        return None
    if name not in ops.ARITHMETIC:
        return _unary(node, name, operands[0])
    if node.kwargs or len(operands) != 2 or operands[1] is None:
        return None
    return _binary(name, operands[0], operands[1])


def recognise(formula: Formula) -> Activation | None:
    terms = {key: value for key, value in formula.items() if key != _ONE}
    if not terms or not all(math.isfinite(value) and value for value in terms.values()):
        return None
    shift = formula.get(_ONE, 0.0)
    for factor, kind in (("erf", "gelu"), ("tanh_cubic", "gelu_tanh")):
        half = terms.get((1, None), 0.0)
        if _close(terms, {(1, None): half, (1, factor): half}):
            return Activation(kind, gain=2 * half, shift=shift)
    if len(terms) > 1:
        return None
    ((key, gain),) = terms.items()
    products: dict[Factor, str] = {None: "none", _SIGMOID: "silu", "tanh_softplus": "mish"}
    if key[0] == 1 and key[1] in products:
        return Activation(products[key[1]], gain=gain, shift=shift)
    if key[0] == 0 and isinstance(key[1], Activation):
        return replace(key[1], gain=gain, shift=shift)
    return None


def symbolic_floats(node: Node) -> list[torch.SymFloat]:
    """With dynamic shapes, Dynamo makes a graph's Python floats symbolic, even ``math.pi``."""
    values = (arg.meta.get("example_value") for arg in node.all_input_nodes)
    return [value for value in values if isinstance(value, torch.SymFloat)]


def number(value: object) -> float | None:
    if isinstance(value, Node):
        value = private.float_hint(value.meta.get("example_value"))
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def _constant(value: object) -> Formula | None:
    known = number(value)
    return None if known is None else {_ONE: known}


def _close(a: Formula, b: Formula) -> bool:
    """Equal but for constants written to seven digits, which moves a result by less than fp32 rounding."""
    return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=2e-7) for key in a)


def _scale(formula: Formula, by: float) -> Formula:
    return {key: value * by for key, value in formula.items()}


def _spoils_cancellation(shifted: Formula, factor: Formula) -> bool:
    """Multiplied out and rounded, ``(tanh(z) + 1) * 0.3`` is not zero at its end, and may be negative."""
    inexact = factor.keys() == {_ONE} and abs(math.frexp(factor[_ONE])[0]) != 0.5
    return inexact and bool(shifted.get(_ONE)) and any(isinstance(one, Activation) for _, one in shifted)


def _binary(name: str, a: Formula, b: Formula) -> Formula | None:
    if name in ("add", "sub"):
        if a.get(_ONE) and b.get(_ONE):  # Merged, the constants of 1 - sigmoid(z) + 1e-8 would round to 1.
            return None
        sign = 1 if name == "add" else -1
        return {key: a.get(key, 0.0) + sign * b.get(key, 0.0) for key in a | b}
    if name in ("mul", "div") and (_spoils_cancellation(a, b) or _spoils_cancellation(b, a)):
        return None
    if name == "mul":
        return _multiply(a, b)
    if b.keys() != {_ONE} or not b[_ONE]:
        return None
    if name == "div":
        return _scale(a, 1 / b[_ONE])
    if b[_ONE] not in (1, 2, 3):
        return None
    result: Formula | None = a
    for _ in range(int(b[_ONE]) - 1):
        result = result and _multiply(result, a)
    return result


def _multiply(a: Formula, b: Formula) -> Formula | None:
    product: Formula = {}
    for (power_a, factor_a), value_a in a.items():
        for (power_b, factor_b), value_b in b.items():
            if (factor_a and factor_b) or power_a + power_b > _MAX_POWER:
                return None
            key = (power_a + power_b, factor_a or factor_b)
            product[key] = product.get(key, 0.0) + value_a * value_b
    return product


def _unary(node: Node, name: str, inner: Formula) -> Formula | None:
    if name == "clone" and not node.kwargs:
        return inner
    if name in ("neg", "square"):
        return _scale(inner, -1) if name == "neg" else _multiply(inner, inner)
    if name == "erf" and _close(inner, _scale(Z, math.sqrt(0.5))):
        return {(0, "erf"): 1.0}
    if name == "tanh" and _close(inner, {(1, None): _CUBIC, (3, None): _CUBIC * 0.044715}):
        return {(0, "tanh_cubic"): 1.0}
    if name == "tanh" and inner == {(0, _SOFTPLUS): 1.0}:
        return {(0, "tanh_softplus"): 1.0}
    if name == "relu" and inner == {(0, _RELU): 1.0}:
        return inner
    activation = _spelled(node, name)
    if activation is None or inner.keys() != Z.keys():
        return None
    if (scale := inner[1, None]) != 1:
        activation = activation.definition.rescaled(activation, scale)
    return None if activation is None else {(0, replace(activation, gain=1.0)): activation.gain}


def _spelled(node: Node, name: str) -> Activation | None:
    """The activation that a single op applies."""
    if name not in SPELLINGS:
        return None
    signature = inspect.signature(SPELLINGS[name])
    try:
        arguments = signature.bind(*node.args[1:], **node.kwargs).arguments
    except TypeError:
        return None
    # Only the functions written in Python have this flag. In its place the built-in ELU takes a scale.
    if isinstance(node.target, FunctionType):
        arguments.pop("inplace", None)
    for key, value in arguments.items():
        kind = type(signature.parameters[key].default)
        arguments[key] = number(value) if kind is float else value
        if type(arguments[key]) is not kind:
            return None
    found = SPELLINGS[name](**arguments)
    # In place, a negative slope makes PyTorch's backward raise.
    return None if found and found.param < 0 and ops.differs_in_place(node) else found
