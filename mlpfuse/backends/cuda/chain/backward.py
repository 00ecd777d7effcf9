"""Planning the backward: teams that fit the registers and shared memory, in as few passes as will do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.chain.packed import CONSTANT_LINES, Layer, PackedWeights
from mlpfuse.backends.cuda.chain.schedule import LINES_PER_COLUMN, Schedule, Step, schedule
from mlpfuse.backends.cuda.chain.sums import Gradient, Sum, Wanted, share_out
from mlpfuse.backends.cuda.source import (
    IDLE_REGISTERS,
    LINE_BYTES,
    TILE,
    WARPGROUP_THREADS,
    Build,
    operand_registers,
)
from mlpfuse.backends.device import Gpu
from mlpfuse.schedule.program import ABSENT
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, round_up

#: Teams on a multiprocessor and warpgroups in each, best first. Teams fill each other's waits.
SHAPES = ((3, 1), (2, 1), (1, 2))
#: Each slice rounds the input's gradient again.
MOST_SLICES = 4
MOST_PASSES = 3
#: Stands for the input's gradient among those of the layers.
_INPUT = -1


@dataclass(frozen=True)
class Slot:
    """An edge in shared memory: its columns there, one warpgroup's share of them, and its two tiles."""

    held: int
    share: int
    values: int
    deltas: int
    keeps_derivatives: bool


@dataclass(frozen=True)
class Copy:
    """Lines of packed weights that go to shared memory. Each slice starts ``advance`` further on."""

    target: int
    source: int
    lines: int
    advance: int = 0


@dataclass(frozen=True)
class Pass:
    """One launch. It runs the whole chain again, and sums the gradients of some layers."""

    packed: PackedWeights
    teams: int
    warpgroups: int
    slices: int
    schedule: Schedule
    slots: tuple[Slot, ...]
    sums: tuple[Sum, ...]
    pitch: int

    @property
    def shared_bytes(self) -> int:
        copies = self._weights()[1]
        # The weights follow the tiles, and give room to a block that reaches past the last tile.
        lines = max(copies[-1].target + copies[-1].lines, copies[0].target + LINES_PER_COLUMN * TILE)
        return lines * LINE_BYTES

    def _weights(self) -> tuple[tuple[Layer, ...], tuple[Copy, ...]]:
        """Where the layers lie in shared memory, and how they get there."""
        packed, start = self.packed, self.teams * self.schedule.lines
        if self.slices == 1:
            return tuple(layer.moved(start) for layer in packed.layers), (Copy(start, 0, packed.lines),)
        copies, layers = [Copy(start, 0, CONSTANT_LINES)], []

        def copy(source: int, lines: int, sliced: bool) -> int:
            if source == ABSENT:
                return ABSENT
            copies.append(Copy(copies[-1].target + copies[-1].lines, source, lines, lines * sliced))
            return copies[-1].target

        for at, layer in enumerate(packed.layers):
            n_in, n_out = self.slots[at].held, self.slots[at + 1].held
            weight = copy(layer.weight, n_in * n_out // 8, True)
            layers.append(replace(layer, weight=weight, bias=copy(layer.bias, n_out, at == 0)))
        return tuple(layers), tuple(copies)

    def build(self, sums_before: int) -> Build:
        layers, copies = self._weights()
        constants = self.packed.constants() | {
            "LAYERS": layers,
            "COPIES": copies,
            "HALVES": copies[0].target,
            "WARPGROUPS": self.warpgroups,
            "SLICES": self.slices,
            "STEPS": self.schedule.steps,
            "SLOTS": self.slots,
            "TEAM_LINES": self.schedule.lines,
            "SUMS": self.sums,
            "SUM_REGISTERS": max(1, sum(one.registers for one in self.sums)),
            "SUMS_PITCH": self.pitch,
            "SUMS_BEFORE": sums_before,
        }
        threads = self.teams * self.warpgroups * WARPGROUP_THREADS
        return Build.of("backward", constants, threads, self.shared_bytes, forms.source(self.packed.workload))

    def gradients(self, sums_before: int) -> Iterator[Gradient]:
        rows = sums_before, self.teams, self.pitch
        for layer, one in enumerate(self.sums):
            if one.blocks:
                yield Gradient(layer, False, one.turned, *rows, one.at, one.bias_at - one.at)
            if one.bias_blocks:
                yield Gradient(layer, True, False, *rows, one.bias_at, self.packed.edges[layer + 1].padded)


def _registers(step: Step) -> int:
    """A turn has two matmuls running, and each takes half a register for a column."""
    return {"turn": step.chunk, "sums": 0}.get(step.kind, step.chunk // 2)


def _chunked(step: Step, share: int, unit: int, room: int) -> Step | None:
    """The step in the fewest chunks that ``room`` registers hold."""
    ways = (replace(step, chunk=round_up(-(-share // count), unit)) for count in range(1, share // unit + 1))
    return next((way for way in ways if _registers(way) <= room), None)


def _pass(packed: PackedWeights, wanted: Wanted, needs_input: bool, slices: int, gpu: Gpu) -> Pass | None:
    """With the best shape of teams that fits."""
    edges = packed.edges
    held = [edge.padded // (slices if edge.sliced else 1) for edge in edges]
    if max(held) > MAX_WHOLE_WIDTH or packed.lines // slices * LINE_BYTES > gpu.shared_memory:
        return None
    order = schedule(edges, held, wanted, needs_input)
    for teams, warpgroups in SHAPES:
        shares = [
            round_up(-(-columns // warpgroups), edge.unit) for edge, columns in zip(edges, held, strict=True)
        ]
        sums, pitch = share_out(packed, held, wanted, warpgroups)
        room = operand_registers(teams * warpgroups) - sum(one.registers for one in sums)
        room_beside_ends = room - max(0, (shares[0] + shares[-1]) // 4 - IDLE_REGISTERS)
        rooms = [room] * (len(order.steps) - 1) + [room_beside_ends]
        chunked = [
            _chunked(step, shares[step.edge], edges[step.edge].unit, free)
            for step, free in zip(order.steps, rooms, strict=True)
        ]
        steps = tuple(filter(None, chunked))
        # A third team is worth having only while no step has to go in chunks.
        if not all(chunked) or (teams > 2 and any(step.chunk < shares[step.edge] for step in steps)):
            continue
        slots = tuple(
            Slot(
                held[at],
                shares[at],
                order.places.get(("values", at), ABSENT),
                order.places.get(("deltas", at), ABSENT),
                at in order.with_derivatives,
            )
            for at in range(len(edges))
        )
        timed = tuple(replace(one, step=order.summed_in.get(layer, ABSENT)) for layer, one in enumerate(sums))
        found = Pass(packed, teams, warpgroups, slices, replace(order, steps=steps), slots, timed, pitch)
        if found.shared_bytes <= gpu.shared_memory:
            return found
    return None


def _slice_counts(packed: PackedWeights) -> list[int]:
    """Between two layers, and with no activation after them, slices of the hidden edge are independent."""
    _, hidden, *rest = packed.edges
    if len(rest) > 1 or not (hidden.sliced and rest[0].linear) or packed.workload.input_dtype == "fp32":
        return [1]
    return [count for count in range(1, MOST_SLICES + 1) if hidden.padded % (count * TILE) == 0]


def plan(packed: PackedWeights, needs: Sequence[bool], gpu: Gpu) -> tuple[Pass, ...]:
    """The passes for the gradients that ``needs`` flags, as in ``Layout``. Empty where they do not fit."""
    flags = iter(needs[1:])
    pairs = [(next(flags), layer.bias and next(flags)) for layer in packed.workload.chain.layers]
    wanted = {at: pair for at, pair in enumerate(pairs) if any(pair)}
    for slices in _slice_counts(packed):
        if found := _pass(packed, wanted, needs[0], slices, gpu):
            return (found,)
    passes: list[Pass] = []
    left = [_INPUT] * needs[0] + sorted(wanted)
    while left and len(passes) < MOST_PASSES:
        # The last layers first, since their passes need not go all the way back.
        for start in range(len(left)):
            part = {layer: wanted[layer] for layer in left[start:] if layer != _INPUT}
            if found := _pass(packed, part, left[start] == _INPUT, 1, gpu):
                break
        else:
            return ()
        passes.append(found)
        del left[start:]
    return () if left else tuple(passes)
