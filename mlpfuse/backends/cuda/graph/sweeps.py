"""Ordering a kernel's values into sweeps over the columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter

from mlpfuse.backends.cuda.graph.formats import Format
from mlpfuse.backends.cuda.graph.values import Value, ancestry

#: A map of at most this many tensors is computed again wherever it is needed.
_MOST_RELOADED = 2

_serial = attrgetter("serial")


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
    """``given`` are in memory at the start in these many bits, and ``stored`` must be there at the end.

    Matmuls come in the graph's order or ``by_depth``, which takes several passes through a layer together.
    """

    def __init__(
        self, format: Format, given: Mapping[Value, int], stored: Collection[Value], *, by_depth: bool
    ) -> None:
        self.format, self.given, self.sweeps = format, given, list[Sweep]()
        self._places: dict[Value, int] = {}
        self._bits = dict(given)
        self._late: set[Value] = set()
        self.values = ancestry(stored, given)
        self.users = defaultdict[Value, list[Value]](list)
        self._leaves: dict[Value, frozenset[Value] | None] = {}
        for value in self.values:
            for arg in () if value in given else value.args:
                self.users[arg].append(value)
            self._leaves[value] = self._leaves_of(value)
        depths: dict[Value, int] = {}
        for value in self.values:
            before = max(map(depths.__getitem__, () if value in given else value.args), default=0)
            depths[value] = before + (value.kind == "matmul")
        for value in sorted(self.values, key=depths.__getitem__) if by_depth else self.values:
            if value not in given and (
                value.kind == "matmul" or (value in stored and not self._is_free(value))
            ):
                self._place(value)
        for value in stored:
            self._place(value, beside_leaves=True)
        self._put_off(stored)
        for sweep in self.sweeps:
            sweep.results = [value for value in sweep.results if value not in self._late]
            sweep.computed, sweep.taken = self._contents(sweep)

    def _leaves_of(self, value: Value) -> frozenset[Value] | None:
        """The tensors from which it follows element by element, if there are such and they are few."""
        if value in self.given or value.kind in ("vector", "cycle") or not value.width:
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
        if value in self.given or value.kind in ("vector", "cycle"):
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
        """The maps that it computes, and the rows that they take from earlier sweeps or from memory."""
        computed = {value for value in sweep.results if value not in self._late}
        taken, waiting = set[Value](), [*computed]
        while waiting:
            for arg in waiting.pop().args:
                if arg in computed or arg is sweep.matmul or not arg.width:
                    continue
                if arg not in self.given and (arg in self._late or self._is_free(arg)):
                    computed.add(arg)
                    waiting.append(arg)
                else:
                    taken.add(arg)
        return sorted(computed, key=_serial), sorted(taken, key=_serial)

    def _put_off(self, stored: Collection[Value]) -> None:
        """Maps are placed as early as can be. Some move less if they are computed where they are used."""
        maps = [
            value
            for sweep in self.sweeps
            for value in sweep.results
            if value.width and not (value.worth_saving or value in stored)
            if all(user.kind != "matmul" for user in self.users[value])
        ]
        contents = {sweep: self._contents(sweep) for sweep in self.sweeps}

        def traffic(found: Mapping[Sweep, tuple[list[Value], list[Value]]]) -> int:
            loads = [value for _, taken in found.values() for value in taken]
            spills = {value for value in loads if value not in self.given and value not in stored}
            return sum(value.width * self.bits(value) for value in (*loads, *spills))

        least = traffic(contents)
        # A step that changes nothing may open the way for one that gains, and is taken back if it did not.
        for value, putting_off in [*zip(reversed(maps), repeat(True)), *zip(maps, repeat(False))]:
            if putting_off or value in self._late:
                self._late ^= {value}
                changed = [one for one, both in contents.items() if value in both[0] or value in both[1]]
                tried = contents | {
                    one: self._contents(one) for one in [*changed, self.sweeps[self._places[value]]]
                }
                if (moved := traffic(tried)) <= least:
                    contents, least = tried, moved
                else:
                    self._late ^= {value}

    def bits(self, value: Value) -> int:
        """In which it passes from one sweep to another."""
        if value not in self._bits:
            only_operand = all(user.kind == "matmul" for user in self.users[value])
            self._bits[value] = self.format.bits if only_operand else value.bits or 32
        return self._bits[value]

    def touches(self) -> dict[Value, list[int]]:
        """The sweeps that make or take each value."""
        found = defaultdict[Value, list[int]](list)
        for at, sweep in enumerate(self.sweeps):
            operands = sweep.matmul.args if sweep.matmul else ()
            for value in dict.fromkeys([*operands, *sweep.taken, *sweep.made]):
                found[value].append(at)
        return found
