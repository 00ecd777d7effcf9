"""Recognises sines and cosines of coordinates that are broadcast against a tensor of frequencies.

There are too many ways to lay out such a product for patterns. So the ops are run on small arrays in which
each element says what it would be, and the result is compared with each layout that the op has.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy
from torch.fx import Node
from torch.fx.node import map_arg

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.ops import Op
from mlpfuse.ir.ops.bands import AXES, EARLY, columns
from mlpfuse.ir.ops.definition import Shape
from mlpfuse.ir.ops.encodings import MAX_COORDINATES, WAVES, copies
from mlpfuse.match import formula, ops
from mlpfuse.match.blocks.encodings import folds
from mlpfuse.match.dense import example, fixed_shape

MAX_BANDS, _MOST_OPS = 128, 512
#: The leading dimensions of the arrays. Each rank has two with no size in common, which no constant can fit.
_BATCHES = ((5,), (3,), (3, 2), (2, 5), (2, 3, 4), (3, 5, 2))
#: The first width that the ops take must tell the axes apart, if any can.
_WIDTHS = (3, 2, *range(4, MAX_COORDINATES + 1), 1)
_SHAPES = tuple((*batch, width) for batch, width in product(_BATCHES, _WIDTHS))
_NAMES = ("x", *WAVES)
_NONE = -1
#: What an element is: ``wave(x[row, coordinate] * early * (frequencies[band] * unit) * late + phase)``.
_ELEMENT = numpy.dtype(
    [(name, "i4") for name in ("row", "coordinate", "band", "wave")]
    + [(name, "f8") for name in ("early", "unit", "late", "phase")]
)


#: A tensor with one dimension of more than 1, or for each scalar the nodes that read it.
Frequencies = Node | tuple[tuple[Node, ...], ...]


class Bands(NamedTuple):
    op: Op
    x: Node
    frequencies: Frequencies
    unit: float  # It multiplies them first.
    nodes: set[Node]
    ranks: tuple[int, ...]


class _NoEncoding(Exception):
    """An op does what no encoding does."""


def _need(condition: Any) -> None:
    if not numpy.all(condition):
        raise _NoEncoding


def _elements(shape: Sequence[int], **fields: Any) -> numpy.ndarray:
    found = numpy.zeros(shape, _ELEMENT)
    for name, value in ({"row": _NONE, "band": _NONE, "early": 1, "unit": 1, "late": 1} | fields).items():
        found[name] = value
    return found


def _coordinates(shape: Shape) -> numpy.ndarray:
    rows = numpy.arange(numpy.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return _elements(shape, row=rows, coordinate=numpy.arange(shape[-1]))


def _is_array(value: object) -> bool:
    return isinstance(value, numpy.ndarray)


def _changed(a: numpy.ndarray, field: str, value: Any) -> numpy.ndarray:
    """Before any wave or phase. PyTorch rounds each step, so there is one of each kind."""
    _need((a["row"] != _NONE) & (a["wave"] == 0) & (a[field] == _elements(())[field]))
    _need(field == "wave" or a["phase"] == 0)
    found = a.copy()
    found[field] = value
    return found


def _mul(a: Any, b: Any) -> numpy.ndarray:
    a, b = (b, a) if not _is_array(a) or (_is_array(b) and (a["row"] == _NONE).all()) else (a, b)
    if not _is_array(b):
        field = "unit" if (a["row"] == _NONE).all() else "early" if (a["band"] == _NONE).all() else "late"
        factor, a = _number(b), a.copy()
        before, *others = numpy.unique(a[field])
        _need(not others and (before == 1 or folds((before, factor))))
        _need((a["wave"] == 0) & (a["phase"] == 0) & ((a["row"] == _NONE) == (field == "unit")))
        a[field] = before * factor
        return a
    a, b = numpy.broadcast_arrays(a, b)
    _need(b["row"] == _NONE)
    return _changed(_changed(a, "band", b["band"]), "unit", b["unit"])


def _add(a: Any, b: Any) -> numpy.ndarray:
    return _changed(a, "phase", _number(b)) if _is_array(a) else _add(b, a) if _is_array(b) else a + b


def _number(value: object) -> float:
    if (found := formula.number(value)) is None:
        raise _NoEncoding
    return found


def _getitem(a: numpy.ndarray, index: Any) -> numpy.ndarray:
    """Only frequencies are picked, since a slice would mean something else at another width."""
    whole = all(one in (None, ..., slice(None)) for one in (index if type(index) is tuple else [index]))
    _need(whole or (type(index) is int and a["row"] == _NONE))
    return numpy.asarray(a[index])


def _flatten(a: numpy.ndarray, start_dim: int = 0, end_dim: int = -1) -> numpy.ndarray:
    return a.reshape(*a.shape[: start_dim % a.ndim], -1, *a.shape[end_dim % a.ndim + 1 :])


def _listed(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


_VIEWS: dict[str, Callable[..., Any]] = {
    "getitem": _getitem,
    "unsqueeze": lambda a, dim: numpy.expand_dims(a, dim),
    "flatten": _flatten,
    **dict.fromkeys(("view", "reshape"), lambda a, *sizes: a.reshape(_listed(sizes))),
    "permute": lambda a, *dims: a.transpose(_listed(dims)),
    "transpose": lambda a, dim0, dim1: a.swapaxes(dim0, dim1),
    "mT": lambda a, _: a.swapaxes(-1, -2),
    "contiguous": lambda a: a,
}
_OPS: dict[str, Callable[..., Any]] = _VIEWS | {
    "mul": _mul,
    "add": _add,
    "sin": lambda a: _changed(a, "wave", _NAMES.index("sin")),
    "cos": lambda a: _changed(a, "wave", _NAMES.index("cos")),
    "cat": lambda tensors, dim=0: numpy.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: numpy.stack(tensors, dim),
    "shape": lambda a, _: a.shape,
    "size": lambda a, dim=None: a.shape if dim is None else a.shape[dim],
    "dim": lambda a: a.ndim,
    "ndim": lambda a, _: a.ndim,
    "len": len,
}
_ON_SIZES = (operator.getitem, operator.add, operator.sub, operator.mul)


def _is_step(node: Node) -> bool:
    on_sizes = node.meta.get("pure") and node.target in _ON_SIZES
    return node.target is ops.unpack or on_sizes or (ops.op_name(node) in _OPS and not ops.is_in_place(node))


def _run(nodes: Iterable[Node], values: dict[Node, Any]) -> Iterator[Node]:
    """Those that give a value, in order."""
    for node in nodes:
        # Whatever NumPy refuses, PyTorch would have refused too, or the op is not understood.
        with contextlib.suppress(_NoEncoding, LookupError, TypeError, ValueError, AttributeError):
            args, kwargs = map_arg((node.args, node.kwargs), lambda one: _operand(one, values))
            on_sizes = node.target is ops.unpack or (node.meta.get("pure") and not _is_array(args[0]))
            given = (values[arg] for arg in node.all_input_nodes if arg in values)
            # A size is that of these arrays, and so no factor or phase.
            _need(on_sizes or ops.op_name(node) not in ("mul", "add") or all(map(_is_array, given)))
            function: Any = node.target if on_sizes else _OPS[ops.op_name(node)]
            values[node] = function(*args, **kwargs)
            yield node


def _operand(node: Node, values: Mapping[Node, Any]) -> Any:
    return values[node] if node in values else _number(node)


def _layouts(row: numpy.ndarray, count: int) -> Iterator[Op]:
    """The ops that could give the waves in this row."""
    waves = tuple(
        dict.fromkeys((_NAMES[one["wave"]], float(one["phase"] + (not one["wave"]))) for one in row)
    )
    early, late = (float(row[row["wave"] > 0][0][field]) for field in ("early", "late"))
    for order in permutations(AXES) if 1 in (early, late) else ():
        spelling, gain = (*order, *[EARLY] * (early != 1)), Activation(gain=early * late)
        yield Op("bands", (), count, ("frequencies",), gain, waves=waves, spelling=spelling)


def _has_shape(found: numpy.ndarray | None, op: Op, shape: Shape) -> bool:
    return found is not None and found.shape == (*shape[:-1], shape[-1] * copies(op))


def _is_result(found: Any, op: Op, unit: float, shape: Shape) -> bool:
    """Whether the op gives just that, for coordinates of this shape."""
    if op.definition.flaw(op, shape) or not _has_shape(found, op, shape):
        return False
    waves, coordinates, bands = map(numpy.array, zip(*columns(op, shape[-1]), strict=True))
    names, phases = zip(*op.waves, strict=True)
    expected = _coordinates(shape)[..., coordinates]
    expected["wave"] = numpy.array([*map(_NAMES.index, names)])[waves]
    fields = {"band": bands, "unit": unit, "phase": numpy.array(phases)[waves]}
    fields["early" if EARLY in op.spelling else "late"] = op.activation.gain
    for field, value in fields.items():
        expected[field] = numpy.where(expected["wave"] > 0, value, expected[field])
    return numpy.array_equal(found, expected)


def _op_of(results: Mapping[Shape, numpy.ndarray]) -> tuple[Op, float] | None:
    """With the unit of its frequencies."""
    for shape, found in results.items():
        if found.shape[:-1] == shape[:-1] and (row := found[(0,) * (found.ndim - 1)])["wave"].any():
            layouts = _layouts(row, max(1, int(row["band"].max()) + 1))
            unit = float(row[row["wave"] > 0][0]["unit"])
            if op := next((op for op in layouts if _is_result(found, op, unit, shape)), None):
                return op, unit
    return None


def _ranks(op: Op, unit: float, results: Mapping[Shape, numpy.ndarray]) -> tuple[int, ...]:
    """Those at which the op is right for any batch, at each width that a call would take it for."""
    fitting = {(len(shape), shape[-1]) for shape, found in results.items() if _has_shape(found, op, shape)}
    tried = (shape for shape in _SHAPES if (len(shape), shape[-1]) in fitting)
    wrong = {len(shape) for shape in tried if not _is_result(results.get(shape), op, unit, shape)}
    return tuple(sorted({rank for rank, _ in fitting} - wrong))


class _Candidate:
    """All that follows from one tensor of coordinates and the frequencies by the ops above."""

    def __init__(self, x: Node, frequencies: Frequencies, count: int, place: Mapping[Node, int]) -> None:
        self.x, self.frequencies, self.count = x, frequencies, count
        if isinstance(frequencies, Node):
            shape = fixed_shape(frequencies) or ()
            self.bands = {frequencies: _elements(shape, band=numpy.arange(count).reshape(shape))}
        else:
            self.bands = {one: _elements((), band=at) for at, same in enumerate(frequencies) for one in same}
        found = {x, *self.bands}
        for node in (waiting := [x, *self.bands]):
            for user in node.users if len(found) < _MOST_OPS else ():
                waiting += [user] * (user in place and user not in found and _is_step(user))
                found.add(waiting[-1])
        self.nodes = sorted(found - {x, *self.bands}, key=place.__getitem__)

    def _values(self, shape: Shape) -> dict[Node, Any]:
        values = {self.x: _coordinates(shape), **self.bands}
        return {node: values[node] for node in _run(self.nodes, values) if _is_array(values[node])}

    def _closed(self, end: Node) -> set[Node] | None:
        """What makes it, unless others use some of that. A size that nothing takes may go as well."""
        found, own = {end}, set(self.nodes)
        for node in (waiting := [end]):
            new = [arg for arg in node.all_input_nodes if arg in own and arg not in found]
            waiting += new
            found.update(new)
        for node in reversed(self.nodes):
            idle = node.meta.get("pure") and node < end and found.issuperset(node.users)
            found.update([node] if idle and not found.isdisjoint(node.all_input_nodes) else ())
        kept = {node for node in found if self._stays(node, found)}
        closed = all(user in found - kept for node in found - kept - {end} for user in node.users)
        return found - kept if closed else None

    def _stays(self, node: Node, found: set[Node]) -> bool:
        """The sizes of the coordinates do not need the encoding, and others may use them."""
        inner = (arg for arg in node.all_input_nodes if arg in found)
        return bool(node.meta.get("pure")) and all(self._stays(arg, found) for arg in inner)

    def best(self) -> Bands | None:
        runs = {shape: self._values(shape) for shape in _SHAPES}
        for end in reversed(self.nodes):
            results = {shape: values[end] for shape, values in runs.items() if end in values}
            if not (found := _op_of(results)) or found[0].width != self.count:
                continue
            if (nodes := self._closed(end)) and (ranks := _ranks(*found, results)):
                return Bands(found[0], self.x, self._read_by(nodes), found[1], nodes, ranks)
        return None

    def _read_by(self, nodes: set[Node]) -> Frequencies:
        """Other reads of the scalars may come only after the encoding."""
        if isinstance(self.frequencies, Node):
            return self.frequencies
        return tuple(tuple(one for one in same if nodes & {*one.users}) for same in self.frequencies)


def _behind(node: Node) -> list[Node]:
    """The tensor, and those that it is a view or a multiple of."""
    trail = [node]
    while ops.op_name(node) in (*_VIEWS, "mul") and not ops.is_in_place(node):
        tensors = [arg for arg in node.all_input_nodes if not arg.meta.get("pure")]
        if len(tensors) != 1:
            break
        trail.append(node := tensors[0])
    return trail


def _may_be_frequencies(node: Node) -> bool:
    shape = fixed_shape(node)
    return "known" in node.meta if shape == () else shape is not None and math.prod(shape) in shape


def _products(wave: Node) -> Iterator[tuple[list[Node], Node]]:
    """Where its argument stems from a product with frequencies: what may be the coordinates, and those."""
    for node in (waiting := [wave]):
        tensors = [arg for arg in node.all_input_nodes if not arg.meta.get("pure") and arg not in waiting]
        for x, other in permutations(tensors) if ops.op_name(node) == "mul" and len(tensors) == 2 else ():
            if frequencies := next(filter(_may_be_frequencies, _behind(other)), None):
                yield _behind(x), frequencies
                return
        waiting += (arg for arg in tensors if _is_step(arg) and len(waiting) < 16)


def _scalars(wave: Node) -> Frequencies:
    """The frequencies of all waves that are joined with this one."""
    reads = dict[int, dict[Node, None]]()
    for piece in (piece for join in wave.users for piece in join.all_input_nodes):
        for _, one in _products(piece) if ops.op_name(piece) in WAVES else ():
            reads.setdefault(id(example(one)), {})[one] = None
    scalars = all(fixed_shape(one) == () for same in reads.values() for one in same)
    return tuple(map(tuple, reads.values())) if scalars else ()


def read_all(nodes: Sequence[Node], place: Mapping[Node, int]) -> Iterator[Bands]:
    taken, tried = set[Node](), set[tuple[Node, Frequencies]]()
    for wave in nodes:
        for trail, factor in _products(wave) if ops.op_name(wave) in WAVES and wave not in taken else ():
            frequencies = factor if (shape := fixed_shape(factor)) else _scalars(wave)
            count = math.prod(shape) if shape else len(frequencies)  # type: ignore[arg-type]
            fresh = [x for x in trail if (x, frequencies) not in tried and 0 < count <= MAX_BANDS]
            tried.update((x, frequencies) for x in fresh)
            found = filter(None, (_Candidate(x, frequencies, count, place).best() for x in fresh))
            if best := min(found, key=lambda one: -max(map(place.__getitem__, one.nodes)), default=None):
                taken |= best.nodes
                yield best
