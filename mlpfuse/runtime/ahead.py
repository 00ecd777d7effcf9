"""Compiling at once what a first call will need, for the graph at hand and for those that are to come."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from mlpfuse import backends, progress
from mlpfuse.autotune import local
from mlpfuse.backends import compilers
from mlpfuse.backends.device import gpu_of
from mlpfuse.runtime.runners import Request

#: What takes longer is not in the cache, and then the kernels of later graphs will not be either.
_CACHED_SECONDS = 1.0

Forecast = Callable[[], Iterable[Request]]

_thread = threading.local()


class Outlook:
    """The forecasts of a call that traces. The outermost takes them, for as long as that call holds it."""

    def __init__(self) -> None:
        self.forecasts: list[Forecast] = []
        if _outlook() is None:
            _thread.outlook = weakref.ref(self)


def _outlook() -> Outlook | None:
    return _thread.outlook() if hasattr(_thread, "outlook") else None


def expect(forecast: Forecast) -> None:
    if outlook := _outlook():
        outlook.forecasts.append(forecast)


def _precompile(request: Request) -> None:
    if request.device.type == "cuda":
        backend, gpu = backends.get(request.backend), gpu_of(request.device)
        backend.precompile(request.workload, gpu, request.config, request.layout)


def precompile(requests: Sequence[Request]) -> None:
    """It only fills the cache. A failure shows when the kernel is needed."""
    if not requests:
        return
    pool, outlook = ThreadPoolExecutor(compilers.threads(), "mlpfuse-compile"), _outlook()
    try:
        with progress.waiting("compiling kernels for", requests[0].workload.graph.widths):
            futures = {one: pool.submit(_precompile, one) for one in dict.fromkeys(requests)}
            if wait(futures.values(), _CACHED_SECONDS).not_done:
                while outlook and outlook.forecasts:
                    for one in outlook.forecasts.pop(0)():
                        futures[one] = futures.get(one) or pool.submit(_precompile, one)
            wait(futures.values(), local.PATIENCE_SECONDS)
            # Compiling threads would inflate the host times measured beside them.
            wait([one for one in futures.values() if not one.cancel()], local.LIMIT_SECONDS)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
