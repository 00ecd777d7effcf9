"""The benchmark's whole training steps: loss, backward and fused Adam."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlpfuse.cli.bench.peers import Contestant, Setup, contestant, rewritten
from mlpfuse.cli.bench.workloads import Model, Workload
from mlpfuse.cli.factory import one_line
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import Precision

Step = Callable[[], list[Tensor]]

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def workloads_of(module: str) -> dict[str, Workload]:
    sys.path.append(os.getcwd())  # A console script leaves it out.
    try:
        found = dict(pkgutil.resolve_name(f"{module}:WORKLOADS"))
        if not found or any(one.precision not in PRECISIONS for one in found.values()):
            raise ValueError(f"it needs steps, each with a precision from {', '.join(PRECISIONS)}")
    except Exception as error:
        raise ValueError(f"cannot read WORKLOADS from {module!r}: {one_line(error)}") from error
    return found


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[object]:
    lower = precision in ("fp16", "bf16")
    return torch.autocast(device.type, DTYPES[precision]) if lower else contextlib.nullcontext()


@dataclass(frozen=True)
class StepJob:
    case: str
    precision: Precision
    module: str
    shrink: int = 1
    rewritten: bool = False  # Whether make_fx takes part.

    eager_bytes = 4 << 30  # About what the standard steps need on average, with their CUDA graphs.

    def contestants(self, setup: Setup) -> list[str]:
        return ["mlpfuse", *(name for name in setup.peers if name != "make_fx" or self.rewritten)]

    def trial(self, device: torch.device) -> StepTrial:
        return StepTrial(self, device)


class StepTrial:
    least_calls, training = 4, True

    def __init__(self, job: StepJob, device: torch.device) -> None:
        with device:
            self.model, self.loss = workloads_of(job.module)[job.case].build(job.shrink)
        self.cast = autocast(device, job.precision)

    def step(self, one: Contestant) -> Step:
        optimizer = torch.optim.Adam(one.module.parameters(), fused=True)

        def loss_of(call: Model) -> Tensor:
            with self.cast:
                return self.loss(call)

        def train() -> list[Tensor]:
            optimizer.zero_grad()
            if one.name == "make_fx":
                one.backward = one.backward or rewritten(one.module, loss_of)
                loss = one.backward()
            else:
                (loss := loss_of(one.call)).backward()
            optimizer.step()
            return [loss.detach()]

        return one.marked(train)

    def results(self, one: Contestant) -> list[Tensor]:
        """The loss from the first weights, and all gradients as one, since some alone are only rounding."""
        one.module.load_state_dict(self.model.state_dict())
        torch.manual_seed(0)
        (loss,) = self.step(one)()
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in one.module.parameters()]
        return [loss.double(), torch.cat([grad.flatten() for grad in grads]).double()]

    def reference(self) -> list[Tensor]:
        return self.results(contestant("eager", self.model, {}))
