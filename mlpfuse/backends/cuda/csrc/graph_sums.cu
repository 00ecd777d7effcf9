// Sums over the rows: weight gradients, and the column sums that are the gradients of vectors.
//
// A block takes one job, over a share of the tiles. Each warpgroup has 64 columns of the job's tall side. They share
// its flat side or, where both sides are narrow, take tiles in turn. Scales would have to hold for whole columns here,
// so fp32 goes as bf16 parts, which need none.

#include "basics.cuh"
#include "slices.cuh"
#include "matmuls.cuh"

struct Arguments {
    Line* sums;
    i64 rows, adds;  // With `adds`, the sums of earlier rows are there already.
    char* tensors[TENSOR_COUNT];
};

constexpr int JOB_COUNT = sizeof(JOBS) / sizeof(Job);

template <int BITS, int COLUMNS> INLINE void stage(const Slice<BITS, COLUMNS>& slice, int line, int plane) {
    UNROLLED for (int first = 0; first < COLUMNS / 2; first += 8) {
        float rest[8];
        UNROLLED for (int i = 0; i < 8; ++i) rest[i] = slice[first + i];
        UNROLLED for (int part = 0; part < PARTS; ++part) {
            u32 pairs[4];
            UNROLLED for (int i = 0; i < 4; ++i) {
                pairs[i] = part ? pair_of(rest[2 * i], rest[2 * i + 1]) : slice.pair(first + 2 * i);
                rest[2 * i] -= first_of(pairs[i]), rest[2 * i + 1] -= first_of(pairs[i] >> 16);
            }
            store_cores(own_cores(line + part * plane + 16 * first), pairs);
        }
    }
}

// Moves four sums from or to a line of this block's share.
template <bool LEAVING> INLINE void move_sums(const Arguments& call, int line, float* values) {
    const i64 share = member() * (block_count() / JOB_COUNT) + block_index() / JOB_COUNT;
    Line &kept = call.sums[share * PITCH + line], words;
    if constexpr (!LEAVING) words = kept;
    UNROLLED for (int i = 0; i < 4; ++i) {
        if constexpr (LEAVING) words.words[i] = __float_as_uint(values[i]);
        else values[i] = __uint_as_float(words.words[i]);
    }
    if constexpr (LEAVING) kept = words;
}

template <int KIND> INLINE void work(const Arguments& call, const Job& job) {
    constexpr Kind OWN = KINDS[KIND];
    constexpr int N = OWN.columns, TEAM = OWN.shares ? 2 : 1, SHARE = N ? N / TEAM : 16;
    constexpr int PLANE = 8 * (TEAM * TILE + N), BUFFER = PARTS * PLANE;
    const int warpgroup = uniform(thread_index() / WARPGROUP_THREADS), thread = thread_index() % WARPGROUP_THREADS;
    const int mate = warpgroup % TEAM, team = warpgroup / TEAM;
    const i64 count = rows_in(OWN.tall_summed, call.rows);
    const auto tall = Tensor<OWN.tall_bits, OWN.tall_pitch, OWN.tall_run>{call.tensors[job.tall]}.of_member(count);
    const auto flat = Tensor<OWN.flat_bits, OWN.flat_pitch, OWN.flat_run>{call.tensors[job.flat]}.of_member(count);
    const int tall_first = job.tall_first + mate * TILE, flat_first = job.flat_first + mate * SHARE;
    const int tall_valid = OWN.tall_pitch % (TEAM * TILE) ? OWN.tall_pitch - tall_first : TILE;
    const int flat_valid = OWN.flat_pitch % (TEAM * SHARE) ? OWN.flat_pitch - flat_first : SHARE;
    const int stride = block_count() / JOB_COUNT * (2 / TEAM);
    i64 tile = block_index() / JOB_COUNT * (2 / TEAM) + team;

    float sums[N ? N / 2 : 4] = {}, column_sums[TILE / 4] = {};
    const int weight_line = warpgroup ? job.second_weight : job.first_weight;
    const int vector_line = warpgroup ? job.second_vector : job.first_vector;
    auto move = [&](auto leaving) __attribute__((always_inline)) {
        constexpr bool LEAVING = decltype(leaving)::value;
        UNROLLED for (int i = 0; i < N / 8 && weight_line >= 0; ++i) {
            move_sums<LEAVING>(call, weight_line + i * WARPGROUP_THREADS + thread, sums + 4 * i);
        }
        UNROLLED for (int i = 0; i < TILE / 4 && KINDS[KIND].sums_columns && vector_line >= 0 && lane() < 4; i += 4) {
            move_sums<LEAVING>(call, vector_line + (thread / 32 * TILE + feature_of(i, lane())) / 4, column_sums + i);
        }
    };

    // Rows past the end repeat the last one, and count for nothing since their tall side is cleared.
    Slice<OWN.tall_bits, TILE> tall_next;
    Slice<OWN.flat_bits, SHARE> flat_next;
    // A layer's first job asks L2 for the tile after, for the others too. In fp32 that would push out what is in use.
    const bool leads = PARTS == 1 && thread == 0 && mate == 0 && !job.tall_first && !job.flat_first;
    auto load = [&](i64 next) __attribute__((always_inline)) {
        const i64 row = next * TILE + own_row(), rows[2] = {least(row, count - 1), least(row + 8, count - 1)};
        tall_next = tall.template load<TILE>(rows, tall_first, tall_valid);
        if constexpr (N) flat_next = flat.template load<SHARE>(rows, flat_first, flat_valid);
        if (leads) tall.expect(next + stride, count);
        if (leads && N) flat.expect(next + stride, count);
    };
    auto take = [&](i64 next, int buffer) __attribute__((always_inline)) {
        UNROLLED for (int row = 0; row < 2; ++row) {
            const bool real = next * TILE + own_row() + 8 * row < count;
            UNROLLED for (u32& word : tall_next.words[row]) word = real ? word : 0;
        }
        if constexpr (KINDS[KIND].sums_columns) {
            UNROLLED for (int i = 0; i < TILE / 2; ++i) column_sums[place_of(i)] += tall_next[i];
        }
        if constexpr (N) {
            stage(tall_next, buffer + 8 * mate * TILE, PLANE);
            stage(flat_next, buffer + 8 * (TEAM * TILE + mate * SHARE), PLANE);
            fence_shared();  // Before the loads, which it would wait for.
        }
        load(next + stride);
    };

    int buffer = 2 * team * BUFFER, other = buffer + BUFFER;
    load(tile);
    if (call.adds) move(Index<0>());
    take(tile, buffer);
    ROLLED for (; tile * TILE < count; tile += stride) {
        float step[N ? N / 2 : 4];
        if constexpr (N) {
            sync_team<TEAM * WARPGROUP_THREADS>(team);
            if constexpr (PARTS == 1) pin_all<N / 2>(sums);
            begin_matmuls();
            // The smallest products come first, since tensor cores truncate as they add.
            EACH(FROM_LAST, PARTS, 1)
                EACH(PART, PARTS - FROM_LAST, 1)
                    const OverRows a{buffer + PART * PLANE + 8 * mate * TILE};
                    const OverRows b{buffer + (PARTS - 1 - FROM_LAST - PART) * PLANE + 8 * TEAM * TILE};
                    multiply<N, TILE, PARTS == 1 || FROM_LAST + PART != 0>(PARTS == 1 ? sums : step, a, b);
                END
            END
            commit_matmuls();
        }
        take(tile + stride, other);
        if constexpr (N) {
            await_matmuls();
            pin_all<N / 2>(PARTS == 1 ? sums : step);
            if constexpr (PARTS > 1) UNROLLED for (int i = 0; i < N / 2; ++i) sums[i] += step[i];
        }
        const int used = buffer;
        buffer = other, other = used;
    }

    if constexpr (OWN.sums_columns) UNROLLED for (float& sum : column_sums) sum = sum_across<4, 16>(sum);
    move(Index<1>());
}

KERNEL(hopper_graph_sums)(const __grid_constant__ Arguments call) {
    // Jobs over the same rows run together, so those come from memory once.
    const Job& job = JOBS[block_index() % JOB_COUNT];
    EACH(KIND, sizeof(KINDS) / sizeof(Kind), 1)
        if (job.kind == KIND) work<KIND>(call, job);
    END
}
