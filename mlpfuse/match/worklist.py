"""Recursive definitions over a graph, evaluated without recursion, since a graph may be of any depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


class _Missing(BaseException):
    pass


def need(results: dict[Key, Result], key: Key, work: Callable[[], Result]) -> Result:
    """In place of a recursive call, under ``solve``. Its caller starts over once the work is done."""
    if key not in results:
        raise _Missing(results, key, work)
    return results[key]


def solve(goal: Callable[[], Result]) -> Result:
    waiting: list[Any] = [({}, None, goal)]
    while waiting:
        results, key, work = waiting[-1]
        try:
            results[key] = work()
            waiting.pop()
        except _Missing as missing:
            waiting.append(missing.args)
    return results[key]
