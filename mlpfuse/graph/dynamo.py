"""The backend behind ``torch.compile(model, backend="mlpfuse")``. Importing this module registers it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from mlpfuse.api import check_available, check_options
from mlpfuse.graph import formula, private
from mlpfuse.graph.dense import example
from mlpfuse.graph.match import Match, find_chains
from mlpfuse.graph.rewrite import isolate
from mlpfuse.graph.state import disabled
from mlpfuse.options import Options
from mlpfuse.runtime.router import Router, never_gains

_OWN_OPTIONS = ("precision", "backends", "force", "profile", "measure")


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Fuse the chains that gain, then compile with Inductor, which gets the options that are not ours."""
    rest = dict(options or {})
    own = {name: rest.pop(name) for name in _OWN_OPTIONS if name in rest}
    checked = check_options(**own)
    if not disabled():
        check_available(checked, named=own.get("backends") is not None)
        fuse(module, checked)
    return private.inductor(module, inputs, mode, rest)


def fuse(root: GraphModule, options: Options) -> None:
    for module in root.modules():  # A checkpointed region is a graph of its own.
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.meta["owned"] = isinstance(example(node), nn.Parameter)
                node.meta["pure"] = isinstance(example(node), (torch.SymInt, torch.SymFloat, torch.Size))
            for match in find_chains(module.graph):
                _replace(module, match, options)
            module.recompile()


def _replace(module: GraphModule, match: Match, options: Options) -> None:
    x, result = example(match.x), example(match.nodes[-1])
    values = [example(node) for node, _ in match.params]
    if never_gains(match.chain, options) or not all(map(private.is_plain_fake, (x, result, *values))):
        return
    product = example(match.stages[-1].dense.nodes[0])
    widens = result.dtype != product.dtype
    if widens and not (match.widens and match.suits_autocast):
        return
    router = Router(match.chain, options, widens=widens)
    params = [value.t() if flip else value for value, (_, flip) in zip(values, match.params, strict=True)]
    # The region's own autocast, if any, shows in the dtypes.
    casts = product.dtype != params[0].dtype or x.dtype != params[0].dtype
    with torch.autocast(x.device.type, product.dtype if casts else None, enabled=casts):
        decision = router.predict(x, params, training=result.requires_grad)
    if not decision.spans and not decision.provisional:
        return
    for node in match.nodes:
        for number in formula.symbolic_floats(node):
            float(number)  # Makes Dynamo guard on the value that the kernel is built for.
    graph, block = module.graph, isolate(module.graph, match)
    with graph.inserting_before(block.nodes[0]):
        flat = [graph.call_method("t", (node,)) if flip else node for node, flip in match.params]
        # Tracing the router itself puts its registered op into the graph.
        tracer = torch.fx.proxy.GraphAppendingTracer(graph)
        proxies: Any = [torch.fx.Proxy(node, tracer) for node in (match.x, *flat)]
        fused: Any = router.traced(*proxies)
        out = fused.node
        if block.shape is not None:
            out = graph.call_method("view", (out, graph.call_method("size", (block.shape,))))
    out.meta["example_value"] = result
    block.nodes[-1].replace_all_uses_with(out)
    for node in reversed(block.nodes):
        graph.erase_node(node)


if "mlpfuse" not in torch.compiler.list_backends(exclude_tags=()):  # The package is not installed.
    private.register_backend("mlpfuse", backend)
