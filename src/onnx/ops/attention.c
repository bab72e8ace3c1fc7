/* Attention and rotary embeddings. Attention is written out as products and a softmax, so that it meets the
 * same recogniser as every exporter's own spelling. */
#include <math.h>

#include "onnx/ops/ops.h"

/* The axes of a tensor that is split into heads. */
enum { BATCH, HEAD, POSITION, FEATURE };

/* Input `index` as [batch, heads, positions, features]. It may come as [batch, positions, heads·features],
 * with an attribute for the number of heads. */
static tn_value heads_input(tn_builder *b, const tn_operation *op, int index, const char *name,
                            const char *count_name)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_FLOATS), 3, 4, name);
    if (x->rank == 4)
        return x;
    int64_t count = tn_checked_range(b, tn_required_int(b, op, count_name), 1, INT32_MAX, count_name);
    tn_size heads = tn_size_constant(b->sizes, count);
    tn_size features = tn_exact_share(b, x->dims[2], heads, "the last axis must divide into the heads");
    return tn_swap_axes(b, tn_split_axis(b, x, 2, heads, features), HEAD, POSITION);
}

/* Sets the first output from `y`, which is split into heads, in the form that the first input has. */
static void set_heads_output(tn_builder *b, const tn_operation *op, tn_value y)
{
    if (tn_input(b, op, 0)->rank == 3)
        y = tn_merge_axes(b, tn_swap_axes(b, y, HEAD, POSITION), 2);
    tn_set_output(op, 0, y);
}

/* ---- Attention ---- */

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };

static tn_value after_past(tn_builder *b, tn_value past, tn_value x)
{
    if (!past)
        return x;
    return tn_concat(b, (tn_value[]){tn_checked_rank(b, past, 4, 4, "a past input"), x}, 2, POSITION);
}

/* Repeats each head of keys or values for the heads of `q` that share it. */
static tn_value share_heads(tn_builder *b, tn_value x, tn_value q)
{
    x = tn_require_dim(b, x, BATCH, q->dims[BATCH], "Q, K and V must have the same batch size");
    tn_size sharers = tn_exact_share(b, q->dims[HEAD], x->dims[HEAD],
                                     "the heads of Q must be a multiple of those of K and V");
    return tn_repeat(b, x, HEAD, sharers, true);
}

static tn_value scale_scores(tn_builder *b, const tn_operation *op, tn_value scores, tn_size features)
{
    const tn_onnx_attribute *stated = tn_attribute(b, op, "scale", TN_ATTRIBUTE_FLOAT);
    if (stated)
        return tn_binary_scalar(b, TN_MUL, scores, stated->floats[0]);
    tn_value scale = tn_reciprocal(b, tn_unary(b, TN_SQRT, tn_cast(b, tn_size_scalar(b, features), TN_F64)));
    return tn_binary(b, TN_MUL, scores, tn_cast(b, scale, scores->dtype));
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
    tn_size none[4] = {sizes->zero, sizes->zero, sizes->zero, sizes->zero}, after[4];
    memcpy(after, none, sizeof after);
    after[last] = tn_checked_length(b, tn_size_subtract(sizes, scores->dims[3], bias->dims[last]),
                                    "attn_mask must not cover more keys than there are");
    return tn_pad(b, bias, none, after, tn_real(b, bias->dtype, -INFINITY));
}

static tn_value hide_unless(tn_builder *b, tn_value shown, tn_value bias, tn_dtype dtype)
{
    return tn_keep_where(b, shown, bias ? bias : tn_real(b, dtype, 0), -INFINITY);
}

/* All that is added to scores[batch, heads, queries, keys], with -inf for hidden keys; or NULL. */
static tn_value bias_for(tn_builder *b, const tn_operation *op, tn_value scores)
{
    tn_value bias = tn_optional_input(op, MASK) ? mask_bias(b, op, scores) : NULL;
    if (tn_attribute_int(b, op, "is_causal", 0)) {
        tn_value past = tn_optional_input(op, PAST_KEY);
        tn_value queries = tn_unsqueeze(b, tn_iota(b, scores->dims[2]), TN_AXIS(1));
        if (past)
            queries = tn_binary(b, TN_ADD, queries, tn_size_scalar(b, past->dims[POSITION]));
        tn_value shown = tn_binary(b, TN_LESS_EQUAL, tn_iota(b, scores->dims[3]), queries);
        bias = hide_unless(b, shown, bias, scores->dtype);
    }
    if (tn_optional_input(op, KEY_COUNTS)) {
        tn_value counts = tn_checked_shape(b, tn_typed_input(b, op, KEY_COUNTS, TN_ON_INTEGERS),
                                           (tn_shape){1, {scores->dims[BATCH]}},
                                           "nonpad_kv_seqlen must be a vector with a length for each sample");
        counts = tn_unsqueeze(b, tn_cast(b, counts, TN_I64), tn_axes_between(1, 4));
        bias =
            hide_unless(b, tn_binary(b, TN_LESS, tn_iota(b, scores->dims[3]), counts), bias, scores->dtype);
    }
    tn_shape shape = tn_shape_of(scores);
    return bias ? tn_broadcast_to(b, bias, &shape) : NULL;
}

/* cap·tanh(scores / cap). That alone would bring a hidden key's -inf back to -cap. */
static tn_value cap_softly(tn_builder *b, tn_value scores, tn_value bias, double cap)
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
    if (!tn_optional_input(op, PAST_KEY) != !tn_optional_input(op, PAST_VALUE))
        tn_fail(b, TENON_INVALID_MODEL, "only one of past_key and past_value is given; give both or neither");
    k = after_past(b, tn_optional_input(op, PAST_KEY), k);
    v = after_past(b, tn_optional_input(op, PAST_VALUE), v);
    tn_set_output(op, 1, k);
    tn_set_output(op, 2, v);

    /* The node may ask for the scores at any of these stages. */
    enum { SCALED, BIASED, CAPPED, WEIGHTS };
    tn_value stages[WEIGHTS + 1];
    tn_value products = tn_matmul_wide(b, q, tn_swap_axes(b, share_heads(b, k, q), POSITION, FEATURE));
    stages[SCALED] = scale_scores(b, op, products, q->dims[FEATURE]);
    tn_value bias = bias_for(b, op, products);
    stages[BIASED] = bias ? tn_binary(b, TN_ADD, stages[SCALED], bias) : stages[SCALED];
    double cap = tn_attribute_float(b, op, "softcap", 0);
    stages[CAPPED] = cap > 0 ? cap_softly(b, stages[BIASED], bias, cap) : stages[BIASED];
    bool in_double = tn_attribute_int(b, op, "softmax_precision", 0) == TN_F64;
    tn_value weights =
        tn_softmax(b, in_double ? tn_cast(b, stages[CAPPED], TN_F64) : stages[CAPPED], TN_AXIS(3));

    /* A query with every key hidden gives zeros, as in PyTorch, rather than a NaN that would spread. */
    if (tn_optional_input(op, MASK) || tn_optional_input(op, KEY_COUNTS)) {
        tn_value undefined = tn_unary(b, TN_IS_NAN, weights);
        weights = tn_select(b, undefined, tn_real(b, weights->dtype, 0), weights);
    }
    stages[WEIGHTS] = weights;

    v = share_heads(b, v, q);
    set_heads_output(b, op, tn_cast(b, tn_matmul(b, tn_cast(b, weights, v->dtype), v), q->dtype));
    int64_t stage = tn_checked_range(b, tn_attribute_int(b, op, "qk_matmul_output_mode", SCALED), SCALED,
                                     WEIGHTS, "qk_matmul_output_mode");
    if (tn_wants_output(op, 3))
        tn_set_output(op, 3, tn_cast(b, stages[stage], q->dtype));
}

/* ---- RotaryEmbedding ---- */

/* The cosines or sines for each position of `x`, as [batch, 1, positions, pairs] or its broadcast. */
static tn_value angles_input(tn_builder *b, const tn_operation *op, int index, tn_value x, tn_size pairs)
{
    const char *name = index == 1 ? "cos_cache" : "sin_cache";
    tn_value table = tn_typed_input(b, op, index, TN_ON_FLOATS);
    if (tn_optional_input(op, 3)) {
        tn_value positions =
            tn_checked_rank(b, tn_typed_input(b, op, 3, TN_ON_INTEGERS), 2, 2, "position_ids");
        table = tn_take(b, tn_checked_rank(b, table, 2, 2, name), positions, 0);
    }
    table = tn_require_dim(b, tn_checked_rank(b, table, 3, 3, name), 2, pairs,
                           "the last axis of the caches must be half the rotated size");
    table =
        tn_broadcast_to(b, tn_widen(b, table), &(tn_shape){3, {x->dims[BATCH], x->dims[POSITION], pairs}});
    return tn_unsqueeze(b, table, TN_AXIS(HEAD));
}

/* Turns pairs of features by each position's angles. A pair is two neighbours if `interleaved`, and
 * otherwise one feature from each half. Features past `rotary_embedding_dim` pass through. */
static void lower_rotary_embedding(tn_builder *b, const tn_operation *op)
{
    tn_sizes *sizes = b->sizes;
    tn_value input = heads_input(b, op, 0, "the input", "num_heads"), x = tn_widen(b, input);
    int64_t stated = tn_checked_range(b, tn_attribute_int(b, op, "rotary_embedding_dim", 0), 0, INT32_MAX,
                                      "rotary_embedding_dim");
    tn_size rotated = stated ? tn_size_constant(sizes, stated) : x->dims[FEATURE];
    tn_size kept = tn_checked_length(b, tn_size_subtract(sizes, x->dims[FEATURE], rotated),
                                     "rotary_embedding_dim must not exceed the head size");
    tn_size pairs = tn_exact_share(b, rotated, tn_size_constant(sizes, 2), "the rotated size must be even");
    tn_value cosines = angles_input(b, op, 1, x, pairs), sines = angles_input(b, op, 2, x, pairs);

    bool interleaved = tn_attribute_int(b, op, "interleaved", 0);
    tn_value real = tn_slice(b, x, FEATURE, sizes->zero, 1 + interleaved, pairs);
    tn_value imaginary = tn_slice(b, x, FEATURE, interleaved ? sizes->one : pairs, 1 + interleaved, pairs);
    tn_value parts[2];
    parts[0] = tn_binary(b, TN_MUL, cosines, real);
    parts[0] = tn_binary(b, TN_SUB, parts[0], tn_binary(b, TN_MUL, sines, imaginary));
    parts[1] = tn_binary(b, TN_MUL, sines, real);
    parts[1] = tn_binary(b, TN_ADD, parts[1], tn_binary(b, TN_MUL, cosines, imaginary));
    for (int i = 0; interleaved && i < 2; i++)
        parts[i] = tn_unsqueeze(b, parts[i], TN_AXIS(FEATURE + 1));
    tn_value y = tn_concat(b, parts, 2, FEATURE + interleaved);
    if (interleaved)
        y = tn_merge_axes(b, y, FEATURE);
    if (!tn_size_is(sizes, kept, 0))
        y = tn_concat(b, (tn_value[]){y, tn_slice(b, x, FEATURE, rotated, 1, kept)}, 2, FEATURE);
    set_heads_output(b, op, tn_cast(b, y, input->dtype));
}

const tn_onnx_op tn_attention_ops[] = {
    {"Attention", 23, {3, 6}, lower_attention},
    {"Attention", 24, {3, 7}, lower_attention},
    {"RotaryEmbedding", 23, {3, 4}, lower_rotary_embedding},
    {0},
};
