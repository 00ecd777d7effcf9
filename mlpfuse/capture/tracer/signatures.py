"""``inspect.signature`` for traced code, which may ask for the names of the parameters and nothing else."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from mlpfuse.capture.guards import Untraceable
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, referent


def _refuse(*_: Any) -> NoReturn:
    raise Untraceable("reads more of a signature than its names")


class _Partial:
    """What the real object would answer is not guessed."""

    __getattr__ = __repr__ = __eq__ = __hash__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]


class _Parameters(_Partial, Mapping[str, Any]):
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    __getitem__ = _refuse


class _Signature(_Partial):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.parameters = _Parameters(names)


def signature(callee: Any) -> Any:
    """``NotImplemented`` for all but a function or method whose code alone sets the names."""
    bound = type(callee) is types.MethodType
    function = callee.__func__ if bound else callee
    if type(function) is not ObjectProxy:
        return NotImplemented
    builder, real, source, _ = referent(function)
    guards = builder.guards
    if not inspect.isfunction(real) or vars(real):  # A decorator may claim another signature there.
        return NotImplemented
    guards.require("{0}.__code__ is {1} and not {0}.__dict__", source, real.__code__, portable=False)
    return _Signature(tuple(inspect.signature(types.MethodType(real, callee) if bound else real).parameters))
