"""Read-only proxies for the objects that traced code can reach.

The code never holds a real module, list or global. So each read passes the tracer, which guards on it, and a
write ends the trace before it has happened.
"""

from __future__ import annotations

import builtins
import enum
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from mlpfuse.capture.guards import Guards, SideEffect, Source, Untraceable

_VALUES = {int, float, complex, str, bytes, range, torch.device, torch.Size}
_EFFECTS = ("print", "setattr", "delattr", "breakpoint")
_SINGLETONS = {type(None), bool, type(...), torch.dtype, torch.layout, torch.memory_format}


def is_singleton(value: Any) -> bool:
    kind = type(value)
    if kind is type:
        return value.__module__ == "builtins" and value not in (type, super, object)
    return kind in _SINGLETONS or issubclass(kind, enum.Enum)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, so that traced code may hold the real thing."""
    if type(value) in _VALUES or is_singleton(value):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), (numpy.number, numpy.bool_))


class _Record(NamedTuple):
    """It has the members that any has."""

    field: int


def is_record(kind: Any) -> bool:
    """Whether it is a named tuple with no code of its own, which traced code may then make."""
    if type(kind) is not type or kind.__bases__ != (tuple,) or not hasattr(kind, "_fields"):
        return False
    generated = kind.__new__.__module__ == f"namedtuple_{kind.__name__}"
    return generated and {*kind._fields, *vars(_Record)}.issuperset(vars(kind))


def is_from_torch(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "torch"


class Builder(Protocol):
    """What answers for the proxies."""

    guards: Guards

    def attribute(self, proxy: ObjectProxy, name: str) -> Any: ...
    def call(self, callee: ObjectProxy, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def special(self, proxy: ObjectProxy, name: str, *args: Any) -> Any: ...
    def global_variable(self, variables: dict[str, Any], name: str) -> Any: ...
    def keep_apart(self, one: Referent, other: Referent) -> None: ...
    def check_container(self, seen: Referent) -> None: ...
    def next_item(self, seen: Referent, key: object, item: Any) -> Any: ...


class Referent(NamedTuple):
    """What a proxy stands for."""

    builder: Builder
    real: Any
    source: Source
    name: str  # The path from the traced module, for reports.


def referent(proxy: Any) -> Referent:
    return object.__getattribute__(proxy, "_referent")


class ObjectProxy:
    """Stands for a module, a function, a class or any other object."""

    __slots__ = ("_referent",)

    def __init__(self, seen: Referent) -> None:
        object.__setattr__(self, "_referent", seen)

    def __getattribute__(self, name: str) -> Any:
        return referent(self).builder.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise SideEffect(f"assigns the attribute {name}")

    def __delattr__(self, name: str) -> None:
        raise SideEffect(f"deletes the attribute {name}")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise SideEffect("changes a container")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return referent(self).builder.call(self, args, kwargs)

    def __bool__(self) -> bool:
        kind = type(referent(self).real)
        name = next((name for name in ("__bool__", "__len__") if hasattr(kind, name)), None)
        return name is None or bool(referent(self).builder.special(self, name))

    def __len__(self) -> int:
        return int(referent(self).builder.special(self, "__len__"))

    def __reversed__(self) -> Any:
        return reversed(list(self))  # type: ignore[call-overload]

    def __contains__(self, item: Any) -> bool:
        if hasattr(type(referent(self).real), "__contains__"):
            return bool(referent(self).builder.special(self, "__contains__", item))
        return item in list(self)  # type: ignore[call-overload]

    def __eq__(self, other: object) -> bool:
        real = referent(self).real
        if self is not other and type(real).__eq__ is not object.__eq__ and not callable(real):
            raise Untraceable(f"compares a {type(real).__name__}")
        if self is not other and type(other) is ObjectProxy:
            referent(self).builder.keep_apart(referent(self), referent(other))
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        raise Untraceable("turns an object into text")

    def __or__(self, other: Any) -> tuple[Any, ...]:
        """A union of classes, for ``isinstance``."""
        if not isinstance(referent(self).real, type):
            raise Untraceable("uses | on an object")
        return (self, other)

    __ror__ = __or__


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args: referent(self).builder.special(self, name, *args)


for _name in ("__iter__", "__getitem__"):
    setattr(ObjectProxy, _name, _special(_name))


class Frozen:
    """A copy of a list, dict or set that holds proxies and cannot be changed."""

    _referent: Referent
    _original: type


def _refuse(self: Frozen, *args: Any, **kwargs: Any) -> None:
    raise SideEffect(f"changes a {self._original.__name__} that outlives the call")


def _checked(read: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Frozen, *args: Any) -> Any:
        self._referent.builder.check_container(self._referent)
        return read(self, *args)

    return method


class _View(list[Any]):
    """The values or items of a frozen dict. A loop over a real one sees what changes meanwhile."""

    def __init__(self, frozen: Any, *, keyed: bool) -> None:
        super().__init__(dict.items(frozen) if keyed else dict.values(frozen))
        self._frozen, self._keyed = frozen, keyed

    def __iter__(self) -> Iterator[Any]:
        seen = referent(self._frozen)
        for key, item in dict.items(self._frozen):
            value = seen.builder.next_item(seen, key, item)
            yield (key, value) if self._keyed else value


def _list_items(frozen: Any) -> Iterator[Any]:
    seen = referent(frozen)
    for item in list.__iter__(frozen):
        yield item
        seen.builder.next_item(seen, None, None)


_LOOPS: dict[tuple[type, str], Callable[..., Any]] = {
    (list, "__iter__"): _list_items,
    (dict, "values"): lambda frozen: _View(frozen, keyed=False),
    (dict, "items"): lambda frozen: _View(frozen, keyed=True),
}


def _frozen(kind: type) -> type:
    writes = "append extend insert pop popitem remove discard clear sort reverse update setdefault add"
    writes += " difference_update intersection_update symmetric_difference_update"
    writes += " __setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__"
    reads = "__iter__ __reversed__ __len__ __getitem__ __contains__ __eq__ __add__ get keys values items copy"
    members: dict[str, Any] = {name: _refuse for name in writes.split() if hasattr(kind, name)}
    members |= {
        name: _checked(_LOOPS.get((kind, name)) or getattr(kind, name))
        for name in reads.split()
        if hasattr(kind, name)
    }
    return type(kind.__name__, (Frozen, kind), {**members, "_original": kind})


FROZEN: dict[type, type] = {kind: _frozen(kind) for kind in (list, dict, set)}


class Namespace(dict[str, Any]):
    """The globals of a traced function."""

    def __init__(self, builder: Builder, function: Any, replaced: dict[str, Any]) -> None:
        super().__init__(__builtins__=replaced)
        self.builder, self.replaced = builder, replaced
        self.real, self.code = function.__globals__, function.__code__

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            return self.builder.global_variable(self.real, name)
        if name in self.replaced:
            return self.replaced[name]
        if hasattr(builtins, name):
            raise (SideEffect if name in _EFFECTS else Untraceable)(f"calls {name}()")
        raise KeyError(name)
