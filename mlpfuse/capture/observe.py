"""Watches a real call, to count each layer's work and to show the chains in methods that cannot be traced."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from mlpfuse.capture import stubs
from mlpfuse.capture.tracer.recorder import MAX_NODES
from mlpfuse.match import ops
from mlpfuse.match.chains import find_chains
from mlpfuse.match.match import Match
from mlpfuse.match.stacked import as_layer

_LAYER_CODE = [kind.forward.__code__ for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]


class Observer(TorchFunctionMode):
    """Writes down the tensor ops that run under it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._graph = Graph()
        self._elements: dict[Node, int] = {}
        self._counted: Counter[str] = Counter()  # The FLOPs that need no look at the graph.
        self._modules = {id(module): name for name, module in model.named_modules()}
        self._nodes: Any = WeakTensorKeyDictionary()
        self._names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}

    def watch(self, call: Callable[[], object]) -> None:
        debugger = sys.gettrace()
        sys.settrace(None)  # It would stop in a call that the user never made.
        try:
            with self:
                call()
        finally:
            sys.settrace(debugger)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        gives_tensors = isinstance(result, Tensor) or (type(result) is tuple and func != Tensor.stride)
        if gives_tensors and len(self._graph.nodes) < MAX_NODES:
            self._record(func, args, kwargs or {}, result)
        return result

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs: Any = map_aggregate((tuple(args), kwargs), self._node)
        if ops.is_torch_op(func):
            node = self._graph.call_function(func, *inputs)
        else:  # A method, an operator, or the getter of a property such as T.
            owner = getattr(func, "__self__", None) if getattr(func, "__name__", "") == "__get__" else func
            name = getattr(owner, "__name__", "other").strip("_" if func.__name__.startswith("__") else "")
            node = self._graph.call_method(name, *inputs)
        if ops.op_name(node) in ("linear", "addmm", "matmul", "mm"):
            node.meta["calls"] = list(_optimized_calls(sys._getframe()))
            node.meta["functions"] = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if isinstance(result, Tensor):
            self._nodes[result] = node
            weight = args[1] if len(args) > 1 and ops.op_name(node) in ("linear", *ops.CONVOLUTIONS) else None
            # A layer's weight may be tied to another's or computed, so it goes by the module that runs it.
            if weight is not None and set(weight.shape[2:]) <= {1} and (name := self._running_layer()):
                self._counted[name] += 2 * weight.shape[1] * result.numel()
            else:
                self._elements[node] = result.numel()
        elif func is nn.functional.multi_head_attention_forward:
            query, key, value, width, *rest = args
            name = self._names.get(id(rest[7]), "").removesuffix(".weight")
            self._counted[name] += 2 * width * query.numel()
            self._counted[""] += 2 * width * (query.numel() + key.numel() + value.numel())

    def _running_layer(self) -> str | None:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code in _LAYER_CODE:
                return self._modules.get(id(frame.f_locals["self"]))
        return None

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            node = self._nodes[value] = self._graph.placeholder("given")
            if id(value) in self._names:
                node.meta.update(name=self._names[id(value)], example_value=value, owned=True)
        return self._nodes[value]

    def flops(self) -> Counter[str] | None:
        """Of each dense layer that ran, by name. None where there were too many ops to write down."""
        if len(self._graph.nodes) >= MAX_NODES:
            return None
        found = self._counted.copy()
        for node, elements in self._elements.items():
            if dense := as_layer(node):
                found[dense.name] += 2 * dense.n_in * elements
        return found

    def chains(self, skipped: Callable[[str], bool]) -> Iterator[tuple[Match, nn.Module, str]]:
        """Each with the innermost optimized method that ran all of it."""
        for match in find_chains(self._graph, skipped):
            matmuls = [dense.nodes[0] for dense in match.denses]
            for call in matmuls[0].meta["calls"]:
                if all(any(call[0] is other[0] for other in node.meta["calls"]) for node in matmuls):
                    yield match, call[1], call[2]
                    break


def _optimized_calls(frame: FrameType | None) -> Iterator[tuple[FrameType, nn.Module, str]]:
    while frame is not None:
        if call := stubs.call_in(frame):
            yield frame, *call
        frame = frame.f_back
