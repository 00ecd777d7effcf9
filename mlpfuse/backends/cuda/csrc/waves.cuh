// Sines that keep their accuracy for large arguments, and the waves of an encoding.

// x / pi, less an even number that leaves it within [-1, 1]. The small terms come first, since a sum that is
// rounded already would lose them in the same way each time.
INLINE float half_turns(float x) {
    constexpr float HIGH = 0x1.45f306p-2f, LOW = 0x1.b9391p-27f, PI = 0x1.921fb6p1f, EXCESS = 0x1.de12ccp-26f;
    const float shift = copysignf(0x1.8p24f, x), whole = fmaf(x, HIGH, shift) - shift, angle = fmaf(whole, -PI, x);
    const float rest = fmaf(angle, HIGH, fmaf(angle, LOW, whole * EXCESS));
    return rest - 2 * rintf(0.5f * rest);
}

// A wave or one of its derivatives.
struct Wave {
    enum Kind { SINE, COSINE, IDENTITY, CONSTANT };
    float frequency, shift, size;
    Kind kind;

    // The t within [-1/2, 1/2] for which sin(pi t) is the sine or the cosine.
    INLINE float phase(float angle) const {
        const float turns = half_turns(angle), away = fabsf(turns);
        float of_cosine = 0.5f - away, of_sine = away > 0.5f ? copysignf(1, turns) - turns : turns;
        pin(of_cosine), pin(of_sine);  // Lanes differ in their kinds, so a branch would cost more than both sides.
        return kind == COSINE ? of_cosine : of_sine;
    }
    INLINE float value(float x, float sine) const {
        float wave = size * sine, other = kind == IDENTITY ? x : size;
        pin(wave), pin(other);
        return kind < IDENTITY ? wave : other;
    }
};

// The encodings of ir/ops/periodic.py, differentiated ORDER times.
template <int ORDER> INLINE float triangles(float x, u32 octave) {
    const float frequency = __uint_as_float((126 + octave) << 23), turns = x * frequency + 0.25f * octave;
    const float within = turns - floorf(turns);
    if (ORDER) return ORDER > 1 ? 0 : within < 0.5f ? -4 * frequency : 4 * frequency;
    return within < 0.5f ? 1 - 4 * within : 4 * within - 3;
}

// The integral of a quartic kernel from its centre to u.
template <int ORDER> INLINE float quartic_share(float u) {
    const float v = u * u, rest = fmaf(-u, u, 1);
    const float forms[] = {u * (15 + v * (3 * v - 10)), 15 * rest * rest, -60 * u * rest, 180 * v - 60, 360 * u};
    return v > 1 ? (ORDER ? 0 : copysignf(0.5f, u)) : forms[ORDER] / 16;
}

template <int ORDER, int BINS> INLINE float blobs(float x, u32 bin) {
    const float low = bin - x * BINS, high = (bin + 1) - x * BINS;
    float sum = 0;
    UNROLLED for (int shift = -BINS; shift <= BINS; shift += BINS) {
        sum += quartic_share<ORDER>(high + shift) - quartic_share<ORDER>(low + shift);
    }
    UNROLLED for (int order = 0; order < ORDER; ++order) sum *= -BINS;
    return sum;
}

// A spherical harmonic or a partial derivative of one: a Polynomial of ir/ops/harmonics.py.
template <int DEGREE> struct Harmonic {
    float coefficients[DEGREE];
    int power, imaginary;

    INLINE float value(float a, float b, float z) const {
        a = 2 * a - 1, b = 2 * b - 1, z = 2 * z - 1;
        float cosine = 0 * z + 1, sine = 0 * z, turn = imaginary ? sine : cosine, sum = coefficients[DEGREE - 1];
        UNROLLED for (int m = 1; m < DEGREE; ++m) {
            const float next = a * cosine - b * sine;
            sine = a * sine + b * cosine, cosine = next;
            if (m == power) turn = imaginary ? sine : cosine;
            sum = fmaf(sum, z, coefficients[DEGREE - 1 - m]);
        }
        return sum * turn;
    }
};
