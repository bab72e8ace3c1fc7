/* The discrete Fourier transform, as matrix products. */
#ifndef TN_ONNX_OPS_FOURIER_H
#define TN_ONNX_OPS_FOURIER_H

#include "onnx/ops/positions.h"

/* Squares of places, and a few times the length, must fit in 64 bits. */
#define TN_LONGEST_TRANSFORM ((int64_t)1 << 30)

typedef struct tn_transform {
    tn_size length;  /* from 1 to TN_LONGEST_TRANSFORM */
    tn_size bins;    /* how many of the first results are wanted */
    int parts;       /* of each result: 2, or 1 for the real part alone */
    bool is_inverse; /* which only turns the other way, and does not divide by the length */
} tn_transform;

/* x[rows, 1 or 2, count], of float32 or float64, gives [rows, parts, bins]. If `count` is less than the
 * length, the rest are zeros. */
tn_value tn_fourier_transform(tn_builder *b, tn_value x, tn_transform transform);

/* cos(2π · steps / period), for int64 steps that are not negative and a period that 4 divides.
 * Its zeros and extremes are exact. */
tn_value tn_cosine_of_fraction(tn_builder *b, tn_value steps, tn_size period, tn_dtype dtype);

#endif
