// Sines that keep their accuracy for large arguments, and the waves of an encoding.

// x / pi, less an even number that leaves it within [-1, 1]. The constant has two parts, and products are exact.
INLINE float half_turns(float x) {
    const float whole = fmaf(x, 0x1.45f306p-2f, 0x1.8p24f) - 0x1.8p24f;
    const float rest = fmaf(x, 0x1.b9391p-27f, fmaf(x, 0x1.45f306p-2f, -whole));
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
        return kind == COSINE ? 0.5f - away : away > 0.5f ? copysignf(1, turns) - turns : turns;
    }
    INLINE float value(float x, float sine) const {
        return kind < IDENTITY ? size * sine : kind == IDENTITY ? x : size;
    }
};
