"""Lists a model's chains: those that a call would meet, and those that calls have met."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mlpfuse.chain import Chain
from mlpfuse.cost.decision import Decision
from mlpfuse.graph import install, stubs
from mlpfuse.graph.copying import copy_call
from mlpfuse.graph.reader import join
from mlpfuse.graph.state import Finding, State
from mlpfuse.options import Options
from mlpfuse.report import ChainReport
from mlpfuse.runtime import router as routing

#: Beyond these sizes the model is first tried on tensors without storage, which takes a second to set up.
_LARGE_INPUT, _LARGE_MODEL = 2**16, 2**24


class _Probe:
    """Stands in for a router: it asks what the router would do, and has the original ops run."""

    def __init__(self, router: Any, chain: Chain, gpu: str | None, predicts: bool) -> None:
        self.router, self.chain, self.gpu, self.predicts = router, chain, gpu, predicts
        self.calls: Counter[str] = Counter()
        self.last: Decision | None = None

    def __call__(self, x: Tensor, *params: Tensor) -> None:
        if self.predicts:
            training = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *params))
            self.last = self.router.predict(x, params, self.gpu, training=training)


class _ProbedState(State):
    gpu: str | None = None
    predicts = True

    def reason_to_leave(self, *_: Any) -> None:
        return None  # The router's own reason is the fuller one.

    def make_router(self, chain: Chain, widens: bool) -> _Probe:
        return _Probe(routing.Router(chain, self.options, widens=widens), chain, self.gpu, self.predicts)


def predictions(
    model: nn.Module, args: Any, kwargs: Any, options: Options, gpu: str | None
) -> list[ChainReport]:
    return entries(_rehearse(model, args, kwargs, options, gpu, predicts=True), counted=False)


def workloads(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None = None) -> list[Chain]:
    """The distinct chains that this call runs."""
    replica = _rehearse(model, args, kwargs, Options(), None, predicts=False)
    return list(dict.fromkeys(found.router.chain for _, found in _findings(replica) if found.router))


def entries(model: nn.Module, *, counted: bool = True) -> list[ChainReport]:
    """One for each run of layers, in the order of the model. Where traces disagree, the latest speaks."""
    merged: dict[tuple[str, ...], ChainReport] = {}
    for owner, finding in _findings(model):
        entry = _entry(owner, finding, counted)
        before = merged.get(entry.layers)
        merged[entry.layers] = entry if before is None else before.followed_by(entry)
    order = {name: index for index, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
    return sorted(merged.values(), key=lambda entry: _place(entry.layers[0], order))


def _place(name: str, order: dict[str, int]) -> int:
    while name not in order:
        name = name.rpartition(".")[0]
    return order[name]


def _findings(model: nn.Module) -> Iterator[tuple[str, Finding]]:
    found = [
        (name, finding)
        for name, module in model.named_modules()
        if stubs.STATE in vars(module)
        for finding in list(vars(module)[stubs.STATE].findings.values())
    ]
    yield from sorted(found, key=lambda pair: pair[1].serial)


def _entry(owner: str, finding: Finding, counted: bool) -> ChainReport:
    layers = tuple(join(owner, name) for name in finding.names)
    if finding.reason is not None:
        calls = {"torch": sum(tally[0] for tally in finding.tallies)} if counted else {}
        reason = finding.reason(lambda name: join(owner, name))
        return ChainReport(layers, finding.widths, "torch", reason, 1.0, calls=calls)
    decision = finding.router.last or Decision((), "it has not run yet")
    setting = "+".join(span.setting for span in decision.spans if span.backend != "torch")
    calls = dict(finding.router.calls)
    return ChainReport(
        layers, finding.widths, decision.backend, decision.reason, decision.speedup, setting, calls
    )


def _rehearse(
    model: nn.Module, args: Any, kwargs: Any, options: Options, gpu: str | None, *, predicts: bool
) -> nn.Module:
    """Run a copy of the model with probes for routers, and return that copy."""

    def make_state(*fields: Any) -> State:
        state = _ProbedState(*fields)
        state.gpu, state.predicts = gpu, predicts
        return state

    def run(copy_tensor: Any, context: Any) -> nn.Module:
        replica, (own_args, own_kwargs) = copy_call(model, inputs, copy_tensor)
        install.install(replica, options, make_state)
        with _same_random_state(tensors), context:
            replica(*own_args, **own_kwargs)
        return replica

    inputs = (tuple(args) if isinstance(args, (tuple, list)) else (args,), dict(kwargs or {}))
    given = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    weights = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    tensors = given + weights
    large_model = sum(weight.numel() for weight in weights) > _LARGE_MODEL
    if large_model or sum(tensor.numel() for tensor in given) > _LARGE_INPUT:
        with contextlib.suppress(Exception):  # Code that looks at values needs real ones.
            return run(*_without_storage())
    return run(
        lambda t: t if large_model and isinstance(t, nn.Parameter) else _clone(t), contextlib.nullcontext()
    )


def _without_storage() -> tuple[Any, Any]:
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
