/* One thread's part in measuring the machine's peaks. It is compiled for the processor at hand. */
#include <stddef.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef long words __attribute__((vector_size(VECTOR_BYTES)));

/* Returns how many float32 multiply-adds it did. The chains are independent, to hide their latency,
 * and all in registers. */
size_t multiply_add(size_t rounds)
{
    volatile floats unknown = (floats){0} + 0.5f;
    floats factor = unknown, term = unknown, chains[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        chains[i] = unknown;
    for (size_t round = 0; round < rounds; round++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++)
            chains[i] = chains[i] * factor + term;
    }
    for (int i = 0; i < CHAINS; i++)
        unknown = chains[i];
    return rounds * CHAINS * (VECTOR_BYTES / sizeof(float));
}

/* Reads aligned memory as so many streams side by side, and returns how many bytes that was. */
size_t read_memory(const words *memory, size_t bytes, size_t streams)
{
    enum { STEP = 256 / VECTOR_BYTES };
    /* An odd length keeps the streams out of each other's cache sets. */
    size_t length = ((bytes / VECTOR_BYTES / STEP / streams - 2) | 1) * STEP;
    words sum = {0};
    for (size_t at = 0; at < length; at += STEP)
        for (size_t stream = 0; stream < streams; stream++)
            for (int i = 0; i < STEP; i++)
                sum ^= memory[stream * length + at + i];
    volatile words kept = sum;
    (void)kept;
    return length * streams * VECTOR_BYTES;
}
