"""The view of a graph that is only layers and their activations, which some backends and tables ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mlpfuse.ir.activations import IDENTITY, Activation


@dataclass(frozen=True)
class Layer:
    """``activation(x @ weight.T + bias)``, for a weight of shape ``(n_out, n_in)``."""

    n_in: int
    n_out: int
    bias: bool = True
    activation: Activation = IDENTITY


@dataclass(frozen=True)
class Chain:
    """Consecutive layers. Their parameters are always passed flat: each weight, then its bias if any."""

    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        if not self.layers or min(self.widths) < 1:
            raise ValueError("a chain needs at least one layer, and widths of 1 or more")
        if any(a.n_out != b.n_in for a, b in pairwise(self.layers)):
            raise ValueError("each layer of a chain must take as many features as the one before gives")

    @classmethod
    def of(cls, widths: Sequence[int], activation: str = "relu", *, bias: bool = True) -> Chain:
        """The usual MLP: one kind of activation after every layer but the last."""
        activations = [Activation.of(activation)] * (len(widths) - 2) + [IDENTITY]
        shapes = zip(pairwise(widths), activations, strict=True)
        return cls(tuple(Layer(n_in, n_out, bias, act) for (n_in, n_out), act in shapes))

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.layers[0].n_in, *(layer.n_out for layer in self.layers))

    @property
    def param_shapes(self) -> tuple[tuple[int, ...], ...]:
        shapes: list[tuple[int, ...]] = []
        for layer in self.layers:
            shapes.append((layer.n_out, layer.n_in))
            if layer.bias:
                shapes.append((layer.n_out,))
        return tuple(shapes)

    def param_index(self, layer: int) -> int:
        """Where this layer's weight stands among the flat parameters."""
        return sum(1 + before.bias for before in self.layers[:layer])

    def span(self, start: int, stop: int) -> Chain:
        return Chain(self.layers[start:stop])
