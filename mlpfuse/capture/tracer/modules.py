"""How a trace calls a module: through its forward where that is the same, else as the original does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mlpfuse.capture import instance, private
from mlpfuse.capture.guards import Untraceable, describe_failure
from mlpfuse.capture.tracer import layers
from mlpfuse.capture.tracer.builder import History, VariableBuilder, is_from_torch
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, referent
from mlpfuse.match import ops

# PyTorch's own layers of these families hold no surprise. They are called, unless a block could use them.
_NORMS = ("normalization", "batchnorm", "instancenorm")
_TAME = (*_NORMS, "conv", "pooling", "sparse", "padding", "upsampling", "pixelshuffle", "fold")
_APPLY = getattr(torch.autograd.Function.apply, "__func__", None)  # Newer versions have it in C.


class ModuleCaller(VariableBuilder):
    def __init__(self, history: History, skipped: Callable[[str], bool], portable: bool) -> None:
        super().__init__(history)
        self._skipped, self._portable = skipped, portable

    def opaque(
        self, callee: ObjectProxy, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any
    ) -> NodeProxy:
        handed = [referent(v).real for v in (callee, *args, *kwargs.values()) if type(v) is ObjectProxy]
        reached = [part for root in handed if isinstance(root, nn.Module) for part in root.modules()]
        hooked = any(private.GLOBAL_HOOKS) or any(map(_has_foreign_hooks, reached))
        target: Any = callee
        if referent(callee).real is _APPLY:  # Dynamo knows it only as a method of the class.
            source = self.guards.attribute(referent(args[0]).source, "apply")
            target, args = self.recorder.given("get_attr", source, _APPLY), args[1:]
        return self.recorder.opaque(target, args, kwargs, reach=set(map(id, reached)), hooked=hooked, **meta)

    def call_module(
        self, callee: ObjectProxy, module: nn.Module, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        name, kind = referent(callee).name, type(module)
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
                why = describe_failure(error)
        return self.opaque(callee, args, kwargs, why=why, **meta)

    def _call_obstacle(self, callee: ObjectProxy, module: nn.Module) -> str | None:
        """Why calling this module is not the same as calling its forward; None, with guards, if it is."""
        _, _, source, name = referent(callee)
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
        if instance.overrides(module, "forward"):
            return "has had its forward replaced"
        self.guard_not_overridden(module, source, "forward")
        if renorms:
            layers.guard_weight_norm(guards, tables)
        return None


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(hooks) for hooks in private.HOOKS)


def _forward_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in private.HOOKS[:2] for hook in vars(module)[hooks].values()]


def _has_foreign_hooks(module: nn.Module) -> bool:
    """PyTorch's own, as for pruning or FSDP, change only tensors, and those are read when they are used."""
    return not all(is_from_torch(getattr(hook, "func", hook)) for hook in _forward_hooks(module))


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Of a module that calls itself a linear layer."""
    n_in, n_out = (vars(module).get(name) for name in ("in_features", "out_features"))
    return (n_in, n_out) if type(n_in) is int and type(n_out) is int else None
