/* ONNX Runtime's GroupQueryAttention.
 *
 * Its caches are buffers, of which each sample fills a part that only the data gives: seqlens_k is the count
 * of its tokens, the new ones included, less 1. If the new tokens are as many as total_sequence_length, they
 * are a first prompt, which has no past and may be padded on the right. */
#include "onnx/ops/attention.h"
#include "onnx/ops/fused.h"

enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_PLACES,
    TOTAL_LENGTH,
    COSINES,
    SINES,
    POSITION_IDS,
    BIAS,
    SINKS,
    FIRST_REFUSED
};

/* Where the new tokens belong. The tensors are int64 [batch, 1, 1, 1]. */
typedef struct placement {
    tn_size total;     /* of the keys that any sample may read */
    tn_size capacity;  /* of the present caches */
    tn_value is_first; /* a bool scalar */
    tn_value past_lengths, last_places;
} placement;

static void refuse_options(tn_builder *b, const tn_operation *op)
{
    static const char *const inputs[] = {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight",
                                         "query_seqlens"};
    for (int i = 0; i < TN_COUNT_OF(inputs); i++)
        tn_refuse_input(b, op, FIRST_REFUSED + i, inputs[i]);
    tn_refuse_attribute(b, op, "qk_output");
    tn_refuse_attribute(b, op, "sliding_window_cache");
    if (strcmp(tn_attribute_string(b, op, "k_quant_type", "NONE"), "NONE") != 0 ||
        strcmp(tn_attribute_string(b, op, "v_quant_type", "NONE"), "NONE") != 0)
        tn_fail(b, TENON_UNSUPPORTED, "Tenon does not support quantized caches; export them as floats");
}

/* Q, K and V, split into heads. Without K and V, the query holds all three. */
static void read_operands(tn_builder *b, const tn_operation *op, tn_value *operands)
{
    tn_sizes *sizes = b->sizes;
    tn_size shared = tn_attribute_count(b, op, "kv_num_heads");
    tn_size heads[] = {tn_attribute_count(b, op, "num_heads"), shared, shared}, start = sizes->zero;
    tn_size all_heads = tn_size_add(sizes, heads[QUERY], tn_size_times(sizes, shared, 2));
    bool is_packed = !tn_has_both(b, op, KEY, "key and value");
    for (int i = QUERY; i <= VALUE; i++) {
        tn_value x =
            tn_checked_rank(b, tn_typed_input(b, op, is_packed ? QUERY : i, TN_ON_FLOATS), 3, 3, "Q, K or V");
        x = tn_split_heads(b, x, is_packed ? all_heads : heads[i]);
        operands[i] = is_packed ? tn_slice(b, x, TN_HEAD, start, 1, heads[i]) : x;
        start = tn_size_add(sizes, start, heads[i]);
        tn_shape shape = tn_shape_of(operands[QUERY]);
        shape.dims[TN_HEAD] = heads[i];
        operands[i] =
            tn_require_shape(b, operands[i], &shape, "Q, K and V must have the same tokens and head size");
    }
}

static placement read_placement(tn_builder *b, const tn_operation *op, tn_value q)
{
    tn_sizes *sizes = b->sizes;
    tn_size count = q->dims[TN_POSITION], held = sizes->zero;
    if (tn_has_both(b, op, PAST_KEY, "past_key and past_value"))
        held = tn_checked_rank(b, tn_input(b, op, PAST_KEY), 4, 4, "past_key")->dims[TN_POSITION];
    tn_size total = tn_size_input(b, op, TOTAL_LENGTH, "total_sequence_length");
    tn_size longest_past = tn_checked_length(b, tn_size_subtract(sizes, total, count),
                                             "total_sequence_length must count the new tokens too");
    placement p = {.total = tn_size_add(sizes, longest_past, count)};
    p.capacity = tn_size_max(sizes, held, p.total);
    p.is_first = tn_binary_scalar(b, TN_EQUAL, tn_size_scalar(b, longest_past), 0);

    tn_value lasts = tn_cast(b, tn_typed_input(b, op, LAST_PLACES, TN_ON_INTEGERS), TN_I64);
    p.last_places =
        tn_reshape(b, lasts, &(tn_shape){4, {q->dims[TN_BATCH], sizes->one, sizes->one, sizes->one}});
    tn_value lengths = tn_binary(b, TN_SUB, p.last_places, tn_size_scalar(b, tn_size_plus(sizes, count, -1)));
    p.past_lengths = tn_select(b, p.is_first, tn_integer(b, TN_I64, 0), lengths);
    /* Layers share their lengths, and so one read-back. */
    if (!tn_size_is(sizes, longest_past, 0))
        tn_require_elements_up_to(
            b, p.past_lengths, tn_size_min(sizes, held, longest_past),
            "the past that seqlens_k implies must fit past_key and total_sequence_length");
    return p;
}

/* [batch, 1, tokens, 1]: the place of each new token in its sample. */
static tn_value token_places(tn_builder *b, const placement *p, tn_size count)
{
    return tn_binary(b, TN_ADD, p->past_lengths, tn_unsqueeze(b, tn_iota(b, count), TN_AXIS(1)));
}

static void rotate(tn_builder *b, const tn_operation *op, const placement *p, tn_value *operands)
{
    tn_sizes *sizes = b->sizes;
    tn_shape tokens = {2, {operands[QUERY]->dims[TN_BATCH], operands[QUERY]->dims[TN_POSITION]}};
    tn_value positions = tn_reshape(b, token_places(b, p, tokens.dims[1]), &tokens);
    if (tn_optional_input(op, POSITION_IDS)) {
        tn_value given = tn_cast(b, tn_typed_input(b, op, POSITION_IDS, TN_ON_INTEGERS), TN_I64);
        given = tn_checked_shape(b, given, tokens, "position_ids must have an item for each token");
        /* A first prompt counts on from the very first of them. */
        tn_value first = given;
        for (int axis = 0; axis < 2; axis++)
            first =
                tn_slice(b, first, axis, sizes->zero, 1, tn_size_min(sizes, tokens.dims[axis], sizes->one));
        positions = tn_binary(b, TN_ADD, positions, tn_broadcast_to(b, first, &tokens));
        positions = tn_select(b, p->is_first, positions, given);
    }
    tn_value cosines = tn_look_up_rows(b, op, COSINES, positions),
             sines = tn_look_up_rows(b, op, SINES, positions);
    bool interleaved = tn_attribute_int(b, op, "rotary_interleaved", 0);
    for (int i = QUERY; i <= KEY; i++)
        operands[i] = tn_rotate(b, operands[i], cosines, sines, cosines->dims[2], interleaved);
}

/* `x` with `count` more places on an axis, which hold zeros. */
static tn_value extended(tn_builder *b, tn_value x, int axis, tn_size count)
{
    return tn_pad_axis(b, x, axis, b->sizes->zero, count);
}

static tn_value extended_to(tn_builder *b, tn_value x, tn_size length)
{
    tn_size room = tn_size_subtract(b->sizes, length, x->dims[TN_POSITION]);
    return extended(b, x, TN_POSITION,
                    tn_checked_length(b, room, "past_key and past_value must be equally long"));
}

/* Each sample's past, then its new tokens, then zeros. */
static tn_value present_cache(tn_builder *b, const placement *p, tn_value past, tn_value fresh)
{
    tn_size count = fresh->dims[TN_POSITION];
    if (!past || tn_size_equal(b->sizes, p->total, count))
        return extended_to(b, fresh, p->capacity);
    tn_shape shape = tn_shape_of(fresh);
    shape.dims[TN_POSITION] = tn_checked_rank(b, past, 4, 4, "a past input")->dims[TN_POSITION];
    past = tn_require_shape(b, past, &shape, "the past must have the batch and the heads of K and V");
    past = extended_to(b, past, p->capacity);

    tn_value places = tn_unsqueeze(b, tn_iota(b, p->capacity), TN_AXIS(1));
    tn_value offsets = tn_binary(b, TN_SUB, places, p->past_lengths);
    tn_value rows = tn_binary_scalar(b, TN_MAX, offsets, 0);
    rows = tn_binary(b, TN_MIN, rows, tn_size_scalar(b, count));
    shape = tn_shape_of(past);
    fresh = tn_gather(b, extended(b, fresh, TN_POSITION, b->sizes->one),
                      (int[]){TN_BATCH, TN_HEAD, TN_INDEXED, TN_FEATURE}, &rows, &shape, false);
    return tn_select(b, tn_binary_scalar(b, TN_LESS, offsets, 0), past, fresh);
}

static tn_value shown_keys(tn_builder *b, const tn_operation *op, const placement *p, tn_value scores)
{
    bool is_causal = tn_checked_range(b, tn_attribute_int(b, op, "causal", 1), 0, 1, "causal");
    int64_t window = tn_checked_range(b, tn_attribute_int(b, op, "local_window_size", -1), -1,
                                      is_causal ? INT32_MAX : -1, "local_window_size");
    if (window == 0)
        tn_fail(b, TENON_INVALID_MODEL, "local_window_size is 0, which shows no key; use -1 for no window");
    tn_value keys = tn_iota(b, scores->dims[3]);
    tn_value last = is_causal ? token_places(b, p, scores->dims[2]) : p->last_places;
    tn_value shown = tn_binary(b, TN_LESS_EQUAL, keys, tn_binary(b, TN_MIN, last, p->last_places));
    if (window < 0)
        return shown;
    tn_value is_near = tn_binary(b, TN_LESS, tn_binary_scalar(b, TN_SUB, last, (double)window), keys);
    return tn_binary(b, TN_AND, shown, is_near);
}

static bool has_sinks(tn_builder *b, const tn_operation *op)
{
    return tn_optional_input(op, SINKS) || tn_attribute_int(b, op, "smooth_softmax", -1) == 1;
}

/* A sink adds a term to the softmax's sum and nothing to the result. So it is one more key, whose key and
 * value are zeros and whose bias is the sink, and attention stays one step. */
static tn_value keys_to_read(tn_builder *b, const tn_operation *op, const placement *p, tn_value cache)
{
    cache = tn_slice(b, cache, TN_POSITION, b->sizes->zero, 1, p->total);
    return has_sinks(b, op) ? extended(b, cache, TN_POSITION, b->sizes->one) : cache;
}

static tn_value bias_for(tn_builder *b, const tn_operation *op, const placement *p, tn_value scores)
{
    tn_shape shape = tn_shape_of(scores);
    tn_value bias = NULL;
    if (tn_optional_input(op, BIAS)) {
        bias = tn_checked_rank(b, tn_typed_input(b, op, BIAS, TN_ON_FLOATS), 4, 4, "attention_bias");
        bias = tn_require_dim(b, bias, 3, p->total, "attention_bias must cover total_sequence_length");
        bias = has_sinks(b, op) ? extended(b, bias, 3, b->sizes->one) : bias;
        bias = tn_broadcast_to(b, tn_cast(b, bias, scores->dtype), &shape);
    }
    bias = tn_hide_unless(b, shown_keys(b, op, p, scores), bias, scores->dtype);
    if (!has_sinks(b, op))
        return bias;
    tn_value sinks = tn_real(b, scores->dtype, 0), total = tn_size_scalar(b, p->total);
    if (tn_optional_input(op, SINKS)) {
        sinks = tn_cast(b, tn_typed_input(b, op, SINKS, TN_ON_FLOATS), scores->dtype);
        sinks = tn_per_channel(b, sinks, scores, "head_sink must be a vector with a value for each head");
    }
    return tn_select(b, tn_binary(b, TN_EQUAL, tn_iota(b, scores->dims[3]), total), sinks, bias);
}

void tn_lower_group_query_attention(tn_builder *b, const tn_operation *op)
{
    refuse_options(b, op);
    tn_value operands[VALUE + 1];
    read_operands(b, op, operands);
    placement p = read_placement(b, op, operands[QUERY]);
    if (tn_attribute_int(b, op, "do_rotary", 0))
        rotate(b, op, &p, operands);
    for (int i = KEY; i <= VALUE; i++) {
        tn_value cache = present_cache(b, &p, tn_optional_input(op, PAST_KEY + i - KEY), operands[i]);
        tn_set_output(op, i, cache);
        operands[i] = keys_to_read(b, op, &p, cache);
    }

    float scale = tn_attribute_float(b, op, "scale", 0), cap = tn_attribute_float(b, op, "softcap", 0);
    tn_value scores = tn_scores(b, operands[QUERY], operands[KEY], scale != 0 ? &scale : NULL);
    if (cap > 0)
        scores = tn_cap_softly(b, scores, NULL, cap);
    scores = tn_binary(b, TN_ADD, scores, bias_for(b, op, &p, scores));
    tn_value weights = tn_softmax(b, scores, TN_AXIS(3));

    /* The window of a prompt's padding may hold no token. A NaN there would spread through later layers. */
    if (tn_attribute_int(b, op, "local_window_size", -1) > 0) {
        tn_value undefined = tn_unary(b, TN_IS_NAN, weights);
        weights = tn_select(b, undefined, tn_real(b, weights->dtype, 0), weights);
    }
    tn_set_output(op, 0, tn_join_heads(b, tn_weigh_values(b, weights, operands[VALUE])));
}
