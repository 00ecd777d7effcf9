"""A checkpoint's recomputation must save the same tensors as its forward, so it takes the same routes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from mlpfuse import private
from mlpfuse.runtime.route import Route, Routes


@dataclass
class Turn:
    """One call of a method or a dispatcher inside a checkpoint. It stays empty where the original ran."""

    variant: Callable[..., object] | None = None
    routes: Routes | None = None
    route: Route | None = None


@dataclass
class _Log:
    turns: dict[tuple[object, int], Turn] = field(default_factory=dict)
    #: The calls so far of the forward, and of each recomputation. One may start in the middle of the forward.
    counts: Counter[object] = field(default_factory=Counter)


_logs: weakref.WeakKeyDictionary[object, _Log] = weakref.WeakKeyDictionary()


def turn_of(callee: Hashable) -> tuple[Turn, bool] | None:
    """This call's entry and whether it is being recomputed, or None outside a checkpoint."""
    if not (found := private.checkpoint_frame()):
        return None
    frame, recomputation = found
    log = _logs.setdefault(frame, _Log())
    key = callee, torch.is_grad_enabled()  # A call without gradients, as for a cache, need not be repeated.
    log.counts[key, recomputation] += 1
    return log.turns.setdefault((key, log.counts[key, recomputation]), Turn()), recomputation is not None


def is_recomputing() -> bool:
    return (private.checkpoint_frame() or (None, None))[1] is not None


def is_replaying() -> bool:
    """Whether this recomputes a forward that was fused, which a mode or a debugger must not change."""
    frame, recomputation = private.checkpoint_frame() or (None, None)
    log = _logs.get(frame) if recomputation else None
    return log is not None and any(turn.route for turn in log.turns.values())
