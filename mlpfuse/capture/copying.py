"""A copy of a model and its arguments that can be run without leaving a mark on the original."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from types import CellType, FunctionType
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


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """A lambda that a module holds must reach the copy's layers, not the original's."""
    before = function.__closure__ or ()
    copies = ([memo[id(one)] for one in gc.get_referents(cell) if id(one) in memo] for cell in before)
    cells = tuple(CellType(*new) if new else cell for cell, new in zip(before, copies, strict=True))
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is FunctionType and value.__closure__:
        return _rebound(value, memo)
    size = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > size:  # Forget the half-made copies.
            memo.popitem()
        return copy.copy(value) if type(value) in (list, dict, set) else value
