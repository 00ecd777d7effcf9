"""A kernel's source: the C++ files beside this one, and a header of constants made from its plan."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, fields, is_dataclass
from typing import Any

WARPGROUP_THREADS = 128
TILE = 64
LINE_BYTES = 16
#: Of the registers that matmuls cannot use, about this many are free to hold the next tile.
IDLE_REGISTERS = 8

_TYPES = {bool: "bool", int: "int", str: "const char*"}


@dataclass(frozen=True)
class Build:
    """``name`` is that of a ``.cu`` file. ``plan`` is the text of the header of its constants."""

    name: str
    plan: str
    threads: int
    shared_bytes: int
    forms: str = ""  # The functions of its activations.

    @classmethod
    def of(
        cls, name: str, constants: dict[str, Any], threads: int, shared_bytes: int = 0, forms: str = ""
    ) -> Build:
        return cls(name, header(constants | {"THREADS": threads}), threads, shared_bytes, forms)

    @property
    def symbol(self) -> str:
        return f"hopper_{self.name}"

    @property
    def text(self) -> str:
        return files()[f"{self.name}.cu"]

    @property
    def headers(self) -> dict[str, str]:
        shared = {name: text for name, text in files().items() if not name.endswith(".cu")}
        return shared | {"plan.h": self.plan, "forms.h": self.forms}


#: Turns each build into something with ``launch(blocks, *fields)``.
Load = Callable[[Mapping[str, Build]], dict[str, Any]]


@dataclass(frozen=True)
class Piece:
    """A part of the packed weights that passes through the ring."""

    line: int
    lines: int


def operand_registers(warpgroups: int) -> int:
    """How many registers of each thread matmuls can use, with this many warpgroups on a multiprocessor."""
    # ptxas keeps the first 24 and the last few for the rest of the kernel.
    return min(256, 65536 // (warpgroups * WARPGROUP_THREADS) // 8 * 8) - 32


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if is_dataclass(value) and not isinstance(value, type):
        return _literal(astuple(value))
    if isinstance(value, str):
        assert value.isidentifier()  # The package's own names, never a user's text.
        return f'"{value}"'
    return str(int(value))


def header(constants: dict[str, Any]) -> str:
    """Flags become macros, integers constants, tuples arrays, and the dataclasses in them structs."""
    lines = []
    for name, value in constants.items():
        if isinstance(value, bool):
            lines.append(f"#define {name} {value:d}")
        elif isinstance(value, int):
            lines.append(f"constexpr int {name} = {value};")
        else:
            kind = type(value[0])
            if is_dataclass(kind):
                members = (f"{_TYPES[type(getattr(value[0], one.name))]} {one.name};" for one in fields(kind))
                lines.append(f"struct {kind.__name__} {{ {' '.join(members)} }};")
            lines.append(f"TABLE {_TYPES.get(kind, kind.__name__)} {name}[] = {_literal(value)};")
    return "\n".join(lines) + "\n"


def _matmul_sizes() -> str:
    """Inline assembly numbers its operands, so each width of a matmul needs its own list of them."""
    lines = []
    for width in range(8, 257, 8):
        count = width // 2
        sums = ", ".join(f"%{at}" for at in range(count))
        others = ", ".join(f'"%{count + at}"' for at in range(9))
        operands = ", ".join(f"AS(d[{at}])" for at in range(count))
        lines.append(f"#define OPERANDS_{width}(AS) {operands}")
        lines.append(f'DEFINE_MATMUL({width}, "{{{sums}}}", {others})')
    return "\n".join(lines) + "\n"


@functools.cache
def files() -> dict[str, str]:
    paths = sorted(
        importlib.resources.files(__package__).joinpath("csrc").iterdir(), key=lambda path: path.name
    )
    texts = {path.name: path.read_text("utf-8") for path in paths if path.name.endswith((".cu", ".cuh"))}
    return texts | {"matmul_sizes.h": _matmul_sizes()}
