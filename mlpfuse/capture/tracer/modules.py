"""How a trace calls a module: through its forward where that is the same, else as the original does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from mlpfuse.capture import instance, private
from mlpfuse.capture.guards import Untraceable, describe_failure
from mlpfuse.capture.tracer.attributes import AttributeBuilder
from mlpfuse.capture.tracer.builder import History, describe
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, referent
from mlpfuse.match import ops
from mlpfuse.runtime.checkpoints import is_replaying

# PyTorch's own layers of these families hold no surprise. They are called, unless a block could use them.
_NORMS = ("normalization", "batchnorm", "instancenorm")
_TAME = (*_NORMS, "conv", "pooling", "sparse", "padding", "upsampling", "pixelshuffle", "fold")
_IN_BLOCKS = (nn.LayerNorm, nn.RMSNorm, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)
_OWN_CALL = "has its own __call__"
_FUSES_ITSELF = "mlpfuse.tcnn.network"
#: The ranks of input that each takes.
_BATCH_NORMS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
_APPLY = getattr(torch.autograd.Function.apply, "__func__", None)  # Newer versions have it in C.


class ModuleCaller(AttributeBuilder):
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
        self,
        callee: ObjectProxy,
        module: nn.Module,
        args: Any,
        kwargs: Mapping[str, Any],
        *,
        past_own_call: bool = False,
    ) -> Any:
        """``past_own_call`` says that its class's ``__call__`` has run, and now calls ``Module``'s."""
        kind, meta = type(module), describe(module, referent(callee).name)
        why = self._call_obstacle(callee, module, past_own_call)
        if past_own_call:
            if why:
                raise Untraceable(why)
            return self._forward(callee, args, kwargs)
        # One with weights is traced by itself. Others, such as aggregations, would end the caller's trace.
        if why is _OWN_CALL and not (any(module.children()) or vars(module)["_parameters"]):
            with contextlib.suppress(Untraceable, Exception), self.recorder.attempt():
                return self.bind(callee, kind, "__call__")(*args, **kwargs)
        family = kind.__module__.removeprefix("torch.nn.modules.")
        if why is None and family in (*_TAME, _FUSES_ITSELF):
            with contextlib.suppress(Untraceable, Exception), self.recorder.attempt():
                if kind in _IN_BLOCKS or _is_pointwise(module):
                    return self._forward(callee, args, kwargs)
                if kind in _BATCH_NORMS and len(args) == 1 and not kwargs:
                    return self._batch_norm(callee, args[0])
            norm = family in _NORMS
            meta |= {"tensor": family != "pooling", "same_shape": norm, "norm": norm, "tame": not norm}
            return self.recorder.function(ops.invoke, (callee, *args), kwargs, **meta)
        if why is None and (family == "rnn" or kind is nn.MultiheadAttention):
            return self.recorder.unseen(ops.invoke, (callee, *args), kwargs, **meta)
        if why is None:
            try:
                with self.recorder.attempt():
                    return self._forward(callee, args, kwargs)
            except (Untraceable, Exception) as error:
                why = describe_failure(error)
        return self.opaque(callee, args, kwargs, why=why, **meta)

    def _forward(self, callee: ObjectProxy, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a module's forward, after its weight norm: the one hook that is no obstacle."""
        module = referent(callee).real
        if _has_hooks(module):
            (key,) = vars(module)[private.HOOKS[1]]
            hook = self.attribute(callee, private.HOOKS[1])[key]
            direction = self.attribute(callee, "weight_v")
            self.renormed[id(module)] = self.recorder.function(ops.renormed, (direction, callee, hook))
        return self.attribute(callee, "forward")(*args, **kwargs)

    def _batch_norm(self, callee: ObjectProxy, x: object) -> NodeProxy:
        """As an op that a block can hold."""
        _, module, _, path = referent(callee)
        meta: dict[str, Any] = {"name": path, "module": type(module).__name__, "norm": True}
        training = self.attribute(callee, "training")
        unfused = training and not self.attribute(callee, "track_running_stats")
        if unfused or self.attribute(callee, "running_mean") is None:
            return self.recorder.function(ops.invoke, (callee, x), tensor=True, same_shape=True, **meta)
        self.attribute(callee, "forward")  # Guards on the class keeping its own.
        names = ("running_mean", "running_var", "weight", "bias", "eps")
        args = (x, callee, *(self.attribute(callee, name) for name in names))
        target = ops.training_norm if training else ops.frozen_norm
        return self.recorder.function(target, args, ranks=_BATCH_NORMS[type(module)], **meta)

    def _call_obstacle(self, callee: ObjectProxy, module: nn.Module, past_own_call: bool) -> str | None:
        """Why calling this module is not the same as calling its forward; None, with guards, if it is."""
        _, _, source, name = referent(callee)
        guards, kind = self.guards, type(module)
        if self._skipped(name):
            return "matches a pattern in skip"
        plain = private.has_plain_call(kind, past_own_call)
        for method in private.CALL_METHODS:
            guards.require(
                f"{{0}}.{method} is {{1}}", kind, getattr(kind, method), portable=False, loose=not plain
            )
        if not plain:
            return _OWN_CALL
        tables = [guards.member(source, hooks) for hooks in private.HOOKS]
        renorms = not self._portable and _has_weight_norm_alone(module)
        checks: list[tuple[Sequence[Any], bool, str]] = [
            (private.GLOBAL_HOOKS, any(private.GLOBAL_HOOKS), "runs under a global module hook")
        ]
        if not renorms:  # The hook of a weight norm is traced, and has a guard of its own below.
            checks.append((tables, _has_hooks(module), "has a hook (pruning and spectral_norm add one too)"))
        for group, hooked, why in checks:
            test = ("" if hooked else "not ") + "({0} or {1} or {2} or {3})"
            # Hooks come and go between a checkpoint's forward and its backward, as when FLOPs are counted.
            excuse = "" if self._portable else " or {4}()"
            own = group is not private.GLOBAL_HOOKS  # Dynamo reads the global ones itself.
            guards.require(test + excuse, *group, is_replaying, loose=hooked, portable=own)
            if hooked:
                count = len(_forward_hooks(module))
                guards.require("len({0}) + len({1}) == {2}" + excuse, *tables[:2], count, None, is_replaying)
                return why
        if self.recorder.reach.may_have_changed(module):
            return self.recorder.reach.why_unsettled()
        if vars(module).get(private.COMPILED_CALL) is not None:
            return "is compiled on its own"
        if instance.overrides(module, "forward"):
            guards.require("{1} in {0}", self.state(source), "forward", portable=False)
            return "has had its forward replaced"
        self.guard_not_overridden(module, source, "forward")
        if renorms:
            guards.require("not ({0} or {2} or {3}) and len({1}) == 1", *tables)
        return None


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(hooks) for hooks in private.HOOKS)


def _has_weight_norm_alone(module: nn.Module) -> bool:
    """Whether the one hook of a layer is that of ``nn.utils.weight_norm``, which only makes its weight."""
    hooks = [hook for table in private.HOOKS for hook in vars(module)[table].values()]
    plain = len(hooks) == 1 and type(hooks[0]) is WeightNorm and hooks[0].name == "weight"
    return plain and (isinstance(module, nn.Linear) or _is_pointwise(module))


def _is_pointwise(module: Any) -> bool:
    return type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and set(module.kernel_size) == {1}


def _forward_hooks(module: nn.Module) -> list[Any]:
    return [hook for hooks in private.HOOKS[:2] for hook in vars(module)[hooks].values()]
