"""The MLP, on matrices laid out as in tinycudann's parameters."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from mlpfuse.backends.autograd import all_dense
from mlpfuse.capture.state import disabled
from mlpfuse.ir.activations import IDENTITY, Activation, activate
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.options import Options
from mlpfuse.runtime.dispatcher import Dispatcher
from mlpfuse.tcnn.block import Block
from mlpfuse.tcnn.config import Config
from mlpfuse.tcnn.encodings import Encoder
from mlpfuse.tcnn.loss_scale import LossScale
from mlpfuse.tcnn.matrices import Matrices
from mlpfuse.tcnn.shortcut import Shortcut, kind_of

MAX_WIDTH, MAX_HIDDEN_LAYERS = 2**16, 1024

ACTIVATIONS: dict[str, Activation | None] = {
    "None": IDENTITY,
    "ReLU": Activation("relu"),
    "LeakyReLU": Activation("leaky_relu", 0.01),
    "SiLU": Activation("silu"),
    "Exponential": Activation("exp"),
    "Sine": Activation("sin", 1.0),
    "Sigmoid": Activation("sigmoid"),
    "Squareplus": None,  # The kernels lack it.
    "Softplus": Activation("softplus", 10.0),
    "Tanh": Activation("tanh"),
}


def _squareplus(z: Tensor) -> Tensor:
    wide = z.to(torch.promote_types(z.dtype, torch.float32))  # The sum cancels where z is negative.
    return ((wide + (wide * wide + 0.04).sqrt()) / 2).to(z.dtype)


class Layers(nn.Module):
    """It is given the vector of its matrices at each call, since that is part of its parent's parameter."""

    def __init__(self, config: Config, encoder: Encoder, n_out: int, dtype: torch.dtype) -> None:
        super().__init__()
        config.name("otype", "MLP", ["FullyFusedMLP", "CutlassMLP", "MegakernelMLP", "MLP"])
        self.hidden = config.name("activation", "ReLU", ACTIVATIONS)
        self.last = config.name("output_activation", "None", ACTIVATIONS)
        inner = [config.integer("n_neurons", 128, 1, MAX_WIDTH)]
        inner *= config.integer("n_hidden_layers", 5, 0, MAX_HIDDEN_LAYERS)
        if not encoder.width:
            raise ValueError("the encoding has no features for the network to take")
        self.matrices = Matrices((encoder.width, *inner, n_out), encoder.padding)
        self.activations = [ACTIVATIONS[name] for name in (*[self.hidden] * len(inner), self.last)]
        dispatcher = None if None in self.activations or disabled() else Dispatcher(self._graph(), Options())
        self.shortcut = Shortcut(dispatcher, self.matrices)
        self.block = dispatcher and Block.of(encoder, dispatcher.graph, self.matrices, dtype)

    @property
    def dispatcher(self) -> Dispatcher | None:
        return self.shortcut.dispatcher

    def _graph(self) -> Graph:
        steps = enumerate(zip(pairwise(self.matrices.widths), filter(None, self.activations), strict=True))
        layers = tuple(Layer(*sides, self.matrices.has_bias and not at, one) for at, (sides, one) in steps)
        return Graph.of(Chain(layers), "wide" * layers[-1].activation.definition.widens)

    def bounds(self) -> list[float]:
        """Each matrix starts uniform within its own: Xavier's, or SIREN's for sines."""
        shapes = self.matrices.shapes
        if self.hidden != "Sine":
            return [math.sqrt(6 / sum(shape)) for shape in shapes]
        return [math.sqrt(6 / n_in) if at else 30 / n_in for at, (_, n_in) in enumerate(shapes)]

    def forward(
        self, mode: Hashable, x: Tensor, vector: Tensor, dtype: torch.dtype, scale: LossScale
    ) -> Tensor:
        """The gradient of ``x`` is left scaled."""
        kind = kind if (kind := kind_of(x, mode)) and all_dense((x,)) else None
        return cast(Tensor, self.shortcut(kind, (x,), vector, dtype, scale, self._in_torch))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """The shortcut's views would hold on to the parameters that are being moved."""
        self.shortcut = copy.copy(self.shortcut)
        if self.block:
            self.block.shortcuts = [*map(copy.copy, self.block.shortcuts)]
        return super()._apply(*args, **kwargs)

    def _in_torch(self, x: Tensor, *params: Tensor) -> Tensor:
        weights = [*params]
        bias = weights.pop(1) if self.matrices.has_bias else None
        for weight, activation in zip(weights, self.activations, strict=True):
            z, bias = nn.functional.linear(x, weight, bias), None
            x = _squareplus(z) if activation is None else activate(z, activation)
        return x

    def extra_repr(self) -> str:
        latest = self.dispatcher and self.dispatcher.last
        ran = f", last on {latest.backend}: {latest.reason}" if latest else ""
        widths = "-".join(map(str, self.matrices.widths))
        return f"{widths}, {self.hidden}, {self.last}{ran}{self.block or ''}"
