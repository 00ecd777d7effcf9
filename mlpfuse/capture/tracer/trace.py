"""Runs a method on proxies, to learn its graph and the guards under which that graph is the method."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from mlpfuse.capture import bytecode, instance, private
from mlpfuse.capture.guards import Guards, SideEffect, Source, Untraceable, describe_failure
from mlpfuse.capture.tracer import metadata, natives, signatures
from mlpfuse.capture.tracer.builder import History
from mlpfuse.capture.tracer.modules import ModuleCaller
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import (
    Namespace,
    ObjectProxy,
    is_constant,
    is_from_torch,
    is_record,
    referent,
)
from mlpfuse.match import ops

MAX_DEPTH = 48  # Nested calls. Each takes about ten of Python's own thousand frames.

# The parts of PyTorch whose Python is plain enough to trace into.
_PLAIN_TORCH = ("torch.nn.modules.", "torch.nn.functional", "torch.nn.utils.param", "torch.utils._contextlib")
_SLICEABLE = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)


class Call(NamedTuple):
    module: nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Trace:
    graph: Graph
    guards: Guards
    failure: str | None  # With one, the graph ends where tracing did.
    raised: bool  # The failure is an error, as for an argument of the wrong shape.
    detour: bool  # It goes round a fused path of PyTorch's own, as the original would not.


@contextlib.contextmanager
def trace(
    call: Call, *, skipped: Callable[[str], bool], history: History, force: bool, portable: bool
) -> Iterator[Trace]:
    tracer = Tracer(history, skipped, force, portable)
    failure, raised = None, False
    try:
        tracer.run(call)
    except (Untraceable, Exception) as error:
        failure, raised = describe_failure(error), isinstance(error, Exception)
    try:
        tracer.recorder.drop_unused_reads()
        yield Trace(tracer.recorder.graph, tracer.guards, failure, raised, tracer.detour)
    finally:
        tracer.release()


class Tracer(ModuleCaller):
    def __init__(self, history: History, skipped: Callable[[str], bool], force: bool, portable: bool) -> None:
        super().__init__(history, skipped, portable)
        self._force = force
        self._builtins = natives.Builtins(self)
        self._builtin_table = self._builtins.table()
        self._running: list[Any] = []
        self.detour = False

    def run(self, call: Call) -> None:
        guards, function = self.guards, getattr(type(call.module), call.method)
        module = self.wrap(call.module, guards.source("self"))
        self.attribute(module, "training")
        given, named = guards.source("args"), guards.source("kwargs")
        guards.require("len({0}) == {1}", given, len(call.args))
        guards.require("[*{0}] == {1}" if call.kwargs else "not {0}", named, list(call.kwargs))
        names = dict(enumerate(function.__code__.co_varnames[1 : function.__code__.co_argcount]))
        if any(isinstance(value, dict) for value in (*call.args, *call.kwargs.values())):
            self.own_names = {id(param): name for name, param in nn.Module.named_parameters(call.module)}
        args = [
            self._input(value, guards.item(given, i), names.get(i, "")) for i, value in enumerate(call.args)
        ]
        kwargs = {key: self._input(value, guards.item(named, key), key) for key, value in call.kwargs.items()}
        self.recorder.output(self._inline(function, guards.constant(function), [module, *args], kwargs))

    def _input(self, value: object, source: Source, name: str) -> Any:
        if not isinstance(value, Tensor):
            proxy = self.wrap(value, source, name, op="placeholder")
            if hasattr(type(value), "__torch_function__"):
                raise Untraceable(f"is given a {type(value).__name__} in place of a tensor")
            return proxy
        self.guards.require("type({0}) is {1}", source, type(value), portable=False)
        self.guards.require("isinstance({0}, {1})", source, Tensor, eager=False)
        if torch.overrides.has_torch_function_unary(value) and _overrides_functions(type(value)):
            raise Untraceable(f"is given a {type(value).__name__}, a subclass of Tensor")
        return self.recorder.given("placeholder", source, value, name=name, tensor=True)

    def call(self, callee: ObjectProxy, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        real, recorder = referent(callee).real, self.recorder
        if isinstance(real, nn.Module):
            return self.call_module(callee, real, args, kwargs)
        if instance.dispatches(_owner(args), real):
            with recorder.inside_optimized_call():
                return self._call_function(callee, real, args, kwargs)
        if natives.among(real, natives.QUERIES):
            return self._query(real, args)
        if ops.is_torch_op(real):
            record = recorder.unseen if real.__name__ == "multi_head_attention_forward" else recorder.function
            return record(real, args, kwargs, pure=real.__name__ in metadata.METADATA)
        method = getattr(real, "__name__", "")
        if getattr(Tensor, method, NotImplemented) is real and type(args[0]) is NodeProxy:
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
        return self.opaque(callee, args, kwargs)

    def _call_known(
        self, callee: ObjectProxy, real: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        recorder = self.recorder
        if natives.among(real, _SLICEABLE) and type(args[1]) is slice:
            return _slice(*args)
        if real is nn.Module.__getattr__ and private.is_pytorchs(real):
            _, owner, source, path = referent(args[0])
            if not any(args[1] in vars(owner)[registry] for registry in private.REGISTRIES):
                self.guards.require("not hasattr({0}, {1})", source, args[1])
                raise AttributeError(args[1])
            return self.registered(owner, source, path, args[1])
        if real is nn.Module.__call__ and isinstance(module := _owner(args), nn.Module):
            return self.call_module(args[0], module, args[1:], kwargs, past_own_call=True)
        if is_record(real) and len(args) + len(kwargs) == len(real._fields):  # Defaults are not guarded.
            return real(*args, **kwargs)
        if real is inspect.signature and len(args) == 1 and not kwargs:
            return signatures.signature(args[0])
        if real is torch.is_tensor:
            return self._builtin_table["isinstance"](args[0], Tensor)
        if real is torch.overrides.has_torch_function:
            tensors = [recorder.propagate(tensor._node) for tensor in args[0]]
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
        if natives.runs_on_proxies(real) or natives.runs_on_text(real, (*args, *kwargs.values())):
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

    def _call_function(self, callee: ObjectProxy, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        owner, source = _owner(args), referent(callee).source
        if isinstance(owner, nn.Module) and (function.__name__ == "forward" or function.__name__[:2] == "__"):
            # If it fails, the call of the module is opaque.
            return self._inline(function, source, args, kwargs)
        try:
            with self.recorder.attempt():
                try:
                    return self._inline(function, source, args, kwargs)
                except AttributeError as error:  # It may be the answer to hasattr, so its guards must stay.
                    absent = error.args
        except (Untraceable, Exception) as error:
            if isinstance(error, SideEffect) or bytecode.facts(function.__code__).has_effects:
                raise
            return self.opaque(callee, args, kwargs, why=f"{function.__name__} {describe_failure(error)}")
        raise AttributeError(*absent)

    def _inline(self, function: Any, source: Source, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        code, guards = function.__code__, self.guards
        refusal = bytecode.facts(code).refusal
        if refusal:
            raise refusal[0](refusal[1], (code.co_filename, refusal[2]))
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
        calls, nodes = len(self.recorder.reach.calls), len(self.recorder.nodes)
        try:
            result = copy(*args, **kwargs)
        finally:
            self._running.pop()
        if bytecode.facts(code).rewords:
            self.recorder.leave_errors_to_original(nodes)
        # A closure is read on entry, so a call that rebinds one of its variables would go unseen.
        hooked, reached = self.recorder.reach.after_hook(calls), self.recorder.reach.reached
        if any(
            id(cell) in reached or (hooked and not _holds_code(cell)) for cell in function.__closure__ or ()
        ):
            raise Untraceable("reads an outer variable that a call may have changed")
        return result

    def _defaults(self, function: Any, source: Source, name: str, guarded: bool) -> Any:
        values, place = getattr(function, name), self.guards.attribute(source, name)
        if guarded and not source.template:
            self.guards.require("len({0}) == {1}", place, len(values), portable=False)

        def default(key: Any) -> Any:
            value = values[key]
            if guarded or source.template:
                return self.wrap(value, self.guards.item(place, key))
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
        self._check_unchanged(cell, name, value)
        anew = guards.item(guards.attribute(source, "__closure__"), index)
        place = guards.attribute(anew if source.template else guards.constant(cell), "cell_contents")
        if source.portable and not source.template:
            place.portable = guards.attribute(anew, "cell_contents")
        return types.CellType(self.wrap(value, place, name))


def _owner(args: Sequence[Any]) -> object:
    """The real ``self``, if the call is that of a method."""
    return referent(args[0]).real if args and type(args[0]) is ObjectProxy else None


def _is_callable_object(thing: Any) -> bool:
    written_in_python = inspect.isfunction(inspect.getattr_static(type(thing), "__call__", None))
    return written_in_python and not isinstance(thing, type) and not is_from_torch(type(thing))


def _is_activation_class(thing: Any) -> bool:
    """One that has no state, as in ``nn.ReLU()(x)``."""
    stateful = (nn.PReLU, nn.MultiheadAttention)
    return isinstance(thing, type) and thing.__module__ == nn.ReLU.__module__ and thing not in stateful


def _holds_code(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return callable(cell.cell_contents) or inspect.ismodule(cell.cell_contents)
    return False


def _overrides_functions(kind: type) -> bool:
    return kind is not Tensor and inspect.ismethod(kind.__torch_function__)  # type: ignore[attr-defined]


def _clones_region(function: Any, args: Sequence[Any]) -> bool:
    """``torch.no_grad()`` as a decorator makes a new instance for each call."""
    return function.__name__ == "clone" and isinstance(_owner(args), natives.REGIONS)


class _Layers(list[Any]):
    """A slice of a Sequential or a ModuleList, for which PyTorch would build a new module."""

    def __call__(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


def _slice(container: ObjectProxy, part: slice) -> _Layers:
    if type(referent(container).real) not in (nn.Sequential, nn.ModuleList):
        raise Untraceable("slices a subclass of Sequential or ModuleList")
    if any(private.GLOBAL_HOOKS):
        raise Untraceable("slices a container under a global module hook")
    return _Layers(list(container)[part])  # type: ignore[call-overload]
