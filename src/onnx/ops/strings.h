/* What the operators on strings share with other families. */
#ifndef TN_ONNX_OPS_STRINGS_H
#define TN_ONNX_OPS_STRINGS_H

#include "onnx/ops/ops.h"

/* ONNX's Cast from strings to a computed type, or from a computed type to strings, on the host. Text that is
 * no number fails the run. A float is written with the fewest digits that read back as the same value. */
tn_value tn_cast_strings(tn_builder *b, tn_value x, tn_dtype dtype);

#endif
