"""What a function's bytecode does that proxies cannot notice."""

from __future__ import annotations

import dis
import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FrameType

from mlpfuse.capture.guards import SideEffect, Untraceable

_PADDING = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_UNCONDITIONAL = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_CONSTANT = "<constant>"
_SETTERS = {"setattr", "delattr", "train", "eval"}
#: These look at the stack of calls, where they must find the user's own frames.
STACK_READERS = {"breakpoint", "breakpointhook", "set_trace", "_getframe", "currentframe"}


@dataclass(frozen=True)
class IdentityTest:
    """An ``is`` or ``is not``, which asks the proxy nothing."""

    until: int  # Once the function is past this offset, the test cannot run again.
    parameter: str | None  # What is tested is this parameter as it was passed, or an attribute of it.
    for_none: bool


@dataclass(frozen=True)
class Facts:
    tests: tuple[IdentityTest, ...]
    has_effects: bool  # It assigns attributes or reads the stack, so its caller must be the original too.
    refusal: tuple[type[Untraceable], str, int] | None
    rewords: bool  # It has a try statement whose handlers all raise, as to give a clearer error.


@functools.lru_cache(maxsize=4096)
def facts(code: CodeType, nested: bool = False) -> Facts:
    """About this code and the comprehensions, lambdas and functions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    if not nested:  # Like its globals, the function's closure comes from outside the trace.
        steps = [_as_global(step, code) for step in steps]
    inner = [facts(const, True) for const in code.co_consts if isinstance(const, CodeType)]
    tests = _identity_tests(code, steps)
    for part in inner:
        tests += [IdentityTest(len(code.co_code), _shared(code, test), test.for_none) for test in part.tests]
    assigns = any(step.opname in ("STORE_ATTR", "DELETE_ATTR") for step in steps)
    assigns = assigns or not (_SETTERS | STACK_READERS).isdisjoint(code.co_names)
    may_reword = not (nested or code.co_flags & inspect.CO_GENERATOR)
    refusals = [_refusal(code, steps, may_reword), *(part.refusal for part in inner)]
    return Facts(
        tuple(tests),
        assigns or any(part.has_effects for part in inner),
        next(filter(None, refusals), None),
        any(_is_handler(steps, index) for index in range(len(steps))),
    )


def unpack_count(frame: FrameType) -> int | None:
    """The number of targets, where the frame is running ``a, b = value``."""
    opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return count if dis.opname[opcode] == "UNPACK_SEQUENCE" else None


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> frozenset[str]:
    inner = (names_used(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def is_understood() -> bool:
    """Whether this Python's bytecode still shows each thing that is looked for here."""

    def about(body: str) -> Facts:
        module = compile(f"def f(x, y):\n {body}", "<probe>", "exec")
        return facts(next(const for const in module.co_consts if isinstance(const, CodeType)))

    refused = ("global g; g = x", "try: x()\n except E: y()", "return x is y", "match x:\n  case [z]: y()")
    tested = ("if x is None: y()", "if x is not None: y()", "return x is None", "if x is True: y()")
    try:
        return (
            all(about(body).refusal for body in refused)
            and all([test.parameter for test in about(body).tests] == ["x"] for body in tested)
            and all(test.parameter is None for test in about("x = y()\n if x is None: y()").tests)
            and about("x.a = y").has_effects
            and about("try: x()\n except E: raise y").rewords
            and about("def g():\n  nonlocal x; x = y").refusal is not None
        )
    except Exception:
        return False


def _as_global(step: dis.Instruction, code: CodeType) -> dis.Instruction:
    outer = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
    return step._replace(opname="LOAD_GLOBAL") if outer else step


def _shared(code: CodeType, test: IdentityTest) -> str | None:
    return "self" if test.parameter == "self" and code.co_varnames[:1] == ("self",) else None


def _is_handler(steps: list[dis.Instruction], index: int) -> bool:
    return steps[index].opname == "PUSH_EXC_INFO" and steps[index + 1].opname != "WITH_EXCEPT_START"


def _always_raises(steps: list[dis.Instruction], start: int) -> bool:
    """Whether no way from this step leads to a return."""
    for index in (reached := [start]):
        step = steps[index]
        if step.opname.startswith("RETURN"):
            return False
        ahead = [index + 1] * (step.opname not in ("RERAISE", "RAISE_VARARGS", *_UNCONDITIONAL))
        if step.opcode in dis.hasjrel:
            ahead.append(next(at for at, one in enumerate(steps) if one.offset >= step.argval))
        reached += (at for at in ahead if at not in reached)
    return True


def _refusal(
    code: CodeType, steps: list[dis.Instruction], may_reword: bool
) -> tuple[type[Untraceable], str, int] | None:
    for index, step in enumerate(steps):
        name = step.opname
        lines = (one.positions and one.positions.lineno for one in steps[index : index + 3])
        line = next(filter(None, lines), code.co_firstlineno)
        outer = name in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        if outer or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return SideEffect, f"assigns the outer variable {step.argval}", line
        if _is_handler(steps, index) and not (may_reword and _always_raises(steps, index)):
            return Untraceable, "has a try statement", line
        if name.startswith("MATCH_"):
            return Untraceable, "has a match statement with patterns", line
        if name == "IS_OP" and _CONSTANT not in _operands(steps, index):
            return Untraceable, "compares two variables with `is`", line
    return None


def _identity_tests(code: CodeType, steps: list[dis.Instruction]) -> list[IdentityTest]:
    loops = [(step.argval, step.offset) for step in steps if step.opcode in dis.hasjrel]
    parameters = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "self"}
    tests = []
    for index, step in enumerate(steps):
        if step.opname == "IS_OP":
            tested = [root for root in _operands(steps, index) if root != _CONSTANT]
        elif step.opname.startswith("POP_JUMP") and step.opname.endswith("_NONE"):
            tested = [root for root in [_operand(steps, index)[0]] if root != _CONSTANT]
        else:
            continue
        for_none = step.opname != "IS_OP" or steps[index - 1].argval is None
        until = max([step.offset, *(end for start, end in loops if start <= step.offset <= end)])
        for root in tested:
            untouched = root in parameters and not any(_stores(s, root) for s in steps if s.offset <= until)
            tests.append(IdentityTest(until, root if untouched else None, for_none))
    return tests


def _stores(step: dis.Instruction, name: str | None) -> bool:
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return "STORE_" in step.opname and step.opname != "STORE_ATTR" and name in names


def _operands(steps: list[dis.Instruction], index: int) -> tuple[str | None, str | None]:
    right, start = _operand(steps, index)
    return (None if right is None else _operand(steps, start)[0]), right


def _operand(steps: list[dis.Instruction], end: int) -> tuple[str | None, int]:
    """The variable at the root of the ``a.b.c`` that ends before a step, and where it starts."""
    start = end - 1
    while steps[start].opname == "LOAD_ATTR":
        start -= 1
    first = steps[start]
    if any(step.is_jump_target for step in steps[start + 1 : end + 1]):
        return None, start
    if first.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_GLOBAL"):
        return _CONSTANT, start
    if first.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and isinstance(first.argval, str):
        return first.argval, start
    return None, start
