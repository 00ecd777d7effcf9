"""The backend of mlpfuse's own CUDA kernels for Hopper, which are compiled at run time."""

from __future__ import annotations

import functools
import importlib
from typing import Literal

import torch

from mlpfuse.backends.cuda.chain import configs as chains
from mlpfuse.backends.cuda.chain.packed import edges_of
from mlpfuse.backends.cuda.chain.runner import ChainRunner
from mlpfuse.backends.cuda.graph import phased, plans, projected, projection
from mlpfuse.backends.cuda.graph.runner import GraphRunner, Program
from mlpfuse.backends.cuda.source import Load
from mlpfuse.backends.device import Gpu, gpu_of
from mlpfuse.backends.protocol import Runner, contract_limit
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import PLAIN, DType, Layout, Precision, Workload
from mlpfuse.schedule.tiling import round_up

#: The config of the generated kernels. The chain kernels' name says how a chain fits them.
GRAPH = "graph"
#: The same, where layers that take gathered rows are applied to the nodes instead.
PROJECTED = "projected"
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


def _chain_plan(workload: Workload, gpu: Gpu) -> chains.Plan | None:
    plan = chains.plan(workload, gpu, PLAIN) if workload.is_chain else ""
    return None if isinstance(plan, str) else plan


def plan_for(
    workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN
) -> chains.Plan | plans.Plan | phased.PhasedPlan | projected.ProjectedPlan:
    """With fewer gradients to find, a chain may fit in a better way than its config's name says."""
    if config == GRAPH and workload.graph.mixes_rows and not plans.refusal(workload, gpu):
        return phased.plan_of(workload, gpu, layout)
    if config == PROJECTED and projection.tables_of(workload, layout):
        return projected.plan_of(workload, gpu, layout)
    if config in (GRAPH, PROJECTED):
        return plans.made(plans.of_workload(workload, gpu, layout))
    if config not in BACKEND.configs(workload, gpu):
        raise ValueError(
            BACKEND.refusal(workload, gpu) or f"the CUDA backend has no config {config!r} for this chain"
        )
    return plans.made(chains.plan(workload, gpu, layout))


def loader(device: torch.device) -> Load:
    if device.type != "cuda":
        raise ValueError("the CUDA kernels need a CUDA device")
    from mlpfuse.backends.cuda.launch import load

    return functools.partial(load, device=device)


class CudaBackend:
    name = "cuda"
    revision = 3
    runs_blocks = runs_derivatives = True

    def missing(self) -> str | None:
        if not torch.version.cuda:
            return "the CUDA kernels need a CUDA build of PyTorch"
        return _installed()[1]

    def version(self) -> str | None:
        return _installed()[0]

    def refusal(self, workload: Workload, gpu: Gpu) -> str | None:
        return None if _chain_plan(workload, gpu) else plans.refusal(workload, gpu)

    def configs(self, workload: Workload, gpu: Gpu) -> tuple[str, ...]:
        if plan := _chain_plan(workload, gpu):
            return (plan.name,)
        if plans.refusal(workload, gpu):
            return ()
        return (GRAPH, PROJECTED) if projected.may_gain(workload, gpu) else (GRAPH,)

    def padded_widths(self, workload: Workload) -> tuple[int, ...]:
        if workload.precision in ("fp32", "tf32"):
            return tuple(round_up(width, 16) for width in workload.chain.widths)
        return tuple(edge.padded for edge in edges_of(workload))

    def error_limit(self, workload: Workload, torch_error: float, *, gradient: bool) -> float:
        return contract_limit(torch_error)

    def precompile(self, workload: Workload, gpu: Gpu, config: str, layout: Layout = PLAIN) -> None:
        from mlpfuse.backends.cuda.nvrtc import precompile

        plan = plan_for(workload, gpu, config, layout)
        precompile((plan.builds(layout)[0] if isinstance(plan, chains.Plan) else plan.builds()).values())

    def prepare(
        self, workload: Workload, device: torch.device, config: str, layout: Layout = PLAIN
    ) -> Runner:
        load, plan = loader(device), plan_for(workload, gpu_of(device), config, layout)
        if isinstance(plan, plans.Plan):
            return GraphRunner(plan, workload, device, layout, load)
        if isinstance(plan, phased.PhasedPlan):
            return phased.PhasedRunner(plan, workload, device, layout, load)
        if isinstance(plan, projected.ProjectedPlan):
            return projected.ProjectedRunner(plan, workload, device, layout, load)
        return ChainRunner(plan, device, layout, load)

    def program_refusal(self, graph: Graph, precision: Precision, gpu: Gpu) -> str | None:
        dtypes = ("fp32",) * graph.input_count, ("fp32",) * len(graph.outputs)
        plan = plans.of_primitives(graph, precision, *dtypes, gpu)
        return plan if isinstance(plan, str) else None

    def program(
        self,
        graph: Graph,
        precision: Precision,
        input_dtypes: tuple[DType | Literal["u8"], ...],
        output_dtypes: tuple[DType, ...],
        device: torch.device,
    ) -> Program:
        plan = plans.of_primitives(graph, precision, input_dtypes, output_dtypes, gpu_of(device))
        return Program(plans.made(plan), device, loader(device))


BACKEND = CudaBackend()
