"""How a workload is cut into tiles: from a launch config to the program of each kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.workload import BYTES, Layout, Workload, storage
from mlpfuse.schedule.program import ABSENT, NO_BIAS, Edge, Matrix, Packing, Program, Reduction, Step

#: Wider values do not fit in registers, and are always taken in slices.
MAX_WHOLE_WIDTH = 256


@dataclass(frozen=True)
class Tiling:
    """The launch configs of one kernel."""

    rows: int
    warps: int
    stages: int
    resident: bool = False
    # A larger weight, and wider values, are taken in slices where their neighbours allow.
    whole_bytes: int = 2**16
    whole_width: int = MAX_WHOLE_WIDTH
    slice: int = 64
    registers: int | None = None  # A cap that lets a second program share the multiprocessor.
    rolled: bool = False  # Loops over slices are not unrolled.

    @property
    def launch(self) -> tuple[int, int, int | None]:
        return self.warps, self.stages, self.registers


def padded(width: int) -> int:
    """The tile that holds a width whole. Tensor cores take powers of two from 16."""
    return max(16, 1 << (width - 1).bit_length())


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def tile_widths(widths: tuple[int, ...], precision: str, tiling: Tiling) -> list[int]:
    """The columns held at once at each edge. Past the first layer, no layer has slices on both sides."""
    size = BYTES[precision]
    whole = [padded(width) for width in widths]
    sliced = [width > MAX_WHOLE_WIDTH for width in whole]
    sliced[0] = whole[0] * size > 2 * MAX_WHOLE_WIDTH

    def may_slice(at: int) -> bool:
        if whole[at] <= tiling.slice:
            return False
        if at in (0, len(widths) - 1) and tiling.resident:
            return False
        return at == 0 or not any(sliced[other] for other in (at - 1, at + 1) if 0 < other < len(widths))

    for at in range(1, len(widths)):
        sliced[at] = sliced[at] or (whole[at] > tiling.whole_width and may_slice(at))
    for at in range(len(widths) - 1):
        if not (sliced[at] or sliced[at + 1]) and whole[at] * whole[at + 1] * size > tiling.whole_bytes:
            for side in sorted(filter(may_slice, (at + 1, at)), key=lambda side: -whole[side])[:1]:
                sliced[side] = True
    return [tiling.slice if cut else width for width, cut in zip(whole, sliced, strict=True)]


def given_matrices(workload: Workload, layout: Layout) -> tuple[Matrix, ...]:
    """The model's own parameters, where they lie."""
    matrices = []
    for index, shape in enumerate(workload.chain.param_shapes):
        n_out, n_in = (*shape, 1)[:2]
        out_stride, in_stride = (*layout.param_strides[index], 0)[:2] if layout.param_strides else (n_in, 1)
        matrices.append(Matrix(index, 0, n_in, n_out, in_stride, out_stride))
    return tuple(matrices)


def packing(workload: Workload, layout: Layout) -> Packing:
    """Parameters padded so that their rows are aligned, and mostly need no masks."""
    sources = given_matrices(workload, layout)
    targets, offset = [], 0
    for source, shape in zip(sources, workload.chain.param_shapes, strict=True):
        n_in, n_out = (min(padded(width), round_up(width, 64)) for width in (source.n_in, source.n_out))
        n_in = n_in if len(shape) == 2 else 1
        padding = n_in - source.n_in, n_out - source.n_out
        targets.append(Matrix(0, offset, n_in, n_out, 1, n_in, padding=padding))
        offset = round_up(targets[-1].end, Packing.block)
    return Packing(sources, tuple(targets), offset)


def reduction(workload: Workload, needs: tuple[bool, ...]) -> Reduction:
    """``needs`` has a flag for each parameter."""
    shapes = [shape for shape, need in zip(workload.chain.param_shapes, needs, strict=True) if need]
    sizes = tuple(shape[0] * (*shape, 1)[1] for shape in shapes)
    *starts, pitch = accumulate((round_up(size, Reduction.block) for size in sizes), initial=0)
    return Reduction(tuple(starts), sizes, pitch)


def kept_dtype(workload: Workload, edge: int, activation: Activation) -> str:
    """The dtype in which PyTorch keeps the output of this edge's activation."""
    if edge == len(workload.chain.layers):
        return workload.output_dtype
    widened = activation.definition.widens and workload.param_dtype == "fp32"
    return "fp32" if widened else storage(workload.precision)


def program(
    workload: Workload, matrices: tuple[Matrix, ...], tiling: Tiling, tiles: list[int], *, saves: bool = False
) -> Program:
    """The chain in forward order, with every edge in the precision of the products."""
    chain = workload.chain
    activations = [IDENTITY, *(layer.activation for layer in chain.layers)]
    edges, pitch = [], 0
    for at, (width, tile, activation) in enumerate(zip(chain.widths, tiles, activations, strict=True)):
        edge = Edge(width, tile, workload.precision, activation, kept=kept_dtype(workload, at, activation))
        if saves and at > 0 and not (at == len(chain.layers) and edge.linear):
            edge = replace(edge, saved=pitch)
            pitch += edge.stored
        edges.append(edge)
    flat = iter(matrices)
    steps = tuple(Step(next(flat), next(flat) if layer.bias else NO_BIAS) for layer in chain.layers)
    return Program(
        tuple(edges),
        steps,
        workload.precision,
        tiling.rows,
        tiling.resident,
        tiling.rolled,
        saved_pitch=pitch,
    )


def ending_in(program: Program, dtype: str) -> Program:
    """The same program, with its last edge rounded only as it is stored."""
    return replace(program, edges=(*program.edges[:-1], replace(program.edges[-1], dtype=dtype)))


def reversed_program(program: Program) -> Program:
    """The pass that takes gradients from the output to the input."""
    steps = tuple(Step(step.weight.transposed) for step in reversed(program.steps))
    return replace(program, edges=program.edges[::-1], steps=steps, backward=True)


def with_sums(program: Program, sums: Reduction, needs: tuple[bool, ...]) -> Program:
    """The same program, told where to leave the gradients of the parameters flagged in ``needs``."""
    starts = iter(sums.starts)
    places = iter([next(starts) if need else ABSENT for need in needs])
    steps = tuple(
        replace(step, weight_sum=next(places), bias_sum=ABSENT if step.bias == NO_BIAS else next(places))
        for step in program.steps
    )
    return replace(program, steps=steps, sums_pitch=sums.pitch)
