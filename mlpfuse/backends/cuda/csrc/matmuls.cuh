// Matmuls of one warpgroup. Matrices in shared memory are made of cores: 8 x 8 values in 8 lines.

// Lines from one core to the next, across the result and along the sum. A line of a core runs along the sum,
// or with TRANSPOSED across the result, so that one copy of a matrix serves the forward and the backward.
template <int ACROSS_, int ALONG_, bool TRANSPOSED_> struct Cores {
    static constexpr int ACROSS = ACROSS_, ALONG = ALONG_;
    static constexpr bool TRANSPOSED = TRANSPOSED_;
    int line;
};

// A tile in shared memory takes 8 lines for each column. Matmuls sum over its columns, or over its rows.
using OverColumns = Cores<8, 64, false>;
using OverRows = Cores<64, 8, true>;

// For `load_cores` and `store_cores`: this warp's 16 rows of the 16 columns that start at a line.
INLINE int own_cores(int line) { return line + (own_row() & 48) + (lane() & 15) + (lane() >> 4) * 64; }

template <int COUNT, class Value> INLINE void pin_all(Value* values) {
    UNROLLED for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// sums (64 x N) is set to, or with ADD increased by, a (64 x K) times b (K x N).
template <int N, int K, bool ADD, class A, class B> INLINE void multiply(float* sums, A a, B b) {
    EACH(STEP, K / 16, 1)
        Matmul<N>::template of_shared<ADD || STEP != 0, STEP>(sums, a, b);
    END
}

template <int N, int K, bool ADD, class B> INLINE void multiply(float* sums, u32* a, B b) {
    EACH(STEP, K / 16, 1)
        Matmul<N>::template of_registers<ADD || STEP != 0, STEP>(sums, a + 4 * STEP, b);
    END
}
