/* One SIMD register of floats, in whichever instruction set this file is being compiled for.
 *
 * Arithmetic and bit operations are the compiler's vector operators. A header per instruction set supplies
 * the rest; vector_portable.h documents the list. Every address may be unaligned. */
#ifndef TN_DEVICE_CPU_ISA_VECTOR_H
#define TN_DEVICE_CPU_ISA_VECTOR_H

#include "base/dtype.h"
#include "base/integer.h"
#include "device/cpu/isa/name.h"

/* Kernels are templates: inlining one with constant sizes, and unrolling, turns its arrays into registers. */
#define TEMPLATE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED_FOR for /* GCC cannot unroll a loop whose condition the sanitizers instrument */
#else
#define UNROLLED_FOR _Pragma("GCC unroll 24") for
#endif

#if defined(TN_ISA_AVX512)
#include "device/cpu/isa/vector_avx512.h"
#elif defined(TN_ISA_AVX2)
#include "device/cpu/isa/vector_avx2.h"
#elif defined(TN_ISA_NEON)
#include "device/cpu/isa/vector_neon.h"
#else
#include "device/cpu/isa/vector_portable.h"
#endif

#define FLOAT_BYTES ((int64_t)sizeof(float))
#define VECTOR_BYTES ((int64_t)sizeof(vector))
#define LINE_BYTES 64
#define SIGN_BIT 0x80000000u

TEMPLATE int64_t element_bytes(tn_dtype dtype)
{
    return dtype == TN_F32 ? 4 : 2;
}

TEMPLATE float load_float(const void *from)
{
    float value;
    memcpy(&value, from, sizeof value);
    return value;
}

TEMPLATE vector vector_zero(void)
{
    return (vector){0};
}

TEMPLATE vector vector_load(const void *from)
{
    vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

TEMPLATE void vector_store(void *to, vector value)
{
    memcpy(to, &value, sizeof value);
}

#if !HAS_BROADCAST_OPERAND
TEMPLATE vector vector_accumulate_from(vector sum, const void *a, vector b)
{
    return vector_accumulate(sum, vector_of(load_float(a)), b);
}
#endif

/* Makes the compiler forget where a pointer came from. It then addresses relative to that one register,
 * instead of computing every address beforehand and running out of registers. */
#define FORGET_ORIGIN(pointer) __asm__("" : "+r"(pointer))

TEMPLATE vector vector_load_as(tn_dtype dtype, const void *from)
{
    return dtype == TN_F32   ? vector_load(from)
           : dtype == TN_F16 ? vector_load_f16(from)
                             : vector_load_bf16(from);
}

/* Reads `count` <= LANES elements; the other lanes are zero. */
TEMPLATE vector vector_load_first_as(tn_dtype dtype, const void *from, int64_t count)
{
    if (dtype == TN_F32 && !(__builtin_constant_p(count) && count == LANES))
        return vector_load_first(from, count);
    if (count == LANES)
        return vector_load_as(dtype, from);
    uint16_t halves[LANES] = {0};
    memcpy(halves, from, (size_t)count * sizeof *halves);
    return vector_load_as(dtype, halves);
}

/* `x` with its lanes from `first` on replaced. */
TEMPLATE vector vector_fill_from(vector x, int64_t first, float filler)
{
    static const float lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vector_select(vector_less(vector_load(lanes), vector_of((float)first)), x, vector_of(filler));
}

TEMPLATE vector_mask vector_is_nan(vector x)
{
    return vector_differs(x, x);
}

/* Rounds to nearest even. */
TEMPLATE void vector_store_as(tn_dtype dtype, void *to, vector value)
{
    if (dtype == TN_F32) {
        vector_store(to, value);
    } else if (dtype == TN_F16) {
        vector_store_f16(to, value);
    } else {
        vector_bits bits = (vector_bits)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
        vector_bits quiet_nan = bits | 0x400000;
        vector chosen = vector_select(vector_is_nan(value), (vector)quiet_nan, (vector)rounded);
        vector_store_low_halves(to, (vector_bits)chosen >> 16);
    }
}

TEMPLATE vector vector_abs(vector x)
{
    return (vector)((vector_bits)x & ~SIGN_BIT);
}

/* Flips the sign of `x` where that of `by` is set. */
TEMPLATE vector vector_flip_sign(vector x, vector by)
{
    return (vector)((vector_bits)x ^ ((vector_bits)by & SIGN_BIT));
}

/* Folding the evens with the odds in rounds 0 to FOLDS - 1 combines all lanes. From LANES vectors, folded in
 * pairs, it gives one vector of their results in order. */
#define FOLDS (LANES == 16 ? 4 : LANES == 8 ? 3 : 2)

TEMPLATE vector fold_evens(int round, vector a, vector b)
{
    return round < 2 ? vector_evens_by_quad(a, b) : vector_even_quads(a, b);
}

TEMPLATE vector fold_odds(int round, vector a, vector b)
{
    return round < 2 ? vector_odds_by_quad(a, b) : vector_odd_quads(a, b);
}

TEMPLATE vector fold_sum(int round, vector a, vector b)
{
    return fold_evens(round, a, b) + fold_odds(round, a, b);
}

/* In every lane. */
TEMPLATE vector vector_sum_lanes(vector x)
{
    UNROLLED_FOR (int round = 0; round < FOLDS; round++)
        x = fold_sum(round, x, x);
    return x;
}

/* In every lane, for an `x` with no NaN. */
TEMPLATE vector vector_max_lanes(vector x)
{
    UNROLLED_FOR (int round = 0; round < FOLDS; round++)
        x = vector_max(fold_evens(round, x, x), fold_odds(round, x, x));
    return x;
}

/* Each round exchanges one bit of an element's row number with one of its lane number. */
TEMPLATE void vector_transpose(vector rows[LANES])
{
    UNROLLED_FOR (int round = 0; round < FOLDS; round++) {
        UNROLLED_FOR (int i = 0; i < LANES; i++) {
            int other = i ^ 1 << round;
            if (i < other) {
                vector evens = fold_evens(round, rows[i], rows[other]);
                rows[other] = fold_odds(round, rows[i], rows[other]);
                rows[i] = evens;
            }
        }
    }
}

TEMPLATE void vector_store_rows(float *to, int64_t stride, const vector rows[LANES], int64_t count)
{
    UNROLLED_FOR (int i = 0; i < LANES; i++) {
        if (i < count) {
            to += i ? stride : 0;
            FORGET_ORIGIN(to);
            vector_store(to, rows[i]);
        }
    }
}

/* Every `step`th element, `count` <= LANES of them; the other lanes are zero. */
TEMPLATE vector vector_load_every(tn_dtype dtype, const char *from, int64_t step, int64_t count)
{
    int64_t bytes = element_bytes(dtype);
    if (step == 1)
        return vector_load_first_as(dtype, from, count);
    if (step == 2) {
        int64_t span = 2 * count - (count > 0), low = tn_min(span, LANES);
        return vector_evens(vector_load_first_as(dtype, from, low),
                            vector_load_first_as(dtype, from + low * bytes, span - low));
    }
    char gathered[sizeof(vector)] = {0};
    for (int64_t i = 0; i < count; i++)
        memcpy(gathered + i * bytes, from + i * step * bytes, (size_t)bytes);
    return vector_load_as(dtype, gathered);
}

/* Prefetch addresses are integers, because they may lie beyond any object. */
TEMPLATE void prefetch_to_l1(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 3);
}

/* Also takes the line from any other core that has it. */
TEMPLATE void prefetch_to_write(uintptr_t address)
{
#if defined(TN_ISA_AVX2) || defined(TN_ISA_AVX512)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch((const void *)address, 1, 3);
#endif
}

TEMPLATE void prefetch_to_l2(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 2);
}

#endif
