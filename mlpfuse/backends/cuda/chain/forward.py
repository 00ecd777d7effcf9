"""Planning the forward: how many warpgroups share a multiprocessor, and which weights are streamed."""

from __future__ import annotations

from dataclasses import dataclass

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.chain.packed import Edge, PackedWeights, edges_of, weight_lines
from mlpfuse.backends.cuda.source import (
    IDLE_REGISTERS,
    LINE_BYTES,
    WARPGROUP_THREADS,
    Build,
    Piece,
    operand_registers,
)
from mlpfuse.backends.device import Gpu
from mlpfuse.ir.workload import Layout, Workload

#: Warpgroups on a multiprocessor. More of them fill more of each other's waits, and have fewer registers.
WARPGROUP_COUNTS = (6, 4, 3, 2)
#: The columns of a wide layer that one matmul gives.
CHUNK = 64
#: Two pieces may be in use while a third arrives.
FEWEST_STAGES, MOST_STAGES = 3, 8
PACK_BLOCKS, PACK_THREADS = 32, 256


@dataclass(frozen=True)
class Forward:
    packed: PackedWeights
    warpgroups: int
    chunks: tuple[int, ...]  # For each layer, the columns that one matmul gives.
    loads_early: bool  # The next tile's input waits in registers.
    streamed: tuple[int, ...]
    stages: int

    def builds(self, layout: Layout) -> dict[str, Build]:
        packed = self.packed
        resident = min((packed.layers[at].weight for at in self.streamed), default=packed.lines)
        pieces = tuple(
            Piece(packed.layers[at].weight + start, lines)
            for at, start, lines in _pieces(packed.edges, self.chunks)
            if at in self.streamed
        ) or (Piece(0, 0),)
        stage_lines = max(piece.lines for piece in pieces)
        signals = resident + self.stages * stage_lines
        gathering = packed.gathering(layout)
        constants = gathering | {
            "DENSE_INPUT": layout.input == "dense",
            "STRIDED_INPUT": layout.input == "strided",
            "CHUNKS": self.chunks,
            "LOADS_EARLY": self.loads_early,
            "SAVES_PACKED": packed.workload.training and not self.streamed,
            "HALVES": 0,
            "STREAMS": bool(self.streamed),
            "PIECES": pieces,
            "RING": resident,
            "STAGES": self.stages,
            "STAGE_LINES": stage_lines,
            "SIGNALS": signals,
        }
        shared = (signals + self.stages) * LINE_BYTES
        threads = self.warpgroups * WARPGROUP_THREADS
        found = {"forward": Build.of("forward", constants, threads, shared, forms.source(packed.workload))}
        if self.streamed:
            found["pack"] = Build.of("pack", gathering | {"BLOCKS": PACK_BLOCKS}, PACK_THREADS)
        return found


def _pieces(edges: tuple[Edge, ...], chunks: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The layer, the first line within its weights and the length of each piece, in the order of use."""
    pieces = []
    for at, chunk in enumerate(chunks):
        if edges[at].sliced:
            continue
        before, after = edges[at].padded // 8, edges[at + 1]
        for column in range(0, after.padded, chunk):
            pieces.append((at, column * before, min(chunk, after.padded - column) * before))
            if after.sliced:
                beyond = edges[at + 2].padded // 8
                pieces.append((at + 1, column * beyond, chunk * beyond))
    return pieces


def _registers(edges: tuple[Edge, ...], at: int, chunk: int) -> int:
    """At a layer's fullest point. A 16-bit column takes a quarter of a register, and a sum half of one."""
    before, after = edges[at].padded, edges[at + 1].padded
    if edges[at].sliced:
        return 0
    if edges[at + 1].sliced:
        return before // 4 + 3 * chunk // 4 + edges[at + 2].padded // 2
    summed = min(2 * chunk, after)  # The compiler starts a chunk before the last one is activated.
    return before // 4 + summed // 2 + (after - summed) // 4 * (at + 2 < len(edges))


def _streaming(
    packed: PackedWeights, chunks: tuple[int, ...], gpu: Gpu
) -> tuple[tuple[int, ...], int] | None:
    """The layers to stream, the largest first, and the stages of their ring. None if nothing fits."""
    sizes = [weight_lines(packed.edges, at) for at in range(len(chunks))]
    room = gpu.shared_memory // LINE_BYTES - (packed.lines - sum(sizes)) - MOST_STAGES
    if sum(sizes) <= room:
        return (), 1
    pieces = _pieces(packed.edges, chunks)
    order = sorted(range(len(sizes)), key=lambda at: (-sizes[at], -at))
    for count in range(1, len(order) + 1):
        stage_lines = max(lines for at, _, lines in pieces if at in order[:count])
        stages = (room - sum(sizes[at] for at in order[count:])) // stage_lines
        if stages >= FEWEST_STAGES:
            return tuple(order[:count]), min(stages, MOST_STAGES)
    return None


def plan(workload: Workload, gpu: Gpu) -> Forward | None:
    """As many warpgroups as the registers allow. None where the chain does not fit."""
    edges = edges_of(workload)
    chunks = (CHUNK,) * (len(edges) - 1)
    streaming = _streaming(PackedWeights.of(workload), chunks, gpu)
    if streaming is None:
        return None
    streamed, stages = streaming
    if not streamed:  # Only a ring needs small pieces.
        chunks = tuple(
            2 * CHUNK if not edge.sliced and edge.padded <= 2 * CHUNK else CHUNK for edge in edges[1:]
        )
    used = max(_registers(edges, at, chunk) for at, chunk in enumerate(chunks))
    with_next_input = used + max(0, edges[0].padded // 4 - IDLE_REGISTERS)
    warpgroups = next(
        (count for count in WARPGROUP_COUNTS if with_next_input <= operand_registers(count)),
        WARPGROUP_COUNTS[-1],
    )
    if used > operand_registers(warpgroups):
        return None
    loads_early = with_next_input <= operand_registers(warpgroups)
    return Forward(PackedWeights.of(workload, streamed), warpgroups, chunks, loads_early, streamed, stages)
