"""Puts the user's own functions and lines into the traceback of an error in generated code."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, TracebackType
from typing import Any

#: The global of generated code that has, for each line, the stack that it was traced from.
STACKS = "__mlpfuse_stacks__"


@dataclass(frozen=True)
class Position:
    code: CodeType
    offset: int
    line: int
    variables: dict[str, Any] = field(compare=False)  # Its globals.
    identity: int  # Of the code, which may be equal to that of another function.


Stack = tuple[Position, ...]


class _Unknown:
    __slots__ = ()

    def __repr__(self) -> str:
        return "<optimized out>"


def add_user_frames(error: BaseException) -> None:
    """After the frame of the variant that the caller ran. A variant further down has had its turn."""
    entry = error.__traceback__
    while entry is not None and STACKS not in entry.tb_frame.f_globals:
        entry = entry.tb_next
    if entry is None:
        return
    for position in reversed(entry.tb_frame.f_globals[STACKS][entry.tb_lineno - 1]):
        if frame := _frame_of(position):
            entry.tb_next = TracebackType(entry.tb_next, frame, position.offset, position.line)


def _frame_of(position: Position) -> FrameType | None:
    """Only a call makes a frame. With no globals and useless arguments, it fails before it has any effect."""
    code, unknown = position.code, _Unknown()
    if code.co_flags & inspect.CO_GENERATOR:
        return None
    variables: dict[str, Any] = {"__builtins__": {}}
    function = FunctionType(code, variables, closure=tuple(CellType() for _ in code.co_freevars))
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    try:
        function(*[unknown] * code.co_argcount, **dict.fromkeys(keywords, unknown))
    except Exception:
        entry = sys.exc_info()[2].tb_next  # type: ignore[union-attr]
        variables.update(position.variables)
        return entry.tb_frame if entry else None
    return None
