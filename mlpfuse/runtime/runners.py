"""The runners of this process. Equal graphs share one, and each is checked before its first use."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass

import torch

from mlpfuse import backends, progress, warn
from mlpfuse.autotune.benchmarker import summary
from mlpfuse.backends import check, machine
from mlpfuse.backends.aside import aside
from mlpfuse.backends.protocol import Runner
from mlpfuse.ir.workload import Layout, Workload


@dataclass(frozen=True)
class Request:
    backend: str
    config: str
    workload: Workload
    layout: Layout
    device: torch.device


class Unavailable(Exception):
    """A candidate did not compile, did not fit or gave wrong numbers."""


_lock = threading.Lock()
_outcomes: dict[Request, Runner | str] = {}
_TOPIC = "runners"

#: Takes the message. One warning stands for all the runners that fail.
warn_once = functools.partial(warn.warn_once, _TOPIC)


def _prepare(request: Request) -> Runner:
    backend = backends.get(request.backend)
    runner = backend.prepare(request.workload, request.device, request.config, request.layout)
    check.verify(backend, runner, request.device)
    return runner


def runner_for(request: Request, *, may_prepare: bool) -> Runner:
    """Raises ``Unavailable``. Running out of memory is passed on, since it may not last."""
    if request not in _outcomes:
        if not may_prepare:
            raise Unavailable("its kernels were not ready when graph capture began; call it once before")
        with _lock:
            try:
                if request not in _outcomes:
                    with progress.waiting("compiling kernels for", request.workload.graph.widths):
                        _outcomes[request] = aside(lambda: _prepare(request), request.device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler can fail in any way, and that is never the user's fault.
                last_line = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                _outcomes[request] = f"{request.backend} failed: {last_line[:300]}"
                machine.warn(request.backend, summary(error))
    outcome = _outcomes[request]
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    return outcome


def is_known(request: Request) -> bool:
    return request in _outcomes


def prepared() -> int:
    """How many candidates this process has tried to compile."""
    return len(_outcomes)


def forget() -> None:
    """Drop every runner and failure, so that dispatchers made from now on start afresh."""
    _outcomes.clear()
    warn.forget(_TOPIC)
