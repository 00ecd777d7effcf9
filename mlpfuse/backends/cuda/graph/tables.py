"""The constant tables in which a row kernel looks up what differs from column to column."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.graph.formats import Unsupported
from mlpfuse.ir.grid import WORD, Level, Table
from mlpfuse.ir.ops.harmonics import Polynomial


class Tables:
    """Equal tables are one."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}  # By their type and their entries.
        self._grids: dict[Table, str] = {}

    def _name(self, stem: str, kind: str, entries: Iterable[str]) -> str:
        return self._names.setdefault((kind, ", ".join(entries)), f"{stem}{len(self._names)}")

    def picked(self, picks: tuple[int, ...]) -> str:
        """The code for a column's pick. Padding takes the last."""
        if len({*picks}) == 1:
            return str(picks[0])
        if (run := picks.count(0)) and all(pick == at // run for at, pick in enumerate(picks)):
            return f"least(column / {run}, {picks[-1]}u)"
        return f"{self._name('PICKS', 'u16', map(str, picks))}[least(column, {len(picks) - 1}u)]"

    def waves(self, waves: Iterable[tuple[str, float, float]], order: int) -> str:
        """The name of a table of their derivatives. Each comes with its frequency and its shift."""
        return self._name("WAVES", "Wave", (_wave(*one, order) for one in waves))

    def harmonics(self, polynomials: Sequence[Polynomial]) -> str:
        """The code for a column's."""
        entries = (f"{{{{{_floats(one[0])}}}, {one.power}, {one.imaginary:d}}}" for one in polynomials)
        name = self._name("HARMONICS", f"Harmonic<{len(polynomials[0].coefficients)}>", entries)
        return f"{name}[least(column, {len(polynomials) - 1}u)]"

    def grid(self, table: Table) -> str:
        """The name of a type that describes it."""
        return self._grids.setdefault(table, f"Grid{len(self._grids)}")

    def definitions(self, text: str) -> str:
        """Of those that this code uses."""
        used = ((name, *table) for table, name in self._names.items() if f"{name}[" in text)
        grids = (_grid(name, table) for table, name in self._grids.items() if f"{name}," in text)
        return "".join(
            [*(f"TABLE {kind} {name}[] = {{{entries}}};\n" for name, kind, entries in used), *grids]
        )


def _floats(numbers: Iterable[float]) -> str:
    return ", ".join(f"float({one!r})" for one in numbers)


def _level(level: Level) -> str:
    words = level.start, level.size, (WORD - 1) // level.size, level.hashed, *level.factors
    return f"{{float({level.scale!r}), {', '.join(f'{one % WORD}u' for one in words)}}}"


def _grid(name: str, table: Table) -> str:
    sizes = f"DIMENSIONS = {table.dimensions}, FEATURES = {table.features}, LEVELS = {len(table.levels)}"
    sizes += f", SIZE = {table.size}, COPIES = {table.copies}"
    return (
        f"TABLE Level {name}_LEVELS[] = {{{', '.join(map(_level, table.levels))}}};\n"
        f"struct {name} {{\n    static constexpr int {sizes}, DEGREE = {table.degree};\n"
        f"    static INLINE Level level(u32 at) {{ return {name}_LEVELS[at]; }}\n}};\n"
    )


def _wave(name: str, frequency: float, shift: float, order: int) -> str:
    quarters = order + (name == "cos")  # Each derivative is a quarter of a turn ahead.
    size, kind = (-1) ** (quarters // 2) * frequency**order, quarters % 2
    if name == "x":
        frequency, shift, size, kind = 0.0, 0.0, float(order == 1), 3 if order else 2
    if not max(map(abs, (frequency, shift, size))) < forms.LARGEST_FLOAT:
        raise Unsupported(forms.NOT_FINITE)
    return f"{{{_floats((frequency, shift, size))}, Wave::Kind({kind})}}"
