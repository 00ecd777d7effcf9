"""The ways to run a graph. Each has a module ``backend`` with a ``BACKEND``, loaded on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlpfuse.backends.protocol import Backend


def get(name: str) -> Backend:
    """The backend of one of the names in ``options.FUSED_BACKENDS``."""
    return importlib.import_module(f"{__name__}.{name}.backend").BACKEND
