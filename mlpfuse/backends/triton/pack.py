"""The kernel that copies a chain's parameters into one padded buffer, for the kernels of a training step."""

import triton
import triton.language as tl


@triton.jit
def _copy(
    packed: tl.tensor, params: tl.tuple, at: tl.tensor, SOURCE: tl.constexpr, TARGET: tl.constexpr
) -> None:
    # Grids are one deep. Where Triton 3.6 can see that this fits 16 bits, it may divide it wrongly.
    within = at - TARGET.offset + (tl.num_programs(2) - 1) * 1024
    outs, ins = within // TARGET.n_in, within % TARGET.n_in
    pointers = params[SOURCE.index] + SOURCE.offset + ins * SOURCE.in_stride + outs * SOURCE.out_stride
    values = tl.load(pointers, (ins < SOURCE.n_in) & (outs < SOURCE.n_out), other=0.0)
    tl.store(packed + at, values.to(tl.float32), outs < TARGET.n_out)


@triton.jit
def pack_kernel(packed: tl.tensor, params: tl.tuple, K: tl.constexpr) -> None:
    first = tl.program_id(0) * K.block
    for index in tl.static_range(len(K.targets)):
        if (first >= K.targets[index].offset) & (first < K.targets[index].end):
            _copy(packed, params, first + tl.arange(0, K.block), K.sources[index], K.targets[index])
