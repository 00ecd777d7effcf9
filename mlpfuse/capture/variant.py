"""From one call of a method to the function that serves all calls like it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from mlpfuse.capture import codegen, dry_run, private
from mlpfuse.capture.codegen import Dispatch
from mlpfuse.capture.guards import Guard
from mlpfuse.capture.obstacles import Namer, blame, find_broken, outside, sentence
from mlpfuse.capture.tracer.builder import History
from mlpfuse.capture.tracer.metadata import Known
from mlpfuse.capture.tracer.trace import Call, Trace, trace
from mlpfuse.cost.search_space import may_gain_alone
from mlpfuse.ir.chain import Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.match import dense
from mlpfuse.match.blocks.match import find_blocks, may_join
from mlpfuse.match.chains import find_chains, find_lone_layers
from mlpfuse.match.match import Match
from mlpfuse.match.rewrite import gather, isolate
from mlpfuse.match.siblings import find_siblings
from mlpfuse.options import Options
from mlpfuse.runtime import ahead
from mlpfuse.runtime import dispatcher as routing
from mlpfuse.runtime.siblings import Siblings
from mlpfuse.runtime.tracking import Tracking

# The original is right whatever has changed, so its guards serve only to notice a new chance to fuse.
# Each takes about 20 ns.
_GUARDS_WITH_OBSTACLE = 200
_GUARDS_OF_SMALL_METHOD = 40
_GUARDS_WITHOUT = 12

_TOO_WIDE = "too wide: no two neighbouring layers fit one kernel, so fusing cannot gain"


@dataclass(frozen=True)
class Policy:
    """Which chains get a dispatcher, and what kind."""

    options: Options
    rehearses: ClassVar[bool] = False  # Whether the call is made only to be reported on.

    def reason_to_leave(self, graph: Graph, device: str) -> str | None:
        """Why no call with the weights on this kind of device could be fused."""
        if graph.chain and routing.never_gains(graph, self.options):
            return _TOO_WIDE
        if device != "cuda" and not self.options.force:
            return f"the weights are on {device}; fused kernels need a CUDA device"
        return None

    def is_hopeless(self, module: nn.Module) -> bool:
        """Whether the module's matrices are so wide that no call is worth a look."""
        tensors = [*module.parameters(), *module.buffers()]
        if self.options.force or any(map(nn.parameter.is_lazy, tensors)):
            return False
        matrices = [tensor for tensor in tensors if dense.is_matrix(tensor.shape)]
        alone = any(one.dtype is torch.float32 and may_gain_alone(Layer(*one.shape[:2])) for one in matrices)
        return len(matrices) > 1 and not alone and sum(may_join(*one.shape[:2]) for one in matrices) < 2

    def dispatcher(self, match: Match) -> Dispatch:
        return dispatcher_of(match, self.options)


def dispatcher_of(match: Match, options: Options) -> routing.Dispatcher:
    kind = Siblings if match.apart else Tracking if match.graph.mixes_rows else routing.Dispatcher
    return kind(match.graph, options, match.ranks)


class Found(NamedTuple):
    """A chain with its dispatcher, or layers left alone with the reason. Names start at the module."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    dispatcher: Dispatch | None
    reason: Callable[[Namer], str] | None
    extras: tuple[str, ...] = ()  # What makes it a block.

    @property
    def shows(self) -> bool:
        """Reports leave out a lone layer until one of its calls could have gained."""
        return len(self.names) > 1 or bool(self.dispatcher and self.dispatcher.last)


class Variant(NamedTuple):
    run: codegen.Run
    tally: codegen.Tally
    found: list[Found]
    dispatchers: dict[Hashable, Dispatch]
    rewrites: bool = True
    failure: str | None = None
    opaque: tuple[str, ...] = ()  # Why functions that it calls were not traced. Each starts with the name.

    @classmethod
    def unchanged(cls, guards: list[Guard], found: list[Found], failure: str | None) -> Variant:
        """One that has the original run."""
        tally = codegen.Tally()
        return cls(codegen.unchanged(guards, tally, reported=bool(found)), tally, found, {}, False, failure)

    def copied(self, own: dict[Hashable, Dispatch]) -> Variant:
        """The same code for a deep copy of the module, which counts its calls on its ``own`` dispatchers."""
        for key in self.dispatchers.keys() - own.keys():
            own[key] = copy.copy(self.dispatchers[key])
            own[key].calls, own[key].last = Counter(), None
        new = {id(dispatcher): own[key] for key, dispatcher in self.dispatchers.items()}
        tally = codegen.Tally()
        found = [each._replace(dispatcher=new.get(id(each.dispatcher))) for each in self.found]
        run = codegen.with_constants(self.run, {**new, id(self.tally): tally})
        return self._replace(run=run, tally=tally, found=found, dispatchers={})


def build_variant(
    call: Call,
    policy: Policy,
    *,
    skipped: Callable[[str], bool],
    history: History,
    dispatchers: dict[Hashable, Dispatch],
    portable: bool,
) -> Variant:
    """``dispatchers`` is shared by a module's variants. ``portable`` asks for code that Dynamo can follow."""
    with trace(
        call, skipped=skipped, history=history, force=policy.options.force, portable=portable
    ) as traced:
        whys = (node.meta.get("why") for node in traced.graph.nodes if "module" not in node.meta)
        opaque = tuple(filter(None, whys))
        return _variant(call, traced, policy, skipped, dispatchers, portable)._replace(opaque=opaque)


def _variant(
    call: Call,
    traced: Trace,
    policy: Policy,
    skipped: Callable[[str], bool],
    dispatchers: dict[Hashable, Dispatch],
    portable: bool,
) -> Variant:
    chains = find_chains(traced.graph, skipped)
    broken = find_broken(traced.graph, chains, skipped)
    chains = [isolate(traced.graph, chain) for chain in chains]
    blocks = find_blocks(traced.graph, chains, policy.options, skipped)
    broken = outside(broken, blocks)
    families = [gather(one) for block in blocks for one in block.family()]
    siblings = [] if portable else [*find_siblings(traced.graph, [*chains, *families], policy.options)]
    # Siblings come before the blocks, since of those that start at one node the first is the outermost.
    matches = [*chains, *map(gather, siblings), *families]
    reasons = {match: policy.reason_to_leave(match.graph, _device(match)) for match in matches}
    own = [match for match in matches if _is_own(match, traced)]
    lone = [] if traced.failure else find_lone_layers(traced.graph, matches, skipped)
    lone = [match for match in lone if not policy.reason_to_leave(match.graph, _device(match))]
    coming = [match for match in (*matches, *lone) if not reasons.get(match)]
    if len({match.graph for match in coming}) > 1 and not (portable or policy.rehearses):
        ahead.expect(dry_run.forecast(traced.graph, coming, policy.options))
    hopeful = not tf32_enabled() and any(_is_own(match, traced) for match in lone)
    only_lone = all(reasons[match] for match in own)
    if traced.failure or (only_lone and (not hopeful or private.any_autocast())):
        broken = [each for each in broken if _spans_calls(each.nodes)]
        found = [Found(each.names, each.widths, None, each.reason) for each in broken]
        for match in own:
            why = reasons[match]
            reason = sentence(None, why) if why else blame(call.method, traced.failure or "")
            found.append(_found(match, None, reason))
        guards = [] if policy.options.force else _still_off_the_gpu(call.module, traced)
        guards = guards or _loose_guards(traced, own, reasons, obstructed=bool(broken))
        guards += [traced.guards.require("{0}()", private.any_autocast)] if hopeful else []
        return Variant.unchanged(guards, found, traced.failure)

    found = [Found(each.names, each.widths, None, each.reason) for each in broken]
    routes, tally = [], codegen.Tally()
    for match in (*matches, *lone):
        shapes = _shape_guards(match, traced)
        if why := reasons.get(match):
            _device_guard(match, traced)
            found.append(_found(match, None, sentence(None, why)))
            continue
        key = (match.names, match.graph, match.ranks)
        dispatcher = dispatchers[key] = dispatchers.get(key) or policy.dispatcher(match)
        routes.append(codegen.Route(match, dispatcher, shapes if match.graph.chain else []))
        found.append(_found(match, dispatcher, None))
    fuses = dry_run.fuses(traced.graph, routes) if portable else True
    if fuses is False or (fuses is None and only_lone):
        return Variant.unchanged([], found, None)
    guards = list(traced.guards.all.values())
    run = codegen.rewritten(guards, traced.graph, routes, tally, portable=portable)
    return Variant(run, tally, found, dict(dispatchers))


def _found(match: Match, dispatcher: Dispatch | None, reason: Callable[[Namer], str] | None) -> Found:
    return Found(match.names, match.graph.widths, dispatcher, reason, match.graph.extras)


def _is_own(match: Match, traced: Trace) -> bool:
    if traced.failure:  # A callee will then take the layers, if without their last activation.
        return _spans_calls([layer.nodes[0] for layer in match.denses])
    return traced.detour or _spans_calls([*match.nodes, *(nodes[-1] for nodes in match.borrowed)])


def _spans_calls(nodes: Sequence[Node]) -> bool:
    """False where one call of another optimized method holds them all, and so will find them itself."""
    callees = {node.meta["callee"] for node in nodes}
    return len(callees) > 1 or None in callees


def _still_off_the_gpu(module: nn.Module, traced: Trace) -> list[Guard]:
    """Where no weight is on a GPU, one guard on one of them is enough."""
    named = [(name, param) for name, param in module.named_parameters() if not nn.parameter.is_lazy(param)]
    if not named or any(param.is_cuda for _, param in named):
        return []
    guards, (*path, leaf) = traced.guards, named[0][0].split(".")
    source = guards.source("self")
    for registry, key in (*(("_modules", child) for child in path), ("_parameters", leaf)):
        source = guards.item(guards.attribute(source, registry), key)
    return [guards.require("not {0}.is_cuda", source)]


def _loose_guards(
    traced: Trace, own: list[Match], reasons: dict[Match, str | None], *, obstructed: bool
) -> list[Guard]:
    if own and not any(reasons[match] in (None, _TOO_WIDE) for match in own):
        return [_device_guard(own[0], traced)]
    steady = [guard for guard in traced.guards.all.values() if guard.eager and guard.loose]
    hopeful = obstructed or traced.raised or any(reasons[match] is None for match in own)
    small = len(steady) <= _GUARDS_OF_SMALL_METHOD
    chosen = steady[: _GUARDS_WITH_OBSTACLE if hopeful or small else _GUARDS_WITHOUT]
    chosen += traced.guards.dead_ends[:4]
    if traced.failure:
        chosen += steady[-2:]  # What ended the trace is likely to be among the last things that it read.
    if own:
        chosen += _shape_guards(own[0], traced)[:1]
    return list(dict.fromkeys(chosen))


def _first_weight(match: Match) -> Known:
    return dense.origins(match.denses[0].weight)[0].meta["known"]


def _device(match: Match) -> str:
    return _first_weight(match).value.device.type


def _device_guard(match: Match, traced: Trace) -> Guard:
    source, weight = _first_weight(match)
    return traced.guards.require("{0}.is_cuda is {1}", source, weight.is_cuda)


def _shape_guards(match: Match, traced: Trace) -> list[Guard]:
    weights = [origin for layer in match.denses for origin in dense.origins(layer.weight)]
    known = [weight.meta["known"] for weight in weights]
    return [traced.guards.require("{0}.shape == {1}", source, tuple(value.shape)) for source, value in known]
