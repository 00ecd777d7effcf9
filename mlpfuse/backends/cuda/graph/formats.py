"""How a graph's kernels hold numbers, and how they cut a width into blocks and slices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlpfuse.backends.cuda.source import LINE_BYTES
from mlpfuse.schedule.tiling import round_up

#: The most columns that are worked on at once.
SLICE = 64
#: Of a tile.
WARP_ROWS = 16


class Unsupported(Exception):
    """The kernels cannot run a graph. The message says why."""


class Stretch(NamedTuple):
    """Equal parts of a width, which one loop takes."""

    first: int
    columns: int  # Of each, with padding.
    valid: int
    times: int = 1


@dataclass(frozen=True)
class Format:
    precision: str
    #: The neighbouring features that a thread holds: 16 bytes of the widest tensor that others see.
    run: int
    stacked: bool = False  # They run an ensemble.
    unbiased: bool = False  # A loss may see their results. See halves.cuh.

    @property
    def scaled(self) -> bool:
        """Whether fp32 values are scaled into fp16's range for the tensor cores."""
        return self.precision in ("fp32", "tf32")

    @property
    def planes(self) -> int:
        """The parts of each weight."""
        return (4 if self.unbiased else 2) if self.precision == "fp32" else 1

    @property
    def bits(self) -> int:
        """Of a matmul's operands and results in memory."""
        return 32 if self.scaled else 16

    @property
    def block(self) -> int:
        """The most columns of a matmul whose sums are in registers at once."""
        return 128 if self.scaled else 256

    @property
    def constants(self) -> dict[str, int]:
        flags = {"BFLOAT": self.precision == "bf16", "SCALED": self.scaled, "STACKED": self.stacked}
        return flags | {"RUN": self.run, "PLANES": self.planes, "BLOCK": self.block}

    def padded(self, width: int) -> int:
        return round_up(width, 4 * self.run)

    def stretches(self, width: int, step: int) -> Iterator[Stretch]:
        count, rest = divmod(width, step)
        if count:
            yield Stretch(0, step, step, count)
        if rest:
            yield Stretch(count * step, self.padded(rest), rest)

    def parts(self, width: int, step: int) -> Iterator[Stretch]:
        """The same, one by one."""
        for first, columns, valid, count in self.stretches(width, step):
            yield from (Stretch(first + at * step, columns, valid) for at in range(count))


@dataclass(frozen=True)
class Form:
    """A matrix of rows in memory."""

    bits: int
    pitch: int
    run: int
    summed: bool = False  # Each of its rows is the sum of a warp's.

    @classmethod
    def private(cls, bits: int, width: int, format: Format, *, in_order: bool = False) -> Form:
        """For values that only the kernels see. Their rows are aligned."""
        if bits == 1:
            return cls(1, round_up(width, 8 * LINE_BYTES), format.run)
        long = bits == 16 and width % 32 == 0 and not in_order
        return cls(bits, round_up(width, 8 * LINE_BYTES // bits), 8 if long else format.run)

    @property
    def row_bytes(self) -> int:
        return self.pitch * self.bits // 8 // (WARP_ROWS if self.summed else 1)
