// Adds up the partial sums of graph_sums.cu in a fixed order, and writes each gradient as PyTorch lays it out.

#include "basics.cuh"
#include "slices.cuh"

struct Arguments {
    const Line* sums;
    i64 shares;  // How many blocks have shared the rows of each job.
    i64 rows;
    void* grads[GRADIENT_COUNT];
};

KERNEL(hopper_graph_reduce)(const __grid_constant__ Arguments call) {
    const Patch& patch = PATCHES[block_index() / PATCH_BLOCKS];
    // A block takes this many lines of a patch, and several threads share the copies of each.
    const int split = patch.split, lines = THREADS / split;
    const int first = block_index() % PATCH_BLOCKS * lines, line = first + thread_index() % lines;
    if (first >= patch.lines) return;

    Line total = {};
    auto add = [&](const Line part) __attribute__((always_inline)) {
        UNROLLED for (int i = 0; i < 4; ++i) {
            total.words[i] = __float_as_uint(__uint_as_float(total.words[i]) + __uint_as_float(part.words[i]));
        }
    };
    const u32 count = line < patch.lines ? call.shares * patch.copies : 0;
    _Pragma("unroll 8") for (u32 at = thread_index() / lines; at < count; at += split) {
        const i64 share = member() * call.shares + at / patch.copies;
        add(call.sums[share * PITCH + patch.line + at % patch.copies * patch.lines + line]);
    }
    *shared(thread_index()) = total;
    sync_block();
    if (thread_index() >= lines || !count) return;
    _Pragma("unroll 4") for (int part = 1; part < split; ++part) add(*shared(part * lines + thread_index()));

    const int thread = line % WARPGROUP_THREADS;
    UNROLLED for (int i = 0; i < 4; ++i) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + 8 * row_of(i);
        const int tall = patch.is_vector ? 4 * line + i : feature_at(row);
        const int flat = patch.is_vector ? 0 : feature_of(line / WARPGROUP_THREADS * 2 + i % 2, thread % 4);
        if (tall >= patch.talls || flat >= patch.flats) continue;
        const int at = int(member()) * patch.size + patch.offset + tall * patch.tall_stride + flat * patch.flat_stride;
        float value = __uint_as_float(total.words[i]);
        if (patch.is_mean) value /= call.rows;
        if (patch.is_marked && value >= 0x1p126f) value = __uint_as_float(~0u);
        if (patch.wide) ((float*)call.grads[patch.grad])[at] = value;
        else ((u16*)call.grads[patch.grad])[at] = pair_of(value, 0);
    }
}
