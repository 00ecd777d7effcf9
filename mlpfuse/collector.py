"""Keeping Python's cycle collector out of start-up work."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_stopped = threading.Lock()  # Held by whoever has stopped it, and is to start it again.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For short work that makes many lasting objects and no tensors.

    Those would set off full collections, each of which walks all that importing torch has made.
    """
    if stops := gc.isenabled() and _stopped.acquire(blocking=False):
        gc.disable()
    try:
        yield
    finally:
        if stops:
            _resume()


def _resume() -> None:
    if _stopped.locked():
        gc.enable()
        _stopped.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
