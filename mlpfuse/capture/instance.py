"""Methods that live on one module, unseen by whatever copies or saves its ``__dict__``.

Python finds an instance's attribute without asking the dict's class, while ``copy``, ``update``, pickle and
loops all ask it. So a subclass of dict can hold entries that only attribute access finds.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from mlpfuse.capture import private


class Owner:
    """A weak reference to a module. A strong one would keep its weights until the garbage collector runs."""

    def __init__(self, module: nn.Module) -> None:
        self.ref = weakref.ref(module)
        self.kind = type(module)
        self.attributes: Callable[[], dict[str, Any] | None] = dict

    def module(self) -> nn.Module:
        """Once the module is gone, an equal one, since a method may outlive it."""
        module = self.ref()
        if module is None:
            module = object.__new__(self.kind)
            object.__setattr__(module, "__dict__", self.attributes())
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> Owner:
        replica = copy.deepcopy(self.module(), memo)  # This may come back here.
        return memo.get(id(self)) or Owner(replica)


class Method(functools.partial[Any]):
    """Calls a stub with the owner, the name and the rest, and looks like the class's own bound method.

    It is a partial because Dynamo follows one, and because calling one takes no frame.
    """

    __slots__ = ()

    def _plain(self) -> Any:
        owner, name, *_ = self.args
        return bind(owner.module(), name)

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__" and private.inside_dynamo():  # There it does not pass for a method.
            return inspect.signature(self._plain())
        return getattr(self._plain(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Dynamo would take a bound method apart, and so go round the stub."""
        return Method if private.inside_dynamo() else type(self._plain())

    __doc__ = property(lambda self: self._plain().__doc__)  # type: ignore[assignment]
    __module__ = property(lambda self: self._plain().__module__)  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return self._plain() == other

    def __hash__(self) -> int:
        return hash(self._plain())

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> Any:
        return self._plain().__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Method:
        args = [copy.deepcopy(arg, memo) for arg in self.args]
        return memo.get(id(self)) or Method(self.func, *args)


def bind(module: nn.Module, name: str) -> Any:
    """What the module's class gives for this name."""
    for base in type(module).__mro__:
        if name in vars(base):
            member = vars(base)[name]
            return member.__get__(module, type(module)) if hasattr(type(member), "__get__") else member
    raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")


class InstanceDict(dict[str, Any]):
    """The ``__dict__`` of an optimized module."""

    __slots__ = ("__weakref__", "hidden", "owner")

    def __init__(self, module: nn.Module, owner: Owner, hidden: dict[str, Any]) -> None:
        """It takes the place of the module's own. An attribute that the module has wins over a hidden one."""
        super().__init__(hidden | vars(module))
        self.owner, self.hidden = owner, hidden
        owner.attributes = weakref.ref(self)
        object.__setattr__(module, "__dict__", self)

    def hides(self, name: str) -> bool:
        return name in self.hidden and self.get(name) is self.hidden[name]

    def drop(self, name: str) -> None:
        if self.hides(name):
            del self[name], self.hidden[name]

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in list(super().items()) if not self.hides(name)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __del__(self) -> None:
        """Leave the attributes to the methods. Unless someone still holds one, all are freed at once."""
        remains = self.copy()
        self.owner.attributes = lambda: remains
        for name in list(self.hidden):  # The collector may yet find the module alive, through those remains.
            self.drop(name)


def optimized(module: object) -> InstanceDict | None:
    attributes = getattr(module, "__dict__", None)
    return attributes if type(attributes) is InstanceDict else None


def drop(module: nn.Module, name: str) -> None:
    if (attributes := optimized(module)) is not None:
        attributes.drop(name)


def overrides(thing: object, name: str) -> bool:
    """Whether the object has an attribute of its own by this name, other than an optimized method."""
    attributes = optimized(thing)
    return name in getattr(thing, "__dict__", ()) and not (attributes is not None and attributes.hides(name))


def dispatches(module: object, function: object) -> bool:
    """Whether this function is that of one of the module's optimized methods."""
    attributes = optimized(module)
    return attributes is not None and any(
        attributes.hides(name) and getattr(type(module), name, None) is function for name in attributes.hidden
    )
