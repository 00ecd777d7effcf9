"""The compile-time description that a kernel is specialised on. One kernel source serves every chain."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from mlpfuse.ir.activations import IDENTITY, Activation

#: Stands for an index or an offset where there is no such thing.
ABSENT = -1
#: The most columns of vectors that a resident program keeps. Each takes a quarter of a register.
MOST_HELD_COLUMNS = 160


@dataclass(frozen=True)
class Edge:
    """The values before the first layer, between two layers, or after the last."""

    width: int
    tile: int  # Columns held at once: the width padded to a power of two, or one slice of it.
    dtype: str  # What the values are rounded to.
    activation: Activation = IDENTITY
    saved: int = ABSENT  # Their first column in the buffer of saved pre-activations.
    kept: str = "fp32"  # The dtype of the activation's output in PyTorch, which decides where it saturates.

    @property
    def slices(self) -> int:
        return -(-self.width // self.tile)

    @property
    def sliced(self) -> bool:
        return self.width > self.tile

    @property
    def ragged(self) -> bool:
        return self.width % self.tile != 0

    @property
    def stored(self) -> int:
        """Columns in the saved buffer, rounded up so that rows stay aligned."""
        return -(-self.width // 16) * 16

    @property
    def linear(self) -> bool:
        return self.activation == IDENTITY

    @property
    def plain_relu(self) -> bool:
        return self.activation.plain_relu

    @property
    def gates(self) -> bool:
        return self.activation.definition.gates


@dataclass(frozen=True)
class Matrix:
    """Where an ``(n_in, n_out)`` matrix lies. A bias is a matrix of one row."""

    index: int  # In the kernel's tuple of parameters.
    offset: int
    n_in: int
    n_out: int
    in_stride: int
    out_stride: int
    held: bool = False  # The tuple has its tiles at ``index``, in place of a pointer.
    padding: tuple[int, int] = (0, 0)  # How many of its rows and columns are zeros that packing added.

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return self.n_in - self.padding[0]

    @property
    def end(self) -> int:
        """The offset just past a dense matrix."""
        return self.offset + self.n_in * self.n_out

    @property
    def transposed(self) -> Matrix:
        shape = self.n_out, self.n_in, self.out_stride, self.in_stride
        return Matrix(self.index, self.offset, *shape, padding=self.padding[::-1])


NO_BIAS = Matrix(ABSENT, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Step:
    """One layer's parameters, and where their gradients start in a row of partial sums."""

    weight: Matrix
    bias: Matrix = NO_BIAS
    weight_sum: int = ABSENT
    bias_sum: int = ABSENT


@dataclass(frozen=True)
class Program:
    """A chain as one kernel sees it. ``steps[i]`` leads from ``edges[i]`` to ``edges[i + 1]``."""

    edges: tuple[Edge, ...]
    steps: tuple[Step, ...]
    precision: str
    rows: int  # In a tile.
    resident: bool = False  # Weights are loaded once, before a loop over tiles.
    rolled: bool = False  # Loops over slices are not unrolled.
    input: str = "dense"  # As in Layout.
    backward: bool = False  # Edges multiply by their activation's derivative instead of applying it.
    unbiased: bool = False  # A loss may see its results, so fp32 sums must not be truncated.
    stores_output: bool = True
    saved_pitch: int = 0
    sums_pitch: int = 0

    @property
    def depth(self) -> int:
        return len(self.steps)

    @property
    def half(self) -> bool:
        return self.precision in ("fp16", "bf16")

    @property
    def jobs(self) -> tuple[int, ...]:
        """How many tiles each layer's weight gradient has; none where the layer is frozen."""
        return tuple(
            before.slices * after.slices if max(step.weight_sum, step.bias_sum) >= 0 else 0
            for step, (before, after) in zip(self.steps, pairwise(self.edges), strict=True)
        )

    @cached_property
    def job_count(self) -> int:
        return sum(self.jobs)

    @property
    def holds_biases(self) -> bool:
        layers = zip(self.steps, self.edges[1:], strict=True)
        columns = sum(edge.tile * edge.slices for step, edge in layers if step.bias != NO_BIAS)
        return self.resident and columns <= MOST_HELD_COLUMNS


@dataclass(frozen=True)
class Reduction:
    """Where each needed gradient lies in a row of partial sums. No block holds parts of two."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    pitch: int
    block: int = 64
    rows: int = 32


@dataclass(frozen=True)
class Packing:
    """Copies of the parameters, padded and rounded, side by side in one buffer."""

    sources: tuple[Matrix, ...]
    targets: tuple[Matrix, ...]
    size: int
    block: int = 1024
