/* The numbers of ir/random.h, a vector at a time. Counters are kept as the two halves that are hashed, since
 * 64-bit lanes would halve the speed. */
#ifndef TN_DEVICE_CPU_ISA_RANDOM_H
#define TN_DEVICE_CPU_ISA_RANDOM_H

#include "device/cpu/isa/vector.h"
#include "ir/random.h"

typedef struct random_lanes {
    vector_bits low, high; /* with the key added */
    uint32_t low_key;
} random_lanes;

/* Lane i counts from first + i · stride. */
TEMPLATE random_lanes start_random(uint64_t first, uint64_t stride, uint64_t key)
{
    uint32_t low[LANES], high[LANES];
    for (int lane = 0; lane < LANES; lane++, first += stride) {
        low[lane] = (uint32_t)first + (uint32_t)key;
        high[lane] = (uint32_t)(first >> 32) * TN_GOLDEN_RATIO + (uint32_t)(key >> 32);
    }
    return (random_lanes){(vector_bits)vector_load(low), (vector_bits)vector_load(high), (uint32_t)key};
}

TEMPLATE vector_bits mix_lanes(vector_bits x)
{
    x = (x ^ x >> 16) * TN_FIRST_MIXER;
    x = (x ^ x >> 13) * TN_SECOND_MIXER;
    return x ^ x >> 16;
}

TEMPLATE vector random_of(vector_bits low, vector_bits high)
{
    vector_bits bits = mix_lanes(mix_lanes(low) ^ high);
    return __builtin_convertvector((vector_integers)(bits >> 8), vector) * 0x1p-24f;
}

/* Gives each lane's number, and counts on by one. */
TEMPLATE vector next_random(random_lanes *lanes)
{
    vector numbers = random_of(lanes->low, lanes->high);
    lanes->low += 1;
    lanes->high += (vector_bits)(lanes->low == lanes->low_key) & TN_GOLDEN_RATIO;
    return numbers;
}

#endif
