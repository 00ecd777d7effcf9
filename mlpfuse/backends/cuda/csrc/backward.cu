// The backward, which needs nothing saved but the input. A team of warpgroups runs a tile forward again and then
// back, through shared memory. Each warpgroup takes a share of every edge's columns, and keeps a share of every
// weight gradient in its registers from the first tile to the last.
//
// Steps end in a barrier with no matmul running, so a slot is free in the step after its last reader's.

#include "basics.cuh"
#include "activations.cuh"
#include "layers.cuh"
#include "rows.cuh"

struct Arguments {
    void *x, *grad, *x_grad;
    const Line* packed;
    float* sums;
    i64 rows;
};

constexpr int TEAM_THREADS = WARPGROUPS * WARPGROUP_THREADS, TEAMS = THREADS / TEAM_THREADS;
constexpr int STEP_COUNT = sizeof(STEPS) / sizeof(Step);
// An fp32 output's gradient and derivative can each be beyond 16 bits' range where their product is not.
constexpr bool WIDE_TURN = WIDE_OUTPUT && !EDGES[DEPTH].linear;
constexpr bool FINDS_INPUT = same(STEPS[STEP_COUNT - 1].kind, "input");

template <int EDGE> constexpr int HELD = SLOTS[EDGE].held;
template <int EDGE> constexpr int SHARE = SLOTS[EDGE].share;
template <int EDGE> constexpr int VALUES = SLOTS[EDGE].values;
template <int EDGE> constexpr int DELTAS = SLOTS[EDGE].deltas;  // Until a delta is known, its derivative is here.

struct Member {
    Rows<0, WIDE_INPUT> x, x_grad;
    Rows<DEPTH, WIDE_OUTPUT> grad;
    int team, warpgroup, slice;
    i64 tile;
    u32 next_x[SHARE<0> / 4], next_grad[SHARE<DEPTH> / 4];
    float sums[SUM_REGISTERS];

    // Where shares do not come out even they overlap, and the columns before `owned` are another warpgroup's.
    template <int EDGE> INLINE int owned() const { return warpgroup * SHARE<EDGE>; }
    template <int EDGE> INLINE int first() const {
        if (WARPGROUPS * SHARE<EDGE> == HELD<EDGE>) return owned<EDGE>();
        return least(owned<EDGE>(), HELD<EDGE> - SHARE<EDGE>);
    }
    template <int EDGE> INLINE bool owns(int column) const {
        return WARPGROUPS * SHARE<EDGE> == HELD<EDGE> || column >= owned<EDGE>();
    }
    template <int EDGE> INLINE int in_whole(int column) const {
        return column + (EDGES[EDGE].sliced ? slice * HELD<EDGE> : 0);
    }
    template <int EDGE> INLINE u32 cleared(u32 pair, int column, int index) const {
        return without_padding<EDGE>(pair, in_whole<EDGE>(column), index);
    }

    INLINE int line(int slot, int column = 0) const { return team * TEAM_LINES + slot + 8 * column; }
    INLINE int cores(int slot, int column) const { return own_cores(line(slot, column)); }

    INLINE void load_ends(i64 next) {
        x.load<SHARE<0>>(next_x, next, first<0>());
        if constexpr (!WIDE_TURN) grad.load<SHARE<DEPTH>, true>(next_grad, next, first<DEPTH>());
    }

    template <int EDGE> INLINE void stage(int slot, const u32* pairs) const {
        UNROLLED for (int at = 0; at < SHARE<EDGE>; at += 16) {
            if (owns<EDGE>(first<EDGE>() + at)) store_cores(cores(slot, first<EDGE>() + at), pairs + at / 4);
        }
    }

    // Starts N columns of an edge before its activation.
    template <int EDGE, int N> INLINE void recompute(float* z, int column) const {
        constexpr Layer PLACE = LAYERS[EDGE - 1];
        int weights = PLACE.weight + column * (PLACE.out_stride / 8);
        begin_matmuls();
        apply_layer<EDGE - 1, N, HELD<EDGE - 1>>(z, OverColumns{line(VALUES<EDGE - 1>)}, weights, column);
        commit_matmuls();
    }

    // Waits for those columns, while LATER batches of matmuls may still run.
    template <int N, int LATER = 0> INLINE void await_edge(float* z) const {
        await_matmuls<LATER>();
        pin_all<N / 2>(z);
    }

    // Starts N columns of the gradient of an edge after its activation.
    template <int EDGE, int N> INLINE void carry_back(float* carried, int column) const {
        constexpr Layer PLACE = LAYERS[EDGE];
        Cores<PLACE.in_stride, PLACE.out_stride, true> weights{PLACE.weight + column * (PLACE.in_stride / 8)};
        multiply<N, HELD<EDGE + 1>, false>(carried, OverColumns{line(DELTAS<EDGE + 1>)}, weights);
    }

    // A weight gradient is `tall` by `flat`: outputs by inputs, or the other way where that packs better.
    template <int LAYER> struct Sides {
        static constexpr bool TURNED = SUMS[LAYER].turned;
        static constexpr int TALL = LAYER + !TURNED, FLAT = LAYER + TURNED;
        static constexpr int TALL_SLOT = TURNED ? VALUES<LAYER> : DELTAS<LAYER + 1>;
        static constexpr int FLAT_SLOT = TURNED ? DELTAS<LAYER + 1> : VALUES<LAYER>;
    };

    template <int LAYER> INLINE int sum_row(int block) const {
        constexpr Sum SUM = SUMS[LAYER];
        return TILE * (warpgroup / SUM.across * SUM.blocks + block);
    }
    template <int LAYER> INLINE int sum_column() const {
        constexpr Sum SUM = SUMS[LAYER];
        return least(warpgroup % SUM.across * SUM.columns, HELD<Sides<LAYER>::FLAT> - SUM.columns);
    }
    template <int LAYER> INLINE int bias_row(int block) const {
        constexpr int BLOCKS = SUMS[LAYER].bias_blocks;
        return TILE * least(warpgroup * BLOCKS + block, (HELD<LAYER + 1> - 1) / TILE);
    }

    // A block of 64 may reach past its slot. What it finds there ends up in rows that are never stored.
    template <int LAYER> INLINE void add_to_sums() {
        EACH(BLOCK, SUMS[LAYER].blocks, 1)
            constexpr int N = SUMS[LAYER].columns, FIRST = SUMS[LAYER].first + BLOCK * N / 2;
            multiply<N, TILE, true>(
                sums + FIRST,
                OverRows{line(Sides<LAYER>::TALL_SLOT, sum_row<LAYER>(BLOCK))},
                OverRows{line(Sides<LAYER>::FLAT_SLOT, sum_column<LAYER>())});
        END
        EACH(BLOCK, SUMS[LAYER].bias_blocks, 1)
            constexpr int FIRST = SUMS[LAYER].bias_first + 4 * BLOCK;
            OverRows deltas{line(DELTAS<LAYER + 1>, bias_row<LAYER>(BLOCK))};
            multiply<8, TILE, true>(sums + FIRST, deltas, Halves{HALVES});
        END
    }

    template <int STEP> INLINE void add_sums_of_step() {
        EACH(LAYER, DEPTH, 1)
            if constexpr (SUMS[LAYER].step == STEP) add_to_sums<LAYER>();
        END
        commit_matmuls();
    }

    template <int LAYER> INLINE void store_sums(float* row) {
        constexpr Sum SUM = SUMS[LAYER];
        constexpr int TALL = Sides<LAYER>::TALL, FLAT = Sides<LAYER>::FLAT, PITCH = EDGES[FLAT].padded;
        UNROLLED for (int half = 0; half < 2; ++half) {
            UNROLLED for (int block = 0; block < SUM.blocks; ++block) {
                int tall = sum_row<LAYER>(block) + own_row() + 8 * half;
                if (tall >= HELD<TALL>) continue;
                float* to = row + SUM.at + in_whole<TALL>(tall) * PITCH + in_whole<FLAT>(sum_column<LAYER>());
                UNROLLED for (int column = 0; column < SUM.columns; column += 8) {
                    const float* pair = sums + SUM.first + (block * SUM.columns + column) / 2 + 2 * half;
                    store_run<2, true, true>(pair, to, column + 2 * own_pair(), 1);
                }
            }
            UNROLLED for (int block = 0; block < SUM.bias_blocks; ++block) {
                int out = bias_row<LAYER>(block) + own_row() + 8 * half;
                if (out >= HELD<LAYER + 1> || own_pair() != 0) continue;
                row[SUM.bias_at + in_whole<LAYER + 1>(out)] = 2 * sums[SUM.bias_first + 4 * block + 2 * half];
            }
        }
    }

    // Keeps an edge's values, and the derivatives that a later step needs.
    template <int EDGE, int N> INLINE void ahead(int column) {
        float z[N / 2];
        recompute<EDGE, N>(z, column);
        await_edge<N>(z);
        UNROLLED for (int at = 0; at < N; at += 16) {
            u32 values[4], derivatives[4];
            UNROLLED for (int i = 0; i < 4; ++i) {
                values[i] = cleared<EDGE>(value_pair<EDGE>(z + at / 2 + 2 * i), column + at, i);
                derivatives[i] = cleared<EDGE>(derivative_pair<EDGE>(z + at / 2 + 2 * i), column + at, i);
            }
            if (!owns<EDGE>(column + at)) continue;
            store_cores(cores(VALUES<EDGE>, column + at), values);
            if constexpr (SLOTS[EDGE].keeps_derivatives) store_cores(cores(DELTAS<EDGE>, column + at), derivatives);
        }
    }

    // At the last activation the forward and the backward meet, and its derivatives stay in registers.
    template <int EDGE, int N> INLINE void turn(int column) {
        float z[N / 2], carried[N / 2];
        u32 derivatives[N / 4];
        recompute<EDGE, N>(z, column);
        if constexpr (EDGE < DEPTH) carry_back<EDGE, N>(carried, column);
        commit_matmuls();
        await_edge<N, 1>(z);
        UNROLLED for (int at = 0; at < N; at += 16) {
            u32 values[4];
            UNROLLED for (int i = 0; i < 4; ++i) {
                values[i] = cleared<EDGE>(value_pair<EDGE>(z + at / 2 + 2 * i), column + at, i);
                derivatives[at / 4 + i] = derivative_pair<EDGE>(z + at / 2 + 2 * i);
            }
            if (VALUES<EDGE> < 0 || !owns<EDGE>(column + at)) continue;
            store_cores(cores(VALUES<EDGE>, column + at), values);
        }
        await_matmuls();
        store_deltas<EDGE, N>(carried, derivatives, column);
    }

    // The turn at an fp32 output, whose gradient comes straight from global memory.
    template <int N> INLINE void wide_turn(int column) {
        float z[N / 2], carried[N / 2];
        grad.load_wide<N>(carried, tile, column);
        recompute<DEPTH, N>(z, column);
        await_edge<N>(z);
        UNROLLED for (int i = 0; i < N / 2; ++i) {
            constexpr bool GATES = EDGES[DEPTH].gates;
            float factor = derivative<DEPTH>(z[i]);
            carried[i] = GATES && factor == 0 ? 0 : carried[i] * factor;
        }
        UNROLLED for (int at = 0; at < N; at += 16) {
            u32 deltas[4];
            const float* pairs = carried + at / 2;
            UNROLLED for (int i = 0; i < 4; ++i) {
                deltas[i] = cleared<DEPTH>(pair_of(pairs[2 * i], pairs[2 * i + 1]), column + at, i);
            }
            if (owns<DEPTH>(column + at)) store_cores(cores(DELTAS<DEPTH>, column + at), deltas);
        }
    }

    // Weight gradients are summed behind the last chunk's matmul, while that chunk is worked on.
    template <int EDGE, int N, int STEP, bool SUMMING> INLINE void back(int column) {
        float carried[N / 2];
        begin_matmuls();
        carry_back<EDGE, N>(carried, column);
        commit_matmuls();
        if constexpr (SUMMING) add_sums_of_step<STEP>();
        await_matmuls<SUMMING>();
        store_deltas<EDGE, N>(carried, nullptr, column);
    }

    template <int EDGE, int N> INLINE void store_deltas(float* carried, const u32* known_derivatives, int column) {
        if constexpr (EDGE < DEPTH) pin_all<N / 2>(carried);
        UNROLLED for (int at = 0; at < N; at += 16) {
            if (!owns<EDGE>(column + at)) continue;
            u32 derivatives[4] = {}, deltas[4];
            if (known_derivatives) {
                UNROLLED for (int i = 0; i < 4; ++i) derivatives[i] = known_derivatives[at / 4 + i];
            } else if constexpr (!EDGES[EDGE].linear) {
                load_cores(cores(EDGES[EDGE].plain_relu ? VALUES<EDGE> : DELTAS<EDGE>, column + at), derivatives);
            }
            if constexpr (EDGE == DEPTH) load_cores(cores(DELTAS<EDGE>, column + at), deltas);
            UNROLLED for (int i = 0; i < 4; ++i) {
                const float* pair = carried + at / 2 + 2 * i;
                if constexpr (EDGE < DEPTH) deltas[i] = pair_of(pair[0], pair[1]);
                deltas[i] = cleared<EDGE>(vjp<EDGE>(deltas[i], derivatives[i]), column + at, i);
            }
            store_cores(cores(DELTAS<EDGE>, column + at), deltas);
        }
    }

    // Each slice adds to what the same thread wrote for those before, so the order of the sum is fixed.
    template <int N, int STEP, bool SUMMING> INLINE void input_gradient(int column, i64 next) {
        float carried[N / 2];
        if constexpr (SUMMING) load_ends(next);
        begin_matmuls();
        carry_back<0, N>(carried, column);
        commit_matmuls();
        if constexpr (SUMMING) add_sums_of_step<STEP>();
        await_matmuls<SUMMING>();
        pin_all<N / 2>(carried);
        int from = WARPGROUPS * SHARE<0> == HELD<0> ? 0 : owned<0>();
        if (slice == 0) x_grad.store<N>(carried, tile, column, from);
        else x_grad.store<N, (SLICES > 1)>(carried, tile, column, from);
    }

    template <int STEP> INLINE void run(i64 next) {
        constexpr int EDGE = STEPS[STEP].edge, CHUNK = STEPS[STEP].chunk;
#define IS(KIND) constexpr(same(STEPS[STEP].kind, KIND))
        if IS("sums") {
            load_ends(next);
            begin_matmuls();
            add_sums_of_step<STEP>();
        } else {
            EACH(AT, SHARE<EDGE>, CHUNK)
                constexpr int N = least(CHUNK, SHARE<EDGE> - AT);
                [[maybe_unused]] constexpr bool LAST = AT + N == SHARE<EDGE>;
                int column = first<EDGE>() + AT;
                if IS("ahead") ahead<EDGE, N>(column);
                else if constexpr (WIDE_TURN && EDGE == DEPTH) wide_turn<N>(column);
                else if IS("turn") turn<EDGE, N>(column);
                else if IS("back") back<EDGE, N, STEP, LAST>(column);
                else input_gradient<N, STEP, LAST>(column, next);
            END
        }
#undef IS
        await_matmuls();
        // The last step writes no shared memory, and a fence would wait for its global loads and stores.
        if constexpr (STEP + 1 < STEP_COUNT) fence_shared();
        sync_team<TEAM_THREADS>(team);
    }
};

KERNEL(hopper_backward)(const Arguments call) {
    // Slices keep memory busy, which then takes longer to answer.
    constexpr int TILES_AHEAD = SLICES > 1 ? 2 : 1;
    const int index = uniform(thread_index() / WARPGROUP_THREADS);
    const i64 blocks = block_count(), tiles = (call.rows + TILE - 1) / TILE, stride = blocks * TEAMS;
    const bool leads = thread_index() % TEAM_THREADS == 0;
    Member member{{call.x, call.rows}, {call.x_grad, call.rows}, {call.grad, call.rows}};
    member.team = TEAMS > 1 ? index / WARPGROUPS : 0, member.warpgroup = WARPGROUPS > 1 ? index % WARPGROUPS : 0;

    ROLLED for (int slice = 0; slice < SLICES; ++slice) {
        member.slice = slice, member.tile = block_index() + blocks * member.team;
        member.load_ends(member.tile);
        EACH(COPY, sizeof(COPIES) / sizeof(Copy), 1)
            constexpr Copy PART = COPIES[COPY];
            copy_to_shared<PART.lines>(PART.target, call.packed + PART.source + slice * PART.advance);
        END
        UNROLLED for (float& sum : member.sums) sum = 0;
        pin_all<SUM_REGISTERS>(member.sums);
        fence_shared();
        sync_block();

        ROLLED for (; member.tile < tiles; member.tile += stride) {
            const i64 next = member.tile + stride, later = member.tile + TILES_AHEAD * stride;
            if (leads) {
                member.x.expect(later), member.grad.expect(later);
                if (slice > 0 && FINDS_INPUT) member.x_grad.expect(next);
            }
            member.stage<0>(VALUES<0>, member.next_x);
            if constexpr (!WIDE_TURN) member.stage<DEPTH>(DELTAS<DEPTH>, member.next_grad);
            fence_shared();
            sync_team<TEAM_THREADS>(member.team);
            EACH(STEP, STEP_COUNT, 1)
                member.run<STEP>(next);
            END
        }

        pin_all<SUM_REGISTERS>(member.sums);
        float* row = call.sums + blocks * SUMS_BEFORE + (block_index() * TEAMS + member.team) * i64(SUMS_PITCH);
        EACH(LAYER, DEPTH, 1)
            member.store_sums<LAYER>(row);
        END
        if constexpr (SLICES > 1) sync_block();
    }
}
