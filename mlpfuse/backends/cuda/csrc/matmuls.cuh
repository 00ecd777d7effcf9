// Matmuls of one warpgroup. Matrices in shared memory are made of cores: 8 x 8 values in 8 lines.

// Lines from one core to the next, across the result and along the sum. A line of a core runs along the sum,
// or with TRANSPOSED across the result, so that one copy of a matrix serves the forward and the backward.
template <int ACROSS_, int ALONG_, bool TRANSPOSED_> struct Cores {
    static constexpr int ACROSS = ACROSS_, ALONG = ALONG_;
    static constexpr bool TRANSPOSED = TRANSPOSED_;
    int line;
};

// One core of 0.5, read in every place. Half, because each step reads two cores along the sum.
using Halves = Cores<0, 0, false>;

template <int LAYER> using Weight = Cores<LAYERS[LAYER].out_stride, LAYERS[LAYER].in_stride, false>;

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

// Sets every row of sums to the layer's bias. As a matmul it takes no registers and no arithmetic slots.
template <int LAYER, int N> INLINE void start_from_bias(float* sums, int column) {
    constexpr int BIAS = LAYERS[LAYER].bias;
    multiply<N, 16, false>(sums, Halves{HALVES}, Cores<8, 0, false>{BIAS + column});
}

// N columns of a layer before its activation, from `column` on. Their weights start at line `weights`.
template <int LAYER, int N, int K, class A> INLINE void apply_layer(float* sums, A a, int weights, int column) {
    constexpr bool BIASED = LAYERS[LAYER].bias >= 0;
    if constexpr (BIASED) start_from_bias<LAYER, N>(sums, column);
    multiply<N, K, BIASED>(sums, a, Weight<LAYER>{weights});
}
