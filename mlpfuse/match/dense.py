"""Recognises a dense layer, however it is written: ``F.linear``, ``addmm`` or ``x @ W + b``."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from mlpfuse.match import ops, vectors
from mlpfuse.match.worklist import need, solve

_KEEPS_SHAPE = ops.POINTWISE | ops.CASTS | {"data", "normalize", "softmax", "triu", "tril"}
_KEEPS_SHAPE |= {"_weight_norm", "renormed"}


@dataclass(frozen=True)
class Dense:
    nodes: tuple[Node, ...]  # The matmul, then the sum if the bias is added apart.
    x: Node
    weight: Node
    transposed: bool  # The weight node is (in, out).
    bias: Node | None
    n_in: int
    n_out: int
    name: str
    ranks: tuple[int, ...] = ()  # Of the inputs that a bias with leading dimensions fits. Empty for any.
    members: int = 0  # Of an ensemble, whose weights are stacked.

    @property
    def out(self) -> Node:
        return self.nodes[-1]


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a weight could be a dense layer's or a 1x1 convolution's."""
    return len(shape) > 1 and all(size == 1 for size in shape[2:])


def as_dense(node: Node) -> Dense | None:
    name = ops.op_name(node)
    if name == "linear":
        x, weight, bias = (ops.argument(node, i, key) for i, key in enumerate(("input", "weight", "bias")))
    elif name == "addmm" and len(node.args) == 3 and not node.kwargs and not ops.is_in_place(node):
        bias, x, weight = node.args
    elif name in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        (x, weight), bias = node.args, None
    else:
        return None
    transposed = name != "linear"
    shape = fixed_shape(weight, inputs=not transposed)
    if not isinstance(x, Node) or shape is None or len(shape) != 2 or 0 in shape or "out" in node.kwargs:
        return None
    n_out, n_in = shape[::-1] if transposed else shape
    while _is_transpose(weight) and not weight.meta.get("in_region"):  # Under no_grad it cuts the gradient.
        weight, transposed = weight.args[0], not transposed
    if bias is not None and fixed_shape(bias, inputs=True) != (n_out,):
        return None
    dense = Dense((node,), x, weight, transposed, bias, n_in, n_out, layer_name(weight))
    return _with_added_bias(dense) if bias is None else dense


def as_convolution(node: Node) -> Dense | None:
    """One with a kernel of size 1, which is a dense layer over the channels."""
    if ops.op_name(node) not in ops.CONVOLUTIONS:
        return None
    x, weight, bias = (ops.argument(node, i, key) for i, key in enumerate(("input", "weight", "bias")))
    shape = fixed_shape(weight)
    if not isinstance(x, Node) or not shape or set(shape[2:]) != {1} or 0 in shape:
        return None
    for position, keyword, plain in ((3, "stride", 1), (4, "padding", 0), (6, "groups", 1)):
        given = ops.argument(node, position, keyword, plain)
        same = (
            set(given) == {plain} if isinstance(given, (tuple, list)) else given in (plain, "valid", "same")
        )
        if not same:
            return None
    if len(shape) != 2 + int(ops.op_name(node)[4]) or (bias is not None and fixed_shape(bias) != shape[:1]):
        return None
    return Dense((node,), x, weight, False, bias, shape[1], shape[0], layer_name(weight))


def input_of(matmul: Node) -> Node:
    """Read from the node itself, since rewriting an earlier chain may have replaced it."""
    return ops.argument(matmul, int(ops.op_name(matmul) in ("addmm", "baddbmm", "einsum")), "input")


def _with_added_bias(dense: Dense) -> Dense:
    matmul = dense.out
    if len(matmul.users) == 1:
        (user,) = matmul.users
        others = [arg for arg in user.args if arg is not matmul]
        plain = ops.op_name(user) == "add" and not user.kwargs and len(others) == 1
        keeps_bias = user.args[:1] == (matmul,) or not ops.is_in_place(user)
        if plain and keeps_bias and isinstance(others[0], Node):
            bias = vectors.behind(others[0], user)
            if fixed_shape(bias.node) == (dense.n_out,):
                return replace(dense, nodes=(matmul, user), bias=bias.node, ranks=bias.ranks)
    return dense


def example(node: Node) -> Any:
    """The tensor that an input or attribute had when it was traced, by us or by Dynamo."""
    return node.meta["known"].value if "known" in node.meta else node.meta.get("example_value")


def fixed_shape(node: object, *, inputs: bool = False) -> tuple[int, ...] | None:
    """The shape of a parameter or buffer, or a simple function of such. With ``inputs``, of an input too."""
    return solve(lambda: _shape(node, inputs))


def _shape(node: object, inputs: bool) -> tuple[int, ...] | None:
    if not isinstance(node, Node):
        return None
    return need(node.meta, f"fixed_shape_{inputs}", lambda: _derive_shape(node, inputs))


def _derive_shape(node: Node, inputs: bool) -> tuple[int, ...] | None:
    if node.op in ("placeholder", "get_attr"):
        value = example(node)
        if not isinstance(value, Tensor) or value.is_nested or nn.parameter.is_lazy(value):
            return None
        owned = node.op == "get_attr" or node.meta.get("owned")
        return tuple(value.shape) if (owned or inputs) and all(type(n) is int for n in value.shape) else None
    name = ops.op_name(node)
    if name in ("arange", "linspace", "logspace", "tensor"):
        return _length(node)
    if not node.args or ops.is_in_place(node):
        return None
    if name in _KEEPS_SHAPE or _is_transpose(node):
        shape = _shape(node.args[0], inputs)
        return shape if shape is None or name in _KEEPS_SHAPE else shape[::-1]
    if name not in ops.ARITHMETIC:
        return None
    shapes = [_shape(arg, inputs) for arg in node.all_input_nodes if not arg.meta.get("pure")]
    if not shapes or None in shapes:
        return None
    return tuple(map(max, zip_longest(*(shape[::-1] for shape in shapes if shape), (), fillvalue=1)))[::-1]


def _length(factory: Node) -> tuple[int] | None:
    """Of a range or a list that the code makes from constants."""
    if ops.op_name(factory) == "tensor":
        items = ops.argument(factory, 0, "data")
        plain = isinstance(items, (tuple, list)) and {*map(type, items)} <= {int, float}
        return (len(items),) if plain else None
    if ops.op_name(factory) != "arange":
        steps = ops.argument(factory, 2, "steps")
        return (steps,) if type(steps) is int else None
    named = [key for key in ("start", "end", "step")[len(factory.args) :] if key in factory.kwargs]
    bounds: Any = (*factory.args, *map(factory.kwargs.get, named))
    plain = {*map(type, bounds)} == {int} and {*factory.kwargs} <= {"dtype", "device", *named}
    return (len(range(*bounds)),) if plain and "step" not in named[:2] and bounds[2:] != (0,) else None


def origins(node: Node) -> list[Node]:
    """The parameters, buffers and inputs that a weight is made from."""
    waiting, seen = [node], dict[Node, None]()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen[node] = None
            waiting += [arg for arg in reversed(node.all_input_nodes) if not arg.meta.get("pure")]
    return [one for one in seen if one.op in ("placeholder", "get_attr") and isinstance(example(one), Tensor)]


def _is_transpose(node: Node) -> bool:
    name = ops.op_name(node)
    if name == "permute":
        order = node.args[1] if len(node.args) == 2 else node.args[1:]
        return isinstance(order, (tuple, list)) and tuple(order) in ((1, 0), (-1, -2), (1, -2), (-1, 0))
    if name == "transpose":
        return node.args[1:] in ((0, 1), (1, 0), (-1, -2), (-2, -1)) and not ops.is_in_place(node)
    return name in ("t", "T", "mT") and not ops.is_in_place(node)


def layer_name(weight: Node) -> str:
    matrices = sorted(origins(weight), key=lambda origin: not isinstance(example(origin), nn.Parameter))
    name = matrices[0].meta.get("name", "") if matrices else ""
    return re.sub(r"(^|\.)(weight|weight_v|parametrizations\.weight\.original\d*)$", "", name)
