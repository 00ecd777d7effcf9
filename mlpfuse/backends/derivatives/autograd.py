"""One autograd Function for every order: its backward applies the same Function to the derived graph.

A node holds only the workload's tensors and the cotangents that led to it, and recomputes the rest.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, count, islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mlpfuse import private
from mlpfuse.backends.autograd import UNORDERED, thawed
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
_CACHED = 1024

_BATCHED = "its gradients are batched"
_dtype, _needs_grad = operator.attrgetter("dtype"), operator.attrgetter("requires_grad")


class Watcher(Protocol):
    """Hears what the steps need."""

    def program_for(self, derivative: Derivative, batch: int) -> Program | None:
        """None where torch ops are to stand in. It is to run on ``batch`` times the rows of the call."""

    def on_backward(self, *, higher: bool, last: bool) -> None:
        """It is the ``last`` unless it will itself be differentiated."""

    def on_unfused(self, why: str) -> None:
        """Autograd had to see the ops of a backward."""


class _Form:
    """What is the same about a node from step to step. Equal ones are shared, so caches go by identity."""

    def __init__(self, function: Derivative, slots: tuple[int, ...], edges: tuple[int, ...]) -> None:
        self.function, self.passes = function, 2**function.order
        self.slots = slots  # Names for its tensors, which are the same among its kin.
        self.edges = edges  # The places of those that autograd links it to.
        self.linked = tuple(map(slots.__getitem__, edges))
        self.reach, graph = frozenset(self.linked), function.workload.graph
        self.room = min(MAX_PASSES, MAX_LAYERS_PASSED // len(graph.layers))
        #: How many of the edges lead to inputs, and how many to those or to parameters.
        self.inputs, self.shared = (
            sum(at < end for at in edges) for end in (graph.input_count, len(function.root.dtypes))
        )


_form = functools.lru_cache(_CACHED)(_Form)


class _Family:
    """The nodes that stem from one call."""

    __slots__ = "batch", "fresh", "kin", "watcher"

    def __init__(self, watcher: Watcher, first_fresh: int, batch: int = 1) -> None:
        self.watcher, self.fresh = watcher, count(first_fresh)  # Slots, which thus recur in the next step.
        self.batch = batch  # How many times its tensors hold the rows of the call.
        self.kin: list[tuple[_Form, weakref.ref[Any]]] = []  # With their contexts, the earliest first.


class _Node:
    """What the Function knows of one application."""

    __slots__ = "family", "form", "handed", "loose", "rank"

    def __init__(self, form: _Form, loose: dict[int, Tensor], family: _Family) -> None:
        self.form, self.family, self.rank = form, family, len(family.kin)
        self.loose = loose  # By slot, those of which it holds a copy, for their places in autograd's graph.
        #: For each backward pass, the work that others have left to it. None once it has run.
        self.handed: dict[int, list[_Work] | None] = {}


#: A node's form, which of its outputs have a cotangent, and the slots that gradients are wanted for.
_Share = tuple[_Form, tuple[bool, ...], tuple[int, ...]]


class _Work(NamedTuple):
    """A node's share of a backward pass."""

    rank: int
    share: _Share
    values: Sequence[Tensor]
    seeds: list[Tensor]


class Differentiable:
    """A workload as a function of its inputs and parameters, which autograd takes for the original ops."""

    def __init__(self, function: Derivative, needs: Sequence[bool], watcher: Watcher) -> None:
        workload = function.workload
        self._function, self._watcher = function, watcher
        self._has_masks = bool(workload.graph.where(*DROPOUTS))
        checked, self._keeps_output = saved_by_torch(workload, needs)
        #: PyTorch lets these change in place before the backward, which here needs them. So they are copied.
        self._unchecked = [at for at in range(len(needs)) if at not in checked]
        edges = tuple(compress(range(len(needs)), needs))
        self._loose = [at for at in edges if at not in checked]
        self._form = _form(function, tuple(range(len(function.dtypes))), edges)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        function, values = self._function, list(tensors)
        if self._has_masks:
            values += reference.draw_masks(function.workload, tensors[0])
        if values[0].dtype is not function.torch_dtypes[0]:  # As autocast casts a chain's input.
            values[0] = values[0].to(function.torch_dtypes[0])
        for at in self._loose:
            if values[at].grad_fn:  # A change in place would move it in the graph.
                values[at] = private.untracked_view(values[at], values[at].shape)
        node = _Node(self._form, {at: values[at] for at in self._loose}, _Family(self._watcher, len(values)))
        linked = map(values.__getitem__, self._form.edges)
        return _apply((node, values, self._unchecked, self._keeps_output, ()), *linked)


def _compute(derivative: Derivative, values: Sequence[Tensor], family: _Family) -> Sequence[Tensor]:
    program = family.watcher.program_for(derivative, family.batch)
    return program(values) if program else derivative.in_torch(values)


def _wanted(ctx: Any, form: _Form) -> tuple[int, ...]:
    """The slots that this pass was asked for. ``needs_input_grad`` says only which could be."""
    targets, inputs = [target for target, _ in ctx.next_functions], form.inputs
    flags = private.awaited(targets[inputs:])
    # A pass that wants no parameter's is mostly for an input's. Asking about that would raise, which is slow.
    first = private.awaited(targets[:inputs]) if True in flags[: form.shared - inputs] else [True] * inputs
    return tuple(compress(form.linked, first + flags))


@functools.lru_cache(_CACHED)
def _takers(form: _Form, earlier: tuple[_Form, ...], shares: tuple[_Share, ...]) -> list[tuple[int, int]]:
    """The ranks of those that are linked to all that is wanted, each with the passes that it may hold."""
    wanted = {slot for *_, some in shares for slot in some}
    room = form.room - sum(one.passes for one, *_ in shares)
    ranks = sorted(range(len(earlier)), key=lambda at: len({*form.slots} & {*earlier[at].slots}))
    # Those that share the most come first.
    return [(at, room - earlier[at].passes) for at in reversed(ranks) if wanted <= earlier[at].reach]


def _hand_over(node: _Node, works: list[_Work], task: int) -> bool:
    """Leave the work to an earlier node that has yet to run, and that is linked to the same tensors.

    One kernel then finds the gradients of both, with the forward and much of the backward shared, and
    autograd has no sums to make.
    """
    forms, contexts = zip(*node.family.kin[: node.rank], strict=True)
    for rank, room in _takers(node.form, forms, tuple([work.share for work in works])):
        if room < 0 or not ((ctx := contexts[rank]()) and ctx.node):
            continue
        held = ctx.node.handed.get(task, [])
        if held is not None and sum(work.share[0].passes for work in held) <= room and private.will_run(ctx):
            ctx.node.handed[task] = held + works
            return True
    return False


@functools.lru_cache(_CACHED)
def _joint(form: _Form, shares: tuple[_Share, ...]) -> tuple[Derivative, list[tuple[int, int]], list[int]]:
    """With it, the share and the place of each tensor that the first share lacks."""
    slots, others, parts = [*shares[0][0].slots], list[tuple[int, int]](), list[Part]()
    for index, (one, present, _) in enumerate(shares):
        new = [at for at, slot in enumerate(one.slots) if slot not in slots]
        slots += map(one.slots.__getitem__, new)
        others += [(index, at) for at in new]
        parts.append(Part(one.function, tuple(map(slots.index, one.slots)), present))
    wanted = {slots.index(slot) for *_, some in shares for slot in some}
    derivative = form.function.gradient(tuple(parts), tuple(sorted(wanted)))
    return derivative, others, [form.slots.index(slots[at]) for at in derivative.gives]


def _joined(form: _Form, works: Sequence[_Work]) -> tuple[Derivative, list[Tensor], list[int]]:
    """The gradient of them all, its tensors, and the place among the node's of each that it is taken for."""
    _, shares, tensors, seeds = zip(*works, strict=True)
    derivative, others, places = _joint(form, shares)
    values = [*tensors[0]]
    for index, at in others:
        values.append(tensors[index][at])
    for some in seeds:
        values += some
    return derivative, values, places


def _obstacle(work: _Work, create_graph: bool) -> str | None:
    """Why autograd must see the ops of this backward."""
    if not all(map(private.has_storage, work.seeds)):
        return _BATCHED
    if [*map(_dtype, work.values)] != work.share[0].function.torch_dtypes:
        return "a tensor has changed dtype since the forward"
    if create_graph and private.hooks_on_saved_tensors():
        return "hooks on saved tensors are active"
    if work.share[0].function.workload.graph.is_indexed and torch.are_deterministic_algorithms_enabled():
        return UNORDERED
    return private.interception()


def _linked(node: _Node, values: Sequence[Tensor]) -> dict[int, Tensor]:
    """By their places, the tensors that need gradients, as autograd knows them."""
    form, first_seed = node.form, len(node.form.slots)
    tensors = map(node.loose.get, form.linked, map(values.__getitem__, form.edges))
    found = dict(zip(form.edges, tensors, strict=True))
    for at, seed in enumerate(values[first_seed:], first_seed):
        if seed.requires_grad:
            found[at] = seed
    return found


def _through_torch(node: _Node, derivative: Derivative, values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Gradients that can be differentiated and batched, at the values that the forward saw."""
    create_graph, tensors = torch.is_grad_enabled(), list(values)
    linked = _linked(node, values)
    with thawed(linked.values()), torch.enable_grad():
        for at, value in enumerate(values[: len(node.form.slots)]):
            # Without aliases, a tied weight or an input made from a weight would be counted twice.
            if at not in linked:
                tensors[at] = value.detach().requires_grad_() if at in derivative.tracked else value.detach()
            elif node.form.slots[at] in node.loose:
                tensors[at] = linked[at].clone()
                tensors[at].detach().copy_(value)
            else:
                tensors[at] = value.view_as(value)
    return derivative.recorded(tensors)(create_graph)


def _extend(node: _Node, derivative: Derivative, values: list[Tensor]) -> Sequence[Tensor]:
    """The gradients, as the outputs of a node of the next order."""
    linked, loose, slots = _linked(node, values), node.loose, node.form.slots
    if not all(map(_needs_grad, linked.values())):
        with thawed(linked.values()):
            return _extend(node, derivative, values)
    edges, unchecked, constant = derivative.links(tuple(linked))
    slots += tuple(islice(node.family.fresh, len(values) - len(slots)))
    if copied := [at for at in unchecked if slots[at] not in loose]:
        loose = loose | {slots[at]: linked[at] for at in copied if at in linked}
    child = _Node(_form(derivative, slots, edges), loose, node.family)
    return _apply((child, values, copied, False, constant), *map(linked.__getitem__, edges))


def _in_rows(node: _Node, work: _Work) -> tuple[_Node, _Work] | None:
    """Batched cotangents as further rows, for a node like this one with its own rows repeated.

    A parameter's gradient would be summed over the batch, so there must be none.
    """
    form, _, wanted = work.share
    seeds = [seed for seed in map(private.unbatched, work.seeds) if seed is not None]
    repeated = {*compress(form.slots, form.function.by_row)}
    by_row = repeated.issuperset([*wanted, *map(form.slots.__getitem__, form.function.gives)])
    if not by_row or form.function.workload.graph.is_indexed or len(seeds) < len(work.seeds):
        return None
    batch = len(seeds[0])

    def repeat(slot: int, tensor: Tensor) -> Tensor:
        return tensor.expand(batch, *tensor.shape) if slot in repeated else tensor

    loose = {slot: repeat(slot, tensor) for slot, tensor in node.loose.items()}
    family = _Family(node.family.watcher, max(form.slots) + 1, node.family.batch * batch)
    return _Node(form, loose, family), _Work(0, work.share, [*map(repeat, form.slots, work.values)], seeds)


def _at_once(node: _Node, work: _Work, obstacle: str | None) -> Iterable[tuple[int, Tensor]]:
    """The gradients of a backward that cannot be shared with others, by their places."""
    create_graph = torch.is_grad_enabled()
    if obstacle is _BATCHED and (whole := _in_rows(node, work)):
        grads = _at_once(*whole, _obstacle(whole[1], create_graph))
        return [(at, private.batched(grad)) for at, grad in grads]
    derivative, values, places = _joined(node.form, [work])
    if not places:
        return ()
    if why := obstacle or derivative.refusal:
        node.family.watcher.on_unfused(why)
        found = _through_torch(node, derivative, values)
    elif create_graph:
        found = _extend(node, derivative, values)
    else:
        found = _compute(derivative, values, node.family)
    return zip(places, found, strict=True)


#: The node, its tensors, those to copy, whether PyTorch saves the outputs, and which of those are constant.
_Call = tuple[_Node, list[Tensor], list[int], bool, Sequence[bool]]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor) -> tuple[Tensor, ...]:
        node, values, copied, keeps_output, constant = call
        if copied:
            values = values.copy()
            for at, copy in zip(copied, private.copies([*map(values.__getitem__, copied)]), strict=True):
                values[at] = copy
        outputs, kin = _compute(node.form.function, values, node.family), node.family.kin
        ctx.node = node
        ctx.save_for_backward(*values, *outputs if keeps_output else ())
        ctx.set_materialize_grads(False)
        if len(kin) < MAX_KIN:
            kin.append((node.form, weakref.ref(ctx)))
        if node.rank:  # Sequence numbers are counted by thread, so left alone the kin would run in any order.
            private.run_late(ctx, node.rank)
            if root := kin[0][1]():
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
        form, task, found = node.form, private.backward_id(), dict[int, Tensor]()
        works, node.handed[task] = node.handed.get(task) or [], None
        if seeds := [grad for grad in grads if grad is not None]:
            share = form, tuple([grad is not None for grad in grads]), _wanted(ctx, form)
            own = _Work(node.rank, share, held[: len(form.slots)], seeds)
            why = _obstacle(own, create_graph)
            higher = create_graph or why is _BATCHED or form.function.order > 0
            node.family.watcher.on_backward(higher=higher, last=not create_graph)
            if why or create_graph:
                found.update(_at_once(node, own, why))
            else:
                works.append(own)
        # Compiled autograd gives a stand-in for the context, and takes every gradient to be there.
        if works and not (node.rank and isinstance(ctx, BackwardCFunction) and _hand_over(node, works, task)):
            derivative, values, places = _joined(form, sorted(works, key=operator.itemgetter(0)))
            computed = _compute(derivative, values, node.family) if places else ()
            for at, grad in zip(places, computed, strict=True):
                found[at] = found[at] + grad if at in found else grad
        return None, *map(found.get, form.edges)


#: Without the wrapper in Python, whose work the dispatcher has done.
_apply = super(torch.autograd.Function, _Function).apply
