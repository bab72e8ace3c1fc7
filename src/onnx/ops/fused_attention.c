/* ONNX Runtime's attention and rotary embedding. Like the standard's, attention is written out as products
 * and a softmax for the recogniser to find. */
#include "onnx/ops/attention.h"
#include "onnx/ops/fused.h"
#include "onnx/ops/quantized_arithmetic.h"

/* ---- What the forms of attention share ---- */

/* Q, K and V are split into heads, and K and V include the past. The masks may be NULL. */
typedef struct attention {
    tn_value q, k, v;
    tn_size past_length;
    tn_value mask, bias;
} attention;

static tn_value optional_typed_input(tn_builder *b, const tn_operation *op, int index, unsigned kinds)
{
    return tn_optional_input(op, index) ? tn_typed_input(b, op, index, kinds) : NULL;
}

/* Which keys a vector shows. It has an end for each sample. Then may come a start for each; or else two lists
 * of the samples' offsets, for kernels that need them. */
static tn_value keys_in_range(tn_builder *b, tn_value bounds, tn_value scores)
{
    tn_sizes *sizes = b->sizes;
    tn_size batch = scores->dims[TN_BATCH], twice = tn_size_times(sizes, batch, 2);
    tn_size length = tn_size_if_equal(sizes, bounds->dims[0], twice, twice, batch);
    tn_size longest = tn_size_plus(sizes, tn_size_times(sizes, batch, 3), 2);
    bounds = tn_require_dim(b, bounds, 0, tn_size_if_equal(sizes, bounds->dims[0], longest, longest, length),
                            "a mask of one axis must have batch, 2*batch or 3*batch + 2 items");
    bounds = tn_slice(b, bounds, 0, sizes->zero, 1, length);
    bounds = tn_unsqueeze(b, tn_cast(b, bounds, TN_I64), tn_axes_between(1, 4));
    tn_value keys = tn_iota(b, scores->dims[3]);
    tn_value shown = tn_binary(b, TN_LESS, keys, tn_slice(b, bounds, 0, sizes->zero, 1, batch));
    if (tn_size_equal(sizes, length, batch))
        return shown;
    /* If the batch's size comes from data, only the run can tell whether there are starts. */
    tn_value starts = tn_slice(b, tn_pad_axis(b, bounds, 0, sizes->zero, batch), 0, batch, 1, batch);
    return tn_binary(b, TN_AND, shown, tn_binary(b, TN_LESS_EQUAL, starts, keys));
}

/* The mask as an addend to the scores. It is finite, so a query with every key masked sees them all. */
static tn_value mask_bias(tn_builder *b, const tn_operation *op, tn_value mask, tn_value scores)
{
    if (mask->rank == 4)
        tn_fail(b, TENON_UNSUPPORTED,
                "the mask is %s, and Tenon takes up to 3 axes; pass it as attention_bias",
                tn_describe(b, mask));
    tn_value shown;
    if (tn_checked_rank(b, mask, 1, 3, "the mask")->rank == 1) {
        shown = keys_in_range(b, mask, scores);
    } else {
        shown = tn_binary(b, TN_LESS, tn_integer(b, mask->dtype, 0), mask);
        shown = tn_unsqueeze(b, shown, tn_axes_between(1, 5 - mask->rank));
    }
    double hidden = tn_attribute_float(b, op, "mask_filter_value", -10000);
    return tn_keep_where(b, shown, tn_real(b, scores->dtype, 0), hidden);
}

/* The last query sees every key, even where the new keys outnumber the queries. */
static tn_value earlier_keys(tn_builder *b, tn_value scores, tn_size past_length)
{
    tn_size count = scores->dims[2];
    tn_value shown = tn_is_causal(b, scores, past_length);
    if (tn_size_equal(b->sizes, tn_size_add(b->sizes, past_length, count), scores->dims[3]))
        return shown;
    tn_value last = tn_size_scalar(b, tn_size_plus(b->sizes, count, -1));
    return tn_binary(b, TN_OR, shown,
                     tn_unsqueeze(b, tn_binary(b, TN_EQUAL, tn_iota(b, count), last), TN_AXIS(1)));
}

static tn_value biased_scores(tn_builder *b, const tn_operation *op, const attention *a)
{
    float scale = tn_attribute_float(b, op, "scale", 0);
    tn_value scores = tn_scores(b, a->q, a->k, scale != 0 ? &scale : NULL);
    tn_shape shape = tn_shape_of(scores);
    tn_value bias = a->mask ? mask_bias(b, op, a->mask, scores) : NULL;
    if (a->bias) {
        tn_value added = tn_cast(b, tn_checked_rank(b, a->bias, 4, 4, "attention_bias"), scores->dtype);
        bias = bias ? tn_binary(b, TN_ADD, bias, added) : added;
    }
    if (tn_attribute_int(b, op, "unidirectional", 0))
        bias = tn_hide_unless(b, earlier_keys(b, scores, a->past_length), bias, scores->dtype);
    return bias ? tn_binary(b, TN_ADD, scores, tn_broadcast_to(b, bias, &shape)) : scores;
}

static tn_value attend(tn_builder *b, tn_value scores, tn_value v)
{
    return tn_join_heads(b, tn_weigh_values(b, tn_softmax(b, scores, TN_AXIS(3)), v));
}

static void join_past(tn_builder *b, attention *a, tn_value keys, tn_value values)
{
    a->k = tn_after_past(b, keys, a->k);
    a->v = tn_after_past(b, values, a->v);
    a->past_length = keys->dims[TN_POSITION];
}

/* ---- Attention and QAttention, which project their input to Q, K and V ---- */

static void split_projection(tn_builder *b, const tn_operation *op, tn_value projected, attention *a)
{
    tn_sizes *sizes = b->sizes;
    tn_integer_operand stated = tn_attribute_integers(b, op, "qkv_hidden_sizes");
    if (stated.given)
        tn_check_count(b, stated.count, 3, "qkv_hidden_sizes");
    tn_size widths[3], total = sizes->zero;
    for (int i = 0; i < 3; i++) {
        widths[i] =
            stated.given
                ? tn_size_constant(sizes, tn_checked_range(b, stated.items[i], 1, INT32_MAX, "a hidden size"))
                : tn_size_floor_divide(sizes, projected->dims[2], tn_size_constant(sizes, 3));
        total = tn_size_add(sizes, total, widths[i]);
    }
    tn_require_equal(b, projected->dims[2], total,
                     "the weights must have the columns of Q, K and V together");
    tn_size start = sizes->zero, heads = tn_attribute_count(b, op, "num_heads");
    tn_value *parts[] = {&a->q, &a->k, &a->v};
    for (int i = 0; i < 3; i++) {
        *parts[i] = tn_split_heads(b, tn_slice(b, projected, 2, start, 1, widths[i]), heads);
        start = tn_size_add(sizes, start, widths[i]);
    }
}

/* The past and the present are keys and values, stacked. */
static void attend_to_projection(tn_builder *b, const tn_operation *op, tn_value projected, attention a,
                                 tn_value past)
{
    tn_refuse_attribute(b, op, "do_rotary");
    tn_refuse_attribute(b, op, "past_present_share_buffer");
    split_projection(b, op, projected, &a);
    if (past) {
        past = tn_require_dim(b, tn_checked_rank(b, past, 5, 5, "past"), 0, tn_size_constant(b->sizes, 2),
                              "past must stack keys and values");
        tn_value keys = tn_pick(b, past, 0, b->sizes->zero);
        join_past(b, &a, keys, tn_pick(b, past, 0, b->sizes->one));
    }
    tn_set_output(op, 0, attend(b, biased_scores(b, op, &a), a.v));
    if (tn_wants_output(op, 1)) {
        tn_value present[2] = {tn_unsqueeze(b, a.k, TN_AXIS(0))};
        present[1] = tn_unsqueeze(b, a.v, TN_AXIS(0));
        tn_set_output(op, 1, tn_concat(b, present, 2, 0));
    }
}

static void lower_attention(tn_builder *b, const tn_operation *op)
{
    enum { INPUT, WEIGHTS, BIAS, MASK, PAST, SCORE_BIAS, PAST_LENGTH };
    tn_refuse_input(b, op, PAST_LENGTH, "past_sequence_length");
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, INPUT, TN_ON_FLOATS), 3, 3, "the input");
    tn_value projected = tn_matmul_wide(b, x, tn_checked_rank(b, tn_input(b, op, WEIGHTS), 2, 2, "weights"));
    attention a = {.past_length = b->sizes->zero,
                   .mask = optional_typed_input(b, op, MASK, TN_ON_INTEGERS),
                   .bias = optional_typed_input(b, op, SCORE_BIAS, TN_ON_FLOATS)};
    attend_to_projection(b, op, tn_cast(b, tn_add_bias(b, op, BIAS, projected), x->dtype), a,
                         tn_optional_input(op, PAST));
}

static void lower_quantized_attention(tn_builder *b, const tn_operation *op)
{
    enum { INPUT, WEIGHTS, BIAS, INPUT_SCALE, WEIGHT_SCALE, MASK, INPUT_ZERO, WEIGHT_ZERO, PAST };
    tn_quantized x = tn_quantized_input(b, op, INPUT, INPUT_SCALE, INPUT_ZERO);
    tn_quantized weights = tn_quantized_input(b, op, WEIGHTS, WEIGHT_SCALE, WEIGHT_ZERO);
    tn_checked_rank(b, x.values, 3, 3, "the input");
    tn_checked_rank(b, weights.values, 2, 2, "weights");
    tn_value projected = tn_add_bias(b, op, BIAS, tn_scaled_matmul(b, x, weights));
    attention a = {.past_length = b->sizes->zero, .mask = optional_typed_input(b, op, MASK, TN_ON_INTEGERS)};
    attend_to_projection(b, op, tn_cast(b, projected, tn_input(b, op, INPUT_SCALE)->dtype), a,
                         tn_optional_input(op, PAST));
}

/* ---- MultiHeadAttention ---- */

enum {
    QUERY,
    KEY,
    VALUE,
    INPUT_BIAS,
    KEY_MASK,
    ATTENTION_BIAS,
    PAST_KEY,
    PAST_VALUE,
    PAST_COUNT,
    INDIRECTION
};

/* Q, K or V, split into heads. The last one that is given may hold the later ones too, as [batch, positions,
 * heads, operands, features]. */
static tn_value heads_operand(tn_builder *b, const tn_operation *op, int which)
{
    int last = tn_optional_input(op, VALUE) ? VALUE : tn_optional_input(op, KEY) ? KEY : QUERY;
    tn_value x = tn_typed_input(b, op, (int)tn_min(which, last), TN_ON_FLOATS);
    tn_size heads = tn_attribute_count(b, op, "num_heads");
    if (which >= last && last != VALUE) {
        x = tn_require_dim(b, tn_checked_rank(b, x, 5, 5, "a packed input"), 3,
                           tn_size_constant(b->sizes, 3 - last),
                           "a packed input must hold all that is left out");
        x = tn_swap_axes(b, tn_pick(b, x, 3, tn_size_constant(b->sizes, which - last)), TN_HEAD, TN_POSITION);
    } else if (tn_checked_rank(b, x, 3, which == QUERY ? 3 : 4, "Q, K or V")->rank == 3) {
        x = tn_split_heads(b, x, heads);
    }
    return tn_require_dim(b, x, TN_HEAD, heads, "an input that is split into heads must have num_heads");
}

/* The bias is those of Q, K and V, joined. Keys and values that come as a cache already hold theirs. */
static void add_input_biases(tn_builder *b, const tn_operation *op, attention *a)
{
    tn_sizes *sizes = b->sizes;
    tn_value *parts[] = {&a->q, &a->k, &a->v};
    tn_size starts[4] = {sizes->zero};
    for (int i = 0; i < 3; i++)
        starts[i + 1] =
            tn_size_add(sizes, starts[i],
                        tn_size_multiply(sizes, (*parts[i])->dims[TN_HEAD], (*parts[i])->dims[TN_FEATURE]));
    tn_value bias = tn_checked_shape(b, tn_input(b, op, INPUT_BIAS), (tn_shape){1, {starts[3]}},
                                     "bias must be a vector with the hidden sizes of Q, K and V together");
    for (int i = 0; i < 3; i++) {
        tn_value x = *parts[i], given = tn_optional_input(op, i);
        if (given && given->rank == 4)
            continue;
        tn_value own = tn_slice(b, bias, 0, starts[i], 1, tn_size_subtract(sizes, starts[i + 1], starts[i]));
        own = tn_reshape(b, own, &(tn_shape){3, {x->dims[TN_HEAD], sizes->one, x->dims[TN_FEATURE]}});
        *parts[i] = tn_binary(b, TN_ADD, x, own);
    }
}

static void lower_multi_head_attention(tn_builder *b, const tn_operation *op)
{
    tn_refuse_input(b, op, PAST_COUNT, "past_sequence_length");
    tn_refuse_input(b, op, INDIRECTION, "cache_indirection");
    attention a = {.past_length = b->sizes->zero,
                   .mask = optional_typed_input(b, op, KEY_MASK, TN_ON_INTEGERS),
                   .bias = optional_typed_input(b, op, ATTENTION_BIAS, TN_ON_FLOATS)};
    a.q = heads_operand(b, op, QUERY);
    a.k = heads_operand(b, op, KEY);
    a.v = heads_operand(b, op, VALUE);
    if (tn_optional_input(op, INPUT_BIAS))
        add_input_biases(b, op, &a);
    if (tn_has_both(b, op, PAST_KEY, "past_key and past_value"))
        join_past(b, &a, tn_input(b, op, PAST_KEY), tn_input(b, op, PAST_VALUE));
    tn_value scores = biased_scores(b, op, &a);
    tn_set_output(op, 0, attend(b, scores, a.v));
    tn_set_output(op, 1, a.k);
    tn_set_output(op, 2, a.v);
    if (tn_wants_output(op, 3))
        tn_set_output(op, 3, tn_cast(b, scores, a.q->dtype));
}

/* ---- RotaryEmbedding ---- */

static void lower_rotary_embedding(tn_builder *b, const tn_operation *op)
{
    enum { INPUT, POSITIONS, COSINES, SINES };
    tn_refuse_attribute(b, op, "is_packed_batching");
    tn_value input = tn_checked_rank(b, tn_typed_input(b, op, INPUT, TN_ON_FLOATS), 3, 4, "the input"),
             x = input;
    if (x->rank == 3 &&
        (tn_attribute_int(b, op, "num_heads", 0) || tn_attribute_int(b, op, "rotary_embedding_dim", 0))) {
        x = tn_split_heads(b, x, tn_attribute_count(b, op, "num_heads"));
    } else if (x->rank == 3) {
        tn_size pairs = tn_checked_rank(b, tn_input(b, op, COSINES), 2, 2, "cos_cache")->dims[1];
        x = tn_split_heads(
            b, x,
            tn_exact_share(b, x->dims[2], tn_size_times(b->sizes, pairs, 2),
                           "without num_heads, twice the caches' width must divide the input's"));
    }
    tn_value positions =
        tn_checked_rank(b, tn_typed_input(b, op, POSITIONS, TN_ON_INTEGERS), 0, 2, "position_ids");
    if (positions->rank < 2) {
        tn_value first = tn_cast(b, tn_checked_scalar(b, positions, "a first position"), TN_I64);
        positions =
            tn_unsqueeze(b, tn_binary(b, TN_ADD, tn_iota(b, x->dims[TN_POSITION]), first), TN_AXIS(0));
    }
    positions = tn_require_dim(b, positions, 1, x->dims[TN_POSITION],
                               "position_ids must have an item for each token");
    tn_value cosines = tn_look_up_rows(b, op, COSINES, positions),
             sines = tn_look_up_rows(b, op, SINES, positions);
    x = tn_rotate(b, x, cosines, sines, tn_rotated_pairs(b, op, x),
                  tn_attribute_int(b, op, "interleaved", 0));
    tn_set_output(op, 0, input->rank == 3 ? tn_join_heads(b, x) : x);
}

const tn_onnx_op tn_fused_attention_ops[] = {
    {"Attention", 1, {2, 7}, lower_attention, .domain = TN_MICROSOFT},
    {"GroupQueryAttention", 1, {7, 17}, tn_lower_group_query_attention, .domain = TN_MICROSOFT},
    {"MultiHeadAttention", 1, {1, 10}, lower_multi_head_attention, .domain = TN_MICROSOFT},
    {"QAttention", 1, {5, 9}, lower_quantized_attention, .domain = TN_MICROSOFT},
    {"RotaryEmbedding", 1, {4, 4}, lower_rotary_embedding, .domain = TN_MICROSOFT},
    {0},
};
