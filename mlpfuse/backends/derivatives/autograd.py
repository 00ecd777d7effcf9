"""One autograd Function for every order: its backward applies the same Function to the derived graph.

A node holds only the workload's tensors and the cotangents that led to it, and recomputes the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, count, islice
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mlpfuse import private
from mlpfuse.backends.derivatives.derivative import Derivative, Part
from mlpfuse.backends.protocol import Program
from mlpfuse.ir import reference
from mlpfuse.ir.ops import DROPOUTS
from mlpfuse.ir.saving import saved_by_torch

#: A node of order n passes about 2^n times through the layers. Nodes that are differentiated together may
#: add up to this many passes, and to this many layers in all, which bounds registers and compile time.
MAX_PASSES, MAX_LAYERS_PASSED = 11, 64
#: Of the nodes that stem from one call, only the first so many take on the work of later ones.
MAX_KIN = 16

_BATCHED = "its gradients are batched"
_fresh_slots = count(2**16)


class Watcher(Protocol):
    """Hears what the steps need."""

    def program_for(self, derivative: Derivative, batch: int) -> Program | None:
        """None where torch ops are to stand in. It is to run on ``batch`` times the rows of the call."""

    def on_backward(self, *, higher: bool, last: bool) -> None:
        """It is the ``last`` unless it will itself be differentiated."""

    def on_unfused(self, why: str) -> None:
        """Autograd had to see the ops of a backward."""


class _Node:
    """What the Function knows of one application."""

    __slots__ = "batch", "edges", "function", "handed", "kin", "loose", "rank", "reach", "slots", "watcher"

    def __init__(
        self,
        function: Derivative,
        slots: tuple[int, ...],
        edges: Sequence[int],
        loose: dict[int, Tensor],
        kin: list[weakref.ref[Any]],
        watcher: Watcher,
        batch: int = 1,
    ) -> None:
        self.function, self.watcher = function, watcher
        self.batch = batch  # How many times its tensors hold the rows of the call.
        self.slots = slots  # Names for its tensors, which are the same among its kin.
        self.edges = edges  # The places of those that autograd links it to.
        self.reach = frozenset(map(slots.__getitem__, edges))
        self.loose = loose  # By slot, those of which it holds a copy, for their places in autograd's graph.
        self.kin, self.rank = kin, len(kin)  # All that stem from the same call, the earliest first.
        #: For each backward pass, the work that others have left to it. None once it has run.
        self.handed: dict[int, list[_Work] | None] = {}


class _Work(NamedTuple):
    """A node's share of a backward pass."""

    node: _Node
    values: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    wanted: list[int]  # Slots.


class Differentiable:
    """A workload as a function of its inputs and parameters, which autograd takes for the original ops."""

    def __init__(self, function: Derivative, needs: Sequence[bool], watcher: Watcher) -> None:
        workload = function.workload
        self._function, self._watcher = function, watcher
        self._has_masks = bool(workload.graph.where(*DROPOUTS))
        checked, self._keeps_output = saved_by_torch(workload, needs)
        #: PyTorch lets these change in place before the backward, which here needs them. So they are copied.
        self._unchecked = [at for at in range(len(needs)) if at not in checked]
        self._edges = [*compress(range(len(needs)), needs)]
        self._loose = [at for at in self._edges if at not in checked]
        self._slots = tuple(range(len(function.dtypes)))

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        function, values = self._function, list(tensors)
        if self._has_masks:
            values += reference.draw_masks(function.workload, tensors[0])
        if values[0].dtype is not function.torch_dtypes[0]:  # As autocast casts a chain's input.
            values[0] = values[0].to(function.torch_dtypes[0])
        for at in self._loose:
            if values[at].grad_fn:  # A change in place would move it in the graph.
                values[at] = private.untracked_view(values[at], values[at].shape)
        node = _Node(
            function, self._slots, self._edges, {at: values[at] for at in self._loose}, [], self._watcher
        )
        linked = map(values.__getitem__, self._edges)
        return _apply((node, values, self._unchecked, self._keeps_output, ()), *linked)


def _compute(derivative: Derivative, values: Sequence[Tensor], node: _Node) -> Sequence[Tensor]:
    program = node.watcher.program_for(derivative, node.batch)
    return program(values) if program else derivative.in_torch(values)


def _wanted(ctx: Any, node: _Node) -> list[int]:
    """The slots that this pass was asked for. ``needs_input_grad`` says only which could be."""
    (first, _), *others = ctx.next_functions
    flags = [private.is_awaited(target) for target, _ in others]
    # A node runs only for some purpose. Asking about the usual one, a leaf input, would raise, which is slow.
    return [
        node.slots[at] for at in compress(node.edges, [not any(flags) or private.is_awaited(first), *flags])
    ]


def _hand_over(node: _Node, works: list[_Work]) -> bool:
    """Leave the work to an earlier node that has yet to run, and that is linked to the same tensors.

    One kernel then finds the gradients of both, with the forward and much of the backward shared, and
    autograd has no sums to make.
    """
    wanted, task = {slot for work in works for slot in work.wanted}, private.backward_id()
    room = min(MAX_PASSES, MAX_LAYERS_PASSED // len(node.function.workload.graph.layers))
    room -= sum(2**work.node.function.order for work in works)
    earlier = [(ctx, ctx.node) for ref in node.kin[: node.rank] if (ctx := ref()) and ctx.node]
    own = set(node.slots)
    earlier.sort(key=lambda pair: len(own.intersection(pair[1].slots)))
    for ctx, other in reversed(earlier):  # Those that share the most come first.
        held = other.handed.get(task, [])
        if held is None or not wanted <= other.reach:
            continue
        passes = 2**other.function.order + sum(2**work.node.function.order for work in held)
        if passes <= room and private.will_run(ctx):
            other.handed[task] = held + works
            return True
    return False


def _joined(node: _Node, works: Sequence[_Work]) -> tuple[Derivative, list[Tensor], list[int]]:
    """The gradient of them all, its tensors, and the place among the node's of each that it is taken for."""
    first, wanted, seeds, parts = works[0], set[int](), list[Tensor](), list[Part]()
    slots, values, shared = [*first.node.slots], [*first.values], len(node.function.root.dtypes)
    for other, own_values, grads, own_wanted in works:
        for slot, value in zip(other.slots[shared:], own_values[shared:], strict=True):
            if slot not in slots:
                slots.append(slot)
                values.append(value)
        places = (*other.slots[:shared], *map(slots.index, other.slots[shared:]))
        parts.append(Part(other.function, places, tuple([grad is not None for grad in grads])))
        seeds += [grad for grad in grads if grad is not None]
        wanted.update(own_wanted)
    derivative = node.function.gradient(tuple(parts), tuple(sorted(map(slots.index, wanted))))
    return derivative, values + seeds, [node.slots.index(slots[at]) for at in derivative.gives]


def _obstacle(work: _Work, create_graph: bool) -> str | None:
    """Why autograd must see the ops of this backward."""
    if not all(grad is None or private.has_storage(grad) for grad in work.grads):
        return _BATCHED
    if [one.dtype for one in work.values] != work.node.function.torch_dtypes:
        return "a tensor has changed dtype since the forward"
    if create_graph and private.hooks_on_saved_tensors():
        return "hooks on saved tensors are active"
    return private.interception()


def _linked(node: _Node, values: Sequence[Tensor]) -> dict[int, Tensor]:
    """By their places, the tensors that need gradients, as autograd knows them."""
    found = {at: node.loose.get(node.slots[at], values[at]) for at in node.edges}
    found.update(enumerate(values[len(node.slots) :], len(node.slots)))
    return {at: one for at, one in found.items() if one.requires_grad}  # Some may be frozen by now.


def _through_torch(node: _Node, derivative: Derivative, values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Gradients that can be differentiated and batched, at the values that the forward saw."""
    create_graph, tensors = torch.is_grad_enabled(), list(values)
    linked = _linked(node, values)
    with torch.enable_grad():
        for at, value in enumerate(values[: len(node.slots)]):
            # Without aliases, a tied weight or an input made from a weight would be counted twice.
            if at not in linked:
                tensors[at] = value.detach().requires_grad_() if at in derivative.tracked else value.detach()
            elif node.slots[at] in node.loose:
                tensors[at] = linked[at].clone()
                tensors[at].detach().copy_(value)
            else:
                tensors[at] = value.view_as(value)
    return derivative.recorded(tensors)(create_graph)


def _extend(node: _Node, derivative: Derivative, values: list[Tensor]) -> Sequence[Tensor]:
    """The gradients, as the outputs of a node of the next order."""
    linked = _linked(node, values)
    edges, unchecked, constant = derivative.links(tuple(linked))
    slots = (*node.slots, *islice(_fresh_slots, len(values) - len(node.slots)))
    copied = [at for at in unchecked if slots[at] not in node.loose]
    loose = node.loose | {slots[at]: linked[at] for at in copied if at in linked}
    child = _Node(derivative, slots, edges, loose, node.kin, node.watcher, node.batch)
    return _apply((child, values, copied, False, constant), *map(linked.__getitem__, edges))


def _in_rows(work: _Work) -> _Work | None:
    """Batched cotangents as further rows, for a node like this one with its own rows repeated.

    A parameter's gradient would be summed over the batch, so there must be none.
    """
    node, function = work.node, work.node.function
    grads = [grad if grad is None else private.unbatched(grad) for grad in work.grads]
    given = [new for new, old in zip(grads, work.grads, strict=True) if old is not None]
    repeated = {*compress(node.slots, function.by_row)}
    by_row = repeated.issuperset([*work.wanted, *map(node.slots.__getitem__, function.gives)])
    if not by_row or any(one is None for one in given):
        return None
    batch = len(cast(Tensor, given[0]))

    def repeat(slot: int, tensor: Tensor) -> Tensor:
        return tensor.expand(batch, *tensor.shape) if slot in repeated else tensor

    loose = {slot: repeat(slot, tensor) for slot, tensor in node.loose.items()}
    taller = _Node(function, node.slots, node.edges, loose, [], node.watcher, node.batch * batch)
    return _Work(taller, [*map(repeat, node.slots, work.values)], grads, work.wanted)


def _at_once(work: _Work, obstacle: str | None) -> Iterable[tuple[int, Tensor]]:
    """The gradients of a backward that cannot be shared with others, by their places."""
    create_graph = torch.is_grad_enabled()
    if obstacle is _BATCHED and (whole := _in_rows(work)):
        return [(at, private.batched(grad)) for at, grad in _at_once(whole, _obstacle(whole, create_graph))]
    node = work.node
    derivative, values, places = _joined(node, [work])
    if not places:
        return ()
    if why := obstacle or derivative.refusal:
        node.watcher.on_unfused(why)
        found = _through_torch(node, derivative, values)
    else:
        found = _extend(node, derivative, values) if create_graph else _compute(derivative, values, node)
    return zip(places, found, strict=True)


#: The node, its tensors, those to copy, whether PyTorch saves the outputs, and which of those are constant.
_Call = tuple[_Node, list[Tensor], list[int], bool, Sequence[bool]]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor) -> tuple[Tensor, ...]:
        node, values, copied, keeps_output, constant = call
        values = values.copy()
        for at, copy in zip(copied, private.copies([values[at] for at in copied]), strict=True):
            values[at] = copy
        outputs = _compute(node.function, values, node)
        ctx.node = node
        ctx.save_for_backward(*values, *outputs if keeps_output else ())
        ctx.set_materialize_grads(False)
        if len(node.kin) < MAX_KIN:
            node.kin.append(weakref.ref(ctx))
        if node.rank:  # Sequence numbers are counted by thread, so left alone the kin would run in any order.
            private.run_late(ctx, node.rank)
            if root := node.kin[0]():
                private.run_late(root, 0)
        if any(constant):
            ctx.mark_non_differentiable(*compress(outputs, constant))
        return tuple(outputs)

    @staticmethod
    @private.hidden_from_dynamo  # Compiled autograd would trace the launches.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        held, node, create_graph = ctx.saved_tensors, ctx.node, torch.is_grad_enabled()
        if not private.keeps_graph():
            ctx.node = None
        task, found = private.backward_id(), dict[int, Tensor]()
        works, node.handed[task] = node.handed.get(task) or [], None
        if any(grad is not None for grad in grads):
            own = _Work(node, held[: len(node.slots)], grads, _wanted(ctx, node))
            why = _obstacle(own, create_graph)
            higher = create_graph or why is _BATCHED or node.function.order > 0
            node.watcher.on_backward(higher=higher, last=not create_graph)
            if why or create_graph:
                found.update(_at_once(own, why))
            else:
                works.append(own)
        # Compiled autograd gives a stand-in for the context, and takes every gradient to be there.
        if works and not (node.rank and isinstance(ctx, BackwardCFunction) and _hand_over(node, works)):
            derivative, values, places = _joined(node, sorted(works, key=lambda work: work.node.rank))
            for at, grad in zip(places, _compute(derivative, values, node) if places else (), strict=True):
                found[at] = found[at] + grad if at in found else grad
        return None, *map(found.get, node.edges)


#: Without the wrapper in Python, whose work the dispatcher has done.
_apply = super(torch.autograd.Function, _Function).apply
