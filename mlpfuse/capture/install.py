"""Gives a module a subclass whose methods are traced at their first call, and takes it away again."""

from __future__ import annotations

import abc
import copy
import copyreg
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from mlpfuse.capture import compiled, stubs
from mlpfuse.capture.state import State, is_skipped
from mlpfuse.capture.stubs import BASE, STATE
from mlpfuse.capture.tracer import bytecode
from mlpfuse.capture.variant import Policy
from mlpfuse.match.dense import is_matrix

_METHODS = "_mlpfuse_methods"
_classes: dict[tuple[Any, ...], type] = {}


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
        if wanted and _can_subclass(module) and (methods := _methods(module, counts)):
            _cover(module, methods, State(policy, names[id(module)], _retire))


def restore(model: nn.Module) -> None:
    for module in model.modules():
        _uncover(module)


def _cover(module: nn.Module, methods: tuple[str, ...], state: State) -> None:
    if not isinstance(module, _Covered):  # It may still be, under another tool's subclass.
        try:
            _set_class(module, methods)
        except Exception:  # The class refuses subclasses. Its parent may still trace through it.
            return
    vars(module)[STATE] = state


def _retire(module: nn.Module, method: str) -> None:
    if methods := vars(type(module)).get(_METHODS):
        _set_class(module, tuple(name for name in methods if name != method))


def _set_class(module: nn.Module, methods: tuple[str, ...]) -> None:
    base = stubs.original_class(type(module))
    key = (
        base,
        methods,
        *(getattr(base, name) for name in methods),
    )  # A method may since have been replaced.
    if key not in _classes:
        _classes[key] = _subclass(base, methods)
    object.__setattr__(module, "__class__", _classes[key])


def _uncover(module: nn.Module) -> None:
    # Where another tool has since put its own subclass on top, ours stays. It does nothing without a state.
    vars(module).pop(STATE, None)
    if BASE in vars(type(module)):
        object.__setattr__(module, "__class__", stubs.original_class(type(module)))


def _count_matrices(module: nn.Module, counts: dict[int, int]) -> int:
    if id(module) not in counts:
        counts[id(module)] = 0
        held = [*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()]
        children = (child for child in vars(module)["_modules"].values() if child is not None)
        counts[id(module)] = sum(map(_is_matrix, held)) + sum(_count_matrices(c, counts) for c in children)
    return counts[id(module)]


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or is_matrix(value.shape))


def _can_subclass(module: nn.Module) -> bool:
    kind = type(module)
    if _breaks_in_a_subclass(kind):
        return False
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule, nn.Linear)):
        return isinstance(module, nn.Linear) and any(module.children()) and not _is_parametrized(module)
    # These tools find their own class by position among the bases, or swap it again later.
    if _is_parametrized(module) or isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return False
    if kind is nn.MultiheadAttention or kind.__module__.startswith(
        ("torch._dynamo", "torch.nn.parallel", "torch.nn.utils")
    ):
        return False
    return not kind.__module__.startswith("torch.nn.modules.") or any(module.children())


def _breaks_in_a_subclass(kind: type) -> bool:
    methods = (member for name, member in vars(kind).items() if name != "__init__")
    return any(
        inspect.isfunction(each) and bytecode.finds_super_by_instance(each.__code__) for each in methods
    )


def _is_parametrized(module: nn.Module) -> bool:
    return nn.utils.parametrize.is_parametrized(module)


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
    members |= {name for name, value in module.named_parameters(recurse=False) if _is_matrix(value)}
    members |= {name for name, value in vars(module).items() if _lists_modules(value)}
    chosen = {name for name in used if name == "forward" or used[name] & members}
    chosen |= {name for name in used if used[name] & (chosen - {"forward"})}
    return tuple(sorted(chosen))


def _takes_tensors(name: str, function: Any) -> bool:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        return False
    return name == "forward" or bool(stubs.parameters(function))


def _lists_modules(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(item, nn.Module) for item in value[:8])


class _Covered:
    """Makes an optimized module copy as an optimized one, and save and script as a plain one."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A library that registers its subclasses should not hear of ours. One that wraps their methods must,
        # since its wrapper may act only where it is the outermost.
        methods = vars(cls).get(_METHODS)
        if methods is None or any(_is_wrapped_for_subclasses(vars(cls)[name]) for name in methods):
            super().__init_subclass__(**kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if BASE not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        build, args, *rest = _plain(self).__reduce_ex__(protocol)
        if build is copyreg.__newobj__ and len(args) == 1:  # type: ignore[attr-defined]
            # pickle would insist that this is the class of the object being saved.
            build, args = copyreg._reconstructor, (args[0], object, None)  # type: ignore[attr-defined]
        return (build, args, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        kind = type(self)
        if hasattr(super(), "__deepcopy__"):
            replica = super().__deepcopy__(memo)  # type: ignore[misc]
        elif kind.__reduce__ is not object.__reduce__:
            replica = copy.deepcopy(_plain(self), memo)
        else:
            replica = memo[id(self)] = object.__new__(kind)
            state = self.__getstate__() if BASE in vars(kind) else vars(self)
            replica.__setstate__(copy.deepcopy(state, memo))  # type: ignore[attr-defined]
        if STATE in vars(self) and type(replica) is kind:
            vars(replica)[STATE] = copy.copy(vars(self)[STATE])
        return replica

    def __prepare_scriptable__(self) -> Any:
        plain = _plain(self)
        vars(plain)["_modules"] = {name: _scriptable(child) for name, child in plain._modules.items()}
        return plain.__prepare_scriptable__() if hasattr(plain, "__prepare_scriptable__") else plain


def _is_wrapped_for_subclasses(function: Any) -> bool:
    def is_such_a_wrapper(layer: Any) -> bool:
        return inspect.isfunction(layer) and "__init_subclass__" in layer.__code__.co_qualname

    return is_such_a_wrapper(inspect.unwrap(function, stop=is_such_a_wrapper))


def _plain(module: Any) -> Any:
    """The module without our class, sharing all that it holds."""
    plain: Any = object.__new__(stubs.original_class(type(module)))
    vars(plain).update(vars(module))
    vars(plain).pop(STATE, None)
    return plain


def _scriptable(module: nn.Module | None) -> nn.Module | None:
    """TorchScript writes what it prepares into the parent, so each parent of one of ours must be a copy."""
    if module is None or not any(STATE in vars(part) for part in module.modules()):
        return module
    plain = _plain(module)
    vars(plain)["_modules"] = {name: _scriptable(child) for name, child in plain._modules.items()}
    return plain


def _subclass(base: type, methods: tuple[str, ...]) -> type:
    members: dict[str, Any] = {name: stubs.make_stub(base, name, compiled.call) for name in methods}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members |= {BASE: base, _METHODS: methods}
    # A library's own metaclass does not get to run.
    maker = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    return maker.__new__(type(base), base.__name__, (_Covered, base), members)
