"""The plan under ``force=True``: fuse all that can be fused, whatever it costs."""

from __future__ import annotations

from mlpfuse.cost.decision import Excluded, Span
from mlpfuse.cost.search_space import SearchSpace, join_torch


def forced_spans(space: SearchSpace, exclude: Excluded) -> tuple[Span, ...]:
    """The fewest layers left to PyTorch, then the fewest spans, then the earlier backends. Empty if none."""
    if whole := _first(space, 0, space.depth, exclude):
        return (whole,)
    order = list(space.backends)
    best: list[tuple[tuple[int, int, int], tuple[Span, ...]]] = [((0, 0, 0), ())]
    for start in range(space.depth):
        stop = start + 1
        (left, count, rank), spans = best[start]
        plans = [((left + 1, count, rank), (*spans, Span(start, stop, "torch")))]
        for first in reversed(space.starts(stop)):
            if span := _first(space, first, stop, exclude):
                (left, count, rank), spans = best[first]
                plans.append(((left, count + 1, rank + order.index(span.backend)), (*spans, span)))
        best.append(min(plans, key=lambda plan: plan[0]))
    (left, _, _), spans = best[-1]
    return () if left == space.depth else join_torch(spans)


def _first(space: SearchSpace, start: int, stop: int, exclude: Excluded) -> Span | None:
    for _, backend, config in space.candidates(start, stop):
        if (start, stop, backend, config) not in exclude:
            return Span(start, stop, backend, config)
    return None
