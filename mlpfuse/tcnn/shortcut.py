"""A call like an earlier one goes straight to its runner, as one autograd node on the vector of matrices.

Views, autocast and loss scale as ops of their own take the host longer than the kernels take the GPU.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.autograd import Fused, all_dense, thawed
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.runtime.dispatcher import Dispatcher
from mlpfuse.runtime.route import Routes
from mlpfuse.tcnn.loss_scale import LossScale
from mlpfuse.tcnn.matrices import Matrices


def kind_of(x: Tensor, vector: Tensor, dtype: torch.dtype) -> Hashable:
    """All that a call's routes depend on. None where it needs the dispatcher's closer look."""
    if torch.compiler.is_compiling() or private.interception() or private.hooks_on_saved_tensors():
        return None
    if not (private.has_storage(x) and private.has_storage(vector) and all_dense((x, vector))):
        return None
    if x.is_cuda and x.get_device() != private.current_device():
        return None
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    rounds = dtype is torch.float32 and tf32_enabled()
    return x.get_device(), x.dtype, x.requires_grad, vector.requires_grad, dtype, modes, rounds


class Shortcut:
    def __init__(self, dispatcher: Dispatcher, matrices: Matrices) -> None:
        self._dispatcher, self.matrices = dispatcher, matrices
        self.routes: dict[Hashable, Routes | str] = {}  # By ``kind_of``.
        self._views: Sequence[Tensor] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dispatcher, self.matrices)

    def __call__(self, kind: Hashable, x: Tensor, vector: Tensor, scale: LossScale) -> Tensor | None:
        routes = self.routes.get(kind)
        route = routes.settled(x.numel() // x.shape[-1]) if isinstance(routes, Routes) else None
        if not (route and isinstance(fused := route.run, Fused) and fused.reads == (0,)):
            return None
        self._dispatcher.last = route.decision
        self._dispatcher.calls[route.backend] += 1
        if not fused.workload.training:
            return fused.forward((x, *self.weights(vector)))[0][0]
        return _apply((self, fused, scale), *fused.for_saving(x, vector))

    def weights(self, vector: Tensor) -> Sequence[Tensor]:
        """Views are kept while they are of this memory, so they never hold stale values."""
        if not ((found := self._views) and found[0].data_ptr() == vector.data_ptr()):
            found = self.matrices.weights(vector.detach())
            self._views = found if self.matrices.are_views else ()
        return found


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Shortcut, Fused, LossScale], x: Tensor, vector: Tensor) -> Tensor:
        shortcut, fused, _ = call
        (y,), saved = fused.forward((x, *shortcut.weights(vector)))
        ctx.state = *call, vector
        # The last two only so that a change in place raises as it does on the long way.
        ctx.save_for_backward(x, *saved, *[y] * fused.keeps_output, *[vector] * (len(fused.kept) > 1))
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *saved), (shortcut, fused, scale, vector), (grad,) = ctx.saved_tensors, ctx.state, grads
        if grad is None:
            return None, None, None
        saved, factor = saved[: len(fused.runner.saves)], scale.in_backward()
        grads = (grad if factor == 1 else grad * factor,)
        if not torch.is_grad_enabled() and fused.can_launch(grads):
            x_grad, *found = fused.backward(grads, (x,), saved)
        else:
            with thawed([vector] * ctx.needs_input_grad[2]), torch.enable_grad():
                weights = shortcut.matrices.weights(vector)
            x_grad, *found = fused.through_torch(grads, (x, *weights), saved)
        if found[0] is None:
            return None, x_grad, None
        whole = shortcut.matrices.vjp(cast(list[Tensor], found))
        return None, x_grad, whole if factor == 1 else whole.div_(factor)


#: Without the wrapper in Python, whose work ``kind_of`` has done.
_apply = super(torch.autograd.Function, _Function).apply
