"""The backend of mlpfuse's own Triton kernels."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from mlpfuse.backends.device import Gpu, gpu_of
from mlpfuse.backends.protocol import Runner, contract_limit
from mlpfuse.backends.triton.chain import configs
from mlpfuse.backends.triton.configs import overflows
from mlpfuse.backends.triton.graph import configs as block_configs
from mlpfuse.ir.workload import PLAIN, Layout, Workload
from mlpfuse.schedule import tiling

OLDEST_TRITON = (3, 6)


@functools.cache
def _installed() -> tuple[str | None, str | None]:
    """Triton's version, and why it cannot be used."""
    try:
        version: str = importlib.import_module("triton").__version__
    except Exception as error:  # A broken install can raise anything.
        return None, f"Triton does not import ({error}); it comes with PyTorch's CUDA wheels for Linux"
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TRITON:
        return version, f"Triton {version} is too old; install 3.6 or later"
    return version, "the Triton kernels need an NVIDIA GPU" if torch.version.hip else None


def builds_of(workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> dict[str, Any]:
    """The kernels of a config, by role."""
    from mlpfuse.backends.triton.chain.builds import builds
    from mlpfuse.backends.triton.graph.builds import builds as block_builds
    from mlpfuse.backends.triton.layers.builds import builds as layer_builds

    if config in block_configs.CONFIGS:
        return block_builds(workload, block_configs.resolve(workload, gpu, config), layout).builds
    if config == configs.LAYERED:
        return layer_builds(workload, layout)
    return builds(workload, configs.resolve(workload, gpu, config), layout)


class TritonBackend:
    name = "triton"
    revision = 3
    runs_blocks = True
    runs_derivatives = False

    def missing(self) -> str | None:
        return _installed()[1]

    def version(self) -> str | None:
        return _installed()[0]

    def refusal(self, workload: Workload, gpu: Gpu) -> str | None:
        if gpu.capability < (8, 0):
            return "the Triton kernels need compute capability 8.0 or higher"
        if why := (configs if workload.is_chain else block_configs).refusal(workload):
            return why
        if overflows(workload, gpu) and not self.configs(workload, gpu):
            return "in strict fp32 its layers are too wide for this GPU; allow TF32, or use autocast"
        return None

    def configs(self, workload: Workload, gpu: Gpu) -> tuple[str, ...]:
        if not workload.is_chain:
            return block_configs.candidates(workload, gpu)
        return configs.candidates(workload, gpu)

    def padded_widths(self, workload: Workload) -> tuple[int, ...]:
        return tuple(
            tiling.padded(width) if width <= tiling.MAX_WHOLE_WIDTH else tiling.round_up(width, 64)
            for width in workload.chain.widths
        )

    def error_limit(self, workload: Workload, torch_error: float, *, gradient: bool) -> float:
        return contract_limit(torch_error)

    def precompile(self, workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> None:
        from mlpfuse.backends.triton.launch import precompile

        precompile(builds_of(workload, gpu, config, layout).values(), gpu)

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> Runner:
        from mlpfuse.backends.triton.chain.runner import ChainRunner
        from mlpfuse.backends.triton.graph.runner import GraphRunner
        from mlpfuse.backends.triton.layers.runner import LayersRunner

        if config in block_configs.CONFIGS:
            return GraphRunner(
                workload, device, block_configs.resolve(workload, gpu_of(device), config), layout
            )
        if config == configs.LAYERED:
            return LayersRunner(workload, device, layout)
        return ChainRunner(workload, device, configs.resolve(workload, gpu_of(device), config), layout)


BACKEND = TritonBackend()
