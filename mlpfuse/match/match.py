"""A chain or a block in an fx graph: the nodes that one call of a dispatcher can replace."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from mlpfuse.ir.graph import Graph
from mlpfuse.match.dense import Dense


@dataclass(frozen=True, eq=False)
class Match:
    graph: Graph  # Where an input's width is not known, it is a guess that the first call corrects.
    ranks: tuple[int, ...]  # Those that its tensors may have. Empty for any.
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    params: tuple[tuple[Node, bool], ...]  # Each with whether it must be transposed.
    results: dict[Node, int]  # The nodes that others use, and which output each is.
    denses: tuple[Dense, ...]

    # Only blocks have these.
    waiting: tuple[Node, ...] = ()  # Other ops that stand among its nodes and need its results.
    inner: tuple[Match, ...] = ()  # Smaller blocks among its nodes, for the calls that it declines.
    #: The nodes of encodings that other ops use too. It computes those again, and need not wait for them.
    borrowed: tuple[tuple[Node, ...], ...] = ()
    apart: bool = False  # It is an ensemble whose members have parameters and outputs of their own.

    # Only chains have these.
    shape: Node | None = None  # A tensor of the result's shape, where it reshapes on its way.
    needs_matrix: bool = False  # Its first op raises for an input of another rank.
    widens: bool = False  # CUDA autocast makes the result fp32.
    suits_autocast: bool = True  # The dispatcher knows the rule for the result's dtype under autocast.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dense.name for dense in self.denses)

    @property
    def is_lone(self) -> bool:
        return len(self.denses) == 1

    def family(self) -> list[Match]:
        """This one and all inside it, each before its own."""
        return [self, *(one for block in self.inner for one in block.family())]
