"""The proxy for a value that differs from call to call: what is done to it becomes a node of the graph."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.fx import Node

from mlpfuse.capture import bytecode
from mlpfuse.capture.guards import SideEffect, Untraceable
from mlpfuse.capture.tracer import metadata
from mlpfuse.match import ops

_VIEWS = frozenset({"T", "mT", "data", "real", "imag"})
_METADATA_WRITERS = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "resize_as_", "as_strided_", "set_", "detach_"}
    | {"requires_grad_", "swapaxes_", "swapdims_"}
)


class Recording(Protocol):
    """What turns the uses of a proxy into nodes and guards."""

    def function(self, target: Any, args: Sequence[Any], **meta: Any) -> NodeProxy: ...
    def method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any) -> NodeProxy: ...
    def operator(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def unseen(self, target: Any, args: Sequence[Any]) -> NodeProxy: ...
    def opaque(
        self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any
    ) -> NodeProxy: ...
    def enter_region(self, manager: NodeProxy) -> None: ...
    def leave_region(self, manager: NodeProxy) -> None: ...
    def propagate(self, node: Node) -> metadata.Known: ...
    def settle(self, value: Any) -> Any: ...
    def decide(self, condition: NodeProxy) -> bool: ...
    def identity(self, proxy: NodeProxy) -> int: ...


class NodeProxy:
    """A tensor, a size, or the result of a call that is not traced into."""

    __slots__ = ("_node", "_recorder")
    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the operation to us.

    _node: Node
    _recorder: Recording

    def __init__(self, recorder: Recording, node: Node) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_node", node)

    def __getattr__(self, name: str) -> Any:
        recorder, meta = self._recorder, self._node.meta
        if name.startswith("__"):
            raise Untraceable(f"passes a tensor to code that asks for {name}")
        if meta.get("pure"):
            if name == "numel" or callable(getattr(recorder.propagate(self._node).value, name)):
                return lambda *args: recorder.method(name, (self, *args), {}, pure=True)
            return recorder.function(getattr, (self, name), pure=True)
        if name in _METADATA_WRITERS or name == "backward":
            raise SideEffect(f"calls {name}() on a tensor")
        pure = name in metadata.METADATA
        if callable(getattr(Tensor, name, None)):
            if meta.get("tensor"):
                return lambda *args, **kwargs: recorder.method(name, (self, *args), kwargs, pure=pure)
            # A method of a tensor, or a field such as the values of topk or the mean of a distribution.
            return recorder.function(getattr, (self, name), method=True, unseen=meta.get("unseen"))
        if pure or name in _VIEWS:
            return recorder.function(getattr, (self, name), pure=pure)
        if meta.get("tensor"):
            raise Untraceable(f"reads .{name} of a tensor")
        return recorder.unseen(getattr, (self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise SideEffect(f"assigns .{name} of a tensor")

    def __call__(self, *args: Any, **kwargs: Any) -> NodeProxy:
        if not self._node.meta.get("method"):
            return self._recorder.opaque(self, args, kwargs, **self._node.meta.get("describes", {}))
        owner, name = NodeProxy(self._recorder, self._node.all_input_nodes[0]), str(self._node.args[1])
        return self._recorder.method(name, (owner, *args), kwargs, pure=name in metadata.METADATA)

    def __getitem__(self, key: Any) -> NodeProxy:
        if self._node.meta.get("unseen"):
            return self._recorder.unseen(operator.getitem, (self, key))
        return self._recorder.operator(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recorder.function(operator.setitem, (self, key, value))

    def __iter__(self) -> Iterator[NodeProxy]:
        count = bytecode.unpack_count(sys._getframe(1))
        if count is None:
            return iter([self[index] for index in range(len(self))])
        items = self._recorder.function(ops.unpack, (self, count))
        items._node.meta |= {key: self._node.meta.get(key) for key in ("unseen", "tensor")}  # For its items.
        source = self if self._node.meta.get("pure") else items
        return iter([source[index] for index in range(count)])

    def __len__(self) -> int:
        return self._recorder.settle(self._recorder.function(len, (self,), pure=True))

    def __bool__(self) -> bool:
        return self._recorder.decide(self)

    def __hash__(self) -> int:
        recorder = self._recorder
        return hash(recorder.settle(self)) if self._node.meta.get("pure") else recorder.identity(self)

    def __format__(self, spec: str) -> str:
        return format(self._recorder.settle(self), spec)

    def __enter__(self) -> None:
        self._recorder.enter_region(self)

    def __exit__(self, *error: object) -> None:
        self._recorder.leave_region(self)


def _settled(convert: Any) -> Callable[[NodeProxy], Any]:
    return lambda self: convert(self._recorder.settle(self))


def _forward(function: Callable[..., Any]) -> Callable[..., NodeProxy]:
    return lambda self, *other: self._recorder.operator(function, self, *other)


def _reflected(function: Callable[..., Any]) -> Callable[..., NodeProxy]:
    return lambda self, other: self._recorder.operator(function, other, self)


def _augmented(function: Callable[..., Any], in_place: Callable[..., Any]) -> Callable[..., NodeProxy]:
    def apply(self: NodeProxy, other: Any) -> NodeProxy:
        return self._recorder.operator(function if self._node.meta.get("pure") else in_place, self, other)

    return apply


for _name, _convert in {
    "int": int,
    "float": float,
    "index": operator.index,
    "str": str,
    "repr": repr,
}.items():
    setattr(NodeProxy, f"__{_name}__", _settled(_convert))
for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "matmul"):
    setattr(NodeProxy, f"__{_name}__", _forward(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    setattr(NodeProxy, f"__{_name}__", _forward(_function))
    setattr(NodeProxy, f"__r{_name}__", _reflected(_function))
    setattr(NodeProxy, f"__i{_name}__", _augmented(_function, getattr(operator, f"i{_name}")))
