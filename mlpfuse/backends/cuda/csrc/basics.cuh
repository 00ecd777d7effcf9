// What every kernel starts from: its plan, the hardware, and loops that run at compile time.

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

template <int COUNT> struct alignas(COUNT < 4 ? 4 * COUNT : 16) Words {
    u32 words[COUNT];
};
using Line = Words<4>;

#define TABLE __constant__ constexpr
#include "plan.h"
#include "hardware.cuh"

template <class Number> constexpr Number least(Number a, Number b) { return a < b ? a : b; }

constexpr bool same(const char* a, const char* b) { return *a == *b && (!*a || same(a + 1, b + 1)); }

template <int VALUE> struct Index {
    static constexpr int value = VALUE;
};

template <int STOP, int STRIDE, int AT = 0, class Body> INLINE void each(Body body) {
    if constexpr (AT < STOP) {
        body(Index<AT>());
        each<STOP, STRIDE, AT + STRIDE>(body);
    }
}

// A loop whose index is a constant, from 0 up to STOP. END closes it.
#define EACH(NAME, STOP, STRIDE) \
    each<STOP, STRIDE>([&](auto NAME##_index) __attribute__((always_inline)) { \
        constexpr int NAME = decltype(NAME##_index)::value;
#define END });

// For the whole block.
template <int LINES> INLINE void copy_to_shared(int to, const Line* from) {
    _Pragma("unroll 8") for (int line = thread_index(); line < LINES; line += THREADS) {
        *shared(to + line) = from[line];
    }
}

// Four warps make a warpgroup, which multiplies a tile of 64 rows.
constexpr int TILE = 64, WARPGROUP_THREADS = 128;

INLINE int lane() { return thread_index() & 31; }
// Of every 8 columns a thread holds pair `own_pair`, in two rows: `own_row` and the eighth after it.
INLINE int own_pair() { return thread_index() & 3; }
INLINE int own_row() { return (thread_index() >> 5 & 3) * 16 + (lane() >> 2); }
