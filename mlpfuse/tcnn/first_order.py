"""Makes a second derivative of a compiled module raise.

A compiled backward cannot be differentiated, but PyTorch notices only if a tensor that it saved needs
gradients. After a cast or a gather none does, and an eikonal loss would count for nothing. This op saves two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mlpfuse import private


def guarded(y: Tensor, x: Tensor, params: Tensor) -> Tensor:
    compiling = torch.compiler.is_compiling() and not private.is_exporting()
    return _copy(y, x, params) if compiling and y.requires_grad else y


@torch.library.custom_op("mlpfuse::first_order", mutates_args=())
def _copy(y: Tensor, x: Tensor, params: Tensor) -> Tensor:
    return y.clone(memory_format=torch.contiguous_format)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    if torch.is_grad_enabled():
        raise RuntimeError("torch.compile does not support double backward; call this module uncompiled")
    return _copy(grad, *ctx.saved_tensors), None, None


_copy.register_fake(lambda y, x, params: y.new_empty(y.shape))
_copy.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:])
)
