"""What a thread computes: matmuls, maps over elements, and sums along a row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Window(NamedTuple):
    """Part of a parameter as an (out, in) matrix. A vector is one row."""

    tensor: int
    shape: tuple[int, ...]
    start: tuple[int, ...]
    turned: bool = False  # It is used transposed.


class Pick(NamedTuple):
    """The tensors of some indices, and of a table whose rows they name."""

    indices: int
    table: int
    wraps: bool  # Negative ones count from the end.
    #: How the kernel finds a row's place: by those indices, within "planes", or around "points" of a grid,
    #: whose coordinates stand for the indices. Further template arguments may follow, each after a comma.
    access: str = "picks"
    copies: int = 1  # Of the table that is added to.


IN_PLANES = Pick(-1, -1, False, "planes")
#: The code of a map of which only the sums over each warp's rows are stored.
WARP_SUMS = "+({0})"


@dataclass(eq=False)
class Value:
    """Its width is 0 where it is one number for each row. Equal values are one object."""

    kind: Literal["tensor", "vector", "cycle", "matmul", "map", "row_sum"]
    width: int
    args: tuple[Value, ...] = ()
    #: Of a map: C++ with a place for each argument. It may use the element's ``column``. Of a vector: which
    #: entry each column takes, if not its own.
    code: str = ""
    tensor: int = -1
    pick: Pick | None = None  # Of a tensor that is a table.
    windows: tuple[Window, ...] = ()  # A vector's or a cycle's, or one for each argument of a matmul.
    bias: Window | None = None
    serial: int = 0
    bits: int = 0  # How it is stored. At 0 that follows from its uses.
    #: A backward is given it, and does not compute it again. PyTorch saves as much.
    worth_saving: bool = False
    is_derivative: bool = False  # Of an activation, at its argument.


class Term(NamedTuple):
    """Part of a gradient: the sum over the rows of ``out``, or of its outer product with ``in_``."""

    out: Value
    in_: Value | None = None
    start: tuple[int, ...] = (0, 0)
    is_mean: bool = False  # The sum is divided by the number of rows.
    is_marked: bool = False  # 2^127 stands for what is not finite.


@dataclass(frozen=True)
class Table:
    """The sum of some tensors of nodes, and of values that are added by index."""

    like: int  # A tensor of its shape, where it is one of nodes.
    tensors: tuple[int, ...] = ()
    scattered: tuple[tuple[Value, Pick], ...] = ()

    @property
    def access(self) -> str:
        return self.scattered[0][1].access if self.scattered else "picks"

    @property
    def copies(self) -> int:
        return self.scattered[0][1].copies if self.scattered else 1


#: What a primitive gives: a value by row, a table, part of a parameter, or the terms of its gradient.
Lowered = Value | Table | Window | tuple[Term, ...]


def ancestry(roots: Iterable[Value], stop: Iterable[Value] = ()) -> list[Value]:
    """The roots and all that they need, in order, but nothing that only values of ``stop`` need."""
    found, waiting, ends = set[Value](), list(roots), set(stop)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if value in ends else value.args
    return sorted(found, key=lambda value: value.serial)


def values_in(results: Iterable[Lowered]) -> Iterator[Value]:
    for result in results:
        if isinstance(result, Value):
            yield result
        elif isinstance(result, Table):
            yield from (value for value, _ in result.scattered)
        elif not isinstance(result, Window):
            yield from (value for term in result for value in (term.out, term.in_) if value)
