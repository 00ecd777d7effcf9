"""Gives traced code a proxy for each value that it reads, and guards on what it read."""

from __future__ import annotations

import functools
import math
import types
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlpfuse.capture import instance
from mlpfuse.capture.guards import Source, Untraceable, spell
from mlpfuse.capture.tracer.object_proxy import (
    FROZEN,
    Builder,
    ObjectProxy,
    Referent,
    is_constant,
    is_from_torch,
    is_singleton,
    referent,
)
from mlpfuse.capture.tracer.recorder import Recorder

MAX_ITEMS = 4096  # In one container, each of which costs a guard at every call.
MAX_VALUES = 3  # A number that has had more values than this is no longer taken for a constant.

_CONTAINERS: dict[type, type] = {list: list, dict: dict, OrderedDict: dict, set: set, frozenset: set}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.ModuleType, type)
_SYMBOLIC = (torch.SymInt, torch.SymFloat)

#: For each place where a trace read a number, the values that it has had.
History = dict[str, set[Any]]


def join(*names: Any) -> str:
    return ".".join(str(name) for name in names if name != "")


class VariableBuilder(Builder):
    def __init__(self, history: History) -> None:
        self.recorder = Recorder()
        self.guards = self.recorder.guards
        self._history = history
        self._proxies: dict[Any, Any] = {}
        self._registries: set[int] = set()
        self.own_names: dict[int, str] = {}  # By id, for parameters that the caller hands back in a dict.
        self.recorder.journals.append(self._proxies)

    def release(self) -> None:
        """Let go of the call's tensors now. The graph is full of cycles, so it waits for the collector."""
        for node in self.recorder.givens:
            node.meta.clear()
        for journal in self.recorder.journals:
            journal.clear()

    # Values

    def wrap(self, value: Any, source: Source, name: str = "", *, op: str = "get_attr") -> Any:
        """The proxy for a value, guarded as far as traced code can tell it from another."""
        kind, require = type(value), self.guards.require
        if isinstance(value, Tensor):
            require("isinstance({0}, {1})", source, Tensor)
            name = (
                name
                if id(value) not in self.own_names or _root(source) == "self"
                else self.own_names[id(value)]
            )
            return self.recorder.given(op, source, value, name=name, tensor=True)
        if is_singleton(value):
            require("{0} is {1}", source, value)
            return value
        if kind in _SYMBOLIC or (kind in (int, float) and self._varies(source, value)):
            require("type({0}) is {1}", source, kind, portable=kind not in _SYMBOLIC)
            return self.recorder.given(op, source, value, pure=True)
        if is_constant(value):
            same = "{0} == {2}" if value == value else "{0} != {0}"
            require("type({0}) is {1} and " + same, source, kind, value)
            return value
        if kind is tuple:
            require("type({0}) is tuple and len({0}) == {1}", source, len(value), loose=False)
            return tuple(self._items(value, source, name, op))
        if kind in (types.MethodType, instance.Method):
            function, owner = (self._part(value, source, part) for part in ("__func__", "__self__"))
            return types.MethodType(function, owner)
        if kind is functools.partial:
            require("type({0}) is {1}", source, kind)
            self._registries.add(id(value.keywords))  # They are part of the code, as defaults are.
            function, args, keywords = (self._part(value, source, p) for p in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        return self._proxy(value, source, name)

    def _part(self, value: Any, source: Source, name: str) -> Any:
        return self.wrap(getattr(value, name), self.guards.attribute(source, name))

    def _varies(self, source: Source, number: float) -> bool:
        values = self._history.setdefault(spell(source), set())
        if len(values) <= MAX_VALUES and not (isinstance(number, float) and math.isnan(number)):
            values.add(number)
        return len(values) > MAX_VALUES

    def _items(self, values: Sequence[Any], source: Source, name: str, op: str = "get_attr") -> list[Any]:
        _check_size(values)
        item = self.guards.item
        return [self.wrap(value, item(source, i), join(name, i), op=op) for i, value in enumerate(values)]

    def _proxy(self, value: Any, source: Source, name: str) -> Any:
        if _is_made_for_the_call(value, source):  # Holding it would keep the tensors of its closure alive.
            test = "{0}.__code__ is {1} and {0}.__globals__ is {2}"
            self.guards.require(test, source, value.__code__, value.__globals__)
        elif isinstance(value, _CODE):
            if source.template:
                self._guard_code(value, source)
            source = self.guards.constant(value)
        if id(value) in self._proxies:
            known = self._proxies[id(value)]
            if referent(known).source is not source:
                self.guards.require("{0} is {1}", source, referent(known).source)
            return known
        if source.template:
            self.guards.require("type({0}) is {1}", source, type(value))
        seen, source.pinned = Referent(self, value, source, name), True
        plain = _CONTAINERS.get(type(value))
        if not plain and not isinstance(value, (nn.Module, *_CODE)):  # Code may tell sentinels apart by `is`.
            for other in self._proxies.get(type(value), ()):
                self.keep_apart(seen, other)
            self._proxies.setdefault(type(value), deque(maxlen=8)).append(seen)
        proxy = self._proxies[id(value)] = self._freeze(seen, plain) if plain else ObjectProxy(seen)
        return proxy

    def _guard_code(self, value: Any, source: Source) -> None:
        """That a function, a class or a Python module is still the same."""
        guards, held = self.guards, bool(_root(source))
        owner = getattr(value, "__self__", None) if type(value) is types.BuiltinFunctionType else None
        bound = owner is not None and not isinstance(owner, types.ModuleType)
        test = "{0} == {1}" if bound else "{0} is {1}"  # A bound method is made anew at each read.
        guards.require(test, source, value, portable=held, loose=held or not is_from_torch(value))
        # Dynamo cannot compare every kind of global, and guards each kind in only some forms.
        if isinstance(value, type) and issubclass(value, nn.Module):
            guards.require("id({0}) == {1}", source, id(value), eager=False)
        elif not held:
            read = guards.attribute(source, "__name__") if isinstance(value, type) else source
            guards.require("{0} is not None", read, eager=False)
        if type(value) is types.FunctionType and value.__closure__ and not is_from_torch(value):
            constant = guards.constant(value)  # It takes closures of the same code for equal.
            constant.portable = constant.portable or source

    def keep_apart(self, one: Referent, other: Referent) -> None:
        if one.real is not other.real and type(one.real) is type(other.real):
            self.guards.require("{0} is not {1}", one.source, other.source)

    def _freeze(self, seen: Referent, kind: type) -> Any:
        _, real, source, name = seen
        _check_size(real)
        self.check_container(seen)
        structure = id(real) in self._registries
        if kind is list:
            self.guards.require("len({0}) == {1}", source, len(real), loose=False)
            content: Any = self._items(real, source, name)
        elif kind is set:
            if not all(map(is_constant, real)):
                raise Untraceable("reads a set of objects")
            content = frozenset(real)
            self.guards.require("{0} == {1}", source, content, loose=False)
        else:
            if not all(map(is_constant, real)):
                raise Untraceable("reads a dict whose keys are objects")
            self.guards.require("[*{0}] == {1}", source, list(real), portable=False, loose=structure)
            # As Dynamo guards it.
            self.guards.require("list({0}.keys()) == {1}", source, list(real), eager=False)
            item = self.guards.item
            content = {key: self.wrap(v, item(source, key), join(name, key)) for key, v in real.items()}
        frozen = FROZEN[kind](content)
        frozen._referent = seen
        return frozen

    def global_variable(self, variables: dict[str, Any], name: str) -> Any:
        source = self.guards.item(self.guards.constant(variables), name)
        self._check_unchanged(variables, name, variables[name])
        if isinstance(variables[name], types.ModuleType) and variables["__name__"].startswith("torch."):
            source = self.guards.constant(variables[name])  # PyTorch's own imports stay as they are.
        return self.wrap(variables[name], source, name)

    # What an opaque call may have changed since the guards were tested

    def check_container(self, seen: Referent) -> None:
        if not self.recorder.reach.calls:
            return
        items = seen.real.values() if isinstance(seen.real, dict) else seen.real
        holds_code = id(seen.real) in self._registries or (items and all(map(callable, items)))
        if not holds_code or self.recorder.reach.may_have_changed(seen.real):
            raise Untraceable(f"reads {seen.name or 'a container'} after a call that may have changed it")

    def next_item(self, seen: Referent, key: object, item: Any) -> Any:
        """What a loop that is under way gets from a container."""
        if not self.recorder.reach.may_have_changed(seen.real):
            return item
        if not isinstance(seen.real, dict):
            raise Untraceable(f"loops over {seen.name or 'a list'} while a call may change it")
        return self._late(seen.real[key], self.guards.item(seen.source, key), join(seen.name, key))

    def _late(self, value: object, source: Source, name: str) -> Any:
        why = self.recorder.reach.why_unsettled()
        return self.recorder.late(
            source, describe(value, name) | {"why": why} if isinstance(value, nn.Module) else {}
        )

    def _check_unchanged(self, owner: object, name: str, value: object) -> None:
        """For what belongs to no module. Data is never trusted after an opaque call, and code mostly is."""
        recorder = self.recorder
        if (
            not recorder.reach.calls
            or isinstance(value, (Tensor, types.ModuleType))
            or isinstance(owner, nn.Module)
        ):
            return
        if isinstance(owner, (types.ModuleType, type)):
            if callable(value) or _is_from_torch_or_math(owner):
                return
        elif callable(value):
            scope = type(owner) in (dict, types.CellType)
            if not (id(owner) in recorder.reach.reached if scope else recorder.reach.may_have_changed(owner)):
                return
        raise Untraceable(f"reads {name} after a call that may have changed it")


def describe(module: nn.Module, name: str) -> dict[str, Any]:
    """What a report needs to know about a module that is called as it is."""
    n_in, n_out = (vars(module).get(key) for key in ("in_features", "out_features"))
    widths = (n_in, n_out) if type(n_in) is int and type(n_out) is int else None
    return {"name": name, "module": type(module).__name__, "widths": widths}


def _is_from_torch_or_math(owner: types.ModuleType | type) -> bool:
    home = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    return home.partition(".")[0] in ("torch", "math", "numpy")


def _root(source: Source) -> str:
    """The argument at which the expression starts. Empty for a class, a function or a global."""
    while source.parts:
        source = source.parts[0]
    return source.template


def _is_made_for_the_call(value: Any, source: Source) -> bool:
    """A lambda or an inner function that the caller passes."""
    if type(value) is not types.FunctionType or _root(source) in ("", "self"):
        return False
    return "<" in value.__code__.co_qualname and not value.__globals__.get("__name__", "").startswith(
        "torch."
    )


def _check_size(container: Any) -> None:
    if len(container) > MAX_ITEMS:
        raise Untraceable(f"reads a container of more than {MAX_ITEMS:,} items")
