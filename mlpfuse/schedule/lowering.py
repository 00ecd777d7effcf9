"""From a graph's primitives to the instructions of the kernel."""

from __future__ import annotations

from typing import Any

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.differentiate import decompose
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import Layout, Workload
from mlpfuse.schedule.instructions import Instruction, Place
from mlpfuse.schedule.program import NO_BIAS, Edge
from mlpfuse.schedule.slots import Slots, Weights, Window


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


class Lowering:
    """Writes a tape for a graph of primitives, whose first inputs are the kernel's first slots."""

    def __init__(self, graph: Graph, workload: Workload, weights: Weights) -> None:
        self.graph, self.workload, self.weights, self.tape = graph, workload, weights, Tape()
        self.lowered: dict[int, int] = {}  # For each op, the instruction that gives its result.

    def end(self, slot: int, width: int) -> Place:
        """The place of one of the caller's own tensors."""
        return Place(slot, width, width, channels_first=self.workload.graph.channels_first)

    def value(self, at: int) -> int:
        """Masks and vectors are read where they are used."""
        op, width = self.graph.ops[at], self.graph.sizes[at]
        if at in self.lowered:
            return self.lowered[at]
        if op.shape:
            return self.tape.emit("vector", width=width, matrices=(self.weights.matrix(self.window(at)),))
        return self.tape.emit("load", width=width, dtype=op.gives, place=self.end(at, width))

    def window(self, at: int) -> Window:
        op = self.graph.ops[at]
        return self.window(op.args[0]).moved(op.start, op.shape) if op.args else Window(at, 0, 0, op.shape)

    def lower(self, at: int) -> int:
        op, tape, weights, width = self.graph.ops[at], self.tape, self.weights, self.graph.sizes[at]
        match kind := op.definition.instruction:
            case "product":
                pairs = list(zip(op.args[::2], map(self.window, op.args[1::2]), strict=False))
                args = [tape.rounded(self.value(x), self.workload.precision) for x, _ in pairs]
                matrices = (weights.operand(window) for _, window in pairs)
                oriented = tuple(one.transposed if op.kind == "matmul_t" else one for one in matrices)
                bias = weights.matrix(self.window(op.args[-1])) if len(op.args) % 2 else NO_BIAS
                return tape.emit(kind, *args, width=width, matrices=oriented, bias=bias)
            case "inverse_deviation" if self.graph.ops[op.args[0]].shape:
                vector = weights.matrix(self.window(op.args[0]))
                return tape.emit(kind, width=width, matrices=(vector,), number=op.number)
            case "activate":
                return tape.emit(
                    kind, self.value(*op.args), dtype=op.gives or "fp32", activation=op.activation
                )
            case "add" | "sub" | "mul" | "standardise" | "standardise_back":
                return tape.emit(kind, *map(self.value, op.args), number=op.number, centred=op.centred)
        raise NotImplementedError(f"the kernel has no instruction for this {op.kind!r}")


class Forward(Lowering):
    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.block, self.slots = block, slots = workload.graph, Slots.of(workload)
        graph, pieces = decompose(workload.typed)
        super().__init__(graph, workload, Weights(workload, layout, slots))
        self.dtypes: dict[int, str] = {}  # What PyTorch would keep each value in.
        self.lowered |= {at: self.value(at) for at in range(block.input_count)}
        done = graph.input_count
        for op, users, dtype, ends in zip(block.ops, block.users, workload.dtypes, pieces, strict=True):
            first, stop = len(self.tape.instructions), max(ends, default=-1) + 1
            for at in range(done, stop):
                if graph.ops[at].definition.instruction != "address":
                    self.lowered[at] = self.lower(at)
            if len(users) > 1 and dtype != "fp32" and stop > done and op.kind != "activate":
                # It lives long, and so takes half the registers.
                self.lowered[ends[0]] = self.tape.rounded(self.lowered[ends[0]], dtype)
            self.dtypes |= dict.fromkeys(range(first, len(self.tape.instructions)), dtype)
            done = max(done, stop)
        self.dtypes |= enumerate(workload.input_dtypes)
        #: For each op of the block; several where it is a concatenation.
        self.values = [tuple(self.lowered[at] for at in ends) for ends in pieces]
        for slot, at in enumerate(graph.outputs, slots.outputs):
            self.tape.emit("store", self.lowered[at], place=self.end(slot, graph.sizes[at]))
