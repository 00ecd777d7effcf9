// Any graph, row by row. Each warpgroup carries a tile through the sweeps that graph/emit.py writes as `run`.
//
// A thread holds the same rows and columns of every value, so what it stores it may load again with no barrier.
// A warp that doubts an fp32 result runs its rows again with CAREFUL set, in plain arithmetic.

#include "basics.cuh"
#include "slices.cuh"
#include "halves.cuh"
#include "matmuls.cuh"
#include "ring.cuh"
#include "grids.cuh"

struct Arguments {
    const Line* packed;
    Line* scratch;
    i64 rows, careful_rows;  // The first so many are run again whatever their values, so that a check covers that.
    i64 member_lines;        // Of the packed parameters.
    i64 first_row;           // Of this launch, in the whole batch.
    char* tensors[TENSOR_COUNT];

    INLINE const Line* own_packed() const { return packed + member() * member_lines; }
};

// The rows of a table that a thread's two rows name.
struct Picks {
    i64 rows[2];
};

#define ELEMENTS(COUNT) UNROLLED for (int i = 0; i < (COUNT); ++i)

// N columns of a matmul, and what tells how far they can be trusted.
template <int N> struct Sums {
    float values[N / 2];
    float scales[2] = {};  // The largest that each row has had.
    float lost = 0;        // A value of these rows has lost digits.
};

template <int K> struct Operand {
    u32 high[K / 4], low[K / 4];
    float scales[2];
};

// Stores the sums of a warp's columns. At each exchange a lane hands half of its places on, while they can be halved.
template <int COUNT, int BIT = 4> INLINE void sum_rows(float* sums, float* to, int valid, int first = 0) {
    const bool upper = lane() & BIT;
    if constexpr (BIT == 32) {
        ELEMENTS(COUNT) {
            if (const int feature = feature_of(first + i, own_pair()); feature < valid) to[feature] = sums[i];
        }
    } else if constexpr (COUNT % 2) {
        ELEMENTS(COUNT) sums[i] += exchanged(sums[i], BIT);
        sum_rows<COUNT, 2 * BIT>(sums, to, upper ? 0 : valid, first);
    } else {
        constexpr int KEPT = COUNT / 2;
        ELEMENTS(KEPT) {
            const float low = sums[i], high = sums[KEPT + i];
            sums[i] = (upper ? high : low) + exchanged(upper ? low : high, BIT);
        }
        sum_rows<KEPT, 2 * BIT>(sums, to, valid, first + upper * KEPT);
    }
}

template <bool CAREFUL> struct Tile {
    const Arguments& call;
    Ring& ring;
    Line* scratch;
    i64 index, stride;
    bool checks;  // Some weights are so small that results need to be looked at.
    i64 rows[2];  // Those past the end stand for the last, and are not stored.
    bool real[2];
    float margins[2] = {};  // Below zero, a row's results are in doubt.
    int scattered = 0;      // How many slices the first run has added to tables, which the second must not.

    INLINE Tile(const Arguments& call, Ring& ring, Line* scratch, i64 index, i64 stride, bool checks)
        : call(call), ring(ring), scratch(scratch), index(index), stride(stride), checks(checks) {
        UNROLLED for (int row = 0; row < 2; ++row) {
            i64 own = index * TILE + own_row() + 8 * row;
            real[row] = own < call.rows, rows[row] = least(own, call.rows - 1);
        }
    }

    template <int AT> INLINE auto tensor() const {
        constexpr Form FORM = FORMS[AT];
        return Tensor<FORM.bits, FORM.pitch, FORM.run>{call.tensors[AT]}.of_member(rows_in(FORM.summed, call.rows));
    }
    template <int AT, int COLUMNS> INLINE auto load(int column, int valid) const {
        return tensor<AT>().template load<COLUMNS>(rows, column, valid);
    }
    template <int AT, class Values> INLINE void store(const Values& slice, int column, int valid) const {
        if constexpr (FORMS[AT].summed) store_sums<AT>(slice, column, valid);
        else tensor<AT>().store(slice, rows, real, column, valid);
    }
    template <int AT, int COLUMNS> INLINE void store_sums(const Slice<32, COLUMNS>& slice, int column, int valid) const {
        float sums[COLUMNS / 4];
        UNROLLED for (int place = 0; place < COLUMNS / 4; ++place) {
            sums[place] = 0;
            UNROLLED for (int row = 0; row < 2; ++row) sums[place] += real[row] ? __uint_as_float(slice.words[row][place]) : 0;
        }
        const i64 own = index * (TILE / WARP_ROWS) + own_row() / WARP_ROWS;
        sum_rows<COLUMNS / 4>(sums, (float*)tensor<AT>().address(own, column), own * WARP_ROWS < call.rows ? valid : 0);
    }

    INLINE bool doubts() const { return in_any_lane(margins[0] < 0 && real[0] || margins[1] < 0 && real[1]); }

    // The table's size stands among the tensors. graph_indices.cu has raised for any index that is clamped here.
    template <int INDEX, int SIZE> INLINE Picks picks() const {
        const i64 size = i64(call.tensors[SIZE]);
        Picks found;
        UNROLLED for (int row = 0; row < 2; ++row) {
            const i64 index = ((const i64*)call.tensors[INDEX])[rows[row]];
            found.rows[row] = least(u32(index < 0 ? index + size : index), u32(size - 1));
        }
        return found;
    }
    template <int AT, int COLUMNS> INLINE auto gather(const Picks& picks, int column, int valid) const {
        return tensor<AT>().template load<COLUMNS>(picks.rows, column, valid);
    }
    INLINE bool takes_turn_to_add() {
        if (CAREFUL ? scattered-- > 0 : SCALED && doubts()) return false;
        scattered += !CAREFUL;
        return true;
    }
    template <int AT, class Values> INLINE void scatter(const Values& slice, const Picks& picks, int column, int valid) {
        if (takes_turn_to_add()) tensor<AT>().add(slice, picks.rows, real, column, valid);
    }

    template <int, int SIZE> INLINE Planes planes() const {
        Planes found{{}, {}, i64(call.tensors[SIZE])};
        UNROLLED for (int row = 0; row < 2; ++row) {
            const i64 own = call.first_row + rows[row];
            found.within[row] = own % found.size, found.firsts[row] = own - found.within[row];
        }
        return found;
    }
    template <int AT, int COLUMNS> INLINE auto gather(const Planes& planes, int column, int valid) const {
        return tensor<AT>().template load<COLUMNS>(planes, column, valid);
    }
    template <int AT, class Values> INLINE void scatter(const Values& slice, const Planes& planes, int column, int valid) {
        tensor<AT>().store(slice, planes, real, column, valid);
    }

    template <int COORDINATES, int, class Grid, int PARTIAL> INLINE auto points() const {
        Points<Grid, PARTIAL> found;
        UNROLLED for (int row = 0; row < 2; ++row) {
            const float* own = (const float*)call.tensors[COORDINATES] + (call.first_row + rows[row]) * found.AXES;
            UNROLLED for (int axis = 0; axis < found.AXES; ++axis) found.x[row][axis] = own[axis];
        }
        return found;
    }
    template <int AT, int COLUMNS, class Grid, int PARTIAL>
    INLINE auto gather(const Points<Grid, PARTIAL>& points, int column, int) const {
        return points.template look_up<COLUMNS>((const float*)call.tensors[AT], column);
    }
    template <int AT, class Values, class Grid, int PARTIAL>
    INLINE void scatter(const Values& slice, const Points<Grid, PARTIAL>& points, int column, int valid) {
        float* copy = (float*)call.tensors[AT] + index % Grid::COPIES * Grid::SIZE;
        if (takes_turn_to_add()) points.spread(slice, copy, real, column, valid);
    }

    template <int AT> INLINE void expect(int later) const {
        if (!CAREFUL && thread_index() % WARPGROUP_THREADS == 0) tensor<AT>().expect(index + later * stride, call.rows);
    }

    template <int AT> INLINE void expect(int column, int valid) const {
        if (!CAREFUL && own_pair() < 2) tensor<AT>().expect(own_pair() ? rows[1] : rows[0], column, valid);
    }

    // Each warpgroup has scratch of its own, which it uses for tile after tile, so that it stays in L2.
    template <int BITS> INLINE Line& spilled(int first, int column, int word) const {
        return scratch[(first + column / SLICE * ((BITS + 3) / 4) + word / 4) * WARPGROUP_THREADS];
    }
    template <int BITS, int COLUMNS> INLINE void spill(const Slice<BITS, COLUMNS>& slice, int first, int column) const {
        constexpr int WORDS = Slice<BITS, COLUMNS>::WORDS;
        UNROLLED for (int word = 0; word < 2 * WORDS; word += 4) {
            Line line = {};
            UNROLLED for (int i = word; i < least(word + 4, 2 * WORDS); ++i) {
                line.words[i % 4] = slice.words[i % 2][i / 2];
            }
            spilled<BITS>(first, column, word) = line;
        }
    }
    template <int BITS, int COLUMNS> INLINE auto refill(int first, int column) const {
        Slice<BITS, COLUMNS> slice;
        UNROLLED for (int word = 0; word < 2 * slice.WORDS; word += 4) {
            Line line = spilled<BITS>(first, column, word);
            UNROLLED for (int i = word; i < least(word + 4, 2 * slice.WORDS); ++i) {
                slice.words[i % 2][i / 2] = line.words[i % 4];
            }
        }
        return slice;
    }

    template <int COLUMNS> INLINE Vector<COLUMNS> vector(int line, int column) const {
        return shared(line + column / 4);
    }
    template <int MEMBERS> INLINE u32 member_of(int row) const { return (call.first_row + rows[row]) % MEMBERS; }
    // The vectors of the members whose turns these rows are. All would not fit in shared memory.
    template <int MEMBERS, int WIDTH, int COLUMNS> INLINE auto cycle(int plain, int column, int valid) const {
        const i64 members[2] = {member_of<MEMBERS>(0), member_of<MEMBERS>(1)};
        return Tensor<32, WIDTH, RUN>{(char*)call.packed + 4 * plain}.template load<COLUMNS>(members, column, valid);
    }
    INLINE float entry(int line, u32 at) const { return __uint_as_float(shared(line + at / 4)->words[at % 4]); }

    template <int N, int BITS, int K> INLINE auto operand(Sums<N>& sums, const Slice<BITS, K>& slice) {
        if constexpr (CAREFUL) {
            return slice;
        } else {
            Operand<K> a;
            if constexpr (SCALED) split(sums, slice, a);
            else UNROLLED for (int i = 0; i < K / 2; i += 2) a.high[i / 2] = slice.pair(i);
            return a;
        }
    }

    // Each row of each slice has a scale of its own, which costs nothing since slices are added up one by one.
    template <int N, int K> INLINE void split(Sums<N>& sums, const Slice<32, K>& slice, Operand<K>& a) {
        float tops[2] = {}, factors[2];
        UNROLLED for (int i = 0; i < K / 2; ++i) tops[row_of(i)] = fmaxf(tops[row_of(i)], fabsf(slice[i]));
        UNROLLED for (int row = 0; row < 2; ++row) {
            const float top = max_across<2>(tops[row]);
            const Scale scale(top);
            margins[row] = fminf(margins[row], LARGEST_TOP - top);
            factors[row] = scale.to_halves, a.scales[row] = scale.from_halves;
            sums.scales[row] = fmaxf(sums.scales[row], scale.from_halves);
        }
        if (__builtin_expect(checks, false)) {
            u32 lowest[2] = {~0u, ~0u};
            UNROLLED for (int i = 0; i < K / 2; ++i) lowest[row_of(i)] = least(lowest[row_of(i)], rank(slice[i]));
            // Compared as floats, since ptxas 13.0 folds the rank of this product to that of zero.
            UNROLLED for (int row = 0; row < 2; ++row) {
                if (size_at(lowest[row]) < LEAST_SCALED * a.scales[row]) sums.lost = 1;
            }
        }
        UNROLLED for (int i = 0; i < K / 2; i += 2) {
            const float first = slice[i] * factors[row_of(i)], second = slice[i + 1] * factors[row_of(i)];
            a.high[i / 2] = pair_of(first, second);
            a.low[i / 2] = low_halves(first, second, a.high[i / 2]);
        }
    }

    // The weights' high and low planes start at `line`. In the ring, their middle and coarse ones are a piece of their own.
    template <bool STREAMED, bool ADD, int N, int K> INLINE void multiply_exactly(Sums<N>& sums, Operand<K>& a, int line) {
        using Weights = Cores<K, 8, false>;
        constexpr int PLANE = N / 8 * K;
        const Weights high{line}, low{line + PLANE}, middle{STREAMED ? ring.take() : line + 2 * PLANE};
        const Weights coarse{middle.line + PLANE};
        u32 part[K / 4];
        float step[N / 2];
        ELEMENTS(K / 4) part[i] = middle_parts(a.high[i]);
        pin_all<K / 4>(part);
        begin_matmuls();
        ::multiply<N, K, false>(step, a.high, low);
        ::multiply<N, K, true>(step, a.low, high);
        ::multiply<N, K, true>(step, a.high, middle);
        ::multiply<N, K, true>(step, part, coarse);
        commit_matmuls();
        await_matmuls();
        pin_all<N / 2>(step);
        pin_all<K / 4>(part);
        if constexpr (STREAMED) ring.leave();
        ELEMENTS(K / 4) part[i] = coarse_parts(a.high[i], part[i]);
        ELEMENTS(N / 2) {
            const float scale = a.scales[row_of(i)] / LOW_SCALE;
            sums.values[i] = ADD ? fmaf(step[i], scale, sums.values[i]) : step[i] * scale;
        }
        pin_all<K / 4>(part);
        pin_all<N / 2>(sums.values);
        begin_matmuls();
        ::multiply<N, K, false>(step, part, coarse);
        commit_matmuls();
        await_matmuls();
        pin_all<N / 2>(step);
        if constexpr (STREAMED) ring.leave();
        ELEMENTS(N / 2) sums.values[i] = fmaf(step[i], a.scales[row_of(i)], sums.values[i]);
    }

    // Sets the sums of a block of columns to, or with ADD increases them by, one slice of a term of the matmul.
    template <int TERM, bool ADD, int N, int K> INLINE void multiply(Sums<N>& sums, Operand<K>& a, int block, int k) {
        constexpr Term OWN = TERMS[TERM];
        using Weights = Cores<K, 8, false>;
        const int piece = (block * OWN.depth + (OWN.before + k) * N) / 8 * PLANES;
        const int line = OWN.line >= RING ? ring.take() : OWN.line + piece;
        pin_all<K / 4>(a.high);
        if constexpr (PLANES > 1) pin_all<K / 4>(a.low);
        if constexpr (PLANES == 4) {
            multiply_exactly<OWN.line >= RING, ADD>(sums, a, line);
        } else if constexpr (SCALED) {
            // Tensor cores truncate as they add, so the running sums are kept out of them.
            EACH(COLUMN, N, 128 / PLANES)
                constexpr int PART = least(128 / PLANES, N - COLUMN);
                const Weights high{line + COLUMN / 8 * K}, low{high.line + N / 8 * K};
                float large[PART / 2], small[PART / 2];
                begin_matmuls();
                if constexpr (PLANES == 2) {
                    ::multiply<PART, K, false>(small, a.high, low);
                    ::multiply<PART, K, true>(small, a.low, high);
                }
                ::multiply<PART, K, false>(large, a.high, high);
                commit_matmuls();
                await_matmuls();
                pin_all<PART / 2>(large);
                if constexpr (PLANES == 2) pin_all<PART / 2>(small);
                if constexpr (TERMS[TERM].line >= RING && COLUMN + PART == N) ring.leave();
                UNROLLED for (int i = 0; i < PART / 2; ++i) {
                    float& sum = sums.values[COLUMN / 2 + i];
                    const float both = PLANES == 2 ? fmaf(small[i], 1 / LOW_SCALE, large[i]) : large[i];
                    sum = ADD ? fmaf(both, a.scales[row_of(i)], sum) : both * a.scales[row_of(i)];
                }
            END
        } else {
            if constexpr (ADD) pin_all<N / 2>(sums.values);
            begin_matmuls();
            ::multiply<N, K, ADD>(sums.values, a.high, Weights{line});
            commit_matmuls();
            await_matmuls();
            pin_all<N / 2>(sums.values);
            if constexpr (OWN.line >= RING) ring.leave();
        }
    }

    template <int TERM, bool ADD, int N, int K> INLINE void multiply(Sums<N>& sums, Slice<32, K>& a, int block, int k) {
        constexpr Term OWN = TERMS[TERM];
        const float* weights = (const float*)call.own_packed() + OWN.plain;
        if constexpr (!ADD) ELEMENTS(N / 2) sums.values[i] = 0;
        // The sums move down by two columns at each turn, which keeps them in registers and the loop short.
        ROLLED for (int first = 0; first < N; first += 8) {
            float found[4] = {};
            ROLLED for (int column = 0; column < 8; ++column) {
                const int out = least(block + feature_at(first + column), OWN.outs - 1), own = k + own_pair() * RUN;
                const float* row = weights + uniform(out * OWN.out_stride) + own * OWN.in_stride;
                float partial[2] = {};
                ELEMENTS(K / 2) {
                    const int in = feature_of(place_of(i), 0);
                    const bool exists = OWN.ins % SLICE == 0 || own + in < OWN.ins;
                    partial[row_of(i)] = fmaf(a[i], exists ? row[in * OWN.in_stride] : 0, partial[row_of(i)]);
                }
                partial[0] = sum_across<1, 2>(partial[0]), partial[1] = sum_across<1, 2>(partial[1]);
                ELEMENTS(4) found[i] = column == 2 * own_pair() + i % 2 ? partial[row_of(i)] : found[i];
            }
            ELEMENTS(4) found[i] += sums.values[i];
            ELEMENTS(N / 2) sums.values[i] = i + 4 < N / 2 ? sums.values[i + 4] : found[i % 4];
        }
    }

    // Scales a slice of the sums back, and adds the bias at that line if there is one. They start at `block`.
    template <int TERM, int BIAS, int AT, int COLUMNS, int N> INLINE const float* finish(Sums<N>& sums, int block) {
        constexpr Term OWN = TERMS[TERM];
        float* z = sums.values + AT / 2;
        const auto scales = vector<COLUMNS>(OWN.scales, block + AT);
        const auto bias = vector<COLUMNS>(BIAS < 0 ? OWN.scales : BIAS, block + AT);
        ELEMENTS(COLUMNS / 2) {
            const float scale = SCALED && !CAREFUL ? scales[i] : 1;
            z[i] = BIAS < 0 ? z[i] * scale : fmaf(z[i], scale, bias[i]);
        }
        if (SCALED && !CAREFUL && __builtin_expect(checks, false)) {
            const bool lost = max_across<2>(sums.lost) != 0;
            const Vector<COLUMNS> floors(call.own_packed() + OWN.floors + (lost * OWN.columns + block + AT) / 4);
            UNROLLED for (int i = 0; i < COLUMNS / 2; ++i) {
                margins[row_of(i)] = fminf(margins[row_of(i)], fmaf(-floors[i], sums.scales[row_of(i)], fabsf(z[i])));
            }
        }
        return z;
    }
};

// What follows from this is worked out for each tile, and not kept in registers from one to the next.
INLINE u32 unhoisted(u32 value) {
    pin(value);
    return value;
}

#include "waves.cuh"
#include "forms.h"

// A function of its own, so that it takes none of the usual way's registers.
template <bool CAREFUL> OUT_OF_LINE void run_again(const Arguments& call, Line* scratch, i64 index, int scattered) {
    Ring unused{};
    Tile<CAREFUL> tile(call, unused, scratch, index, 0, false);
    tile.scattered = scattered;
    run(tile);
}

KERNEL(hopper_graph_rows)(const __grid_constant__ Arguments call) {
    constexpr int WARPGROUPS = THREADS / WARPGROUP_THREADS;
    const i64 tiles = (call.rows + TILE - 1) / TILE, stride = i64(block_count()) * WARPGROUPS;
    const u32 rounds = (tiles - block_index() + stride - 1) / stride;
    const int slot = block_index() + block_count() * uniform(thread_index() / WARPGROUP_THREADS);
    Line* scratch = call.scratch + (member() * stride + slot) * SCRATCH_LINES * WARPGROUP_THREADS;
    scratch += thread_index() % WARPGROUP_THREADS;

    Ring ring{call.own_packed(), rounds * Ring::COUNT};
    if (STREAMS && thread_index() == 0) ring.start();
    copy_to_shared<RING>(0, call.own_packed() + FIRST_LINE);
    float floor = 0;
    _Pragma("unroll 8") for (int line = lane(); line < FLOOR_LINES; line += 32) {
        const Line own = call.own_packed()[FIRST_FLOOR + line];
        UNROLLED for (int i = 0; i < 4; ++i) floor = fmaxf(floor, __uint_as_float(own.words[i]));
    }
    const bool checks = SCALED && in_any_lane(floor > 0), infinite = SCALED && in_any_lane(floor > LARGEST_TOP);
    fence_shared();
    sync_block();

    // A warpgroup with no rows left still has to pass through the ring.
    i64 index = slot;
    ROLLED for (u32 round = 0; round < rounds && (STREAMS || index < tiles); ++round, index += stride) {
        Tile<false> tile(call, ring, scratch, index, stride, checks);
        if (infinite || tile.rows[0] < call.careful_rows) tile.margins[0] = -1;
        run(tile);
        if constexpr (SCALED) {
            if (tile.doubts()) run_again<SCALED>(call, scratch, index, tile.scattered);
        }
    }
}
