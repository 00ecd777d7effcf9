// Moving rows between global memory and the registers of a warpgroup.
//
// The tensor cores give a thread 2 of every 8 columns. At both ends of a chain the features are reordered,
// in the weights, so that those columns stand for a run of up to 8 neighbours: one load or store.

constexpr int DEPTH = sizeof(EDGES) / sizeof(Edge) - 1;

template <int EDGE> INLINE int feature_at(int column) {
    constexpr int RUN = EDGES[EDGE].run;
    u32 within = u32(column) % (4 * RUN);
    return column - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

template <int EDGE> INLINE int column_of(int feature) {
    constexpr int RUN = EDGES[EDGE].run;
    u32 within = u32(feature) % (4 * RUN);
    return feature - within + within % RUN / 2 * 8 + within / RUN * 2 + within % 2;
}

// Clears padded columns in pair `index` of those from column `first` on. They can be infinite or NaN where no
// real one is, and the zero weights after them would spread that.
template <int EDGE> INLINE u32 without_padding(u32 pair, int first, int index) {
    constexpr int WIDTH = EDGES[EDGE].width;
    if constexpr (WIDTH == EDGES[EDGE].padded) return pair;
    int feature = feature_at<EDGE>(first + index / 2 * 8 + 2 * own_pair());
    return feature >= WIDTH ? 0 : WIDTH % 2 && feature == WIDTH - 1 ? pair & 0xffff : pair;
}

// COUNT values, of which the first `valid` exist. They are fp32 if WIDE, and otherwise two to a word.
// With VECTOR they are adjacent and aligned, and exist all or not at all.
template <int COUNT, bool WIDE, bool VECTOR>
INLINE auto load_words(const void* tensor, i64 start, i64 stride, int valid) {
    constexpr int WORDS = WIDE ? COUNT : COUNT / 2;
    Words<WORDS> raw = {};
    if constexpr (VECTOR) {
        if (valid > 0) raw = *(const Words<WORDS>*)((const char*)tensor + start * (WIDE ? 4 : 2));
    } else {
        UNROLLED for (int i = 0; i < COUNT; ++i) {
            if constexpr (WIDE) raw.words[i] = i < valid ? ((const u32*)tensor)[start + i * stride] : 0;
            else raw.words[i / 2] |= u32(i < valid ? ((const u16*)tensor)[start + i * stride] : 0) << i % 2 * 16;
        }
    }
    return raw;
}

// The same, as 16-bit pairs.
template <int COUNT, bool WIDE, bool VECTOR>
INLINE void load_run(u32* pairs, const void* tensor, i64 start, i64 stride, int valid) {
    auto raw = load_words<COUNT, WIDE, VECTOR>(tensor, start, stride, valid);
    UNROLLED for (int i = 0; i < COUNT / 2; ++i) {
        const u32* words = raw.words + (WIDE ? 2 * i : i);
        if constexpr (WIDE) pairs[i] = pair_of(__uint_as_float(words[0]), __uint_as_float(words[1]));
        else pairs[i] = words[0];
    }
}

// With ADD, 16-bit values are added to what is there.
template <int COUNT, bool WIDE, bool VECTOR, bool ADD = false>
INLINE void store_run(const float* values, void* tensor, i64 start, int valid) {
    static_assert(!(ADD && WIDE));
    constexpr int WORDS = WIDE ? COUNT : COUNT / 2;
    Words<WORDS> raw;
    UNROLLED for (int i = 0; i < WORDS; ++i) {
        if constexpr (WIDE) raw.words[i] = __float_as_uint(values[i]);
        else raw.words[i] = pair_of(values[2 * i], values[2 * i + 1]);
    }
    if constexpr (VECTOR) {
        void* to = (char*)tensor + start * (WIDE ? 4 : 2);
        if (valid <= 0) return;
        if constexpr (ADD) add_pairs<WORDS>(to, raw.words);
        else *(Words<WORDS>*)to = raw;
    } else {
        UNROLLED for (int i = 0; i < COUNT; ++i) {
            if (i >= valid) continue;
            if constexpr (WIDE) ((u32*)tensor)[start + i] = raw.words[i];
            else if constexpr (ADD) add_one((u16*)tensor + start + i, u16(raw.words[i / 2] >> i % 2 * 16));
            else ((u16*)tensor)[start + i] = u16(raw.words[i / 2] >> i % 2 * 16);
        }
    }
}

// The tensor at one end of the chain. `Strided` says that its columns may be anywhere.
template <int EDGE, bool WIDE, bool STRIDED = false> struct Rows {
    static constexpr int WIDTH = EDGES[EDGE].width, RUN = EDGES[EDGE].run;
    static constexpr bool VECTOR = !STRIDED && WIDTH % RUN == 0, RAGGED = WIDTH != EDGES[EDGE].padded;

    void* tensor;
    i64 count, row_stride = WIDTH, column_stride = 1;

    // Calls body(half, block, row, feature, valid) for each run that this thread holds of COLUMNS columns.
    template <int COLUMNS, class Body> static INLINE void each_run(i64 tile, int first, Body body) {
        UNROLLED for (int half = 0; half < 2; ++half) {
            UNROLLED for (int block = 0; block < COLUMNS; block += 4 * RUN) {
                int feature = first + block + own_pair() * RUN;
                body(half, block, tile * TILE + own_row() + 8 * half, feature, RAGGED ? WIDTH - feature : RUN);
            }
        }
    }

    // Where value i of a run is among a thread's sums.
    static INLINE int sum_at(int half, int block, int i) { return block / 2 + i / 2 * 4 + 2 * half + i % 2; }

#define RUN_BODY [&](int half, int block, i64 row, int feature, int valid) __attribute__((always_inline))

    // Rows past the end repeat the last one, which keeps them as finite as it is; or with ZERO they are zero.
    template <int COLUMNS, bool ZERO = false> INLINE void load(u32* pairs, i64 tile, int first) const {
        each_run<COLUMNS>(tile, first, RUN_BODY {
            u32 run[RUN / 2];
            i64 start = least(row, count - 1) * row_stride + feature * column_stride;
            load_run<RUN, WIDE, VECTOR>(run, tensor, start, column_stride, ZERO && row >= count ? 0 : valid);
            UNROLLED for (int i = 0; i < RUN / 2; ++i) pairs[block / 4 + 2 * i + half] = run[i];
        });
    }

    // A dense fp32 tensor, unrounded and laid out as sums are. Rows past the end are zero.
    template <int COLUMNS> INLINE void load_wide(float* sums, i64 tile, int first) const {
        each_run<COLUMNS>(tile, first, RUN_BODY {
            auto raw = load_words<RUN, true, VECTOR>(tensor, row * WIDTH + feature, 1, row < count ? valid : 0);
            UNROLLED for (int i = 0; i < RUN; ++i) sums[sum_at(half, block, i)] = __uint_as_float(raw.words[i]);
        });
    }

    // Columns before `owned` are left to another warpgroup.
    template <int COLUMNS, bool ADD = false>
    INLINE void store(const float* sums, i64 tile, int first, int owned = 0) const {
        each_run<COLUMNS>(tile, first, RUN_BODY {
            float run[RUN];
            UNROLLED for (int i = 0; i < RUN; ++i) run[i] = sums[sum_at(half, block, i)];
            bool writes = row < count && first + block >= owned;
            store_run<RUN, WIDE, VECTOR, ADD>(run, tensor, row * WIDTH + feature, writes ? valid : 0);
        });
    }

#undef RUN_BODY

    // Asks for a whole tile of a dense tensor, so that its loads wait for L2 and not for memory.
    INLINE void expect(i64 tile) const {
        constexpr int BYTES = TILE * WIDTH * (WIDE ? 4 : 2);
        if ((tile + 1) * TILE <= count) prefetch((const char*)tensor + tile * BYTES, BYTES);
    }
};
