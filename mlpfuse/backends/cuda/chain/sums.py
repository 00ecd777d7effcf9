"""How the warpgroups of a team share the weight gradients, and how all teams' sums are added up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mlpfuse.backends.cuda.chain.packed import PackedWeights
from mlpfuse.backends.cuda.source import LINE_BYTES, TILE, Build
from mlpfuse.schedule.program import ABSENT
from mlpfuse.schedule.tiling import round_up

#: Of the reducing kernel: its threads, and the sums that one block takes.
REDUCE_THREADS, REDUCE_SUMS = 256, 64

#: For each layer that a kernel sums: whether its weight's gradient is needed, and whether its bias's is.
Wanted = Mapping[int, tuple[bool, bool]]


@dataclass(frozen=True)
class Sum:
    """One warpgroup's part of a layer's gradients: ``blocks`` of 64 rows by ``columns``."""

    step: int = ABSENT
    turned: bool = False  # The rows are the layer's inputs, not its outputs.
    blocks: int = 0
    columns: int = 0
    across: int = 1  # Warpgroups side by side.
    bias_blocks: int = 0
    first: int = 0  # Among the thread's registers.
    bias_first: int = 0
    at: int = 0  # In the team's row of partial sums.
    bias_at: int = 0

    @property
    def weight_registers(self) -> int:
        return self.blocks * self.columns // 2

    @property
    def registers(self) -> int:
        return self.weight_registers + 4 * self.bias_blocks


def _cut(n_in: int, n_out: int, warpgroups: int) -> Sum:
    """With the fewest registers, and then the widest matmuls."""
    ways = []
    for turned, (tall, flat) in enumerate([(n_out, n_in), (n_in, n_out)]):
        blocks = -(-tall // TILE)
        for down in range(1, warpgroups + 1):
            if warpgroups % down == blocks % down == 0:
                columns = round_up(-(-flat * down // warpgroups), 8)
                ways.append(Sum(ABSENT, bool(turned), blocks // down, columns, warpgroups // down))
    return min(ways, key=lambda way: (way.registers, way.blocks))


def share_out(
    packed: PackedWeights, held: Sequence[int], wanted: Wanted, warpgroups: int
) -> tuple[list[Sum], int]:
    """Each layer's sum, and the length of a row of partial sums. ``held`` are the edges' columns on chip."""
    sums, register, at = [], 0, 0
    for layer in range(len(held) - 1):
        weight, bias = wanted.get(layer, (False, False))
        one = _cut(held[layer], held[layer + 1], warpgroups) if weight else Sum()
        n_in, n_out = (edge.padded for edge in packed.edges[layer : layer + 2])
        one = replace(
            one,
            bias_blocks=-(-held[layer + 1] // (TILE * warpgroups)) * bias,
            first=register,
            bias_first=register + one.weight_registers,
            at=at,
            bias_at=at + n_in * n_out * weight,
        )
        register, at = register + one.registers, one.bias_at + n_out * bias
        sums.append(one)
    return sums, at


@dataclass(frozen=True)
class Gradient:
    """Where the partial sums of one parameter lie. Each backward kernel has its own run of rows."""

    layer: int
    is_bias: bool
    turned: bool
    sums_before: int  # For each block of the grid, the sums of the kernels before.
    teams: int
    pitch: int
    at: int
    size: int
    first_block: int = 0


def reduction(packed: PackedWeights, gradients: Sequence[Gradient]) -> tuple[Build, int]:
    """The kernel, which takes the gradients in the order of the parameters, and its number of blocks."""
    placed, blocks = [], 0
    for gradient in sorted(gradients, key=lambda one: (one.layer, one.is_bias)):
        placed.append(replace(gradient, first_block=blocks))
        blocks += -(-gradient.size // REDUCE_SUMS)
    constants = packed.constants() | {"GRADIENTS": tuple(placed)}
    return Build.of("reduce", constants, REDUCE_THREADS, REDUCE_THREADS * LINE_BYTES), blocks
