"""tinycudann's padded matrices, one after another in a vector, as the weights of a chain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from mlpfuse.schedule.tiling import round_up

_PADDED_TO = 16


class Matrices:
    """``padding`` is the column at which the input is padded, and with what."""

    def __init__(self, widths: Sequence[int], padding: tuple[int, float]) -> None:
        n_in, *inner, n_out = self.widths = tuple(widths)
        padded = [round_up(n_in, _PADDED_TO), *inner, round_up(n_out, _PADDED_TO)]
        self.shapes = [(after, before) for before, after in pairwise(padded)]
        self.sizes = [*map(math.prod, self.shapes)]
        (self._at, self._value), self._missing = padding, padded[0] - n_in
        self.has_bias = bool(self._missing and self._value)
        self.are_views = not self._missing

    def weights(self, vector: Tensor) -> list[Tensor]:
        """After the first comes the bias that constant padding amounts to."""
        weights = [one.view(shape) for one, shape in zip(vector.split(self.sizes), self.shapes, strict=True)]
        weights[-1] = weights[-1][: self.widths[-1]]
        if self._missing:
            before, padding, after = weights[0].split([self._at, self._missing, self.widths[0] - self._at], 1)
            bias = [self._value * padding.sum(1)] if self.has_bias else []
            weights[:1] = [torch.cat([before, after], 1), *bias]
        return weights

    def vjp(self, grads: Sequence[Tensor]) -> Tensor:
        """The vector's gradient from those of its weights, in fewer ops than autograd takes."""
        first, *others = grads
        if self._missing:
            column = self._value * others.pop(0)[:, None] if self.has_bias else first.new_zeros(len(first), 1)
            before, after = first.split([self._at, self.widths[0] - self._at], 1)
            first = torch.cat([before, column.expand(-1, self._missing), after], 1)
        if unused := (self.shapes[-1][0] - self.widths[-1]) * self.shapes[-1][1]:
            others.append(first.new_zeros(unused))
        return torch.cat([one.reshape(-1) for one in (first, *others)])
