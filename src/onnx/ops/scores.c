/* From a classical model's raw scores to its outputs. The standard says little here, so the conventions are
 * ONNX Runtime's, which converters write their models for. */
#include <math.h>

#include "onnx/ops/classical.h"

tn_value tn_sample_rows(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_NUMBERS), 1, 2, "the input");
    return x->rank == 1 ? tn_unsqueeze(b, x, TN_AXIS(0)) : x;
}

/* ---- Transforms ---- */

tn_post_transform tn_attribute_post_transform(tn_builder *b, const tn_operation *op)
{
    static const char *const names[] = {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT", NULL};
    return (tn_post_transform)tn_attribute_choice(b, op, "post_transform", names);
}

/* √2·erfinv(y) for y = 2p - 1, by Winitzki's approximation, which ONNX's reference uses too:
 * erfinv(y)² = sqrt(m² - l/a) - m, where l = log(1 - y²) and m = 2/(πa) + l/2. */
static tn_value probit(tn_builder *b, tn_value p)
{
    const double a = 0.147;
    tn_value y = tn_binary_scalar(b, TN_SUB, tn_binary_scalar(b, TN_MUL, tn_cast(b, p, TN_F64), 2), 1);
    tn_value l = tn_unary(b, TN_LOG1P, tn_unary(b, TN_NEG, tn_binary(b, TN_MUL, y, y)));
    tn_value m = tn_binary_scalar(b, TN_ADD, tn_binary_scalar(b, TN_MUL, l, 0.5), 2 / (M_PI * a));
    tn_value m_squared = tn_binary(b, TN_MUL, m, m);
    tn_value root = tn_unary(b, TN_SQRT, tn_binary(b, TN_SUB, m_squared, tn_binary_scalar(b, TN_DIV, l, a)));
    tn_value size = tn_unary(b, TN_SQRT, tn_binary_scalar(b, TN_MUL, tn_binary(b, TN_SUB, root, m), 2));
    return tn_cast(b, tn_binary(b, TN_MUL, tn_unary(b, TN_SIGN, y), size), p->dtype);
}

/* A softmax in which a score of zero gets no share. */
static tn_value softmax_of_nonzeros(tn_builder *b, tn_value scores)
{
    tn_value is_zero = tn_binary_scalar(b, TN_LESS_EQUAL, tn_unary(b, TN_ABS, scores), 1e-7);
    return tn_softmax(b, tn_keep_where(b, tn_unary(b, TN_NOT, is_zero), scores, -INFINITY), TN_AXIS(1));
}

tn_value tn_apply_post_transform(tn_builder *b, tn_value scores, tn_post_transform transform)
{
    switch (transform) {
    case TN_POST_SOFTMAX: return tn_softmax(b, scores, TN_AXIS(1));
    case TN_POST_LOGISTIC: return tn_unary(b, TN_SIGMOID, scores);
    case TN_POST_SOFTMAX_ZERO: return softmax_of_nonzeros(b, scores);
    case TN_POST_PROBIT: return probit(b, scores);
    default: return scores;
    }
}

tn_value tn_transform_scores(tn_builder *b, tn_value scores, tn_post_transform transform)
{
    bool is_ignored = transform != TN_POST_PROBIT && tn_size_is(b->sizes, scores->dims[1], 1);
    return is_ignored ? scores : tn_apply_post_transform(b, scores, transform);
}

tn_value tn_binary_scores(tn_builder *b, tn_value score, bool is_probability, tn_post_transform transform)
{
    bool complements = is_probability && transform != TN_POST_LOGISTIC;
    tn_value other = complements ? tn_complement(b, score) : tn_unary(b, TN_NEG, score);
    tn_value both = tn_concat(b, (tn_value[]){other, score}, 2, 1);
    return transform == TN_POST_LOGISTIC || transform == TN_POST_PROBIT
               ? tn_transform_scores(b, both, transform)
               : both;
}

/* ---- Labels ---- */

static tn_value labels_at(tn_builder *b, tn_value column, tn_items labels)
{
    tn_value places = tn_squeeze(b, column, TN_AXIS(1));
    return tn_take_items(b, tn_items_vector(b, labels), places);
}

tn_value tn_best_labels(tn_builder *b, tn_value scores, tn_items labels)
{
    tn_shape shape = tn_shape_of(scores);
    tn_value is_best = tn_attains(b, scores, tn_reduce(b, TN_MAX, scores, TN_AXIS(1)));
    tn_value places = tn_keep_where(b, is_best, tn_coordinates(b, &shape, 1), labels.count - 1);
    return labels_at(b, tn_reduce(b, TN_MIN, places, TN_AXIS(1)), labels);
}

tn_value tn_binary_labels(tn_builder *b, tn_value score, double threshold, tn_items labels)
{
    tn_value is_second = tn_binary(b, TN_LESS, tn_real(b, score->dtype, threshold), score);
    return labels_at(b, tn_cast(b, is_second, TN_I64), labels);
}
