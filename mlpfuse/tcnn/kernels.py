"""The kernels of encodings that run apart from any layer. Each is made at its first use, or given up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from mlpfuse import progress
from mlpfuse.autotune.benchmarker import summary
from mlpfuse.backends import machine
from mlpfuse.backends.aside import aside
from mlpfuse.runtime.route import is_capturing
from mlpfuse.warn import warn_once

Kernel = TypeVar("Kernel")


class Kernels(Generic[Kernel]):
    """``make`` takes a key and the device, and checks what it makes. ``what`` names it in messages."""

    def __init__(self, make: Callable[..., Kernel | None], backend: str, what: str) -> None:
        self._make, self._backend, self._what = make, backend, what
        self.made: dict[Hashable, Kernel | None] = {}
        self._lock = threading.Lock()

    def get(self, key: tuple[Hashable, ...], device: torch.device, widths: tuple[int, int]) -> Kernel | None:
        """None where it failed, or is not ready when a CUDA graph is captured."""
        if (key := (*key, device)) not in self.made and not is_capturing(device):
            with self._lock, progress.waiting(f"compiling kernels for {self._what}", widths):
                try:
                    if key not in self.made:  # Another thread may have made it meanwhile.
                        self.made[key] = aside(lambda: self._make(*key), device)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # A compiler can fail in any way, through no fault of the user's.
                    self.made[key], why = None, summary(error)
                    machine.warn(self._backend, why)
                    warn_once(self._what, f"{self._what} runs in torch ops, since its kernel failed: {why}")
        return self.made.get(key)
