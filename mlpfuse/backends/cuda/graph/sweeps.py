"""Ordering a kernel's values into sweeps over the columns, and choosing which stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from mlpfuse.backends.cuda.graph.formats import SLICE, Format
from mlpfuse.backends.cuda.graph.values import Value, ancestry
from mlpfuse.backends.cuda.source import operand_registers

#: Warpgroups on a multiprocessor. More of them fill more of each other's waits, and have fewer registers.
WARPGROUP_COUNTS = (4, 3, 2)
#: More warpgroups may cost this much more traffic to L2.
_MORE_TRAFFIC = 1.15
#: A map of at most this many tensors is computed again wherever it is needed.
_MOST_RELOADED = 2


@dataclass(eq=False)
class Sweep:
    """A matmul or none, and then maps over its columns, a slice at a time."""

    width: int
    matmul: Value | None = None
    results: list[Value] = field(default_factory=list)  # The maps and row sums that have their place here.
    after: list[Value] = field(default_factory=list)  # Maps of one number for each row.
    #: Filled in once all have their places: every map that it computes, and the rows that those take.
    computed: list[Value] = field(default_factory=list)
    taken: list[Value] = field(default_factory=list)

    @property
    def made(self) -> list[Value]:
        return [*filter(None, [self.matmul]), *(one for one in self.results if one.width)]


class Schedule:
    """``given`` are in memory at the start, and ``stored`` must be at the end, each in these many bits."""

    def __init__(self, format: Format, given: Mapping[Value, int], stored: Collection[Value]) -> None:
        self.format, self.given, self.sweeps = format, given, list[Sweep]()
        self._places: dict[Value, int] = {}
        self.values = ancestry(stored, given)
        self.users = defaultdict[Value, list[Value]](list)
        self._leaves: dict[Value, frozenset[Value] | None] = {}
        for value in self.values:
            for arg in () if value in given else value.args:
                self.users[arg].append(value)
            self._leaves[value] = self._leaves_of(value)
        for value in self.values:
            if value not in given and (
                value.kind == "matmul" or (value in stored and not self._is_free(value))
            ):
                self._place(value)
        for value in stored:
            self._place(value, beside_leaves=True)
        for sweep in self.sweeps:
            sweep.computed, sweep.taken = self._contents(sweep)

    def _leaves_of(self, value: Value) -> frozenset[Value] | None:
        """The tensors from which it follows element by element, if there are such and they are few."""
        if value in self.given or value.kind == "vector" or not value.width:
            return frozenset([value] if value in self.given else [])
        found = [self._leaves[arg] for arg in value.args]
        if value.kind == "matmul" or None in found:
            return None
        leaves = frozenset[Value]().union(*filter(None, found))
        return leaves if len(leaves) <= _MOST_RELOADED else None

    def _is_free(self, value: Value) -> bool:
        return bool(value.width) and self._leaves[value] is not None

    def _ready(self, value: Value) -> int:
        """The first sweep whose maps may take it."""
        if value in self.given or value.kind == "vector":
            return 0
        if self._is_free(value):
            return max(map(self._ready, value.args), default=0)
        return self._place(value) + (not value.width)

    def _place(self, value: Value, *, beside_leaves: bool = False) -> int:
        if value in self._places or value in self.given:
            return self._places.get(value, -1)
        if value.kind == "matmul":
            for operand in value.args:
                self._place(operand)
            at = len(self.sweeps)
            self.sweeps.append(Sweep(value.width, value))
        elif value.kind == "map" and not value.width:
            at = max(map(self._place, value.args))
            self.sweeps[at].after.append(value)
        else:
            row = value if value.width else value.args[0]
            choices = range(max(map(self._ready, value.args), default=0), len(self.sweeps))
            fitting: Iterable[int] = choices[-1:] if self._is_free(row) else choices
            if beside_leaves:
                leaves = self._leaves[row] or frozenset()
                fitting = [at for at in choices if leaves.intersection(self._contents(self.sweeps[at])[1])]
            at = next((at for at in fitting if self.sweeps[at].width == row.width), len(self.sweeps))
            self.sweeps += [Sweep(row.width)] * (at == len(self.sweeps))
            self.sweeps[at].results.append(value)
        self._places[value] = at
        return at

    def _contents(self, sweep: Sweep) -> tuple[list[Value], list[Value]]:
        here = {*sweep.results, sweep.matmul}
        outside = [
            value
            for value in self.values
            if value in self.given or value is sweep.matmul or not (value in here or self._is_free(value))
        ]
        needed, others = ancestry(sweep.results, outside), set(outside)
        taken = [one for one in needed if one in others and one.width and one is not sweep.matmul]
        return [one for one in needed if one not in others], taken

    def bits(self, value: Value) -> int:
        """In which it passes from one sweep to another."""
        only_operand = all(user.kind == "matmul" for user in self.users[value])
        return self.given.get(value) or (self.format.bits if only_operand else value.bits or 32)

    def touches(self) -> dict[Value, list[int]]:
        """The sweeps that make or take each value."""
        found = defaultdict[Value, list[int]](list)
        for at, sweep in enumerate(self.sweeps):
            operands = sweep.matmul.args if sweep.matmul else ()
            for value in dict.fromkeys([*operands, *sweep.taken, *sweep.made]):
                found[value].append(at)
        return found


class Registers:
    """Which values a thread holds on entering each sweep. The others come from memory."""

    def __init__(self, schedule: Schedule, warpgroups: int) -> None:
        self.schedule, self.warpgroups, sweeps = schedule, warpgroups, schedule.sweeps
        self.held: list[set[Value]] = [set() for _ in range(len(sweeps) + 1)]
        touches = schedule.touches()
        gaps = [(value, *gap) for value, ats in touches.items() for gap in pairwise(ats)]
        gaps.sort(key=lambda gap: (gap[2] - gap[1], self._size(gap[0])))
        room = operand_registers(warpgroups)
        for value, start, stop in gaps * 2:  # One that is held up to a matmul may then be held beyond it.
            there = value in (*sweeps[start].made, *sweeps[start].taken) or value in self.held[start]
            if there and value.width <= schedule.format.block and value not in self.held[stop]:
                for held in self.held[start + 1 : stop + 1]:
                    held.add(value)
                if max(map(self._pressure, range(start, stop + 1))) > room:
                    for held in self.held[start + 1 : stop + 1]:
                        held.remove(value)
        self.fits = all(self._pressure(at) <= room for at in range(len(sweeps)))
        #: For each sweep, the values that it loads a slice ahead, the first of them during its matmul.
        self.early = [self._early(at, room - self._pressure(at)) for at in range(len(sweeps))]
        reloads = [
            value
            for value, ats in touches.items()
            for at in ats
            if value not in self.held[at] and value not in sweeps[at].made
        ]
        #: The computed values that must be in memory.
        self.reloaded = [value for value in dict.fromkeys(reloads) if value not in schedule.given]
        self.traffic = sum(map(self._size, (*reloads, *self.reloaded)))

    def _early(self, at: int, free: int) -> set[Value]:
        sweep, held, found = self.schedule.sweeps[at], self.held[at], set()
        if sweep.matmul and sum(one.width for one in sweep.matmul.args) > SLICE:  # No operand is on its way by then.
            free += max(self._size(one, SLICE) * (one not in held) for one in sweep.matmul.args)
        for value in sorted(sweep.taken, key=self._size):
            size = self._size(value, SLICE)
            if value not in held and size <= max(free, 1):
                found.add(value)
                free -= size
        return found

    def _size(self, value: Value, columns: int = 2**31) -> int:
        return -(-min(columns, self.schedule.format.padded(value.width)) * self.schedule.bits(value) // 64)

    def _pressure(self, at: int) -> int:
        """About how many registers hold values at the fullest point of a sweep."""
        sweep, format = self.schedule.sweeps[at], self.schedule.format
        before, after, columns = (
            self.held[at],
            self.held[at + 1],
            min(format.padded(sweep.width), format.block),
        )
        looped = sweep.width > format.block
        lasting = sum(self._size(one) for one in before if one in after or looped or one in sweep.taken)
        loaded = sum(self._size(one, SLICE) for one in sweep.taken if one not in before)
        sums = columns // 2 if sweep.matmul else 0
        # Results take the place of the sums, and of the values that end here, a slice at a time.
        fullest = max(lasting + sums, sum(map(self._size, after))) + loaded + SLICE // 4
        if sweep.matmul:
            operands = sweep.matmul.args
            single = len(operands) == 1 and operands[0].width <= SLICE
            partial = min(columns * format.planes, 128) // 2 if format.scaled else 0
            # The slice that is being multiplied, and the one that is on its way.
            arriving = max((self._size(one, SLICE) for one in operands if one not in before), default=0)
            split = max(self._size(one, SLICE) for one in operands) * format.scaled * bool(lasting)
            in_flight = max(arriving * (1 if single else 2), split)
            accumulators = max(partial, sums) if single else partial + sums
            fullest = max(fullest, sum(map(self._size, before)) + in_flight + accumulators)
        return fullest


def allocate(schedule: Schedule) -> Registers:
    """As many warpgroups as leave about the same values in registers as the fewest do."""
    *many, fewest = (Registers(schedule, count) for count in WARPGROUP_COUNTS)
    return next((one for one in many if one.fits and one.traffic <= _MORE_TRAFFIC * fewest.traffic), fewest)
