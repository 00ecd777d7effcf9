"""What the launch configs of chains and blocks share. Figures are microseconds for 2^20 rows on an H100."""

from __future__ import annotations

from dataclasses import dataclass

from mlpfuse.backends.device import Gpu
from mlpfuse.ir.workload import BYTES, Workload
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, Tiling, padded

MAX_LAYERS = 12
#: Offsets within a weight are 32-bit.
MAX_WIDTH = 2**15
#: Hopper and a B200 have more, and an A100 less.
LARGE_SHARED_MEMORY = 200 * 2**10

UNUSED = Tiling(0, 0, 0)


@dataclass(frozen=True)
class Config:
    """The tiling of the forward and, for training, the backward's method and the tilings of its kernels."""

    forward: Tiling
    method: str = ""
    input: Tiling = UNUSED
    weights: Tiling = UNUSED
    packs: bool = False  # The parameters are first copied into one padded buffer, as in all training.


def is_half(workload: Workload) -> bool:
    return BYTES[workload.precision] == 2


def weight_count(workload: Workload) -> int:
    return sum(padded(layer.n_in) * padded(layer.n_out) for layer in workload.graph.layers)


def resident_programs(workload: Workload, gpu: Gpu) -> int:
    """How many programs that hold every weight, and three tiles of input, share one multiprocessor."""
    graph, size = workload.graph, BYTES[workload.precision]
    inputs = [padded(width) for width in graph.sizes[: graph.input_count]]
    if max(*inputs, *(padded(graph.sizes[at]) for at in graph.outputs)) * size > 2 * MAX_WHOLE_WIDTH:
        return 0
    weight_bytes = weight_count(workload) * (10 if workload.precision == "fp32" else size)
    return gpu.shared_memory // (weight_bytes + 3 * 64 * sum(inputs) * size + 4096)


def resident(workload: Workload, gpu: Gpu) -> Tiling:
    # Two warpgroups hide each other's waits, best as separate programs (144 against 155).
    rows = 64 if resident_programs(workload, gpu) > 1 else 128
    return Tiling(rows, rows // 16, 3, resident=True, whole_bytes=2**15)


def recomputing(workload: Workload, gpu: Gpu) -> Tiling:
    """Every value is one tile."""
    weights, widest = weight_count(workload), max(workload.graph.widths)
    rows = 64 if widest <= 64 or weights <= 3 * 2**12 else 128
    stages = 3 if weights <= 2**13 and is_half(workload) else 2
    if gpu.capability[0] in (10, 11):
        stages = 1  # With sums in tensor memory, Triton 3.6's pipeliner fails an assertion on this loop.
    return Tiling(rows, rows // 16, stages, resident=True)


def _widest_in_fp32(workload: Workload) -> int:
    """The narrower side of its largest layer, where each matmul takes six or eight."""
    return max(min(one.n_in, one.n_out) for one in workload.graph.layers) * (workload.precision == "fp32")


def spills(workload: Workload, gpu: Gpu) -> bool:
    """Whether tiles of 128 rows would spill many KB for each thread, and take up to a minute to compile."""
    return _widest_in_fp32(workload) > 64 and gpu.capability != (9, 0)


def overflows(workload: Workload, gpu: Gpu) -> bool:
    """Whether even tiles of 64 rows would need more tensor memory or shared memory than there is."""
    widest = _widest_in_fp32(workload)
    if gpu.capability[0] == 10:
        return widest >= 128
    if workload.is_chain:
        return widest > 128 and gpu.shared_memory < LARGE_SHARED_MEMORY
    return widest >= 256 and gpu.shared_memory < 2**17
