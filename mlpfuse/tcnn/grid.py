"""Multiresolution grids, after Müller et al., "Instant Neural Graphics Primitives" (2022)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.tcnn.config import Config
from mlpfuse.tcnn.encodings import Encoder
from mlpfuse.tcnn.rounding import gpu_exp2, on_host

MAX_LEVELS = 128
_PRIMES = (1, 2654435761, 805459861, 3674653429)
_WORD = 2**32  # tinycudann's indices wrap here.


class Level(NamedTuple):
    scale: float
    start: int  # Its first entry in the table.
    size: int
    hashed: bool
    factors: tuple[int, ...]  # Of a vertex's coordinates: primes, or strides.


@dataclass(frozen=True)
class Grid(Encoder):
    levels: tuple[Level, ...]
    features: int
    interpolation: str

    @property
    def width(self) -> int:
        return len(self.levels) * self.features

    @property
    def n_params(self) -> int:
        return sum(level.size for level in self.levels) * self.features

    @property
    def alignment(self) -> int:
        return self.features

    @property
    def padding(self) -> tuple[int, float]:
        return self.width, 0.0

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        traced = torch.compiler.is_compiling() or private.interception()
        scales, starts, sizes, hashed, factors = (_columns if traced else _kept_columns)(
            self.levels, x.device
        )
        # Rounded once, as by a fused multiply-add. On a fine level one rounding is much of a cell.
        position = (x[..., None, :].double() * scales + 0.5).to(x.dtype)
        low = position.detach().floor()
        cell = low.nan_to_num().clamp(-_WORD // 2, _WORD // 2).long().clamp(max=_WORD // 2 - 1)
        sides = torch.arange(1 + (self.interpolation != "Nearest"), device=x.device)
        terms = (cell[..., None] + sides) * factors[..., None]
        index = _over_corners(terms, torch.add)
        if any(level.hashed for level in self.levels):
            index = torch.where(hashed, _over_corners(terms, torch.bitwise_xor), index)
        index = index % _WORD % sizes + starts
        entries = params.view(-1, self.features).index_select(0, index.flatten())
        entries = entries.view(*index.shape, self.features)

        within = position - low
        if self.interpolation == "Smoothstep":
            within = within * within * (3 - 2 * within)
        # Nearest keeps the input in the graph, so that its gradient is zero and not absent.
        shares = torch.stack([1 - within, within], -1) if len(sides) == 2 else 1 + 0 * within[..., None]
        return (_over_corners(shares, torch.mul)[..., None] * entries).sum(-2).flatten(-2)


def _columns(levels: tuple[Level, ...], device: torch.device) -> list[Tensor]:
    """Each field, with a row for each level."""
    dtypes = torch.float64, torch.int64, torch.int64, torch.bool, torch.int64
    fields = zip(zip(*levels, strict=True), dtypes, strict=True)
    return [
        torch.tensor(values, dtype=dtype, device=device).view(len(levels), -1) for values, dtype in fields
    ]


@functools.cache
def _kept_columns(levels: tuple[Level, ...], device: torch.device) -> list[Tensor]:
    """A copy from the host at each call would wait for the GPU, and could not be in a CUDA graph."""
    with torch.inference_mode(False):
        return _columns(levels, device)


def _over_corners(sides: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From a value for each side of each axis, one for each corner of the cell."""
    corners, *others = sides.unbind(-2)
    for axis in others:
        corners = combine(axis[..., :, None], corners[..., None, :]).flatten(-2)
    return corners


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
    most = {"Hash": table, "Tiled": base**n_in, "Dense": _WORD}[kind]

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
        strides = tuple(_vertices(scale) ** axis * (whole < _WORD) for axis in range(n_in))
        levels.append(Level(scale, start, size, hashed, _PRIMES[:n_in] if hashed else strides))
    interpolation = config.name("interpolation", "Linear", ["Nearest", "Linear", "Smoothstep"])
    return Grid(n_in, tuple(levels), features, interpolation)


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
