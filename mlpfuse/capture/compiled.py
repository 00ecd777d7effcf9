"""The way through an optimized method that Dynamo takes, under ``torch.compile``.

What Dynamo traces is imported by name. A module that it reaches by two ways costs a slow guard at each call.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from mlpfuse.capture import private
from mlpfuse.capture.codegen import MISS, ORIGINAL
from mlpfuse.capture.instance import Method
from mlpfuse.capture.state import State, disabled
from mlpfuse.capture.tracer.object_proxy import is_constant
from mlpfuse.capture.tracer.trace import Call
from mlpfuse.private import compile_time_value, constant_for_dynamo


class _Variants:
    """Kept apart from the modules, so that equal blocks compiled one by one share a graph."""


_variants = _Variants()
_names: dict[Any, str] = {}
_handover = threading.local()


def call_compiled(
    module: nn.Module, method: str, state: State, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Dynamo traces this. The variant tests its guards in plain Python, so Dynamo adopts them as its own."""
    if not is_dynamo_compiling():  # Dynamo has given this frame up.
        return ORIGINAL
    from torch._dynamo.comptime import comptime

    comptime(_prepare)
    attribute = _prepared(method)
    # Reading the key makes Dynamo compile again after an optimize with other options.
    if not state.key or not attribute:
        return ORIGINAL
    result = getattr(_variants, attribute)(module, args, kwargs)
    return ORIGINAL if result is MISS else result


def _prepare(context: Any) -> None:
    """Runs for real while Dynamo traces, so even a model that was never called gets a variant."""
    _handover.attribute = ""
    with contextlib.suppress(AttributeError):  # Neither mark changes a result.
        private.treat_as_bound(context, "module", Method)
    if is_exporting():  # Asked here, since some versions of Dynamo always fold it to True.
        return
    try:
        module, method, state, args, kwargs = (
            compile_time_value(context, name) for name in ("module", "method", "state", "args", "kwargs")
        )
    except Exception:
        return  # An argument that exists only inside Dynamo: the original is always right.
    if not state.active or disabled():
        return
    built = state.build(Call(module, method, args, kwargs), portable=True)
    if built.rewrites:
        variant = built.run
        # Dynamo may trace a frame several times over, and must meet one variant under one name.
        constants = [cell.cell_contents for cell in variant.__closure__ or ()]
        _handover.attribute = _names.setdefault(
            (variant.__code__, _identity(constants)), f"variant_{len(_names)}"
        )
        vars(_variants).setdefault(_handover.attribute, variant)


def _identity(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_identity, value))
    return (type(value), value) if is_constant(value) or type(value) is frozenset else id(value)


@constant_for_dynamo
def _prepared(method: str) -> str:
    """The argument keeps Dynamo from dropping that local, and makes it guard on the name."""
    return _handover.attribute
