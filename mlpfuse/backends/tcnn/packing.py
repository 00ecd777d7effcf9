"""How a chain maps onto tinycudann's FullyFusedMLP, which has one hidden width and no biases."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain

WIDTHS = (16, 32, 64, 128)
MAX_LAYERS = 12

#: tinycudann's name for a hidden activation, and the input at which that gives exactly 1 in fp16.
HIDDEN: dict[str, tuple[str, float]] = {
    "none": ("None", 1.0),
    "relu": ("ReLU", 1.0),
    "leaky_relu": ("LeakyReLU", 1.0),
    "tanh": ("Tanh", 16.0),
    "sigmoid": ("Sigmoid", 16.0),
    "exp": ("Exponential", 0.0),
}


def pad16(width: int) -> int:
    return -(-width // 16) * 16


@dataclass(frozen=True)
class Shape:
    """The network that tinycudann is asked for. Chains with equal shapes can share it."""

    n_in: int
    width: int
    hidden_layers: int
    n_out: int
    activation: str

    @classmethod
    def of(cls, chain: Chain) -> Shape:
        first, last = chain.layers[0], chain.layers[-1]
        # tinycudann pads its input with ones. Where it would add none, a bias needs a column of our own.
        biased = any(layer.bias for layer in chain.layers[:-1])
        n_in = first.n_in + (biased and first.n_in % 16 == 0)
        needed = _units_needed(chain)
        width = next((width for width in WIDTHS if width >= needed), pad16(needed))
        return cls(n_in, width, len(chain.layers) - 1, last.n_out, first.activation.kind)

    @property
    def padded_widths(self) -> tuple[int, ...]:
        return (pad16(self.n_in), *[self.width] * self.hidden_layers, pad16(self.n_out))

    @property
    def shared_memory(self) -> int:
        """Bytes that the first layer takes, as it holds its weights and 16 rows of input."""
        return 2 * (self.width + 16) * (pad16(self.n_in) + 8)


def _constant_units(chain: Chain) -> int:
    """How many leading hidden layers carry a unit that is always 1, for the bias of a middle layer."""
    return max((index for index, layer in enumerate(chain.layers[:-1]) if layer.bias), default=0)


def _units_needed(chain: Chain) -> int:
    constants = _constant_units(chain)
    hidden = enumerate(chain.layers[:-1])
    return max((layer.n_out + (index < constants) for index, layer in hidden), default=1)


def _activation_refusal(activation: Activation) -> str | None:
    if activation.kind == "softplus":
        return "tinycudann's Softplus has beta fixed at 10 and overflows from 8.9"
    if activation.kind not in HIDDEN:
        return f"tinycudann has no {activation.kind} between layers"
    if activation.kind == "leaky_relu" and activation.param != 0.01:
        return f"tinycudann's LeakyReLU has slope 0.01, not {activation.param:g}"
    if activation.gain != 1 or activation.shift != 0:
        return "tinycudann cannot scale or shift an activation between layers"
    return None


def chain_refusal(chain: Chain) -> str | None:
    """Why FullyFusedMLP cannot express this chain; None if it can."""
    hidden = chain.layers[:-1]
    if not hidden:
        return "tinycudann needs at least two layers"
    if len(chain.layers) > MAX_LAYERS:
        return f"tinycudann is used for at most {MAX_LAYERS} layers, not {len(chain.layers)}"
    widest = max(layer.n_out for layer in hidden)
    if widest > WIDTHS[-1]:
        return f"tinycudann's hidden layers are at most {WIDTHS[-1]} wide, not {widest}"
    if _units_needed(chain) > WIDTHS[-1]:
        return f"tinycudann has no biases, and width {widest} leaves no spare unit to carry a middle layer's"
    for layer in hidden:
        if reason := _activation_refusal(layer.activation):
            return reason
    kinds = dict.fromkeys(layer.activation.kind for layer in hidden)
    if len(kinds) > 1:
        return f"tinycudann has one activation for all hidden layers, not {' and '.join(kinds)}"
    return None


class Packing:
    """Gathers a chain's parameters into tinycudann's flat vector, and its gradients back out."""

    def __init__(self, chain: Chain, device: torch.device) -> None:
        self._shapes = chain.param_shapes
        self._sizes = [math.prod(shape) for shape in self._shapes]
        count = sum(self._sizes)
        source = _sources(chain, torch.arange(count, device="cpu").split(self._sizes), zero=count)
        self.n_params = len(source) - chain.widths[-1]
        place = torch.empty(count + 2, dtype=torch.int64, device="cpu")
        place[source] = torch.arange(len(source), device="cpu")
        self._source = source.to(device)
        self._place = place[:count].to(device)
        constants = [0.0, HIDDEN[chain.layers[0].activation.kind][1]]
        self._constants = torch.tensor(constants, dtype=torch.float16, device=device)

    def pack(self, params: list[Tensor]) -> Tensor:
        """``n_params`` values for tinycudann, then the last bias (or zeros), which is added outside."""
        constants = self._constants.to(params[0].dtype)
        flat = torch.cat([*(param.reshape(-1) for param in params), constants])
        return flat.index_select(0, self._source).half()

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """A new tensor for each parameter, from a vector laid out as ``pack`` gives it."""
        parts = packed.index_select(0, self._place).split(self._sizes)
        return [
            part.view(shape).to(dtype, copy=True) for part, shape in zip(parts, self._shapes, strict=True)
        ]


def _sources(chain: Chain, positions: tuple[Tensor, ...], zero: int) -> Tensor:
    """For each packed value, its position among the flat parameters and the two constants after them."""
    widths = Shape.of(chain).padded_widths
    constants = _constant_units(chain)
    flat = iter(positions)
    last_bias = torch.full((chain.widths[-1],), zero, device="cpu")
    matrices = []
    for index, layer in enumerate(chain.layers):
        matrix = torch.full((widths[index + 1], widths[index]), zero, device="cpu")
        matrix[: layer.n_out, : layer.n_in] = next(flat).view(layer.n_out, layer.n_in)
        if layer.bias and index == len(chain.layers) - 1:
            last_bias = next(flat)
        elif layer.bias:
            matrix[: layer.n_out, layer.n_in] = next(flat)  # The input after the real ones is always 1.
        if index < constants:
            matrix[layer.n_out, layer.n_in] = zero + 1
        matrices.append(matrix.view(-1))
    return torch.cat([*matrices, last_bias])
