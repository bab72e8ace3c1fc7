/* Attention and rotary embeddings. Attention is written out as products and a softmax, so that it meets the
 * same recogniser as every exporter's own spelling. */
#include "onnx/ops/attention.h"

#include <math.h>

tn_value tn_split_heads(tn_builder *b, tn_value x, tn_size heads)
{
    tn_size features = tn_exact_share(b, x->dims[2], heads, "the last axis must divide into the heads");
    return tn_swap_axes(b, tn_split_axis(b, x, 2, heads, features), TN_HEAD, TN_POSITION);
}

tn_value tn_join_heads(tn_builder *b, tn_value x)
{
    return tn_merge_axes(b, tn_swap_axes(b, x, TN_HEAD, TN_POSITION), 2);
}

/* Input `index` as [batch, heads, positions, features]. It may come as [batch, positions, heads·features],
 * with an attribute for the number of heads. */
static tn_value heads_input(tn_builder *b, const tn_operation *op, int index, const char *name,
                            const char *count_name)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_FLOATS), 3, 4, name);
    return x->rank == 4 ? x : tn_split_heads(b, x, tn_attribute_count(b, op, count_name));
}

/* Sets the first output from `y`, which is split into heads, in the form that the first input has. */
static void set_heads_output(tn_builder *b, const tn_operation *op, tn_value y)
{
    tn_set_output(op, 0, tn_input(b, op, 0)->rank == 3 ? tn_join_heads(b, y) : y);
}

/* ---- Attention ---- */

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };

bool tn_has_both(tn_builder *b, const tn_operation *op, int first, const char *names)
{
    bool has_first = tn_optional_input(op, first);
    if (has_first != (tn_optional_input(op, first + 1) != NULL))
        tn_fail(b, TENON_INVALID_MODEL, "only one of %s is given; give both or neither", names);
    return has_first;
}

tn_value tn_after_past(tn_builder *b, tn_value past, tn_value x)
{
    return tn_concat(b, (tn_value[]){tn_checked_rank(b, past, 4, 4, "a past input"), x}, 2, TN_POSITION);
}

/* Repeats each head of keys or values for the heads of `q` that share it. */
static tn_value share_heads(tn_builder *b, tn_value x, tn_value q)
{
    x = tn_require_dim(b, x, TN_BATCH, q->dims[TN_BATCH], "Q, K and V must have the same batch size");
    tn_size sharers = tn_exact_share(b, q->dims[TN_HEAD], x->dims[TN_HEAD],
                                     "the heads of Q must be a multiple of those of K and V");
    return tn_repeat(b, x, TN_HEAD, sharers, true);
}

tn_value tn_scores(tn_builder *b, tn_value q, tn_value k, const float *stated_scale)
{
    tn_value scores = tn_matmul_wide(b, q, tn_swap_axes(b, share_heads(b, k, q), TN_POSITION, TN_FEATURE));
    if (stated_scale)
        return tn_binary_scalar(b, TN_MUL, scores, *stated_scale);
    tn_value features = tn_cast(b, tn_size_scalar(b, q->dims[TN_FEATURE]), TN_F64);
    tn_value scale = tn_reciprocal(b, tn_unary(b, TN_SQRT, features));
    return tn_binary(b, TN_MUL, scores, tn_cast(b, scale, scores->dtype));
}

tn_value tn_weigh_values(tn_builder *b, tn_value weights, tn_value v)
{
    v = share_heads(b, v, weights);
    return tn_matmul(b, tn_cast(b, weights, v->dtype), v);
}

/* The mask as an addend to the scores. From opset 24 it may stop short, which hides the other keys. */
static tn_value mask_bias(tn_builder *b, const tn_operation *op, tn_value scores)
{
    tn_sizes *sizes = b->sizes;
    tn_value mask = tn_checked_rank(b, tn_input(b, op, MASK), 1, 4, "attn_mask");
    tn_value bias = mask->dtype == TN_BOOL ? tn_keep_where(b, mask, tn_real(b, scores->dtype, 0), -INFINITY)
                                           : tn_cast(b, mask, scores->dtype);
    int last = bias->rank - 1;
    if (op->opset < 24 || tn_size_ask_equal(sizes, bias->dims[last], scores->dims[3]))
        return bias;
    tn_size missing = tn_checked_length(b, tn_size_subtract(sizes, scores->dims[3], bias->dims[last]),
                                        "attn_mask must not cover more keys than there are");
    return tn_pad_axis_with(b, bias, last, sizes->zero, missing, tn_real(b, bias->dtype, -INFINITY));
}

tn_value tn_hide_unless(tn_builder *b, tn_value shown, tn_value bias, tn_dtype dtype)
{
    return tn_keep_where(b, shown, bias ? bias : tn_real(b, dtype, 0), -INFINITY);
}

tn_value tn_is_causal(tn_builder *b, tn_value scores, tn_size past_length)
{
    tn_value queries = tn_unsqueeze(b, tn_iota(b, scores->dims[2]), TN_AXIS(1));
    if (!tn_size_is(b->sizes, past_length, 0))
        queries = tn_binary(b, TN_ADD, queries, tn_size_scalar(b, past_length));
    return tn_binary(b, TN_LESS_EQUAL, tn_iota(b, scores->dims[3]), queries);
}

/* All that is added to scores[batch, heads, queries, keys], with -inf for hidden keys; or NULL. */
static tn_value bias_for(tn_builder *b, const tn_operation *op, tn_value scores)
{
    tn_value bias = tn_optional_input(op, MASK) ? mask_bias(b, op, scores) : NULL;
    if (tn_attribute_int(b, op, "is_causal", 0)) {
        tn_value past = tn_optional_input(op, PAST_KEY);
        tn_value shown = tn_is_causal(b, scores, past ? past->dims[TN_POSITION] : b->sizes->zero);
        bias = tn_hide_unless(b, shown, bias, scores->dtype);
    }
    if (tn_optional_input(op, KEY_COUNTS)) {
        tn_value counts = tn_checked_shape(b, tn_typed_input(b, op, KEY_COUNTS, TN_ON_INTEGERS),
                                           (tn_shape){1, {scores->dims[TN_BATCH]}},
                                           "nonpad_kv_seqlen must be a vector with a length for each sample");
        counts = tn_unsqueeze(b, tn_cast(b, counts, TN_I64), tn_axes_between(1, 4));
        bias = tn_hide_unless(b, tn_binary(b, TN_LESS, tn_iota(b, scores->dims[3]), counts), bias,
                              scores->dtype);
    }
    tn_shape shape = tn_shape_of(scores);
    return bias ? tn_broadcast_to(b, bias, &shape) : NULL;
}

tn_value tn_cap_softly(tn_builder *b, tn_value scores, tn_value bias, double cap)
{
    scores = tn_unary(b, TN_TANH, tn_binary_scalar(b, TN_DIV, scores, cap));
    scores = tn_binary_scalar(b, TN_MUL, scores, cap);
    return bias ? tn_select(b, tn_binary_scalar(b, TN_EQUAL, bias, -INFINITY), bias, scores) : scores;
}

/* softmax(scale·Q·Kᵀ + bias)·V. The scores stay in at least float32. */
static void lower_attention(tn_builder *b, const tn_operation *op)
{
    tn_value q = heads_input(b, op, QUERY, "Q", "q_num_heads");
    tn_value k = heads_input(b, op, KEY, "K", "kv_num_heads"),
             v = heads_input(b, op, VALUE, "V", "kv_num_heads");
    if (tn_has_both(b, op, PAST_KEY, "past_key and past_value")) {
        k = tn_after_past(b, tn_input(b, op, PAST_KEY), k);
        v = tn_after_past(b, tn_input(b, op, PAST_VALUE), v);
    }
    tn_set_output(op, 1, k);
    tn_set_output(op, 2, v);

    /* The node may ask for the scores at any of these stages. */
    enum { SCALED, BIASED, CAPPED, WEIGHTS };
    tn_value stages[WEIGHTS + 1];
    const tn_onnx_attribute *scale = tn_attribute(b, op, "scale", TN_ATTRIBUTE_FLOAT);
    stages[SCALED] = tn_scores(b, q, k, scale ? scale->floats : NULL);
    tn_value bias = bias_for(b, op, stages[SCALED]);
    stages[BIASED] = bias ? tn_binary(b, TN_ADD, stages[SCALED], bias) : stages[SCALED];
    double cap = tn_attribute_float(b, op, "softcap", 0);
    stages[CAPPED] = cap > 0 ? tn_cap_softly(b, stages[BIASED], bias, cap) : stages[BIASED];
    bool in_double = tn_attribute_int(b, op, "softmax_precision", 0) == TN_F64;
    tn_value weights =
        tn_softmax(b, in_double ? tn_cast(b, stages[CAPPED], TN_F64) : stages[CAPPED], TN_AXIS(3));

    /* A query with every key hidden gives zeros, as in PyTorch, rather than a NaN that would spread. */
    if (tn_optional_input(op, MASK) || tn_optional_input(op, KEY_COUNTS)) {
        tn_value undefined = tn_unary(b, TN_IS_NAN, weights);
        weights = tn_select(b, undefined, tn_real(b, weights->dtype, 0), weights);
    }
    stages[WEIGHTS] = weights;

    set_heads_output(b, op, tn_cast(b, tn_weigh_values(b, weights, v), q->dtype));
    int64_t stage = tn_checked_range(b, tn_attribute_int(b, op, "qk_matmul_output_mode", SCALED), SCALED,
                                     WEIGHTS, "qk_matmul_output_mode");
    if (tn_wants_output(op, 3))
        tn_set_output(op, 3, tn_cast(b, stages[stage], q->dtype));
}

/* ---- RotaryEmbedding ---- */

tn_size tn_rotated_pairs(tn_builder *b, const tn_operation *op, tn_value x)
{
    int64_t stated = tn_checked_range(b, tn_attribute_int(b, op, "rotary_embedding_dim", 0), 0, INT32_MAX,
                                      "rotary_embedding_dim");
    return tn_exact_share(b, stated ? tn_size_constant(b->sizes, stated) : x->dims[TN_FEATURE],
                          tn_size_constant(b->sizes, 2), "the rotated size must be even");
}

/* Cosines or sines as [batch, 1, positions, pairs]. */
static tn_value angles_for(tn_builder *b, tn_value angles, tn_value x, tn_size pairs)
{
    angles = tn_require_dim(b, angles, 2, pairs, "the last axis of the caches must be half the rotated size");
    angles = tn_broadcast_to(b, tn_widen(b, angles),
                             &(tn_shape){3, {x->dims[TN_BATCH], x->dims[TN_POSITION], pairs}});
    return tn_unsqueeze(b, angles, TN_AXIS(TN_HEAD));
}

tn_value tn_rotate(tn_builder *b, tn_value input, tn_value cosines, tn_value sines, tn_size pairs,
                   bool interleaved)
{
    tn_sizes *sizes = b->sizes;
    tn_value x = tn_widen(b, input);
    tn_size rotated = tn_size_times(sizes, pairs, 2);
    tn_size kept = tn_checked_length(b, tn_size_subtract(sizes, x->dims[TN_FEATURE], rotated),
                                     "rotary_embedding_dim must not exceed the head size");
    cosines = angles_for(b, cosines, x, pairs);
    sines = angles_for(b, sines, x, pairs);

    tn_value real = tn_slice(b, x, TN_FEATURE, sizes->zero, 1 + interleaved, pairs);
    tn_value imaginary = tn_slice(b, x, TN_FEATURE, interleaved ? sizes->one : pairs, 1 + interleaved, pairs);
    tn_value parts[2];
    parts[0] = tn_binary(b, TN_MUL, cosines, real);
    parts[0] = tn_binary(b, TN_SUB, parts[0], tn_binary(b, TN_MUL, sines, imaginary));
    parts[1] = tn_binary(b, TN_MUL, sines, real);
    parts[1] = tn_binary(b, TN_ADD, parts[1], tn_binary(b, TN_MUL, cosines, imaginary));
    for (int i = 0; interleaved && i < 2; i++)
        parts[i] = tn_unsqueeze(b, parts[i], TN_AXIS(TN_FEATURE + 1));
    tn_value y = tn_concat(b, parts, 2, TN_FEATURE + interleaved);
    if (interleaved)
        y = tn_merge_axes(b, y, TN_FEATURE);
    if (!tn_size_is(sizes, kept, 0))
        y = tn_concat(b, (tn_value[]){y, tn_slice(b, x, TN_FEATURE, rotated, 1, kept)}, 2, TN_FEATURE);
    return tn_cast(b, y, input->dtype);
}

/* The cosines or sines for each position. */
static tn_value angles_input(tn_builder *b, const tn_operation *op, int index, const char *name)
{
    tn_value table = tn_typed_input(b, op, index, TN_ON_FLOATS);
    if (!tn_optional_input(op, 3))
        return tn_checked_rank(b, table, 3, 3, name);
    tn_value positions = tn_checked_rank(b, tn_typed_input(b, op, 3, TN_ON_INTEGERS), 2, 2, "position_ids");
    return tn_take(b, tn_checked_rank(b, table, 2, 2, name), positions, 0);
}

static void lower_rotary_embedding(tn_builder *b, const tn_operation *op)
{
    tn_value x = heads_input(b, op, 0, "the input", "num_heads");
    tn_size pairs = tn_rotated_pairs(b, op, x);
    tn_value cosines = angles_input(b, op, 1, "cos_cache"), sines = angles_input(b, op, 2, "sin_cache");
    set_heads_output(b, op,
                     tn_rotate(b, x, cosines, sines, pairs, tn_attribute_int(b, op, "interleaved", 0)));
}

const tn_onnx_op tn_attention_ops[] = {
    {"Attention", 23, {3, 6}, lower_attention},
    {"Attention", 24, {3, 7}, lower_attention},
    {"RotaryEmbedding", 23, {3, 4}, lower_rotary_embedding},
    {0},
};
