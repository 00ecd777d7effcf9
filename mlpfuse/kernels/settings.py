"""Which chains the kernels take, and the launch settings worth timing for each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

from mlpfuse.chain import BYTES, IDENTITY, Card, Workload
from mlpfuse.kernels.tiling import MAX_WHOLE_WIDTH, Tiling, padded, tile_widths

MAX_LAYERS = 12
#: Offsets within a weight are 32-bit.
MAX_WIDTH = 2**15

UNUSED = Tiling(0, 0, 0)


@dataclass(frozen=True)
class Setting:
    """The tiling of the forward and, for training, the backward's method and the tilings of its kernels."""

    forward: Tiling
    method: str = ""
    input: Tiling = UNUSED
    weights: Tiling = UNUSED


FORWARDS = {
    "resident-64": Tiling(64, 4, 3, resident=True, whole_bytes=2**15),
    "resident-128": Tiling(128, 8, 3, resident=True, whole_bytes=2**15),
    "streamed-128": Tiling(128, 8, 3, whole_bytes=2**14),
    "streamed-64": Tiling(64, 4, 2, whole_bytes=2**14, slice=32),
}


def refusal(workload: Workload, card: Card) -> str | None:
    widths = workload.chain.widths
    if card.capability < (8, 0):
        return "the Triton kernels need compute capability 8.0 or higher"
    if len(widths) - 1 > MAX_LAYERS:
        return f"one kernel takes at most {MAX_LAYERS} layers"
    if max(widths) > MAX_WIDTH:
        return f"too wide: the kernels take widths up to {MAX_WIDTH}"
    if len(widths) > 2:
        for pair in pairwise(widths):
            if min(pair) > MAX_WHOLE_WIDTH:
                return f"too wide: both sides of a {pair[0]} to {pair[1]} layer are over {MAX_WHOLE_WIDTH}"
    return None


def _weight_bytes(workload: Workload) -> int:
    each = 6 if workload.precision == "fp32" else BYTES[workload.precision]
    return each * sum(padded(a) * padded(b) for a, b in pairwise(workload.chain.widths))


def _forwards(workload: Workload, card: Card) -> list[str]:
    names = []
    for name, tiling in FORWARDS.items():
        tiles = tile_widths(workload.chain.widths, workload.precision, tiling)
        ends_whole = tiles[0] >= workload.chain.widths[0] and tiles[-1] >= workload.chain.widths[-1]
        if not tiling.resident or (ends_whole and _weight_bytes(workload) < 0.8 * card.shared_memory):
            names.append(name)
    return names


def candidates(workload: Workload, card: Card) -> tuple[str, ...]:
    forwards = _forwards(workload, card)
    if not workload.training:
        return tuple(forwards)
    widths = workload.chain.widths
    names = []
    if max(widths) <= 128 and sum(padded(a) * padded(b) for a, b in pairwise(widths)) <= 2**14:
        names.append(f"{forwards[0]}+recompute")
    if len(widths) == 3 and max(widths[::2]) <= 128 and workload.chain.layers[1].activation == IDENTITY:
        names.append(f"{forwards[0]}+block")
    return (*names, f"{forwards[0]}+saved")


def resolve(workload: Workload, name: str) -> Setting:
    forward_name, _, method = name.partition("+")
    forward = FORWARDS[forward_name]
    if method == "recompute":
        return Setting(forward, method, weights=Tiling(64, 4, 3, resident=True))
    if method == "block":
        return Setting(forward, method, Tiling(128, 8, 3), Tiling(64, 8, 3, slice=128))
    if method == "saved":
        return Setting(forward, method, replace(forward, resident=False), Tiling(64, 8, 3, slice=128))
    return Setting(forward)
