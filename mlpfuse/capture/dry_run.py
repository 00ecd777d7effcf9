"""Tries a trace on fake tensors, to learn how its chains and blocks will be called."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn.functional import batch_norm, linear

from mlpfuse import private
from mlpfuse.capture.codegen import Route
from mlpfuse.match import ops
from mlpfuse.match.match import Match
from mlpfuse.options import Options
from mlpfuse.runtime import compiling, describe
from mlpfuse.runtime.ahead import Forecast
from mlpfuse.runtime.arrange import Unsupported
from mlpfuse.runtime.describe import PLAIN_TYPES, Site, is_training
from mlpfuse.runtime.route import Routes
from mlpfuse.runtime.runners import Request

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
_FACTORIES = ("zeros", "ones", "full", "empty", "eye", "arange", "linspace", "rand", "randn", "tensor")


class _Unknown(Exception):
    """The rest of the run cannot be told."""


class _DryRun:
    """It holds none of the call's tensors, and so may outlast the trace."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = list(graph.nodes)
        self._given = {node: _blank(node.meta["known"].value) for node in self._nodes if "known" in node.meta}

    def calls(self, matches: Sequence[Match]) -> Iterator[tuple[Match, list[Tensor]]]:
        """Each with its tensors, and before those inside it."""
        from torch._subclasses import FakeTensorMode

        if private.interception() or private.hooks_on_saved_tensors():
            raise _Unknown
        mode, values = FakeTensorMode(allow_fallback_kernels=False), dict[Node, Any]()
        waiting = sorted(matches, key=lambda match: -len(match.nodes))
        for node in self._nodes:
            for match in [match for match in waiting if node in match.nodes]:
                waiting.remove(match)
                given = [*((node, False) for node in match.inputs), *match.params]
                if not all(isinstance(values.get(node), Tensor) for node, _ in given):
                    raise _Unknown
                yield match, [values[node].mT if transposed else values[node] for node, transposed in given]
            if not waiting:
                return
            if not self._is_harmless(node):
                raise _Unknown
            try:
                with mode:
                    values[node] = self._given[node]() if node in self._given else _evaluate(node, values)
            except Exception as error:  # An op that needs values, or an error that the real run will report.
                raise _Unknown from error

    def _is_harmless(self, node: Node) -> bool:
        if node.target is ops.invoke:  # It would call a blank, and never the model's own code.
            return node.args[0] in self._given
        # Any other op that takes no tensor may be one that changes a setting.
        takes = node.all_input_nodes or node in self._given or ops.op_name(node) in _FACTORIES
        return bool(takes) and node.target is not ops.renormed  # That changes the model.


def fuses(graph: Graph, routes: Sequence[Route]) -> bool | None:
    """Whether any dispatcher takes its call under ``torch.compile``. None where that cannot be told.

    If none does, Dynamo is given the original, since it would test a variant's guards at every call.
    """
    sites = {route.match: route.dispatcher for route in routes}
    with contextlib.suppress(_Unknown):
        for match, tensors in _DryRun(graph).calls([*sites]):
            if not isinstance(site := sites[match], Site):
                return None
            site.last, key = compiling.choose(site, tensors, training=is_training(tensors))
            if key:
                return True
        return False
    return None


def forecast(graph: Graph, matches: Sequence[Match], options: Options) -> Forecast:
    """The kernels that this call will likely ask for, as far as that can be told."""
    run = _DryRun(graph)

    def requests() -> Iterator[Request]:
        taken = set[Node]()
        with contextlib.suppress(Exception):  # It is only a guess, and the real call raises what is due.
            for match, tensors in run.calls(matches):
                if taken.isdisjoint(match.nodes) and (found := _requests(match, tensors, options)):
                    taken.update(match.nodes)
                    yield from found

    return requests


def _requests(match: Match, tensors: Sequence[Tensor], options: Options) -> list[Request]:
    try:
        site = Site(match.graph, options, match.ranks)
        job, rows = describe.call_of(site, tensors, training=is_training(tensors))
        layout = describe.layout_of(job.workload, tensors, "dense")
    except Unsupported:
        return []
    return Routes(job, layout, tensors[0].device, options).forecast(rows)


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = getattr(type(args[0]), str(node.target)) if node.op == "call_method" else node.target
    return function(*args, **kwargs)


def _blank(value: Any) -> Callable[[], Any]:
    """What makes its like, with plain numbers for Dynamo's symbols, on which no guard may arise here."""
    if type(value) in (bool, int, float):
        return lambda: value
    if type(value) is torch.nn.Embedding:
        weight = _blank(dict(value.named_parameters()).get("weight"))
        return lambda: lambda ids: weight().index_select(0, ids.flatten()).unflatten(0, ids.shape)
    if type(value) is torch.nn.MultiheadAttention:  # Its result is like that of its last layer on the query.
        weight = _blank(dict(value.named_parameters()).get("out_proj.weight"))
        return lambda: lambda query, *_, **__: (linear(query, weight()), None)
    if type(value) in _BATCH_NORMS:
        own = {name: _blank(param) for name, param in value.named_parameters()}
        return lambda: lambda x: batch_norm(x, None, None, training=True, **{at: own[at]() for at in own})
    if not (private.is_plain_fake(value) or (type(value) in PLAIN_TYPES and _is_strided(value))):
        return _unknown
    sizes: Any = ([*map(private.size_hint, one)] for one in (value.shape, value.stride()))
    return functools.partial(
        torch.empty_strided, *sizes, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad
    )


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _unknown() -> None:
    raise _Unknown
