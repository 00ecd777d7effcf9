"""What an optimized module keeps: the traced variants of its methods, and the chains found in them."""

from __future__ import annotations

import fnmatch
import functools
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mlpfuse.capture import codegen, private, stubs
from mlpfuse.capture.obstacles import Namer
from mlpfuse.capture.tracer.builder import History, join
from mlpfuse.capture.variant import Policy, Variant, build_variant

MAX_TRACES = 24  # Of one method. After that, a call that fits no variant runs the original.

_tracing = threading.RLock()


def disabled() -> bool:
    return os.environ.get("MLPFUSE_DISABLE", "0").strip().lower() not in ("", "0", "false", "no", "off")


def is_skipped(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches this module or one that holds it."""
    parts = name.split(".")
    holders = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return any(fnmatch.fnmatchcase(holder, pattern) for holder in holders for pattern in patterns)


@dataclass
class Finding:
    """A chain with its dispatcher, or layers left alone with the reason. Names start at the module."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    dispatcher: Any
    reason: Callable[[Namer], str] | None
    extras: tuple[str, ...]
    tally: codegen.Tally = field(repr=False)


class State:
    def __init__(
        self, policy: Policy, names: Iterable[str], retire: Callable[[nn.Module, str], None]
    ) -> None:
        self.policy = policy
        self.retire = retire  # Gives a module one of its original methods back.
        self.names = tuple(names)  # Of the module within the model, to which skip's patterns refer.
        #: Equal for modules that may share a compiled graph.
        self.key = repr((policy.options, self.names if policy.options.skip else ()))
        self.variants: dict[str, tuple[Callable[..., Any], ...]] = defaultdict(tuple)
        self.findings: list[Finding] = []
        self.failures: dict[str, str] = {}  # Why a method's latest trace ended early.
        self._dispatchers: dict[Any, Any] = {}
        self._rewrites: dict[str, int] = defaultdict(int)
        self._histories: dict[str, History] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.policy, self.names, self.retire)  # A copy starts afresh.

    def missed(self, module: nn.Module, method: str, values: tuple[Any, ...], tried: Any) -> Any:
        """Handle a call that fits none of the variants that were tried."""
        traced = False
        while not traced and len(tried) < MAX_TRACES and not disabled():
            traced = _add_variant(self, module, method, values, tried)
            variants = self.variants[method]
            for variant in variants:
                if variant not in tried and (result := variant(module, *values)) is not stubs.MISS:
                    return result
            tried = variants
        return stubs.ORIGINAL

    def add_variant(self, module: nn.Module, method: str, values: tuple[Any, ...], tried: Any) -> bool:
        with _tracing:
            if self.variants[method] is not tried:  # Another thread has most likely made the one needed.
                return False
            variant = self.build(module, method, values, portable=False)
            # Rewritten variants come first, since the guards of the others are loose.
            place = 0 if variant.rewrites else self._rewrites[method]
            self._rewrites[method] += variant.rewrites
            self.variants[method] = (*tried[:place], variant.run, *tried[place:])
            if not variant.rewrites and self.policy.is_hopeless(module):
                variant.tally.counts = False
                self.retire(module, method)
            return True

    def build(self, module: nn.Module, method: str, values: tuple[Any, ...], *, portable: bool) -> Variant:
        try:
            variant = build_variant(
                module,
                method,
                values,
                self.policy,
                skipped=self.skipped,
                history=self._histories[method],
                dispatchers=self._dispatchers,
                portable=portable,
            )
        except Exception as error:  # Whatever went wrong here, the original is still right.
            _warn_once(f"mlpfuse could not rewrite {type(module).__name__}.{method}: {error!r}")
            tally = codegen.Tally()
            variant = Variant(codegen.unchanged(len(values), [], None), False, tally, [], f"met {error!r}")
        if variant.failure:
            self.failures[method] = variant.failure
        self.findings += [Finding(*found, variant.tally) for found in variant.found]
        return variant

    def skipped(self, name: str) -> bool:
        patterns = self.policy.options.skip
        return bool(patterns) and any(is_skipped(join(own, name), patterns) for own in self.names)


_add_variant = private.hidden_from_dynamo(State.add_variant)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
