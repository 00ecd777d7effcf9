"""Runs the CUDA kernels on the CPU: their own source, over a stand-in for the hardware's instructions."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from array import array
from pathlib import Path

import pytest
import torch

from mlpfuse.autotune import planner
from mlpfuse.backends.cuda import backend

HARDWARE = Path(__file__).with_name("emulated_hardware.cuh")
ENTRY = "\nvoid call_kernel() { kernel(*(const Arguments*)arguments); }\n"
COMPILE = ["g++", "-std=c++17", "-O0", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-D__constant__="]
COMPILE += ["-D__grid_constant__=", "-fno-exceptions"]
#: The C++ library's headers, and linking it, would take longer than most kernels.
ONLY_C_LIBRARY = ["-nostdinc++", "-fno-threadsafe-statics", "-nodefaultlibs", "-lm", "-lc", "-lgcc"]


@functools.cache
def _library(build):
    if not shutil.which(COMPILE[0]):
        pytest.skip("needs g++")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = build.headers | {"hardware.cuh": HARDWARE.read_text(), "kernel.cpp": build.text + ENTRY}
        for file, text in texts.items():
            (folder / file).write_text(text)
        command = [*COMPILE, "kernel.cpp", "-o", "kernel.so", *ONLY_C_LIBRARY]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        library = ctypes.CDLL(str(folder / "kernel.so"))
    library.launch.restype = ctypes.c_char_p
    return library


class Emulated:
    def __init__(self, build):
        self._library, self._shared_bytes = _library(build), build.shared_bytes

    def launch(self, blocks, *fields, members=1, then=()):
        for member in reversed(range(members)):
            fault = self._library.launch(blocks, member, self._shared_bytes, array("q", fields).tobytes())
            assert not fault, fault.decode()
        for kernel in then:
            kernel.launch(blocks, *fields, members=members)


def emulated(builds):
    return {role: Emulated(build) for role, build in builds.items()}


@pytest.fixture(scope="module")
def cuda_kernels():
    """Makes the CUDA backend usable without a GPU, behind ``optimize`` too."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr(backend, "loader", lambda device: emulated)
            patch.setattr(backend.CudaBackend, "missing", lambda _: None)
        planner._planner.cache_clear()
        yield
    planner._planner.cache_clear()
