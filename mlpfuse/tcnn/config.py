"""Reading a JSON config as tinycudann does: names in any letter case, and unknown keys passed over."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NoReturn


@dataclass(frozen=True)
class Config:
    path: str  # For errors.
    values: Mapping[str, object]

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise ValueError(f"{self.path} must be a dict, not {type(self.values).__name__}")

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, wanted: str) -> NoReturn:
        given = f"not {self.values[key]!r:.80}" if key in self else "and is missing"
        raise ValueError(f"{self.path}[{key!r}] must be {wanted}, {given}")

    def name(self, key: str, default: str, choices: Iterable[str]) -> str:
        """Spelled as in ``choices``."""
        known, given = {choice.lower(): choice for choice in choices}, self.values.get(key, default)
        if not isinstance(given, str) or given.lower() not in known:
            self.refuse(key, f"one of {', '.join(known.values())}")
        return known[given.lower()]

    def integer(self, key: str, default: int, low: int, high: int) -> int:
        given = self.values.get(key, default)
        if not (is_number(given) and low <= given <= high and given % 1 == 0):  # type: ignore[operator]
            self.refuse(key, f"a whole number from {low} to {high}")
        return int(given)  # type: ignore[call-overload]

    def number(self, key: str, default: float) -> float:
        if not is_number(given := self.values.get(key, default)):
            self.refuse(key, "a finite number")
        return float(given)  # type: ignore[arg-type]

    def nested(self, key: str) -> list[Config]:
        given = self.values.get(key)
        if not isinstance(given, (list, tuple)) or not given:
            self.refuse(key, "a list of encodings")
        return [Config(f"{self.path}[{key!r}][{at}]", one) for at, one in enumerate(given)]


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and -math.inf < value < math.inf  # type: ignore[operator]
