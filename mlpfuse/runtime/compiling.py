"""The choice made once for a compiled graph: a registered op, or the original ops for Inductor."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mlpfuse import private
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.workload import Layout
from mlpfuse.runtime import describe, ops, statistics
from mlpfuse.runtime.arrange import Unsupported
from mlpfuse.runtime.describe import Site
from mlpfuse.runtime.route import Routes, is_capturing

#: On fewer rows, a layer that is in no chain is not even shown to the planner.
LONE_ROWS = 1024

_handover = threading.local()


def choose(site: Site, tensors: Sequence[Tensor], *, training: bool) -> tuple[Decision | None, str]:
    """For a compiler's fake tensors. The key is that of ``mlpfuse::route``, or empty for Inductor."""
    try:
        if not all(map(private.is_plain_fake, tensors)):
            raise Unsupported("a tensor is a subclass, sparse or nested")
        if reason := private.transformation():
            raise Unsupported(reason)
        sizes = (private.size_hint(size) for tensor in tensors for size in tensor.shape)
        if (site.graph.is_indexed or site.graph.mixes_rows) and None in sizes:
            raise Unsupported("the number of indices, nodes or normalised rows depends on the data")
        if site.graph.mixes_rows and (reason := statistics.refusal(site.graph, tensors)):
            raise Unsupported(reason)
        job, rows = describe.call_of(site, tensors, training=training)
        if len(site.graph.layers) == 1 and (rows < LONE_ROWS or job.workload.baseline != "fp32"):
            return None, ""
    except Unsupported as reason:
        return Decision((), str(reason)), ""
    x, graph = tensors[0], job.workload.graph
    needs = tuple(tensor.requires_grad for tensor in tensors[: len(graph.trainable)])
    layout = Layout(needs_grad=needs if training else None)
    routes = Routes(job, layout, x.device, site.options)
    route = routes.find(rows, may_prepare=not is_capturing(x.device), compiled=True)
    moved = graph.input_count * (graph.channels_first != site.graph.channels_first)
    return route.decision, ops.register(route, moved) if route.run else ""


def traced(site: Site, tensors: tuple[Tensor, ...]) -> Sequence[Tensor] | None:
    """Dynamo traces this. The choice is a constant of its graph, so what is declined compiles as it stood."""
    from torch._dynamo.comptime import comptime

    if not is_dynamo_compiling():
        return None
    comptime(_choose_now)
    key = _chosen(site.ranks)  # Any use keeps Dynamo from dropping that local.
    return torch.ops.mlpfuse.route(list(tensors), key) if key else None


def _choose_now(context: Any) -> None:
    """Runs for real while Dynamo traces."""
    site, tensors = (private.compile_time_value(context, name) for name in ("site", "tensors"))
    training = describe.is_training([tensor for tensor in tensors if isinstance(tensor, Tensor)])
    site.last, _handover.key = choose(site, tensors, training=training)


@private.constant_for_dynamo
def _chosen(_: object) -> str:
    return _handover.key
