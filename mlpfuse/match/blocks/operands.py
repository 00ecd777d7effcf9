"""Operands that a block needs and the model never makes. Only a dispatcher's call evaluates their nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from mlpfuse import private
from mlpfuse.runtime.route import is_capturing

#: Never dropped, since a CUDA graph may read them.
_UPLOADED: dict[tuple[Any, ...], Tensor] = {}
_MOST_UPLOADED = 256


def inlined(before: Node, target: Callable[..., Any], *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["inlined"] = True
    if all("example_value" in arg.meta for arg in node.all_input_nodes):  # The graph is Dynamo's.
        node.meta["example_value"] = target(*map_arg(args, lambda arg: arg.meta["example_value"]))
    return node


def as_floats(x: Tensor) -> Tensor:
    """PyTorch would convert whole numbers as it multiplies."""
    return x if x.is_floating_point() or x.is_complex() else x.float()


def beside(vector: Tensor, x: Tensor) -> Tensor:
    """On the device of ``x``, which scalars on the CPU may multiply. Else the dispatcher declines it."""
    vector = as_floats(vector)
    if x.is_cpu or not vector.is_cpu or vector.requires_grad or torch.compiler.is_compiling():
        return vector
    if type(vector) is not Tensor or vector.dim() != 1 or private.interception():
        return vector
    # A copy at each call would wait for the stream.
    key = (x.device, vector.dtype, *vector.tolist())
    if key not in _UPLOADED and len(_UPLOADED) < _MOST_UPLOADED and not is_capturing(x.device):
        with torch.inference_mode(False):
            _UPLOADED.setdefault(key, vector.to(x.device))
    return _UPLOADED.get(key, vector)


def stacked(reads: Sequence[Sequence[Tensor]]) -> Tensor:
    """A vector of scalars, each of which was read several times. Empty, and so declined, if they differ."""
    scalars = [same[0] for same in reads]
    kind = 0, scalars[0].device, scalars[0].dtype  # A product with a number is rounded in each one's dtype.
    kinds = [(one.dim(), one.device, one.dtype) == kind for one in scalars]
    if not all(kinds) or any(one is not same[0] for same in reads for one in same):
        return torch.empty(0)
    return torch.stack(scalars)


def flattened(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Empty, and so declined, if it would now broadcast otherwise."""
    return tensor.flatten() if tensor.shape == shape else torch.empty(0)


def like_result(weight: Tensor, width: int, autocasts: bool) -> Tensor:
    """No rows, of the dtype that a layer's result likely has. A dispatcher declines a table of another."""
    kind = weight.device.type
    narrowed = autocasts and kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if narrowed else weight.dtype
    return torch.empty(0, width, dtype=dtype, device=weight.device)
