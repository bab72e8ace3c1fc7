/* The transpose of a convolution, which is both an operator and the gradient of a convolution's input. */
#ifndef TN_IR_TRANSPOSED_CONVOLUTION_H
#define TN_IR_TRANSPOSED_CONVOLUTION_H

#include "ir/builder.h"

/* x[n, in, ...] and filter[in, out / groups, kernel...] give [n, out, lengths...]. Along each spatial axis,
 * the result starts `skipped` elements after the first that a tap reaches, and goes on with zeros past the
 * last. The caller has checked that the operands fit. */
tn_value tn_convolve_transposed(tn_builder *b, tn_value x, tn_value filter, int64_t groups,
                                const int64_t *strides, const int64_t *dilations, const tn_size *skipped,
                                const tn_size *lengths);

/* Reshapes `count` axes from `axis` on into the given ones, which are known to fit. */
tn_value tn_regroup(tn_builder *b, tn_value x, int axis, int count, const tn_size *dims, int dim_count);

#endif
