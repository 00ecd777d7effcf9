"""An op, what defines its kind, and the values in which rules are written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, TypeVar

from torch import Tensor

from mlpfuse.ir.activations import IDENTITY, Activation
from mlpfuse.ir.grid import Partial, Table

#: A value is ``(ROWS, width)``, a vector ``(width,)`` that broadcasts over rows, a weight, or a table of
#: ``(NODES, width)``, whose rows are picked by indices. Each table has a row count of its own. That of a
#: grid is fixed, as ``(NODES, entries, width)``.
ROWS, NODES = -1, -2
#: The spelling of an input that never needs a gradient, so that none is timed or checked.
CONSTANT = ("constant",)
Shape = tuple[int, ...]
Operand = TypeVar("Operand")


def is_parameter(shape: Shape) -> bool:
    return shape[0] not in (ROWS, NODES)


@dataclass(frozen=True)
class Op:
    kind: str
    args: tuple[int, ...] = ()  # Earlier ops.
    width: int = 0  # Of an input, a layer or a part, from which others follow; or that which a norm expects.
    params: tuple[str, ...] = ()
    activation: Activation = IDENTITY
    number: float = 0.0  # A norm's epsilon, a dropout's rate, a part's first column or a derivative's order.
    #: The result's dtype: "" leaves it to the op's rule, "first" keeps the first operand's, "wide" is fp32
    #: under CUDA autocast until ``Graph.under`` settles it, and anything else is the name of a dtype.
    gives: str = ""
    shape: Shape = ()  # Of a parameter as an input, a window into one, or the padding around a window.
    start: Shape = ()  # Of a window.
    picks: tuple[int, ...] = ()  # For each column, the column or the wave that it takes. Empty for the usual.
    centred: bool = False  # Standardising subtracts the mean.
    #: Of an encoding: "x", "sin" or "cos", each with its frequency, or with its phase if a tensor has those.
    waves: tuple[tuple[str, float], ...] = ()
    #: How the model wrote an encoding. "shared": waves of one frequency take one product. "bare": those of
    #: frequency 1 take the operand itself. Some other ops have words of their own.
    spelling: tuple[str, ...] = ()
    #: Of an input: "nodes" for a table, "indices" for an int64 in each row, or a grid's ``number`` "entries".
    holds: str = ""
    grid: Table | None = None
    partial: Partial = ()

    @property
    def definition(self) -> Definition:
        return OPS[self.kind]

    def varying(self, operands: Sequence[Operand]) -> list[Operand]:
        """Those that it has a gradient for."""
        return [one for at, one in enumerate(operands) if at not in self.definition.constants]


@dataclass(frozen=True, kw_only=True)
class InBlocks:
    """What PyTorch does for an op that models hold, and how a block accounts for it."""

    word: str  # In reports, where it makes a block more than a chain.
    cost: Literal[
        "free", "matmul", "elementwise", "row_norm", "batch_norm", "dropout", "concat", "encoding", "indexing"
    ]
    #: From whether each operand and parameter needs a gradient, to whether PyTorch saves each.
    saves: Callable[..., Iterable[bool]]
    saves_output: Callable[[Op], bool] = lambda op: op.activation.saves_output
    on_channels: Callable[..., Tensor] | None  # The reference with channels first, if there is such a form.
    #: The reference for (members, rows, features), where each member of an ensemble has its own parameters.
    on_members: Callable[..., Tensor] | None = None
    takes: tuple[str, ...] = ()  # What each operand holds, unless all are values by row.
    roles: tuple[str, ...] = ()  # Of its parameters. They are vectors, but for a matmul's weight.
    required: int = 0  # How many of those it must have.
    width: Literal["given", "optional", "derived"] = "derived"
    masked: bool = False  # It takes a random mask, which follows all parameters among the tensors.
    unit_cube: bool = False  # It is one of tinycudann's encodings, whose coordinates belong within [0, 1].
    temporaries: int = 0  # For each column of its result, PyTorch holds about this many more values.


@dataclass(frozen=True, kw_only=True)
class Definition:
    """Each rule takes the op, and then its operands: as tensors, shapes or values."""

    operands: int | None  # None is two or more.
    reference: Callable[..., Tensor]  # It takes parameters by role, as does the decomposition.
    shape: Callable[..., Shape] = lambda op, *shapes: max(shapes, key=lambda one: (len(one), one[-1]))
    flaw: Callable[..., str | None] = lambda op, *shapes: (
        "joins different widths" if len({op.width, *(shape[-1] for shape in shapes)} - {0}) > 1 else None
    )
    #: From the dtypes of the operands, the parameters and the matmuls, to those that the result promotes.
    promotes: Callable[[list[str], str, str], list[str]] = lambda operands, param, matmul: operands
    casts: bool = True  # Operands and parameters are first cast to the result's dtype.
    in_blocks: InBlocks | None = None
    decomposition: Callable[..., Value] | None = None  # Into primitives, which are the ops that have a vjp.
    vjp: Callable[..., Iterable[Value]] | None = None  # The gradient and the result precede the operands.
    constants: tuple[int, ...] = ()  # The operands that have no gradient, which the vjp leaves out.
    instruction: str | None = None  # Of the Triton kernel. Empty where that never meets the op.

    def __post_init__(self) -> None:
        if (self.vjp is None) != (self.instruction is None) or not (self.vjp or self.decomposition):
            raise TypeError("an op needs a decomposition, or both a vjp and an instruction")


OPS: dict[str, Definition] = {}


@dataclass(frozen=True, eq=False)
class Value:
    """An op's result, before it has a place in a graph. Places follow the order of making."""

    op: Op
    args: tuple[Value, ...]
    shape: Shape
    serial: int = field(default_factory=count().__next__)

    @classmethod
    def of(cls, op: Op, *args: Value) -> Value:
        return cls(op, args, op.definition.shape(op, *(arg.shape for arg in args)))

    def __add__(self, other: Value) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Value) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return apply("mul", self, other)
        return apply("activate", self, activation=Activation(gain=other))


def apply(kind: str, *args: Value, **given: Any) -> Value:
    return Value.of(Op(kind, **given), *args)
