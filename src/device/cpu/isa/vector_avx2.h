/* Vectors for AVX2 with FMA and F16C. Include vector.h instead of this; vector_portable.h has the contracts.
 */
#ifndef TN_DEVICE_CPU_ISA_VECTOR_AVX2_H
#define TN_DEVICE_CPU_ISA_VECTOR_AVX2_H

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#define LANES 8
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define L2_BYTES (512 << 10)

typedef float vector __attribute__((vector_size(32)));
typedef uint32_t vector_bits __attribute__((vector_size(32)));
typedef int32_t vector_integers __attribute__((vector_size(32)));
typedef vector vector_mask;

TEMPLATE vector vector_of(float x)
{
    return _mm256_set1_ps(x);
}

TEMPLATE vector vector_multiply_add(vector a, vector b, vector c)
{
    return _mm256_fmadd_ps(a, b, c);
}

TEMPLATE vector vector_accumulate(vector sum, vector a, vector b)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#define HAS_BROADCAST_OPERAND 0

TEMPLATE vector_mask vector_less(vector a, vector b)
{
    return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}

TEMPLATE vector_mask vector_differs(vector a, vector b)
{
    return _mm256_cmp_ps(a, b, _CMP_NEQ_UQ);
}

TEMPLATE bool vector_any(vector_mask mask)
{
    return _mm256_movemask_ps(mask) != 0;
}

TEMPLATE bool vector_any_bits(vector_bits bits)
{
    return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
}

TEMPLATE vector vector_select(vector_mask mask, vector if_set, vector if_clear)
{
    return _mm256_blendv_ps(if_clear, if_set, mask);
}

TEMPLATE vector vector_max(vector a, vector b)
{
    return _mm256_max_ps(a, b);
}

TEMPLATE vector vector_min(vector a, vector b)
{
    return _mm256_min_ps(a, b);
}

TEMPLATE vector vector_evens(vector a, vector b)
{
    __m256d halves = (__m256d)_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
    return (vector)_mm256_permute4x64_pd(halves, _MM_SHUFFLE(3, 1, 2, 0));
}

TEMPLATE vector vector_evens_by_quad(vector a, vector b)
{
    return _mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0));
}

TEMPLATE vector vector_odds_by_quad(vector a, vector b)
{
    return _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}

TEMPLATE vector vector_even_quads(vector a, vector b)
{
    return _mm256_permute2f128_ps(a, b, 0x20);
}

TEMPLATE vector vector_odd_quads(vector a, vector b)
{
    return _mm256_permute2f128_ps(a, b, 0x31);
}

TEMPLATE vector vector_look_up(const float table[8], vector_bits index)
{
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}

TEMPLATE __m256i first_lanes(int64_t count)
{
    _Alignas(64) static const int32_t window[2 * LANES] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return _mm256_loadu_si256((const void *)(window + LANES - count));
}

TEMPLATE vector vector_load_first(const void *from, int64_t count)
{
    return _mm256_maskload_ps(from, first_lanes(count));
}

TEMPLATE void vector_store_first(void *to, vector value, int64_t count)
{
    _mm256_maskstore_ps(to, first_lanes(count), value);
}

TEMPLATE void vector_store_low_halves(void *to, vector_bits bits)
{
    __m128i low = _mm256_castsi256_si128((__m256i)bits), high = _mm256_extracti128_si256((__m256i)bits, 1);
    _mm_storeu_si128(to, _mm_packus_epi32(low, high));
}

TEMPLATE vector vector_load_bf16(const void *from)
{
    return (vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

TEMPLATE vector vector_load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

TEMPLATE void vector_store_f16(void *to, vector value)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

TEMPLATE vector vector_round(vector x)
{
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

TEMPLATE vector_integers vector_load_bytes(tn_dtype dtype, const void *from)
{
    __m128i bytes = _mm_loadl_epi64(from);
    return (vector_integers)(dtype == TN_I8 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

TEMPLATE void vector_store_low_bytes(void *to, vector_bits bits)
{
    __m256i fours = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

#endif
