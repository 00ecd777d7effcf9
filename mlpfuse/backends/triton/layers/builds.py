"""Which chains run layer by layer, and the kernels of each layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlpfuse.backends.triton.configs import Config
from mlpfuse.backends.triton.launch import Build, Pointer
from mlpfuse.backends.triton.layers.kernels import (
    last_vjp_kernel,
    layer_kernel,
    layer_sums_kernel,
    split_kernel,
)
from mlpfuse.backends.triton.pack import pack_kernel
from mlpfuse.backends.triton.sums import reduce_kernel
from mlpfuse.backends.triton.tiles import COMPILED
from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule import tiling as cut
from mlpfuse.schedule.program import NO_BIAS, Edge, Packing, Program, Step

VALUES = Pointer("fp32")


@dataclass(frozen=True)
class LayerProgram(Program):
    #: What the backward knows of the last edge's activation: its "output", "sign" or "derivative".
    keeps: str = ""
    splits: bool = False  # The weight comes as three bf16 parts.
    block: int = Packing.block


def kept_of(activation: Activation, *, last: bool) -> str:
    """No more than PyTorch saves. The chain's own output is the caller's to change."""
    if activation == IDENTITY:
        return ""
    if activation.definition.saves_output and (activation.gain, activation.shift) == (1, 0) and not last:
        return "output"
    return "sign" if activation.plain_relu else "derivative"


def builds(workload: Workload, config: Config, layout: Layout) -> dict[str, Build]:
    """Besides ``pack`` and ``split``, a role is a word and the index of a layer."""
    chain, packing, precision = workload.chain, cut.packing(workload, layout), workload.precision
    splits, needs = precision == "fp32" and bool(COMPILED), layout.needed(workload)
    given = (Pointer("fp32", layout.params_aligned),) * len(chain.param_shapes)
    parts = Pointer("bf16") if splits else VALUES
    found = {"pack": Build(pack_kernel, (VALUES, given), packing)}
    if splits:
        found["split"] = Build(split_kernel, (VALUES, parts), Packing((), (), 0))

    def matmul(before: int, after: int, activation: Activation, step: Step, keeps: str, back: bool) -> Build:
        tiling = config.forward
        tiles = min(cut.padded(before), tiling.slice), min(cut.padded(after), tiling.whole_width)
        edges = Edge(before, tiles[0], precision), Edge(after, tiles[1], "fp32", activation)
        program = LayerProgram(
            edges, (step,), precision, tiling.rows, tiling.resident, backward=back, keeps=keeps, splits=splits
        )
        kept = Pointer("i8") if keeps == "sign" else VALUES
        arguments = (VALUES, VALUES, kept, VALUES, parts, "i32", "i32", "i64")
        return Build(layer_kernel, arguments, program, *tiling.launch)

    for index, layer in enumerate(chain.layers):
        start, stop = chain.param_index(index), chain.param_index(index + 1)
        own = packing.targets[start:stop]
        weight, *bias = (replace(one, offset=one.offset - own[0].offset) for one in own)
        last = index == len(chain.layers) - 1
        keeps = kept_of(layer.activation, last=last) if workload.training else ""
        step = Step(weight, bias[0] if bias else NO_BIAS)
        forward = found[f"forward {index}"] = matmul(
            layer.n_in, layer.n_out, layer.activation, step, keeps, False
        )
        if last and keeps:
            found["last"] = Build(
                last_vjp_kernel, (VALUES, forward.arguments[2], VALUES, "i64"), forward.constant
            )
        if workload.training and any(needs[: 1 + start]):
            before = chain.layers[index - 1].activation if index else IDENTITY
            back = Step(weight.transposed)
            found[f"input {index}"] = matmul(
                layer.n_out, layer.n_in, before, back, kept_of(before, last=False), True
            )
        if workload.training and any(wanted := needs[1 + start : 1 + stop]):
            tiling, sums = config.weights, cut.reduction(workload.span(index, index + 1), wanted)
            edges = tuple(
                Edge(width, min(cut.padded(width), tiling.whole_width), precision)
                for width in (layer.n_in, layer.n_out)
            )
            program = cut.with_sums(Program(edges, (step,), precision, tiling.rows), sums, wanted)
            warps = tiling.warps if max(edge.tile for edge in edges) > 64 else 4
            found[f"sums {index}"] = Build(
                layer_sums_kernel, (*[VALUES] * 3, "i64"), program, warps, tiling.stages
            )
            found[f"reduce {index}"] = Build(reduce_kernel, (VALUES, (VALUES,) * sum(wanted), "i32"), sums)
    return found
