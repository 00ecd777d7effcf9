"""The picture of ``mlpfuse show --plot``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlpfuse.cost.decision import Decision

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"triton": "#1f6fb4", "cuda": "#2b8a4b", "tcnn": "#d9730d", "torch": "#e4e4e4"}
_MIXED = "#7b52ab"
_BESIDE: dict[str, Any] = {"fontsize": 9, "loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}


def _short(rows: int) -> str:
    return f"{rows >> 20}M" if rows >= 2**20 else f"{rows >> 10}K" if rows >= 2**10 else str(rows)


def _draw_map(
    axes: Axes, widths: Sequence[int], rows: Sequence[int], decisions: list[list[Decision]]
) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    def strength(decision: Decision) -> float:
        return min(1.0, 0.25 + 0.25 * math.log2(decision.speedup or 1)) if decision.spans else 1.0

    colours = [
        [to_rgba(_COLOURS.get(one.backend, _MIXED), strength(one)) for one in row] for row in decisions
    ]
    axes.imshow(colours, origin="lower", aspect="auto")
    for y, row in enumerate(decisions):
        for x, one in enumerate(row):
            if one.spans:
                ink = "white" if strength(one) > 0.7 else "black"
                axes.text(x, y, f"{one.speedup:.1f}", ha="center", va="center", color=ink, fontsize=9)
    axes.set_xticks(range(len(widths)), map(str, widths))
    axes.set_yticks(range(len(rows)), map(_short, rows))
    axes.set(xlabel="width", ylabel="rows")
    winners = sorted({one.backend for row in decisions for one in row}, key=lambda name: name == "torch")
    patches = [Patch(color=_COLOURS.get(name, _MIXED), label=name) for name in winners]
    axes.legend(handles=patches, **_BESIDE)


def _draw_curves(
    axes: Axes, widths: Sequence[int], rows: Sequence[int], decisions: list[list[Decision]]
) -> None:
    for width, column in zip(widths, zip(*decisions, strict=True), strict=True):
        if any(one.spans for one in column):
            axes.plot(rows, [one.speedup for one in column], marker="o", markersize=4, label=f"width {width}")
    axes.axhline(1, color="grey", linestyle="--", label="PyTorch")
    axes.set_xscale("log", base=4)
    axes.set_xticks(rows, map(_short, rows))
    axes.minorticks_off()
    axes.set(xlabel="rows", ylabel="speed-up", ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend(**_BESIDE)


def draw(
    path: Path,
    title: str,
    widths: Sequence[int],
    rows: Sequence[int],
    maps: Mapping[str, list[list[Decision]]],
) -> None:
    """For each map, whose decisions go by rows and then by width: the winners, and the speed-up curves."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib; run pip install matplotlib") from None
    figure = Figure(figsize=(11, 3.6 * len(maps)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(maps), 2, squeeze=False)
    for (left, right), (name, decisions) in zip(panels, maps.items(), strict=True):
        _draw_map(left, widths, rows, decisions)
        _draw_curves(right, widths, rows, decisions)
        left.set_title(f"{name}: the backend chosen", fontsize=11)
        right.set_title(f"{name}: speed-up", fontsize=11)
    figure.savefig(path, dpi=110, format=path.suffix[1:] or "png")
