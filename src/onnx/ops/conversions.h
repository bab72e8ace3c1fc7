/* Conversions between all the types of numbers, the narrow ones included. */
#ifndef TN_ONNX_OPS_CONVERSIONS_H
#define TN_ONNX_OPS_CONVERSIONS_H

#include "onnx/ops/ops.h"

/* The bits in one element, and the range of an integer type of up to 32 bits. */
int tn_bit_width(tn_dtype dtype);
int64_t tn_least_integer(tn_dtype dtype);
int64_t tn_greatest_integer(tn_dtype dtype);

static inline bool tn_is_narrow_integer(tn_dtype dtype)
{
    return dtype == TENON_INT4 || dtype == TENON_UINT4 || dtype == TENON_INT2 || dtype == TENON_UINT2;
}

static inline bool tn_is_narrow_float(tn_dtype dtype)
{
    return tn_is_coded(dtype) && dtype != TENON_STRING && !tn_is_narrow_integer(dtype);
}

/* The choices in a conversion to a float of 8 bits. */
typedef struct tn_rounding {
    bool saturates;
    enum { TN_ROUND_UP, TN_ROUND_DOWN, TN_ROUND_TO_NEAREST } to_power; /* for float8e8m0 */
} tn_rounding;

/* A narrow tensor's exact values, as float32, int8 or uint8. Other tensors are left alone. */
tn_value tn_decode(tn_builder *b, tn_value x);

/* tn_cast(), where either type may also be narrow. It rounds once. */
tn_value tn_convert(tn_builder *b, tn_value x, tn_dtype dtype, tn_rounding rounding);

/* The same bits, as another type of the same width. */
tn_value tn_reinterpret(tn_builder *b, tn_value x, tn_dtype dtype);

#endif
