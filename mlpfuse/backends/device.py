"""Facts about the device that a chain runs on."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    """The facts about a GPU that decide what runs on it and which table describes it."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    memory: int  # bytes
    shared_memory: int  # The most bytes that one block may use.


#: Stands for the CPU where Triton's interpreter runs the kernels.
INTERPRETER = Gpu("Triton interpreter", (9, 0), 2, 0, 232448)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a CUDA device the current one. The CPU needs nothing."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    return _cuda_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _cuda_gpu(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    return Gpu(
        facts.name,
        (facts.major, facts.minor),
        facts.multi_processor_count,
        facts.total_memory,
        getattr(facts, "shared_memory_per_block_optin", 0),  # ROCm builds lack it.
    )
