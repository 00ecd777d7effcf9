"""Turns a schedule for one tile into that of a program which holds the weights and loops over tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from mlpfuse.schedule.instructions import SUMS, Held, Instruction, Phase, Resident, Schedule, Sum
from mlpfuse.schedule.program import MOST_HELD_COLUMNS, NO_BIAS, Edge, Matrix

Edges = tuple[Edge, ...]


def _in_order(phases: Sequence[Phase]) -> list[tuple[Instruction, Edges]]:
    """Each instruction in the order that it runs, with the edges of its arguments."""
    found: list[tuple[Instruction, Edges]] = []
    values: list[Edge] = []

    def run(steps: Sequence[Instruction], seen: list[Edge], results: list[Edge]) -> None:
        for step in steps:
            found.append((step, tuple(seen[arg] for arg in step.args)))
            results.append(step.edge)

    for phase in phases:
        run(phase.straight, values, values)
        local = [values[at] for at in phase.given]
        run(phase.body, local, local)
        run(phase.totals, local, values)
    return found


def _tiles(edge: Edge) -> Edge:
    return Edge(edge.width, edge.tile, "fp32")


def _operands(step: Instruction, edges: Edges) -> list[Held]:
    """The instruction's matrices in the tiles that it reads, and then its bias."""
    befores = [*map(_tiles, edges)] if step.kind == "product" else [None] * len(step.matrices)
    pairs = zip((*step.matrices, step.bias), (*befores, None), strict=True)
    return [Held(matrix, before, _tiles(step.edge)) for matrix, before in pairs]


def resident(schedule: Schedule, first: int) -> Resident:
    """What the program keeps follows the kernel's tensors, of which there are ``first``."""
    steps = _in_order(schedule.phases)
    operands = [_operands(*one) for one in steps]
    # Left in the loop, the vectors of norms would be copied through shared memory for every tile.
    held = [*dict.fromkeys(one for *matrices, _ in operands for one in matrices)]
    biases = [*dict.fromkeys(bias for *_, bias in operands if bias.matrix != NO_BIAS)]
    columns = sum(one.after.tile * one.after.slices for one in (*held, *biases) if one.is_vector)
    held += biases * (columns <= MOST_HELD_COLUMNS)
    # The compiler fetches aligned rows ahead of time by itself.
    loads = (step for step, _ in steps if step.kind == "load" and not step.place.channels_first)
    ahead = tuple(dict.fromkeys(step for step in loads if step.place.pitch % 2))
    sums = tuple(Sum(step, at, edges[0]) for at, (step, edges) in enumerate(steps) if step.kind in SUMS)
    slots = {one: slot for slot, one in enumerate([*held, *ahead, *(one.step for one in sums)], first)}

    def kept(one: Held) -> Matrix:
        return replace(one.matrix, index=slots[one], held=True) if one in slots else one.matrix

    new = (
        replace(step, matrices=tuple(map(kept, matrices)), bias=kept(bias), held=slots.get(step, step.held))
        for (step, _), (*matrices, bias) in zip(steps, operands, strict=True)
    )
    phases = []
    for phase in schedule.phases:
        straight, body, totals = (
            tuple(islice(new, len(part))) for part in (phase.straight, phase.body, phase.totals)
        )
        phases.append(replace(phase, straight=straight, body=body, totals=totals))
    loaded = tuple(replace(one, transposed=one.flipped in held[:at]) for at, one in enumerate(held))
    return Resident(replace(schedule.frame, resident=True), tuple(phases), loaded, ahead, sums)
