// Adds up the teams' partial sums in a fixed order, and writes each gradient as PyTorch lays it out.

#include "basics.cuh"
#include "rows.cuh"

struct Arguments {
    const float* sums;
    i64 blocks;  // Of the backward kernels.
    void* grads[sizeof(GRADIENTS) / sizeof(Gradient)];
};

// A block takes 16 lines of sums, and 16 threads share the rows of each.
constexpr int SIDE = 16;

template <int INDEX> INLINE void reduce(const Arguments& call) {
    constexpr Gradient OWN = GRADIENTS[INDEX];
    constexpr int LAYER = OWN.layer, INS = EDGES[LAYER].width, OUTS = EDGES[LAYER + 1].width;
    const int first = (block_index() - OWN.first_block) * 4 * SIDE, thread = thread_index();
    const float* column = call.sums + call.blocks * OWN.sums_before + OWN.at + first + thread % SIDE * 4;

    float total[4] = {};
    const int rows = first + thread % SIDE * 4 < OWN.size ? call.blocks * OWN.teams : 0;
    _Pragma("unroll 8") for (int row = thread / SIDE; row < rows; row += SIDE) {
        Line line = *(const Line*)(column + i64(row) * OWN.pitch);
        UNROLLED for (int i = 0; i < 4; ++i) total[i] += __uint_as_float(line.words[i]);
    }
    store_run<4, true, true>(total, shared(thread), 0, 1);
    sync_block();
    if (thread >= 4 * SIDE || first + thread >= OWN.size) return;

    float sum[2] = {};
    UNROLLED for (int part = 0; part < SIDE; ++part) {
        sum[0] += __uint_as_float(shared(part * SIDE + thread / 4)->words[thread % 4]);
    }
    constexpr int FLAT = OWN.is_bias ? 1 : EDGES[LAYER + OWN.turned].padded;
    const int tall = (first + thread) / FLAT, flat = (first + thread) % FLAT;
    const int out = feature_at<LAYER + 1>(OWN.turned ? flat : tall);
    const int in = feature_at<LAYER>(OWN.turned ? tall : flat);
    const int at = OWN.is_bias ? out : out * INS + in;
    store_run<2, WIDE_PARAMETERS, false>(sum, call.grads[INDEX], at, out < OUTS && in < INS);
}

KERNEL(hopper_reduce)(const Arguments call) {
    EACH(INDEX, sizeof(GRADIENTS) / sizeof(Gradient), 1)
        constexpr Gradient OWN = GRADIENTS[INDEX];
        int block = block_index() - OWN.first_block;
        if (block >= 0 && block * 4 * SIDE < OWN.size) reduce<INDEX>(call);
    END
}
