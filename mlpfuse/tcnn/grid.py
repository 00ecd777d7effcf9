"""Multiresolution grids, after Müller et al., "Instant Neural Graphics Primitives" (2022)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from mlpfuse.capture.state import disabled
from mlpfuse.ir.grid import WORD, Level, Table, interpolate
from mlpfuse.ir.ops import Op
from mlpfuse.tcnn.config import Config
from mlpfuse.tcnn.encodings import Encoder, Piece
from mlpfuse.tcnn.lookup.autograd import look_up, runs_on
from mlpfuse.tcnn.rounding import gpu_exp2, on_host

MAX_LEVELS = 128
_PRIMES = (1, 2654435761, 805459861, 3674653429)
_DEGREES = {"Nearest": 0, "Linear": 1, "Smoothstep": 3}


@dataclass(frozen=True)
class Grid(Encoder):
    table: Table
    fused: bool  # The kernel may look it up.

    @property
    def width(self) -> int:
        return self.table.width

    @property
    def n_params(self) -> int:
        return self.table.size

    @property
    def alignment(self) -> int:
        return self.table.features

    @property
    def padding(self) -> tuple[int, float]:
        return self.width, 0.0

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        return self.for_dtype(x, params, x.dtype)

    def for_dtype(self, x: Tensor, params: Tensor, dtype: torch.dtype) -> Tensor:
        if self.fused and runs_on(self.table, x, params):
            return look_up(self.table, x, params, dtype)
        return interpolate(self.table, x, params)

    def pieces(self) -> list[Piece] | None:
        return [Piece(Op("grid", grid=self.table), 0, self.n_in)]


def read(config: Config, n_in: int, default_type: str) -> Grid:
    if not 2 <= n_in <= len(_PRIMES):
        raise ValueError(f"{config.path} is a grid, which takes 2 to {len(_PRIMES)} dimensions, not {n_in}")
    config.name("hash", "CoherentPrime", ["CoherentPrime"])
    if config.values.get("fixed_point_pos"):
        config.refuse("fixed_point_pos", "false")
    if (features := config.integer("n_features_per_level", 2, 1, 8)) not in (1, 2, 4, 8):
        config.refuse("n_features_per_level", "one of 1, 2, 4, 8")
    count = _level_count(config, features)
    kind = config.name("type", default_type, ["Hash", "Dense", "Tiled"])
    base = config.integer("base_resolution", 16, 1, 2**24)
    to_256 = on_host("expf", on_host("logf", 256 / base) / max(1, count - 1))
    growth = config.number("per_level_scale", to_256 if kind == "Dense" else 2.0)
    if not (2**-126 < growth < 2**127 and (count - 1) * math.log2(growth) + math.log2(base) <= 31):
        config.refuse("per_level_scale", f"positive, and keep the last of {count} levels within 2^31 cells")
    table = 2 ** config.integer("log2_hashmap_size", 19, 0, 31)
    most = {"Hash": table, "Tiled": base**n_in, "Dense": WORD}[kind]

    # tinycudann sizes the levels on the host, and indexes them by scales that the GPU finds. Where a scale
    # is nearly whole the two can differ by a vertex, so each is computed as it is there, in fp32.
    steps = torch.arange(count, dtype=torch.float32, device="cpu") * on_host("log2f", growth)
    powers = steps.new_tensor([on_host("exp2f", step) for step in steps.tolist()])
    sizes = [min(most, -(-(_vertices(scale) ** n_in) // 8) * 8) for scale in (powers * base - 1).tolist()]
    scales = (gpu_exp2(steps).double() * base - 1).float().tolist()
    levels = []
    for scale, start, size in zip(scales, accumulate(sizes, initial=0), sizes, strict=False):
        whole = _vertices(scale) ** n_in
        hashed = kind == "Hash" and size < whole
        # A level with too many vertices to count has only its first entry, unless it is hashed.
        strides = tuple(_vertices(scale) ** axis * (whole < WORD) for axis in range(n_in))
        levels.append(Level(scale, start, size, hashed, _PRIMES[:n_in] if hashed else strides))
    degree = _DEGREES[config.name("interpolation", "Linear", _DEGREES)]
    return Grid(n_in, Table(tuple(levels), features, degree), not disabled())


def _level_count(config: Config, features: int) -> int:
    key = next((key for key in ("n_features", "n_grid_features") if key in config), None)
    if key is None:
        return config.integer("n_levels", 16, 1, MAX_LEVELS)
    if "n_levels" in config:
        config.refuse("n_levels", f"left out, since {key!r} sets it")
    count, rest = divmod(config.integer(key, 0, features, MAX_LEVELS * features), features)
    return config.refuse(key, f"a multiple of the {features} features of a level") if rest else count


def _vertices(scale: float) -> int:
    return math.ceil(scale) + 1
