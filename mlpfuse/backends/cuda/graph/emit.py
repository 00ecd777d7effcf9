"""The C++ function that takes one tile through a schedule's sweeps, in the words of graph_rows.cu."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from mlpfuse.backends.cuda.graph.formats import SLICE, Form, Stretch
from mlpfuse.backends.cuda.graph.sweeps import Registers, Sweep
from mlpfuse.backends.cuda.graph.values import Value
from mlpfuse.backends.cuda.graph.weights import Section

#: Tiles of rows up to this long are fetched into L2 a sweep ahead, and up to a quarter of it two sweeps ahead.
#: Longer ones would push each other out.
_FETCHED_ROW_BYTES = 1024
#: More slices of an operand than this are taken in a loop.
_MOST_UNROLLED = 2


@dataclass(frozen=True)
class Memory:
    """The tensors of a row kernel, by their places among its arguments."""

    forms: Sequence[Form]
    read: Mapping[Value, int]
    written: Mapping[Value, Sequence[int]]


def _braced(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{indent(chr(10).join(lines), '    ')}\n}}".lstrip()


class Emitter:
    """Value 7 is ``v7`` for one element, ``v7_64`` for its slice from column 64, and ``r7`` for one in each row."""

    def __init__(self, registers: Registers, memory: Memory, section: Section) -> None:
        self._held, self._schedule, self._memory, self._section = (
            registers.held,
            registers.schedule,
            memory,
            section,
        )
        self._format, self._bits = self._schedule.format, self._schedule.bits
        self._homes, self._spills = dict(memory.read), dict[Value, int]()
        #: Of each thread.
        self.scratch_lines = 0
        for value in registers.reloaded:
            homes = [at for at in memory.written.get(value, ()) if memory.forms[at].bits == self._bits(value)]
            if homes:
                self._homes[value] = homes[-1]
            else:
                self._spills[value] = self.scratch_lines
                self.scratch_lines += -(-value.width // SLICE) * -(-self._bits(value) // 4)

    def function(self) -> str:
        lines = [f"float r{one.serial}[2] = {{}};" for one in self._schedule.values if not one.width]
        for value in sorted(set[Value]().union(*self._held), key=lambda value: value.serial):
            for part in self._format.parts(value.width, SLICE):
                lines.append(f"Slice<{self._bits(value)}, {part.columns}> v{value.serial}_{part.first};")
        fetches = self._fetches()
        for at, sweep in enumerate(self._schedule.sweeps):
            lines += [*fetches[at], *self._sweep(at, sweep)]
        return _braced("template <bool CAREFUL> INLINE void run(Tile<CAREFUL>& tile)", lines) + "\n"

    def _fetches(self) -> list[list[str]]:
        count = len(self._schedule.sweeps)
        found: list[list[str]] = [[] for _ in range(count)]
        for value, (first, *_) in self._schedule.touches().items():
            size = self._memory.forms[self._homes[value]].row_bytes if value in self._memory.read else 0
            if 0 < size <= _FETCHED_ROW_BYTES:
                tiles, at = divmod(first - 1 - (4 * size <= _FETCHED_ROW_BYTES), count)
                found[at].append(f"tile.template expect<{self._homes[value]}>({-tiles});")
        return found

    def _valid(self, tensor: int, part: Stretch) -> int:
        return min(part.columns, self._memory.forms[tensor].pitch - part.first)

    def _load(self, value: Value, part: Stretch, column: str) -> str:
        if value in self._spills:
            return (
                f"tile.template refill<{self._bits(value)}, {part.columns}>({self._spills[value]}, {column})"
            )
        home = self._homes[value]
        return f"tile.template load<{home}, {part.columns}>({column}, {self._valid(home, part)})"

    def _sweep(self, at: int, sweep: Sweep) -> Iterator[str]:
        for block in self._format.stretches(sweep.width, self._format.block):
            lines = [*self._matmul(at, sweep.matmul, block.columns)] if sweep.matmul else []
            for part in self._format.parts(block.valid, SLICE):
                lines.append(
                    _braced(
                        "", self._slice(at, sweep, part.first, part._replace(first=block.first + part.first))
                    )
                )
            if block.count == 1:
                yield _braced("", [f"[[maybe_unused]] constexpr int block = {block.first};", *lines])
            else:
                stop = block.count * block.columns
                yield _braced(f"ROLLED for (int block = 0; block < {stop}; block += {block.columns})", lines)
        each_row = "UNROLLED for (int row = 0; row < 2; ++row)"
        for value in sweep.results:
            if not value.width:
                yield f"{each_row} r{value.serial}[row] = sum_across<1, 2>(r{value.serial}[row]);"
        for value in sweep.after:
            code = value.code.format(*(f"r{arg.serial}[row]" for arg in value.args))
            yield f"{each_row} r{value.serial}[row] = {code};"

    def _matmul(self, at: int, matmul: Value, columns: int) -> Iterator[str]:
        """The slice after the one that is being multiplied is already on its way."""
        steps: list[tuple[int, Value, Stretch]] = []
        for term, operand in enumerate(matmul.args):
            unrolls = operand in self._held[at] or operand.width < (_MOST_UNROLLED + 1) * SLICE
            cut = self._format.parts if unrolls else self._format.stretches
            steps += [(self._section.term(matmul, term), operand, part) for part in cut(operand.width, SLICE)]

        def fetch(index: int) -> Iterator[str]:
            for _, operand, part in steps[index : index + 1]:
                held = operand in self._held[at]
                source = (
                    f"v{operand.serial}_{part.first}" if held else self._load(operand, part, str(part.first))
                )
                yield f"auto next{index} = {source};"

        yield f"Sums<{columns}> sums;"
        yield from fetch(0)
        for index, (term, operand, part) in enumerate(steps):
            cleared = f".cleared({part.valid})" * (part.valid < part.columns)
            prepare = f"auto a{index} = tile.operand(sums, next{index}{cleared});"
            multiply = f"tile.template multiply<{term}, {{}}>(sums, a{index}, block, {{}});"
            if part.count == 1:
                yield from (prepare, *fetch(index + 1), multiply.format(int(index > 0), part.first))
                continue
            stop = part.count * SLICE
            ahead = f"if (k + {SLICE} < {stop}) next{index} = {self._load(operand, part, f'k + {SLICE}')};"
            if not index:
                yield f"ELEMENTS({columns // 2}) sums.values[i] = 0;"
            yield _braced(
                f"ROLLED for (int k = 0; k < {stop}; k += {SLICE})", [prepare, ahead, multiply.format(1, "k")]
            )
            yield from fetch(index + 1)

    def _slice(self, at: int, sweep: Sweep, within: int, part: Stretch) -> Iterator[str]:
        column, count, kept = f"block + {within}", part.columns // 2, self._held[at + 1]
        body: list[str] = []
        for value in sweep.taken:
            name = f"v{value.serial}_{part.first}"
            if value not in self._held[at]:
                yield f"{'auto ' * (value not in kept)}{name} = {self._load(value, part, column)};"
            body.append(f"const float v{value.serial} = {name}[i];")
        if matmul := sweep.matmul:
            bias = self._section.vectors[matmul.bias] if matmul.bias else -1
            known = f"{self._section.term(matmul, 0)}, {bias}, {within}, {part.columns}"
            yield f"const float* z = tile.template finish<{known}>(sums, block);"
            body.append(self._element(matmul, "z[i]"))
        for value in sweep.computed:
            args = [f"v{arg.serial}" if arg.width else f"r{arg.serial}[row_of(i)]" for arg in value.args]
            if value.kind == "vector":
                line = self._section.vectors[value.windows[0]]
                yield f"const auto vector{value.serial} = tile.template vector<{part.columns}>({line}, {column});"
                body.append(self._element(value, f"vector{value.serial}[i]"))
            elif value.kind == "row_sum":
                body.append(
                    f"r{value.serial}[row_of(i)] += exists(place_of(i), {part.valid}) ? {args[0]} : 0;"
                )
            else:
                body.append(self._element(value, value.code.format(*args)))
        leaving = [
            one for one in sweep.made if one in kept or one in self._spills or one in self._memory.written
        ]
        yield from (f"float all{one.serial}[{count}];" for one in leaving)
        yield _braced(
            f"ELEMENTS({count})", [*body, *(f"all{one.serial}[i] = v{one.serial};" for one in leaving)]
        )
        for value in leaving:
            rounded = f"Slice<{{}}, {part.columns}>::of(all{value.serial})"
            if value in kept:
                yield f"v{value.serial}_{part.first} = {rounded.format(self._bits(value))};"
            if value in self._spills:
                yield f"tile.spill({rounded.format(self._bits(value))}, {self._spills[value]}, {column});"
            for to in self._memory.written.get(value, ()):
                values = rounded.format(self._memory.forms[to].bits)
                yield f"tile.template store<{to}>({values}, {column}, {self._valid(to, part)});"

    def _element(self, value: Value, code: str) -> str:
        """A mean must be that of the values as later sweeps see them, or equal ones would seem to vary."""
        if self._bits(value) == 16 and any(user.kind == "row_sum" for user in self._schedule.users[value]):
            code = f"first_of(pair_of({code}, 0))"
        return f"const float v{value.serial} = {code};"
