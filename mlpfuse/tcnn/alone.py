"""An encoding without parameters as one generated kernel, and its gradient as another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mlpfuse import backends, private
from mlpfuse.backends.autograd import dense
from mlpfuse.backends.check import WrongNumbers
from mlpfuse.backends.device import gpu_of, on_device
from mlpfuse.backends.protocol import Program, contract_limit
from mlpfuse.ir.differentiate import decompose, vjp
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import ROWS, Op
from mlpfuse.ir.workload import DType
from mlpfuse.tcnn.kernels import Kernels, may_launch

_CHECKED_ROWS = 1001
_WIDE: tuple[DType, ...] = ("fp32",)


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and not backends.get("cuda").missing()


def runs_on(x: Tensor) -> bool:
    return may_launch(x) and 0 < x.numel() < 2**35 and serves(x.device)


def encode(op: Op, x: Tensor) -> Tensor | None:
    """None where there is no kernel. ``op`` takes op 0."""
    if not (program := _program_for(op, x, backward=False)):
        return None
    x = x.clone() if x.is_inference() and torch.is_grad_enabled() else x  # Autograd could not save it.
    return _apply((op, program), x)


def _in_torch(op: Op, x: Tensor, grad: Tensor | None = None) -> Tensor:
    """The encoding, or with ``grad`` the gradient of its coordinates."""
    create_graph = torch.is_grad_enabled() and x.requires_grad
    with torch.enable_grad():
        x = x.view_as(x) if create_graph else x.detach().requires_grad_(grad is not None)
        y = op.definition.reference(op, x)
    return y if grad is None else torch.autograd.grad(y, x, grad, create_graph=create_graph)[0]


def _checked(op: Op, n_in: int, backward: bool, device: torch.device) -> Program | None:
    backend, whole = backends.get("cuda"), Graph((Op("input", width=n_in), op), (1,))
    if op.definition.flaw(op, (ROWS, n_in)):
        return None
    graph = vjp(whole, [True]) if backward else decompose(whole)[0]
    if backend.program_refusal(graph, "fp32", gpu_of(device)):
        return None
    program = backend.program(graph, "fp32", _WIDE * graph.input_count, _WIDE, device)
    generator = torch.Generator(device).manual_seed(0)
    tensors = [
        torch.rand(_CHECKED_ROWS, width, generator=generator, dtype=torch.float32, device=device)
        for width in whole.sizes[: 1 + backward]
    ]
    exact = _in_torch(op, *(one.double() for one in tensors))
    ours, theirs = (float((one - exact).norm()) for one in (*program(tensors), _in_torch(op, *tensors)))
    if not ours <= (size := float(exact.norm()) or 1.0) * contract_limit(theirs / size):
        raise WrongNumbers("its results differ from those of the torch ops")
    return program


def _widths(op: Op, n_in: int, *_: object) -> tuple[int, int]:
    return n_in, op.definition.shape(op, (ROWS, n_in))[-1]


_kernels = Kernels(_checked, "cuda", "an encoding", _widths)


def _program_for(op: Op, x: Tensor, *, backward: bool) -> Program | None:
    return _kernels.get(op, x.shape[-1], backward, x.device)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Program], x: Tensor) -> Tensor:
        ctx.op, program = call
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        with on_device(x.device):
            return program([dense(x)])[0]

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        (x,), (grad,) = ctx.saved_tensors, grads
        if grad is None:
            return None, None
        x = x.float()  # A hook on saved tensors may have changed its dtype.
        launches = not torch.is_grad_enabled() and runs_on(grad)
        program = _program_for(ctx.op, x, backward=True) if launches else None
        return None, program([dense(x), dense(grad)])[0] if program else _in_torch(ctx.op, x, grad)


#: Without the wrapper in Python, whose work ``runs_on`` has done.
_apply = super(torch.autograd.Function, _Function).apply
