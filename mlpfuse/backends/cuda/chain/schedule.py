"""The steps of one tile's backward, and where in shared memory each step finds its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlpfuse.backends.cuda.chain.packed import Edge
from mlpfuse.backends.cuda.chain.sums import Wanted

#: An edge's "values" or "deltas". Until a delta is known, its place may hold the derivative.
Tile = tuple[str, int]
LINES_PER_COLUMN = 8


@dataclass(frozen=True)
class Step:
    """What a team does between two barriers: ``ahead``, ``turn``, ``back``, ``input`` or ``sums``."""

    kind: str
    edge: int
    chunk: int = 16  # The columns that one matmul gives.


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    summed_in: dict[int, int]  # For each wanted layer, the step that sums its gradients.
    with_derivatives: frozenset[int]  # The edges whose derivatives are kept on the way ahead.
    places: dict[Tile, int]
    lines: int


def schedule(edges: Sequence[Edge], held: Sequence[int], wanted: Wanted, needs_input: bool) -> Schedule:
    """``held`` are the columns of each edge that are on the chip at once."""
    depth, lowest = len(edges) - 1, 0 if needs_input else min(wanted)
    top = depth - edges[-1].linear
    returns_to = range(top - 1, lowest, -1)
    steps = (
        *(Step("ahead", edge) for edge in range(1, top)),
        Step("turn" if top > lowest else "ahead", top),
        *(Step("back", edge) for edge in returns_to),
        Step("input" if needs_input else "sums", 0),
    )
    summed_in = {layer: top + max(0, top - 1 - layer) for layer in wanted}
    with_derivatives = frozenset(at for at in returns_to if not (edges[at].linear or edges[at].plain_relu))

    # The ends are written before the first step.
    uses: dict[Tile, list[int]] = {("values", 0): [-1], ("deltas", depth): [-1]}
    for at, step in enumerate(steps):
        for tile in _touched(step, edges, wanted, with_derivatives):
            uses.setdefault(tile, []).append(at)
    for layer, at in summed_in.items():
        for tile in [("deltas", layer + 1), ("values", layer)][: 1 + wanted[layer][0]]:
            uses.setdefault(tile, []).append(at)

    lifetimes = {tile: (min(at), max(at)) for tile, at in uses.items()}
    return Schedule(steps, summed_in, with_derivatives, *_first_fit(lifetimes, held))


def _touched(
    step: Step, edges: Sequence[Edge], wanted: Wanted, with_derivatives: frozenset[int]
) -> list[Tile]:
    """The tiles that a step reads or writes, apart from its sums."""
    at, tiles = step.edge, []
    if step.kind in ("ahead", "turn"):
        tiles.append(("values", at - 1))
    if step.kind in ("turn", "back", "input") and at < len(edges) - 1:
        tiles.append(("deltas", at + 1))
    if step.kind in ("turn", "back") or at in with_derivatives:
        tiles.append(("deltas", at))
    summed_later = step.kind == "turn" and wanted.get(at, (False, False))[0]
    if step.kind == "ahead" or summed_later or (step.kind == "back" and edges[at].plain_relu):
        tiles.append(("values", at))
    return tiles


def _first_fit(lifetimes: dict[Tile, tuple[int, int]], held: Sequence[int]) -> tuple[dict[Tile, int], int]:
    """Each tile's first line, the largest tiles first, and the line after all of them."""
    sizes = {tile: LINES_PER_COLUMN * held[tile[1]] for tile in lifetimes}
    places: dict[Tile, int] = {}
    for tile in sorted(lifetimes, key=lambda tile: (-sizes[tile], lifetimes[tile])):
        (born, gone), line = lifetimes[tile], 0
        for other in sorted(places, key=places.__getitem__):
            together = lifetimes[other][0] <= gone and born <= lifetimes[other][1]
            if together and places[other] < line + sizes[tile]:
                line = max(line, places[other] + sizes[other])
        places[tile] = line
    return places, max(line + sizes[tile] for tile, line in places.items())
