"""What the block kernel can be told to do, and where its tensors are."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mlpfuse.schedule.program import ABSENT, NO_BIAS, Edge, Matrix

#: Instructions that read memory and take no other value. Each user gets a copy of its own.
READS = ("load", "vector", "inverse_deviation")
#: Those that need whole rows.
ROW_WISE = ("standardise", "standardise_back")


@dataclass(frozen=True)
class Place:
    """Columns of one of the kernel's tensors."""

    slot: int
    width: int
    pitch: int
    column: int = 0
    channels_first: bool = False


NOWHERE = Place(ABSENT, 0, 0)


@dataclass(frozen=True)
class Instruction:
    """An operation on a tile of rows.

    ``load``, ``store`` and ``column_sum`` use ``place``. ``vector`` reads ``matrices[0]`` as a row, and
    ``inverse_deviation`` also takes ``rsqrt(row + number)``. ``product`` adds to ``bias`` each argument times
    its matrix. ``round``, ``activate`` and ``pull_back`` act as ``edge`` says. ``standardise`` has ``number``
    for its epsilon. The rest are ``add``, ``sub`` and ``mul``.
    """

    kind: str
    args: tuple[int, ...]  # Earlier instructions.
    edge: Edge
    place: Place = NOWHERE
    matrices: tuple[Matrix, ...] = ()
    bias: Matrix = NO_BIAS
    number: float = 0.0
    centred: bool = False
    onto: int = ABSENT  # A product's sum so far, which then holds the bias.


@dataclass(frozen=True)
class Phase:
    """Instructions on whole values, then a loop over the slices of wider ones.

    Each instruction appends its result to the kernel's values. ``body`` sees the values ``given``, then
    its own. Each of ``totals`` is a product of those, summed over the slices and then appended.
    """

    straight: tuple[Instruction, ...]
    slices: int = 0
    tile: int = 0
    given: tuple[int, ...] = ()
    body: tuple[Instruction, ...] = ()
    totals: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class Frame:
    """What all instructions of a kernel share."""

    precision: str
    rows: int  # In a tile.
    channels_first: bool = False  # A tile then stays within one plane.
    aligned_planes: bool = False
    rolled: bool = True

    @property
    def half(self) -> bool:
        return self.precision in ("fp16", "bf16")


@dataclass(frozen=True)
class Schedule:
    frame: Frame
    phases: tuple[Phase, ...]


@dataclass(frozen=True)
class Product:
    """Part of a weight's gradient: a layer's saved input times the gradient at its output."""

    left: Place
    right: Place
    before: Edge
    after: Edge
    weight_sum: int  # Where the part's first element lies in a row of partial sums.
    weight_pitch: int
    bias_sum: int

    @property
    def jobs(self) -> int:
        return self.after.slices * (self.before.slices if self.weight_sum >= 0 else 1)


@dataclass(frozen=True)
class Products:
    frame: Frame
    parts: tuple[Product, ...]
    slot: int
    pitch: int

    @cached_property
    def job_count(self) -> int:
        return sum(part.jobs for part in self.parts)
