"""The contestants of ``mlpfuse bench``, each with its own copy of the model."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import mlpfuse
from mlpfuse import backends
from mlpfuse.backends.tcnn.packing import HIDDEN, WIDTHS
from mlpfuse.ir.workload import Workload

Result = TypeVar("Result")

CHAIN_PEERS = ("eager", "compile", "tcnn", "max-autotune")
STEP_PEERS = ("eager", "compile", "reduce-overhead", "make_fx", "compile+mlpfuse")
OWN = ("mlpfuse", "compile+mlpfuse")
WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


class OwnOptions(TypedDict, total=False):
    """Keywords of ``optimize``."""

    force: bool
    backends: tuple[str, ...] | None


@dataclass(frozen=True)
class Setup:
    device: torch.device
    peers: tuple[str, ...]
    options: OwnOptions
    seconds: float  # For timing each job.


@dataclass
class Contestant:
    name: str
    module: nn.Module
    call: Callable[..., Any]
    same_model: bool = True  # tinycudann has weights of its own, no biases, and takes fp32.
    backward: Callable[[], Tensor] | None = None  # It gives the loss, and leaves the gradients.

    def marked(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """CUDA graphs must be told that the last step's outputs may be overwritten."""

        def marked_step() -> Result:
            torch.compiler.cudagraph_mark_step_begin()
            return step()

        return marked_step if self.name in WITH_CUDA_GRAPHS else step


def contestant(name: str, model: nn.Module, options: OwnOptions) -> Contestant:
    model = copy.deepcopy(model)
    if name in OWN:
        mlpfuse.optimize(model, **options)
    if name in ("eager", "mlpfuse", "make_fx"):  # The last is rewritten along with its loss.
        return Contestant(name, model, model)

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo caches by code object. Sharing one, contestants would share its guards and its recompile limit.
    call.__code__ = call.__code__.replace(co_name=f"call_{id(model)}")
    mode = None if name.startswith("compile") else name
    return Contestant(name, model, torch.compile(call, mode=mode, dynamic=False))


def rewritten(model: nn.Module, loss: Callable[[Callable[..., Any]], Tensor]) -> Callable[[], Tensor]:
    """The loss and its backward as one graph for Inductor, which is how a double backward can be compiled."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}

    def whole(*tensors: Tensor) -> tuple[Tensor, Sequence[Tensor | None]]:
        value = loss(
            lambda *args: torch.func.functional_call(model, dict(zip(params, tensors, strict=True)), args)
        )
        return value.detach(), torch.autograd.grad(value, tensors, allow_unused=True)

    graph = make_fx(whole)(*(param.detach().requires_grad_() for param in params.values()))
    compiled = torch.compile(graph, mode=None, dynamic=False)

    @torch.no_grad()
    def backward() -> Tensor:
        value, grads = compiled(*params.values())
        for param, grad in zip(params.values(), grads, strict=True):
            param.grad = (
                grad if grad is None else grad.contiguous()
            )  # Fused Adam wants the parameter's strides.
        return value

    return backward


def tinycudann_variants(workload: Workload, activation: str) -> list[str]:
    hidden = set(workload.chain.widths[1:-1])
    expressible = len(hidden) == 1 and min(hidden) % 16 == 0 and activation in HIDDEN
    if not expressible or workload.precision != "fp16" or backends.get("tcnn").missing():
        return []
    # JIT's gradients are wrong for other activations.
    jit = min(hidden) in WIDTHS and (not workload.training or "relu" in activation)
    return ["tcnn", "tcnn-jit"] if jit else ["tcnn"]


def tinycudann(name: str, widths: tuple[int, ...], activation: str) -> Contestant:
    config = {
        "otype": "FullyFusedMLP" if widths[1] in WIDTHS else "CutlassMLP",
        "activation": HIDDEN[activation][0],
        "output_activation": "None",
        "n_neurons": widths[1],
        "n_hidden_layers": len(widths) - 2,
    }
    network = importlib.import_module("tinycudann").Network(widths[0], widths[-1], config)
    if name == "tcnn-jit":
        network.jit_fusion = True
    return Contestant(name, network, network, same_model=False)
