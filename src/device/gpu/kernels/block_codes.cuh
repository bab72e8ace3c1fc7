/* Weights of BITS bits each, with a scale and perhaps a zero point for each block of BLOCK neighbours.
 *
 * The printed lines before this file (see quantized_matmul.c) give those, HAS_ZERO_POINTS, and the types
 * `element`, `scale_type` and `zero_type`. */

/* As `weight_addresses` in quantized_matmul.c. All three are dense. */
struct quantized_weights {
    const u8 *codes;
    const scale_type *scales;
    const zero_type *zero_points;
};

/* What the codes of one block share. They stay as they were loaded, so that nothing waits for them early. */
struct block_parameters {
    pack<scale_type, 1> scale;
    pack<zero_type, 1> given_zero;

    DEVICE void fetch(const quantized_weights &weights, i64 block)
    {
        scale = load_pack<1, WHOLE>(weights.scales + block);
        if constexpr (HAS_ZERO_POINTS)
            given_zero = load_pack<1, WHOLE>(weights.zero_points + block);
    }

    DEVICE f32 zero_point() const
    {
        return HAS_ZERO_POINTS ? given_zero[0] : 1 << (BITS - 1);
    }
};

/* Converting an integer takes eight times as long as a multiplication. But a code that is masked where it
 * lies is a subnormal float, which the largest powers of two bring to 1 / MAGNIFICATION of its value,
 * exactly. */
constexpr f32 MAGNIFICATION = 1 << 22;

/* (code - zero point) / MAGNIFICATION, for code `i` of some words. */
DEVICE f32 centred_code(const u32 *words, u32 i, f32 zero_point)
{
    u32 bit = i * BITS, shift = bit % 16, half = words[bit / 32] >> (bit & 16);
    f32 tiny = __uint_as_float(half & ((1u << BITS) - 1) << shift);
    return fmaf(tiny, __uint_as_float((254 - shift) << 23), zero_point * (-1 / MAGNIFICATION));
}
