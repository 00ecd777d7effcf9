"""The kernels that one launch config needs for one block, by role."""

from __future__ import annotations

from dataclasses import replace

from mlpfuse.backends.triton.graph.configs import weights_tiling
from mlpfuse.backends.triton.graph.kernel import block_kernel
from mlpfuse.backends.triton.graph.products import products_kernel
from mlpfuse.backends.triton.launch import Build, Pointer
from mlpfuse.backends.triton.pack import pack_kernel
from mlpfuse.backends.triton.sums import reduce_kernel
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.workload import Layout, Workload, storage
from mlpfuse.schedule.gradients import Backward
from mlpfuse.schedule.instructions import Frame, Products, Schedule
from mlpfuse.schedule.lowering import Forward, Tape
from mlpfuse.schedule.program import Edge
from mlpfuse.schedule.scheduling import phases
from mlpfuse.schedule.slots import saved_dtypes
from mlpfuse.schedule.tiling import Tiling, padded


def _pointers(workload: Workload, layout: Layout) -> tuple[Pointer, ...]:
    """In the order of ``Slots``."""
    block, inner = workload.graph, Pointer(storage(workload.precision))
    inputs = [Pointer(dtype) for dtype in workload.input_dtypes]
    pointers = [*inputs, *[Pointer(workload.param_dtype, layout.params_aligned)] * len(block.param_shapes)]
    pointers += [*[Pointer("u8")] * len(block.where(*DROPOUTS)), inner]
    pointers += [Pointer(workload.dtypes[at]) for at in block.outputs]
    if workload.training:
        pointers += [*map(Pointer, saved_dtypes(workload)), *inputs, inner, Pointer("fp32"), Pointer("fp32")]
    return tuple(pointers)


def builds(workload: Workload, tiling: Tiling, layout: Layout) -> tuple[dict[str, Build], Backward | None]:
    forward = Forward(workload, layout)
    backward = Backward(forward, layout.needs_grad or workload.graph.trainable) if workload.training else None
    slots, pointers = forward.slots, _pointers(workload, layout)
    arguments = (pointers, "i64", "i64")
    frame = Frame(workload.precision, tiling.rows, workload.graph.channels_first, layout.input == "dense")

    def running(tape: Tape) -> Build:
        schedule = Schedule(frame, phases(tape.instructions, workload.precision, tiling))
        return Build(block_kernel, arguments, schedule, *tiling.launch)

    found = {"forward": running(forward.tape)}
    if forward.weights.packs:
        found["pack"] = Build(
            pack_kernel, (pointers[slots.packed], pointers[: slots.masks]), forward.weights.packing
        )
    if backward is None:
        return found, None
    found["backward"] = running(backward.tape)
    if backward.products:
        summing = weights_tiling(workload)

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
    return found, backward
