"""The way through an optimized method that Dynamo takes, under ``torch.compile``."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from mlpfuse.graph import private, stubs
from mlpfuse.graph.state import State, disabled

_handover = threading.local()


def call(module: nn.Module, method: str, values: tuple[Any, ...]) -> Any:
    """Dynamo traces this. The variant tests its guards in plain Python, so Dynamo adopts them as its own."""
    if torch.compiler.is_exporting():
        return stubs.ORIGINAL
    from torch._dynamo.comptime import comptime

    comptime(_prepare)
    attribute = _prepared()
    if not attribute:
        return stubs.ORIGINAL
    result = getattr(getattr(module, stubs.STATE), attribute)(module, *values)
    return stubs.ORIGINAL if result is stubs.MISS else result


def _prepare(context: Any) -> None:
    """Runs for real while Dynamo traces, so even a model that was never called gets a variant."""
    _handover.attribute = ""
    try:
        module, method, values = (
            private.compile_time_value(context, n) for n in ("module", "method", "values")
        )
    except Exception:
        return  # An argument that exists only inside Dynamo: the original is always right.
    state: State | None = vars(module).get(stubs.STATE)
    if state is None or disabled():
        return
    variant, rewrites = state.build(module, method, values, portable=True)
    if rewrites:
        # Under a name that is never reused, so that the code compiled for other variants stays valid.
        _handover.attribute = f"compiled_{sum(name.startswith('compiled_') for name in vars(state))}"
        setattr(state, _handover.attribute, variant)


@private.constant_for_dynamo
def _prepared() -> str:
    return _handover.attribute
