// Reads a graph's parameters, and writes a plain copy in fp32, the padded vectors, and each matmul's weights as cores.

#include "basics.cuh"
#include "slices.cuh"
#include "halves.cuh"

struct Arguments {
    Line* first;
    i64 member_lines;
    const void* params[PARAMETER_COUNT];

    INLINE Line* packed() const { return first + member() * member_lines; }
};

INLINE float read(const Arguments& call, const Source& source, int out, int in) {
    if (out >= source.outs || in >= source.ins) return 0;
    int at = source.offset + int(member()) * source.member_stride + out * source.out_stride + in * source.in_stride;
    const void* param = call.params[source.param];
    return source.wide ? ((const float*)param)[at] : first_of(((const u16*)param)[at]);
}

// The entry of a table that a warp works on. Each takes the warps from its `first_warp` to the next one's.
template <class Entry, int COUNT> INLINE const Entry& entry_of(const Entry (&table)[COUNT], int warp) {
    int low = 0;
    for (int high = COUNT; high - low > 1;) {
        int middle = (low + high) / 2;
        (table[middle].first_warp <= warp ? low : high) = middle;
    }
    return table[low];
}

INLINE void copy(const Arguments& call, const Copy& own, int part) {
    const Source& source = SOURCES[own.source];
    UNROLLED for (int i = 0; i < COPIED; i += 32) {
        int at = part * COPIED + i + lane();
        if (at >= own.size) break;
        ((float*)(call.packed() + own.line))[at] = read(call, source, at / source.ins, at % source.ins);
    }
}

// Calls body(source, k) for each line of 8 inputs that this lane takes of a matrix's column.
template <class Body> INLINE void each_line(const Matrix& matrix, Body body) {
    for (int term = 0, before = 0; term < matrix.terms; ++term) {
        const Source& source = SOURCES[matrix.source + term];
        int padded = (source.ins + 4 * RUN - 1) / (4 * RUN) * 4 * RUN;
        for (int k = 8 * lane(); k < padded; k += 8 * 32) body(source, k, before, padded);
        before += padded;
    }
}

// With two planes, truncation shrinks a sum of `depth` products by this share on average, layer upon layer.
// A weight makes up for it, unless it is so round that sums may be exact.
INLINE float low_weight(float scaled, float high, int depth) {
    const float shrinkage = (0.37f + 0.28f * depth / 16) * 0x1p-24f;
    return scaled == high ? 0 : fmaf(scaled, shrinkage, scaled - high) * LOW_SCALE;
}

// The words of two neighbouring weights in each plane: high, low, middle and coarse.
INLINE void split_pair(const float* scaled, int planes, int depth, u32* words) {
    const u32 high = words[0] = pair_of(scaled[0], scaled[1]);
    if (planes == 2) {
        words[1] = pair_of(low_weight(scaled[0], first_of(high), depth), low_weight(scaled[1], first_of(high >> 16), depth));
    } else if (planes == 4) {
        float coarse[2], rest[2];
        UNROLLED for (int i = 0; i < 2; ++i) {
            coarse[i] = rintf(scaled[i] / COARSE_STEP) * COARSE_STEP, rest[i] = (scaled[i] - coarse[i]) * LOW_SCALE;
        }
        const u32 middle = words[2] = pair_of(rest[0], rest[1]);
        words[1] = pair_of(rest[0] - first_of(middle), rest[1] - first_of(middle >> 16));
        words[3] = pair_of(coarse[0], coarse[1]);
    }
}

INLINE void pack_column(const Arguments& call, const Matrix& matrix, int column) {
    const int out = feature_at(column), block = column / BLOCK * BLOCK, columns = least(BLOCK, matrix.columns - block);
    const int planes = PLANES == 1 ? 1 : matrix.planes;
    float top = 0;
    if constexpr (SCALED) {
        each_line(matrix, [&](const Source& source, int k, int, int) {
            UNROLLED for (int i = 0; i < 8; ++i) top = fmaxf(top, fabsf(read(call, source, out, feature_at(k + i))));
        });
        top = max_across<16>(top);
    }
    const Scale scale(top);
    bool loses = top > LARGEST_TOP, has_zero = false;
    each_line(matrix, [&](const Source& source, int k, int before, int padded) {
        float scaled[8];
        UNROLLED for (int i = 0; i < 8; ++i) {
            float value = read(call, source, out, feature_at(k + i));
            scaled[i] = SCALED ? value * scale.to_halves : value;
            loses |= fabsf(scaled[i]) < LEAST_SCALED && value != 0;
            has_zero |= value == 0 && feature_at(k + i) < source.ins;
        }
        const int first = k / SLICE * SLICE, depth = least(SLICE, padded - first);
        u32 words[4][4];
        UNROLLED for (int i = 0; i < 4; ++i) split_pair(scaled + 2 * i, planes, depth, words[i]);
        Line* piece = call.packed() + matrix.line + (block * matrix.depth + (before + first) * columns) / 8 * planes;
        Line* to = piece + (column - block) / 8 * depth + (k - first) + column % 8;
        UNROLLED for (int at = 0; at < 4; ++at) {
            if (at < planes) to[at * columns * depth / 8] = {words[0][at], words[1][at], words[2][at], words[3][at]};
        }
    });
    if constexpr (SCALED) {
        loses = in_any_lane(loses), has_zero = in_any_lane(has_zero);
        if (lane()) return;
        // Against a column with no small weight, a row's largest value outweighs all that the others lose.
        // Otherwise a result is trusted down to this, times the scale of its row.
        const float floor = top > LARGEST_TOP ? top : 0x1p14f * LEAST_SCALED * scale.from_halves;
        float* floors = (float*)(call.packed() + matrix.floors);
        ((float*)(call.packed() + matrix.scales))[out] = scale.from_halves;
        floors[out] = loses ? floor : 0;
        floors[matrix.columns + out] = loses || has_zero ? floor : 0;
    }
}

KERNEL(hopper_graph_pack)(const __grid_constant__ Arguments call) {
    const int warp = uniform((block_index() * THREADS + thread_index()) / 32);
    if (warp < COLUMN_WARPS) {
        const Matrix& matrix = entry_of(MATRICES, warp);
        pack_column(call, matrix, warp - matrix.first_warp);
    } else {
        const Copy& own = entry_of(COPIES, warp);
        copy(call, own, warp - own.first_warp);
    }
}
