"""BatchNorm in training as Dynamo records it: a function, after an op that counts the batch."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.functional import batch_norm

from mlpfuse import private
from mlpfuse.match import ops
from mlpfuse.match.dense import example
from mlpfuse.runtime.statistics import update


@contextlib.contextmanager
def as_training_norms(graph: Graph) -> Iterator[None]:
    """Meanwhile, those that a block may hold are spelled as by our tracer, with a momentum for the module."""
    norms = {node: node.args for node in graph.nodes if _is_training_norm(node)}
    counts = [node for node in graph.nodes if norms and _is_count(node)]
    movable = _used_only_by(graph, norms) | _used_only_by(graph, counts)
    norms = {node: args for node, args in norms.items() if movable.issuperset(args[1:3])}
    for node, (x, mean, var, weight, bias, _, momentum, eps) in norms.items():
        node.target, node.meta["op"] = ops.training_norm, "training_norm"
        node.args = x, momentum, mean, var, weight, bias, eps
    for node in counts:
        if node.args[0] in movable:  # Between two layers, it would end their block.
            graph.output_node().prepend(node)
    yield
    for node in graph.find_nodes(op="call_function", target=ops.training_norm):
        x, momentum, *tensors, eps = node.args
        node.target, node.meta["op"], node.args = batch_norm, "batch_norm", (x, *tensors, True, momentum, eps)


def add_updates(nodes: Sequence[Node], route: Node, outputs: int) -> None:
    """For the norms among these nodes. Each one's mean and variance follow the route's outputs."""
    tracer = GraphAppendingTracer(route.graph)
    for index, norm in enumerate(node for node in nodes if node.target is ops.training_norm):
        momentum, *statistics = (
            Proxy(one, tracer) if isinstance(one, Node) else one for one in norm.args[1:4]
        )
        for at, running in enumerate(statistics, outputs + 2 * index):
            update(running, Proxy(route, tracer)[at], momentum)  # type: ignore[index]


def _is_training_norm(node: Node) -> bool:
    spelled = node.target is batch_norm and ops.op_name(node) and len(node.args) == 8 and not node.kwargs
    return bool(spelled) and node.args[5] is True


def _is_count(node: Node) -> bool:
    adds = node.target == "add_" and ops.op_name(node) and node.args[1:] == (1,) and not node.kwargs
    return bool(adds) and not node.users and example(node).dtype is torch.int64


def _used_only_by(graph: Graph, users: Collection[Node]) -> set[Node]:
    """The graph's inputs that no other op reads by any name, and whose update may therefore wait."""
    inputs = [
        node for node in graph.find_nodes(op="placeholder") if users and private.is_plain_fake(example(node))
    ]
    names, users = Counter(example(node).untyped_storage() for node in inputs), {*users}
    return {
        node
        for node in inputs
        if names[example(node).untyped_storage()] == 1
        and all(user in users and user.args.count(node) == 1 for user in node.users)
    }
