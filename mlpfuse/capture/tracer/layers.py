"""Tracing those of PyTorch's own modules that need more than their ``forward`` to be read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from mlpfuse.capture import private
from mlpfuse.capture.guards import Guards, Source, Untraceable
from mlpfuse.capture.tracer.builder import VariableBuilder
from mlpfuse.capture.tracer.object_proxy import ObjectProxy, referent
from mlpfuse.match import ops

#: The ranks of input that each takes.
BATCH_NORMS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def has_weight_norm_alone(module: nn.Module) -> bool:
    """Whether the one hook of a layer is that of ``nn.utils.weight_norm``, which only makes its weight."""
    hooks = [hook for table in private.HOOKS for hook in vars(module)[table].values()]
    plain = len(hooks) == 1 and type(hooks[0]) is WeightNorm and hooks[0].name == "weight"
    return plain and (isinstance(module, nn.Linear) or _is_pointwise(module))


def guard_weight_norm(guards: Guards, tables: Sequence[Source]) -> None:
    """``tables`` are the module's hooks, in the order of ``private.HOOKS``."""
    guards.require("not ({0} or {2} or {3}) and len({1}) == 1", *tables)


def forward(
    builder: VariableBuilder,
    callee: ObjectProxy,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    renorms: bool,
) -> Any:
    """Trace a module's forward, after its weight norm if ``renorms``."""
    if renorms:
        module = referent(callee).real
        (key,) = vars(module)[private.HOOKS[1]]
        hook = builder.attribute(callee, private.HOOKS[1])[key]
        direction = builder.attribute(callee, "weight_v")
        builder.renormed[id(module)] = builder.recorder.function(ops.renormed, (direction, callee, hook))
    return builder.attribute(callee, "forward")(*args, **kwargs)


def trace_into(
    builder: VariableBuilder,
    callee: ObjectProxy,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    renorms: bool,
) -> Any:
    """A norm or a convolution as ops that a block can hold. Raises ``Untraceable`` for any other."""
    module = referent(callee).real
    if type(module) in (nn.LayerNorm, nn.RMSNorm) or _is_pointwise(module):
        return forward(builder, callee, args, kwargs, renorms=renorms)
    if type(module) not in BATCH_NORMS or len(args) != 1 or kwargs:
        raise Untraceable("is not part of any block")
    meta: Any = {"name": referent(callee).name, "module": type(module).__name__, "norm": True}
    if builder.attribute(callee, "training") or builder.attribute(callee, "running_mean") is None:
        return builder.recorder.function(ops.invoke, (callee, *args), tensor=True, same_shape=True, **meta)
    builder.attribute(callee, "forward")  # Guards on the class keeping its own.
    fields = [
        builder.attribute(callee, name) for name in ("running_mean", "running_var", "weight", "bias", "eps")
    ]
    ranks = BATCH_NORMS[type(module)]
    return builder.recorder.function(ops.frozen_norm, (args[0], callee, *fields), ranks=ranks, **meta)


def _is_pointwise(module: Any) -> bool:
    return type(module) in _CONVOLUTIONS and set(module.kernel_size) == {1}
