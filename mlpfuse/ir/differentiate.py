"""Graphs of primitives, and their derivatives."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, Op
from mlpfuse.ir.ops.definition import Value, apply

#: Zero wherever an operand is.
_LINEAR = {"mul", "outer", "sum_rows", "sum_cycles", "row_mean", "window", "pad", "repeat", "fold"}
_LINEAR |= {"gather", "scatter", "lookup", "spread"}


def graph_of(outputs: Sequence[Value], kept: Iterable[Value]) -> tuple[Graph, dict[Value, int]]:
    """The graph of these values and all that they need, and the place of each. Equal ops become one."""
    needed, waiting = set[Value](), [*outputs, *kept]
    while waiting:
        if (value := waiting.pop()) not in needed:
            needed.add(value)
            waiting += value.args
    ops, places, made = list[Op](), dict[Value, int](), dict[Op, int]()
    for value in sorted(needed, key=lambda value: (bool(value.args), value.serial)):
        op = replace(value.op, args=tuple(places[arg] for arg in value.args))
        places[value] = made.setdefault(op, len(ops)) if op.args else len(ops)
        ops += [op] * (places[value] == len(ops))
    return Graph(tuple(ops), tuple(places[value] for value in outputs)), places


def _decomposed(graph: Graph) -> tuple[list[Value], list[Value]]:
    """A value for each tensor, and one for each op."""
    values = [Value.of(op) for op in graph.ops[: graph.input_count]]
    named = {
        name: apply("input", shape=shape)
        for name, shape in zip(graph.param_names, graph.param_shapes, strict=True)
    }
    named |= {
        (at, "mask"): apply("input", width=graph.sizes[at], gives="u8") for at in graph.where(*DROPOUTS)
    }
    tensors = [*values, *named.values()]
    for at, op in enumerate(graph.ops[len(values) :], len(values)):
        params = {role: value for (owner, role), value in named.items() if owner == at}
        rule = op.definition.decomposition or Value.of
        values.append(rule(op, *(values[arg] for arg in op.args), **params))
    return tensors, values


def decompose(graph: Graph) -> tuple[Graph, list[tuple[int, ...]]]:
    """The same function in primitives, and for each op the primitives that hold its columns, if any do.

    Its inputs are all the tensors, with the masks of dropouts last. Its features are the last dimension.
    """
    tensors, values = _decomposed(graph)
    found, places = graph_of([values[at] for at in graph.outputs], tensors)
    pieces = (value.args if value.op.kind == "concat" else [value] for value in values)
    return found, [tuple(places[one] for one in some if one in places) for some in pieces]


def _values(graph: Graph, inputs: Sequence[Value] = ()) -> list[Value]:
    """One for each op of a graph of primitives. ``inputs`` take the place of its own."""
    values = list(inputs)
    for op in graph.ops[len(values) :]:
        values.append(Value.of(op, *(values[arg] for arg in op.args)))
    return values


def _gradients(values: Sequence[Value], seeds: Iterable[tuple[int, Value]]) -> dict[Value, Value]:
    """Of each value that the seeded ones depend on."""
    parts, grads = defaultdict[Value, list[Value]](list), dict[Value, Value]()
    terms = defaultdict[Value, list[Value]](list)  # Matmuls for one gradient share an accumulator.
    for at, seed in seeds:
        parts[values[at]].append(seed)
    for y in reversed(values):
        if terms[y]:
            parts[y].insert(0, apply("matmul_t", *terms[y]))
        if not parts[y]:
            continue
        g = grads[y] = reduce(operator.add, parts[y])
        if (rule := y.op.definition.vjp) is None:
            raise NotImplementedError(f"the op {y.op.kind!r} has no derivative rule")
        for arg, part in zip(y.op.varying(y.args), [*rule(y.op, g, y, *y.args)], strict=True):
            if part.op.kind == "matmul_t" and part is not g:
                terms[arg] += part.args
            else:
                parts[arg].append(part if part.shape == arg.shape else apply("sum_rows", part))
    return grads


def vjp(graph: Graph, needs: Sequence[bool]) -> Graph:
    """The graph that takes the tensors and then the outputs' gradients, and gives the flagged tensors'.

    After its inputs come the other ops of ``decompose(graph)``, all of them and in order.
    """
    graph, _ = decompose(graph)
    values = _values(graph)
    seeds = [apply("input", shape=values[at].shape) for at in graph.outputs]
    grads = _gradients(values, zip(graph.outputs, seeds, strict=True))
    flagged = (value for value, need in zip(values, needs, strict=False) if need)
    return graph_of([grads.get(value) or apply("zeros", value) for value in flagged], [*values, *seeds])[0]


def joint_vjp(
    parts: Iterable[tuple[Graph, Sequence[int], Sequence[bool]]], wanted: Iterable[int]
) -> tuple[Graph, tuple[int, ...]]:
    """The summed gradients of several graphs of primitives, in which whatever they share is done once.

    Each comes with the slots that its inputs take, numbered as they first appear, and with which of its
    outputs have a gradient. The result takes the slots and then those gradients. With it come the ``wanted``
    slots that it gives a gradient for: one that no output depends on has none.
    """
    inputs, ends = dict[int, Value](), list[Value]()
    for graph, slots, present in parts:
        given = [inputs.setdefault(slot, Value.of(op)) for slot, op in zip(slots, graph.ops, strict=False)]
        values = _values(graph, given)
        ends += [values[at] for at in compress(graph.outputs, present)]
    whole, _ = graph_of(ends, inputs.values())
    values, seeds = _values(whole), [apply("input", shape=end.shape) for end in ends]
    grads = _gradients(values, zip(whole.outputs, seeds, strict=True))
    found = tuple(slot for slot in wanted if values[slot] in grads)
    return graph_of([grads[values[slot]] for slot in found], [*values[: len(inputs)], *seeds])[0], found


def sources(graph: Graph) -> list[frozenset[int]]:
    """For each op, the inputs that it has a gradient for."""
    found: list[frozenset[int]] = []
    for at, op in enumerate(graph.ops):
        reached = (found[arg] for arg in op.varying(op.args))
        found.append(frozenset().union(*reached) if op.args else frozenset([at]))
    return found


def without_zeros(graph: Graph) -> tuple[Graph, tuple[int, ...], tuple[int, ...]]:
    """What is left to compute once zeros are folded, with the inputs and the outputs that it keeps."""
    values: list[Value] = []
    for op in graph.ops:
        values.append(_folded(Value.of(op, *(values[arg] for arg in op.args))))
    kept = tuple(index for index, at in enumerate(graph.outputs) if values[at].op.kind != "zeros")
    found, places = graph_of([values[graph.outputs[index]] for index in kept], ())
    return found, tuple(at for at in range(graph.input_count) if values[at] in places), kept


def _folded(value: Value) -> Value:
    op, args = value.op, value.args
    zero = [arg.op.kind == "zeros" for arg in args]
    if not any(zero):
        return value
    match op.kind:
        case "add" | "sub":
            other = args[zero[0]]
            if other.shape != value.shape:  # The zeros give it its rows.
                return value
            return _folded(other * -1) if op.kind == "sub" and zero[0] else other
        case "matmul" | "matmul_t":
            pairs = [one for at in range(0, len(args) - 1, 2) for one in args[at : at + 2] if not zero[at]]
            bias = args[-1:] * (len(args) % 2)
            if pairs:
                return Value.of(op, *pairs, *bias)
            vanishes = not bias
        case "activate":
            vanishes = op.activation.kind == "none" and not op.activation.shift
        case "activate_vjp" | "standardise_vjp":
            vanishes = zero[0]
        case kind:
            vanishes = kind in _LINEAR
    return apply("zeros", value) if vanishes else value
