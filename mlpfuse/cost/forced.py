"""The plan under ``force=True``: fuse all that can be fused, whatever it costs."""

from __future__ import annotations

from mlpfuse.cost.decision import Span
from mlpfuse.cost.search_space import Menu, join_torch


def forced_spans(menu: Menu, exclude: frozenset[tuple[int, int, str, str]]) -> tuple[Span, ...]:
    """The fewest layers left to PyTorch, then the fewest spans, then the earlier backends. Empty if none."""
    if whole := _first(menu, 0, menu.depth, exclude):
        return (whole,)
    order = list(menu.backends)
    best: list[tuple[tuple[int, int, int], tuple[Span, ...]]] = [((0, 0, 0), ())]
    for start in range(menu.depth):
        stop = start + 1
        (left, count, rank), spans = best[start]
        plans = [((left + 1, count, rank), (*spans, Span(start, stop, "torch")))]
        for first in reversed(menu.starts(stop)):
            if span := _first(menu, first, stop, exclude):
                (left, count, rank), spans = best[first]
                plans.append(((left, count + 1, rank + order.index(span.backend)), (*spans, span)))
        best.append(min(plans, key=lambda plan: plan[0]))
    (left, _, _), spans = best[-1]
    return () if left == menu.depth else join_torch(spans)


def _first(menu: Menu, start: int, stop: int, exclude: frozenset[tuple[int, int, str, str]]) -> Span | None:
    for _, backend, setting in menu.candidates(start, stop):
        if (start, stop, backend, setting) not in exclude:
            return Span(start, stop, backend, setting)
    return None
