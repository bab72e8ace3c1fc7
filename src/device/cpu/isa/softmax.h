/* The steps of a running softmax that the attention routines take. */
#ifndef TN_DEVICE_CPU_ISA_SOFTMAX_H
#define TN_DEVICE_CPU_ISA_SOFTMAX_H

#include <float.h>
#include <math.h>

#include "device/cpu/heavy.h"
#include "device/cpu/isa/matrix.h"
#include "device/cpu/isa/polynomial.h"

/* A running maximum starts here and not at -inf, so that subtracting it from a score of -inf is not NaN. */
#define LEAST_MAXIMUM (-FLT_MAX)

/* What some biases hold. Keys with no BIAS_SHOWS are skipped, and with no BIAS_CHANGES nothing is added. */
enum { BIAS_SHOWS = 1, BIAS_CHANGES = 2 };

static inline int summarise_bias(const float *bias, int64_t vectors, int64_t stride)
{
    vector_bits shows = {0}, changes = {0};
    for (int64_t i = 0; i < vectors; i++) {
        vector_bits bits = (vector_bits)vector_load(bias + i * stride);
        shows |= bits ^ (vector_bits)vector_of(-INFINITY);
        changes |= bits & ~SIGN_BIT;
    }
    return (vector_any_bits(shows) ? BIAS_SHOWS : 0) | (vector_any_bits(changes) ? BIAS_CHANGES : 0);
}

/* A bias of -inf wins even over a score of NaN or +inf. */
TEMPLATE vector add_bias(vector score, vector bias)
{
    return vector_select(vector_differs(bias, vector_of(-INFINITY)), score + bias, bias);
}

/* Divides weighted sums by the total of their weights. */
typedef struct normaliser {
    vector_mask is_defined;
    vector factor, undefined;
} normaliser;

/* `total` is 0 if every key was hidden, and NaN after a score of NaN or +inf. */
TEMPLATE normaliser normaliser_for(const tn_attention *attention, vector total)
{
    float undefined = attention->nan_weights_are_zero || attention->keys == 0 ? 0 : NAN;
    return (normaliser){vector_less(vector_zero(), total), 1 / total, vector_of(undefined)};
}

TEMPLATE vector normalise(vector sums, normaliser by)
{
    return vector_select(by.is_defined, sums * by.factor, by.undefined);
}

/* [position, feature] */
static inline tn_matrix head_matrix(tn_dtype dtype, const tn_heads *heads, int64_t batch, int64_t head)
{
    int64_t offset = batch * heads->batch_stride + head * heads->head_stride;
    return (tn_matrix){(const char *)heads->data + offset * element_bytes(dtype), dtype,
                       heads->position_stride, 1};
}

#endif
