"""Tries a trace on fake tensors, so that ``torch.compile`` gets the original where nothing is fused.

A variant's guards become Dynamo's, which tests them at every call of the compiled graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mlpfuse import private
from mlpfuse.capture.codegen import Route
from mlpfuse.match import ops
from mlpfuse.runtime import compiling
from mlpfuse.runtime.describe import PLAIN_TYPES, Site, is_training

#: These run code that may change the model.
_OPAQUE = (ops.invoke, ops.frozen_norm, ops.renormed)


def fuses(graph: Graph, routes: Sequence[Route]) -> bool | None:
    """Whether any dispatcher takes its call. None where that cannot be told."""
    from torch._subclasses import FakeTensorMode

    if private.interception() or private.hooks_on_saved_tensors():
        return None
    mode, values = FakeTensorMode(), dict[Node, Any]()
    waiting = sorted(routes, key=lambda route: -len(route.match.nodes))  # Each before those inside it.
    for node in graph.nodes:
        for route in [route for route in waiting if node in route.match.nodes]:
            waiting.remove(route)
            if (answer := _ask(route, values)) is not False:
                return answer
        if not waiting:
            break
        if node.target in _OPAQUE:
            return None
        try:
            with mode:
                values[node] = _evaluate(node, values)
        except Exception:  # An op that needs values, or an error that Dynamo will report.
            return None
    return False


def _ask(route: Route, values: dict[Node, Any]) -> bool | None:
    site, given = route.dispatcher, [*((node, False) for node in route.match.inputs), *route.match.params]
    if not isinstance(site, Site) or not all(isinstance(values.get(node), Tensor) for node, _ in given):
        return None
    tensors = [values[node].mT if transposed else values[node] for node, transposed in given]
    site.last, key = compiling.choose(site, tensors, training=is_training(tensors))
    return bool(key)


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    if "known" in node.meta:
        return _blank(node.meta["known"].value)
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = getattr(type(args[0]), str(node.target)) if node.op == "call_method" else node.target
    return function(*args, **kwargs)


def _blank(value: Any) -> Any:
    """With plain numbers for Dynamo's symbols, on which no guard may arise here."""
    if type(value) in (bool, int, float):
        return value
    if type(value) not in PLAIN_TYPES and not private.is_plain_fake(value):
        raise TypeError(type(value))
    sizes: Any = ([*map(private.size_hint, one)] for one in (value.shape, value.stride()))
    return torch.empty_strided(
        *sizes, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad
    )
