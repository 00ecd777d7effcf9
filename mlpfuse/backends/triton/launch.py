"""Compiling a kernel ahead of its first call, and launching it with little host time."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource

from mlpfuse.backends import compilers
from mlpfuse.backends.device import Gpu, gpu_of, interpreting
from mlpfuse.backends.triton import ptxas
from mlpfuse.backends.triton.forms import with_forms
from mlpfuse.schedule.program import Reduction

#: What a multiprocessor of compute capability 10 has.
TENSOR_MEMORY_COLUMNS = 512
#: A launch reserves the stack for every thread that the GPU can hold: for this one, 0.9 GB on an A100.
MAX_STACK_BYTES = 4096


class DoesNotFit(RuntimeError):
    """A kernel needs more of the GPU than it has."""


class _Constant:
    """A description whose every field reads as a ``tl.constexpr``, which Triton's front end insists on."""

    def __init__(self, described: Any) -> None:
        self._described = described
        # Triton names each specialised function by its constants, so a short name keeps compiling quick.
        self._name = hashlib.sha256(repr((described, ptxas.REVISION)).encode()).hexdigest()[:20]

    @staticmethod
    def _field(value: Any) -> Any:
        return tl.constexpr(_Constant(value) if isinstance(value, tuple) or is_dataclass(value) else value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._field(getattr(self._described, name))

    def __getitem__(self, index: int) -> Any:
        return self._field(self._described[index])

    def __len__(self) -> int:
        return len(self._described)

    def __repr__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)


def steady_key(function: Any, seen: set[int]) -> str:
    """Has Triton hash a kernel's callees before it.

    Otherwise the key that Triton 3.6 gives depends on what the process compiled earlier, and its
    disk cache misses.
    """
    seen.add(id(function))
    for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if isinstance(callee, triton.JITFunction) and id(callee) not in seen:
            steady_key(callee, seen)
    return function.cache_key


@dataclass(frozen=True)
class Pointer:
    dtype: str
    aligned: bool = True  # To 16 bytes.


@dataclass(frozen=True)
class Build:
    """A kernel, the types of its arguments, and the constant that is its last argument."""

    function: Any
    arguments: tuple[Pointer | tuple[Pointer, ...] | str, ...]
    constant: Any
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # The most that a thread may use.

    def compile(self, gpu: Gpu) -> Any:
        """The binary, with as many of the stages as fit the GPU's shared memory. Needs no GPU."""
        steady_key(self.function, set())
        *names, constant_name = self.function.arg_names
        signature: dict[str, Any] = {}
        aligned: list[tuple[int, ...]] = []
        for at, (name, kind) in enumerate(zip(names, self.arguments, strict=True)):
            if isinstance(kind, tuple):
                signature[name] = tuple(f"*{pointer.dtype}" for pointer in kind)
                aligned += [(at, index) for index, pointer in enumerate(kind) if pointer.aligned]
            elif isinstance(kind, Pointer):
                signature[name] = f"*{kind.dtype}"
                aligned += [(at,)] * kind.aligned
            else:
                signature[name] = kind
        source = ASTSource(
            self.function,
            {**signature, constant_name: "constexpr"},
            {constant_name: _Constant(with_forms(self.constant))},
            {path: [["tt.divisibility", 16]] for path in aligned},
        )
        target = GPUTarget("cuda", gpu.capability[0] * 10 + gpu.capability[1], 32)
        for stages in range(self.stages, 0, -1):
            # The kernels' accuracy was established with fused multiply-adds, whatever Triton's default is.
            options = {
                "num_warps": self.warps,
                "num_stages": stages,
                "maxnreg": self.registers,
                "enable_fp_fusion": True,
            }
            with ptxas.mending():
                binary = triton.compile(source, target, options)
            if (columns := getattr(binary.metadata, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
                raise DoesNotFit(f"the kernel needs {columns} columns of tensor memory, which is too many")
            if binary.metadata.shared <= gpu.shared_memory:
                return binary
            if binary.metadata.shared > stages * gpu.shared_memory:
                break
        raise DoesNotFit(
            f"the kernel needs {binary.metadata.shared} bytes of shared memory, "
            f"and {gpu.name} has {gpu.shared_memory}"
        )


class Compiled:
    """A kernel loaded on one GPU. Triton's own call spends about 15 microseconds inspecting arguments."""

    #: Kernels take tensors as plain addresses.
    address = staticmethod(torch.Tensor.data_ptr)

    def __init__(self, build: Build, gpu: Gpu, device: torch.device) -> None:
        with torch.cuda.device(device):
            self._binary = binary = build.compile(gpu)
            self._run = binary.run  # Loads the binary.
            self._device = torch.cuda.current_device()
        # On Hopper the shipped tables judge such kernels.
        if gpu.capability != (9, 0) and (stack := 4 * binary.n_spills) > MAX_STACK_BYTES:
            raise DoesNotFit(f"the kernel spills {stack} bytes for each thread")
        self._handles = (binary.function, binary.packed_metadata, None, None, None)
        self._stream = triton.runtime.driver.active.get_current_stream
        threads = 32 * build.warps
        by_registers = 65536 // (threads * (-(-binary.n_regs // 8) * 8))
        by_memory = (gpu.shared_memory + 1024) // (binary.metadata.shared + 1024)
        #: How many programs the GPU runs at once.
        self.capacity: int = gpu.sm_count * max(1, min(by_registers, by_memory, 1536 // threads))

    def launch(self, across: int, down: int, *arguments: Any) -> None:
        self._run(across, down, 1, self._stream(self._device), *self._handles, *arguments, None)


class Interpreted:
    """A kernel run by Triton's interpreter."""

    capacity = 2
    _one_at_a_time = threading.Lock()  # The interpreter keeps its state in globals.

    def __init__(self, build: Build) -> None:
        self._function, self._constant = build.function, with_forms(build.constant)

    @staticmethod
    def address(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    def launch(self, across: int, down: int, *arguments: Any) -> None:
        with self._one_at_a_time, numpy.errstate(all="ignore"):
            self._function[across, down](*arguments, self._constant)


def load_kernels(found: dict[str, Build], device: torch.device) -> dict[str, Compiled | Interpreted]:
    if interpreting():
        return {role: Interpreted(build) for role, build in found.items()}
    precompile(found.values(), gpu_of(device))
    return {role: Compiled(build, gpu_of(device), device) for role, build in found.items()}


def add_up(
    kernel: Compiled | Interpreted, reduction: Reduction, sums: torch.Tensor, grads: Iterable[torch.Tensor]
) -> None:
    """Launches ``reduce_kernel`` on rows of partial sums."""
    at = kernel.address
    kernel.launch(reduction.pitch // reduction.block, 1, at(sums), tuple(map(at, grads)), sums.shape[0])


def precompile(builds: Iterable[Build], gpu: Gpu) -> None:
    """Leave the kernels in Triton's on-disk cache, and the host code that launches them too."""
    if not triton.knobs.runtime.interpret:
        # To hash a function would fix its key too early for ``steady_key``.
        named = {(id(one.function), replace(one, function=None), gpu): one for one in builds}
        compilers.fill_cache({key: partial(_precompile, one, gpu) for key, one in named.items()})


def _precompile(build: Build, gpu: Gpu) -> None:
    binary = build.compile(gpu)
    if torch.cuda.device_count():
        # Triton 3.6 runs a C compiler for each new list of argument types, which takes most of a second.
        CudaLauncher(binary.src, binary.metadata)
