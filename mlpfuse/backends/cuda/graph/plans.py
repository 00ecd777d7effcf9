"""The stages of a workload or of a graph of primitives, and what a forward saves for its backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, ParamSpec, TypeVar

from mlpfuse import collector
from mlpfuse.backends.cuda import forms
from mlpfuse.backends.cuda.graph import indexing
from mlpfuse.backends.cuda.graph.formats import Form, Format, Unsupported
from mlpfuse.backends.cuda.graph.lowering import Lowering
from mlpfuse.backends.cuda.graph.stage import Place, Stage
from mlpfuse.backends.cuda.graph.sums import Gradient
from mlpfuse.backends.cuda.graph.values import IN_PLANES, Pick, Table, Value, ancestry, values_in
from mlpfuse.backends.cuda.graph.weights import Packed, Parameter
from mlpfuse.backends.cuda.source import Build
from mlpfuse.backends.device import Gpu
from mlpfuse.ir.differentiate import decompose, vjp
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.ops import NODES, ROWS, is_parameter
from mlpfuse.ir.saving import spared_by_torch
from mlpfuse.ir.workload import BYTES, INDEX, Layout, Workload

Arguments = ParamSpec("Arguments")
AnyPlan = TypeVar("AnyPlan")

MAX_WIDTH, MAX_LAYERS, MAX_WEIGHTS = 1024, 12, 2**22
#: Of an ensemble. Each member's parameters are packed at every call.
MAX_MEMBERS, MAX_STACKED_WEIGHTS = 1024, 2**26
#: Each is written out, so compiling takes time in proportion.
MAX_MATMULS = 96
MAX_NARROW_PIECES = 4
_SHREDDED = f"the CUDA kernels join at most {MAX_NARROW_PIECES} pieces of under 16 features"
#: In widest values that pass. PyTorch's backward holds two such, and its forward two besides its output.
_USUAL_ROOM = 1.25
#: With less, a chain's pieces would be too short. It then saves less, and computes more again.
_LEAST_ROOM = 0.125
#: For a higher derivative PyTorch holds as much as passes here or more, and here nothing else is held.
_DERIVED_ROOM, _DERIVED_SHARE = 8, 0.45
_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "u8": 8, INDEX: 64}


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()  # Of a parameter's gradient.
    is_table: bool = False


@dataclass(frozen=True)
class Pass:
    """A stage, whose buffers are the tensors at ``reads``, the saved ones, its outputs by row, its
    ``tables``, and for each of its ``picks`` the indices and the number of nodes.
    """

    stage: Stage
    reads: tuple[int, ...]
    outputs: tuple[Output, ...]
    room: float  # For each row of the batch, the bytes that what passes between its kernels may fill.
    tables: tuple[Table, ...] = ()
    picks: tuple[Pick, ...] = ()


@dataclass(frozen=True)
class Plan:
    packed: Packed
    forward: Pass
    backward: Pass | None = None
    saves: tuple[tuple[int, int], ...] = ()  # For each buffer, its values' bits and the bytes of a row.
    copies: tuple[tuple[int, Place], ...] = ()  # The inputs that are saved rounded.
    needed: tuple[int, ...] = ()  # The other inputs on which a derivative depends.

    def builds(self) -> dict[str, Build]:
        passes = {"forward": self.forward, "backward": self.backward}
        found = {"pack": self.packed.build()[0]}
        if {pick.access for pick in self.forward.picks} == {"picks"}:  # Beside planes, indices are our own.
            found["forward indices"] = indexing.build(self.forward.picks)
        for name, one in passes.items():
            found |= {f"{name} {role}": build for role, build in one.stage.builds.items()} if one else {}
        return found


def made(plan: AnyPlan | str) -> AnyPlan:
    if isinstance(plan, str):
        raise ValueError(plan)
    return plan


def all_builds(plans: Iterable[Plan]) -> dict[str, Build]:
    return {f"{at} {role}": build for at, plan in enumerate(plans) for role, build in plan.builds().items()}


def _obstacle(precision: str, dtypes: Iterable[str], widths: Iterable[int], gpu: Gpu) -> str | None:
    if gpu.capability != (9, 0):
        return "the CUDA kernels need compute capability 9.0"
    if not {*dtypes} <= {precision, "fp32", "u8", INDEX}:
        return "the CUDA kernels take tensors in fp32 and in one of fp16 and bf16"
    return f"too wide: the CUDA kernels take widths up to {MAX_WIDTH}" if max(widths) > MAX_WIDTH else None


def _is_shredded(widths: Iterable[int]) -> bool:
    """Each piece of a concatenation costs as much as 16 columns or more, so PyTorch joins these faster."""
    return sum(width < 16 for width in widths) > MAX_NARROW_PIECES


def refusal(workload: Workload, gpu: Gpu) -> str | None:
    """Without the work of a plan, since the planner asks this of every span."""
    graph = workload.graph
    dtypes = workload.param_dtype, *workload.input_dtypes, *(workload.dtypes[at] for at in graph.outputs)
    widths = (size for size, op in zip(graph.sizes, graph.ops, strict=True) if op.kind != "concat")
    if why := _obstacle(workload.precision, dtypes, widths, gpu):
        return why
    if any(_is_shredded(graph.sizes[arg] for arg in graph.ops[at].args) for at in graph.where("concat")):
        return _SHREDDED
    if graph.channels_first and not graph.mixes_rows:
        return "the CUDA kernels take convolutions only with BatchNorm in training"
    if graph.cycles and workload.training and workload.precision == "fp16":
        return "fp16 lacks the range to sum the gradients of per-member scales; use bf16"
    weights = sum(one.n_in * one.n_out for one in graph.layers)
    if len(graph.layers) > MAX_LAYERS or weights > MAX_WEIGHTS:
        return f"the CUDA kernels take at most {MAX_LAYERS} layers and {MAX_WEIGHTS:,} weights"
    if graph.members > MAX_MEMBERS or graph.members * weights > MAX_STACKED_WEIGHTS:
        return f"an ensemble may have {MAX_MEMBERS:,} members and {MAX_STACKED_WEIGHTS:,} weights"
    return None if forms.has_finite_constants(workload) else forms.NOT_FINITE


def _format(graph: Graph, precision: str, dtypes: Sequence[str], outputs: Sequence[str]) -> Format:
    shapes = *graph.shapes[: graph.input_count], *(graph.shapes[at] for at in graph.outputs)
    ends = zip(shapes, (*dtypes, *outputs), strict=True)
    wide = precision in ("fp32", "tf32") or any(
        NODES in shape or (ROWS in shape and dtype == "fp32") for shape, dtype in ends
    )
    return Format(precision, 4 if wide else 8)


def _parameters(
    graph: Graph, dtypes: Sequence[str], strides: Iterable[tuple[int, ...]] = ()
) -> dict[int, Parameter]:
    """An ensemble's strides start with that of its members, which for any other graph is never used."""
    given, found = iter(strides), {}
    for at, shape in enumerate(graph.shapes[: graph.input_count]):
        if is_parameter(shape):
            own = next(given, (math.prod(shape), *shape[1:], 1))
            found[at] = Parameter(shape, own[-len(shape) :], dtypes[at] == "fp32", own[0])
    return found


def _gradient_strides(shape: tuple[int, ...], param: Parameter | None) -> tuple[int, ...]:
    """Autograd would copy the gradient of a transposed weight, unless it is transposed too."""
    turned = param and len(shape) == 2 and min(shape) > 1 and param.strides == (1, shape[0])
    return (1, shape[0]) if turned else (*shape[1:], 1)


class _Outputs:
    """A graph's outputs as values that are stored by row, tables, and the gradients of ``params``."""

    def __init__(
        self, lowering: Lowering, graph: Graph, dtypes: Sequence[str], params: Sequence[Parameter | None] = ()
    ) -> None:
        self._lowering, self.lowered, self.forms = lowering, lowering.lower(graph), list[Output]()
        self.rows, self.tables, self.gradients = list[tuple[Value, str]](), list[Table](), list[Gradient]()
        for at, dtype, param in zip(graph.outputs, dtypes, params or [None] * len(dtypes), strict=True):
            shape, strides = graph.shapes[at], tuple[int, ...]()
            result = lowering.output(self.lowered[at], shape)
            if isinstance(result, Value):
                self.rows.append((result, dtype))
            elif isinstance(result, Table):
                self.tables.append(result)
            else:
                strides = _gradient_strides(shape, param)
                self.gradients.append(Gradient(shape, dtype == "fp32", result, strides))
            self.forms.append(Output(shape, dtype, strides, isinstance(result, Table)))
        operands = {one for own in self.gradients for term in own.terms if term.in_ for one in term[:2]}
        self.gradients = [
            one._replace(terms=lowering.by_warps(one.terms, operands)) for one in self.gradients
        ]
        summed = values_in([*self.tables, *(one.terms for one in self.gradients)])
        self.roots = [*(value for value, _ in self.rows), *summed]

    def planned(self, packed: Packed, gpu: Gpu, saved: dict[Value, Place], *, saves: bool = True) -> Pass:
        """The places of ``saved`` count from the first of their buffers."""
        values, run = (
            ancestry([*self.roots, *saved] if saves else self.roots, () if saves else saved),
            packed.format.run,
        )
        if sum(value.kind == "matmul" for value in values) > MAX_MATMULS:
            raise Unsupported(f"one kernel takes at most {MAX_MATMULS} matmuls")
        tensors = [value for value in values if value.kind == "tensor"]
        kept = {one: place._replace(buffer=len(tensors) + place.buffer) for one, place in saved.items()}
        first = len(tensors) + len({place.buffer for place in saved.values()})
        picks = [one.pick for one in tensors] + [pick for one in self.tables for _, pick in one.scattered]
        first_table = first + len(self.rows)
        indices = dict(zip(dict.fromkeys(filter(None, picks)), count(first_table + len(self.tables), 2)))
        accesses: dict[Pick | None, tuple[int, str]] = {
            pick: (at, pick.access) for pick, at in indices.items()
        }
        read = {
            one: Place(Form(one.bits, one.width, run), at, 0, *accesses.get(one.pick, ()))
            for at, one in enumerate(tensors)
        }
        written = [
            (one, Place(Form(_BITS[dtype], one.width, run), at))
            for at, (one, dtype) in enumerate(self.rows, first)
        ]
        dtypes = (form.dtype for form in self.forms if form.is_table)
        for at, (table, dtype) in enumerate(zip(self.tables, dtypes, strict=True), first_table):
            for one, pick in table.scattered:
                bits = _BITS[dtype] if pick == IN_PLANES else 32
                written.append((one, Place(Form(bits, one.width, run), at, 0, *accesses[pick])))
        if saves:
            written += kept.items()
        else:
            read |= kept
        ends_backward = not saves or any(term.in_ for one in self.gradients for term in one.terms)
        stage = Stage(self._lowering, packed, gpu, read, written, self.gradients, unbiased=not ends_backward)
        widest = max((form.pitch * form.bits // 8 for form, at, *_ in stage.places if at < 0), default=0)
        reads = tuple(one.tensor for one in tensors)
        return Pass(stage, reads, tuple(self.forms), _USUAL_ROOM * widest, tuple(self.tables), tuple(indices))


def _worth_saving(forward: _Outputs, backward: _Outputs) -> Iterator[set[Value]]:
    """The choices, from the fastest to the smallest."""
    known, later = set(ancestry(forward.roots)), ancestry(backward.roots)
    usual = {value for value in known if value.worth_saving and value.kind != "tensor"}
    usual.update(value for value in later if value.bits == 1 and known.issuperset(value.args))
    worth = set(usual)
    operands = {term.in_ for gradient in backward.gradients for term in gradient.terms if term.in_} & known
    # The sums need an activation's result in memory anyway. Where that and its derivative can stand for its
    # argument, the forward writes both, since it has them at hand and has the time.
    for value in later:
        if value.is_derivative and worth.issuperset(value.args):
            results = [one for one in operands - worth if value.args[0] in ancestry([one], worth)]
            if len(results) <= 1 and value.args[0] not in ancestry(backward.roots, {*worth, *results, value}):
                worth.update([*results, value])
    yield from (worth, usual, {value for value in usual if value.bits == 1 or _is_copy(value)})


def _saved(
    worth: set[Value], backward: _Outputs, format: Format
) -> tuple[dict[Value, Place], dict[int, int]]:
    """The values that pass to the backward, and by their bits the bytes of a row of each buffer."""
    needed = ancestry(backward.roots, worth)
    mapped = {arg for value in needed if value not in worth and value.kind != "matmul" for arg in value.args}
    places, sizes = dict[Value, Place](), dict[int, int]()
    for value in (value for value in needed if value in worth):
        bits = value.bits or 32 if value in mapped else format.bits
        form = Form.private(bits, value.width, format, in_order=_is_copy(value))
        before = sizes.setdefault(bits, 0)
        places[value] = Place(form, [*sizes].index(bits), before)
        sizes[bits] += form.row_bytes
    return places, sizes


def _saved_by_torch_alone(backward: _Outputs, saved: Collection[Value], format: Format) -> int:
    """The bytes of a row of those inputs of layers that are computed again here."""
    operands = {term.in_ for gradient in backward.gradients for term in gradient.terms}
    again = (one for one in operands if one and one.kind != "tensor" and one not in saved)
    return sum(one.width * format.bits // 8 for one in again)


def _is_copy(value: Value) -> bool:
    return value.code == "+{0}"


def _or_why(plan: Callable[Arguments, Plan]) -> Callable[Arguments, Plan | str]:
    @functools.lru_cache(256)
    @collector.paused()
    def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan | str:
        try:
            return plan(*args, **kwargs)
        except Unsupported as why:
            return str(why)

    return cached  # type: ignore[return-value]


@_or_why
def of_workload(workload: Workload, gpu: Gpu, layout: Layout) -> Plan:
    graph, needs = workload.graph, layout.needed(workload)
    if why := refusal(workload, gpu):
        raise Unsupported(why)
    primitives, places = decompose(graph)
    dtypes: list[str] = [*workload.input_dtypes, *[workload.param_dtype] * len(graph.param_names)]
    dtypes += ["u8"] * (primitives.input_count - len(dtypes))
    results = [workload.dtypes[at] for at in graph.outputs]
    format = replace(_format(primitives, workload.precision, dtypes, results), stacked=bool(graph.members))
    packed = Packed(format, _parameters(primitives, dtypes, layout.param_strides or ()))
    lowering = Lowering(format, [_BITS[one] for one in (*dtypes, *results)], saves=workload.training)
    forward = _Outputs(lowering, primitives, results)
    for ats, dtype in zip(places, workload.dtypes, strict=True):
        for value in values_in(forward.lowered[at] for at in ats):
            value.bits = value.bits or max(_BITS[dtype], format.bits)
    if not workload.training:
        return Plan(packed, forward.planned(packed, gpu, {}))
    wanted = [at for at, need in enumerate(needs) if need]
    backward = _Outputs(
        lowering, vjp(graph, needs), [dtypes[at] for at in wanted], [*map(packed.params.get, wanted)]
    )
    choices = (_saved(worth, backward, format) for worth in _worth_saving(forward, backward))
    if workload.is_chain:
        size, spare = BYTES[workload.precision], spared_by_torch(workload, needs)
        least = _LEAST_ROOM * size * max(workload.chain.widths[1:])
        fast, *smaller = choices
        fitting = (one for one in (fast, *smaller) if sum(one[1].values()) + least <= spare)
        saved, sizes = next(fitting, fast)
    else:
        saved, sizes = next(choices)
    copies = tuple((value.args[0].tensor, place) for value, place in saved.items() if _is_copy(value))
    passes = forward.planned(packed, gpu, saved), backward.planned(packed, gpu, saved, saves=False)
    if workload.is_chain:
        room = max(spare - sum(sizes.values()), least)
    else:
        room = passes[1].room + _saved_by_torch_alone(backward, saved, format)
    passes = passes[0], replace(passes[1], room=room)
    tensors = {value.tensor for value in ancestry(backward.roots) if 0 <= value.tensor < len(dtypes)}
    indexed = {at for at, op in enumerate(graph.ops) if op.holds}
    indexed |= {op.args[0] for op in graph.ops if op.grid}
    needed = sorted(tensors.difference(dict(copies)) | tensors.intersection(passes[1].reads) | indexed)
    return Plan(packed, *passes, tuple(sizes.items()), copies, tuple(needed))


@_or_why
def of_primitives(
    graph: Graph, precision: str, dtypes: tuple[str, ...], results: tuple[str, ...], gpu: Gpu
) -> Plan:
    if why := _obstacle(
        precision, (*dtypes, *results), (one[-1] for one in graph.shapes if not is_parameter(one)), gpu
    ):
        raise Unsupported(why)
    if any(
        _is_shredded(graph.sizes[arg] for arg in graph.ops[at].args[1::2]) for at in graph.where("matmul")
    ):
        raise Unsupported(_SHREDDED)
    format = _format(graph, precision, dtypes, results)
    outputs = _Outputs(Lowering(format, [_BITS[one] for one in dtypes]), graph, results)
    used = {one.tensor for value in ancestry(outputs.roots) for one in (*value.windows, value.bias) if one}
    packed = Packed(format, {at: one for at, one in _parameters(graph, dtypes).items() if at in used})
    by_row = (at for at in range(graph.input_count) if ROWS in graph.shapes[at])
    planned = outputs.planned(packed, gpu, {})
    room = max(_DERIVED_ROOM * planned.room, _DERIVED_SHARE * planned.stage.passing_bytes)
    return Plan(packed, replace(planned, room=room), needed=tuple(by_row))
