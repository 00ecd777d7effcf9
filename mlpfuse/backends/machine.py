"""Tells a fault of the machine from a fault of a kernel, by the message that either leaves."""

from __future__ import annotations

from mlpfuse.warn import warn_once

_BUILD_TOOLS = "Triton needs a C compiler and Python.h: install gcc and python3-dev, or set CC"
_REMEDIES = {
    "libcuda.so": "Triton cannot find the driver: set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1",
    "C compiler": _BUILD_TOOLS,
    "CalledProcessError": _BUILD_TOOLS,
    "returned non-zero exit status": _BUILD_TOOLS,
    "[Errno 2]": _BUILD_TOOLS,
    "[Errno ": "kernels cannot be stored: set TRITON_CACHE_DIR to a folder with room that can be written",
}


def remedy(failure: str) -> str | None:
    """None where the machine is not to blame, so that the failure would come back after any mending."""
    return next((advice for sign, advice in _REMEDIES.items() if sign in failure), None)


def warn(backend: str, failure: str) -> None:
    """Also where another backend steps in, since the user can mend this."""
    if advice := remedy(failure):
        warn_once(advice, f"the {backend} backend cannot be used ({failure}); {advice}")
