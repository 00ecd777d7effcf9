"""The kernels that one launch config needs for one workload, by role."""

from __future__ import annotations

from dataclasses import replace

from mlpfuse.backends.triton.chain.forward import chain_kernel
from mlpfuse.backends.triton.chain.pair import pair_input_kernel, pair_weights_kernel
from mlpfuse.backends.triton.chain.recompute import recompute_kernel
from mlpfuse.backends.triton.chain.saved import saved_weights_kernel
from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.launch import Build, Pointer
from mlpfuse.backends.triton.pack import pack_kernel
from mlpfuse.backends.triton.sums import reduce_kernel
from mlpfuse.ir.workload import Layout, Workload, storage
from mlpfuse.schedule import tiling as cut
from mlpfuse.schedule.program import Program
from mlpfuse.schedule.tiling import Tiling

SUMS = Pointer("fp32")


def builds(workload: Workload, config: Config, layout: Layout) -> dict[str, Build]:
    """Inference has the role ``forward``, and perhaps ``pack``. Training adds those of the rest it needs."""
    given = (Pointer(workload.param_dtype, layout.params_aligned),) * len(workload.chain.param_shapes)
    x = Pointer(workload.input_dtype, layout.input != "strided")
    y = Pointer(workload.output_dtype)
    inner = Pointer(storage(workload.precision))
    packing = cut.packing(workload, layout)
    packs = workload.training or config.packs
    matrices = packing.targets if packs else packing.sources
    params = (inner,) if packs else given
    widths = workload.chain.widths

    def program(tiling: Tiling, tiles: list[int]) -> Program:
        return cut.program(workload, matrices, tiling, tiles, saves=config.method == "saved")

    def chain_build(source: Pointer, out: Pointer, passed: Program, tiling: Tiling) -> Build:
        arguments = (source, out, inner, inner, params, "i64", "i64", "i64")
        return Build(chain_kernel, arguments, cut.ending_in(passed, out.dtype), *tiling.launch)

    tiling = config.forward
    forward = replace(
        program(tiling, cut.tile_widths(widths, workload.precision, tiling)),
        input=layout.input,
        unbiased=True,
    )
    found = {"forward": chain_build(x, y, forward, tiling)}
    if packs:
        found["pack"] = Build(pack_kernel, (inner, given), packing)
    if not workload.training:
        return found

    needs = layout.needed(workload)
    needs_input, needs_params = needs[0], needs[1:]
    sums = cut.reduction(workload, needs_params)
    if sums.sizes:
        grads = (Pointer(workload.param_dtype),) * len(sums.sizes)
        found["reduce"] = Build(reduce_kernel, (SUMS, grads, "i32"), sums)

    def summing(
        function: object, arguments: tuple[Pointer | tuple[Pointer, ...], ...], tiles: list[int]
    ) -> Build:
        tiling = config.weights
        passed = replace(cut.with_sums(program(tiling, tiles), sums, needs_params), stores_output=needs_input)
        return Build(function, (*arguments, "i64"), passed, *tiling.launch)

    whole = [cut.padded(width) for width in widths]
    tiling = config.input
    if config.method == "recompute":
        found["both"] = summing(recompute_kernel, (x, y, x, SUMS, params), whole)
    elif config.method == "pair":
        if needs_input:
            passed = program(tiling, [whole[0], min(whole[1], tiling.slice), whole[2]])
            found["input"] = Build(pair_input_kernel, (x, y, x, params, "i64"), passed, *tiling.launch)
        if sums.sizes:
            tiles = [whole[0], config.weights.slice, whole[2]]
            found["weights"] = summing(pair_weights_kernel, (x, y, SUMS, params), tiles)
    else:
        tiles = cut.tile_widths(widths[::-1], workload.precision, tiling)[::-1]
        passed = replace(cut.reversed_program(program(tiling, tiles)), stores_output=needs_input)
        found["input"] = chain_build(y, x, passed, tiling)
        if sums.sizes:
            tiles = [min(width, config.weights.slice) for width in whole]
            found["weights"] = summing(saved_weights_kernel, (x, y, inner, inner, SUMS), tiles)
    return found
