"""The registered ops that carry a chain through ``torch.compile``.

``maybe_chain`` dissolves while a graph is compiled: into ``chain`` where fusing pays, else into torch ops.
``chain`` and ``chain_backward`` stay in the graph, and pick their kernels by the rows of each call.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.autotune.planner import planner_for
from mlpfuse.backends import autograd
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Block
from mlpfuse.ir.reference import DTYPES, run_chain, run_workload
from mlpfuse.ir.workload import AnyWorkload, Layout, Workload
from mlpfuse.options import Options
from mlpfuse.runtime.describe import Unsupported, as_rows, check_device, layout_of, workload_of
from mlpfuse.runtime.route import Route, Routes, Segment, is_capturing

#: Assumed where the row count depends on the data.
UNKNOWN_ROWS = 2**16

#: What ran inside compiled graphs, by backend. Backward passes count as "<backend> backward".
calls: Counter[str] = Counter()

_library = torch.library.Library("mlpfuse", "DEF")
_library.define("maybe_chain(Tensor x, Tensor[] params, str site, bool always) -> Tensor")
_library.define("chain(Tensor x, Tensor[] params, str spec) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.define(
    "chain_backward(Tensor grad, Tensor x, Tensor[] params, str spec, bool[] needs) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)


def site_text(chain: Chain | Block, options: Options, detail: bool | tuple[int, ...]) -> str:
    """The argument of a ``maybe_`` op. It is the same in every process, so compiled graphs can be cached.

    ``detail`` is whether a chain widens its output, or the ranks of input that a block takes.
    """
    return json.dumps([asdict(chain), asdict(replace(options, skip=())), detail])


def spec_text(workload: AnyWorkload, options: Options) -> str:
    """The argument of ``chain`` and ``block``: a site with its number formats settled."""
    return json.dumps([asdict(replace(workload, training=False)), asdict(options)])


def options_from(fields: dict[str, Any]) -> Options:
    return Options(**{**fields, "backends": tuple(fields["backends"]), "skip": ()})


@functools.cache
def _parse_spec(spec: str) -> tuple[Workload, Options]:
    workload, options = json.loads(spec)
    return Workload.from_dict(workload), options_from(options)


@functools.lru_cache(1024)
def _routes(spec: str, layout: Layout, device: torch.device, training: bool) -> Routes:
    workload, options = _parse_spec(spec)
    return Routes(replace(workload, training=training), layout, device, options)


def _route(
    spec: str, x: Tensor, kind: str, params: Sequence[Tensor], needs: tuple[bool, ...] | None
) -> Route:
    """The original layers are out of reach here, so a route that is not fused gets a segment of torch ops."""
    workload, _ = _parse_spec(spec)
    if x.numel():
        with contextlib.suppress(Unsupported):
            route = _routes(spec, layout_of(kind, params, needs), x.device, bool(needs)).at(
                x.numel() // x.shape[-1]
            )
            if route.segments:
                return route
    return Route(Decision((), ""), [Segment(workload, slice(0, len(params)), None)])


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    elsewhere = x.is_cuda and x.get_device() != private.current_device()
    return torch.cuda.device(x.device) if elsewhere else contextlib.nullcontext()


def _maybe_chain(x: Tensor, params: list[Tensor], site: str, always: bool) -> Tensor:
    fields, option_fields, widens = json.loads(site)
    chain, options = Chain.from_dict(fields), options_from(option_fields)
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *params))
    try:
        check_device(x, params, options)
        workload = workload_of(chain, x, params, options, widens=widens, training=training, on_gpu=x.is_cuda)
    except Unsupported:
        return run_chain(chain, x, params)
    if private.transforms_active():
        return run_workload(workload, x, params)
    if not always:
        rows = private.size_hint(math.prod(x.shape[:-1])) or UNKNOWN_ROWS
        may_measure = not is_capturing(x.device)
        if not planner_for(x.device, options).decide(workload, rows, may_measure=may_measure).spans:
            return run_workload(workload, x, params)
    return torch.ops.mlpfuse.chain(x.to(DTYPES[workload.input_dtype]), params, spec_text(workload, options))


def _chain(x: Tensor, params: list[Tensor], spec: str) -> Tensor:
    kind = "dense"
    if not x.is_contiguous() or x.data_ptr() % 16:
        x, kind = as_rows(x)
    with on_device_of(x):
        route = _route(spec, x, kind, params, None)
        calls[route.backend] += 1
        return route.run(x, params).contiguous()


def _chain_backward(
    grad: Tensor, x: Tensor, params: list[Tensor], spec: str, needs: list[bool]
) -> list[Tensor]:
    with on_device_of(x), torch.no_grad():
        route = _route(spec, x, "dense", params, tuple(needs))
        calls[f"{route.backend} backward"] += 1
        return [one.contiguous() for one in route.gradients(grad, x, params, needs) if one is not None]


def _fake_chain(x: Tensor, params: list[Tensor], spec: str) -> Tensor:
    workload, _ = _parse_spec(spec)
    return x.new_empty((*x.shape[:-1], workload.chain.widths[-1]), dtype=DTYPES[workload.output_dtype])


def _fake_backward(
    grad: Tensor, x: Tensor, params: list[Tensor], spec: str, needs: list[bool]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip((x, *params), needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    x, params, ctx.spec = inputs
    ctx.needs = [tensor.requires_grad for tensor in (x, *params)]
    ctx.save_for_backward(x, *params)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, list[Tensor | None], None]:
    x, *params = ctx.saved_tensors
    if torch.is_grad_enabled():
        grads = autograd.gradients_by_torch(_parse_spec(ctx.spec)[0], grad, (x, *params), ctx.needs)
    else:
        found = iter(torch.ops.mlpfuse.chain_backward(grad, x, params, ctx.spec, ctx.needs))
        grads = [next(found) if need else None for need in ctx.needs]
    return grads[0], grads[1:], None


def register(
    name: str,
    *,
    maybe: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    fake: Callable[..., Any],
    fake_backward: Callable[..., Any],
    save: Callable[..., Any],
    differentiate: Callable[..., Any],
) -> None:
    """Implement the ops ``maybe_<name>``, ``<name>`` and ``<name>_backward``, once they are defined."""
    _library.impl(f"maybe_{name}", maybe, "CompositeImplicitAutograd")
    _library.impl(name, forward, "CompositeExplicitAutograd")
    _library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mlpfuse::{name}", fake, lib=_library)
    torch.library.register_fake(f"mlpfuse::{name}_backward", fake_backward, lib=_library)
    torch.library.register_autograd(f"mlpfuse::{name}", differentiate, setup_context=save, lib=_library)


register(
    "chain",
    maybe=_maybe_chain,
    forward=_chain,
    backward=_chain_backward,
    fake=_fake_chain,
    fake_backward=_fake_backward,
    save=_save,
    differentiate=_differentiate,
)
