"""Recognises concatenations of sines and cosines: at constant frequencies, or as Fourier features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.encodings import MAX_COORDINATES, WAVES, is_power_of_two
from mlpfuse.match import formula, ops
from mlpfuse.match.dense import as_dense

#: Within this factor of 1, frequencies and the powers of them that derivatives take fit in fp32.
_RANGE = 2.0**24


class Encoding(NamedTuple):
    op: Op
    x: Node
    nodes: set[Node]


def read(cats: Sequence[Node], pieces: Sequence[Node]) -> Encoding | None:
    """The last concatenation holds the others."""
    cat = cats[-1]
    names = [ops.op_name(piece) if _is_wave(piece) else "x" for piece in pieces]
    if len(names) - names.count("x") < 2:
        return None
    # A piece that is no wave must be the tensor itself.
    trails = [{one: ()} if name == "x" else _trail(one) for name, one in zip(names, pieces, strict=True)]
    x = next((node for node in trails[0] if all(node in trail for trail in trails)), None)
    if x is None or angle_count(x) > MAX_COORDINATES or not all(folds(trail[x]) for trail in trails):
        return None
    taken = [piece.all_input_nodes[0] for piece in dict.fromkeys(pieces) if piece is not x]
    products = {node for trail in trails for node in list(trail)[: len(trail[x])]}
    inner = {*pieces, *products} - {x}
    # A loop that doubles its argument ends with a product that nothing takes.
    inner |= {one for node in products for one in node.users if _product(one) and not one.users and one < cat}
    if not all(user in cats or user in inner for node in inner for user in node.users):
        return None
    if any(layer.n_in > MAX_COORDINATES * len(pieces) for layer in filter(None, map(as_dense, cat.users))):
        return None
    shared = any(taken.count(node) > 1 for node in products)
    waves = tuple((name, float(math.prod(trail[x]))) for name, trail in zip(names, trails, strict=True))
    op = Op("encode", waves=waves, spelling=("bare",) * (x in taken) + ("shared",) * shared)
    return Encoding(op, x, inner | {*cats})


def is_angle(node: Node) -> bool:
    """Whether a sine or cosine of it is concatenated with another, as Fourier features are."""
    waves = (user for one in _with_multiples(node) for user in one.users if _is_wave(user))
    users = (user for wave in waves for one in _with_multiples(wave) for user in one.users)
    joined = (user.all_input_nodes for user in users if ops.op_name(user) in ops.JOINS)
    return any(sum(_is_wave(_unscaled(piece)) for piece in pieces) > 1 for pieces in joined)


def angle_count(node: Node) -> int:
    """The width of a multiple of a layer's result, where that is an angle. Else 0."""
    node = _unscaled(node)
    layers = filter(None, map(as_dense, (node, *node.all_input_nodes)))
    return next((layer.n_out for layer in layers if node in layer.nodes and is_angle(layer.out)), 0)


def _scales(node: Node) -> Node | None:
    """The tensor that it multiplies or divides by a number, in place or not."""
    tensors = [arg for arg in node.all_input_nodes if not arg.meta.get("pure")]
    return tensors[0] if ops.op_name(node) in ("mul", "div") and len(tensors) == 1 else None


def _with_multiples(node: Node) -> list[Node]:
    found = [node]
    for one in found:
        found += filter(_scales, one.users)
    return found


def _unscaled(node: Node) -> Node:
    while inner := _scales(node):
        node = inner
    return node


def _is_plain(node: Node, operands: int) -> bool:
    return len(node.args) == operands and not node.kwargs and not ops.is_in_place(node)


def _is_wave(node: Node) -> bool:
    return ops.op_name(node) in WAVES and _is_plain(node, 1) and isinstance(node.args[0], Node)


def _trail(wave: Node) -> dict[Node, tuple[float, ...]]:
    """The tensors of which a wave's argument is a multiple, nearest first, each with the factors."""
    node, factors = wave.all_input_nodes[0], tuple[float, ...]()
    trail = {node: factors}
    while step := _product(node):
        node, factors = step[0], (*factors, step[1])
        trail[node] = factors
    return trail


def _product(node: Node) -> tuple[Node, float] | None:
    name = ops.op_name(node)
    if name not in ("mul", "div") or not _is_plain(node, 2):
        return None
    for x, constant in (node.args, node.args[::-1])[: 1 + (name == "mul")]:
        factor = formula.number(constant)
        if factor and isinstance(x, Node) and not x.meta.get("pure"):
            return (x, factor) if name == "mul" else (x, 1 / factor) if is_power_of_two(factor) else None
    return None


def folds(factors: Sequence[float]) -> bool:
    """PyTorch rounds each product, so one product stands for several only where the others are exact."""
    inexact = sum(not is_power_of_two(factor) for factor in factors)
    return inexact < 2 and all(1 / _RANGE <= abs(one) <= _RANGE for one in (*factors, math.prod(factors)))
