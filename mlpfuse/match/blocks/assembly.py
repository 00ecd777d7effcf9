"""From a set of units to the description of their block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import DROPOUTS, ENCODINGS, INDEXING, KINDS, Op
from mlpfuse.ir.ops.encodings import MAX_COORDINATES, copies
from mlpfuse.match import ops
from mlpfuse.match.blocks.encodings import angle_count
from mlpfuse.match.blocks.units import Unit


class Assembled(NamedTuple):
    block: Graph
    ranks: tuple[int, ...]
    inputs: tuple[Node, ...]
    results: dict[Node, int]


def assemble(units: Sequence[Unit], leaving: Mapping[Node, Unit | None]) -> Assembled | None:
    """``leaving`` has the nodes that others use, each with the unit whose result it names.

    No output may feed another, since a hook on it, or a gradient taken at it, would miss that path.
    Rows that are summed by index may, and the caller sees to that.
    """
    members = set(units)
    operands = {unit: [*zip(_named(unit), unit.args, strict=True)] for unit in units}
    outside = dict.fromkeys(name for unit in units for name, arg in operands[unit] if arg not in members)
    inputs = sorted(outside, key=lambda name: name[1])  # Tables come last, so that the first has the rows.
    steps = [
        Op("input", width=1 if holds == "indices" else angle_count(node), holds=holds)
        for node, holds in inputs
    ]
    index = dict[Unit | Node | None, int]()
    leaves = set(leaving.values())
    for unit in units:
        if any(arg in members and arg not in index for arg in unit.args):
            return None
        args = tuple(index[arg] if arg in members else inputs.index(name) for name, arg in operands[unit])
        # On memory that is not the block's own, or is not dense, these would act otherwise.
        if (unit.in_place or unit.op.kind in DROPOUTS) and steps[args[0]].kind in ("input", "part", "gather"):
            return None
        if unit.op.kind == "alias":
            index[unit] = args[0]
            continue
        if unit.op.kind == "glu" and steps[args[0]].kind != "linear":
            return None
        if unit.op.kind == "index_add" and unit is units[-1] and unit.args[-1] in leaves:
            index[unit.args[-1]] = len(steps)
            steps.append(Op("activate", args[-1:]))
        if unit.subtracts:
            steps.append(Op("activate", args[1:], activation=Activation(gain=-1.0)))
            args = args[0], len(steps) - 1
        steps += _glu(steps, *args) if unit.op.kind == "glu" else [replace(unit.op, args=args)]
        index[unit] = len(steps) - 1
    if not all(maker in members for maker in leaving.values()):
        return None
    outputs = sorted({index[maker] for maker in leaving.values()})
    channels_first = any(ops.op_name(unit.nodes[0]) in ops.CONVOLUTIONS for unit in units)
    if channels_first and any(ops.op_name(node) == "contiguous" for unit in units for node in unit.nodes):
        return None  # On a channels-last tensor it changes the strides, and so the masks of later dropouts.
    stack, *others = {unit.members for unit in units if unit.params}
    ranks = _stacked_ranks(units) if stack else _ranks(units, channels_first)
    n_ins = {index[unit]: unit.dense.n_in for unit in units if unit.dense}
    if stack and _shows_einsums_order(units, leaving.values()):
        return None
    # Two names for one output must be one tensor, and a copy is not.
    if ranks is None or others or len(outputs) != len(set(leaving.values())):
        return None
    block = Graph(tuple(steps), tuple(outputs), channels_first, stack).with_inputs(
        _input_widths(steps, n_ins)
    )
    if block.flaw() or [layer.n_in for layer in block.layers] != list(n_ins.values()):
        return None
    results = {node: outputs.index(index[maker]) for node, maker in leaving.items()}
    return Assembled(block, ranks, tuple(node for node, _ in inputs), results)


def _named(unit: Unit) -> Iterator[tuple[Node, str]]:
    """Its sources with what each holds, since one tensor may serve both as rows and as a table."""
    takes = KINDS[unit.op.kind].takes if unit.op.kind in INDEXING else ("",) * len(unit.sources)
    return zip(unit.sources, takes, strict=True)


def _glu(steps: Sequence[Op], layer: int) -> list[Op]:
    """The ops that follow ``steps`` for ``F.glu`` of this layer's output."""
    half, at = steps[layer].width // 2, len(steps)
    value, gate = (Op("part", (layer,), half, number=start) for start in (0, half))
    return [value, gate, Op("activate", (at + 1,), activation=Activation("sigmoid")), Op("mul", (at, at + 2))]


def _ranks(units: Sequence[Unit], channels_first: bool) -> tuple[int, ...] | None:
    """Those at which every op's axis is that of the features. Empty for all, and None for none."""
    allowed = [set(unit.ranks) for unit in units if unit.ranks]
    for axis in {unit.axis for unit in units if unit.axis is not None}:
        if channels_first and axis != 1:
            return None
        if not channels_first and axis != -1:
            allowed.append({axis + 1} if axis > 0 else set())
    return (tuple(sorted(set.intersection(*allowed))) or None) if allowed else ()


def _stacked_ranks(units: Sequence[Unit]) -> tuple[int, ...] | None:
    """Of the inputs. Whatever has met a stacked parameter has three dimensions."""
    allowed, own = {2, 3}, set[Unit | Node]()
    for unit in units:
        takes = set(unit.ranks or (2, 3))
        takes &= takes if unit.axis is None or unit.axis == -1 else {unit.axis + 1}
        if own.isdisjoint(unit.args):
            allowed &= takes
        elif 3 not in takes:
            return None
        own.update([unit] if unit.members or not own.isdisjoint(unit.args) else ())
    return tuple(sorted(allowed)) or None


def _shows_einsums_order(units: Sequence[Unit], leaving: Iterable[Unit | None]) -> bool:
    """From a matrix, einsum gives the members second in memory, which strides and dropout's masks follow."""
    permuted = set[Unit | Node]()
    for unit in units:
        keeps = not unit.dense and unit.op.kind != "layer_norm" and not permuted.isdisjoint(unit.args)
        permuted.update([unit] if keeps or (unit.dense and unit.ranks == (2,)) else ())
    return not permuted.isdisjoint([*leaving, *(unit for unit in units if unit.op.kind in DROPOUTS)])


def _coordinates(steps: Sequence[Op], pieces: Sequence[int], room: int) -> dict[int, int]:
    """Widths for what is encoded, at which these pieces of a concatenation can fill ``room`` columns."""
    counts = Counter(steps[at].args[0] for at in pieces if steps[at].waves for _ in range(copies(steps[at])))
    others = [at for at in pieces if not steps[at].waves and at not in counts]
    counts.update(at for at in pieces if at in counts)
    ways: dict[int, dict[int, int]] = {0: {}}  # By the columns that they fill.
    for x, count in counts.items():
        ways = {
            filled + count * width: {**way, x: width}
            for filled, way in ways.items()
            for width in range(1, MAX_COORDINATES + 1)
        }
    return ways.get(min(ways) if others else room, {})


def _alike(steps: Sequence[Op]) -> list[int]:
    """For each op, the input whose width it has, or itself. Inputs that are combined count as one."""
    source = list[int]()
    for at, op in enumerate(steps):
        taken = [source[arg] for arg in op.args[: 1 if op.kind == "gather" else None]]
        keeps = op.kind in ("gather", "activate", "add", "mul") and not any(steps[one].args for one in taken)
        first = max(taken, key=lambda one: steps[one].width) if keeps else at
        source = [first if keeps and one in taken else one for one in source] + [first]
    return source


def _input_widths(steps: Sequence[Op], n_ins: Mapping[int, int]) -> list[int]:
    """What the layers imply. Several unknown inputs of one concatenation are taken to be equal."""
    widths = [0 if op.waves else op.width for op in steps]
    source = _alike(steps)
    # Indices have no say.
    steps = [
        replace(op, args=tuple(source[at] for at in op.args if steps[at].holds != "indices")) for op in steps
    ]

    def settle(guess: bool) -> None:
        for at, op in (*enumerate(steps), *reversed(list(enumerate(steps)))):
            unknown = [arg for arg in op.args if not widths[arg]]
            if op.kind == "linear":
                widths[op.args[0]] = widths[op.args[0]] or n_ins[at]
            elif op.kind in ENCODINGS:
                widths[op.args[0]] = widths[op.args[0]] or widths[at] // copies(op)
                widths[at] = widths[at] or widths[op.args[0]] * copies(op)
            elif op.kind == "concat" and not unknown:
                widths[at] = widths[at] or sum(widths[arg] for arg in op.args)
            elif op.kind == "concat" and widths[at] and any(steps[arg].waves for arg in unknown):
                room = widths[at] - sum(widths[arg] for arg in op.args)
                for x, width in _coordinates(steps, unknown, room).items() if guess else ():
                    widths[x] = widths[x] or width
            elif op.kind == "concat" and widths[at] and (guess or len(set(unknown)) == 1):
                widths[max(unknown, key=unknown.count)] = max(
                    1, (widths[at] - sum(widths[arg] for arg in op.args)) // len(unknown)
                )
            elif op.args and op.kind not in ("concat", "part"):
                known = max(widths[one] for one in (at, *op.args))
                for one in (at, *unknown):
                    widths[one] = widths[one] or known

    for guess in (False, False, *[True] * len(steps)):
        if all(widths[at] for at in source):
            break
        settle(guess)
    return [widths[at] for at, op in zip(source, steps, strict=True) if op.kind == "input"]
