"""The encodings without parameters, and what all have in common."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoder:
    """A function of ``n_in`` coordinates and any parameters, as one vector. Its own result is empty."""

    n_in: int

    @property
    def width(self) -> int:
        return 0

    @property
    def n_params(self) -> int:
        return 0

    @property
    def alignment(self) -> int:
        """Its first column in a composite, and its padded width, are multiples of this."""
        return 1

    @property
    def padding(self) -> tuple[int, float]:
        """The column at which tinycudann pads it, and with what."""
        return self.width, 1.0

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        return x[..., :0]

    def for_dtype(self, x: Tensor, params: Tensor, dtype: torch.dtype) -> Tensor:
        """For a user that will round the result to ``dtype``, which it may then have already."""
        return self(x, params)


@dataclass(frozen=True)
class Identity(Encoder):
    scale: float = 1.0
    offset: float = 0.0

    @property
    def width(self) -> int:
        return self.n_in

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        return x if (self.scale, self.offset) == (1, 0) else x * self.scale + self.offset


@dataclass(frozen=True)
class Frequency(Encoder):
    """For each coordinate: sin(πx), cos(πx), sin(2πx) and so on."""

    octaves: int

    @property
    def width(self) -> int:
        return 2 * self.n_in * self.octaves

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        angles = x[..., None] * (math.pi * 2 ** _counting(self.octaves, x))
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


@dataclass(frozen=True)
class TriangleWave(Encoder):
    """For each coordinate: waves of period 2, 1, 1/2 and so on, each a quarter of a turn ahead."""

    octaves: int

    @property
    def width(self) -> int:
        return self.n_in * self.octaves

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        octave = _counting(self.octaves, x)
        within = (x[..., None] * 2 ** (octave - 1) + octave / 4) % 1
        return torch.where(within < 0.5, 1 - 4 * within, 4 * within - 3).flatten(-2)


@dataclass(frozen=True)
class OneBlob(Encoder):
    """For each coordinate: the shares in each bin of a quartic kernel around it, which wraps at 0 and 1."""

    bins: int

    @property
    def width(self) -> int:
        return self.n_in * self.bins

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        edges = _counting(self.bins + 1, x) - x[..., None] * self.bins
        copies = ((edges + shift).clamp(-1, 1) for shift in (-self.bins, 0, self.bins))
        first, second, third = (u * (15 + u * u * (3 * u * u - 10)) / 16 for u in copies)
        return (first + second + third).diff().flatten(-2)


@dataclass(frozen=True)
class SphericalHarmonics(Encoder):
    """The real ones of ``2 x - 1``, by Sloan's recurrences, which also fix their values off the sphere."""

    degree: int

    @property
    def width(self) -> int:
        return self.degree**2

    @property
    def padding(self) -> tuple[int, float]:
        return 0, 1.0

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        a, b, z = (2 * x - 1).unbind(-1)
        found: dict[int, Tensor] = {}
        cosine, sine = 1 + 0 * z, 0 * z  # The parts of (a + ib)^m.
        for m in range(self.degree):
            before: Tensor | float = 0.0
            legendre: Tensor | float = (-1) ** m * math.prod(range(1, 2 * m, 2))
            for n in range(m, self.degree):
                square = (2 * n + 1) / (2 * math.pi) * math.factorial(n - m) / math.factorial(n + m)
                radial = math.sqrt(square if m else square / 2) * legendre
                found[n * n + n - m] = radial * sine
                found[n * n + n + m] = radial * cosine
                before, legendre = legendre, ((2 * n + 1) * z * legendre - (n + m) * before) / (n + 1 - m)
            cosine, sine = a * cosine - b * sine, a * sine + b * cosine
        return torch.stack([found[at] for at in range(self.width)], -1)


def _counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
