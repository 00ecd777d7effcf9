"""The three modules. Each has one parameter: the network's matrices, and then the grids' tables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mlpfuse.tcnn import composite
from mlpfuse.tcnn.config import Config
from mlpfuse.tcnn.encodings import Encoder
from mlpfuse.tcnn.first_order import guarded
from mlpfuse.tcnn.loss_scale import LossScale
from mlpfuse.tcnn.network import MAX_WIDTH, Layers
from mlpfuse.tcnn.shortcut import mode_of

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TABLE_BOUND = 1e-4  # A grid's entries start uniform within this.


def supports_jit_fusion() -> bool:
    """The cost table chooses the kernels here, and ``jit_fusion`` has no effect."""
    return False


def free_temporary_memory() -> None:
    torch.cuda.empty_cache()


def _dimensions(name: str, value: int) -> int:
    return Config("arguments", {name: value}).integer(name, 0, 1, MAX_WIDTH)


class Module(nn.Module):
    def __init__(self, n_input_dims: int, seed: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        if dtype not in (None, *_DTYPES):
            raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        self.n_input_dims, self.seed = _dimensions("n_input_dims", n_input_dims), seed
        self.dtype = dtype or torch.float16
        self.loss_scale = 128.0 if self.dtype is torch.float16 else 1.0
        self.jit_fusion = False

    def _read(self, config: Mapping[str, Any]) -> Encoder:
        return composite.read(Config("encoding_config", config), self.n_input_dims)

    def _initialise(self, sizes: list[int], bounds: list[float]) -> None:
        device, count = _device(), sum(sizes)
        if 4 * count > (memory := _memory(device)):
            raise ValueError(
                f"{count:,} parameters take {count / 2**28:,.1f} GiB, and {device} has {memory / 2**30:.1f}; "
                "lower log2_hashmap_size, n_levels, per_level_scale or n_neurons"
            )
        # On the CPU, so that a seed gives the same numbers on every machine.
        params, generator = torch.empty(count, dtype=torch.float32, device="cpu"), torch.Generator("cpu")
        generator.manual_seed(int(self.seed))
        for part, bound in zip(params.split(sizes), bounds, strict=True):
            part.uniform_(-bound, bound, generator=generator)
        self.params = nn.Parameter(params.to(device))

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input and the parameters, in the dtype that encodings compute in."""
        if x.dim() < 1 or x.shape[-1] != self.n_input_dims:
            raise ValueError(
                f"the input must have {self.n_input_dims} columns, and its shape is {[*x.shape]}"
            )
        params, wide = self.params, torch.float64 if self.dtype is torch.float64 else torch.float32
        if x.dtype is params.dtype is wide and x.device == params.device:
            return x, params
        return x.to(params.device, wide), params.to(wide)


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Encoding(Module):
    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_input_dims, seed, dtype)
        self.encoding_config, self._encoder = encoding_config, self._read(encoding_config)
        self.n_output_dims = self._encoder.width
        self._initialise([self._encoder.n_params], [_TABLE_BOUND])

    def forward(self, x: Tensor) -> Tensor:
        x, params = self._operands(x)
        y = self._encoder.for_dtype(x, params, self.dtype)
        if not self._encoder.n_params and params.requires_grad and torch.is_grad_enabled():
            y = y + params.sum()  # DDP waits for the gradient of an empty parameter too.
        return guarded(y.to(self.dtype), x, params)

    def extra_repr(self) -> str:
        return f"{self.n_input_dims}, {self.encoding_config}, dtype={self.dtype}"


class _WithNetwork(Module):
    def _build(self, n_output_dims: int, encoder: Encoder, network_config: Mapping[str, Any]) -> None:
        self.n_output_dims = _dimensions("n_output_dims", n_output_dims)
        self.network_config, self._encoder = network_config, encoder
        layers = Layers(Config("network_config", network_config), encoder, self.n_output_dims, self.dtype)
        self._initialise([*layers.matrices.sizes, encoder.n_params], [*layers.bounds(), _TABLE_BOUND])
        self._matrix_params, self._table_params = sum(layers.matrices.sizes), encoder.n_params
        self.layers = layers

    def forward(self, x: Tensor) -> Tensor:
        x, params = self._operands(x)
        scale = LossScale(self.loss_scale)
        vector, table = scale.split(params, self._matrix_params) if self._table_params else (params, params)
        layers, points, dtype = self.layers, scale.at_input(x), self.dtype
        mode = mode_of(vector, dtype)
        if not layers.block or (y := layers.block(mode, points, table, vector, dtype, scale)) is None:
            y = layers.forward(mode, self._encoder.for_dtype(points, table, dtype), vector, dtype, scale)
        return guarded(y, x, params)


class Network(_WithNetwork):
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_input_dims, seed, dtype)
        self._build(n_output_dims, self._read({"otype": "Identity"}), network_config)


class NetworkWithInputEncoding(_WithNetwork):
    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Mapping[str, Any],
        network_config: Mapping[str, Any],
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_input_dims, seed, dtype)
        self.encoding_config = encoding_config
        self._build(n_output_dims, self._read(encoding_config), network_config)
