"""What a derivative costs, fused and in PyTorch. No table holds these, so they are timed and then kept."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from mlpfuse.autotune import local
from mlpfuse.autotune.timer import Step, Timer
from mlpfuse.backends.derivatives.check import sample
from mlpfuse.backends.derivatives.derivative import Derivative
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost import store
from mlpfuse.cost.estimate import Price
from mlpfuse.cost.table import Series
from mlpfuse.ir.ops import ROWS
from mlpfuse.ir.workload import BYTES

_ROWS = (512, 16384, 2**17)
#: Host time around a launch: the autograd node, and finding its derivative.
NODE_US = 40.0


class Timing(NamedTuple):
    """PyTorch's is for the last order alone, since it keeps what the lower ones found."""

    torch: Series
    fused: Series


_known: dict[Derivative, Timing] = {}


def _file(derivative: Derivative) -> Path:
    backend = derivative.backend
    name = hashlib.sha256(repr((derivative, backend.name, backend.revision)).encode()).hexdigest()[:24]
    return store.cache_file(gpu_of(derivative.device)).with_suffix(".derivatives") / name


def _parse(rows: list[int], device_us: list[float], host_us: float) -> Series:
    sound = all(0 < number < math.inf for number in (*rows, *device_us, host_us))
    if not (sound and len(rows) == len(device_us) > 0 and rows == sorted(set(rows))):
        raise ValueError("not a series")
    return Series(tuple(rows), tuple(device_us), host_us)


def known(derivative: Derivative) -> Timing | None:
    """From this process or an earlier one. A damaged file is as good as none."""
    if derivative not in _known:
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            _known[derivative] = Timing(*(_parse(*one) for one in json.loads(_file(derivative).read_text())))
    return _known.get(derivative)


def _series(timer: Timer, sizes: list[int], step_at: Callable[[int], Step], extra_us: float) -> Series:
    host, _ = timer.host(step_at(sizes[0]), lambda: None)
    times, spreads = zip(*(timer.device_time(step_at(rows), host, 0) for rows in sizes), strict=True)
    return Series(tuple(sizes), times, host + extra_us, spread=sum(spreads) / len(spreads))


def measure(derivative: Derivative) -> None:
    """Time a compiled derivative. No mode of the user's may be active in this thread."""
    program, timer = derivative.program, Timer(derivative.device)
    assert program
    values = sum(shape[-1] for shape in derivative.graph.shapes if ROWS in shape)
    most = local.memory_budget(derivative.device) // (values * BYTES[derivative.workload.baseline])
    if most < _ROWS[0]:
        raise torch.OutOfMemoryError("too little memory is free to time a derivative")
    sizes = sorted({min(rows, most) for rows in _ROWS})

    def in_torch(rows: int) -> Step:
        step = derivative.recorded(derivative.leaves(sample(derivative, rows)), repeats=True)
        return lambda: step(False)

    def fused(rows: int) -> Step:
        tensors = sample(derivative, rows)
        return lambda: program(tensors)

    timing = _known[derivative] = Timing(
        _series(timer, sizes, in_torch, 0), _series(timer, sizes, fused, NODE_US)
    )
    if all(series.spread < local.NOISY for series in timing):
        with contextlib.suppress(OSError):  # It then lasts for this process.
            path = _file(derivative)
            path.parent.mkdir(parents=True, exist_ok=True)
            store.write_text(path, json.dumps([(one.rows, one.device_us, one.host_us) for one in timing]))


def prices(uses: Iterable[tuple[Derivative, float, int]], rows: int) -> tuple[Price, Price] | None:
    """PyTorch's and ours, for so many uses of each, with so large a batch. None unless all are timed."""
    totals = Price(), Price()
    for derivative, count, batch in uses:
        if (timing := known(derivative)) is None:
            return None
        theirs, ours = (Price(count * one.host_us, count * one.at(rows * batch)) for one in timing)
        # PyTorch does up to half of its work on values that the whole batch shares.
        theirs = theirs.scaled(1, (1 + 1 / batch) / 2)
        totals = totals[0].plus(theirs), totals[1].plus(ours)
    return totals
