"""Which blocks the kernel takes, and the launch configs worth timing."""

from __future__ import annotations

import functools
from dataclasses import replace

from mlpfuse.backends.device import Gpu
from mlpfuse.backends.triton.configs import (
    MAX_LAYERS,
    MAX_WIDTH,
    Config,
    is_half,
    overflows,
    recomputing,
    resident,
    resident_programs,
    spills,
    weight_count,
)
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import ENCODINGS, ROW_NORMS
from mlpfuse.ir.workload import BYTES, PLAIN, Workload
from mlpfuse.schedule.gradients import Backward
from mlpfuse.schedule.lowering import Forward
from mlpfuse.schedule.scheduling import Unschedulable, phases
from mlpfuse.schedule.tiling import Tiling

MAX_OPS = 64
#: With 32-bit operands, more spill registers and take minutes to compile.
MAX_32_BIT_WEIGHTS = 2**18
STREAMED = ("block", "block-64")
CONFIGS = (*STREAMED, "block-resident", "block-recompute")


def _streamed(workload: Workload, name: str) -> Tiling:
    """The figures are microseconds for 2^18 rows on an H100."""
    block, half = workload.graph, BYTES[workload.precision] == 2
    sides = [min(layer.n_in, layer.n_out) for layer in block.layers]
    narrow = half and max(sides) <= 128
    if name == "block":
        found = Tiling(128, 8, 3 if half else 2, whole_bytes=2**15, whole_width=128, slice=32)
        if half and workload.training:
            return replace(found, slice=64)
        # With no whole row to normalise, a second program fits the registers (177 against 236).
        light = narrow and len(sides) <= 3 and not block.where(*ROW_NORMS)
        return replace(found, registers=128 if light else None)
    if name == "block-64":
        found = Tiling(64, 4, 3 if half else 2, whole_bytes=2**15, whole_width=128 if half else 64, slice=32)
        return replace(found, registers=168 if narrow else None)  # Three programs (246 against 284).
    raise ValueError(f"the Triton backend has no config {name!r} for blocks")


def candidates(workload: Workload, gpu: Gpu) -> tuple[str, ...]:
    """The streamed configs come first, since they fit the most."""
    graph, programs = workload.graph, resident_programs(workload, gpu)
    if spills(workload, gpu):
        return () if overflows(workload, gpu) else STREAMED[1:]
    if not workload.training:
        return (*STREAMED, *["block-resident"] * (programs > 0))
    widest = max(size for size, op in zip(graph.sizes, graph.ops, strict=True) if op.kind != "concat")
    small = widest <= 128 and weight_count(workload) <= (6 if is_half(workload) else 1) * 2**12
    recomputes = small and programs > 0 and not graph.channels_first
    return (*STREAMED, *["block-resident"] * (programs > 1), *["block-recompute"] * recomputes)


def resolve(workload: Workload, gpu: Gpu, name: str) -> Config:
    if name == "block-recompute":
        return Config(resident(workload, gpu), "recompute", recomputing(workload, gpu))
    if name == "block-resident":
        # Saving passes through shared memory, where a third stage would crowd out the second program.
        tiling = replace(resident(workload, gpu), stages=2 if workload.training else 3)
    else:
        tiling = _streamed(workload, name)
    summing = Tiling(64, 8, 3, slice=128) if is_half(workload) else Tiling(64, 4, 2)
    return Config(tiling, "saved", tiling, summing)


def refusal(workload: Workload) -> str | None:
    if workload.graph.where(*ENCODINGS):
        return "only the CUDA kernels for Hopper fuse an encoding"
    if workload.graph.mixes_rows:
        return "only the CUDA kernels for Hopper fuse BatchNorm in training"
    if workload.graph.broadcasts:
        return "only the CUDA kernels for Hopper fuse a sum or a product with one number for each row"
    if workload.graph.is_indexed or workload.graph.members or workload.graph.cycles:
        return "only the CUDA kernels for Hopper fuse gathers, sums by index and ensembles"
    weights = sum(layer.n_in * layer.n_out for layer in workload.graph.layers)
    if not is_half(workload) and weights > MAX_32_BIT_WEIGHTS:
        return "a block this large is fused only in fp16 or bf16, or under autocast"
    return _obstacle(workload.graph, workload.training)


@functools.lru_cache(1024)
def _obstacle(block: Graph, training: bool) -> str | None:
    if len(block.layers) > MAX_LAYERS or len(block.ops) > MAX_OPS:
        return f"one kernel takes at most {MAX_LAYERS} layers and {MAX_OPS} ops"
    if max(block.sizes) > MAX_WIDTH:
        return f"too wide: the kernels take widths up to {MAX_WIDTH}"
    workload = Workload.of(block, training=training)
    forward = Forward(workload, PLAIN)
    tapes = [Backward(forward, block.trainable).tape] if training else []
    try:
        for tape in (forward.tape, *tapes):
            phases(tape.instructions, workload.precision, _streamed(workload, STREAMED[0]))
    except Unschedulable as error:
        return str(error)
    return None
