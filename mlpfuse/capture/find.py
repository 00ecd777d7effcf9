"""Lists a model's chains: those that a call would meet, and those that calls have met."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from mlpfuse.capture import coverage, install
from mlpfuse.capture.observe import Observer
from mlpfuse.capture.obstacles import blame
from mlpfuse.capture.rehearsal import Call, Request, rehearse
from mlpfuse.capture.state import is_skipped
from mlpfuse.capture.tracer.builder import join
from mlpfuse.capture.variant import Found, Policy, dispatcher_of
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Graph
from mlpfuse.match.match import Match
from mlpfuse.options import Options
from mlpfuse.private import interception, transforms_active
from mlpfuse.report import ChainReport, Report
from mlpfuse.runtime import dispatcher as routing

_NEVER_ASKED = "under autocast, its last bias or in-place op gives a dtype that the kernels would not"


class _Probe:
    """Takes a dispatcher's place: it asks what the dispatcher would do, and has the original ops run."""

    def __init__(self, dispatcher: routing.Dispatcher, policy: _Rehearsal) -> None:
        self.dispatcher, self.policy = dispatcher, policy
        self.calls: Counter[str] = Counter()
        self.last: Decision | None = None
        self.graph: Graph = dispatcher.graph

    def __call__(self, *tensors: Tensor, norms: object = ()) -> None:
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return
        self.graph = self.dispatcher.sized(tensors)  # Only a call tells the widths of the inputs.
        if transforms_active():
            self.last = Decision((), interception() or "")
        elif self.policy.predicts:
            self.last = self.dispatcher.predict(tensors, self.policy.gpu)


@dataclass(frozen=True)
class _Rehearsal(Policy):
    rehearses = True
    gpu: str | None = None
    predicts: bool = True

    def reason_to_leave(self, graph: Graph, device: str) -> None:
        return None  # The dispatcher's own reason is the fuller one.

    def is_hopeless(self, module: nn.Module) -> bool:
        return False

    def dispatcher(self, match: Match) -> _Probe:
        return _Probe(dispatcher_of(match, self.options), self)


def prediction(request: Request, options: Options, gpu: str | None, title: str) -> Report:
    def report(replica: nn.Module, call: Call) -> Report:
        call()
        traced, observer, flops = entries(replica, counted=False), Observer(replica), None
        for _, state in install.states(replica):
            state.close()  # The observer is to see the user's own code.
        with contextlib.suppress(Exception):  # A model that keeps state may not take a second call.
            observer.watch(call)
            flops = observer.flops()
        chains = _in_order(replica, [*traced, *_untraced(replica, observer, options, traced)])
        return coverage.report(replica, chains, title, flops, options.skip)

    return rehearse(request, _Rehearsal(options, gpu), report)


def workloads(model: nn.Module, args: object) -> list[Graph]:
    """The distinct chains and blocks that this call runs."""

    def chains(replica: nn.Module, call: Call) -> list[Graph]:
        call()
        probes = (
            found.dispatcher
            for _, state in install.states(replica)
            for variant in state.built
            for found in variant.found
            if found.dispatcher and len(found.names) > 1
        )
        return list(dict.fromkeys(probe.graph for probe in probes))

    return rehearse(Request(model, args), _Rehearsal(Options(), predicts=False), chains)


def entries(model: nn.Module, *, counted: bool = True) -> list[ChainReport]:
    """One for each run of layers. Where variants disagree, the one that ran last speaks."""
    met = [(owner, one) for owner, state in install.states(model) for one in state.built if one.tally.moment]
    findings = [
        (owner, variant.tally, found) for owner, variant in met for found in variant.found if found.shows
    ]
    latest: dict[Hashable, ChainReport] = {}
    speakers: dict[Hashable, object] = {}
    counters: dict[Hashable, dict[int, Counter[str]]] = defaultdict(dict)
    for owner, tally, found in sorted(findings, key=lambda finding: finding[1].moment):
        entry = _entry(owner, found)
        key: Hashable = entry.layers, entry.extras
        # A block inside another may go by the same names.
        if speakers.get(key) is not tally or (latest[key].backend == "torch" and entry.backend != "torch"):
            latest.pop(key, None)  # Entries of one module are listed in the order that they last ran.
            latest[key], speakers[key] = entry, tally
        calls = found.dispatcher.calls if found.dispatcher else Counter(torch=tally.calls * tally.counts)
        counters[key][id(found.dispatcher or found)] = calls  # Variants share their dispatchers.
    if counted:
        for key, parts in counters.items():
            latest[key] = replace(latest[key], calls=dict(sum(parts.values(), Counter())))
    return _in_order(model, _without_overlaps(list(latest.values())))


def _without_overlaps(entries: list[ChainReport]) -> list[ChainReport]:
    """A block that runs fused speaks for what is inside it. Otherwise chains and fused blocks do."""

    hidden = set()
    for block in (entry for entry in entries if entry.extras):
        within = (one for one in entries if one is not block and set(one.layers) <= set(block.layers))
        inside = [one for one in within if set(one.extras) <= set(block.extras)]
        if not block.is_fused and any(one.is_fused or not one.extras for one in inside):
            hidden.add(id(block))
        else:
            hidden |= {id(one) for one in inside if not (one.calls and one.is_fused)}
    return [entry for entry in entries if id(entry) not in hidden]


def _entry(owner: str, finding: Found) -> ChainReport:
    layers = tuple(join(owner, name) for name in finding.names)
    if finding.reason is not None:
        reason = finding.reason(partial(join, owner))
        return ChainReport(layers, finding.widths, "torch", reason, 1.0, extras=finding.extras)
    decision = (finding.dispatcher and finding.dispatcher.last) or Decision((), _NEVER_ASKED)
    config = "+".join(span.config for span in decision.spans if span.backend != "torch")
    left = (span for span in decision.spans if span.backend == "torch")
    return ChainReport(
        layers,
        finding.widths,
        decision.backend,
        decision.reason,
        decision.speedup,
        config,
        extras=finding.extras,
        unfused=tuple(name for span in left for name in layers[span.start : span.stop]),
    )


def _in_order(model: nn.Module, chains: list[ChainReport]) -> list[ChainReport]:
    order = {name: index for index, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}

    def place(entry: ChainReport) -> int:
        name = entry.layers[0]
        while name not in order:
            name = name.rpartition(".")[0]
        return order[name]

    return sorted(chains, key=place)


def _untraced(
    model: nn.Module, observer: Observer, options: Options, traced: list[ChainReport]
) -> list[ChainReport]:
    """The chains that lie beyond the point at which a method's trace ended."""
    owners = {id(state): name for name, state in install.states(model)}
    listed = {pair for entry in traced for pair in pairwise(entry.layers)}
    found = {}
    for match, module, method in observer.chains(lambda name: is_skipped(name, options.skip)):
        state = install.state_of(module)
        if not state or listed.issuperset(pairwise(match.names)):
            continue
        opaque = (why.partition(" ")[::2] for variant in state.built for why in variant.opaque)
        culprits = [one for one in opaque if one[0] in match.denses[0].nodes[0].meta["functions"]]
        for name, failure in ([(method, state.failures[method])] if method in state.failures else culprits)[
            :1
        ]:
            reason = blame(name, failure)(partial(join, owners[id(state)]))
            found[match.names] = ChainReport(match.names, match.graph.widths, "torch", reason, 1.0)
    return list(found.values())
