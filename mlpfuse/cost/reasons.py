"""Decisions in words."""

from __future__ import annotations

from collections.abc import Mapping

from mlpfuse.cost.decision import Span
from mlpfuse.cost.plan import Plan

_CLOSE = 1.2


def duration(us: float) -> str:
    return f"{us / 1000:,.1f} ms" if us >= 10_000 else f"{us:,.0f} us" if us >= 10 else f"{us:.1f} us"


def verdict(torch_us: float, fused_us: float) -> str:
    """On a plan that was not taken."""
    if fused_us >= torch_us:
        return "slower fused"
    return "too close to call" if torch_us < _CLOSE * fused_us else "the gain is too uncertain to act on"


def causes(by_backend: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {why}" for name, why in by_backend.items())


def split(spans: tuple[Span, ...]) -> str:
    """Layers are counted from 1."""
    parts = (
        f"layer {one.stop} in {one.backend}"
        if one.stop - one.start == 1
        else f"layers {one.start + 1}-{one.stop} in {one.backend}"
        for one in spans
    )
    return ", ".join(parts)


def comparison(fused: Plan, eager: Plan, rows: int, device_only: bool, rival: str = "PyTorch") -> str:
    basis = "measured" if fused.measured and eager.measured else "estimated"
    fused_us, torch_us = (duration(plan.price.wall(device_only)) for plan in (fused, eager))
    measure = " of device time" if device_only else ""
    return f"{fused_us}{measure} against {torch_us} in {rival} at {rows:,} rows ({basis})"
