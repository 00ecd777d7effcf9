"""The C++ function that takes one tile through a schedule's sweeps, in the words of graph_rows.cu."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from mlpfuse.backends.cuda.graph.formats import SLICE, Form, Stretch
from mlpfuse.backends.cuda.graph.registers import Registers
from mlpfuse.backends.cuda.graph.sweeps import Sweep
from mlpfuse.backends.cuda.graph.values import Value
from mlpfuse.backends.cuda.graph.weights import Section

#: Rows are fetched into L2 a sweep ahead while all warpgroups together ask for at most this much of each.
#: More would push each other out.
_FETCHED_BYTES = 1024
#: Fewer slices of an operand are not worth a loop.
_LEAST_LOOPED = 2


@dataclass(frozen=True)
class Memory:
    """The tensors of a row kernel, by their places among its arguments."""

    forms: Sequence[Form]
    read: Mapping[Value, int]
    written: Mapping[Value, Sequence[int]]
    #: For each table, the tensor of its indices, which that of its size follows, and how it is accessed.
    indices: Mapping[int, tuple[int, str]]


def _braced(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{indent(chr(10).join(lines), '    ')}\n}}".lstrip()


class Emitter:
    """Value 7 is ``v7`` for an element, ``v7_64`` for its slice from column 64, or ``r7`` for a row."""

    def __init__(self, registers: Registers, memory: Memory, section: Section) -> None:
        self._registers, self._memory, self._section = registers, memory, section
        self._held, self._schedule = registers.held, registers.schedule
        self._format, self._bits = self._schedule.format, self._schedule.bits
        self._homes, self._spills = dict(memory.read), dict[Value, int]()
        self._picked: dict[int, str] = {}
        touches = self._schedule.touches()
        self._firsts = {value: ats[0] for value, ats in touches.items()}
        slots: list[
            tuple[int, int, int]
        ] = []  # The first line, the lines, and the last sweep that uses them.
        #: Of each thread.
        self.scratch_lines = 0
        for value in sorted(registers.reloaded, key=self._firsts.__getitem__):
            homes = [at for at in memory.written.get(value, ()) if memory.forms[at].bits == self._bits(value)]
            if homes:
                self._homes[value] = homes[-1]
                continue
            lines = -(-value.width // SLICE) * -(-self._bits(value) // 4)
            free = [slot for slot in slots if slot[1] == lines and slot[2] < self._firsts[value]]
            if free:  # The one that was used last is the likeliest to be in L2.
                slots.remove(slot := max(free, key=lambda slot: slot[2]))
                self._spills[value] = slot[0]
            else:
                self._spills[value] = self.scratch_lines
                self.scratch_lines += lines
            slots.append((self._spills[value], lines, touches[value][-1]))

    def function(self) -> str:
        lines = [f"float r{one.serial}[2] = {{}};" for one in self._schedule.values if not one.width]
        for value in sorted(set[Value]().union(*self._held), key=lambda value: value.serial):
            for part in self._format.parts(value.width, SLICE):
                lines.append(f"Slice<{self._bits(value)}, {part.columns}> v{value.serial}_{part.first};")
        for at, sweep in enumerate(self._schedule.sweeps):
            tiles, later = divmod(at + 1, len(self._schedule.sweeps))
            if self._fetched_whole(later):
                lines += (f"tile.template expect<{tensor}>({tiles});" for tensor in self._arriving(later))
            lines += self._sweep(at, sweep)
        for at, how in reversed(self._picked.items()):
            name, comma, others = how.partition(",")
            lines.insert(0, f"const auto p{at} = tile.template {name}<{at}, {at + 1}{comma}{others}>();")
        return _braced("template <bool CAREFUL> INLINE void run(Tile<CAREFUL>& tile)", lines) + "\n"

    def _arriving(self, at: int) -> dict[int, Value]:
        """The tensors by row that this sweep is the first to read."""
        read = self._memory.read.items()
        return {tensor: value for value, tensor in read if self._firsts.get(value) == at and not value.pick}

    def _access(self, tensor: int, plain: str, indexed: str) -> tuple[str, str]:
        """The tile's function for it, and the argument that only a table needs."""
        if tensor not in self._memory.indices:
            return plain, ""
        index, how = self._memory.indices[tensor]
        self._picked[index] = how
        return indexed, f"p{index}, "

    def _fetched_whole(self, at: int) -> bool:
        size = sum(self._memory.forms[tensor].row_bytes for tensor in self._arriving(at))
        return size * self._registers.warpgroups <= _FETCHED_BYTES

    def _valid(self, tensor: int, part: Stretch) -> int:
        return min(part.columns, self._memory.forms[tensor].pitch - part.first)

    def _load(self, value: Value, part: Stretch, column: str) -> str:
        if value in self._spills:
            return (
                f"tile.template refill<{self._bits(value)}, {part.columns}>({self._spills[value]}, {column})"
            )
        home = self._homes[value]
        name, picks = self._access(home, "load", "gather")
        return f"tile.template {name}<{home}, {part.columns}>({picks}{column}, {self._valid(home, part)})"

    def _sweep(self, at: int, sweep: Sweep) -> Iterator[str]:
        for block in self._format.stretches(sweep.width, self._format.block):
            lines = [*self._block(at, sweep, block)]
            if block.times == 1:
                yield _braced("", [f"[[maybe_unused]] constexpr int block = {block.first};", *lines])
            else:
                stop = block.times * block.columns
                yield _braced(f"ROLLED for (int block = 0; block < {stop}; block += {block.columns})", lines)
        each_row = "UNROLLED for (int row = 0; row < 2; ++row)"
        for value in sweep.results:
            if not value.width:
                yield f"{each_row} r{value.serial}[row] = sum_across<1, 2>(r{value.serial}[row]);"
        for value in sweep.after:
            code = value.code.format(*(f"r{arg.serial}[row]" for arg in value.args))
            yield f"{each_row} r{value.serial}[row] = {code};"

    def _block(self, at: int, sweep: Sweep, block: Stretch) -> Iterator[str]:
        parts, early = [*self._format.parts(block.valid, SLICE)], self._registers.early[at]

        def loads(index: int, *, ahead: bool) -> Iterator[str]:
            for within, columns, valid, _ in parts[index : index + 1]:
                part = Stretch(block.first + within, columns, valid)
                for value in sweep.taken:
                    if value not in self._held[at] and ahead == (value in early):
                        name = f"{'auto ' * (value not in self._held[at + 1])}v{value.serial}_{part.first}"
                        yield f"{name} = {self._load(value, part, f'block + {within}')};"

        for tensor, value in self._arriving(at).items():
            if sweep.matmul and value in sweep.taken and not self._fetched_whole(at):
                yield f"tile.template expect<{tensor}>(block, {self._valid(tensor, block)});"
        first_loads = [*loads(0, ahead=True)]
        if not sweep.matmul or all(self._bits(value) == 1 for value in early):  # Flags take next to no room.
            yield from first_loads
            first_loads = []
        if sweep.matmul:
            yield from self._matmul(at, sweep.matmul, block.columns, first_loads)
        for index, part in enumerate(parts):
            yield from (*loads(index, ahead=False), *loads(index + 1, ahead=True))
            yield _braced(
                "", self._slice(at, sweep, part.first, part._replace(first=block.first + part.first))
            )

    def _matmul(self, at: int, matmul: Value, columns: int, last_loads: list[str]) -> Iterator[str]:
        """While a slice is multiplied the next is on its way, and after the last what the maps take."""
        steps: list[tuple[int, Value, Stretch]] = []
        for term, operand in enumerate(matmul.args):
            parts = [*self._format.parts(operand.width, SLICE)]
            followed = bool(last_loads or operand.width % SLICE or term + 1 < len(matmul.args))
            looped = (
                operand.width // SLICE - followed
            )  # A step that loads something else stays out of the loop.
            if operand not in self._held[at] and looped >= _LEAST_LOOPED:
                parts[:looped] = [parts[0]._replace(times=looped)]
            steps += [(self._section.term(matmul, term), operand, part) for part in parts]

        def fetch(index: int) -> Iterable[str]:
            if index == len(steps):
                return last_loads
            _, operand, part = steps[index]
            if operand in self._held[at]:
                return [f"auto next{index} = v{operand.serial}_{part.first};"]
            return [f"auto next{index} = {self._load(operand, part, str(part.first))};"]

        yield f"Sums<{columns}> sums;"
        yield from fetch(0)
        for index, (term, operand, part) in enumerate(steps):
            cleared = f".cleared({part.valid})" * (part.valid < part.columns)
            prepare = f"auto a{index} = tile.operand(sums, next{index}{cleared});"
            multiply = f"tile.template multiply<{term}, {{}}>(sums, a{index}, block, {{}});"
            if part.times == 1:
                yield from (prepare, *fetch(index + 1), multiply.format(int(index > 0), part.first))
                continue
            if not index:
                yield f"ELEMENTS({columns // 2}) sums.values[i] = 0;"
            stop, peeled = part.times * SLICE, index + 1 < len(steps)
            ahead = f"next{index} = {self._load(operand, part, 'k + SLICE')};"
            body = prepare, ahead if peeled else f"if (k + SLICE < {stop}) {ahead}", multiply.format(1, "k")
            yield _braced(f"ROLLED for (int k = 0; k < {stop}; k += SLICE)", body)
            if peeled:
                yield f"auto next{index + 1} = next{index};"

    def _slice(self, at: int, sweep: Sweep, within: int, part: Stretch) -> Iterator[str]:
        column, count, kept = f"block + {within}", part.columns // 2, self._held[at + 1]
        body = [f"const float v{one.serial} = v{one.serial}_{part.first}[i];" for one in sweep.taken]
        if any("column" in value.code for value in sweep.computed):
            yield "const u32 pair = unhoisted(own_pair());"
            body.append(f"const u32 column = {column} + feature_of(place_of(i), pair);")
        if matmul := sweep.matmul:
            bias = self._section.vectors[matmul.bias] if matmul.bias else -1
            known = f"{self._section.term(matmul, 0)}, {bias}, {within}, {part.columns}"
            yield f"const float* z = tile.template finish<{known}>(sums, block);"
            body.append(self._element(matmul, "z[i]"))
        for value in sweep.computed:
            args = [f"v{arg.serial}" if arg.width else f"r{arg.serial}[row_of(i)]" for arg in value.args]
            if value.kind == "vector" and value.code:
                line = self._section.vectors[value.windows[0]]
                body.append(self._element(value, f"tile.entry({line}, {value.code})"))
            elif value.kind == "vector":
                line = self._section.vectors[value.windows[0]]
                yield f"const auto c{value.serial} = tile.template vector<{part.columns}>({line}, {column});"
                body.append(self._element(value, f"c{value.serial}[i]"))
            elif value.kind == "cycle":
                sizes = ", ".join(map(str, (*value.windows[0].shape, part.columns)))
                place = f"{self._section.plain(value.windows[0])}, {column}, {part.valid}"
                yield f"const auto c{value.serial} = tile.template cycle<{sizes}>({place});"
                body.append(self._element(value, f"c{value.serial}[i]"))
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
                name, picks = self._access(to, "store", "scatter")
                yield f"tile.template {name}<{to}>({values}, {picks}{column}, {self._valid(to, part)});"

    def _element(self, value: Value, code: str) -> str:
        """A mean must be that of the values as later sweeps see them, or equal ones would seem to vary."""
        if self._bits(value) == 16 and any(user.kind == "row_sum" for user in self._schedule.users[value]):
            code = f"first_of(pair_of({code}, 0))"
        return f"const float v{value.serial} = {code};"
