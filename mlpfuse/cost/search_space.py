"""The ways in which the spans of one workload can be run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from mlpfuse.backends.device import Gpu
from mlpfuse.backends.protocol import Backend
from mlpfuse.cost.decision import Span
from mlpfuse.cost.table import Candidate
from mlpfuse.ir.chain import Layer
from mlpfuse.ir.ops import ENCODINGS
from mlpfuse.ir.ops.encodings import is_power_of_two
from mlpfuse.ir.workload import Workload

#: Parts of a chain are tried up to this many layers, which keeps the search linear in depth.
LONGEST_PART = 12
#: The wider side of a layer that may gain in a kernel of its own.
LONE_WIDTHS = range(128, 1025)
#: Such a layer saves no launches, so a shorter call is not worth pricing, let alone compiling for.
LONE_US = 200.0
#: What cuBLAS reaches in strict fp32 on the fastest GPUs, in each microsecond.
_FP32_FLOPS, _BYTES = 50e6, 2e6


def may_gain_alone(layer: Layer) -> bool:
    return max(layer.n_in, layer.n_out) in LONE_WIDTHS


def _obstacle(workload: Workload) -> str | None:
    """What no backend may fuse. A wave of a product that PyTorch rounds to 16 bits is another function."""
    for op, dtype in zip(workload.graph.ops, workload.dtypes, strict=True):
        if op.kind in ENCODINGS and op.params and {dtype, workload.param_dtype} != {"fp32"}:
            return "an encoding by a tensor of frequencies or centres is fused only for values in fp32"
        if dtype != "fp32" and not all(is_power_of_two(w) for _, w in op.waves):
            return "an encoding of 16-bit values is fused only where each frequency is a power of two"
    return None


class SearchSpace:
    """Asks the backends about each span once. A block is run whole or not at all."""

    def __init__(self, workload: Workload, gpu: Gpu, backends: Mapping[str, Backend]) -> None:
        if not workload.is_chain:
            backends = {name: one for name, one in backends.items() if one.runs_blocks}
        self.workload, self.gpu, self.backends = workload, gpu, backends
        self.depth = len(workload.graph.layers)
        self._candidates: dict[tuple[int, int], tuple[Candidate, ...]] = {}

    def starts(self, stop: int) -> list[int]:
        """Where a span that ends at ``stop`` may begin, the longest first."""
        first = max(0, stop - LONGEST_PART)
        return [0] * (first > 0 and stop == self.depth) + list(range(first, stop))

    def candidates(self, start: int, stop: int) -> tuple[Candidate, ...]:
        """The fused ones, in the order of the backends and of their configs."""
        if not self.workload.is_chain and stop - start < self.depth:
            return ()
        if (start, stop) not in self._candidates:
            span = self.workload.span(start, stop)
            self._candidates[start, stop] = tuple(
                Candidate(span, name, config)
                for name, backend in self.backends.items()
                if self._refusal(backend, span) is None
                for config in backend.configs(span, self.gpu)
            )
        return self._candidates[start, stop]

    def _refusal(self, backend: Backend, span: Workload) -> str | None:
        return backend.refusal(span, self.gpu) or (None if span.is_chain else _obstacle(span))

    def is_worth_trying(self, start: int, stop: int, rows: float = math.inf) -> bool:
        """A lone layer gains only on long calls in strict fp32, where cuBLAS has no tensor cores."""
        if stop - start > 1:
            return True
        workload, layer = self.workload, self.workload.graph.layers[start]
        us = 2 * layer.n_in * layer.n_out / _FP32_FLOPS + 4 * (layer.n_in + layer.n_out) / _BYTES
        long = rows * us * (3 if workload.training else 1) >= LONE_US
        return long and workload.baseline == "fp32" and may_gain_alone(layer)

    def torch_layers(self) -> list[Candidate]:
        """Each layer alone in PyTorch, where the workload can be split."""
        parts = range(self.depth) if self.workload.is_chain else ()
        return [Candidate(self.workload.span(i, i + 1), "torch") for i in parts]

    def refusals(self) -> dict[str, str]:
        """Why backends cannot run the chain whole."""
        answers = {name: self._refusal(backend, self.workload) for name, backend in self.backends.items()}
        return {name: why for name, why in answers.items() if why}


def join_torch(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Make one span of neighbours that are both left to PyTorch."""
    joined: list[Span] = []
    for span in spans:
        if joined and span.backend == joined[-1].backend == "torch":
            span = Span(joined.pop().start, span.stop, "torch")
        joined.append(span)
    return tuple(joined)


def candidate_of(workload: Workload, span: Span) -> Candidate:
    return Candidate(workload.span(span.start, span.stop), span.backend, span.config)
