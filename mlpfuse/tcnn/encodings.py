"""The encodings without parameters, and what all have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mlpfuse.capture.state import disabled
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.harmonics import harmonics
from mlpfuse.ir.ops.periodic import frequency, one_blob, triangle_wave
from mlpfuse.tcnn import alone


class Piece(NamedTuple):
    """The columns that an op makes of some coordinates."""

    op: Op
    first: int
    n_in: int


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

    def pieces(self) -> list[Piece] | None:
        """Its result as a concatenation of ops of the IR, if it is one."""
        return []


@dataclass(frozen=True)
class Identity(Encoder):
    scale: float = 1.0
    offset: float = 0.0

    @property
    def width(self) -> int:
        return self.n_in

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        return x if (self.scale, self.offset) == (1, 0) else x * self.scale + self.offset

    def pieces(self) -> list[Piece] | None:
        affine = Activation(gain=self.scale, shift=self.offset)
        return [Piece(Op("activate", activation=affine), 0, self.n_in)]


@dataclass(frozen=True)
class Basis(Encoder, ABC):
    """One op of the IR, with no parameters."""

    fused: bool = field(default_factory=lambda: not disabled(), kw_only=True)  # A kernel may compute it.

    @abstractmethod
    def in_torch(self, x: Tensor) -> Tensor: ...

    @cached_property
    def _ops(self) -> list[Op]:
        return [replace(piece.op, args=(0,)) for piece in self.pieces() or ()]

    def __call__(self, x: Tensor, params: Tensor) -> Tensor:
        y = alone.encode(self._ops[0], x) if self.fused and alone.runs_on(x) and self._ops else None
        return self.in_torch(x) if y is None else y


@dataclass(frozen=True)
class Frequency(Basis):
    octaves: int

    @property
    def width(self) -> int:
        return 2 * self.n_in * self.octaves

    def in_torch(self, x: Tensor) -> Tensor:
        return frequency(x, self.octaves)

    def pieces(self) -> list[Piece] | None:
        return [Piece(Op("frequency", number=self.octaves), 0, self.n_in)]


@dataclass(frozen=True)
class TriangleWave(Basis):
    octaves: int

    @property
    def width(self) -> int:
        return self.n_in * self.octaves

    def in_torch(self, x: Tensor) -> Tensor:
        return triangle_wave(x, self.octaves)

    def pieces(self) -> list[Piece] | None:
        return [Piece(Op("triangle_wave", number=self.octaves), 0, self.n_in)]


@dataclass(frozen=True)
class OneBlob(Basis):
    bins: int

    @property
    def width(self) -> int:
        return self.n_in * self.bins

    def in_torch(self, x: Tensor) -> Tensor:
        return one_blob(x, self.bins)

    def pieces(self) -> list[Piece] | None:
        """One bin is constant, and no check can judge the rounding that stands for its derivative."""
        return [Piece(Op("one_blob", number=self.bins), 0, self.n_in)] if self.bins > 1 else None


@dataclass(frozen=True)
class SphericalHarmonics(Basis):
    degree: int

    @property
    def width(self) -> int:
        return self.degree**2

    @property
    def padding(self) -> tuple[int, float]:
        return 0, 1.0

    def in_torch(self, x: Tensor) -> Tensor:
        return harmonics(x, self.degree)

    def pieces(self) -> list[Piece] | None:
        return [Piece(Op("harmonics", number=self.degree), 0, self.n_in)]
