"""The private torch calls that running a graph needs. Where one is missing, nothing is fused."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_absent: list[str] = []


def _find(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _absent.append(f"torch.{path}")
        return None


transforms_active = _find("_C._are_functorch_transforms_active")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")
_tracing = _find("_C._is_tracing")
_has_storage = _find("_C._has_storage")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph")
backward_id = _find("_C._current_graph_task_id")
_will_execute = _find("_C._will_engine_execute_node")
_set_sequence_number = _find("_C._FunctionBase._set_sequence_nr")
_multiply_each = _find("_foreach_mul")
_without_batch, _with_batch = _find("_remove_batch_dim"), _find("_add_batch_dim")
_functorch = _find("_C._functorch")
for _name in (
    *(
        "is_legacy_batchedtensor",
        "peek_interpreter_stack",
        "TransformType.Vmap",
        "_add_batch_dim",
        "get_unwrapped",
    ),
    *("maybe_get_level", "maybe_get_bdim", "pop_dynamic_layer_stack", "push_dynamic_layer_stack"),
):
    _find(f"_C._functorch.{_name}")
#: A view that keeps its place in autograd's graph when its base is changed in place.
untracked_view = _find("ops.aten._unsafe_view.default")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_skip = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_find("autograd.forward_ad._current_level")
_forward_ad = torch.autograd.forward_ad

#: The current CUDA device. The public call also checks that CUDA is initialised, at thrice the cost.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)

_is_nested = operator.attrgetter("is_nested")
_guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

#: Why nothing can be fused with this release of torch, or None.
MISSING = f"torch {torch.__version__} lacks {', '.join(_absent)}" if _absent else None


def transformation() -> str | None:
    """The interceptions that last into a compiled graph."""
    if transforms_active():
        return "a torch.func transform is active"
    return "forward-mode differentiation is active" if _forward_ad._current_level >= 0 else None


def interception() -> str | None:
    """What is watching or transforming torch ops in this thread. A kernel launch would bypass it."""
    if MISSING:
        return MISSING
    if transforms_active() or _forward_ad._current_level >= 0:
        return transformation()
    if _dispatch_modes():
        return "a torch dispatch mode is active"
    if _tracing():
        return "TorchScript is tracing"
    if count := _function_modes():
        # A default device is kept as a mode too, and changes nothing that a chain computes.
        names = {type(_function_mode_at(at)).__name__ for at in range(count)}
        return None if names == {"DeviceContext"} else "a torch function mode is active"
    return None


def has_storage(tensor: Tensor) -> bool:
    """False for the wrappers that batched gradients and subclasses come in."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and _has_storage(tensor)


def will_run(node: object) -> bool:
    """Whether this backward pass runs an autograd node. Outside one, nothing is sure to."""
    return backward_id() >= 0 and _will_execute(node)


def awaited(nodes: Sequence[object]) -> list[bool]:
    """For each autograd node, whether this backward pass may have a use for a gradient that is sent to it."""
    flags: list[bool] = []
    try:
        flags.extend(map(_will_execute, nodes))
    except RuntimeError:  # A leaf that `autograd.grad` was asked for. Raising is too slow to ask about more.
        flags += [True] * (len(nodes) - len(flags))
    return flags


def run_late(node: object, rank: int) -> None:
    """Have autograd run a Function's node only when no ordinary one is ready, and the higher ranks first."""
    _set_sequence_number(node, rank)


def unbatched(grad: Tensor) -> Tensor | None:
    """What ``is_grads_batched`` has wrapped, with the batch first. None for any other tensor."""
    if not _functorch.is_legacy_batchedtensor(grad):
        return None
    whole = _without_batch(grad, 1, 0, 0)  # A nested batch stays wrapped.
    return whole if has_storage(whole) and whole.numel() else None


def batched(grad: Tensor) -> Tensor:
    """The inverse of ``unbatched``."""
    return _with_batch(grad, 0, 1)


def beneath_vmap(
    run: Callable[[Sequence[Tensor], Sequence[bool]], Sequence[Tensor] | None], tensors: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    """If the innermost transform is a vmap, call ``run`` with the batch first in the tensors it flags."""
    layer = _functorch.peek_interpreter_stack()
    if layer is None or layer.key() != _functorch.TransformType.Vmap:
        return None
    if not all(isinstance(one, Tensor) and one.dim() for one in tensors):
        return None
    level = layer.level()
    mapped = [_functorch.maybe_get_level(one) == level for one in tensors]
    wholes = [
        (_functorch.get_unwrapped(one), _functorch.maybe_get_bdim(one)) if flag else (one, 0)
        for one, flag in zip(tensors, mapped, strict=True)
    ]
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        outputs = run([one.movedim(dim, 0) if dim else one for one, dim in wholes], mapped)
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return outputs and [_functorch._add_batch_dim(y, 0, level) for y in outputs]


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Of floating-point tensors, in one launch."""
    return _multiply_each(tensors, 1) if tensors else ()


def likeness_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that tensors are like these in type, device, dtype, shape, strides and requires_grad.

    It may say no where they are, as it does for tied tensors and for any off a 16-byte boundary.
    """
    if len(set(map(id, tensors))) < len(tensors) or not _aligned(tensors):
        return never
    try:
        shapes, strides = [list(one.shape) for one in tensors], [list(one.stride()) for one in tensors]
        check = _guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return never

    def alike(*others: Tensor) -> bool:
        try:  # On a nested tensor the guard would end the process.
            return not any(map(_is_nested, others)) and check(*others) and _aligned(others)
        except (AttributeError, RuntimeError):  # No tensor, or no storage.
            return False

    return alike


def _aligned(tensors: Iterable[Tensor]) -> bool:
    return not functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % 16


def never(*_: Tensor) -> bool:
    return False


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Takes a shape, strides and a dtype. A CUDA device must be the current one at each call."""
    quick = getattr(_guards, "_empty_strided_cuda", None)  # Half the host time of the public ways.
    if quick and device.type == "cuda":
        return quick
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def hooks_on_saved_tensors() -> bool:
    return not MISSING and _saved_tensor_hooks(True) is not None


def checkpoint_frame() -> tuple[object, object | None] | None:
    """The innermost non-reentrant checkpoint, and a token of the recomputation if this is one."""
    hooks = None if MISSING else _saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


def size_hint(size: Any) -> int | None:
    """The value that a symbolic size has in the call being compiled, without tying the graph to it."""
    return size if isinstance(size, int) else getattr(getattr(size, "node", None), "hint", None)


def inductor_draws() -> bool:
    """Whether Inductor is tracing, and will draw other random numbers than eager ops would."""
    from torch._inductor import config, virtualized

    return not (config.fallback_random or isinstance(virtualized.V.fake_mode, virtualized.NullHandler))


def constant_for_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """What ``torch.compiler.assume_constant_result`` does, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_for_dynamo
def is_exporting() -> bool:
    """Dynamo 2.11 folds PyTorch's own to True wherever it meets it."""
    return torch.compiler.is_exporting()


def hidden_from_dynamo(function: Function) -> Function:
    """As ``torch.compiler.disable``, without importing Dynamo and at no cost for a call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    if not MISSING:
        _set_strategy(function.__code__, _strategy(_skip, _skip))
    return function


def compile_time_value(context: Any, name: str) -> Any:
    """A local variable of the frame that Dynamo is tracing, with fake tensors for tensors."""
    return _value_of(compile_time_variable(context, name))


def compile_time_variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    kind = variable.python_type()
    if hasattr(variable, "proxy") and "example_value" in variable.proxy.node.meta:
        return variable.proxy.node.meta["example_value"]
    if kind in (tuple, list):
        return kind(map(_value_of, variable.items))
    if kind is dict:
        return {key.vt.as_python_constant(): _value_of(value) for key, value in variable.items.items()}
    return variable.value if hasattr(variable, "value") else variable.as_python_constant()


def is_plain_fake(value: Any) -> bool:
    """Whether a value of Dynamo's stands for an ordinary dense tensor."""
    fake = type(value) is torch._subclasses.FakeTensor
    return fake and value.layout == torch.strided and not value.is_nested


def float_hint(value: Any) -> float | None:
    """The present value of a symbolic float, without a guard on it."""
    return value.node.hint if isinstance(value, torch.SymFloat) else None  # type: ignore[return-value]


def autocast_widens(name: str) -> bool:
    """Whether CUDA autocast has a rule for this op. For a norm, that is to run it in fp32."""
    return _has_kernel(f"aten::{name}", "AutocastCUDA")
