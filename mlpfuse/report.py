"""What ``explain`` and ``activity`` return."""

from __future__ import annotations

import io
import os
import shutil
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ChainReport:
    """One chain or block, or one run of layers that something keeps from being a chain."""

    layers: tuple[str, ...]  # Qualified names.
    widths: tuple[int, ...]
    backend: str  # "torch" where it is left alone.
    reason: str
    speedup: float | None  # Predicted. None where no table says.
    setting: str = ""  # The backend's launch config.
    calls: dict[str, int] = field(default_factory=dict)  # For each backend. Only ``activity`` counts.
    extras: tuple[str, ...] = ()  # What a block has besides layers, such as "residual" or "LayerNorm".


@dataclass(frozen=True)
class Report:
    chains: tuple[ChainReport, ...]
    title: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for ``json.dumps``."""
        chains = [
            {
                **vars(chain),
                "layers": list(chain.layers),
                "widths": list(chain.widths),
                "calls": dict(chain.calls),
                "extras": list(chain.extras),
            }
            for chain in self.chains
        ]
        return {"title": self.title, "chains": chains}

    def __rich__(self) -> object:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # Keeps a module's name from being read as markup.

        title = Text(_printable(self.title))
        if not self.chains:
            return Group(title, Text("No chain of two or more linear layers was found."))
        counted = any(chain.calls for chain in self.chains)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in ("layers", "widths", "backend", "speed-up", *["calls"] * counted, "reason"):
            table.add_column(heading, overflow="fold", justify="right" if heading == "speed-up" else "left")
        for chain in self.chains:
            speedup = f"{chain.speedup:.2f}x" if chain.speedup and chain.backend != "torch" else "-"
            calls = ", ".join(f"{name} {count}" for name, count in chain.calls.items())
            shape = " + ".join(["-".join(map(str, chain.widths)), *chain.extras])
            cells = (_shorten(chain.layers), shape, chain.backend, speedup)
            table.add_row(*(Text(_printable(cell)) for cell in (*cells, *[calls] * counted, chain.reason)))
        return Group(title, table)

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        width = max(shutil.get_terminal_size((140, 0)).columns, 80)
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__


def _shorten(names: tuple[str, ...]) -> str:
    """``a.b.{0, 2}`` for ``a.b.0`` and ``a.b.2``."""
    shared = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))  # noqa: RUF071
    rest = ", ".join(name.removeprefix(shared + ".") for name in names)
    return f"{shared}.{{{rest}}}" if shared else rest


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
