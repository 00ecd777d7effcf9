"""The registered ops that carry fused kernels through ``torch.compile``.

``mlpfuse::run`` is one forward or backward of a runner. ``mlpfuse::route`` only stands for a route in
Dynamo's graph, and dissolves into those and torch ops. Each is told what to do by a key, which is the same in
every process for the same kernels, so that compiled graphs can be cached. ``mlpfuse::copy`` is a clone that
no compiler can drop.

None changes its arguments. The statistics of BatchNorm's batch, which a runner writes, follow the outputs.
Given seeds in place of its masks, a forward draws those and gives them next, since each further op would
cost as much host time as a few launches. It is a function of its arguments, so a compiler may repeat it.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import math
from collections import Counter
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from mlpfuse import backends, private
from mlpfuse.backends.autograd import Fused, all_dense, dense
from mlpfuse.backends.device import on_device
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, NODES
from mlpfuse.ir.ops.pooling import pooled_channels
from mlpfuse.ir.reference import DTYPES, shaped
from mlpfuse.runtime.arrange import positions, shared, with_columns
from mlpfuse.runtime.route import Route, Run, in_turn
from mlpfuse.runtime.runners import Request, runner_for

#: What ran inside compiled graphs, by backend. Backward passes count as "<backend> backward".
calls: Counter[str] = Counter()

_routes: dict[str, tuple[Run, int, Graph]] = {}
_segments: dict[str, _ThroughOp] = {}


def _key(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class _ThroughOp(Fused):
    """The same autograd node, whose launches a tracer can record."""

    frees_inputs = False

    def __init__(self, request: Request) -> None:
        super().__init__(runner_for(request, may_prepare=False))
        runner, self.backend = self.runner, request.backend
        # A compiled graph saves, and so checks for changes in place, only what its backward takes.
        self.reads, self.shows_output = self.kept, self.keeps_output
        revision = backends.get(request.backend).revision
        self.key = _key(request, revision, self.reads, self._inputs, runner.saves)
        _segments[self.key], self.forward = self, self._forward
        read = len(self.workload.graph.outputs)
        saved = read + len(self.reads)
        #: Where the gradients, and what the runner reads and saved, are among the backward's tensors.
        self._parts = (
            slice(read),
            slice(read, read + len(runner.reads)),
            slice(saved, saved + len(runner.saves)),
        )
        self._backward_name = f"{self.backend} backward"
        self._dropouts = self.workload.graph.where(*DROPOUTS)

    def copied(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.ops.mlpfuse.copy(tensor) if tensor.dtype is dtype else super().copied(tensor, dtype)

    def draw_masks(self, like: Tensor) -> list[Tensor]:
        if not private.inductor_draws():
            return super().draw_masks(like)
        return self.blank_masks(like)  # The forward fills them.

    def blank_masks(self, like: Tensor) -> list[Tensor]:
        graph = self.workload.graph
        return [
            like.new_empty(shaped(graph, like, graph.sizes[at]), dtype=torch.bool) for at in self._dropouts
        ]

    def is_seeded(self, tensors: Sequence[Tensor]) -> bool:
        return bool(self._dropouts) and tensors[-1].dtype is torch.int64

    def _forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        count, written, seeds = len(self.workload.graph.outputs), [*self.workload.graph.written], []
        if self._dropouts and private.inductor_draws():
            written += range(len(tensors) - len(self._dropouts), len(tensors))
            seeds = [torch.randint(2**62, (len(self._dropouts),), device=tensors[0].device)]
        given = [one for at, one in enumerate(tensors) if at not in written]
        found = torch.ops.mlpfuse.run(given + seeds, self.key, False)
        for at, value in zip(written, found[count:], strict=False):
            tensors[at].copy_(value)
        return found[:count], found[count + len(written) :]

    def backward(
        self, grads: Sequence[Tensor], read: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> list[Tensor | None]:
        found = iter(
            torch.ops.mlpfuse.run([*(one.contiguous() for one in grads), *read, *saved], self.key, True)
        )
        return [next(found) if needed else None for needed in self.runner.needs]

    def launch_forward(self, tensors: list[Tensor]) -> list[Tensor]:
        calls[self.backend] += 1
        graph = self.workload.graph
        statistics = _statistics(graph, tensors[0]) if graph.written else []
        for index, at in enumerate(graph.written):
            tensors.insert(at, statistics[index])
        masks = self._drawn(tensors.pop(), tensors[0]) if self.is_seeded(tensors) else []
        outputs, saved = self.runner.forward(tensors + masks)
        return [*outputs, *statistics, *masks, *saved]

    def _drawn(self, seeds: Tensor, like: Tensor) -> list[Tensor]:
        graph, draw = self.workload.graph, _masks().draw
        return [
            draw(seeds, index, shaped(graph, like, graph.sizes[at]), graph.ops[at].number)
            for index, at in enumerate(self._dropouts)
        ]

    def launch_backward(self, tensors: list[Tensor]) -> list[Tensor]:
        calls[self._backward_name] += 1
        grads, read, saved = self._parts
        found = super().backward(tensors[grads], tensors[read], tensors[saved])
        return [one for one in found if one is not None]

    def can_launch(self, grads: Sequence[Tensor]) -> bool:
        return all(private.has_storage(one) if type(one) is Tensor else one is not None for one in grads)

    def restored(self, at: int | None, tensor: Tensor) -> Tensor:
        return tensor  # The op sees to the layout.


def register(route: Route, moved: int) -> str:
    """The key of a route. ``moved`` counts the channels-last inputs, which its kernels take as rows."""
    parts = [_ThroughOp(one.request).key if one.request else one.workload for one in route.segments]
    key = _key(parts, moved)
    _routes[key] = in_turn(route.segments, _ThroughOp), moved, route.segments[0].workload.graph
    return key


def _route(tensors: list[Tensor], key: str) -> list[Tensor]:
    run, moved, graph = _routes[key]
    if graph.members:
        tensors = [*shared(tensors[: graph.input_count], graph.members), *tensors[graph.input_count :]]
    tensors = [*with_columns(graph, tensors[: graph.input_count]), *tensors[graph.input_count :]]
    tensors = [*(x.movedim(1, -1) for x in tensors[:moved]), *tensors[moved:]]
    for at, blank in zip(graph.written, statistics := _statistics(graph, tensors[0]), strict=True):
        tensors[at] = blank
    outputs = run([tensor.contiguous() for tensor in tensors])  # Inductor then makes them so to begin with.
    return [*(y.movedim(-1, 1) if moved else y for y in outputs), *statistics]


def _statistics(graph: Graph, like: Tensor) -> list[Tensor]:
    shapes = (graph.given_shapes[at - graph.input_count] for at in graph.written)
    return [like.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _run(tensors: list[Tensor], key: str, backward: bool) -> list[Tensor]:
    first = tensors[0]
    if first.is_cuda and first.get_device() != private.current_device():
        with on_device(first.device):
            return _run(tensors, key, backward)
    if not first.numel():  # The row count may depend on the data.
        return [one.zero_() for one in _blank(tensors, key, backward)]
    if not all_dense(tensors):
        tensors = [dense(tensor) if tensor.numel() else tensor for tensor in tensors]
    return _segments[key].launch_backward(tensors) if backward else _segments[key].launch_forward(tensors)


def _blank(tensors: list[Tensor], key: str, backward: bool) -> list[Tensor]:
    runner = (segment := _segments[key]).runner
    workload, graph, last = runner.workload, runner.workload.graph, runner.workload.graph.ops[-1]
    places = runner.reads if backward else range(graph.input_count)
    given = dict(zip(places, tensors[len(graph.outputs) * backward :], strict=False))
    # The gradient of a table or of a pool has no rows.
    like = given[last.args[1]] if last.kind == "index_add" else given[0] if graph.pool else tensors[0]

    def value(at: int) -> Tensor:
        if (op := graph.ops[at]).kind == "pool":
            points = value(*op.args)
            return points.new_empty(pooled_channels(op, points).shape)
        table = given[(*graph.ops[at].args, at)[0]] if NODES in graph.shapes[at] else None
        shape = shaped(graph, like, graph.sizes[at]) if table is None else table.shape
        return like.new_empty(shape, dtype=DTYPES[workload.dtypes[at]])

    if backward:
        params = (like.new_empty(shape, dtype=DTYPES[workload.param_dtype]) for shape in graph.given_shapes)
        grads = (*map(value, range(graph.input_count)), *params)
        return [grad for grad, needed in zip(grads, runner.needs, strict=True) if needed]
    rows = math.prod(positions(like, graph.channels_first))
    saved = (like.new_empty((rows, one.size)[not one.per_row :], dtype=one.dtype) for one in runner.saves)
    masks = segment.blank_masks(tensors[0]) if segment.is_seeded(tensors) else []
    return [*map(value, graph.outputs), *_statistics(graph, like), *masks, *saved]


@functools.cache
def _masks() -> ModuleType:
    return importlib.import_module("mlpfuse.backends.triton.masks")  # Triton loads on first use.


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("mlpfuse", "DEF")
_library.define("route(Tensor[] tensors, str key) -> Tensor[]")
_library.impl("route", _route, "CompositeImplicitAutograd")
_library.define("run(Tensor[] tensors, str key, bool backward) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("mlpfuse::run", _blank, lib=_library)
_library.define("copy(Tensor tensor) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("copy", _copy, "CompositeExplicitAutograd")
torch.library.register_fake("mlpfuse::copy", _copy, lib=_library)
torch.library.register_autograd("mlpfuse::copy", lambda ctx, grad: grad, lib=_library)
