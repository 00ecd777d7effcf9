"""Grows blocks from a graph's layers, and takes the largest that a backend can run in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from torch import fx
from torch.fx import Node

from mlpfuse import backends
from mlpfuse.backends.device import INTERPRETER, gpu_of
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, ENCODINGS, INDEXING, ROW_NORMS
from mlpfuse.ir.workload import Workload
from mlpfuse.match import ops
from mlpfuse.match.blocks.assembly import assemble
from mlpfuse.match.blocks.units import Unit, Units
from mlpfuse.match.dense import example, origins
from mlpfuse.match.match import Match
from mlpfuse.match.stacked import as_layer
from mlpfuse.options import Options
from mlpfuse.schedule.tiling import MAX_WHOLE_WIDTH

#: A block grows no further. Within these bounds the backends' refusals decide.
_MOST_LAYERS, _MOST_UNITS, _WIDEST = 12, 64, 1024
#: The backend that runs on every GPU.
_PORTABLE = "triton"
#: What may be drawn in before a block's first layer. Most sums there are too likely to broadcast.
_PROLOGUE = (*ROW_NORMS, "batch_norm", "scale", "shift", "concat", "activate")
_NOT_RANDOM = (ops.SAME_SHAPE - ops.DROPOUTS) | ops.RESHAPES | ops.ARITHMETIC
_NOT_RANDOM |= {"cat", "getitem", "linear", "t", "T", "transpose", "permute", "renormed", "_weight_norm"}
_NOT_RANDOM |= ops.FILLED
#: Blocks grow without these, so that where one is declined the same block runs without it.
_AROUND = (*ENCODINGS, *INDEXING, "pool")
#: These give a new tensor, and no derivative of theirs comes from a rounded result.
_HIDING = ("linear", "concat", "add", *ROW_NORMS)
#: Ops on one head's result that may wait until the other heads are done.
_MAY_WAIT = _NOT_RANDOM - {"linear"} | {"sum", "mean", "chunk", "split"}
_MOST_WAITING = 16
_HALVED_FROM = 4  # Layers.

_Accepts = Callable[[frozenset[Unit], Graph], bool]


def find_blocks(
    graph: fx.Graph,
    chains: Sequence[Match],
    options: Options,
    skipped: Callable[[str], bool] = lambda name: False,
) -> list[Match]:
    """``chains`` must have been isolated. Each ends up inside one block or outside all."""
    denses = filter(None, map(as_layer, graph.nodes))
    names = [name for name in options.backends if backends.get(name).runs_blocks]
    if not names or sum(may_join(dense.n_in, dense.n_out) for dense in denses) < 2:
        return []
    units = Units(graph, skipped)
    return list(_Grower(units, chains, names, set(units.all), lambda *_: True).blocks())


def may_join(*sides: int) -> bool:
    """Whether a layer could share a kernel with another."""
    return min(sides) <= MAX_WHOLE_WIDTH or max(sides) <= _WIDEST


def _runs(backend: str, block: Graph) -> bool:
    """At best: in 16-bit inference, on a GPU that every backend serves. Each call asks again."""
    return not backends.get(backend).refusal(Workload.of(block.without_expected_widths()), INTERPRETER)


def _runs_here(backend: str, match: Match) -> bool:
    """At best, on the GPU that holds its weights now. Off a GPU, any may be meant."""
    device, found = example(origins(match.denses[0].weight)[0]).device, backends.get(backend)
    workload = Workload.of(match.graph.without_expected_widths())
    return not ((device.type == "cuda" and found.missing()) or found.refusal(workload, gpu_of(device)))


def _may_broadcast(members: frozenset[Unit]) -> bool:
    """Whether a mask, a gain, a sum's operand of unknown shape or members' vectors come from outside."""
    if any(unit.op.kind == "member_affine" for unit in members):
        return True
    joins = {unit for unit in members if unit.op.kind in ("add", "mul")}
    sized = members | {arg for unit in members - joins for arg in unit.args}
    return any(not (sized if unit.op.kind == "add" else members).issuperset(unit.args) for unit in joins)


def _shown_by(shown: list[Unit], members: frozenset[Unit]) -> list[Unit]:
    """These, and all that reach them through no layer."""
    for unit in shown:
        shown += [arg for arg in members if arg in unit.args and arg not in shown and not unit.dense]
    return shown


def _shows_rounded_result(members: frozenset[Unit], outputs: set[Unit | None]) -> bool:
    """Whether a loss with a pole could tell that an activation's derivative came from its rounded result."""
    shown = _shown_by([unit for unit in members if unit in outputs], members)
    cancelling = _shown_by([unit for unit in shown if unit.subtracts], members)
    if any(unit.op.activation.definition.derivative_from_output for unit in cancelling):
        return True
    return any(ops.differs_in_place(node) for unit in shown for node in unit.nodes)


def _within(match: Match, nodes: set[Node]) -> Match:
    """The other ops that wait for it have been moved behind the outer block already."""
    return replace(match, waiting=tuple(filter(nodes.__contains__, match.waiting)))


def _around(outer: Match, inner: Match) -> Match:
    return replace(outer, inner=(_within(inner, set(outer.nodes)),))


def _may_share(unit: Unit, seed: Unit) -> bool:
    """Either all of a block's parameters are stacked, or none is."""
    return not unit.params or unit.members == seed.members


class _Grower:
    """Finds blocks of the ``free`` units that ``accepts`` agrees to, and one of the backends runs."""

    def __init__(
        self,
        units: Units,
        chains: Sequence[Match],
        backends: Sequence[str],
        free: set[Unit],
        accepts: _Accepts,
    ) -> None:
        self.around = {unit for unit in free if unit.op.kind in _AROUND}
        self.chains, self.backends, self.free, self.accepts = chains, backends, free - self.around, accepts
        self.units, self.place = units, units.place
        self.chain_of = {node: chain.nodes for chain in chains for node in chain.nodes}
        self.pinned = set(self.chain_of)  # Nodes that another match holds or moves.

    def blocks(self) -> Iterator[Match]:
        for seed in sorted(self.free, key=lambda unit: self.place[unit.nodes[0]]):
            first = seed.nodes[0]
            if seed.dense and seed in self.free and self.chain_of.get(first, [first])[0] is first:
                options = (members for prologue in (True, False) for members in self._growth(seed, prologue))
                for members in sorted(dict.fromkeys(options), key=len, reverse=True):
                    if match := self._match(members):
                        match = self._family(match, members)
                        yield self._take(self._indexed(match, members) or self._pooled(match, members))
                        break
        for chain in self.chains if self.around else ():
            held = cast(frozenset[Unit], frozenset(map(self.units.holding.get, chain.nodes)))
            if held <= self.free:
                encoded = self._with(held, self._encodings(held))
                if match := self._indexed(encoded, held) or encoded:
                    yield self._take(match)

    def _take(self, match: Match) -> Match:
        self.pinned.update(match.nodes, match.waiting)
        self.free.difference_update(map(self.units.holding.get, (*match.nodes, *match.waiting)))
        return match

    def _family(self, match: Match, members: frozenset[Unit]) -> Match:
        """The block with those inside it, and around it the one that has its encodings too."""
        encodings = self._encodings(members)
        outer = self._with(members, encodings)
        # Heads and BatchNorm in training are often declined, which need not lose the encodings.
        if outer and (match.graph.has_heads or match.graph.mixes_rows):
            inner = self._inner(outer, members | encodings)
            if any(one.graph.where(*ENCODINGS) for one in inner):
                return replace(outer, inner=inner)
        match = replace(match, inner=self._inner(match, members))
        return _around(outer, match) if outer else match

    def _indexed(self, inner: Match | None, members: frozenset[Unit]) -> Match | None:
        """Around a block or the chain of these members, one with their gathers, then one with their sum."""
        gathers = {unit for unit in self._feeding(members, "gather") if self._is_own(unit, members)}
        sums = self._draining(members)
        if inner and inner.graph.where(*ENCODINGS):
            members |= self._encodings(members)
        found = None
        for more in (gathers, gathers | sums)[: 1 + bool(sums)]:
            if outer := self._with(members, more):
                found = inner = _around(outer, inner) if inner else outer
        return found

    def _pooled(self, inner: Match, members: frozenset[Unit]) -> Match:
        pools = {unit for unit in self.around if unit.op.kind == "pool" and unit.args[0] in members}
        outer = self._with(members, pools)
        return _around(outer, inner) if outer else inner

    def _draining(self, members: frozenset[Unit]) -> set[Unit]:
        sums = (unit for unit in self.around if unit.op.kind == "index_add" and unit.args[-1] in members)
        return {*filter(self._keeps_its_rows_unseen, sums)}

    def _keeps_its_rows_unseen(self, total: Unit) -> bool:
        """Whether the rows that it sums go nowhere else, or only into ops that show nothing of them."""
        rows = cast(Unit, total.args[-1])
        others = {user for node in rows.results for user in node.users} - {*rows.nodes, *total.nodes}
        users = map(self.units.holding.get, others)
        hidden = all(one and one.op.kind in _HIDING and not one.in_place for one in users)
        return not others or (
            hidden and rows.op.kind in _HIDING and ops.op_name(total.sources[0]) in ops.FILLED
        )

    def _feeding(self, members: frozenset[Unit], *kinds: str) -> list[Unit]:
        taken = self.around.intersection(arg for member in members for arg in member.args)
        return [unit for unit in taken if unit.op.kind in kinds and self.pinned.isdisjoint(unit.nodes)]

    def _is_own(self, unit: Unit, members: frozenset[Unit]) -> bool:
        return members.issuperset(map(self.units.holding.get, unit.nodes[-1].users))

    def _encodings(self, members: frozenset[Unit]) -> set[Unit]:
        feeding = self._feeding(members, *ENCODINGS)
        return {unit for unit in feeding if self._is_own(unit, members) or self._may_borrow(unit)}

    def _may_borrow(self, encoding: Unit) -> bool:
        """Whether each layer that takes it could compute it anew, and PyTorch wait for the first need."""
        users = [*map(self.units.holding.get, encoding.nodes[-1].users)]
        if not all(unit and unit.op.kind in ("linear", "concat") for unit in users):
            return False
        last = max(map(self.place.__getitem__, encoding.nodes[-1].users))
        # A unit works in place only on a fresh tensor that nothing else takes.
        between = self.units.nodes[self.place[encoding.nodes[0]] : last]
        return not any(
            ops.is_barrier(node) and node not in self.units.holding and not node.meta.get("tame")
            for node in between
        )

    def _with(self, members: frozenset[Unit], more: set[Unit]) -> Match | None:
        match = self._match(members | more) if more else None
        return match if match and any(_runs_here(name, match) for name in self.backends) else None

    def _inner(self, match: Match, members: frozenset[Unit]) -> tuple[Match, ...]:
        """Those without its likeliest cause to be declined: BatchNorm, heads, a broadcast, a GPU, size."""
        heads, broadcasts, depth = len(match.graph.outputs) > 1, _may_broadcast(members), len(match.denses)

        def accepts(fewer: frozenset[Unit], graph: Graph) -> bool:
            smaller = not _may_broadcast(fewer) and (broadcasts or len(graph.layers) <= (depth + 1) // 2)
            return len(graph.outputs) == 1 and (heads or smaller)

        names, test = self.backends, cast(_Accepts, accepts)
        if match.graph.mixes_rows:
            test = lambda _, graph: not graph.mixes_rows  # noqa: E731
        elif not (heads or broadcasts) and _PORTABLE in names and not _runs(_PORTABLE, match.graph):
            names, test = [_PORTABLE], lambda *_: True
        elif not (heads or broadcasts or depth >= _HALVED_FROM):
            return ()
        found = _Grower(self.units, self.chains, names, set(members), test).blocks()
        return tuple(_within(one, set(match.nodes)) for one in found)

    def _growth(self, seed: Unit, prologue: bool) -> Iterator[frozenset[Unit]]:
        """Ever larger sets of units, until something that cannot wait needs one of their values."""
        members, waiting, start = {seed}, set[Node](), self.place[seed.nodes[0]]
        self._draw_in(members, seed, prologue)
        for node in self.units.nodes[start + 1 :]:
            unit = self.units.holding.get(node)
            unit = (
                unit if unit and unit.op.kind not in (*INDEXING, "pool") and _may_share(unit, seed) else None
            )
            uses = any(self.units.holding.get(arg) in members for arg in node.all_input_nodes)
            waits = not waiting.isdisjoint(node.all_input_nodes)
            if unit in members or not (uses or waits):
                if unit is None and ops.is_barrier(node):
                    return
                continue
            if unit is None or waits:
                if len(waiting) == _MOST_WAITING or not self._may_wait(node):
                    return
                waiting.add(node)
                continue
            if unit not in self.free or (unit.dense and not may_join(unit.dense.n_in, unit.dense.n_out)):
                return
            members.add(unit)
            self._draw_in(members, seed, prologue)
            layers = sum(one.dense is not None for one in members)
            if layers > _MOST_LAYERS or len(members) > _MOST_UNITS:
                return
            if layers > 1:
                yield frozenset(members)

    def _may_wait(self, node: Node) -> bool:
        plain = node.meta.get("pure") or node.target is ops.unpack or ops.op_name(node) in _MAY_WAIT
        return bool(plain) and node not in self.pinned and not ops.is_barrier(node)

    def _draw_in(self, members: set[Unit], seed: Unit, prologue: bool) -> None:
        """Add what only the members use: the other half of a gate, or a norm before the first layer."""
        holding, start = self.units.holding, self.place[seed.nodes[0]]

        def fits(unit: Unit | Node) -> bool:
            if (
                not isinstance(unit, Unit)
                or unit in members
                or unit not in self.free
                or not _may_share(unit, seed)
            ):
                return False
            if self.place[unit.nodes[0]] < start:
                free = not unit.in_place and not any(node in self.chain_of for node in unit.nodes)
                if not (prologue and free and (unit.op.kind in _PROLOGUE or unit.joins_edges)):
                    return False
            users = {holding.get(user) for node in unit.nodes for user in node.users}
            if not users <= members | {unit} or unit.op.kind == "alias":
                return False
            # Only layers may take a concatenation, so one that is joined again stays an input.
            return unit.op.kind != "concat" or not any(
                user and user is not unit and user.op.kind == "concat" for user in users
            )

        while more := {arg for unit in members for arg in unit.args if fits(arg)}:
            members |= more  # type: ignore[arg-type]

    def _match(self, members: frozenset[Unit]) -> Match | None:
        borrowed = {unit for unit in members if unit.op.kind in ENCODINGS and not self._is_own(unit, members)}
        nodes = sorted(
            (node for unit in members - borrowed for node in unit.nodes), key=self.place.__getitem__
        )
        inside = set(nodes)
        chains = [self.chain_of[node] for node in nodes if node in self.chain_of]
        if not all(map(inside.issuperset, chains)):
            return None
        leaving = [node for node in nodes if not inside.issuperset(node.users)]
        waiting = self._waiting(nodes)
        if waiting is None or not self._may_move(members, nodes):
            return None
        ordered = sorted(members, key=lambda unit: self.place[unit.nodes[-1]])
        named = {node: unit for unit in ordered for node in unit.results}  # An op in place takes a name over.
        makers = {node: named.get(node) for node in leaving}
        if _shows_rounded_result(members, set(makers.values())):
            return None
        found = assemble(ordered, makers)
        if found is None or not found.block.extras or not self.accepts(members, found.block):
            return None
        if any(not inside.isdisjoint(node.all_input_nodes) for node in found.inputs):
            return None  # An inlined table is made after one of the block's own values.
        if found.block.mixes_rows and (self._feeding(members, "gather") or self._draining(members)):
            return None  # It could not take those in, and the blocks that can would be lost.
        if not any(_runs(name, found.block) for name in self.backends):
            return None
        params = tuple(param for unit in ordered for param in unit.params)
        if any(param in inside or not isinstance(param, Node) for param, _ in params):
            return None
        denses = tuple(unit.dense for unit in ordered if unit.dense)
        return Match(
            found.block,
            found.ranks,
            tuple(nodes),
            found.inputs,
            params,
            found.results,
            denses,
            waiting,
            borrowed=tuple(unit.nodes for unit in ordered if unit in borrowed),
        )

    def _waiting(self, nodes: list[Node]) -> tuple[Node, ...] | None:
        """The ops that must move behind the block. None where one cannot, or where the block needs it."""
        inside, waiting = set(nodes), dict[Node, None]()
        for node in self.units.nodes[self.place[nodes[0]] : self.place[nodes[-1]] + 1]:
            waits = any(arg in waiting for arg in node.all_input_nodes)
            if node in inside:
                if waits:
                    return None
            elif waits or not inside.isdisjoint(node.all_input_nodes):
                if not self._may_wait(node):
                    return None
                waiting[node] = None
        return tuple(waiting)

    def _may_move(self, members: frozenset[Unit], nodes: list[Node]) -> bool:
        """A block runs where its last op stood, so its other ops must be free to move there."""
        inside, end = set(nodes), self.place[nodes[-1]]
        draws = [self.place[unit.nodes[0]] for unit in members if unit.op.kind in DROPOUTS]
        for node in self.units.nodes[self.place[nodes[0]] : end]:
            computes = node.op.startswith("call") and not node.meta.get("pure")
            # Random numbers must be drawn in their old order.
            reorders = (
                computes
                and self.place[node] > min(draws, default=end)
                and ops.op_name(node) not in _NOT_RANDOM
            )
            sums = (unit := self.units.holding.get(node)) and unit.op.kind in INDEXING  # Into fresh zeros.
            if node not in inside and (reorders or (ops.is_barrier(node) and not sums)):
                return False
        return True
