"""Elementwise activations. Matching, kernels, costs and tests follow from one entry of ``ACTIVATIONS``."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

# By name, since these run in users' steps, where a patch is meant for the model's own calls alone.
from torch import Tensor, cos, exp, nn, relu, sigmoid, sin, tanh
from torch.nn.functional import celu, elu, gelu, leaky_relu, mish, silu, softplus

from mlpfuse.ir import expression as ex
from mlpfuse.ir.expression import Expr, Z, where

LOG2E = math.log2(math.e)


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
        return cls(kind, cls(kind).definition.default)

    @property
    def definition(self) -> Definition:
        return ACTIVATIONS[self.kind]

    @property
    def expression(self) -> Expr:
        return self.definition.expression(Z, self) * self.gain + self.shift

    @property
    def plain_relu(self) -> bool:
        """Kernels have single instructions for this one, and read its derivative from its output's sign."""
        return self == Activation("relu")

    @property
    def has_kink(self) -> bool:
        return self.definition.kink(self)

    @property
    def saves_input(self) -> bool:
        """Whether PyTorch keeps the very tensor that it was given for the backward."""
        return self.kind != "none" and self.frequency == 1 and not self.definition.saves_output

    @property
    def saves_output(self) -> bool:
        """Whether PyTorch keeps the very tensor that it returns for the backward."""
        return self.definition.saves_output and (self.gain, self.shift) == (1, 0)

    @property
    def frequency(self) -> float:
        return self.param if self.definition.periodic else 1.0


@dataclass(frozen=True)
class Definition:
    """A kind of activation, before its gain and shift."""

    expression: Callable[[Expr, Activation], Expr]
    reference: Callable[[Tensor, Activation], Tensor]
    #: For each name that PyTorch has for it, be that of a function or a method, in place or not: a function
    #: of the op's arguments after the input, which gives None for values that are not supported.
    spellings: Mapping[str, Callable[..., Activation | None]] = field(default_factory=dict)
    module: Callable[[], nn.Module] | None = None
    default: float = 0.0  # Of the parameter.
    #: The activation of ``scale * z``, where that is again of this kind.
    rescaled: Callable[[Activation, float], Activation | None] = lambda act, scale: None
    #: Cheaper forms of the value and first derivative. The flag allows the errors that 16-bit results hide.
    tuned: Callable[[Expr, Activation, bool], tuple[Expr, Expr]] | None = None
    #: The derivative as a function of the output, where PyTorch takes it so: from the output as rounded.
    from_output: Callable[[Expr], Expr] | None = None
    gates: bool = False  # Where the derivative is zero the gradient is zero, even from an infinite one.
    kink: Callable[[Activation], bool] = lambda act: False  # The derivative jumps at zero.
    periodic: bool = False  # The parameter is a frequency, which PyTorch applies in a pass of its own.
    widens: bool = False  # CUDA autocast runs it in fp32.
    effort: float = 1.0  # Arithmetic for each element of a fused kernel, where 1 is one special function.

    @property
    def derivative_from_output(self) -> bool:
        return self.from_output is not None

    @property
    def saves_output(self) -> bool:
        """Whether PyTorch keeps the output for the backward, and not the input, when it is not in place."""
        return self.derivative_from_output or self.gates


def _homogeneous(act: Activation, scale: float) -> Activation | None:
    return replace(act, gain=act.gain * scale) if scale > 0 else None


def _tuned_elu(z: Expr, act: Activation, fast: bool) -> tuple[Expr, Expr]:
    below = where(z > -(2.0**-11), z, ex.exp(z) - 1) if fast else ex.expm1(z)
    # With alpha 1 the fast form already gives z on the positive side.
    value = below if fast and act.param == 1 else where(z <= 0, act.param * below, z)
    return value, where(z <= 0, act.param * ex.exp(z), 1)


def _gated(z: Expr, gate: Expr, inner_derivative: Expr | float) -> tuple[Expr, Expr]:
    """``z * gate``, where the gate is a sigmoid."""
    return z * gate, gate + z * gate * (1 - gate) * inner_derivative


def _normal_cdf(z: Expr) -> Expr:
    return 0.5 + 0.5 * ex.erf(z * math.sqrt(0.5))


def _spelled_gelu(approximate: str = "none") -> Activation | None:
    return {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}.get(approximate)


def _tuned_gelu(z: Expr, act: Activation, fast: bool) -> tuple[Expr, Expr]:
    if not fast:
        return z * _normal_cdf(z), _normal_cdf(z) + z * (ex.exp(z * z * -0.5) / math.sqrt(2 * math.pi))
    density = ex.exp2(z * z * (-0.5 * LOG2E) - math.log2(math.sqrt(2 * math.pi)))
    # A minimax fit to log2 of the normal tail: it is off by under 1e-6, for one special instruction.
    fit = -1, -1.15107016, -0.459368195, -0.0523880532, 0.00730067452, -0.000502870008
    tail = ex.exp2(ex.polynomial(abs(z), *fit))
    below = tail - abs(z) * density
    return ex.apply("max", z, 0) - abs(z) * tail, where(z > 0, 1 - below, below)


# (1 + tanh u) / 2 is sigmoid(2 u), which keeps its relative accuracy in the tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _tuned_gelu_tanh(z: Expr, act: Activation, fast: bool) -> tuple[Expr, Expr]:
    quick = ex.reciprocal(1 + ex.exp2(z * (z * z * (-_CUBIC * LOG2E) - _LINEAR * LOG2E)))
    gate = quick if fast else ex.sigmoid(z * (_LINEAR + _CUBIC * (z * z)))
    return _gated(z, gate, z * z * (3 * _CUBIC) + _LINEAR)


def _softplus(z: Expr, act: Activation) -> Expr:
    return where(z * act.param > act.threshold, z, ex.softplus(z * act.param) / act.param)


def _tuned_softplus(z: Expr, act: Activation, fast: bool) -> tuple[Expr, Expr]:
    scaled = z * act.param
    small = ex.exp(-abs(scaled))  # The value needs it too.
    derivative = where(scaled < 0, small, 1) * ex.reciprocal(1 + small)
    return _softplus(z, act), where(scaled > act.threshold, 1, derivative)


def _tuned_mish(z: Expr, act: Activation, fast: bool) -> tuple[Expr, Expr]:
    capped = ex.apply("min", z, 20)
    grown = ex.exp(capped)
    top = grown * (grown + 2)
    inverse = ex.reciprocal(top + 2)
    gate = top * inverse  # tanh(softplus(z))
    return z * gate, gate + 4 * capped * (grown * inverse) * ((grown + 1) * inverse)


def _wave(name: str, expression: Callable[[Expr], Expr], reference: Callable[[Tensor], Tensor]) -> Definition:
    return Definition(
        lambda z, act: expression(z * act.param),
        lambda z, act: reference(z if act.param == 1 else act.param * z),
        {name: lambda: Activation(name, 1.0)},
        default=1.0,
        rescaled=lambda act, scale: replace(act, param=act.param * scale),
        periodic=True,
        effort=2,
    )


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

ACTIVATIONS: dict[str, Definition] = {
    "none": Definition(lambda z, act: z, lambda z, act: z, effort=0),
    "relu": Definition(
        lambda z, act: where(z <= 0, 0, z),
        lambda z, act: relu(z),
        {"relu": lambda inplace=False: Activation("relu")},
        nn.ReLU,
        rescaled=_homogeneous,
        gates=True,
        kink=lambda act: True,
        effort=0,
    ),
    "leaky_relu": Definition(
        lambda z, act: where(z > 0, z, z * act.param),
        lambda z, act: leaky_relu(z, act.param),
        {"leaky_relu": lambda negative_slope=0.01, inplace=False: Activation("leaky_relu", negative_slope)},
        nn.LeakyReLU,
        default=0.01,
        rescaled=_homogeneous,
        kink=lambda act: True,
        effort=0.2,
    ),
    "elu": Definition(
        lambda z, act: where(z <= 0, act.param * ex.expm1(z), z),
        lambda z, act: elu(z, act.param),
        {
            "elu": lambda alpha=1.0, inplace=False: Activation("elu", alpha),
            "selu": lambda inplace=False: Activation("elu", _SELU_ALPHA, gain=_SELU_SCALE),
        },
        nn.ELU,
        default=1.0,
        tuned=_tuned_elu,
        kink=lambda act: act.param != 1,
    ),
    "tanh": Definition(
        lambda z, act: ex.tanh(z),
        lambda z, act: tanh(z),
        {"tanh": lambda: Activation("tanh")},
        nn.Tanh,
        from_output=lambda y: 1 - y * y,
    ),
    "sigmoid": Definition(
        lambda z, act: ex.sigmoid(z),
        lambda z, act: sigmoid(z),
        {"sigmoid": lambda: Activation("sigmoid")},
        nn.Sigmoid,
        from_output=lambda y: y - y * y,
    ),
    "silu": Definition(
        lambda z, act: z * ex.sigmoid(z),
        lambda z, act: silu(z),
        {"silu": lambda inplace=False: Activation("silu")},
        nn.SiLU,
        tuned=lambda z, act, fast: _gated(z, ex.sigmoid(z), 1),
    ),
    "gelu": Definition(
        lambda z, act: z * _normal_cdf(z),
        lambda z, act: gelu(z),
        {"gelu": _spelled_gelu},
        nn.GELU,
        tuned=_tuned_gelu,
        effort=1.5,
    ),
    "gelu_tanh": Definition(
        lambda z, act: z * ex.steep_sigmoid(z * (_LINEAR + _CUBIC * (z * z))),
        lambda z, act: gelu(z, approximate="tanh"),
        module=lambda: nn.GELU("tanh"),
        tuned=_tuned_gelu_tanh,
    ),
    "softplus": Definition(
        _softplus,
        lambda z, act: softplus(z, act.param, act.threshold),
        {
            "softplus": lambda beta=1.0, threshold=20.0: (
                Activation("softplus", beta, threshold) if beta > 0 else None
            )
        },
        nn.Softplus,
        default=1.0,
        rescaled=lambda act, scale: _homogeneous(replace(act, param=act.param * scale), scale),
        tuned=_tuned_softplus,
        widens=True,
        effort=2,
    ),
    "mish": Definition(
        lambda z, act: z * ex.tanh(ex.softplus(z)),
        lambda z, act: mish(z),
        {"mish": lambda inplace=False: Activation("mish")},
        nn.Mish,
        tuned=_tuned_mish,
        effort=2.5,
    ),
    "exp": Definition(
        lambda z, act: ex.exp(z),
        lambda z, act: exp(z),
        {"exp": lambda: Activation("exp")},
        from_output=lambda y: y,
        widens=True,
    ),
    "sin": _wave("sin", ex.sin, sin),
    "celu": Definition(
        lambda z, act: where(z <= 0, act.param * ex.expm1(z / act.param), z),
        lambda z, act: celu(z, act.param),
        # With alpha 1 it is ELU, which has a tuned form.
        {
            "celu": lambda alpha=1.0, inplace=False: (
                Activation("elu" if alpha == 1 else "celu", alpha) if alpha else None
            )
        },
        nn.CELU,
        default=1.0,
    ),
    "cos": _wave("cos", ex.cos, cos),
}

IDENTITY = Activation()
SPELLINGS = {name: read for one in ACTIVATIONS.values() for name, read in one.spellings.items()}


def activate(z: Tensor, activation: Activation) -> Tensor:
    """In the ops that PyTorch itself would run."""
    h = activation.definition.reference(z, activation)
    if activation.gain != 1:
        h = h * activation.gain
    return h + activation.shift if activation.shift else h


def activation_vjp(grad: Tensor, z: Tensor, activation: Activation, order: int = 1) -> Tensor:
    """``grad`` times a derivative at ``z``, without autograd."""
    derivative = ex.evaluate(ex.differentiate(activation.expression, order), z)
    return (
        torch.where(derivative == 0, 0, grad * derivative)
        if activation.definition.gates
        else grad * derivative
    )
