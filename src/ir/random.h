/* Counter-based random numbers: a number is a hash of its counter and a key, so any kernel can compute any
 * one of them, a gradient can compute it again, and every device gives the same. kernels/elementwise.cuh has
 * the GPU's copy, and cpu/isa/random.h one for vectors. */
#ifndef TN_IR_RANDOM_H
#define TN_IR_RANDOM_H

#include <stdint.h>

/* Keys are sums of a few numbers below this. */
#define TN_RANDOM_KEY_LIMIT ((int64_t)1 << 52)

#define TN_FIRST_MIXER 0x85ebca6bu
#define TN_SECOND_MIXER 0xc2b2ae35u
#define TN_GOLDEN_RATIO 0x9e3779b9u

/* A bijection in which each bit of the input flips about half of the output's. */
static inline uint32_t tn_mix_bits(uint32_t x)
{
    x = (x ^ x >> 16) * TN_FIRST_MIXER;
    x = (x ^ x >> 13) * TN_SECOND_MIXER;
    return x ^ x >> 16;
}

/* A multiple of 2^-24, from 0 up to but not including 1. */
static inline float tn_random(uint64_t counter, uint64_t key)
{
    uint32_t low = (uint32_t)counter + (uint32_t)key;
    uint32_t high = (uint32_t)(counter >> 32) * TN_GOLDEN_RATIO + (uint32_t)(key >> 32);
    return (float)(int32_t)(tn_mix_bits(tn_mix_bits(low) ^ high) >> 8) * 0x1p-24f;
}

/* A part of a key. Neighbouring numbers give unrelated parts. */
static inline int64_t tn_random_key_part(uint64_t number)
{
    uint32_t low = tn_mix_bits((uint32_t)number + TN_GOLDEN_RATIO),
             high = tn_mix_bits((uint32_t)(number >> 32) ^ low);
    return (int64_t)(((uint64_t)high << 32 | tn_mix_bits(low + high)) % TN_RANDOM_KEY_LIMIT);
}

#endif
