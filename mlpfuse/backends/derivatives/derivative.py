"""A workload's function or one of its derivatives: as a graph for a backend, and as PyTorch would find it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from mlpfuse import backends
from mlpfuse.backends.autograd import all_dense, dense
from mlpfuse.backends.device import gpu_of
from mlpfuse.backends.protocol import Backend, Program
from mlpfuse.ir.differentiate import decompose, joint_vjp, sources, without_zeros
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import ROWS, is_parameter
from mlpfuse.ir.reference import DTYPES, evaluate
from mlpfuse.ir.workload import DType, Workload

#: Each order doubles the graph, and the time to compile it.
MAX_ORDER = 4

#: From a workload's tensors and masks to its outputs, in torch ops.
Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Part(NamedTuple):
    """A function whose gradient is taken."""

    function: Derivative
    slots: tuple[int, ...]  # For each of its inputs, that of the gradient which it is.
    present: tuple[bool, ...]  # Which of its outputs have a cotangent.


class Links(NamedTuple):
    """How a derivative of one function stands in autograd's graph."""

    edges: tuple[int, ...]  # The inputs that it has gradients for.
    unchecked: tuple[int, ...]  # Weights and constant cotangents that PyTorch would let change in place.
    constant: tuple[bool, ...]  # For each output, whether it has no gradient.


class Derivative:
    """The summed gradients of ``parts``, or with none the workload's own function, of order 0.

    It takes the tensors of its parts and then their cotangents. The workload's tensors always come first.
    """

    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        device: torch.device,
        parts: tuple[Part, ...] = (),
        wanted: tuple[int, ...] = (),
    ) -> None:
        self.workload, self.backend, self.device, self.parts = workload, backend, device, parts
        self.root: Derivative = parts[0].function.root if parts else self
        self.order: int = max((part.function.order + 1 for part in parts), default=0)
        self.dtypes: tuple[DType | Literal["u8"], ...]
        self.output_dtypes: tuple[DType, ...]
        self.graph: Graph
        self.gives: tuple[int, ...] = ()  # The input of which each output is the gradient.
        if parts:
            self.graph, self.gives = joint_vjp(((one.graph, *rest) for one, *rest in parts), wanted)  # type: ignore[misc]
            dtypes = {k: v for one, slots, _ in parts for k, v in zip(slots, one.dtypes, strict=True)}
            seeds = (dtype for one, _, present in parts for dtype in compress(one.output_dtypes, present))
            self.dtypes = (*dtypes.values(), *seeds)
            self.output_dtypes = tuple(cast(DType, dtypes[slot]) for slot in self.gives)
        else:
            self.graph = decompose(workload.graph)[0]
            floats = (*workload.input_dtypes, *[workload.param_dtype] * len(workload.graph.param_names))
            masks: list[Literal["u8"]] = ["u8"] * (self.graph.input_count - len(floats))
            self.dtypes = (*floats, *masks)
            self.output_dtypes = tuple(workload.dtypes[at] for at in workload.graph.outputs)
        #: The inputs that PyTorch must differentiate by on the way.
        self.tracked: frozenset[int] = frozenset(self.gives).union(
            slots[at] for one, slots, _ in parts for at in one.tracked
        )
        #: From the inputs that need gradients.
        self.links = functools.cache(functools.partial(_links, self))
        self.by_row = [ROWS in shape for shape in self.graph.shapes[: self.graph.input_count]]
        self.torch_dtypes = [DTYPES.get(dtype, torch.bool) for dtype in self.dtypes]
        self._folded, self._reads, self._computed = without_zeros(self.graph)
        self._derived: dict[tuple[object, ...], Derivative] = {}
        self.refusal = self._refusal()
        self.program: Program | None = None  # Once it is compiled and checked.

    def __repr__(self) -> str:
        """The same in every process."""
        return repr((self.parts, self.gives) if self.parts else self.workload)

    def gradient(self, parts: tuple[Part, ...], wanted: tuple[int, ...]) -> Derivative:
        """Of this function and any others, for the ``wanted`` slots."""
        if (found := self._derived.get((parts, wanted))) is None:
            found = Derivative(self.workload, self.backend, self.device, parts, wanted)
            found = self._derived.setdefault((parts, wanted), found)
        return found

    def _refusal(self) -> str | None:
        if self.order > MAX_ORDER:
            return f"derivatives are fused up to order {MAX_ORDER}"
        if self.order > 2 and (self.workload.graph.where("layer_norm") or self.workload.graph.mixes_rows):
            return "PyTorch's third derivative of a norm holds its statistics constant, and ours would not"
        if not self._computed:
            return None
        return self.backend.program_refusal(self._folded, self.workload.precision, gpu_of(self.device))

    def compile(self) -> Program:
        """It takes tensors of any layout, and gives every output, those that are all zeros too."""
        reads, computed, gives, count = self._reads, self._computed, self.gives, len(self.output_dtypes)
        dtypes = tuple(self.dtypes[at] for at in reads), tuple(self.output_dtypes[at] for at in computed)
        program = computed and self.backend.program(
            self._folded, self.workload.precision, *dtypes, self.device
        )

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            read = [*map(tensors.__getitem__, reads)]
            found = program(read if all_dense(read) else [*map(dense, read)]) if program else []
            if len(found) == count:
                return found
            results = dict(zip(computed, found, strict=True))
            likes = enumerate(tensors[slot] for slot in gives)
            return [results[at] if at in results else like.new_zeros(like.shape) for at, like in likes]

        return run

    def in_torch(self, tensors: Sequence[Tensor], forward: Forward | None = None) -> Sequence[Tensor]:
        """By autograd on the original ops, as values alone."""
        return [one.detach() for one in self.recorded(self.leaves(tensors), forward)(False)]

    def leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [one.detach().requires_grad_(at in self.tracked) for at, one in enumerate(tensors)]

    def recorded(
        self, tensors: Sequence[Tensor], forward: Forward | None = None, *, repeats: bool = False
    ) -> Callable[[bool], Sequence[Tensor]]:
        """Runs the lower orders in PyTorch, and gives the last step, which takes ``create_graph``.

        The ``tracked`` tensors must need gradients, and none may be made from another.
        """
        dtypes = [DTYPES[dtype] for dtype in self.workload.dtypes]
        original = forward or functools.partial(evaluate, self.workload.graph, dtypes=dtypes)
        known: dict[tuple[Derivative, tuple[int, ...]], Sequence[Tensor]] = {}

        def last_step(function: Derivative, slots: Sequence[int]) -> Callable[[bool], Sequence[Tensor]]:
            given, ends = [tensors[slot] for slot in slots], list[Tensor]()
            for one, own, present in function.parts:
                if (key := (one, tuple(slots[at] for at in own))) not in known:
                    known[key] = last_step(*key)(True)
                ends += compress(known[key], present)
            live = [end.requires_grad for end in ends]
            seeds = [*compress(given[len(given) - len(ends) :], live)]
            ends, wanted = [*compress(ends, live)], [given[at] for at in function.gives]

            def step(create_graph: bool) -> Sequence[Tensor]:
                with torch.set_grad_enabled(create_graph), torch.autocast(self.device.type, enabled=False):
                    if not function.parts:
                        return original(given)
                    keep = create_graph or repeats
                    found = ends and torch.autograd.grad(
                        ends, wanted, seeds, keep, create_graph, allow_unused=True
                    )
                    pairs = zip_longest(found, wanted)
                    return [torch.zeros_like(like) if grad is None else grad for grad, like in pairs]

            return step

        return last_step(self, range(len(tensors)))


def _links(derivative: Derivative, live: tuple[int, ...]) -> Links:
    graph, reached = derivative.graph, sources(derivative.graph)
    edges = frozenset().union(*(reached[at] for at in graph.outputs)).intersection(live)
    saved = set[int]()  # A matmul saves each operand where the other needs a gradient.
    for args in (graph.ops[at].args for at in graph.where("matmul", "matmul_t")):
        for operand, window in zip(args[::2], args[1::2], strict=False):
            saved |= reached[window] if reached[operand] & edges else set()
            saved |= {operand} if reached[window] & edges else set()
    shapes, first_seed = graph.shapes[: graph.input_count], len(derivative.parts[0].slots)
    weights = [at for at, shape in enumerate(shapes) if len(shape) == 2 and is_parameter(shape)]
    constants = [at for at in range(first_seed, len(shapes)) if at not in live]
    return Links(
        tuple(sorted(edges)),
        tuple(sorted({*weights, *constants} - saved)),
        tuple(edges.isdisjoint(reached[at]) for at in graph.outputs),
    )


@functools.cache
def function_of(workload: Workload, backend: str, device: torch.device) -> Derivative:
    """Equal graphs share it, and with it all their derivatives."""
    return Derivative(workload, backends.get(backend), device)
