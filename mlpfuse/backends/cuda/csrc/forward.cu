// The forward. Each warpgroup carries a tile of rows through all layers, in registers. They never wait for
// each other, so one's activations overlap another's matmuls.

#include "basics.cuh"
#include "activations.cuh"
#include "layers.cuh"
#include "rows.cuh"
#include "packed.cuh"
#include "ring.cuh"

struct Arguments {
    void *x, *y;
    Line* packed;  // Read if any layer is streamed. Else written, if the backward needs it.
    i64 rows, row_stride, column_stride;
    Parameters params;
};

struct Pass {
    Ring ring;
    Rows<DEPTH, WIDE_OUTPUT> y;
    i64 tile;

    template <int LAYER> static constexpr bool STREAMED = LAYERS[LAYER].weight >= RING;

    // Where a layer's weights lie from `column` on, which counts its inputs if the edge before is sliced.
    template <int LAYER> INLINE int weights(int column) {
        constexpr Layer PLACE = LAYERS[LAYER];
        constexpr int STRIDE = EDGES[LAYER].sliced ? PLACE.in_stride : PLACE.out_stride;
        if constexpr (STREAMED<LAYER>) return ring.take();
        else return PLACE.weight + column * (STRIDE / 8);
    }

    template <int LAYER> INLINE void leave() {
        if constexpr (STREAMED<LAYER>) ring.leave();
    }

    // Activates N columns of an edge, into `pairs` or at the end of the chain into the output.
    template <int EDGE, int N> INLINE void activate(float* sums, u32* pairs, int column) {
        pin_all<N / 2>(sums);
        if constexpr (EDGE == DEPTH) {
            UNROLLED for (int i = 0; i < N / 2; ++i) sums[i] = value<EDGE>(sums[i]);
            y.store<N>(sums, tile, column);
        } else {
            UNROLLED for (int i = 0; i < N / 4; ++i) {
                pairs[i] = without_padding<EDGE>(value_pair<EDGE>(sums + 2 * i), column, i);
            }
            pin_all<N / 4>(pairs);
        }
    }

    template <int LAYER> INLINE void one_layer(u32* before, u32* after) {
        constexpr int INS = EDGES[LAYER].padded, OUTS = EDGES[LAYER + 1].padded, CHUNK = CHUNKS[LAYER];
        EACH(COLUMN, OUTS, CHUNK)
            constexpr int N = least(CHUNK, OUTS - COLUMN);
            float sums[N / 2];
            int line = weights<LAYER>(COLUMN);
            begin_matmuls();
            apply_layer<LAYER, N, INS>(sums, before, line, COLUMN);
            commit_matmuls();
            await_matmuls();
            leave<LAYER>();
            activate<LAYER + 1, N>(sums, after + COLUMN / 4, COLUMN);
        END
    }

    // The edge between them never exists whole: each slice goes straight into the second layer's sums.
    template <int LAYER> INLINE void two_layers(u32* before, u32* after) {
        constexpr int INS = EDGES[LAYER].padded, HIDDEN = EDGES[LAYER + 1].padded, OUTS = EDGES[LAYER + 2].padded;
        constexpr int SLICE = CHUNKS[LAYER];
        float slice[SLICE / 2], sums[OUTS / 2] = {};
        u32 hidden[SLICE / 4];

        int first = weights<LAYER>(0);
        pin_all<OUTS / 2>(sums);
        begin_matmuls();
        if constexpr (LAYERS[LAYER + 1].bias >= 0) start_from_bias<LAYER + 1, OUTS>(sums, 0);
        apply_layer<LAYER, SLICE, INS>(slice, before, first, 0);
        commit_matmuls();
        await_matmuls();
        leave<LAYER>();

        auto advance = [&](auto more, int column) __attribute__((always_inline)) {
            constexpr bool MORE = decltype(more)::value;
            activate<LAYER + 1, SLICE>(slice, hidden, column);
            int second = weights<LAYER + 1>(column);
            if constexpr (MORE) first = weights<LAYER>(column + SLICE);
            begin_matmuls();
            multiply<OUTS, SLICE, true>(sums, hidden, Weight<LAYER + 1>{second});
            if constexpr (MORE) apply_layer<LAYER, SLICE, INS>(slice, before, first, column + SLICE);
            commit_matmuls();
            await_matmuls();
            leave<LAYER + 1>();
            if constexpr (MORE) leave<LAYER>();
        };
        ROLLED for (int column = 0; column < HIDDEN - SLICE; column += SLICE) advance(Index<1>(), column);
        advance(Index<0>(), HIDDEN - SLICE);
        activate<LAYER + 2, OUTS>(sums, after, 0);
    }

    template <int EDGE> INLINE void from(u32* before) {
        constexpr int NEXT = EDGE + 1 + EDGES[EDGE + 1].sliced;
        u32 after[EDGES[NEXT].padded / 4];
        if constexpr (EDGES[EDGE + 1].sliced) two_layers<EDGE>(before, after);
        else one_layer<EDGE>(before, after);
        if constexpr (NEXT < DEPTH) from<NEXT>(after);
    }
};

KERNEL(hopper_forward)(const Arguments call) {
    constexpr int WARPGROUPS = THREADS / WARPGROUP_THREADS, INS = EDGES[0].padded;
    const i64 tiles = (call.rows + TILE - 1) / TILE, stride = i64(block_count()) * WARPGROUPS;
    const u32 rounds = (tiles - block_index() + stride - 1) / stride;
    const bool leads = DENSE_INPUT && thread_index() % WARPGROUP_THREADS == 0;

    Rows<0, WIDE_INPUT, STRIDED_INPUT> x{call.x, call.rows};
    if constexpr (!DENSE_INPUT) x.row_stride = call.row_stride;
    if constexpr (STRIDED_INPUT) x.column_stride = call.column_stride;
    const int warpgroup = uniform(thread_index() / WARPGROUP_THREADS);
    const i64 first_tile = block_index() + i64(block_count()) * warpgroup;
    Pass pass{{call.packed, rounds * Ring::COUNT}, {call.y, call.rows}, first_tile};
    if (leads) x.expect(pass.tile), x.expect(pass.tile + stride);

    if constexpr (STREAMS) {
        if (thread_index() == 0) pass.ring.start();
        copy_to_shared<RING>(0, call.packed);
    } else {
        gather_packed<THREADS>(shared(0), call.params, thread_index());
    }
    fence_shared();
    sync_block();
    if constexpr (SAVES_PACKED) {
        for (int line = block_index() * THREADS + thread_index(); line < RING; line += block_count() * THREADS) {
            call.packed[line] = *shared(line);
        }
    }

    u32 inputs[INS / 4], next[INS / 4];
    if constexpr (LOADS_EARLY) x.load<INS>(next, pass.tile, 0);
    // A warpgroup with no rows left still has to pass through the ring.
    ROLLED for (u32 round = 0; round < rounds && (STREAMS || pass.tile < tiles); ++round, pass.tile += stride) {
        if (leads) x.expect(pass.tile + 2 * stride);
        if constexpr (LOADS_EARLY) {
            UNROLLED for (int i = 0; i < INS / 4; ++i) inputs[i] = next[i];
            pin_all<INS / 4>(inputs);
            x.load<INS>(next, pass.tile + stride, 0);
        } else {
            x.load<INS>(inputs, pass.tile, 0);
            pin_all<INS / 4>(inputs);
        }
        pass.from<0>(inputs);
    }
}
