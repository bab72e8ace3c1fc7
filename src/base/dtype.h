/* Element types, and single elements of any of them. */
#ifndef TN_BASE_DTYPE_H
#define TN_BASE_DTYPE_H

#include <stdbool.h>
#include <string.h>

#include "tenon/tenon.h"

/* The most axes that any tensor has, inside the compiler too. */
#define TN_MAX_RANK 16

typedef tenon_dtype tn_dtype;

#define TN_BOOL TENON_BOOL
#define TN_I8 TENON_INT8
#define TN_I16 TENON_INT16
#define TN_I32 TENON_INT32
#define TN_I64 TENON_INT64
#define TN_U8 TENON_UINT8
#define TN_U16 TENON_UINT16
#define TN_U32 TENON_UINT32
#define TN_U64 TENON_UINT64
#define TN_F16 TENON_FLOAT16
#define TN_BF16 TENON_BFLOAT16
#define TN_F32 TENON_FLOAT32
#define TN_F64 TENON_FLOAT64

/* One more than the largest number of a type that kernels compute with. */
#define TN_DTYPE_LIMIT (TENON_BFLOAT16 + 1)

static inline bool tn_is_half(tn_dtype dtype)
{
    return dtype == TN_F16 || dtype == TN_BF16;
}

static inline bool tn_is_float(tn_dtype dtype)
{
    return tn_is_half(dtype) || dtype == TN_F32 || dtype == TN_F64;
}

static inline bool tn_is_signed_integer(tn_dtype dtype)
{
    return dtype == TN_I8 || dtype == TN_I16 || dtype == TN_I32 || dtype == TN_I64;
}

static inline bool tn_is_integer(tn_dtype dtype)
{
    return tn_is_signed_integer(dtype) || dtype == TN_U8 || dtype == TN_U16 || dtype == TN_U32 ||
           dtype == TN_U64;
}

static inline bool tn_is_computed(tn_dtype dtype)
{
    return tn_is_float(dtype) || tn_is_integer(dtype) || dtype == TN_BOOL;
}

/* Kernels know strings, and the types of 8 bits or fewer that C lacks, only by their *codes*: an address, or
 * the bits in a byte. */
static inline bool tn_is_coded(tn_dtype dtype)
{
    return dtype == TENON_STRING || (dtype >= TENON_FLOAT8_E4M3FN && dtype <= TENON_INT2);
}

/* The type of the codes, or `dtype` itself if it is not coded. */
static inline tn_dtype tn_code_dtype(tn_dtype dtype)
{
    return dtype == TENON_STRING ? TN_U64 : tn_is_coded(dtype) ? TN_U8 : dtype;
}

/* How many elements a file packs into one byte, the first in the lowest bits; 1 if it packs none. */
static inline int tn_elements_per_byte(tn_dtype dtype)
{
    bool is_nibble = dtype == TENON_UINT4 || dtype == TENON_INT4 || dtype == TENON_FLOAT4_E2M1FN;
    return is_nibble ? 2 : dtype == TENON_UINT2 || dtype == TENON_INT2 ? 4 : 1;
}

/* The type in which values of `dtype` are computed and summed. */
static inline tn_dtype tn_compute_dtype(tn_dtype dtype)
{
    return tn_is_half(dtype) ? TN_F32 : dtype;
}

/* Whether `to` holds every value of `from` exactly. */
bool tn_cast_is_exact(tn_dtype from, tn_dtype to);

/* One element, widened: `real` for the float types, `integer` for bool and the integers. A uint64 keeps
 * its bits. */
typedef union tn_scalar {
    double real;
    int64_t integer;
} tn_scalar;

/* `elements` needs no alignment. Storing rounds to the nearest float, and wraps an integer. */
tn_scalar tn_scalar_load(tn_dtype dtype, const void *elements, int64_t index);
void tn_scalar_store(tn_dtype dtype, void *elements, int64_t index, tn_scalar value);

/* Converts as every device does. Floats round to nearest even. A float becomes an integer by dropping
 * its fraction and saturating to 64 bits, with NaN as 0; integers then wrap to their width. */
tn_scalar tn_scalar_cast(tn_scalar value, tn_dtype from, tn_dtype to);

/* The extremes of a type; for floats, the infinities. */
tn_scalar tn_scalar_lowest(tn_dtype dtype);
tn_scalar tn_scalar_highest(tn_dtype dtype);

float tn_f16_to_float(uint16_t bits);
uint16_t tn_f16_from_double(double value);
uint16_t tn_bf16_from_double(double value);

static inline float tn_bf16_to_float(uint16_t bits)
{
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

#endif
