"""Where each value that a trace read comes from, and what must still be true of it."""

from __future__ import annotations

import keyword
import traceback
from dataclasses import dataclass
from typing import Any

from mlpfuse.capture import places


class Untraceable(BaseException):
    """Ends a trace. Its message completes the sentence "The method ...".

    It is no ``Exception``, so that nothing between the tracer and the traced code swallows it.
    """

    def __init__(self, message: str, *where: places.Place) -> None:
        """``where`` is for code that was refused before it ran, and so is in no traceback."""
        super().__init__(message)
        self.places = where


class SideEffect(Untraceable):
    """The traced code was about to change something that outlives the call."""


def describe_failure(error: BaseException) -> str:
    """What ended a trace, worded as the message of an ``Untraceable`` is."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, Untraceable):
        return f"{error}{places.innermost([*frames, *error.places])}"
    text = next((arg for arg in error.args if type(arg) is str), "")  # The others may be proxies.
    cause = f"{type(error).__name__}: {text.partition(chr(10))[0][:80]}"
    return f"cannot be traced ({cause}){places.innermost(frames)}"


@dataclass(eq=False, slots=True)
class Source:
    """An expression that finds a value at the start of a call. Without a template it is a constant."""

    template: str  # For str.format. Text from the model only ever enters as a constant part.
    parts: tuple[Source, ...] = ()
    constant: Any = None
    portable: Source | None = None  # The same value by a slower way, which Dynamo can follow.
    pinned: bool = False  # Traced code holds the object, so a later read through it must not look it up anew.


@dataclass(eq=False, slots=True)
class Guard:
    """A condition under which a trace is valid."""

    template: str
    parts: tuple[Source, ...]
    portable: bool = True  # False where Dynamo cannot follow it, or has no need to.
    eager: bool = True  # False where another guard implies it, one that Dynamo cannot follow.
    # False where it is no use before the original: its failure gives no new chance to fuse, or it may well
    # fail at every call, as the length of a log does.
    loose: bool = True


def is_name(text: str) -> bool:
    """Whether the text can stand in code as an attribute or a keyword, and mean itself."""
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class Guards:
    """The guards of one trace, in the order of reading, so that each may rely on those before it."""

    def __init__(self) -> None:
        self.all: dict[tuple[str, tuple[Source, ...]], Guard] = {}
        self.dead_ends: list[Guard] = []  # Branches that led into code that could not be traced.
        self.derived: dict[object, Any] = {}  # What metadata propagation has found under these guards.
        self._sources: dict[Any, Source] = {}

    def constant(self, value: Any) -> Source:
        key = (type(value), value) if type(value) in (str, int) else id(value)
        if key not in self._sources:
            self._sources[key] = Source("", constant=value)
        return self._sources[key]

    def source(self, template: str, *parts: Any) -> Source:
        """Equal expressions are one object, which lets generated code evaluate each once."""
        key = (template, self._as_sources(parts))
        if key not in self._sources:
            self._sources[key] = Source(*key)
        return self._sources[key]

    def attribute(self, owner: Source, name: str) -> Source:
        if is_name(name):
            return self.source("{0}." + name, owner)
        return self.source("getattr({0}, {1})", owner, name)

    def member(self, module: Source, name: str) -> Source:
        """An entry of a module's ``__dict__``."""
        place = self.item(self.attribute(module, "__dict__"), name)
        place.portable = self.attribute(module, name)
        return place

    def item(self, container: Source, key: Any) -> Source:
        return self.source("{0}[{1}]", container, key)

    def require(self, template: str, *parts: Any, **kind: bool) -> Guard:
        key = (template, self._as_sources(parts))
        if key not in self.all:
            self.all[key] = Guard(template, key[1], **kind)
        return self.all[key]

    def _as_sources(self, parts: tuple[Any, ...]) -> tuple[Source, ...]:
        return tuple(part if type(part) is Source else self.constant(part) for part in parts)


def spell(source: Source) -> str:
    """The expression as text that is the same in every trace. It is for comparing, not for running."""
    if source.template:
        return source.template.format(*map(spell, source.parts))
    return repr(source.constant) if type(source.constant) in (str, int) else hex(id(source.constant))
