/* Functions over float32 arrays that the compiler cannot vectorise by itself.
 *
 * Arrays need no alignment, nothing past `count` is touched, and `out` may be `in`. An element's result
 * does not depend on its position. NaN, infinities, signed zeros and subnormals behave as in C's libm. */
#ifndef TN_DEVICE_CPU_VECTOR_MATH_H
#define TN_DEVICE_CPU_VECTOR_MATH_H

#include <stdint.h>

typedef void tn_vector_function(float *out, const float *in, int64_t count);

typedef struct tn_vector_math {
    /* Within 3 units in the last place. log is correctly rounded at powers of two, where models that
     * truncate it to choose a bucket depend on the last bit. */
    tn_vector_function *exp, *log, *tanh, *erf, *sigmoid, *sin, *cos;

    /* Narrowing rounds to nearest even. The 16-bit arrays may lie at any byte address. */
    void (*widen_f16)(float *out, const void *in, int64_t count);
    void (*widen_bf16)(float *out, const void *in, int64_t count);
    void (*narrow_f16)(void *out, const float *in, int64_t count);
    void (*narrow_bf16)(void *out, const float *in, int64_t count);

    /* Of no elements: 0, -inf and +inf. Any NaN makes the result NaN. */
    float (*sum)(const float *in, int64_t count);
    float (*max)(const float *in, int64_t count);
    float (*min)(const float *in, int64_t count);

    /* The heart of a softmax: writes exp(in - shift), within 4 units in the last place, and returns the sum.
     * No element may exceed `shift`. That takes long enough to hide a read from memory, so it also prefetches
     * as many bytes from `ahead`, which may be any address. */
    float (*sum_exponentials)(float *out, const float *in, float shift, uintptr_t ahead, int64_t count);

    /* tn_random() of 64-bit counters, which may lie at any byte address. */
    void (*random)(float *out, const void *counters, uint64_t key, int64_t count);
} tn_vector_math;

#endif
