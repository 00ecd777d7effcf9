"""The backend behind ``torch.compile(model, backend="mlpfuse")``. Importing this module registers it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import getitem

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from mlpfuse.autotune.planner import check_available
from mlpfuse.capture import patches, private
from mlpfuse.capture.state import disabled
from mlpfuse.match import formula
from mlpfuse.match.blocks.match import find_blocks
from mlpfuse.match.chains import find_chains, find_lone_layers
from mlpfuse.match.dense import example, input_of
from mlpfuse.match.match import Match
from mlpfuse.match.rewrite import gather, isolate
from mlpfuse.match.statistics import add_updates, as_training_norms
from mlpfuse.options import Options, check_options
from mlpfuse.runtime.compiling import choose
from mlpfuse.runtime.describe import Site
from mlpfuse.runtime.dispatcher import never_gains

_OWN_OPTIONS = ("precision", "backends", "force", "profile", "measure")


def backend(
    module: GraphModule,
    inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., object]:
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
                patches.hide_if_patched(node)
                node.meta["owned"] = isinstance(example(node), nn.Parameter)
                node.meta["pure"] = isinstance(example(node), (torch.SymInt, torch.SymFloat, torch.Size))
            with as_training_norms(module.graph):
                chains = [isolate(module.graph, match) for match in find_chains(module.graph)]
                for block in find_blocks(module.graph, chains, options):
                    _replace(module.graph, block, options)
            left = set(module.graph.nodes)
            for chain in chains:
                if chain.nodes[0] in left and _may_gain(chain, options):
                    _replace(module.graph, chain, options)
            for layer in find_lone_layers(module.graph, chains):  # Those that no fused block has taken.
                if _may_gain(layer, options):
                    _replace(module.graph, layer, options)
            module.recompile()


def _may_gain(chain: Match, options: Options) -> bool:
    result, last_layer = example(chain.nodes[-1]), example(chain.denses[-1].nodes[0])
    if never_gains(chain.graph, options) or not isinstance(result, torch.Tensor):
        return False
    return result.dtype == last_layer.dtype or (chain.widens and chain.suits_autocast)


def _fused(graph: Graph, match: Match, options: Options) -> Node | None:
    """The node that gives the list of its outputs, where fusing it gains."""
    # An earlier match's results have been replaced since this one was found.
    given = [*((node, False) for node in match.inputs), *match.params]
    given = [(node.meta.get("replaced_by", node), flip) for node, flip in given]
    tensors = [example(node).mT if flip else example(node) for node, flip in given]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return None
    training = any(example(node).requires_grad for node in match.results)
    result = example(match.denses[-1].nodes[0])
    # The region's own autocast, if any, shows in the layers' dtypes. A residual may differ without it.
    operands = (node for layer in match.denses for node in (input_of(layer.nodes[0]), layer.weight))
    casts = any(example(node).dtype != result.dtype for node in operands)
    with torch.autocast(result.device.type, result.dtype if casts else None, enabled=casts):
        _, key = choose(Site(match.graph, options, match.ranks), tensors, training=training)
    if not key:
        return None
    for node in itertools.chain(match.nodes, *match.borrowed):
        for number in formula.symbolic_floats(node):
            float(number)  # Makes Dynamo guard on the value that the kernel is built for.
    flat = [graph.call_method("transpose", (node, -2, -1)) if flip else node for node, flip in given]
    return graph.call_function(torch.ops.mlpfuse.route, (flat, key))


def _replace(graph: Graph, match: Match, options: Options) -> None:
    with graph.inserting_before(gather(match).nodes[-1]):
        if not (fused := _fused(graph, match, options)):
            for inner in match.inner:
                _replace(graph, inner, options)
            return
        add_updates(match.nodes, fused, len(match.graph.outputs))
        for node, index in match.results.items():
            out = graph.call_function(getitem, (fused, index))
            if match.shape is not None:
                out = graph.call_method("view", (out, graph.call_method("size", (match.shape,))))
            out.meta["example_value"], node.meta["replaced_by"] = example(node), out
            node.replace_all_uses_with(out, lambda user: user not in match.nodes)
    for node in reversed(match.nodes):
        graph.erase_node(node)


if "mlpfuse" not in torch.compiler.list_backends(exclude_tags=()):  # The package is not installed.
    private.register_backend("mlpfuse", backend)
