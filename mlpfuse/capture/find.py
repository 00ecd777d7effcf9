"""Lists a model's chains: those that a call would meet, and those that calls have met."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mlpfuse.capture import install
from mlpfuse.capture.copying import copy_call
from mlpfuse.capture.observe import Observer
from mlpfuse.capture.obstacles import blame
from mlpfuse.capture.state import is_skipped
from mlpfuse.capture.tracer.builder import join
from mlpfuse.capture.variant import Found, Policy
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Graph
from mlpfuse.match.match import Match
from mlpfuse.options import Options
from mlpfuse.private import interception, transforms_active
from mlpfuse.report import ChainReport
from mlpfuse.runtime import dispatcher as routing

Result = TypeVar("Result")
_Call = Callable[[], object]  # Calls the copy of a model with the copies of its arguments.

#: Beyond these sizes the model is first tried on tensors without storage, which takes a second to set up.
_LARGE_INPUT, _LARGE_MODEL = 2**16, 2**24

_NEVER_ASKED = "under autocast, its last bias or in-place op gives a dtype that the kernels would not"


class _Probe:
    """Takes a dispatcher's place: it asks what the dispatcher would do, and has the original ops run."""

    def __init__(self, dispatcher: routing.Dispatcher, policy: _Rehearsal) -> None:
        self.dispatcher, self.policy = dispatcher, policy
        self.calls: Counter[str] = Counter()
        self.last: Decision | None = None
        self.graph: Graph = dispatcher.graph

    def __call__(self, *tensors: Tensor) -> None:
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
        return _Probe(routing.Dispatcher(match.graph, self.options, match.ranks), self)


def predictions(
    model: nn.Module, args: object, kwargs: Mapping[str, object] | None, options: Options, gpu: str | None
) -> list[ChainReport]:
    def report(replica: nn.Module, call: _Call) -> list[ChainReport]:
        call()
        traced = entries(replica, counted=False)
        return _in_order(replica, [*traced, *_untraced(replica, call, options, traced)])

    return _rehearse(model, args, kwargs, _Rehearsal(options, gpu), report)


def workloads(model: nn.Module, args: object, kwargs: Mapping[str, object] | None = None) -> list[Graph]:
    """The distinct chains and blocks that this call runs."""

    def chains(replica: nn.Module, call: _Call) -> list[Graph]:
        call()
        probes = (
            found.dispatcher
            for _, state in install.states(replica)
            for variant in state.built
            for found in variant.found
            if found.dispatcher and len(found.names) > 1
        )
        return list(dict.fromkeys(probe.graph for probe in probes))

    return _rehearse(model, args, kwargs, _Rehearsal(Options(), predicts=False), chains)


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

    def is_fused(entry: ChainReport) -> bool:
        return bool(entry.calls.keys() - {"torch"} if entry.calls else entry.backend != "torch")

    hidden = set()
    for block in (entry for entry in entries if entry.extras):
        within = (one for one in entries if one is not block and set(one.layers) <= set(block.layers))
        inside = [one for one in within if set(one.extras) <= set(block.extras)]
        if not is_fused(block) and any(is_fused(one) or not one.extras for one in inside):
            hidden.add(id(block))
        else:
            hidden |= {id(one) for one in inside if not (one.calls and is_fused(one))}
    return [entry for entry in entries if id(entry) not in hidden]


def _entry(owner: str, finding: Found) -> ChainReport:
    layers = tuple(join(owner, name) for name in finding.names)
    if finding.reason is not None:
        reason = finding.reason(partial(join, owner))
        return ChainReport(layers, finding.widths, "torch", reason, 1.0, extras=finding.extras)
    decision = (finding.dispatcher and finding.dispatcher.last) or Decision((), _NEVER_ASKED)
    config = "+".join(span.config for span in decision.spans if span.backend != "torch")
    return ChainReport(
        layers,
        finding.widths,
        decision.backend,
        decision.reason,
        decision.speedup,
        config,
        extras=finding.extras,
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
    model: nn.Module, call: _Call, options: Options, traced: list[ChainReport]
) -> list[ChainReport]:
    """The chains that lie beyond the point at which a method's trace ended."""
    owners = {id(state): name for name, state in install.states(model)}
    if not any(state.failures for _, state in install.states(model)):
        return []
    observer = Observer(model)
    with contextlib.suppress(Exception), observer:  # A model that keeps state may not take a second call.
        call()
    listed = {pair for entry in traced for pair in pairwise(entry.layers)}
    found = {}
    for match, module, method in observer.chains(lambda name: is_skipped(name, options.skip)):
        state = install.state_of(module)
        if state and method in state.failures and not listed.issuperset(pairwise(match.names)):
            reason = blame(method, state.failures[method])(partial(join, owners[id(state)]))
            found[match.names] = ChainReport(match.names, match.graph.widths, "torch", reason, 1.0)
    return list(found.values())


def _rehearse(
    model: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None,
    policy: Policy,
    use: Callable[[nn.Module, _Call], Result],
) -> Result:
    """Give ``use`` a copy of the model with probes for dispatchers, and a function that calls it."""

    def run(copy_tensor: Callable[[Tensor], Tensor], context: AbstractContextManager[object]) -> Result:
        replica, (own_args, own_kwargs) = copy_call(model, inputs, copy_tensor)
        with _same_random_state(given + weights), context:
            if any(map(nn.parameter.is_lazy, replica.parameters())):
                replica(*own_args, **own_kwargs)  # Lazy layers learn their widths from it.
            install.install(replica, policy)
            return use(replica, lambda: replica(*own_args, **own_kwargs))

    def share_weights(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else _clone(tensor)

    inputs = (tuple(args) if isinstance(args, (tuple, list)) else (args,), dict(kwargs or {}))
    given = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    weights = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    large_model = sum(weight.numel() for weight in weights) > _LARGE_MODEL
    if large_model or sum(tensor.numel() for tensor in given) > _LARGE_INPUT:
        with contextlib.suppress(Exception):  # Code that looks at values needs real ones.
            return run(*_without_storage())
    return run(share_weights if large_model else _clone, contextlib.nullcontext())


def _without_storage() -> tuple[Callable[[Tensor], Tensor], AbstractContextManager[object]]:
    from torch._subclasses import FakeTensorMode

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    return mode.from_tensor, mode


def _clone(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(clone, tensor.requires_grad)
    # A tensor that is no leaf may be changed in place, and its copy must allow the same.
    clone.requires_grad_(tensor.requires_grad)
    return clone if tensor.is_leaf else clone.clone()


@contextlib.contextmanager
def _same_random_state(tensors: list[Tensor]) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        with torch.random.fork_rng({t.device.index for t in tensors if t.is_cuda}, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
