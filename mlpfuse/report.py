"""What ``explain``, ``activity`` and ``compare`` return."""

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
    unfused: tuple[str, ...] = ()  # The layers of a split chain that PyTorch runs.

    @property
    def is_fused(self) -> bool:
        """In any of its calls, or else by the latest decision."""
        return bool(self.calls.keys() - {"torch"} if self.calls else self.backend != "torch")

    @property
    def fused_layers(self) -> set[str]:
        return {*self.layers}.difference(self.unfused) if self.is_fused else set()

    def to_dict(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("layers", "widths", "extras", "unfused")}
        return {**vars(self), **lists, "calls": dict(self.calls)}


@dataclass(frozen=True)
class Report:
    chains: tuple[ChainReport, ...]
    title: str = ""
    others: tuple[ChainReport, ...] = ()  # Each Linear and 1x1 convolution that is in none of the chains.
    flop_share: float | None = None  # Of the dense layers' FLOPs that are fused. Only ``explain`` counts.

    @property
    def layer_counts(self) -> tuple[int, int]:
        """How many layers are fused, and how many there are."""
        rows = (*self.chains, *self.others)
        fused = {name for row in rows for name in row.fused_layers}
        return len(fused), len({name for row in rows for name in row.layers})

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for ``json.dumps``."""
        return {
            "title": self.title,
            "chains": [chain.to_dict() for chain in self.chains],
            "others": [layer.to_dict() for layer in self.others],
            "layer_counts": list(self.layer_counts),
            "flop_share": self.flop_share,
        }

    def _closing_line(self) -> str:
        if not self.chains:
            return "No chain of two or more linear layers was found."
        flops = "" if self.flop_share is None else f", with {self.flop_share:.0%} of their FLOPs"
        return "Fused: {} of {} layers".format(*self.layer_counts) + f"{flops}."

    def __rich__(self) -> object:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # Keeps a module's name from being read as markup.

        title = Text(_printable(self.title))
        if not (self.chains or self.others):
            return Group(title, Text(self._closing_line()))
        counted = any(chain.calls for chain in self.chains)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in ("layers", "widths", "backend", "speed-up", *["calls"] * counted, "reason"):
            table.add_column(heading, overflow="fold", justify="right" if heading == "speed-up" else "left")
        for chain in (*self.chains, *self.others):
            speedup = f"{chain.speedup:.2f}x" if chain.speedup and chain.backend != "torch" else "-"
            calls = ", ".join(f"{name} {count}" for name, count in chain.calls.items())
            shape = " + ".join(["-".join(map(str, chain.widths)), *chain.extras])
            cells = (_shorten(chain.layers), shape, chain.backend, speedup)
            table.add_row(*(Text(_printable(cell)) for cell in (*cells, *[calls] * counted, chain.reason)))
        return Group(title, table, Text(self._closing_line()))

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        width = max(shutil.get_terminal_size((140, 0)).columns, 80)
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__


@dataclass(frozen=True)
class Comparison:
    """One step with and without mlpfuse. Pairs have PyTorch's figure first."""

    us: tuple[float, float]  # The median wall time.
    peak_bytes: tuple[int, int] | None  # Above what was held before the step. None without a GPU.
    #: Relative L2, over all that the step returns and over all gradients. None where there are none.
    output_difference: float | None
    gradient_difference: float | None
    start_seconds: float  # Of mlpfuse's first steps, which trace and compile.
    activity: Report

    @property
    def speedup(self) -> float:
        return self.us[0] / self.us[1]

    def __str__(self) -> str:
        lines = [
            f"Time        {self.us[1]:,.0f} us against PyTorch's {self.us[0]:,.0f} us: {self.speedup:.2f}x"
        ]
        if self.peak_bytes:
            theirs, ours = (size / 2**20 for size in self.peak_bytes)
            lines.append(f"Peak memory {ours:,.1f} MiB against PyTorch's {theirs:,.1f} MiB")
        for name, found in (("Outputs", self.output_difference), ("Gradients", self.gradient_difference)):
            lines += [] if found is None else [f"{name:<11} differ by {found:.1e} of their norm"]
        return "\n".join([*lines, f"Start-up    {self.start_seconds:.1f} s", "", str(self.activity)])

    __repr__ = __str__


def _shorten(names: tuple[str, ...]) -> str:
    """``a.b.{0, 2}`` for ``a.b.0`` and ``a.b.2``."""
    shared = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))  # noqa: RUF071
    rest = ", ".join(name.removeprefix(shared + ".") for name in names)
    return f"{shared}.{{{rest}}}" if shared and len(names) > 1 else ", ".join(names) or "(the model)"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
