/* Dot products within the lanes of a vector: each lane of 32 bits holds a *group* of neighbouring elements.
 *
 * The files in this folder are compiled once for each instruction set, and again for each extension that has
 * such instructions, with TN_DOTS set to the name. They take the rest from the set that it extends. */
#ifndef TN_DEVICE_CPU_DOTS_DOTS_H
#define TN_DEVICE_CPU_DOTS_DOTS_H

#include "device/cpu/isa/vector.h"

#define TN_FOR_DOTS(name) TN_PASTE(name, TN_DOTS)

/* Each branch supplies:
 *
 * BYTE_GROUP     4, for bytes; or 2, for elements widened to int16
 * LEFT_BYTES     the type that a left operand's bytes must have; the right's are int8
 * load_right     a vector of groups from int8
 * add_dots       sums plus the exact dot products, wrapping
 * add_code_dots  the same for codes of 4 bits, a byte each, and int8. Its sums may have a form of their own,
 *                good for 8 calls, which code_totals turns into int32. */
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)

/* The instruction that multiplies bytes here saturates its sums of two, which only small codes never reach.
 */
#define BYTE_GROUP 2
#define LEFT_BYTES TN_I8

#if LANES == 16
#define WIDE(name) _mm512_##name
#define REGISTER "v"
typedef __m512i native;
typedef __m256i half_native;
#else
#define WIDE(name) _mm256_##name
#define REGISTER "x"
typedef __m256i native;
typedef __m128i half_native;
#endif

TEMPLATE vector_bits load_right(const int8_t *from)
{
    half_native bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (vector_bits)WIDE(cvtepi8_epi16)(bytes);
}

/* Spelled out for the reason given at vector_accumulate(). */
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    vector_bits dots;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+" REGISTER(sums), "=&" REGISTER(dots)
                     : REGISTER(left), REGISTER(right));
    return sums;
}

TEMPLATE vector_bits add_code_dots(vector_bits sums, vector_bits codes, vector_bits bytes)
{
    vector_bits dots;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+" REGISTER(sums), "=&" REGISTER(dots)
                     : REGISTER(codes), REGISTER(bytes));
    return sums;
}

TEMPLATE vector_bits code_totals(vector_bits sums)
{
    return (vector_bits)WIDE(madd_epi16)((native)sums, WIDE(set1_epi16)(1));
}

#else

#define BYTE_GROUP 4

#if defined(__AVX512VNNI__)
#define LEFT_BYTES TN_U8
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
}
#elif defined(__AVXVNNI__)
#define LEFT_BYTES TN_U8
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
    return sums;
}
#elif defined(TN_ISA_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define LEFT_BYTES TN_I8
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    return (vector_bits)vdotq_s32((int32x4_t)sums, (int8x16_t)left, (int8x16_t)right);
}
#elif defined(TN_ISA_NEON)
#define LEFT_BYTES TN_I8
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)left), vget_low_s8((int8x16_t)right));
    int16x8_t high = vmull_high_s8((int8x16_t)left, (int8x16_t)right);
    return sums + (vector_bits)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}
#else
/* With the operand types of VNNI, so that every processor can test all of that path but its one instruction.
 */
#define LEFT_BYTES TN_U8
TEMPLATE vector_bits add_dots(vector_bits sums, vector_bits left, vector_bits right)
{
    typedef int16_t shorts __attribute__((vector_size(sizeof(vector))));
    typedef uint16_t halves __attribute__((vector_size(sizeof(vector))));
    shorts products[] = {(shorts)((halves)left & 0xff) * ((shorts)((halves)right << 8) >> 8),
                         (shorts)((halves)left >> 8) * ((shorts)right >> 8)};
    UNROLLED_FOR (int i = 0; i < 2; i++)
        sums += (vector_bits)(((vector_integers)((vector_bits)products[i] << 16) >> 16) +
                              ((vector_integers)products[i] >> 16));
    return sums;
}
#endif

TEMPLATE vector_bits load_right(const int8_t *from)
{
    return (vector_bits)vector_load(from);
}

TEMPLATE vector_bits add_code_dots(vector_bits sums, vector_bits codes, vector_bits bytes)
{
    return add_dots(sums, codes, bytes);
}

TEMPLATE vector_bits code_totals(vector_bits sums)
{
    return sums;
}

#endif

/* One group, in every lane. */
TEMPLATE vector_bits repeat_group(const void *group)
{
    return (vector_bits)vector_of(load_float(group));
}

#endif
