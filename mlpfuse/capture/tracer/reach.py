"""What code that is not traced could change: all that it can get hold of.

Guards are tested when a method starts. After such a call, a trace may rely only on what is out of its reach.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import itertools
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from mlpfuse.capture import bytecode, private
from mlpfuse.capture.guards import Guards, Source
from mlpfuse.capture.instance import Method
from mlpfuse.capture.tracer.object_proxy import is_constant, is_from_torch

MAX_OBJECTS = 200_000  # Beyond this, a call is taken to reach everything.
# Guards cost time at each call, so they look only this far behind a module's attributes.
_DEPTH, _MAX_FIELDS = 2, 16

_LIBRARIES = {"torch", "numpy", "triton", "mlpfuse", *sys.stdlib_module_names}
#: Their objects hold registries and caches of the whole process, such as each class given to ``isinstance``.
_PROCESS_WIDE = ("logging", "typing", "_abc")
_INSTALLED = re.compile(r"\b(site|dist)-packages\b")
_REBINDS = {dis.opmap[name] for name in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")}
_CONTAINERS = (list, tuple, dict, deque)
_STANDARD = frozenset(vars(nn.Module()))


class Reach:
    """The opaque calls of one trace so far."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self.calls: list[Node] = []
        self.reached: dict[int, object] = {}  # By id, what the opaque calls can get hold of.
        self._handed: dict[Source, nn.Module] = {}  # The modules that they were given.
        self._watched: dict[Source, None] = {}  # Those of them on whose reach the trace relies.
        self.journals: list[dict[Any, Any]] = [self.reached, self._handed, self._watched]

    def add(self, call: Node) -> None:
        handed = [node.meta["known"] for node in call.all_input_nodes if "known" in node.meta]
        call.meta["hooked"] = extend(self.reached, [value for _, value in handed])
        self._handed |= {source: value for source, value in handed if isinstance(value, nn.Module)}
        self.calls.append(call)

    def after_hook(self, since: int = 0) -> bool:
        """Whether a user's hook has run, which may have changed any part of the model."""
        return any(call.meta.get("hooked") for call in self.calls[since:])

    def may_have_changed(self, thing: object) -> bool:
        """Whether an opaque call could have changed it. Where none could, guards keep it so."""
        if id(thing) in self.reached or self.after_hook():
            return True
        for source, module in itertools.islice(self._handed.items(), len(self._watched), None):
            guard(self._guards, module, source)
            self._watched[source] = None
        return False

    def why_unsettled(self) -> str:
        cause = "a module with a hook" if self.after_hook() else "code that is not traced"
        return f"is called after {cause}, which could change it"


def extend(reached: dict[int, object], roots: Iterable[object]) -> bool:
    """Add all that the roots lead to, by id. True where that may be anything, as for a hook of the user's."""
    waiting, anything = list(roots), any(private.GLOBAL_HOOKS)
    while waiting:
        thing = waiting.pop()
        if id(thing) in reached or is_constant(thing) or issubclass(type(thing), (Tensor, ModuleType)):
            continue
        if len(reached) > MAX_OBJECTS:
            return True
        reached[id(thing)] = thing
        if type(thing) is FunctionType and not _REBINDS.isdisjoint(thing.__code__.co_code[::2]):
            reached.update({id(scope): scope for scope in (thing.__globals__, *(thing.__closure__ or ()))})
        anything |= issubclass(type(thing), nn.Module) and _has_foreign_hooks(thing)
        with contextlib.suppress(ReferenceError):
            waiting += _referents(thing)
    return anything


def _referents(thing: Any) -> Iterable[object]:
    kind = type(thing)
    if kind is FunctionType:
        return _used_by(thing)
    if kind is Method:
        return [thing.__self__]
    if kind in weakref.ProxyTypes:
        return [getattr(thing.__repr__, "__self__", None)]
    if issubclass(kind, weakref.ref):
        return [thing()]
    if issubclass(kind, type):
        return () if _is_library(thing.__module__) else [*vars(thing).values(), *thing.__bases__]
    if issubclass(kind, nn.Module):
        return [kind, *vars(thing).values()]
    return () if kind.__module__ in _PROCESS_WIDE else gc.get_referents(thing)


def _used_by(function: FunctionType) -> Iterator[object]:
    yield from gc.get_referents(*function.__closure__ or ())
    yield from (function.__defaults__, function.__kwdefaults__)
    names, scopes = bytecode.names_used(function.__code__), [function.__globals__]
    installed = _INSTALLED.search(function.__code__.co_filename)
    for scope in scopes:
        if not _is_library(scope.get("__name__")):
            for value in (scope[name] for name in names if name in scope):
                if installed and _is_imported(value, scope):
                    continue  # From a transformers config, imports lead to the whole process.
                if type(value) is ModuleType and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
                yield value


def _is_imported(value: object, scope: dict[str, object]) -> bool:
    code = issubclass(type(value), (FunctionType, type))
    return type(value) is ModuleType or (code and value.__module__ != scope.get("__name__"))


def _is_library(module: object) -> bool:
    """Whether code from there knows of no model but those that it is handed."""
    return str(module).partition(".")[0] in _LIBRARIES


def _has_foreign_hooks(module: object) -> bool:
    """PyTorch's own, as for pruning or FSDP, change only tensors, and those are read when they are used."""
    hooks = (hook for table in private.HOOKS[:2] for hook in vars(module).get(table, {}).values())
    return not all(is_from_torch(getattr(hook, "func", hook)) for hook in hooks)


def guard(guards: Guards, module: nn.Module, source: Source) -> None:
    """Require that no part of the module has got a hook or an attribute through which to reach further."""
    require = functools.partial(guards.require, portable=False, loose=False)
    waiting, seen = [(module, source)], {id(module)}
    for module, source in waiting:
        kind, own, state = type(module), vars(module), guards.attribute(source, "__dict__")
        require("type({0}) is {1} and {2}({3}) == {4}", source, kind, dict.__len__, state, dict.__len__(own))
        tables = [guards.member(source, table) for table in private.HOOKS[:2]]
        keys = [list(own[table]) for table in private.HOOKS[:2]]
        require("[[*{0}], [*{1}]] == {2}" if any(keys) else "not ({0} or {1})", *tables, keys, portable=True)
        children = {name: child for name, child in own["_modules"].items() if child is not None}
        if children or not is_from_torch(kind):
            require("len({0}) == {1}", guards.member(source, "_modules"), len(own["_modules"]))
        for name, child in children.items():
            if id(child) not in seen:
                seen.add(id(child))
                waiting.append((child, guards.item(guards.member(source, "_modules"), name)))
        if is_from_torch(kind):
            continue
        held = {guards.item(state, name): value for name, value in own.items() if name not in _STANDARD}
        held |= {
            guards.attribute(guards.constant(kind), name): value
            for name, value in vars(kind).items()
            if not name.startswith("_") and (name == "forward" or _is_inert(value))
        }
        _guard_values(guards, held, _DEPTH)


def _guard_values(guards: Guards, held: dict[Source, Any], depth: int) -> None:
    require = functools.partial(guards.require, portable=False, loose=False)
    for place, value in held.items():
        inner: dict[Source, Any] = {}
        if (value is not None and is_constant(value)) or isinstance(value, (Tensor, ModuleType, type)):
            continue
        if _is_inert(value):
            require("{1} is None or {0}({1})", _is_inert, place)
        elif type(value) is FunctionType:
            require("{0} is {1}", place, value)
            inner = {source: item for source, item in _variables(guards, value) if not callable(item)}
        elif isinstance(value, _CONTAINERS):
            require("len({0}) == {1}", place, len(value))
        else:
            require("type({0}) is {1}", place, type(value))
            fields = getattr(value, "__dict__", None)
            if type(fields) is dict and len(fields) <= _MAX_FIELDS and not isinstance(value, nn.Module):
                state = guards.attribute(place, "__dict__")
                require("len({0}) == {1}", state, len(fields))
                inner = {guards.item(state, name): item for name, item in fields.items()}
        if depth:
            _guard_values(guards, inner, depth - 1)


def _variables(guards: Guards, function: FunctionType) -> Iterator[tuple[Source, object]]:
    """The globals and outer variables that a function of the user's names."""
    scope = function.__globals__
    if not _is_library(scope.get("__name__")):
        for name in sorted(bytecode.names_used(function.__code__) & scope.keys()):
            yield guards.item(guards.constant(scope), name), scope[name]
        for cell in function.__closure__ or ():
            for value in gc.get_referents(cell):
                yield guards.attribute(guards.constant(cell), "cell_contents"), value


def _is_inert(value: Any) -> bool:
    """Whether it leads nowhere. A container goes by its newest item, so that a long log costs no more."""
    for _ in range(4):
        if not isinstance(value, _CONTAINERS) or not value:
            break
        value = next(reversed(value.values() if isinstance(value, dict) else value))
    return (
        value is None
        or isinstance(value, Tensor)
        or is_constant(value)
        or (isinstance(value, _CONTAINERS) and not value)
    )
