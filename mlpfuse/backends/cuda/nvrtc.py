"""Compiling a kernel with NVRTC, which comes with PyTorch's CUDA builds. Needs no GPU."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

from mlpfuse.backends import compilers
from mlpfuse.backends.cuda.source import Build

OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--device-as-default-execution-space")


class CompileError(RuntimeError):
    """NVRTC failed. The message ends with its first complaint."""


def _checked(outcome: tuple[Any, ...]) -> tuple[Any, ...]:
    if outcome[0]:
        raise CompileError(outcome[0].name)
    return outcome[1:]


@functools.cache
def version() -> tuple[int, ...]:
    return _checked(nvrtc.nvrtcVersion())


def _fetched(size_of: Any, fetch: Any, program: Any) -> bytes:
    data = bytearray(*_checked(size_of(program)))
    _checked(fetch(program, data))
    return bytes(data)


def compile_anew(build: Build, *options: bytes) -> tuple[bytes, str]:
    """The binary, and the compiler's log."""
    names, texts = ([text.encode() for text in part] for part in zip(*build.headers.items(), strict=True))
    source, name = build.text.encode(), f"{build.name}.cu".encode()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source, name, len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS + options), [*OPTIONS, *options])
        log = _fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode().strip("\0\n")
        if status:
            cause = next((line for line in log.splitlines() if "error" in line), status.name)
            raise CompileError(f"{log}\n{cause}")
        return _fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def binary(build: Build) -> bytes:
    """Kept in Triton's disk cache, so that one folder and one config serve both kinds of kernel."""
    identity = repr((version(), OPTIONS, build.text, build.headers))
    cache, name = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest()), f"{build.symbol}.cubin"
    if path := cache.get_file(name):
        return Path(path).read_bytes()
    made = compile_anew(build)[0]
    cache.put(made, name)
    return made


def precompile(builds: Iterable[Build]) -> None:
    compilers.fill_cache({build: functools.partial(binary, build) for build in builds})
