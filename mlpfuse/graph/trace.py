"""Runs a method on stand-ins, to learn its graph and the guards under which that graph is the method."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from mlpfuse.graph import bytecode, foresight, layers, natives, ops, private, stubs
from mlpfuse.graph.guards import Guards, SideEffect, Source, Untraceable
from mlpfuse.graph.reader import History, Reader, is_from_torch
from mlpfuse.graph.standins import Mirror, Namespace, is_constant, reflection
from mlpfuse.graph.symbols import Symbol

MAX_DEPTH = 48  # Nested calls. Each takes about ten of Python's own thousand frames.

# PyTorch's own layers of these families hold no surprise. They are called, unless a block could use them.
_NORMS = ("normalization", "batchnorm", "instancenorm")
_TAME = (*_NORMS, "conv", "pooling", "sparse", "padding", "upsampling", "pixelshuffle", "fold")
# The parts of PyTorch whose Python is plain enough to trace into.
_PLAIN_TORCH = ("torch.nn.modules.", "torch.nn.functional", "torch.nn.utils.param", "torch.utils._contextlib")
_APPLY = getattr(torch.autograd.Function.apply, "__func__", None)  # Newer versions have it in C.
_SLICEABLE = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)


@dataclass
class Trace:
    graph: Graph
    guards: Guards
    failure: str | None  # With one, the graph ends where tracing did.
    raised: bool  # The failure is an error, as for an argument of the wrong shape.
    detour: bool  # It goes round a fused path of PyTorch's own, as the original would not.


@contextlib.contextmanager
def trace(
    module: nn.Module,
    kind: type,
    name: str,
    values: Sequence[Any],
    *,
    skipped: Callable[[str], bool],
    history: History,
    force: bool,
    portable: bool,
) -> Iterator[Trace]:
    """``values`` has an entry for each parameter after ``self``: a tuple for ``*``, a dict for ``**``."""
    tracer = Tracer(history, skipped, force, portable)
    failure, raised = None, False
    try:
        tracer.run(module, kind, name, values)
    except (Untraceable, Exception) as error:
        failure, raised = _describe(error), isinstance(error, Exception)
    try:
        tracer.recorder.drop_unused_reads()
        yield Trace(tracer.recorder.graph, tracer.guards, failure, raised, tracer.detour)
    finally:
        tracer.release()


def _describe(error: BaseException) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    text = next((arg for arg in error.args if type(arg) is str), "")  # The others may be stand-ins.
    return f"cannot be traced ({type(error).__name__}: {text.partition(chr(10))[0][:80]})"


class Tracer(Reader):
    def __init__(self, history: History, skipped: Callable[[str], bool], force: bool, portable: bool) -> None:
        super().__init__(history)
        self._skipped, self._force, self._portable = skipped, force, portable
        self._builtins = natives.Builtins(self)
        self._builtin_table = self._builtins.table()
        self._running: list[Any] = []
        self.detour = False

    def run(self, module: nn.Module, kind: type, name: str, values: Sequence[Any]) -> None:
        guards, function = self.guards, getattr(kind, name)
        args = [self.wrap(module, guards.source("self"))]
        kwargs: dict[str, Any] = {}
        self.attribute(args[0], "training")
        for index, (parameter, value) in enumerate(zip(stubs.parameters(function), values, strict=True)):
            source = guards.source(f"a{index}")
            if parameter.kind is parameter.VAR_KEYWORD:
                guards.require("[*{0}] == {1}", source, list(value))
                kwargs |= {
                    key: self._input(item, guards.item(source, key), key) for key, item in value.items()
                }
            elif parameter.kind is parameter.VAR_POSITIONAL:
                guards.require("len({0}) == {1}", source, len(value))
                args += [self._input(item, guards.item(source, i), "") for i, item in enumerate(value)]
            elif parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = self._input(value, source, parameter.name)
            else:
                args.append(self._input(value, source, parameter.name))
        guards.require("{0} is {1}", guards.attribute(guards.constant(kind), name), function, portable=False)
        self.recorder.output(self._inline(function, guards.constant(function), args, kwargs))

    def _input(self, value: Any, source: Any, name: str) -> Any:
        if not isinstance(value, Tensor):
            standin = self.wrap(value, source, name, op="placeholder")
            if hasattr(type(value), "__torch_function__"):
                raise Untraceable(f"is given a {type(value).__name__} in place of a tensor")
            return standin
        self.guards.require("type({0}) is {1}", source, type(value), portable=False)
        self.guards.require("isinstance({0}, {1})", source, Tensor, eager=False)
        if torch.overrides.has_torch_function_unary(value) and _overrides_functions(type(value)):
            raise Untraceable(f"is given a {type(value).__name__}, a subclass of Tensor")
        return self.recorder.given("placeholder", source, value, name=name, tensor=True)

    def call(self, callee: Mirror, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        real, recorder = reflection(callee).real, self.recorder
        if isinstance(real, nn.Module):
            return self._call_module(callee, real, args, kwargs)
        if stubs.is_stub(real):
            return self._call_stub(callee, real, args, kwargs)
        if natives.among(real, natives.QUERIES):
            return self._query(real, args)
        if ops.is_torch_op(real):
            record = recorder.unseen if real.__name__ == "multi_head_attention_forward" else recorder.function
            return record(real, args, kwargs, pure=real.__name__ in foresight.METADATA)
        method = getattr(real, "__name__", "")
        if getattr(Tensor, method, NotImplemented) is real and type(args[0]) is Symbol:
            return getattr(args[0], method)(*args[1:], **kwargs)
        known = self._call_known(callee, real, args, kwargs)
        if known is not NotImplemented:
            return known
        if inspect.isfunction(real):
            home = real.__globals__.get("__name__", "")
            if (
                home.partition(".")[0] != "torch"
                or home.startswith(_PLAIN_TORCH)
                or _clones_region(real, args)
            ):
                return self._call_function(callee, real, args, kwargs)
        elif _is_callable_object(real):
            return self.bind(callee, type(real), "__call__")(*args, **kwargs)
        return self._opaque(callee, args, kwargs)

    def _call_known(self, callee: Mirror, real: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recorder = self.recorder
        if natives.among(real, _SLICEABLE) and type(args[1]) is slice:
            return _slice(*args)
        if real is nn.Module.__getattr__:
            _, module, source, path = reflection(args[0])
            if not any(args[1] in vars(module)[registry] for registry in private.REGISTRIES):
                self.guards.require("not hasattr({0}, {1})", source, args[1])
                raise AttributeError(args[1])
            return self.registered(module, source, path, args[1])
        if real is torch.is_tensor:
            return self._builtin_table["isinstance"](args[0], Tensor)
        if real is torch.overrides.has_torch_function:
            tensors = [recorder.foresee(tensor._node) for tensor in args[0]]
            found = real([tensor.value for tensor in tensors])
            listed = ", ".join(f"{{{index + 2}}}" for index in range(len(tensors)))
            self.guards.require(f"{{0}}([{listed}]) is {{1}}", real, found, *(t.source for t in tensors))
            return found
        if _is_activation_class(real) and all(map(is_constant, (*args, *kwargs.values()))):
            module = real(*args, **kwargs)
            return self.wrap(module, self.guards.constant(module))
        if real is torch.Size:
            return recorder.function(real, args, pure=True)
        if isinstance(real, type) and issubclass(real, natives.REGIONS) and is_from_torch(real):
            recorder.regions += 1  # Already now, since set_grad_enabled acts as it is made.
            return recorder.function(ops.invoke, (callee, *args), kwargs, region=True)
        if natives.runs_on_standins(real):
            return real(*args, **kwargs)
        if natives.runs_on_numbers(real) and not kwargs:
            return real(*recorder.settle(tuple(args)))
        return NotImplemented

    def _query(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        in_encoder = self._running[-1] is nn.TransformerEncoderLayer.forward
        if self._force and in_encoder and function is torch.backends.mha.get_fastpath_enabled:
            self.detour = self.detour or self.recorder.callee is None
            return False  # The caller wants the chain fused whatever it costs, and that path goes round it.
        if self.recorder.regions:
            raise Untraceable(f"calls {function.__name__}() inside a with statement")
        args = self.recorder.settle(tuple(args))
        answer = function(*args)
        listed = ", ".join(f"{{{index + 2}}}" for index in range(len(args)))
        self.guards.require(f"{{0}}({listed}) == {{1}}", function, answer, *args)
        return answer

    def _call_stub(self, callee: Mirror, stub: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace into the original, noting that this call would find its own chains if left to itself."""
        recorder, outer = self.recorder, self.recorder.callee
        if outer is None and stubs.STATE in vars(reflection(args[0]).real):
            recorder.callee = object()
        try:
            kind, name = stubs.target(stub)
            return self.bind(args[0], kind, name)(*args[1:], **kwargs)
        finally:
            recorder.callee = outer

    def _call_function(self, callee: Mirror, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        owner = reflection(args[0]).real if args and type(args[0]) is Mirror else None
        source = reflection(callee).source
        if isinstance(owner, nn.Module) and (function.__name__ == "forward" or function.__name__[:2] == "__"):
            return self._inline(
                function, source, args, kwargs
            )  # If it fails, the call of the module is opaque.
        try:
            with self.recorder.attempt():
                try:
                    return self._inline(function, source, args, kwargs)
                except AttributeError as error:  # It may be the answer to hasattr, so its guards must stay.
                    absent = error.args
        except (Untraceable, Exception) as error:
            if isinstance(error, SideEffect) or bytecode.facts(function.__code__).assigns_attributes:
                raise
            return self._opaque(callee, args, kwargs, why=f"{function.__name__} {_describe(error)}")
        raise AttributeError(*absent)

    def _inline(self, function: Any, source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        code, guards = function.__code__, self.guards
        refusal = bytecode.facts(code).refusal
        if refusal:
            raise refusal[0](refusal[1])
        if len(self._running) >= MAX_DEPTH:
            raise Untraceable(f"nests calls more than {MAX_DEPTH} deep")
        own = not is_from_torch(function)
        if own:  # Reloading a module in a notebook swaps the code in place.
            guards.require("{0}.__code__ is {1}", source, code, portable=False)
        cells = tuple(self._cell(function, source, index) for index in range(len(code.co_freevars)))
        variables = Namespace(self, function, self._builtin_table)
        copy = types.FunctionType(code, variables, function.__name__, None, cells)
        if function.__defaults__:
            copy.__defaults__ = self._defaults(function, source, "__defaults__", own)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self._defaults(function, source, "__kwdefaults__", own)
        given = dict(zip(code.co_varnames, args, strict=False), **kwargs)
        self.recorder.check_identity_tests(code, given, -1)
        self._running.append(function)
        calls = len(self.recorder.opaque_calls)
        try:
            result = copy(*args, **kwargs)
        finally:
            self._running.pop()
        # A closure is read on entry, so a hook that rebinds one of its variables would go unseen.
        if self.recorder.after_hook(calls) and not all(map(_holds_code, function.__closure__ or ())):
            raise Untraceable("reads an outer variable that a hook may have changed")
        return result

    def _defaults(self, function: Any, source: Source, name: str, guarded: bool) -> Any:
        values, place = getattr(function, name), self.guards.attribute(source, name)
        if guarded and not source.template:
            self.guards.require("{0} is {1}", place, values, portable=False)

        def default(key: Any) -> Any:
            if source.template:
                return self.wrap(values[key], self.guards.item(place, key))
            value = values[key]
            return value if is_constant(value) else self.wrap(value, self.guards.constant(value))

        if isinstance(values, dict):
            return {key: default(key) for key in values}
        return tuple(map(default, range(len(values))))

    def _cell(self, function: Any, source: Source, index: int) -> types.CellType:
        guards, cell, name = self.guards, function.__closure__[index], function.__code__.co_freevars[index]
        try:
            value = cell.cell_contents
        except ValueError:
            return types.CellType()
        self._check_unchanged(None, name, value)
        anew = guards.item(guards.attribute(source, "__closure__"), index)
        place = guards.attribute(anew if source.template else guards.constant(cell), "cell_contents")
        return types.CellType(self.wrap(value, place, name))

    def _opaque(self, callee: Mirror, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any) -> Symbol:
        handed = [reflection(v).real for v in (callee, *args, *kwargs.values()) if type(v) is Mirror]
        reached = [part for root in handed if isinstance(root, nn.Module) for part in root.modules()]
        hooked = any(private.GLOBAL_HOOKS) or any(map(_has_foreign_hooks, reached))
        target: Any = callee
        if reflection(callee).real is _APPLY:  # Dynamo knows it only as a method of the class.
            source = self.guards.attribute(reflection(args[0]).source, "apply")
            target, args = self.recorder.given("get_attr", source, _APPLY), args[1:]
        return self.recorder.opaque(target, args, kwargs, reach=set(map(id, reached)), hooked=hooked, **meta)

    def _call_module(self, callee: Mirror, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> Any:
        name, kind = reflection(callee).name, type(module)
        meta: dict[str, Any] = {"name": name, "module": kind.__name__, "widths": _widths(module)}
        why = self._call_obstacle(callee, module)
        family = kind.__module__.removeprefix("torch.nn.modules.")
        renorms = why is None and _has_hooks(module)
        if why is None and family in _TAME:
            with contextlib.suppress(Untraceable, Exception), self.recorder.attempt():
                return layers.trace_into(self, callee, args, kwargs, renorms=renorms)
            norm = family in _NORMS
            meta |= {"tensor": family != "pooling", "same_shape": norm, "norm": norm}
            return self.recorder.function(ops.invoke, (callee, *args), kwargs, **meta)
        if why is None and (family == "rnn" or kind is nn.MultiheadAttention):
            return self.recorder.unseen(ops.invoke, (callee, *args), kwargs, **meta)
        if why is None:
            try:
                with self.recorder.attempt():
                    return layers.forward(self, callee, args, kwargs, renorms=renorms)
            except (Untraceable, Exception) as error:
                why = _describe(error)
        return self._opaque(callee, args, kwargs, why=why, **meta)

    def _call_obstacle(self, callee: Mirror, module: nn.Module) -> str | None:
        """Why calling this module is not the same as calling its forward; None, with guards, if it is."""
        _, _, source, name = reflection(callee)
        guards, kind, state = self.guards, type(module), self.state(source)
        if self._skipped(name):
            return "matches a pattern in skip"
        guards.require("{0}.__call__ is {1}", kind, kind.__call__, portable=False)
        if not private.has_plain_call(kind):
            return "has its own __call__"
        tables = [guards.item(state, hooks) for hooks in private.HOOKS]
        for table, hooks in zip(tables, private.HOOKS, strict=True):
            table.portable = guards.attribute(source, hooks)
        renorms = not self._portable and layers.has_weight_norm_alone(module)
        checks: list[tuple[Sequence[Any], bool, str]] = [
            (private.GLOBAL_HOOKS, any(private.GLOBAL_HOOKS), "runs under a global module hook")
        ]
        if not renorms:  # The hook of a weight norm is traced, and has a guard of its own below.
            checks.append((tables, _has_hooks(module), "has a hook (pruning and spectral_norm add one too)"))
        for group, hooked, why in checks:
            guards.require(("" if hooked else "not ") + "({0} or {1} or {2} or {3})", *group)
            if hooked:
                guards.require("len({0}) + len({1}) == {2}", *tables[:2], len(_forward_hooks(module)))
                return why
        if self.recorder.after_hook():
            return "is called after a module with a hook, which could change it"
        if vars(module).get(private.COMPILED_CALL) is not None:
            return "is compiled on its own"
        if "forward" in vars(module):
            return "has had its forward replaced"
        guards.require("{1} not in {0}", state, "forward", portable=False)
        if renorms:
            layers.guard_weight_norm(guards, tables)
        return None


def _is_callable_object(thing: Any) -> bool:
    written_in_python = inspect.isfunction(inspect.getattr_static(type(thing), "__call__", None))
    return written_in_python and not isinstance(thing, type) and not is_from_torch(type(thing))


def _is_activation_class(thing: Any) -> bool:
    """One that has no state, as in ``nn.ReLU()(x)``."""
    stateful = (nn.PReLU, nn.MultiheadAttention)
    return isinstance(thing, type) and thing.__module__ == nn.ReLU.__module__ and thing not in stateful


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(hooks) for hooks in private.HOOKS)


def _forward_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in private.HOOKS[:2] for hook in vars(module)[hooks].values()]


def _has_foreign_hooks(module: nn.Module) -> bool:
    """PyTorch's own, as for pruning or FSDP, change only tensors, and those are read when they are used."""
    return not all(is_from_torch(getattr(hook, "func", hook)) for hook in _forward_hooks(module))


def _holds_code(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return callable(cell.cell_contents) or inspect.ismodule(cell.cell_contents)
    return False


def _overrides_functions(kind: type) -> bool:
    return kind is not Tensor and inspect.ismethod(kind.__torch_function__)  # type: ignore[attr-defined]


def _clones_region(function: Any, args: Sequence[Any]) -> bool:
    """``torch.no_grad()`` as a decorator makes a new instance for each call."""
    owner = reflection(args[0]).real if args and type(args[0]) is Mirror else None
    return function.__name__ == "clone" and isinstance(owner, natives.REGIONS)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Of a module that calls itself a linear layer."""
    n_in, n_out = (vars(module).get(name) for name in ("in_features", "out_features"))
    return (n_in, n_out) if type(n_in) is int and type(n_out) is int else None


class _Layers(list[Any]):
    """A slice of a Sequential or a ModuleList, for which PyTorch would build a new module."""

    def __call__(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


def _slice(container: Mirror, part: slice) -> _Layers:
    if stubs.original_class(type(reflection(container).real)) not in (nn.Sequential, nn.ModuleList):
        raise Untraceable("slices a subclass of Sequential or ModuleList")
    if any(private.GLOBAL_HOOKS):
        raise Untraceable("slices a container under a global module hook")
    return _Layers(list(container)[part])  # type: ignore[call-overload]
