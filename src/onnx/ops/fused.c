/* The norms, activations and products that ONNX Runtime's optimiser fuses. Here they are taken apart again,
 * for Tenon's own fusion. 16-bit floats are widened first, and rounded once at the end. */
#include "onnx/ops/fused.h"

tn_value tn_feature_input(tn_builder *b, const tn_operation *op, int index, tn_value x)
{
    tn_size features = tn_checked_rank(b, x, 1, TN_MAX_RANK, "the input")->dims[x->rank - 1];
    tn_value vector =
        tn_checked_shape(b, tn_typed_input(b, op, index, TN_ON_FLOATS), (tn_shape){1, {features}},
                         "a bias or a gain must be a vector with a value for each feature");
    return tn_cast(b, vector, x->dtype);
}

tn_value tn_add_bias(tn_builder *b, const tn_operation *op, int index, tn_value x)
{
    return tn_optional_input(op, index) ? tn_binary(b, TN_ADD, x, tn_feature_input(b, op, index, x)) : x;
}

tn_value tn_look_up_rows(tn_builder *b, const tn_operation *op, int index, tn_value ids)
{
    tn_value table = tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_FLOATS), 2, 2, "a table");
    tn_shape shape = {3, {ids->dims[0], ids->dims[1], table->dims[1]}};
    ids = tn_unsqueeze(b, ids, TN_AXIS(2));
    return tn_widen(b, tn_gather(b, table, (int[]){TN_INDEXED, 2}, &ids, &shape, false));
}

static tn_value wide_input(tn_builder *b, const tn_operation *op, int index)
{
    return tn_widen(b, tn_typed_input(b, op, index, TN_ON_FLOATS));
}

/* Sets an output, in the type of input `like`. */
static void set_rounded(tn_builder *b, const tn_operation *op, int index, tn_value y, int like)
{
    tn_set_output(op, index, tn_cast(b, y, tn_input(b, op, like)->dtype));
}

/* With the operand in x's type. */
static tn_value apply(tn_builder *b, tn_function function, tn_value x, tn_value operand)
{
    return tn_apply_to(b, function, x, tn_cast(b, operand, x->dtype));
}

/* ---- Norms ---- */

enum { SIMPLIFIED, CENTRED };

typedef struct norm {
    tn_axes axes;
    double epsilon;
    bool centred;
} norm;

static norm last_axis_norm(tn_builder *b, const tn_operation *op, tn_value x)
{
    return (norm){TN_AXIS(x->rank - 1), tn_attribute_float(b, op, "epsilon", 1e-12f), op->variant == CENTRED};
}

static tn_value normalized(tn_builder *b, tn_value x, norm n)
{
    return tn_normalize(b, x, n.axes, n.epsilon, n.centred);
}

/* Outputs the mean that the norm takes away, unless `mean_index` is 0, and the factor that it then applies.
 */
static void set_statistics(tn_builder *b, const tn_operation *op, tn_value x, norm n, tn_dtype dtype,
                           int mean_index, int factor_index)
{
    if (!(mean_index && tn_wants_output(op, mean_index)) && !tn_wants_output(op, factor_index))
        return;
    tn_value mean = tn_mean(b, x, n.axes);
    tn_shape shape = tn_shape_of(mean);
    if (mean_index)
        tn_set_output(op, mean_index, n.centred ? tn_cast(b, mean, dtype) : tn_zeros(b, dtype, &shape));
    tn_value deviation = n.centred ? tn_binary(b, TN_SUB, x, mean) : x;
    tn_set_output(op, factor_index, tn_cast(b, tn_inverse_spread(b, deviation, n.axes, n.epsilon), dtype));
}

/* Unlike the standard's, these give the type of their scale. */
static void lower_layer_normalization(tn_builder *b, const tn_operation *op)
{
    tn_dtype stash = tn_stash_type(b, op);
    tn_value x = wide_input(b, op, 0);
    x = stash == TN_F64 ? tn_cast(b, x, stash) : x;
    norm n = {tn_axes_between(tn_attribute_axis(b, op, -1, x->rank), x->rank),
              tn_attribute_float(b, op, "epsilon", 1e-5f), op->variant == CENTRED};
    tn_value y = normalized(b, x, n);
    y = apply(b, TN_MUL, y, wide_input(b, op, 1));
    set_rounded(b, op, 0, tn_optional_input(op, 2) ? apply(b, TN_ADD, y, wide_input(b, op, 2)) : y, 1);
    set_statistics(b, op, x, n, stash, n.centred, 1 + n.centred);
}

/* The norm of input + skip + bias. The simplified form has no beta. */
static void lower_skip_layer_normalization(tn_builder *b, const tn_operation *op)
{
    enum { INPUT, SKIP, GAMMA, BETA };
    tn_value sum = tn_checked_rank(b, wide_input(b, op, INPUT), 1, TN_MAX_RANK, "the input");
    norm n = last_axis_norm(b, op, sum);
    sum = tn_add_bias(b, op, BETA + n.centred, apply(b, TN_ADD, sum, wide_input(b, op, SKIP)));
    tn_value y = normalized(b, sum, n);
    y = tn_binary(b, TN_MUL, y, tn_feature_input(b, op, GAMMA, y));
    set_rounded(b, op, 0, n.centred ? tn_add_bias(b, op, BETA, y) : y, INPUT);
    set_statistics(b, op, sum, n, TN_F32, 1, 2);
    set_rounded(b, op, 3, sum, INPUT);
}

/* An integer input with an element for each token. */
static tn_value token_input(tn_builder *b, const tn_operation *op, int index, tn_shape tokens)
{
    tn_value x = tn_checked_rank(b, tn_typed_input(b, op, index, TN_ON_INTEGERS), 2, 2, "a tensor of ids");
    return tn_broadcast_to(b, x, &tokens);
}

/* The norm of the sum of each token's embeddings. */
static void lower_embed_layer_normalization(tn_builder *b, const tn_operation *op)
{
    enum { WORD_IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, GAMMA, BETA, MASK, POSITION_IDS };
    tn_value ids = tn_checked_rank(b, tn_typed_input(b, op, WORD_IDS, TN_ON_INTEGERS), 2, 2, "input_ids");
    tn_shape tokens = tn_shape_of(ids);
    tn_value sum = tn_look_up_rows(b, op, WORDS, ids);
    ids = tn_optional_input(op, POSITION_IDS) ? token_input(b, op, POSITION_IDS, tokens)
                                              : tn_coordinates(b, &tokens, 1);
    sum = apply(b, TN_ADD, sum, tn_look_up_rows(b, op, POSITIONS, ids));
    if (tn_optional_input(op, SEGMENT_IDS) || tn_optional_input(op, SEGMENTS))
        sum =
            apply(b, TN_ADD, sum, tn_look_up_rows(b, op, SEGMENTS, token_input(b, op, SEGMENT_IDS, tokens)));
    tn_value y = normalized(b, sum, last_axis_norm(b, op, sum));
    y = tn_binary(b, TN_MUL, y, tn_feature_input(b, op, GAMMA, y));
    set_rounded(b, op, 0, tn_add_bias(b, op, BETA, y), WORDS);
    set_rounded(b, op, 2, sum, WORDS);

    tn_value mask =
        tn_optional_input(op, MASK) ? token_input(b, op, MASK, tokens) : tn_zeros(b, TN_I32, &tokens);
    tn_value ones = tn_cast(b, tn_binary_scalar(b, TN_EQUAL, mask, 1), TN_I32);
    tn_set_output(op, 1, tn_squeeze(b, tn_reduce(b, TN_ADD, ones, TN_AXIS(1)), TN_AXIS(1)));
}

/* GroupNorm, and SkipGroupNorm, which first adds a skip and a bias. */
static void lower_group_norm(tn_builder *b, const tn_operation *op)
{
    enum { INPUT, GAMMA, BETA, SKIP, BIAS };
    int channel = tn_attribute_int(b, op, "channels_last", 1) ? 3 : 1;
    tn_value x = tn_move_axis(b, tn_checked_rank(b, wide_input(b, op, INPUT), 4, 4, "the input"), channel, 3);
    if (tn_optional_input(op, SKIP)) {
        tn_value skip = wide_input(b, op, SKIP);
        skip = skip->rank == 2 ? tn_unsqueeze(b, skip, tn_axes_between(1, 3))
                               : tn_move_axis(b, tn_checked_rank(b, skip, 4, 4, "skip"), channel, 3);
        x = tn_add_bias(b, op, BIAS, apply(b, TN_ADD, x, skip));
        set_rounded(b, op, 1, tn_move_axis(b, x, 3, channel), INPUT);
    }
    tn_size groups = tn_attribute_count(b, op, "groups");
    tn_size members = tn_exact_share(b, x->dims[3], groups, "the channels must be a multiple of groups");
    norm n = {TN_AXIS(1) | TN_AXIS(2) | TN_AXIS(4), tn_attribute_float(b, op, "epsilon", 1e-5f), true};
    tn_value y = tn_merge_axes(b, normalized(b, tn_split_axis(b, x, 3, groups, members), n), 3);
    y = tn_add_bias(b, op, BETA, tn_binary(b, TN_MUL, y, tn_feature_input(b, op, GAMMA, y)));
    if (tn_checked_range(b, tn_required_int(b, op, "activation"), 0, 1, "activation"))
        y = tn_find_activation("Swish")->apply(b, y, 1, 0);
    set_rounded(b, op, 0, tn_move_axis(b, y, 3, channel), INPUT);
}

/* ---- Activations ---- */

enum { BY_ERF, BY_TANH };

static tn_value gelu(tn_builder *b, const tn_operation *op, tn_value x)
{
    const char *form[] = {op->variant == BY_TANH ? "tanh" : "none"};
    tn_onnx_attribute approximate = {
        .name = "approximate", .kind = TN_ATTRIBUTE_STRING, .count = 1, .strings = form};
    tn_onnx_node node = *op->node;
    node.attributes = &approximate;
    node.attribute_count = 1;
    return tn_delegate(b, &(tn_operation){&node, .scope = op->scope}, "Gelu", 20, &x, 1);
}

static void lower_gelu(tn_builder *b, const tn_operation *op)
{
    set_rounded(b, op, 0, gelu(b, op, tn_add_bias(b, op, 1, wide_input(b, op, 0))), 0);
}

static void lower_quick_gelu(tn_builder *b, const tn_operation *op)
{
    double alpha = tn_attribute_float(b, op, "alpha", 1.702f);
    set_rounded(b, op, 0, tn_find_activation("Swish")->apply(b, wide_input(b, op, 0), alpha, 0), 0);
}

/* After the bias, the first half of the features times the Gelu of the second. */
static void lower_bias_split_gelu(tn_builder *b, const tn_operation *op)
{
    tn_value x = wide_input(b, op, 0);
    x = tn_binary(b, TN_ADD, x, tn_feature_input(b, op, 1, x));
    int last = x->rank - 1;
    tn_size half =
        tn_exact_share(b, x->dims[last], tn_size_constant(b->sizes, 2), "the last axis must be even");
    tn_value gate = gelu(b, op, tn_slice(b, x, last, half, 1, half));
    set_rounded(b, op, 0, tn_binary(b, TN_MUL, tn_slice(b, x, last, b->sizes->zero, 1, half), gate), 0);
}

static void lower_bias_add(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_add_bias(b, op, 1, wide_input(b, op, 0));
    set_rounded(b, op, 0, apply(b, TN_ADD, x, wide_input(b, op, 2)), 0);
}

/* ---- Products ---- */

/* The function that the attribute "activation" names, or NULL if it names none. */
static const tn_activation *named_activation(tn_builder *b, const tn_operation *op)
{
    const char *name = tn_attribute_string(b, op, "activation", "");
    const tn_activation *f = tn_find_activation(name);
    if (*name && !f)
        tn_fail(b, TENON_UNSUPPORTED, "Tenon does not support the activation \"%.100s\"; export it as a node",
                name);
    return f;
}

/* activation(Conv(X, W, B) + Z). */
static void lower_fused_conv(tn_builder *b, const tn_operation *op)
{
    tn_value y = tn_widen(b, tn_delegate(b, op, "Conv", 22, op->inputs, (int)tn_min(op->input_count, 3)));
    if (tn_optional_input(op, 3))
        y = apply(b, TN_ADD, y, wide_input(b, op, 3));
    bool clips = strcmp(tn_attribute_string(b, op, "activation", ""), "Clip") == 0;
    const tn_activation *f = clips ? NULL : named_activation(b, op);
    int count = clips ? 2 : f ? (f->alpha.attribute != NULL) + (f->beta.attribute != NULL) : 0;
    double parameters[2] = {0};
    if (count) {
        const tn_onnx_attribute *given =
            tn_required_attribute(b, op, "activation_params", TN_ATTRIBUTE_FLOATS);
        tn_check_count(b, given->count, count, "activation_params");
        for (int i = 0; i < count; i++)
            parameters[i] = given->floats[i];
    }
    if (clips)
        y = tn_clamp(b, y, parameters[0], parameters[1]);
    set_rounded(b, op, 0, f ? f->apply(b, y, parameters[0], parameters[1]) : y, 0);
}

static double activation_parameter(tn_builder *b, const tn_operation *op, const char *name, float otherwise)
{
    return name ? tn_attribute_float(b, op, tn_format(b->arena, "activation_%s", name), otherwise) : 0;
}

static void lower_fused_gemm(tn_builder *b, const tn_operation *op)
{
    tn_typed_input(b, op, 0, TN_ON_FLOATS);
    tn_value y = tn_widen(b, tn_delegate(b, op, "Gemm", 13, op->inputs, op->input_count));
    const tn_activation *f = named_activation(b, op);
    if (f)
        y = f->apply(b, y, activation_parameter(b, op, f->alpha.attribute, f->alpha.otherwise),
                     activation_parameter(b, op, f->beta.attribute, f->beta.otherwise));
    set_rounded(b, op, 0, y, 0);
}

/* The first attribute moves axis 0 to the second-last place, and the other then swaps the last two. */
static tn_value turned_input(tn_builder *b, const tn_operation *op, int index, const char *moves,
                             const char *swaps)
{
    tn_value x = tn_typed_input(b, op, index, TN_ON_FLOATS);
    if (tn_attribute_int(b, op, moves, 0))
        x = tn_move_axis(b, tn_checked_rank(b, x, 3, TN_MAX_RANK, "an operand whose batch is moved"), 0,
                         x->rank - 2);
    return x->rank > 1 && tn_attribute_int(b, op, swaps, 0) ? tn_swap_axes(b, x, x->rank - 2, x->rank - 1)
                                                            : x;
}

static void lower_fused_matmul(tn_builder *b, const tn_operation *op)
{
    tn_value left = turned_input(b, op, 0, "transBatchA", "transA");
    tn_value product = tn_matmul_wide(b, left, turned_input(b, op, 1, "transBatchB", "transB"));
    set_rounded(b, op, 0, tn_binary_scalar(b, TN_MUL, product, tn_attribute_float(b, op, "alpha", 1)), 0);
}

const tn_onnx_op tn_fused_ops[] = {
    {"BiasAdd", 1, {3, 3}, lower_bias_add, .domain = TN_MICROSOFT},
    {"BiasGelu", 1, {2, 2}, lower_gelu, BY_ERF, TN_MICROSOFT},
    {"BiasSplitGelu", 1, {2, 2}, lower_bias_split_gelu, BY_ERF, TN_MICROSOFT},
    {"EmbedLayerNormalization", 1, {7, 9}, lower_embed_layer_normalization, CENTRED, TN_MICROSOFT},
    {"FastGelu", 1, {1, 2}, lower_gelu, BY_TANH, TN_MICROSOFT},
    {"FusedConv", 1, {2, 4}, lower_fused_conv, .domain = TN_MICROSOFT},
    {"FusedGemm", 1, {2, 3}, lower_fused_gemm, .domain = TN_MICROSOFT},
    {"FusedMatMul", 1, {2, 2}, lower_fused_matmul, .domain = TN_MICROSOFT},
    {"Gelu", 1, {1, 1}, lower_gelu, BY_ERF, TN_MICROSOFT},
    {"GroupNorm", 1, {3, 3}, lower_group_norm, .domain = TN_MICROSOFT},
    {"LayerNormalization", 1, {2, 3}, lower_layer_normalization, CENTRED},
    {"QuickGelu", 1, {1, 1}, lower_quick_gelu, .domain = TN_MICROSOFT},
    {"SimplifiedLayerNormalization", 1, {2, 2}, lower_layer_normalization, SIMPLIFIED},
    {"SkipGroupNorm", 1, {4, 5}, lower_group_norm, .domain = TN_MICROSOFT},
    {"SkipLayerNormalization", 1, {3, 5}, lower_skip_layer_normalization, CENTRED, TN_MICROSOFT},
    {"SkipSimplifiedLayerNormalization", 1, {3, 4}, lower_skip_layer_normalization, SIMPLIFIED, TN_MICROSOFT},
    {0},
};
