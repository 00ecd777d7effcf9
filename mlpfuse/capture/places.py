"""The place in the user's code that a reason points to."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

#: A file and a line in it.
Place = tuple[str, int]

_OWN = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, Path(__file__).parent))


def _is_users(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (standard or file.startswith((*_OWN, "<frozen", "<mlpfuse")))


def innermost(places: Iterable[Place]) -> str:
    """`` (model.py:12)`` for the last that is not PyTorch's, Python's or ours. Empty where all are."""
    found = [f" ({os.path.basename(file)}:{line})" for file, line in places if _is_users(file)]
    return found[-1] if found else ""
