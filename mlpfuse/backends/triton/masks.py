"""Dropout masks from a seed, four for each round of Philox where Inductor takes one."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from mlpfuse.backends.triton.launch import Build, Compiled, Interpreted, Pointer, load_kernels
from mlpfuse.private import allocator

_BLOCK = 1024  # Words of four flags.


@triton.jit
def mask_kernel(
    seeds: tl.tensor,
    index: tl.tensor,
    flags: tl.tensor,
    count: tl.tensor,
    dropped: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """``dropped`` of all 2^32 draws give a flag of 0."""
    at = tl.program_id(0).to(tl.int64) * BLOCK[0] + tl.arange(0, BLOCK[0])
    draws, word = tl.randint4x(tl.load(seeds + index), at), tl.zeros(at.shape, tl.int32)
    for byte in tl.static_range(4):
        word |= (draws[byte].to(tl.uint32) >= dropped.to(tl.uint32)).to(tl.int32) << 8 * byte
    tl.store(flags.to(tl.pointer_type(tl.int32)) + at, word, at < count)


BUILD = Build(mask_kernel, (Pointer("i64"), "i32", Pointer("u8"), "i64", "i64"), (_BLOCK,))


@functools.cache
def _on(device: torch.device) -> tuple[Compiled | Interpreted, Callable[..., torch.Tensor]]:
    return load_kernels({"mask": BUILD}, device)["mask"], allocator(device)


def draw(seeds: torch.Tensor, index: int, shape: Sequence[int], rate: float) -> torch.Tensor:
    """True for the values that are kept. The seeds' device must be the current one."""
    count, (kernel, empty) = -(-math.prod(shape) // 4), _on(seeds.device)
    flags, dropped = empty((4 * count,), (1,), torch.bool), min(round(rate * 2**32), 2**32 - 1)
    if count:
        kernel.launch(
            -(-count // _BLOCK), 1, kernel.address(seeds), index, kernel.address(flags), count, dropped
        )
    return flags.resize_(shape)
