"""Notices where an op no longer runs PyTorch's own code, as after ``mock.patch("torch.relu")``."""

from __future__ import annotations

import operator
from types import FunctionType

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from mlpfuse.capture import private
from mlpfuse.match import ops


def lookups(node: Node) -> list[tuple[object, str]]:
    """The attributes that the op looks up as it runs, each with its owner. A kernel would go round them."""
    target, name = node.target, getattr(node.target, "__name__", "")
    found: list[tuple[object, str]] = []
    if node.op == "call_method":
        found = [(Tensor, str(target))]
    elif target in (ops.frozen_norm, ops.training_norm):
        found = [(functional, "batch_norm"), (torch, "batch_norm")]
    elif getattr(operator, name, None) is target:
        found = [(Tensor, f"__{side}{name.rstrip('_')}__") for side in ("", "r")]
    elif type(target) is FunctionType and ops.is_torch_op(target):
        used = target.__code__.co_names
        owner = next((one for word, one in private.OP_NAMESPACES.items() if word in used), Tensor)
        found = [(owner, each) for each in (name, name + "_") if each in used]
    return [(owner, each) for owner, each in found if hasattr(owner, each)]


def hide_if_patched(node: Node) -> None:
    """Make a patched op foreign code to the matcher."""
    for owner, name in lookups(node):
        if not _is_original(owner, name):
            node.meta.update(op="", why=f"{getattr(owner, '__name__', '')}.{name} is patched")


def _is_original(owner: object, name: str) -> bool:
    member = getattr(owner, name)
    if owner is not Tensor:
        return ops.is_torch_op(member) and member.__name__ == name
    if type(member) is FunctionType:
        return member.__globals__.get("__name__") == "torch._tensor"
    return member is getattr(Tensor.__base__, name, None) or (name[:2], member) == ("__", _alias(name))


def _alias(name: str) -> object:
    """Some operators, such as ``__neg__``, are set to the method of that name."""
    return getattr(Tensor.__base__, {"__pos__": "positive"}.get(name, name.strip("_")), None)
