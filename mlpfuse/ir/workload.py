"""The work asked of a graph: its number formats, and how its tensors lie in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Graph, fields_alone

Precision = Literal["fp16", "bf16", "tf32", "fp32"]
DType = Literal["fp16", "bf16", "fp32"]
#: That of indices. It stands among the dtypes of inputs, and no other value has it.
INDEX = cast(DType, "i64")

#: The ways in which PyTorch runs a model, as (precision, dtype of the parameters).
MODES: dict[str, tuple[Precision, DType]] = {
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "tf32": ("tf32", "fp32"),
    "fp32": ("fp32", "fp32"),
    "fp16-autocast": ("fp16", "fp32"),
    "bf16-autocast": ("bf16", "fp32"),
}

BYTES: dict[str, int] = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4, INDEX: 8}


def storage(precision: Precision) -> DType:
    """The dtype that holds values of this precision."""
    return "fp32" if precision == "tf32" else precision


@dataclass(frozen=True)
class Workload:
    """A graph with its number formats. The row count is left out, since one kernel serves them all."""

    graph: Graph
    precision: Precision  # What a fused backend computes in.
    baseline: Precision  # What PyTorch computes in: the same, unless the user allowed less.
    input_dtypes: tuple[DType, ...]
    param_dtype: DType
    training: bool = False

    __getstate__ = fields_alone

    @classmethod
    def of(cls, graph: Graph | Chain, mode: str = "fp16", *, training: bool = False) -> Workload:
        """The workload of one of ``MODES``, on inputs that need no cast."""
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        precision, param_dtype = MODES[mode]
        graph = Graph.of(graph) if isinstance(graph, Chain) else graph.under("autocast" in mode)
        inputs = graph.ops[: graph.input_count]
        dtypes = tuple(INDEX if op.holds == "indices" else storage(precision) for op in inputs)
        return cls(graph, precision, precision, dtypes, param_dtype, training)

    @property
    def is_chain(self) -> bool:
        return self.graph.chain is not None

    @property
    def chain(self) -> Chain:
        if self.graph.chain is None:
            raise TypeError("the graph is more than a chain")
        return self.graph.chain

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Of each op's result in PyTorch."""
        dtypes = list(self.input_dtypes)
        for op in self.graph.ops[len(dtypes) :]:
            operands: list[str] = [dtypes[arg] for arg in op.args]
            first, *others = {*op.definition.promotes(operands, self.param_dtype, storage(self.baseline))}
            dtype = operands[0] if op.gives == "first" else op.gives or ("fp32" if others else first)
            dtypes.append(cast(DType, dtype))
        return tuple(dtypes)

    @cached_property
    def typed(self) -> Graph:
        """The graph, with each op naming the dtype that it gives."""
        ops = zip(self.graph.ops, self.dtypes, strict=True)
        return replace(self.graph, ops=tuple(replace(op, gives=dtype) for op, dtype in ops))

    @property
    def input_dtype(self) -> DType:
        return self.input_dtypes[0]

    @property
    def output_dtype(self) -> DType:
        return self.dtypes[-1]

    def on(
        self, chain: Chain, input_dtype: DType | None = None, output_dtype: DType | None = None
    ) -> Workload:
        """A chain in these formats. By default its ends are in the dtype that PyTorch's layers give."""
        between = storage(self.baseline)
        graph = Graph.of(chain, output_dtype if output_dtype and output_dtype != between else "")
        return replace(self, graph=graph, input_dtypes=(input_dtype or between,))

    def span(self, start: int, stop: int) -> Workload:
        """The part that layers ``start`` to ``stop - 1`` do. Only a chain has parts."""
        first, last = start == 0, stop == len(self.graph.layers)
        if first and last:
            return self
        ends = self.input_dtype if first else None, self.output_dtype if last else None
        return self.on(self.chain.span(start, stop), *ends)


@dataclass(frozen=True)
class Layout:
    """How a call's tensors lie in memory and which need gradients. The default is the profiled case."""

    #: Seen as rows, the input is "dense", has "aligned" rows with gaps between, or is "strided" in any way.
    input: Literal["dense", "aligned", "strided"] = "dense"
    param_strides: tuple[tuple[int, ...], ...] | None = None  # None where all are contiguous.
    params_aligned: bool = True  # Every parameter starts on a 16-byte boundary.
    needs_grad: tuple[bool, ...] | None = None  # For each tensor. None is all that can have a gradient.

    def needed(self, workload: Workload) -> tuple[bool, ...]:
        return self.needs_grad or workload.graph.trainable


PLAIN = Layout()
