"""What the planner answers for one workload at one row count."""

from __future__ import annotations

from dataclasses import dataclass

#: The ``(start, stop, backend, config)`` of spans that have failed.
Excluded = frozenset[tuple[int, int, str, str]]


@dataclass(frozen=True)
class Span:
    """Layers ``start`` to ``stop - 1`` of a chain, and what runs them."""

    start: int
    stop: int
    backend: str
    config: str = ""


@dataclass(frozen=True)
class Decision:
    """How a chain is run, and why."""

    spans: tuple[Span, ...]  # They cover the chain in order. Empty where it is left alone.
    reason: str
    torch_us: float | None = None
    fused_us: float | None = None  # The best fused plan's time, also where it loses.
    provisional: bool = False  # Timing was wanted and not allowed at the time, so ask again later.

    @property
    def backend(self) -> str:
        """``"torch"``, a fused backend's name, or the names of two joined by ``+``."""
        fused = dict.fromkeys(span.backend for span in self.spans if span.backend != "torch")
        return "+".join(fused) or "torch"

    @property
    def speedup(self) -> float | None:
        """Predicted, against the original layers. None where no table says."""
        if not self.spans:
            return 1.0
        return self.torch_us / self.fused_us if self.torch_us and self.fused_us else None
