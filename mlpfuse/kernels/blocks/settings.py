"""Which blocks the kernel takes, and the launch settings worth timing."""

from __future__ import annotations

import functools

from mlpfuse.block import Block, BlockWorkload
from mlpfuse.chain import BYTES, PLAIN
from mlpfuse.kernels.blocks.gradients import Backward
from mlpfuse.kernels.blocks.lowering import Forward
from mlpfuse.kernels.blocks.scheduling import Unschedulable, phases
from mlpfuse.kernels.settings import MAX_LAYERS, MAX_WIDTH
from mlpfuse.kernels.tiling import Tiling

MAX_OPS = 64
SETTINGS = ("block", "block-64")


def tiling(workload: BlockWorkload, name: str) -> Tiling:
    half = BYTES[workload.precision] == 2
    if name == "block":
        return Tiling(128, 8, 3 if half else 2, whole_bytes=2**15, whole_width=128, slice=64 if half else 32)
    if name == "block-64":
        return Tiling(64, 4, 2, whole_bytes=2**15, whole_width=128 if half else 64, slice=64 if half else 32)
    raise ValueError(f"the Triton backend has no setting {name!r} for blocks")


def weights_tiling(workload: BlockWorkload) -> Tiling:
    return Tiling(64, 8, 3, slice=128) if BYTES[workload.precision] == 2 else Tiling(64, 4, 2)


@functools.lru_cache(1024)
def refusal(block: Block, training: bool) -> str | None:
    if len(block.layers) > MAX_LAYERS or len(block.ops) > MAX_OPS:
        return f"one kernel takes at most {MAX_LAYERS} layers and {MAX_OPS} ops"
    if max(block.sizes) > MAX_WIDTH:
        return f"too wide: the kernels take widths up to {MAX_WIDTH}"
    workload = BlockWorkload.of(block, training=training)
    forward = Forward(workload, PLAIN)
    tapes = [Backward(forward, block.trainable).tape] if training else []
    try:
        for tape in (forward.tape, *tapes):
            phases(tape.instructions, workload.precision, tiling(workload, SETTINGS[0]))
    except Unschedulable as error:
        return str(error)
    return None
