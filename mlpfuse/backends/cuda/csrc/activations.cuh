// Each edge's activation and its gradient. forms.py writes the specialisations for a chain.

template <int EDGE> INLINE float value(float z);
template <int EDGE> INLINE float derivative(float z);

template <int EDGE> INLINE u32 value_pair(const float* z) {
    if constexpr (EDGES[EDGE].plain_relu) return relu_pair_of(z[0], z[1]);
    else return pair_of(value<EDGE>(z[0]), value<EDGE>(z[1]));
}

// What `vjp` needs to know of z. For ReLU that is the value.
template <int EDGE> INLINE u32 derivative_pair(const float* z) {
    if constexpr (EDGES[EDGE].plain_relu) return relu_pair_of(z[0], z[1]);
    else return pair_of(derivative<EDGE>(z[0]), derivative<EDGE>(z[1]));
}

// The gradient before the activation, from the one after it.
template <int EDGE> INLINE u32 vjp(u32 grad, u32 derivatives) {
    if constexpr (EDGES[EDGE].linear) return grad;
    else if constexpr (EDGES[EDGE].plain_relu) return gated(grad, derivatives);
    else if constexpr (EDGES[EDGE].gates) return gated(pair_times(grad, derivatives), derivatives);
    else return pair_times(grad, derivatives);
}

#include "forms.h"
