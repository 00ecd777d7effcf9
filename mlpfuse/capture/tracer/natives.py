"""Python's built-in functions as traced code sees them, and the other calls that may simply run."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import math
import operator
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mlpfuse.capture.guards import Untraceable
from mlpfuse.capture.tracer.attributes import AttributeBuilder
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import Frozen, ObjectProxy, is_singleton, referent

# These reach their arguments only through special methods, which the proxies answer.
_HARMLESS = "abs all any divmod format getattr iter max min next pow repr round sorted sum"
_SHARED = {name: getattr(builtins, name) for name in _HARMLESS.split()}
_SHARED |= {name: value for name, value in vars(builtins).items() if name[0] != "_" and is_singleton(value)}

#: Functions of the process's state. A guard asks them again at each call.
QUERIES = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
    torch.get_default_dtype,
    torch.are_deterministic_algorithms_enabled,
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    torch.jit.is_scripting,
    torch.jit.is_tracing,
    torch.cuda.is_available,
    torch.backends.mha.get_fastpath_enabled,
)
#: The context managers inside which a chain may lie.
REGIONS = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.autocast)
_ON_TEXT = (re.compile, re.escape, re.match, re.fullmatch, re.search, re.sub, re.split, re.findall)


def among(thing: Any, things: tuple[Any, ...]) -> bool:
    return any(thing is other for other in things)


def runs_on_proxies(function: Any) -> bool:
    if among(function, (functools.reduce, functools.partial, OrderedDict, *_SHARED.values())):
        return True
    home = getattr(function, "__module__", None)
    if home == "_operator":
        return not among(function, (operator.is_, operator.is_not))
    return home == "itertools" or (home == "typing" and function.__name__ == "cast")


def runs_on_text(function: Any, args: Iterable[Any]) -> bool:
    """A regular expression on strings that are guarded, as when parameters are picked by their names."""
    return among(function, _ON_TEXT) and all(type(arg) in (str, int, re.RegexFlag) for arg in args)


def runs_on_numbers(function: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and (isinstance(function, numpy.ufunc) or function is numpy.prod):
        return True
    if numpy and isinstance(function, type) and issubclass(function, numpy.number):
        return True
    return getattr(function, "__module__", None) == math.__name__ or among(
        function, (torch.device, torch.finfo)
    )


class Builtins:
    """Those that would give a proxy away, or that need not settle a size."""

    def __init__(self, builder: AttributeBuilder) -> None:
        self.builder, self.recorder = builder, builder.recorder

    def table(self) -> dict[str, Any]:
        own = ("isinstance", "issubclass", "type", "callable", "hasattr", "getattr", "len", "super")
        return _SHARED | {name: getattr(self, "_" + name) for name in own} | {"__import__": self._import}

    def real_class(self, value: Any) -> type:
        if type(value) is ObjectProxy or isinstance(value, Frozen):
            return type(referent(value).real)
        if type(value) is not NodeProxy:
            if type(value).__module__.startswith(__package__):
                raise Untraceable("asks for the class of a slice of modules or a signature")
            return type(value)
        if value._node.meta.get("tensor") and "known" not in value._node.meta:
            return Tensor
        source, known = self.recorder.propagate(value._node)
        if isinstance(known, (torch.SymInt, torch.SymFloat)):
            return int if isinstance(known, torch.SymInt) else float
        self.builder.guards.require("type({0}) is {1}", source, type(known), portable=False)
        return type(known)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        classes = _real(classes)
        if type(value) is NodeProxy and value._node.meta.get("tensor") and classes is Tensor:
            return True
        if type(value) is ObjectProxy:
            return isinstance(referent(value).real, classes)
        return issubclass(self.real_class(value), classes)

    def _issubclass(self, kind: Any, classes: Any) -> bool:
        return issubclass(_real(kind), _real(classes))

    def _type(self, value: Any) -> Any:
        if type(value) is ObjectProxy:
            return self.builder.class_of(value)
        kind = self.real_class(value)
        return self.builder.wrap(kind, self.builder.guards.constant(kind))

    def _callable(self, value: Any) -> bool:
        return any("__call__" in vars(base) for base in self.real_class(value).__mro__)

    def _hasattr(self, value: Any, name: str) -> bool:
        if type(value) is not NodeProxy:
            return hasattr(value, name)
        if hasattr(self.real_class(value), name):
            return True
        source, known = self.recorder.propagate(value._node)
        found = hasattr(known, name)
        self.builder.guards.require("hasattr({0}, {1}) is {2}", source, name, found)
        return found

    def _getattr(self, value: Any, name: str, *default: Any) -> Any:
        if type(value) is NodeProxy and default and not self._hasattr(value, name):
            return default[0]
        return getattr(value, name, *default)

    def _len(self, value: Any) -> Any:
        if type(value) is NodeProxy:
            return self.recorder.function(len, (value,), pure=True)
        return len(value)

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        return _Super(self.builder, _real(args[0]), args[1])

    def _import(self, name: str, variables: Any, _: Any, wanted: Any, level: int) -> Any:
        name = importlib.util.resolve_name("." * level + name, variables.real.get("__package__"))
        if name not in sys.modules:
            raise Untraceable(f"imports {name}")
        module = sys.modules[name if wanted else name.partition(".")[0]]
        return self.builder.wrap(module, self.builder.guards.constant(module))


class _Super:
    def __init__(self, builder: AttributeBuilder, after: type, instance: ObjectProxy) -> None:
        self.parts = (builder, after, instance)

    def __getattribute__(self, name: str) -> Any:
        builder, after, instance = object.__getattribute__(self, "parts")
        order = type(referent(instance).real).__mro__
        for base in order[order.index(after) + 1 :]:
            if name in vars(base):
                return builder.bind(instance, base, name)
        raise AttributeError(name)


def _real(classes: Any) -> Any:
    if type(classes) is tuple:
        return tuple(map(_real, classes))
    return referent(classes).real if type(classes) is ObjectProxy else classes
