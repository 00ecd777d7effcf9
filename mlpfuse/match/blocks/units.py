"""Reads a graph as units: the nodes that amount to one op of a block."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from mlpfuse.ir.activations import IDENTITY
from mlpfuse.ir.ops import INDEXING, Op
from mlpfuse.ir.ops.cycles import MAX_CYCLE
from mlpfuse.match import formula, ops, stacked, vectors
from mlpfuse.match.blocks import bands, encodings, indexing, norms, operands, parts, pooling, radial
from mlpfuse.match.dense import Dense, as_convolution, as_dense, example, fixed_shape, origins
from mlpfuse.match.readings import Reading, Readings

ALIAS = Op("alias")  # The tensor itself, or a copy.
GLU = Op("glu")  # One node that amounts to four ops.
#: Each piece is a matmul of its own, so beyond this many an inner concatenation is better made.
_MOST_PIECES = 4
_MOST_WAVES = 256  # Of an encoding that is joined in a loop.


@dataclass(eq=False)
class Unit:
    op: Op  # Without its operands.
    sources: tuple[Node, ...]
    nodes: tuple[Node, ...]
    params: tuple[tuple[Node, bool], ...] = ()  # Each with whether it must be transposed.
    dense: Dense | None = None
    axis: int | None = None  # That of the features, where the op names one.
    ranks: tuple[int, ...] = ()  # Of the tensors that it takes, where not all will do.
    results: tuple[Node, ...] = ()  # Names for the tensor that it gives.
    members: int = 0  # Of the ensemble whose stacked parameters it takes.
    subtracts: bool = False  # It is a sum whose second operand is negated, which is exact.
    joins_edges: bool = False  # It combines only gathered rows, as ``h[source] - h[sink]`` does.
    #: For each source, the unit that made it, or the node itself where none did.
    args: list[Unit | Node] = field(default_factory=list)

    @property
    def in_place(self) -> bool:
        """A sum by index is read only where that does not show."""
        return self.op.kind not in INDEXING and any(map(ops.is_in_place, self.nodes))


class Units:
    def __init__(self, graph: Graph, skipped: Callable[[str], bool]) -> None:
        self._readings, self._skipped = Readings(graph), skipped
        self.nodes, self.place = self._readings.nodes, self._readings.place
        self.made_by: dict[Node, Unit] = {}
        self.holding: dict[Node, Unit] = {}
        self.all: list[Unit] = []
        # An encoding shows only at its last node, by when its sines would have been read as activations.
        encoded = {_first_use(unit): unit for unit in self._encodings()}
        taken = {node for unit in encoded.values() for node in unit.nodes}
        self._has_stacks = any(map(stacked.as_stacked, self.nodes))
        self._nested = _nested_concatenations([node for node in self.nodes if node not in taken])
        for node in self.nodes:
            if node.op.startswith("call") and node not in self.holding and not node.meta.get("pure"):
                for unit in [encoded[node]] if node in encoded else [] if node in taken else self._read(node):
                    self._add(unit)

    def _add(self, unit: Unit) -> None:
        if not all(map(_is_tensor, unit.sources)) or any(node in self.holding for node in unit.nodes):
            return
        if unit.in_place and not self._is_private(unit):
            return
        unit.args = [self.made_by.get(source, source) for source in unit.sources]
        unit.results = unit.results or unit.nodes[-1:]
        unit.joins_edges = _joins_edges(unit)
        self.all.append(unit)
        self.holding |= dict.fromkeys(unit.nodes, unit)
        self.made_by |= dict.fromkeys(unit.results, unit)

    def _is_private(self, unit: Unit) -> bool:
        """Whether the tensor that the unit overwrites is a fresh one that nothing else has a name for."""
        node, names = unit.sources[0], {*unit.nodes}
        if unit.op.kind in ("activate", "alias"):  # A reading has seen to the users of its own start.
            names |= set(node.users)
        while True:
            maker = self.holding.get(node)
            if maker is None or maker.op.kind == "part" or not names.issuperset(node.users):
                return False
            if node in ops.saved_by(node):  # PyTorch's backward would raise.
                return False
            if not (ops.is_in_place(node) or formula.passes_through(node)):
                return True
            names |= set(maker.nodes)
            node = node.all_input_nodes[0]

    def _read(self, node: Node) -> list[Unit]:
        name = ops.op_name(node)
        if dense := as_dense(node) or as_convolution(node):
            # Angles can run to thousands, where their last bits show in the result.
            return [] if self._skipped(dense.name) or encodings.is_angle(dense.out) else _layer(dense)
        if dense := stacked.as_stacked(node):
            return [] if self._skipped(dense.name) else _layer(dense)
        if picked := indexing.read(node, self.place, self._like):
            nodes = tuple(sorted(picked.nodes, key=self.place.__getitem__))
            return [Unit(picked.op, picked.sources, nodes, ranks=picked.ranks)]
        if name in ("chunk", "split", "getitem", "glu"):
            return self._parts(node)
        if name in pooling.NAMES and (pool := self._pool(node)):
            return [pool]
        if name in ops.JOINS:
            joins = [] if node in self._nested else _concatenation(node)
            return [_flattened(unit, lambda inner, _: inner in self._nested) for unit in joins]
        if found := norms.read(node):
            sorted_nodes = tuple(sorted(found.nodes, key=self.place.__getitem__))
            params = tuple((param, False) for param in found.params)
            return [Unit(found.op, (found.x,), sorted_nodes, params, axis=found.axis, ranks=found.ranks)]
        unit = self._activation(node) or _dropout(node) or _arithmetic(node, self._has_stacks)
        return list(filter(None, [unit or _member_affine(node)]))

    def _like(self, x: Node) -> tuple[Node, int, bool] | None:
        """The weight and width of the layer behind these rows, and whether autocast narrows them."""
        units = [self.made_by[x]] if x in self.made_by else []
        for unit in units:
            if not unit.dense:
                units += (arg for arg in unit.args if isinstance(arg, Unit) and arg not in units)
        layer = max(filter(None, (unit.dense for unit in units)), key=lambda one: one.n_out, default=None)
        if not layer or any(unit.op.kind in ("part", "glu", "concat") for unit in units):
            return None
        steps = [unit for unit in units if not unit.dense]
        mixes = any(unit.params or not all(arg in units for arg in unit.args) for unit in steps)
        if mixes and layer.n_out == 1:  # It only weighs wider rows.
            return None
        return layer.weight, layer.n_out, not (mixes or any(unit.op.gives == "wide" for unit in steps))

    def _pool(self, node: Node) -> Unit | None:
        """The convolution before it tells the rank."""
        x: Any = node.args[0] if node.args else None
        maker: Any = self.made_by.get(x) if isinstance(x, Node) else None
        while isinstance(maker, Unit) and not maker.dense:
            maker = next((arg for arg in maker.args if isinstance(arg, Unit)), None)
        if not (maker and maker.axis == 1 and (found := pooling.read(node, *maker.ranks))):
            return None
        op, nodes, result = found
        return Unit(op, (x,), tuple(sorted(nodes, key=self.place.__getitem__)), results=(result,))

    def _encodings(self) -> Iterator[Unit]:
        yield from filter(None, map(self._encoding, self.nodes))
        for found in bands.read_all(self.nodes, self.place):
            nodes = tuple(sorted(found.nodes, key=self.place.__getitem__))
            yield Unit(found.op, (found.x,), nodes, ((_as_vector(found, nodes), False),), ranks=found.ranks)
        for op, x, params, nodes, ranks in filter(None, map(radial.read, self.nodes)):
            yield Unit(op, (x,), nodes, tuple((param, False) for param in params), ranks=ranks)

    def _encoding(self, node: Node) -> Unit | None:
        for joined in (_flattened(unit, _is_inner) for unit in _concatenation(node)):
            pieces = joined.sources
            if all(map(_is_tensor, pieces)) and (found := encodings.read(joined.nodes, pieces)):
                nodes = tuple(sorted(found.nodes, key=self.place.__getitem__))
                return Unit(found.op, (found.x,), nodes, axis=joined.axis)
        return None

    def _activation(self, node: Node) -> Unit | None:
        tensors = [arg for arg in node.all_input_nodes if not arg.meta.get("pure")]
        if len(tensors) != 1 or ops.op_name(node) not in ops.POINTWISE | ops.ARITHMETIC:
            return None
        (x,) = tensors
        readings = [one for one in self._readings.of(x) if one.after[:1] == (node,)]
        if not readings and not ops.is_in_place(node):  # Others use the tensor too.
            value = formula.Z if formula.passes_through(node) else formula.evaluate(node, {x: formula.Z})
            if activation := value and formula.recognise(value):
                readings = [Reading(activation, (node,), (node,))]
        for activation, after, results in reversed(readings):
            widens = any(ops.op_name(one) in formula.WIDENS for one in after)
            varies = activation.kind == "none" and any(map(formula.symbolic_floats, after))
            if not (
                varies or any(map(ops.is_reshape, after)) or (widens and any(map(ops.is_in_place, after)))
            ):
                op = Op("activate", activation=activation, gives="wide" * widens)
                return Unit(
                    ALIAS if activation == IDENTITY and not widens else op, (x,), after, results=results
                )
        return None

    def _parts(self, node: Node) -> list[Unit]:
        """Columns of a layer's output."""
        x: Any = node.args[0] if node.args else None
        maker = self.made_by.get(x) if isinstance(x, Node) else None
        if maker is None or maker.op.kind != "linear":
            return []
        if ops.op_name(node) == "glu":
            axis = ops.argument(node, 1, "dim", -1)
            return [Unit(GLU, (x,), (node,), axis=axis)] * (type(axis) is int and maker.op.width % 2 == 0)
        return [
            Unit(
                Op("part", width=len(part.columns), number=part.columns.start),
                (x,),
                part.nodes,
                axis=part.axis,
            )
            for part in parts.read(node, maker.op.width)
        ]


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and not node.meta.get("pure")


def _joins_edges(unit: Unit) -> bool:
    if unit.subtracts and all(node.op == "placeholder" and "known" in node.meta for node in unit.sources):
        return len({str(example(node).shape) for node in unit.sources}) == 1  # A caller has gathered them.
    return unit.op.kind in ("add", "mul") and all(
        isinstance(arg, Unit) and (arg.op.kind == "gather" or arg.joins_edges) for arg in unit.args
    )


def _first_use(unit: Unit) -> Node:
    """Of its source, which is made by then. Views of its frequencies may come earlier."""
    return next(node for node in unit.nodes if unit.sources[0] in node.all_input_nodes)


def _as_vector(found: bands.Bands, nodes: Sequence[Node]) -> Node:
    """In floats, and where the ops take them one by one, on the device of the coordinates."""
    given, then = found.frequencies, partial(operands.inlined, nodes[-1])
    vector = given if isinstance(given, Node) else then(operands.stacked, given)
    if len(shape := fixed_shape(vector) or ()) > 1:
        vector = then(operands.flattened, vector, shape)
    if found.unit != 1:
        vector = then(operator.mul, vector, found.unit)
    uses = (node for node in nodes if given in node.all_input_nodes and not node.meta.get("pure"))
    picked = all(ops.op_name(use) == "getitem" and type(use.args[1]) is int for use in uses)
    if picked and len(shape) < 2 and "example_value" not in vector.meta:
        return then(operands.beside, vector, found.x)
    held = origins(vector)
    floats = held and all(example(one).is_floating_point() for one in held)
    return vector if floats else then(operands.as_floats, vector)


def _layer(dense: Dense) -> list[Unit]:
    """A bias that is added apart stays apart, since under autocast the sum is then fp32."""
    product, name = dense.nodes[0], ops.op_name(dense.nodes[0])
    inner = dense.bias is not None and len(dense.nodes) == 1
    params: Any = ((dense.weight, dense.transposed), (dense.bias, False))[: 1 + inner]
    op = Op("linear", width=dense.n_out, params=("weight", "bias")[: 1 + inner])
    unit = Unit(op, (dense.x,), (product,), params, dense, axis=-1, ranks=(2,) * (name in ("addmm", "mm")))
    if dense.members:
        return [replace(unit, ranks=dense.ranks, members=dense.members)]
    return [replace(unit, axis=1, ranks=(2 + int(name[4]),)) if name in ops.CONVOLUTIONS else unit]


def _concatenation(node: Node) -> list[Unit]:
    if (name := ops.op_name(node)) not in ops.JOINS:
        return []
    joined = ops.argument(node, 0, "tensors")
    axis = node.kwargs.get("axis", ops.argument(node, 1, "dim", ops.JOINS[name]))
    plain = isinstance(joined, (tuple, list)) and len(joined) > 1 and "out" not in node.kwargs
    return [Unit(Op("concat"), tuple(joined), (node,), axis=axis)] if plain and type(axis) is int else []


def _flattened(unit: Unit, is_inner: Callable[[Node, Unit], bool]) -> Unit:
    sources, nodes, waiting = list[Node](), {*unit.nodes}, [*unit.sources]
    while waiting:
        if is_inner(source := waiting.pop(), unit) and len(sources) + len(waiting) < _MOST_WAVES:
            waiting += _concatenation(source)[0].sources
            nodes.add(source)
        else:
            sources.insert(0, source)
    return replace(unit, sources=tuple(sources), nodes=tuple(sorted(nodes)))


def _is_inner(node: Node, outer: Unit) -> bool:
    joins = _concatenation(node) if _is_tensor(node) and len(node.users) == 1 else ()
    return any(one.axis == outer.axis for one in joins)


def _nested_concatenations(nodes: Sequence[Node]) -> set[Node]:
    """Those whose pieces can be handed on to the concatenation that is their only user."""
    nested, pieces, joins = set[Node](), dict[Node, int](), dict[Node, Unit]()
    for node in nodes:
        if ops.is_barrier(node):  # It may change a piece that has been copied already.
            joins.clear()
        for unit in _concatenation(node):
            if all(map(_is_tensor, unit.sources)):
                inner = {one for one in unit.sources if one in joins and joins[one].axis == unit.axis}
                inner = {one for one in inner if len(one.users) == 1}
                count = sum(pieces[one] if one in inner else 1 for one in unit.sources)
                joins[node], pieces[node] = unit, count if count <= _MOST_PIECES else len(unit.sources)
                nested |= inner if count <= _MOST_PIECES else set()
    return nested


def _dropout(node: Node) -> Unit | None:
    if ops.op_name(node) != "dropout" or not node.args:
        return None
    rate, training = (
        ops.argument(node, 1, "p", 0.5),
        ops.argument(node, 2, "training", node.kwargs.get("train", True)),
    )
    if training is not True or type(rate) is not float or not 0 < rate < 1:
        return None
    return Unit(Op("dropout" + "_" * ops.is_in_place(node), number=rate), node.args[:1], (node,))  # type: ignore[arg-type]


def _arithmetic(node: Node, has_stacks: bool) -> Unit | None:
    name, args = ops.op_name(node), node.args
    if name not in ("add", "sub", "mul") or node.kwargs or len(args) != 2 or not all(map(_is_tensor, args)):
        return None
    gives = "first" * ops.is_in_place(node)
    for x, other in (args, args[::-1])[: 2 - ops.is_in_place(node)] if name != "sub" else ():
        vector = vectors.behind(other, node)  # type: ignore[arg-type]
        op = Op("shift", params=("bias",)) if name == "add" else Op("scale", params=("weight",))
        unit = Unit(replace(op, gives=gives), (x,), (node,), axis=-1)  # type: ignore[arg-type]
        if has_stacks and (rows := stacked.vector_shape(other)):
            return replace(unit, params=((other, False),), members=rows[0])  # type: ignore[arg-type]
        if len(shape := fixed_shape(vector.node) or ()) == 1 and shape != (1,):
            return replace(unit, params=((vector.node, False),), ranks=vector.ranks)
    if any(fixed_shape(arg) is not None for arg in args):
        return None  # A scalar or a table broadcasts, so every call would decline the whole block.
    op = Op("mul" if name == "mul" else "add", gives=gives)
    return Unit(op, args, (node,), subtracts=name == "sub")  # type: ignore[arg-type]


def _member_affine(node: Node) -> Unit | None:
    """A product or a sum with a parameter of (members, width), or both at once by ``addcmul``."""
    name, in_place = ops.op_name(node), ops.is_in_place(node)
    roles = {"mul": ("weight",), "add": ("bias",), "addcmul": ("weight", "bias")}.get(name, ())
    args: Any = node.args
    if node.kwargs or not roles or len(args) != 1 + len(roles) or (in_place and name == "addcmul"):
        return None
    *bias, first, second = args
    for x, own in ((first, second), (second, first))[: 2 - in_place]:
        shape, *others = {fixed_shape(one) or () for one in (own, *bias)}
        if len(shape) == 2 and 1 < shape[0] <= MAX_CYCLE and shape[1] > 1 and not (others or fixed_shape(x)):
            op = Op("member_affine", params=roles, number=shape[0], gives="first" * in_place)
            params = tuple((one, False) for one in (own, *bias))
            return Unit(op, (x,), (node,), params, axis=-1, ranks=(2, 3, 4))
    return None
