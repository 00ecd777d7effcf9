"""A backward that runs each tile forward again and sums the parameters' gradients as it goes.

Nothing is kept for it but the inputs, the masks of dropouts and copies of the parameters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlpfuse.ir.activations import Activation
from mlpfuse.ir.workload import BYTES, storage
from mlpfuse.schedule.gradients import Backward
from mlpfuse.schedule.instructions import SUMS, VECTORS, Instruction, Place, Product
from mlpfuse.schedule.program import NO_BIAS, Edge, Matrix, Packing
from mlpfuse.schedule.tiling import padded, round_up


def _pruned(tape: Sequence[Instruction], wanted: set[int]) -> list[Instruction]:
    """Those instructions, and all that they need."""
    for at in reversed(range(len(tape))):
        wanted.update(tape[at].args * (at in wanted))
    moved = {at: index for index, at in enumerate(sorted(wanted))}
    return [replace(tape[at], args=tuple(moved[arg] for arg in tape[at].args)) for at in moved]


class Recomputation:
    """The tapes ``forward`` and ``backward``, and the ``packings`` of all parameters, by slot."""

    def __init__(self, given: Backward) -> None:
        forward, slots = given.forward, given.forward.slots
        self._given, self._slots, self._precision = given, slots, forward.workload.precision
        self.packings = {slots.packed: forward.weights.packing}
        self.vectors: dict[int, Matrix] = {}  # By the slot of the original.
        source = [self._reading_copies(step) for step in forward.tape.instructions]
        stores = {at for at, step in enumerate(source) if step.kind == "store"}
        self.forward = _pruned(source, {at for at in stores if source[at].place.slot < slots.saved})

        self._tape: list[Instruction] = []
        self._made: dict[Instruction, int] = {}
        self._values: dict[tuple[int, int], int] = {}  # By the slot and column where each would lie.
        self._activated: dict[tuple[int, Activation], int] = {}
        self._replay(source)
        self._differentiate([self._reading_copies(step) for step in given.tape.instructions])
        ends = {at for at, step in enumerate(self._tape) if step.kind in ("store", *SUMS)}
        self.backward = _pruned(self._tape, ends)

    def _copy(self, part: Matrix, slot: int) -> Matrix:
        """Where a vector, or this part of it, lies once it is packed into ``slot``."""
        whole = self._given.forward.weights.given[part.index - self._slots.params]
        if part.index not in self.vectors:
            packing = self.packings.get(slot, Packing((), (), 0))
            target = self.vectors[part.index] = Matrix(slot, packing.size, 1, padded(whole.n_out), 1, 1)
            size = round_up(target.end, Packing.block)
            self.packings[slot] = Packing((*packing.sources, whole), (*packing.targets, target), size)
        target, first = self.vectors[part.index], part.offset // max(part.out_stride, 1)
        return target if part == whole else replace(target, offset=target.offset + first, n_out=part.n_out)

    def _reading_copies(self, step: Instruction) -> Instruction:
        """Biases are rounded as the weights are. The vectors of norms keep their dtype, in another buffer."""
        workload, slots = self._given.forward.workload, self._slots
        if step.kind in VECTORS:
            slot = slots.packed if workload.param_dtype == storage(workload.precision) else slots.saved
            return replace(step, matrices=(self._copy(step.matrices[0], slot),))
        return step if step.bias == NO_BIAS else replace(step, bias=self._copy(step.bias, slots.packed))

    def _emit(self, step: Instruction, *args: int) -> int:
        step = replace(step, args=args)
        if step not in self._made:
            self._made[step] = len(self._tape)
            self._tape.append(step)
        return self._made[step]

    def _unrounded(self, value: int) -> int:
        step = self._tape[value]
        return self._unrounded(step.args[0]) if step.kind == "round" else value

    def _operand(self, value: int) -> int:
        """A saved value as tensor cores take it, which differs only for TF32."""
        step = self._tape[value]
        if self._precision != "tf32":
            return value
        edge = Edge(step.edge.width, step.edge.width, "tf32")
        return self._emit(Instruction("round", (), edge), step.args[0] if step.kind == "round" else value)

    def _replay(self, source: Sequence[Instruction]) -> None:
        moved: dict[int, int] = {}
        for at, step in enumerate(source):
            args, place = [moved[arg] for arg in step.args], (step.place.slot, step.place.column)
            if step.kind == "load":
                repeating = replace(step, place=replace(step.place, repeats=True))
                moved[at] = self._values[place] = self._emit(repeating)
            elif step.kind != "store":
                moved[at] = self._emit(step, *args)
                if step.kind == "activate":
                    self._activated[self._unrounded(args[0]), step.edge.activation] = moved[at]
            elif step.place.slot >= self._slots.saved:
                self._values[place] = args[0]

    def _differentiate(self, source: Sequence[Instruction]) -> None:
        moved: dict[int, int] = {}
        for at, step in enumerate(source):
            args, place = [moved[arg] for arg in step.args], (step.place.slot, step.place.column)
            known = (self._unrounded(args[0]), step.edge.activation) if step.kind == "activate" else None
            if step.kind == "load" and place in self._values:
                moved[at] = self._values[place]
            elif known in self._activated:
                moved[at] = self._activated[known]
            elif step.kind == "pull_back" and not step.edge.plain_relu:
                moved[at] = self._emit(replace(step, kind="vjp"), args[0], self._derivative(step, *args))
            elif step.kind == "store" and step.place.slot == self._slots.deltas:
                for product in self._given.products:
                    if product.right == step.place:
                        self._sum(product, args[0])
            else:
                moved[at] = self._emit(
                    replace(step, kind=step.kind.replace("column_sum", "vector_sum")), *args
                )

    def _derivative(self, step: Instruction, grad: int, seen: int) -> int:
        """It is found beside the activation, whose work it shares, and waits in as few registers.

        An output's gradient may make up for a derivative that is beyond fp16's range.
        """
        narrow = BYTES[self._precision] == 2 and self._tape[grad].kind != "load"
        edge = replace(step.edge, dtype=step.edge.kept if narrow else "fp32")
        activated = self._activated.get((self._unrounded(seen), step.edge.activation))
        z = seen if activated is None else self._tape[activated].args[0]
        return self._emit(Instruction("derivative", (), edge), z)

    def _sum(self, product: Product, delta: int) -> None:
        slot, pitch, edge = self._slots.weight_sums, self._given.weight_sums.pitch, product.after
        if product.weight_sum >= 0:
            left = self._operand(self._values[product.left.slot, product.left.column])
            place = Place(slot, product.weight_pitch, pitch, product.weight_sum)
            self._emit(Instruction("weight_sum", (), edge, place), left, self._operand(delta))
        if product.bias_sum >= 0:
            self._emit(
                Instruction("bias_sum", (), edge, Place(slot, edge.width, pitch, product.bias_sum)), delta
            )
