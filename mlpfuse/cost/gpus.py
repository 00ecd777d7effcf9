"""Matching the names that people give GPUs, and telling one GPU from its siblings."""

from __future__ import annotations

import re
from itertools import accumulate

from mlpfuse.backends.device import Gpu

_BRANDS = {"nvidia", "geforce", "tesla", "quadro", "gpu"}


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _BRANDS]


def is_named(gpu_name: str, given: str) -> bool:
    """Whether ``given`` spells whole words of the driver's name, in any case and with any separators.

    So ``a100``, ``A100 80GB`` and ``a-100`` name "NVIDIA A100-SXM4-80GB", and ``a10`` and ``80GB`` do not.
    """
    words, wanted = _words(gpu_name), "".join(_words(given))
    model = next((word for word in words if any(map(str.isdigit, word))), "")
    if not wanted or model not in wanted:
        return False
    if wanted in accumulate(words):
        return True
    for word in words:
        # People write SXM for the SXM4 or SXM5 of the driver, which calls an H100 SXM by its memory.
        spellings = (word, "sxm5", "sxm") if word.startswith(("sxm", "hbm3")) else (word,)
        found = next((one for one in spellings if one in wanted), None)
        if found:
            wanted = wanted.replace(found, " ", 1)
    return not wanted.strip()


def same_gpu(a: Gpu, b: Gpu) -> bool:
    """Whether timings carry over. Drivers and ECC change the memory that a GPU reports by a little."""
    alike = (_words(a.name), a.capability, a.sm_count) == (_words(b.name), b.capability, b.sm_count)
    return alike and abs(a.memory - b.memory) <= 0.1 * max(a.memory, b.memory)


def file_name(gpu: Gpu) -> str:
    """Of the GPU's table in the cache. GPUs of one name can differ in SM count and memory."""
    name = "-".join(_words(gpu.name))[:80] or "gpu"
    return f"{name}-{gpu.sm_count}sm-{round(gpu.memory / 2**30)}g.json"
