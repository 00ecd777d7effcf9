"""The benchmark's single chains: the standard cases, and the least time in which each could run."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise

import torch
from torch import Tensor, nn

from mlpfuse.autotune import grid
from mlpfuse.cli.bench.peers import Contestant, Setup, tinycudann_variants
from mlpfuse.cli.bench.steps import Step, autocast
from mlpfuse.ir.activations import ACTIVATIONS
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.ops.encodings import WAVES
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import BYTES, MODES, Precision, Workload, storage

MAX_WIDTH = 65536
MAX_LAYERS = 64
CACHE_BYTES = 256 << 20  # Inputs take turns until they add up to this, so that none stays in L2.
REFERENCE_ROWS = 1 << 16
GRAPH_ROWS = 1 << 16  # Above this, a CUDA graph has little host time to hide, and a large input to copy.

CASES = {name: (chain.widths, chain.layers[0].activation.kind) for name, chain in grid.NAMED.items()}

#: Each name that ``--mode`` takes, as (one of MODES, whether it trains).
BENCH_MODES: dict[str, tuple[str, bool]] = {
    **{mode: (mode, False) for mode in MODES},
    "train": ("fp16-autocast", True),
    **{f"train-{mode}": (mode, True) for mode in MODES},
}


class Wave(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.wave = WAVES[name]

    def forward(self, z: Tensor) -> Tensor:
        return self.wave(z)


MODULES = {kind: one.module for kind, one in ACTIVATIONS.items() if one.module}
MODULES |= {name: partial(Wave, name) for name in WAVES}


def parse_widths(text: str) -> tuple[int, ...]:
    if not re.fullmatch(rf"[0-9]{{1,6}}([-,][0-9]{{1,6}}){{2,{MAX_LAYERS}}}", text):
        raise ValueError(f"--widths takes 3 to {MAX_LAYERS + 1} widths, such as 32-64-64-3, not {text!r}")
    widths = tuple(int(width) for width in re.split("[-,]", text))
    if not 1 <= min(widths) <= max(widths) <= MAX_WIDTH:
        raise ValueError(f"widths go from 1 to {MAX_WIDTH}, and {text} is outside that")
    return widths


@dataclass(frozen=True)
class ChainJob:
    case: str
    widths: tuple[int, ...]
    activation: str
    bias: bool
    mode: str
    rows: int

    @property
    def precision(self) -> Precision:
        return self.workload.precision

    def contestants(self, setup: Setup) -> list[str]:
        variants = {
            "max-autotune": ["max-autotune-no-cudagraphs", *["max-autotune"] * (self.rows <= GRAPH_ROWS)],
            "tcnn": tinycudann_variants(self.workload, self.activation)
            if setup.device.type == "cuda"
            else [],
        }
        return ["mlpfuse", *(name for peer in setup.peers for name in variants.get(peer, [peer]))]

    def trial(self, device: torch.device) -> ChainTrial:
        return ChainTrial(self, device)

    @property
    def workload(self) -> Workload:
        mode, training = BENCH_MODES[self.mode]
        return Workload.of(Chain.of(self.widths, self.activation, bias=self.bias), mode, training=training)

    def model(self) -> nn.Sequential:
        layers: list[nn.Module] = []
        for n_in, n_out in pairwise(self.widths):
            layers += [nn.Linear(n_in, n_out, self.bias), MODULES[self.activation]()]
        return nn.Sequential(*layers[:-1])

    @property
    def eager_bytes(self) -> int:
        """Roughly what the unfused model needs at its peak."""
        workload = self.workload
        return self.rows * sum(self.widths) * BYTES[workload.precision] * (4 if workload.training else 2)

    def floor_us(self, ceilings: dict[str, float]) -> float:
        """The larger of the time to move each tensor once a pass, and the time for the matmuls alone."""
        workload, n_in, n_out = self.workload, self.widths[0], self.widths[-1]
        weights = sum(a * b for a, b in pairwise(self.widths))
        columns = 3 * n_in + 2 * n_out if workload.training else n_in + n_out
        passes = 3 if workload.training else 1
        moved = (
            self.rows * columns * BYTES[workload.precision] + passes * weights * BYTES[workload.param_dtype]
        )
        flops = 2 * passes * self.rows * weights
        return 1e6 * max(moved / ceilings["bytes_per_s"], flops / ceilings[f"{workload.precision}_flops"])


class ChainTrial:
    """One call, or one forward and backward, on inputs that take turns."""

    least_calls = 10  # In a round, so that the wait for the first launch is a small part of it.

    def __init__(self, job: ChainJob, device: torch.device) -> None:
        self.workload = workload = job.workload
        self.training = workload.training
        self.model = job.model().to(device, DTYPES[workload.param_dtype]).train(self.training)
        x = torch.randn(job.rows, job.widths[0], device=device, dtype=DTYPES[workload.input_dtype])
        self.inputs = [x, *(torch.randn_like(x) for _ in range(min(3, CACHE_BYTES // x.nbytes)))]
        self.grad = torch.randn(job.rows * self.training, job.widths[-1], device=device, dtype=x.dtype)

    def step(self, one: Contestant) -> Step:
        precision, call, grad = self.workload.precision, one.call, self.grad
        inputs = self.inputs if one.same_model else [x.float() for x in self.inputs]
        turns = cycle([x.detach().requires_grad_(self.training) for x in inputs])
        params = list(one.module.parameters())
        casts = one.same_model and self.workload.param_dtype != storage(precision)
        cast = autocast(grad.device, precision if casts else "fp32")

        def infer() -> list[Tensor]:
            with cast:
                return [call(next(turns))]

        def train() -> list[Tensor]:
            x = next(turns)
            with cast:
                y = call(x)
            return [y.detach(), *torch.autograd.grad(y, [x, *params], grad)]

        return one.marked(train if self.training else infer)

    def results(self, one: Contestant) -> list[Tensor]:
        return self.step(one)()

    def reference(self) -> list[Tensor]:
        """In float64, a piece at a time."""
        model, outputs, input_grads = copy.deepcopy(self.model).double(), [], []
        for start in range(0, len(self.inputs[0]), REFERENCE_ROWS):
            piece = self.inputs[0][start : start + REFERENCE_ROWS].double().requires_grad_(self.training)
            y = model(piece)
            outputs.append(y.detach())
            if self.training:
                y.backward(self.grad[start : start + REFERENCE_ROWS].double())
                input_grads.append(piece.grad)
        grads = [torch.cat(input_grads), *(p.grad for p in model.parameters())] if self.training else []  # type: ignore[arg-type]
        return [torch.cat(outputs), *grads]  # type: ignore[list-item]
