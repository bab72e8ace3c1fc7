/* Vectors for AArch64's NEON. Include vector.h instead of this; vector_portable.h has the contracts. */
#ifndef TN_DEVICE_CPU_ISA_VECTOR_NEON_H
#define TN_DEVICE_CPU_ISA_VECTOR_NEON_H

#include <arm_neon.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define LANES 4

/* Of 32 registers, 24 hold sums and 3 a row of b. Four pipes with a latency of four need 16 sums or more. */
#define TILE_ROWS 8
#define TILE_VECTORS 3
#define L2_BYTES (512 << 10)

typedef float32x4_t vector;
typedef uint32x4_t vector_bits;
typedef int32x4_t vector_integers;
typedef uint32x4_t vector_mask;

TEMPLATE vector vector_of(float x)
{
    return (vector){x, x, x, x};
}

TEMPLATE vector vector_multiply_add(vector a, vector b, vector c)
{
    return vfmaq_f32(c, a, b);
}

/* Where the compiler can tell that `a` is a broadcast, this multiplies by one lane and the broadcast is never
 * made: on many cores it would take a turn of a vector pipe. */
TEMPLATE vector vector_accumulate(vector sum, vector a, vector b)
{
    vector_bits bits = (vector_bits)a;
    uint32_t differences = (bits[0] ^ bits[1]) | (bits[0] ^ bits[2]) | (bits[0] ^ bits[3]);
    if (__builtin_constant_p(differences) && differences == 0)
        __asm__ volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
    else
        __asm__ volatile("fmla %0.4s, %2.4s, %1.4s" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

#define HAS_BROADCAST_OPERAND 0

TEMPLATE vector_mask vector_less(vector a, vector b)
{
    return vcltq_f32(a, b);
}

TEMPLATE vector_mask vector_differs(vector a, vector b)
{
    return vmvnq_u32(vceqq_f32(a, b));
}

TEMPLATE bool vector_any_bits(vector_bits bits)
{
    return vgetq_lane_u64((uint64x2_t)vpmaxq_u32(bits, bits), 0) != 0;
}

TEMPLATE bool vector_any(vector_mask mask)
{
    return vector_any_bits(mask);
}

TEMPLATE vector vector_select(vector_mask mask, vector if_set, vector if_clear)
{
    return vbslq_f32(mask, if_set, if_clear);
}

/* NEON's own maxima treat both operands alike, so neither keeps the contract on NaN. */
TEMPLATE vector vector_max(vector a, vector b)
{
    return vector_select(vector_less(b, a), a, b);
}

TEMPLATE vector vector_min(vector a, vector b)
{
    return vector_select(vector_less(a, b), a, b);
}

TEMPLATE vector vector_evens(vector a, vector b)
{
    return vuzp1q_f32(a, b);
}

TEMPLATE vector vector_evens_by_quad(vector a, vector b)
{
    return vuzp1q_f32(a, b);
}

TEMPLATE vector vector_odds_by_quad(vector a, vector b)
{
    return vuzp2q_f32(a, b);
}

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

/* The instruction looks up bytes, so entry i is bytes 4i to 4i + 3. */
TEMPLATE vector vector_look_up(const float table[8], vector_bits index)
{
    uint8x16x2_t bytes = {{(uint8x16_t)vld1q_f32(table), (uint8x16_t)vld1q_f32(table + LANES)}};
    return (vector)vqtbl2q_u8(bytes, (uint8x16_t)((index & 7) * 0x04040404 + 0x03020100));
}

/* There are no masked loads or stores, so these move a pair of lanes and a single one. */
TEMPLATE vector vector_load_first(const void *from, int64_t count)
{
    if (count == LANES)
        return (vector)vld1q_u8(from);
    float single = 0;
    if (count & 1)
        memcpy(&single, (const char *)from + (count - 1) * sizeof single, sizeof single);
    float32x2_t last = {single, 0};
    return count & 2 ? vcombine_f32((float32x2_t)vld1_u8(from), last) : vcombine_f32(last, vdup_n_f32(0));
}

TEMPLATE void vector_store_first(void *to, vector value, int64_t count)
{
    if (count == LANES) {
        vst1q_u8(to, (uint8x16_t)value);
        return;
    }
    if (count & 2)
        vst1_u8(to, (uint8x8_t)vget_low_f32(value));
    float single = count & 2 ? value[2] : value[0];
    if (count & 1)
        memcpy((char *)to + (count - 1) * sizeof single, &single, sizeof single);
}

TEMPLATE void vector_store_low_halves(void *to, vector_bits bits)
{
    vst1_u8(to, (uint8x8_t)vmovn_u32(bits));
}

TEMPLATE vector vector_load_bf16(const void *from)
{
    return (vector)vshll_n_u16((uint16x4_t)vld1_u8(from), 16);
}

TEMPLATE vector vector_load_f16(const void *from)
{
    return vcvt_f32_f16((float16x4_t)vld1_u8(from));
}

TEMPLATE void vector_store_f16(void *to, vector value)
{
    vst1_u8(to, (uint8x8_t)vcvt_f16_f32(value));
}

TEMPLATE vector vector_round(vector x)
{
    return vrndnq_f32(x);
}

TEMPLATE vector_integers vector_load_bytes(tn_dtype dtype, const void *from)
{
    uint32_t four;
    memcpy(&four, from, sizeof four);
    uint8x8_t bytes = (uint8x8_t)vdup_n_u32(four);
    return vmovl_s16(vget_low_s16(dtype == TN_I8 ? vmovl_s8((int8x8_t)bytes) : (int16x8_t)vmovl_u8(bytes)));
}

TEMPLATE void vector_store_low_bytes(void *to, vector_bits bits)
{
    uint16x4_t halves = vmovn_u32(bits);
    uint32_t four = vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)), 0);
    memcpy(to, &four, sizeof four);
}

#endif
