"""The contestants of ``mlpfuse bench``, each as a function from an input to an output."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import mlpfuse
from mlpfuse import backends
from mlpfuse.backends.tcnn.packing import HIDDEN, WIDTHS
from mlpfuse.cli.bench.cases import Job

PEERS = ("eager", "compile", "tcnn")


@dataclass
class Contestant:
    module: nn.Module
    call: Callable[[Tensor], Tensor]
    same_model: bool = True  # tinycudann has weights of its own, no biases, and takes fp32.


def contestant_names(job: Job, peers: tuple[str, ...], device: torch.device) -> list[str]:
    names = ["mlpfuse", *(peer for peer in peers if peer != "tcnn")]
    hidden = set(job.widths[1:-1])
    expressible = len(hidden) == 1 and job.widths[1] % 16 == 0 and job.activation in HIDDEN
    usable = "tcnn" in peers and device.type == "cuda" and job.workload.precision == "fp16"
    if usable and expressible and not backends.get("tcnn").missing():
        names.append("tcnn")
        # JIT's gradients are wrong for other activations.
        if job.widths[1] in WIDTHS and (not job.workload.training or "relu" in job.activation):
            names.append("tcnn-jit")
    return names


def contestant(name: str, job: Job, model: nn.Module, options: dict[str, Any]) -> Contestant:
    if name.startswith("tcnn"):
        network = _tinycudann(job, jit=name == "tcnn-jit")
        return Contestant(network, network, same_model=False)
    model = copy.deepcopy(model)
    if name == "mlpfuse":
        mlpfuse.optimize(model, **options)
    return Contestant(model, _compiled(model) if name == "compile" else model)


def _compiled(model: nn.Module) -> Callable[[Tensor], Tensor]:
    def call(x: Tensor) -> Tensor:
        return model(x)

    # Dynamo caches by code object. A shared one would make each case check the guards of all the others.
    call.__code__ = call.__code__.replace(co_name=f"call_{id(model)}")
    return torch.compile(call, fullgraph=True, dynamic=False)


def _tinycudann(job: Job, *, jit: bool) -> nn.Module:
    config = {
        "otype": "FullyFusedMLP" if job.widths[1] in WIDTHS else "CutlassMLP",
        "activation": HIDDEN[job.activation][0],
        "output_activation": "None",
        "n_neurons": job.widths[1],
        "n_hidden_layers": len(job.widths) - 2,
    }
    network = importlib.import_module("tinycudann").Network(job.widths[0], job.widths[-1], config)
    if jit:
        network.jit_fusion = True
    return network
