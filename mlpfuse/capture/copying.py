"""A copy of a model and its arguments that can be run without leaving a mark on the original."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils import _pytree as pytree

Inputs = TypeVar("Inputs")


def copy_call(
    model: nn.Module, inputs: Inputs, copy_tensor: Callable[[Tensor], Tensor]
) -> tuple[nn.Module, Inputs]:
    """Unlike ``deepcopy`` it cannot fail: an attribute that refuses to be copied is shared."""
    memo: dict[int, Any] = {}
    modules = list(model.modules())
    held = [value for module in modules for value in vars(module).values()]
    for value in pytree.tree_leaves([held, inputs]):
        if isinstance(value, Tensor) and id(value) not in memo and not nn.parameter.is_lazy(value):
            memo[id(value)] = copy_tensor(value)
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
    for module in modules:
        state = {key: _copy(value, memo) for key, value in vars(module).items()}
        state.pop("_compiled_call_impl", None)  # It is bound to the original.
        vars(memo[id(module)]).update(state)
    return memo[id(model)], pytree.tree_map(lambda value: _copy(value, memo), inputs)


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    size = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > size:  # Forget the half-made copies.
            memo.popitem()
        return copy.copy(value) if type(value) in (list, dict, set) else value
