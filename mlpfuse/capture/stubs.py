"""What runs when an optimized method is called: one of its variants, or else the original."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from mlpfuse.capture import instance, private, tracebacks
from mlpfuse.capture.codegen import IDLE, MISS, ORIGINAL
from mlpfuse.capture.compiled import call_compiled
from mlpfuse.capture.instance import Method, Owner
from mlpfuse.capture.private import jit_tracing
from mlpfuse.capture.state import State
from mlpfuse.capture.tracer.trace import Call
from mlpfuse.private import constant_for_dynamo, hidden_from_dynamo, hooks_on_saved_tensors
from mlpfuse.runtime.ahead import Outlook
from mlpfuse.runtime.checkpoints import is_replaying, turn_of

_relaying: set[tuple[Owner, str, int]] = set()


def _monitored() -> object:
    tools = sys.monitoring  # type: ignore[attr-defined]
    return sys.gettrace() or tools.get_tool(tools.DEBUGGER_ID) or tools.get_tool(tools.COVERAGE_ID)


#: Whether a debugger or a coverage tool is watching, which must see the user's own code.
_debugged = _monitored if sys.version_info >= (3, 12) else sys.gettrace


def _stub(owner: Owner, name: str, function: FunctionType, state: State, /, *args: Any, **kwargs: Any) -> Any:
    module = owner.ref()
    compiling = is_dynamo_compiling()
    if module is None or (not compiling and sys.getrefcount(module.__dict__) > 2):
        module = owner.module()
        if not compiling and (other := _sharer(module, sys._getframe(1))) is not None:
            return instance.bind(other, name)(*args, **kwargs)
    if getattr(type(module), name, None) is not function:
        if compiling and _is_function(type(module), name):
            return getattr(type(module), name)(module, *args, **kwargs)
        return _relay(owner, name, function, args, kwargs)
    if compiling:
        result = call_compiled(module, name, state, args, kwargs)
    elif (
        jit_tracing() or is_exporting() or (_debugged() and not state.policy.rehearses and not is_replaying())
    ):
        result = ORIGINAL
    else:
        try:
            if hooks_on_saved_tensors() and (found := turn_of((state, name))):
                result = state.serve_in_checkpoint(Call(module, name, args, kwargs), *found)
            else:
                for variant in (variants := state.variants[name]):
                    result = variant(module, args, kwargs)
                    if result is not MISS:
                        break
                else:
                    owner.kind, _outlook = type(module), Outlook()  # It lasts as long as this call.
                    result = state.serve(Call(module, name, args, kwargs), variants)[0]
        except Exception as error:
            tracebacks.add_user_frames(error)
            raise
    if result is IDLE:
        state.retire_if_idle(module, name)
    elif result is not ORIGINAL:
        return result
    return function(module, *args, **kwargs)


def _sharer(module: nn.Module, caller: FrameType) -> nn.Module | None:
    """The module being called, where that is another that was given this one's very ``__dict__``."""
    called = caller.f_locals.get("self") if caller.f_globals is private.MODULE_GLOBALS else module
    return called if called is not module and getattr(called, "__dict__", None) is vars(module) else None


@constant_for_dynamo
def _is_function(kind: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, name, None))


@hidden_from_dynamo
def _relay(owner: Owner, name: str, old: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the method that has replaced ``old`` on the class.

    Meanwhile the module shows the class's method, so a call that comes back here is through a bound method
    that the new one has kept, and means the old one.
    """
    module, key = owner.module(), (owner, name, threading.get_ident())
    if key in _relaying:
        return old(module, *args, **kwargs)
    attributes = instance.optimized(module)
    method = attributes.pop(name, None) if attributes is not None and attributes.hides(name) else None
    _relaying.add(key)
    try:
        return instance.bind(module, name)(*args, **kwargs)
    finally:
        _relaying.remove(key)
        if attributes is not None and method is not None:
            attributes.setdefault(name, method)


@functools.lru_cache(maxsize=1024)
def _stub_for(label: str) -> Callable[..., Any]:
    """Dynamo limits the graphs of one code object, so each method gets its own."""
    name = "optimized_" + "".join(char if char.isalnum() else "_" for char in label)
    return FunctionType(_stub.__code__.replace(co_name=name, co_qualname=name), globals())


def make_method(owner: Owner, name: str, state: State) -> Method:
    stub = _stub_for(f"{owner.kind.__qualname__}.{name}")
    return Method(stub, owner, name, getattr(owner.kind, name), state)


def call_in(frame: FrameType) -> tuple[nn.Module, str] | None:
    """The module and the method, if this is the frame of a stub."""
    if frame.f_globals is not globals() or not frame.f_code.co_name.startswith("optimized_"):
        return None
    return frame.f_locals["module"], frame.f_locals["name"]
