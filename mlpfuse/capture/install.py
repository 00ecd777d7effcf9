"""Gives a module methods of its own that are traced at their first call, and takes them away again."""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from mlpfuse.capture import bytecode, instance, stubs
from mlpfuse.capture.instance import InstanceDict, Method, Owner
from mlpfuse.capture.state import State, is_skipped
from mlpfuse.capture.variant import Policy
from mlpfuse.match.dense import is_matrix

_STATE = "_mlpfuse"


def install(model: nn.Module, policy: Policy) -> None:
    """Cover every module that could hold a chain. Nothing is traced yet."""
    restore(model)
    names: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[id(module)].append(name)
    counts: dict[int, int] = {}
    for module in model.modules():
        if any(is_skipped(name, policy.options.skip) for name in names[id(module)]):
            continue
        # A Sequential may yet be appended to.
        wanted = _count_matrices(module, counts) >= (1 if module is model and any(module.children()) else 2)
        if wanted and _can_cover(module) and (methods := _methods(module, counts)):
            owner, state = Owner(module), State(policy, names[id(module)])
            _cover(module, owner, state, {name: stubs.make_method(owner, name, state) for name in methods})


def restore(model: nn.Module) -> None:
    for module in model.modules():
        if state := state_of(module):
            state.close()  # Someone may still hold one of its methods.
            object.__setattr__(module, "__dict__", vars(module).copy())


def state_of(module: nn.Module) -> State | None:
    attributes = instance.optimized(module)
    return None if attributes is None else attributes.hidden.get(_STATE)


def states(model: nn.Module) -> Iterator[tuple[str, State]]:
    return ((name, state) for name, module in model.named_modules() if (state := state_of(module)))


def _cover(module: nn.Module, owner: Owner, state: State, methods: dict[str, Method]) -> None:
    state.active = True
    deepcopy = functools.partial(_deepcopy, owner)
    InstanceDict(module, owner, {**methods, _STATE: state, "__deepcopy__": deepcopy})


def _deepcopy(owner: Owner, memo: dict[int, Any]) -> Any:
    """Copy the module as its class would have it, and optimize the copy with the traces made so far."""
    module, caller = owner.module(), sys._getframe(1)
    # A wrapper that forwards attributes, as torch.compile's does, finds this method too.
    wanted = caller.f_locals["x"] if caller.f_code is copy.deepcopy.__code__ else module
    if hasattr(type(module), "__deepcopy__"):
        replica = instance.bind(module, "__deepcopy__")(memo)
    else:
        reduce = copyreg.dispatch_table.get(type(wanted), lambda thing: thing.__reduce_ex__(4))
        recipe = reduce(wanted)
        replica = wanted if isinstance(recipe, str) else copy._reconstruct(wanted, memo, *recipe)  # type: ignore[attr-defined]
    attributes = instance.optimized(module)
    if attributes is not None and type(replica) is type(module) and type(vars(replica)) is dict:
        memo[id(module)] = replica
        methods = {name: method for name, method in attributes.hidden.items() if type(method) is Method}
        _cover(replica, *copy.deepcopy((owner, attributes.hidden[_STATE], methods), memo))
    return replica


def _count_matrices(module: nn.Module, counts: dict[int, int]) -> int:
    if id(module) not in counts:
        counts[id(module)] = 0
        held = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        children = (child for child in vars(module)["_modules"].values() if child is not None)
        own = sum(map(_is_weight, held))
        if isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):  # A wide kernel would pass for a stack.
            own *= module.kernel_size == (1,)
        counts[id(module)] = own + sum(_count_matrices(child, counts) for child in children)
    return counts[id(module)]


def _is_weight(value: object) -> bool:
    """Whether it could be a layer's, or a stack of such."""
    if not isinstance(value, Tensor):
        return False
    return nn.parameter.is_lazy(value) or is_matrix(value.shape) or (value.dim() == 3 and value.shape[1] > 1)


def _can_cover(module: nn.Module) -> bool:
    kind = nn.utils.parametrize.type_before_parametrizations(module)
    # A method that outlives its module runs on a new one, made from the ``__dict__`` alone.
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if slots or hasattr(kind, "__del__") or type(vars(module)) is not dict:
        return False
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule, nn.MultiheadAttention)):
        return False
    if kind.__module__.startswith(("torch._dynamo", "torch.nn.parallel")):
        return False
    layer = isinstance(module, nn.Linear) or kind.__module__.startswith("torch.nn.")
    children = {name for name, _ in module.named_children()} - {"parametrizations"}
    return not isinstance(module, nn.utils.parametrize.ParametrizationList) and (bool(children) or not layer)


def _methods(module: nn.Module, counts: dict[int, int]) -> tuple[str, ...]:
    """``forward``, and each method that names a member with weights or calls a method that does."""
    kind = type(module)
    used: dict[str, frozenset[str]] = {}
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and inspect.getattr_static(kind, name) is member:
                own = not name.startswith("__") and name.isidentifier() and not hasattr(nn.Module, name)
                if (own or (name == "forward" and base is not nn.Module)) and _takes_tensors(name, member):
                    used[name] = bytecode.names_used(
                        getattr(inspect.unwrap(member), "__code__", member.__code__)
                    )
    members = {name for name, child in vars(module)["_modules"].items() if counts.get(id(child))}
    members |= {name for name, value in module.named_parameters(recurse=False) if _is_weight(value)}
    members |= {name for name, value in vars(module).items() if _lists_modules(value)}
    chosen = {name for name in used if name == "forward" or used[name] & members}
    chosen |= {name for name in used if used[name] & (chosen - {"forward"})}
    return tuple(sorted(chosen - vars(module).keys()))


def _takes_tensors(name: str, function: FunctionType) -> bool:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        return False
    code = function.__code__
    variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return name == "forward" or code.co_argcount + code.co_kwonlyargcount > 1 or bool(variadic)


def _lists_modules(value: object) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(item, nn.Module) for item in value[:8])
