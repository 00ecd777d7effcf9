"""Lowers a block's derivative: what the forward saves for it, what is made again, and where sums go."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from math import prod

from mlpfuse.ir.differentiate import vjp
from mlpfuse.ir.ops import ROWS
from mlpfuse.ir.workload import storage
from mlpfuse.schedule.instructions import NOWHERE, Place, Product
from mlpfuse.schedule.lowering import Forward, Lowering
from mlpfuse.schedule.program import ABSENT, Edge, Reduction
from mlpfuse.schedule.slots import Window, saved_dtypes
from mlpfuse.schedule.tiling import round_up

#: Sums over a tile's rows are many short rows, which suit narrow and deep blocks of the reduction.
_COLUMN_BLOCK, _COLUMN_ROWS = 16, 256
#: These put a parameter's gradient together from disjoint windows, which is only a matter of addresses.
_ASSEMBLING = ("add", "pad")


class Backward(Lowering):
    """``needs`` has a flag for each tensor. The forward's tape gains the stores of what is saved."""

    def __init__(self, forward: Forward, needs: tuple[bool, ...]) -> None:
        super().__init__(vjp(forward.graph, needs), forward.workload, forward.weights)
        self.forward, self.needs = forward, needs
        self.products: list[Product] = []
        self.pitches: dict[int, int] = defaultdict(int)  # Of the saved buffers and the deltas, by slot.
        block, graph, slots = forward.block, self.graph, forward.slots
        self._inner = storage(self.workload.precision)
        self.saved: dict[tuple[int, str], Place] = {}
        self._deltas: dict[int, Place] = {}
        self._biases: list[tuple[Place, Edge, int]] = []
        owners = enumerate(block.param_names, slots.params)
        in_layer = {slot: block.ops[at].kind == "linear" for slot, (at, _) in owners if needs[slot]}
        #: The tensors whose gradients each of the two reductions gives.
        self.weight_targets = [slot for slot in in_layer if in_layer[slot]]
        self.column_targets = [slot for slot in in_layer if not in_layer[slot]]
        self.weight_sums = self._reduction(self.weight_targets, Reduction.block, Reduction.rows)
        self.column_sums = self._reduction(self.column_targets, _COLUMN_BLOCK, _COLUMN_ROWS)
        self._starts = dict(zip(self.weight_targets, self.weight_sums.starts, strict=True))
        self._starts |= zip(self.column_targets, self.column_sums.starts, strict=True)

        count, seeds = forward.graph.input_count, len(block.outputs)
        self._of_forward = {at + seeds * (at >= count): value for at, value in forward.lowered.items()}
        for index, at in enumerate(block.outputs):
            place = self.end(slots.outputs + index, block.sizes[at])
            self.lowered[count + index] = self._load(place, place.width, self.workload.dtypes[at])
        ends = dict(zip((slot for slot, need in enumerate(needs) if need), graph.outputs, strict=True))
        targets = self._targets(ends)
        for at in range(len(forward.graph.ops) + seeds, len(graph.ops)):
            if ROWS in graph.shapes[at]:
                self.lowered[at] = self.lower(at)
            elif graph.ops[at].kind not in _ASSEMBLING:
                for target in targets[at]:
                    self._sum(at, target)
        for slot in reversed([slot for slot in ends if slot < slots.params]):
            place = self.end(slots.input_grads + slot, graph.sizes[slot])
            self.tape.emit("store", self.lowered[ends[slot]], place=place)
        self._attach_biases()
        self._settle_pitches()

    def _reduction(self, targets: list[int], block: int, rows: int) -> Reduction:
        shapes = self.forward.block.param_shapes
        sizes = tuple(prod(shapes[slot - self.forward.slots.params]) for slot in targets)
        *starts, pitch = accumulate((round_up(size, block) for size in sizes), initial=0)
        return Reduction(tuple(starts), sizes, pitch, block, rows)

    def _targets(self, ends: dict[int, int]) -> dict[int, list[Window]]:
        """Where in the parameters' gradients each sum over rows belongs."""
        graph, targets = self.graph, defaultdict[int, list[Window]](list)
        for slot, at in ends.items():
            targets[at] += [Window(slot, 0, 0, graph.shapes[at])] * (slot in self._starts)
        for at in reversed(graph.where(*_ASSEMBLING)):
            for arg in graph.ops[at].args:
                targets[arg] += [one.moved(graph.ops[at].start, graph.shapes[arg]) for one in targets[at]]
        return targets

    def value(self, at: int) -> int:
        return self._recall(self._of_forward[at]) if at in self._of_forward else super().value(at)

    def lower(self, at: int) -> int:
        op, source = self.graph.ops[at], self.forward.tape
        if op.definition.instruction != "pull_back" or op.number != 1:
            return super().lower(at)
        grad, seen = self.value(op.args[0]), self._of_forward[op.args[1]]
        dtype = self._inner if source[seen].kind == "product" else "fp32"
        if op.activation.plain_relu:  # Its output tells its derivative too, and the next layer saves that.
            seen = source.emit("activate", seen, dtype=op.gives, activation=op.activation)
        return self.tape.emit(
            "pull_back", grad, self._recall(seen), dtype=dtype, activation=op.activation, kept=op.gives
        )

    def _sum(self, at: int, target: Window) -> None:
        """A layer's sums over rows are left to a second kernel, for which its delta is stored."""
        op, slots, start = self.graph.ops[at], self.forward.slots, self._starts[target.slot]
        grad, width = self.value(op.args[0]), target.shape[0]
        if target.slot in self.column_targets:
            place = Place(slots.column_sums, width, self.column_sums.pitch, start + target.first_out)
            self.tape.emit("column_sum", grad, place=place)
            return
        delta, after = self.tape.rounded(grad, self.workload.precision), Edge(width, width, self._inner)
        if grad not in self._deltas:
            self._deltas[grad] = self._reserve(slots.deltas, width)
            self.tape.emit("store", grad if self._inner == "fp32" else delta, place=self._deltas[grad])
        if op.definition.instruction == "column_sum":
            self._biases.append((self._deltas[grad], after, start + target.first_out))
            return
        n_in, pitch = target.shape[1], self.graph.sizes[target.slot]
        left = self._operand(self._of_forward[op.args[1]], whole=n_in == pitch)
        before, start = Edge(n_in, n_in, self._inner), start + target.first_out * pitch + target.first_in
        self.products.append(Product(left, self._deltas[grad], before, after, start, pitch, ABSENT))

    def _attach_biases(self) -> None:
        """A bias is summed along with a weight that reads the same delta, if there is one."""
        for right, edge, start in self._biases:
            free = [
                at for at, one in enumerate(self.products) if (one.right, one.bias_sum) == (right, ABSENT)
            ]
            if free:
                self.products[free[0]] = replace(self.products[free[0]], bias_sum=start)
            else:
                self.products.append(Product(NOWHERE, right, edge, edge, ABSENT, 0, start))

    def _operand(self, value: int, *, whole: bool) -> Place:
        """A layer's input. The caller's own tensor serves only where PyTorch would keep that too."""
        step, baseline = self.forward.tape[value], storage(self.workload.baseline)
        given = step.kind == "load" and whole and not step.place.channels_first
        if given and step.edge.dtype == self._inner == baseline and step.edge.width % 8 == 0:
            return step.place
        return self._save(value, self._inner)

    def _recall(self, value: int) -> int:
        """A value of the forward: read again, made again from one that is saved anyway, or saved."""
        step = self.forward.tape[value]
        if step.kind == "inverse_deviation":
            return self.tape.emit(
                step.kind, width=step.edge.width, matrices=step.matrices, number=step.number
            )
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
