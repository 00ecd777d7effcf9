"""Keeps Hopper kernels clear of two faults in the ``ptxas`` that Triton 3.6 to 3.8 ship.

- Where one tile in shared memory is read through two descriptors, it can add the second's constant to
  registers that nothing wrote. The kernel then gives NaN, or faults. Descriptors are put together here from
  32-bit halves, which leaves no 64-bit sum to get wrong.
- It can overwrite the registers of a product that a partial wait has left running. Waits are made complete.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from triton.backends.nvidia import compiler

#: Part of each kernel's key in Triton's cache. Raise it with any change to ``mended``.
REVISION = 1
FIXED_IN = (13, 3)

_PRODUCT = re.compile(r"wgmma\.mma_async[^;]*;")
_WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+),")
_SUM = re.compile(r"(add|or)\.[sb]64\s+(%rd\d+), (%rd\d+), (-?\d+);")
_PARTIAL_WAIT = re.compile(r"(wgmma\.wait_group\.sync\.aligned) \d+")

_ours: ContextVar[bool] = ContextVar("compiling an mlpfuse kernel", default=False)


def mended(ptx: str) -> str:
    descriptors = set(re.findall(r"%rd\d+", "".join(_PRODUCT.findall(ptx))))
    addresses = set(_WIDENED.findall(ptx))

    def in_halves(found: re.Match[str]) -> str:
        operation, result, address, constant = found.groups()
        if result not in descriptors or address not in addresses:
            return found[0]
        # An address has 14 bits and the constant's lower half 30, so nothing carries.
        high, low = divmod(int(constant) % 2**64, 2**32)
        instruction = "add.u32" if operation == "add" else "or.b32"
        return (
            f"{{ .reg .b32 low; cvt.u32.u64 low, {address}; {instruction} low, low, {low};"
            f" mov.b64 {result}, {{low, {high}}}; }}"
        )

    return _PARTIAL_WAIT.sub(r"\1 0", _SUM.sub(in_halves, ptx))


@functools.cache
def _install() -> None:
    if tuple(int(part) for part in compiler.get_ptxas(90).version.split(".")[:2]) >= FIXED_IN:
        return
    make_ptx = compiler.CUDABackend.make_ptx

    def make_mended_ptx(*args: Any, **kwargs: Any) -> str:
        ptx = make_ptx(*args, **kwargs)
        return mended(ptx) if _ours.get() else ptx

    compiler.CUDABackend.make_ptx = make_mended_ptx


@contextlib.contextmanager
def mending() -> Iterator[None]:
    """Mend what this thread compiles meanwhile. Other Triton kernels in the process are left as they are."""
    _install()
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)
