"""What a call does, in quantities to which its time is roughly proportional."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import log2
from typing import NamedTuple

from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.ops import DROPOUTS, ENCODINGS, KINDS, ROW_NORMS
from mlpfuse.ir.ops.encodings import launches
from mlpfuse.ir.workload import BYTES, Workload, storage
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, round_up

#: The config whose kernels are generated from the graph. They share nothing with those tuned for chains.
GENERATED = "graph"


class Features(NamedTuple):
    latency: list[float]  # Device work that does not grow with the rows, the most telling terms first.
    per_row: list[float]
    host: list[float]
    place: list[float]  # Workloads at a distance under 1 behave alike.
    weights: int = 0  # Of a fused kernel, with their padding.


def family(precision: str) -> str:
    """The two half precisions run at one speed."""
    return "half" if BYTES[precision] == 2 else precision


def _passes(activation: Activation) -> int:
    """The elementwise kernels that PyTorch launches."""
    return sum(
        (activation.kind != "none", activation.frequency != 1, activation.gain != 1, activation.shift != 0)
    )


def _misalignment(width: int, size: int) -> float:
    """0 for rows that start on 16 bytes, rising to 1 for rows that are aligned to one element only."""
    return log2(16 / min(16, (width & -width) * size)) / log2(16 / size)


def of_torch_layer(workload: Workload) -> Features:
    """For a single layer. A chain in PyTorch costs the sum of its layers."""
    (layer,) = workload.chain.layers
    dtype, n_in, n_out = storage(workload.baseline), layer.n_in, layer.n_out
    size, passes = BYTES[dtype], _passes(layer.activation)
    casts = (workload.param_dtype != dtype) * (1 + layer.bias)
    cast_in, widened = workload.input_dtype != dtype, workload.output_dtype != dtype
    # Autocast runs these in fp32, which adds a cast on either side.
    promoted = bool(casts) and layer.activation.definition.widens
    odd_in, odd_out = _misalignment(n_in, size), _misalignment(n_out, size)
    odd, weights = max(odd_in, odd_out), n_in * n_out
    flops = round_up(n_in, 32) * round_up(n_out, 64)
    effort = layer.activation.definition.effort
    return Features(
        [
            1,
            passes,
            casts,
            cast_in,
            layer.bias,
            n_in,
            odd * n_in,
            weights,
            odd * weights,
            bool(casts) * weights,
        ],
        [
            *(1, n_in, n_out, odd_in * n_in, odd_out * n_out, flops, (odd > 0) * flops, odd * flops),
            *(passes * n_out, effort * n_out, layer.bias * n_out, layer.bias * odd * n_out),
            *(cast_in * n_in, (promoted or widened) * n_out),
        ],
        [1, passes, casts, cast_in, layer.bias, layer.bias * odd, promoted],
        [
            log2(n_in) / 3,
            log2(n_out) / 3,
            odd_in,
            odd_out,
            odd_in > 0,
            odd_out > 0,
            layer.bias / 2,
            passes / 3,
        ],
    )


def of_fused(workload: Workload, padded: Sequence[int], config: str) -> Features:
    """``padded`` are the widths that the backend computes with."""
    chain, widths = workload.chain, workload.chain.widths
    depth, size = len(chain.layers), BYTES[workload.precision]
    count, casts = len(chain.param_shapes), workload.param_dtype != storage(workload.precision)
    layers = [(layer, a, b) for layer, (a, b) in zip(chain.layers, pairwise(padded), strict=True)]
    flops, outputs, hidden = sum(a * b for _, a, b in layers), sum(padded[1:]), padded[1:-1] or padded[-1:]
    effort = sum(layer.activation.definition.effort * b for layer, _, b in layers)
    sines = sum(b for layer, _, b in layers if layer.activation.definition.periodic)
    crowded = sum(a * b for _, a, b in layers if min(a, b) > 128)  # Such tiles fill the registers.
    # The model's own weights stream slowly where their rows are misaligned or need a cast.
    direct = not workload.training and not config.startswith(("packed", GENERATED))
    param_size = BYTES[workload.param_dtype]
    misaligned = direct * sum(_misalignment(layer.n_in, param_size) * a * b for layer, a, b in layers)
    cast = direct and casts
    bytes_in, bytes_out = widths[0] * BYTES[workload.input_dtype], widths[-1] * BYTES[workload.output_dtype]
    odd_in, odd_out = _misalignment(widths[0], size), _misalignment(widths[-1], size)
    work = [flops, outputs, bytes_in, bytes_out, odd_in * bytes_in, odd_out * bytes_out, effort]
    work += [crowded, misaligned, cast * flops]
    if config == GENERATED:
        # Values too wide for the registers pass through L2, and weight gradients come in whole tiles.
        work[-2:] = [sum(width for width in padded if width > MAX_WHOLE_WIDTH)]
        work.append(workload.training * sum(round_up(a, 64) * round_up(b, 64) for _, a, b in layers))
    place = [log2(padded[0]) / 8, log2(padded[-1]) / 8, log2(max(hidden)) / 4, log2(min(hidden)) / 8]
    place += [log2(flops) / 6, log2(depth) / 4, (depth == 1) / 2, effort / outputs / 6, sines / outputs / 4]
    place += [odd_in / 6, odd_out / 6, cast / 6, (count > depth) / 10]
    place += [crowded / flops / 4, misaligned / flops / 3]
    host = [1, count, depth, workload.input_dtype != storage(workload.baseline), casts]
    host.append(depth * (config == "layered"))  # It launches kernels for each layer.
    return Features([1, depth, *work], work, [*map(float, host)], place, flops)


def of_block(workload: Workload, *, fused: bool) -> Features:
    """For the whole block, in PyTorch or in its kernels. Each kind of op counts by its memory traffic."""
    block, size = workload.graph, BYTES[workload.precision]
    depth, ends = len(block.layers), [*range(block.input_count), *block.outputs]

    def traffic(cost: str) -> int:
        ops = zip(block.ops, block.sizes, workload.dtypes, strict=True)
        return sum(width * BYTES[dtype] for op, width, dtype in ops if KINDS[op.kind].cost == cost)

    shapes = [(layer.n_in, layer.n_out) for layer in block.layers]
    flops = sum(round_up(a, 64 if a > 32 else 16) * round_up(b, 64 if b > 32 else 16) for a, b in shapes)
    ends_bytes = sum(block.sizes[at] * BYTES[workload.dtypes[at]] for at in ends)
    effort = sum(
        block.ops[at].activation.definition.effort * block.sizes[at] for at in block.where("activate")
    )
    encodings, encoded = block.where(*ENCODINGS), traffic("encoding")
    effort += ACTIVATIONS["sin"].effort * sum(block.sizes[at] for at in encodings)
    norms, outputs = len(block.where(*ROW_NORMS)), traffic("matmul")
    work: list[float] = [flops, outputs, ends_bytes, traffic("row_norm"), traffic("dropout"), effort]
    if fused:
        odd = sum(_misalignment(block.sizes[at], size) * block.sizes[at] for at in ends) * (
            not block.channels_first
        )
        work += [odd, sum(a * b for a, b in shapes if min(a, b) > 128)]
    else:
        odd = sum(_misalignment(a, size) * a + _misalignment(b, size) * b for a, b in shapes)
        work += [odd, norms, traffic("elementwise") + 2 * encoded, traffic("concat") + encoded]
        work += [traffic("batch_norm"), block.channels_first * outputs]
    count, casts = len(block.param_shapes), workload.param_dtype != storage(workload.precision)
    steps = len(block.where(*DROPOUTS)) if fused else len(block.ops) - block.input_count
    steps += 0 if fused else sum(launches(block.ops[at]) - 1 for at in encodings)
    place = [log2(flops) / 6, log2(depth) / 4, log2(max(map(min, shapes))) / 3, min(norms, 1) / 3]
    place += [block.channels_first / 2, bool(block.where(*DROPOUTS)) / 4, odd / outputs / 2, casts / 6]
    place.append(2 * bool(encodings))  # The errors on blocks without one say little here.
    host = [1, count, steps, casts, casts * count, block.channels_first * depth]
    return Features([1, steps, flops, depth, *work[1:]], work, [*map(float, host)], place, flops * fused)
