"""Descriptions of a chain of layers and of the work asked of it: frozen, hashable, without tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

Precision = Literal["fp16", "bf16", "tf32", "fp32"]
DType = Literal["fp16", "bf16", "fp32"]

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

#: The ways in which PyTorch runs a model, as (precision, dtype of the parameters).
MODES: dict[str, tuple[Precision, DType]] = {
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "tf32": ("tf32", "fp32"),
    "fp32": ("fp32", "fp32"),
    "fp16-autocast": ("fp16", "fp32"),
    "bf16-autocast": ("bf16", "fp32"),
}

BYTES: dict[str, int] = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4}


def storage(precision: Precision) -> DType:
    """The dtype that holds values of this precision."""
    return "fp32" if precision == "tf32" else precision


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

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Chain:
        """The inverse of ``dataclasses.asdict``."""
        layers = fields["layers"]
        return cls(tuple(Layer(**{**one, "activation": Activation(**one["activation"])}) for one in layers))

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


@dataclass(frozen=True)
class Workload:
    """A chain with its number formats. The row count is left out, since one kernel serves them all."""

    chain: Chain
    precision: Precision  # What a fused backend computes in.
    baseline: Precision  # What PyTorch computes in: the same, unless the user allowed less.
    input_dtype: DType
    param_dtype: DType
    output_dtype: DType
    training: bool = False

    @classmethod
    def of(cls, chain: Chain, mode: str = "fp16", *, training: bool = False) -> Workload:
        """The workload of one of ``MODES``, on an input that needs no cast."""
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        precision, param_dtype = MODES[mode]
        return cls(chain, precision, precision, storage(precision), param_dtype, storage(precision), training)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Workload:
        """The inverse of ``dataclasses.asdict``."""
        return cls(**{**fields, "chain": Chain.from_dict(fields["chain"])})

    def span(self, start: int, stop: int) -> Workload:
        """The part that layers ``start`` to ``stop - 1`` do. Parts meet in the dtype that PyTorch uses."""
        between = storage(self.baseline)
        return replace(
            self,
            chain=self.chain.span(start, stop),
            input_dtype=self.input_dtype if start == 0 else between,
            output_dtype=self.output_dtype if stop == len(self.chain.layers) else between,
        )


@dataclass(frozen=True)
class Layout:
    """How a call's tensors lie in memory and which need gradients. The default is the profiled case."""

    #: Seen as rows, the input is "dense", has "aligned" rows with gaps between, or is "strided" in any way.
    input: Literal["dense", "aligned", "strided"] = "dense"
    param_strides: tuple[tuple[int, ...], ...] | None = None  # None where all are contiguous.
    params_aligned: bool = True  # Every parameter starts on a 16-byte boundary.
    needs_grad: tuple[bool, ...] | None = None  # The input, then each parameter. None is all of them.

    def needed(self, chain: Chain) -> tuple[bool, ...]:
        return self.needs_grad or (True,) * (1 + len(chain.param_shapes))


PLAIN = Layout()


@dataclass(frozen=True)
class Card:
    """The facts about a GPU that decide what runs on it and which table describes it."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    memory: int  # bytes
    shared_memory: int  # The most bytes that one block may use.
