// fp32 as fp16 halves, after Ootomo and Yokota: a value is a high half plus a low one, and a matmul is three.
// TF32 has fp16's digits, and takes the high half alone.
//
// Values that are summed together are first scaled by a power of two, so that the largest fills fp16. Each is then
// off by its format's rounding or, if that is more, by 2^-26 of the rounding of the largest.

// The low half is stored times this, which keeps it out of fp16's subnormal range.
constexpr float LOW_SCALE = 2048;
// The largest value is scaled to 2^14 or up to twice that. One that is scaled to under this may lose digits.
constexpr float LEAST_SCALED = 0x1p-12f;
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
