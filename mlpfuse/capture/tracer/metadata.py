"""What can be told about a node at the start of a call, before any op has run.

Traced code may branch only on such values, since a guard has to test them before it is too late to run the
original instead.
"""

from __future__ import annotations

import math
import operator
import re
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import Parameter

from mlpfuse.capture import private
from mlpfuse.capture.guards import Guards, Source
from mlpfuse.match import ops
from mlpfuse.match.dense import fixed_shape
from mlpfuse.match.worklist import need, solve
from mlpfuse.private import transforms_active

PLACEMENT = frozenset({"device", "is_cuda", "is_cpu", "is_meta"})
SINGLETONS = PLACEMENT - {"device"} | {"dtype", "layout", "requires_grad", "is_nested", "is_sparse"}
SINGLETONS |= {"is_floating_point", "is_complex", "is_contiguous"}
#: Attributes and methods of a tensor that do not look at its values.
METADATA = SINGLETONS | ops.SHAPE_READS | {"device", "stride"}
_NEAR = 16  # Ops.
_REARRANGES = ops.RESHAPES | {"permute", "transpose", "getitem", "expand", "t"}
#: Their result lies where their first tensor does, or they raise.
_STAYS = _REARRANGES | ops.CONVOLUTIONS | ops.NORMS | {"bmm", "mean", "sum", "amax"}


class Known(NamedTuple):
    source: Source
    value: Any


class Unknown(Exception):
    """The value exists only once the call is under way."""


def propagate(guards: Guards, node: Any) -> Known:
    """A value that is no tensor, or an input or attribute that is one."""
    return solve(lambda: _value(guards, node))


def _value(guards: Guards, value: Any) -> Known:
    if type(value) is slice:
        return _apply(guards, slice, [_value(guards, part) for part in (value.start, value.stop, value.step)])
    if isinstance(value, (tuple, list)) and type(value) is not torch.Size:
        return _apply(
            guards, _tuple if isinstance(value, tuple) else _list, [_value(guards, v) for v in value]
        )
    if not isinstance(value, Node):
        return Known(guards.constant(value), value)
    if "known" not in value.meta:
        return need(guards.derived, value, lambda: _derive(guards, value))
    if value.meta.get("late"):
        raise Unknown
    return value.meta["known"]


def _shape(guards: Guards, node: Any) -> Known:
    if not isinstance(node, Node):
        raise Unknown
    return need(guards.derived, ("shape", node), lambda: _derive_shape(guards, node))


def _derive_shape(guards: Guards, node: Node) -> Known:
    name = ops.op_name(node)
    if (
        name in ops.SAME_SHAPE
        or name in ("index_add", "scatter_add", "zeros_like")
        or node.meta.get("same_shape")
    ):
        return _shape(guards, _first_tensor(node))
    if name == "linear" and len(node.args) > 1:
        x, weight = _shape(guards, node.args[0]), _shape(guards, node.args[1])
        source = guards.source("{0}[:-1] + {1}[:-1]", x.source, weight.source)
        return Known(source, x.value[:-1] + weight.value[:-1])
    if name == "T":
        return _apply(guards, _reversed, [_shape(guards, node.args[0])])
    if name == "einsum" and len(node.args) == 3 and isinstance(equation := node.args[0], str):
        if not re.fullmatch("[a-zA-Z]+,[a-zA-Z]+->[a-zA-Z]+", equation := equation.replace(" ", "")):
            raise Unknown
        return _apply(
            guards, _summed, [_value(guards, equation), *(_shape(guards, x) for x in node.args[1:])]
        )
    if name in ("addmm", "mm", "matmul", "bmm", "baddbmm") and len(node.args) > 1 and not node.kwargs:
        x, weight = _shape(guards, node.args[-2]), _shape(guards, node.args[-1])
        if len(weight.value) > 2:
            return _apply(guards, _multiplied, [x, weight])
        if len(weight.value) != 2:
            raise Unknown
        guards.require("len({0}) == 2", weight.source)
        source = guards.source("{0}[:-1] + {1}[1:]", x.source, weight.source)
        return Known(source, x.value[:-1] + weight.value[1:])
    if name in ops.ARITHMETIC | {"addcmul"} and not node.meta.get("pure"):
        first, *others = (_shape(guards, n) for n in node.all_input_nodes if not n.meta.get("pure"))
        for other in others:
            if other.value == first.value:  # The quicker test.
                guards.require("{0} == {1}", first.source, other.source)
            else:
                first = _apply(guards, _broadcast, [first, other])
        return first
    if name in ("arange", "linspace", "logspace") and (shape := fixed_shape(node)):
        return _value(guards, torch.Size(shape))
    if name == "index_select" and len(node.args) == 3:
        parts = _shape(guards, node.args[0]), _value(guards, node.args[1]), _shape(guards, node.args[2])
        return _apply(guards, _selected, [*parts])
    if name == "getitem" and isinstance(whole := node.args[0], Node) and not node.meta.get("pure"):
        if whole.target is ops.unpack:
            return _apply(
                guards, operator.getitem, [_shape(guards, whole.args[0]), _value(guards, slice(1, None))]
            )
        if isinstance(index := node.args[1], Node) and not index.meta.get("pure"):
            _require_positions(guards, index)
            return _apply(guards, _gathered, [_shape(guards, whole), _shape(guards, index)])
    if name == "new_zeros" and len(node.args) == 2:
        return _apply(guards, _as_shape, [_value(guards, node.args[1])])
    if name == "cat" and isinstance(node.args[0] if node.args else None, (tuple, list)):
        axis = _value(guards, node.kwargs.get("axis", ops.argument(node, 1, "dim", 0)))
        return _apply(guards, _joined, [axis, *(_shape(guards, part) for part in node.args[0])])  # type: ignore[union-attr]
    if name in _REARRANGES and not node.kwargs and not node.meta.get("pure"):
        rest = [_value(guards, arg) for arg in node.args[1:]]
        if any(isinstance(arg, Node) and not arg.meta.get("pure") for arg in node.all_input_nodes[1:]):
            raise Unknown
        return _apply(guards, _rearranged, [_value(guards, name), _shape(guards, node.args[0]), *rest])
    tensor = _given_tensor(guards, node)
    return Known(guards.attribute(tensor.source, "shape"), tensor.value.shape)


def _require_positions(guards: Guards, index: Node) -> None:
    """A mask would select a number of rows that depends on its values."""
    while index.target is ops.unpack or ops.op_name(index) == "getitem" or ops.is_reshape(index):
        index = _first_tensor(index)
    source, tensor = _given_tensor(guards, index)
    if tensor.dtype is not torch.int64:
        raise Unknown
    guards.require("{0}.dtype is {1}", source, torch.int64)


def _last_size_of(read: Node) -> Any:
    """The ``h`` of ``h.shape[-1]``, ``h.size()[-1]`` or ``h.size(-1)``. None for any other node."""
    subject = read.args[0]
    if ops.op_name(read) == "size":
        return subject if ops.argument(read, 1, "dim") == -1 else None
    if read.args[1] == -1 and isinstance(subject, Node) and ops.op_name(subject) in ("shape", "size"):
        return subject.args[0]
    return None


def layer_width(guards: Guards, read: Node) -> Known:
    """What a ``size`` or ``getitem`` node gives, where that is the width of a layer's output."""
    subject = _last_size_of(read)
    if not isinstance(subject, Node) or ops.op_name(subject) != "linear" or len(subject.args) < 2:
        raise Unknown
    source, weight = _given_tensor(guards, subject.args[1])  # type: ignore[arg-type]
    if not isinstance(weight, Parameter) or weight.dim() != 2:  # Another may differ at each call.
        raise Unknown
    guards.require("{0}.dim() == 2", source)
    return Known(guards.item(guards.attribute(source, "shape"), 0), weight.shape[0])


def _derive(guards: Guards, node: Node) -> Known:
    if not node.meta.get("pure"):
        raise Unknown
    name, subject = ops.op_name(node), node.args[0]
    of_tensor = name in METADATA and isinstance(subject, Node) and not subject.meta.get("pure")
    if of_tensor and name in ops.SHAPE_READS:
        return _read_shape(guards, node, _shape(guards, subject))
    if node.kwargs:
        raise Unknown
    first = ancestor(guards, subject, name) if of_tensor else _value(guards, subject)
    if node.target is getattr:
        return Known(guards.attribute(first.source, name), getattr(first.value, name))
    rest = [_value(guards, arg) for arg in node.args[1:]]
    if node.op != "call_method":
        return _apply(guards, node.target, [first, *rest])
    method = Known(guards.attribute(first.source, name), getattr(first.value, name))
    return _call(guards, method, rest)


def _read_shape(guards: Guards, node: Node, whole: Known) -> Known:
    name = ops.op_name(node)
    if name in ("dim", "ndim", "ndimension", "numel"):
        return _apply(guards, math.prod if name == "numel" else len, [whole])
    axis = 0 if name == "len" else ops.argument(node, 1, "dim") if name == "size" else None
    return whole if axis is None else _apply(guards, operator.getitem, [whole, _value(guards, axis)])


def ancestor(guards: Guards, node: Any, attribute: str) -> Known:
    """A tensor that exists at the start and has the same value of this attribute."""
    if attribute == "dtype" and "known" not in node.meta:
        return _same_dtype(guards, node)
    while attribute in PLACEMENT and _stays_with_input(node):
        node = _first_tensor(node)
    return _given_tensor(guards, node)


def without_layers(guards: Guards, like: Node, *sizes: Any) -> tuple[Known, Known]:
    """For a new tensor like a layer's result: a parameter that it is like too, and its size.

    Messages are summed into such zeros, and would otherwise have to be made for their sake.
    """
    for node in (near := [like]):
        near += (arg for arg in node.all_input_nodes if arg not in near and len(near) < _NEAR)
    if not sizes or private.inside_dynamo() or transforms_active() or "linear" not in map(ops.op_name, near):
        raise Unknown
    size, found = propagate(guards, sizes[0] if len(sizes) == 1 else sizes), _same_dtype(guards, like)
    if type(found.value) is not Parameter or not found.value.dim():  # A number may be on the CPU.
        raise Unknown
    if found.value.layout is not torch.strided:
        raise Unknown
    guards.require("type({0}) is {1} and {0}.layout is {2}", found.source, Parameter, torch.strided)
    guards.require("not {0}()", transforms_active)  # Under a vmap the zeros would be batched.
    return found, size


def _same_dtype(guards: Guards, node: Node) -> Known:
    """Without autocast, layers and arithmetic on tensors of one floating dtype give that dtype."""
    waiting, seen, tensors = [node], {node}, []
    while waiting:
        node = waiting.pop()
        if "known" in node.meta:
            tensors.append(_given_tensor(guards, node))
            continue
        if node.meta["in_region"]:
            raise Unknown
        parents = _dtype_sources(node)
        waiting += [parent for parent in parents if parent not in seen]
        seen.update(parents)
    first, *others = sorted(tensors, key=lambda one: not isinstance(one.value, Parameter))
    if private.any_autocast():
        guards.dead_ends.append(guards.require("{0}()", private.any_autocast))
        raise Unknown
    if not first.value.is_floating_point():
        raise Unknown
    if any(other.value.dtype is not first.value.dtype for other in others):
        raise Unknown
    guards.require("not {0}()", private.any_autocast)
    for other in others:
        guards.require("{0}.dtype is {1}.dtype", first.source, other.source)
    return first


def _dtype_sources(node: Node) -> list[Node]:
    name, weight = ops.op_name(node), node.args[1:2]
    if name == "linear" and weight and isinstance(weight[0], Node) and "known" in weight[0].meta:
        return [weight[0]]  # An input of another dtype raises.
    if _takes_after_input(node) or ops.is_reshape(node) or name in ("index_select", "layer_norm"):
        return [_first_tensor(node)]
    return _operands(node)


def _takes_after_input(node: Node) -> bool:
    name = ops.op_name(node)
    return name == "linear" or (name in ops.POINTWISE and len(node.all_input_nodes) <= 1)


def _stays_with_input(node: Node) -> bool:
    name = ops.op_name(node)
    reduces = name == "max" and len(node.all_input_nodes) == 1
    return _takes_after_input(node) or reduces or name in _STAYS or bool(node.meta.get("norm"))


def _operands(node: Node) -> list[Node]:
    """Of arithmetic in which all else is a real number, which never changes a floating dtype."""
    plain = all(type(arg) in (Node, int, float) for arg in node.args) and not node.kwargs
    if ops.op_name(node) not in ops.ARITHMETIC or not plain or not node.all_input_nodes:
        raise Unknown
    return node.all_input_nodes


def _first_tensor(node: Node) -> Node:
    args = node.args[1:] if node.target is ops.invoke else node.args
    if not args or not isinstance(args[0], Node):
        raise Unknown
    return args[0]


def _given_tensor(guards: Guards, node: Node) -> Known:
    known = _value(guards, node) if "known" in node.meta else None
    if known is None or not isinstance(known.value, Tensor):
        raise Unknown
    return known


def _apply(guards: Guards, function: Any, args: list[Known]) -> Known:
    return _call(guards, Known(guards.constant(function), function), args)


def _call(guards: Guards, function: Known, args: list[Known]) -> Known:
    template = "{0}(" + ", ".join(f"{{{index + 1}}}" for index in range(len(args))) + ")"
    source = guards.source(template, function.source, *(arg.source for arg in args))
    return Known(source, function.value(*(arg.value for arg in args)))


def _broadcast(a: torch.Size, b: torch.Size) -> torch.Size:
    """Where they do not fit, the op itself raises."""
    return torch.Size([n if m == 1 else m for m, n in zip_longest(a[::-1], b[::-1], fillvalue=1)][::-1])


def _reversed(whole: torch.Size) -> torch.Size:
    return whole[::-1]


def _multiplied(a: torch.Size, b: torch.Size) -> torch.Size:
    """A vector has no dimension of rows, and gives none."""
    return torch.Size([*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[-1:] * (len(b) > 1)])


def _summed(equation: str, a: torch.Size, b: torch.Size) -> torch.Size:
    """Sizes of 1 broadcast."""
    operands, result = equation.replace(",", "").split("->")
    sizes = dict(sorted(zip(operands, (*a, *b), strict=True), key=lambda pair: pair[1] != 1))
    return torch.Size([sizes[letter] for letter in result])


def _selected(table: torch.Size, axis: int, index: torch.Size) -> torch.Size:
    sizes = list(table)
    sizes[axis] = index.numel()
    return torch.Size(sizes)


def _gathered(table: torch.Size, index: torch.Size) -> torch.Size:
    return index + table[1:]


def _as_shape(sizes: Any) -> torch.Size:
    return torch.Size(sizes if isinstance(sizes, (tuple, list)) else [sizes])


def _joined(axis: int, *shapes: torch.Size) -> torch.Size:
    sizes = list(shapes[0])
    sizes[axis] = sum(part[axis] for part in shapes)
    return torch.Size(sizes)


def _rearranged(name: str, whole: torch.Size, *args: Any) -> torch.Size:
    empty = torch.empty(whole, device="meta")
    return (empty[args[0]] if name == "getitem" else getattr(empty, name)(*args)).shape


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)
