// The matmuls of a chain's layers.

#include "matmuls.cuh"

// One core of 0.5, read in every place. Half, because each step reads two cores along the sum.
using Halves = Cores<0, 0, false>;

template <int LAYER> using Weight = Cores<LAYERS[LAYER].out_stride, LAYERS[LAYER].in_stride, false>;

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
