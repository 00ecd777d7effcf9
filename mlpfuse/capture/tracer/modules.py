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
from mlpfuse.capture.tracer.builder import History, VariableBuilder, describe
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, referent
from mlpfuse.match import ops
from mlpfuse.runtime.checkpoints import is_replaying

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
        target: Any = callee
        if referent(callee).real is _APPLY:  # Dynamo knows it only as a method of the class.
            _, kind, source, _ = referent(args[0])
            source = self.guards.attribute(source, "apply")
            target, args = self.recorder.given("get_attr", source, kind.apply), args[1:]
        return self.recorder.opaque(target, args, kwargs, **meta)

    def call_module(
        self, callee: ObjectProxy, module: nn.Module, args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        kind, meta = type(module), describe(module, referent(callee).name)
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
        guards, kind = self.guards, type(module)
        if self._skipped(name):
            return "matches a pattern in skip"
        guards.require(
            "{0}.__call__ is {1}", kind, kind.__call__, portable=False, loose=not private.has_plain_call(kind)
        )
        if not private.has_plain_call(kind):
            return "has its own __call__"
        tables = [guards.member(source, hooks) for hooks in private.HOOKS]
        renorms = not self._portable and layers.has_weight_norm_alone(module)
        checks: list[tuple[Sequence[Any], bool, str]] = [
            (private.GLOBAL_HOOKS, any(private.GLOBAL_HOOKS), "runs under a global module hook")
        ]
        if not renorms:  # The hook of a weight norm is traced, and has a guard of its own below.
            checks.append((tables, _has_hooks(module), "has a hook (pruning and spectral_norm add one too)"))
        for group, hooked, why in checks:
            test = ("" if hooked else "not ") + "({0} or {1} or {2} or {3})"
            if group is private.GLOBAL_HOOKS and not (hooked or self._portable):
                test, group = test + " or {4}()", (*group, is_replaying)  # As when FLOPs are counted.
            guards.require(test, *group, loose=hooked)
            if hooked:
                guards.require("len({0}) + len({1}) == {2}", *tables[:2], len(_forward_hooks(module)))
                return why
        if self.recorder.may_have_changed(module):
            return self.recorder.why_unsettled()
        if vars(module).get(private.COMPILED_CALL) is not None:
            return "is compiled on its own"
        if instance.overrides(module, "forward"):
            guards.require("{1} in {0}", self.state(source), "forward", portable=False)
            return "has had its forward replaced"
        self.guard_not_overridden(module, source, "forward")
        if renorms:
            layers.guard_weight_norm(guards, tables)
        return None


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(hooks) for hooks in private.HOOKS)


def _forward_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in private.HOOKS[:2] for hook in vars(module)[hooks].values()]
