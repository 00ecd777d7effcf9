"""Graphs of primitives, and their derivatives."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, Op
from mlpfuse.ir.ops.definition import Value, apply


def _graph(outputs: Sequence[Value], kept: Iterable[Value]) -> tuple[Graph, dict[Value, int]]:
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
    found, places = _graph([values[at] for at in graph.outputs], tensors)
    pieces = (value.args if value.op.kind == "concat" else [value] for value in values)
    return found, [tuple(places[one] for one in some if one in places) for some in pieces]


def vjp(graph: Graph, needs: Sequence[bool]) -> Graph:
    """The graph that takes the tensors and then the outputs' gradients, and gives the flagged tensors'.

    After its inputs come the other ops of ``decompose(graph)``, all of them and in order.
    """
    graph, _ = decompose(graph)
    values: list[Value] = []
    for op in graph.ops:
        values.append(Value.of(op, *(values[arg] for arg in op.args)))
    seeds = [apply("input", shape=values[at].shape) for at in graph.outputs]
    parts, grads = defaultdict[Value, list[Value]](list), dict[Value, Value]()
    terms = defaultdict[Value, list[Value]](list)  # Matmuls for one gradient share an accumulator.
    for at, seed in zip(graph.outputs, seeds, strict=True):
        parts[values[at]].append(seed)
    for y in reversed(values):
        if terms[y]:
            parts[y].insert(0, apply("matmul_t", *terms[y]))
        g = grads[y] = reduce(operator.add, parts[y]) if parts[y] else apply("zeros", y)
        if (rule := y.op.definition.vjp) is None:
            raise NotImplementedError(f"the op {y.op.kind!r} has no derivative rule")
        for arg, part in zip(y.args, [*rule(y.op, g, y, *y.args)], strict=True) if parts[y] else ():
            if part.op.kind == "matmul_t" and part is not g:
                terms[arg] += part.args
            else:
                parts[arg].append(part if part.shape == arg.shape else apply("sum_rows", part))
    wanted = [grads[value] for value, need in zip(values, needs, strict=False) if need]
    return _graph(wanted, [*values, *seeds])[0]
