"""What an optimized module keeps: the traced variants of its methods, and the chains found in them."""

from __future__ import annotations

import fnmatch
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Node

from mlpfuse.chain import Chain
from mlpfuse.graph import codegen, dense, private, stubs
from mlpfuse.graph.guards import Guard
from mlpfuse.graph.match import Match, find_chains
from mlpfuse.graph.obstacles import Namer, find_broken
from mlpfuse.graph.reader import History, join
from mlpfuse.graph.rewrite import isolate
from mlpfuse.graph.trace import Trace, trace
from mlpfuse.options import Options
from mlpfuse.runtime import router as routing

MAX_TRACES = 24  # Of one method. After that, a call that fits no variant runs the original.

# The original is right whatever has changed, so its guards serve only to notice a new chance to fuse.
_GUARDS_WITH_OBSTACLE = 200
_GUARDS_WITHOUT = 24

_tracing = threading.RLock()

Variant = Callable[..., Any]


def disabled() -> bool:
    return os.environ.get("MLPFUSE_DISABLE", "0").strip().lower() not in ("", "0", "false", "no", "off")


def is_skipped(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches this module or one that holds it."""
    parts = name.split(".")
    holders = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return any(fnmatch.fnmatchcase(holder, pattern) for holder in holders for pattern in patterns)


@dataclass
class Finding:
    """A chain with its router, or layers that are left alone with the reason. Names start at the module."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    router: Any = None
    reason: Callable[[Namer], str] | None = None
    tallies: list[list[int]] = field(default_factory=list)  # Calls of each variant that leaves it alone.
    serial: int = field(default_factory=itertools.count().__next__)


class State:
    def __init__(self, options: Options, names: Iterable[str]) -> None:
        self.options = options
        self.names = tuple(names)  # Of the module within the model, to which skip's patterns refer.
        self.variants: dict[str, tuple[Variant, ...]] = defaultdict(tuple)
        self.findings: dict[Any, Finding] = {}
        self.traces: dict[str, int] = defaultdict(int)
        self._rewrites: dict[str, int] = defaultdict(int)
        self._histories: dict[str, History] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.options, self.names)  # A copy starts afresh.

    def missed(self, module: nn.Module, method: str, values: tuple[Any, ...]) -> Any:
        """Handle a call that fits no variant."""
        if self.traces[method] >= MAX_TRACES:
            return stubs.ORIGINAL
        result = _add_variant(self, module, method, values, self.variants[method])(module, *values)
        if result is stubs.MISS:
            result = next(
                (r for v in self.variants[method] if (r := v(module, *values)) is not stubs.MISS), result
            )
        return stubs.ORIGINAL if result is stubs.MISS else result

    def add_variant(self, module: nn.Module, method: str, values: tuple[Any, ...], tried: Any) -> Variant:
        with _tracing:
            variants = self.variants[method]
            if variants is not tried or disabled():  # Another thread may have made the one that is needed.
                return lambda *_: stubs.MISS
            self.traces[method] += 1
            variant, rewrites = self.build(module, method, values, portable=False)
            # Rewritten variants come first, since the guards of the others are loose.
            place = 0 if rewrites else self._rewrites[method]
            self._rewrites[method] += rewrites
            self.variants[method] = (*variants[:place], variant, *variants[place:])
            return variant

    def build(
        self, module: nn.Module, method: str, values: tuple[Any, ...], *, portable: bool
    ) -> tuple[Variant, bool]:
        """A variant for this call, and whether it differs from the original."""
        base = stubs.target(_stub_of(module, method))[0]
        history = self._histories[method]
        traced = trace(
            module, base, method, values, skipped=self._skipped, history=history, force=self.options.force
        )
        matches = find_chains(traced.graph, self._skipped)
        reasons = {match: self.reason_to_leave(match, traced) for match in matches}
        own = [match for match in matches if _is_own(_products(match) if traced.failure else match.nodes)]
        own = matches if traced.detour and not traced.failure else own
        rewrites = not traced.failure and any(reasons[match] is None for match in own)
        tally = [0]
        broken = [
            b for b in find_broken(traced.graph, matches, self._skipped) if rewrites or _is_own(b.nodes)
        ]
        for each in broken:
            self._note(each.names, each.widths, each.reason, tally)
        needed: list[Guard] = []
        routes = []
        for match in matches if rewrites else own:
            needed += _shape_guards(match, traced)
            why = reasons[match]
            if traced.failure:
                self._note(match.names, match.chain.widths, _blame(method, traced.failure), tally)
            elif why:
                needed += why[1]
                self._note(match.names, match.chain.widths, _says(why[0]), tally)
            else:
                routes.append((isolate(traced.graph, match), self._router(match)))
        guards = list(traced.guards.all.values())
        if rewrites:
            counted = tally if len(routes) < len(matches) or broken else None
            return codegen.rewritten(
                len(values), guards, traced.graph, routes, counted, portable=portable
            ), True
        limit = _GUARDS_WITH_OBSTACLE if broken or (own and traced.failure) else _GUARDS_WITHOUT
        if on_cpu := [guard for guard in needed if "is_cuda" in guard.template]:
            needed, limit = on_cpu[:1], 0
        steady = itertools.islice((guard for guard in guards if not guard.volatile), limit)
        return codegen.unchanged(len(values), dict.fromkeys([*steady, *needed[:2]]), tally), False

    def reason_to_leave(self, match: Match, traced: Trace) -> tuple[str, list[Guard]] | None:
        """Why no call of this variant could be fused, with the guards under which that stays so."""
        if routing.never_gains(match.chain, self.options):
            return "the layers are too wide to gain from fusing", []
        weight = dense.origins(match.stages[0].dense.weight)[0].meta["known"]
        if not self.options.force and not weight.value.is_cuda:
            guard = traced.guards.require("not {0}.is_cuda", weight.source)
            return f"the weights are on the {weight.value.device.type} device; fusing needs a CUDA GPU", [
                guard
            ]
        return None

    def make_router(self, chain: Chain, widens: bool) -> Any:
        return routing.Router(chain, self.options, widens=widens)

    def _router(self, match: Match) -> Any:
        key = (match.names, match.chain, match.widens)
        finding = self.findings.pop(key, None)
        router = finding.router if finding else self.make_router(match.chain, match.widens)
        self.findings[key] = Finding(match.names, match.chain.widths, router)
        return router

    def _note(self, names: tuple[str, ...], widths: tuple[int, ...], reason: Any, tally: list[int]) -> None:
        before = self.findings.pop((names, widths), None)
        self.findings[names, widths] = Finding(
            names, widths, None, reason, [*(before.tallies if before else ()), tally]
        )

    def _skipped(self, name: str) -> bool:
        patterns = self.options.skip
        return bool(patterns) and any(is_skipped(join(own, name), patterns) for own in self.names)


_add_variant = private.hidden_from_dynamo(State.add_variant)


def _stub_of(module: nn.Module, method: str) -> Any:
    return next(vars(kind)[method] for kind in type(module).__mro__ if stubs.is_stub(vars(kind).get(method)))


def _products(match: Match) -> list[Node]:
    return [stage.dense.nodes[0] for stage in match.stages]


def _is_own(nodes: list[Node]) -> bool:
    """False where one call of another optimized method holds them all, and so will find them itself."""
    callees = {node.meta["callee"] for node in nodes}
    return len(callees) > 1 or None in callees


def _shape_guards(match: Match, traced: Trace) -> list[Guard]:
    weights = [origin for stage in match.stages for origin in dense.origins(stage.dense.weight)]
    known = [weight.meta["known"] for weight in weights]
    return [traced.guards.require("{0}.shape == {1}", source, tuple(value.shape)) for source, value in known]


def _says(reason: str) -> Callable[[Namer], str]:
    return lambda _: reason


def _blame(method: str, failure: str) -> Callable[[Namer], str]:
    return lambda qualify: (
        f"{qualify(method)} {failure}; move the layers into a method or module of their own"
    )
