"""Dropout masks from a seed, four for each round of Philox where Inductor takes one."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from mlpfuse.backends.triton.launch import Build, Compiled, Interpreted, Pointer, load_kernels

_BLOCK = 1024  # Words of four flags.


@triton.jit
def mask_kernel(
    seed: tl.tensor, words: tl.tensor, count: tl.tensor, dropped: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """``dropped`` of all 2^32 draws give a flag of 0."""
    at = tl.program_id(0).to(tl.int64) * BLOCK[0] + tl.arange(0, BLOCK[0])
    draws, word = tl.randint4x(tl.load(seed), at), tl.zeros(at.shape, tl.int32)
    for byte in tl.static_range(4):
        word |= (draws[byte].to(tl.uint32) >= dropped.to(tl.uint32)).to(tl.int32) << 8 * byte
    tl.store(words + at, word, at < count)


BUILD = Build(mask_kernel, (Pointer("i64", aligned=False), Pointer("i32"), "i64", "i64"), (_BLOCK,))


@functools.cache
def _kernel(device: torch.device) -> Compiled | Interpreted:
    return load_kernels({"mask": BUILD}, device)["mask"]


def draw(seed: torch.Tensor, shape: Sequence[int], rate: float) -> torch.Tensor:
    """True for the values that are kept."""
    size, kernel = math.prod(shape), _kernel(seed.device)
    words = seed.new_empty(count := -(-size // 4), dtype=torch.int32)
    if count:
        tensors = map(kernel.address, (seed, words))
        kernel.launch(-(-count // _BLOCK), 1, *tensors, count, min(round(rate * 2**32), 2**32 - 1))
    return words.view(torch.bool)[:size].view(shape)
