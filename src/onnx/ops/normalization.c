/* Normalizations. Statistics are always computed in at least float32, whatever `stash_type` says. */
#include "onnx/ops/ops.h"

static double epsilon_of(tn_builder *b, const tn_operation *op)
{
    return tn_attribute_float(b, op, "epsilon", 1e-5f);
}

/* The axis that the node names, and all after it. */
static tn_axes trailing_axes(tn_builder *b, const tn_operation *op, tn_value x)
{
    return tn_axes_between(tn_attribute_axis(b, op, -1, x->rank), x->rank);
}

/* `x` divided by its spread over `axes`, in its own type. */
static tn_value normalized(tn_builder *b, const tn_operation *op, tn_value x, tn_axes axes, bool centered)
{
    tn_value stashed = tn_stash_type(b, op) == TN_F64 ? tn_cast(b, x, TN_F64) : x;
    return tn_cast(b, tn_normalize(b, stashed, axes, epsilon_of(b, op), centered), x->dtype);
}

static tn_value variance_about(tn_builder *b, tn_value x, tn_value mean, tn_axes axes)
{
    tn_value deviation = tn_binary(b, TN_SUB, x, mean);
    return tn_mean(b, tn_binary(b, TN_MUL, deviation, deviation), axes);
}

static tn_value standard_deviation(tn_builder *b, const tn_operation *op, tn_value variance)
{
    return tn_unary(b, TN_SQRT, tn_binary_scalar(b, TN_ADD, variance, epsilon_of(b, op)));
}

static void lower_layer_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS), bias = tn_optional_input(op, 2);
    tn_axes axes = trailing_axes(b, op, x);
    tn_value y = tn_apply_to(b, TN_MUL, normalized(b, op, x, axes, true), tn_input(b, op, 1));
    tn_set_output(op, 0, bias ? tn_apply_to(b, TN_ADD, y, bias) : y);

    if (tn_wants_output(op, 1) || tn_wants_output(op, 2)) {
        tn_dtype stash = tn_stash_type(b, op);
        tn_value wide = stash == TN_F64 ? tn_cast(b, x, TN_F64) : tn_widen(b, x),
                 mean = tn_mean(b, wide, axes);
        tn_value spread = standard_deviation(b, op, variance_about(b, wide, mean, axes));
        tn_set_output(op, 1, tn_cast(b, mean, stash));
        tn_set_output(op, 2, tn_cast(b, tn_reciprocal(b, spread), stash));
    }
}

/* x / sqrt(mean(x²) + epsilon) · scale, in the type of the scale. */
static void lower_rms_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value x = tn_typed_input(b, op, 0, TN_ON_FLOATS), scale = tn_typed_input(b, op, 1, TN_ON_FLOATS);
    tn_value unit = normalized(b, op, x, trailing_axes(b, op, x), false);
    tn_set_output(op, 0, tn_apply_to(b, TN_MUL, tn_cast(b, unit, scale->dtype), scale));
}

/* Input `index`, which has a value for each channel of `x`, in x's type and lined up with it. */
static tn_value channel_input(tn_builder *b, const tn_operation *op, int index, tn_value x)
{
    tn_value vector = tn_cast(b, tn_typed_input(b, op, index, TN_ON_FLOATS), x->dtype);
    if (tn_attribute_int(b, op, "spatial", 1))
        return tn_per_channel(b, vector, x, "each parameter must be a vector with a value for each channel");

    /* Before opset 9, BatchNormalization may instead have one for each element of a sample. */
    tn_shape sample = {0};
    for (int axis = 1; axis < x->rank; axis++)
        tn_append_dim(b, &sample, x->dims[axis]);
    return tn_checked_shape(b, vector, sample, "with spatial = 0, each parameter must have a sample's shape");
}

static tn_value scale_and_shift(tn_builder *b, const tn_operation *op, tn_value x)
{
    tn_value y = tn_binary(b, TN_MUL, x, channel_input(b, op, 1, x));
    return tn_binary(b, TN_ADD, y, channel_input(b, op, 2, x));
}

static tn_value channels_first_input(tn_builder *b, const tn_operation *op)
{
    return tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 2, TN_MAX_RANK, "the input");
}

static void lower_instance_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value x = channels_first_input(b, op);
    tn_value unit = normalized(b, op, tn_widen(b, x), tn_axes_between(2, x->rank), true);
    tn_set_output(op, 0, tn_cast(b, scale_and_shift(b, op, unit), x->dtype));
}

/* Scale and bias have a value for each channel, or before opset 21 for each group. */
static void lower_group_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value x = channels_first_input(b, op);
    tn_size groups = tn_attribute_count(b, op, "num_groups");
    tn_size members = tn_exact_share(b, x->dims[1], groups, "the channels must be a multiple of num_groups");
    tn_value grouped = tn_split_axis(b, tn_widen(b, x), 1, groups, members);
    tn_value unit = normalized(b, op, grouped, tn_axes_between(2, grouped->rank), true);
    tn_value y = op->opset < 21 ? tn_merge_axes(b, scale_and_shift(b, op, unit), 1)
                                : scale_and_shift(b, op, tn_merge_axes(b, unit, 1));
    tn_set_output(op, 0, tn_cast(b, y, x->dtype));
}

/* Output `index` is a statistic, in the shape and type of the running mean or variance. */
static void set_statistic(tn_builder *b, const tn_operation *op, int index, tn_value statistic)
{
    tn_value like = tn_input(b, op, index % 2 ? 3 : 4);
    tn_shape shape = tn_shape_of(like);
    tn_set_output(op, index, tn_cast(b, tn_reshape(b, statistic, &shape), like->dtype));
}

/* Output `index` is its running statistic, moved towards this batch's. */
static void update_running(tn_builder *b, const tn_operation *op, int index, tn_value running,
                           tn_value current)
{
    double momentum = tn_attribute_float(b, op, "momentum", 0.9f);
    tn_value kept = tn_binary_scalar(b, TN_MUL, running, momentum);
    tn_value moved = tn_binary(b, TN_ADD, kept, tn_binary_scalar(b, TN_MUL, current, 1 - momentum));
    set_statistic(b, op, index, moved);
}

/* From opset 7 to 13, only its outputs tell whether a batch norm is in training mode. */
static bool is_in_training_mode(tn_builder *b, const tn_operation *op)
{
    bool gives_statistics = false;
    for (int i = 1; i < op->output_count; i++)
        gives_statistics |= tn_wants_output(op, i);
    bool trains = op->opset < 7    ? !tn_attribute_int(b, op, "is_test", 0)
                  : op->opset < 14 ? gives_statistics
                                   : tn_attribute_int(b, op, "training_mode", 0) != 0;
    if (gives_statistics && !trains)
        tn_fail(b, TENON_INVALID_MODEL,
                "the running statistics are outputs, but it is not in training mode; remove them, or set %s",
                op->opset < 7 ? "is_test to 0" : "training_mode");
    return trains;
}

/* (x - mean) / sqrt(variance + epsilon) · scale + bias. A vector is a batch with one channel. */
static void lower_batch_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_checked_rank(b, tn_typed_input(b, op, 0, TN_ON_FLOATS), 1, TN_MAX_RANK, "the input");
    tn_value x = tn_widen(b, input->rank == 1 ? tn_unsqueeze(b, input, TN_AXIS(1)) : input);
    tn_value mean = channel_input(b, op, 3, x), variance = channel_input(b, op, 4, x);
    bool trains = is_in_training_mode(b, op);
    if (trains && b->evaluates) {
        tn_set_output(op, 1, tn_input(b, op, 3));
        tn_set_output(op, 2, tn_input(b, op, 4));
    } else if (trains) {
        bool is_spatial = tn_attribute_int(b, op, "spatial", 1);
        tn_axes axes = is_spatial ? tn_axes_between(0, x->rank) & ~TN_AXIS(1) : TN_AXIS(0);
        tn_value batch_mean = tn_mean(b, x, axes), batch_variance = variance_about(b, x, batch_mean, axes);
        update_running(b, op, 1, mean, batch_mean);
        update_running(b, op, 2, variance, batch_variance);
        mean = batch_mean;
        variance = batch_variance;
    }
    if (trains && op->opset < 14) {
        set_statistic(b, op, 3, mean);
        set_statistic(b, op, 4, variance);
    }
    tn_value deviation = tn_binary(b, TN_SUB, x, mean);
    tn_value y = scale_and_shift(b, op, tn_binary(b, TN_DIV, deviation, standard_deviation(b, op, variance)));
    tn_shape shape = tn_shape_of(input);
    tn_set_output(op, 0, tn_cast(b, tn_reshape(b, y, &shape), input->dtype));
}

/* x / ‖x‖, and 0 where the norm is 0. */
static void lower_lp_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_typed_input(b, op, 0, TN_ON_FLOATS), x = tn_widen(b, input);
    int64_t p = tn_checked_range(b, tn_attribute_int(b, op, "p", 2), 1, 2, "p");
    tn_value norm = tn_norm(b, x, TN_AXIS(tn_attribute_axis(b, op, -1, x->rank)), p);
    tn_value has_length = tn_unary(b, TN_NOT, tn_binary_scalar(b, TN_EQUAL, norm, 0));
    /* A quotient by 0 would make the gradient NaN, although it is not chosen. */
    tn_value divisor = tn_keep_where(b, has_length, norm, 1);
    tn_value y = tn_keep_where(b, has_length, tn_binary(b, TN_DIV, x, divisor), 0);
    tn_set_output(op, 0, tn_cast(b, y, input->dtype));
}

/* x / (bias + alpha · the mean of x² over `size` neighbouring channels)^beta. */
static void lower_local_response_normalization(tn_builder *b, const tn_operation *op)
{
    tn_sizes *s = b->sizes;
    tn_value input = channels_first_input(b, op), x = tn_widen(b, input);
    int64_t size = tn_checked_range(b, tn_required_int(b, op, "size"), 1, INT32_MAX, "size");
    tn_size before = tn_size_min(s, tn_size_constant(s, (size - 1) / 2), x->dims[1]);
    tn_size after = tn_size_min(s, tn_size_constant(s, size / 2), x->dims[1]);
    tn_value squares = tn_pad_axis(b, tn_binary(b, TN_MUL, x, x), 1, before, after);

    tn_view neighbours = tn_identity_view(b, x);
    tn_append_dim(b, &neighbours.shape, tn_size_plus(s, tn_size_add(s, before, after), 1));
    neighbours.source_axes[x->rank] = 1;
    neighbours.steps[x->rank] = s->one;
    tn_value sums = tn_reduce(b, TN_ADD, tn_apply_view(b, squares, &neighbours), TN_AXIS(x->rank));
    sums = tn_squeeze(b, sums, TN_AXIS(x->rank));

    tn_value base =
        tn_binary_scalar(b, TN_MUL, sums, tn_attribute_float(b, op, "alpha", 1e-4f) / (double)size);
    base = tn_binary_scalar(b, TN_ADD, base, tn_attribute_float(b, op, "bias", 1));
    tn_value divisor = tn_binary_scalar(b, TN_POW, base, tn_attribute_float(b, op, "beta", 0.75f));
    tn_set_output(op, 0, tn_cast(b, tn_binary(b, TN_DIV, x, divisor), input->dtype));
}

/* The standard adds its epsilon to the deviation, and not to the variance. */
static void lower_mean_variance_normalization(tn_builder *b, const tn_operation *op)
{
    tn_value input = tn_typed_input(b, op, 0, TN_ON_FLOATS), x = tn_widen(b, input);
    tn_integer_operand listed = tn_attribute_integers(b, op, "axes");
    static const int64_t all_but_channels[] = {0, 2, 3};
    if (!listed.given)
        listed = (tn_integer_operand){true, 3, all_but_channels};
    tn_axes axes = listed.count ? tn_axis_set(b, listed, x->rank) : tn_axes_between(0, x->rank);
    tn_value mean = tn_mean(b, x, axes), spread = tn_unary(b, TN_SQRT, variance_about(b, x, mean, axes));
    spread = tn_binary_scalar(b, TN_ADD, spread, 1e-9);
    tn_value y = tn_binary(b, TN_DIV, tn_binary(b, TN_SUB, x, mean), spread);
    tn_set_output(op, 0, tn_cast(b, y, input->dtype));
}

const tn_onnx_op tn_normalization_ops[] = {
    {"BatchNormalization", 1, {5, 5}, lower_batch_normalization},
    {"GroupNormalization", 18, {3, 3}, lower_group_normalization},
    {"InstanceNormalization", 1, {3, 3}, lower_instance_normalization},
    {"LayerNormalization", 17, {2, 3}, lower_layer_normalization},
    {"LpNormalization", 1, {1, 1}, lower_lp_normalization},
    {"LRN", 1, {1, 1}, lower_local_response_normalization},
    {"MeanVarianceNormalization", 9, {1, 1}, lower_mean_variance_normalization},
    {"RMSNormalization", 23, {2, 2}, lower_rms_normalization},
    {0},
};
