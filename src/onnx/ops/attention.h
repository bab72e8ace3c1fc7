/* The parts that the standard's attention and ONNX Runtime's are both made of. */
#ifndef TN_ONNX_OPS_ATTENTION_H
#define TN_ONNX_OPS_ATTENTION_H

#include "onnx/ops/ops.h"

/* The axes of a tensor that is split into heads. */
enum { TN_BATCH, TN_HEAD, TN_POSITION, TN_FEATURE };

/* From [batch, positions, heads·features], and back. */
tn_value tn_split_heads(tn_builder *b, tn_value x, tn_size heads);
tn_value tn_join_heads(tn_builder *b, tn_value x);

/* Whether input `first` and the next are given. One alone is an error, which calls them `names`. */
bool tn_has_both(tn_builder *b, const tn_operation *op, int first, const char *names);

tn_value tn_after_past(tn_builder *b, tn_value past, tn_value x);

/* scale·Q·Kᵀ, as [batch, heads, queries, keys] in at least float32. The scale is 1 / sqrt(features) unless it
 * is stated. Here and in weights·V, neighbouring heads may share a head of keys and values. */
tn_value tn_scores(tn_builder *b, tn_value q, tn_value k, const float *stated_scale);
tn_value tn_weigh_values(tn_builder *b, tn_value weights, tn_value v);

/* bool[queries, keys]: whether the key comes no later than the query, which follows the past. */
tn_value tn_is_causal(tn_builder *b, tn_value scores, tn_size past_length);

/* The bias, or 0 if it is NULL, with -inf where a key is not shown. */
tn_value tn_hide_unless(tn_builder *b, tn_value shown, tn_value bias, tn_dtype dtype);

/* cap·tanh(scores / cap). That alone would bring a hidden key's -inf back to -cap, so it takes the bias that
 * the scores already hold, or NULL. */
tn_value tn_cap_softly(tn_builder *b, tn_value scores, tn_value bias, double cap);

/* Half of the attribute rotary_embedding_dim, or else of the features. */
tn_size tn_rotated_pairs(tn_builder *b, const tn_operation *op, tn_value x);

/* Turns pairs of features by each position's angles, which are [batch, positions, pairs] or its broadcast. A
 * pair is two neighbours if `interleaved`, and otherwise one from each half. Later features pass through. */
tn_value tn_rotate(tn_builder *b, tn_value input, tn_value cosines, tn_value sines, tn_size pairs,
                   bool interleaved);

#endif
