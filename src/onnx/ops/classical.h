/* What the operators of ai.onnx.ml share. They keep their weights and tables in attributes. */
#ifndef TN_ONNX_OPS_CLASSICAL_H
#define TN_ONNX_OPS_CLASSICAL_H

#include "onnx/ops/strings.h"

/* ---- Lists in attributes (lists.c) ---- */

/* An attribute that is absent gives no items. */
typedef struct tn_items {
    const char *name;
    tn_dtype dtype;
    int count;
    const void *data; /* lives as long as the model; a tensor's may be at any byte address */
} tn_items;

tn_items tn_float_items(tn_builder *b, const tn_operation *op, const char *name);
tn_items tn_integer_items(tn_builder *b, const tn_operation *op, const char *name);
tn_items tn_string_items(tn_builder *b, const tn_operation *op, const char *name);

/* The elements of a tensor of strings or of a computed type. */
tn_items tn_tensor_items(tn_builder *b, const tn_operation *op, const char *name);

/* Whichever has items. It is an error if both have. */
tn_items tn_either_items(tn_builder *b, tn_items first, tn_items second);

/* The one that has items, of attributes of strings, of integers and, unless its name is NULL, of floats. */
tn_items tn_required_items(tn_builder *b, const tn_operation *op, const char *strings, const char *integers,
                           const char *floats);

/* `items`, which must be `count` many. */
tn_items tn_counted_items(tn_builder *b, tn_items items, int64_t count);

const char *tn_string_item(tn_items items, int64_t index);

/* An item of a list of numbers, converted. */
double tn_real_item(tn_items items, int64_t index);
int64_t tn_integer_item(tn_items items, int64_t index);

/* As a vector, which is coded if they are strings. */
tn_value tn_items_vector(tn_builder *b, tn_items items);

/* For each element of `x`, the int64 place of the last key that equals it, or else the number of keys. NaN
 * equals NaN. `x` must have the keys' type, or both must be integers, or both floats. */
tn_value tn_look_up(tn_builder *b, tn_value x, tn_items keys);

/* tn_take() along a vector that may be coded. */
tn_value tn_take_items(tn_builder *b, tn_value vector, tn_value places);

/* ---- Samples and scores (scores.c) ---- */

/* The first input as [samples, features]. A vector is one sample. */
tn_value tn_sample_rows(tn_builder *b, const tn_operation *op);

/* Numbered as TreeEnsemble does. */
typedef enum tn_post_transform {
    TN_POST_NONE,
    TN_POST_SOFTMAX,
    TN_POST_LOGISTIC,
    TN_POST_SOFTMAX_ZERO,
    TN_POST_PROBIT
} tn_post_transform;

tn_post_transform tn_attribute_post_transform(tn_builder *b, const tn_operation *op);

/* Of scores[samples, columns]. The second is for the operators before TreeEnsemble, in which only the probit
 * changes a single column. */
tn_value tn_apply_post_transform(tn_builder *b, tn_value scores, tn_post_transform transform);
tn_value tn_transform_scores(tn_builder *b, tn_value scores, tn_post_transform transform);

/* The two columns that ONNX Runtime gives for a binary classifier's score[samples, 1]. The first comes from
 * 1 - score if `is_probability`, and from -score otherwise, or if the transform is the logistic. */
tn_value tn_binary_scores(tn_builder *b, tn_value score, bool is_probability, tn_post_transform transform);

/* For each row: the label of the first greatest score; and the second label if the only score is above
 * `threshold`, or else the first. */
tn_value tn_best_labels(tn_builder *b, tn_value scores, tn_items labels);
tn_value tn_binary_labels(tn_builder *b, tn_value score, double threshold, tn_items labels);

/* ---- Pairs of classes (pairwise.c) ---- */

/* float32[samples, classes], from chances[samples, pairs] that the first class of each pair beats the second.
 */
tn_value tn_couple_pairs(tn_builder *b, tn_value chances, int64_t classes);

#endif
