// Reading a grid's table and adding to it. A thread takes the levels of its own columns, for its two rows.

struct Level {
    float scale;
    u32 start, size, reciprocal;  // The last is 2^32 / size, rounded down.
    u32 hashed, factors[4];

    // Any word names an entry of this level. The quotient is at most one too low.
    INLINE u32 entry(u32 word) const {
        const u32 rest = word - u32((unsigned long long)word * reciprocal >> 32) * size;
        return start + least(rest, rest - size);
    }
};

// Of a cell's far side, at t within it, differentiated so often.
template <int DEGREE> INLINE float far_share(float t, int count) {
    if (count > DEGREE || DEGREE == 0) return 0 * t + (count == 0);
    if (DEGREE == 1) return count ? 0 * t + 1 : t;
    return count == 0 ? t * t * (3 - 2 * t) : count == 1 ? 6 * t * (1 - t) : count == 2 ? 6 - 12 * t : 0 * t - 12;
}

// The coordinates of a thread's rows. Each hexadecimal digit of PARTIAL counts the derivatives by one of them.
template <class Grid, int PARTIAL> struct Points {
    static constexpr int AXES = Grid::DIMENSIONS, CORNERS = Grid::DEGREE ? 1 << AXES : 1;
    static constexpr int ACCESS = least(Grid::FEATURES, RUN);
    float x[2][AXES];

    // Calls `visit` with the place in the table of this feature at each corner, and with that corner's weight.
    template <class Visit> INLINE void around(int row, u32 feature, Visit visit) const {
        const Level level = Grid::level(least(feature / Grid::FEATURES, u32(Grid::LEVELS - 1)));
        u32 terms[AXES];
        float shares[AXES][2];
        UNROLLED for (int axis = 0; axis < AXES; ++axis) {
            const int count = PARTIAL >> 4 * axis & 15;
            const float position = fmaf(x[row][axis], level.scale, 0.5f), low = floorf(position);
            float far = far_share<Grid::DEGREE>(position - low, count);
            UNROLLED for (int order = 0; order < count; ++order) far *= level.scale;
            shares[axis][0] = Grid::DEGREE == 0 ? far : count ? -far : 1 - far, shares[axis][1] = far;
            terms[axis] = u32(saturated(low)) * level.factors[axis];
        }
        UNROLLED for (int corner = 0; corner < CORNERS; ++corner) {
            u32 total = 0, mixed = 0;
            float weight = 1;
            UNROLLED for (int axis = 0; axis < AXES; ++axis) {
                const u32 side = corner >> axis & 1, term = terms[axis] + side * level.factors[axis];
                total += term, mixed ^= term, weight *= shares[axis][side];
            }
            visit(level.entry(level.hashed ? mixed : total) * Grid::FEATURES + feature % Grid::FEATURES, weight);
        }
    }

    template <int COLUMNS> INLINE Slice<32, COLUMNS> look_up(const float* table, int column) const {
        Slice<32, COLUMNS> slice;
        UNROLLED for (int place = 0; place < COLUMNS / 4; place += ACCESS) {
            UNROLLED for (int row = 0; row < 2; ++row) {
                float sums[ACCESS] = {};
                around(row, column + feature_of(place, own_pair()), [&](u32 at, float weight) {
                    const auto entry = *(const Words<ACCESS>*)(table + at);
                    UNROLLED for (int i = 0; i < ACCESS; ++i) sums[i] += weight * __uint_as_float(entry.words[i]);
                });
                UNROLLED for (int i = 0; i < ACCESS; ++i) slice.words[row][place + i] = __float_as_uint(sums[i]);
            }
        }
        return slice;
    }

    template <int COLUMNS>
    INLINE void spread(const Slice<32, COLUMNS>& slice, float* table, const bool* wanted, int column, int valid) const {
        UNROLLED for (int place = 0; place < COLUMNS / 4; place += ACCESS) {
            UNROLLED for (int row = 0; row < 2; ++row) {
                if (!(wanted[row] && exists(place, valid))) continue;
                around(row, column + feature_of(place, own_pair()), [&](u32 at, float weight) {
                    u32 words[ACCESS];
                    UNROLLED for (int i = 0; i < ACCESS; ++i) {
                        words[i] = __float_as_uint(weight * __uint_as_float(slice.words[row][place + i]));
                    }
                    add_floats<ACCESS>(table + at, words);
                });
            }
        }
    }
};
