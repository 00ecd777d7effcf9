"""The constant tables in which a row kernel looks up what differs from column to column."""

from __future__ import annotations

from collections.abc import Iterable

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.graph.formats import Unsupported


class Tables:
    """Equal tables are one."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}  # By their type and their entries.

    def _name(self, stem: str, kind: str, entries: Iterable[str]) -> str:
        return self._names.setdefault((kind, ", ".join(entries)), f"{stem}{len(self._names)}")

    def picked(self, picks: tuple[int, ...]) -> str:
        """The code for a column's pick. Padding takes the last."""
        return f"{self._name('PICKS', 'u16', map(str, picks))}[least(column, {len(picks) - 1}u)]"

    def waves(self, waves: Iterable[tuple[str, float, float]], order: int) -> str:
        """The name of a table of their derivatives. Each comes with its frequency and its shift."""
        return self._name("WAVES", "Wave", (_wave(*one, order) for one in waves))

    def definitions(self, text: str) -> str:
        """Of those that this code uses."""
        used = ((name, *table) for table, name in self._names.items() if f"{name}[" in text)
        return "".join(f"TABLE {kind} {name}[] = {{{entries}}};\n" for name, kind, entries in used)


def _wave(name: str, frequency: float, shift: float, order: int) -> str:
    quarters = order + (name == "cos")  # Each derivative is a quarter of a turn ahead.
    size, kind = (-1) ** (quarters // 2) * frequency**order, quarters % 2
    if name == "x":
        frequency, shift, size, kind = 0.0, 0.0, float(order == 1), 3 if order else 2
    if not max(map(abs, (frequency, shift, size))) < forms.LARGEST_FLOAT:
        raise Unsupported(forms.NOT_FINITE)
    return f"{{float({frequency!r}), float({shift!r}), float({size!r}), Wave::Kind({kind})}}"
