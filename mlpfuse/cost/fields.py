"""Reading JSON with errors that name the file and the field."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeVar

from mlpfuse.cost.table import TableError

_MAX_NUMBER = 2**53

T = TypeVar("T")


class Fields:
    """A JSON object. Its values are read by functions that raise ``ValueError``; a null is no value."""

    def __init__(self, values: object, source: str, path: str = "") -> None:
        if not isinstance(values, dict):
            where = path.rstrip(".") or "the top level"
            raise TableError(f"{source}: {where}: expected an object, found {_shown(values)}")
        self.values: dict[str, object] = values
        self.source, self.path = source, path

    @classmethod
    def parse(cls, data: bytes, source: str) -> Fields:
        """UTF-8, 16 and 32 are read, with or without a BOM."""
        if not data.strip():
            raise TableError(f"{source}: the file is empty")
        try:
            values = json.loads(data, object_pairs_hook=_unique)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise TableError(f"{source}: {where}: not valid JSON, or cut short ({error.msg})") from None
        except UnicodeDecodeError as error:
            raise TableError(f"{source}: byte {error.start}: not Unicode text; save it as UTF-8") from None
        except RecursionError:
            raise TableError(f"{source}: nested too deeply to be a table") from None
        except ValueError as error:
            raise TableError(f"{source}: {error}") from None
        return cls(values, source)

    def error(self, name: str, problem: str) -> TableError:
        return TableError(f"{self.source}: {self.path}{name}: {problem}")

    def get(self, name: str, read: Callable[[object], T], default: T | None = None) -> T:
        """Without a default, the field must be there."""
        value = self.optional(name, read)
        if value is not None:
            return value
        if default is None:
            raise self.error(name, "missing")
        return default

    def optional(self, name: str, read: Callable[[object], T]) -> T | None:
        value = self.values.get(name)
        try:
            return None if value is None else read(value)
        except ValueError as problem:
            raise self.error(name, f"{problem}; found {_shown(value)}") from None

    def child(self, name: str, *, required: bool = True) -> Fields:
        values = self.get(name, _object, None if required else dict[str, object]())
        return Fields(values, self.source, f"{self.path}{name}.")

    def children(self, name: str, *, required: bool = True) -> Iterator[Fields]:
        for index, value in enumerate(self.get(name, items, None if required else list[object]())):
            yield Fields(value, self.source, f"{self.path}{name}[{index}].")

    def besides(self, *names: str) -> dict[str, object]:
        return {name: value for name, value in self.values.items() if name not in names}


def _shown(value: object) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    if len(values) < len(pairs):
        twice = next(name for name, after in pairwise(sorted(name for name, _ in pairs)) if name == after)
        raise ValueError(f"the field {_shown(twice)} is given twice in one object")
    return values


def _of_type(kind: type[T], words: str) -> Callable[[object], T]:
    def read(value: object) -> T:
        if not isinstance(value, kind):
            raise ValueError(f"expected {words}")
        return value

    return read


text, flag = _of_type(str, "text"), _of_type(bool, "true or false")
items: Callable[[object], list[object]] = _of_type(list, "a list")
_object: Callable[[object], dict[str, object]] = _of_type(dict, "an object")


def number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= _MAX_NUMBER:
        raise ValueError("expected a finite number, 0 or more")
    return float(value)


def whole(value: object) -> int:
    if not (found := number(value)).is_integer():
        raise ValueError("expected a whole number")
    return int(found)


def count(value: object) -> int:
    if (found := whole(value)) < 1:
        raise ValueError("expected 1 or more")
    return found
