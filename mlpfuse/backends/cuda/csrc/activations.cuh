// Activations and their slopes, in the forms that kernels/activations.py uses for 16-bit results.

constexpr float LOG2E = 1.4426950408889634f, LN2 = 0.6931471805599453f;

// Both are written out, and the compiler drops the one that a kernel does not use.
struct Point {
    float value, slope;
};

INLINE float logistic(float z) { return quick_reciprocal(1 + quick_exp2(z * -LOG2E)); }

INLINE Point elu(float z, float alpha) {
    float exp = quick_exp2(z * LOG2E), below = z > -0x1p-11f ? z : exp - 1;
    return {alpha == 1 ? below : z > 0 ? z : alpha * below, z <= 0 ? alpha * exp : 1};
}

INLINE Point gelu(float z) {
    float size = fabsf(z), fit = -0.0494854035f + size * (0.00609491443f + size * -0.000336779663f);
    float tail = quick_exp2(-1 + size * (-1.1503673f + size * (-0.461999081f + size * fit)));
    float density = quick_exp2(z * z * (-0.5f * LOG2E) - 1.3257480647361595f);
    float slope_below = tail - size * density;
    return {fmaxf(z, 0) - size * tail, z > 0 ? 1 - slope_below : slope_below};
}

INLINE Point gelu_tanh(float z) {
    constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
    float gate = quick_reciprocal(1 + quick_exp2(z * (z * z * (-CUBIC * LOG2E) - LINEAR * LOG2E)));
    return {z * gate, gate + z * gate * (1 - gate) * (z * z * (3 * CUBIC) + LINEAR)};
}

INLINE Point softplus(float z, float beta, float threshold) {
    float scaled = z * beta, exp = quick_exp2(fabsf(scaled) * -LOG2E);
    float log = exp < 0x1p-6f ? exp - 0.5f * exp * exp : quick_log2(1 + exp) * LN2;
    float value = (fmaxf(scaled, 0) + log) * (1 / beta);
    float slope = (scaled < 0 ? exp : 1) * quick_reciprocal(1 + exp);
    return {scaled > threshold ? z : value, scaled > threshold ? 1 : slope};
}

INLINE Point mish(float z) {
    float capped = z > 20 ? 20 : z, exp = quick_exp2(capped * LOG2E);
    float top = exp * (exp + 2), inverse = quick_reciprocal(top + 2), gate = top * inverse;
    return {z * gate, gate + 4 * capped * (exp * inverse) * ((exp + 1) * inverse)};
}

template <int EDGE> INLINE Point unscaled(float z) {
    constexpr float PARAM = EDGES[EDGE].param, THRESHOLD = EDGES[EDGE].threshold;
#define IS(KIND) constexpr(same(EDGES[EDGE].kind, KIND))
    if IS("none") {
        return {z, 1};
    } else if IS("relu") {
        return {z <= 0 ? 0 : z, z <= 0 ? 0.f : 1.f};
    } else if IS("leaky_relu") {
        return {z > 0 ? z : z * PARAM, z > 0 ? 1 : PARAM};
    } else if IS("elu") {
        return elu(z, PARAM);
    } else if IS("tanh") {
        float value = quick_tanh(z);
        return {value, 1 - value * value};
    } else if IS("sigmoid") {
        float value = logistic(z);
        return {value, value * (z > 0 && value < 1 ? value * quick_exp2(z * -LOG2E) : 1 - value)};
    } else if IS("silu") {
        float gate = logistic(z);
        return {z * gate, gate + z * gate * (1 - gate)};
    } else if IS("gelu") {
        return gelu(z);
    } else if IS("gelu_tanh") {
        return gelu_tanh(z);
    } else if IS("softplus") {
        return softplus(z, PARAM, THRESHOLD);
    } else if IS("mish") {
        return mish(z);
    } else if IS("exp") {
        float value = quick_exp2(z * LOG2E);
        return {value, value};
    } else {
        static_assert(same(EDGES[EDGE].kind, "sin"), "unknown activation");
        float angle = z * PARAM;
        return {fabsf(angle) < 0x1p-6f ? angle : quick_sin(angle), quick_cos(angle) * PARAM};
    }
#undef IS
}

template <int EDGE> INLINE Point activation(float z) {
    constexpr float GAIN = EDGES[EDGE].gain, SHIFT = EDGES[EDGE].shift;
    Point point = unscaled<EDGE>(z);
    if constexpr (GAIN != 1) point = {point.value * GAIN, point.slope * GAIN};
    if constexpr (SHIFT != 0) point.value += SHIFT;
    return point;
}

template <int EDGE> INLINE u32 value_pair(const float* z) {
    if constexpr (EDGES[EDGE].plain_relu) return relu_pair_of(z[0], z[1]);
    else return pair_of(activation<EDGE>(z[0]).value, activation<EDGE>(z[1]).value);
}

// What `pull_back` needs to know of z. For ReLU that is the value.
template <int EDGE> INLINE u32 slope_pair(const float* z) {
    if constexpr (EDGES[EDGE].plain_relu) return relu_pair_of(z[0], z[1]);
    constexpr bool TANH = same(EDGES[EDGE].kind, "tanh");
    if constexpr (TANH || same(EDGES[EDGE].kind, "sigmoid")) {
        // As in PyTorch, these come from the rounded output, and are zero once that saturates.
        constexpr float GAIN = EDGES[EDGE].gain;
        u32 outputs = pair_of(unscaled<EDGE>(z[0]).value, unscaled<EDGE>(z[1]).value);
        float a = first_of(outputs), b = second_of(outputs);
        return pair_of(((TANH ? 1 : a) - a * a) * GAIN, ((TANH ? 1 : b) - b * b) * GAIN);
    }
    return pair_of(activation<EDGE>(z[0]).slope, activation<EDGE>(z[1]).slope);
}

// The gradient before the activation, from the one after it.
template <int EDGE> INLINE u32 pull_back(u32 grad, u32 slope) {
    if constexpr (EDGES[EDGE].linear) return grad;
    else if constexpr (EDGES[EDGE].plain_relu) return gated(grad, slope);
    else if constexpr (same(EDGES[EDGE].kind, "relu")) return gated(pair_product(grad, slope), slope);
    else return pair_product(grad, slope);
}
