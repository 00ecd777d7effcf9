"""Orders a tape into phases, and decides which values exist only slice by slice.

Elementwise instructions that feed each other form a group. A sliced group runs in one loop, between products
of whole values before it and sums into whole values after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mlpfuse.ir.workload import BYTES
from mlpfuse.schedule.instructions import READS, ROW_WISE, Instruction, Phase
from mlpfuse.schedule.program import ABSENT, NO_BIAS, Matrix
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, Tiling, padded

_FOLLOWERS = ("store", "round", "derivative")


class Unschedulable(ValueError):
    """No single kernel can hold the block's values."""


def _is_read(steps: Sequence[Instruction], at: int) -> bool:
    step = steps[at]
    return step.kind in READS or (step.kind == "round" and steps[step.args[0]].kind in READS)


def _with_own_reads(tape: Sequence[Instruction]) -> list[Instruction]:
    """Reading a value again from the cache costs less than holding it, and keeps its users' groups apart."""
    steps: list[Instruction] = []
    moved: dict[int, int] = {}
    operands: dict[int, int] = {}  # Narrow operands of products wait in shared memory, and are shared.

    def copy(at: int, shared: bool = False) -> int:
        if at in moved:
            return moved[at]
        if not (shared and at in operands):
            step = tape[at]
            shares = step.kind in ("product", "weight_sum")
            args = tuple(copy(arg, shares and tape[arg].edge.width <= MAX_WHOLE_WIDTH) for arg in step.args)
            steps.append(replace(step, args=args))
            if shared:
                operands[at] = len(steps) - 1
        return operands[at] if shared else len(steps) - 1

    followers = defaultdict(list)
    for at, step in enumerate(tape):
        if step.kind in _FOLLOWERS:
            followers[step.args[0]].append(at)

    def place(at: int) -> None:
        """What rounds or stores a value follows at once, so that its registers come free."""
        if not _is_read(tape, at):
            moved[at] = copy(at)
        for follower in followers[at]:
            place(follower)

    for at, step in enumerate(tape):
        if step.kind not in _FOLLOWERS:
            place(at)
    return steps


def _groups(steps: Sequence[Instruction]) -> list[int]:
    """For each instruction, the last of its group."""
    last = list(range(len(steps)))

    def find(at: int) -> int:
        while last[at] != at:
            at = last[at]
        return at

    for at, step in enumerate(steps):
        for arg in () if step.kind == "product" else step.args:
            last[find(arg)] = at
    return [find(at) for at in range(len(steps))]


class _Scheduler:
    def __init__(self, tape: Sequence[Instruction], precision: str, tiling: Tiling) -> None:
        self.steps, self.tiling, self.size = _with_own_reads(tape), tiling, BYTES[precision]
        self.group = _groups(self.steps)
        self.members: dict[int, list[int]] = defaultdict(list)
        self.neighbours: dict[int, set[int]] = defaultdict(set)
        for at, step in enumerate(self.steps):
            self.members[self.group[at]].append(at)
            for arg in step.args if step.kind == "product" else ():
                self.neighbours[self.group[at]].add(self.group[arg])
                self.neighbours[self.group[arg]].add(self.group[at])
        self.sliced: set[int] = set()

    def width(self, group: int) -> int:
        return self.steps[group].edge.width

    def choose_slices(self) -> None:
        for group in self.members:
            if self.width(group) > MAX_WHOLE_WIDTH and (why := self._slice(group)):
                raise Unschedulable(f"too wide: {self.width(group)} features {why}")
        # Slices let the next weights load while these are multiplied. Inputs come last: they wait in memory.
        groups = sorted(self.members, key=lambda group: _is_read(self.steps, group))
        if self.tiling.resident:  # Slices only save registers, and most where the next layer is narrow.
            groups = [group for group in reversed(groups) if len(self.neighbours[group]) > 1]
        for group in groups:
            widest = max(map(self.width, self.neighbours[group]), default=0)
            heavy = padded(self.width(group)) * padded(widest) * self.size > self.tiling.whole_bytes
            large = heavy or self.width(group) > self.tiling.whole_width
            if large and self.width(group) > self.tiling.slice and group not in self.sliced:
                self._slice(group)

    def _slice(self, group: int) -> str | None:
        """Slice the group, or say why not."""
        if any(self.steps[at].kind in ROW_WISE for at in self.members[group]):
            return "are normalised together"
        if self.neighbours[group] & {group, *self.sliced}:
            return "meet a layer whose other side is as wide"
        self.sliced.add(group)
        if self.order() is None:
            self.sliced.remove(group)
            return "are needed again after a later layer"
        return None

    def order(self) -> list[int] | None:
        """Instructions, and sliced groups by their last one, each after its needs. None for a cycle."""
        tasks = [group if group in self.sliced else at for at, group in enumerate(self.group)]
        needs: dict[int, set[int]] = defaultdict(set)
        for task, step in zip(tasks, self.steps, strict=True):
            needs[task] |= {tasks[arg] for arg in step.args} - {task}
        waiting, done = sorted(needs), dict[int, None]()
        while waiting:
            ready = next((task for task in waiting if needs[task] <= done.keys()), None)
            if ready is None:
                return None
            waiting.remove(ready)
            done[ready] = None
        return list(done)

    def tiled(self, at: int) -> Instruction:
        step, width = self.steps[at], self.steps[at].edge.width
        if self.group[at] in self.sliced:
            tile = self.tiling.slice
        else:
            tile = min(64 if 128 < width <= 192 else padded(width), self.tiling.whole_width)
        return replace(step, edge=replace(step.edge, tile=tile))


class _Writer:
    """Numbers values as the kernel will."""

    def __init__(self, scheduler: _Scheduler) -> None:
        self.scheduler, self.steps = scheduler, scheduler.steps
        self.phases: list[Phase] = []
        self.straight: list[Instruction] = []
        self.count = 0
        self.value: dict[int, int] = {}  # For a product that loops are still adding to, its sum so far.

    def append(self, at: int, step: Instruction) -> None:
        self.straight.append(step)
        self.value[at], self.count = self.count, self.count + 1

    def product(self, at: int, terms: Sequence[tuple[int, Matrix]]) -> Instruction:
        args, matrices = zip(*terms, strict=True) if terms else ((), ())
        step = replace(
            self.scheduler.tiled(at), args=args, matrices=matrices, onto=self.value.get(at, ABSENT)
        )
        return replace(step, bias=NO_BIAS) if at in self.value else step

    def whole(self, at: int) -> None:
        step, scheduler = self.scheduler.tiled(at), self.scheduler
        if step.kind != "product":
            return self.append(at, replace(step, args=tuple(self.value[arg] for arg in step.args)))
        terms = zip(step.args, step.matrices, strict=True)
        left = [(self.value[arg], one) for arg, one in terms if scheduler.group[arg] not in scheduler.sliced]
        if left:
            self.append(at, self.product(at, left))

    def loop(self, group: int) -> None:
        scheduler, members = self.scheduler, self.scheduler.members[group]
        outer = list(
            dict.fromkeys(arg for at in members for arg in self.steps[at].args if arg not in members)
        )
        local = {at: index for index, at in enumerate([*outer, *members])}
        body = [
            replace(step, args=tuple(local[arg] for arg in step.args))
            for step in map(scheduler.tiled, members)
        ]
        totals = {}
        for at, step in enumerate(self.steps):
            terms = zip(step.args, step.matrices, strict=False)
            if step.kind == "product" and (ours := [(local[a], one) for a, one in terms if a in members]):
                if at not in self.value:
                    self.append(at, self.product(at, []))
                totals[at] = self.product(at, ours)
        edge, given = body[0].edge, tuple(self.value[at] for at in outer)
        phase = Phase(
            tuple(self.straight), edge.slices, edge.tile, given, tuple(body), tuple(totals.values())
        )
        self.phases.append(phase)
        self.straight = []
        for at in totals:
            self.value[at], self.count = self.count, self.count + 1


def single_tiles(tape: Sequence[Instruction]) -> tuple[Phase, ...]:
    """One phase, in which every value is one tile."""
    steps = _with_own_reads(tape)
    return (Phase(tuple(replace(one, edge=replace(one.edge, tile=padded(one.edge.width))) for one in steps)),)


def phases(tape: Sequence[Instruction], precision: str, tiling: Tiling) -> tuple[Phase, ...]:
    """Raises ``Unschedulable``."""
    scheduler = _Scheduler(tape, precision, tiling)
    scheduler.choose_slices()
    writer = _Writer(scheduler)
    for task in scheduler.order() or ():
        writer.loop(task) if task in scheduler.sliced else writer.whole(task)
    return (*writer.phases, Phase(tuple(writer.straight)))
