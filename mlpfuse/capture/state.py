"""What an optimized module keeps: the traced variants of its methods, and the chains found in them."""

from __future__ import annotations

import fnmatch
import functools
import os
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import nn

from mlpfuse.capture import instance
from mlpfuse.capture.codegen import IDLE, MISS, ORIGINAL, Dispatch, Run
from mlpfuse.capture.tracer.builder import History, join
from mlpfuse.capture.tracer.trace import Call
from mlpfuse.capture.variant import Policy, Variant, build_variant
from mlpfuse.private import hidden_from_dynamo
from mlpfuse.runtime.checkpoints import Turn

MAX_TRACES = 24  # Of one method. After that, a call that fits no variant runs the original.

_tracing = threading.RLock()


def disabled() -> bool:
    return os.environ.get("MLPFUSE_DISABLE", "0").strip().lower() not in ("", "0", "false", "no", "off")


def is_skipped(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches this module or one that holds it."""
    parts = name.split(".")
    holders = (".".join(parts[: end + 1]) for end in range(len(parts)))
    return any(fnmatch.fnmatchcase(holder, pattern) for holder in holders for pattern in patterns)


class State:
    def __init__(self, policy: Policy, names: Iterable[str]) -> None:
        self.policy = policy
        self.names = tuple(names)  # Of the module within the model, to which skip's patterns refer.
        #: Equal for modules that may share a compiled graph.
        self.key = repr((policy.options, self.names if policy.options.skip else ()))
        self.active = False  # Whether it belongs to a module.
        self.variants: dict[str, tuple[Run, ...]] = defaultdict(tuple)
        self.built: list[Variant] = []  # Also those for torch.compile.
        self.failures: dict[str, str] = {}  # Why a method's latest trace ended early.
        self._dispatchers: dict[Hashable, Dispatch] = {}
        self._has_found: set[str] = set()
        self._rewrites: dict[str, int] = defaultdict(int)
        self._histories: dict[str, History] = defaultdict(dict)
        #: The variants of the module and of all its deep copies, and those of them that it has taken.
        self._shared: dict[str, list[Variant]] = defaultdict(list)
        self._taken: set[int] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> State:
        replica = State(self.policy, self.names)
        replica._shared, replica._histories = self._shared, self._histories
        return replica

    def close(self) -> None:
        self.active, self.key = False, ""
        self.variants.clear()

    def serve(self, call: Call, tried: tuple[Run, ...] = ()) -> tuple[Any, Run | None]:
        """The result of a call that fits none of the variants ``tried``, and the variant that gave it."""
        traced = False
        while True:
            variants = self.variants[call.method]
            for variant in variants:
                if (
                    variant not in tried
                    and (result := variant(call.module, call.args, call.kwargs)) is not MISS
                ):
                    return result, variant
            tried = variants
            if not self.active or traced or len(tried) >= MAX_TRACES or disabled():
                return ORIGINAL, None
            traced = self.add_variant(call, tried)

    def serve_in_checkpoint(self, call: Call, turn: Turn, again: bool) -> Any:
        """Its recomputation must save the same tensors, whatever has been traced or hooked since."""
        if not again:
            result, turn.variant = self.serve(call)
            turn.variant = None if result is ORIGINAL or result is IDLE else turn.variant
            return result
        result = turn.variant(call.module, call.args, call.kwargs) if turn.variant else ORIGINAL
        return self.serve(call)[0] if result is MISS else result

    @hidden_from_dynamo
    def add_variant(self, call: Call, tried: tuple[Run, ...]) -> bool:
        """Take those of the module's copies, or else trace. Gives whether it traced."""
        with _tracing:
            if len(self.variants[call.method]) > len(tried):  # Another thread may have made the one needed.
                return False
            shared = self._shared[call.method]
            if others := [variant for variant in shared if id(variant) not in self._taken]:
                for variant in others:
                    self._taken.add(id(variant))
                    self._use(call, self._keep(call, variant.copied(self._dispatchers)))
                return False
            variant = self.build(call, portable=False)
            if len(shared) < MAX_TRACES // 2:  # Copies that differ must have room for their own.
                shared.append(variant)
                self._taken.add(id(variant))
            self._use(call, variant)
            return True

    def _use(self, call: Call, variant: Variant) -> None:
        # Rewritten variants come first, since the guards of the others are loose.
        place, others = 0 if variant.rewrites else self._rewrites[call.method], self.variants[call.method]
        self._rewrites[call.method] += variant.rewrites
        self.variants[call.method] = (*others[:place], variant.run, *others[place:])
        if not variant.rewrites and self.policy.is_hopeless(call.module):
            variant.tally.counts = False
            instance.drop(call.module, call.method)

    def retire_if_idle(self, module: nn.Module, method: str) -> None:
        """Give back a method in which no trace has found two layers together, so that it costs nothing."""
        if method not in self._has_found:
            instance.drop(module, method)

    def build(self, call: Call, *, portable: bool) -> Variant:
        debugger = sys.gettrace()
        if debugger:  # It would stop in the user's code while that runs on proxies.
            sys.settrace(None)
        try:
            variant = build_variant(
                call,
                self.policy,
                skipped=self.skipped,
                history=self._histories[call.method],
                dispatchers=self._dispatchers,
                portable=portable,
            )
        except Exception as error:  # Whatever went wrong here, the original is still right.
            _warn_once(f"mlpfuse could not rewrite {type(call.module).__name__}.{call.method}: {error!r}")
            variant = Variant.unchanged([], [], f"met {error!r}")
        finally:
            if debugger:
                sys.settrace(debugger)
        variant.tally.touch()
        return self._keep(call, variant)

    def _keep(self, call: Call, variant: Variant) -> Variant:
        if variant.failure:
            self.failures[call.method] = variant.failure
        if variant.found:
            self._has_found.add(call.method)
        self.built.append(variant)
        return variant

    def skipped(self, name: str) -> bool:
        patterns = self.policy.options.skip
        return bool(patterns) and any(is_skipped(join(own, name), patterns) for own in self.names)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
