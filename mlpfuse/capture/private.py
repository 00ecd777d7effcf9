"""The private parts of PyTorch that tracing and the generated code rest on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _base

from mlpfuse.capture import bytecode
from mlpfuse.private import compile_time_variable

#: A module's call is more than its forward once one of these has an entry.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
#: Where a module keeps the attributes that are not in its ``__dict__``.
REGISTRIES = ("_parameters", "_buffers", "_modules")
#: Set by ``Module.compile``.
COMPILED_CALL = "_compiled_call_impl"
CALL_METHODS = ("__call__", "_call_impl")

MODULE_GLOBALS = vars(_base)
GLOBAL_HOOKS = tuple(getattr(_base, "_global" + name, None) for name in HOOKS)
jit_tracing: Any = getattr(torch._C, "_get_tracing_state", None)
any_autocast: Any = getattr(torch._C, "_is_any_autocast_enabled", None)
#: Where the functions of ``torch.nn.functional`` find their ops, by the name that their code uses.
OP_NAMESPACES: dict[str, object] = {"_nn": torch._C._nn, "_VF": torch._VF, "torch": torch}
encoder_fast_path: Any = getattr(torch, "_transformer_encoder_layer_fwd", None)


def missing() -> str | None:
    """Why these versions of Python and PyTorch cannot be traced; None if they can."""
    if not bytecode.is_understood():
        return f"Python {sys.version.split()[0]} has changed its bytecode; update mlpfuse"
    state = vars(nn.Module())
    present = {
        "module hooks": all(name in state for name in HOOKS) and None not in GLOBAL_HOOKS,
        "module registries": all(name in state for name in REGISTRIES),
        "module call": all(hasattr(nn.Module, name) for name in CALL_METHODS),
        "tracing state": jit_tracing is not None,
        "autocast state": any_autocast is not None,
    }
    lost = [name for name, found in present.items() if not found]
    return f"PyTorch {torch.__version__} has changed its {lost[0]}; update mlpfuse" if lost else None


def is_pytorchs(method: object) -> bool:
    """Whether this is one of ``Module``'s own methods. A tool may replace one even on ``Module``."""
    return getattr(method, "__globals__", None) is MODULE_GLOBALS


def has_plain_call(kind: type, past_own_call: bool = False) -> bool:
    return is_pytorchs((nn.Module if past_own_call else kind).__call__) and is_pytorchs(kind._call_impl)  # type: ignore[attr-defined]


def inside_dynamo() -> bool:
    """Whether this thread is in the middle of compiling a frame."""
    return torch._guards.CompileContext.try_get() is not None


def treat_as_bound(context: Any, name: str, method_type: type) -> None:
    """Undo the two marks that an instance's own method leaves on how Dynamo sees the module.

    It names the module by the way through the method, which ``torch.export`` would keep. And it ties the
    graph to that very method, and so to one instance, although it also guards on all that it reads from it.
    """
    module = compile_time_variable(context, name).realize()
    module.set_nn_module_stack_source(module.source)
    sources, builder = torch._dynamo.source, torch._dynamo.guards.GuardBuilder
    method = sources.AttrSource(module.source, "forward")
    # From torch 2.14 on, it is tied to the method's arguments instead: the owner and the state.
    owner, state = (sources.GetItemSource(sources.AttrSource(method, "args"), at) for at in (0, 3))
    ties = [(builder.CLOSURE_MATCH, method), (builder.ID_MATCH, owner), (builder.ID_MATCH, state)]
    guards = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.guards
    for guard in [one for one in guards if (one.create_fn, one.originating_source) in ties]:
        if type(vars(module.value).get("forward")) is method_type:
            guards.inner.discard(guard)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name)


def inductor(
    module: torch.fx.GraphModule, inputs: Sequence[object], mode: str | None, options: dict[str, object]
) -> Callable[..., object]:
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)
