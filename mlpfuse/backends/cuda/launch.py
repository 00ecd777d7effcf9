"""Loading a kernel on one GPU, and launching it on PyTorch's current stream."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from mlpfuse.backends.cuda.nvrtc import binary, precompile
from mlpfuse.backends.cuda.source import Build

#: The public call makes a Stream object, which takes longer than the launch.
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_launch = driver.cuLaunchKernel


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise RuntimeError(f"mlpfuse: the CUDA driver answered {outcome[0].name}")
    return outcome[-1]


class Kernel:
    """Its one argument is a struct of 64-bit numbers and addresses."""

    def __init__(self, build: Build, device: torch.device) -> None:
        self._threads, self._shared = build.threads, build.shared_bytes
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # Gives this thread its context.
            self._device = torch.cuda.current_device()
            self._context = _checked(driver.cuCtxGetCurrent())
            self._module = _checked(driver.cuModuleLoadData(binary(build)))
            self._function = _checked(driver.cuModuleGetFunction(self._module, build.symbol.encode()))
            most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, most_shared, self._shared))

    def launch(self, blocks: int, *fields: int, members: int = 1, then: Sequence[Kernel] = ()) -> None:
        """The kernels of ``then`` follow it, with the same grid and argument."""
        # The driver takes a list of pointers to arguments. Here that list is the word before the struct.
        words = array("q", (0, *fields))
        start = words.buffer_info()[0]
        words[0] = start + 8
        stream = _current_stream(self._device)
        call = (self._function, blocks, members, 1, self._threads, 1, 1, self._shared, stream, start, 0)
        outcome = _launch(*call)
        if outcome[0]:
            # A thread that has made no CUDA call yet, such as autograd's, has no context.
            if not int(_checked(driver.cuCtxGetCurrent())):
                _checked(driver.cuCtxSetCurrent(self._context))
                outcome = _launch(*call)
            _checked(outcome)
        for one in then:
            _checked(_launch(one._function, blocks, members, 1, one._threads, 1, 1, one._shared, *call[-3:]))


def load(builds: Mapping[str, Build], device: torch.device) -> dict[str, Kernel]:
    precompile(builds.values())
    return {role: Kernel(build, device) for role, build in builds.items()}
