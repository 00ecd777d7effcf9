"""Keeping Python's cycle collector out of start-up work."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For short work that makes many lasting objects and no tensors.

    Those would set off full collections, each of which walks all that importing torch has made.
    """
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
