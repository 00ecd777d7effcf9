"""From a block to the instructions of its forward. Joins and parts dissolve into parts of weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.graph import DROPOUTS, ROW_NORMS, Op
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule.instructions import Instruction, Place
from mlpfuse.schedule.program import NO_BIAS, Edge
from mlpfuse.schedule.slots import Slots, Weights


class Tape:
    """Instructions in order. Tile sizes are left for the schedule to fill in."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._made: dict[Instruction, int] = {}

    def __getitem__(self, at: int) -> Instruction:
        return self.instructions[at]

    def emit(
        self,
        kind: str,
        *args: int,
        width: int = 0,
        dtype: str = "fp32",
        activation: Activation = IDENTITY,
        kept: str = "fp32",
        **fields: Any,
    ) -> int:
        width = width or self[args[0]].edge.width
        instruction = Instruction(kind, args, Edge(width, width, dtype, activation, kept=kept), **fields)
        if instruction not in self._made:
            self._made[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._made[instruction]

    def rounded(self, value: int, dtype: str) -> int:
        """In this format, with zeros in the padded columns."""
        if self[value].kind in ("load", "round") and self[value].edge.dtype == dtype:
            return value
        return self.emit("round", value, dtype=dtype)


@dataclass(frozen=True)
class Term:
    """One argument of a product: which part of which weight it meets, counting among all tensors."""

    value: int
    weight: int
    first_in: int
    first_out: int


class Forward:
    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.workload, self.block = workload, workload.graph
        self.slots, self.tape = Slots.of(workload), Tape()
        self.weights = Weights(workload, layout, self.slots)
        self.terms: dict[int, list[Term]] = {}  # For each product.
        self.dtypes: dict[int, str] = {}  # What PyTorch would keep each value in.
        self.values: list[tuple[int, ...]] = []  # For each op; several where it is a concatenation.
        self._params = {name: index for index, name in enumerate(self.block.param_names)}
        for at, op in enumerate(self.block.ops):
            self.values.append(self._lower(at, op))
        self.results = [self.values[at][0] for at in self.block.outputs]
        for index, value in enumerate(self.results):
            self.tape.emit("store", value, place=self.end(self.slots.outputs + index, value))

    def end(self, slot: int, value: int) -> Place:
        """The place of one of the caller's own tensors, of this value's width."""
        return self._whole(slot, self.tape[value].edge.width)

    def _whole(self, slot: int, width: int) -> Place:
        return Place(slot, width, width, channels_first=self.block.channels_first)

    def _lower(self, at: int, op: Op) -> tuple[int, ...]:
        tape, dtype, first = self.tape, self.workload.dtypes[at], len(self.tape.instructions)
        operands = [value for arg in op.args for value in self.values[arg]]
        if op.kind == "concat":
            return tuple(operands)
        if op.kind == "activate":
            found = [tape.emit("activate", one, dtype=dtype, activation=op.activation) for one in operands]
        elif op.kind == "linear" and any(self.block.ops[one].kind == "part" for one in self.block.users[at]):
            found = []
        else:
            found = [self._single(at, op, operands)]
            if len(self.block.users[at]) > 1 and dtype != "fp32":
                found = [tape.rounded(found[0], dtype)]  # It lives long, and so takes half the registers.
        self.dtypes |= dict.fromkeys(range(first, len(tape.instructions)), dtype)
        return tuple(found)

    def _single(self, at: int, op: Op, operands: list[int]) -> int:
        tape, width = self.tape, self.block.sizes[at]
        if op.kind == "input":
            return tape.emit(
                "load", width=width, dtype=self.workload.dtypes[at], place=self._whole(at, width)
            )
        if op.kind in ("linear", "part"):
            return self._product(op.args[0] if op.kind == "part" else at, int(op.number), width)
        if op.kind in ("add", "mul"):
            return tape.emit(op.kind, *operands)
        (value,) = operands
        if op.kind in DROPOUTS:
            slot = self.slots.masks + self.block.where(*DROPOUTS).index(at)
            mask = tape.emit("load", width=width, dtype="u8", place=self._whole(slot, width))
            kept = tape.emit("mul", value, mask)
            return tape.emit("activate", kept, activation=Activation(gain=1 / (1 - op.number)))
        if op.kind in ROW_NORMS:
            value = tape.emit("standardise", value, number=op.number, centred=op.kind == "layer_norm")
        for role in op.params:
            matrix = self.weights.vector(self._params[at, role], 0, width)
            kind, number = ("inverse_deviation", op.number) if role == "var" else ("vector", 0.0)
            vector = tape.emit(kind, width=width, matrices=(matrix,), number=number)
            value = tape.emit({"mean": "sub", "bias": "add"}.get(role, "mul"), value, vector)
        return value

    def _product(self, at: int, first_out: int, width: int) -> int:
        """Some outputs of the layer ``at``."""
        tape, weights, op = self.tape, self.weights, self.block.ops[at]
        terms, args, matrices, first_in = [], [], [], 0
        for value in self.values[op.args[0]]:
            weight, n_in = self._params[at, "weight"], tape[value].edge.width
            terms.append(Term(value, self.slots.params + weight, first_in, first_out))
            args.append(tape.rounded(value, self.workload.precision))
            matrices.append(weights.operand(weights.part(weight, first_in, n_in, first_out, width)))
            first_in += n_in
        bias = weights.vector(self._params[at, "bias"], first_out, width) if "bias" in op.params else NO_BIAS
        product = tape.emit("product", *args, width=width, matrices=tuple(matrices), bias=bias)
        self.terms[product] = terms
        return product
