"""Elementwise activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

#: Each kind of activation, with the default of its parameter.
ACTIVATIONS: dict[str, float] = {
    "none": 0.0,
    "relu": 0.0,
    "leaky_relu": 0.01,  # negative slope
    "elu": 1.0,  # alpha
    "tanh": 0.0,
    "sigmoid": 0.0,
    "silu": 0.0,
    "gelu": 0.0,
    "gelu_tanh": 0.0,
    "softplus": 1.0,  # beta
    "mish": 0.0,
    "exp": 0.0,
    "sin": 1.0,  # omega
}


@dataclass(frozen=True)
class Activation:
    """The elementwise function ``gain * kind(z; param) + shift``."""

    kind: str = "none"
    param: float = 0.0
    threshold: float = 20.0  # Softplus is linear where param * z exceeds this.
    gain: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.kind!r}; choose from {', '.join(ACTIVATIONS)}")

    @classmethod
    def of(cls, kind: str) -> Activation:
        """This kind with PyTorch's default parameter."""
        return cls(kind, ACTIVATIONS.get(kind, 0.0))


IDENTITY = Activation()


_FUNCTIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "none": lambda z, _: z,
    "relu": lambda z, _: torch.relu(z),
    "leaky_relu": lambda z, act: F.leaky_relu(z, act.param),
    "elu": lambda z, act: F.elu(z, act.param),
    "tanh": lambda z, _: torch.tanh(z),
    "sigmoid": lambda z, _: torch.sigmoid(z),
    "silu": lambda z, _: F.silu(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "softplus": lambda z, act: F.softplus(z, act.param, act.threshold),
    "mish": lambda z, _: F.mish(z),
    "exp": lambda z, _: torch.exp(z),
    "sin": lambda z, act: torch.sin(z if act.param == 1 else act.param * z),
}


def activate(z: Tensor, activation: Activation) -> Tensor:
    h = _FUNCTIONS[activation.kind](z, activation)
    if activation.gain != 1:
        h = h * activation.gain
    return h + activation.shift if activation.shift else h
