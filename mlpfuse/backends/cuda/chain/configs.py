"""Which chains the CUDA kernels take, and all the kernels of one.

Each chain has one config. Its name says how the chain fits, which is what sets its speed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.chain import backward, forward
from mlpfuse.backends.cuda.chain.sums import reduction
from mlpfuse.backends.cuda.source import Build
from mlpfuse.backends.device import Gpu
from mlpfuse.ir.workload import BYTES, Layout, Workload
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH

MAX_LAYERS = 12
#: Biases stay in shared memory, at 16 bytes each.
MAX_WIDTH = 4096


@dataclass(frozen=True)
class Plan:
    forward: forward.Forward
    passes: tuple[backward.Pass, ...] = ()

    @property
    def name(self) -> str:
        name = "streamed" if self.forward.streamed else "resident"
        if not self.passes:
            return name
        method = "passes" if len(self.passes) > 1 else "slices" if self.passes[0].slices > 1 else "whole"
        return f"{name}+{method}"

    @property
    def sums_before(self) -> list[int]:
        """For each block of the grid: the partial sums before each pass's, and lastly those of all."""
        return list(accumulate((one.teams * one.pitch for one in self.passes), initial=0))

    def builds(self, layout: Layout) -> tuple[dict[str, Build], int]:
        """The kernels by role, and the blocks of ``reduce``."""
        found, gradients, blocks = self.forward.builds(layout), [], 0
        for at, (one, before) in enumerate(zip(self.passes, self.sums_before, strict=False)):
            found[f"backward {at}"] = one.build(before)
            gradients += list(one.gradients(before))
        if gradients:
            found["reduce"], blocks = reduction(self.forward.packed, gradients)
        return found, blocks


def _obstacle(workload: Workload, gpu: Gpu) -> str | None:
    chain, widths = workload.chain, workload.chain.widths
    if gpu.capability != (9, 0):
        return "the CUDA kernels need compute capability 9.0"
    dtypes = {workload.input_dtype, workload.param_dtype, workload.output_dtype}
    if BYTES[workload.precision] != 2 or not dtypes <= {workload.precision, "fp32"}:
        return "the CUDA kernels compute in one of fp16 and bf16"
    if not 2 <= len(chain.layers) <= MAX_LAYERS:
        return f"the CUDA kernels take 2 to {MAX_LAYERS} layers"
    if max(widths[0], widths[-1], *map(min, pairwise(widths))) > MAX_WHOLE_WIDTH:
        return f"too wide: both ends and one side of each layer must be {MAX_WHOLE_WIDTH} or less"
    if max(widths) > MAX_WIDTH:
        return f"too wide: the CUDA kernels take widths up to {MAX_WIDTH}"
    return None if forms.has_finite_constants(workload) else forms.NOT_FINITE


@functools.lru_cache(4096)
def plan(workload: Workload, gpu: Gpu, layout: Layout) -> Plan | str:
    """The plan, or why there is none."""
    if why := _obstacle(workload, gpu):
        return why
    ahead = forward.plan(workload, gpu)
    if ahead is None:
        return "too wide: its values do not fit in registers, or its biases in shared memory"
    if not workload.training:
        return Plan(ahead)
    passes = backward.plan(ahead.packed, layout.needed(workload), gpu)
    return Plan(ahead, passes) if passes else "too wide: its weights and gradients do not fit on the chip"
