"""The encoding whose frequencies are a tensor: each wave of each coordinate times each frequency.

Its spelling names the three axes in the order in which they are flattened. The gain scales the products, or
with ``EARLY`` the coordinates. The operand itself may stand before or after the waves.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from mlpfuse.ir.ops.definition import OPS, ROWS, Definition, InBlocks, Op, Shape, Value, apply
from mlpfuse.ir.ops.encodings import MAX_COORDINATES, WAVES, copies, derivative

AXES = ("wave", "coordinate", "band")
EARLY = "early"


class Column(NamedTuple):
    wave: int
    coordinate: int
    band: int


def columns(op: Op, coordinates: int) -> list[Column]:
    waves = [at for at, (name, _) in enumerate(op.waves) if name in WAVES]
    axes = dict(zip(AXES, (waves, range(coordinates), range(op.width)), strict=True))
    order = op.spelling[:3]
    found = [Column(**dict(zip(order, one, strict=True))) for one in product(*map(axes.__getitem__, order))]
    plain = [Column(at, c, 0) for at in range(len(op.waves)) if at not in waves for c in range(coordinates)]
    return plain + found if waves[0] else found + plain


def _angles(op: Op, x: Tensor, frequencies: Tensor) -> Tensor:
    if (gain := op.activation.gain) == 1:
        return x * frequencies
    return x * gain * frequencies if EARLY in op.spelling else x * frequencies * gain


def _bands(op: Op, x: Tensor, frequencies: Tensor) -> Tensor:
    wave, coordinate, band = map(op.spelling.index, AXES)
    operands = (x[..., None], frequencies) if coordinate < band else (x[..., None, :], frequencies[:, None])
    angles = _angles(op, *operands)
    waves = [WAVES[name](angles + phase if phase else angles) for name, phase in op.waves if name in WAVES]
    code = torch.stack(waves, wave - 3).flatten(-3)
    if len(waves) == len(op.waves):
        return code
    return torch.cat([code, x] if op.waves[0][0] in WAVES else [x, code], -1)


def _flaw(op: Op, x: Shape) -> str | None:
    waves = tuple(one for one in op.waves if one[0] in WAVES and math.isfinite(one[1]))
    if not waves or op.waves not in (waves, (("x", 1), *waves), (*waves, ("x", 1))):
        return "needs waves, and the operand at most at one end"
    if sorted(op.spelling[:3]) != sorted(AXES) or op.spelling[3:] not in ((), (EARLY,)) or op.number:
        return "needs the order of its axes"
    return f"encodes more than {MAX_COORDINATES} features" if x[-1] > MAX_COORDINATES else None


def _by_column(op: Op, x: Value, frequencies: Value) -> Value:
    waves, coordinates, bands = zip(*columns(op, x.shape[-1]), strict=True)
    pairs = (x, coordinates), (frequencies, bands)
    operands = (apply("repeat", one, width=len(picks), picks=picks) for one, picks in pairs)
    return Value.of(replace(op, kind="band_waves", width=0, params=(), picks=waves), *operands)


OPS["bands"] = Definition(
    operands=1,
    reference=_bands,
    shape=lambda op, x: (ROWS, x[-1] * copies(op)),
    flaw=_flaw,
    in_blocks=InBlocks(
        word="encoding",
        cost="encoding",
        saves=lambda op, x, frequencies: (False, x),
        on_channels=None,
        roles=("frequencies",),
        required=1,
        width="given",
    ),
    decomposition=_by_column,
)


def _band_waves(op: Op, x: Tensor, frequencies: Tensor) -> Tensor:
    order, angles = int(op.number), _angles(op, x, frequencies)
    size = (frequencies * op.activation.gain) ** order
    found = [
        derivative(name, 1, order, angles + phase) * size if name in WAVES else derivative(name, 1, order, x)
        for name, phase in op.waves
    ]
    return torch.stack(found, -1)[..., [*range(len(op.picks))], [*op.picks]]


# Each column is the derivative of order ``number`` of the wave that it picks, at its own frequency.
OPS["band_waves"] = Definition(
    operands=2,
    reference=_band_waves,
    constants=(1,),
    vjp=lambda op, g, y, *operands: [g * Value.of(replace(op, number=op.number + 1), *operands)],
    instruction="",
)
