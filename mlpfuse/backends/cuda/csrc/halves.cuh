// fp32 as fp16 halves, after Ootomo and Yokota: a value is a high half plus a low one, and a matmul is three.
// TF32 has fp16's digits, and takes the high half alone.
//
// Values that are summed together are first scaled by a power of two, so that the largest fills fp16. Each is then
// off by its format's rounding or, if that is more, by 2^-25 of the rounding of the largest.
//
// Tensor cores truncate as they add, and two halves lack a weight's last bit. Both errors are alike in all rows, so
// the gradient of a loss near its minimum would sum them up. With four PLANES there are five matmuls, after Ozaki:
// the coarse parts of both sides are whole multiples of a step, and their products add up exactly. All else is
// 2^-9 of that, and so is its truncation.

// The low half is stored times this, which keeps it out of fp16's subnormal range.
constexpr float LOW_SCALE = 1024;
// The largest value is scaled to 2^14 or up to twice that. One that is scaled to under this may lose digits.
constexpr float LEAST_SCALED = 0x1p-11f;
// Coarse parts then have 9 bits, and a slice's sum of their products has fp32's 24.
constexpr float COARSE_STEP = 64;
// Beyond this, sums could overflow before their columns are scaled back. Infinity has no halves at all.
constexpr float LARGEST_TOP = 0x1p100f;

struct Scale {
    float to_halves, from_halves;

    INLINE Scale(float top) {
        u32 exponent = __float_as_uint(fmaxf(top, 0x1p-112f)) & 0x7f800000;
        to_halves = __uint_as_float((268u << 23) - exponent);
        from_halves = top == 0 ? 0 : __uint_as_float(exponent - (14 << 23));
    }
};

// Orders values by their size, but with zero, which loses nothing, last.
INLINE u32 rank(float value) { return 2 * __float_as_uint(value) - 1; }
// To within its last bit. That of zero is NaN.
INLINE float size_at(u32 rank) { return __uint_as_float(rank / 2); }

// Of two scaled values.
INLINE u32 low_halves(float first, float second, u32 high) {
    return pair_of((first - first_of(high)) * LOW_SCALE, (second - first_of(high >> 16)) * LOW_SCALE);
}

INLINE u32 twice(u32 half) { return half * 0x10001; }

// What a pair of high halves has beyond its coarse parts, stored like a low half.
INLINE u32 middle_parts(u32 high) {
    // In fp16. Around 1536 it holds whole numbers only.
    constexpr u32 ONE = 0x3c00, PER_STEP = 0x2400, STEP = 0x5400, SHIFT = 0x6600, SCALE = 0x6400, MINUS = 0x8000;
    const u32 steps = pair_fma(pair_fma(high, twice(PER_STEP), twice(SHIFT)), twice(ONE), twice(MINUS | SHIFT));
    return pair_times(pair_fma(steps, twice(MINUS | STEP), high), twice(SCALE));
}

INLINE u32 coarse_parts(u32 high, u32 middle) {
    constexpr u32 MINUS_PER_SCALE = 0x9400;
    return pair_fma(middle, twice(MINUS_PER_SCALE), high);
}
