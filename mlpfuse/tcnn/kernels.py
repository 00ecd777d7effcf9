"""The kernels of encodings that run apart from any layer. Each is made at its first use, or given up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from mlpfuse import private, progress
from mlpfuse.autotune.benchmarker import summary
from mlpfuse.backends import machine
from mlpfuse.backends.aside import aside
from mlpfuse.runtime.route import is_capturing
from mlpfuse.warn import warn_once

Kernel = TypeVar("Kernel")


def may_launch(x: Tensor, *others: Tensor) -> bool:
    """Compilers, exports and transforms get the torch ops, as does an ``x`` that is not fp32."""
    if torch.compiler.is_compiling() or private.interception():
        return False
    return all(map(private.has_storage, (x, *others))) and x.dtype is torch.float32


class Kernels(Generic[Kernel]):
    """``make`` takes a key, and checks what it makes. ``what`` and a key's ``widths`` name it in messages."""

    def __init__(
        self,
        make: Callable[..., Kernel | None],
        backend: str,
        what: str,
        widths: Callable[..., Sequence[int]],
    ) -> None:
        self._make, self._backend, self._what, self._widths = make, backend, what, widths
        self.made: dict[Hashable, Kernel | None] = {}
        self._lock = threading.Lock()

    def get(self, *key: Any) -> Kernel | None:
        """A key ends with its device. None where it failed, or is not ready when a CUDA graph is captured."""
        if found := self.made.get(key):
            return found
        if key not in self.made and not is_capturing(device := key[-1]):
            with self._lock, progress.waiting(f"compiling kernels for {self._what}", self._widths(*key)):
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
