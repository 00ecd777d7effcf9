"""The work asked of a graph: its number formats, and how its tensors lie in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from mlpfuse.ir.chain import Chain
from mlpfuse.ir.graph import Block

Precision = Literal["fp16", "bf16", "tf32", "fp32"]
DType = Literal["fp16", "bf16", "fp32"]

#: The ways in which PyTorch runs a model, as (precision, dtype of the parameters).
MODES: dict[str, tuple[Precision, DType]] = {
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "tf32": ("tf32", "fp32"),
    "fp32": ("fp32", "fp32"),
    "fp16-autocast": ("fp16", "fp32"),
    "bf16-autocast": ("bf16", "fp32"),
}

BYTES: dict[str, int] = {"fp16": 2, "bf16": 2, "tf32": 4, "fp32": 4}


def storage(precision: Precision) -> DType:
    """The dtype that holds values of this precision."""
    return "fp32" if precision == "tf32" else precision


@dataclass(frozen=True)
class Workload:
    """A chain with its number formats. The row count is left out, since one kernel serves them all."""

    chain: Chain
    precision: Precision  # What a fused backend computes in.
    baseline: Precision  # What PyTorch computes in: the same, unless the user allowed less.
    input_dtype: DType
    param_dtype: DType
    output_dtype: DType
    training: bool = False

    @classmethod
    def of(cls, chain: Chain, mode: str = "fp16", *, training: bool = False) -> Workload:
        """The workload of one of ``MODES``, on an input that needs no cast."""
        if mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
        precision, param_dtype = MODES[mode]
        return cls(chain, precision, precision, storage(precision), param_dtype, storage(precision), training)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Workload:
        """The inverse of ``dataclasses.asdict``."""
        return cls(**{**fields, "chain": Chain.from_dict(fields["chain"])})

    def span(self, start: int, stop: int) -> Workload:
        """The part that layers ``start`` to ``stop - 1`` do. Parts meet in the dtype that PyTorch uses."""
        between = storage(self.baseline)
        return replace(
            self,
            chain=self.chain.span(start, stop),
            input_dtype=self.input_dtype if start == 0 else between,
            output_dtype=self.output_dtype if stop == len(self.chain.layers) else between,
        )


@dataclass(frozen=True)
class Layout:
    """How a call's tensors lie in memory and which need gradients. The default is the profiled case."""

    #: Seen as rows, the input is "dense", has "aligned" rows with gaps between, or is "strided" in any way.
    input: Literal["dense", "aligned", "strided"] = "dense"
    param_strides: tuple[tuple[int, ...], ...] | None = None  # None where all are contiguous.
    params_aligned: bool = True  # Every parameter starts on a 16-byte boundary.
    needs_grad: tuple[bool, ...] | None = None  # The input, then each parameter. None is all of them.

    def needed(self, chain: Chain) -> tuple[bool, ...]:
        return self.needs_grad or (True,) * (1 + len(chain.param_shapes))


PLAIN = Layout()


@dataclass(frozen=True)
class BlockWorkload:
    """A block with its number formats, as a ``Workload`` is to a chain."""

    chain: Block
    precision: Precision
    baseline: Precision
    input_dtypes: tuple[DType, ...]
    param_dtype: DType
    autocast: bool = False  # That of CUDA, under which some ops give fp32.
    training: bool = False

    @classmethod
    def of(cls, block: Block, mode: str = "fp16", *, training: bool = False) -> BlockWorkload:
        precision, param_dtype = MODES[mode]
        inputs = (storage(precision),) * block.input_count
        return cls(block, precision, precision, inputs, param_dtype, "autocast" in mode, training)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> BlockWorkload:
        parts: Any = {
            "chain": Block.from_dict(fields["chain"]),
            "input_dtypes": tuple(fields["input_dtypes"]),
        }
        return cls(**fields | parts)

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Of each op's result in PyTorch."""
        dtypes: list[Any] = list(self.input_dtypes)
        for op in self.chain.ops[len(dtypes) :]:
            operands = [dtypes[arg] for arg in op.args] + [self.param_dtype] * (op.kind in ("scale", "shift"))
            if op.kind == "linear":
                dtypes.append(storage(self.baseline))
            elif op.gives in ("first", "wide"):
                dtypes.append("fp32" if op.gives == "wide" and self.autocast else operands[0])
            else:
                dtypes.append(op.gives or (operands[0] if len(set(operands)) == 1 else "fp32"))
        return tuple(dtypes)

    def inner(self, chain: Chain) -> Workload:
        """One of the block's plain chains, about as it runs alone."""
        dtype = storage(self.baseline)
        return Workload(chain, self.precision, self.baseline, dtype, self.param_dtype, dtype, self.training)


AnyWorkload = Workload | BlockWorkload
