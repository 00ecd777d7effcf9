"""Choosing which values stay in registers between sweeps, and how many warpgroups there are."""

from __future__ import annotations

import functools
from itertools import pairwise

from mlpfuse.backends.cuda.graph.formats import SLICE
from mlpfuse.backends.cuda.graph.sweeps import Schedule
from mlpfuse.backends.cuda.graph.values import Value
from mlpfuse.backends.cuda.source import operand_registers

#: Warpgroups on a multiprocessor. More of them fill more of each other's waits, and have fewer registers.
WARPGROUP_COUNTS = (4, 3, 2)
#: More warpgroups may cost this much more traffic to L2.
_MORE_TRAFFIC = 1.15
#: Scales and addresses take the rest. With more, ptxas spills or runs matmuls one by one.
_MOST_SCALED = 208
#: What each pick's rows and addresses take of those, and of the registers in 16 bits.
_SCALED_PICK, _PICK = 12, 4


def _size(schedule: Schedule, value: Value, columns: int = 2**31) -> int:
    return -(-min(columns, schedule.format.padded(value.width)) * schedule.bits(value) // 64)


class Registers:
    """Which values a thread holds on entering each sweep. The others come from memory."""

    def __init__(self, schedule: Schedule, warpgroups: int, picks: int) -> None:
        self.schedule, self.warpgroups, sweeps = schedule, warpgroups, schedule.sweeps
        self.held: list[set[Value]] = [set() for _ in range(len(sweeps) + 1)]
        self._size = functools.cache(functools.partial(_size, schedule))
        touches = schedule.touches()
        gaps = [(value, *gap) for value, ats in touches.items() for gap in pairwise(ats)]
        gaps.sort(key=lambda gap: (gap[2] - gap[1], self._size(gap[0])))
        room = min(operand_registers(warpgroups), _MOST_SCALED if schedule.format.scaled else 256)
        room -= picks * (_SCALED_PICK if schedule.format.scaled else _PICK)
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
        if (
            sweep.matmul and sum(one.width for one in sweep.matmul.args) > SLICE
        ):  # No operand is on its way by then.
            free += max(self._size(one, SLICE) * (one not in held) for one in sweep.matmul.args)
        for value in sorted(sweep.taken, key=self._size):
            size = self._size(value, SLICE)
            if value not in held and size <= max(free, 1):
                found.add(value)
                free -= size
        return found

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
        loaded += sum(self._size(one, SLICE) for one in sweep.computed if one.kind == "cycle")
        sums = columns // 2 if sweep.matmul else 0
        # Results take the place of the sums, and of the values that end here, a slice at a time.
        fullest = (
            max(lasting + sums, sum(map(self._size, after)))
            + loaded
            + SLICE // 4 * max(1, len(sweep.made) - 1)
        )
        if sweep.matmul:
            operands = sweep.matmul.args
            single = len(operands) == 1 and operands[0].width <= SLICE
            # The slice that is being multiplied, and the one that is on its way.
            arriving = max((self._size(one, SLICE) for one in operands if one not in before), default=0)
            split = max(self._size(one, SLICE) for one in operands) * format.scaled * bool(lasting)
            in_flight = max(arriving * (1 if single else 2), split)
            # Where one slice is all, the last of the sums come after its matmuls.
            if format.planes == 4:
                middle = max(self._size(one, SLICE) for one in operands) // 2
                accumulators = sums + (max(middle, sums - middle) if single else sums + middle)
            else:
                partial = min(columns * format.planes, 128) // 2 if format.scaled else 0
                accumulators = partial + sums - single * (partial // format.planes)
            fullest = max(fullest, sum(map(self._size, before)) + in_flight + accumulators)
        return fullest


def allocate(schedule: Schedule, picks: int) -> Registers:
    """As many warpgroups as leave about the same values in registers as the fewest do."""
    *many, fewest = (Registers(schedule, count, picks) for count in WARPGROUP_COUNTS)
    return next((one for one in many if one.fits and one.traffic <= _MORE_TRAFFIC * fewest.traffic), fewest)
