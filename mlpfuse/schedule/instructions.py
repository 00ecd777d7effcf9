"""What the block kernel can be told to do, and where its tensors are."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mlpfuse.schedule.program import ABSENT, NO_BIAS, Edge, Matrix

VECTORS = ("vector", "inverse_deviation")
#: Instructions that read memory and take no other value. Each user gets a copy of its own.
READS = ("load", *VECTORS)
#: Those that need whole rows.
ROW_WISE = ("standardise", "standardise_back")
#: Those that add a tile to a sum over all the tiles of a resident program.
SUMS = ("weight_sum", "bias_sum", "vector_sum")


@dataclass(frozen=True)
class Place:
    """Columns of one of the kernel's tensors."""

    slot: int
    width: int
    pitch: int
    column: int = 0
    channels_first: bool = False
    repeats: bool = False  # Rows past the end read as the last one, and otherwise as zeros.


NOWHERE = Place(ABSENT, 0, 0)


@dataclass(frozen=True)
class Instruction:
    """An operation on a tile of rows.

    ``load``, ``store`` and ``column_sum`` use ``place``. ``vector`` reads ``matrices[0]`` as a row, and
    ``inverse_deviation`` also takes ``rsqrt(row + number)``. ``product`` adds to ``bias`` each argument times
    its matrix. ``round``, ``activate`` and ``pull_back`` act as ``edge`` says. ``standardise`` has ``number``
    for its epsilon. ``derivative`` and ``vjp`` are the two halves of ``pull_back``. The ``SUMS`` end up at
    ``place``, whose width is that of a weight's rows. The rest are ``add``, ``sub`` and ``mul``.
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
    held: int = ABSENT  # Where among the tensors a resident program has this load's tiles, or this sum.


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
    unbiased: bool = False  # As in Program.
    rolled: bool = True
    resident: bool = False

    @property
    def half(self) -> bool:
        return self.precision in ("fp16", "bf16")


@dataclass(frozen=True)
class Schedule:
    frame: Frame
    phases: tuple[Phase, ...]


@dataclass(frozen=True)
class Held:
    """A weight between two edges, or a vector, that is loaded once."""

    matrix: Matrix
    before: Edge | None
    after: Edge
    transposed: bool = False  # It is a view of another.

    @property
    def is_vector(self) -> bool:
        return self.before is None

    @property
    def flipped(self) -> Held | None:
        return Held(self.matrix.transposed, self.after, self.before) if self.before else None


@dataclass(frozen=True)
class Sum:
    step: Instruction
    result: int  # The step's place in a schedule without loops.
    before: Edge  # Of its first argument.


@dataclass(frozen=True)
class Resident(Schedule):
    """A schedule within a loop over tiles. These three follow the kernel's tensors, in this order."""

    held: tuple[Held, ...]
    ahead: tuple[Instruction, ...]  # Loads that are made one tile early.
    sums: tuple[Sum, ...]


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
