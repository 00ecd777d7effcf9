"""Builds the fx graph of a trace, and turns what the traced code asks about a proxy into guards.

Keys of ``node.meta``:

- ``known``: the source and present value of an input or attribute; ``late`` if read after an opaque call
- ``tensor``: surely a tensor; ``pure``: a size or the like, found without touching a tensor's values
- ``unseen``: from code that was not traced, so it may even be None
- ``name``: the qualified name of a parameter or module; ``why``: why a module is opaque
- ``in_region``: made inside a ``with`` statement for a grad mode or autocast
- ``tame``: a call, as of one of PyTorch's own modules, that changes no tensor which another op could take
- ``hooked``: an opaque call that runs a user's hook, and so may change anything
- ``describes``: on a module that is read late, the keys for its call
- ``callee``: the call of another optimized method within which the node was made
- ``reworded``: an error here would meet a handler that raises, so the original is run for that
- ``stack``: the functions and lines that made it, outermost first
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.fx import Graph, Node

from mlpfuse.capture import bytecode, patches
from mlpfuse.capture.guards import Guards, Source, Untraceable
from mlpfuse.capture.tracebacks import Position
from mlpfuse.capture.tracer import metadata
from mlpfuse.capture.tracer.node_proxy import NodeProxy
from mlpfuse.capture.tracer.object_proxy import (
    Frozen,
    Namespace,
    ObjectProxy,
    is_constant,
    is_record,
    is_singleton,
    referent,
)
from mlpfuse.capture.tracer.reach import Reach
from mlpfuse.match import ops

MAX_NODES = 10_000
MAX_KEYS = 256  # Tensors used as keys, each of which is looked at in every call.
_FEW_KEYS = 6  # Up to here, a test of each pair is faster than a set.
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_BRANCHES = ("not {0}", "{0}")
_GIVES_TRUTH = {"item", "tolist", "equal", "allclose", "is_nonzero", "is_same_size"}
_GIVES_TENSOR = ops.SAME_SHAPE | ops.RESHAPES | ops.ARITHMETIC
_GIVES_TENSOR |= (
    ops.CONVOLUTIONS | ops.FILLED | {"new_ones", "renormed", "index_select", "index_add", "scatter_add"}
)
_GIVES_TENSOR |= {"linear", "addmm", "matmul", "cat", "stack", "permute", "transpose", "sum", "mean"}
_MAY_BE_FUSED = _GIVES_TENSOR | {"mm", "t", "chunk", "split", "glu", "getitem", "reciprocal"}
_MAY_BE_FUSED |= {"bmm", "baddbmm", "einsum", "expand_as", "expand", "repeat"}


class Recorder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.guards = Guards()
        self.nodes: list[Node] = []
        self.givens: list[Node] = []  # Also those that were taken back.
        self.callee: object | None = None
        self.unseen_nodes: list[Node] = []
        self.unsettled_nodes: list[Node] = []
        self.reach = Reach(self.guards)
        self.regions = 0
        self._keys: dict[Source, int] = {}  # The tensors that were hashed.
        # What an attempt takes back.
        self.journals: list[dict[Any, Any]] = [
            self.guards.all,
            self._keys,
            *self.reach.journals,
            self.guards.derived,
        ]

    # Making nodes

    def given(self, op: str, source: Source, value: Any, **meta: Any) -> NodeProxy:
        """An input or an attribute, read anew at each call."""
        meta |= {"known": metadata.Known(source, value), "late": bool(self.reach.calls)}
        proxy = self._add(op, "value", (), {}, meta)
        self.givens.append(proxy._node)
        return proxy

    def late(self, source: Source, describes: dict[str, Any]) -> NodeProxy:
        """An attribute that an opaque call may have set to anything."""
        proxy = self.given("get_attr", source, None, unseen=True, describes=describes)
        self.unseen_nodes.append(proxy._node)
        self._check_running_code()
        return proxy

    def function(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **meta: Any
    ) -> NodeProxy:
        return self._answer(self._add("call_function", target, args, kwargs or {}, meta))

    def method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any) -> NodeProxy:
        if name in ("new_zeros", "new_ones") and not kwargs and not self.reach.calls:
            with contextlib.suppress(metadata.Unknown):
                like, size = metadata.without_layers(self.guards, *self._argument(tuple(args)))
                args = self.given("get_attr", *like, tensor=True), self.given("get_attr", *size, pure=True)
        return self._answer(self._add("call_method", name, args, kwargs, meta))

    def _answer(self, proxy: NodeProxy) -> Any:
        node = proxy._node
        name = ops.op_name(node)
        if node.meta.get("pure") and (name in metadata.SINGLETONS or name == "device"):
            return self.singleton(proxy)
        if name in ("size", "getitem") and (width := self._layer_width(node)):
            return width
        if name in ("dim", "ndim") and node.meta.get("pure") and "known" not in node.all_input_nodes[0].meta:
            with contextlib.suppress(Untraceable, Exception):  # As a number, so that an axis is one too.
                return self.settle(proxy)
        if name in _GIVES_TRUTH:
            self.unsettled_nodes.append(node)
            self._check_running_code()
        if name in ops.CASTS and self._casts_to_own_dtype(node):
            given = node.all_input_nodes[0]
            self.graph.erase_node(self.nodes.pop())
            return NodeProxy(self, given)
        return proxy

    def _layer_width(self, read: Node) -> int | None:
        """As a number, so that code which cuts a layer's output by it is a gate like any other."""
        try:
            source, width = metadata.layer_width(self.guards, read)
        except metadata.Unknown:
            return None
        read.meta["pure"] = True
        self.guards.require("{0} == {1}", source, int(width))
        return int(width)

    def _casts_to_own_dtype(self, cast: Node) -> bool:
        """PyTorch then returns the tensor itself, so the cast need not end a chain."""
        wanted = [*cast.args[1:], *cast.kwargs.values()] or [_DTYPES.get(ops.op_name(cast))]
        given = cast.all_input_nodes[0]
        if len(wanted) != 1 or type(wanted[0]) is not torch.dtype or "known" in given.meta:
            return False
        try:
            source, tensor = metadata.ancestor(self.guards, given, "dtype")
        except metadata.Unknown:
            return False
        self.guards.require("{0}.dtype is {1}", source, tensor.dtype)
        return tensor.dtype is wanted[0]

    def operator(self, function: Callable[..., Any], *args: Any) -> Any:
        if any(isinstance(arg, list) for arg in args) and function is not operator.getitem:
            return function(*map(self.settle, args))  # As in [1] * x.dim(), which is then written to.
        proxy = self.function(function, args)
        if type(proxy) is int:
            return proxy
        inputs = proxy._node.all_input_nodes
        proxy._node.meta["pure"] = all(node.meta.get("pure") for node in inputs)
        proxy._node.meta["tensor"] = any(node.meta.get("tensor") for node in inputs)
        return self.singleton(proxy) if proxy._node.meta["pure"] and function in _COMPARISONS else proxy

    def unseen(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **meta: Any
    ) -> NodeProxy:
        """A result that may be anything."""
        proxy = self.function(target, args, kwargs, unseen=True, **meta)
        self.unseen_nodes.append(proxy._node)
        self._check_running_code()
        return proxy

    def singleton(self, proxy: NodeProxy) -> Any:
        """A dtype, a layout or a truth value. Code tests these with ``is``, so give the real one."""
        try:
            return self.decide(proxy) if proxy._node.target in _COMPARISONS else self.settle(proxy)
        except Untraceable:
            self.unsettled_nodes.append(proxy._node)
            self._check_running_code()
            return proxy

    def opaque(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **meta: Any) -> NodeProxy:
        """A call that the rewritten code makes just as the original does."""
        if _holds_own_container((*args, *kwargs.values())):
            raise Untraceable("hands a list or dict of its own to code that cannot be traced")
        proxy = self.unseen(ops.invoke, (callee, *args), kwargs, **meta)
        self.reach.add(proxy._node)
        return proxy

    def output(self, result: Any) -> None:
        self.graph.output(self._argument(result))
        self._keep_keys_apart()

    def enter_region(self, manager: NodeProxy) -> None:
        if not manager._node.meta.get("region"):
            raise Untraceable("has a with statement for something other than a grad mode or autocast")
        self.function(ops.enter, (manager,))

    def leave_region(self, manager: NodeProxy) -> None:
        self.regions -= 1
        self.function(ops.leave, (manager,))

    def _add(
        self, op: str, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], meta: dict[str, Any]
    ) -> NodeProxy:
        if len(self.nodes) >= MAX_NODES:
            raise Untraceable(f"runs more than {MAX_NODES:,} operations")
        inputs = self._argument(tuple(args)), self._argument(dict(kwargs))
        if op == "get_attr":  # Graph.get_attr looks for an owning module, and there is none.
            node = self.graph.create_node(op, target, name=f"n{len(self.nodes)}")
        else:
            node = self.graph.create_node(op, target, *inputs, name=f"n{len(self.nodes)}")
        node.meta.update(meta, callee=self.callee, in_region=self.regions > 0)
        if op.startswith("call"):
            self._guard_against_patches(node)
            node.meta["stack"] = tuple(map(_position, self._frames()))[::-1]
        if ops.op_name(node) in _GIVES_TENSOR:
            node.meta["tensor"] = op == "call_function" or node.all_input_nodes[0].meta.get("tensor")
        self.nodes.append(node)
        return NodeProxy(self, node)

    def _guard_against_patches(self, node: Node) -> None:
        if ops.op_name(node) not in _MAY_BE_FUSED or all(
            arg.meta.get("pure") for arg in node.all_input_nodes
        ):
            return
        patches.hide_if_patched(node)
        for owner, name in patches.lookups(node):
            source = self.guards.attribute(self.guards.constant(owner), name)
            self.guards.require(
                "{0} is {1}", source, getattr(owner, name), portable=False, loose=not ops.op_name(node)
            )

    def _argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is NodeProxy:
            return value._node
        if kind is ObjectProxy or isinstance(value, Frozen):
            seen = referent(value)
            node = self.given("get_attr", seen.source, seen.real, name=seen.name)._node
            node.meta["late"] = False  # An object that a call could have replaced gets no such proxy.
            return node
        if kind in (tuple, list):
            return kind(map(self._argument, value))
        if kind is dict and all(map(is_constant, value)):
            return {key: self._argument(item) for key, item in value.items()}
        if is_record(kind):
            return self.function(kind, value, tame=True)._node
        if kind is OrderedDict and not vars(value):
            return self.function(OrderedDict, (dict(value),))._node
        if kind is slice:
            return slice(*map(self._argument, (value.start, value.stop, value.step)))
        if kind is torch.Size:
            return self.given("get_attr", self.guards.constant(value), value, pure=True)._node
        if is_constant(value):
            return value
        raise Untraceable(f"passes on a {kind.__name__}")

    # Answering questions

    def propagate(self, node: Node) -> metadata.Known:
        try:
            return metadata.propagate(self.guards, node)
        except metadata.Unknown:
            what = "the shape or type" if node.meta.get("pure") else "the values"
            raise Untraceable(f"depends on {what} of a tensor that it computes") from None

    def settle(self, value: Any) -> Any:
        """The present value of a size or the like, on which the trace then depends."""
        if type(value) in (tuple, list):
            return type(value)(map(self.settle, value))
        if type(value) is not NodeProxy:
            return value
        source, known = self._propagate_plain(value)
        known = _concrete(known)
        self.guards.require("{0} == {1}", source, known, loose=is_singleton(known))
        return known

    def decide(self, condition: NodeProxy) -> bool:
        source, known = self._propagate_plain(condition)
        truth = bool(known)
        self.guards.require(_BRANCHES[truth], source)
        return truth

    def identity(self, proxy: NodeProxy) -> int:
        """A tensor's hash. Tied weights share one, so a set compares them, and that ends the trace."""
        if "known" not in proxy._node.meta:
            return id(proxy._node)
        source, tensor = self.propagate(proxy._node)
        if source not in self._keys and len(self._keys) >= MAX_KEYS:
            raise Untraceable(f"uses more than {MAX_KEYS} tensors as keys, as parameters() does")
        return self._keys.setdefault(source, id(tensor))

    def _keep_keys_apart(self) -> None:
        """Weights that are tied later would drop out of ``named_parameters()``."""
        require, firsts = self.guards.require, dict[int, Source]()
        for source, key in self._keys.items():
            if firsts.setdefault(key, source) is not source:
                require("{0} is {1}", source, firsts[key], loose=False)
        if len(firsts) <= _FEW_KEYS:
            for pair in itertools.combinations(firsts.values(), 2):
                require("{0} is not {1}", *pair)
        else:  # Dynamo would tie its graph to each id, and does not notice tying in the original either.
            ids = ", ".join(f"id({{{index}}})" for index in range(len(firsts)))
            require("len({{" + ids + "}}) == " + str(len(firsts)), *firsts.values(), portable=False)

    def _propagate_plain(self, proxy: NodeProxy) -> metadata.Known:
        if not proxy._node.meta.get("pure"):
            raise Untraceable("depends on the values of a tensor")
        return self.propagate(proxy._node)

    def check_identity_tests(
        self, code: Any, variables: Mapping[str, Any], offset: int, *, nested: bool = False
    ) -> None:
        """``is`` takes a branch without asking the proxy, so none that could be wrong may lie ahead."""
        for test in bytecode.facts(code, nested).tests:
            if test.until > offset and (self.unseen_nodes or (self.unsettled_nodes and not test.for_none)):
                value = variables.get(test.parameter or "")
                meta = value._node.meta if type(value) is NodeProxy else None
                sure = meta is None or (test.for_none and meta.get("tensor") and not meta.get("late"))
                if test.parameter is None or not sure:
                    raise Untraceable("tests with `is` a value that only the real call can give")

    def _check_running_code(self) -> None:
        for frame in self._frames():
            nested = frame.f_code is not frame.f_globals.code  # type: ignore[attr-defined]
            self.check_identity_tests(frame.f_code, frame.f_locals, frame.f_lasti, nested=nested)

    def _frames(self) -> Iterator[FrameType]:
        """Those of traced code, innermost first."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if type(frame.f_globals) is Namespace:
                yield frame
            frame = frame.f_back

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Leave no nodes or guards behind if the block fails."""
        lists = (self.nodes, self.unseen_nodes, self.unsettled_nodes, self.reach.calls)
        lengths = [len(each) for each in lists]
        sizes = [len(journal) for journal in self.journals]
        regions = self.regions
        try:
            yield
        except (Untraceable, Exception):
            dropped = itertools.islice(reversed(self.guards.all.values()), len(self.guards.all) - sizes[0])
            self.guards.dead_ends += [guard for guard in dropped if guard.template in _BRANCHES][:2]
            for node in reversed(self.nodes[lengths[0] :]):
                self.graph.erase_node(node)
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            for journal, size in zip(self.journals, sizes, strict=True):
                while len(journal) > size:
                    journal.popitem()
            self.regions = regions
            raise

    @contextlib.contextmanager
    def inside_optimized_call(self) -> Iterator[None]:
        """Note on the nodes that this call would find its own chains if left to itself."""
        outer = self.callee
        self.callee = outer or object()
        try:
            yield
        finally:
            self.callee = outer

    def leave_errors_to_original(self, first: int) -> None:
        """For the nodes from this one on. The original starts over, so nothing may have changed by then."""
        if any(map(ops.has_effect, self.nodes)):
            raise Untraceable("has a try statement, after an op in place or an untraced call")
        for node in self.nodes[first:]:
            node.meta["reworded"] = True

    def drop_unused_reads(self) -> None:
        """A size that only a branch looked at lives on in the guards, and must not count as a user."""
        for node in reversed(self.nodes):
            idle = node.meta.get("pure") or node.meta.get("method") or node.op == "get_attr"
            if node.target is operator.getitem and node.all_input_nodes[0].target is ops.unpack:
                idle = True
            # A read that no guard repeats may be there for the error that it raises.
            tried = node.meta.get("reworded") and node.op != "get_attr" and node not in self.guards.derived
            if idle and not node.users and not tried:
                self.graph.erase_node(node)


def _position(frame: FrameType) -> Position:
    variables: Any = frame.f_globals
    return Position(frame.f_code, frame.f_lasti, frame.f_lineno, variables.real, id(frame.f_code))


def _holds_own_container(values: Sequence[Any]) -> bool:
    return any(
        type(value) in (list, dict, OrderedDict)
        or (issubclass(type(value), tuple) and _holds_own_container(value))
        for value in values
    )


def _concrete(value: Any) -> Any:
    """Under ``torch.compile`` a size may be symbolic."""
    if isinstance(value, tuple):
        return type(value)([_concrete(item) for item in value])
    plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return plain(value) if plain else value
