/* Vectors for any processor, in the compiler's vector extensions. Include vector.h instead of this.
 *
 * This is also the list of what another instruction set has to supply. */
#ifndef TN_DEVICE_CPU_ISA_VECTOR_PORTABLE_H
#define TN_DEVICE_CPU_ISA_VECTOR_PORTABLE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define LANES 4

/* The block of a matrix product that is summed in registers. */
#define TILE_ROWS 4
#define TILE_VECTORS 2

/* The second-level cache that processors with this instruction set can be expected to have. */
#define L2_BYTES (256 << 10)

typedef float vector __attribute__((vector_size(16)));
typedef uint32_t vector_bits __attribute__((vector_size(16)));
typedef int32_t vector_integers __attribute__((vector_size(16)));
typedef int32_t vector_mask __attribute__((vector_size(16)));
typedef uint16_t vector_halves __attribute__((vector_size(8)));

TEMPLATE vector vector_of(float x)
{
    return (vector){x, x, x, x};
}

/* a * b + c, rounded once or twice. */
TEMPLATE vector vector_multiply_add(vector a, vector b, vector c)
{
    return a * b + c;
}

/* sum + a * b, for a sum that has its own register. Left to themselves, compilers reorder an unrolled kernel
 * and move its sums around, so the other headers spell this instruction out. */
TEMPLATE vector vector_accumulate(vector sum, vector a, vector b)
{
    return a * b + sum;
}

/* If 1, vector_accumulate_from(sum, address, b) takes `a` from one float in memory, in the same instruction.
 */
#define HAS_BROADCAST_OPERAND 0

/* False for NaN. */
TEMPLATE vector_mask vector_less(vector a, vector b)
{
    return a < b;
}

/* True for NaN. */
TEMPLATE vector_mask vector_differs(vector a, vector b)
{
    return a != b;
}

TEMPLATE bool vector_any(vector_mask mask)
{
    return mask[0] | mask[1] | mask[2] | mask[3];
}

TEMPLATE bool vector_any_bits(vector_bits bits)
{
    return vector_any((vector_mask)bits);
}

TEMPLATE vector vector_select(vector_mask mask, vector if_set, vector if_clear)
{
    return (vector)((mask & (vector_mask)if_set) | (~mask & (vector_mask)if_clear));
}

/* Both give `b` if either operand is NaN. */
TEMPLATE vector vector_max(vector a, vector b)
{
    return vector_select(a > b, a, b);
}

TEMPLATE vector vector_min(vector a, vector b)
{
    return vector_select(a < b, a, b);
}

/* The even lanes of `a` followed by `b`. */
TEMPLATE vector vector_evens(vector a, vector b)
{
    return (vector){a[0], a[2], b[0], b[2]};
}

/* The even or the odd lanes, but within each quad of four lanes: two from `a`, then two from `b`. */
TEMPLATE vector vector_evens_by_quad(vector a, vector b)
{
    return vector_evens(a, b);
}

TEMPLATE vector vector_odds_by_quad(vector a, vector b)
{
    return (vector){a[1], a[3], b[1], b[3]};
}

/* The even or the odd quads of `a` followed by `b`. */
TEMPLATE vector vector_even_quads(vector a, vector b)
{
    (void)b;
    return a;
}

TEMPLATE vector vector_odd_quads(vector a, vector b)
{
    (void)a;
    return b;
}

/* table[index % 8] */
TEMPLATE vector vector_look_up(const float table[8], vector_bits index)
{
    index &= 7;
    return (vector){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

/* These touch only `count` elements, from 0 to LANES. The other lanes load as zero. */
TEMPLATE vector vector_load_first(const void *from, int64_t count)
{
    float lanes[LANES] = {0};
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < count)
            memcpy(&lanes[i], (const char *)from + i * sizeof(float), sizeof(float));
    return (vector){lanes[0], lanes[1], lanes[2], lanes[3]};
}

TEMPLATE void vector_store_first(void *to, vector value, int64_t count)
{
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        if (i < count)
            memcpy((char *)to + i * sizeof(float), &(float){value[i]}, sizeof(float));
}

TEMPLATE vector_bits vector_load_halves(const void *from)
{
    vector_halves halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, vector_bits);
}

/* Each lane is below 2^16. */
TEMPLATE void vector_store_low_halves(void *to, vector_bits bits)
{
    vector_halves halves = __builtin_convertvector(bits, vector_halves);
    memcpy(to, &halves, sizeof halves);
}

TEMPLATE vector vector_load_bf16(const void *from)
{
    return (vector)(vector_load_halves(from) << 16);
}

TEMPLATE vector vector_load_f16(const void *from)
{
    vector_bits half = vector_load_halves(from), magnitude = half & 0x7fff;
    vector_bits normal = (magnitude << 13) + ((127 - 15) << 23);
    vector subnormal = __builtin_convertvector((vector_mask)magnitude, vector) * 0x1p-24f;
    vector value = vector_select(magnitude < 0x400, subnormal, (vector)normal);
    value = vector_select(magnitude >= 0x7c00, (vector)(normal | 0x7f800000), value);
    return (vector)((vector_bits)value | (half & 0x8000) << 16);
}

/* Rounds to nearest even. */
TEMPLATE void vector_store_f16(void *to, vector value)
{
    vector_bits bits = (vector_bits)value, magnitude = bits & 0x7fffffff;
    vector_bits normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5 is worth the least float16, so the addition does the rounding. */
    vector_bits subnormal = (vector_bits)((vector)magnitude + 0.5f) & 0x7ff;
    vector_bits infinity_or_nan = 0x7c00 | ((vector_bits)(magnitude > 0x7f800000) & 0x200);
    vector half = vector_select((vector)magnitude < 0x1p-14f, (vector)subnormal, (vector)normal);
    half = vector_select((vector)magnitude < 0x1p16f, half, (vector)infinity_or_nan);
    vector_store_low_halves(to, (vector_bits)half | (bits >> 16 & 0x8000));
}

/* To the nearest whole number, and ties to even. Adding 2^23 leaves no room for a fraction. */
TEMPLATE vector vector_round(vector x)
{
    vector magnitude = (vector)((vector_bits)x & 0x7fffffff), whole = magnitude + 0x1p23f - 0x1p23f;
    return vector_select(magnitude < 0x1p23f, (vector)((vector_bits)whole | ((vector_bits)x & 0x80000000)),
                         x);
}

/* A byte for each lane, which is int8 or uint8. */
TEMPLATE vector_integers vector_load_bytes(tn_dtype dtype, const void *from)
{
    const int8_t *i = from;
    const uint8_t *u = from;
    return dtype == TN_I8 ? (vector_integers){i[0], i[1], i[2], i[3]}
                          : (vector_integers){u[0], u[1], u[2], u[3]};
}

TEMPLATE void vector_store_low_bytes(void *to, vector_bits bits)
{
    UNROLLED_FOR (int i = 0; i < LANES; i++)
        ((uint8_t *)to)[i] = (uint8_t)bits[i];
}

#endif
