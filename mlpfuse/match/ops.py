"""One name for each tensor operation, however it was spelled, and what is known about it."""

from __future__ import annotations

import inspect
import operator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from mlpfuse.ir.activations import ACTIVATIONS, SPELLINGS

_OPERATORS = {"truediv": "div", "itruediv": "div_", "iadd": "add_", "isub": "sub_", "imul": "mul_"}
_OPERATORS |= {name: name[1:] + "_" for name in ("ipow", "imod", "ifloordiv", "iand", "ior", "ixor")}
_OPERATORS |= {"setitem": "setitem_", "and_": "and", "or_": "or"}
_ALIASES = {"special_expit": "sigmoid", "special_erf": "erf", "multiply": "mul", "subtract": "sub"}
_ALIASES |= {"divide": "div", "true_divide": "div", "negative": "neg", "concat": "cat", "concatenate": "cat"}
_OP_MODULES = ("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Where each functional form takes its ``inplace`` flag.
_INPLACE_FLAG = {"relu6": 1, "hardswish": 1, "hardsigmoid": 1, "rrelu": 4, "hardtanh": 3, "threshold": 3}
_INPLACE_FLAG |= {
    name: position
    for name, read in SPELLINGS.items()
    for position, parameter in enumerate(inspect.signature(read).parameters, 1)
    if parameter == "inplace"
}

DROPOUTS = _words("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
_INPLACE_FLAG |= dict.fromkeys(DROPOUTS, 3)

RESHAPES = _words("view reshape flatten unflatten squeeze unsqueeze")
SHAPE_READS = _words("shape size dim ndim ndimension numel len")
NORMS = _words("layer_norm rms_norm batch_norm frozen_norm training_norm group_norm instance_norm normalize")
CONVOLUTIONS = _words("conv1d conv2d conv3d")
JOINS = {"cat": 0, "hstack": 1}  # Each with its axis, if none is given.
CASTS = _words("to float half bfloat16 double type_as")
FILLED = _words("zeros zeros_like new_zeros full full_like new_full")
ARITHMETIC = _words("add sub mul div pow")
POINTWISE = DROPOUTS.union(SPELLINGS) | _words(
    "relu6 erf log log1p abs neg square sqrt rsqrt clamp clip clamp_min clamp_max hardtanh hardswish "
    "hardsigmoid softsign prelu log_sigmoid tanhshrink contiguous clone detach"
)
SAME_SHAPE = POINTWISE | NORMS | CASTS | _words("softmax log_softmax")

_GIVES_NEW = FILLED | ARITHMETIC | _words("linear addmm matmul")
#: These write to an argument, and their names do not say so.
_WRITERS = _words("embedding embedding_bag batch_norm training_norm instance_norm")
_SAVE_RESULT = {name for one in ACTIVATIONS.values() if one.saves_output for name in one.spellings}
#: In place, these save a copy of their input. The other activations then save their result.
_SAVE_COPY = _words("silu mish sin gelu")
_DIFFER_IN_PLACE = SPELLINGS.keys() - _SAVE_RESULT - _SAVE_COPY


def is_torch_op(function: Any) -> bool:
    """Whether this is one of PyTorch's functions of tensors."""
    if type(function) is FunctionType:
        public = not function.__name__.startswith("_")
        home = function.__globals__.get("__name__")  # Unlike __module__, a wrapper does not inherit it.
        wrapped = function is nn.functional.adaptive_max_pool1d  # For TorchScript.
        return public and (wrapped or home in ("torch.nn.functional", "torch.functional"))
    if type(function) is not BuiltinFunctionType:
        return False
    return function.__module__ in _OP_MODULES or getattr(torch._VF, function.__name__, None) is function


def _spelling(node: Node) -> str:
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    if target is getattr:
        return "field" if node.meta.get("method") else str(node.args[1])
    name = getattr(target, "__name__", "")
    if getattr(operator, name, None) is target:
        return _OPERATORS.get(name, name)
    return name if target in (len, frozen_norm, training_norm, renormed) or is_torch_op(target) else ""


def op_name(node: Node) -> str:
    """``"relu"`` for ``torch.relu``, ``F.relu``, ``x.relu_()`` and so on. Empty for foreign code."""
    if "op" not in node.meta:
        name = _spelling(node).removesuffix("_")
        node.meta["op"] = _ALIASES.get(name, name)
    return node.meta["op"]


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def is_in_place(node: Node) -> bool:
    flag = _INPLACE_FLAG.get(op_name(node))
    return _spelling(node).endswith("_") or bool(flag and argument(node, flag, "inplace"))


def differs_in_place(node: Node) -> bool:
    """Whether working in place makes PyTorch take this op's derivative from its rounded result."""
    return op_name(node) in _DIFFER_IN_PLACE and is_in_place(node)


def saved_by(node: Node) -> list[Node]:
    """The tensors that autograd may save for an elementwise op, and that must then stay as they are."""
    name, tensors = op_name(node), [arg for arg in node.args if isinstance(arg, Node)]
    if name in _SAVE_RESULT or differs_in_place(node):
        return [node]
    saves = name in SPELLINGS or name in ("pow", "square", "erf") or (name == "mul" and len(tensors) > 1)
    return tensors[is_in_place(node) :] if saves else []


def is_barrier(node: Node) -> bool:
    """Whether another op's result may depend on which side of this one it runs."""
    if node.op in ("placeholder", "get_attr") or node.meta.get("pure") or node.target is unpack:
        return False
    if node.meta.get("inlined"):
        return False
    name = op_name(node)
    if name == "_weight_norm" or (name == "batch_norm" and argument(node, 5, "training", False) is False):
        return False
    return not name or name[0] == "_" or name in _WRITERS or "out" in node.kwargs or is_in_place(node)


def has_effect(node: Node) -> bool:
    """Whether running it twice would show, but for the random numbers that it draws."""
    if not is_barrier(node) or node.meta.get("tame"):
        return False
    while op_name(node) not in ("", *_WRITERS) and is_in_place(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return is_barrier(node) or op_name(node) not in _GIVES_NEW


def is_reshape(node: Node) -> bool:
    retypes = any(isinstance(arg, torch.dtype) for arg in node.args) or "dtype" in node.kwargs
    retypes = retypes or any(op_name(arg) == "dtype" for arg in node.all_input_nodes)
    return op_name(node) in RESHAPES and not retypes and not is_in_place(node)


# The targets of nodes that stand for Python's own syntax, or for a module's doings.


def invoke(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(*args, **kwargs)


def frozen_norm(x: Tensor, module: nn.Module, *statistics: object) -> Tensor:
    """Calls a BatchNorm that is in eval mode. Its mean, variance, weight, bias and epsilon come along."""
    return module(x)


def training_norm(x: Tensor, module: nn.Module, *statistics: object) -> Tensor:
    """The same for one that takes the batch's statistics, and updates its own."""
    return module(x)


def renormed(direction: Any, module: Any, hook: Any) -> Any:
    """Runs the hook of ``nn.utils.weight_norm``, which leaves a fresh weight on the module."""
    hook(module, None)
    return module.weight


def enter(manager: Any) -> None:
    manager.__enter__()


def leave(manager: Any) -> None:
    manager.__exit__(None, None, None)


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items
