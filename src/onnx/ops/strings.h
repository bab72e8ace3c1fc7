/* What the operators on strings share, among themselves and with other families. */
#ifndef TN_ONNX_OPS_STRINGS_H
#define TN_ONNX_OPS_STRINGS_H

#include "base/regex.h"
#include "onnx/ops/ops.h"

/* ONNX's Cast from strings to a computed type, or from a computed type to strings, on the host. Text that is
 * no number fails the run. A float is written with the fewest digits that read back as the same value. */
tn_value tn_cast_strings(tn_builder *b, tn_value x, tn_dtype dtype);

/* A required input that must be a tensor of strings. */
tn_value tn_string_input(tn_builder *b, const tn_operation *op, int index);

/* Compiles a pattern of the current node's. */
const tn_regex *tn_checked_regex(tn_builder *b, const char *pattern);

static inline int64_t tn_count_of(const tenon_tensor *tensor)
{
    return tn_element_count(tensor->rank, tensor->shape);
}

/* In tokens.c and ngrams.c. */
void tn_lower_string_split(tn_builder *b, const tn_operation *op);
void tn_lower_tokenizer(tn_builder *b, const tn_operation *op);
void tn_lower_tfidf_vectorizer(tn_builder *b, const tn_operation *op);

#endif
