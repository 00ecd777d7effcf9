"""Which chains the kernels take, and the launch configs worth timing for each.

A config's name is that of its forward, and in training ``+`` and the backward's method. The figures in the
comments are microseconds for 2^20 rows on an H100.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from mlpfuse.backends.device import Gpu
from mlpfuse.backends.triton.configs import (
    LARGE_SHARED_MEMORY,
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
from mlpfuse.ir.activations import IDENTITY
from mlpfuse.ir.workload import BYTES, Workload, storage
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH, Tiling, tile_widths

#: A kernel for each layer, in inference or training.
LAYERED = "layered"
#: It takes such widths even where no one kernel takes the chain.
MAX_LAYERED_WIDTH = 1024


def refusal(workload: Workload) -> str | None:
    chain = workload.chain
    fits = len(chain.layers) <= MAX_LAYERS and max(chain.widths) <= MAX_LAYERED_WIDTH
    return None if fits and _suits_layers(workload) else _refusal_of_whole(workload)


def _refusal_of_whole(workload: Workload) -> str | None:
    widths = workload.chain.widths
    if len(widths) - 1 > MAX_LAYERS:
        return f"one kernel takes at most {MAX_LAYERS} layers"
    if max(widths) > MAX_WIDTH:
        return f"too wide: the kernels take widths up to {MAX_WIDTH}"
    if len(widths) > 2:
        for pair in pairwise(widths):
            if min(pair) > MAX_WHOLE_WIDTH:
                return f"too wide: both sides of a {pair[0]} to {pair[1]} layer are over {MAX_WHOLE_WIDTH}"
    return None


def _live_registers(widths: tuple[int, ...], tiles: list[int]) -> int:
    """About how many registers of each thread hold 16-bit values and their sums at the fullest point."""
    most = 0
    for at in range(len(widths) - 1):
        held = tiles[at] // 4 if at else 0  # The input stays in shared memory.
        if tiles[at + 1] < widths[at + 1] and at + 2 < len(widths):
            held += tiles[at + 1] // 4 + tiles[at + 2] // 2
        most = max(most, held + tiles[at + 1] // 2)
    return most


def _streamed(workload: Workload, widths: tuple[int, ...], packs: bool) -> Tiling:
    if len(widths) == 2 and is_half(workload):
        return Tiling(128, 8, 3, whole_width=128, slice=128)
    tiling = Tiling(128, 8, 3 if is_half(workload) else 2, whole_width=128)
    casts = workload.param_dtype == "fp32" and not packs
    tiles = tile_widths(widths, workload.precision, tiling)
    if workload.precision == "fp32" and tiles[0] == 128 and tiles[1] < widths[1]:
        return replace(tiling, slice=32)  # The input's five parts stay in shared memory, beside each slice's.
    if is_half(workload) and not casts and tiles[0] <= 128 and _live_registers(widths, tiles) <= 112:
        # A second program fits, and its activations overlap the first one's matmuls (612 against 820).
        return replace(tiling, stages=2, registers=128)
    # Between two layers of 256, an unrolled loop spills registers (2020 against 1434).
    crowded = any(min(before, after) > 128 for before, after in zip(tiles, tiles[2:], strict=False))
    return replace(tiling, rolled=crowded)


def _forward(workload: Workload, gpu: Gpu, name: str, widths: tuple[int, ...]) -> Tiling:
    if name == "resident":
        return resident(workload, gpu)
    if name in ("streamed", "packed"):
        return _streamed(workload, widths, workload.training or name == "packed")
    if name in ("streamed-64", "packed-64"):
        # The least shared memory, and twice the programs for a small batch.
        return Tiling(64, 4, 2, whole_bytes=2**14, whole_width=128, slice=32)
    if name == "overlapped":
        # Two programs fit, and one saves its values while the other multiplies (1004 against 1157).
        return Tiling(64, 4, 3, whole_width=128, slice=32)
    raise ValueError(f"the Triton backend has no config {name!r}")


def _methods(workload: Workload, gpu: Gpu) -> list[str]:
    """The backward's methods that may win, the likeliest first."""
    widths, weights = workload.chain.widths, weight_count(workload)
    methods = ["saved"]
    if not is_half(workload):
        # Operands twice or thrice the size leave registers for the sums of only the smallest chains.
        return ["recompute", *methods] if weights <= 2**12 else methods
    ends = 128 if gpu.shared_memory >= LARGE_SHARED_MEMORY else 64  # On an A100 wider ones spill 7 KB.
    if len(widths) == 3 and max(widths[::2]) <= ends and workload.chain.layers[1].activation == IDENTITY:
        methods.insert(0, "pair")
    if max(widths) <= 128 and weights <= 6 * 2**12:
        # Registers spill from about three 64 x 64 layers on, and at five that still beats saving.
        methods.insert(0 if max(widths) <= 64 or weights <= 3 * 2**12 else len(methods), "recompute")
    return methods


def _streaming(workload: Workload) -> list[str]:
    """Weights stream well only if they need no cast and their rows are aligned. Packing sees to both."""
    casts = workload.param_dtype != storage(workload.precision)
    large = [layer for layer in workload.chain.layers if layer.n_in * layer.n_out >= 2**12]
    misaligned = any(layer.n_in * BYTES[workload.param_dtype] % 16 for layer in large)
    if casts and misaligned:
        return ["packed"]  # Streamed as they are, such weights take up to 20 times as long.
    return ["streamed"] + ["packed"] * bool(large and (casts or misaligned))


def _suits_layers(workload: Workload) -> bool:
    """Whether its matmuls outweigh a trip through memory. Training makes that trip anyway."""
    dtypes = {workload.input_dtype, workload.output_dtype, workload.param_dtype, workload.precision}
    widest = max(min(layer.n_in, layer.n_out) for layer in workload.chain.layers)
    return dtypes == {"fp32"} and widest > (32 if workload.training else 128)


def candidates(workload: Workload, gpu: Gpu) -> tuple[str, ...]:
    whole = () if _refusal_of_whole(workload) or overflows(workload, gpu) else _whole(workload, gpu)
    crowded = any(min(layer.n_in, layer.n_out) >= 256 for layer in workload.chain.layers)
    crowded = crowded and workload.training and not is_half(workload)
    if whole and (spills(workload, gpu) or (crowded and gpu.shared_memory < LARGE_SHARED_MEMORY)):
        small = "streamed-64+saved" if workload.training else f"{_streaming(workload)[-1]}-64"
        whole = (small,)
    # The sums of a layer's gradient are as large for tensor memory as those of a whole kernel.
    fits = not (workload.training and gpu.capability[0] == 10 and overflows(workload, gpu))
    return (*whole, *[LAYERED] * (_suits_layers(workload) and fits))


def _whole(workload: Workload, gpu: Gpu) -> tuple[str, ...]:
    programs = resident_programs(workload, gpu)
    # Small tiles are the way out where large ones may not fit.
    tight = gpu.shared_memory < 2**17 or (not is_half(workload) and max(workload.chain.widths) > 128)
    if not workload.training:
        streaming = _streaming(workload)
        small = [f"{streaming[-1]}-64"] * (tight or not programs)
        return (*["resident"] * (programs > 0), *streaming, *small)
    forward = "resident" if programs > 1 else "streamed"
    names = [f"{forward}+{method}" for method in _methods(workload, gpu)]
    crowded = any(min(layer.n_in, layer.n_out) > 128 for layer in workload.chain.layers)
    return (*names, *["streamed-64+saved"] * tight, *["overlapped+saved"] * (crowded and not tight))


def resolve(workload: Workload, gpu: Gpu, name: str) -> Config:
    forward_name, _, method = name.partition("+")
    widths = workload.chain.widths
    forward = _forward(workload, gpu, forward_name, widths)
    if method == "recompute":
        return Config(forward, method, weights=recomputing(workload, gpu))
    if method == "pair":
        if max(widths[::2]) <= 64:
            return Config(forward, method, Tiling(64, 4, 2), Tiling(64, 4, 3))
        return Config(
            forward, method, Tiling(128, 8, 3, slice=32, registers=128), Tiling(64, 8, 3, slice=128)
        )
    if method == "saved":
        backward = _forward(workload, gpu, forward_name.replace("overlapped", "streamed"), widths[::-1])
        if forward.resident:
            # Saving passes through shared memory, where a third stage would crowd out the second program.
            forward, backward = replace(forward, stages=2), replace(backward, stages=2)
        # Saved values other than ReLU's pass through registers, and want small tiles (1053 against 1328).
        as_saved = all(
            layer.activation == IDENTITY or layer.activation.plain_relu for layer in workload.chain.layers
        )
        if is_half(workload) and as_saved and max(widths) > 64:
            return Config(forward, method, backward, Tiling(64, 8, 4, slice=128))
        rows = 128 if is_half(workload) and not as_saved else 64
        return Config(forward, method, backward, Tiling(rows, 4, 3 if is_half(workload) and as_saved else 2))
    return Config(forward, packs=name.startswith("packed"))
