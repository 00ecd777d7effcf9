"""Looks up the attributes of proxied objects as Python would, with guards on each step of the lookup."""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mlpfuse.capture import instance, private
from mlpfuse.capture.bytecode import STACK_READERS
from mlpfuse.capture.guards import SideEffect, Source, Untraceable
from mlpfuse.capture.tracer.builder import History, VariableBuilder, join
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, is_from_torch, referent

_ABSENT = object()


class AttributeBuilder(VariableBuilder):
    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._class_dicts: dict[type, Mapping[str, Any]] = {}
        self.renormed: dict[int, NodeProxy] = {}  # By module, the weight that its hook has just made.
        self.recorder.journals.append(self.renormed)

    def attribute(self, proxy: ObjectProxy, name: str) -> Any:
        _, real, source, path = referent(proxy)
        if name == "__class__":
            return self.class_of(proxy)
        if name in STACK_READERS:
            raise SideEffect(f"calls {name}()")
        if isinstance(real, type):
            return self._class_attribute(proxy, real, name)
        member = _find(type(real), name)
        own = getattr(real, "__dict__", {})
        if isinstance(real, nn.Module) and self._is_unsettled(real, name, member):
            return self._read_late(real, source, path, name)
        if isinstance(member, property) or (_binds(member) and not instance.overrides(real, name)):
            if hasattr(real, "__dict__") and _binds(member):
                self.guard_not_overridden(real, source, name)
            return self.bind(proxy, type(real), name)
        if isinstance(real, nn.Module):
            found = self._module_attribute(real, source, path, name, member)
            if found is not _ABSENT:
                return found
        elif isinstance(member, functools.cached_property) and name not in own:
            raise Untraceable(f"computes the cached property {name}")
        elif isinstance(real, (dict, list, tuple)) and isinstance(member, types.MethodDescriptorType):
            return getattr(self._content(proxy), name)
        descriptor = name not in own and hasattr(type(member), "__get__")
        if descriptor and type(member).__module__ not in ("builtins", "collections", "_collections"):
            raise Untraceable(f"reads {name} through a descriptor")
        value = getattr(real, name, _ABSENT)
        if real is math and type(value) is float:
            return value
        self._check_unchanged(real, name, value)
        if value is _ABSENT:
            self.guards.require("not hasattr({0}, {1})", source, name)
            raise AttributeError(name)
        return self.wrap(value, self.guards.attribute(source, name), join(path, name))

    def state(self, module: Source) -> Source:
        return self.guards.attribute(module, "__dict__")

    def guard_not_overridden(self, thing: object, source: Source, name: str) -> None:
        guards, state = self.guards, self.state(source)
        if name not in vars(thing):
            guards.require("{1} not in {0}", state, name, portable=False, loose=False)
            if inspect.isfunction(function := _find(type(thing), name)):
                guards.require("{0}.__func__ is {1}", guards.attribute(source, name), function, eager=False)
            return
        guards.require("{0}.get({1}) is {0}.hidden.get({1})", state, name, portable=False, loose=False)
        guards.require("{0}.func is {1}", guards.attribute(source, name), vars(thing)[name].func, eager=False)

    def _module_attribute(self, module: nn.Module, source: Source, path: str, name: str, member: Any) -> Any:
        """Read straight from the module's dicts, which is ten times as fast as ``Module.__getattr__``."""
        guards, own = self.guards, vars(module)
        if type(module).__getattribute__ is not object.__getattribute__:
            raise Untraceable("uses a module that defines __getattribute__")
        if name == "weight" and id(module) in self.renormed:
            return self.renormed[id(module)]
        if name in own:
            if name in private.REGISTRIES:
                self._registries.add(id(own[name]))
                return self.wrap(own[name], guards.member(source, name), path)
            self._guard_not_shadowed(type(module), name)
            return self.wrap(own[name], guards.member(source, name), join(path, name))
        if member is not _ABSENT:
            return _ABSENT
        self._guard_not_shadowed(type(module), name)
        if not private.is_pytorchs(type(module).__getattr__):
            return self.special(self.wrap(module, source, path), "__getattr__", name)
        self._guard_not_shadowed(type(module), "__getattr__")
        guards.require(
            "{0}.__getattr__ is {1}", nn.Module, nn.Module.__getattr__, portable=False, loose=False
        )
        return self.registered(module, source, path, name)

    def _guard_not_shadowed(self, kind: type, name: str) -> None:
        """An attribute of the class comes before a child, and a property before any attribute."""
        guards = self.guards
        for base in kind.__mro__:
            members = self._class_dicts.setdefault(base, vars(base))
            if name in members and base is not nn.Module:
                member = guards.item(guards.constant(members), name)
                guards.require("type({0}) is {1}", member, type(members[name]), portable=False, loose=False)
                return
            if base not in nn.Module.__mro__:
                guards.require("{1} not in {0}", members, name, portable=False, loose=False)

    def registered(self, module: nn.Module, source: Source, path: str, name: str) -> Any:
        """A parameter, buffer or child."""
        guards, own = self.guards, vars(module)
        for registry in private.REGISTRIES:
            if name in own[registry]:
                guards.require("{1} not in {0}", self.state(source), name, portable=False, loose=False)
                place, value = guards.item(guards.member(source, registry), name), own[registry][name]
                if private.is_pytorchs(_find(type(module), "__getattr__")):
                    place.portable = guards.attribute(source, name)
                if isinstance(value, Tensor):
                    guards.require("{0} is not None", place, loose=False)
                    return self.recorder.given("get_attr", place, value, name=join(path, name), tensor=True)
                return self.wrap(value, place, join(path, name))
        return _ABSENT

    def _class_attribute(self, proxy: ObjectProxy, kind: type, name: str) -> Any:
        member = _find(kind, name)
        if isinstance(member, classmethod):
            return types.MethodType(self._member(kind, name, member), proxy)
        value = getattr(kind, name, _ABSENT)
        self._check_unchanged(kind, name, value)
        if value is _ABSENT:
            self.guards.require("not hasattr({0}, {1})", kind, name)
            raise AttributeError(name)
        return self.wrap(value, self.guards.attribute(self.guards.constant(kind), name), name)

    def bind(self, proxy: ObjectProxy, kind: type, name: str) -> Any:
        """A method or property that ``kind`` has, applied to an instance."""
        member = _find(kind, name)
        function = self._member(kind, name, member)
        if isinstance(member, property):
            if not is_from_torch(member.fget):  # In no other form does Dynamo guard a property.
                self.guards.require(
                    "id({0}) == {1}",
                    self.guards.attribute(self.guards.constant(kind), name),
                    id(member),
                    eager=False,
                )
            return function(proxy)
        if isinstance(member, staticmethod):
            return function
        return types.MethodType(function, self.class_of(proxy) if isinstance(member, classmethod) else proxy)

    def _member(self, kind: type, name: str, member: Any) -> Any:
        source = self.guards.attribute(self.guards.constant(kind), name)
        if isinstance(member, (property, classmethod)):
            part = "fget" if isinstance(member, property) else "__func__"
            return self.wrap(getattr(member, part), self.guards.attribute(source, part))
        if not _binds(member):
            raise Untraceable(f"uses {kind.__name__}.{name}, which is not written in Python")
        return self.wrap(getattr(kind, name), source)

    def class_of(self, proxy: ObjectProxy) -> Any:
        kind = type(referent(proxy).real)
        return self.wrap(kind, self.guards.constant(kind))

    def special(self, proxy: ObjectProxy, name: str, *args: Any) -> Any:
        """``len``, ``iter``, indexing and the like."""
        real = referent(proxy).real
        member = _find(type(real), name)
        if inspect.isfunction(member):
            return self.bind(proxy, type(real), name)(*args)
        return getattr(self._content(proxy), name)(*args)

    def _content(self, proxy: ObjectProxy) -> Any:
        """The items of an instance of a subclass of a built-in container."""
        seen = referent(proxy)
        if isinstance(seen.real, tuple):
            self.guards.require("len({0}) == {1}", seen.source, len(seen.real), loose=False)
            return tuple(self._items(seen.real, seen.source, seen.name))
        for kind in (dict, list):
            if isinstance(seen.real, kind):
                return self._freeze(seen, kind)
        raise Untraceable(f"looks into a {type(seen.real).__name__}")

    def _is_unsettled(self, module: nn.Module, name: str, member: object) -> bool:
        """Whether only the real call can tell this attribute. Tensors are always read when they are used."""
        if not self.recorder.reach.calls or name in private.REGISTRIES or isinstance(member, property):
            return False
        of_class = member is not _ABSENT and not _binds(member) and name not in vars(module)
        holders = (module, *(type(module).__mro__ if of_class else ()))
        changed = any(map(self.recorder.reach.may_have_changed, holders))
        return changed and not isinstance(getattr(module, name, None), Tensor)

    def _read_late(self, module: nn.Module, source: Source, path: str, name: str) -> Any:
        if not hasattr(module, name):
            raise Untraceable(f"reads {name} after a call that may have changed it")
        return self._late(getattr(module, name), self.guards.attribute(source, name), join(path, name))


def _find(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _binds(member: Any) -> bool:
    return isinstance(member, (types.FunctionType, staticmethod, classmethod))
