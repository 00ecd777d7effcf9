// A thread's part of some columns of a tile, and moving it between registers and global memory.
//
// The tensor cores give a thread 2 of every 8 columns, in two rows. Features are reordered, in the weights, so
// that those columns stand for runs of RUN neighbours: one load or store.

// The most columns that are worked on at once.
constexpr int SLICE = 64;

// Each member of an ensemble has a row of the grid, and its part of every buffer follows that of the one before.
INLINE i64 member() { return STACKED ? grid_row() : 0; }

// A tensor that is `summed` has a row for each warp's rows.
constexpr int WARP_ROWS = 16;
INLINE i64 rows_in(bool summed, i64 rows) { return summed ? (rows + WARP_ROWS - 1) / WARP_ROWS : rows; }

// Value i of a thread's sums is in row `row_of(i)`, and is its `place_of(i)`th there.
INLINE int row_of(int i) { return i / 2 % 2; }
INLINE int place_of(int i) { return i / 4 * 2 + i % 2; }

// The feature at a place of the thread that has `pair` of every 4.
template <int LENGTH = RUN> INLINE int feature_of(int place, int pair) {
    return place / LENGTH * 4 * LENGTH + pair * LENGTH + place % LENGTH;
}
INLINE int feature_at(int column) { return feature_of(column / 8 * 2 + column % 2, column % 8 / 2); }

// Whether this thread's feature is among the first `valid`. Mostly the compiler can tell.
template <int LENGTH = RUN> INLINE bool exists(int place, int valid) {
    return feature_of<LENGTH>(place, 3) < valid || feature_of<LENGTH>(place, own_pair()) < valid;
}

// Of fp32 values, 16-bit ones, or flags of 8 bits or 1.
template <int BITS, int COLUMNS> struct Slice {
    static constexpr int WORDS = (COLUMNS / 4 * BITS + 31) / 32;
    u32 words[2][WORDS];

    INLINE float operator[](int i) const {
        u32 word = words[row_of(i)][place_of(i) * BITS / 32] >> place_of(i) * BITS % 32;
        if constexpr (BITS == 32) return __uint_as_float(word);
        else if constexpr (BITS == 16) return first_of(word);
        else return word & ((1 << BITS) - 1) ? 1.f : 0.f;
    }

    // Values i and i + 1, for an even i, rounded to 16 bits.
    INLINE u32 pair(int i) const {
        if constexpr (BITS == 16) return words[row_of(i)][i / 4];
        else return pair_of((*this)[i], (*this)[i + 1]);
    }

    static INLINE Slice of(const float* values) {
        Slice slice = {};
        UNROLLED for (int i = 0; i < COLUMNS / 2; ++i) {
            u32& word = slice.words[row_of(i)][place_of(i) * BITS / 32];
            if constexpr (BITS == 32) word = __float_as_uint(values[i]);
            else if constexpr (BITS == 1) word |= values[i] != 0 ? 1 << place_of(i) : 0;
            else if (i % 2 == 0) word = pair_of(values[i], values[i + 1]);
        }
        return slice;
    }

    // Padded columns can be infinite or NaN where no real one is, and a zero weight would spread that.
    INLINE Slice cleared(int valid) const {
        Slice slice = *this;
        UNROLLED for (int i = 0; i < COLUMNS / 2; ++i) {
            u32 bits = (BITS == 32 ? ~0u : 0xffff) << place_of(i) * BITS % 32;
            if (!exists(place_of(i), valid)) slice.words[row_of(i)][place_of(i) * BITS / 32] &= ~bits;
        }
        return slice;
    }
};

// A vector's values for the columns of a slice.
template <int COLUMNS> struct Vector {
    float values[COLUMNS / 4];

    INLINE Vector(const Line* start) {
        UNROLLED for (int place = 0; place < COLUMNS / 4; place += 4) {
            Line line = start[feature_of(place, own_pair()) / 4];
            UNROLLED for (int i = 0; i < 4; ++i) values[place + i] = __uint_as_float(line.words[i]);
        }
    }
    INLINE float operator[](int i) const { return values[place_of(i)]; }
};

// Where a thread's rows lie among planes of `size` positions: the first row of each one's plane, and its place there.
struct Planes {
    i64 firsts[2], within[2], size;
};

// A dense matrix. One that only these kernels see may have longer runs than RUN, and so an order of its own.
template <int BITS, int PITCH, int LENGTH> struct Tensor {
    static constexpr int LONGEST = least(LENGTH, 128 / BITS), ACCESS = PITCH % LONGEST ? 1 : LONGEST;
    static constexpr int ROW_BYTES = PITCH * BITS / 8;
    char* base;

    INLINE char* address(i64 row, int feature) const { return base + row * ROW_BYTES + feature * (BITS / 8); }
    INLINE u16* flags(i64 row, int column) const { return (u16*)(base + row * ROW_BYTES + column / 8) + own_pair(); }

    // Columns from `valid` on hold anything. A load that may be left out would have to wait to be merged.
    template <int COLUMNS> INLINE Slice<BITS, COLUMNS> load(const i64* rows, int column, int valid) const {
        Slice<BITS, COLUMNS> slice = {};
        UNROLLED for (int row = 0; row < 2; ++row) {
            if constexpr (BITS == 1) {
                slice.words[row][0] = *flags(rows[row], column);
            } else {
                UNROLLED for (int place = 0; place < COLUMNS / 4; place += ACCESS) {
                    if (feature_of<LENGTH>(place, 0) >= PITCH) continue;
                    const int feature = column + feature_of<LENGTH>(place, own_pair());
                    const char* from = address(rows[row], exists<LENGTH>(place, valid) ? feature : 0);
                    u32* to = slice.words[row] + place * BITS / 32;
                    if constexpr (ACCESS * BITS >= 32) {
                        auto raw = *(const Words<ACCESS * BITS / 32>*)from;
                        UNROLLED for (int i = 0; i < ACCESS * BITS / 32; ++i) to[i] = raw.words[i];
                    } else {
                        *to |= u32(BITS == 16 ? *(const u16*)from : *(const unsigned char*)from) << place * BITS % 32;
                    }
                }
            }
        }
        return slice;
    }

    template <int COLUMNS>
    INLINE void store(const Slice<BITS, COLUMNS>& slice, const i64* rows, const bool* wanted, int column,
                      int valid) const {
        UNROLLED for (int row = 0; row < 2; ++row) {
            if constexpr (BITS == 1) {
                if (wanted[row]) *flags(rows[row], column) = slice.words[row][0];
            } else {
                UNROLLED for (int place = 0; place < COLUMNS / 4; place += ACCESS) {
                    if (!(wanted[row] && exists<LENGTH>(place, valid))) continue;
                    char* to = address(rows[row], column + feature_of<LENGTH>(place, own_pair()));
                    const u32* from = slice.words[row] + place * BITS / 32;
                    if constexpr (ACCESS * BITS >= 32) {
                        Words<ACCESS * BITS / 32> raw;
                        UNROLLED for (int i = 0; i < ACCESS * BITS / 32; ++i) raw.words[i] = from[i];
                        *(decltype(raw)*)to = raw;
                    } else {
                        *(u16*)to = *from >> place * BITS % 32;
                    }
                }
            }
        }
    }

    template <int COLUMNS>
    INLINE void add(const Slice<32, COLUMNS>& slice, const i64* rows, const bool* wanted, int column, int valid) const {
        UNROLLED for (int row = 0; row < 2; ++row) {
            UNROLLED for (int place = 0; place < COLUMNS / 4; place += ACCESS) {
                if (!(wanted[row] && exists<LENGTH>(place, valid))) continue;
                char* to = address(rows[row], column + feature_of<LENGTH>(place, own_pair()));
                add_floats<ACCESS>(to, slice.words[row] + place);
            }
        }
    }

    // With the channels first. The eight lanes of neighbouring rows then take neighbouring values.
    INLINE char* address(const Planes& planes, int row, int feature) const {
        return base + (planes.firsts[row] * PITCH + planes.within[row] + feature * planes.size) * (BITS / 8);
    }

    template <int COLUMNS> INLINE Slice<BITS, COLUMNS> load(const Planes& planes, int column, int valid) const {
        Slice<BITS, COLUMNS> slice = {};
        UNROLLED for (int row = 0; row < 2; ++row) {
            const char* first = address(planes, row, column + own_pair() * LENGTH);
            UNROLLED for (int place = 0; place < COLUMNS / 4; ++place) {
                if (feature_of<LENGTH>(place, 0) >= PITCH) continue;
                const char* from = first + feature_of<LENGTH>(place, 0) * (BITS / 8) * planes.size;
                if (!exists<LENGTH>(place, valid)) from = base;
                const u32 value = BITS == 32 ? *(const u32*)from : BITS == 16 ? *(const u16*)from : *(const unsigned char*)from;
                slice.words[row][place * BITS / 32] |= value << place * BITS % 32;
            }
        }
        return slice;
    }

    template <int COLUMNS>
    INLINE void store(const Slice<BITS, COLUMNS>& slice, const Planes& planes, const bool* wanted, int column,
                      int valid) const {
        UNROLLED for (int row = 0; row < 2; ++row) {
            if (!wanted[row]) continue;
            char* first = address(planes, row, column + own_pair() * LENGTH);
            UNROLLED for (int place = 0; place < COLUMNS / 4; ++place) {
                if (!exists<LENGTH>(place, valid)) continue;
                char* to = first + feature_of<LENGTH>(place, 0) * (BITS / 8) * planes.size;
                const u32 value = slice.words[row][place * BITS / 32] >> place * BITS % 32;
                if constexpr (BITS == 32) *(u32*)to = value;
                else *(u16*)to = value;
            }
        }
    }

    // From the first row of this block's member, where each has so many.
    INLINE Tensor of_member(i64 rows) const { return {base + member() * rows * ROW_BYTES}; }

    // Asks for a whole tile, so that its loads wait for L2 and not for memory.
    INLINE void expect(i64 tile, i64 count) const {
        const char* aligned = base - (STACKED && ROW_BYTES % 16 ? i64(base) % 16 : 0);
        if ((tile + 1) * TILE <= count) prefetch(aligned + tile * TILE * ROW_BYTES, TILE * ROW_BYTES);
    }

    // The same for some columns of a row.
    INLINE void expect(i64 row, int column, int valid) const {
        if constexpr (BITS > 1 && ROW_BYTES % 16 == 0) prefetch(address(row, column), valid * BITS / 8);
    }
};

// Over the lanes whose numbers differ only in the bits from FIRST to LAST.
template <int FIRST, int LAST> INLINE float sum_across(float value) {
    UNROLLED for (int bit = FIRST; bit <= LAST; bit *= 2) value += exchanged(value, bit);
    return value;
}

template <int LAST> INLINE float max_across(float value) {
    UNROLLED for (int bit = 1; bit <= LAST; bit *= 2) value = fmaxf(value, exchanged(value, bit));
    return value;
}
