/* Vectors for AVX-512. Include vector.h instead of this; vector_portable.h has the contracts. */
#ifndef TN_DEVICE_CPU_ISA_VECTOR_AVX512_H
#define TN_DEVICE_CPU_ISA_VECTOR_AVX512_H

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#define LANES 16
#define TILE_ROWS 8
#define TILE_VECTORS 3
#define L2_BYTES (1 << 20)

typedef float vector __attribute__((vector_size(64)));
typedef uint32_t vector_bits __attribute__((vector_size(64)));
typedef int32_t vector_integers __attribute__((vector_size(64)));
typedef __mmask16 vector_mask;

TEMPLATE vector vector_of(float x)
{
    return _mm512_set1_ps(x);
}

TEMPLATE vector vector_multiply_add(vector a, vector b, vector c)
{
    return _mm512_fmadd_ps(a, b, c);
}

TEMPLATE vector vector_accumulate(vector sum, vector a, vector b)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define HAS_BROADCAST_OPERAND 1

TEMPLATE vector vector_accumulate_from(vector sum, const void *a, vector b)
{
    __asm__ volatile("vfmadd231ps %2%{1to16%}, %1, %0"
                     : "+v"(sum)
                     : "v"(b), "m"(*(const char(*)[sizeof(float)])a));
    return sum;
}

TEMPLATE vector_mask vector_less(vector a, vector b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

TEMPLATE vector_mask vector_differs(vector a, vector b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ);
}

TEMPLATE bool vector_any(vector_mask mask)
{
    return mask != 0;
}

TEMPLATE bool vector_any_bits(vector_bits bits)
{
    return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits) != 0;
}

TEMPLATE vector vector_select(vector_mask mask, vector if_set, vector if_clear)
{
    return _mm512_mask_blend_ps(mask, if_clear, if_set);
}

TEMPLATE vector vector_max(vector a, vector b)
{
    return _mm512_max_ps(a, b);
}

TEMPLATE vector vector_min(vector a, vector b)
{
    return _mm512_min_ps(a, b);
}

#define HAS_VECTOR_SCALE
TEMPLATE vector vector_scale(vector x, vector exponent)
{
    return _mm512_scalef_ps(x, exponent);
}

TEMPLATE vector vector_evens(vector a, vector b)
{
    __m512i lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_ps(a, lanes, b);
}

TEMPLATE vector vector_evens_by_quad(vector a, vector b)
{
    return _mm512_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
}

TEMPLATE vector vector_odds_by_quad(vector a, vector b)
{
    return _mm512_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}

TEMPLATE vector vector_even_quads(vector a, vector b)
{
    return _mm512_shuffle_f32x4(a, b, _MM_SHUFFLE(2, 0, 2, 0));
}

TEMPLATE vector vector_odd_quads(vector a, vector b)
{
    return _mm512_shuffle_f32x4(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}

TEMPLATE vector vector_look_up(const float table[8], vector_bits index)
{
    return _mm512_permutexvar_ps((__m512i)index, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

TEMPLATE __mmask16 first_lanes(int64_t count)
{
    static const __mmask16 masks[LANES + 1] = {0x0,   0x1,    0x3,    0x7,    0xf,   0x1f,
                                               0x3f,  0x7f,   0xff,   0x1ff,  0x3ff, 0x7ff,
                                               0xfff, 0x1fff, 0x3fff, 0x7fff, 0xffff};
    return masks[count];
}

TEMPLATE vector vector_load_first(const void *from, int64_t count)
{
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

TEMPLATE void vector_store_first(void *to, vector value, int64_t count)
{
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

TEMPLATE void vector_store_low_halves(void *to, vector_bits bits)
{
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)bits));
}

TEMPLATE vector vector_load_bf16(const void *from)
{
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

TEMPLATE vector vector_load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

TEMPLATE void vector_store_f16(void *to, vector value)
{
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}

TEMPLATE vector vector_round(vector x)
{
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

TEMPLATE vector_integers vector_load_bytes(tn_dtype dtype, const void *from)
{
    __m128i bytes = _mm_loadu_si128(from);
    return (vector_integers)(dtype == TN_I8 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

TEMPLATE void vector_store_low_bytes(void *to, vector_bits bits)
{
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)bits));
}

#endif
