#include "base/dtype.h"

#include <math.h>

#include "base/memory.h"

/* Indexed by ONNX's number. Types of size 0 are here only so that a refusal can name them. */
static const struct {
    const char *name;
    size_t size;
    int digits; /* binary digits of a magnitude that are held exactly */
} dtypes[] = {
    {"undefined", 0, 0},
    {"float32", 4, 24},
    {"uint8", 1, 8},
    {"int8", 1, 7},
    {"uint16", 2, 16},
    {"int16", 2, 15},
    {"int32", 4, 31},
    {"int64", 8, 63},
    {"string", sizeof(uint64_t), 0},
    {"bool", 1, 1},
    {"float16", 2, 11},
    {"float64", 8, 53},
    {"uint32", 4, 32},
    {"uint64", 8, 64},
    {"complex64", 0, 0},
    {"complex128", 0, 0},
    {"bfloat16", 2, 8},
    {"float8_e4m3fn", 1, 0},
    {"float8_e4m3fnuz", 1, 0},
    {"float8_e5m2", 1, 0},
    {"float8_e5m2fnuz", 1, 0},
    {"uint4", 1, 0},
    {"int4", 1, 0},
    {"float4_e2m1fn", 1, 0},
    {"float8_e8m0fnu", 1, 0},
    {"uint2", 1, 0},
    {"int2", 1, 0},
};

_Static_assert(sizeof(const char *) == sizeof(uint64_t), "a string's code is its address");

const char *tenon_dtype_name(tenon_dtype dtype)
{
    if (dtype == TENON_SEQUENCE || dtype == TENON_MAP)
        return dtype == TENON_MAP ? "map" : "sequence";
    return (unsigned)dtype < (unsigned)TN_COUNT_OF(dtypes) ? dtypes[dtype].name : "unknown";
}

size_t tenon_dtype_size(tenon_dtype dtype)
{
    return (unsigned)dtype < (unsigned)TN_COUNT_OF(dtypes) ? dtypes[dtype].size : 0;
}

bool tn_cast_is_exact(tn_dtype from, tn_dtype to)
{
    if (from == to)
        return true;
    if (tn_is_float(from))
        return tn_is_float(to) && dtypes[to].size > dtypes[from].size;
    if (tn_is_signed_integer(from) && !tn_is_signed_integer(to) && !tn_is_float(to))
        return false;
    return dtypes[to].digits >= dtypes[from].digits;
}

float tn_f16_to_float(uint16_t bits)
{
    int exponent = (bits >> 10) & 31, fraction = bits & 1023;
    float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                      : exponent == 0 ? ldexpf((float)fraction, -24)
                                      : ldexpf((float)(fraction + 1024), exponent - 25);
    return bits >> 15 ? -magnitude : magnitude;
}

/* Rounds once, straight from double, to a 16-bit float with `fraction_bits` after the point. */
static uint16_t round_to_half(double value, int fraction_bits)
{
    int bias = (1 << (14 - fraction_bits)) - 1;
    int sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << fraction_bits;
    if (isnan(value))
        return (uint16_t)(sign | infinity | 1 << (fraction_bits - 1));
    double magnitude = fabs(value);
    if (magnitude >= ldexp(1, bias + 1))
        return (uint16_t)(sign | infinity);
    int exponent = magnitude < ldexp(1, 1 - bias) ? 1 - bias : ilogb(magnitude);
    int significand = (int)nearbyint(ldexp(magnitude, fraction_bits - exponent));
    /* The significand's leading one, and any carry from rounding, spill into the exponent field. */
    return (uint16_t)(sign | (((exponent + bias - 1) << fraction_bits) + significand));
}

uint16_t tn_f16_from_double(double value)
{
    return round_to_half(value, 10);
}

uint16_t tn_bf16_from_double(double value)
{
    return round_to_half(value, 7);
}

typedef union element {
    int8_t i8;
    int16_t i16;
    int32_t i32;
    int64_t i64;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    float f32;
    double f64;
} element;

static tn_scalar widen(tn_dtype dtype, element e)
{
    switch (dtype) {
    case TN_F16: return (tn_scalar){.real = tn_f16_to_float(e.u16)};
    case TN_BF16: return (tn_scalar){.real = tn_bf16_to_float(e.u16)};
    case TN_F32: return (tn_scalar){.real = e.f32};
    case TN_F64: return (tn_scalar){.real = e.f64};
    case TN_BOOL: return (tn_scalar){.integer = e.u8 != 0};
    case TN_I8: return (tn_scalar){.integer = e.i8};
    case TN_I16: return (tn_scalar){.integer = e.i16};
    case TN_I32: return (tn_scalar){.integer = e.i32};
    case TN_U8: return (tn_scalar){.integer = e.u8};
    case TN_U16: return (tn_scalar){.integer = e.u16};
    case TN_U32: return (tn_scalar){.integer = e.u32};
    default: return (tn_scalar){.integer = e.i64};
    }
}

static element narrow(tn_dtype dtype, tn_scalar value)
{
    switch (dtype) {
    case TN_F16: return (element){.u16 = tn_f16_from_double(value.real)};
    case TN_BF16: return (element){.u16 = tn_bf16_from_double(value.real)};
    case TN_F32: return (element){.f32 = (float)value.real};
    case TN_F64: return (element){.f64 = value.real};
    case TN_BOOL: return (element){.u8 = value.integer != 0};
    case TN_I8:
    case TN_U8: return (element){.u8 = (uint8_t)value.integer};
    case TN_I16:
    case TN_U16: return (element){.u16 = (uint16_t)value.integer};
    case TN_I32:
    case TN_U32: return (element){.u32 = (uint32_t)value.integer};
    default: return (element){.i64 = value.integer};
    }
}

tn_scalar tn_scalar_load(tn_dtype dtype, const void *elements, int64_t index)
{
    element e = {.i64 = 0};
    memcpy(&e, (const char *)elements + index * (int64_t)dtypes[dtype].size, dtypes[dtype].size);
    return widen(dtype, e);
}

void tn_scalar_store(tn_dtype dtype, void *elements, int64_t index, tn_scalar value)
{
    element e = narrow(dtype, value);
    memcpy((char *)elements + index * (int64_t)dtypes[dtype].size, &e, dtypes[dtype].size);
}

static int64_t truncate_real(double real, tn_dtype to)
{
    if (to == TN_BOOL)
        return real != 0;
    if (isnan(real))
        return 0;
    if (to == TN_U64 && real >= 0x1p63)
        return real >= 0x1p64 ? -1 : (int64_t)(uint64_t)real;
    return real >= 0x1p63 ? INT64_MAX : real <= -0x1p63 ? INT64_MIN : (int64_t)real;
}

tn_scalar tn_scalar_cast(tn_scalar value, tn_dtype from, tn_dtype to)
{
    if (tn_is_float(from) && !tn_is_float(to))
        value.integer = truncate_real(value.real, to);
    else if (!tn_is_float(from) && to == TN_F32) /* by way of double, 64-bit values would round twice */
        value.real = from == TN_U64 ? (float)(uint64_t)value.integer : (float)value.integer;
    else if (!tn_is_float(from) && tn_is_float(to))
        value.real = from == TN_U64 ? (double)(uint64_t)value.integer : (double)value.integer;
    return widen(to, narrow(to, value));
}

tn_scalar tn_scalar_lowest(tn_dtype dtype)
{
    if (tn_is_float(dtype))
        return (tn_scalar){.real = -INFINITY};
    return (tn_scalar){.integer = tn_is_signed_integer(dtype) ? -tn_scalar_highest(dtype).integer - 1 : 0};
}

tn_scalar tn_scalar_highest(tn_dtype dtype)
{
    if (tn_is_float(dtype))
        return (tn_scalar){.real = INFINITY};
    return (tn_scalar){.integer = (int64_t)(UINT64_MAX >> (64 - dtypes[dtype].digits))};
}
