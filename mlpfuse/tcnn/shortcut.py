"""A call like an earlier one goes straight to its runner, as one autograd node on the vector of matrices.

Views, autocast and loss scale as ops of their own take the host longer than the kernels take the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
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


def mode_of(vector: Tensor, dtype: torch.dtype) -> Hashable:
    """All that a call's routes depend on beside its input. None where the dispatcher must look closer."""
    if torch.compiler.is_compiling() or private.interception() or private.hooks_on_saved_tensors():
        return None
    if not (private.has_storage(vector) and all_dense((vector,))):
        return None
    if vector.is_cuda and vector.get_device() != private.current_device():
        return None
    switches = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    rounds = dtype is torch.float32 and tf32_enabled()
    return vector.get_device(), vector.requires_grad, dtype, switches, rounds


def kind_of(x: Tensor, mode: Hashable) -> Hashable:
    """The same with the input, which is on the vector's device."""
    return (mode, x.dtype, x.requires_grad) if mode and private.has_storage(x) else None


class Shortcut:
    def __init__(self, dispatcher: Dispatcher | None, matrices: Matrices) -> None:
        self.dispatcher, self.matrices = dispatcher, matrices
        self._routes: dict[Hashable, Routes | str] = {}  # By ``kind_of``.
        self._views: Sequence[Tensor] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dispatcher, self.matrices)

    def __call__(
        self,
        kind: Hashable,
        inputs: Sequence[Tensor],
        vector: Tensor,
        dtype: torch.dtype,
        scale: LossScale,
        in_torch: Callable[..., Tensor] | None = None,
    ) -> Tensor | None:
        """With a kind the inputs are dense. A declined call gives None, unless ``in_torch`` can take it."""
        if kind and (y := self._straight(kind, inputs, vector, scale)) is not None:
            return y if y.dtype is dtype else y.to(dtype)
        x, dispatcher, half = inputs[0], self.dispatcher, dtype.itemsize == 2
        # Under autocast the kernels round the operands themselves, and leave weight gradients in fp32.
        where = "cpu" if x.is_meta else x.device.type
        with torch.autocast(where, dtype if half else None, enabled=half, cache_enabled=False):
            # After a loss with frozen parameters, say. Such calls never settle, and need no weights.
            if kind and dispatcher and not in_torch and dispatcher.declines_unseen(x):
                return None
            tensors = (*inputs, *self.matrices.weights(scale.at_input(vector)))
            outputs = None if dispatcher is None else dispatcher(*tensors)
            if kind and dispatcher and (outputs or not in_torch):
                self._routes[kind] = dispatcher.routes_of(tensors)
            if outputs is None and in_torch is not None:  # Dynamo 2.11 cannot test a method's truth.
                outputs = [in_torch(*tensors)]
        return None if outputs is None else scale.at_output(outputs[0].to(dtype))

    def declines(self, kind: Hashable, x: Tensor) -> bool:
        """Whether the dispatcher is known to."""
        routes = self._routes.get(kind)
        route = routes.settled(x.numel() // x.shape[-1]) if isinstance(routes, Routes) else None
        if route and not route.run and self.dispatcher:
            self.dispatcher.last = route.decision
            return True
        return isinstance(routes, str)

    def _straight(
        self, kind: Hashable, inputs: Sequence[Tensor], vector: Tensor, scale: LossScale
    ) -> Tensor | None:
        routes, x = self._routes.get(kind), inputs[0]
        route = routes.settled(x.numel() // x.shape[-1]) if isinstance(routes, Routes) else None
        if not (route and self.dispatcher and isinstance(fused := route.run, Fused)):
            return None
        if fused.workload.training and fused.reads != tuple(range(len(inputs))):
            return None
        self.dispatcher.last = route.decision
        self.dispatcher.calls[route.backend] += 1
        if not fused.workload.training:
            return fused.forward((*inputs, *self.weights(vector)))[0][0]
        return _apply((self, fused, scale), *fused.for_saving(*inputs, vector))

    def weights(self, vector: Tensor) -> Sequence[Tensor]:
        """Views are kept while they are of this memory, so they never hold stale values."""
        if not ((found := self._views) and found[0].data_ptr() == vector.data_ptr()):
            found = self.matrices.weights(vector.detach())
            self._views = found if self.matrices.are_views else ()
        return found


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Shortcut, Fused, LossScale], *tensors: Tensor) -> Tensor:
        (shortcut, fused, _), (*inputs, vector) = call, tensors
        (y,), saved = fused.forward((*inputs, *shortcut.weights(vector)))
        ctx.state = *call, vector
        # Only so that a change in place raises as it does on the long way.
        checked = *[y] * fused.keeps_output, *[vector] * (len(fused.kept) > len(inputs))
        ctx.save_for_backward(*inputs, *saved, *checked)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        held, (shortcut, fused, scale, vector), (grad,) = ctx.saved_tensors, ctx.state, grads
        count = len(fused.reads)
        if grad is None:
            return (None,) * (count + 2)
        inputs, saved, factor = held[:count], [*held[count:][: len(fused.runner.saves)]], scale.in_backward()
        grads = (grad if factor == 1 else grad * factor,)
        if not torch.is_grad_enabled() and fused.can_launch(grads):
            found = fused.backward(grads, inputs, saved)
        else:
            with thawed([vector] * ctx.needs_input_grad[-1]), torch.enable_grad():
                weights = shortcut.matrices.weights(vector)
            found = fused.through_torch(grads, (*inputs, *weights), saved)
        if found[count] is None:
            return None, *found[:count], None
        whole = shortcut.matrices.vjp(cast(list[Tensor], found[count:]))
        return None, *found[:count], whole if factor == 1 else whole.div_(factor)


#: Without the wrapper in Python, whose work ``mode_of`` and ``kind_of`` have done.
_apply = super(torch.autograd.Function, _Function).apply
