"""The backend of mlpfuse's own CUDA kernels for Hopper, which are compiled at run time."""

from __future__ import annotations

import functools
import importlib

import torch

from mlpfuse.backends.cuda import configs
from mlpfuse.backends.cuda.packed import edges_of
from mlpfuse.backends.cuda.runner import CudaRunner
from mlpfuse.backends.device import Gpu, gpu_of
from mlpfuse.backends.protocol import contract_limit
from mlpfuse.ir.workload import PLAIN, Layout, Workload

OLDEST_NVRTC = (12, 6)


@functools.cache
def _installed() -> tuple[str | None, str | None]:
    """NVRTC's version, and why it cannot be used."""
    try:
        version = importlib.import_module("mlpfuse.backends.cuda.nvrtc").version()
    except Exception as error:  # A broken install can raise anything.
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        return None, f"NVRTC does not load ({cause}); it comes with PyTorch's CUDA wheels for Linux"
    text = ".".join(map(str, version))
    if version < OLDEST_NVRTC:
        return text, f"NVRTC {text} is too old; install a PyTorch built for CUDA 12.6 or later"
    return text, None


def plan_for(workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> configs.Plan:
    """With fewer gradients to find, a chain may fit in a better way than its config's name says."""
    if config not in BACKEND.configs(workload, gpu):
        raise ValueError(
            BACKEND.refusal(workload, gpu) or f"the CUDA backend has no config {config!r} for this chain"
        )
    plan = configs.plan(workload, gpu, layout)
    if isinstance(plan, str):
        raise ValueError(plan)
    return plan


class CudaBackend:
    name = "cuda"
    revision = 1
    runs_blocks = False

    def missing(self) -> str | None:
        if not torch.version.cuda:
            return "the CUDA kernels need a CUDA build of PyTorch"
        return _installed()[1]

    def version(self) -> str | None:
        return _installed()[0]

    def refusal(self, workload: Workload, gpu: Gpu) -> str | None:
        plan = configs.plan(workload, gpu, PLAIN)
        return plan if isinstance(plan, str) else None

    def configs(self, workload: Workload, gpu: Gpu) -> tuple[str, ...]:
        plan = configs.plan(workload, gpu, PLAIN)
        return () if isinstance(plan, str) else (plan.name,)

    def padded_widths(self, workload: Workload) -> tuple[int, ...]:
        return tuple(edge.padded for edge in edges_of(workload))

    def error_limit(self, workload: Workload, torch_error: float, *, gradient: bool) -> float:
        return contract_limit(torch_error)

    def precompile(self, workload: Workload, gpu: Gpu, config: str) -> None:
        from mlpfuse.backends.cuda.nvrtc import binary

        for build in plan_for(workload, gpu, config).builds(PLAIN)[0].values():
            binary(build)

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> CudaRunner:
        if device.type != "cuda":
            raise ValueError("the CUDA kernels need a CUDA device")
        from mlpfuse.backends.cuda.launch import Kernel

        plan = plan_for(workload, gpu_of(device), config, layout)
        return CudaRunner(plan, device, layout, lambda build: Kernel(build, device))


BACKEND = CudaBackend()
