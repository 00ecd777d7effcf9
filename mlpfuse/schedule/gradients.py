"""Differentiates a block's forward: the instructions of the backward, and what the forward must save."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from math import prod

from mlpfuse.ir.workload import storage
from mlpfuse.schedule.instructions import NOWHERE, Place, Product
from mlpfuse.schedule.lowering import Forward, Tape
from mlpfuse.schedule.program import ABSENT, Edge, Matrix, Reduction
from mlpfuse.schedule.slots import saved_dtypes
from mlpfuse.schedule.tiling import round_up

#: Sums over a tile's rows are many short rows, which suit narrow and deep blocks of the reduction.
_COLUMN_BLOCK, _COLUMN_ROWS = 16, 256


class Backward:
    """``needs`` has a flag for each tensor. The forward's tape gains the stores of what is saved."""

    def __init__(self, forward: Forward, needs: tuple[bool, ...]) -> None:
        self.forward, self.needs, self.tape = forward, needs, Tape()
        self.products: list[Product] = []
        self.pitches: dict[int, int] = defaultdict(int)  # Of the saved buffers and the deltas, by slot.
        block, source, slots = forward.block, forward.tape, forward.slots
        self._inner = storage(forward.workload.precision)
        self.saved: dict[tuple[int, str], Place] = {}
        self._grads: dict[int, list[int]] = defaultdict(list)
        self._terms: dict[int, list[tuple[int, Matrix]]] = defaultdict(list)  # Products not yet taken.
        owners = enumerate(block.param_names, slots.params)
        in_layer = {slot: block.ops[at].kind == "linear" for slot, (at, _) in owners if needs[slot]}
        #: The tensors whose gradients each of the two reductions gives.
        self.weight_targets = [slot for slot in in_layer if in_layer[slot]]
        self.column_targets = [slot for slot in in_layer if not in_layer[slot]]
        self.weight_sums = self._reduction(self.weight_targets, Reduction.block, Reduction.rows)
        self.column_sums = self._reduction(self.column_targets, _COLUMN_BLOCK, _COLUMN_ROWS)
        self._starts = dict(zip(self.weight_targets, self.weight_sums.starts, strict=True))
        self._starts |= zip(self.column_targets, self.column_sums.starts, strict=True)

        self._wanted: list[bool] = []
        for at in range(len(source.instructions)):
            self._wanted.append(self._is_wanted(at))
        for index, (at, value) in enumerate(zip(block.outputs, forward.results, strict=True)):
            place = forward.end(slots.outputs + index, value)
            self._give(value, self._load(place, place.width, forward.workload.dtypes[at]))
        for at in reversed(range(len(self._wanted))):
            if self._wanted[at] and (self._grads[at] or self._terms[at]):
                self._step(at, self._total(at))
        self._settle_pitches()

    def _reduction(self, targets: list[int], block: int, rows: int) -> Reduction:
        shapes = self.forward.block.param_shapes
        sizes = tuple(prod(shapes[slot - self.forward.slots.params]) for slot in targets)
        *starts, pitch = accumulate((round_up(size, block) for size in sizes), initial=0)
        return Reduction(tuple(starts), sizes, pitch, block, rows)

    def _needs(self, slot: int) -> bool:
        return 0 <= slot < len(self.needs) and self.needs[slot]

    def _is_wanted(self, at: int) -> bool:
        step = self.forward.tape[at]
        slots = [step.place.slot, step.bias.index, *(matrix.index for matrix in step.matrices)]
        slots += [term.weight for term in self.forward.terms.get(at, ())]
        return any(map(self._needs, slots)) or any(self._wanted[arg] for arg in step.args)

    def _give(self, value: int, grad: int) -> None:
        self._grads[value].append(grad)

    def _total(self, at: int) -> int:
        parts = self._grads[at]
        if self._terms[at]:
            deltas, matrices = zip(*self._terms[at], strict=True)
            width = self.forward.tape[at].edge.width
            parts = [self.tape.emit("product", *deltas, width=width, matrices=matrices), *parts]
        total, *others = parts
        for other in others:
            total = self.tape.emit("add", total, other)
        return total

    def _step(self, at: int, grad: int) -> None:
        forward, tape, step = self.forward, self.tape, self.forward.tape[at]
        if step.kind == "load":
            tape.emit("store", grad, place=forward.end(forward.slots.input_grads + step.place.slot, at))
        elif step.kind == "vector":
            start = self._starts[step.matrices[0].index]
            place = Place(forward.slots.column_sums, step.edge.width, self.column_sums.pitch, start)
            tape.emit("column_sum", grad, place=place)
        elif step.kind == "product":
            self._through_product(at, grad)
        else:
            for index, arg in enumerate(step.args):
                if self._wanted[arg]:
                    self._give(arg, self._pulled(at, index, grad))

    def _pulled(self, at: int, index: int, grad: int) -> int:
        """The gradient of an elementwise instruction's argument."""
        tape, step = self.tape, self.forward.tape[at]
        if step.kind == "mul":
            return tape.emit("mul", grad, self._recall(step.args[1 - index]))
        if step.kind == "standardise":
            before = self._recall(step.args[0])
            return tape.emit("standardise_back", grad, before, number=step.number, centred=step.centred)
        if step.kind != "activate":
            return grad
        activation = step.edge.activation
        if activation.kind == "none":
            return tape.emit("activate", grad, activation=replace(activation, shift=0.0))
        # ReLU's output tells its slope too, and the next layer's gradient needs that anyway.
        seen = self._recall(at if step.edge.plain_relu else step.args[0])
        to_layer = self.forward.tape[step.args[0]].kind == "product"
        dtype = self._inner if to_layer else "fp32"
        return tape.emit("pull_back", grad, seen, dtype=dtype, activation=activation, kept=step.edge.dtype)

    def _through_product(self, at: int, grad: int) -> None:
        forward, step = self.forward, self.forward.tape[at]
        delta, width = self.tape.rounded(grad, forward.workload.precision), step.edge.width
        terms = forward.terms[at]
        for term, matrix in zip(terms, step.matrices, strict=True):
            if self._wanted[term.value]:
                self._terms[term.value].append((delta, matrix.transposed))
        weight, bias = terms[0].weight, step.bias.index
        if not (self._needs(weight) or self._needs(bias)):
            return
        right = self._reserve(forward.slots.deltas, width)
        self.tape.emit("store", grad if self._inner == "fp32" else delta, place=right)
        pitch = forward.block.param_shapes[weight - forward.slots.params][1]
        for index, term in enumerate(terms if self._needs(weight) else terms[:1]):
            n_in = forward.tape[term.value].edge.width
            left, weight_sum, bias_sum = NOWHERE, ABSENT, ABSENT
            if self._needs(weight):
                left = self._operand(term.value, whole=len(terms) == 1)
                weight_sum = self._starts[weight] + term.first_out * pitch + term.first_in
            if self._needs(bias) and index == 0:
                bias_sum = self._starts[bias] + term.first_out
            edges = Edge(n_in, n_in, self._inner), Edge(width, width, self._inner)
            self.products.append(Product(left, right, *edges, weight_sum, pitch, bias_sum))

    def _operand(self, value: int, *, whole: bool) -> Place:
        """A layer's input. The caller's own tensor serves only where PyTorch would keep that too."""
        step, baseline = self.forward.tape[value], storage(self.forward.workload.baseline)
        given = step.kind == "load" and whole and not step.place.channels_first
        if given and step.edge.dtype == self._inner == baseline and step.edge.width % 8 == 0:
            return step.place
        return self._save(value, self._inner)

    def _recall(self, value: int) -> int:
        """A value of the forward: read again, made again from one that is saved anyway, or saved."""
        step = self.forward.tape[value]
        if step.kind in ("vector", "inverse_deviation"):
            return self.tape.emit(
                step.kind, width=step.edge.width, matrices=step.matrices, number=step.number
            )
        if step.kind == "load" and step.edge.dtype == "u8":
            return self._load(step.place, step.edge.width, "u8")
        if step.kind == "standardise":
            return self.tape.emit(
                step.kind, self._recall(step.args[0]), number=step.number, centred=step.centred
            )
        if step.kind == "activate" and step.edge.activation.kind != "none" and not step.edge.plain_relu:
            return self.tape.emit("activate", self._recall(step.args[0]), activation=step.edge.activation)
        dtype = self.forward.dtypes[value]
        return self._load(self._save(value, dtype), step.edge.width, dtype)

    def _load(self, place: Place, width: int, dtype: str) -> int:
        return self.tape.emit("load", width=width, dtype=dtype, place=place)

    def _save(self, value: int, dtype: str) -> Place:
        forward = self.forward
        if (value, dtype) not in self.saved:
            slot = forward.slots.saved + saved_dtypes(forward.workload).index(dtype)
            place = self.saved[value, dtype] = self._reserve(slot, forward.tape[value].edge.width)
            forward.tape.emit("store", forward.tape.rounded(value, dtype), place=place)
        return self.saved[value, dtype]

    def _reserve(self, slot: int, width: int) -> Place:
        """Rows stay aligned. The pitch is known only at the end."""
        place = Place(slot, round_up(width, 16), 0, self.pitches[slot])
        self.pitches[slot] += place.width
        return place

    def _settle_pitches(self) -> None:
        def settled(place: Place) -> Place:
            return replace(place, pitch=self.pitches[place.slot]) if place.slot in self.pitches else place

        for tape in (self.forward.tape, self.tape):
            tape.instructions = [replace(step, place=settled(step.place)) for step in tape.instructions]
        self.products = [
            replace(one, left=settled(one.left), right=settled(one.right)) for one in self.products
        ]

    @property
    def reads(self) -> set[int]:
        """The slots that the backward's kernels read."""
        slots = {product.left.slot for product in self.products}
        for step in self.tape.instructions:
            slots |= {step.place.slot, *(matrix.index for matrix in step.matrices)}
        return slots
