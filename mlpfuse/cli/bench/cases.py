"""What ``mlpfuse bench`` runs: the standard cases, and the least time in which each could run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import BYTES, MODES, Workload

MAX_WIDTH = 65536
MAX_LAYERS = 64

CASES: dict[str, tuple[tuple[int, ...], str]] = {
    "field": ((32, 64, 64, 3), "relu"),
    "deep64": ((64, 64, 64, 64, 64, 64, 3), "relu"),
    "wide128": ((64, 128, 128, 128, 16), "relu"),
    "wide256": ((64, 256, 256, 256, 16), "relu"),
    "policy": ((48, 256, 128, 64, 12), "elu"),
    "ffn64": ((64, 256, 64), "gelu"),
    "ffn128": ((128, 512, 128), "gelu"),
}

#: Each name that ``--mode`` takes, as (one of MODES, whether it trains).
BENCH_MODES: dict[str, tuple[str, bool]] = {
    **{mode: (mode, False) for mode in MODES},
    "train": ("fp16-autocast", True),
    **{f"train-{mode}": (mode, True) for mode in MODES},
}


class Sine(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return torch.sin(z)


MODULES = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "sin": Sine,
}


def parse_widths(text: str) -> tuple[int, ...]:
    if not re.fullmatch(rf"[0-9]{{1,6}}([-,][0-9]{{1,6}}){{2,{MAX_LAYERS}}}", text):
        raise ValueError(f"--widths takes 3 to {MAX_LAYERS + 1} widths, such as 32-64-64-3, not {text!r}")
    widths = tuple(int(width) for width in re.split("[-,]", text))
    if not 1 <= min(widths) <= max(widths) <= MAX_WIDTH:
        raise ValueError(f"widths go from 1 to {MAX_WIDTH}, and {text} is outside that")
    return widths


@dataclass(frozen=True)
class Job:
    """One line of the results."""

    case: str
    widths: tuple[int, ...]
    activation: str
    bias: bool
    mode: str
    rows: int

    @property
    def workload(self) -> Workload:
        mode, training = BENCH_MODES[self.mode]
        return Workload.of(Chain.of(self.widths, self.activation, bias=self.bias), mode, training=training)

    def model(self) -> nn.Sequential:
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise(self.widths):
            layers += [nn.Linear(n_in, n_out, self.bias), MODULES[self.activation]()]  # type: ignore[operator]
        return nn.Sequential(*layers[:-1])

    @property
    def eager_bytes(self) -> int:
        """Roughly what the unfused model needs at its peak."""
        workload = self.workload
        return self.rows * sum(self.widths) * BYTES[workload.precision] * (4 if workload.training else 2)

    def floor_us(self, ceilings: dict[str, float]) -> float:
        """The larger of the time to move each tensor once a pass, and the time for the products alone."""
        workload, n_in, n_out = self.workload, self.widths[0], self.widths[-1]
        weights = sum(a * b for a, b in pairwise(self.widths))
        columns = 3 * n_in + 2 * n_out if workload.training else n_in + n_out
        passes = 3 if workload.training else 1
        moved = (
            self.rows * columns * BYTES[workload.precision] + passes * weights * BYTES[workload.param_dtype]
        )
        flops = 2 * passes * self.rows * weights
        return 1e6 * max(moved / ceilings["bytes_per_s"], flops / ceilings[f"{workload.precision}_flops"])
