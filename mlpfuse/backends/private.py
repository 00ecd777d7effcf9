"""The private torch calls that running a chain needs. Where one is missing, nothing is fused."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_absent: list[str] = []


def _find(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _absent.append(f"torch.{path}")
        return None


_transforms_active = _find("_C._are_functorch_transforms_active")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_has_storage = _find("_C._has_storage")
_forward_ad = torch.autograd.forward_ad
_find("autograd.forward_ad._current_level")

#: Why nothing can be fused with this release of torch, or None.
MISSING = f"torch {torch.__version__} lacks {', '.join(_absent)}" if _absent else None


def interception() -> str | None:
    """What is watching or transforming torch ops in this thread. A kernel launch would bypass it."""
    if _transforms_active():
        return "a torch.func transform is active"
    if _forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _dispatch_modes():
        return "a torch dispatch mode is active"
    return None


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers that batched gradients and subclasses come in."""
    return type(tensor) is Tensor and _has_storage(tensor) and not interception()
