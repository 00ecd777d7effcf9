"""The kernels that one launch config needs for one block, by role."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.graph.kernel import block_kernel
from mlpfuse.backends.triton.graph.products import products_kernel
from mlpfuse.backends.triton.graph.resident import resident_kernel
from mlpfuse.backends.triton.launch import Build, Pointer
from mlpfuse.backends.triton.pack import pack_kernel
from mlpfuse.backends.triton.sums import reduce_kernel
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.workload import Layout, Workload, storage
from mlpfuse.schedule.gradients import Backward
from mlpfuse.schedule.instructions import Frame, Instruction, Phase, Products, Schedule
from mlpfuse.schedule.lowering import Forward
from mlpfuse.schedule.program import Edge
from mlpfuse.schedule.recomputation import Recomputation
from mlpfuse.schedule.residency import resident
from mlpfuse.schedule.scheduling import phases, single_tiles
from mlpfuse.schedule.slots import saved_dtypes
from mlpfuse.schedule.tiling import Tiling, padded

PACKS = ("pack", "pack_vectors")


class Plan(NamedTuple):
    builds: dict[str, Build]
    backward: Backward | None = None
    recomputation: Recomputation | None = None


def _pointers(workload: Workload, layout: Layout) -> list[Pointer]:
    """In the order of ``Slots``."""
    block, inner = workload.graph, Pointer(storage(workload.precision))
    inputs = [Pointer(dtype) for dtype in workload.input_dtypes]
    pointers = [*inputs, *[Pointer(workload.param_dtype, layout.params_aligned)] * len(block.param_shapes)]
    pointers += [*[Pointer("u8")] * len(block.where(*DROPOUTS)), inner]
    pointers += [Pointer(workload.dtypes[at]) for at in block.outputs]
    if workload.training:
        pointers += [*map(Pointer, saved_dtypes(workload)), *inputs, inner, Pointer("fp32"), Pointer("fp32")]
    return pointers


def builds(workload: Workload, config: Config, layout: Layout) -> Plan:
    forward = Forward(workload, layout)
    backward = Backward(forward, layout.needed(workload)) if workload.training else None
    slots, pointers = forward.slots, _pointers(workload, layout)
    again = Recomputation(backward) if backward and config.method == "recompute" else None
    if again:
        pointers[slots.saved] = Pointer(workload.param_dtype)
    arguments = (tuple(pointers), "i64", "i64")

    def running(
        tiling: Tiling,
        tape: Sequence[Instruction],
        ordered: tuple[Phase, ...] = (),
        *,
        unbiased: bool = False,
    ) -> Build:
        graph = workload.graph
        frame = Frame(workload.precision, tiling.rows, graph.channels_first, not graph.ragged, unbiased)
        schedule = Schedule(frame, ordered or phases(tape, workload.precision, tiling))
        if tiling.resident:
            return Build(resident_kernel, arguments, resident(schedule, len(pointers)), *tiling.launch)
        return Build(block_kernel, arguments, schedule, *tiling.launch)

    tape = again.forward if again else forward.tape.instructions
    found = {"forward": running(config.forward, tape, unbiased=True)}
    packings = again.packings if again else {slots.packed: forward.weights.packing}
    for role, (slot, packing) in zip(PACKS, packings.items(), strict=False):
        if packing.size:
            found[role] = Build(pack_kernel, (pointers[slot], tuple(pointers[: slots.masks])), packing)
    if backward is None:
        return Plan(found)
    if again:
        found["backward"] = running(config.input, again.backward, single_tiles(again.backward))
    else:
        found["backward"] = running(config.input, backward.tape.instructions)
    if backward.products and not again:
        summing = config.weights

        def tiled(edge: Edge) -> Edge:
            return replace(edge, tile=min(padded(edge.width), summing.slice))

        parts = tuple(
            replace(one, before=tiled(one.before), after=tiled(one.after)) for one in backward.products
        )
        products = Products(
            Frame(workload.precision, summing.rows), parts, slots.weight_sums, backward.weight_sums.pitch
        )
        found["products"] = Build(products_kernel, arguments, products, *summing.launch)
    for role, sums in (("weight_sums", backward.weight_sums), ("column_sums", backward.column_sums)):
        if sums.sizes:
            grads = (Pointer(workload.param_dtype),) * len(sums.sizes)
            found[role] = Build(reduce_kernel, (Pointer("fp32"), grads, "i32"), sums)
    return Plan(found, backward, again)
