"""The methods of a generated subclass. Each tries the variants of one method, then the original."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch

from mlpfuse.capture import private

#: The attribute of an optimized module that holds its ``State``.
STATE = "_mlpfuse"
#: The attribute of a generated class that holds the class it was made from.
BASE = "_mlpfuse_base"

MISS = object()  # A variant's answer where its guards fail.
ORIGINAL = object()  # Its answer where the method is best run as it is.

_TEMPLATE = """\
def stub({signature}):
    if _m_base.{name} is not _m_function:
        return _m_relay(_m_function, _m_base.{name}, {arguments})
    if _m_in_dynamo():
        _m_result = _m_compiled({self}, _m_name, ({values}))
    elif _m_jit_tracing() or _m_exporting():
        _m_result = _m_original
    else:
        _m_state = {self}.__dict__.get({state!r}, _m_dormant)
        _m_variants = _m_state.variants[_m_name]
        for _m_variant in _m_variants:
            _m_result = _m_variant({self}, {values})
            if _m_result is not _m_miss:
                break
        else:
            _m_result = _m_state.missed({self}, _m_name, ({values}), _m_variants)
    if _m_result is _m_original:
        return _m_base.{name}({arguments})
    return _m_result
"""

# For an instance that the generated class made by itself, as slicing a Sequential does.
_DORMANT = SimpleNamespace(variants=defaultdict(tuple), missed=lambda *_: ORIGINAL)


def original_class(kind: type) -> type:
    return vars(kind).get(BASE, kind)


def is_stub(function: Any) -> bool:
    # Not an attribute of the function, which functools.wraps would pass on to a wrapper.
    return inspect.isfunction(function) and "_m_base" in function.__globals__


def target(stub: Any) -> tuple[type, str]:
    """The class and the name of the method that a stub stands before."""
    return stub.__globals__["_m_base"], stub.__globals__["_m_name"]


def base_of(kind: type) -> type:
    """The class whose methods the stubs of this class stand before."""
    return next(vars(base)[BASE] for base in kind.__mro__ if BASE in vars(base))


def call_in(frame: FrameType) -> tuple[Any, str] | None:
    """The module and the method, if this is the frame of a stub."""
    if type(frame.f_globals) is not dict or "_m_base" not in frame.f_globals:
        return None
    return frame.f_locals[frame.f_code.co_varnames[0]], frame.f_globals["_m_name"]


@functools.lru_cache(maxsize=1024)
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    bare = FunctionType(function.__code__, {}, closure=function.__closure__)
    own = list(inspect.signature(bare).parameters.values())  # Whatever a decorator claims for it.
    if not own or own[0].kind not in (own[0].POSITIONAL_ONLY, own[0].POSITIONAL_OR_KEYWORD):
        own.insert(0, inspect.Parameter("_m_self", inspect.Parameter.POSITIONAL_ONLY))
    return inspect.Signature(own)


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after ``self``."""
    return list(_signature(function).parameters.values())[1:]


def make_stub(base: type, name: str, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """It has the original's own signature, so that Python binds the arguments and raises the same errors."""
    function = getattr(base, name)
    signature = _signature(function)
    everything = list(signature.parameters.values())
    text = _TEMPLATE.format(
        signature=str(signature)[1:-1],
        self=everything[0].name,
        values="".join(f"{parameter.name}, " for parameter in everything[1:]),
        arguments=", ".join(map(_passed, everything)),
        state=STATE,
        name=name,
    )
    variables = {
        "_m_in_dynamo": torch.compiler.is_dynamo_compiling,
        "_m_exporting": torch.compiler.is_exporting,
        "_m_jit_tracing": private.jit_tracing,
        "_m_compiled": compiled,
        "_m_dormant": _DORMANT,
        "_m_miss": MISS,
        "_m_original": ORIGINAL,
        "_m_base": base,
        "_m_name": name,
        "_m_function": function,
        "_m_relay": _relay,
    }
    filename = f"<mlpfuse {base.__qualname__}.{name} {id(base):x}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec"), variables)
    stub: Any = variables["stub"]
    stub.__defaults__, stub.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return functools.update_wrapper(stub, function)


def _relay(old: Any, new: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method that has replaced the one a stub was made for, with its own defaults."""
    stale, fresh = _defaults(old), _defaults(new) if isinstance(new, FunctionType) else {}

    def current(name: str, value: Any) -> Any:
        return fresh[name] if name in stale and name in fresh and value is stale[name] else value

    names = old.__code__.co_varnames[: old.__code__.co_argcount]
    named = [current(name, value) for name, value in zip(names, args, strict=False)]
    return new(*named, *args[len(names) :], **{name: current(name, value) for name, value in kwargs.items()})


def _defaults(function: Any) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(given) | (function.__kwdefaults__ or {})


def _passed(parameter: inspect.Parameter) -> str:
    name = parameter.name
    return f"{name}={name}" if parameter.kind is parameter.KEYWORD_ONLY else str(parameter)
