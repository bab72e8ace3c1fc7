/* Kernels know the narrow types only as bytes, so their conversions are formulas over bits. None looks up a
 * table, which would keep a conversion of weights from being done once. */
#include "onnx/ops/conversions.h"

#include <math.h>

int tn_bit_width(tn_dtype dtype)
{
    return 8 * (int)tenon_dtype_size(dtype) / tn_elements_per_byte(dtype);
}

int64_t tn_least_integer(tn_dtype dtype)
{
    bool is_signed = tn_is_signed_integer(dtype) || dtype == TENON_INT4 || dtype == TENON_INT2;
    return is_signed ? -((int64_t)1 << (tn_bit_width(dtype) - 1)) : 0;
}

int64_t tn_greatest_integer(tn_dtype dtype)
{
    return tn_least_integer(dtype) + ((int64_t)1 << tn_bit_width(dtype)) - 1;
}

/* With an integer constant as the second operand, which a double might not hold. */
static tn_value with(tn_builder *b, tn_function function, tn_value x, int64_t y)
{
    return tn_binary(b, function, x, tn_integer(b, x->dtype, y));
}

static tn_value replace_where(tn_builder *b, tn_value condition, double replacement, tn_value x)
{
    return tn_select(b, condition, tn_real(b, x->dtype, replacement), x);
}

/* ---- Bits ---- */

static tn_dtype unsigned_like(tn_dtype dtype)
{
    size_t size = tenon_dtype_size(dtype);
    return size == 1 ? TN_U8 : size == 2 ? TN_U16 : size == 4 ? TN_U32 : TN_U64;
}

static tn_value across_kinds(tn_builder *b, tn_value x, tn_dtype dtype)
{
    tn_node sketch = tn_sketch(TN_ELEMENTWISE, dtype, x->rank, x->dims, &x, 1);
    sketch.attributes.function = TN_REINTERPRET;
    return tn_add_node(b, &sketch);
}

static tn_value bits_of(tn_builder *b, tn_value x)
{
    tn_dtype dtype = unsigned_like(x->dtype);
    return tn_is_float(x->dtype) ? across_kinds(b, x, dtype) : tn_cast(b, tn_codes_of(x), dtype);
}

tn_value tn_reinterpret(tn_builder *b, tn_value x, tn_dtype dtype)
{
    if (x->dtype == dtype)
        return x;
    tn_value bits = bits_of(b, x);
    return tn_is_float(dtype) ? across_kinds(b, bits, dtype)
                              : tn_coded(b, dtype, tn_cast(b, bits, tn_code_dtype(dtype)));
}

/* ---- Floats with a sign, an exponent and a fraction. A *magnitude* is a code without its sign. ---- */

typedef struct float_format {
    int fraction_bits, bias;
    int sign;     /* its bit */
    int greatest; /* the magnitude of the greatest finite value */
    int infinity; /* its magnitude, or 0 if there is none */
    int nan;      /* the code that conversions give, or 0. If it is `sign`, there is no -0 */
} float_format;

static float_format format_of(tn_dtype dtype)
{
    switch (dtype) {
    case TENON_FLOAT8_E4M3FN: return (float_format){3, 7, 0x80, 0x7e, 0, 0x7f};
    case TENON_FLOAT8_E4M3FNUZ: return (float_format){3, 8, 0x80, 0x7f, 0, 0x80};
    case TENON_FLOAT8_E5M2: return (float_format){2, 15, 0x80, 0x7b, 0x7c, 0x7e};
    case TENON_FLOAT8_E5M2FNUZ: return (float_format){2, 16, 0x80, 0x7f, 0, 0x80};
    default: return (float_format){1, 1, 0x8, 0x7};
    }
}

/* The gap between subnormal values. */
static double least_step(float_format f)
{
    return ldexp(1, 1 - f.bias - f.fraction_bits);
}

static tn_value decode_float(tn_builder *b, tn_value codes, float_format f)
{
    codes = tn_cast(b, codes, TN_U32);
    tn_value magnitude = with(b, TN_AND, codes, f.sign - 1);
    tn_value rebiased = with(b, TN_ADD, magnitude, (127 - f.bias) << f.fraction_bits);
    tn_value normal = across_kinds(b, with(b, TN_SHIFT_LEFT, rebiased, 23 - f.fraction_bits), TN_F32);
    tn_value subnormal = tn_binary_scalar(b, TN_MUL, tn_cast(b, magnitude, TN_F32), least_step(f));
    tn_value y = tn_select(b, with(b, TN_LESS, magnitude, 1 << f.fraction_bits), subnormal, normal);
    if (f.nan == f.sign)
        y = replace_where(b, with(b, TN_EQUAL, codes, f.nan), NAN, y);
    else if (f.nan)
        y = tn_keep_where(b, with(b, TN_LESS_EQUAL, magnitude, f.greatest), y, NAN);
    if (f.infinity)
        y = replace_where(b, with(b, TN_EQUAL, magnitude, f.infinity), INFINITY, y);
    tn_value is_positive = with(b, TN_EQUAL, with(b, TN_AND, codes, f.sign), 0);
    return tn_binary(b, TN_MUL, y, tn_keep_where(b, is_positive, tn_real(b, TN_F32, 1), -1));
}

/* The nearest magnitude to `size`, a float32 or float64 that is not negative, as if exponents had no end. */
static tn_value nearest_magnitude(tn_builder *b, tn_value size, float_format f)
{
    int dropped = (size->dtype == TN_F64 ? 52 : 23) - f.fraction_bits;
    int wide_bias = size->dtype == TN_F64 ? 1023 : 127;

    /* Just under a half is added, and one more to an odd fraction, so that a tie carries only into that. */
    tn_value bits = bits_of(b, size), is_odd = with(b, TN_AND, with(b, TN_SHIFT_RIGHT, bits, dropped), 1);
    bits = tn_binary(b, TN_ADD, with(b, TN_ADD, bits, ((int64_t)1 << (dropped - 1)) - 1), is_odd);
    tn_value normal = with(b, TN_SHIFT_RIGHT, bits, dropped);
    normal = with(b, TN_SUB, tn_cast(b, normal, TN_U32), (wide_bias - f.bias) << f.fraction_bits);

    tn_value steps = tn_unary(b, TN_ROUND, tn_binary_scalar(b, TN_MUL, size, 1 / least_step(f)));
    tn_value is_subnormal = tn_binary_scalar(b, TN_LESS, size, ldexp(1, 1 - f.bias));
    return tn_select(b, is_subnormal, tn_cast(b, steps, TN_U32), normal);
}

static tn_value encode_float(tn_builder *b, tn_value x, float_format f, bool saturates)
{
    /* An integer that float32 rounds is far out of range either way. */
    x = x->dtype == TN_F64 ? x : tn_cast(b, x, TN_F32);
    tn_value magnitude = nearest_magnitude(b, tn_unary(b, TN_ABS, x), f);
    int overflow = saturates || !f.nan ? f.greatest : f.infinity ? f.infinity : f.nan;
    magnitude = with(b, TN_MIN, magnitude, overflow);

    tn_value sign = tn_cast(b, with(b, TN_SHIFT_RIGHT, bits_of(b, x), tn_bit_width(x->dtype) - 1), TN_U32);
    sign = f.nan == f.sign ? tn_binary(b, TN_MIN, sign, magnitude) : sign;
    magnitude = replace_where(b, tn_unary(b, TN_IS_NAN, x), f.nan, magnitude);
    return tn_cast(b, tn_binary(b, TN_OR, magnitude, with(b, TN_MUL, sign, f.sign)), TN_U8);
}

/* ---- float8e8m0, whose code c stands for 2^(c - 127) ---- */

#define POWER_NAN 255

static tn_value decode_power(tn_builder *b, tn_value codes)
{
    /* The least power is a subnormal float32. */
    tn_value bits = with(b, TN_MAX, with(b, TN_SHIFT_LEFT, tn_cast(b, codes, TN_U32), 23), 1 << 22);
    tn_value y = across_kinds(b, bits, TN_F32);
    return replace_where(b, with(b, TN_EQUAL, codes, POWER_NAN), NAN, y);
}

/* |x| as a float64. The low bits of a 64-bit integer are gathered into one that float64 keeps, so that it
 * stays on its side of every power of two and of every tie. */
static tn_value wide_size(tn_builder *b, tn_value x)
{
    if (x->dtype != TN_I64 && x->dtype != TN_U64)
        return tn_unary(b, TN_ABS, tn_cast(b, x, TN_F64));
    const int64_t low = (1 << 11) - 1;
    tn_value size = tn_cast(b, tn_unary(b, TN_ABS, x), TN_U64);
    tn_value marked = tn_binary(b, TN_OR, size, with(b, TN_ADD, with(b, TN_AND, size, low), low));
    marked = with(b, TN_AND, marked, ~low);
    return tn_cast(b, tn_select(b, with(b, TN_LESS, size, (int64_t)1 << 53), size, marked), TN_F64);
}

static tn_value encode_power(tn_builder *b, tn_value x, tn_rounding rounding)
{
    const int64_t unit = (int64_t)1 << 52;
    const int64_t carries[] = {[TN_ROUND_UP] = unit - 1, [TN_ROUND_TO_NEAREST] = unit / 2};
    tn_value size = wide_size(b, x), bounded = tn_clamp(b, size, 0x1p-127, 0x1p127);
    tn_value bits = with(b, TN_ADD, bits_of(b, bounded), carries[rounding.to_power]);
    tn_value codes = tn_cast(b, with(b, TN_SUB, with(b, TN_SHIFT_RIGHT, bits, 52), 1023 - 127), TN_U8);
    tn_value has_code = tn_binary(b, TN_EQUAL, bounded, rounding.saturates ? bounded : size);
    return tn_keep_where(b, has_code, codes, POWER_NAN);
}

/* ---- Integers of 4 and 2 bits ---- */

static tn_value low_bits(tn_builder *b, tn_value bytes, tn_dtype dtype)
{
    return with(b, TN_AND, bytes, (1 << tn_bit_width(dtype)) - 1);
}

static tn_value decode_integer(tn_builder *b, tn_value codes, tn_dtype dtype)
{
    int64_t sign = -tn_least_integer(dtype);
    codes = low_bits(b, codes, dtype);
    return sign ? with(b, TN_SUB, tn_cast(b, with(b, TN_XOR, codes, sign), TN_I8), sign) : codes;
}

/* It wraps, as the wider integers do. */
static tn_value encode_integer(tn_builder *b, tn_value x, tn_dtype dtype)
{
    return low_bits(b, tn_cast(b, x, TN_U8), dtype);
}

/* ---- Any type ---- */

tn_value tn_decode(tn_builder *b, tn_value x)
{
    tn_value codes = tn_codes_of(x);
    if (x->dtype == TENON_FLOAT8_E8M0FNU)
        return decode_power(b, codes);
    if (tn_is_narrow_float(x->dtype))
        return decode_float(b, codes, format_of(x->dtype));
    return tn_is_narrow_integer(x->dtype) ? decode_integer(b, codes, x->dtype) : x;
}

tn_value tn_convert(tn_builder *b, tn_value x, tn_dtype dtype, tn_rounding rounding)
{
    if (x->dtype == dtype)
        return x;
    x = tn_decode(b, x);
    if (dtype == TENON_FLOAT8_E8M0FNU)
        return tn_coded(b, dtype, encode_power(b, x, rounding));
    if (tn_is_narrow_float(dtype))
        return tn_coded(b, dtype, encode_float(b, x, format_of(dtype), rounding.saturates));
    return tn_is_narrow_integer(dtype) ? tn_coded(b, dtype, encode_integer(b, x, dtype))
                                       : tn_cast(b, x, dtype);
}
