"""The threads that compile kernels. All graphs share them, and no kernel is compiled twice."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

#: Each takes a few hundred MB.
MOST_THREADS = 16

_lock = threading.Lock()
_pool: ThreadPoolExecutor
_compiles: dict[Hashable, Future[object]] = {}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    return min(cores(), MOST_THREADS)


def reset(count: int | None = None) -> None:
    """Start afresh, with so many threads. Processes would run the user's script again."""
    global _lock, _pool, _compiles
    _lock, _pool, _compiles = threading.Lock(), ThreadPoolExecutor(count or threads(), "mlpfuse-compile"), {}


def fill_cache(kernels: Mapping[Hashable, Callable[[], object]]) -> None:
    """Compile side by side, each into the cache on disk. Raises the first failure, and remembers none."""
    with _lock:
        for key, work in kernels.items():
            if key not in _compiles or (_compiles[key].done() and _compiles[key].exception()):
                _compiles[key] = _pool.submit(_without_result, work)
        futures = [_compiles[key] for key in kernels]
    wait(futures)
    for future in futures:
        future.result()


def _without_result(work: Callable[[], object]) -> None:
    work()


reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reset)
