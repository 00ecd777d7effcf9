"""Running checks and timings in the middle of a user's forward, out of its reach."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from mlpfuse.backends.device import on_device

Result = TypeVar("Result")


def aside(work: Callable[[], Result], device: torch.device) -> Result:
    """Call ``work`` in a new thread, where no autocast, grad mode, dispatch mode or tensor hook is active."""

    def isolated() -> Result:
        # The caller may be autograd's own thread for this device, and it is waiting for us.
        with on_device(device), torch.autograd.set_multithreading_enabled(False):
            if device.type == "cuda":
                torch.cuda.current_stream().query()  # Gives the new thread its CUDA context.
            return work()

    with ThreadPoolExecutor(1, "mlpfuse") as thread:
        return thread.submit(isolated).result()
