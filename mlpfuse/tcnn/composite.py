"""Encodings made of others, and the reading of any encoding's config."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from mlpfuse.schedule.tiling import round_up
from mlpfuse.tcnn import grid
from mlpfuse.tcnn.config import Config
from mlpfuse.tcnn.encodings import (
    Encoder,
    Frequency,
    Identity,
    OneBlob,
    Piece,
    SphericalHarmonics,
    TriangleWave,
)

MAX_NESTING = 8
_GRIDS = {"Grid": "Hash", "HashGrid": "Hash", "DenseGrid": "Dense", "TiledGrid": "Tiled"}
_OTYPES = (*_GRIDS, "Frequency", "TriangleWave", "SphericalHarmonics", "OneBlob", "Identity", "Empty")
_OTYPES += ("Composite", "NRC", "OneBlobFrequency")


@dataclass(frozen=True)
class Part:
    encoder: Encoder
    first: int  # Of the coordinates that it takes.
    width: int  # With its padding.

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        y = self.encoder(x[..., self.first : self.first + self.encoder.n_in], params)
        (at, value), missing = self.encoder.padding, self.width - self.encoder.width
        if not missing:
            return y
        return torch.cat([y[..., :at], y.new_full((*y.shape[:-1], missing), value), y[..., at:]], -1)


@dataclass(frozen=True)
class Composite(Encoder):
    parts: tuple[Part, ...]
    reduction: str

    @property
    def width(self) -> int:
        widths = [part.width for part in self.parts]
        return sum(widths) if self.reduction == "Concatenation" else widths[0]

    @property
    def n_params(self) -> int:
        return sum(part.encoder.n_params for part in self.parts)

    @property
    def alignment(self) -> int:
        return math.lcm(*(part.encoder.alignment for part in self.parts))

    @property
    def padding(self) -> tuple[int, float]:
        (at, value), values = self.parts[-1].encoder.padding, [part.encoder.padding[1] for part in self.parts]
        if self.reduction == "Concatenation":
            return self.width - self.parts[-1].width + at, value
        return at, sum(values) if self.reduction == "Sum" else math.prod(values)

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        sizes = [part.encoder.n_params for part in self.parts]
        shares = params.split(sizes) if any(sizes) else [params] * len(sizes)
        found = [part(x, share) for part, share in zip(self.parts, shares, strict=True)]
        if self.reduction == "Concatenation":
            return torch.cat(found, -1)
        return reduce(torch.add if self.reduction == "Sum" else torch.mul, found)

    def pieces(self) -> list[Piece] | None:
        found = list[Piece]()
        for part in self.parts:
            own = part.encoder.pieces()
            if own is None or part.width != part.encoder.width or self.reduction != "Concatenation":
                return None
            found += (piece._replace(first=part.first + piece.first) for piece in own)
        return found


def read(config: Config, n_in: int, depth: int = 0) -> Encoder:
    otype = config.name("otype", "OneBlob", _OTYPES)
    if otype in _GRIDS:
        return grid.read(config, n_in, _GRIDS[otype])
    if otype in ("Frequency", "TriangleWave"):
        kind = Frequency if otype == "Frequency" else TriangleWave
        return kind(n_in, config.integer("n_frequencies", 12, 0, 64))
    if otype == "SphericalHarmonics":
        if n_in != 3:
            raise ValueError(f"{config.path} is SphericalHarmonics, which takes 3 dimensions, not {n_in}")
        return SphericalHarmonics(n_in, config.integer("degree", 4, 1, 8))
    if otype == "OneBlob":
        if (bins := config.integer("n_bins", 16, 1, 4096)).bit_count() != 1:
            config.refuse("n_bins", "a power of two")
        return OneBlob(n_in, bins)
    if otype == "Identity":
        return Identity(n_in, config.number("scale", 1.0), config.number("offset", 0.0))
    if otype == "Empty":
        return Encoder(n_in)
    if depth == MAX_NESTING:
        raise ValueError(f"{config.path} nests composites over {MAX_NESTING} deep")
    return _composite(config if otype == "Composite" else _radiance_cache(config), n_in, depth + 1)


def _radiance_cache(config: Config) -> Config:
    """That of Müller et al., "Real-time Neural Radiance Caching for Path Tracing" (2021)."""
    octaves, bins = config.values.get("n_frequencies", 12), config.values.get("n_bins", 4)
    nested = [
        {"otype": "TriangleWave", "n_dims_to_encode": 3, "n_frequencies": octaves},
        {"otype": "OneBlob", "n_dims_to_encode": 5, "n_bins": bins},
        {"otype": "Identity"},
    ]
    return Config(config.path, {"nested": nested})


def _composite(config: Config, n_in: int, depth: int) -> Composite:
    nested, key = config.nested("nested"), "n_dims_to_encode"
    counts = [one.integer(key, 0, 0, n_in) for one in nested]
    open_ended = [one for one in nested if key not in one]
    if len(open_ended) > (not any("dims_to_encode_begin" in one for one in nested)):
        open_ended[-1].refuse(key, "given, unless it alone takes the rest")
    encoders, firsts, first = list[Encoder](), list[int](), 0
    for one, count in zip(nested, counts, strict=True):
        count = count if key in one else max(0, n_in - sum(counts))
        first = one.integer("dims_to_encode_begin", first, 0, n_in)
        if first + count > n_in:
            one.refuse(key, f"at most {n_in - first}, which is what remains of the {n_in} dimensions")
        if count:
            encoders.append(read(one, count, depth))
            firsts.append(first)
        first += count
    if not encoders:
        config.refuse("nested", "a list that encodes some dimension")
    reduction = config.name("reduction", "Concatenation", ["Concatenation", "Sum", "Product"])
    widths = _joined_widths(encoders) if reduction == "Concatenation" else _equal_widths(config, encoders)
    return Composite(n_in, tuple(map(Part, encoders, firsts, widths)), reduction)


def _joined_widths(encoders: list[Encoder]) -> list[int]:
    widths: list[int] = []
    for one, following in zip(encoders, [*encoders[1:], Encoder(0)], strict=True):
        stop = sum(widths) + round_up(one.width, one.alignment)
        widths.append(round_up(stop, following.alignment) - sum(widths))
    return widths


def _equal_widths(config: Config, encoders: list[Encoder]) -> list[int]:
    alignment = math.lcm(*(one.alignment for one in encoders))
    widths = [round_up(one.width, alignment) for one in encoders]
    if len(set(widths)) > 1:
        config.refuse("reduction", f"Concatenation for encodings of the widths {widths}")
    # Further padding would shift some against the others.
    if len({one.padding[0] == 0 for one in encoders}) > 1:
        config.refuse("reduction", "Concatenation for SphericalHarmonics beside other encodings")
    return widths
